//! Comparisons with a constant.

use super::state::{Lifter, bytes};
use crate::expr::{Comparison, Expression, Match, Operand};
use crate::model::Statement;
use crate::netlink::Attributes;
use crate::value::{DataType, Style, Value};
use crate::wire::attr::cmp;

impl Lifter<'_> {
    pub(super) fn compare(&mut self, a: Attributes<'_>) -> Option<()> {
        use Comparison::*;
        let comparison = *[Eq, Ne, Lt, Le, Gt, Ge].get(a.u32(cmp::OP)? as usize)?;
        let reloaded = !self.registers.all_read();
        let (slot, constant) = (self.registers.get(a.u32(cmp::SREG)?)?, bytes(a, cmp::DATA)?);
        let by_order = !matches!(comparison, Eq | Ne);
        // A name or an address is compared only as far as its prefix goes.
        let style = slot.held.data_type.style();
        if matches!(style, Style::Text | Style::Address)
            && (1..slot.held.len).contains(&constant.len())
            && !by_order
        {
            let mut start = Value::filled(0, slot.held.len);
            start.bytes_mut()[..constant.len()].copy_from_slice(constant);
            let bits = if style == Style::Text && constant.contains(&0) {
                slot.held.len
            } else {
                constant.len()
            } * 8;
            return self.push(condition(
                slot.expression,
                comparison,
                Operand::prefix(start, bits.try_into().ok()?),
            )?);
        }
        let constant = match constant {
            [_, 0, 0, 0] if slot.held.data_type == DataType::BOOLEAN => &constant[..1],
            _ => constant,
        };
        let value = slot
            .constant(constant)
            .filter(|_| !(by_order && slot.held.data_type.host))?;
        if let Some(fields) = self
            .split(&slot.expression, &value)
            .filter(|fields| comparison == Eq || fields.len() == 1 && !by_order)
        {
            return fields.into_iter().try_for_each(|(field, operand)| {
                self.push(condition(field, comparison, operand)?)
            });
        }
        // Older versions of `nft` write a range as two tests of one register.
        if let Some(Statement::Match(previous)) = self.statements.last_mut()
            && (previous.comparison, comparison, reloaded) == (Ge, Le, false)
            && previous.expression == slot.expression
            && let Operand::Value(first) = &previous.operand
        {
            (previous.comparison, previous.operand) =
                (Eq, Operand::Range(Box::new([first.clone(), value])));
            return Some(());
        }
        self.push(condition(
            slot.expression,
            comparison,
            Operand::Value(value),
        )?)
    }

    /// `nft` tests neighbouring fields with one load, and loads only the bytes of a prefix.
    fn split(
        &self,
        expression: &Expression,
        mut rest: &[u8],
    ) -> Option<Vec<(Expression, Operand)>> {
        let &Expression::Payload {
            base, mut offset, ..
        } = expression
        else {
            return None;
        };
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let field = self
                .context
                .field(base, |place| place.offset == offset && place.is_whole())?;
            let (size, address) = (
                field.data_type().size(),
                field.data_type().style() == Style::Address,
            );
            let given;
            (given, rest) = rest
                .split_at_checked(size)
                .or(address.then_some((rest, &[])))?;
            let mut value = Value::filled(0, size);
            value.bytes_mut()[..given.len()].copy_from_slice(given);
            fields.push((
                Expression::Field(field),
                Operand::prefix(value, given.len() as u8 * 8),
            ));
            offset += size as u32;
        }
        Some(fields)
    }
}

pub(super) fn condition(
    expression: Expression,
    comparison: Comparison,
    operand: Operand,
) -> Option<Statement> {
    (!matches!(expression, Expression::Constant(_)))
        .then(|| Statement::Match(Match::new(expression, comparison, operand)))
}
