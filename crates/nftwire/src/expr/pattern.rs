//! Conditions, and what an expression can be compared with.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Not, RangeInclusive};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::Expression;
use crate::model::{AnySet, Definition, Element, SetRef};
use crate::value::{IfName, Scalar, Style, Value};

/// How a [`Match`] compares. Only a single value can be compared by order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    /// Equal to, or inside.
    Eq,
    /// Not equal to, or outside.
    Ne,
    /// Below.
    Lt,
    /// At most.
    Le,
    /// Above.
    Gt,
    /// At least.
    Ge,
}

/// What a [`Match`] compares with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Operand {
    /// One value.
    Value(Value),
    /// The values that share so many leading bits with this one: a network, or a name with `*`.
    Prefix(Value, u8),
    /// The values from the first to the second, both included.
    Range(Box<[Value; 2]>),
    /// The keys of a set.
    Set(SetRef),
}

impl Operand {
    pub(crate) fn prefix(value: Value, len: u8) -> Self {
        if usize::from(len) == value.len() * 8 {
            Self::Value(value)
        } else {
            Self::Prefix(value, len)
        }
    }

    /// An anonymous set. A lone plain value needs none, and `nft` would not make one.
    pub(crate) fn any_in(set: AnySet) -> Self {
        let first = set.elements().next();
        match first {
            Some(only)
                if set.len() == 1
                    && set.key_types().len() == 1
                    && only.extra.is_none()
                    && !only.is_catch_all()
                    && set.statements.is_empty() =>
            {
                Self::Value(only.key().clone())
            }
            _ => Self::Set(SetRef::anonymous(set)),
        }
    }
}

/// A condition. The rule goes on only if it holds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use = "a condition does nothing until it is given to `Rule::when`"]
pub struct Match {
    /// What is taken from the packet.
    pub expression: Expression,
    /// How it is compared.
    pub comparison: Comparison,
    /// What it is compared with.
    pub operand: Operand,
}

impl Match {
    /// An address under a network mask is the same test as a prefix, and is stored as one.
    pub(crate) fn new(expression: Expression, comparison: Comparison, operand: Operand) -> Self {
        if let (Expression::Bitwise(bitwise), Operand::Value(value)) = (&expression, &operand)
            && matches!(comparison, Comparison::Eq | Comparison::Ne)
            && bitwise
                .input
                .data_type(&())
                .is_some_and(|found| found.style() == Style::Address)
            && bitwise.xor.is_all(0)
            && value.zip(&bitwise.mask, |byte, mask| byte & mask) == *value
            && let Some(len) = bitwise.mask.prefix_len()
        {
            let operand = Operand::prefix(value.clone(), len);
            return Self {
                expression: bitwise.input.clone(),
                comparison,
                operand,
            };
        }
        // Raw payload has no type that would tell of an address when it is read back.
        if let (Expression::Payload { .. }, Operand::Prefix(start, len)) = (&expression, &operand) {
            let mask = Value::prefix_mask((*len).into(), start.len());
            let masked = expression.bitwise(mask, Value::filled(0, start.len()));
            return Self::new(masked, comparison, Operand::Value(start.clone()));
        }
        Self {
            expression,
            comparison,
            operand,
        }
    }
}

impl Not for Match {
    type Output = Self;

    /// The opposite condition. Like this one, it holds only for packets that have the field.
    fn not(self) -> Self {
        use Comparison::*;
        Self {
            comparison: [Ne, Eq, Ge, Gt, Le, Lt][self.comparison as usize],
            ..self
        }
    }
}

pub trait Compared<T> {
    fn operand(self, with: &Expression) -> Operand;
}

/// What an [`Expr<T>`](crate::Expr) can be compared with.
///
/// - A `T`, or an inclusive range of them.
/// - For addresses, a network or an address whose version is known only at run time.
/// - For interface names, a string, in which a final `*` stands for any ending.
/// - An array, a slice or a `Vec` of any of these, which becomes an anonymous set. An empty one
///   contains nothing, and `nft` has no text for it.
#[diagnostic::on_unimplemented(
    message = "a field of type `{T}` cannot be compared with `{Self}`",
    note = "use a `{T}`, an inclusive range of them, or an array, slice or `Vec` of those; an address also takes a network, and a name a string"
)]
pub trait Pattern<T>: Compared<T> {}

#[diagnostic::do_not_recommend]
impl<T, C: Compared<T>> Pattern<T> for C {}

impl<T: Scalar> Compared<T> for T {
    fn operand(self, _: &Expression) -> Operand {
        Operand::Value(self.into())
    }
}

impl<T: Scalar> Compared<T> for RangeInclusive<T> {
    fn operand(self, _: &Expression) -> Operand {
        match [Value::from(*self.start()), Value::from(*self.end())] {
            [first, last] if first == last => Operand::Value(first),
            bounds => Operand::Range(Box::new(bounds)),
        }
    }
}

macro_rules! addresses {
    ($($field:ty: $($address:ty),*; $($network:ty),*;)*) => {$(
        $(impl Compared<$field> for $address {
            fn operand(self, _: &Expression) -> Operand {
                Operand::Value(self.into())
            }
        })*

        $(impl Compared<$field> for $network {
            fn operand(self, _: &Expression) -> Operand {
                Operand::prefix(self.network().into(), self.prefix_len())
            }
        })*
    )*};
}

addresses! {
    IpAddr: Ipv4Addr, Ipv6Addr; IpNet, Ipv4Net, Ipv6Net;
    Ipv4Addr: IpAddr; IpNet, Ipv4Net;
    Ipv6Addr: IpAddr; IpNet, Ipv6Net;
}

impl Compared<IfName> for &str {
    fn operand(self, _: &Expression) -> Operand {
        match self.strip_suffix('*') {
            Some(start) => {
                Operand::Prefix(IfName::from(start).into(), start.len().min(15) as u8 * 8)
            }
            None => Operand::Value(IfName::from(self).into()),
        }
    }
}

impl Compared<IfName> for &String {
    fn operand(self, with: &Expression) -> Operand {
        self.as_str().operand(with)
    }
}

impl Compared<IfName> for String {
    fn operand(self, with: &Expression) -> Operand {
        self.as_str().operand(with)
    }
}

impl<T, P: Compared<T> + Clone> Compared<T> for &[P] {
    fn operand(self, with: &Expression) -> Operand {
        self.to_vec().operand(with)
    }
}

impl<T, P: Compared<T> + Clone> Compared<T> for &Vec<P> {
    fn operand(self, with: &Expression) -> Operand {
        self.clone().operand(with)
    }
}

impl<T, P: Compared<T>, const N: usize> Compared<T> for [P; N] {
    fn operand(self, with: &Expression) -> Operand {
        Vec::from(self).operand(with)
    }
}

impl<T, P: Compared<T>> Compared<T> for Vec<P> {
    fn operand(self, with: &Expression) -> Operand {
        let mut set = AnySet::new(Definition::new("".into(), with));
        for pattern in self {
            match pattern.operand(with) {
                Operand::Value(value) => set.put(Element::new(value)),
                Operand::Prefix(value, len) => {
                    set.put(Element::range(value.clone(), value.prefix_end(len)))
                }
                Operand::Range(bounds) => {
                    set.put(Element::range(bounds[0].clone(), bounds[1].clone()))
                }
                Operand::Set(SetRef::Anonymous(inner)) => {
                    inner.elements().cloned().for_each(|each| set.put(each))
                }
                Operand::Set(SetRef::Named(_)) => {}
            }
        }
        Operand::any_in(set)
    }
}
