//! Setting a field of the packet or of its connection.

use super::state::Lowering;
use crate::expr::{Base, Checksum, Expression};
use crate::value::{DataType, Value, number};
use crate::wire::attr::payload;
use crate::wire::common::Encoded;
use crate::wire::register::{Held, register};

impl Lowering<'_> {
    pub(super) fn assign(&mut self, target: &Expression, value: &Expression) -> Encoded {
        let cannot = || format!("`{target}` cannot be set");
        if let Some(call) = target.call() {
            let data_type = target.data_type(&()).filter(|it| it.bits % 8 == 0);
            let (&operand, data_type) = call
                .kind
                .form()
                .operands
                .first()
                .zip(data_type)
                .ok_or_else(cannot)?;
            self.load_as(value, 0, data_type)?;
            self.call(call, [(operand, register(0))]);
            return Ok(());
        }
        let (field, place) = match *target {
            Expression::Field(field) => (field, field.place().ok_or_else(cannot)?),
            Expression::Payload { base, offset, len } => {
                self.load_as(value, 0, DataType::big(u16::from(len) * 8))?;
                let checksum =
                    Checksum::covering(base, self.context.header(base), offset, len.into());
                self.store(base, offset, len.into(), checksum);
                return Ok(());
            }
            _ => return Err(cannot()),
        };
        // Checksums are mended by pairs of bytes, so a smaller field is written with its neighbours.
        let (base, start, end) = (
            place.header.base(),
            place.offset & !1,
            (place.offset + place.len).next_multiple_of(2),
        );
        if place.bits == (end - start) * 8 {
            self.load_as(value, 0, field.data_type())?;
        } else {
            let (kept, flipped) = match value {
                Expression::Constant(value) => (0, value),
                Expression::Bitwise(change) if change.input == *target => {
                    (number(&change.mask), &change.xor)
                }
                _ => {
                    return Err(format!(
                        "`{target}` can be set only to a constant, or to itself with bits changed"
                    ));
                }
            };
            let after = (end - place.offset - place.len) * 8;
            let held = Held {
                data_type: field.data_type(),
                len: (end - start) as usize,
                shift: place.shift + after,
            };
            self.payload(base, start, end - start, |out| {
                out.u32(payload::DREG, register(0))
            });
            let mask = Value::from_number(!(place.mask() << after) | kept << held.shift, held.len);
            self.apply_mask(0, &mask, &held.constant(flipped)?);
        }
        self.store(
            base,
            start,
            end - start,
            Checksum::covering(base, Some(place.header), place.offset, place.len),
        );
        Ok(())
    }

    pub(super) fn overwrite(&mut self, target: &Expression, value: &Expression) -> Encoded {
        match *target {
            Expression::Payload { base, offset, len } if base != Base::Inner => {
                self.load_as(value, 0, DataType::big(u16::from(len) * 8))?;
                self.store(base, offset, len.into(), Checksum::default());
                Ok(())
            }
            _ => Err(format!(
                "`{target}` is no raw payload of a header, so it can only be set"
            )),
        }
    }

    fn store(&mut self, base: Base, offset: u32, len: u32, checksum: Checksum) {
        self.payload(base, offset, len, |out| {
            out.u32(payload::SREG, register(0))
                .u32(payload::CHECKSUM_TYPE, checksum.kind)
                .u32(payload::CHECKSUM_OFFSET, checksum.offset);
            out.u32(payload::CHECKSUM_FLAGS, checksum.transport.into())
        });
    }
}
