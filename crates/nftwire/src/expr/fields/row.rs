//! How a row of the table of fields is written, and the names that rows use.

pub(super) use std::net::{Ipv4Addr, Ipv6Addr};
pub(super) use std::sync::Arc;

pub(super) use crate::expr::field::Header::{self, *};
pub(super) use crate::expr::field::List::{self, *};
pub(super) use crate::expr::field::Messages::{self, One, Pair};
pub(super) use crate::expr::field::Source::{self, Payload};
pub(super) use crate::expr::field::{Base, Field, Row};
pub(super) use crate::expr::forms::{Call, Kind, NONE};
pub(super) use crate::expr::{Expr, Expression, Fib, Hash, Selector};
pub(super) use crate::value::{
    AddrType, CtLabels, CtState, CtStatus, DataType as T, IfName, IpVersion, MacAddr, PacketType,
    Proto, Scalar, TcpFlags, U24,
};

/// Each row is a constant, its Rust type, its name in `nft`, its source, its type there, and its
/// documentation.
macro_rules! fields {
    ($($constant:ident: $type:ty = $name:literal, $source:expr, $data_type:expr, $doc:literal;)*) => {
        use crate::expr::fields::row::*;

        pub(in crate::expr) static ROWS: &[Row] = &[$(Row::new($name, $source, $data_type)),*];

        $(
            #[doc = concat!("`", $name, "`: ", $doc)]
            pub const $constant: Expr<$type> = Expr::new(Expression::Field(Field::named(ROWS, $name)));
        )*

        #[cfg(test)]
        pub(in crate::expr) fn samples() -> Vec<crate::expr::fields::tests::Sample> {
            vec![$(crate::expr::fields::tests::sample($constant)),*]
        }
    };
}

/// Names for the values of a field whose type is a plain number.
macro_rules! names {
    ($type:ty: $($constant:ident = $value:literal, $doc:literal;)*) => {$(
        #[doc = $doc]
        pub const $constant: $type = $value;
    )*};
}

pub(super) const ORIGINAL: u32 = 0;
pub(super) const REPLY: u32 = 1;

/// A field `offset` bits into a header, which `nft` knows by `number` in a set's `typeof`.
pub(super) const fn at(header: Header, offset: u16, number: u8) -> Source {
    Payload(header, offset, number, Messages::Any)
}

/// Likewise a field of an option, a chunk or an extension header.
pub(super) const fn part(list: List, kind: u8, offset: u16, number: u8) -> Source {
    Source::Option(list, kind, Some((offset, number)))
}

pub(super) const fn has(list: List, kind: u8) -> Source {
    Source::Option(list, kind, None)
}

pub(super) const fn meta(key: u32) -> Source {
    Source::Call(Kind::Meta.with([key]))
}

pub(super) const fn ct(key: u32, direction: u32) -> Source {
    Source::Call(Kind::Ct.with([key, direction]))
}

pub(super) const fn route(key: u32) -> Source {
    Source::Call(Kind::Route.with([key]))
}

pub(super) const fn socket(key: u32) -> Source {
    Source::Call(Kind::Socket.with([key, NONE]))
}

pub(super) const fn ipsec(key: u32, direction: u32) -> Source {
    Source::Call(Kind::Ipsec.with([key, direction]))
}

pub(super) fn call<V>(call: Call) -> Expr<V> {
    Expr::new(Expression::from_call(call))
}
