//! Reading counters and quotas, and zeroing them in the same step, so that no packet is missed.

use super::{Connection, find};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Counter, Object, ObjectId, RuleHandle, Table};
use crate::print;

impl Connection {
    /// Reads a named counter or quota of the kernel's table, and zeroes it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if the kernel lacks the object, and as for
    /// [`generation`](Self::generation).
    pub fn reset_object(&mut self, table: &Table, object: impl Into<ObjectId>) -> Result<Object> {
        let id = object.into();
        let found = self.0.reset_object(&table.id, &id)?;
        found.ok_or_else(|| missing(id.kind(), table, id.name()))
    }

    /// Zeroes the counters and quotas in the rules of a chain, and returns what the first counter of
    /// each rule had seen. Rules without one are left out, and the rules of anonymous chains keep
    /// their counts. Needs Linux 6.2.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if the kernel lacks the chain, [`ErrorKind::Unsupported`] if it is
    /// too old, and as for [`generation`](Self::generation).
    pub fn reset_rules(
        &mut self,
        table: &Table,
        chain: impl AsRef<str>,
    ) -> Result<Vec<(RuleHandle, Counter)>> {
        let found = self.0.reset_rules(&table.id, chain.as_ref())?;
        let rules = found.ok_or_else(|| missing("chain", table, chain.as_ref()))?;
        Ok(rules
            .iter()
            .filter_map(|rule| rule.handle().zip(rule.get_counter()))
            .collect())
    }

    /// Like [`load_elements`](Self::load_elements), and zeroes the elements' counters and quotas.
    /// Needs Linux 6.5.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if `table` or the kernel lacks the set, [`ErrorKind::Unsupported`] if
    /// the kernel is too old, and as for [`generation`](Self::generation).
    pub fn reset_elements(&mut self, table: &mut Table, set: impl AsRef<str>) -> Result<()> {
        let (id, set) = find(table, set.as_ref())?;
        set.set_read_elements(self.0.reset_elements(id, set)?);
        Ok(())
    }
}

fn missing(kind: impl std::fmt::Display, table: &Table, name: &str) -> Error {
    let (table, name) = (table.id(), print::name(name));
    Error::new(
        ErrorKind::NotFound,
        format!("cannot reset {kind} {table} {name}: it does not exist"),
    )
}
