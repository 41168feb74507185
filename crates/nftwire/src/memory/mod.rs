//! A ruleset in memory, for tests that run without a kernel or privileges.
//!
//! ```
//! use nftwire::prelude::*;
//! use nftwire::{ErrorKind, memory::Ruleset};
//!
//! let ruleset = Ruleset::new();
//! let mut connection = Connection::in_memory(&ruleset);
//!
//! let mut table = Table::new(Family::Inet, "edge");
//! let web = table.add_chain(Chain::new("web"));
//! let input = table.add_chain(Chain::filter("input", Hook::Input, Priority::FILTER));
//! table[&input].push(Rule::new().when(tcp::DPORT.eq(443)).jump(&web));
//! connection.reconcile(&table)?;
//! assert_eq!(ruleset.tables(), [table.clone()]);
//!
//! let mut transaction = Transaction::new();
//! transaction.delete_chain(&table, &web);
//! assert_eq!(connection.commit(&transaction).unwrap_err().kind(), ErrorKind::Busy);
//! # Ok::<(), nftwire::Error>(())
//! ```
//!
//! # What it refuses
//!
//! Like the kernel, it takes all of a transaction or nothing, and blames the first operation that fails:
//!
//! | [`ErrorKind`] | Cause |
//! | --- | --- |
//! | `NotFound` | A table, chain, rule, set, element or object is missing. |
//! | `Exists` | An exclusive addition finds its object there, a key has another value, a set has other types or flags, or a range overlaps another. |
//! | `Busy` | A chain, set or object to be deleted is still referred to. |
//! | `Full` | A set has reached its size. |
//! | `Loop` | From a base chain, chains lead in a circle or nest more than 16 deep. |
//! | `Conflict` | The generation has passed. |
//! | `Unsupported` | A verdict leads to a base chain, or a chain exists with another hook or priority. |
//! | `Invalid` | The transaction cannot be encoded, or elements do not fit their set. |
//!
//! # What it does not do
//!
//! - No packets or time pass: nothing counts or expires, and there are no traces, tracked
//!   connections or local addresses. [`eval`](crate::eval) runs packets through its tables.
//! - It has every feature and device, and does not check which statements a hook allows.
//! - It refuses every overlap of plain ranges. The kernel overlooks some that share their end or
//!   reach the highest key, and then holds other ranges than were meant.
//! - It follows a current kernel. Linux 6.1 also refuses a jump into a circle that no base chain
//!   reaches, says `Exists` of a chain with another hook, and ignores some concatenated ranges that overlap.
//! - Owned tables are not protected, and handles are not those that the kernel would give.
//! - A monitor hears of what a transaction names, and not of each member of what it deletes or flushes.
//!
//! A commit copies the chains of the tables, and the sets, that it changes.

mod backend;
mod events;
mod references;
mod refusal;
mod sets;
mod table;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use indexmap::IndexMap;

use self::events::Listeners;
use self::table::Stored;
use crate::connection::{Generation, Mode};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{RuleHandle, Table, TableId};
use crate::print;
use crate::transaction::{Action, Operation, Transaction};
use crate::wire::Batch;

/// What stands in for the kernel behind [`Connection::in_memory`](crate::Connection::in_memory).
///
/// Clones share one ruleset. It prints in `nft` syntax.
#[derive(Clone, Default)]
pub struct Ruleset(Arc<Mutex<State>>);

impl Ruleset {
    /// A ruleset with no tables.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of all tables, oldest first.
    pub fn tables(&self) -> Vec<Table> {
        self.lock()
            .tables
            .0
            .values()
            .map(|stored| stored.table.clone())
            .collect()
    }

    /// Makes one more of the coming commits fail with this kind of error, and change nothing.
    pub fn fail_next_commit(&self, kind: ErrorKind) {
        self.lock().failures.push_back(kind);
    }

    /// The state changes only by whole transactions, so a panic elsewhere leaves it sound.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Display for Ruleset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables().iter().try_for_each(|table| table.fmt(f))
    }
}

