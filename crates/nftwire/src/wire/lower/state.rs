//! What every step of lowering works with.

use crate::model::{AnySet, Context, Rule, Sets, TableId};
use crate::netlink::Writer;
use crate::wire::attr::{ENTRY, data};
use crate::wire::common::Encoded;
use crate::wire::simple;

/// Takes a rule's anonymous sets and chains, which the kernel needs as messages ahead of the rule.
/// Each method returns the id by which the rule refers to what it wrote.
pub(in crate::wire) trait Anonymous {
    fn anonymous_set(&mut self, table: &TableId, set: &AnySet) -> Encoded<u32>;
    fn anonymous_chain(&mut self, table: &TableId, rules: &[Rule], sets: &dyn Sets)
    -> Encoded<u32>;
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
