//! What must happen to the first packet of a connection, by the documentation of the Service model.
//!
//! It searches plain lists for each packet, and shares only the model's enums with the compiler.

mod endpoints;
mod owner;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{Balancing, FrontendKind, IpNet, IpVersion, Pods, Policy, Protocol};
use nftsvc::{Forwarding, SourceTranslation};

use self::owner::Offer;
pub use self::owner::is_valid;
use crate::spec::{At, ConfigSpec, EndpointSpec, FrontendSpec, Place, Probe, ServiceSpec};
use crate::world::is_bound;

#[derive(Clone, Debug, PartialEq)]
pub enum Meaning {
    Untouched,
    Refused,
    Dropped,
    Served(Served),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Served {
    /// The Service, and the place of the port in its list.
    pub owner: (String, usize),
    /// The frontend's address, which may be unspecified, and its first and last port.
    pub frontend: (IpAddr, u16, u16),
    /// By where the packet arrives.
    pub endpoints: BTreeMap<SocketAddr, Share>,
    /// How many endpoints have their connections counted.
    pub listed: usize,
    pub affinity: Option<Duration>,
    pub balancing: Balancing,
    pub hash_buckets: u32,
    /// Whether outside clients have a list of their own, and this is one of them.
    pub is_outside: bool,
    /// What a second datapath is told.
    pub direct: Option<Vec<(SocketAddr, u16)>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// As the Service lists it: with the first port of a range.
    pub endpoint: SocketAddr,
    pub weight: u16,
    pub source: Source,
}

/// The address that an endpoint sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Address(IpAddr),
    Node,
    /// The client's or the node's.
    Either,
}

pub fn meaning(config: &ConfigSpec, services: &[ServiceSpec], probe: &Probe) -> Meaning {
    let to = probe.destination.ip();
    if !config.versions.contains(&IpVersion::of(to)) {
        return Meaning::Untouched;
    }
    if config.loopback_host_ports && to.is_ipv4() && to.is_loopback() && probe.interface.is_some() {
        return Meaning::Dropped;
    }
    if holds(&config.left_alone, to) {
        return Meaning::Untouched;
    }
    let frontends = owner::frontends(config, services, to);
    let takers = frontends.iter().filter(|it| it[0].takes(config, probe));
    if let Some(frontend) = takers.min_by_key(|it| it[0].breadth()) {
        return serve(config, frontend, probe);
    }

    let is_cluster_ip = |it: &Vec<Offer<'_>>| it[0].entry.kind == FrontendKind::ClusterIp;
    if probe.interface.is_some() && is_bound(to) {
        Meaning::Untouched
    } else if frontends.iter().any(is_cluster_ip) {
        Meaning::Refused
    } else if holds(&config.service_cidrs, to) {
        Meaning::Dropped
    } else {
        Meaning::Untouched
    }
}

fn holds(networks: &[IpNet], ip: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&ip))
}

