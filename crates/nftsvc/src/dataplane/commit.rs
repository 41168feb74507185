//! Staging, sending and retrying.

use nftwire::ErrorKind::{Busy, Conflict, Exists, Full, NotFound, Unsupported};
use nftwire::{Family, IpVersion};

use super::api::Dataplane;
use super::kernel::MOST_TRIES;
use super::report::Report;
use crate::compiler::Missing;
use crate::error::{Error, Unreadable};
use crate::layout::{self, Depth};
use crate::model::{Problem, ProblemKind};
use crate::plan::Change;

type Withdraw<'a> = dyn FnMut(&[Change]) + 'a;

impl Dataplane {
    pub(super) fn has_committed(&self) -> bool {
        self.compiler.committed.settings.is_some()
    }

    pub(super) fn is_repair_due(&self) -> bool {
        self.has_committed() && self.kernel.depth().is_some()
    }

    /// Commits, and again while the events that this reads tell of an edit to our tables.
    pub(super) fn converge(&mut self, withdraw: &mut Withdraw<'_>) -> Result<Report, Error> {
        let mut report = self.retry(Some(withdraw))?;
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
        for _ in 0..MOST_TRIES {
            let error = match self.attempt(missing.as_ref(), withdraw.as_deref_mut()) {
                Ok(report) => return Ok(report),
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
        Err(self.kernel.gave_up("commit"))
    }

    /// Reads the tables if need be, stages what is pending against them, and sends it.
    fn attempt(
        &mut self,
        missing: Option<&Missing>,
        mut withdraw: Option<&mut Withdraw<'_>>,
    ) -> Result<Report, Error> {
        let is_first = !self.has_committed();
        let owns_table = self.compiler.planner.desired.owns_table;
        // A write that the embedder has not asked for can only be a repair.
        let is_unasked = !self.compiler.planner.desired.is_edited && !is_first;
        let may_replace = |why: &Unreadable| match is_first {
            true => self.rebuild,
            // Once the name is ours, a table without a version is what somebody has left of ours.
            false => matches!(why, Unreadable::ForeignTable(_)),
        };
        let clock = self.kernel.clock;
        let mut report = Report::default();

        let start = clock();
        let config = &self.compiler.settings.config;
        self.kernel.refresh(config, &may_replace)?;
        let read = clock();
        let mut staged = self.compiler.stage(self.kernel.snapshot(), missing)?;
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
            return Ok(report);
        }
        let start = clock();
        let sent = self.kernel.commit(transaction, owns_table);
        report.timings.kernel = clock() - start;
        let undoes_edit = sent.map_err(refused)?;

        report.commit = staged.apply();
        if entry.confirm(&mut report.commit) {
            report.flows = Some(self.flows.clone());
        }
        report.repaired = !report.transaction().is_empty() && (is_unasked || undoes_edit);
        if report.repaired && self.kernel.neighbours.repaired(clock()) {
            let cause = format!("{} keeps changing it", self.kernel.neighbours.intruder());
            self.add_problem(&mut report, ProblemKind::CompetingWriter, cause);
        }
        Ok(report)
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
