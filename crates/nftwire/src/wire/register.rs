//! The kernel's registers: 16 words of four bytes, through which a rule's expressions pass values.

use std::borrow::Cow;

use super::common::Encoded;
use crate::model::{AnySet, Shape};
use crate::value::{DataType, Value, number, swap_host_order};

pub(super) const WORDS: u32 = 16;
pub(super) const VERDICT_REGISTER: u32 = 0;

/// The kernel's number for a word. Aligned ones go by their older name, as `nft` has them.
pub(super) fn register(word: u32) -> u32 {
    if word.is_multiple_of(4) {
        1 + word / 4
    } else {
        8 + word
    }
}

pub(super) fn words(bytes: usize) -> u32 {
    bytes.div_ceil(4) as u32
}

/// The word that the kernel's number for a register stands for.
pub(super) fn word(register: u32) -> Option<u32> {
    match register {
        1..=4 => Some((register - 1) * 4),
        8..=23 => Some(register - 8),
        _ => None,
    }
}

/// How a register holds a value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    /// The type, with the byte order that the register has now.
    pub data_type: DataType,
    /// A field that does not fill its bytes lies in `len` bytes, `shift` bits from their end.
    pub len: usize,
    pub shift: u32,
}

impl Held {
    pub fn new(data_type: DataType) -> Self {
        Self {
            data_type,
            len: data_type.size(),
            shift: 0,
        }
    }

    pub fn is_packed(self) -> bool {
        self.shift != 0 || self.len != self.data_type.size()
    }

    /// Gives a constant the byte order and the bit position that the value has in the register, so
    /// that the kernel can compare or combine the two.
    pub fn constant(self, value: &Value) -> Encoded<Value> {
        if !self.data_type.holds(value) {
            return Err(format!(
                "{value:?} is no {} of {} bits: it is too large, too long or of the wrong IP version",
                self.data_type.name(),
                self.data_type.bits
            ));
        }
        let mut bytes = if self.is_packed() {
            Value::from_number(number(value) << self.shift, self.len)
        } else {
            value.clone()
        };
        swap_host_order(bytes.bytes_mut(), &[self.data_type]);
        Ok(bytes)
    }

    /// Shifts the keys of an anonymous set to the field's bit position in the register. `nft`
    /// expects that of a field that does not fill its bytes.
    pub fn spread(self, set: &AnySet) -> Encoded<Cow<'_, AnySet>> {
        if self.data_type.bits.is_multiple_of(8) {
            return Ok(Cow::Borrowed(set));
        }
        let mut spread = set
            .with_keys(|key| self.constant(key).ok())
            .ok_or("a key is too large for its field")?;
        let types = vec![DataType {
            bits: self.len as u16 * 8,
            ..self.data_type
        }];
        spread.definition_mut().key = Shape {
            types,
            examples: Vec::new(),
        };
        Ok(Cow::Owned(spread))
    }
}
