//! The rules of iptables-nft. One with a match or a target of iptables is raw from end to end.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use nftsvc::nftwire::prelude::*;
use nftsvc::nftwire::{ChainId, Match, Statement};

use super::xtables::{Translation, half, interface, network, text};

/// Replaces raw rules by what the interpreter can follow of them.
pub fn translate(table: &mut Table) {
    let version = match table.family() {
        Family::Ip => IpVersion::V4,
        Family::Ip6 => IpVersion::V6,
        _ => return,
    };
    for name in Vec::from_iter(table.chains().map(|chain| chain.name().to_owned())) {
        let rules = table.chain_mut(name).into_iter().flat_map(Chain::rules_mut);
        for rule in rules.filter(|rule| rule.is_opaque()) {
            if let Some(translated) = translate_rule(rule, version) {
                *rule = translated;
            }
        }
    }
}

/// What the register holds. iptables uses only one.
#[derive(Clone, Copy)]
enum Loaded {
    Meta(u32),
    /// The header, and the offset in it.
    Payload(u32, u32),
}

fn translate_rule(rule: &Rule, version: IpVersion) -> Option<Rule> {
    let (mut translation, mut loaded, mut mask) = (Translation::default(), None, None);
    for statement in rule.statements() {
        let Statement::Raw(raw) = statement else {
            return None;
        };
        let get = |kind| attribute(&raw.data, kind);
        let value = |kind| attribute(get(kind)?, 1);
        match &*raw.name {
            "counter" => {}
            "meta" => (loaded, mask) = (Some(Loaded::Meta(number(get(2)?)?)), None),
            "payload" => {
                let place = Loaded::Payload(number(get(2)?)?, number(get(3)?)?);
                (loaded, mask) = (Some(place), None);
            }
            "bitwise" => mask = Some(value(4)?),
            "cmp" => {
                let (operator, first) = (number(get(2)?)?, value(3)?);
                let condition = loaded.and_then(|it| compare(version, it, mask, first, first));
                translation.when(condition.filter(|_| operator <= 1), operator == 1);
            }
            "range" => {
                let (first, last) = (value(3)?, value(4)?);
                let condition = loaded.and_then(|it| compare(version, it, mask, first, last));
                translation.when(condition, number(get(2)?)? == 1);
            }
            "match" => translation.extension(&text(get(1)?), number(get(2)?)?, get(3)?),
            "target" => return Some(translation.target(&text(get(1)?), number(get(2)?)?, get(3)?)),
            "immediate" => {
                let chain = || rule.target().map(ChainId::new);
                let code = attribute(attribute(get(2)?, 2)?, 1)?;
                return Some(translation.finish().verdict(match number(code)? as i32 {
                    0 => Verdict::Drop,
                    1 => Verdict::Accept,
                    -3 => Verdict::Jump(chain()?),
                    -4 => Verdict::Goto(chain()?),
                    -5 => Verdict::Return,
                    _ => Verdict::Continue,
                }));
            }
            _ => {
                loaded = None;
                translation.when(None, false);
            }
        }
    }
    Some(Rule::new())
}

fn compare(
    version: IpVersion,
    loaded: Loaded,
    mask: Option<&[u8]>,
    first: &[u8],
    last: &[u8],
) -> Option<Match> {
    use IpVersion::{V4, V6};
    use Loaded::{Meta, Payload};
    let port = |bytes: &[u8]| Some(u16::from_be_bytes(bytes.try_into().ok()?));
    let word = |bytes: &[u8]| Some(u32::from_ne_bytes(bytes.try_into().ok()?));
    let addresses = || network(version, first, mask.unwrap_or(&vec![0xff; first.len()]));
    Some(match (version, loaded) {
        (_, Payload(2, 2)) if mask.is_none() => th::DPORT.eq(port(first)?..=port(last)?),
        _ if first != last => return None,
        (_, Meta(3)) => (meta::MARK.and(mask.map_or(Some(u32::MAX), word)?)).eq(word(first)?),
        (_, Meta(6)) => meta::IIFNAME.eq(interface(first)),
        (_, Meta(7)) => meta::OIFNAME.eq(interface(first)),
        (_, Meta(16)) | (V4, Payload(1, 9)) => meta::L4PROTO.eq(Proto::from(*first.first()?)),
        (V4, Payload(1, 12)) | (V6, Payload(1, 8)) => version.saddr().eq(addresses()?),
        (V4, Payload(1, 16)) | (V6, Payload(1, 24)) => version.daddr().eq(addresses()?),
        _ => return None,
    })
}

fn attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    const FLAGS: u16 = 0xc000;
    loop {
        let length = usize::from(half(attributes, 0)?);
        let payload = attributes.get(4..length)?;
        if half(attributes, 2)? & !FLAGS == kind {
            return Some(payload);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(bytes.try_into().ok()?))
}
