//! Our tables in the kernel, and whether anybody else has changed them.
//!
//! The generation says that somebody committed, but the whole namespace shares it. The kernel's
//! events say to which table, and so spare us reading ours again.

use std::os::fd::AsFd;
use std::time::Instant;

use nftwire::{Connection, ErrorKind, Event, Family, Generation, Monitor, Table, Transaction};

use super::alarm::Alarm;
use super::neighbours::Neighbours;
use crate::error::{Cause, Error, Unreadable};
use crate::layout::{self, Depth, Found, Snapshot};
use crate::model::Config;

/// How often a read or a commit starts over because somebody else committed first.
pub(super) const MOST_TRIES: usize = 8;
/// More events than the socket holds. A busy writer must not keep one call reading for ever.
const MOST_EVENTS: usize = 1 << 16;
/// Above this many objects, the events of our own commit cost more than checking that we missed nothing.
const MOST_TO_HEAR: usize = 64;

type MayReplace<'a> = &'a dyn Fn(&Unreadable) -> bool;

/// What the next transaction is made against. Nothing else says whether our knowledge is stale.
#[derive(Debug)]
enum Basis {
    /// The tables are as our last commit left them.
    Committed,
    /// They are as we last read them.
    Read(Snapshot),
    /// They must be read, this deeply.
    Unknown(Depth),
}

#[derive(Debug)]
pub(super) struct Kernel {
    pub connection: Connection,
    pub neighbours: Neighbours,
    /// `None` without self-repair.
    pub alarm: Option<Alarm>,
    pub clock: fn() -> Instant,
    basis: Basis,
    monitor: Monitor,
    is_listening: bool,
    /// The last generation that we know the whole history of.
    generation: Generation,
    families: Vec<Family>,
    table_name: String,
}

impl Kernel {
    pub fn new(mut connection: Connection, config: &Config, listens: bool) -> Result<Self, Error> {
        // First, because it has the clearest error when the privilege is missing.
        let generation = connection.generation()?;
        let mut monitor = connection.monitor()?;
        // If it fails we read our own events, which is only slower.
        _ = monitor.ignore(&connection);
        let alarm = listens.then(|| Alarm::new(monitor.as_fd())).transpose();
        Ok(Self {
            connection,
            basis: Basis::Unknown(Depth::Quick),
            neighbours: Neighbours::default(),
            alarm: alarm.map_err(Cause::Descriptor)?,
            clock: Instant::now,
            monitor,
            is_listening: true,
            generation,
            families: config.versions.iter().map(|it| it.family()).collect(),
            table_name: config.table_name.clone(),
        })
    }

    /// How deeply the tables were read, or must be. `None` if they are as we committed them.
    pub fn depth(&self) -> Option<Depth> {
        match self.basis {
            Basis::Committed => None,
            Basis::Read(Snapshot { depth, .. }) | Basis::Unknown(depth) => Some(depth),
        }
    }

