//! Talking to the kernel.

mod backend;
mod census;
mod explain;
mod kernel;
mod keys;
mod monitor;
mod names;
mod read;
mod reset;
mod runs;
mod trace;

use std::fmt;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

pub(crate) use backend::{Backend, Mode, Run};
pub use census::Census;
pub(crate) use monitor::Source;
pub use monitor::{Change, Commit, Event, Monitor, Subject};
pub use trace::{Trace, TraceKind};

use crate::conntrack::Conntrack;
use crate::diff::Scope;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{AnySet, Family, MapId, RuleHandle, SetId, Table, TableId};
use crate::netlink::{Namespace, Protocol};
use crate::transaction::{Summary, Transaction};
use crate::value::{Key, Pack};

/// A read that others' commits spoil is tried this often, and further while it has taken less
/// than [`PATIENCE`].
const ATTEMPTS: u32 = 8;
const PATIENCE: Duration = Duration::from_secs(1);

/// The version of a network namespace's whole ruleset. Each commit that changes anything ends one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generation(pub(crate) u32);

impl Generation {
    /// The generation after one more commit.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(1))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A netlink socket to the nftables of one network namespace.
///
/// Every call blocks until the kernel has done its work, and waits for nothing else. All need
/// `CAP_NET_ADMIN` in the namespace. After any error the connection is still usable.
pub struct Connection(pub(crate) Box<dyn Backend>);

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("port_id", &self.port_id())
            .finish_non_exhaustive()
    }
}

impl Connection {
    /// Connects in the calling thread's network namespace.
    ///
    /// # Errors
    ///
    /// If the system refuses a netlink socket. A lack of `CAP_NET_ADMIN` shows only at the first
    /// request.
    pub fn open() -> Result<Self> {
        Ok(Self(Box::new(kernel::Kernel::open(Namespace::current())?)))
    }

    /// Connects in another network namespace, such as an open `/run/netns/NAME`. The calling
    /// thread enters it for a moment, which needs `CAP_SYS_ADMIN`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without that capability, [`ErrorKind::Invalid`] if the
    /// descriptor is no network namespace, and as for [`open`](Self::open).
    pub fn open_in(namespace: impl AsFd) -> Result<Self> {
        let namespace = Namespace::from_fd(namespace.as_fd())
            .map_err(|error| Error::os("keep the namespace open", error))?;
        Ok(Self(Box::new(kernel::Kernel::open(namespace)?)))
    }

    /// Another connection to the same namespace, such as for another thread.
    ///
    /// # Errors
    ///
    /// As for [`open_in`](Self::open_in).
    pub fn sibling(&self) -> Result<Self> {
        self.0.sibling().map(Self)
    }

    /// The connection-tracking table of the same namespace. That of an in-memory ruleset is empty.
    ///
    /// # Errors
    ///
    /// None at present: a socket is opened only when the table is used, and that call reports a
    /// failure.
    pub fn conntrack(&self) -> Result<Conntrack> {
        Ok(self.0.conntrack())
    }

    /// The IP addresses of all interfaces in the same namespace, sorted. An in-memory ruleset has none.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conflict`] if the addresses change during each of 16 attempts, and as for
    /// [`open_in`](Self::open_in).
    pub fn local_addresses(&self) -> Result<Vec<IpAddr>> {
        let Some(namespace) = self.0.namespace() else {
            return Ok(Vec::new());
        };
        crate::interfaces::addresses(&mut kernel::socket(namespace, Protocol::Route)?)
    }

    /// The number by which [`Event::sender`] names this connection.
    pub fn port_id(&self) -> u32 {
        self.0.port_id()
    }

    /// The ruleset's present generation.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_NET_ADMIN`, [`ErrorKind::Unsupported`] if the
    /// kernel has no nftables, and [`ErrorKind::Io`] if the socket fails.
    pub fn generation(&mut self) -> Result<Generation> {
        self.0.generation()
    }

    /// Makes all changes of a transaction at once, or none.
    ///
    /// # Errors
    ///
    /// If an operation makes no sense or the kernel refuses it, the error names the first such
    /// operation and nothing has changed. [`ErrorKind::TooLarge`] if the transaction does not fit
    /// the socket: one of more than 200 KiB or so needs `CAP_NET_ADMIN` in the first user
    /// namespace, or a higher `net.core.wmem_max`. If the socket fails after the transaction is
    /// sent, the error says that the outcome is unknown.
    pub fn commit(&mut self, transaction: &Transaction) -> Result<()> {
        if transaction.is_empty() {
            Ok(())
        } else {
            self.0.commit(transaction, None, Mode::Commit).map(drop)
        }
    }

    /// Like [`commit`](Self::commit), but only if nobody has changed any table since `generation`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conflict`] if somebody has, and as for [`commit`](Self::commit).
    pub fn commit_at(&mut self, transaction: &Transaction, generation: Generation) -> Result<()> {
        self.0
            .commit(transaction, Some(generation), Mode::Commit)
            .map(drop)
    }

