//! What health checks ask about: whether the driver keeps up, and the endpoints on this node.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;

use crate::{Dataplane, IpVersion, Report, Route, Service};

/// How a driver was doing when [`Handle::health`](super::Handle::health) was called.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub(super) waiting_since: Option<Instant>,
    pub(super) last_commit: Option<SystemTime>,
    pub(super) commits: u64,
    pub(super) failures: u64,
    pub(super) repairs: u64,
    pub(super) has_stopped: bool,
}

impl Health {
    /// How long the oldest change or repair that the kernel lacks has waited, if there is one.
    pub fn waiting(&self) -> Option<Duration> {
        self.waiting_since.map(|since| since.elapsed())
    }

    /// Whether the driver has ended, as by a panic on its thread. Nothing repairs the tables then.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// When a commit last succeeded. Before the first, the rules are an earlier run's or none.
    pub fn last_commit(&self) -> Option<SystemTime> {
        self.last_commit
    }

    /// How many commits have succeeded, also those that had nothing to write.
    pub fn commits(&self) -> u64 {
        self.commits
    }

    /// How many commits have failed.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// How many commits [undid another program's edit](Report::repaired).
    pub fn repairs(&self) -> u64 {
        self.repairs
    }
}

/// The Services that have a route with a pool for outside clients, by short id. The count is missing
/// while one is only adopted.
#[derive(Debug, Default)]
pub(super) struct LocalEndpoints(HashMap<(Arc<str>, IpVersion), Option<usize>>);

impl LocalEndpoints {
    pub fn get(&self, id: &str, version: IpVersion) -> Option<usize> {
        *self.0.get(&(Service::short_id(id).into(), version))?
    }

    pub fn follow(&mut self, report: &Report, dataplane: &Dataplane) {
        let key = |route: &Route| {
            route.outside_endpoints()?;
            Some((route.service().into(), route.destination().version()))
        };
        // An invalid Service keeps its routes, and so its count.
        if report.was_full() {
            let keys = dataplane.routes().filter_map(key);
            self.0 = HashMap::from_iter(keys.map(|key| {
                let count = self.0.get(&key).copied().flatten();
                (key, count)
            }));
        } else {
            for change in report.changes() {
                let after = Vec::from_iter(change.after().iter().filter_map(key));
                let before = change.before().iter().filter_map(key);
                for gone in before.filter(|key| !after.contains(key)) {
                    self.0.remove(&gone);
                }
                after
                    .into_iter()
                    .for_each(|key| _ = self.0.entry(key).or_default());
            }
        }
        for (id, version, count) in report.local_endpoints() {
            if let Some(known) = self.0.get_mut(&(Service::short_id(id).into(), version)) {
                *known = Some(count);
            }
        }
    }
}
