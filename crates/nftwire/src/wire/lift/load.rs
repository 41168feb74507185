//! The kernel's expressions that put a value into a register.

use std::sync::Arc;

use super::state::{Lifter, bytes};
use crate::expr::{Base, Call, Expression, Hash, Instruction, Kind};
use crate::model::Statement;
use crate::netlink::Attributes;
use crate::value::{DataType, IpVersion, Value, number};
use crate::wire::attr::{bitwise, byteorder, hash, payload};
use crate::wire::register::Held;

impl Lifter<'_> {
    /// An expression that has a form: it loads a value, stores one, or is a statement.
    pub(super) fn call(&mut self, mut call: Call, a: Attributes<'_>) -> Option<()> {
        let form = call.kind.form();
        let Some(result) = form.result else {
            let mut instruction = Instruction::new(call, Vec::new());
            let types = instruction.description.as_ref()?.1.iter();
            for (&kind, &wanted) in form.operands.iter().zip(types) {
                instruction
                    .operands
                    .push(self.optional(a.u32(kind), wanted)??);
            }
            return self.push(Statement::Instruction(Box::new(instruction)));
        };
        // Keys 8 and 9 are the source and destination of either IP version. Use the newer key for
        // the version that the rule has tested for.
        if let (Kind::Ct, [key @ (8 | 9), ..]) = (call.kind, &mut call.numbers) {
            *key += if self.context.version()? == IpVersion::V4 {
                11
            } else {
                13
            };
        }
        let expression = Expression::from_call(call);
        match (a.u32(result), expression.data_type(&()), call.numbers) {
            (Some(register), None, [_, _, _, len @ ..=4, 0]) if call.kind == Kind::Option => {
                self.nameless += 1;
                let held = Held::new(DataType::big(len as u16 * 8));
                self.registers.put(register, expression, held, held.len)
            }
            (Some(register), data_type, _) => {
                let held = Held::new(data_type?);
                self.registers.put(register, expression, held, held.len)
            }
            (None, data_type, _) => {
                let value = self.optional(a.u32(*form.operands.first()?), data_type?)??;
                self.push(Statement::Set(expression, value))
            }
        }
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
        let whole = self
            .context
            .whole_field(base, offset, len.into())
            .map(Expression::Field);
        match a.u32(payload::DREG) {
            Some(register) => self.put(register, whole.unwrap_or(raw)),
            None => self.store(raw, whole, a),
        }
    }

    pub(super) fn bitwise(&mut self, a: Attributes<'_>) -> Option<()> {
        let (slot, to) = (
            self.registers.get(a.u32(bitwise::SREG)?)?,
            a.u32(bitwise::DREG)?,
        );
        if matches!(slot.expression, Expression::Constant(_)) || slot.len != slot.held.len {
            return None;
        }
        // A small number is widened by treating its whole word as one.
        let small = slot.len == 1 || slot.len == 2 && slot.held.data_type.host;
        if small
            && slot.held.shift == 0
            && (a.u32(bitwise::OP).unwrap_or(0), a.u32(bitwise::LEN)?) == (0, 4)
        {
            self.put(to, Expression::Shift(Arc::new(slot.expression), 0))?;
            let idle = (bytes(a, bitwise::MASK)?, bytes(a, bitwise::XOR)?) == (&[0xff; 4], &[0; 4]);
            return if idle {
                Some(())
            } else {
                (a.u32(bitwise::SREG)? == to).then(|| self.bitwise(a))?
            };
        }
        let (expression, held) = match a.u32(bitwise::OP).unwrap_or(0) {
            0 => {
                let (mask, xor) = (
                    slot.constant(bytes(a, bitwise::MASK)?)?,
                    slot.constant(bytes(a, bitwise::XOR)?)?,
                );
                match xor
                    .is_all(0)
                    .then(|| self.narrow_field(&slot.expression, &mask))
                    .flatten()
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

    /// The field of less than whole bytes that a mask cuts out of raw payload or of an option.
    fn narrow_field(&mut self, expression: &Expression, mask: &[u8]) -> Option<(Expression, Held)> {
        let field = match *expression {
            Expression::Payload {
                base,
                offset,
                len: len @ ..=4,
            } => self.context.field(base, |at| {
                (at.offset, at.len, at.mask()) == (offset, len.into(), number(mask))
            })?,
            Expression::Instruction(ref bytes) => {
                let field = bytes.call.field(Some(number(mask)))?;
                self.nameless = self
                    .nameless
                    .checked_sub(bytes.description.is_none().into())?;
                field
            }
            _ => return None,
        };
        let held = Held {
            data_type: field.data_type(),
            len: mask.len(),
            shift: field.extent()?.shift,
        };
        Some((Expression::Field(field), held))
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
