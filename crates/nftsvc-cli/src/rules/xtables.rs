//! iptables' matches and targets, as they treat the first packet of a connection.
//!
//! The offsets are those of the structures in `linux/netfilter/xt_*.h`.

use nftsvc::IpNet;
use nftsvc::nftwire::prelude::*;
use nftsvc::nftwire::{Comparison, Match, RawExpression};

/// A rule on its way from iptables' form.
#[derive(Default)]
pub struct Translation {
    rule: Rule,
    /// Whether it has a condition that we cannot follow.
    is_partial: bool,
}

impl Translation {
    pub fn when(&mut self, condition: Option<Match>, is_inverted: bool) {
        let Some(mut condition) = condition else {
            self.is_partial = true;
            return;
        };
        if is_inverted {
            condition.comparison = match condition.comparison {
                Comparison::Eq => Comparison::Ne,
                _ => Comparison::Eq,
            };
        }
        self.rule = std::mem::take(&mut self.rule).when(condition);
    }

    pub fn extension(&mut self, name: &str, revision: u32, data: &[u8]) {
        if !matches!(name, "comment" | "nfacct") {
            let (condition, is_inverted) = condition(name, revision, data).unzip();
            self.when(condition, is_inverted == Some(true));
        }
    }

    /// The conditions. The interpreter gives up at the rule only if all those that it knows hold.
    pub fn finish(self) -> Rule {
        match self.is_partial {
            true => self.rule.raw(RawExpression::new("match")),
            false => self.rule,
        }
    }

    pub fn target(self, name: &str, revision: u32, data: &[u8]) -> Rule {
        match (name, revision, word(data, 0).zip(word(data, 4))) {
            ("REJECT", ..) => self.finish().reject(),
            ("MARK", 2, Some((mark, mask))) => {
                (self.finish()).set(meta::MARK, meta::MARK.and(!mask).xor(mark))
            }
            ("NFQUEUE", ..) => self.finish().raw(RawExpression::new("target")),
            // The others that a filter table can have let the packet go on.
            _ => self.rule,
        }
    }
}

/// With whether it is inverted.
fn condition(name: &str, revision: u32, data: &[u8]) -> Option<(Match, bool)> {
    const NEW: u16 = 1 << 3;
    const DNAT: u16 = 1 << 7;
    let in_state = |states: u16| match (states & NEW != 0, states & DNAT != 0) {
        (true, _) => ct::STATE.eq(CtState::NEW),
        (false, true) => ct::STATUS.any_of(CtStatus::DNAT),
        (false, false) => ct::STATE.ne(CtState::NEW),
    };
    let byte = |at: usize| data.get(at).copied();
    Some(match (name, revision) {
        ("conntrack", 2..) => {
            const BY_STATE: u16 = 1;
            const SPELLED_AS_STATE: u16 = 1 << 13;
            (half(data, 146)? & !SPELLED_AS_STATE == BY_STATE).then_some(())?;
            (in_state(half(data, 150)?), half(data, 148)? & BY_STATE != 0)
        }
        ("state", _) => (in_state(word(data, 0)? as u16 & NEW), false),
        ("mark", 1) => {
            let marked = meta::MARK.and(word(data, 4)?).eq(word(data, 0)?);
            (marked, byte(8)? != 0)
        }
        ("tcp" | "udp", _) => {
            const SYN: u8 = 2;
            const NOT_DESTINATION: u8 = 2;
            let inverted = byte(if name == "tcp" { 11 } else { 8 })?;
            let takes_syn = name == "udp" || (byte(8)? == 0 && byte(9)? & SYN == byte(10)?);
            let any_source = (half(data, 0)?, half(data, 2)?) == (0, u16::MAX);
            (takes_syn && any_source && inverted & !NOT_DESTINATION == 0).then_some(())?;
            (th::DPORT.eq(half(data, 4)?..=half(data, 6)?), inverted != 0)
        }
        ("multiport", 1) => {
            const DESTINATION: u8 = 1;
            (byte(0)? == DESTINATION).then_some(())?;
            let (mut ranges, mut at) = (Vec::new(), 0);
            while at < byte(1)?.into() {
                let last = at + usize::from(byte(32 + at)? != 0);
                ranges.push(half(data, 2 + 2 * at)?..=half(data, 2 + 2 * last)?);
                at = last + 1;
            }
            (th::DPORT.eq(ranges), byte(47)? != 0)
        }
        ("addrtype", 1) => {
            const LOCAL: u16 = 1 << 2;
            const NOT_DESTINATION: u32 = 2;
            let (types, flags) = ((half(data, 0)?, half(data, 2)?), word(data, 4)?);
            (types == (0, LOCAL) && flags & !NOT_DESTINATION == 0).then_some(())?;
            (fib::DADDR_TYPE.eq(AddrType::LOCAL), flags != 0)
        }
        _ => return None,
    })
}

/// The beginning of an address, under a mask.
pub fn network(version: IpVersion, address: &[u8], mask: &[u8]) -> Option<IpNet> {
    let ip = |bytes: &[u8]| {
        let mut whole = [0; 16];
        whole.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(match version {
            IpVersion::V4 => (*whole.first_chunk::<4>()?).into(),
            IpVersion::V6 => whole.into(),
        })
    };
    IpNet::with_netmask(ip(address)?, ip(mask)?).ok()
}

/// An interface's name with its NUL, or else a prefix, as nftwire spells it.
pub fn interface(name: &[u8]) -> String {
    format!("{}{}", text(name), if name.contains(&0) { "" } else { "*" })
}

/// Up to the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

pub fn half(data: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*data.get(at..)?.first_chunk()?))
}

pub fn word(data: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*data.get(at..)?.first_chunk()?))
}
