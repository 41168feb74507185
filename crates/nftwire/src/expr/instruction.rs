//! Expressions and statements that follow from a form.

use std::sync::Arc;

use super::forms::{Call, Description, Kind};
use super::{Expression, Fib};
use crate::netlink::Attributes;
use crate::value::DataType;

/// An expression or a statement that has no variant of its own, such as `socket cgroupv2` or
/// `queue`. To tell what it is, print what holds it or compare that with one that you built.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub(crate) call: Call,
    pub(crate) description: Description,
    pub(crate) operands: Vec<Expression>,
}

impl Instruction {
    pub(crate) fn new(call: Call, operands: Vec<Expression>) -> Self {
        Self {
            description: call.describe(),
            call,
            operands,
        }
    }

    /// The statement that a raw expression amounts to, if it has a form and uses no register.
    pub(crate) fn from_raw(name: &str, attributes: Attributes<'_>) -> Option<Self> {
        let call = Call::read(name.as_bytes(), attributes)?;
        let form = call.kind.form();
        Some(Self::new(call, Vec::new())).filter(|it| {
            form.result.is_none() && form.operands.is_empty() && it.description.is_some()
        })
    }

    /// The kernel's name for it, such as `queue`.
    pub fn name(&self) -> &str {
        self.call.kind.form().name
    }

    /// The type of an expression's result, or those of a statement's operands.
    pub(crate) fn types(&self) -> &[DataType] {
        self.description.as_ref().map_or(&[], |it| &it.1)
    }
}

impl Expression {
    /// The one call that computes this, if there is such a call.
    #[inline]
    pub(crate) fn call(&self) -> Option<Call> {
        match *self {
            Self::Field(field) => field.call(),
            Self::Fib(Fib { result, flags }) => Some(Kind::Fib.with([result, flags])),
            Self::Numgen {
                random,
                modulus,
                offset,
            } => Some(Kind::Numgen.with([modulus, random.into(), offset])),
            Self::Instruction(ref instruction) => Some(instruction.call),
            _ => None,
        }
    }

    /// The inverse of [`Self::call`]. The result has no type if the numbers make no sense.
    pub(crate) fn from_call(call: Call) -> Self {
        match (call.kind, call.numbers) {
            (Kind::Fib, [result @ ..=3, flags @ ..64, ..]) => Self::Fib(Fib { result, flags }),
            (Kind::Numgen, [modulus, mode, offset, ..]) => Self::Numgen {
                random: mode == 1,
                modulus,
                offset,
            },
            _ => call.field(None).map_or_else(
                || Self::Instruction(Arc::new(Instruction::new(call, Vec::new()))),
                Self::Field,
            ),
        }
    }
}
