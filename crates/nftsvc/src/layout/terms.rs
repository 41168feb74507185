//! All that a table says of a frontend but for its endpoints: the sets, their elements and the rules
//! that check them. A new property of frontends goes here.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use nftwire::prelude::*;
use nftwire::{ChainId, SetId};

use super::keys::{Lookup, add_chain, for_each_protocol, for_protocol, key};
use super::names::{Key, SOURCE_RANGES};
use crate::model::{FrontendKind, Protocol};
use crate::plan::Route;

/// The comment that tells a load balancer from an external IP in the set `external`.
pub(super) const LOAD_BALANCER: &str = "load balancer";

/// A set of the frontends for which something holds.
pub(super) struct Flag {
    pub id: LazyLock<SetId<Key>>,
    about: &'static str,
    holds: fn(&Route) -> bool,
}

pub(super) static EXTERNAL: Flag = Flag {
    id: LazyLock::new(|| SetId::new("external")),
    about: "Frontends that are not cluster IPs",
    holds: |route| route.kind() != FrontendKind::ClusterIp,
};
pub(super) static LOCAL_POLICY: Flag = Flag {
    id: LazyLock::new(|| SetId::new("local-policy")),
    about: "External frontends that keep outside clients on this node",
    holds: |route| route.terms.has_outside_pool,
};
static HAS_RANGES: Flag = Flag {
    id: LazyLock::new(|| SetId::new("firewall")),
    about: "Frontends with source ranges",
    holds: |route| route.sources().is_some(),
};
pub(super) static NO_ENDPOINTS: Flag = Flag {
    id: LazyLock::new(|| SetId::new("no-endpoints")),
    about: "Frontends that refuse, for want of endpoints on any node",
    holds: Route::refuses,
};
pub(super) static OWN_ENDPOINT: Flag = Flag {
    id: LazyLock::new(|| SetId::new("own-endpoint")),
    about: "Frontends that may translate a packet to where it was going",
    holds: is_own_endpoint,
};
static FLAGS: [&Flag; 5] = [
    &EXTERNAL,
    &LOCAL_POLICY,
    &HAS_RANGES,
    &NO_ENDPOINTS,
    &OWN_ENDPOINT,
];

impl Flag {
    /// The beginning of a rule for untranslated packets to such a frontend.
    pub fn found(&self, lookup: Lookup) -> Rule {
        Rule::new().when(lookup.fields().in_set(&self.id))
    }
}

/// The kernel does not flag a translation that changes nothing, so it looks like a miss.
pub(super) fn is_own_endpoint(route: &Route) -> bool {
    let to = route.destination;
    let mut endpoints = route.all_endpoints();
    endpoints.any(|it| it.port == to.port && (to.is_on_node() || it.ip == to.ip))
}

/// A set, with its rules, that a table has only while some route needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Optional {
    /// The source ranges of one protocol and prefix length. One interval set for all would be copied
    /// whole by every commit that touches it, and fills in quadratic time.
    Ranges(Protocol, u8),
}

impl Optional {
    pub fn of(route: &Route) -> impl Iterator<Item = Self> {
        let ranges = route.sources().unwrap_or_default().iter();
        ranges.map(|range| Self::Ranges(route.destination.protocol, range.prefix_len()))
    }
}

fn ranges_id(protocol: Protocol, prefix: u8) -> SetId<(IpAddr, u16, IpAddr)> {
    SetId::new(format!("allow-{protocol}-{prefix}"))
}

pub(super) fn declare_flags(table: &mut Table, lookup: Lookup) {
    for flag in FLAGS {
        table.add_set(Set::new(flag.id.name(), lookup.fields()).comment(flag.about));
    }
}

pub(super) fn declare_optional(table: &mut Table, version: IpVersion, optional: Optional) {
    let Optional::Ranges(protocol, prefix) = optional;
    let fields = (version.daddr(), th::DPORT, version.saddr());
    let set = Set::new(ranges_id(protocol, prefix).name(), fields);
    table.add_set(set.comment(format!("Source ranges that are a /{prefix}")));
}

/// Whether [`put`] writes the same for both routes.
pub(super) fn are_same(a: &Route, b: &Route) -> bool {
    a.terms == b.terms && FLAGS.iter().all(|flag| (flag.holds)(a) == (flag.holds)(b))
}

pub(super) fn put(table: &mut Table, route: &Route) {
    let to = route.destination;
    for flag in FLAGS.iter().filter(|flag| (flag.holds)(route)) {
        let element = table[&*flag.id].insert(key(to));
        if std::ptr::eq(*flag, &EXTERNAL) && route.kind() == FrontendKind::LoadBalancer {
            element.comment(LOAD_BALANCER);
        }
    }
    for range in route.sources().unwrap_or_default() {
        table[&ranges_id(to.protocol, range.prefix_len())].insert((to.ip, to.port, range.addr()));
    }
}

/// The chains that the checks below lead to.
pub(super) fn add_chains(table: &mut Table, version: IpVersion, optional: &BTreeSet<Optional>) {
    let mut rules = Vec::new();
    for &Optional::Ranges(protocol, prefix) in optional {
        let source = match IpNet::new(version.unspecified(), prefix) {
            Ok(it) if prefix < it.max_prefix_len() => version.original_saddr().and(it.netmask()),
            _ => version.original_saddr(),
        };
        let key = (version.original_daddr(), ct::ORIGINAL_PROTO_DST, source);
        let is_allowed = key.in_set(&ranges_id(protocol, prefix));
        rules.push(for_protocol(protocol).when(is_allowed).ret());
    }
    rules.push(Rule::new().drop());
    add_chain(table, ChainId::new(SOURCE_RANGES), rules);
}

/// What a packet passes after `frontends` is read and before `backends` is. So one that finds both
/// meets these checks too, also while its Service comes and goes.
pub(super) fn checks(lookup: Lookup, at_cluster_ip: bool) -> impl Iterator<Item = Rule> {
    let ranges = HAS_RANGES.found(lookup).jump(&ChainId::new(SOURCE_RANGES));
    let may_have_ranges = !at_cluster_ip && !lookup.node_port;
    may_have_ranges.then_some(ranges).into_iter()
}

/// The checks again, for a packet that was checked as one Service's and translated as the next's.
pub(super) fn second_checks(lookup: Lookup) -> impl Iterator<Item = Rule> {
    let found = move |rule: Rule| rule.when(lookup.original_fields().in_set(&HAS_RANGES.id));
    for_each_protocol().map(move |rule| found(rule).goto(&ChainId::new(SOURCE_RANGES)))
}
