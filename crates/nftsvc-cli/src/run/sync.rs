//! From changes of the cluster to commits.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nftsvc::{Dataplane, ErrorKind, FlowCleanup, Report};
use nftsvc_kube::watch::{Update, Watcher};
use nftsvc_kube::{Cluster, Notice, ProxyConfig};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep_until;

use super::examiner::Examiner;
use super::health::lock;
use super::pace::{Backoff, Pace};
use super::{Shared, process, tell};
use crate::options::with_remedy;
use crate::output::Outcome;
use crate::socket_lb::Writer;

/// How long the first commit waits for a Node that it needs. A kubelet may still be registering it.
const NODE_PATIENCE: Duration = Duration::from_secs(30);

pub struct Syncer {
    cluster: Cluster,
    dataplane: Dataplane,
    writer: Writer,
    shared: Arc<Shared>,
    flows: mpsc::Sender<FlowCleanup>,
    strict: bool,
    doubts: Vec<Notice>,
    /// The Services that were given to the dataplane since its last commit.
    staged: Vec<Arc<str>>,
    has_committed: bool,
    /// We have gone on without a Node that the rules need, and a rollout must not follow us.
    lacks_node: bool,
    renewal: Option<Instant>,
    examiner: Examiner,

    /// The cluster has changed, or a commit has failed.
    pending: bool,
    /// Somebody else has changed the namespace's ruleset, or its addresses.
    suspect: bool,
    pace: Pace,
    failures: Backoff,
    repairs: Backoff,
    sync_period: Duration,
}

impl Syncer {
    pub fn new(
        cluster: Cluster,
        dataplane: Dataplane,
        writer: Writer,
        config: &ProxyConfig,
        strict: bool,
        shared: Arc<Shared>,
    ) -> Result<Self> {
        // A period of centuries is valid, and must not overflow the clock.
        let (now, sync_period) = (
            Instant::now(),
            config.sync_period.min(Duration::from_hours(24)),
        );
        let longest_pause = sync_period.min(Duration::from_secs(10));
        Ok(Self {
            renewal: dataplane.config().get_lease().map(|_| now),
            lacks_node: false,
            examiner: Examiner::new(shared.clone()),
            cluster,
            dataplane,
            writer,
            flows: clean_flows(shared.clone())?,
            shared,
            strict,
            doubts: Vec::new(),
            staged: Vec::new(),
            has_committed: false,
            pending: false,
            suspect: false,
            pace: Pace::new(config.min_sync_period, now),
            failures: Backoff::new(longest_pause, now),
            repairs: Backoff::new(longest_pause, now),
            sync_period,
        })
    }

    /// Returns only if the first commit can never succeed.
    pub async fn run(mut self, mut watcher: Watcher) -> Result<Outcome> {
        let ruleset = readable(self.dataplane.descriptor().context("self-repair is off")?)?;
        let mut addresses = self.writer.descriptor().map(readable).transpose()?;
        self.wait_for_cluster(&mut watcher).await?;

        let mut refresh = Instant::now() + self.sync_period;
        let mut timer = std::pin::pin!(sleep_until(refresh.into()));
        loop {
            let now = Instant::now();
            if now >= refresh {
                // It writes nothing, but dashboards expect it, and it takes up unfinished work.
                refresh = now + self.sync_period;
                self.pending = true;
                self.shared.checks.rebind();
            }
            self.renew_lease_if_due();
            if self.due().is_some_and(|due| due <= now) {
                self.sync(now)?;
            }
            let due = self.due().into_iter().chain(self.renewal);
            let wake = due.fold(refresh, Instant::min).into();
            if timer.deadline() != wake {
                timer.as_mut().reset(wake);
            }
            tokio::select! {
                update = watcher.update(&mut self.cluster) => self.queue(&update),
                heard = event(Some(&ruleset)), if !self.suspect => self.suspect = heard?,
                heard = event(addresses.as_ref()), if !self.suspect => self.suspect = heard?,
                () = self.writer.takes_over() => {
                    addresses = self.writer.descriptor().map(readable).transpose()?;
                    self.pending = true;
                }
                () = &mut timer => {}
            }
        }
    }

