//! What a connection asks of the kernel, or of a ruleset in memory.

use super::{Census, Generation, Monitor};
use crate::conntrack::Conntrack;
use crate::error::Result;
use crate::model::{AnySet, Elements, Object, ObjectId, Rule, RuleHandle, Table, TableId};
use crate::netlink::Namespace;
use crate::transaction::Transaction;
use crate::value::Value;

/// What becomes of a transaction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// It is checked and undone.
    Check,
    Commit,
    CommitWithHandles,
}

/// A run of keys to read.
pub(crate) type Run<'a> = Box<dyn Iterator<Item = Value> + 'a>;

/// What a [`Connection`] needs of a ruleset. If somebody commits during a read, the result may mix
/// the states before and after.
pub(crate) trait Backend: Send {
    /// Returns the handles of the new rules, if the mode asks for them.
    fn commit(
        &mut self,
        transaction: &Transaction,
        at: Option<Generation>,
        mode: Mode,
    ) -> Result<Vec<RuleHandle>>;
    fn generation(&mut self) -> Result<Generation>;
    fn tables(&mut self) -> Result<Vec<TableId>>;
    /// A table without the elements of its named sets.
    fn outline(&mut self, table: &TableId) -> Result<Option<Table>>;
    /// A table with its named sets, without their elements. It may hold chains and objects too.
    fn sets(&mut self, table: &TableId) -> Result<Option<Table>> {
        self.outline(table)
    }
    /// An outline that may lack the chains and objects that `part` does.
    fn outline_for(&mut self, part: &Table) -> Result<Option<Table>> {
        self.outline(&part.id)
    }
    fn census(&mut self, table: &TableId) -> Result<Option<Census>> {
        Ok(self.outline(table)?.as_ref().map(Census::of_outline))
    }
    fn elements(&mut self, table: &TableId, set: &AnySet) -> Result<Elements>;
    /// Adds to `set` the elements of each run, up to its first missing key.
    fn runs<'a>(
        &mut self,
        table: &TableId,
        set: &mut AnySet,
        runs: &mut dyn Iterator<Item = Run<'a>>,
    ) -> Result<()>;
    /// The three reads that also reset. Where no packets pass, they are plain reads.
    fn reset_object(&mut self, table: &TableId, object: &ObjectId) -> Result<Option<Object>> {
        Ok(self
            .outline(table)?
            .and_then(|table| table.get(object).cloned()))
    }
    fn reset_rules(&mut self, table: &TableId, chain: &str) -> Result<Option<Vec<Rule>>> {
        Ok(self
            .outline(table)?
            .and_then(|mut table| Some(table.remove_chain(chain)?.rules)))
    }
    fn reset_elements(&mut self, table: &TableId, set: &AnySet) -> Result<Elements> {
        self.elements(table, set)
    }
    /// Listens for packet traces if `traces` is true, and otherwise for changes to the ruleset.
    fn monitor(&self, traces: bool) -> Result<Monitor>;
    fn sibling(&self) -> Result<Box<dyn Backend>>;
    fn port_id(&self) -> u32;
    /// Where other netlink sockets can be opened, unless there is no kernel behind this.
    fn namespace(&self) -> Option<&Namespace>;
    fn conntrack(&self) -> Conntrack;
}
