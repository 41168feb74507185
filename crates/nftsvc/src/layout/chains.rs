//! The chains that find a packet's frontend, and translate, refuse or drop it.
//!
//! A commit can fall between any two lookups of one packet, so their order matters.

use nftwire::prelude::*;
use nftwire::{Base, ChainId, Reject};

use super::arrival::{self, to_frontend};
use super::keys::{Lookup, add_chain, for_protocol};
use super::lease::{while_held, yield_to_ipvs};
use super::masquerade::{self, mark, unmark};
use super::names::{NAMES, REFUSE, UNASSIGNED, UNSERVED};
use super::pickers;
use super::shape::{Optional, Shape};
use super::terms::{self, EXTERNAL, LOCAL_POLICY, NO_ENDPOINTS, OWN_ENDPOINT, OWN_SOURCE};
use super::view::View;
use crate::model::{Config, Masquerade, Protocol, UNASSIGNED_PRIORITY};
use crate::plan::Masquerading;

/// How the source MAC address begins of a frame that another node's direct return has handed over.
const HANDED_OVER: u32 = u32::from_be_bytes(*b"nft\0");

pub(super) fn add(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    let guard = terms::add_chains(table, config, version, shape);
    add_translation(table, config, version, shape);
    add_filters(table, config, version, shape, &guard);
    if !config.service_cidrs.is_empty() {
        add_unassigned(table, config, version, shape);
    }
    masquerade::add_chains(table, config, version, shape);
    if let Some(chain) = arrival::loopback_guard(config, version) {
        table.add_chain(chain);
    }
}

/// Rules that lead a packet to the chain that `add` makes for the lookup that finds its frontend.
fn by_frontend(
    config: &Config,
    version: IpVersion,
    shape: &Shape,
    mut add: impl FnMut(Lookup) -> ChainId,
) -> Vec<Rule> {
    let rules = shape.lookups(version).into_iter().flat_map(|lookup| {
        let (starts, chain) = (to_frontend(lookup, config, shape), add(lookup));
        starts.into_iter().map(move |rule| rule.goto(&chain))
    });
    rules.collect()
}

