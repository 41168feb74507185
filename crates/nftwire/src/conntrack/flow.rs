//! One tracked connection.

use std::fmt;
use std::net::SocketAddr;

use netlink_packet_core::{DecodeError, Emitable, Nla, ParseableParametrized};
use netlink_packet_netfilter::conntrack::{
    self as wire, ConntrackAttribute as Attribute, ConntrackMessage,
};

use crate::netlink::Writer;
use crate::value::{CtStatus, IpVersion, Proto};

const ID: u16 = 12;
const ZONE: u16 = 18;
const TCP_SYN_SENT: u8 = 1;

/// The addresses of the packets that go one way. Ports are 0 if the protocol has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Direction {
    source: SocketAddr,
    destination: SocketAddr,
}

impl Direction {
    /// Where they come from.
    pub fn source(&self) -> SocketAddr {
        self.source
    }

    /// Where they go.
    pub fn destination(&self) -> SocketAddr {
        self.destination
    }

    fn parse(tuple: &[wire::Tuple]) -> Option<(Self, Proto)> {
        let (mut source, mut destination, mut protocol, mut ports) = (None, None, None, [0; 2]);
        for part in tuple {
            match part {
                wire::Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                    wire::IPTuple::SourceAddress(address) => source = Some(*address),
                    wire::IPTuple::DestinationAddress(address) => destination = Some(*address),
                    _ => {}
                }),
                wire::Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                    wire::ProtoTuple::Protocol(number) => protocol = Some(u8::from(*number)),
                    wire::ProtoTuple::SourcePort(port) => ports[0] = *port,
                    wire::ProtoTuple::DestinationPort(port) => ports[1] = *port,
                    _ => {}
                }),
                _ => {}
            }
        }
        let direction = Self {
            source: (source?, ports[0]).into(),
            destination: (destination?, ports[1]).into(),
        };
        Some((direction, protocol?.into()))
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.source, self.destination)
    }
}

/// A tracked connection, as it was when it was read.
#[derive(Clone)]
pub struct Flow {
    protocol: Proto,
    original: Direction,
    reply: Direction,
    status: CtStatus,
    mark: u32,
    is_syn_sent: bool,
    /// The original tuple, the zone and the id as the kernel gave them, which single this entry out.
    identity: Vec<Attribute>,
}

impl Flow {
    /// The transport protocol.
    pub fn protocol(&self) -> Proto {
        self.protocol
    }

    /// The first packet, before any translation.
    pub fn original(&self) -> Direction {
        self.original
    }

    /// The replies, as they arrive. After destination NAT their source is the real server.
    pub fn reply(&self) -> Direction {
        self.reply
    }

    /// What has happened to it.
    pub fn status(&self) -> CtStatus {
        self.status
    }

    /// Its `ct mark`.
    pub fn mark(&self) -> u32 {
        self.mark
    }

    /// Whether its destination is translated.
    pub fn is_dnat(&self) -> bool {
        self.status.contains(CtStatus::DNAT)
    }

    /// Whether its source is translated.
    pub fn is_snat(&self) -> bool {
        self.status.contains(CtStatus::SNAT)
    }

    /// Whether it is a TCP connection that has sent its SYN and had no answer. One that conntrack
    /// has picked up half way is not, though it may have seen no reply either.
    pub fn is_tcp_attempt(&self) -> bool {
        self.is_syn_sent && !self.status.contains(CtStatus::SEEN_REPLY)
    }

    pub(super) fn version(&self) -> IpVersion {
        IpVersion::of(self.original.source.ip())
    }

    /// Reads the attributes of a dumped entry.
    pub(super) fn parse(attributes: &[u8]) -> Result<Self, DecodeError> {
        let ConntrackMessage::New(mut identity) =
            ConntrackMessage::parse_with_param(attributes, super::NEW)?
        else {
            return Err("not a connection".into());
        };
        let (mut original, mut reply, mut status, mut mark) = (None, None, 0, 0);
        let mut is_syn_sent = false;
        identity.retain(|attribute| {
            match attribute {
                Attribute::CtaTupleOrig(tuple) => original = Direction::parse(tuple),
                Attribute::CtaTupleReply(tuple) => reply = Direction::parse(tuple),
                Attribute::CtaStatus(bits) => status = bits.bits(),
                Attribute::CtaMark(value) => mark = *value,
                Attribute::CtaProtoInfo(info) => {
                    let sent = wire::ProtoInfoTCP::State(TCP_SYN_SENT);
                    is_syn_sent =
                        matches!(&info[..], [wire::ProtoInfo::TCP(it)] if it.contains(&sent));
                }
                _ => {}
            }
            matches!(attribute, Attribute::CtaTupleOrig(_)) || matches!(attribute.kind(), ID | ZONE)
        });
        // A request to delete that lacks the tuple would empty the whole table.
        let ((original, protocol), (reply, _)) = original
            .zip(reply)
            .ok_or("a connection without addresses")?;
        Ok(Self {
            protocol,
            original,
            reply,
            status: status.into(),
            mark,
            is_syn_sent,
            identity,
        })
    }

    pub(super) fn write_identity(&self, request: &mut Writer, scratch: &mut Vec<u8>) {
        let attributes = self.identity.as_slice();
        scratch.clear();
        scratch.resize(attributes.buffer_len(), 0);
        attributes.emit(scratch);
        request.raw(scratch);
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}, reply {}",
            self.protocol, self.original, self.reply
        )
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Flow({self})")
    }
}