/// The first of the `offers` counts, but the source ranges of all do.
fn serve(config: &ConfigSpec, offers: &[Offer<'_>], probe: &Probe) -> Meaning {
    let (offer, from) = (&offers[0], probe.source.ip());
    let (service, port, entry) = (offer.service, offer.port(), offer.entry);
    if !offers.iter().all(|it| admits(config, it, from)) {
        return Meaning::Dropped;
    }

    let all = endpoints::listed(port, IpVersion::of(from));
    let anywhere = endpoints::hinted(config, endpoints::serving(&all));
    if anywhere.is_empty() {
        return Meaning::Refused;
    }
    let is_local = entry.policy == Policy::Local;
    let has_two_lists = is_local && entry.kind != FrontendKind::ClusterIp;
    let is_inside = is_pod(config, probe) == Some(true) || is_bound(from);
    let mut here = all.clone();
    here.retain(|it| it.place == Place::Local);
    let chosen = match is_local && !(has_two_lists && is_inside) {
        true => endpoints::serving(&here),
        false => anywhere,
    };
    if chosen.is_empty() {
        return Meaning::Dropped;
    }

    let share = |it: &&EndpointSpec| {
        let number = it.address.port() + (probe.destination.port() - offer.first);
        let arrival = SocketAddr::new(it.address.ip(), number);
        let share = Share {
            endpoint: it.address,
            weight: it.weight,
            source: source(config, entry, probe, arrival, it.place),
        };
        (arrival, share)
    };
    let is_range = offer.first < offer.last;
    let is_shifted = is_range && all.iter().any(|it| it.address.port() != offer.first);
    let is_direct = service.forwarding == Forwarding::Direct
        && [FrontendKind::LoadBalancer, FrontendKind::ExternalIp].contains(&entry.kind)
        && [Protocol::Tcp, Protocol::Udp].contains(&port.protocol)
        && is_local
        && !is_range;
    let serving = endpoints::serving(&all);
    let direct = |it: &&EndpointSpec| (it.address, it.weight * u16::from(serving.contains(it)));
    let mut keeping = endpoints::even_down(port, IpVersion::of(from));
    keeping.retain(|it| port.protocol == Protocol::Tcp || !endpoints::serving(&[it]).is_empty());
    Meaning::Served(Served {
        owner: (service.id.clone(), offer.place),
        frontend: (offer.ip, offer.first, offer.last),
        endpoints: chosen.iter().map(share).collect(),
        listed: all.len(),
        affinity: service.affinity.filter(|_| !is_shifted),
        balancing: service.balancing,
        hash_buckets: service.hash_buckets,
        is_outside: has_two_lists && !is_inside,
        direct: is_direct.then(|| keeping.iter().map(direct).collect()),
    })
}

fn source(
    config: &ConfigSpec,
    entry: &FrontendSpec,
    probe: &Probe,
    arrival: SocketAddr,
    place: Place,
) -> Source {
    let (from, pod) = (probe.source.ip(), is_pod(config, probe));
    let is_local = entry.policy == Policy::Local;
    let is_translated = match &entry.translation {
        _ if from.is_loopback() => true,
        SourceTranslation::Automatic => match entry.kind {
            FrontendKind::ClusterIp => config.masquerade_all || pod == Some(false),
            FrontendKind::HostPort => pod == Some(true),
            _ => !is_local || is_bound(from) && pod != Some(true),
        },
        SourceTranslation::Keep => false,
        SourceTranslation::MasqueradeFrom(networks) => holds(networks, from),
        _ => true,
    };
    if probe.interface.is_some() && is_bound(arrival.ip()) {
        // It is delivered here, and never comes to where sources are translated.
        Source::Address(from)
    } else if is_translated {
        match entry.translation {
            SourceTranslation::Address(ip) if ip.is_ipv4() == from.is_ipv4() => Source::Address(ip),
            _ => Source::Node,
        }
    } else if arrival.ip() != from {
        Source::Address(from)
    } else if arrival == probe.destination {
        // A packet from an address to itself, which no network carries.
        Source::Either
    } else if place != Place::Remote || is_local && entry.kind != FrontendKind::ClusterIp {
        Source::Node
    } else {
        // An endpoint on another node has its own node to turn it around.
        Source::Either
    }
}

fn admits(config: &ConfigSpec, offer: &Offer<'_>, from: IpAddr) -> bool {
    let Some(ranges) = &offer.entry.sources else {
        return true;
    };
    let guarded = |it: &FrontendSpec| {
        it.sources.is_some() && it.at == At::Address(from) && owner::is_sound(config, it)
    };
    let holds_node = |&ip: &IpAddr| ip.is_ipv4() == from.is_ipv4() && holds(ranges, ip);
    holds(ranges, from)
        || offer.port().frontends.iter().any(guarded) && config.primary.iter().any(holds_node)
}

/// `None` if there is no way to tell.
fn is_pod(config: &ConfigSpec, probe: &Probe) -> Option<bool> {
    let from = probe.source.ip();
    let interface = probe.interface.unwrap_or_default();
    match &config.pods {
        Pods::Networks(networks) => {
            let listed = networks
                .iter()
                .any(|net| net.addr().is_ipv4() == from.is_ipv4());
            listed.then(|| holds(networks, from))
        }
        Pods::Interface(name) => Some(interface == name),
        Pods::InterfacePrefix(prefix) => Some(interface.starts_with(prefix)),
        _ => None,
    }
}
