//! Which lookups apply to a packet, before it is translated and after.

use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::prelude::*;

use super::keys::{Lookup, add_chain};
use super::names::NAMES;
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
    let listed = Rule::new().when(daddr.in_set(&NAMES.node_port_ips));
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

/// After the translation, no rule can ask whether the original address was the node's. So the
/// addresses at which host ports are reached are noted before it.
pub(super) fn note_address(lookup: Lookup, shape: &Shape) -> Option<Rule> {
    let (daddr, long_enough) = (lookup.version.daddr(), Duration::from_secs(60));
    let note = HOST_PORTS.found(lookup);
    (lookup.on_node && shape.has(Optional::HostPorts))
        .then(|| note.update_for(&NAMES.host_port_ips, daddr, long_enough))
}

pub(super) fn host_port_ips(version: IpVersion) -> Set<std::net::IpAddr> {
    let set = Set::new(NAMES.host_port_ips.name(), version.daddr()).dynamic();
    let about = "The node's addresses at which host ports were lately reached";
    set.timeouts().size(65_535).comment(about)
}

/// Runs the rules of each lookup that applies to where a packet was first sent. Those that find its
/// frontend must end in a verdict that does not return, or the next lookup is tried too.
pub(super) fn by_original(
    table: &mut Table,
    name: &str,
    lookups: &[Lookup],
    shape: &Shape,
    mut rules_of: impl FnMut(&mut Table, Lookup) -> Vec<Rule>,
) -> Vec<Rule> {
    let mut all = Vec::new();
    for &lookup in lookups {
        let rules = rules_of(table, lookup);
        if !lookup.on_node {
            all.extend(rules);
            continue;
        }
        // A node port that is its own endpoint is untranslated too, but stays on the node.
        let plain = Rule::new().when(ct::STATUS.none_of(CtStatus::DNAT));
        let passing = plain.when(fib::DADDR_TYPE.ne(AddrType::LOCAL)).ret();
        let chain = add_chain(
            table,
            lookup.chain(name),
            [passing].into_iter().chain(rules),
        );
        let host_ports = shape
            .has(Optional::HostPorts)
            .then_some(&NAMES.host_port_ips);
        for set in [&NAMES.node_port_ips].into_iter().chain(host_ports) {
            let at_node = lookup.version.original_daddr().in_set(set);
            all.push(Rule::new().when(at_node).jump(&chain));
        }
    }
    all
}

/// Matches a packet from loopback, which cannot leave the node with that source.
pub(super) fn from_loopback(config: &Config, version: IpVersion) -> Option<Rule> {
    serves_loopback(config, version)
        .then(|| Rule::new().when(version.original_saddr().eq(LOOPBACK)))
}

/// Drops what the kernel would, if the embedder had not set `route_localnet`.
pub(super) fn loopback_guard(config: &Config, version: IpVersion) -> Option<Chain> {
    let mut chain = Chain::filter("loopback-guard", Hook::Prerouting, GUARD_PRIORITY);
    for address in [version.daddr(), version.saddr()] {
        let rule = Rule::new().when(address.eq(LOOPBACK));
        chain.push(rule.when(meta::IIFNAME.ne("lo")).drop());
    }
    serves_loopback(config, version).then_some(chain)
}

fn serves_loopback(config: &Config, version: IpVersion) -> bool {
    config.loopback_host_ports && version == IpVersion::V4
}
