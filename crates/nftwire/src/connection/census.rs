//! Noticing others' changes to a table without listening to events, and without reading all of it.

use super::{Connection, Run};
use crate::error::{ErrorKind, Result};
use crate::model::{AnySet, Definition, NameMap, SetFlags, Table, TableId};
use crate::transaction::{Action, Transaction};

/// How many chains, sets and objects a table has, and how many elements each set.
///
/// The kernel keeps these numbers, so [asking for them](Connection::census) costs nothing for
/// elements, chains or rules. It also counts what another's transaction has added before that is
/// committed or undone, so a difference is a reason to read the table and no proof of a change.
#[derive(Clone, Debug)]
pub struct Census {
    pub(crate) id: TableId,
    /// The kernel gives a table that is made again another one.
    pub(crate) handle: Option<u64>,
    pub(crate) members: usize,
    elements: NameMap<usize>,
    counts_elements: bool,
}

/// Packets and time change the others, and the kernel counts ranges in several ways.
fn is_countable(set: &Definition) -> bool {
    !(set.is_dynamic() || set.has(SetFlags::TIMEOUT) || set.has_intervals())
}

impl Census {
    /// That of a table without anonymous chains. Of a set that was read, it takes the kernel's count.
    pub fn of(table: &Table) -> Self {
        let count = |set: &AnySet| (set.name.clone(), set.kernel_len().unwrap_or(set.len()));
        let countable = table.sets().filter(|set| is_countable(set));
        Self {
            id: table.id.clone(),
            handle: None,
            members: table.chains.len() + table.sets.len() + table.objects.len(),
            elements: countable.map(count).collect(),
            counts_elements: true,
        }
    }

    /// That of a table whose sets were read without their elements.
    pub(crate) fn of_outline(table: &Table) -> Self {
        Self {
            counts_elements: table.sets().any(|set| set.kernel_len.is_some()),
            ..Self::of(table)
        }
    }

    /// Counts a committed transaction, all of whose additions were new, as those of
    /// [`Transaction::reconcile`] are.
    pub fn follow(&mut self, transaction: &Transaction) {
        for operation in transaction.operations() {
            if operation.table != self.id {
                continue;
            }
            let mut count = |set: &str, change: &dyn Fn(usize) -> usize| {
                if let Some(count) = self.elements.get_mut(set) {
                    *count = change(*count);
                }
            };
            match &operation.action {
                Action::AddElements(list) => count(list.set.name(), &|it| it + list.iter().len()),
                Action::DeleteElements(list) => {
                    count(list.set.name(), &|it| it.saturating_sub(list.iter().len()));
                }
                Action::FlushSet(name) => count(name, &|_| 0),
                Action::AddSet(set) => {
                    self.members += 1;
                    (self.elements).extend(is_countable(set).then(|| (set.name.clone(), 0)));
                }
                Action::DeleteSet(name) => {
                    self.members = self.members.saturating_sub(1);
                    self.elements.swap_remove(name);
                }
                Action::AddChain(_) | Action::AddObject(_) => self.members += 1,
                Action::DeleteChain(_) | Action::DeleteObject(..) => {
                    self.members = self.members.saturating_sub(1);
                }
                Action::DeleteTable => *self = Self::of(&Table::new(self.id.family, &self.id.name)),
                _ => {}
            }
        }
    }

    /// From now on it agrees with no table that was made after the one that `kernel` counts.
    pub fn pin_to(&mut self, kernel: &Self) {
        self.handle = kernel.handle;
    }

    /// Whether the two are the same in all that both know.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.handle.zip(other.handle).is_none_or(|(a, b)| a == b)
            && self.members == other.members
            && (!self.counts_elements || !other.counts_elements || self.elements == other.elements)
    }

    /// The number of chains, named sets and objects.
    pub fn members(&self) -> usize {
        self.members
    }

    /// The name and the number of elements of each set that is not dynamic, and has no timeouts or
    /// intervals. `None` from a kernel before Linux 6.16, and from any if all sets are empty.
    pub fn elements(&self) -> Option<impl Iterator<Item = (&str, usize)>> {
        let counts = self.elements.iter().map(|(name, &count)| (&**name, count));
        self.counts_elements.then_some(counts)
    }
}

impl Connection {
    /// The kernel's [`Census`] of a table, or `None` if there is no such table.
    ///
    /// # Errors
    ///
    /// As for [`generation`](Self::generation).
    pub fn census(&mut self, table: &TableId) -> Result<Option<Census>> {
        self.0.census(table)
    }

    /// Whether the kernel's table has all that `part` has: its flags, objects and sets, exactly the
    /// rules of its chains, and its elements. Others may be there too, except in a set with
    /// intervals. Dynamic elements are not compared, and an anonymous chain always differs.
    ///
    /// The cost is that of `part` and of a list of the table's sets. Like an
    /// [`outline`](Self::outline), it is not disturbed by commits to other tables.
    ///
    /// # Errors
    ///
    /// As for [`generation`](Self::generation).
    pub fn holds(&mut self, part: &Table) -> Result<bool> {
        let found = match self.excerpt(part) {
            // Something went from under the read.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict) => None,
            found => found?,
        };
        Ok(found.is_some_and(|found| {
            let mut difference = Transaction::new();
            difference.reconcile(Some(&found), part);
            difference.is_empty()
        }))
    }

    fn excerpt(&mut self, part: &Table) -> Result<Option<Table>> {
        let Some(mut found) = self.0.outline_for(part)? else {
            return Ok(None);
        };
        found.chains.retain(|it, _| part.chains.contains_key(it));
        found.objects.retain(|it, _| part.objects.contains_key(it));
        found.sets.retain(|it, _| part.sets.contains_key(it));
        for set in found.sets.values_mut().filter(|set| !set.is_dynamic()) {
            let wanted = &part.sets[&set.name];
            let has_catch_all = wanted.elements().any(|it| it.is_catch_all());
            if set.has_intervals() || has_catch_all || set.has(SetFlags::CONSTANT) {
                set.set_read_elements(self.0.elements(&part.id, set)?);
            } else if !wanted.is_empty() && set.key.len() == wanted.key.len() {
                // The count would have room made for all of them.
                set.kernel_len = None;
                let keys: Run<'_> = Box::new(wanted.elements().map(|it| it.key.clone()));
                self.0.runs(&part.id, set, &mut [keys].into_iter())?;
            }
        }
        Ok(Some(found))
    }
}
