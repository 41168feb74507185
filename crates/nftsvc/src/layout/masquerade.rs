//! Carries out the masquerade that the plan has decided, by a mark or by a second lookup.

use nftwire::prelude::*;
use nftwire::{Base, ChainId, Match};

use super::address_map::AddressMap;
use super::arrival::{by_original, from_loopback};
use super::departed;
use super::keys::{Lookup, add_chain};
use super::names::NAMES;
use super::shape::{Optional, Shape};
use super::terms::{self, EXTERNAL, LOCAL_POLICY, MASQUERADES_PODS, OWN_SOURCE, Purpose};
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

/// The beginnings of the rules that match whom a frontend with its own say masquerades. They hold
/// before the translation and after it.
pub(super) fn own_cases(
    config: &Config,
    lookup: Lookup,
    shape: &Shape,
    pods: &[Vec<Match>],
) -> Vec<Rule> {
    let mut rules = Vec::from_iter(terms::listed(Purpose::Masquerade, lookup, shape));
    for tests in pods {
        let starts = MASQUERADES_PODS.sent_to(lookup);
        rules.extend(starts.map(|start| tests.iter().cloned().fold(start, Rule::when)));
    }
    rules.extend(from_loopback(config, lookup.version));
    rules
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

pub(super) fn add_chains(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    let translated = Rule::new().when(ct::STATUS.any_of(CtStatus::DNAT));
    let hairpin = (version.saddr(), version.daddr()).in_set(&NAMES.hairpin);
    let hairpin = masquerade(translated.clone().when(hairpin));
    let mut chain = Chain::nat("nat-postrouting", Hook::Postrouting, config.snat_priority);
    *chain.rules_mut() = match config.masquerade {
        Masquerade::Mark(bit) => vec![on_mark(table, config, bit, version, shape)],
        Masquerade::Sets => second_lookup(table, config, version, shape, &hairpin),
    };
    chain.push(hairpin);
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

/// The chain that translates the source of a packet whose frontend was found this way.
fn add_masqueraded(
    table: &mut Table,
    lookup: Lookup,
    shape: &Shape,
    first: Option<Rule>,
) -> ChainId {
    let mut rules = Vec::from_iter(first);
    if shape.has(Optional::SourceAddresses) {
        let given = || AddressMap::sources(lookup).of(lookup.original_fields(), numgen::random(1));
        rules.extend((lookup.protocols()).map(|it| it.snat_with(given(), NatFlags::FULLY_RANDOM)));
    }
    rules.push(masquerade(Rule::new()));
    add_chain(table, lookup.chain("masqueraded"), rules)
}

fn on_mark(table: &mut Table, config: &Config, bit: u8, version: IpVersion, shape: &Shape) -> Rule {
    // The bit is cleared, or a tunnel's outer packet would inherit it.
    let marked = Rule::new().when(meta::MARK.and(1 << bit).ne(0));
    let marked = marked.set(meta::MARK, meta::MARK.xor(1 << bit));
    if !shape.has(Optional::SourceAddresses) {
        return masquerade(marked);
    }
    let lookups = shape.lookups(version);
    let mut rules = by_original(
        table,
        "masquerading",
        &lookups,
        (config, shape),
        |table, lookup| {
            let chain = add_masqueraded(table, lookup, shape, None);
            let found = lookup.sent_to(&lookup.tier.sets().frontends);
            found.map(|rule| rule.goto(&chain)).collect()
        },
    );
    rules.push(masquerade(Rule::new()));
    marked.goto(&add_chain(table, ChainId::new("masquerading"), rules))
}

/// Without a mark, the frontend is looked up again after routing, by the original destination.
fn second_lookup(
    table: &mut Table,
    config: &Config,
    version: IpVersion,
    shape: &Shape,
    hairpin: &Rule,
) -> Vec<Rule> {
    let mut pods = pods(config, version);
    // A packet that was bridged has lost its input interface, but leaves by the same bridge.
    pods.extend(pod_interface(config).map(|name| {
        let is_foreign = fib::SADDR_TYPE.ne(AddrType::LOCAL);
        vec![meta::IIF.eq(0), meta::OIFNAME.eq(name.as_str()), is_foreign]
    }));
    by_original(
        table,
        "masquerading",
        &shape.lookups(version),
        (config, shape),
        |table, lookup| {
            // Every way out checks for a departed endpoint, and does so last.
            let checks = [false, true].map(|outside| departed::add_check(table, lookup, outside));
            let masqueraded =
                add_masqueraded(table, lookup, shape, Some(Rule::new().jump(&checks[0])));
            let spared =
                [("spared", &checks[0]), ("outside-spared", &checks[1])].map(|(name, check)| {
                    let rules = [
                        Rule::new().jump(check),
                        hairpin.clone(),
                        Rule::new().accept(),
                    ];
                    add_chain(table, lookup.chain(name), rules)
                });
            let branch = |masquerading, start| {
                let cases = cases(masquerading, config, version, &pods, start);
                cases.map(|(rule, view, is_masqueraded)| match is_masqueraded {
                    true => rule.goto(&masqueraded),
                    false => rule.goto(&spared[usize::from(view == View::Outside)]),
                })
            };
            let mut rules = Vec::new();
            if shape.has(Optional::OwnSource) {
                let own = own_cases(config, lookup, shape, &pods).into_iter();
                let own = own.map(|rule| rule.goto(&masqueraded));
                let own = own.chain([Rule::new().goto(&spared[0])]);
                let own = add_chain(table, lookup.chain("masquerade-own"), own);
                rules.extend(OWN_SOURCE.sent_to(lookup).map(|rule| rule.goto(&own)));
            }
            let local = branch(Masquerading::OnlyNode, Rule::new());
            let local = add_chain(table, lookup.chain("masquerade-local"), local);
            rules.extend(LOCAL_POLICY.sent_to(lookup).map(|rule| rule.goto(&local)));
            if lookup.on_node {
                rules.extend(branch(Masquerading::All, Rule::new()));
            } else {
                rules.extend(
                    (EXTERNAL.sent_to(lookup)).flat_map(|it| branch(Masquerading::All, it)),
                );
                rules.extend(branch(Masquerading::AllButPods, Rule::new()));
            }
            let chain = add_chain(table, lookup.chain("masquerade-frontend"), rules);

            let is_address =
                (!lookup.on_node).then(|| version.original_daddr().ne(version.unspecified()));
            let found = lookup.sent_to(&lookup.tier.sets().frontends);
            let found = found.map(|rule| {
                is_address
                    .iter()
                    .cloned()
                    .fold(rule, Rule::when)
                    .goto(&chain)
            });
            found.chain([Rule::new().jump(&checks[0])]).collect()
        },
    )
}
