//! Expressions and conditions.

use std::fmt::{self, Display, Formatter};

use super::rule::{ALONE, Printer};
use super::value::{joined, prefix, span, value};
use super::{from_fn, name, optional, quoted, separated, table};
use crate::expr::{Bitwise, Call, Comparison, Expression, Fib, Match, Operand};
use crate::model::SetRef;
use crate::value::{DataType, Style, Value, number};

impl Display for Match {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        ALONE.condition(f, self)
    }
}

impl Display for Expression {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        ALONE.write(f, self, &[])
    }
}

impl Display for SetRef {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        ALONE.set(self).fmt(f)
    }
}

impl Display for Fib {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Expression::Fib(*self).fmt(f)
    }
}

impl<'a> Printer<'a> {
    pub(super) fn set(self, set: &'a SetRef) -> impl Display {
        from_fn(move |f| match set {
            SetRef::Named(set) => write!(f, "@{}", name(set)),
            SetRef::Anonymous(set) => table::elements(set, set.elements(), ", ", self).fmt(f),
        })
    }

    /// `types` are those that the place expects, which give a constant its form.
    pub(super) fn expression(
        self,
        expression: &'a Expression,
        types: &'a [DataType],
    ) -> impl Display {
        from_fn(move |f| self.write(f, expression, types))
    }

    pub(super) fn write(
        self,
        f: &mut Formatter<'_>,
        expression: &Expression,
        types: &[DataType],
    ) -> fmt::Result {
        let offset =
            |offset: u32| optional(" offset ", Some(offset).filter(|&offset| offset != 0), "");
        match expression {
            Expression::Constant(constant) => match types.first().copied() {
                // Outside a condition, `nft` takes names such as `icmp` for the start of a field.
                Some(DataType::PROTO | DataType::ETHER_TYPE) => number(constant).fmt(f),
                Some(DataType::CT_LABEL) => value(constant, Some(DataType::CT_LABEL)).fmt(f),
                found => self
                    .names
                    .or(constant, found, joined(constant, found, ","))
                    .fmt(f),
            },
            Expression::Field(field) => f.write_str(field.name()),
            Expression::Payload { base, offset, len } => {
                let base = ["ll", "nh", "th", "ih"][*base as usize];
                write!(
                    f,
                    "@{base},{},{}",
                    u64::from(*offset) * 8,
                    u32::from(*len) * 8
                )
            }
            // Anywhere but in a comparison, `nft` takes `oif` for the interface, and `exists` for 1.
            Expression::Fib(fib) if fib.flags & Fib::PRESENT != 0 => {
                let text = fib.interface().0.to_string();
                write!(f, "{} check", text.trim_end_matches(" oif"))
            }
            Expression::Fib(_) | Expression::Numgen { .. } | Expression::Instruction(_) => {
                expression
                    .call()
                    .map_or(Ok(()), |call| self.call(f, call, &[]))
            }
            Expression::Hash(hash) => {
                match &hash.input {
                    Some(input) => write!(f, "jhash {}", self.expression(input, &[]))?,
                    None => f.write_str("symhash")?,
                }
                let seed = hash
                    .seed
                    .map(|seed| from_fn(move |f| write!(f, "{seed:#x}")));
                write!(
                    f,
                    " mod {}{}{}",
                    hash.modulus,
                    optional(" seed ", seed, ""),
                    offset(hash.offset)
                )
            }
            Expression::Concat(parts) => {
                let typed = parts
                    .iter()
                    .enumerate()
                    .map(|(at, part)| self.expression(part, types.get(at..).unwrap_or(&[])));
                separated(f, typed, " . ")
            }
            Expression::Bitwise(bitwise) => self.bitwise(f, bitwise),
            Expression::Shift(input, 0) => self.operand(input).fmt(f),
            Expression::Shift(input, bits) => {
                write!(
                    f,
                    "{} {} {}",
                    self.operand(input),
                    if *bits < 0 { ">>" } else { "<<" },
                    bits.unsigned_abs()
                )
            }
            Expression::Map(key, map) => write!(f, "{} map {}", self.key(key, map), self.set(map)),
        }
    }

