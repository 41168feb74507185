//! Walks the conntrack table, and deletes what is stale. It holds the ledger over no system call.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use nftwire::Connection;
use nftwire::conntrack::{Conntrack, Flow};

use super::judge::{Judge, Kind};
use super::ledger::Ledger;
use super::work::Work;
use super::{Cleaned, lock};
use crate::error::Error;

/// The most flows that are judged at once, in some tens of microseconds.
const BATCH: usize = 128;
/// How long a stale attempt is given to be answered. Most are handshakes that are just on their way.
const GRACE: Duration = Duration::from_millis(100);
/// The most attempts that wait for that at once.
const MOST_WAITING: usize = 4096;

#[derive(Debug)]
pub(super) struct Walker {
    /// Keeps the dataplane's namespace for a job on any thread.
    connection: Connection,
    /// What a failed walk has left.
    work: Work,
    /// How much of the last walk was spent waiting for answers.
    pub idle: Duration,
}

impl Walker {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            work: Work::default(),
            idle: Duration::ZERO,
        }
    }

    /// Does all that is due when it begins.
    pub fn walk(&mut self, ledger: &Mutex<Ledger>) -> Result<Cleaned, Error> {
        let (due, ends_sctp) = {
            let mut ledger = lock(ledger);
            ledger.is_unfinished = ledger.has_work();
            (std::mem::take(&mut ledger.due), ledger.ends_sctp)
        };
        self.work.absorb(due);
        self.idle = Duration::ZERO;
        let mut cleaned = Cleaned::default();
        if self.work.is_empty() {
            return Ok(cleaned);
        }
        let conntrack = self.connection.conntrack()?;
        let own_addresses = self.connection.local_addresses()?;
        let mut waiting = Vec::new();
        for (version, filter) in self.work.filters() {
            let mut flows = conntrack.flows(&filter)?.peekable();
            while flows.peek().is_some() {
                let mut batch: Vec<Flow> = flows.by_ref().take(BATCH).collect::<Result<_, _>>()?;
                // Only now, so that no flow of a commit's rules is judged by the ledger before it.
                let stale = stale_among(&batch, &lock(ledger), &self.work, &own_addresses);
                let mut verdicts = stale.into_iter();
                batch.retain(|flow| match verdicts.next().flatten() {
                    Some(Kind::Attempt) => {
                        waiting.push(flow.clone());
                        false
                    }
                    kind => kind.is_some(),
                });
                cleaned.add(version, conntrack.delete(&batch)?);
                if waiting.len() >= MOST_WAITING {
                    self.idle += end_attempts(&conntrack, &mut waiting, ends_sctp, &mut cleaned)?;
                }
            }
        }
        self.idle += end_attempts(&conntrack, &mut waiting, ends_sctp, &mut cleaned)?;
        self.work = Work::default();
        lock(ledger).is_unfinished = false;
        Ok(cleaned)
    }
}

/// For each flow, its kind if it is stale.
fn stale_among(
    flows: &[Flow],
    ledger: &Ledger,
    work: &Work,
    own_addresses: &[std::net::IpAddr],
) -> Vec<Option<Kind>> {
    let Some(settings) = &ledger.settings else {
        return Vec::new();
    };
    let judge = Judge {
        served: &ledger.served,
        work,
        config: &settings.config,
        node_port_networks: settings.config.node_port_networks(),
        own_addresses,
    };
    let stale = |flow| Kind::of(flow, ledger.ends_sctp).filter(|&it| judge.is_stale(flow, it));
    flows.iter().map(stale).collect()
}

/// The kernel has no conditional delete, so each attempt is read again right before its own.
fn end_attempts(
    conntrack: &Conntrack,
    attempts: &mut Vec<Flow>,
    ends_sctp: bool,
    cleaned: &mut Cleaned,
) -> Result<Duration, Error> {
    let start = Instant::now();
    if !attempts.is_empty() {
        std::thread::sleep(GRACE);
    }
    let idle = start.elapsed();
    for flow in attempts.drain(..) {
        let now = conntrack
            .refresh(&flow)?
            .filter(|it| it.reply() == flow.reply());
        if now.is_some_and(|it| Kind::of(&it, ends_sctp) == Some(Kind::Attempt)) {
            let version = nftwire::IpVersion::of(flow.original().source().ip());
            cleaned.add(version, conntrack.delete(&[flow])?);
        }
    }
    Ok(idle)
}
