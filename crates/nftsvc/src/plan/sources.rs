//! Who may connect to a frontend.

use ipnet::IpNet;
use nftwire::IpVersion;

use crate::model::{Config, Frontend, Port};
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
        let own =
            frontends.filter(|it| it.sources.networks().is_some() && it.fault(config).is_none());
        let own = own
            .filter_map(Frontend::address)
            .filter(|ip| !ip.is_unspecified());
        allowed.extend(own.map(IpNet::from));
        allowed = networks::of_version(&allowed, version);
    }
    Some(allowed.into())
}

pub(super) fn tighter(ours: Ranges, other: Option<&[IpNet]>) -> Ranges {
    match (ours, other) {
        (Some(ours), Some(other)) => Some(networks::intersect(&ours, other).into()),
        (ours, other) => ours.or_else(|| other.map(Into::into)),
    }
}