    /// The tables, if they were read since our last commit.
    pub fn snapshot(&self) -> Option<&Snapshot> {
        match &self.basis {
            Basis::Read(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    /// Has the tables read again, at least this deeply.
    pub fn distrust(&mut self, depth: Depth) {
        self.basis = Basis::Unknown(self.depth().map_or(depth, |it| it.max(depth)));
    }

    /// Learns what happened since the last call, and listens from now on.
    pub fn catch_up(&mut self) -> nftwire::Result<()> {
        let mut hear = || {
            self.read_events()?;
            if !self.is_listening {
                self.monitor.resume()?;
                self.is_listening = true;
                if self.connection.generation()? != self.generation {
                    self.neighbours.committed(None, (self.clock)());
                    self.distrust(Depth::Quick);
                }
            }
            Ok(())
        };
        hear().inspect_err(|_| self.distrust(Depth::Quick))
    }

    /// Ends one of the embedder's calls, and says whether its poll should return for a repair.
    pub fn end_call(&mut self, wake: bool) {
        match &mut self.alarm {
            Some(alarm) => alarm.set(wake),
            None => self.stop_listening(),
        }
    }

    /// Makes the basis known. A table of our name that we cannot read fails it, unless we `may_replace` that.
    pub fn refresh(&mut self, config: &Config, may_replace: MayReplace) -> Result<(), Error> {
        self.catch_up()?;
        let mut tries = 0..MOST_TRIES;
        while let Basis::Unknown(depth) = self.basis {
            (tries.next()).ok_or_else(|| self.gave_up("read our tables"))?;
            self.generation = self.connection.generation()?;
            match Snapshot::read(&mut self.connection, config, depth) {
                Ok(snapshot) => self.basis = Basis::Read(snapshot),
                Err(error) if self.connection.generation()? == self.generation => {
                    return Err(error.into());
                }
                // An object may have gone from under the read.
                Err(_) => {}
            }
            tracing::debug!(?depth, "read the tables");
            self.catch_up()?;
        }
        for found in self.snapshot().into_iter().flat_map(|it| &it.tables) {
            if let Found::Other(why) = found
                && !may_replace(why)
            {
                let error = Cause::Table(why.clone()).into();
                self.distrust(Depth::Quick);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Commits, unless our tables have changed since the basis, which is a conflict. Says whether
    /// the transaction undoes what somebody else did to them.
    pub fn commit(&mut self, transaction: &Transaction, owns_table: bool) -> nftwire::Result<bool> {
        let sent = self.send(transaction, owns_table);
        let is_checked = sent.inspect_err(|_| self.distrust(Depth::Quick))?;
        let were_touched = std::mem::take(&mut self.neighbours.have_touched);
        self.basis = Basis::Committed;
        // A commit that checked the generation while we listened has missed nothing.
        let heard = match is_checked {
            true if self.is_listening => Ok(()),
            true => self.catch_up(),
            false => (self.catch_up())
                .and_then(|()| self.connection.generation().map(|it| self.generation = it)),
        };
        if let Err(error) = heard {
            tracing::warn!(%error, "committed, but could not read the kernel's events");
            self.distrust(Depth::Quick);
        }
        Ok(were_touched && owns_table)
    }

    /// Commits what leaves the basis true, whatever that is, and hears of what came beside it.
    pub fn send_aside(&mut self, transaction: &Transaction) -> nftwire::Result<()> {
        self.catch_up()?;
        self.connection.commit(transaction)?;
        self.catch_up()?;
        self.generation = self.connection.generation()?;
        Ok(())
    }

    pub fn gave_up(&self, doing: &'static str) -> Error {
        Cause::CompetingWriter(doing, self.neighbours.intruder().into(), MOST_TRIES).into()
    }

    /// Says whether the kernel has checked that the basis still held.
    fn send(&mut self, transaction: &Transaction, owns_table: bool) -> nftwire::Result<bool> {
        if transaction.is_empty() {
            return Ok(true);
        }
        let all = transaction.summary();
        let elements = all.elements_added() + all.elements_removed();
        let is_bulk = elements + all.rules_added() + all.rules_removed() > MOST_TO_HEAR;
        for resends_left in (0..=MOST_TRIES).rev() {
            if resends_left == 0 && owns_table {
                break;
            }
            if is_bulk && !self.neighbours.are_busy((self.clock)()) {
                self.stop_listening();
            }
            let expected = self.generation;
            let Err(error) = self.connection.commit_at(transaction, expected) else {
                self.generation = expected.next();
                return Ok(true);
            };
            self.catch_up()?;
            let was_elsewhere =
                !matches!(self.basis, Basis::Unknown(_)) && self.generation != expected;
            if error.kind() != ErrorKind::Conflict || !was_elsewhere || resends_left == 0 {
                return Err(error);
            }
        }
        // A busy writer of other tables must not starve us, so go without the generation. Should
        // anybody edit our table just now, its events cause a full commit, which undoes that.
        self.connection.commit(transaction).map(|()| false)
    }

    fn stop_listening(&mut self) {
        // If it fails we still listen, which is only slower.
        self.is_listening &= self.monitor.pause().is_err();
    }

    fn read_events(&mut self) -> nftwire::Result<()> {
        for _ in 0..MOST_EVENTS {
            match self.monitor.try_next()? {
                None => break,
                Some(event) if event.sender() == self.connection.port_id() => {}
                Some(Event::Change(it))
                    if it.table() == self.table_name && self.families.contains(&it.family()) =>
                {
                    self.neighbours.touched_ours();
                    self.distrust(Depth::Suspicious);
                }
                Some(Event::Commit(commit)) => {
                    // Our own commit may have followed this one before its event came.
                    if commit.generation().next() != self.generation {
                        self.generation = commit.generation();
                    }
                    self.neighbours.committed(Some(&commit), (self.clock)());
                }
                Some(Event::Overflow) => self.distrust(Depth::Quick),
                Some(_) => {}
            }
        }
        Ok(())
    }
}

/// Our tables as they were at one moment, with their clients' affinity, for those who only look.
pub(crate) fn read_tables(from: &mut Connection, config: &Config) -> Result<Vec<Table>, Error> {
    config.validate()?;
    let mut kernel = Kernel::new(from.sibling()?, config, false)?;
    kernel.refresh(config, &|_| false)?;
    let found = kernel.snapshot().into_iter().flat_map(|it| &it.tables);
    let mut tables: Vec<_> = found.filter_map(Found::ours).cloned().collect();
    (tables.iter_mut()).try_for_each(|table| layout::read_affinity(from, table))?;
    Ok(tables)
}
