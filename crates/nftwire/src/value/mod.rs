//! Values, their data types, and the Rust types that stand for them.

mod key;
mod scalars;
mod sized;
mod types;

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::{cmp::Ordering, fmt};

pub use key::{Key, Scalar};
pub(crate) use key::{Pack, Plain};
pub use scalars::{
    AddrType, CtState, CtStatus, IfName, IpVersion, LogFlags, NatFlags, PacketType, Proto,
    QueueFlags, TcpFlags,
};
pub use sized::{CtLabels, MacAddr, U24};
pub use types::DataType;
pub(crate) use types::{Style, layout, packed_len, swap_host_order};

const INLINE: usize = 30;

/// The bytes of a constant, a key or a map's value, whose type its place gives.
///
/// Numbers are big-endian, whatever order the kernel keeps them in. Each part of a concatenation
/// is padded with zeros to a multiple of four bytes.
#[derive(Clone)]
pub struct Value(Storage);

#[derive(Clone)]
enum Storage {
    Inline(u8, [u8; INLINE]),
    Heap(Box<[u8]>),
}

impl Value {
    #[inline]
    pub(crate) fn new(bytes: &[u8]) -> Self {
        let mut inline = [0; INLINE];
        match inline.get_mut(..bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => return Self(Storage::Heap(bytes.into())),
        }
        Self(Storage::Inline(bytes.len() as u8, inline))
    }

    pub(crate) fn filled(byte: u8, len: usize) -> Self {
        match len {
            ..=INLINE => Self(Storage::Inline(len as u8, [byte; INLINE])),
            _ => Self(Storage::Heap(vec![byte; len].into())),
        }
    }

    /// The low `len` bytes of a number, at most 16.
    pub(crate) fn from_number(number: u128, len: usize) -> Self {
        Self::new(&number.to_be_bytes()[16_usize.saturating_sub(len)..])
    }

    /// `len` bytes that start with `ones` set bits.
    pub(crate) fn prefix_mask(ones: usize, len: usize) -> Self {
        let mut mask = Self::filled(0, len);
        for (index, byte) in mask.bytes_mut().iter_mut().enumerate() {
            *byte = (0xff00_u16 >> ones.saturating_sub(index * 8).min(8)) as u8;
        }
        mask
    }

    /// The number of leading ones, if no other bit is set.
    pub(crate) fn prefix_len(&self) -> Option<u8> {
        let ones: u32 = self.iter().map(|byte| byte.count_ones()).sum();
        u8::try_from(ones)
            .ok()
            .filter(|&ones| *self == Self::prefix_mask(ones.into(), self.len()))
    }

    /// The highest value that shares the first `len` bits.
    pub(crate) fn prefix_end(&self, len: u8) -> Self {
        self.zip(&Self::prefix_mask(len.into(), self.len()), |byte, mask| {
            byte | !mask
        })
    }

    /// Combines two values byte by byte. If their lengths differ, the result fits no type.
    pub(crate) fn zip(&self, other: &[u8], combine: impl Fn(u8, u8) -> u8) -> Self {
        if self.len() != other.len() {
            return Self::new(&[]);
        }
        let mut result = self.clone();
        for (byte, &other) in result.bytes_mut().iter_mut().zip(other) {
            *byte = combine(*byte, other);
        }
        result
    }

    /// The next value up or down, unless there is none.
    pub(crate) fn step(&self, up: bool) -> Option<Self> {
        let mut result = self.clone();
        let stepped = result.bytes_mut().iter_mut().rev().any(|byte| {
            let carry;
            (*byte, carry) = if up {
                byte.overflowing_add(1)
            } else {
                byte.overflowing_sub(1)
            };
            !carry
        });
        stepped.then_some(result)
    }

    pub(crate) fn is_all(&self, byte: u8) -> bool {
        self.iter().all(|&found| found == byte)
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Inline(len, bytes) => &mut bytes[..usize::from(*len)],
            Storage::Heap(bytes) => bytes,
        }
    }

    /// The value as a single `T`, if it has that length.
    pub fn get<T: Scalar>(&self) -> Option<T> {
        T::read(self)
    }
}

/// The last 16 bytes as a big-endian number.
pub(crate) fn number(bytes: &[u8]) -> u128 {
    bytes
        .iter()
        .fold(0, |number, &byte| number << 8 | u128::from(byte))
}

impl<T: Scalar> From<T> for Value {
    fn from(scalar: T) -> Self {
        scalar.with_bytes(Self::new)
    }
}

impl Deref for Value {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Storage::Heap(bytes) => bytes,
        }
    }
}

impl PartialEq for Value {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Value {}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Value {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self);
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0x")?;
        self.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
