//! Bringing values into registers.

use std::borrow::Cow;

use super::state::{Lowering, Target, put_value};
use crate::expr::{Base, Call, Expression, Instruction};
use crate::model::{Definition, SetRef};
use crate::netlink::Writer;
use crate::value::{DataType, Value};
use crate::wire::attr::{bitwise, byteorder, hash, immediate, lookup, payload};
use crate::wire::common::Encoded;
use crate::wire::register::{Held, WORDS, register, words};

impl Lowering<'_> {
    /// Computes a single value into `word`.
    pub(super) fn load(&mut self, expression: &Expression, word: u32) -> Encoded<Held> {
        let len = expression.map(self.sets).map(|map| map.value_len());
        let data_type = expression.data_type(self.sets);
        if word + words(len.or(data_type.map(DataType::size)).unwrap_or(1)) > WORDS {
            return Err("it needs more than the 64 bytes of the kernel's registers".into());
        }
        let to = register(word);
        match expression {
            Expression::Constant(_) | Expression::Concat(_) => {
                return Err(format!("`{expression}` cannot stand here"));
            }
            Expression::Field(field) => {
                match field.place() {
                    Some(place) => {
                        self.payload(place.header.base(), place.offset, place.len, |out| {
                            out.u32(payload::DREG, to)
                        })
                    }
                    None => self.compute(expression, to),
                }
                if let Some(place) = field.extent().filter(|place| !place.is_whole()) {
                    let len = place.len as usize;
                    self.apply_mask(
                        word,
                        &Value::from_number(place.mask(), len),
                        &Value::filled(0, len),
                    );
                    return Ok(Held {
                        data_type: field.data_type(),
                        len,
                        shift: place.shift,
                    });
                }
            }
            Expression::Payload { base, offset, len } => {
                self.payload(*base, *offset, (*len).into(), |out| {
                    out.u32(payload::DREG, to)
                })
            }
            Expression::Numgen { modulus: 0, .. } => return Err("a modulus cannot be 0".into()),
            Expression::Instruction(unknown) if data_type.is_none() => {
                return Err(senseless(unknown));
            }
            Expression::Fib(_) | Expression::Numgen { .. } | Expression::Instruction(_) => {
                self.compute(expression, to)
            }
            Expression::Hash(settings) => {
                let len = settings
                    .input
                    .as_ref()
                    .map(|input| self.load_parts(input, word, None, false))
                    .transpose()?;
                self.emit("hash", |out| {
                    len.into_iter()
                        .for_each(|len| _ = out.u32(hash::SREG, to).u32(hash::LEN, len as u32));
                    settings
                        .seed
                        .into_iter()
                        .for_each(|seed| _ = out.u32(hash::SEED, seed));
                    out.u32(hash::DREG, to)
                        .u32(hash::MODULUS, settings.modulus)
                        .u32(hash::OFFSET, settings.offset);
                    out.u32(hash::TYPE, len.is_none().into());
                });
            }
            Expression::Bitwise(operation) => {
                let held = match &operation.input {
                    // The mask covers the whole word, which shows a reader that the value is widened.
                    Expression::Shift(narrow, 0) => {
                        self.widen(narrow, word)?;
                        Held::new(data_type.unwrap_or(DataType::INTEGER))
                    }
                    input => self.load(input, word)?,
                };
                let all = held.data_type.highest();
                let mask = held.constant(&operation.mask.zip(&all, |mask, all| mask & all))?;
                self.apply_mask(word, &mask, &held.constant(&operation.xor)?);
                return Ok(held);
            }
            Expression::Shift(input, bits) => {
                let len = self.widen(input, word)?;
                match bits {
                    // The kernel refuses a shift by nothing.
                    0 => self.apply_mask(word, &Value::filled(0xff, len), &Value::filled(0, len)),
                    _ => self.shift(word, len, (*bits).into()),
                }
            }
            Expression::Map(_, map) if data_type.is_none() => return Err(undeclared(map)),
            Expression::Map(key, map) => {
                self.lookup(key, map, word, |out| out.u32(lookup::DREG, to))?
            }
        }
        Ok(Held::new(data_type.unwrap_or(DataType::INTEGER)))
    }

    /// Computes a single value into `word`, with the length and byte order of `wanted`.
    pub(super) fn load_as(
        &mut self,
        expression: &Expression,
        word: u32,
        wanted: DataType,
    ) -> Encoded {
        if let Expression::Constant(value) = expression {
            let constant = Held::new(wanted).constant(value)?;
            self.emit("immediate", |out| {
                put_value(
                    out.u32(immediate::DREG, register(word)),
                    immediate::DATA,
                    &constant,
                )
            });
            return Ok(());
        }
        let held = self.load(expression, word)?;
        let held = self.unpack(held, word);
        let widens = wanted.host && held.len < wanted.size() && wanted.size() <= 4;
        if held.len != wanted.size() && !widens {
            return Err(format!(
                "`{expression}` gives {}, where {} is needed",
                held.data_type.name(),
                wanted.name()
            ));
        }
        self.reorder(held, word, wanted.host);
        Ok(())
    }

    /// Computes the parts of a key side by side, and returns its length. The keys of ranges are
    /// big-endian.
    pub(super) fn load_parts(
        &mut self,
        key: &Expression,
        word: u32,
        types: Option<&[DataType]>,
        ranged: bool,
    ) -> Encoded<usize> {
        if let Some(map) = key.map(self.sets).filter(|map| map.value_types().len() > 1) {
            if types.is_some_and(|types| {
                types != map.value_types() || ranged && types.iter().any(|part| part.host)
            }) {
                return Err(format!(
                    "the values of map {} are not the keys of the set",
                    map.name()
                ));
            }
            return self.load(key, word).map(|_| map.value_len());
        }
        let (parts, mut next, mut len) = (key.parts(), word, 0);
        if let Some(types) = types.filter(|types| types.len() != parts.len()) {
            return Err(format!(
                "`{key}` has {} parts, where {} are needed",
                parts.len(),
                types.len()
            ));
        }
        for (index, part) in parts.iter().enumerate() {
            let known = types
                .map(|types| types[index])
                .or_else(|| part.data_type(self.sets));
            let wanted =
                known.ok_or_else(|| format!("the table does not tell the type of `{part}`"))?;
            self.load_as(part, next, wanted.in_order(wanted.host && !ranged))?;
            next += words(wanted.size());
            len = wanted.size();
        }
        Ok(if parts.len() == 1 {
            len
        } else {
            (next - word) as usize * 4
        })
    }

    pub(super) fn lookup(
        &mut self,
        key: &Expression,
        set: &SetRef,
        word: u32,
        more: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Encoded {
        let target = self.key(key, set, word)?;
        self.emit("lookup", |out| {
            target.put(
                more(out.u32(lookup::SREG, register(word))),
                lookup::SET,
                lookup::SET_ID,
            )
        })
    }

    /// Loads a key as `set` needs it, and writes the set if it is anonymous.
    pub(super) fn key<'s>(
        &mut self,
        key: &Expression,
        set: &'s SetRef,
        word: u32,
    ) -> Encoded<Target<'s>> {
        let definition = set.definition(self.sets);
        let ranged = definition.is_some_and(Definition::has_intervals);
        match set {
            SetRef::Anonymous(anonymous)
                if !anonymous.is_dynamic() && !matches!(key, Expression::Concat(_)) =>
            {
                let held = self.load(key, word)?;
                let held = self.reorder(held, word, held.data_type.host && !ranged);
                self.batch
                    .anonymous_set(self.table, held.spread(anonymous)?.as_ref())
            }
            _ => {
                self.load_parts(key, word, definition.map(Definition::key_types), ranged)?;
                match set {
                    SetRef::Named(name) => Ok(Target(Cow::Borrowed(name), None)),
                    SetRef::Anonymous(set) => self.batch.anonymous_set(self.table, set),
                }
            }
        }
    }

    pub(super) fn reorder(&mut self, held: Held, word: u32, host: bool) -> Held {
        if held.data_type.host == host || !matches!(held.len, 2 | 4 | 8) {
            return held;
        }
        self.emit("byteorder", |out| {
            out.u32(byteorder::SREG, register(word))
                .u32(byteorder::DREG, register(word))
                .u32(byteorder::OP, (!host).into());
            out.u32(byteorder::LEN, held.len as u32)
                .u32(byteorder::SIZE, held.len as u32);
        });
        Held {
            data_type: DataType {
                host,
                ..held.data_type
            },
            ..held
        }
    }

    /// Computes a number of at least 32 bits in the machine's byte order, and returns its length.
    fn widen(&mut self, input: &Expression, word: u32) -> Encoded<usize> {
        let held = self.load(input, word)?;
        let held = self.unpack(held, word);
        Ok(self.reorder(held, word, true).len.max(4))
    }

    /// Moves a field that does not fill its bytes to their low end.
    fn unpack(&mut self, held: Held, word: u32) -> Held {
        if !held.is_packed() {
            return held;
        }
        let host = self.reorder(held, word, true).data_type.host;
        self.shift(word, held.len, -(held.shift as i32));
        Held::new(held.data_type.in_order(host))
    }

    fn bitwise(&mut self, word: u32, len: usize, fill: impl FnOnce(&mut Writer)) {
        let at = register(word);
        self.emit("bitwise", |out| {
            fill(
                out.u32(bitwise::SREG, at)
                    .u32(bitwise::DREG, at)
                    .u32(bitwise::LEN, len as u32),
            )
        });
    }

    pub(super) fn apply_mask(&mut self, word: u32, mask: &[u8], xor: &[u8]) {
        self.bitwise(word, mask.len(), |out| {
            put_value(out, bitwise::MASK, mask);
            put_value(out, bitwise::XOR, xor);
        });
    }

    fn shift(&mut self, word: u32, len: usize, left: i32) {
        let operation = if left < 0 { 2 } else { 1 };
        self.bitwise(word, len, |out| {
            put_value(
                out.u32(bitwise::OP, operation),
                bitwise::DATA,
                &left.unsigned_abs().to_ne_bytes(),
            )
        });
    }

    pub(super) fn payload(
        &mut self,
        base: Base,
        offset: u32,
        len: u32,
        more: impl FnOnce(&mut Writer) -> &mut Writer,
    ) {
        self.emit("payload", |out| {
            _ = more(out)
                .u32(payload::BASE, base as u32)
                .u32(payload::OFFSET, offset)
                .u32(payload::LEN, len)
        });
    }

    /// Writes an expression of the kernel, with the attributes that name its registers.
    pub(super) fn call(&mut self, call: Call, registers: impl IntoIterator<Item = (u16, u32)>) {
        self.emit(call.kind.form().name, |out| {
            registers
                .into_iter()
                .for_each(|(kind, register)| _ = out.u32(kind, register));
            call.write(out);
        });
    }

    fn compute(&mut self, expression: &Expression, to: u32) {
        if let Some(call) = expression.call() {
            self.call(call, call.kind.form().result.map(|kind| (kind, to)));
        }
    }

    /// Each operand gets a register of 16 bytes.
    pub(super) fn instruction(&mut self, instruction: &Instruction) -> Encoded {
        if instruction.description.is_none() {
            return Err(senseless(instruction));
        }
        let places = (0..).step_by(4);
        for ((operand, &wanted), word) in instruction
            .operands
            .iter()
            .zip(instruction.types())
            .zip(places.clone())
        {
            self.load_as(operand, word, wanted)?;
        }
        let kinds = instruction.call.kind.form().operands.iter().copied();
        self.call(instruction.call, kinds.zip(places.map(register)));
        Ok(())
    }
}

fn senseless(instruction: &Instruction) -> String {
    format!(
        "its `{}` has a number or a range that does not exist",
        instruction.name()
    )
}

pub(super) fn undeclared(map: &SetRef) -> String {
    format!("the table has no map {map}")
}
