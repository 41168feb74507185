//! Staging, sending and retrying.

use nftwire::{ErrorKind as Refused, Family, IpVersion};

use super::api::Dataplane;
use super::kernel::MOST_TRIES;
use super::report::Report;
use crate::compiler::Missing;
use crate::error::{Error, Refusal};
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
        let (mut report, mut tries) = (self.retry(Some(withdraw))?, 1..MOST_TRIES);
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
        use Refused::{Busy, Exists, Full, NotFound};
        let (mut audited, mut missing) = (self.kernel.depth() == Some(Depth::Audit), None);
        for _ in 0..MOST_TRIES {
            let error = match self.attempt(missing.as_ref(), withdraw.as_deref_mut()) {
                Ok(report) => return Ok(report),
                Err(error) => error,
            };
            tracing::debug!(%error, "an attempt to commit failed");
            match error.kernel_kind() {
                Some(Refused::Conflict) => {}
                // The tables are not what we took them for.
                Some(NotFound | Exists | Busy | Full) if !audited => {
                    audited = true;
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
        withdraw: Option<&mut Withdraw<'_>>,
    ) -> Result<Report, Error> {
        let (is_first, desired) = (!self.has_committed(), &self.compiler.planner.desired);
        // A write that the embedder has not asked for can only be a repair.
        let (is_unasked, owns_table) = (!desired.is_edited && !is_first, desired.owns_table);
        let (mut report, clock) = (Report::default(), self.kernel.clock);
        let start = clock();
        (self.kernel).refresh(&self.compiler.settings.config, &|refusal| match is_first {
            true => self.rebuild,
            // Once the name is ours, a table without a version is what somebody has left of ours.
            false => matches!(refusal, Refusal::ForeignTable(_)),
        })?;
        let read = clock();
        let staged = self.compiler.stage(self.kernel.snapshot(), missing)?;
        (report.timings.read, report.timings.compile) = (read - start, clock() - read);

        let commit = &staged.commit;
        let refused = |error| Error::refused(error, &commit.transaction);
        let Some(withdraw) = withdraw else {
            let start = clock();
            (self.kernel.connection.check(&commit.transaction)).map_err(refused)?;
            (report.timings.kernel, report.commit) = (clock() - start, staged.commit);
            return Ok(report);
        };
        withdraw(&commit.changes);
        let (mut ledger, start) = (self.flows.ledger_for(commit), clock());
        let sent = self.kernel.commit(&commit.transaction, owns_table);
        let undoes_edit = sent.map_err(refused).inspect_err(|_| {
            (ledger.iter_mut()).for_each(|ledger| ledger.record_failure(&commit.changes));
        })?;
        (report.timings.kernel, report.commit) = (clock() - start, staged.apply());
        report.flows = (self.flows.record(ledger, &mut report.commit)).then(|| self.flows.clone());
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
        let is_unsupported = error.kernel_kind() == Some(Refused::Unsupported);
        let refused = error.operation().filter(|_| is_unsupported)?;
        let (family, config) = (refused.table().family(), &self.compiler.settings.config);
        let mut missing = known.unwrap_or_else(|| self.compiler.settings.missing.clone());
        // IPv4 comes first in the transaction, so the kernel has taken all of that.
        let may_drop = family == Family::Ip6 && config.versions.len() == 2 && !self.has_committed();
        let mut lacks = |probe| {
            let refusal = self.kernel.connection.check(&probe).err()?;
            (refusal.kind() == Refused::Unsupported).then(|| refusal.to_string())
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