impl fmt::Debug for Ruleset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ruleset").field(&self.tables()).finish()
    }
}

struct State {
    tables: Tables,
    generation: Generation,
    failures: std::collections::VecDeque<ErrorKind>,
    listeners: Listeners,
    connections: u32,
}

impl Default for State {
    fn default() -> Self {
        Self {
            tables: Tables::default(),
            generation: Generation(1),
            failures: Default::default(),
            listeners: Listeners::default(),
            connections: 0,
        }
    }
}

impl State {
    fn commit(
        &mut self,
        transaction: &Transaction,
        at: Option<Generation>,
        mode: Mode,
        sender: u32,
    ) -> Result<Vec<RuleHandle>> {
        let keep = mode != Mode::Check;
        let mut batch = Batch::default();
        batch.encode(transaction, 0, None, true)?;
        if keep && let Some(kind) = self.failures.pop_front() {
            return Err(Error::new(
                kind,
                "cannot commit: the in-memory ruleset was told to fail",
            ));
        }
        if at.is_some_and(|at| at != self.generation) {
            let cause = "cannot commit: someone else has changed the ruleset since it was read";
            return Err(refusal::refuse(libc::ERESTART, cause));
        }
        let mut handles = Vec::new();
        let (mut tables, effective) = self.tables.after(transaction, false, &mut handles)?;
        if let Err(error) = tables.finish() {
            // Like the kernel, start again and check at each step, to find the operation to blame.
            return Err(self
                .tables
                .after(transaction, true, &mut handles)
                .err()
                .unwrap_or(error));
        }
        if keep && effective.contains(&true) {
            (self.tables, self.generation) = (tables, self.generation.next());
            self.listeners
                .notify(&batch, &effective, sender, self.generation);
        }
        Ok(handles)
    }
}

#[derive(Clone, Default)]
struct Tables(IndexMap<TableId, Arc<Stored>>);

impl Tables {
    /// The tables after a transaction, and whether each of its operations changed anything.
    fn after(
        &self,
        transaction: &Transaction,
        check_each: bool,
        handles: &mut Vec<RuleHandle>,
    ) -> Result<(Self, Vec<bool>)> {
        let mut tables = self.clone();
        let effective = transaction
            .operations()
            .iter()
            .enumerate()
            .map(|(index, operation)| {
                tables
                    .apply(operation, check_each, handles)
                    .map_err(|error| error.in_operation(index, print::brief(operation)))
            });
        effective
            .collect::<Result<_>>()
            .map(|effective| (tables, effective))
    }

    fn apply(
        &mut self,
        Operation {
            table: id,
            action,
            exclusive,
        }: &Operation,
        check: bool,
        handles: &mut Vec<RuleHandle>,
    ) -> Result<bool> {
        match (self.0.get_mut(id), action) {
            (None, Action::AddTable { flags, comment }) => {
                let table = Table {
                    flags: *flags,
                    comment: comment.clone(),
                    ..Table::new(id.family, &id.name)
                };
                self.0.insert(id.clone(), Arc::new(Stored::new(table)));
                Ok(true)
            }
            (None, _) => Err(refusal::missing("table", id)),
            (Some(_), Action::DeleteTable) => Ok(self.0.shift_remove(id).is_some()),
            (Some(stored), _) => {
                let stored = Arc::make_mut(stored);
                let changed = stored.apply(action, *exclusive, handles)?;
                if check {
                    stored.check_nesting()?;
                }
                Ok(changed)
            }
        }
    }

    /// Checks the tables that the transaction touched. Those were copied, so they are the ones for
    /// which `Arc::get_mut` succeeds.
    fn finish(&mut self) -> Result<()> {
        self.0
            .values_mut()
            .filter_map(Arc::get_mut)
            .try_for_each(|stored| {
                stored.finish_sets();
                stored.check_nesting()
            })
    }
}
