//! Deletes the UDP flows that no longer lead to a serving endpoint.
//!
//! UDP has no teardown, so a client that keeps its port would keep its conntrack entry for ever.

mod ledger;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nftwire::conntrack::{Filter, Flow};
use nftwire::{Connection, IpVersion, Proto};

use crate::compiler::Commit;
use crate::error::Error;
use ledger::Ledger;

/// The most flows that are judged and deleted while a commit has to wait.
const BATCH: usize = 256;

/// What a dataplane shares with its clean-up jobs.
#[derive(Debug)]
pub(crate) struct Flows {
    ledger: Mutex<Ledger>,
    /// Keeps the dataplane's namespace for a job on any thread.
    connection: Mutex<Connection>,
}

impl Flows {
    pub fn new(connection: Connection) -> Arc<Self> {
        Arc::new(Self {
            ledger: Mutex::default(),
            connection: Mutex::new(connection),
        })
    }

    /// The ledger, if the commit may concern it. Hold it until [`Self::record`], so that no job judges
    /// a flow of the new rules by the old ones.
    pub fn ledger_for(&self, commit: &Commit) -> Option<MutexGuard<'_, Ledger>> {
        Ledger::concerns(commit).then(|| lock(&self.ledger))
    }

    /// Notes a commit that the kernel has, and says whether there is work for a job.
    pub fn record(&self, ledger: Option<MutexGuard<'_, Ledger>>, commit: &mut Commit) -> bool {
        match ledger {
            Some(mut ledger) => ledger.record(commit),
            // If the ledger is taken, a job is at work, and the commit need not wait for it.
            None => self.ledger.try_lock().is_ok_and(|ledger| ledger.has_work()),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes the conntrack entries of UDP flows whose frontend changed and whose endpoint no longer
/// serves it, or that began before the frontend existed.
///
/// Run it after the commit, on any thread. It judges by the latest commit and not by the one that
/// made it, so jobs may run late, at once or in any order. Work that a job does not finish, because
/// it fails or is dropped, falls to the next one.
#[derive(Debug)]
#[must_use = "stale UDP flows stay until this runs"]
pub struct FlowCleanup(pub(crate) Option<Arc<Flows>>);

/// What a [`FlowCleanup`] deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cleaned {
    v4: usize,
    v6: usize,
}

impl Cleaned {
    /// How many entries of this version were deleted.
    pub fn deleted(&self, version: IpVersion) -> usize {
        match version {
            IpVersion::V4 => self.v4,
            IpVersion::V6 => self.v6,
        }
    }

    /// How many entries were deleted.
    pub fn total(&self) -> usize {
        self.v4 + self.v6
    }
}

impl FlowCleanup {
    /// Whether there is nothing to look at, so that [`run`](Self::run) would return at once.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Does the work. It blocks while the kernel walks its conntrack table, once for each IP
    /// version with changes, and holds a few hundred entries at a time.
    ///
    /// # Errors
    ///
    /// If the kernel does not list or delete flows, as without `nf_conntrack_netlink`.
    pub fn run(self) -> Result<Cleaned, Error> {
        let Some(flows) = self.0 else {
            return Ok(Cleaned::default());
        };
        let (v4, v6) = (clean(&flows, IpVersion::V4)?, clean(&flows, IpVersion::V6)?);
        tracing::debug!(deleted = v4 + v6, "cleaned up UDP flows");
        Ok(Cleaned { v4, v6 })
    }
}

fn clean(flows: &Flows, version: IpVersion) -> Result<usize, Error> {
    let Some(work) = lock(&flows.ledger).work(version) else {
        return Ok(0);
    };
    let connection = lock(&flows.connection);
    let conntrack = connection.conntrack()?;
    let own_addresses = connection.local_addresses()?;
    drop(connection);

    let mut filter = Filter::new(version).protocol(Proto::UDP);
    if let Some(port) = work.only_port {
        filter = filter.destination_port(port);
    }
    let mut entries = conntrack.flows(&filter)?;
    let mut deleted = 0;
    loop {
        let mut batch: Vec<Flow> = entries.by_ref().take(BATCH).collect::<Result<_, _>>()?;
        let mut ledger = lock(&flows.ledger);
        let last = batch.len() < BATCH;
        batch.retain(|flow| ledger.is_stale(flow, &own_addresses));
        deleted += conntrack.delete(&batch)?;
        if last {
            ledger.finish(&work);
            return Ok(deleted);
        }
    }
}
