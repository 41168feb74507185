//! Finds the flow that a packet belongs to.

use crate::direct::Key;
use crate::frame::{Header, Rest, require};
use crate::kernel::MAPPED;
use crate::layout::Ip;

pub const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const HOP_BY_HOP: u8 = 0;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
const MOST_EXTENSIONS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    First,
    Later,
}

/// An IP header, with its options or extensions.
pub struct Datagram {
    pub source: Ip,
    pub destination: Ip,
    pub protocol: u8,
    pub part: Part,
    pub id: u32,
    /// The length that the header states, and how much of that is the payload.
    pub length: usize,
    payload_length: usize,
    payload: Rest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    None,
    Opens,
    Closes,
    /// It is an ICMP error about one of the flow's replies.
    Error,
}

pub struct Flow {
    pub client: Ip,
    pub port: u16,
    pub to: Key,
    pub signal: Signal,
}

impl Datagram {
    #[inline(always)]
    pub fn read<const V6: bool>(rest: Rest) -> Option<Self> {
        if V6 { Self::v6(rest) } else { Self::v4(rest) }
    }

    #[inline(always)]
    fn v4(rest: Rest) -> Option<Self> {
        let header = rest.header::<20>()?;
        let first = header.get::<0, u8>() as usize;
        let header_length = (first & 15) * 4;
        require(first >> 4 == 4 && header_length >= 20)?;
        let length = u16::from_be(header.get::<2, _>()) as usize;
        let fragment = u16::from_be(header.get::<6, _>());
        Some(Self {
            source: [0, 0, MAPPED, header.get::<12, _>()],
            destination: [0, 0, MAPPED, header.get::<16, _>()],
            protocol: header.get::<9, _>(),
            part: part(fragment & 0x1fff, fragment & 0x2000),
            id: header.get::<4, u16>() as u32,
            length,
            payload_length: length.checked_sub(header_length)?,
            payload: rest.skip(header_length),
        })
    }

    #[inline(always)]
    fn v6(rest: Rest) -> Option<Self> {
        let header = rest.header::<40>()?;
        require(header.get::<0, u8>() >> 4 == 6)?;
        let payload_length = u16::from_be(header.get::<4, _>()) as usize;
        let mut it = Self {
            source: address(rest.skip(8).header()?),
            destination: address(rest.skip(24).header()?),
            protocol: header.get::<6, _>(),
            part: Part::Whole,
            id: 0,
            length: payload_length + 40,
            payload_length,
            payload: rest.skip(40),
        };
        for _ in 0..MOST_EXTENSIONS {
            let is_extension = matches!(it.protocol, HOP_BY_HOP | FRAGMENT | DESTINATION_OPTIONS);
            if !is_extension || it.part == Part::Later {
                break;
            }
            let extension = it.payload.header::<8>()?;
            let mut length = 8;
            if it.protocol == FRAGMENT {
                let fragment = u16::from_be(extension.get::<2, _>());
                it.part = part(fragment >> 3, fragment & 1);
                it.id = extension.get::<4, _>();
            } else {
                length += 8 * extension.get::<1, u8>() as usize;
            }
            it.protocol = extension.get::<0, _>();
            it.payload_length = it.payload_length.checked_sub(length)?;
            it.payload = it.payload.skip(length);
        }
        Some(it)
    }

    /// For any part but a later fragment.
    #[inline(always)]
    pub fn flow<const V6: bool>(&self) -> Option<Flow> {
        let header = self.payload.header::<8>()?;
        require(self.payload_length >= 8)?;
        let signal = match self.protocol {
            UDP => Signal::None,
            TCP => {
                require(self.payload_length >= 20)?;
                signal(self.payload.header::<20>()?.get::<13, _>())
            }
            ICMP if !V6 && matches!(header.get::<0, u8>(), 3 | 11 | 12) => {
                return self.quoted::<V6>();
            }
            ICMPV6 if V6 && matches!(header.get::<0, u8>(), 1..=4) => return self.quoted::<V6>(),
            _ => return None,
        };
        Some(Flow {
            client: self.source,
            port: header.get::<0, _>(),
            to: self.key::<V6>(header.get::<2, _>(), self.protocol),
            signal,
        })
    }

    /// An error goes to the source of the packet that it quotes, so that is a reply from the frontend.
    #[inline(always)]
    fn quoted<const V6: bool>(&self) -> Option<Flow> {
        let reply = Self::read::<V6>(self.payload.skip(8))?;
        let ports = reply.payload.header::<4>()?;
        require(self.payload_length >= 8 + (reply.length - reply.payload_length) + 4)?;
        require(reply.part != Part::Later && is_same(&reply.source, &self.destination))?;
        Some(Flow {
            client: reply.destination,
            port: ports.get::<2, _>(),
            to: self.key::<V6>(ports.get::<0, _>(), reply.protocol),
            signal: Signal::Error,
        })
    }

    #[inline(always)]
    fn key<const V6: bool>(&self, port: u16, protocol: u8) -> Key {
        Key {
            ip: self.destination,
            port,
            protocol,
            is_v4: !V6 as u8,
        }
    }
}

#[inline(always)]
fn part(offset: u16, more: u16) -> Part {
    match (offset, more) {
        (0, 0) => Part::Whole,
        (0, _) => Part::First,
        _ => Part::Later,
    }
}

#[inline(always)]
fn signal(flags: u8) -> Signal {
    const FIN: u8 = 1;
    const SYN: u8 = 2;
    const RST: u8 = 4;
    const ACK: u8 = 16;
    if flags & (FIN | RST) != 0 {
        Signal::Closes
    } else if flags & (SYN | ACK) == SYN {
        Signal::Opens
    } else {
        Signal::None
    }
}

#[inline(always)]
fn address(at: Header<16>) -> Ip {
    [
        at.get::<0, _>(),
        at.get::<4, _>(),
        at.get::<8, _>(),
        at.get::<12, _>(),
    ]
}

/// `==` would call `memcmp`.
#[inline(always)]
pub fn is_same(a: &Ip, b: &Ip) -> bool {
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}
