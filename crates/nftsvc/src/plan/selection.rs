//! Which endpoints of a port take new connections.

use nftwire::IpVersion;
use smallvec::SmallVec;

use crate::model::{Endpoint, Node, Policy, Port, Readiness};

pub(super) type Endpoints<'a> = SmallVec<[&'a Endpoint; 8]>;

/// The port's valid endpoints of one version, sorted, each once.
pub(super) fn listed(port: &Port, version: IpVersion) -> Endpoints<'_> {
    each_once(port, version, |_| true)
}

/// The same without those that are down.
pub(super) fn distinct(port: &Port, version: IpVersion) -> Endpoints<'_> {
    each_once(port, version, |it| it.readiness != Readiness::Down)
}

fn each_once(port: &Port, version: IpVersion, wanted: fn(&Endpoint) -> bool) -> Endpoints<'_> {
    let usable = |it: &&Endpoint| {
        IpVersion::of(it.target.ip) == version && wanted(it) && it.fault(port).is_none()
    };
    let mut endpoints: Endpoints = port.endpoints.iter().filter(usable).collect();
    // One that is also listed as down is not.
    let is_down = |it: &Endpoint| (it.target, it.readiness == Readiness::Down);
    endpoints.sort_unstable_by(|a, b| {
        (is_down(a).cmp(&is_down(b))).then_with(|| a.rank().cmp(&b.rank()))
    });
    endpoints.dedup_by_key(|endpoint| endpoint.target);
    endpoints
}

/// Whether it takes new connections if there is no better one.
pub(super) fn is_fit(endpoint: &Endpoint) -> bool {
    endpoint.weight > 0 && endpoint.readiness <= Readiness::Draining
}

/// Of those with some weight in reach of the policy: the ready ones, else their backups, else the
/// same among those that drain.
pub(super) fn select<'a>(endpoints: &[&'a Endpoint], policy: Policy, node: &Node) -> Endpoints<'a> {
    let rank = |it: &Endpoint| (it.readiness, it.is_backup);
    let fit = endpoints
        .iter()
        .copied()
        .filter(|it| is_fit(it) && is_in_reach(it, policy));
    let best = fit.clone().map(rank).min();
    let ready: Endpoints = fit.filter(|it| Some(rank(it)) == best).collect();
    if policy == Policy::Local || best.is_none_or(|it| it.0 != Readiness::Ready) {
        return ready;
    }
    hinted(&ready, Endpoint::node_hints, node.get_name())
        .or_else(|| hinted(&ready, Endpoint::zone_hints, node.get_zone()))
        .unwrap_or(ready)
}

/// Those that take no new client, but keep the ones that have affinity for them.
pub(super) fn closed<'a>(endpoints: &[&'a Endpoint], policy: Policy) -> Endpoints<'a> {
    let is_closed = |it: &&Endpoint| it.weight == 0 && it.readiness == Readiness::Ready;
    let closed = endpoints.iter().copied().filter(is_closed);
    closed.filter(|it| is_in_reach(it, policy)).collect()
}

fn is_in_reach(endpoint: &Endpoint, policy: Policy) -> bool {
    policy == Policy::Cluster || endpoint.is_local()
}

type Hints = fn(&Endpoint) -> &[Box<str>];

fn hinted<'a>(ready: &[&'a Endpoint], hints: Hints, here: Option<&str>) -> Option<Endpoints<'a>> {
    let here = here?;
    if ready.iter().any(|endpoint| hints(endpoint).is_empty()) {
        return None;
    }
    let for_here = |endpoint: &&Endpoint| hints(endpoint).iter().any(|hint| **hint == *here);
    let near: Endpoints = ready.iter().copied().filter(for_here).collect();
    (!near.is_empty()).then_some(near)
}
