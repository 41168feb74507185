//! Which connections to list or delete.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::Flow;
use crate::netlink::Writer;
use crate::value::{CtStatus, IpVersion, Proto};

/// Conditions on tracked connections, all of which must hold.
///
/// The kernel applies the protocol, the destination port and a single IPv4 destination (from Linux
/// 5.8) and [`unanswered`](Self::unanswered) (from 5.15), which makes a search among many connections
/// several times faster. The rest is applied here.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(super) version: IpVersion,
    protocol: Option<Proto>,
    unanswered: bool,
    source: End,
    destination: End,
    reply_source: End,
    reply_destination: End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct End {
    network: Option<IpNet>,
    port: Option<u16>,
}

impl End {
    fn matches(&self, end: SocketAddr) -> bool {
        self.port.is_none_or(|port| port == end.port())
            && self.network.is_none_or(|net| net.contains(&end.ip()))
    }
}

macro_rules! ends {
    ($($end:ident, $port:ident: $what:literal;)*) => {$(
        #[doc = concat!("Only those whose ", $what, " is this address, or is in this network.")]
        pub fn $end(mut self, address: impl Into<IpNet>) -> Self {
            self.$end.network = Some(address.into());
            self
        }

        #[doc = concat!("Only those whose ", $what, " has this port.")]
        pub fn $port(mut self, port: u16) -> Self {
            self.$end.port = Some(port);
            self
        }
    )*};
}

impl Filter {
    /// All connections of one IP version, in all zones.
    pub fn new(version: IpVersion) -> Self {
        let any = End::default();
        Self {
            version,
            protocol: None,
            unanswered: false,
            source: any,
            destination: any,
            reply_source: any,
            reply_destination: any,
        }
    }

    /// Only those of this protocol.
    pub fn protocol(mut self, protocol: Proto) -> Self {
        self.protocol = Some(protocol);
        self
    }

    /// Only those that have seen no reply.
    pub fn unanswered(mut self) -> Self {
        self.unanswered = true;
        self
    }

    ends! {
        source, source_port: "original source";
        destination, destination_port: "original destination";
        reply_source, reply_source_port: "reply source (the real server, after destination NAT)";
        reply_destination, reply_destination_port: "reply destination (the client, after source NAT)";
    }

    /// Whether a connection meets all conditions.
    pub fn matches(&self, flow: &Flow) -> bool {
        flow.version() == self.version
            && self
                .protocol
                .is_none_or(|protocol| protocol == flow.protocol())
            && !(self.unanswered && flow.status().contains(CtStatus::SEEN_REPLY))
            && self.source.matches(flow.original().source())
            && self.destination.matches(flow.original().destination())
            && self.reply_source.matches(flow.reply().source())
            && self.reply_destination.matches(flow.reply().destination())
    }

    /// Writes the kernel's share. IPv6 addresses stay out of it: many kernels invert their test.
    ///
    /// netlink-packet-netfilter has no type for a filter, and drops the nested flag of an untyped one.
    pub(super) fn write(&self, request: &mut Writer) {
        const ORIGINAL: u16 = 1;
        const NETWORK: u16 = 1;
        const IPV4_DESTINATION: u16 = 2;
        const TRANSPORT: u16 = 2;
        const NUMBER: u16 = 1;
        const DESTINATION_PORT: u16 = 3;
        const STATUS: u16 = 3;
        const FILTER: u16 = 25;
        const STATUS_MASK: u16 = 26;
        const BY_DESTINATION: u32 = 1 << 1;
        const BY_NUMBER: u32 = 1 << 3;
        const BY_DESTINATION_PORT: u32 = 1 << 5;

        if self.unanswered {
            request.put(STATUS, &[0; 4]);
            request.put(STATUS_MASK, &u32::from(CtStatus::SEEN_REPLY).to_be_bytes());
        }
        let address = match self.destination.network {
            Some(IpNet::V4(it)) if it.prefix_len() == 32 => Some(it.addr()),
            _ => None,
        };
        let address = address.filter(|_| self.version == IpVersion::V4);
        let has_ports = matches!(self.protocol, Some(Proto::TCP | Proto::UDP));
        let port = self.destination.port.filter(|_| has_ports);
        let conditions = address.map_or(0, |_| BY_DESTINATION)
            | self.protocol.map_or(0, |_| BY_NUMBER)
            | port.map_or(0, |_| BY_DESTINATION_PORT);
        if conditions == 0 {
            return;
        }
        request.nest(ORIGINAL, |tuple| {
            if let Some(address) = address {
                tuple.nest(NETWORK, |it| {
                    _ = it.put(IPV4_DESTINATION, &address.octets())
                });
            }
            if let Some(protocol) = self.protocol {
                tuple.nest(TRANSPORT, |transport| {
                    transport.put(NUMBER, &[protocol.into()]);
                    if let Some(port) = port {
                        transport.put(DESTINATION_PORT, &port.to_be_bytes());
                    }
                });
            }
        });
        request.nest(FILTER, |filter| {
            _ = filter.put(ORIGINAL, &conditions.to_ne_bytes())
        });
    }
}
