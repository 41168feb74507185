//! Finding what others did to our tables, at a cost that does not grow with them.
//!
//! Once somebody has committed, a look compares the tables' counts and all that belongs to no
//! Service. It also begins a round through the Services, of which each look compares a few.

use std::sync::Arc;

use nftwire::{Connection, Result, Table, TableId};

use super::api::Dataplane;
use super::kernel::{Known, is_race};
use super::pace::{MEMBER, cost};
use crate::layout::{self, Written};

/// A dump takes quadratic time, and a larger one would hold up commits.
const MOST_TO_COUNT: usize = 100_000;

/// What is left of a round.
#[derive(Debug, Default)]
pub(super) struct Round {
    /// The last comes first.
    parts: Vec<Part>,
    /// Whether somebody has committed since it began, so that another must follow.
    pub is_outdated: bool,
    /// Whether stray elements go unseen unless we count them, as before Linux 6.16.
    pub must_count: bool,
}

#[derive(Debug)]
enum Part {
    Service(Arc<str>),
    /// A set, in our table of this index.
    Count(usize, Box<str>),
    Guest(TableId),
}

impl Round {
    pub fn is_over(&self) -> bool {
        self.parts.is_empty() && !self.is_outdated
    }
}

impl Dataplane {
    /// Distrusts the last commit if it finds that the tables differ from it.
    pub(super) fn look(&mut self) -> Result<()> {
        if self.kernel.depth().is_some() {
            return Ok(());
        }
        self.kernel.poll()?;
        if !self.kernel.is_in_doubt && self.round.is_over() {
            return Ok(());
        }
        match self.compare() {
            Ok(true) => self.kernel.is_in_doubt = false,
            Ok(false) => self.kernel.touched(),
            Err(error) if is_race(&error) => self.kernel.touched(),
            Err(error) => {
                // The part that it had taken from the round was not compared.
                self.kernel.is_in_doubt = true;
                return Err(error);
            }
        }
        Ok(())
    }

    fn compare(&mut self) -> Result<bool> {
        let (now, is_behind) = ((self.clock)(), !self.round.is_over());
        if self.kernel.is_in_doubt {
            self.round.is_outdated = true;
            if !self.has_same_counts()? || !self.guests.are_intact(&mut self.kernel.connection)? {
                return Ok(false);
            }
        }
        if self.round.parts.is_empty() {
            self.begin_round();
        }
        let committed = &self.compiler.committed;
        let mut samples = Vec::from_iter(committed.tables.iter().filter_map(Written::shared));
        let total = |samples: &[Table]| samples.iter().map(cost).sum::<usize>();
        let (shared, credit) = (total(&samples), self.pace.credit(now, is_behind));
        let (mut sampled, mut read) = (0, 0);
        let mut sets = vec![None; self.kernel.tables.len()];
        while credit.saturating_sub_unsigned(sampled + read) > 0
            && let Some(part) = self.round.parts.pop()
        {
            let connection = &mut self.kernel.connection;
            let cost = match part {
                Part::Service(id) => {
                    let routes = committed.routes.get(&id).map_or(&[][..], |it| it);
                    for (table, sample) in committed.tables.iter().zip(&mut samples) {
                        table.put(routes, sample);
                    }
                    sampled = total(&samples) - shared;
                    Some(0)
                }
                Part::Count(index, set) => count(
                    connection,
                    &self.kernel.tables[index],
                    &mut sets[index],
                    &set,
                )?,
                Part::Guest(id) => self.guests.compare(connection, &id)?,
            };
            match cost {
                Some(cost) => read += cost,
                None => return Ok(false),
            }
        }
        for sample in &samples {
            let connection = &mut self.kernel.connection;
            if !connection.holds(sample)? || layout::has_strays(connection, sample)? {
                return Ok(false);
            }
        }
        self.pace.spend(now, is_behind, sampled + read);
        if self.round.parts.is_empty() {
            self.round.parts.shrink_to_fit();
        }
        Ok(true)
    }

    fn has_same_counts(&mut self) -> Result<bool> {
        for table in &self.kernel.tables {
            let counted = self.kernel.connection.census(&table.id)?;
            let Some(counted) = counted.filter(|it| it.agrees_with(&table.census)) else {
                return Ok(false);
            };
            self.round.must_count = counted.elements().is_none();
        }
        self.kernel.has_same_stamps()
    }

    fn begin_round(&mut self) {
        let parts = &mut self.round.parts;
        let services = self.compiler.committed.routes.keys().cloned();
        parts.extend(services.map(Part::Service));
        if self.round.must_count {
            for (index, table) in self.kernel.tables.iter().enumerate() {
                let sets = table.census.elements().into_iter().flatten();
                parts.extend(sets.map(|(name, _)| Part::Count(index, name.into())));
            }
        }
        parts.extend(self.guests.large().cloned().map(Part::Guest));
        self.round.is_outdated = false;
    }
}

/// What it cost to count a set's elements, or `None` if it has not as many as it should.
/// The table's `sets` are read for the first count of a look, and serve the others.
fn count(
    connection: &mut Connection,
    table: &Known,
    sets: &mut Option<Table>,
    set: &str,
) -> Result<Option<usize>> {
    let mut counts = table.census.elements().into_iter().flatten();
    let Some((_, expected)) = counts.find(|it| it.0 == set && it.1 <= MOST_TO_COUNT) else {
        return Ok(Some(0));
    };
    let mut cost = MEMBER + expected;
    if sets.is_none() {
        *sets = connection.sets(table.id.family(), table.id.name())?;
        cost += sets.as_ref().map_or(0, |it| it.sets().len());
    }
    let Some(found) = sets else {
        return Ok(None);
    };
    connection.load_elements(found, set)?;
    let is_right = found.set(set).is_some_and(|set| set.len() == expected);
    Ok(is_right.then_some(cost))
}
