//! From changes of the cluster to the driver, and from its commits to all that tells of them.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nftsvc::driver::{Driver, Hooks};
use nftsvc::{Dataplane, Report};
use nftsvc_kube::watch::{Update, Watcher};
use nftsvc_kube::{Cluster, Notice};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, timeout};

use super::examiner::Examiner;
use super::health::lock;
use super::{Shared, tell};
use crate::options::failure_with_remedy;
use crate::output::Outcome;

/// How long the first commit waits for a Node that it needs. A kubelet may still be registering it.
const NODE_PATIENCE: Duration = Duration::from_secs(30);
/// How often, meanwhile, the whole cluster is searched for what needs it.
const NODE_SEARCH: Duration = Duration::from_secs(1);

/// Takes the driver's turns between the watcher's updates, on one thread.
pub struct Syncer {
    driver: Driver,
    turns: AsyncFd<OwnedFd>,
    watcher: Watcher,
    proxy: Proxy,
}

struct Proxy {
    cluster: Cluster,
    shared: Arc<Shared>,
    doubts: Vec<Notice>,
    /// The Services that were given to the dataplane since its last commit.
    staged: Vec<Arc<str>>,
    has_committed: bool,
    examiner: Examiner,
}

impl Syncer {
    /// Returns only if the first commit can never succeed.
    pub async fn run(
        driver: Driver,
        watcher: Watcher,
        cluster: Cluster,
        shared: Arc<Shared>,
        strict: bool,
    ) -> Result<Outcome> {
        let mut this = Self {
            turns: readable(driver.descriptor())?,
            driver,
            watcher,
            proxy: Proxy {
                examiner: Examiner::new(shared.clone()),
                cluster,
                shared,
                doubts: Vec::new(),
                staged: Vec::new(),
                has_committed: false,
            },
        };
        this.next_update().await?;
        this.wait_for_node(strict).await?;
        this.proxy.doubts = this.proxy.cluster.doubts();
        tell(&this.proxy.doubts, strict)?;
        loop {
            let Proxy {
                cluster, shared, ..
            } = &this.proxy;
            shared.health.set_eligible(cluster.node_eligible());
            this.driver.ask_for_commit();
            this.next_update().await?;
        }
    }

    /// Before the first commit too, the driver keeps the lease of an earlier run's rules.
    async fn next_update(&mut self) -> Result<()> {
        loop {
            let turn = self.driver.turn(&mut self.proxy);
            if turn.map_err(failure_with_remedy)?.is_break() {
                std::process::exit(0);
            }
            tokio::select! {
                update = self.watcher.update(&mut self.proxy.cluster) => {
                    self.proxy.shared.metrics.queued(&update);
                    return Ok(());
                }
                due = self.turns.readable() => due?.clear_ready(),
            }
        }
    }

    async fn wait_for_node(&mut self, strict: bool) -> Result<()> {
        let cluster = &self.proxy.cluster;
        let Some(notice) = cluster.missing_node() else {
            if !cluster.has_node() {
                // No Service needs it yet, but the first with a node port would be broken in silence.
                let name = cluster.node_name();
                tracing::warn!("there is no Node {name:?} yet; is --hostname-override right?");
            }
            return Ok(());
        };
        // Without the Node, we would replace working rules by worse ones.
        let keeps_rules = !strict && self.driver.dataplane().routes().next().is_some();
        let doing = match keeps_rules {
            true => "The rules stay as they are until it comes".into(),
            false => format!("Waiting {NODE_PATIENCE:?} for it"),
        };
        tracing::error!("{notice}. {doing}; is --hostname-override right?");
        let start = Instant::now();
        while keeps_rules || start.elapsed() < NODE_PATIENCE {
            let mut has_changed = false;
            let arrival = async {
                while !self.proxy.cluster.has_node() {
                    self.next_update().await?;
                    has_changed = true;
                }
                anyhow::Ok(())
            };
            timeout(NODE_SEARCH, arrival).await.unwrap_or(Ok(()))?;
            if has_changed && self.proxy.cluster.missing_node().is_none() {
                return Ok(());
            }
        }
        anyhow::ensure!(!strict, "--strict refuses to go on without the Node");
        self.proxy.shared.health.go_on_without_node();
        Ok(())
    }
}

impl Hooks for Proxy {
    fn stage(&mut self, dataplane: &mut Dataplane) {
        if self.cluster.take_config_changed() {
            if let Err(error) = dataplane.set_config(self.cluster.config()) {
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
            dataplane.replace_all(self.cluster.services());
        } else {
            for id in &changed {
                match self.cluster.service(id) {
                    Some(service) => dataplane.upsert(service),
                    None => dataplane.remove(id),
                }
            }
        }
        self.staged.extend(changed);
    }

    /// Everything that can wait until packets have their new rules.
    fn committed(&mut self, report: &Report, dataplane: &Dataplane, took: Duration) {
        let (shared, cluster) = (&self.shared, &mut self.cluster);
        let first = !std::mem::replace(&mut self.has_committed, true);
        if first {
            lock(&shared.served).clone_from(dataplane.config());
        }
        (shared.metrics).synced(report, took, cluster.take_trigger_times());
        shared.metrics.count_unserved(report, dataplane);
        (shared.checks).update(cluster, std::mem::take(&mut self.staged), dataplane);
        if shared.health.becomes_ready(cluster.has_node()) {
            shared.ready_file.make();
        }
        if first {
            let changed = report.changes().len();
            tracing::info!(changed, ?took, "the rules are in place");
        }
        self.examiner.committed(report, cluster, dataplane);
        // Without the Node our rules may be worse than those that they would replace.
        if shared.switch_over.is_waiting()
            && (cluster.has_node() || (first && cluster.missing_node().is_none()))
        {
            shared.switch_over.begin(shared);
        }
    }

    fn failed(&mut self, _: &nftsvc::Error) {
        // However long this lasts, the list must not outgrow the cluster.
        self.staged.sort_unstable();
        self.staged.dedup();
        self.shared.metrics.queued(&Update::default());
        self.shared.metrics.failed_to_sync();
    }
}

fn readable(descriptor: BorrowedFd<'_>) -> std::io::Result<AsyncFd<OwnedFd>> {
    let own = descriptor.try_clone_to_owned()?;
    #[expect(unsafe_code, reason = "tokio has no safe way to register a descriptor")]
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner has it.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}
