//! Who may connect to a frontend.

use std::cell::LazyCell;
use std::iter::repeat;

use foldhash::HashMap;
use ipnet::IpNet;
use nftwire::IpVersion;

use crate::model::{Config, Destination, Frontend, FrontendKind, Port, Service};
use crate::networks;

pub(super) const MOST_FRONTENDS: usize = 1 << 10;

/// Sorted networks without overlaps, or `None` for everybody.
pub(crate) type Ranges = Option<Box<[IpNet]>>;

pub(super) fn allowed(port: &Port, at: &Frontend, version: IpVersion, config: &Config) -> Ranges {
    let mut allowed = networks::of_version(at.sources.networks()?, version);
    if allowed.iter().any(|network| network.prefix_len() == 0) {
        return None;
    }
    if (config.node.addresses.iter()).any(|&ip| networks::holds(&allowed, &ip.into())) {
        // The node sends from a frontend's own address if that is bound on it.
        let frontends = port.frontends.iter().take(MOST_FRONTENDS);
        let own = frontends.filter(|it| it.sources.networks().is_some() && it.fault().is_none());
        allowed.extend(own.filter_map(Frontend::address).map(IpNet::from));
        allowed = networks::of_version(&allowed, version);
    }
    Some(allowed.into())
}

pub(super) fn tighter(a: Ranges, b: Ranges) -> Ranges {
    match (a, b) {
        (Some(a), Some(b)) => Some(networks::intersect(&a, &b).into()),
        (a, b) => a.or(b),
    }
}

/// Tells which ranges an invalid Service asks for at a destination that it already has.
///
/// The fault may be in the port or the address, so a load balancer that is not found among the
/// frontends gets the ranges of every load balancer of its IP version that is.
pub(super) fn despite_fault(
    service: &Service,
    config: &Config,
) -> impl Fn(Destination, FrontendKind) -> Ranges {
    let mut listed = HashMap::<_, Vec<_>>::default();
    let all = || (service.ports.iter()).flat_map(|port| repeat(port).zip(&port.frontends));
    for (port, frontend) in all() {
        let key = (frontend.address, port.protocol, port.number);
        listed.entry(key).or_default().push((port, frontend));
    }
    let of_balancers = move |version| {
        all()
            .filter(|(_, it)| it.kind == FrontendKind::LoadBalancer)
            .filter(|(_, it)| it.address.map(IpVersion::of) == Some(version))
            .map(|(port, frontend)| allowed(port, frontend, version, config))
            .fold(None, tighter)
    };
    let [v4, v6] = [IpVersion::V4, IpVersion::V6].map(|it| LazyCell::new(move || of_balancers(it)));
    move |to, kind| match listed.get(&(Some(to.ip), to.protocol, to.port)) {
        Some(frontends) if !to.is_node_port() => (frontends.iter())
            .map(|(port, frontend)| allowed(port, frontend, to.version(), config))
            .fold(None, tighter),
        _ if kind != FrontendKind::LoadBalancer => None,
        _ => (**if to.ip.is_ipv4() { &v4 } else { &v6 }).clone(),
    }
}
