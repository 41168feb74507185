//! What every step of lowering works with.

use std::borrow::Cow;

use crate::model::{AnySet, Context, Rule, Sets, TableId};
use crate::netlink::Writer;
use crate::wire::attr::{ENTRY, data};
use crate::wire::common::{Encoded, put_name};
use crate::wire::simple;

/// Takes a rule's anonymous sets and chains, which the kernel needs as messages ahead of the rule.
/// Each method returns that by which the rule refers to what it wrote.
pub(in crate::wire) trait Anonymous {
    fn anonymous_set(&mut self, table: &TableId, set: &AnySet) -> Encoded<Target<'static>>;
    fn anonymous_chain(&mut self, table: &TableId, rules: &[Rule], sets: &dyn Sets)
    -> Encoded<u32>;
}

/// A set's name, and its id in the batch if it is anonymous.
pub(in crate::wire) struct Target<'a>(pub Cow<'a, str>, pub Option<u32>);

impl Target<'_> {
    pub fn put(&self, out: &mut Writer, name: u16, id: u16) -> Encoded {
        self.1
            .into_iter()
            .for_each(|number| _ = out.u32(id, number));
        put_name(out, name, &self.0)
    }
}

pub(super) fn put_value(out: &mut Writer, kind: u16, bytes: &[u8]) {
    out.nest(kind, |out| _ = out.put(data::VALUE, bytes));
}

/// One rule on its way to the kernel.
pub(super) struct Lowering<'a> {
    pub batch: &'a mut dyn Anonymous,
    pub out: &'a mut Writer,
    pub table: &'a TableId,
    pub sets: &'a dyn Sets,
    pub context: Context,
}

impl Lowering<'_> {
    #[inline]
    pub fn emit<T>(&mut self, name: &str, fill: impl FnOnce(&mut Writer) -> T) -> T {
        simple::put_expression(self.out, ENTRY, name, fill)
    }
}
