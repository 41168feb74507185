use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use indexmap::IndexSet;
use nftwire::{IpVersion, Transaction};

use crate::compiler::Commit;
use crate::flows::{FlowCleanup, Flows};
use crate::model::{Problem, ProblemKind, Service};
use crate::plan::{Change, Route};

/// What a commit did.
#[derive(Debug, Default)]
#[must_use = "it lists problems, and holds the job that deletes stale flows"]
pub struct Report {
    pub(super) commit: Commit,
    pub(super) repaired: bool,
    pub(super) timings: Timings,
    pub(super) flows: Option<Arc<Flows>>,
}

/// Where the time of a commit went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    pub(super) read: Duration,
    pub(super) compile: Duration,
    pub(super) kernel: Duration,
}

impl Timings {
    /// Reading the tables, if need be.
    pub fn read(&self) -> Duration {
        self.read
    }

    /// Planning, and making the transaction.
    pub fn compile(&self) -> Duration {
        self.compile
    }

    /// Encoding the transaction and waiting for the kernel.
    pub fn kernel(&self) -> Duration {
        self.kernel
    }
}

impl Report {
    /// The commit may have other callers' changes too. The ids are short ones.
    pub(super) fn conflicts_lost_to(&self, winners: &IndexSet<String>) -> Vec<&Problem> {
        let is_conflict = |it: &&Problem| it.kind() == ProblemKind::Conflict;
        let mut conflicts = Vec::from_iter(self.problems().iter().filter(is_conflict));
        if !conflicts.is_empty() {
            let (won, others): (Vec<_>, Vec<_>) =
                (self.changes().iter()).partition(|it| winners.contains(it.service()));
            let taken = won
                .into_iter()
                .flat_map(Change::after)
                .map(Route::destination);
            let taken = HashSet::from_iter(taken);
            let lost = others.into_iter().flat_map(Change::before);
            let lost = lost.filter(|it| taken.contains(&it.destination()));
            let losers = HashSet::from_iter(lost.map(Route::service));
            let has_lost = |id| losers.contains(&*Service::short_id(id));
            conflicts.retain(|it| it.service().is_some_and(has_lost));
        }
        conflicts
    }

    /// What was sent; empty if the kernel was right already. It prints as `nft` commands.
    pub fn transaction(&self) -> &Transaction {
        &self.commit.transaction
    }

    /// The Services whose routes changed. If a repair had to follow at once, one may come twice.
    ///
    /// After a [full](Self::was_full) commit these are relative to what the kernel had, so a copy
    /// that is kept from them should start again from [`Dataplane::routes`](crate::Dataplane::routes).
    pub fn changes(&self) -> &[Change] {
        &self.commit.changes
    }

    /// The problems of the Services that this commit compiled, and any new ones of the table.
    pub fn problems(&self) -> &[Problem] {
        &self.commit.notes.problems
    }

    /// For health checks: the [count of local endpoints](crate::count_local_endpoints), for each
    /// Service that this commit compiled and each IP version in which it has an external frontend
    /// with [`Policy::Local`](crate::Policy::Local).
    pub fn local_endpoints(&self) -> impl Iterator<Item = (&str, IpVersion, usize)> {
        let counts = self.commit.notes.local_endpoints.iter();
        counts.map(|(id, version, count)| (&**id, *version, *count))
    }

    /// Whether every Service was compiled and compared with the kernel's tables, as in the first
    /// commit, a repair, an audit, and after a failure.
    pub fn was_full(&self) -> bool {
        self.commit.is_full
    }

    /// Whether this undid what somebody else did to our tables. Among writers that share a table,
    /// that is known only of a commit that had nothing else to do.
    pub fn repaired(&self) -> bool {
        self.repaired
    }

    /// Where the time went.
    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// The job that deletes the flows that this commit, or an earlier one, made stale.
    pub fn into_flow_cleanup(self) -> FlowCleanup {
        FlowCleanup(self.flows)
    }

    /// Adds a full commit that had to follow this one at once.
    pub(super) fn absorb(&mut self, later: Self) {
        let (ours, theirs) = (&mut self.commit, later.commit);
        ours.transaction.append(theirs.transaction);
        ours.changes.extend(theirs.changes);
        ours.is_full = true;
        // It has compiled every Service again, but some problems are reported only once.
        let first = std::mem::replace(&mut ours.notes, theirs.notes).problems;
        let both = first.into_iter().chain(ours.notes.problems.drain(..));
        ours.notes.problems = Vec::from_iter(both.collect::<indexmap::IndexSet<_>>());
        (self.repaired, self.flows) = (self.repaired || later.repaired, later.flows);
        self.timings.read += later.timings.read;
        self.timings.compile += later.timings.compile;
        self.timings.kernel += later.timings.kernel;
    }
}
