//! The Rust types that a map can hold, and how each lies in an element.

use std::ops::RangeInclusive;

use super::{Content, Datum, Definition, ObjectId, Verdict};
use crate::value::{Key, Value};

pub trait Held: Clone {
    fn into_datum(self, map: &Definition) -> Datum;
    fn from_datum(datum: &Datum, map: &Definition) -> Option<Self>;
    fn held_by(map: &Definition) -> bool;
}

/// What a map can hold: a [`Key`] type, an inclusive range of one, a [`Verdict`] or an [`ObjectId`].
#[diagnostic::on_unimplemented(
    message = "a map cannot hold `{Self}`",
    note = "use a `Verdict`, an `ObjectId`, the type of a packet field, a tuple of two to five such types, or an inclusive range"
)]
pub trait MapValue: Held {}

#[diagnostic::do_not_recommend]
impl<T: Held> MapValue for T {}

impl<T: Key> Held for T {
    #[inline]
    fn into_datum(self, map: &Definition) -> Datum {
        Datum::Value(self.pack(map.value_types()))
    }

    fn from_datum(datum: &Datum, map: &Definition) -> Option<Self> {
        let Datum::Value(value) = datum else {
            return None;
        };
        T::unpack(value, map.value_types())
    }

    #[inline]
    fn held_by(map: &Definition) -> bool {
        matches!(&map.content, Content::Values(shape) if T::fits(&shape.types))
    }
}

impl Held for Verdict {
    fn into_datum(self, _: &Definition) -> Datum {
        Datum::Verdict(self)
    }

    fn from_datum(datum: &Datum, _: &Definition) -> Option<Self> {
        let Datum::Verdict(verdict) = datum else {
            return None;
        };
        Some(verdict.clone())
    }

    fn held_by(map: &Definition) -> bool {
        matches!(map.content, Content::Verdicts)
    }
}

impl Held for ObjectId {
    /// An object of another kind gives no value, which a commit refuses.
    fn into_datum(self, map: &Definition) -> Datum {
        if map.content == Content::Objects(self.1) {
            Datum::Object(self.0)
        } else {
            Datum::None
        }
    }

    fn from_datum(datum: &Datum, map: &Definition) -> Option<Self> {
        let (Datum::Object(name), Content::Objects(kind)) = (datum, &map.content) else {
            return None;
        };
        Some(Self(name.clone(), *kind))
    }

    fn held_by(map: &Definition) -> bool {
        matches!(map.content, Content::Objects(_))
    }
}

impl<T: Key> Held for RangeInclusive<T> {
    fn into_datum(self, map: &Definition) -> Datum {
        let ends = [self.start(), self.end()].map(|end| end.pack(map.value_types()).to_vec());
        Datum::Value(Value::new(&ends.concat()))
    }

    fn from_datum(datum: &Datum, map: &Definition) -> Option<Self> {
        let Datum::Value(both) = datum else {
            return None;
        };
        let (first, last) = both.split_at(both.len() / 2);
        Some(T::unpack(first, map.value_types())?..=T::unpack(last, map.value_types())?)
    }

    fn held_by(map: &Definition) -> bool {
        matches!(&map.content, Content::Ranges(shape) if T::fits(&shape.types))
    }
}
