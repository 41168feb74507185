//! Carries out the masquerade that the plan has decided, by a mark or by a second lookup.

use nftwire::prelude::*;
use nftwire::{Base, ChainId, Match};

use super::departed;
use super::keys::{Lookup, add_chain, for_each_protocol, not_at_node_port};
use super::names::NAMES;
use super::terms::{EXTERNAL, LOCAL_POLICY};
use super::view::View;
use crate::model::{Config, Masquerade, Pods};
use crate::networks;
use crate::plan::{Client, Masquerading};

/// Sets the bit, if there is one.
pub(super) fn mark(rule: Rule, config: &Config) -> Rule {
    match config.masquerade {
        Masquerade::Mark(bit) => rule.set(meta::MARK, meta::MARK.or(1 << bit)),
        Masquerade::Sets => rule,
    }
}

/// Clears the bit, if there is one.
pub(super) fn unmark(rule: Rule, config: &Config) -> Rule {
    match config.masquerade {
        Masquerade::Mark(bit) => rule.set(meta::MARK, meta::MARK.and(!(1 << bit))),
        Masquerade::Sets => rule,
    }
}

/// Lists of conditions. A packet that meets all of one list is from a pod.
pub(super) fn pods(config: &Config, version: IpVersion) -> Vec<Vec<Match>> {
    let networks = networks::of_version(config.pods.networks(), version).into_iter();
    let by_address = networks.map(|network| version.saddr().eq(network));
    let by_interface = pod_interface(config).map(|name| meta::IIFNAME.eq(name.as_str()));
    by_address.chain(by_interface).map(|it| vec![it]).collect()
}

/// Continues `start` into rules that tell the kinds of client apart, each with that client's view
/// and with whether it is masqueraded. Both modes get their rules from here.
pub(super) fn cases(
    masquerading: Masquerading,
    config: &Config,
    version: IpVersion,
    pods: &[Vec<Match>],
    start: Rule,
) -> impl Iterator<Item = (Rule, View, bool)> + use<> {
    let mut cases = Vec::new();
    for &(client, masqueraded) in masquerading.cases(config, version) {
        let tests = match client {
            Client::Pod => pods.to_vec(),
            Client::Node => vec![vec![fib::SADDR_TYPE.eq(AddrType::LOCAL)]],
            Client::Other => vec![Vec::new()],
        };
        let rules = (tests.into_iter()).map(|all| all.into_iter().fold(start.clone(), Rule::when));
        cases.extend(rules.map(|rule| (rule, View::for_client(masquerading, client), masqueraded)));
    }
    cases.into_iter()
}

fn pod_interface(config: &Config) -> Option<String> {
    match &config.pods {
        Pods::Interface(name) => Some(name.clone()),
        Pods::InterfacePrefix(prefix) => Some(format!("{prefix}*")),
        Pods::Unknown | Pods::Networks(_) => None,
    }
}

fn masquerade(rule: Rule) -> Rule {
    rule.masquerade_with(NatFlags::FULLY_RANDOM)
}

pub(super) fn add_chains(table: &mut Table, config: &Config, version: IpVersion) {
    let mut chain = Chain::nat("nat-postrouting", Hook::Postrouting, config.snat_priority);
    chain.push(match config.masquerade {
        // The bit is cleared, or a tunnel's outer packet would inherit it.
        Masquerade::Mark(bit) => {
            let marked = Rule::new().when(meta::MARK.and(1 << bit).ne(0));
            masquerade(marked.set(meta::MARK, meta::MARK.xor(1 << bit)))
        }
        Masquerade::Sets => Rule::new().jump(&add_second_lookup(table, config, version)),
    });
    let translated = Rule::new().when(ct::STATUS.any_of(CtStatus::DNAT));
    let hairpin = (version.saddr(), version.daddr()).in_set(&NAMES.hairpin);
    chain.push(masquerade(translated.clone().when(hairpin)));
    table.add_chain(chain);

    // An endpoint may leave `hairpin` while its packet is on the way. So after all other nat chains,
    // a packet that would go out to its own source is masqueraded whatever the sets say.
    let mut chain = Chain::nat("late-hairpin", Hook::Postrouting, i32::MAX - 1);
    let back = to_own_source(table, translated, version);
    chain.push(masquerade(back.when(fib::DADDR_TYPE.ne(AddrType::LOCAL))));
    table.add_chain(chain);
}

