//! What the registers hold while a rule is lifted.

use crate::expr::Expression;
use crate::value::{DataType, Value, number, swap_host_order};
use crate::wire::register::{Held, word, words};

#[derive(Clone, Debug)]
pub(super) struct Slot {
    /// A constant is still in the kernel's byte order, until its use tells its type.
    pub expression: Expression,
    pub held: Held,
    /// All bytes that it takes, which for a map's value may be more than one part.
    pub len: usize,
    read: bool,
}

impl Slot {
    /// Converts a constant that the kernel compares or combines with this register to a big-endian
    /// number of the field's size.
    pub fn constant(&self, bytes: &[u8]) -> Option<Value> {
        if bytes.len() != self.held.len {
            return None;
        }
        let (mut value, data_type) = (Value::new(bytes), self.held.data_type);
        swap_host_order(value.bytes_mut(), &[data_type]);
        if self.held.is_packed() {
            value = Value::from_number(number(&value) >> self.held.shift, data_type.size());
        }
        data_type.holds(&value).then_some(value)
    }

    /// The expression, for a place that takes values of the type `wanted`.
    pub fn into_typed(self, wanted: DataType) -> Option<Expression> {
        match self.expression {
            Expression::Constant(mut value) => {
                swap_host_order(value.bytes_mut(), &[wanted]);
                wanted.holds(&value).then_some(Expression::Constant(value))
            }
            computed => {
                let same_order =
                    self.held.data_type.host == wanted.host || self.held.data_type.size() == 1;
                (same_order && self.held.shift == 0).then_some(computed)
            }
        }
    }
}

/// The values in the registers, each with the word at which it starts.
#[derive(Default)]
pub(super) struct Registers(Vec<(u32, Slot)>);

impl Registers {
    /// Fails if it overwrites a value that nothing has read. Loading that value could have ended
    /// the rule, so leaving it out would change the meaning.
    pub fn put(
        &mut self,
        register: u32,
        expression: Expression,
        held: Held,
        len: usize,
    ) -> Option<()> {
        let start = word(register)?;
        let overlaps =
            |(at, slot): &(u32, Slot)| *at < start + words(len) && start < at + words(slot.len);
        if len == 0 || self.0.iter().any(|entry| overlaps(entry) && !entry.1.read) {
            return None;
        }
        self.0.retain(|entry| !overlaps(entry));
        self.0.push((
            start,
            Slot {
                expression,
                held,
                len,
                read: false,
            },
        ));
        Some(())
    }

    pub fn get(&mut self, register: u32) -> Option<Slot> {
        self.at(word(register)?)
    }

    fn at(&mut self, word: u32) -> Option<Slot> {
        let (_, slot) = self.0.iter_mut().find(|entry| entry.0 == word)?;
        slot.read = true;
        Some(slot.clone())
    }

    /// The values side by side that fill `len` bytes, or if that is unknown, all that are unread.
    pub fn run(&mut self, register: u32, len: Option<usize>) -> Option<Vec<Slot>> {
        let (mut next, mut slots) = (word(register)?, Vec::new());
        let end = len.map(|len| next + words(len));
        while end.map_or_else(
            || self.0.iter().any(|(at, slot)| *at == next && !slot.read),
            |end| next < end,
        ) {
            let slot = self.at(next)?;
            next += words(slot.len);
            slots.push(slot);
        }
        (!slots.is_empty() && end.is_none_or(|end| end == next)).then_some(slots)
    }

    pub fn all_read(&self) -> bool {
        self.0.iter().all(|entry| entry.1.read)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
