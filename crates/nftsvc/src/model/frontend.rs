use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use nftwire::IpVersion;

/// The transport protocol of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Protocol {
    pub(crate) const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

/// One way in to a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Frontend {
    pub(crate) kind: FrontendKind,
    pub(crate) address: Option<IpAddr>,
    pub(crate) node_port: u16,
    pub(crate) policy: Policy,
    pub(crate) sources: Sources,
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

    fn new(kind: FrontendKind, address: Option<IpAddr>, node_port: u16) -> Self {
        Self {
            kind,
            address,
            node_port,
            policy: Policy::default(),
            sources: Sources::any(),
        }
    }

    /// Sets which endpoints the frontend may use.
    #[doc(alias = "internalTrafficPolicy", alias = "externalTrafficPolicy")]
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Drops new connections from other clients. It works on load-balancer and external addresses;
    /// a cluster IP or node port that asks for it is reported and not served.
    #[doc(alias = "loadBalancerSourceRanges")]
    pub fn sources(mut self, sources: Sources) -> Self {
        self.sources = sources;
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

    /// Why the frontend cannot be served, if it cannot.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        use FrontendKind::{ExternalIp, LoadBalancer};
        match self.address {
            None if self.node_port == 0 => Some("port 0 cannot be connected to"),
            Some(ip) if ip.is_unspecified() => Some("the unspecified address cannot be served"),
            Some(ip) if ip.is_loopback() => Some("a loopback address cannot be served"),
            Some(ip) if ip.is_multicast() => Some("a multicast address cannot be served"),
            Some(IpAddr::V4(ip)) if ip.is_broadcast() => {
                Some("the broadcast address cannot be served")
            }
            Some(ip) if ip.to_canonical() != ip => Some("no packet carries an IPv4-mapped address"),
            _ if self.sources.0.is_some() && !matches!(self.kind, LoadBalancer | ExternalIp) => {
                Some("only load-balancer and external addresses can have source ranges")
            }
            _ => None,
        }
    }
}

/// The kinds of frontend. When Services claim the same address and port, the kind that comes first
/// here wins, and then the lowest id. As with kube-proxy, another port of the same address is no
/// conflict. An invalid Service yields its cluster IPs and node ports to a valid one.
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
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ClusterIp => "cluster IP",
            Self::LoadBalancer => "load balancer",
            Self::ExternalIp => "external IP",
            Self::NodePort => "node port",
        })
    }
}

/// Which endpoints a frontend may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Any endpoint. Everything but a cluster IP then masquerades all of its clients.
    #[default]
    Cluster,
    /// Only endpoints on this node; packets are dropped if all are elsewhere.
    ///
    /// On a cluster IP this holds for every client. On the other kinds it holds for clients from
    /// outside, who keep their address, while pods and the node itself reach any endpoint.
    Local,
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

/// What packets are sent to: an address, a protocol and a port. At most one Service owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    /// Unspecified for a node port.
    pub(crate) ip: IpAddr,
    pub(crate) protocol: Protocol,
    pub(crate) port: u16,
}

impl Destination {
    pub(crate) fn new(ip: IpAddr, protocol: Protocol, port: u16) -> Self {
        Self { ip, protocol, port }
    }

    /// The address, or `None` for a node port.
    pub fn address(&self) -> Option<IpAddr> {
        (!self.is_node_port()).then_some(self.ip)
    }

    /// The IP version. A node port is one destination in each.
    pub fn version(&self) -> IpVersion {
        IpVersion::of(self.ip)
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    pub(crate) fn as_node_port(self) -> Self {
        Self::new(self.version().unspecified(), self.protocol, self.port)
    }

    pub(crate) fn is_node_port(&self) -> bool {
        self.ip.is_unspecified()
    }
}

/// A change looks destinations up many times, and the derived hash is slower.
impl Hash for Destination {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u32(u32::from(self.port) << 8 | self.protocol as u32);
        match self.ip {
            IpAddr::V4(ip) => state.write_u32(ip.to_bits()),
            IpAddr::V6(ip) => state.write_u128(ip.to_bits()),
        }
    }
}

/// Prints as `10.96.0.1:443/tcp`. A node port has the address `0.0.0.0` or `[::]`.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = SocketAddr::new(self.ip, self.port);
        f.pad(&format!("{address}/{}", self.protocol))
    }
}
