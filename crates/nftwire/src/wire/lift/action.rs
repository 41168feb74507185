//! Address translation and rejection.

use super::state::Lifter;
use crate::model::{Content, Nat, NatKind, Reject, Span};
use crate::netlink::Attributes;
use crate::value::{DataType, IpVersion, NatFlags};
use crate::wire::attr::{masq, nat, redir, tproxy};
use crate::wire::register::{word, words};

impl Lifter<'_> {
    fn span(&mut self, [first, last]: [Option<u32>; 2], wanted: DataType) -> Option<Option<Span>> {
        let Some(start) = self.optional(first, wanted)? else {
            return Some(None);
        };
        let distance = last
            .filter(|_| last != first)
            .map(|last| word(last)?.checked_sub(word(first?)?));
        match start
            .map(self.surroundings.table)
            .filter(|map| matches!(map.content, Content::Ranges(_)))
        {
            Some(map) => (distance == Some(Some(words(map.value_len() / 2))))
                .then_some(Some(Span::new(start, None))),
            None => Some(Some(Span::new(start, self.optional(last, wanted)?))),
        }
    }

    pub(super) fn nat(&mut self, name: &[u8], a: Attributes<'_>) -> Option<Nat> {
        let pair = |first, last| [a.u32(first), a.u32(last)];
        let (kind, family, addresses, ports, flags) = match name {
            b"nat" => {
                let kind = if a.u32(nat::TYPE)? == 0 {
                    NatKind::Snat
                } else {
                    NatKind::Dnat
                };
                let (addresses, ports) = (
                    pair(nat::ADDRESS_MIN, nat::ADDRESS_MAX),
                    pair(nat::PORT_MIN, nat::PORT_MAX),
                );
                (
                    kind,
                    a.u32(nat::FAMILY),
                    addresses,
                    ports,
                    a.u32(nat::FLAGS),
                )
            }
            b"masq" => (
                NatKind::Masquerade,
                None,
                [None; 2],
                pair(masq::PORT_MIN, masq::PORT_MAX),
                a.u32(masq::FLAGS),
            ),
            b"redir" => (
                NatKind::Redirect,
                None,
                [None; 2],
                pair(redir::PORT_MIN, redir::PORT_MAX),
                a.u32(redir::FLAGS),
            ),
            _ => (
                NatKind::Tproxy,
                a.u32(tproxy::FAMILY),
                [a.u32(tproxy::ADDRESS), None],
                [a.u32(tproxy::PORT), None],
                None,
            ),
        };
        let version = family
            .and_then(|number| crate::Family::from_number(number.try_into().ok()?)?.version());
        let data_type = version.unwrap_or(IpVersion::V4).data_type();
        let address = self.span(addresses, data_type)?;
        let map = address
            .as_ref()
            .and_then(|span| span.first.map(self.surroundings.table));
        let port = match map.filter(|map| map.value_types().len() > 1) {
            Some(_) => (word(ports[0]?)? == word(addresses[0]?)? + words(data_type.size()))
                .then_some(None)?,
            None => self.span(ports, DataType::PORT)?,
        };
        let only = version
            .filter(|_| address.is_none() && self.surroundings.table.family.version().is_none());
        // The kernel's two lowest flags say whether an address and a port are given, which we know
        // already.
        let flags = NatFlags(flags.unwrap_or(0) & !3);
        (flags.0 & !0x5c == 0).then_some(Nat {
            kind,
            address,
            port,
            flags,
            only,
        })
    }

    pub(super) fn reject(&self, kind: u32, code: Option<u8>) -> Option<Reject> {
        let (code, version) = match kind {
            0 => (code?, self.context.version()?),
            1 => return Some(Reject::TcpReset),
            _ => return Reject::COMMON.get(usize::from(code?)).map(|row| row.0),
        };
        let common = Reject::COMMON.iter().find(|row| {
            code == if version == IpVersion::V4 {
                row.1
            } else {
                row.2
            }
        });
        let one_version = self.surroundings.table.family.version().is_some();
        let common = common
            .map(|row| row.0)
            .filter(|&answer| one_version || answer == Reject::PortUnreachable);
        common.or(Some(if version == IpVersion::V4 {
            Reject::Icmp(code)
        } else {
            Reject::Icmpv6(code)
        }))
    }
}
