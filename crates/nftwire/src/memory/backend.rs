//! The in-memory ruleset behind a connection.

use std::sync::Arc;

use super::Ruleset;
use super::refusal::refuse;
use crate::connection::{Backend, Connection, Generation, Mode, Monitor, Run};
use crate::conntrack::Conntrack;
use crate::error::{Error, Result};
use crate::model::{AnySet, Elements, RuleHandle, Table, TableId};
use crate::netlink::Namespace;
use crate::transaction::Transaction;

impl Connection {
    /// Connects to a ruleset in memory, in place of the kernel's. See [`memory`](crate::memory).
    pub fn in_memory(ruleset: &Ruleset) -> Self {
        let mut state = ruleset.lock();
        state.connections += 1;
        Self(Box::new(Memory {
            ruleset: ruleset.clone(),
            port_id: state.connections,
        }))
    }
}

struct Memory {
    ruleset: Ruleset,
    port_id: u32,
}

impl Memory {
    fn stored(&self, table: &TableId, set: &AnySet) -> Result<Arc<Elements>> {
        let (state, name) = (self.ruleset.lock(), set.name());
        let found = state
            .tables
            .0
            .get(table)
            .and_then(|stored| stored.table.set(name));
        let missing = || {
            refuse(
                libc::ENOENT,
                format_args!("cannot read set {table} {name}: it does not exist"),
            )
        };
        found.map(|set| set.elements.clone()).ok_or_else(missing)
    }
}

impl Backend for Memory {
    fn commit(
        &mut self,
        transaction: &Transaction,
        at: Option<Generation>,
        mode: Mode,
    ) -> Result<Vec<RuleHandle>> {
        self.ruleset
            .lock()
            .commit(transaction, at, mode, self.port_id)
    }

    fn generation(&mut self) -> Result<Generation> {
        Ok(self.ruleset.lock().generation)
    }

    fn tables(&mut self) -> Result<Vec<TableId>> {
        Ok(self.ruleset.lock().tables.0.keys().cloned().collect())
    }

    fn outline(&mut self, table: &TableId) -> Result<Option<Table>> {
        let mut outline = self
            .ruleset
            .lock()
            .tables
            .0
            .get(table)
            .map(|stored| stored.table.clone());
        for set in outline.iter_mut().flat_map(|table| table.sets.values_mut()) {
            set.kernel_len = u32::try_from(set.len()).ok().filter(|&len| len != 0);
            set.clear();
        }
        Ok(outline)
    }

    fn elements(&mut self, table: &TableId, set: &AnySet) -> Result<Elements> {
        self.stored(table, set).map(Arc::unwrap_or_clone)
    }

    fn runs<'a>(
        &mut self,
        table: &TableId,
        set: &mut AnySet,
        runs: &mut dyn Iterator<Item = Run<'a>>,
    ) -> Result<()> {
        let stored = self.stored(table, set)?;
        runs.flat_map(|run| run.map_while(|key| stored.get(&key, None)))
            .for_each(|found| set.put(found.clone()));
        Ok(())
    }

    fn monitor(&self, traces: bool) -> Result<Monitor> {
        self.ruleset
            .lock()
            .listeners
            .add(traces)
            .map_err(|error| Error::os("make a monitor", error))
    }

    fn sibling(&self) -> Result<Box<dyn Backend>> {
        Ok(Connection::in_memory(&self.ruleset).0)
    }

    fn port_id(&self) -> u32 {
        self.port_id
    }

    fn namespace(&self) -> Option<&Namespace> {
        None
    }

    fn conntrack(&self) -> Conntrack {
        Conntrack::new(None)
    }
}
