//! Which Services are valid, and whose frontend takes a packet.

use std::net::IpAddr;
use std::time::Duration;

use nftsvc::{FrontendKind, IpVersion, Policy, Protocol, SourceTranslation};

use super::holds;
use crate::spec::{At, ConfigSpec, FrontendSpec, PortSpec, Probe, ServiceSpec};
use crate::world::is_bound;

/// One entry of a port's frontends, with what it asks for.
pub struct Offer<'a> {
    pub service: &'a ServiceSpec,
    /// Of the port in its Service.
    pub place: usize,
    pub entry: &'a FrontendSpec,
    /// Unspecified for the node's addresses.
    pub ip: IpAddr,
    pub first: u16,
    pub last: u16,
}

impl<'a> Offer<'a> {
    pub fn port(&self) -> &'a PortSpec {
        &self.service.ports[self.place]
    }

    fn destination(&self) -> (IpAddr, Protocol, u16, u16) {
        (self.ip, self.port().protocol, self.first, self.last)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let overlaps = (self.ip, self.port().protocol) == (other.ip, other.port().protocol)
            && [self, other].iter().all(|it| it.first < it.last)
            && self.first.max(other.first) <= self.last.min(other.last);
        overlaps || self.destination() == other.destination()
    }

    pub fn takes(&self, config: &ConfigSpec, probe: &Probe) -> bool {
        let (to, protocol) = (probe.destination.ip(), self.port().protocol);
        let has_address = match (self.entry.at, &config.node_port_addresses) {
            _ if !self.ip.is_unspecified() => true,
            _ if !is_bound(to) => false,
            (At::Address(_), _) => !to.is_loopback() || to.is_ipv4() && config.loopback_host_ports,
            _ if to.is_loopback() => false,
            (At::NodePort(_), Some(networks)) => holds(networks, to),
            (At::NodePort(_), None) => config.primary.contains(&to),
        };
        let has_port = (self.first..=self.last).contains(&probe.destination.port());
        has_address && (protocol == Protocol::Any || protocol == probe.protocol && has_port)
    }

    /// Of those that take a packet, the narrowest gets it.
    pub fn breadth(&self) -> impl Ord + use<> {
        let is_whole = self.port().protocol == Protocol::Any;
        (is_whole, self.first < self.last, self.ip.is_unspecified())
    }
}

/// The frontends at this address or on the node that lose no conflict, each with its repeats.
pub fn frontends<'a>(
    config: &ConfigSpec,
    services: &'a [ServiceSpec],
    ip: IpAddr,
) -> Vec<Vec<Offer<'a>>> {
    let mut all: Vec<Vec<Offer<'_>>> = Vec::new();
    for service in services.iter().filter(|it| is_valid(it)) {
        let start = all.len();
        for offer in offers(config, service, ip) {
            match all[start..]
                .iter_mut()
                .find(|it| it[0].conflicts_with(&offer))
            {
                None => all.push(vec![offer]),
                Some(same) if same[0].destination() == offer.destination() => same.push(offer),
                Some(_) => {}
            }
        }
    }
    let rank = |it: &Offer<'a>| (it.entry.kind, &it.service.id);
    let is_beaten = |it: &Offer<'a>| {
        (all.iter()).any(|other| other[0].conflicts_with(it) && rank(&other[0]) < rank(it))
    };
    let mut beaten = Vec::from_iter(all.iter().map(|it| is_beaten(&it[0]))).into_iter();
    all.retain(|_| beaten.next() == Some(false));
    all
}

/// Of two that conflict, the earlier counts.
fn offers<'a>(config: &ConfigSpec, service: &'a ServiceSpec, to: IpAddr) -> Vec<Offer<'a>> {
    let (mut offers, on_node) = (Vec::new(), IpVersion::of(to).unspecified());
    for (place, port) in service.ports.iter().enumerate() {
        let cluster_ips = port.frontends.iter().filter_map(|it| match it.at {
            At::Address(ip) if it.kind == FrontendKind::ClusterIp => Some(ip.is_ipv4()),
            _ => None,
        });
        let versions = Vec::from_iter(cluster_ips);
        let has_version = versions.is_empty() || versions.contains(&to.is_ipv4());
        for entry in port.frontends.iter().filter(|it| is_sound(config, it)) {
            let (ip, first) = match entry.at {
                At::Address(ip) if ip == to || ip == on_node => (ip, port.number),
                At::NodePort(number) if has_version => (on_node, number),
                _ => continue,
            };
            let last = first.checked_add(port.last - port.number);
            if let Some(last) = last.filter(|_| ip != on_node || port.protocol != Protocol::Any) {
                offers.push(Offer {
                    service,
                    place,
                    entry,
                    ip,
                    first,
                    last,
                });
            }
        }
    }
    offers.sort_by_key(|it| {
        let is_cluster_wide = it.entry.policy != Policy::Local;
        (it.destination(), it.place, it.entry.kind, is_cluster_wide)
    });
    offers
}

pub fn is_sound(config: &ConfigSpec, entry: &FrontendSpec) -> bool {
    let is_host = |ip: IpAddr| !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast());
    let has_source = match (&entry.translation, entry.at) {
        (&SourceTranslation::Address(source), At::Address(ip)) => {
            is_host(source) && source.is_ipv4() == ip.is_ipv4()
        }
        (&SourceTranslation::Address(source), _) => is_host(source),
        _ => true,
    };
    let has_place = match (entry.at, entry.kind) {
        (At::NodePort(number), _) => number != 0 && entry.sources.is_none(),
        (At::Address(ip), FrontendKind::ClusterIp) => is_host(ip) && entry.sources.is_none(),
        (At::Address(ip), FrontendKind::HostPort) if ip.is_loopback() => {
            ip.is_ipv4() && config.loopback_host_ports
        }
        (At::Address(ip), FrontendKind::HostPort) => !ip.is_multicast(),
        (At::Address(ip), _) => is_host(ip),
    };
    has_source && has_place
}

pub fn is_valid(service: &ServiceSpec) -> bool {
    // Only host ports on different addresses may have the same number.
    let places = |port: &PortSpec| {
        let host = |it: &FrontendSpec| (it.kind == FrontendKind::HostPort).then_some(it.at);
        let hosts = Vec::from_iter(port.frontends.iter().map(host));
        if hosts.is_empty() { vec![None] } else { hosts }
    };
    let clash = |a: &PortSpec, b: &PortSpec| {
        let meets = || a.last == b.last && places(a).iter().any(|it| places(b).contains(it));
        let is_ambiguous = service.affinity.is_some() && a.name.or(b.name).is_none();
        a.name.is_some() && a.name == b.name || a.number == b.number && (is_ambiguous || meets())
    };
    let is_right = |(place, port): (usize, &PortSpec)| {
        let has_numbers = match port.protocol {
            Protocol::Any => (port.number, port.last) == (0, 0),
            _ => (1..=port.last).contains(&port.number),
        };
        let mut earlier = service.ports[..place].iter();
        has_numbers && !earlier.any(|it| it.protocol == port.protocol && clash(it, port))
    };
    let timeouts = Duration::from_secs(1)..=Duration::from_secs(365 * 86_400);
    !service.unreadable
        && !service.id.is_empty()
        && service.affinity.is_none_or(|it| timeouts.contains(&it))
        && (4..=16).any(|power| service.hash_buckets == 1 << power)
        && service.ports.iter().enumerate().all(is_right)
}
