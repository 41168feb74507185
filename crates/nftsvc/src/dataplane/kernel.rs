//! Our tables in the kernel: what a transaction is made against, and sending it beside other writers.
//!
//! Nothing here listens to events: while any process does, the kernel holds 8 KiB for each element
//! of everybody's commits. The generation says that somebody committed, but not to which table.

use nftwire::{Census, Connection, ErrorKind, Generation, Table, TableId, Transaction};

use super::pace::MEMBER;
use crate::error::{Cause, Error, Unreadable};
use crate::layout::{self, Depth, Found, Snapshot, Stamp};
use crate::model::Config;

/// How often a read or a commit starts over because another writer of our tables came first.
pub(super) const MOST_TRIES: usize = 8;
/// How often a transaction names a generation, before it goes without.
const GUARDED_SENDS: usize = 3;
/// Tables of up to this many elements are cheap enough to read again whenever there is a doubt.
pub(super) const SMALL: usize = 8_000;

type MayReplace<'a> = &'a dyn Fn(&Unreadable) -> bool;
/// What shows most changes to a table, and costs little to read.
type Marks = (Option<Census>, Option<Stamp>);

/// What the next transaction is made against.
#[derive(Debug)]
enum Basis {
    /// The tables are as our last commit left them, for all that we have seen.
    Committed,
    /// They are as we last read them. Just before that, they had these marks.
    Read(Snapshot, Vec<Marks>),
    /// They must be read, this deeply.
    Unknown(Depth),
}

/// One of our tables, according to the basis.
#[derive(Debug)]
pub(super) struct Known {
    pub id: TableId,
    pub census: Census,
    pub stamp: Option<Stamp>,
}

/// Why a transaction was not committed.
pub(super) enum Unsent {
    /// Somebody else committed first, and may have changed our tables.
    Overtaken,
    Failed(nftwire::Error),
}

impl From<nftwire::Error> for Unsent {
    fn from(error: nftwire::Error) -> Self {
        match error.kind() {
            ErrorKind::Conflict => Self::Overtaken,
            _ => Self::Failed(error),
        }
    }
}

#[derive(Debug)]
pub(super) struct Kernel {
    pub connection: Connection,
    pub tables: Vec<Known>,
    /// Whether others have committed since the tables were last read or looked at.
    pub is_in_doubt: bool,
    /// Whether we have seen another's change to our tables since our last commit.
    pub were_touched: bool,
    basis: Basis,
    /// The kernel's, unless somebody else has committed since we last asked.
    generation: Generation,
}

impl Kernel {
    pub fn new(mut connection: Connection) -> Result<Self, Error> {
        Ok(Self {
            // First, because it has the clearest error when the privilege is missing.
            generation: connection.generation()?,
            connection,
            tables: Vec::new(),
            is_in_doubt: false,
            were_touched: false,
            basis: Basis::Unknown(Depth::Quick),
        })
    }

    /// How deeply the tables were read, or must be. `None` if they are as we committed them.
    pub fn depth(&self) -> Option<Depth> {
        match self.basis {
            Basis::Committed => None,
            Basis::Read(Snapshot { depth, .. }, _) | Basis::Unknown(depth) => Some(depth),
        }
    }

    /// The tables, if they were read since our last commit.
    pub fn snapshot(&self) -> Option<&Snapshot> {
        match &self.basis {
            Basis::Read(snapshot, _) => Some(snapshot),
            _ => None,
        }
    }

    /// About what it costs to read the tables, in elements.
    pub fn size(&self) -> usize {
        let size = |Known { census, .. }: &Known| {
            let elements = census.elements().into_iter().flatten().map(|it| it.1);
            MEMBER * census.members() + elements.sum::<usize>()
        };
        self.tables.iter().map(size).sum()
    }

    /// Has the tables read again, at least this deeply.
    pub fn distrust(&mut self, depth: Depth) {
        self.basis = Basis::Unknown(self.depth().map_or(depth, |it| it.max(depth)));
    }

    /// Has the tables read again, because somebody else has changed them.
    pub fn touched(&mut self) {
        self.were_touched = true;
        self.distrust(Depth::Suspicious);
    }

    /// Says whether anybody else has committed since the last call, to whichever table.
    pub fn poll(&mut self) -> nftwire::Result<bool> {
        let now = self.connection.generation()?;
        let has_moved = std::mem::replace(&mut self.generation, now) != now;
        self.is_in_doubt |= has_moved;
        Ok(has_moved)
    }

