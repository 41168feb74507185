//! The values of expressions, and lookups in sets.

use std::borrow::Cow;
use std::net::IpAddr;

use super::flow::{Flow, Tracking};
use super::jhash::jhash;
use super::rules::Site;
use crate::expr::{Base, Expression, Fib, Field, Hash, Header};
use crate::model::{AnySet, Datum, Element, Hook, Name, SetRef, Statement};
use crate::value::{
    AddrType, CtState, IfName, IpVersion, Proto, TcpFlags, Value, layout, number, swap_host_order,
};

/// The most combinations of random numbers that are tried for one statement.
const MOST_DRAWS: u64 = 1 << 20;

/// The elements that lookups found, with the names of their sets.
pub type Found<'a> = Vec<(&'a Name, &'a Element)>;

/// Why an expression has no value.
pub enum Stop {
    /// The packet lacks the field, or a map lacks the key. As in the kernel, the rule ends.
    Miss,
    Unknown(String),
}

pub fn unknown<T>(cause: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Unknown(cause.into()))
}

/// One statement's view of a packet. It is evaluated once for each combination of the random
/// numbers that it draws.
pub struct Reading<'r, 'a> {
    pub site: &'r Site<'a>,
    pub flow: &'r Flow,
    pub found: Found<'a>,
    /// The result and the modulus of each draw, which count up like an odometer.
    draws: Vec<(u32, u32)>,
    drawn: usize,
}

impl<'r, 'a> Reading<'r, 'a> {
    pub fn new(site: &'r Site<'a>, flow: &'r Flow) -> Self {
        Self {
            site,
            flow,
            found: Vec::new(),
            draws: Vec::new(),
            drawn: 0,
        }
    }

    pub fn ways(&self) -> u64 {
        self.draws
            .iter()
            .map(|&(_, modulus)| u64::from(modulus))
            .product()
    }

    pub fn odds(&self) -> f64 {
        1.0 / self.ways() as f64
    }

    /// Starts over with the next results, unless these were the last.
    pub fn next_draws(&mut self) -> bool {
        self.found.clear();
        self.drawn = 0;
        while let Some((result, modulus)) = self.draws.pop() {
            if result + 1 < modulus {
                self.draws.push((result + 1, modulus));
                return true;
            }
        }
        false
    }

    fn draw(&mut self, modulus: u32) -> Result<u32, Stop> {
        if modulus <= 1 {
            return Ok(0);
        }
        if self.drawn == self.draws.len() {
            self.draws.push((0, modulus));
            if self.ways() > MOST_DRAWS {
                return unknown(format!("a draw has over {MOST_DRAWS} results"));
            }
        }
        self.drawn += 1;
        Ok(self.draws[self.drawn - 1].0)
    }

    pub fn value(&mut self, expression: &'a Expression) -> Result<Value, Stop> {
        Ok(match expression {
            Expression::Constant(value) => value.clone(),
            Expression::Field(field) => self.field(*field)?,
            Expression::Payload { base, offset, len } => self.payload(*base, *offset, *len)?,
            Expression::Fib(fib) => self.fib(*fib)?,
            Expression::Numgen {
                modulus, offset, ..
            } => self.draw(*modulus)?.wrapping_add(*offset).into(),
            Expression::Hash(hash) => self.hash(hash)?.into(),
            Expression::Instruction(_) => return unknown(format!("{expression} is not known")),
            Expression::Concat(parts) => {
                let mut bytes = Vec::with_capacity(48);
                for part in parts.iter() {
                    bytes.extend_from_slice(&self.value(part)?);
                    bytes.resize(bytes.len().next_multiple_of(4), 0);
                }
                Value::new(&bytes)
            }
            Expression::Bitwise(bitwise) => {
                let kept = self.value(&bitwise.input)?.zip(&bitwise.mask, |a, b| a & b);
                kept.zip(&bitwise.xor, |a, b| a ^ b)
            }
            Expression::Shift(input, bits) => {
                let value = self.value(input)?;
                let shift = if *bits < 0 {
                    u128::unbounded_shr
                } else {
                    u128::unbounded_shl
                };
                Value::from_number(
                    shift(number(&value), bits.unsigned_abs().into()),
                    value.len().max(4),
                )
            }
            Expression::Map(key, map) => {
                let key = self.value(key)?;
                match &*self.find(map, &key)?.ok_or(Stop::Miss)? {
                    Datum::Value(value) => value.clone(),
                    _ => return unknown("a map holds no value"),
                }
            }
        })
    }

