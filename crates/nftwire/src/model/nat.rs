//! Address translation, and other statements that name a destination.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::Sets;
use crate::expr::{Expr, Expression};
use crate::value::{IpVersion, NatFlags, Scalar, Value};

/// What a [`Nat`] changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NatKind {
    /// The source.
    Snat,
    /// The destination.
    Dnat,
    /// The source, to the address of the leaving interface.
    Masquerade,
    /// The destination, to this host.
    Redirect,
    /// Nothing: the packet goes unchanged to a local socket that is bound to the target.
    Tproxy,
}

/// One value, or a range from which the kernel chooses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The value, or the lowest.
    pub first: Expression,
    /// The highest.
    pub last: Option<Expression>,
}

impl Span {
    pub(crate) fn new(first: Expression, last: Option<Expression>) -> Self {
        Self {
            last: last.filter(|last| *last != first),
            first,
        }
    }

    pub(crate) fn constants<T: Scalar>(range: RangeInclusive<T>) -> Self {
        let constant = |value: &T| Expression::Constant(Value::from(*value));
        Self::new(constant(range.start()), Some(constant(range.end())))
    }

    fn literal<T: Scalar>(&self) -> Option<T> {
        match (&self.first, &self.last) {
            (Expression::Constant(value), None) => value.get(),
            _ => None,
        }
    }
}

/// A translation of a connection's addresses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Nat {
    /// What it changes.
    pub kind: NatKind,
    /// The new address. A map may give the port with it, or ranges of both.
    pub address: Option<Span>,
    /// The new port.
    pub port: Option<Span>,
    /// Options.
    pub flags: NatFlags,
    /// The one IP version that it is for, where neither an address nor the table says so.
    pub(crate) only: Option<IpVersion>,
}

impl Nat {
    /// The target, if it is one fixed address and port.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(
            self.address.as_ref()?.literal()?,
            self.port.as_ref()?.literal()?,
        ))
    }

    pub(crate) fn version(&self, sets: &dyn Sets) -> Option<IpVersion> {
        let Some(address) = &self.address else {
            return self.only;
        };
        IpVersion::of_size(match &address.first {
            Expression::Constant(value) => value.len(),
            computed => computed.data_type(sets)?.size(),
        })
    }
}

pub trait Addresses {
    fn span(self) -> Span;
}

pub trait Ports {
    fn span(self) -> Span;
}

pub trait Target {
    fn spans(self) -> (Option<Span>, Option<Span>);
}

/// Where `snat`, `dnat` and their like can translate to.
///
/// - An address: a fixed one, an inclusive range, an [`IpNet`], or an [`Expr`] that computes it.
/// - A tuple of that and a port: a fixed one, an inclusive range, or an `Expr`.
/// - A socket address, or an `Expr<(address, u16)>` from a map.
/// - A port alone, or `()` for neither.
///
/// `nft` loads the text of a rule with a port only if the rule tests the transport protocol.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is nothing to translate to",
    note = "use an address, an inclusive range of addresses, an `IpNet` or an `Expr` of an address; a tuple of that and a `u16` port; a socket address; or a port alone"
)]
pub trait NatTarget: Target {}

#[diagnostic::do_not_recommend]
impl<T: Target> NatTarget for T {}

impl<A: Addresses> Target for A {
    fn spans(self) -> (Option<Span>, Option<Span>) {
        (Some(self.span()), None)
    }
}

impl<A: Addresses, P: Ports> Target for (A, P) {
    fn spans(self) -> (Option<Span>, Option<Span>) {
        (Some(self.0.span()), Some(self.1.span()))
    }
}

macro_rules! spans {
    ($trait:ident for $($type:ty),*) => {$(
        impl $trait for $type {
            fn span(self) -> Span {
                Span::new(Expression::Constant(self.into()), None)
            }
        }

        impl $trait for RangeInclusive<$type> {
            fn span(self) -> Span {
                Span::constants(self)
            }
        }

        impl $trait for Expr<$type> {
            fn span(self) -> Span {
                Span::new(self.0, None)
            }
        }
    )*};
}

spans!(Addresses for IpAddr, Ipv4Addr, Ipv6Addr);
spans!(Ports for u16);

impl Addresses for IpNet {
    fn span(self) -> Span {
        Span::constants(self.network()..=self.broadcast())
    }
}

macro_rules! sockets {
    ($($socket:ty, $address:ty;)*) => {$(
        impl Target for $socket {
            fn spans(self) -> (Option<Span>, Option<Span>) {
                (SocketAddr::from(self).ip(), self.port()).spans()
            }
        }

        impl Target for Expr<($address, u16)> {
            fn spans(self) -> (Option<Span>, Option<Span>) {
                (Some(Span::new(self.0, None)), None)
            }
        }
    )*};
}

sockets! { SocketAddr, IpAddr; SocketAddrV4, Ipv4Addr; SocketAddrV6, Ipv6Addr; }

macro_rules! ports_alone {
    ($($type:ty),*) => {$(
        impl Target for $type {
            fn spans(self) -> (Option<Span>, Option<Span>) {
                (None, Some(Ports::span(self)))
            }
        }
    )*};
}

ports_alone!(u16, RangeInclusive<u16>, Expr<u16>);

impl Target for () {
    fn spans(self) -> (Option<Span>, Option<Span>) {
        (None, None)
    }
}
