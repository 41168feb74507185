//! Staging, sending and retrying.

use nftwire::ErrorKind::{Busy, Conflict, Exists, Full, NotFound, Unsupported};
use nftwire::{Family, IpVersion, Transaction};

use super::api::Dataplane;
use super::kernel::{Kernel, Known, MOST_TRIES, SMALL, Unsent};
use super::report::Report;
use crate::compiler::Missing;
use crate::error::{Cause, Error, Unreadable};
use crate::layout::{self, Depth, Stamp};
use crate::model::{Problem, ProblemKind};
use crate::plan::Change;

type Withdraw<'a> = dyn FnMut(&[Change]) + 'a;

impl Dataplane {
    pub(crate) fn has_committed(&self) -> bool {
        self.compiler.committed.settings.is_some()
    }

    pub(super) fn is_repair_due(&self) -> bool {
        self.has_committed() && self.kernel.depth().is_some()
    }

    /// Commits, and again while a look afterwards finds an edit to our tables.
    pub(super) fn converge(&mut self, withdraw: &mut Withdraw<'_>) -> Result<Report, Error> {
        let is_edited = self.compiler.planner.desired.is_edited;
        if !is_edited {
            self.look()?;
        }
        let mut report = self.retry(Some(withdraw))?;
        // The kernel has not compared the generation for an empty transaction, and a full commit
        // takes long. And this call may stand in for a repair, whose look must not hold up the change.
        let is_unchecked = report.was_full() || is_edited && report.transaction().is_empty();
        let has_work = self.kernel.is_in_doubt || !self.round.is_over();
        if (is_unchecked || has_work && self.pace.is_tick_due((self.clock)()))
            && let Err(error) = self.look()
        {
            tracing::warn!(%error, "committed, but could not look for others' changes");
        }
        let mut tries = 1..MOST_TRIES;
        while self.is_repair_due() && tries.next().is_some() {
            match self.retry(Some(withdraw)) {
                Ok(later) => report.absorb(later),
                Err(error) => {
                    let cause = format!("it may have changed since the commit, and {error}");
                    self.add_problem(&mut report, ProblemKind::RepairDue, cause);
                    break;
                }
            }
        }
        for problem in report.problems() {
            tracing::warn!(service = problem.service(), "{problem}");
        }
        tracing::debug!(
            services = report.changes().len(),
            operations = report.transaction().len(),
            full = report.was_full(),
            repaired = report.repaired,
            timings = ?report.timings,
            "committed",
        );
        Ok(report)
    }

    /// Makes attempts for as long as the next may fare better. Without `withdraw` they are dry runs.
    pub(super) fn retry(&mut self, mut withdraw: Option<&mut Withdraw>) -> Result<Report, Error> {
        // An audit makes a repair due, which a dry run must not.
        let mut may_audit = withdraw.is_some() && self.kernel.depth() != Some(Depth::Audit);
        let mut missing = None;
        for tries in 0..MOST_TRIES {
            let error = match self.attempt(missing.as_ref(), withdraw.as_deref_mut(), tries == 0) {
                Ok(Some(report)) => return Ok(report),
                Ok(None) => {
                    self.look_before_commit()?;
                    continue;
                }
                Err(error) => error,
            };
            tracing::debug!(%error, "an attempt to commit failed");
            match error.kernel_kind() {
                Some(Conflict) => {}
                // The tables are not what we took them for.
                Some(NotFound | Exists | Busy | Full) if may_audit => {
                    may_audit = false;
                    self.kernel.distrust(Depth::Audit);
                }
                _ => missing = Some(self.find_missing(missing, &error).ok_or(error)?),
            }
        }
        Err(Cause::CompetingWriter("commit", MOST_TRIES).into())
    }

    /// Unlike a tick's, such a look is paid for whole, or a busy neighbour would cause one for each commit.
    fn look_before_commit(&mut self) -> Result<(), Error> {
        self.look()?;
        if self.kernel.depth().is_none() {
            self.pace.spend((self.clock)(), false, SMALL / 4);
        }
        Ok(())
    }

