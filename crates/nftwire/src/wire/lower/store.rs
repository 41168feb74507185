//! Setting a field of the packet or of its connection.

use super::state::Lowering;
use crate::expr::{Base, Expression, Header};
use crate::value::{DataType, Value};
use crate::wire::attr::payload;
use crate::wire::common::Encoded;
use crate::wire::register::{Held, register};

impl Lowering<'_> {
    pub(super) fn assign(&mut self, target: &Expression, value: &Expression) -> Encoded {
        let (field, place) = match *target {
            Expression::Field(field) => (field, field.place()),
            Expression::Payload { base, offset, len } => {
                self.load_as(value, 0, DataType::big(u16::from(len) * 8))?;
                let header = self.context.header(base);
                self.store(base, header, offset, len.into());
                return Ok(());
            }
            _ => return Err(format!("`{target}` cannot be set")),
        };
        let Some(place) = place else {
            self.load_as(value, 0, field.data_type())?;
            return self.access(field, register(0), true);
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
            let Expression::Constant(value) = value else {
                return Err(format!("`{target}` can be set only to a constant"));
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
            self.apply_mask(
                0,
                &Value::from_number(!(place.mask() << after), held.len),
                &held.constant(value)?,
            );
        }
        self.store(base, Some(place.header), start, end - start);
        Ok(())
    }

    fn store(&mut self, base: Base, header: Option<Header>, offset: u32, len: u32) {
        // The kind of checksum in this header, its offset, and whether the transport's covers the bytes.
        let (kind, at, transport) = match header {
            Some(Header::Ip) => (1, 10, offset.saturating_add(len) > 12),
            Some(Header::Ip6) => (0, 0, offset.saturating_add(len) > 8),
            Some(Header::Tcp) => (1, 16, false),
            Some(Header::Icmp | Header::Icmpv6 | Header::Igmp) => (1, 2, false),
            Some(Header::Sctp) => (2, 8, false),
            _ => (0, 0, matches!(base, Base::Transport | Base::Inner)),
        };
        self.payload(base, offset, len, |out| {
            out.u32(payload::SREG, register(0))
                .u32(payload::CHECKSUM_TYPE, kind)
                .u32(payload::CHECKSUM_OFFSET, at);
            out.u32(payload::CHECKSUM_FLAGS, transport.into())
        });
    }
}
