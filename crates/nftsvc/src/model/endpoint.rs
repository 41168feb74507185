use std::borrow::Borrow;
use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use nftwire::IpVersion;

use super::{Port, Protocol};

/// An address and port that serves connections.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Endpoint {
    pub(crate) target: AddrPort,
    pub(crate) location: Location,
    pub(crate) readiness: Readiness,
    pub(crate) weight: u16,
    pub(crate) is_backup: bool,
    pub(crate) hints: Option<Box<Hints>>,
}

/// A `SocketAddr` in 20 bytes instead of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AddrPort {
    pub ip: IpAddr,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Location {
    Local,
    Unplaced,
    Remote,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hints {
    zones: Box<[Box<str>]>,
    nodes: Box<[Box<str>]>,
}

/// What an endpoint is fit for. Established TCP connections are never touched, and SCTP
/// associations last for as long as it is listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Readiness {
    /// It takes new connections.
    #[default]
    Ready,
    /// It takes new connections only while no ready endpoint is in reach, and keeps its UDP flows.
    /// Kubernetes calls this serving and terminating.
    Draining,
    /// It takes no new connections, but keeps its UDP flows.
    Lingering,
    /// It takes no new connections and loses its UDP flows.
    Down,
}

impl Endpoint {
    /// A ready endpoint on this node.
    pub fn local(address: impl Into<SocketAddr>) -> Self {
        Self::new(address.into(), Location::Local)
    }

    /// A ready endpoint on another node.
    pub fn remote(address: impl Into<SocketAddr>) -> Self {
        Self::new(address.into(), Location::Remote)
    }

    /// A ready endpoint whose node is not known. [`Policy::Local`](crate::Policy::Local) does not
    /// use it, but it can reach itself through the Service in case it is here.
    pub fn unplaced(address: impl Into<SocketAddr>) -> Self {
        Self::new(address.into(), Location::Unplaced)
    }

    pub(crate) fn new(address: SocketAddr, location: Location) -> Self {
        Self {
            target: address.into(),
            location,
            readiness: Readiness::default(),
            weight: 1,
            is_backup: false,
            hints: None,
        }
    }

    /// Sets what the endpoint is fit for.
    pub fn readiness(mut self, readiness: Readiness) -> Self {
        self.readiness = readiness;
        self
    }

    /// Short for [`Readiness::Draining`].
    pub fn draining(self) -> Self {
        self.readiness(Readiness::Draining)
    }

    /// Sets the endpoint's share of new clients, against the others' weights. The default is 1.
    ///
    /// With 0 it takes no new client, and keeps those that have [affinity](crate::Service::affinity)
    /// for it. Unequal weights cost a map element for each unit of their reduced ratio.
    pub fn weight(mut self, weight: u16) -> Self {
        self.weight = weight;
        self
    }

    /// Holds the endpoint back for as long as another one is ready, in reach and has some weight.
    pub fn backup(mut self, is_backup: bool) -> Self {
        self.is_backup = is_backup;
        self
    }

    /// Hints that nodes in these zones should use the endpoint.
    ///
    /// Hints narrow the choice of [`Policy::Cluster`](crate::Policy::Cluster) if every ready
    /// endpoint has them and some name our [`Node`](crate::Node). Node hints are tried first.
    pub fn for_zones(self, zones: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.hint(zones, |hints| &mut hints.zones)
    }

    /// Hints that these nodes should use the endpoint. See [`for_zones`](Self::for_zones).
    pub fn for_nodes(self, nodes: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.hint(nodes, |hints| &mut hints.nodes)
    }

    fn hint(
        mut self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        list: fn(&mut Hints) -> &mut Box<[Box<str>]>,
    ) -> Self {
        let names: Box<[_]> = names.into_iter().map(|name| name.as_ref().into()).collect();
        if !names.is_empty() || self.hints.is_some() {
            *list(self.hints.get_or_insert_default()) = names;
        }
        self
    }

    /// The address and port.
    pub fn address(&self) -> SocketAddr {
        self.target.into()
    }

    /// Whether the endpoint is known to be on this node.
    pub fn is_local(&self) -> bool {
        self.location == Location::Local
    }

    /// Whether the endpoint is known to be on another node.
    pub fn is_remote(&self) -> bool {
        self.location == Location::Remote
    }

    /// The zones that are [hinted](Self::for_zones) to use the endpoint.
    pub fn get_for_zones(&self) -> impl Iterator<Item = &str> {
        self.zone_hints().iter().map(|name| &**name)
    }

    /// The nodes that are [hinted](Self::for_nodes) to use the endpoint.
    pub fn get_for_nodes(&self) -> impl Iterator<Item = &str> {
        self.node_hints().iter().map(|name| &**name)
    }

    /// What the endpoint is fit for.
    pub fn get_readiness(&self) -> Readiness {
        self.readiness
    }

    /// The endpoint's share of new clients.
    pub fn get_weight(&self) -> u16 {
        self.weight
    }

    /// Whether the endpoint serves only when no other does.
    pub fn is_backup(&self) -> bool {
        self.is_backup
    }

    pub(crate) fn zone_hints(&self) -> &[Box<str>] {
        self.hints.as_ref().map_or(&[], |hints| &hints.zones)
    }

    pub(crate) fn node_hints(&self) -> &[Box<str>] {
        self.hints.as_ref().map_or(&[], |hints| &hints.nodes)
    }

    /// Why the endpoint cannot serve this port, if it cannot.
    pub(crate) fn fault(&self, port: &Port) -> Option<&'static str> {
        let of_port = match (port.protocol, self.target.port) {
            (Protocol::Any, 0) => None,
            (Protocol::Any, _) => Some("a whole address keeps its ports, so the port must be 0"),
            (_, 0) => Some("port 0 cannot be connected to"),
            (_, first) if port.last_from(first).is_none() => Some("its range ends after 65535"),
            _ => None,
        };
        of_port.or_else(|| address_fault(self.target.ip))
    }

    /// Sorts by address, and puts the entry that counts first among repeats.
    pub(crate) fn rank(&self) -> impl Ord + '_ {
        let load = (self.is_backup, Reverse(self.weight));
        (
            self.target,
            self.location,
            self.readiness,
            load,
            &self.hints,
        )
    }
}

pub(super) fn address_fault(ip: IpAddr) -> Option<&'static str> {
    if ip.is_unspecified() || ip.is_multicast() {
        return Some("it is not the address of one host");
    }
    (ip.to_canonical() != ip).then_some("no packet carries an IPv4-mapped address")
}

/// What a node answers to a load balancer's health check: how many distinct, usable addresses of this
/// version the ready, local ones with some weight have. Their ports do not matter.
pub fn count_local_endpoints(
    endpoints: impl IntoIterator<Item = impl Borrow<Endpoint>>,
    version: IpVersion,
) -> usize {
    let serves = |it: &Endpoint| it.is_local() && it.readiness == Readiness::Ready && it.weight > 0;
    let serving = endpoints.into_iter().filter(|it| serves(it.borrow()));
    let addresses = serving.map(|it| it.borrow().target.ip);
    let counts = |&ip: &IpAddr| IpVersion::of(ip) == version && address_fault(ip).is_none();
    foldhash::HashSet::from_iter(addresses.filter(counts)).len()
}

impl From<SocketAddr> for AddrPort {
    fn from(address: SocketAddr) -> Self {
        let (ip, port) = (address.ip(), address.port());
        Self { ip, port }
    }
}

impl From<AddrPort> for SocketAddr {
    fn from(address: AddrPort) -> Self {
        Self::new(address.ip, address.port)
    }
}
