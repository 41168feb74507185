//! Which endpoints of a port take new connections.

use std::cmp::Reverse;

use nftsvc::{IpVersion, Protocol, Readiness};

use crate::spec::{ConfigSpec, EndpointSpec, NODE_NAME, PortSpec};

/// Those that are usable, each once.
pub fn listed(port: &PortSpec, version: IpVersion) -> Vec<&EndpointSpec> {
    let mut all = even_down(port, version);
    all.retain(|it| it.readiness != Readiness::Down);
    all
}

pub fn even_down(port: &PortSpec, version: IpVersion) -> Vec<&EndpointSpec> {
    let fits = |number: u16| match port.protocol {
        Protocol::Any => number == 0,
        _ => number != 0 && number.checked_add(port.last - port.number).is_some(),
    };
    let mut all: Vec<_> = port.endpoints.iter().collect();
    all.retain(|it| {
        let ip = it.address.ip();
        IpVersion::of(ip) == version && !ip.is_unspecified() && !ip.is_multicast()
    });
    all.retain(|it| fits(it.address.port()));
    all.sort_by_key(|it| {
        let load = (it.is_backup, Reverse(it.weight));
        let is_down = it.readiness == Readiness::Down;
        (
            it.address,
            is_down,
            it.place,
            it.readiness,
            load,
            it.zones,
            it.nodes,
        )
    });
    all.dedup_by_key(|it| it.address);
    all
}

pub fn serving<'a>(all: &[&'a EndpointSpec]) -> Vec<&'a EndpointSpec> {
    use Readiness::{Draining, Ready};
    let turns = [
        (Ready, false),
        (Ready, true),
        (Draining, false),
        (Draining, true),
    ];
    let mut groups = turns.into_iter().map(|turn| {
        let is_due = |it: &&EndpointSpec| it.weight > 0 && (it.readiness, it.is_backup) == turn;
        Vec::from_iter(all.iter().copied().filter(is_due))
    });
    groups.find(|group| !group.is_empty()).unwrap_or_default()
}

pub fn hinted<'a>(config: &ConfigSpec, serving: Vec<&'a EndpointSpec>) -> Vec<&'a EndpointSpec> {
    let ready = || (serving.iter().copied()).filter(|it| it.readiness == Readiness::Ready);
    let narrowed = |name: &str, hints: fn(&EndpointSpec) -> &[&str]| {
        let ours: Vec<_> = ready().filter(|it| hints(it).contains(&name)).collect();
        (!ours.is_empty() && ready().all(|it| !hints(it).is_empty())).then_some(ours)
    };
    narrowed(NODE_NAME, |it| it.nodes)
        .or_else(|| narrowed(config.zone?, |it| it.zones))
        .unwrap_or(serving)
}
