//! Which endpoints of a port take new connections.

use nftwire::IpVersion;
use smallvec::SmallVec;

use crate::model::{Endpoint, Node, Policy, Port, Readiness};

pub(super) type Endpoints<'a> = SmallVec<[&'a Endpoint; 8]>;

/// The port's valid endpoints of one version, sorted, each once.
pub(super) fn distinct(port: &Port, version: IpVersion) -> Endpoints<'_> {
    let usable = |endpoint: &&Endpoint| {
        IpVersion::of(endpoint.target.ip) == version
            && endpoint.readiness != Readiness::Down
            && endpoint.fault().is_none()
    };
    let mut endpoints: Endpoints = port.endpoints.iter().filter(usable).collect();
    endpoints.sort_unstable_by(|a, b| a.rank().cmp(&b.rank()));
    endpoints.dedup_by_key(|endpoint| endpoint.target);
    endpoints
}

/// The ready endpoints in reach of the policy, else the draining ones.
pub(super) fn select<'a>(endpoints: &[&'a Endpoint], policy: Policy, node: &Node) -> Endpoints<'a> {
    let in_reach = |readiness| -> Endpoints<'a> {
        let wanted = |endpoint: &&Endpoint| {
            endpoint.readiness == readiness && (policy == Policy::Cluster || endpoint.is_local())
        };
        endpoints.iter().copied().filter(wanted).collect()
    };
    let ready = in_reach(Readiness::Ready);
    if ready.is_empty() {
        return in_reach(Readiness::Draining);
    }
    if policy == Policy::Local {
        return ready;
    }
    hinted(&ready, Endpoint::node_hints, node.get_name())
        .or_else(|| hinted(&ready, Endpoint::zone_hints, node.get_zone()))
        .unwrap_or(ready)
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
