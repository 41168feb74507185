//! Expressions that know the Rust type of their value.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Comparison, Expression, Match, Operand, Pattern};
use crate::model::{AnySet, Map, MapId, Set, SetId, SetRef};
use crate::value::{Key, Scalar, Value};

/// A value of type `T` that a rule computes from a packet, such as [`ip::SADDR`](crate::ip::SADDR).
#[derive(Clone, Debug)]
pub struct Expr<T>(pub(crate) Expression, PhantomData<fn() -> T>);

impl<T> Expr<T> {
    pub(crate) const fn new(expression: Expression) -> Self {
        Self(expression, PhantomData)
    }

    /// The dynamic form, for comparison with what a rule holds.
    pub fn expression(&self) -> &Expression {
        &self.0
    }
}

impl<T: Key> Expr<T> {
    /// Holds if the set contains the value.
    pub fn in_set(&self, set: &SetId<T>) -> Match {
        Selector::in_set(self, set)
    }

    /// Holds if the set does not contain the value.
    pub fn not_in_set(&self, set: &SetId<T>) -> Match {
        Selector::not_in_set(self, set)
    }

    /// What the map holds for the value. The rule ends if it holds nothing.
    pub fn map<V: Key>(&self, map: &MapId<T, V>) -> Expr<V> {
        Selector::map(self, map)
    }
}

impl<T: Scalar> Expr<T> {
    /// A fixed value, as a part of what a rule adds to a named set or map.
    pub fn constant(value: T) -> Self {
        Self::new(Expression::Constant(value.into()))
    }

    /// Holds if the value is the given one, or is in the given range, network or list.
    pub fn eq(&self, pattern: impl Pattern<T>) -> Match {
        Match::new(self.0.clone(), Comparison::Eq, pattern.operand(&self.0))
    }

    /// The opposite of [`eq`](Self::eq).
    pub fn ne(&self, pattern: impl Pattern<T>) -> Match {
        Match::new(self.0.clone(), Comparison::Ne, pattern.operand(&self.0))
    }

    /// Holds if the value is below `bound`.
    pub fn lt(&self, bound: T) -> Match {
        self.compare(Comparison::Lt, bound.into())
    }

    /// Holds if the value is at most `bound`.
    pub fn le(&self, bound: T) -> Match {
        self.compare(Comparison::Le, bound.into())
    }

    /// Holds if the value is above `bound`.
    pub fn gt(&self, bound: T) -> Match {
        self.compare(Comparison::Gt, bound.into())
    }

    /// Holds if the value is at least `bound`.
    pub fn ge(&self, bound: T) -> Match {
        self.compare(Comparison::Ge, bound.into())
    }

    /// Holds if at least one of the bits is set.
    pub fn any_of(&self, flags: T) -> Match {
        self.and(flags).compare(Comparison::Ne, like(flags, 0))
    }

    /// Holds if none of the bits is set.
    pub fn none_of(&self, flags: T) -> Match {
        self.and(flags).compare(Comparison::Eq, like(flags, 0))
    }

    /// The value with only the bits of `mask` kept.
    pub fn and(&self, mask: T) -> Self {
        Self::new(self.0.clone().bitwise(mask.into(), like(mask, 0)))
    }

    /// The value with `bits` set.
    pub fn or(&self, bits: T) -> Self {
        let bits = Value::from(bits);
        Self::new(
            self.0
                .clone()
                .bitwise(bits.zip(&bits, |byte, _| !byte), bits),
        )
    }

    /// The value with `bits` flipped.
    pub fn xor(&self, bits: T) -> Self {
        Self::new(self.0.clone().bitwise(like(bits, 0xff), bits.into()))
    }

    fn compare(&self, comparison: Comparison, value: Value) -> Match {
        Match::new(self.0.clone(), comparison, Operand::Value(value))
    }
}

impl<T: Scalar + Into<u32>> Expr<T> {
    /// The value as a number of 32 bits, shifted left by fewer than 32. A shift by 0 only widens it,
    /// such as to put it in a mark.
    pub fn shift_left(&self, bits: u8) -> Expr<u32> {
        self.shifted(bits.into())
    }

    /// Likewise, shifted right.
    pub fn shift_right(&self, bits: u8) -> Expr<u32> {
        self.shifted(-i16::from(bits))
    }