    /// The text of a form, with the operands in their places.
    pub(super) fn call(
        self,
        f: &mut Formatter<'_>,
        call: Call,
        operands: &[Expression],
    ) -> fmt::Result {
        let Some((text, types)) = call.describe() else {
            return write!(f, "[{}]", call.kind.form().name);
        };
        let mut pieces = text.split('$');
        f.write_str(pieces.next().unwrap_or_default())?;
        for (index, rest) in pieces.filter_map(|piece| piece.split_at_checked(1)) {
            let index = usize::from(index == "1");
            operands
                .get(index)
                .map_or(Ok(()), |operand| self.write(f, operand, &types[index..]))?;
            f.write_str(rest)?;
        }
        Ok(())
    }

    pub(super) fn key(self, key: &'a Expression, set: &'a SetRef) -> impl Display {
        self.expression(
            key,
            set.definition(self.sets).map_or(&[], |set| set.key_types()),
        )
    }

    fn operand(self, input: &'a Expression) -> impl Display {
        let grouped = matches!(input, Expression::Bitwise(_) | Expression::Map(..));
        from_fn(move |f| match grouped {
            true => write!(f, "({})", self.expression(input, &[])),
            false => self.write(f, input, &[]),
        })
    }

    fn bitwise(self, f: &mut Formatter<'_>, Bitwise { input, mask, xor }: &Bitwise) -> fmt::Result {
        let data_type = input.data_type(self.sets);
        let (forced, flipped) = (
            xor.zip(mask, |xor, mask| xor & !mask),
            xor.zip(mask, |xor, mask| xor & mask),
        );
        let kept = mask.zip(&forced, |mask, forced| mask | forced);
        let none = Value::filled(0, mask.len());
        let all = data_type.map_or_else(|| Value::filled(0xff, mask.len()), DataType::highest);
        self.operand(input).fmt(f)?;
        for (sign, operand, idle) in [
            ("&", &kept, &all),
            ("^", &flipped, &none),
            ("|", &forced, &none),
        ] {
            if operand != idle {
                match value(operand, data_type).to_string() {
                    text if text.contains('|') => write!(f, " {sign} ({text})")?,
                    text => write!(f, " {sign} {text}")?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn condition(
        self,
        f: &mut Formatter<'_>,
        Match {
            expression,
            comparison,
            operand,
        }: &Match,
    ) -> fmt::Result {
        let data_type = expression.data_type(self.sets);
        let flags =
            data_type.is_some_and(|found| matches!(found.style(), Style::Flags | Style::Label));
        if let (Expression::Bitwise(test), Comparison::Ne, Operand::Value(zero)) =
            (expression, comparison, operand)
            && flags
            && zero.is_all(0)
            && test.xor.is_all(0)
        {
            return write!(
                f,
                "{} {}",
                self.operand(&test.input),
                joined(&test.mask, data_type, ",")
            );
        }
        match (operand, expression, expression.call()) {
            (Operand::Set(set), ..) => self.key(expression, set).fmt(f)?,
            (Operand::Value(_), Expression::Fib(_), Some(call)) => self.call(f, call, &[])?,
            _ => self.write(f, expression, &[])?,
        }
        // Without a sign, flags would mean "any of", and a number could continue the expression.
        let plain = matches!(expression, Expression::Field(_) | Expression::Fib(_)) && !flags;
        f.write_str(match comparison {
            Comparison::Eq if plain || matches!(operand, Operand::Set(_)) => " ",
            Comparison::Eq => " == ",
            Comparison::Ne => " != ",
            Comparison::Lt => " < ",
            Comparison::Le => " <= ",
            Comparison::Gt => " > ",
            Comparison::Ge => " >= ",
        })?;
        match operand {
            Operand::Value(constant) => match self.names.get(data_type, constant) {
                Some(name) => quoted(name).fmt(f),
                None => value(constant, data_type).fmt(f),
            },
            Operand::Prefix(start, len) => prefix(start, *len, data_type).fmt(f),
            Operand::Range(bounds) => span(&bounds[0], &bounds[1], data_type).fmt(f),
            Operand::Set(set) => self.set(set).fmt(f),
        }
    }
}