    async fn wait_for_cluster(&mut self, watcher: &mut Watcher) -> Result<()> {
        self.next_update(watcher).await;
        if let Some(notice) = self.cluster.missing_node() {
            // Without the Node, we would replace working rules by worse ones.
            let (patience, doing) = match self.dataplane.routes().next() {
                Some(_) if !self.strict => (
                    Duration::MAX,
                    "The rules stay as they are until it comes".into(),
                ),
                _ => (NODE_PATIENCE, format!("Waiting {NODE_PATIENCE:?} for it")),
            };
            tracing::error!("{notice}. {doing}; is --hostname-override right?");
            let arrival = async {
                while self.cluster.missing_node().is_some() {
                    self.next_update(watcher).await;
                }
            };
            let arrived = tokio::time::timeout(patience, arrival).await;
            self.lacks_node = arrived.is_err();
            anyhow::ensure!(
                arrived.is_ok() || !self.strict,
                "--strict refuses to go on without the Node"
            );
        } else if !self.cluster.has_node() {
            // No Service needs it yet, but the first with a node port would be broken in silence.
            let name = self.cluster.node_name();
            tracing::warn!("there is no Node {name:?} yet; is --hostname-override right?");
        }
        self.doubts = self.cluster.doubts();
        self.queue(&Update::default());
        tell(&self.doubts, self.strict)
    }

    /// Keeps the rules of an earlier run in their place while we wait for the API server.
    async fn next_update(&mut self, watcher: &mut Watcher) {
        loop {
            self.renew_lease_if_due();
            let renewal = sleep_until(self.renewal.unwrap_or_else(Instant::now).into());
            tokio::select! {
                update = watcher.update(&mut self.cluster) => return self.shared.metrics.queued(&update),
                () = renewal, if self.renewal.is_some() => {}
            }
        }
    }

    fn renew_lease_if_due(&mut self) {
        if self.renewal.is_some_and(|due| due <= Instant::now()) {
            // Two renewals in a row can fail before the lease lapses.
            let lease = self.dataplane.config().get_lease();
            self.renewal = lease.map(|lease| Instant::now() + lease / 4);
            if let Err(error) = self.writer.renew_lease(&mut self.dataplane) {
                tracing::error!("cannot renew the lease: {:#}", anyhow::Error::from(error));
            }
        }
    }

    fn queue(&mut self, update: &Update) {
        self.pending = true;
        self.shared.health.queued(self.cluster.node_eligible());
        self.shared.metrics.queued(update);
    }

    fn due(&self) -> Option<Instant> {
        let change = self.pending.then(|| self.pace.ready());
        let repair = self.suspect.then(|| self.repairs.ready());
        Some(
            change
                .into_iter()
                .chain(repair)
                .min()?
                .max(self.failures.ready()),
        )
    }

    fn sync(&mut self, start: Instant) -> Result<()> {
        self.suspect &= start < self.repairs.ready();
        match self.write() {
            Ok(Some(report)) => {
                self.pending = false;
                self.pace.committed(start, Instant::now());
                self.finish(report, start);
            }
            Ok(None) => {}
            Err(error) if !self.has_committed && is_lasting(error.kind()) => {
                return Err(with_remedy(error));
            }
            Err(error) => {
                tracing::error!(
                    "cannot commit, and will try again: {:#}",
                    anyhow::Error::from(error)
                );
                // However long this lasts, the list must not outgrow the cluster.
                self.staged.sort_unstable();
                self.staged.dedup();
                self.queue(&Update::default());
                self.failures.troubled(Instant::now());
                self.shared.metrics.failed_to_sync();
            }
        }
        Ok(())
    }

    /// The only place that writes our tables.
    fn write(&mut self) -> Result<Option<Report>, nftsvc::Error> {
        if !self.pending {
            return self.writer.repair(&mut self.dataplane);
        }
        self.stage();
        self.writer.commit(&mut self.dataplane).map(Some)
    }

