//! Which routes the programs take.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nftsvc::{Feature, FrontendKind, IpVersion, Protocol, Route};

use crate::layout::{Address, Ip, hairpin_bits};

/// Where one frontend leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    /// Sorted, and never empty.
    pub endpoints: Vec<Address>,
    pub hairpins: u64,
}

/// The address at which the programs could serve a route.
pub(crate) fn frontend(route: &Route) -> Option<Address> {
    let destination = route.destination();
    let ip = match (route.kind(), destination.version()) {
        _ if destination.protocol() != Protocol::Tcp => return None,
        (FrontendKind::ClusterIp, _) => destination.address().filter(is_routed)?,
        (FrontendKind::NodePort, IpVersion::V4) => Ipv4Addr::LOCALHOST.into(),
        (FrontendKind::NodePort, IpVersion::V6) => Ipv6Addr::LOCALHOST.into(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, destination.port()).into())
}

impl Target {
    /// `None` unless the programs can do all that the route needs.
    pub fn of(route: &Route) -> Option<Self> {
        let is_accepted = route.features().all(|feature| accepts(route, feature));
        let endpoints = is_accepted.then(|| route.endpoints())?;
        if endpoints.is_empty() || !endpoints.iter().all(|endpoint| is_routed(&endpoint.ip())) {
            return None;
        }
        let mut endpoints: Vec<_> = endpoints.into_iter().map(Address::from).collect();
        endpoints.sort_unstable();
        let hairpins = route.hairpin_addresses().iter();
        Some(Self {
            endpoints,
            hairpins: hairpins.fold(0, |bits, &ip| bits | hairpin_bits(&words(ip))),
        })
    }
}

/// Whatever is not named here is left to nftables, also a feature of a later release.
fn accepts(route: &Route, feature: Feature) -> bool {
    match feature {
        // The programs leave a pod that may reach itself to nftables.
        Feature::Hairpin => true,
        // A node port is served only to the node's own sockets. They are no outside clients, and
        // have the address that a masquerade would give them.
        Feature::Masquerade | Feature::LocalPolicy => route.kind() == FrontendKind::NodePort,
        _ => false,
    }
}

/// Whether an address means the same to every socket: it needs no interface and is no alias.
pub(crate) fn is_routed(ip: &IpAddr) -> bool {
    let is_special_v6 =
        matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some());
    !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || is_special_v6)
}

pub(crate) fn words(ip: IpAddr) -> Ip {
    let octets = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]))
}

pub(crate) fn from_words(ip: Ip) -> Ipv6Addr {
    Ipv6Addr::from_octets(std::array::from_fn(|at| ip[at / 4].to_ne_bytes()[at % 4]))
}

impl Address {
    pub(crate) fn is_localhost(&self) -> bool {
        SocketAddr::from(*self).ip().is_loopback()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self {
            ip: words(address.ip()),
            port: address.port().to_be().into(),
        }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        Self::new(
            from_words(address.ip).to_canonical(),
            u16::from_be(address.port as u16),
        )
    }
}
