//! The embedder's own tables, which are committed and repaired with ours.

use indexmap::IndexMap;
use nftwire::{Connection, Family, Result, Table, TableId, Transaction};

use super::api::Dataplane;
use super::pace::cost;
use crate::error::Error;
use crate::model::ConfigError;

/// A table that costs no more than this to read is compared at each look, and others once a round.
const SMALL: usize = 1_000;

#[derive(Debug, Default)]
pub(super) struct Guests {
    committed: IndexMap<TableId, Table>,
    /// `None` deletes the table.
    pending: IndexMap<TableId, Option<Table>>,
}

impl Dataplane {
    /// Adds a table of the embedder's own, or replaces the one of its family and name.
    ///
    /// The next commit makes the kernel's table equal to it, in the same transaction as the
    /// Services, and from then on it is repaired with them. As in [`Transaction::reconcile`], only
    /// differences are written, so counters and dynamic elements go on, also after a restart.
    ///
    /// A table that the kernel refuses fails every commit, until it is replaced or removed.
    ///
    /// ```
    /// use nftsvc::nftwire::{memory::Ruleset, prelude::*};
    /// use nftsvc::{Config, Dataplane};
    ///
    /// let ruleset = Ruleset::new();
    /// let options = Dataplane::options().connection(Connection::in_memory(&ruleset));
    /// let mut dataplane = options.open(Config::new())?;
    ///
    /// let mut table = Table::new(Family::Inet, "policy");
    /// let forward = table.add_chain(Chain::filter("forward", Hook::Forward, Priority::FILTER));
    /// table[&forward].push(Rule::new().when(tcp::DPORT.eq(25)).drop());
    /// dataplane.upsert_table(table.clone())?;
    /// drop(dataplane.commit()?);
    /// assert!(ruleset.tables().contains(&table));
    /// # Ok::<(), nftsvc::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) if it is an `ip` or `ip6` table with the name of ours.
    pub fn upsert_table(&mut self, table: Table) -> Result<(), Error> {
        self.set_guest(table.id().clone(), Some(table))
    }

    /// Has the next commit delete a table of the embedder's own. It need not exist, nor have been
    /// given to this dataplane.
    ///
    /// # Errors
    ///
    /// Those of [`upsert_table`](Self::upsert_table).
    pub fn remove_table(&mut self, family: Family, name: &str) -> Result<(), Error> {
        self.set_guest(Table::new(family, name).id().clone(), None)
    }

    fn set_guest(&mut self, id: TableId, table: Option<Table>) -> Result<(), Error> {
        if matches!(id.family(), Family::Ip | Family::Ip6) && id.name() == self.config().table_name
        {
            let (setting, cause) = ("table", format!("{id} is the dataplane's own"));
            return Err(ConfigError { setting, cause }.into());
        }
        if table.is_some() && self.guests.committed.get(&id) == table.as_ref() {
            self.guests.pending.shift_remove(&id);
        } else {
            self.guests.pending.insert(id, table);
            self.compiler.planner.desired.is_edited = true;
        }
        Ok(())
    }
}

impl Guests {
    /// Queues what is pending, and in a full commit whatever the kernel lacks of the others.
    pub fn stage(
        &self,
        connection: &mut Connection,
        is_full: bool,
        transaction: &mut Transaction,
    ) -> Result<()> {
        for (id, table) in &self.pending {
            let last = self.committed.get(id).filter(|_| !is_full);
            match (table, last) {
                (None, _) if !connection.tables()?.contains(id) => {}
                (None, _) => transaction.delete_table(id.family(), id.name()),
                // Only rules that were read back have handles, without which a chain is rewritten.
                (Some(table), Some(last)) if table.chains().eq(last.chains()) => {
                    transaction.reconcile(Some(last), table);
                }
                (Some(table), _) => mend(connection, table, transaction)?,
            }
        }
        for (id, table) in self.committed.iter().filter(|_| is_full) {
            if !self.pending.contains_key(id) {
                mend(connection, table, transaction)?;
            }
        }
        Ok(())
    }

    /// Records that the kernel has what was staged.
    pub fn apply(&mut self) {
        for (id, table) in self.pending.drain(..) {
            match table {
                Some(table) => self.committed.insert(id, table),
                None => self.committed.shift_remove(&id),
            };
        }
    }

    pub fn large(&self) -> impl Iterator<Item = &TableId> {
        let large = self.committed.values().filter(|it| cost(it) > SMALL);
        large.map(Table::id)
    }

    /// Whether the small tables are as they were committed, and the large ones are still there.
    pub fn are_intact(&self, connection: &mut Connection) -> Result<bool> {
        for (id, table) in &self.committed {
            let is_intact = match cost(table) > SMALL {
                true => connection.census(id)?.is_some(),
                false => self.compare(connection, id)?.is_some(),
            };
            if !is_intact {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// What it cost to read a table, or `None` if it is not as it was committed.
    pub fn compare(&self, connection: &mut Connection, id: &TableId) -> Result<Option<usize>> {
        let Some(table) = self.committed.get(id) else {
            return Ok(Some(0));
        };
        let mut difference = Transaction::new();
        mend(connection, table, &mut difference)?;
        Ok(difference.is_empty().then(|| cost(table)))
    }
}

/// Unlike [`Connection::reconcile`], this is not spoiled by commits to other tables.
fn mend(connection: &mut Connection, table: &Table, transaction: &mut Transaction) -> Result<()> {
    let mut found = connection.outline(table.family(), table.name())?;
    if let Some(found) = &mut found {
        let sets = found.sets().filter(|set| !set.is_dynamic());
        for name in Vec::from_iter(sets.map(|set| set.name().to_owned())) {
            connection.load_elements(found, name)?;
        }
    }
    transaction.reconcile(found.as_ref(), table);
    Ok(())
}