fn add_translation(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    let serve = |lookup| add_serving(table, config, lookup, shape);
    let services = by_frontend(config, version, shape, serve);
    let services = add_chain(table, ChainId::new("services"), services);
    // Once a lease has lapsed the second serves alone, so it must follow any other proxy's, at -100.
    let later = (config.dnat_priority + 1).max(config.lease.map_or(i32::MIN, |_| -99));
    for hook in [Hook::Prerouting, Hook::Output] {
        let mut first = Chain::nat(format!("nat-{hook}"), hook, config.dnat_priority);
        first.push(while_held(Rule::new(), config).jump(&services));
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
fn add_serving(table: &mut Table, config: &Config, lookup: Lookup, shape: &Shape) -> ChainId {
    let has_mark = config.masquerade != Masquerade::Sets;
    let has_own_marks = has_mark && shape.has(Optional::OwnSource);
    for view in (View::ALL.into_iter()).filter(|&it| it != View::ClusterIp || !lookup.on_node) {
        // Later on, a client that found no endpoint would pass for one that was sent to itself.
        let own = (view == View::Outside).then(|| OWN_ENDPOINT.found(lookup).drop());
        // The retry chain starts over, and must not inherit the bit.
        let may_be_marked = has_own_marks || (has_mark && view != View::Outside);
        let unmarked = may_be_marked.then(|| unmark(Rule::new(), config).ret());
        let on_miss = own.into_iter().chain(unmarked).collect();
        pickers::add_chains(table, lookup, view, shape, on_miss);
    }
    let pods = masquerade::pods(config, lookup.version);
    let branch = |masquerading, start, may_mark: bool| {
        let cases = masquerade::cases(masquerading, config, lookup.version, &pods, start);
        cases.map(
            move |(rule, view, masqueraded)| match masqueraded && may_mark {
                true => mark(rule, config).goto(&pickers::entry(lookup, view)),
                false => rule.goto(&pickers::entry(lookup, view)),
            },
        )
    };
    let to_view = |view| Rule::new().goto(&pickers::entry(lookup, view));
    // A frontend with its own say sets the bit itself, and then has only its view to choose.
    let own_source = |table: &mut Table, name, views: Vec<Rule>| {
        let marks = has_own_marks.then(|| masquerade::own_cases(config, lookup, shape, &pods))?;
        let rules = marks.into_iter().map(|it| mark(it, config)).chain(views);
        Some(
            OWN_SOURCE
                .found(lookup)
                .goto(&add_chain(table, lookup.chain(name), rules)),
        )
    };

    let local = branch(Masquerading::OnlyNode, Rule::new(), true);
    let local = add_chain(table, lookup.chain("serve-local"), local);
    let views = branch(Masquerading::OnlyNode, LOCAL_POLICY.found(lookup), false);
    let views = views.chain([to_view(View::External)]).collect();
    let mut external = Vec::from_iter(terms::check(lookup, shape));
    external.extend(arrival::note_address(lookup, config, shape));
    external.extend(own_source(table, "serve-own-external", views));
    external.push(LOCAL_POLICY.found(lookup).goto(&local));
    external.extend(branch(Masquerading::All, Rule::new(), true));
    if lookup.on_node {
        return add_chain(table, lookup.chain("serve"), external);
    }
    let external = add_chain(table, lookup.chain("serve-external"), external);

    let mut rules = vec![EXTERNAL.found(lookup).goto(&external)];
    rules.extend(own_source(
        table,
        "serve-own",
        vec![to_view(View::ClusterIp)],
    ));
    match has_mark {
        true => rules.extend(branch(Masquerading::AllButPods, Rule::new(), true)),
        // All clients share one view, and there is no bit to set for some of them.
        false => rules.push(to_view(View::ClusterIp)),
    }
    add_chain(table, lookup.chain("serve"), rules)
}

fn add_filters(
    table: &mut Table,
    config: &Config,
    version: IpVersion,
    shape: &Shape,
    guard: &ChainId,
) {
    // The kernel rations ICMP errors, and resets it does not.
    let reset = for_protocol(Protocol::Tcp).reject_with(Reject::TcpReset);
    let refuse = add_chain(table, ChainId::new(REFUSE), [reset, Rule::new().reject()]);

    // No packet for a frontend passes untranslated. If a commit fell between the translation and
    // here, the drop leaves no conntrack entry and the client's next try is served.
    let untranslated = by_frontend(config, version, shape, |lookup| {
        let mut rules = Vec::from_iter(terms::check(lookup, shape));
        rules.push(NO_ENDPOINTS.found(lookup).goto(&refuse));
        rules.extend([OWN_ENDPOINT.found(lookup).accept(), Rule::new().drop()]);
        add_chain(table, lookup.chain(UNSERVED), rules)
    });
    let untranslated = add_chain(table, ChainId::new("untranslated"), untranslated);

    // `frontends` again: a Service that arrived since it was read must not refuse its own port.
    let to_cluster_ip = || Rule::new().when(version.daddr().in_set(&NAMES.cluster_ips));
    let rules = [
        Rule::new().jump(&untranslated),
        to_cluster_ip().goto(&refuse),
    ];
    let other_port = add_chain(table, ChainId::new("other-port"), rules);

    for hook in [Hook::Input, Hook::Forward, Hook::Output] {
        let mut chain = Chain::filter(format!("filter-{hook}"), hook, config.filter_priority);
        // What was handed over and not translated would be routed back to the first node, and circle.
        let stops_loops = hook == Hook::Forward && shape.has(Optional::Direct);
        let stop_loop = |rule: Rule| {
            let source = payload::at::<u32>(Base::Link, 6).and(0xffff_ff00);
            stops_loops.then(|| rule.when(source.eq(HANDED_OVER)).drop())
        };
        let invalid = Rule::new().when(ct::STATE.eq(CtState::INVALID));
        chain.rules_mut().extend(stop_loop(invalid));
        chain.push(Rule::new().when(ct::STATE.ne(CtState::NEW)).accept());
        chain.push(
            Rule::new()
                .when(ct::STATUS.any_of(CtStatus::DNAT))
                .goto(guard),
        );
        if hook != Hook::Forward {
            chain.rules_mut().extend(yield_to_ipvs(config, version));
        }
        if hook == Hook::Input {
            // The output chain has judged the node's packet to itself. By now that has a conntrack
            // entry, which a drop would leave behind for every retry to hit.
            chain.push(Rule::new().when(nftwire::meta::IIFNAME.eq("lo")).accept());
        }
        chain.push(Rule::new().jump(&untranslated));
        if hook != Hook::Input {
            chain.push(to_cluster_ip().jump(&other_port));
        }
        chain.rules_mut().extend(stop_loop(Rule::new()));
        table.add_chain(chain);
    }
}

/// Drops after routing, so that another instance gets to refuse for its own addresses whatever the
/// order of the filter chains. A nat chain sees only first packets, and this one precedes all others.
fn add_unassigned(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    let mut chain = Chain::nat(UNASSIGNED, Hook::Postrouting, UNASSIGNED_PRIORITY);
    let pass = |condition| Rule::new().when(condition).accept();
    chain.push(pass(ct::STATUS.any_of(CtStatus::DNAT)));
    chain.push(pass(version.daddr().not_in_set(&NAMES.service_cidrs)));
    chain.rules_mut().extend(yield_to_ipvs(config, version));
    for lookup in shape.lookups(version) {
        for rule in to_frontend(lookup, config, shape) {
            let own = lookup.fields().in_set(OWN_ENDPOINT.id(lookup.tier));
            chain.push(rule.when(own).accept());
        }
    }
    chain.push(Rule::new().when(ct::STATE.eq(CtState::NEW)).drop());
    table.add_chain(chain);
}