    fn shifted(&self, left: i16) -> Expr<u32> {
        Expr::new(match &self.0 {
            wide if left == 0 && size_of::<T>() == 4 => wide.clone(),
            input => Expression::Shift(Arc::new(input.clone()), left),
        })
    }
}

fn like(model: impl Scalar, byte: u8) -> Value {
    model.with_bytes(|bytes| Value::filled(byte, bytes.len()))
}

pub trait Select {
    fn select(&self) -> Expression;
}

/// What picks a key from a packet: an [`Expr`], or a tuple of up to five, which concatenates them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not pick a key from a packet",
    note = "use a field such as `ip::SADDR`, or a tuple of two to five fields"
)]
pub trait Selector: Select {
    /// The type of the key.
    type Key: Key;

    /// Holds if the set contains the key.
    fn in_set(&self, set: &SetId<Self::Key>) -> Match {
        Match::new(self.select(), Comparison::Eq, Operand::Set(set.reference()))
    }

    /// Holds if the set does not contain the key.
    fn not_in_set(&self, set: &SetId<Self::Key>) -> Match {
        Match::new(self.select(), Comparison::Ne, Operand::Set(set.reference()))
    }

    /// What the map holds for the key. The rule ends if it holds nothing.
    fn map<V: Key>(&self, map: &MapId<Self::Key, V>) -> Expr<V> {
        Expr::new(Expression::Map(Arc::new(self.select()), map.reference()))
    }

    /// Holds if the key is one of these, which become an anonymous set in the rule.
    fn one_of(&self, keys: impl IntoIterator<Item = Self::Key>) -> Match {
        let mut set = Set::new("", self);
        set.extend(keys);
        self.in_inline(set)
    }

    /// Like [`one_of`](Self::one_of), for a set with ranges or counters. Its name is not used.
    fn in_inline(&self, set: Set<Self::Key>) -> Match {
        Match::new(self.select(), Comparison::Eq, Operand::any_in(set.into()))
    }

    /// Like [`map`](Self::map), with an anonymous map in the rule. `value` gives the values' type.
    fn map_of<V: Key>(
        &self,
        value: impl Selector<Key = V>,
        entries: impl IntoIterator<Item = (Self::Key, V)>,
    ) -> Expr<V> {
        let mut map = Map::new("", self, value);
        map.extend(entries);
        self.map_inline(map)
    }

    /// Like [`map_of`](Self::map_of), for a map with ranges or a catch-all. Its name is not used.
    fn map_inline<V: Key>(&self, map: Map<Self::Key, V>) -> Expr<V> {
        Expr::new(Expression::Map(
            Arc::new(self.select()),
            SetRef::anonymous(AnySet::from(map)),
        ))
    }
}

impl<T> Select for Expr<T> {
    fn select(&self) -> Expression {
        self.0.clone()
    }
}

impl<T: Key> Selector for Expr<T> {
    type Key = T;
}

impl<S: Select + ?Sized> Select for &S {
    fn select(&self) -> Expression {
        (**self).select()
    }
}

impl<S: Selector + ?Sized> Selector for &S {
    type Key = S::Key;
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Select),*> Select for ($($part,)*) {
            fn select(&self) -> Expression {
                Expression::Concat(Arc::new([$(self.$index.select()),*]))
            }
        }

        impl<$($part: Selector<Key: Scalar>),*> Selector for ($($part,)*) {
            type Key = ($($part::Key,)*);
        }
    )*};
}

tuples! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) }

pub trait Computes<T> {
    fn into_expression(self) -> Expression;
}

/// A `T`, or an [`Expr`] that computes one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not give a `{T}`",
    note = "use a `{T}`, or a field or another `Expr<{T}>` that computes one"
)]
pub trait IntoExpr<T>: Computes<T> {}

#[diagnostic::do_not_recommend]
impl<T, C: Computes<T>> IntoExpr<T> for C {}

impl<T: Scalar> Computes<T> for T {
    fn into_expression(self) -> Expression {
        Expression::Constant(self.into())
    }
}

impl<T> Computes<T> for Expr<T> {
    fn into_expression(self) -> Expression {
        self.0
    }
}

impl<T> Computes<T> for &Expr<T> {
    fn into_expression(self) -> Expression {
        self.0.clone()
    }
}
