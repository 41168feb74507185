//! Writes to a packet's headers.

use super::state::Lifter;
use crate::expr::{Base, Checksum, Expression, Header, Place};
use crate::model::Statement;
use crate::netlink::Attributes;
use crate::value::{Value, number};
use crate::wire::attr::payload;

impl Lifter<'_> {
    /// `whole` is the field that fills the bytes of `raw`, if there is one.
    pub(super) fn store(
        &mut self,
        raw: Expression,
        whole: Option<Expression>,
        a: Attributes<'_>,
    ) -> Option<()> {
        let Expression::Payload { base, offset, len } = raw else {
            return None;
        };
        let header = self.context.header(base);
        let wanted = Checksum::covering(base, header, offset, len.into());
        let given = |kind| a.u32(kind).unwrap_or(0);
        let found = Checksum {
            kind: given(payload::CHECKSUM_TYPE),
            offset: given(payload::CHECKSUM_OFFSET),
            transport: given(payload::CHECKSUM_FLAGS) != 0,
        };
        let target = whole.unwrap_or_else(|| raw.clone());
        let value = self.optional(a.u32(payload::SREG), target.data_type(&())?)??;
        if found.is_none() && !wanted.is_none() {
            return (base != Base::Inner).then(|| self.push(Statement::Overwrite(raw, value)))?;
        }
        // Older versions of `nft` name UDP's checksum by its place, to the same effect.
        let own = (found.kind, found.offset);
        if own != (wanted.kind, wanted.offset) && (header, own) != (Some(Header::Udp), (1, 6)) {
            return None;
        }
        let small = self.small_field(&raw, &target, &value, !wanted.is_none());
        self.push(small.unwrap_or(Statement::Set(target, value)))
    }

    /// A small field is written together with its neighbours, which a mask keeps. If only some of its
    /// bits change, it is named only where checksums are `mended`: nft 1.0.6 has just the raw form.
    fn small_field(
        &self,
        raw: &Expression,
        target: &Expression,
        value: &Expression,
        mended: bool,
    ) -> Option<Statement> {
        let (
            &Expression::Payload {
                base,
                offset,
                len: len @ ..=4,
            },
            Expression::Bitwise(change),
        ) = (raw, value)
        else {
            return None;
        };
        let (cleared, flipped) = (
            number(&change.mask.zip(&change.mask, |byte, _| !byte)),
            number(&change.xor),
        );
        let bits = |at: Place| {
            let after = (offset + u32::from(len)).checked_sub(at.offset + at.len);
            after
                .filter(|_| at.offset >= offset)
                .map_or(0, |bytes| at.mask() << (bytes * 8))
        };
        let field = self.context.field(base, |at| {
            bits(at) != 0 && (cleared | flipped) & !bits(at) == 0 && (mended || bits(at) == cleared)
        });
        let field = field.filter(|_| change.input == *target)?;
        let (bits, target) = (bits(field.place()?), Expression::Field(field));
        let part = |all: u128| {
            Value::from_number(
                (all & bits) >> bits.trailing_zeros(),
                field.data_type().size(),
            )
        };
        let value = match bits == cleared {
            true => Expression::Constant(part(flipped)),
            false => target.clone().bitwise(part(!cleared), part(flipped)),
        };
        Some(Statement::Set(target, value))
    }
}