    fn hash(&mut self, hash: &'a Hash) -> Result<u32, Stop> {
        let (Some(input), Some(seed)) = (&hash.input, hash.seed) else {
            return unknown("the kernel chooses the seed of a hash");
        };
        let mut bytes = self.value(input)?;
        let types: Option<Vec<_>> = input
            .parts()
            .iter()
            .map(|part| part.data_type(self.site.table))
            .collect();
        let Some(types) = types else {
            return unknown("the byte order of a hash's input is not known");
        };
        swap_host_order(bytes.bytes_mut(), &types);
        let scaled = (u64::from(jhash(&bytes, seed)) * u64::from(hash.modulus)) >> 32;
        Ok((scaled as u32).wrapping_add(hash.offset))
    }

    fn payload(&self, base: Base, offset: u32, len: u8) -> Result<Value, Stop> {
        let range = |start: u32| start as usize..(start as usize).saturating_add(len.into());
        if let (Base::Link, Some(bytes)) = (base, self.site.packet.link_header.get(range(offset))) {
            return Ok(Value::new(bytes));
        }
        let destination = self.flow.destination.ip();
        let first = if destination.is_ipv4() { 12 } else { 8 };
        if let (Base::Network, Some(start)) = (base, offset.checked_sub(first)) {
            let addresses = [self.source()?, destination].map(|it| Value::from(it).to_vec());
            if let Some(bytes) = addresses.concat().get(range(start)) {
                return Ok(Value::new(bytes));
            }
        }
        unknown("of raw payload, only the addresses are known")
    }

    fn fib(&self, fib: Fib) -> Result<Value, Stop> {
        let address = match (fib.flags, fib.result) {
            (Fib::SADDR, Fib::TYPE) => self.source()?,
            (Fib::DADDR, Fib::TYPE) => self.flow.destination.ip(),
            _ => return unknown("of routing, only the type of an address is known"),
        };
        Ok(Value::from(match address {
            _ if self.site.host.owns(address) => AddrType::LOCAL,
            _ if address.is_multicast() => AddrType::MULTICAST,
            _ => AddrType::UNICAST,
        }))
    }

    fn source(&self) -> Result<IpAddr, Stop> {
        self.flow
            .source
            .map_or_else(|| unknown("the kernel chose the source address"), Ok)
    }

    pub fn tracking(&self) -> Result<Tracking, Stop> {
        match self.flow.tracking {
            Tracking::NotYet if self.site.beside_conntrack => {
                unknown("the chain has conntrack's own priority")
            }
            tracking => Ok(tracking),
        }
    }

