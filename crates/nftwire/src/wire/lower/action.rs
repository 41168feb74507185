//! Address translation and rejection.

use super::state::Lowering;
use crate::model::{Content, Family, Nat, NatKind, Reject, Span};
use crate::value::{DataType, IpVersion};
use crate::wire::attr::{masq, nat, redir, tproxy};
use crate::wire::common::Encoded;
use crate::wire::register::{register, words};

impl Lowering<'_> {
    /// Loads a span from `word` on, and returns the words of its two ends.
    fn span(&mut self, span: &Span, word: u32, wanted: DataType) -> Encoded<[Option<u32>; 2]> {
        self.load_as(&span.first, word, wanted)?;
        if let Some(last) = &span.last {
            self.load_as(last, word + 4, wanted)?;
            return Ok([Some(word), Some(word + 4)]);
        }
        let ranges = span
            .first
            .map(self.sets)
            .filter(|map| matches!(map.content, Content::Ranges(_)));
        Ok([
            Some(word),
            ranges.map(|map| word + words(map.value_len() / 2)),
        ])
    }

    pub(super) fn nat(&mut self, translation: &Nat) -> Encoded {
        let version = translation.version(self.sets);
        if version
            .zip(self.context.version())
            .is_some_and(|(target, packet)| target != packet)
        {
            return Err("its target has another IP version than the packets that it is for".into());
        }
        let spans = || translation.address.iter().chain(&translation.port);
        match translation.kind {
            NatKind::Masquerade | NatKind::Redirect if translation.address.is_some() => {
                return Err("the kernel chooses its address, so it takes only ports".into());
            }
            NatKind::Tproxy
                if translation.flags.0 != 0
                    || spans().count() == 0
                    || spans().any(|it| it.last.is_some()) =>
            {
                return Err("`tproxy` takes one address, one port or both, and no flags".into());
            }
            _ => {}
        }
        let (mut addresses, mut ports, mut free) = ([None; 2], [None; 2], 0);
        if let Some(span) = &translation.address {
            let address = version.unwrap_or(IpVersion::V4).data_type();
            addresses = self.span(span, 0, address)?;
            free = if addresses[1].is_some() { 8 } else { 4 };
            if span
                .first
                .map(self.sets)
                .is_some_and(|map| map.value_types().len() > 1)
            {
                ports = addresses.map(|word| Some(word? + words(address.size())));
            }
        }
        if let Some(span) = &translation.port {
            ports = self.span(span, free, DataType::PORT)?;
        }
        let family = version.map_or(self.table.family, IpVersion::family) as u32;
        // The kernel's flag for "a port is given".
        let flags = translation.flags.0 | if ports[0].is_some() { 2 } else { 0 };
        let (name, registers, flags_kind): (_, &[u16], _) = match translation.kind {
            NatKind::Snat | NatKind::Dnat => (
                "nat",
                &[
                    nat::PORT_MIN,
                    nat::PORT_MAX,
                    nat::ADDRESS_MIN,
                    nat::ADDRESS_MAX,
                ],
                Some(nat::FLAGS),
            ),
            NatKind::Masquerade => ("masq", &[masq::PORT_MIN, masq::PORT_MAX], Some(masq::FLAGS)),
            NatKind::Redirect => (
                "redir",
                &[redir::PORT_MIN, redir::PORT_MAX],
                Some(redir::FLAGS),
            ),
            NatKind::Tproxy => ("tproxy", &[tproxy::PORT, 0, tproxy::ADDRESS], None),
        };
        self.emit(name, |out| {
            match translation.kind {
                NatKind::Snat | NatKind::Dnat => out
                    .u32(nat::TYPE, translation.kind as u32)
                    .u32(nat::FAMILY, family),
                NatKind::Tproxy => out.u32(
                    tproxy::FAMILY,
                    if family == Family::Inet as u32 {
                        0
                    } else {
                        family
                    },
                ),
                _ => out,
            };
            for (&kind, word) in registers.iter().zip(ports.into_iter().chain(addresses)) {
                word.into_iter()
                    .for_each(|word| _ = out.u32(kind, register(word)));
            }
            flags_kind
                .filter(|_| flags != 0)
                .into_iter()
                .for_each(|kind| _ = out.u32(kind, flags));
        });
        Ok(())
    }

    /// The kernel's type of answer: 0 is ICMP of the packet's version, 1 a reset, 2 ICMP of either.
    pub(super) fn reject_code(&self, answer: Reject) -> (u32, u8) {
        let Some(index) = Reject::COMMON.iter().position(|row| row.0 == answer) else {
            return if let Reject::Icmp(code) | Reject::Icmpv6(code) = answer {
                (0, code)
            } else {
                (1, 0)
            };
        };
        // `nft` writes a plain `reject` for one version wherever it knows which.
        let plain = self
            .context
            .version()
            .filter(|_| answer == Reject::PortUnreachable);
        match self.table.family.version().or(plain) {
            Some(IpVersion::V4) => (0, Reject::COMMON[index].1),
            Some(IpVersion::V6) => (0, Reject::COMMON[index].2),
            None => (2, index as u8),
        }
    }
}
