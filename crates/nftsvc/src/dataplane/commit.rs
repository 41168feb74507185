//! Staging, sending and retrying.

use nftwire::{Connection, ErrorKind as Refused, Family, IpVersion};

use super::kernel::{Kernel, MOST_TRIES};
use super::report::{Report, Timings};
use crate::compiler::{Compiler, Missing, Settings, Staged};
use crate::error::{Error, Refusal};
use crate::flows::{Flows, Ledger};
use crate::layout::{self, Depth};
use crate::model::{Problem, ProblemKind};
use crate::plan::Change;

pub(super) type Withdraw<'a> = &'a mut dyn FnMut(&[Change]);

/// The parts of a dataplane.
#[derive(Debug)]
pub(super) struct Engine {
    pub kernel: Kernel,
    pub compiler: Compiler,
    pub flows: std::sync::Arc<Flows>,
    /// Whether the first commit may replace a table that we cannot read.
    pub rebuild: bool,
}

impl Engine {
    pub fn is_repair_due(&self) -> bool {
        self.compiler.committed.settings.is_some() && self.kernel.depth().is_some()
    }

    /// Commits, and again while the events that this reads tell of an edit to our tables.
    pub fn commit(&mut self, withdraw: Withdraw<'_>) -> Result<Report, Error> {
        let mut report = self.commit_once(withdraw)?;
        for _ in 1..MOST_TRIES {
            match self.is_repair_due().then(|| self.commit_once(withdraw)) {
                None => break,
                Some(Ok(later)) => report.absorb(later),
                Some(Err(error)) => {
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

    pub fn check(&mut self) -> Result<Report, Error> {
        let mut missing = None;
        loop {
            let (staged, mut timings) = stage(
                &mut self.kernel,
                &mut self.compiler,
                self.rebuild,
                missing.as_ref(),
            )?;
            let (commit, start) = (staged.commit, (self.kernel.clock)());
            let Err(error) = self.kernel.connection.check(&commit.transaction) else {
                timings.kernel = (self.kernel.clock)() - start;
                return Ok(Report {
                    commit,
                    timings,
                    ..Report::default()
                });
            };
            let error = Error::refused(error, &commit.transaction);
            missing = Some(self.find_missing(missing, &error).ok_or(error)?);
        }
    }

    fn commit_once(&mut self, withdraw: Withdraw<'_>) -> Result<Report, Error> {
        let desired = &self.compiler.planner.desired;
        // A write that the embedder has not asked for can only be a repair.
        let is_unasked = !desired.is_edited && self.compiler.committed.settings.is_some();
        let (owns_table, clock) = (desired.owns_table, self.kernel.clock);
        let (mut audited, mut missing) = (self.kernel.depth() == Some(Depth::Audit), None);
        for _ in 0..MOST_TRIES {
            let (staged, mut timings) = stage(
                &mut self.kernel,
                &mut self.compiler,
                self.rebuild,
                missing.as_ref(),
            )?;
            let commit = &staged.commit;
            withdraw(&commit.changes);
            let concerns_flows = commit.is_full
                || commit.settings.is_some()
                || Ledger::concerns(&commit.changes, &commit.notes);
            let (ledger, start) = (concerns_flows.then(|| self.flows.ledger()), clock());
            let error = match self.kernel.commit(&commit.transaction, owns_table) {
                Ok(undoes_edit) => {
                    timings.kernel = clock() - start;
                    let mut commit = staged.apply();
                    let has_work = match ledger {
                        Some(mut ledger) => {
                            if let Some(settings) = &commit.settings {
                                ledger.set_node_port_networks(&settings.node_port_networks);
                            }
                            ledger.record(&commit.changes, &mut commit.notes, commit.is_full);
                            ledger.has_work()
                        }
                        None => self.flows.has_unattended_work(),
                    };
                    let repaired = !commit.transaction.is_empty() && (is_unasked || undoes_edit);
                    let flows = has_work.then(|| self.flows.clone());
                    let mut report = Report {
                        commit,
                        repaired,
                        timings,
                        flows,
                    };
                    if repaired && self.kernel.neighbours.repaired(clock()) {
                        let cause =
                            format!("{} keeps changing it", self.kernel.neighbours.intruder());
                        self.add_problem(&mut report, ProblemKind::CompetingWriter, cause);
                    }
                    return Ok(report);
                }
                Err(error) => error,
            };
            tracing::debug!(%error, "the kernel refused a transaction");
            ledger
                .into_iter()
                .for_each(|mut ledger| ledger.record_failure(&commit.changes));
            let (kind, error) = (error.kind(), Error::refused(error, &commit.transaction));
            match kind {
                Refused::Conflict => {}
                // The tables are not what we took them for.
                Refused::NotFound | Refused::Exists | Refused::Busy | Refused::Full if !audited => {
                    audited = true;
                    self.kernel.distrust(Depth::Audit);
                }
                _ => missing = Some(self.find_missing(missing, &error).ok_or(error)?),
            }
        }
        Err(self.kernel.gave_up("commit"))
    }

    /// After a refusal, asks by dry runs whether the kernel lacks a part that we can do without,
    /// besides those that are `known`. The refusal alone cannot tell: any Service may have caused it.
    fn find_missing(&mut self, known: Option<Missing>, error: &Error) -> Option<Missing> {
        let Settings {
            config, missing, ..
        } = &*self.compiler.settings;
        let mut missing = known.unwrap_or_else(|| missing.clone());
        let refused = error
            .operation()
            .filter(|_| error.kind() == crate::ErrorKind::Unsupported);
        let family = refused?.table().family();
        let lacks = |connection: &mut Connection, probe| {
            connection
                .check(&probe)
                .err()
                .filter(|it| it.kind() == Refused::Unsupported)
        };
        let connection = &mut self.kernel.connection;
        // IPv4 comes first in the transaction, so the kernel has taken all of that.
        let may_drop_ipv6 = family == Family::Ip6 && config.versions.len() == 2;
        if may_drop_ipv6
            && self.compiler.committed.settings.is_none()
            && let Some(refusal) = lacks(connection, layout::probe_table(config, IpVersion::V6))
        {
            missing.ipv6 = Some(refusal.to_string());
        } else if missing.hashing.is_none() {
            lacks(connection, layout::probe_hashing(config, family))?;
            missing.hashing =
                Some("the kernel lacks nft_hash, so endpoints are chosen at random".into());
        } else {
            return None;
        }
        Some(missing)
    }

    fn add_problem(&self, report: &mut Report, kind: ProblemKind, cause: String) {
        let field = format!("table {}", self.compiler.settings.config.table_name);
        report
            .commit
            .notes
            .problems
            .push(Problem::new(kind, None, field, cause));
    }
}

/// Reads the tables if need be, and stages what is pending against them.
fn stage<'a>(
    kernel: &mut Kernel,
    compiler: &'a mut Compiler,
    rebuild: bool,
    missing: Option<&Missing>,
) -> Result<(Staged<'a>, Timings), Error> {
    let start = (kernel.clock)();
    kernel.refresh(&compiler.settings.config, |refusal| {
        match compiler.committed.settings {
            // Once the name is ours, a table without a version is what somebody has left of ours.
            Some(_) => matches!(refusal, Refusal::ForeignTable(_)),
            None => rebuild,
        }
    })?;
    let read = (kernel.clock)();
    let staged = compiler.stage(kernel.snapshot(), missing)?;
    let timings = Timings {
        read: read - start,
        compile: (kernel.clock)() - read,
        ..Timings::default()
    };
    Ok((staged, timings))
}
