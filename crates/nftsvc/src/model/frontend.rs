use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Config;
use super::endpoint::address_fault;

/// One way in to a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Frontend {
    pub(crate) kind: FrontendKind,
    pub(crate) address: Option<IpAddr>,
    pub(crate) node_port: u16,
    pub(crate) policy: Policy,
    pub(crate) sources: Sources,
    pub(crate) source_translation: SourceTranslation,
}

impl Frontend {
    /// An address that exists only for the Service: its other ports are refused. Clients that are
    /// not [pods](crate::Config::pods) are masqueraded.
    pub fn cluster_ip(address: impl Into<IpAddr>) -> Self {
        Self::new(FrontendKind::ClusterIp, Some(address.into()), 0)
    }

    /// An address that a load balancer sends to the node unchanged.
    pub fn load_balancer(address: impl Into<IpAddr>) -> Self {
        Self::new(FrontendKind::LoadBalancer, Some(address.into()), 0)
    }

    /// Any other address that reaches the node. It loses a conflict with the other kinds.
    pub fn external_ip(address: impl Into<IpAddr>) -> Self {
        Self::new(FrontendKind::ExternalIp, Some(address.into()), 0)
    }

    /// A port on the [node's own addresses](crate::Config::node_port_addresses), in the IP versions
    /// of the port's cluster IPs, or in both if it has none.
    pub fn node_port(port: u16) -> Self {
        Self::new(FrontendKind::NodePort, None, port)
    }

    /// The port's own number on one of the node's addresses, or with `0.0.0.0` or `::` on all of
    /// them in that IP version. Clients keep their address, but for [pods](Config::pods): their
    /// replies could pass the node by. `127.0.0.1` needs [`Config::loopback_host_ports`].
    ///
    /// One address is served whether or not the node has it, so check what tenants ask for.
    #[doc(alias = "hostPort")]
    pub fn host_port(address: impl Into<IpAddr>) -> Self {
        Self::new(FrontendKind::HostPort, Some(address.into()), 0)
    }

    fn new(kind: FrontendKind, address: Option<IpAddr>, node_port: u16) -> Self {
        Self {
            kind,
            address,
            node_port,
            policy: Policy::default(),
            sources: Sources::any(),
            source_translation: SourceTranslation::default(),
        }
    }

    /// Sets which endpoints the frontend may use.
    #[doc(alias = "internalTrafficPolicy", alias = "externalTrafficPolicy")]
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Drops new connections from other clients. A cluster IP or node port that asks for it is
    /// reported and not served.
    #[doc(alias = "loadBalancerSourceRanges")]
    pub fn sources(mut self, sources: Sources) -> Self {
        self.sources = sources;
        self
    }

    /// Sets which source address the endpoints see, whatever the policy.
    pub fn source_translation(mut self, translation: SourceTranslation) -> Self {
        self.source_translation = translation;
        self
    }

    /// What kind of frontend this is.
    pub fn kind(&self) -> FrontendKind {
        self.kind
    }

    /// The address. A node port has none.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// The number of a node port.
    pub fn get_node_port(&self) -> Option<u16> {
        self.address.is_none().then_some(self.node_port)
    }

    /// Which endpoints the frontend may use.
    pub fn get_policy(&self) -> Policy {
        self.policy
    }

    /// Which clients may connect.
    pub fn get_sources(&self) -> &Sources {
        &self.sources
    }

    /// Which source address the endpoints see.
    pub fn get_source_translation(&self) -> &SourceTranslation {
        &self.source_translation
    }

    /// Why the frontend cannot be served, if it cannot.
    pub(crate) fn fault(&self, config: &Config) -> Option<&'static str> {
        use FrontendKind::{ClusterIp, HostPort, NodePort};
        if let SourceTranslation::Address(source) = self.source_translation {
            if address_fault(source).is_some() || source.is_loopback() {
                return Some("its source address is not one that a host can answer to");
            }
            if (self.address).is_some_and(|ip| ip.is_ipv4() != source.is_ipv4()) {
                return Some("its source address has the other IP version");
            }
        }
        match self.address {
            None if self.node_port == 0 => Some("port 0 cannot be connected to"),
            Some(ip) if ip.is_unspecified() && self.kind != HostPort => {
                Some("the unspecified address cannot be served")
            }
            Some(IpAddr::V4(ip)) if ip.is_loopback() && self.kind == HostPort => {
                (!config.loopback_host_ports).then_some("loopback host ports are turned off")
            }
            Some(ip) if ip.is_loopback() => Some("a loopback address cannot be served"),
            Some(ip) if ip.is_multicast() => Some("a multicast address cannot be served"),
            Some(IpAddr::V4(ip)) if ip.is_broadcast() => {
                Some("the broadcast address cannot be served")
            }
            Some(ip) if ip.to_canonical() != ip => Some("no packet carries an IPv4-mapped address"),
            _ if self.sources.0.is_some() && matches!(self.kind, ClusterIp | NodePort) => {
                Some("a cluster IP or a node port cannot have source ranges")
            }
            _ => None,
        }
    }
}

/// The kinds of frontend. When Services claim the same address and port, the kind that comes first
/// here wins, and then the lowest id. As with kube-proxy, another port of the same address is no
/// conflict. An exact port beats a range and a range a whole address, which is no conflict either;
/// ranges that overlap are one. An invalid Service yields its cluster IPs and node ports to a valid one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum FrontendKind {
    /// See [`Frontend::cluster_ip`].
    ClusterIp,
    /// See [`Frontend::load_balancer`].
    LoadBalancer,
    /// See [`Frontend::external_ip`].
    ExternalIp,
    /// See [`Frontend::node_port`].
    NodePort,
    /// See [`Frontend::host_port`].
    HostPort,
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ClusterIp => "cluster IP",
            Self::LoadBalancer => "load balancer",
            Self::ExternalIp => "external IP",
            Self::NodePort => "node port",
            Self::HostPort => "host port",
        })
    }
}

/// Which endpoints a frontend may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Any endpoint. Everything but a cluster IP or a host port then masquerades all of its clients.
    #[default]
    Cluster,
    /// Only endpoints on this node; packets are dropped if all are elsewhere.
    ///
    /// On a cluster IP this holds for every client. On the other kinds it holds for clients from
    /// outside, who keep their address, while pods and the node itself reach any endpoint.
    Local,
}

/// Which source address the endpoints of a frontend see. One that is sent to itself never sees its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SourceTranslation {
    /// As the kind of frontend and its [`Policy`] have it.
    #[default]
    Automatic,
    /// The client's. The endpoints must route their replies back through this node.
    Keep,
    /// The node's address on the way to the endpoint.
    Masquerade,
    /// The node's for clients in these networks, such as the endpoints' neighbours, and otherwise
    /// the client's.
    MasqueradeFrom(Arc<[IpNet]>),
    /// This one, which must be routed to this node. A node port masquerades in the other IP version.
    Address(IpAddr),
}

/// The clients that may open connections to a frontend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sources(pub(crate) Option<Arc<[IpNet]>>);

impl Sources {
    /// Everybody.
    pub fn any() -> Self {
        Self(None)
    }

    /// Only these networks, which may overlap. An IP version that none of them has is denied.
    ///
    /// If one holds an address of the [node](crate::Node), the port's addresses that have
    /// ranges are allowed as sources too: the node sends from them when they are bound on it.
    pub fn only(networks: impl IntoIterator<Item = IpNet>) -> Self {
        Self(Some(networks.into_iter().collect()))
    }

    /// The allowed networks, or `None` for everybody.
    pub fn networks(&self) -> Option<&[IpNet]> {
        self.0.as_deref()
    }
}
