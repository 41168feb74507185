//! Single values: how each is written, read and described.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::VERSION;
use crate::model::text::{self, Word};
use crate::model::{Masquerade, ParseError, SourceTranslation};

/// Null is the same as nothing: Go writes it for an empty list, and YAML reads it after a bare key.
pub(super) fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// Defaults are not written.
pub(super) fn unless<T: PartialEq>(default: T, value: T) -> Option<T> {
    (value != default).then_some(value)
}

pub(super) fn some<T>(items: impl IntoIterator<Item = T>) -> Option<Vec<T>> {
    Some(Vec::from_iter(items)).filter(|list| !list.is_empty())
}

/// A value that is written as text.
pub(super) struct Text<T>(pub T);

pub(super) trait Spelt: Sized {
    fn parse(text: &str) -> Result<Self, ParseError>;
    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error>;
    #[cfg(test)]
    fn schema() -> schemars::Schema;
}

impl<T: Word> Spelt for T {
    fn parse(text: &str) -> Result<Self, ParseError> {
        T::from_word(text)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.word())
    }

    #[cfg(test)]
    fn schema() -> schemars::Schema {
        let words = Vec::from_iter(T::ALL.iter().map(|it| it.word()));
        schemars::json_schema!({"type": "string", "enum": words})
    }
}

macro_rules! spelt {
    ($($type:ty: $parse:path, $examples:tt;)*) => {$(
        impl Spelt for $type {
            fn parse(text: &str) -> Result<Self, ParseError> {
                $parse(text)
            }

            fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }

            #[cfg(test)]
            fn schema() -> schemars::Schema {
                schemars::json_schema!({"type": "string", "examples": $examples})
            }
        }
    )*};
}

spelt! {
    IpAddr: text::address, ["192.0.2.1", "2001:db8::1"];
    IpNet: text::network, ["192.0.2.0/24"];
    Masquerade: str::parse, ["mark:14", "sets"];
    SourceTranslation: str::parse, ["keep", "masquerade", "masquerade-from:10.88.0.0/16", "192.0.2.9"];
}

pub(super) fn texts<T: Clone>(values: &[T]) -> Vec<Text<T>> {
    values.iter().cloned().map(Text).collect()
}

pub(super) fn values<T>(texts: Vec<Text<T>>) -> Vec<T> {
    texts.into_iter().map(|it| it.0).collect()
}

impl<T: Spelt> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.write(to)
    }
}

impl<'de, T: Spelt> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Parser<T>(PhantomData<T>);
        impl<T: Spelt> Visitor<'_> for Parser<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
                T::parse(text).map_err(E::custom)
            }
        }
        from.deserialize_str(Parser(PhantomData)).map(Text)
    }
}

/// A number. Tools whose only numbers are floats may write a port as 80.0.
pub(super) struct Number<T>(pub T);

pub(super) trait Numeric: Sized {
    const WANTED: &str;
    fn from_f64(number: f64) -> Option<Self>;
    fn to_f64(&self) -> f64;
    #[cfg(test)]
    fn schema() -> schemars::Schema;
}

macro_rules! whole {
    ($($type:ty: $wanted:literal),*) => {$(
        impl Numeric for $type {
            const WANTED: &str = concat!("a whole number from ", $wanted);

            fn from_f64(number: f64) -> Option<Self> {
                Some(number as Self).filter(|it| it.to_f64() == number)
            }

            fn to_f64(&self) -> f64 {
                f64::from(*self)
            }

            #[cfg(test)]
            fn schema() -> schemars::Schema {
                let (min, max) = (Self::MIN, Self::MAX);
                schemars::json_schema!({"type": "integer", "minimum": min, "maximum": max})
            }
        }
    )*};
}

whole!(u16: "0 to 65535", u32: "0 to 4294967295", i32: "-2147483648 to 2147483647");

impl Numeric for Duration {
    const WANTED: &str = "a number of seconds";

    fn from_f64(number: f64) -> Option<Self> {
        Self::try_from_secs_f64(number).ok()
    }

    fn to_f64(&self) -> f64 {
        self.as_secs_f64()
    }

    #[cfg(test)]
    fn schema() -> schemars::Schema {
        schemars::json_schema!({"type": "number", "minimum": 0})
    }
}

impl<T: Numeric> Serialize for Number<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0.to_f64() {
            number if number.fract() == 0.0 => to.serialize_i64(number as i64),
            number => to.serialize_f64(number),
        }
    }
}

impl<'de, T: Numeric> Deserialize<'de> for Number<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Parser<T>(PhantomData<T>);
        impl<T: Numeric> Parser<T> {
            fn take<E: Error>(self, number: f64, given: Unexpected<'_>) -> Result<T, E> {
                T::from_f64(number).ok_or_else(|| E::invalid_value(given, &self))
            }
        }
        impl<T: Numeric> Visitor<'_> for Parser<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::WANTED)
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
                self.take(number as f64, Unexpected::Signed(number))
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
                self.take(number as f64, Unexpected::Unsigned(number))
            }

            fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
                self.take(number, Unexpected::Float(number))
            }
        }
        from.deserialize_any(Parser(PhantomData)).map(Number)
    }
}

/// A version that this release reads. It is written as the newest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u32(VERSION)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Number::deserialize(from)?.0 {
            1..=VERSION => Ok(Self),
            other => Err(Error::custom(format_args!(
                "the format has version {other}, and this release knows only {VERSION}"
            ))),
        }
    }
}