    /// Whether no other writer of ours has left a stamp, or taken one away.
    pub fn has_same_stamps(&mut self) -> nftwire::Result<bool> {
        for table in &self.tables {
            if Stamp::read(&mut self.connection, &table.id)? != table.stamp {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes the basis known. A table of our name that we cannot read fails it, unless we `may_replace` that.
    pub fn refresh(&mut self, config: &Config, may_replace: MayReplace) -> Result<(), Error> {
        if self.snapshot().is_some() {
            self.confirm(config)?;
        }
        let mut tries = 0..MOST_TRIES;
        while let Basis::Unknown(depth) = self.basis {
            (tries.next()).ok_or(Cause::CompetingWriter("read our tables", MOST_TRIES))?;
            self.poll()?;
            self.is_in_doubt = false;
            match self.read(config, depth) {
                Ok(()) => _ = self.confirm(config)?,
                // An object may have gone from under the read.
                Err(error) if is_race(&error) && self.poll()? => {}
                Err(error) => return Err(error.into()),
            }
            tracing::debug!(?depth, "read the tables");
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

    /// Commits, unless our tables have changed since the basis. If the caller `would_look` at them
    /// itself, any commit of another's overtakes this one, and the basis stays.
    pub fn commit(
        &mut self,
        transaction: &Transaction,
        config: &Config,
        would_look: impl FnOnce(&Self) -> bool,
    ) -> Result<(), Unsent> {
        if !transaction.is_empty() {
            let sent = match self.connection.commit_at(transaction, self.generation) {
                Err(error) if error.kind() != ErrorKind::Conflict => Err(Unsent::Failed(error)),
                Err(_) if self.depth().is_none() && would_look(self) => {
                    return Err(Unsent::Overtaken);
                }
                Err(_) => self.send_again(transaction, config),
                Ok(()) => Ok(()),
            };
            sent.inspect_err(|_| self.distrust(Depth::Quick))?;
            self.generation = self.generation.next();
        }
        let was_full = !matches!(self.basis, Basis::Committed);
        self.basis = Basis::Committed;
        for table in &mut self.tables {
            table.census.follow(transaction);
            // Without this, a saved ruleset that is loaded again is only noticed later.
            if was_full && let Ok(Some(counted)) = self.connection.census(&table.id) {
                table.census.pin_to(&counted);
            }
        }
        Ok(())
    }

    /// Commits what leaves the basis true, whatever that is.
    pub fn send_aside(&mut self, transaction: &Transaction) -> nftwire::Result<()> {
        if !transaction.is_empty() {
            self.connection.commit(transaction)?;
            self.generation = self.generation.next();
        }
        Ok(())
    }

    fn send_again(&mut self, transaction: &Transaction, config: &Config) -> Result<(), Unsent> {
        for sends in 1.. {
            if !self.confirm(config)? {
                return Err(Unsent::Overtaken);
            }
            if sends == GUARDED_SENDS {
                break;
            }
            match self.connection.commit_at(transaction, self.generation) {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                sent => return Ok(sent?),
            }
        }
        // A busy writer of other tables must not starve us. The stamp still keeps out the other
        // writers of ours, and the next look finds an edit that falls just here.
        match self.connection.commit(transaction) {
            Err(_) if !self.has_same_stamps()? => Err(Unsent::Overtaken),
            sent => Ok(sent?),
        }
    }

    fn read(&mut self, config: &Config, depth: Depth) -> nftwire::Result<()> {
        let empty = |it: &nftwire::IpVersion| Table::new(it.family(), &config.table_name);
        let mut empty = Vec::from_iter(config.versions.iter().map(empty));
        let marks = empty.iter().map(|it| marks(&mut self.connection, it.id()));
        let marks = marks.collect::<Result<_, _>>()?;
        let mut snapshot = Snapshot::read(&mut self.connection, config, depth)?;
        let known = snapshot.tables.iter_mut().zip(&mut empty).map(|it| {
            let table = it.0.ours_mut().unwrap_or(it.1);
            Known {
                id: table.id().clone(),
                census: Census::of(table),
                stamp: Stamp::take(table),
            }
        });
        self.tables = known.collect();
        self.basis = Basis::Read(snapshot, marks);
        Ok(())
    }

    /// Says whether the basis holds at the present generation, and distrusts it if not.
    fn confirm(&mut self, config: &Config) -> nftwire::Result<bool> {
        let holds = self.poll().and_then(|it| Ok(!it || self.holds(config)?));
        match holds {
            Ok(true) => return Ok(true),
            Ok(false) => self.touched(),
            Err(error) if is_race(&error) => self.touched(),
            Err(error) => {
                self.distrust(Depth::Quick);
                return Err(error);
            }
        }
        Ok(false)
    }

    /// What this misses is an edit in place, by hand, which is left to the next look.
    fn holds(&mut self, config: &Config) -> nftwire::Result<bool> {
        let Basis::Read(snapshot, before) = &self.basis else {
            return self.has_same_stamps();
        };
        for (table, (census, stamp)) in self.tables.iter().zip(before) {
            let now = marks(&mut self.connection, &table.id)?;
            let is_counted_alike = match (census, &now.0) {
                (Some(before), Some(now)) => before.agrees_with(now),
                (before, now) => before.is_none() && now.is_none(),
            };
            if !is_counted_alike || *stamp != now.1 {
                return Ok(false);
            }
        }
        if self.size() > SMALL {
            return Ok(true);
        }
        let mut again = Snapshot::read(&mut self.connection, config, snapshot.depth)?;
        let mut difference = Transaction::new();
        for (first, second) in snapshot.tables.iter().zip(&mut again.tables) {
            match second.ours_mut() {
                Some(second) => {
                    Stamp::take(second);
                    difference.reconcile(first.ours(), second);
                }
                None if first.ours().is_some() => return Ok(false),
                None => {}
            }
        }
        Ok(difference.is_empty())
    }
}

fn marks(connection: &mut Connection, id: &TableId) -> nftwire::Result<Marks> {
    Ok((connection.census(id)?, Stamp::read(connection, id)?))
}

/// Whether a read may have failed only because its table was changed meanwhile.
pub(super) fn is_race(error: &nftwire::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict)
}

/// Our tables, with their clients' affinity, for those who only look.
pub(crate) fn read_tables(from: &mut Connection, config: &Config) -> Result<Vec<Table>, Error> {
    config.validate()?;
    let mut kernel = Kernel::new(from.sibling()?)?;
    kernel.refresh(config, &|_| false)?;
    let found = kernel.snapshot().into_iter().flat_map(|it| &it.tables);
    let mut tables: Vec<_> = found.filter_map(Found::ours).cloned().collect();
    (tables.iter_mut()).try_for_each(|table| layout::read_affinity(from, table))?;
    Ok(tables)
}
