use std::fmt;
use std::net::{IpAddr, SocketAddr};

use nftwire::eval;

use crate::layout::proto;
use crate::model::{Destination, Protocol};

/// For rules that read a port that was not given: the first that Linux gives to clients.
const USUAL_SOURCE_PORT: u16 = 32768;

/// The first packet of a connection.
///
/// If its source is an address of the node, the node sends it. Otherwise it arrives from outside or
/// from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Packet {
    pub(super) source: IpAddr,
    pub(super) source_port: Option<u16>,
    pub(super) destination: Destination,
    interface: Option<String>,
    mark: u32,
}

impl Packet {
    /// A packet from any port of `source`.
    pub fn new(
        protocol: Protocol,
        source: impl Into<IpAddr>,
        destination: impl Into<SocketAddr>,
    ) -> Self {
        let destination = destination.into();
        // A socket sends IPv4 to an address that is mapped into IPv6.
        let (ip, port) = (destination.ip().to_canonical(), destination.port());
        Self {
            source: source.into().to_canonical(),
            source_port: None,
            destination: Destination::new(ip, protocol, port),
            interface: None,
            mark: 0,
        }
    }

    /// A TCP packet.
    pub fn tcp(source: impl Into<IpAddr>, destination: impl Into<SocketAddr>) -> Self {
        Self::new(Protocol::Tcp, source, destination)
    }

    /// A UDP packet.
    pub fn udp(source: impl Into<IpAddr>, destination: impl Into<SocketAddr>) -> Self {
        Self::new(Protocol::Udp, source, destination)
    }

    /// An SCTP packet.
    pub fn sctp(source: impl Into<IpAddr>, destination: impl Into<SocketAddr>) -> Self {
        Self::new(Protocol::Sctp, source, destination)
    }

    /// Sets the client's port, which decides a [flow hash](crate::Balancing::FlowHash). Without it
    /// the odds are those of many connections.
    pub fn source_port(mut self, port: u16) -> Self {
        self.source_port = Some(port);
        self
    }

    /// Names the interface that it arrives on, which matters where [pods](crate::Pods) are
    /// recognised by theirs. Without it, no rule knows the interface.
    pub fn arriving_on(mut self, interface: impl Into<String>) -> Self {
        self.interface = Some(interface.into());
        self
    }

    /// Sets the mark that it starts with.
    pub fn mark(mut self, mark: u32) -> Self {
        self.mark = mark;
        self
    }

    /// The client's address.
    pub fn source(&self) -> IpAddr {
        self.source
    }

    /// The client's port, if it was set.
    pub fn get_source_port(&self) -> Option<u16> {
        self.source_port
    }

    /// The interface that it arrives on, if one was given.
    pub fn get_interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// Where it is sent to.
    pub fn destination(&self) -> SocketAddr {
        (self.destination.ip, self.destination.port).into()
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.destination.protocol
    }

    pub(super) fn lower(&self, from_node: bool) -> eval::Packet {
        let source = (self.source, self.source_port.unwrap_or(USUAL_SOURCE_PORT));
        let packet = eval::Packet::new(proto(self.protocol()), source, self.destination());
        match from_node {
            true => packet,
            false => packet.arriving_on(self.interface.clone().unwrap_or_default()),
        }
        .mark(self.mark)
    }
}

/// Prints as `203.0.113.7 -> 192.0.2.1:443/tcp`.
impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source_port {
            Some(port) => SocketAddr::new(self.source, port).fmt(f)?,
            None => self.source.fmt(f)?,
        }
        write!(f, " -> {}", self.destination)
    }
}
