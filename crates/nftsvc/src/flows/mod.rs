//! Deletes the conntrack entries that have outlived their route.
//!
//! Rules see only a flow's first packet. A UDP stream never ends by itself, and every retransmission
//! of a SYN follows the entry of the first.

mod index;
mod judge;
mod ledger;
mod records;
mod walk;
mod work;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nftwire::{Connection, IpVersion};

use crate::compiler::Commit;
use crate::error::Error;
use crate::layout::Snapshot;
use ledger::{Draft, Ledger};
use walk::Walker;

/// The pause after a walk, as a multiple of its time, and at the most.
const REST: u32 = 9;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What a dataplane shares with its clean-up jobs.
#[derive(Debug)]
pub(crate) struct Flows {
    ledger: Mutex<Ledger>,
    /// Jobs take turns, and no commit takes it.
    walker: Mutex<Walker>,
    rested_at: Mutex<Option<Instant>>,
}

/// A commit on its way to the kernel. It holds the ledger, so that no job judges a flow of the new
/// rules by the old ones.
pub(crate) struct Entry<'a>(MutexGuard<'a, Ledger>, Draft);

impl Flows {
    pub fn new(connection: Connection, ends_sctp: bool) -> Arc<Self> {
        let mut ledger = Ledger::default();
        ledger.ends_sctp = ends_sctp;
        Arc::new(Self {
            ledger: Mutex::new(ledger),
            walker: Mutex::new(Walker::new(connection)),
            rested_at: Mutex::default(),
        })
    }

    /// Adds to the transaction what a later process needs to finish the clean-up.
    pub fn enter(&self, commit: &mut Commit, found: Option<&Snapshot>) -> Entry<'_> {
        let mut ledger = lock(&self.ledger);
        let draft = ledger.draft(commit, found);
        Entry(ledger, draft)
    }
}

impl Entry<'_> {
    /// Notes that the kernel has the commit, and says whether there is work for a job.
    pub fn confirm(mut self, commit: &mut Commit) -> bool {
        self.0.apply(self.1, commit);
        self.0.has_work()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes the conntrack entries that have outlived their route: UDP flows that the frontend would no
/// longer send where they go, TCP attempts that were never answered, and on
/// [request](crate::Options::end_sctp_associations) SCTP associations. An established TCP connection
/// stays, and so does a flow that another program has sent elsewhere than to our endpoints.
///
/// Run it after the commit, on any thread. It judges by the latest commit and not by the one that
/// made it, so jobs may run late, at once or in any order. Work that a job does not finish, because
/// it fails or is dropped, falls to the next one, also in the next process.
#[derive(Debug)]
#[must_use = "stale flows stay until this runs"]
pub struct FlowCleanup(pub(crate) Option<Arc<Flows>>);

/// What a [`FlowCleanup`] deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cleaned {
    v4: usize,
    v6: usize,
}

impl Cleaned {
    fn add(&mut self, version: IpVersion, deleted: usize) {
        match version {
            IpVersion::V4 => self.v4 += deleted,
            IpVersion::V6 => self.v6 += deleted,
        }
    }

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

    /// How long a thread that runs the jobs should wait before this one, so that walks take a tenth
    /// of its time however fast the commits come. It is 2 s at the most. The jobs that arrive
    /// meanwhile can be dropped.
    pub fn pause(&self) -> Duration {
        let rested_at = self.0.as_ref().and_then(|it| *lock(&it.rested_at));
        rested_at.map_or(Duration::ZERO, |it| {
            it.saturating_duration_since(Instant::now())
        })
    }

    /// Does the work, without the [pause](Self::pause). It blocks while the kernel walks its conntrack
    /// table, once for each IP version and protocol with changes, and for 0.1 s if it finds stale
    /// attempts, which may yet be answered. It holds a few thousand entries at the most.
    ///
    /// # Errors
    ///
    /// If the kernel does not list or delete flows, as without `nf_conntrack_netlink`.
    pub fn run(self) -> Result<Cleaned, Error> {
        let Some(flows) = self.0 else {
            return Ok(Cleaned::default());
        };
        let mut walker = lock(&flows.walker);
        let start = Instant::now();
        let cleaned = walker.walk(&flows.ledger);
        let pause = start.elapsed().saturating_sub(walker.idle) * REST;
        let mut rested_at = lock(&flows.rested_at);
        *rested_at = (*rested_at).max(Some(Instant::now() + pause.min(LONGEST_PAUSE)));
        cleaned.inspect(|it| tracing::debug!(deleted = it.total(), "cleaned up flows"))
    }
}
