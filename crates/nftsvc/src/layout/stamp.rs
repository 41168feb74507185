//! A number in the map `state` by which the writers of one table notice each other's commits.
//!
//! The kernel's generation would do, but any program's commit to any table ends that. The stamp
//! is kept twice: under a fixed key, and as a key. Deleting a missing key fails a transaction, and
//! so does adding a present one, so replacing the stamp is a compare-and-swap on one table.

use std::hash::{BuildHasher, RandomState};

use nftwire::prelude::*;
use nftwire::{ErrorKind, Result, TableId};

use super::names::NAMES;

const CURRENT: u32 = u32::MAX;
/// Keys from here on are stamps.
const LOWEST: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(u32);

/// A table with nothing but the stamp.
fn fragment(id: &TableId, stamp: Option<Stamp>) -> Table {
    let number = || numgen::constant(0);
    let mut state = Map::new(NAMES.state.name(), number(), number());
    if let Some(Stamp(stamp)) = stamp {
        state.insert(CURRENT, stamp);
        state.insert(stamp, 0);
    }
    let mut table = Table::new(id.family(), id.name());
    table.add_map(state);
    table
}

impl Stamp {
    /// Random, so that a table that is made anew does not repeat an earlier one's.
    pub fn after(last: Option<Self>) -> Self {
        let draw = || LOWEST | RandomState::new().hash_one(()) as u32;
        let mut draws = std::iter::repeat_with(draw).map(Self);
        let fresh = draws.find(|&it| it.0 != CURRENT && Some(it) != last);
        fresh.unwrap_or(Self(LOWEST))
    }

    /// `None` if the kernel has no such table, or that has no stamp.
    pub fn read(connection: &mut Connection, id: &TableId) -> Result<Option<Self>> {
        let mut table = fragment(id, None);
        match connection.load_elements(&mut table, NAMES.state.name()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|()| Self::take(&mut table)),
        }
    }

    /// Takes it out of a table that was read, so that comparing tables leaves it alone. Half of one
    /// stays, as any stray element does.
    pub fn take(table: &mut Table) -> Option<Self> {
        let state = table.get_mut(&NAMES.state)?;
        let is_whole = |it: &u32| (LOWEST..CURRENT).contains(it) && state.contains(it);
        let stamp = state.get(&CURRENT).filter(is_whole)?;
        state.remove(&CURRENT);
        state.remove(&stamp);
        Some(Self(stamp))
    }

    /// Begins a transaction, which then fails unless the table still has this stamp.
    pub fn delete(self, id: &TableId, transaction: &mut Transaction) {
        transaction.reconcile(Some(&fragment(id, Some(self))), &fragment(id, None));
    }

    /// Ends a transaction, which then fails if the table has a stamp that it did not delete.
    pub fn add(self, id: &TableId, transaction: &mut Transaction) {
        transaction.reconcile(Some(&fragment(id, None)), &fragment(id, Some(self)));
    }
}
