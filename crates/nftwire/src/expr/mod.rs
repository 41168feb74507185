//! What a rule can compute from a packet: the dynamic form, and the typed one over it.

mod checksum;
mod field;
pub mod fields;
mod forms;
mod instruction;
mod pattern;
mod typed;

use std::sync::Arc;

pub(crate) use checksum::Checksum;
pub use field::{Base, Field};
pub(crate) use field::{Header, List, Messages, Place, Source};
pub(crate) use forms::{Call, Kind};
pub use instruction::Instruction;
pub use pattern::{Comparison, Match, Operand, Pattern};

pub use typed::{Expr, IntoExpr, Selector};

use crate::model::{Definition, SetRef, Sets};
use crate::value::{DataType, Value};

/// Something that a rule computes from a packet. [`Expr`] is its typed form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Expression {
    /// A fixed value.
    Constant(Value),
    /// A named field.
    Field(Field),
    /// Bytes of a header that no field names.
    #[non_exhaustive]
    Payload {
        /// The header.
        base: Base,
        /// Where the bytes start in it.
        offset: u32,
        /// How many they are.
        len: u8,
    },
    /// An answer of the routing table.
    Fib(Fib),
    /// A number from `offset` to `offset + modulus - 1`.
    Numgen {
        /// Drawn at random, or else counted up.
        random: bool,
        /// How many numbers there are.
        modulus: u32,
        /// The lowest.
        offset: u32,
    },
    /// A hash.
    Hash(Arc<Hash>),
    /// Several values in a row.
    Concat(Arc<[Expression]>),
    /// Any mix of and, or and xor with constants.
    Bitwise(Arc<Bitwise>),
    /// A value shifted left by so many bits, or right if they are negative. It has at least 32 bits.
    Shift(Arc<Expression>, i16),
    /// What a map holds for a key. The rule ends if it holds nothing.
    Map(Arc<Expression>, SetRef),
    /// Any other value that the kernel can load, such as a socket's cgroup.
    Instruction(Arc<Instruction>),
}

/// `(input & mask) ^ xor`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bitwise {
    /// The value to change.
    pub input: Expression,
    /// The bits to keep.
    pub mask: Value,
    /// The bits to flip then.
    pub xor: Value,
}

/// A hash from `offset` to `offset + modulus - 1`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hash {
    /// What `jhash` hashes. `symhash` has no input: it hashes the flow, alike in both directions.
    pub input: Option<Expression>,
    /// How many results there are.
    pub modulus: u32,
    /// Without a seed the kernel draws one.
    pub seed: Option<u32>,
    /// The lowest result.
    pub offset: u32,
}

/// A question to the routing table. See [`fib`](crate::fib) for the common ones, and to start others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fib {
    pub(crate) flags: u32,
    pub(crate) result: u32,
}

impl Fib {
    pub(crate) const SADDR: u32 = 1;
    pub(crate) const DADDR: u32 = 2;
    pub(crate) const IIF: u32 = 8;
    pub(crate) const PRESENT: u32 = 32;
    pub(crate) const OIF: u32 = 1;
    pub(crate) const OIFNAME: u32 = 2;
    pub(crate) const TYPE: u32 = 3;

    pub(crate) fn data_type(self) -> DataType {
        match self.result {
            _ if self.flags & Self::PRESENT != 0 => DataType::BOOLEAN,
            Self::OIF => DataType::IFINDEX,
            Self::OIFNAME => DataType::IFNAME,
            _ => DataType::ADDR_TYPE,
        }
    }
}

impl Expression {
    /// The parts of a concatenation, or else just this expression.
    pub fn parts(&self) -> &[Self] {
        match self {
            Self::Concat(parts) => parts,
            single => std::slice::from_ref(single),
        }
    }

    pub(crate) fn concat(parts: Vec<Self>) -> Self {
        match <[Self; 1]>::try_from(parts) {
            Ok([single]) => single,
            Err(parts) => Self::Concat(parts.into()),
        }
    }

    /// `(self & mask) ^ xor`, folded into one step as `nft` folds it.
    pub(crate) fn bitwise(self, mask: Value, xor: Value) -> Self {
        let and = |a, b| a & b;
        // Bits that a small field does not have are cleared, so that one meaning has one form.
        let mask = match self.data_type(&()) {
            Some(small) if small.bits % 8 != 0 => mask.zip(&small.highest(), and),
            _ => mask,
        };
        Self::Bitwise(Arc::new(match self {
            Self::Bitwise(inner) => Bitwise {
                input: inner.input.clone(),
                xor: inner.xor.zip(&mask, and).zip(&xor, |a, b| a ^ b),
                mask: inner.mask.zip(&mask, and),
            },
            input => Bitwise { input, mask, xor },
        }))
    }

    /// The type of a single value. A constant has none of its own.
    pub(crate) fn data_type(&self, sets: &dyn Sets) -> Option<DataType> {
        match self {
            Self::Constant(_) | Self::Concat(_) => None,
            Self::Field(field) => Some(field.data_type()),
            Self::Payload { len, .. } => Some(DataType::big(u16::from(*len) * 8)),
            Self::Fib(fib) => Some(fib.data_type()),
            Self::Numgen { .. } | Self::Hash(_) => Some(DataType::INTEGER),
            Self::Instruction(instruction) => instruction.types().first().copied(),
            Self::Bitwise(bitwise) => bitwise.input.data_type(sets),
            Self::Shift(input, _) => input.data_type(sets).map(|found| {
                if found.size() < 4 {
                    DataType::INTEGER
                } else {
                    found.in_order(true)
                }
            }),
            Self::Map(..) => self.map(sets)?.value_types().first().copied(),
        }
    }

    /// Whether it is a port of the tracked connection, such as `ct original proto-dst`.
    pub(crate) fn is_tracked_port(&self) -> bool {
        matches!(self, Self::Field(field) if matches!(
            field.source(),
            Source::Call(Call { kind: Kind::Ct, numbers: [11 | 12, ..] })
        ))
    }

    /// The map that this expression reads.
    pub(crate) fn map<'a>(&'a self, sets: &'a dyn Sets) -> Option<&'a Definition> {
        match self {
            Self::Map(_, map) => map.definition(sets),
            _ => None,
        }
    }

    /// Visits this expression and then those inside it.
    #[inline]
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        if !matches!(self, Self::Field(_)) {
            self.walk_inside(visit);
        }
    }

    #[inline(never)]
    fn walk_inside<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        match self {
            Self::Hash(hash) => hash.input.iter().for_each(|input| input.walk(visit)),
            Self::Concat(parts) => parts.iter().for_each(|part| part.walk(visit)),
            Self::Bitwise(bitwise) => bitwise.input.walk(visit),
            Self::Shift(input, _) | Self::Map(input, _) => input.walk(visit),
            _ => {}
        }
    }

    /// Like [`Self::walk`], for changes. It copies what is shared.
    pub(crate) fn walk_mut(&mut self, visit: &mut impl FnMut(&mut Self)) {
        visit(self);
        match self {
            Self::Hash(hash) => Arc::make_mut(hash)
                .input
                .iter_mut()
                .for_each(|input| input.walk_mut(visit)),
            Self::Concat(parts) => Arc::make_mut(parts)
                .iter_mut()
                .for_each(|part| part.walk_mut(visit)),
            Self::Bitwise(bitwise) => Arc::make_mut(bitwise).input.walk_mut(visit),
            Self::Shift(input, _) | Self::Map(input, _) => Arc::make_mut(input).walk_mut(visit),
            _ => {}
        }
    }
}
