//! The chains that find a packet's frontend, and translate, refuse or drop it.
//!
//! A commit can fall between any two lookups of one packet, so their order matters.

use nftwire::ChainId;
use nftwire::prelude::*;

use super::keys::{Lookup, add_chain};
use super::lease::{while_held, yield_to_ipvs};
use super::masquerade::{self, mark, unmark};
use super::names::{NAMES, UNASSIGNED, UNSERVED};
use super::pickers::Picker;
use super::shape::Shape;
use super::terms::{self, EXTERNAL, LOCAL_POLICY, NO_ENDPOINTS, OWN_ENDPOINT};
use super::view::View;
use crate::model::{Config, Masquerade, UNASSIGNED_PRIORITY};
use crate::plan::Masquerading;

pub(super) fn add(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    terms::add_chains(table, version, &shape.optional);
    add_translation(table, config, version);
    add_filters(table, config, version);
    if !config.service_cidrs.is_empty() {
        add_unassigned(table, config, version);
    }
    masquerade::add_chains(table, config, version);
    for picker in &shape.pickers {
        table.add_chain(picker.chain(version));
    }
}

/// The beginning of a rule that matches a packet whose frontend is found this way.
fn to_frontend(lookup: Lookup) -> Rule {
    let (version, known) = (lookup.version, lookup.fields().in_set(&NAMES.frontends));
    if lookup.node_port {
        let listed = Rule::new().when(version.daddr().in_set(&NAMES.node_port_ips));
        listed.when(fib::DADDR_TYPE.eq(AddrType::LOCAL)).when(known)
    } else {
        (Rule::new().when(known)).when(version.daddr().ne(version.unspecified()))
    }
}

fn add_translation(table: &mut Table, config: &Config, version: IpVersion) {
    let serve = |lookup| to_frontend(lookup).goto(&add_serving(table, config, lookup));
    let services = Lookup::both(version).map(serve);
    let services = add_chain(table, ChainId::new("services"), services);
    // Once a lease has lapsed the second serves alone, so it must follow any other proxy's, at -100.
    let later = (config.dnat_priority + 1).max(config.lease.map_or(i32::MIN, |_| -99));
    for hook in [Hook::Prerouting, Hook::Output] {
        let mut first = Chain::nat(format!("nat-{hook}"), hook, config.dnat_priority);
        first.push(while_held(config).jump(&services));
        table.add_chain(first);

        // The second runs only if nothing was translated. It serves a packet that found its
        // frontend before a commit, and looked for the endpoints where they were no longer.
        let mut retry = Chain::nat(format!("retry-{hook}"), hook, later);
        retry.rules_mut().extend(yield_to_ipvs(config, version));
        retry.push(Rule::new().jump(&services));
        table.add_chain(retry);
    }
}

/// The chains that take a packet from its frontend to the picker of its view.
fn add_serving(table: &mut Table, config: &Config, lookup: Lookup) -> ChainId {
    let pick = |view: View| lookup.chain(&view.name("pick"));
    let add_pick = |table: &mut Table, view: View| {
        let mut ladder = Picker::ladder(lookup.node_port, view).chain(lookup.version);
        if view != View::Outside {
            // No endpoint was found. The retry chain starts over, and must not inherit the bit.
            ladder.push(unmark(Rule::new(), config).ret());
        }
        let dispatch = Rule::new().vmap(lookup.fields(), &NAMES.dispatch[view as usize]);
        let rules = [dispatch, Rule::new().goto(&table.add_chain(ladder))];
        add_chain(table, pick(view), rules);
    };
    let pods = masquerade::pods(config, lookup.version);
    let branch = |masquerading| {
        let cases = masquerade::cases(masquerading, config, lookup.version, &pods, Rule::new());
        cases.map(|(rule, view, masqueraded)| match masqueraded {
            true => mark(rule, config).goto(&pick(view)),
            false => rule.goto(&pick(view)),
        })
    };

    for view in [View::External, View::Inside, View::Outside] {
        add_pick(table, view);
    }
    let local = branch(Masquerading::OnlyNode);
    let local = add_chain(table, lookup.chain("serve-local"), local);
    let external = terms::checks(lookup, false)
        .chain([LOCAL_POLICY.found(lookup).goto(&local)])
        .chain(branch(Masquerading::All));
    if lookup.node_port {
        return add_chain(table, lookup.chain("serve"), external);
    }
    let external = add_chain(table, lookup.chain("serve-external"), external);

    add_pick(table, View::ClusterIp);
    let mut rules = vec![EXTERNAL.found(lookup).goto(&external)];
    rules.extend(terms::checks(lookup, true));
    match config.masquerade {
        Masquerade::Mark(_) => rules.extend(branch(Masquerading::AllButPods)),
        // All clients share one view, and there is no bit to set for some of them.
        Masquerade::Sets => rules.push(Rule::new().goto(&pick(View::ClusterIp))),
    }
    add_chain(table, lookup.chain("serve"), rules)
}