    /// Like [`commit`](Self::commit), and returns the handle of each rule that the transaction adds
    /// or replaces, in its order. With one, a rule can be deleted or replaced without a read.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Self::commit). The kernel answers with a copy of each rule, so
    /// `net.core.rmem_max` bounds the transaction as `wmem_max` does.
    pub fn commit_with_handles(&mut self, transaction: &Transaction) -> Result<Vec<RuleHandle>> {
        self.0.commit(transaction, None, Mode::CommitWithHandles)
    }

    /// Has the kernel check a transaction, and changes nothing.
    ///
    /// # Errors
    ///
    /// Those that [`commit`](Self::commit) would return.
    pub fn check(&mut self, transaction: &Transaction) -> Result<()> {
        self.0.commit(transaction, None, Mode::Check).map(drop)
    }

    /// Makes the kernel's table equal to `desired`, as [`Transaction::reconcile`] describes. If
    /// others commit meanwhile, it starts again a bounded number of times.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conflict`] if others commit during every attempt, and as for
    /// [`table`](Self::table) and [`commit`](Self::commit).
    pub fn reconcile(&mut self, desired: &Table) -> Result<Summary> {
        self.converge(desired, |transaction, current| {
            transaction.reconcile(current, desired)
        })
    }

    /// Like [`reconcile`](Self::reconcile), for one owner's part of a shared table.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Exists`] if another owner has a key with a different value, and as for
    /// [`reconcile`](Self::reconcile).
    pub fn reconcile_scope(&mut self, desired: &Table, scope: Scope<'_>) -> Result<Summary> {
        self.converge(desired, |transaction, current| {
            transaction.reconcile_scope(current, desired, scope)
        })
    }

    fn converge(
        &mut self,
        desired: &Table,
        plan: impl Fn(&mut Transaction, Option<&Table>),
    ) -> Result<Summary> {
        retrying(format_args!("reconcile table {}", desired.id), || {
            let generation = self.generation()?;
            let current = self.whole(&desired.id, |set| !set.is_dynamic());
            let mut transaction = Transaction::new();
            plan(
                &mut transaction,
                self.unless_changed(generation, current)?.as_ref(),
            );
            if !transaction.is_empty() {
                self.commit_at(&transaction, generation)?;
            }
            Ok(transaction.summary())
        })
    }

    /// A table with all that it holds, as it was at one moment.
    ///
    /// A commit to any table spoils the read, which then starts again. Interfaces and cgroups that the
    /// table knows by number print by the names that they have now.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conflict`] if commits spoil at least eight attempts and a whole second, and as
    /// for [`generation`](Self::generation). A missing table is `Ok(None)`.
    pub fn table(&mut self, family: Family, name: impl AsRef<str>) -> Result<Option<Table>> {
        let id = TableId::new(family, name.as_ref());
        self.consistently(format_args!("read table {id}"), |this| {
            this.whole(&id, |_| true)
        })?
        .map(|table| self.with_names(table))
        .transpose()
    }

    /// All tables, whoever wrote them, as they were at one moment.
    ///
    /// # Errors
    ///
    /// As for [`table`](Self::table).
    pub fn ruleset(&mut self) -> Result<Vec<Table>> {
        let tables: Vec<Table> = self.consistently("read the ruleset", |this| {
            this.tables()?
                .iter()
                .filter_map(|id| this.whole(id, |_| true).transpose())
                .collect()
        })?;
        tables
            .into_iter()
            .map(|table| self.with_names(table))
            .collect()
    }

    /// The names of all tables.
    ///
    /// # Errors
    ///
    /// As for [`generation`](Self::generation).
    pub fn tables(&mut self) -> Result<Vec<TableId>> {
        self.0.tables()
    }

    /// A table without the elements of its named sets.
    ///
    /// This and the `load_*` methods are for callers that check consistency themselves, with
    /// [`generation`](Self::generation) or a [`Monitor`]. Commits to other tables do not disturb
    /// them; one to this table may leave a mix of before and after.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Conflict`] if this table keeps changing while it is read, and as for
    /// [`generation`](Self::generation).
    pub fn outline(&mut self, family: Family, name: impl AsRef<str>) -> Result<Option<Table>> {
        let found = self.0.outline(&TableId::new(family, name.as_ref()))?;
        found.map(|table| self.with_names(table)).transpose()
    }

    /// A table with nothing but its named sets, and those without elements. Unlike an
    /// [`outline`](Self::outline), it costs nothing for chains and rules.
    ///
    /// # Errors
    ///
    /// As for [`generation`](Self::generation).
    pub fn sets(&mut self, family: Family, name: impl AsRef<str>) -> Result<Option<Table>> {
        let found = self.0.sets(&TableId::new(family, name.as_ref()))?;
        let sets = found.map(|found| {
            let mut table = Table::new(family, name);
            table.sets = found.sets;
            self.with_names(table)
        });
        sets.transpose()
    }

