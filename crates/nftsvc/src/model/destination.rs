use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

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
    /// Every protocol, ICMP too. Only a [whole address](crate::Port::whole_address) has it.
    Any,
}

impl Protocol {
    pub(crate) const WITH_PORTS: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];
}

/// What packets are sent to: an address, a protocol and a port or a range of them. At most one
/// Service owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    /// Unspecified for a port on all of the node's addresses.
    pub(crate) ip: IpAddr,
    pub(crate) protocol: Protocol,
    pub(crate) port: u16,
    pub(crate) last: u16,
}

impl Destination {
    pub(crate) fn new(ip: IpAddr, protocol: Protocol, port: u16) -> Self {
        let last = port;
        Self {
            ip,
            protocol,
            port,
            last,
        }
    }

    /// The address, or `None` for a node port or a host port on all of the node's addresses.
    pub fn address(&self) -> Option<IpAddr> {
        (!self.is_on_node()).then_some(self.ip)
    }

    /// The IP version. A node port is one destination in each.
    pub fn version(&self) -> IpVersion {
        IpVersion::of(self.ip)
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The port, or the first of a range. A whole address has 0.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The last port of a range, and otherwise [the port](Self::port).
    pub fn last_port(&self) -> u16 {
        self.last
    }

    /// Whether a packet with this protocol and port belongs here, if it has the address.
    pub fn covers(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol == Protocol::Any
            || (self.protocol == protocol && (self.port..=self.last).contains(&port))
    }

    pub(crate) fn is_range(&self) -> bool {
        self.port != self.last
    }

    pub(crate) fn on_node(self) -> Self {
        let ip = self.version().unspecified();
        Self { ip, ..self }
    }

    pub(crate) fn is_on_node(&self) -> bool {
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

/// Prints as `10.96.0.1:443/tcp`, a range as `192.0.2.1:5000-5999/udp`, and a whole address as
/// `192.0.2.1:0/any`. A port on all of the node's addresses has `0.0.0.0` or `[::]`.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = SocketAddr::new(self.ip, self.port);
        f.pad(&match self.is_range() {
            true => format!("{address}-{}/{}", self.last, self.protocol),
            false => format!("{address}/{}", self.protocol),
        })
    }
}
