//! When the daemon makes the doctor's checks: at its start, at its first node port, and now and then.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nftsvc::{Change, Dataplane, FrontendKind, Report};
use nftsvc_kube::Cluster;

use super::health::lock;
use super::{Shared, process};
use crate::doctor::Subject;

/// An examination reads other programs' tables, which may be large.
const PERIOD: Duration = Duration::from_mins(10);

pub struct Examiner {
    shared: Arc<Shared>,
    due: Instant,
    has_seen_node_port: bool,
    /// The warnings of the last examination, which the next does not repeat.
    told: Arc<Mutex<HashSet<String>>>,
}

impl Examiner {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            due: Instant::now(),
            has_seen_node_port: false,
            told: Arc::default(),
        }
    }

    pub fn committed(&mut self, report: &Report, cluster: &Cluster, dataplane: &Dataplane) {
        let is_node_port = |route: &nftsvc::Route| route.kind() == FrontendKind::NodePort;
        let mut changed = report.changes().iter().flat_map(Change::after);
        if Instant::now() < self.due && (self.has_seen_node_port || !changed.any(is_node_port)) {
            return;
        }
        self.due = Instant::now() + PERIOD;
        self.has_seen_node_port |= dataplane.routes().any(is_node_port);
        let (setup, told) = (self.shared.setup.clone(), self.told.clone());
        let subject = Subject::new(setup, self.shared.served(), cluster, dataplane.routes());
        if let Err(error) = process::spawn("examination", move || subject.warn(&mut lock(&told))) {
            tracing::warn!("cannot examine this node: {error:#}");
        }
    }
}