    /// Replaces the elements of one of `table`'s sets with the kernel's.
    ///
    /// The kernel takes time in proportion to the square of their number, which shows from about
    /// 100,000 on. [`load_runs`](Self::load_runs) is linear.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if `table` or the kernel lacks the set, [`ErrorKind::Conflict`] if
    /// the kernel keeps resizing it, and as for [`generation`](Self::generation).
    pub fn load_elements(&mut self, table: &mut Table, set: impl AsRef<str>) -> Result<()> {
        let (id, set) = find(table, set.as_ref())?;
        set.set_read_elements(self.0.elements(id, set)?);
        Ok(())
    }

    /// Adds to one of `table`'s sets the kernel's elements for the given keys.
    ///
    /// Each run is read up to its first key that the kernel lacks, so it may be endless. Single
    /// keys are runs of one. Sets with intervals cannot be read this way.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if `table` or the kernel lacks the set, [`ErrorKind::Invalid`] if it
    /// has intervals or other key types, and as for [`generation`](Self::generation).
    pub fn load_runs<I: KeyedId>(
        &mut self,
        table: &mut Table,
        set: &I,
        runs: impl IntoIterator<Item = impl IntoIterator<Item = I::Key>>,
    ) -> Result<()> {
        let (id, set) = find(table, set.as_ref())?;
        if set.has_intervals() || !I::Key::fits(set.key_types()) {
            let name = set.name();
            return Err(Error::invalid(format!(
                "cannot read {id} {name} by key: it has intervals, or other key types"
            )));
        }
        let definition = set.definition.clone();
        let pack = |key: I::Key| key.pack(definition.key_types());
        self.0.runs(
            id,
            set,
            &mut runs
                .into_iter()
                .map(|run| Box::new(run.into_iter().map(pack)) as Run<'_>),
        )
    }

    /// Starts to listen for changes to the ruleset, this connection's included.
    ///
    /// While any process on the machine listens, the kernel holds about 8 KiB for each element of
    /// every commit until that is done. A [`Census`] and [`holds`](Self::holds) cost others nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_NET_ADMIN`, and as for
    /// [`open_in`](Self::open_in).
    pub fn monitor(&self) -> Result<Monitor> {
        self.0.monitor(false)
    }

    /// Starts to listen for the traces of packets on which a rule has set
    /// [`meta::NFTRACE`](crate::meta::NFTRACE).
    ///
    /// # Errors
    ///
    /// As for [`monitor`](Self::monitor).
    pub fn traces(&self) -> Result<Monitor> {
        self.0.monitor(true)
    }

    fn whole(&mut self, id: &TableId, wanted: impl Fn(&AnySet) -> bool) -> Result<Option<Table>> {
        let Some(mut table) = self.0.outline(id)? else {
            return Ok(None);
        };
        for set in table.sets.values_mut().filter(|set| wanted(set)) {
            set.set_read_elements(self.0.elements(id, set)?);
        }
        Ok(Some(table))
    }

    fn consistently<T>(
        &mut self,
        doing: impl fmt::Display,
        read: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        retrying(doing, || {
            let generation = self.generation()?;
            let result = read(self);
            self.unless_changed(generation, result)
        })
    }

    /// Turns a read into a conflict if somebody committed since `generation`: its result, or its
    /// error, may come from a mix of two states.
    fn unless_changed<T>(&mut self, generation: Generation, read: Result<T>) -> Result<T> {
        if self.generation()? == generation {
            read
        } else {
            Err(Error::new(ErrorKind::Conflict, "the ruleset changed"))
        }
    }
}

fn find<'a>(table: &'a mut Table, name: &str) -> Result<(&'a TableId, &'a mut AnySet)> {
    let missing = || {
        Error::new(
            ErrorKind::NotFound,
            format!("table {} has no set {name:?} to load", table.id),
        )
    };
    Ok((&table.id, table.sets.get_mut(name).ok_or_else(missing)?))
}

fn retrying<T>(doing: impl fmt::Display, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (start, mut attempts) = (Instant::now(), 0);
    while attempts < ATTEMPTS || start.elapsed() < PATIENCE {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Conflict => attempts += 1,
            result => return result,
        }
    }
    Err(Error::new(
        ErrorKind::Conflict,
        format!("cannot {doing}: others changed the ruleset during each of {attempts} attempts"),
    ))
}

/// The id of a set or of a map.
pub trait KeyedId: AsRef<str> {
    type Key: Key;
}

impl<K: Key> KeyedId for SetId<K> {
    type Key = K;
}

impl<K: Key, V> KeyedId for MapId<K, V> {
    type Key = K;
}
