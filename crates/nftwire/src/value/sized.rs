//! Types for fields whose bytes are not those of one of Rust's numbers.

use std::fmt;
use std::ops::BitOr;
use std::str::FromStr;

use super::{DataType, IpVersion, Plain};
use crate::error::Error;

/// An Ethernet address. It parses from and prints as `02:00:5e:10:00:01`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MacAddr([u8; 6]);

impl MacAddr {
    /// The address of all hosts on a link.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// The address with these bytes.
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// Its bytes.
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }
}

impl From<[u8; 6]> for MacAddr {
    fn from(octets: [u8; 6]) -> Self {
        Self(octets)
    }
}

impl FromStr for MacAddr {
    type Err = Error;

    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) unless the text is six pairs of hexadecimal digits
    /// with colons between them.
    fn from_str(text: &str) -> Result<Self, Error> {
        let octet = |pair: &str| {
            let digits = pair.len() == 2 && pair.bytes().all(|it| it.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| digits)
        };
        let octets: Option<Vec<u8>> = text.split(':').map(octet).collect();
        octets
            .and_then(|octets| Self::read(&octets))
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{text:?} is no MAC address such as 02:00:5e:10:00:01"
                ))
            })
    }
}

impl fmt::Display for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl fmt::Debug for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A number of three bytes, such as a flow label. A larger one is refused at commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct U24(u32);

impl From<u32> for U24 {
    fn from(number: u32) -> Self {
        Self(number)
    }
}

impl From<U24> for u32 {
    fn from(number: U24) -> Self {
        number.0
    }
}

/// Some of the 128 labels that a connection can have. Combine them with `|`, and test for them
/// with [`any_of`](crate::Expr::any_of).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CtLabels(u128);

impl CtLabels {
    /// The one label with this number, or `None` from 128 on.
    pub fn bit(number: u8) -> Option<Self> {
        1_u128.checked_shl(number.into()).map(Self)
    }

    /// Whether it has all of `labels`.
    pub const fn contains(self, labels: Self) -> bool {
        self.0 & labels.0 == labels.0
    }
}

impl BitOr for CtLabels {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

macro_rules! sized {
    ($($type:ty: $write:expr, $read:expr, $suits:expr;)*) => {$(
        impl Plain for $type {
            fn with_bytes<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
                then(&$write(self))
            }

            fn read(bytes: &[u8]) -> Option<Self> {
                $read(bytes.try_into().ok()?)
            }

            fn suits(data_type: DataType) -> bool {
                $suits.contains(&data_type)
            }
        }
    )*};
}

// The type, how it becomes bytes, the way back, and its types in `nft`.
sized! {
    MacAddr: Self::octets, |octets| Some(Self(octets)), [DataType::ETHER, DataType::big(48)];
    CtLabels: |it: Self| it.0.to_be_bytes(), |bytes| Some(Self(u128::from_be_bytes(bytes))), [DataType::CT_LABEL];
    bool: |it| [u8::from(it)], |[byte]: [u8; 1]| Some(byte != 0), [DataType::BOOLEAN, DataType::big(8)];
    IpVersion: |it: Self| [it.family() as u8],
        |[byte]: [u8; 1]| crate::Family::from_number(byte)?.version(), [DataType::NFPROTO];
    // One that is too large keeps its fourth byte, and so fits no field.
    U24: |it: Self| super::Value::from_number(it.0.into(), if it.0 >> 24 == 0 { 3 } else { 4 }),
        |[a, b, c]: [u8; 3]| Some(Self(u32::from_be_bytes([0, a, b, c]))), [DataType::big(20), DataType::big(24)];
}