    /// Reads the tables if need be, stages what is pending against them, and sends it. `None` if
    /// another's commit came first.
    fn attempt(
        &mut self,
        missing: Option<&Missing>,
        mut withdraw: Option<&mut Withdraw<'_>>,
        may_look: bool,
    ) -> Result<Option<Report>, Error> {
        let is_first = !self.has_committed();
        let owns_table = self.compiler.planner.desired.owns_table;
        // A write that the embedder has not asked for can only be a repair.
        let is_unasked = !self.compiler.planner.desired.is_edited && !is_first;
        let may_replace = |why: &Unreadable| match is_first {
            true => self.rebuild,
            // Once the name is ours, a table without a version is what somebody has left of ours.
            false => matches!(why, Unreadable::ForeignTable(_)),
        };
        let clock = self.clock;
        let mut report = Report::default();

        let start = clock();
        let settings = self.compiler.settings.clone();
        self.kernel.refresh(&settings.config, &may_replace)?;
        if !(is_first && self.rebuild) {
            super::edit::refuse_edited(self.kernel.snapshot())?;
        }
        let is_full = self.kernel.snapshot().is_some();
        let mut guests = Transaction::new();
        (self.guests).stage(&mut self.kernel.connection, is_full, &mut guests)?;
        let read = clock();
        let mut staged = self.compiler.stage(self.kernel.snapshot(), missing)?;
        let transaction = &mut staged.commit.transaction;
        if !guests.is_empty() {
            // Ours come last, as they may end with elements whose time runs from when they are read.
            guests.append(std::mem::take(transaction));
            *transaction = guests;
        }
        // IPv6 is the last, and may have been given up just now.
        let served = staged.commit.settings.as_ref().unwrap_or(&settings);
        let tables = served.config.versions.len().min(self.kernel.tables.len());
        // An owner's changes go without, and cost no more. Only where tables are too large to be
        // compared does it leave one as it starts, for another that starts at the same time.
        let leaves_stamp = !owns_table || is_first && self.kernel.size() > SMALL;
        let stamps = match withdraw {
            Some(_) => restamp(&self.kernel.tables[..tables], leaves_stamp, transaction),
            None => Vec::new(),
        };
        report.timings.read = read - start;
        report.timings.compile = clock() - read;

        if let Some(withdraw) = &mut withdraw {
            withdraw(&staged.commit.changes);
        }
        let entry = self.flows.enter(&mut staged.commit, self.kernel.snapshot());
        let transaction = &staged.commit.transaction;
        let refused = |error| Error::refused(error, transaction);
        if withdraw.is_none() {
            let start = clock();
            self.kernel.connection.check(transaction).map_err(refused)?;
            report.timings.kernel = clock() - start;
            report.commit = staged.commit;
            return Ok(Some(report));
        }
        let start = clock();
        let credit = self.pace.credit(start, false);
        let would_look = |kernel: &Kernel| may_look && credit >= kernel.size().cast_signed();
        let sent = (self.kernel).commit(transaction, &settings.config, would_look);
        report.timings.kernel = clock() - start;
        match sent {
            Ok(()) => {}
            Err(Unsent::Overtaken) => return Ok(None),
            Err(Unsent::Failed(error)) => return Err(refused(error)),
        }

        report.commit = staged.apply();
        self.guests.apply();
        self.kernel.tables.truncate(tables);
        for (table, stamp) in self.kernel.tables.iter_mut().zip(stamps) {
            table.stamp = stamp;
        }
        if is_full {
            self.round = Default::default();
        }
        if entry.confirm(&mut report.commit) {
            report.flows = Some(self.flows.clone());
        }
        let undoes_edit = std::mem::take(&mut self.kernel.were_touched) && owns_table;
        report.repaired = !report.transaction().is_empty() && (is_unasked || undoes_edit);
        if report.repaired && self.pace.repaired(clock()) {
            let cause = "another program keeps changing it; `nft monitor` names it".into();
            self.add_problem(&mut report, ProblemKind::CompetingWriter, cause);
        }
        Ok(Some(report))
    }

    /// After a refusal, asks by dry runs whether the kernel lacks a part that we can do without,
    /// besides those that are `known`. The refusal alone cannot tell: any Service may have caused it.
    fn find_missing(&mut self, known: Option<Missing>, error: &Error) -> Option<Missing> {
        let is_unsupported = error.kernel_kind() == Some(Unsupported);
        let refused = error.operation().filter(|_| is_unsupported)?;
        let (family, config) = (refused.table().family(), &self.compiler.settings.config);
        let mut missing = known.unwrap_or_else(|| self.compiler.settings.missing.clone());
        // IPv4 comes first in the transaction, so the kernel has taken all of that. A stale IPv6 table
        // is never left behind: if there is one, the probe fails for that and not as unsupported.
        let may_drop = family == Family::Ip6 && config.versions.len() == 2 && !self.has_committed();
        let mut lacks = |probe| {
            let refusal = self.kernel.connection.check(&probe).err()?;
            (refusal.kind() == Unsupported).then(|| refusal.to_string())
        };
        if may_drop && let Some(refusal) = lacks(layout::probe_table(config, IpVersion::V6)) {
            missing.ipv6 = Some(refusal);
        } else {
            lacks(layout::probe_hashing(config, family)).filter(|_| !missing.hashing)?;
            missing.hashing = true;
        }
        Some(missing)
    }

    fn add_problem(&self, report: &mut Report, kind: ProblemKind, cause: String) {
        let field = format!("table {}", self.config().table_name);
        let problem = Problem::new(kind, None, field, cause);
        report.commit.notes.problems.push(problem);
    }
}

/// Has a transaction that changes anything take the tables' stamps away, and perhaps leave new
/// ones. Returns those that the tables then have, or none at all if they stay.
fn restamp(tables: &[Known], leaves: bool, transaction: &mut Transaction) -> Vec<Option<Stamp>> {
    if transaction.is_empty() || !leaves && tables.iter().all(|it| it.stamp.is_none()) {
        return Vec::new();
    }
    let changes = std::mem::take(transaction);
    for Known { id, stamp, .. } in tables {
        stamp.iter().for_each(|it| it.delete(id, transaction));
    }
    transaction.append(changes);
    let next = tables.iter().map(|table| {
        let next = leaves.then(|| Stamp::after(table.stamp));
        next.inspect(|it| it.add(&table.id, transaction))
    });
    next.collect()
}