    fn stage(&mut self) {
        if self.cluster.take_config_changed() {
            if let Err(error) = self.dataplane.set_config(self.cluster.config()) {
                tracing::error!("keeping the settings that are in use: {error}");
            }
            let told = std::mem::replace(&mut self.doubts, self.cluster.doubts());
            for doubt in self.doubts.iter().filter(|doubt| !told.contains(doubt)) {
                tracing::warn!("{doubt}");
            }
        }
        let changed = self.cluster.take_changed();
        if !self.has_committed {
            // This makes the table ours, so the dataplane removes what other writers add from now on.
            self.dataplane.replace_all(self.cluster.services());
        } else {
            for id in &changed {
                match self.cluster.service(id) {
                    Some(service) => self.dataplane.upsert(service),
                    None => self.dataplane.remove(id),
                }
            }
        }
        self.staged.extend(changed);
    }

    /// Everything that can wait until packets have their new rules.
    fn finish(&mut self, report: Report, start: Instant) {
        let Shared {
            health,
            checks,
            metrics,
            switch_over,
            served,
            ..
        } = &*self.shared;
        let first = !std::mem::replace(&mut self.has_committed, true);
        if first {
            lock(served).clone_from(self.dataplane.config());
        }
        metrics.synced(&report, start.elapsed(), self.cluster.take_trigger_times());
        metrics.count_unserved(&report, &self.dataplane);
        checks.update(
            &self.cluster,
            std::mem::take(&mut self.staged),
            &self.dataplane,
        );
        let lacked_node = self.lacks_node;
        self.lacks_node &= !self.cluster.has_node();
        health.set_lacks_node(self.lacks_node);
        health.synced();
        if (first || lacked_node) && !self.lacks_node {
            self.shared.ready_file.make();
        }
        if first {
            let (changed, took) = (report.changes().len(), start.elapsed());
            tracing::info!(changed, ?took, "the rules are in place");
        } else if report.was_full() {
            self.repairs.troubled(Instant::now());
        }
        (self.examiner).committed(&report, &self.cluster, &self.dataplane);
        if report.repaired() {
            tracing::warn!("repaired our tables, which somebody else had changed");
        }
        // Without the Node our rules may be worse than those that they would replace.
        if switch_over.is_waiting()
            && (self.cluster.has_node() || (first && self.cluster.missing_node().is_none()))
        {
            switch_over.begin(&self.shared);
        }
        let cleanup = report.into_flow_cleanup();
        if !cleanup.is_empty() {
            _ = self.flows.send(cleanup);
        }
    }
}

fn readable(descriptor: BorrowedFd<'_>) -> std::io::Result<AsyncFd<OwnedFd>> {
    let own = descriptor.try_clone_to_owned()?;
    #[expect(unsafe_code, reason = "tokio has no safe way to register a descriptor")]
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner has it.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}

/// Becomes true when there is news on the socket, and never if there is no socket.
async fn event(socket: Option<&AsyncFd<OwnedFd>>) -> std::io::Result<bool> {
    let Some(socket) = socket else {
        return std::future::pending().await;
    };
    // An overflow of the events shows as an error.
    socket
        .ready(Interest::READABLE | Interest::ERROR)
        .await?
        .clear_ready();
    Ok(true)
}

fn is_lasting(kind: ErrorKind) -> bool {
    !matches!(kind, ErrorKind::Kernel | ErrorKind::CompetingWriter)
}

/// Starts the thread that deletes stale UDP flows. Each job does the work of all before it.
fn clean_flows(shared: Arc<Shared>) -> Result<mpsc::Sender<FlowCleanup>> {
    let (sender, jobs) = mpsc::channel::<FlowCleanup>();
    process::spawn("flows", move || {
        while let Ok(job) = jobs.recv() {
            std::thread::sleep(job.pause());
            let start = Instant::now();
            match jobs.try_iter().last().unwrap_or(job).run() {
                Ok(cleaned) => shared.metrics.cleaned(&cleaned, start.elapsed()),
                Err(error) => {
                    let error = anyhow::Error::from(error);
                    tracing::error!("stale UDP flows are left until the next sync: {error:#}");
                }
            }
        }
    })?;
    Ok(sender)
}
