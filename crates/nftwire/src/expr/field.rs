//! What a named field is. The fields themselves are listed in [`super::fields`].

use std::fmt;

use super::forms::{Call, Kind};
use crate::value::DataType as T;

/// The header from which raw payload is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Base {
    /// The link layer, such as Ethernet.
    Link = 0,
    /// The network layer, such as IP.
    Network = 1,
    /// The transport layer, such as TCP.
    Transport = 2,
    /// What follows the transport header.
    Inner = 3,
}

impl Base {
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        [Self::Link, Self::Network, Self::Transport, Self::Inner]
            .get(number as usize)
            .copied()
    }
}

/// A protocol header, numbered as in the `typeof` user data of `nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Ah = 1,
    Esp = 2,
    Icmp = 4,
    Igmp = 5,
    Udp = 6,
    UdpLite = 7,
    Tcp = 8,
    Dccp = 9,
    Sctp = 10,
    /// The ports of any transport protocol.
    Th = 11,
    Ip = 12,
    Ip6 = 13,
    Icmpv6 = 14,
    Arp = 15,
    Vlan = 16,
    Ether = 17,
}

impl Header {
    const TRANSPORTS: [(Self, u8); 10] = [
        (Self::Tcp, 6),
        (Self::Udp, 17),
        (Self::Sctp, 132),
        (Self::Icmp, 1),
        (Self::Icmpv6, 58),
        (Self::Igmp, 2),
        (Self::Dccp, 33),
        (Self::Esp, 50),
        (Self::Ah, 51),
        (Self::UdpLite, 136),
    ];

    pub fn base(self) -> Base {
        match self {
            Self::Ether | Self::Vlan => Base::Link,
            Self::Ip | Self::Ip6 | Self::Arp => Base::Network,
            _ => Base::Transport,
        }
    }

    pub fn protocol(self) -> Option<u8> {
        Self::TRANSPORTS
            .iter()
            .find(|row| row.0 == self)
            .map(|row| row.1)
    }

    pub fn of_protocol(protocol: u8) -> Option<Self> {
        Self::TRANSPORTS
            .iter()
            .find(|row| row.1 == protocol)
            .map(|row| row.0)
    }
}

/// The types of ICMP or ICMPv6 message that have a field, or that a rule has let through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Messages {
    #[default]
    Any,
    One(u8),
    /// A request and its reply, the lower number first.
    Pair([u8; 2]),
}

impl Messages {
    pub fn types(&self) -> &[u8] {
        match self {
            Self::Any => &[],
            Self::One(only) => std::slice::from_ref(only),
            Self::Pair(both) => both,
        }
    }

    pub fn are_among(self, others: Self) -> bool {
        others == Self::Any
            || self != Self::Any && self.types().iter().all(|it| others.types().contains(it))
    }
}

/// The lists in which the kernel can search for an option, by its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum List {
    Ip6Headers = 0,
    TcpOptions = 1,
    IpOptions = 2,
    SctpChunks = 3,
}

/// Where the kernel finds a field.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    /// A header, the offset in bits, the field's number in `typeof` user data, and for ICMP the
    /// messages that have it.
    Payload(Header, u16, u8, Messages),
    /// A list, an option's number, and as for payload an offset and a number. Without those two
    /// the field says whether the option is present.
    Option(List, u8, Option<(u16, u8)>),
    /// Any other expression of the kernel.
    Call(Call),
}

#[derive(Debug)]
pub(crate) struct Row {
    /// The field's name in `nft`.
    name: &'static str,
    source: Source,
    data_type: T,
    /// A hash of the name, for quick comparisons. A test shows that no two are alike.
    id: u64,
}

impl Row {
    pub const fn new(name: &'static str, source: Source, data_type: T) -> Self {
        let (mut id, mut rest) = (0_u64, name.as_bytes());
        while let [byte, tail @ ..] = rest {
            (id, rest) = (id.wrapping_mul(131).wrapping_add(*byte as u64), tail);
        }
        Self {
            name,
            source,
            data_type,
            id,
        }
    }
}

/// A named property of a packet or of its connection, such as `ip saddr` or `ct state`.
#[derive(Clone, Copy)]
pub struct Field(pub(super) &'static Row);

impl Field {
    /// Finds a field by its name. It panics on an unknown name, so call it only in constants,
    /// where that fails the build.
    pub(super) const fn named(rows: &'static [Row], name: &str) -> Self {
        // Rust 1.88 has no constant comparison of texts.
        const fn same(a: &[u8], b: &[u8]) -> bool {
            match (a, b) {
                ([x, a @ ..], [y, b @ ..]) => x.eq_ignore_ascii_case(y) && same(a, b),
                _ => a.is_empty() && b.is_empty(),
            }
        }
        let mut index = 0;
        while !same(rows[index].name.as_bytes(), name.as_bytes()) {
            index += 1;
        }
        Self(&rows[index])
    }

    /// Its name in `nft`.
    pub fn name(self) -> &'static str {
        self.0.name
    }

    /// The type of its values.
    pub fn data_type(self) -> T {
        self.0.data_type
    }

    pub(crate) fn source(self) -> &'static Source {
        &self.0.source
    }

    /// The kernel's expression that loads it, unless that is `payload`.
    pub(crate) fn call(self) -> Option<Call> {
        match *self.source() {
            Source::Payload(..) => None,
            Source::Call(call) => Some(call),
            Source::Option(list, kind, _) => Some(match self.extent() {
                Some(at) => Kind::Option.with([kind.into(), list as u32, at.offset, at.len]),
                None => Kind::Option.with([kind.into(), list as u32, 0, 1, 1]),
            }),
        }
    }

    pub(crate) fn header(self) -> Option<Header> {
        self.place().map(|place| place.header)
    }

    pub(crate) fn place(self) -> Option<Place> {
        let &Source::Payload(header, offset, _, messages) = self.source() else {
            return None;
        };
        let extent = self.extent_from(offset);
        Some(Place {
            header,
            messages,
            extent,
        })
    }

    /// Where it lies in its header or its option.
    pub(crate) fn extent(self) -> Option<Extent> {
        match *self.source() {
            Source::Payload(_, offset, ..) | Source::Option(_, _, Some((offset, _))) => {
                Some(self.extent_from(offset))
            }
            _ => None,
        }
    }

    fn extent_from(self, offset: u16) -> Extent {
        let (offset, bits) = (u32::from(offset), u32::from(self.data_type().bits));
        let len = (offset % 8 + bits).div_ceil(8);
        Extent {
            offset: offset / 8,
            len,
            bits,
            shift: len * 8 - offset % 8 - bits,
        }
    }
}

/// Where a field of a protocol header is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub header: Header,
    pub messages: Messages,
    extent: Extent,
}

impl std::ops::Deref for Place {
    type Target = Extent;

    fn deref(&self) -> &Extent {
        &self.extent
    }
}

/// The whole bytes that hold a field, and where it lies in them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub offset: u32,
    pub len: u32,
    pub bits: u32,
    /// How many bits follow the field in its last byte.
    pub shift: u32,
}

impl Extent {
    pub fn is_whole(self) -> bool {
        self.bits == self.len * 8
    }

    pub fn mask(self) -> u128 {
        u128::MAX >> (128 - self.bits) << self.shift
    }
}

impl PartialEq for Field {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for Field {}

impl fmt::Debug for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
