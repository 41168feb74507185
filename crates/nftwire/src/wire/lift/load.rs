//! The kernel's expressions that put a value into a register.

use std::sync::Arc;

use super::state::{Lifter, bytes};
use crate::expr::{Base, Expression, Fib, Field, Hash, Source};
use crate::model::Statement;
use crate::netlink::Attributes;
use crate::value::{DataType, IpVersion, Value, number};
use crate::wire::attr::{
    bitwise, byteorder, ct, exthdr, fib, hash, meta, numgen, osf, payload, rt, socket, xfrm,
};
use crate::wire::register::Held;

/// The field of an option or an extension header that an `exthdr` expression names.
fn option(a: Attributes<'_>) -> Option<Field> {
    let wanted = (a.u32(exthdr::OP).unwrap_or(0), a.u8(exthdr::TYPE)?);
    let bytes = Some((a.u32(exthdr::OFFSET)?, a.u32(exthdr::LEN)?))
        .filter(|_| a.u32(exthdr::FLAGS).unwrap_or(0) == 0);
    Field::find(|field| {
        matches!(field.source(), Source::Option(list, kind, _) if (list, kind) == wanted)
            && field.extent().map(|extent| (extent.offset, extent.len)) == bytes
    })
}

impl Lifter<'_> {
    /// The expressions that name a field, to load it or to store it.
    pub(super) fn field(&mut self, name: &[u8], a: Attributes<'_>) -> Option<()> {
        let (source, load, store) = match name {
            b"meta" => (
                Source::Meta(a.u32(meta::KEY)?),
                meta::DREG,
                Some(meta::SREG),
            ),
            b"ct" => {
                let key = match (a.u32(ct::KEY)?, self.context.version()) {
                    // Keys 8 and 9 are the source and destination of either IP version. Use the
                    // newer key for the version that the rule has tested for.
                    (key @ (8 | 9), Some(IpVersion::V4)) => key + 11,
                    (key @ (8 | 9), Some(IpVersion::V6)) => key + 13,
                    (key, _) => key,
                };
                (
                    Source::Ct(key, a.u8(ct::DIRECTION)),
                    ct::DREG,
                    Some(ct::SREG),
                )
            }
            b"exthdr" => (option(a)?.source(), exthdr::DREG, Some(exthdr::SREG)),
            b"rt" => (Source::Route(a.u32(rt::KEY)?), rt::DREG, None),
            b"socket" => (Source::Socket(a.u32(socket::KEY)?), socket::DREG, None),
            b"osf" => {
                let (flags, ttl) = (a.u32(osf::FLAGS), a.u8(osf::TTL));
                (
                    Source::Osf(flags.unwrap_or(0), ttl.unwrap_or(0)),
                    osf::DREG,
                    None,
                )
            }
            b"xfrm" if a.u32(xfrm::INDEX).unwrap_or(0) == 0 => (
                Source::Ipsec(a.u32(xfrm::KEY)?, a.u8(xfrm::DIRECTION)?),
                xfrm::DREG,
                None,
            ),
            _ => return None,
        };
        let field = Field::from_source(source)?;
        if field.extent().is_some_and(|extent| !extent.is_whole()) {
            self.unmasked = Some((a.u32(load)?, field));
            return Some(());
        }
        if let Some(register) = a.u32(load) {
            return self.put(register, Expression::Field(field));
        }
        let value = self
            .registers
            .get(a.u32(store?)?)?
            .into_typed(field.data_type())?;
        self.push(Statement::Set(Expression::Field(field), value))
    }

    /// The mask that must follow the load of an option's field that does not fill its bytes.
    pub(super) fn mask(&mut self, register: u32, field: Field, a: Attributes<'_>) -> Option<()> {
        let (extent, to) = (field.extent()?, a.u32(bitwise::DREG)?);
        let held = Held {
            data_type: field.data_type(),
            len: extent.len as usize,
            shift: extent.shift,
        };
        let mask = Value::from_number(extent.mask(), held.len);
        (a.u32(bitwise::SREG)? == register
            && to == register
            && bytes(a, bitwise::MASK)? == &*mask
            && number(bytes(a, bitwise::XOR)?) == 0)
            .then_some(())?;
        self.registers
            .put(to, Expression::Field(field), held, held.len)
    }

    pub(super) fn payload(&mut self, a: Attributes<'_>) -> Option<()> {
        let (base, offset) = (
            Base::from_number(a.u32(payload::BASE)?)?,
            a.u32(payload::OFFSET)?,
        );
        let len = u8::try_from(a.u32(payload::LEN)?)
            .ok()
            .filter(|_| offset <= 0xffff)?;
        let raw = Expression::Payload { base, offset, len };
        let place = self
            .context
            .whole_field(base, offset, len.into())
            .map_or(raw, Expression::Field);
        if let Some(register) = a.u32(payload::DREG) {
            return self.put(register, place);
        }
        let value = self
            .registers
            .get(a.u32(payload::SREG)?)?
            .into_typed(place.data_type(&())?)?;
        // A small field is written together with its neighbours, which the mask keeps.
        if let Expression::Bitwise(change) = &value
            && change.input == place
            && len <= 4
        {
            let end = offset + u32::from(len);
            let changed = number(&change.mask.zip(&change.mask, |byte, _| !byte));
            let after = |at: crate::expr::Place| {
                end.checked_sub(at.offset + at.len)
                    .filter(|_| at.offset >= offset)
                    .map(|bytes| bytes * 8)
            };
            let field = self.context.field(base, |at| {
                after(at).is_some_and(|bits| at.mask() << bits == changed)
            });
            if let Some(field) = field.filter(|_| number(&change.xor) & !changed == 0) {
                let value = Value::from_number(
                    number(&change.xor) >> changed.trailing_zeros(),
                    field.data_type().size(),
                );
                return self.push(Statement::Set(
                    Expression::Field(field),
                    Expression::Constant(value),
                ));
            }
        }
        self.push(Statement::Set(place, value))
    }

    pub(super) fn bitwise(&mut self, a: Attributes<'_>) -> Option<()> {
        let (slot, to) = (
            self.registers.get(a.u32(bitwise::SREG)?)?,
            a.u32(bitwise::DREG)?,
        );
        if matches!(slot.expression, Expression::Constant(_)) || slot.len != slot.held.len {
            return None;
        }
        let (expression, held) = match a.u32(bitwise::OP).unwrap_or(0) {
            0 => {
                let (mask, xor) = (
                    slot.constant(bytes(a, bitwise::MASK)?)?,
                    slot.constant(bytes(a, bitwise::XOR)?)?,
                );
                match self
                    .narrow_field(&slot.expression, &mask)
                    .filter(|_| xor.is_all(0))
                {
                    Some(found) => found,
                    None => (slot.expression.bitwise(mask, xor), slot.held),
                }
            }
            // Before a lookup, nft 1.0.6 shifts a field of two bytes without swapping them.
            operation @ (1 | 2)
                if slot.held.data_type.host || slot.len == 1 || slot.held.shift != 0 =>
            {
                let bits = u32::from_ne_bytes(bytes(a, bitwise::DATA)?.try_into().ok()?);
                let left = i16::try_from(bits).ok()? * if operation == 1 { 1 } else { -1 };
                match slot.held.shift {
                    0 if a.u32(bitwise::LEN)? >= 4 => {
                        return self.put(to, Expression::Shift(Arc::new(slot.expression), left));
                    }
                    shift if shift == bits && left < 0 => (
                        slot.expression,
                        Held::new(slot.held.data_type.in_order(slot.held.data_type.host)),
                    ),
                    _ => return None,
                }
            }
            _ => return None,
        };
        self.registers.put(to, expression, held, held.len)
    }

    /// The field of less than whole bytes that a mask cuts out of raw payload.
    fn narrow_field(&self, expression: &Expression, mask: &[u8]) -> Option<(Expression, Held)> {
        let &Expression::Payload {
            base,
            offset,
            len: len @ ..=4,
        } = expression
        else {
            return None;
        };
        let field = self.context.field(base, |at| {
            (at.offset, at.len, at.mask()) == (offset, len.into(), number(mask))
        })?;
        Some((
            Expression::Field(field),
            Held {
                data_type: field.data_type(),
                len: len.into(),
                shift: field.place()?.shift,
            },
        ))
    }

    pub(super) fn byteorder(&mut self, a: Attributes<'_>) -> Option<()> {
        let mut slot = self.registers.get(a.u32(byteorder::SREG)?)?;
        // `nft` also swaps a field that it has shifted down to a single byte, which does nothing.
        if slot.held.len > 1 {
            if a.u32(byteorder::SIZE)? as usize != slot.len
                || matches!(slot.expression, Expression::Constant(_))
            {
                return None;
            }
            slot.held.data_type.host = match cfg!(target_endian = "little") {
                true => !slot.held.data_type.host,
                false => a.u32(byteorder::OP)? == 0,
            };
        }
        self.registers.put(
            a.u32(byteorder::DREG)?,
            slot.expression,
            slot.held,
            slot.len,
        )
    }

    pub(super) fn fib(&mut self, a: Attributes<'_>) -> Option<()> {
        let query = Fib {
            flags: a.u32(fib::FLAGS).filter(|&flags| flags < 64)?,
            result: a.u32(fib::RESULT).filter(|&result| result <= 3)?,
        };
        self.put(a.u32(fib::DREG)?, Expression::Fib(query))
    }

    pub(super) fn numgen(&mut self, a: Attributes<'_>) -> Option<()> {
        let (modulus, offset) = (a.u32(numgen::MODULUS)?, a.u32(numgen::OFFSET).unwrap_or(0));
        self.put(
            a.u32(numgen::DREG)?,
            Expression::Numgen {
                random: a.u32(numgen::TYPE)? == 1,
                modulus,
                offset,
            },
        )
    }

    pub(super) fn hash(&mut self, a: Attributes<'_>) -> Option<()> {
        let input = match a.u32(hash::TYPE).unwrap_or(0) {
            0 => {
                let parts = self.registers.run(
                    a.u32(hash::SREG)?,
                    Some(a.u32(hash::LEN).filter(|&len| len <= 64)? as usize),
                )?;
                Some(self.concat(parts, None, false)?)
            }
            1 => None,
            _ => return None,
        };
        let (modulus, seed, offset) = (
            a.u32(hash::MODULUS)?,
            a.u32(hash::SEED),
            a.u32(hash::OFFSET).unwrap_or(0),
        );
        self.put(
            a.u32(hash::DREG)?,
            Expression::Hash(Arc::new(Hash {
                input,
                modulus,
                seed,
                offset,
            })),
        )
    }

    pub(super) fn constant(&mut self, register: u32, bytes: &[u8]) -> Option<()> {
        let held = Held::new(DataType::big(
            u16::from(u8::try_from(bytes.len()).ok()?) * 8,
        ));
        self.registers.put(
            register,
            Expression::Constant(Value::new(bytes)),
            held,
            bytes.len(),
        )
    }
}
