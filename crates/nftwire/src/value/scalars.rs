//! Small types for packet fields that are more than a number.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::BitOr;

use super::{DataType, Plain};

/// IPv4 or IPv6, for programs that choose at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpVersion {
    /// The version of an address.
    pub const fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    /// `0.0.0.0` or `::`.
    pub const fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            Self::V6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        }
    }

    pub(crate) fn of_size(address_size: usize) -> Option<Self> {
        match address_size {
            4 => Some(Self::V4),
            16 => Some(Self::V6),
            _ => None,
        }
    }

    pub(crate) fn data_type(self) -> DataType {
        if self == Self::V4 {
            DataType::IPV4
        } else {
            DataType::IPV6
        }
    }
}

impl fmt::Display for IpVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($raw:ty) $(as $data_type:ident)? { $($(#[$each:meta])* $constant:ident = $value:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) $raw);

        impl $name {
            $($(#[$each])* pub const $constant: Self = Self($value);)*
        }

        impl From<$raw> for $name {
            fn from(raw: $raw) -> Self {
                Self(raw)
            }
        }

        impl From<$name> for $raw {
            fn from(value: $name) -> Self {
                value.0
            }
        }

        $(impl Plain for $name {
            #[inline]
            fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
                self.0.with_bytes(then)
            }

            #[inline]
            fn read(bytes: &[u8]) -> Option<Self> {
                <$raw>::read(bytes).map(Self)
            }

            #[inline]
            fn suits(data_type: DataType) -> bool {
                data_type.id == DataType::$data_type.id
            }
        })?
    };
}

macro_rules! flags {
    ($($name:ident)*) => {$(
        impl BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl $name {
            /// Whether all of `flags` are set.
            pub const fn contains(self, flags: Self) -> bool {
                self.0 & flags.0 == flags.0
            }
        }
    )*};
}

flags!(CtState CtStatus TcpFlags NatFlags LogFlags QueueFlags);

number! {
    /// A transport protocol, by its IANA number.
    Proto(u8) as PROTO {
        /// ICMP for IPv4.
        ICMP = 1,
        /// TCP.
        TCP = 6,
        /// UDP.
        UDP = 17,
        /// ICMP for IPv6.
        ICMPV6 = 58,
        /// SCTP.
        SCTP = 132,
    }
}

impl fmt::Display for Proto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DataType::PROTO.symbol(self.0.into()) {
            Some(name) => f.pad(name),
            None => self.0.fmt(f),
        }
    }
}

number! {
    /// How a packet relates to a tracked connection. A packet has one state, so test for several
    /// with [`any_of`](crate::Expr::any_of) and `|`, and not with `eq`.
    CtState(u32) as CT_STATE {
        /// It fits no connection and cannot start one.
        INVALID = 1,
        /// Its connection has seen packets in both directions.
        ESTABLISHED = 2,
        /// Another connection expects it, as with an ICMP error.
        RELATED = 4,
        /// Its connection has seen no reply yet.
        NEW = 8,
        /// It is exempt from tracking.
        UNTRACKED = 64,
    }
}

number! {
    /// What has happened to a tracked connection. Combine flags with `|`.
    CtStatus(u32) as CT_STATUS {
        /// A helper expected it.
        EXPECTED = 1,
        /// It has seen a reply.
        SEEN_REPLY = 2,
        /// It is not evicted when the table is full.
        ASSURED = 4,
        /// Its first packet has passed all hooks.
        CONFIRMED = 8,
        /// Its source is translated.
        SNAT = 16,
        /// Its destination is translated.
        DNAT = 32,
    }
}

number! {
    /// The flags of a TCP header. Combine them with `|`.
    TcpFlags(u8) as TCP_FLAG {
        /// No more data.
        FIN = 1,
        /// Open a connection.
        SYN = 2,
        /// Reset the connection.
        RST = 4,
        /// Push the data.
        PSH = 8,
        /// The acknowledgement number counts.
        ACK = 16,
        /// The urgent pointer counts.
        URG = 32,
        /// Congestion was seen.
        ECN = 64,
        /// The congestion window was reduced.
        CWR = 128,
    }
}

number! {
    /// What the routing table says of an address.
    AddrType(u32) as ADDR_TYPE {
        /// Another host.
        UNICAST = 1,
        /// This host.
        LOCAL = 2,
        /// A broadcast address.
        BROADCAST = 3,
        /// An anycast address.
        ANYCAST = 4,
        /// A multicast group.
        MULTICAST = 5,
        /// Routed into a black hole.
        BLACKHOLE = 6,
        /// Without a route.
        UNREACHABLE = 7,
        /// Administratively prohibited.
        PROHIBIT = 8,
    }
}

number! {
    /// Options of address translation. Combine them with `|`.
    NatFlags(u32) {
        /// Choose the port by a hash.
        RANDOM = 4,
        /// Give a client the same address for each connection.
        PERSISTENT = 8,
        /// Choose the port at random, so that concurrent connections rarely collide.
        FULLY_RANDOM = 16,
        /// Translate a whole network, and keep each address's host part.
        PREFIX = 64,
    }
}

number! {
    /// What else a line of the kernel's log shows. Combine flags with `|`.
    LogFlags(u32) {
        /// TCP's sequence numbers.
        TCP_SEQUENCE = 1,
        /// TCP's options.
        TCP_OPTIONS = 2,
        /// IP's options.
        IP_OPTIONS = 4,
        /// The user who owns the socket.
        SKUID = 8,
        /// The Ethernet header, decoded.
        ETHER = 32,
    }
}

number! {
    /// Options of `queue`. Combine them with `|`.
    QueueFlags(u16) {
        /// Accept the packet if no program listens.
        BYPASS = 1,
        /// Choose among several queues by the processor, and not by the flow.
        FANOUT = 2,
    }
}

number! {
    /// Whom the link layer addressed.
    PacketType(u8) as PACKET_TYPE {
        /// This host.
        HOST = 0,
        /// All hosts.
        BROADCAST = 1,
        /// A group.
        MULTICAST = 2,
        /// Another host.
        OTHER = 3,
    }
}

/// The name of a network interface, or another short name such as a helper's. One of over 15 bytes
/// is refused at commit.
///
/// A `*` in it is just that character. Wildcards are [patterns](crate::Pattern) of a rule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IfName([u8; 16]);

impl From<&str> for IfName {
    fn from(name: &str) -> Self {
        let mut bytes = [0; 16];
        bytes
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(slot, byte)| *slot = byte);
        Self(bytes)
    }
}

impl Plain for IfName {
    fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
        // A name of 16 bytes or more has no room for its NUL. Give it the wrong length, so that the
        // commit refuses it instead of matching a shortened name.
        then(if self.0[15] == 0 {
            &self.0
        } else {
            &self.0[..15]
        })
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    fn suits(data_type: DataType) -> bool {
        data_type == DataType::IFNAME || data_type == DataType::STRING
    }
}

impl fmt::Display for IfName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

impl fmt::Debug for IfName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}