    /// `Ok(None)` on a hook that has no leaving interface.
    fn departure(&self) -> Result<Option<&'a str>, Stop> {
        let to = match self.site.hook {
            // The kernel routes a translated packet again only after the output hook, so the
            // original destination still decides.
            Hook::Output => self.site.packet.destination.ip(),
            Hook::Forward | Hook::Postrouting => self.flow.destination.ip(),
            _ => return Ok(None),
        };
        match self.site.host.interface_to(to) {
            None => unknown(format!("the route to {to} is not known")),
            known => Ok(known),
        }
    }

    /// Only two indexes are known without a kernel: 0 for no interface, and 1 for loopback.
    pub fn has_interface_index(&self, expression: &Expression, index: u128) -> Option<bool> {
        let Expression::Field(field) = expression else {
            return None;
        };
        let name = match field.name() {
            "iif" => self.site.arrival,
            "oif" => self.departure().unwrap_or(Some("")),
            _ => return None,
        };
        match name {
            None => Some(index == 0),
            Some("lo") => Some(index == 1),
            Some(_) => (index < 2).then_some(false),
        }
    }

    fn field(&self, field: Field) -> Result<Value, Stop> {
        let (packet, flow, name) = (self.site.packet, self.flow, field.name());
        let version = IpVersion::of(packet.source.ip());
        let present = field
            .header()
            .is_none_or(|header| match (header, header.base()) {
                (Header::Ip, _) => version == IpVersion::V4,
                (Header::Ip6, _) => version == IpVersion::V6,
                (_, Base::Network) => false,
                _ => header
                    .protocol()
                    .is_none_or(|protocol| Proto::from(protocol) == packet.protocol),
            });
        if !present {
            return Err(Stop::Miss);
        }
        Ok(match name {
            "ip saddr" | "ip6 saddr" => self.source()?.into(),
            "ip daddr" | "ip6 daddr" => flow.destination.ip().into(),
            "meta l4proto" | "ip protocol" | "ip6 nexthdr" => packet.protocol.into(),
            "th dport" | "tcp dport" | "udp dport" | "sctp dport" => flow.destination.port().into(),
            "th sport" | "tcp sport" | "udp sport" | "sctp sport" => match flow.source_port {
                Some(port) => port.into(),
                None => return unknown("the kernel chose the source port"),
            },
            "tcp flags" => TcpFlags::SYN.into(),
            "meta nfproto" => (version.family() as u8).into(),
            "meta protocol" => Value::from(if version == IpVersion::V4 {
                0x0800_u16
            } else {
                0x86dd
            }),
            "meta mark" => flow.mark.into(),
            "iifname" => IfName::from(self.site.arrival.unwrap_or_default()).into(),
            "oifname" => IfName::from(self.departure()?.unwrap_or_default()).into(),
            "ct state" => Value::from(match self.tracking()? {
                Tracking::NotYet => CtState::INVALID,
                Tracking::Untracked => CtState::UNTRACKED,
                Tracking::New => CtState::NEW,
            }),
            _ if name.starts_with("ct ") => self.connection(field, version)?,
            _ => return unknown(format!("{name} is not known")),
        })
    }

    fn connection(&self, field: Field, version: IpVersion) -> Result<Value, Stop> {
        let (packet, flow, data_type) = (self.site.packet, self.flow, field.data_type());
        let other_version =
            data_type != version.data_type() && data_type.style() == crate::value::Style::Address;
        if self.tracking()? != Tracking::New || other_version {
            return Err(Stop::Miss);
        }
        Ok(match field.name() {
            "ct status" => flow.status.into(),
            "ct original ip saddr" | "ct original ip6 saddr" => packet.source.ip().into(),
            "ct original ip daddr" | "ct original ip6 daddr" => packet.destination.ip().into(),
            "ct original proto-src" => packet.source.port().into(),
            "ct original proto-dst" => packet.destination.port().into(),
            "ct reply ip saddr" | "ct reply ip6 saddr" => flow.destination.ip().into(),
            "ct reply ip daddr" | "ct reply ip6 daddr" => self.source()?.into(),
            "ct reply proto-src" => flow.destination.port().into(),
            "ct mark" => flow.connection_mark.into(),
            "ct direction" => 0_u8.into(),
            "ct protocol" => packet.protocol.into(),
            "ct l3proto" => (version.family() as u8).into(),
            name => return unknown(format!("{name} is not known")),
        })
    }

    pub fn set(&self, set: &'a SetRef) -> Result<&'a AnySet, Stop> {
        match set {
            SetRef::Anonymous(set) => Ok(set),
            SetRef::Named(name) => match self.site.table.set(name) {
                Some(set) => Ok(set),
                None => unknown(format!("there is no set {name:?}")),
            },
        }
    }

    /// What a dynamic set holds for a key if this packet has changed it: `Some(None)` if it deleted
    /// the key.
    fn changed(&self, set: &AnySet, key: &Value) -> Option<Option<Datum>> {
        let mut changes = self.flow.changes.iter();
        let change = changes
            .find(|it| it.key == *key && it.set == set.name && it.table == self.site.table.id)?;
        Some(change.element().map(|element| element.datum))
    }

    /// What a dynamic set holds for exactly this key.
    pub fn stored(&self, set: &AnySet, key: &Value) -> Option<Datum> {
        self.changed(set, key)
            .unwrap_or_else(|| Some(set.elements.get(key, None)?.datum.clone()))
    }

    pub fn find(
        &mut self,
        reference: &'a SetRef,
        key: &Value,
    ) -> Result<Option<Cow<'a, Datum>>, Stop> {
        let set = self.set(reference)?;
        if key.len() != set.key.len() {
            return unknown(format!("a key does not fit set {:?}", set.name()));
        }
        let holds = |element: &&Element| {
            let [first, key, last]: [&[u8]; 3] = [element.key(), key, element.last()];
            layout(set.key_types()).all(|(_, part)| {
                let key = key.get(part.clone());
                first.get(part.clone()) <= key && key <= last.get(part)
            })
        };
        let element = match self.changed(set, key) {
            Some(Some(datum)) => return Ok(Some(Cow::Owned(datum))),
            Some(None) => None,
            None if set.has_intervals() => set.elements().find(holds),
            None => set.elements.get(key, None),
        };
        let Some(element) = element.or_else(|| set.elements.get(&Value::new(&[]), None)) else {
            return Ok(None);
        };
        if element
            .statements()
            .iter()
            .chain(&set.statements)
            .any(Statement::is_limit)
        {
            return unknown("a limit depends on earlier packets");
        }
        if let SetRef::Named(name) = reference {
            self.found.push((name, element));
        }
        Ok(Some(Cow::Borrowed(&element.datum)))
    }
}
