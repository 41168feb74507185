//! The input as open data, which both the library and the statement of its meaning are given.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{
    Balancing, Config, Endpoint, Forwarding, Frontend, FrontendKind, IpNet, IpVersion, Masquerade,
    Node, Pods, Policy, Port, Protocol, Readiness, Service, SourceTranslation, Sources,
};

pub const NODE_NAME: &str = "here";

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigSpec {
    pub versions: Vec<IpVersion>,
    pub zone: Option<&'static str>,
    pub primary: Vec<IpAddr>,
    pub pods: Pods,
    pub masquerade: Masquerade,
    pub masquerade_all: bool,
    pub node_port_addresses: Option<Vec<IpNet>>,
    pub service_cidrs: Vec<IpNet>,
    pub left_alone: Vec<IpNet>,
    pub count_connections: bool,
    pub loopback_host_ports: bool,
    pub affinity_capacity: u32,
    /// Of DNAT, filtering and SNAT.
    pub priorities: [i32; 3],
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec {
    pub id: String,
    pub ports: Vec<PortSpec>,
    pub affinity: Option<Duration>,
    pub balancing: Balancing,
    pub hash_buckets: u32,
    pub forwarding: Forwarding,
    pub unreadable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortSpec {
    pub protocol: Protocol,
    pub number: u16,
    pub last: u16,
    pub name: Option<&'static str>,
    pub frontends: Vec<FrontendSpec>,
    pub endpoints: Vec<EndpointSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FrontendSpec {
    pub kind: FrontendKind,
    pub at: At,
    pub policy: Policy,
    pub sources: Option<Vec<IpNet>>,
    pub translation: SourceTranslation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum At {
    Address(IpAddr),
    NodePort(u16),
}

#[derive(Clone, Debug, PartialEq)]
pub struct EndpointSpec {
    pub address: SocketAddr,
    pub place: Place,
    pub readiness: Readiness,
    pub weight: u16,
    pub is_backup: bool,
    pub zones: &'static [&'static str],
    pub nodes: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Local,
    Unplaced,
    Remote,
}

/// The first packet of a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    /// With [`Protocol::Any`] it is a ping, to port 0.
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Where it arrives, or `None` if the node sends it.
    pub interface: Option<&'static str>,
}

impl ConfigSpec {
    pub fn build(&self) -> Config {
        let node = Node::new().name(NODE_NAME);
        let node = self.zone.into_iter().fold(node, Node::zone);
        let [dnat, filter, snat] = self.priorities;
        let config = Config::new()
            .ip_versions(self.versions.clone())
            .node(self.primary.iter().copied().fold(node, Node::address))
            .pods(self.pods.clone())
            .masquerade(self.masquerade)
            .masquerade_all(self.masquerade_all)
            .service_cidrs(self.service_cidrs.clone())
            .leave_alone(self.left_alone.clone())
            .count_connections(self.count_connections)
            .loopback_host_ports(self.loopback_host_ports)
            .affinity_capacity(self.affinity_capacity)
            .dnat_priority(dnat)
            .filter_priority(filter)
            .snat_priority(snat);
        let wanted = self.node_port_addresses.clone();
        wanted.into_iter().fold(config, Config::node_port_addresses)
    }
}

impl ServiceSpec {
    pub fn removed(id: &str) -> Self {
        Self {
            id: id.into(),
            ports: Vec::new(),
            affinity: None,
            balancing: Balancing::Random,
            hash_buckets: 1024,
            forwarding: Forwarding::Nat,
            unreadable: false,
        }
    }
}

impl From<&ServiceSpec> for Service {
    fn from(spec: &ServiceSpec) -> Self {
        let service = Service::new(&spec.id)
            .balancing(spec.balancing)
            .hash_buckets(spec.hash_buckets)
            .forwarding(spec.forwarding)
            .ports(spec.ports.iter().map(Port::from));
        let service = spec.affinity.into_iter().fold(service, Service::affinity);
        match spec.unreadable {
            true => service.invalid("spec", "it cannot be read"),
            false => service,
        }
    }
}

impl From<&PortSpec> for Port {
    fn from(spec: &PortSpec) -> Self {
        let port = Port::range(spec.protocol, spec.number..=spec.last)
            .frontends(spec.frontends.iter().map(Frontend::from))
            .endpoints(spec.endpoints.iter().map(Endpoint::from));
        spec.name.into_iter().fold(port, Port::name)
    }
}

impl From<&FrontendSpec> for Frontend {
    fn from(spec: &FrontendSpec) -> Self {
        let frontend = match (spec.at, spec.kind) {
            (At::NodePort(port), _) => Frontend::node_port(port),
            (At::Address(ip), FrontendKind::ClusterIp) => Frontend::cluster_ip(ip),
            (At::Address(ip), FrontendKind::LoadBalancer) => Frontend::load_balancer(ip),
            (At::Address(ip), FrontendKind::HostPort) => Frontend::host_port(ip),
            (At::Address(ip), _) => Frontend::external_ip(ip),
        };
        let sources = spec.sources.clone().map_or(Sources::any(), Sources::only);
        frontend
            .policy(spec.policy)
            .sources(sources)
            .source_translation(spec.translation.clone())
    }
}

impl From<&EndpointSpec> for Endpoint {
    fn from(spec: &EndpointSpec) -> Self {
        let endpoint = match spec.place {
            Place::Local => Endpoint::local(spec.address),
            Place::Unplaced => Endpoint::unplaced(spec.address),
            Place::Remote => Endpoint::remote(spec.address),
        };
        endpoint
            .readiness(spec.readiness)
            .weight(spec.weight)
            .backup(spec.is_backup)
            .for_zones(spec.zones)
            .for_nodes(spec.nodes)
    }
}
