//! Which lookups apply to a packet, before it is translated and after.

use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::prelude::*;

use super::keys::{Lookup, add_chain};
use super::names::{LOOPBACK_GUARD, NAMES};
use super::shape::{Optional, Shape};
use super::terms::HOST_PORTS;
use crate::model::Config;
use crate::networks;

const LOOPBACK: IpNet = IpNet::new_assert(std::net::IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8);
/// Before conntrack, and so before the replies to loopback get that address back.
const GUARD_PRIORITY: i32 = -300;

/// The beginnings of the rules that match an untranslated packet whose frontend is found this way.
pub(super) fn to_frontend(lookup: Lookup, config: &Config, shape: &Shape) -> Vec<Rule> {
    let (version, daddr) = (lookup.version, lookup.version.daddr());
    let known = lookup.fields().in_set(&lookup.tier.sets().frontends);
    if !lookup.on_node {
        return vec![(Rule::new().when(known)).when(daddr.ne(version.unspecified()))];
    }
    let is_local = || fib::DADDR_TYPE.eq(AddrType::LOCAL);
    // Every packet for no Service comes by three times, and an interval set is slow to ask.
    let listed = Rule::new().when(
        match networks::of_version(&config.node_port_networks(), version)[..] {
            [only] => daddr.eq(only),
            _ => daddr.in_set(&NAMES.node_port_ips),
        },
    );
    let mut rules = vec![listed.when(is_local()).when(known)];
    if shape.has(Optional::HostPorts) {
        let mut spared = networks::of_version(&config.left_alone_sorted, version);
        spared.extend(match version {
            IpVersion::V4 => (!config.loopback_host_ports).then_some(LOOPBACK),
            IpVersion::V6 => Some(IpNet::from(std::net::IpAddr::from(1_u128.to_be_bytes()))),
        });
        let local = HOST_PORTS.found(lookup).when(is_local());
        rules.push((spared.into_iter()).fold(local, |rule, it| rule.when(daddr.ne(it))));
    }
    rules
}

/// Whether a port on the node can hide a range or a whole address, if that address is the node's.
fn may_hide(shape: &Shape) -> bool {
    let is_wide = |it: &Optional| matches!(it, Optional::Lookup(it) if !it.on_node);
    shape.optional.iter().any(is_wide)
}

pub(super) fn notes_addresses(shape: &Shape) -> bool {
    shape.has(Optional::HostPorts) || may_hide(shape)
}

/// After the translation, no rule can ask whether the original address was the node's. So the
/// addresses at which host ports are reached are noted before it, and if need be node ports' too.
pub(super) fn note_address(lookup: Lookup, config: &Config, shape: &Shape) -> Option<Rule> {
    let (daddr, long_enough) = (lookup.version.daddr(), Duration::from_secs(60));
    let mut note = match may_hide(shape) {
        true => Rule::new(),
        false => HOST_PORTS.found(lookup),
    };
    // It has more addresses than the set has room.
    if serves_loopback(config, lookup.version) {
        note = note.when(daddr.ne(LOOPBACK));
    }
    (lookup.on_node && notes_addresses(shape))
        .then(|| note.update_for(&NAMES.host_port_ips, daddr, long_enough))
}

pub(super) fn host_port_ips(version: IpVersion) -> Set<std::net::IpAddr> {
    let set = Set::new(NAMES.host_port_ips.name(), version.daddr()).dynamic();
    let about = "The node's addresses at which its ports were lately reached";
    set.timeouts().size(65_535).comment(about)
}

/// Runs the rules of each lookup that applies to where a packet was first sent. Those that find its
/// frontend must end in a verdict that does not return, or the next lookup is tried too.
pub(super) fn by_original(
    table: &mut Table,
    name: &str,
    lookups: &[Lookup],
    (config, shape): (&Config, &Shape),
    mut rules_of: impl FnMut(&mut Table, Lookup) -> Vec<Rule>,
) -> Vec<Rule> {
    let (mut all, mut last) = (Vec::new(), Vec::new());
    for &lookup in lookups {
        let rules = rules_of(table, lookup);
        if !lookup.on_node {
            all.extend(rules);
            continue;
        }
        // A node port that is its own endpoint is untranslated too, but stays on the node.
        let plain = Rule::new().when(ct::STATUS.none_of(CtStatus::DNAT));
        let mut passing = vec![plain.when(fib::DADDR_TYPE.ne(AddrType::LOCAL)).ret()];
        let (daddr, fields) = (
            || lookup.version.original_daddr(),
            || lookup.original_fields(),
        );
        if shape.has(Optional::HostPorts) {
            // A host port has noted the address, but a node port is not served there.
            passing.extend(lookup.protocols().map(|rule| {
                rule.when(daddr().not_in_set(&NAMES.node_port_ips))
                    .when(fields().not_in_set(HOST_PORTS.id(lookup.tier)))
                    .when(fields().in_set(&lookup.tier.sets().frontends))
                    .ret()
            }));
        }
        let chain = add_chain(table, lookup.chain(name), passing.into_iter().chain(rules));
        let at = |set| Rule::new().when(daddr().in_set(set)).jump(&chain);
        // Its networks hold addresses that are not the node's. Last, it still serves a packet that
        // was translated before addresses were noted.
        let list = if may_hide(shape) { &mut last } else { &mut all };
        list.push(at(&NAMES.node_port_ips));
        all.extend(notes_addresses(shape).then(|| at(&NAMES.host_port_ips)));
        if shape.has(Optional::HostPorts) && serves_loopback(config, lookup.version) {
            let spared = networks::of_version(&config.left_alone_sorted, lookup.version);
            let spared = spared
                .into_iter()
                .filter(|it| LOOPBACK.contains(it) || it.contains(&LOOPBACK));
            let loopback = Rule::new().when(daddr().eq(LOOPBACK));
            all.push(
                spared
                    .fold(loopback, |rule, it| rule.when(daddr().ne(it)))
                    .jump(&chain),
            );
        }
    }
    all.append(&mut last);
    all
}

/// Matches a packet from loopback, which cannot leave the node with that source.
pub(super) fn from_loopback(config: &Config, version: IpVersion) -> Option<Rule> {
    serves_loopback(config, version)
        .then(|| Rule::new().when(version.original_saddr().eq(LOOPBACK)))
}

/// Drops what the kernel would, if the embedder had not set `route_localnet`.
pub(super) fn loopback_guard(config: &Config, version: IpVersion) -> Option<Chain> {
    let mut chain = Chain::filter(LOOPBACK_GUARD, Hook::Prerouting, GUARD_PRIORITY);
    for address in [version.daddr(), version.saddr()] {
        let rule = Rule::new().when(address.eq(LOOPBACK));
        chain.push(rule.when(meta::IIFNAME.ne("lo")).drop());
    }
    serves_loopback(config, version).then_some(chain)
}

fn serves_loopback(config: &Config, version: IpVersion) -> bool {
    config.loopback_host_ports && version == IpVersion::V4
}
