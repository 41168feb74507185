//! The Rust types that can be keys and values, and how they become bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{DataType, Value, layout, packed_len};

/// The type of a single packet field: an address, a number, a protocol, flags or a name.
#[diagnostic::on_unimplemented(
    message = "no packet field has the type `{Self}`",
    note = "fields are unsigned numbers, `bool`, addresses, `IfName`, `Proto` and flags such as `CtState`"
)]
pub trait Scalar: Plain {}

/// The type of a set's key or a map's value: a [`Scalar`], or a tuple of up to five.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key or a value of a set",
    note = "use the type of a packet field, such as `u16` or `Ipv4Addr`, or a tuple of two to five of them"
)]
pub trait Key: Pack {}

pub trait Plain: Copy {
    fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R;
    fn read(bytes: &[u8]) -> Option<Self>;
    fn suits(data_type: DataType) -> bool;
}

pub trait Pack: Copy {
    /// Parts of the wrong length give a value of the wrong length, which a commit refuses.
    fn pack(self, types: &[DataType]) -> Value;
    fn unpack(bytes: &[u8], types: &[DataType]) -> Option<Self>;
    fn fits(types: &[DataType]) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T: Plain> Scalar for T {}
#[diagnostic::do_not_recommend]
impl<T: Pack> Key for T {}

macro_rules! plain {
    ($($type:ty: $write:ident, $read:expr, $suits:expr;)*) => {$(
        impl Plain for $type {
            #[inline]
            fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
                then(&self.$write())
            }

            #[inline]
            fn read(bytes: &[u8]) -> Option<Self> {
                <[u8; size_of::<Self>()]>::try_from(bytes).ok().map($read)
            }

            #[inline]
            fn suits(data_type: DataType) -> bool {
                data_type.size() == size_of::<Self>() && $suits(data_type)
            }
        }
    )*};
}

plain! {
    u8: to_be_bytes, Self::from_be_bytes, |_| true;
    u16: to_be_bytes, Self::from_be_bytes, |_| true;
    u32: to_be_bytes, Self::from_be_bytes, |found| found != DataType::IPV4;
    u64: to_be_bytes, Self::from_be_bytes, |_| true;
    // An address at a raw offset is a plain number to `nft`.
    Ipv4Addr: octets, Self::from, |found| found == DataType::IPV4 || found == DataType::big(32);
    Ipv6Addr: octets, Self::from, |found| found == DataType::IPV6 || found == DataType::big(128);
}

impl Plain for IpAddr {
    #[inline]
    fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Self::V4(address) => then(&address.octets()),
            Self::V6(address) => then(&address.octets()),
        }
    }

    #[inline]
    fn read(bytes: &[u8]) -> Option<Self> {
        Ipv4Addr::read(bytes)
            .map(Self::V4)
            .or_else(|| Ipv6Addr::read(bytes).map(Self::V6))
    }

    #[inline]
    fn suits(data_type: DataType) -> bool {
        data_type == DataType::IPV4 || data_type == DataType::IPV6
    }
}

impl<T: Plain> Pack for T {
    #[inline]
    fn pack(self, _: &[DataType]) -> Value {
        self.with_bytes(Value::new)
    }

    fn unpack(bytes: &[u8], types: &[DataType]) -> Option<Self> {
        Self::read(bytes).filter(|_| bytes.len() == packed_len(types))
    }

    #[inline]
    fn fits(types: &[DataType]) -> bool {
        matches!(types, [single] if Self::suits(*single))
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Plain),*> Pack for ($($part,)*) {
            #[inline]
            fn pack(self, types: &[DataType]) -> Value {
                let (mut bytes, mut len, mut fit) = ([0; 84], 0, true);
                $(self.$index.with_bytes(|part| {
                    fit &= types.get($index).is_some_and(|wanted| wanted.size() == part.len());
                    bytes[len..len + part.len()].copy_from_slice(part);
                    len += part.len().next_multiple_of(4);
                });)*
                Value::new(&bytes[..len + usize::from(!fit)])
            }

            #[inline]
            fn unpack(bytes: &[u8], types: &[DataType]) -> Option<Self> {
                let mut parts = layout(types).map(|(_, range)| bytes.get(range));
                let key = ($($part::read(parts.next()??)?,)*);
                (bytes.len() == packed_len(types)).then_some(key)
            }

            #[inline]
            fn fits(types: &[DataType]) -> bool {
                types.len() == [$($index),*].len() $(&& $part::suits(types[$index]))*
            }
        }
    )*};
}

tuples! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) }