/// nftables cannot compare two fields, but it can look up each pair of their bytes.
fn to_own_source(table: &mut Table, rule: Rule, version: IpVersion) -> Rule {
    let (source, length) = match version {
        IpVersion::V4 => (12, 4),
        IpVersion::V6 => (8, 16),
    };
    let byte = |offset| payload::at::<u8>(Base::Network, offset);
    let pair = |index: u32| (byte(source + index), byte(source + length + index));
    let mut set = Set::new(NAMES.equal_bytes.name(), pair(0));
    (0..=u8::MAX).for_each(|byte| _ = set.insert((byte, byte)));
    let set = table.add_set(set.comment("Tells that source and destination are the same"));
    // Addresses mostly differ at the end.
    ((0..length).rev()).fold(rule, |rule, index| rule.when(pair(index).in_set(&set)))
}

/// Without a mark, the frontend is looked up again after routing, by the original destination.
fn add_second_lookup(table: &mut Table, config: &Config, version: IpVersion) -> ChainId {
    let [by_address, by_node_port] = Lookup::both(version);
    let found = |lookup: Lookup, set| {
        for_each_protocol().map(move |rule| rule.when(lookup.original_fields().in_set(set)))
    };
    let mut pods = pods(config, version);
    // A packet that was bridged has lost its input interface, but leaves by the same bridge.
    pods.extend(pod_interface(config).map(|name| {
        let is_foreign = fib::SADDR_TYPE.ne(AddrType::LOCAL);
        vec![meta::IIF.eq(0), meta::OIFNAME.eq(name.as_str()), is_foreign]
    }));
    // Every way out checks for a departed endpoint, and does so last.
    let branch = |lookup: Lookup, masquerading, start| {
        let cases = cases(masquerading, config, version, &pods, start);
        cases.map(move |(rule, view, masqueraded)| match masqueraded {
            true => rule.goto(&lookup.chain("masqueraded")),
            false => rule.goto(&departed::check(lookup, view == View::Outside)),
        })
    };
    let [mut at_address, mut at_node_port] = [by_address, by_node_port].map(|lookup| {
        let [spared, _] = [false, true].map(|it| departed::add_check(table, lookup, it));
        let rules = [Rule::new().jump(&spared), masquerade(Rule::new())];
        add_chain(table, lookup.chain("masqueraded"), rules);
        let rules = branch(lookup, Masquerading::OnlyNode, Rule::new());
        let local = add_chain(table, lookup.chain("masquerade-local"), rules);
        Vec::from_iter(found(lookup, &LOCAL_POLICY.id).map(|rule| rule.goto(&local)))
    });
    let external = found(by_address, &EXTERNAL.id);
    at_address.extend(external.flat_map(|rule| branch(by_address, Masquerading::All, rule)));
    at_address.extend(branch(by_address, Masquerading::AllButPods, Rule::new()));
    at_node_port.extend(branch(by_node_port, Masquerading::All, Rule::new()));
    let [address, node_port] = [(by_address, at_address), (by_node_port, at_node_port)]
        .map(|(lookup, rules)| add_chain(table, lookup.chain("masquerade-frontend"), rules));
    let spared = departed::check(by_address, false);

    let is_address = version.original_daddr().ne(version.unspecified());
    let to_address = |rule: Rule| rule.when(is_address.clone()).goto(&address);
    let mut rules = Vec::from_iter(found(by_address, &NAMES.frontends).map(to_address));
    let [elsewhere, passing] = not_at_node_port(version);
    rules.extend([elsewhere.goto(&spared), passing.ret()]);
    rules.extend(found(by_node_port, &NAMES.frontends).map(|rule| rule.goto(&node_port)));
    rules.push(Rule::new().jump(&spared));
    rules.push(Rule::new().goto(&departed::check(by_node_port, false)));
    add_chain(table, ChainId::new("masquerading"), rules)
}