fn add_filters(table: &mut Table, config: &Config, version: IpVersion) {
    let [by_address, _] = Lookup::both(version);
    let check = terms::second_checks(by_address);
    let check = add_chain(table, ChainId::new("guard"), check);

    // No packet for a frontend passes untranslated. If a commit fell between the translation and
    // here, the drop leaves no conntrack entry and the client's next try is served.
    let untranslated = Lookup::both(version).map(|lookup| {
        let mut rules = Vec::from_iter((!lookup.node_port).then(|| Rule::new().jump(&check)));
        rules.push(NO_ENDPOINTS.found(lookup).reject());
        rules.extend([OWN_ENDPOINT.found(lookup).accept(), Rule::new().drop()]);
        to_frontend(lookup).goto(&add_chain(table, lookup.chain(UNSERVED), rules))
    });
    let untranslated = add_chain(table, ChainId::new("untranslated"), untranslated);

    // `frontends` again: a Service that arrived since it was read must not refuse its own port.
    let to_cluster_ip = || Rule::new().when(version.daddr().in_set(&NAMES.cluster_ips));
    let rules = [Rule::new().jump(&untranslated), to_cluster_ip().reject()];
    let other_port = add_chain(table, ChainId::new("other-port"), rules);

    for hook in [Hook::Input, Hook::Forward, Hook::Output] {
        let mut chain = Chain::filter(format!("filter-{hook}"), hook, config.filter_priority);
        chain.push(Rule::new().when(ct::STATE.ne(CtState::NEW)).accept());
        let translated = || ct::STATUS.any_of(CtStatus::DNAT);
        chain.push(while_held(config).when(translated()).goto(&check));
        if config.lease.is_some() {
            // Our ranges are stale by now, and must not overrule the proxy that took the packet.
            chain.push(Rule::new().when(translated()).accept());
        }
        chain.rules_mut().extend(yield_to_ipvs(config, version));
        if hook == Hook::Input {
            // The output chain has judged the node's packet to itself. By now that has a conntrack
            // entry, which a drop would leave behind for every retry to hit.
            chain.push(Rule::new().when(nftwire::meta::IIFNAME.eq("lo")).accept());
        }
        chain.push(Rule::new().jump(&untranslated));
        if hook != Hook::Input {
            chain.push(to_cluster_ip().jump(&other_port));
        }
        table.add_chain(chain);
    }
}

/// Drops after routing, so that another instance gets to refuse for its own addresses whatever the
/// order of the filter chains. A nat chain sees only first packets, and this one precedes all others.
fn add_unassigned(table: &mut Table, config: &Config, version: IpVersion) {
    let mut chain = Chain::nat(UNASSIGNED, Hook::Postrouting, UNASSIGNED_PRIORITY);
    let pass = |condition| Rule::new().when(condition).accept();
    chain.push(pass(ct::STATUS.any_of(CtStatus::DNAT)));
    chain.push(pass(version.daddr().not_in_set(&NAMES.service_cidrs)));
    chain.rules_mut().extend(yield_to_ipvs(config, version));
    for lookup in Lookup::both(version) {
        let own = lookup.fields().in_set(&OWN_ENDPOINT.id);
        chain.push(to_frontend(lookup).when(own).accept());
    }
    chain.push(Rule::new().when(ct::STATE.eq(CtState::NEW)).drop());
    table.add_chain(chain);
}
