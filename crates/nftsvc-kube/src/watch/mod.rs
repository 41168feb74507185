//! Keeps a [`Cluster`] in step with the API server. It needs a [feature](#features), and a tokio
//! runtime with I/O and time enabled.
//!
//! ```no_run
//! use nftsvc::{Config, Dataplane};
//! use nftsvc_kube::watch::{ApiServer, Watcher};
//! use nftsvc_kube::{Cluster, ProxyConfig};
//!
//! # async fn proxy() -> Result<(), Box<dyn std::error::Error>> {
//! let mut cluster = Cluster::new("node-a", ProxyConfig::default(), Config::new());
//! let mut dataplane = Dataplane::open(cluster.config())?;
//! let mut watcher = Watcher::start(ApiServer::in_cluster(), &cluster).await?;
//! watcher.update(&mut cluster).await;
//! dataplane.replace_all(cluster.services()); // removes what an earlier run left
//! loop {
//!     if cluster.take_config_changed() {
//!         dataplane.set_config(cluster.config())?;
//!     }
//!     for id in cluster.take_changed() {
//!         match cluster.service(&id) {
//!             Some(service) => dataplane.upsert(service),
//!             None => dataplane.remove(&id),
//!         }
//!     }
//!     dataplane.commit()?.into_flow_cleanup().run()?; // blocks
//!     watcher.update(&mut cluster).await;
//! }
//! # }
//! ```
//!
//! # Features
//!
//! The client is the `kube` crate, which builds only with exactly one version feature of
//! `k8s-openapi`. No type of either is in this API, so any version will do.
//!
//! - `watch-standalone` chooses one. Use it unless your program has `k8s-openapi` too.
//! - `watch` leaves the choice to you. Use it if the build says that two versions are enabled.

mod client;
mod follow;
mod stream;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::object::Kind;
pub use client::{ApiServer, ConnectError, Request};
use follow::{Event, Follower};

/// How long `update` goes on collecting events that keep arriving, before it returns.
const LONGEST_GATHERING: Duration = Duration::from_millis(10);

/// Lists and watches our Node, the ServiceCIDRs, the Services and the EndpointSlices.
///
/// It outlasts outages, expired resource versions, new credentials, a cluster without ServiceCIDRs,
/// objects that cannot be decoded and a panic in a watch, and logs them through `tracing`. None of
/// them takes anything out of the [`Cluster`]. Dropping it ends the watches.
#[derive(Debug)]
pub struct Watcher {
    events: mpsc::Receiver<Event>,
    unlisted: Vec<Kind>,
    update: Option<Update>,
    _followers: JoinSet<()>,
}

/// What [`Watcher::update`] did.
#[derive(Clone, Debug, Default)]
pub struct Update {
    changes: [usize; Kind::ALL.len()],
}

impl Update {
    /// How many events of this kind changed the cluster.
    pub fn changes(&self, kind: Kind) -> usize {
        self.changes.get(kind as usize).copied().unwrap_or(0)
    }
}

impl Watcher {
    /// Starts a task for each kind on the current runtime.
    ///
    /// # Errors
    ///
    /// If the URL, kubeconfig or service account is unusable. A server that is down is no error: it
    /// is tried again for ever.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub async fn start(server: ApiServer, cluster: &Cluster) -> Result<Self, ConnectError> {
        let client = server.connect().await?;
        let (sender, events) = mpsc::channel(256);
        let mut followers = JoinSet::new();
        for kind in Kind::ALL {
            let follower = Follower::new(kind, cluster, client.clone(), sender.clone());
            followers.spawn(follower.run());
        }
        Ok(Self {
            events,
            unlisted: Kind::ALL.into(),
            update: None,
            _followers: followers,
        })
    }

    /// Waits for a change, and puts it into `cluster` with all others that have arrived.
    ///
    /// The first call returns only when every first list is complete, so what is built after any
    /// call is a whole cluster. It is cancel safe. The cluster's
    /// [notices](Cluster::take_notices) are taken, and logged.
    pub async fn update(&mut self, cluster: &mut Cluster) -> Update {
        while self.update.is_none() || !self.unlisted.is_empty() {
            match self.events.recv().await {
                Some(event) => self.apply(event, cluster),
                None => {
                    tracing::error!(
                        "the cluster is no longer followed: the watches' runtime is gone"
                    );
                    std::future::pending().await
                }
            }
        }
        let start = Instant::now();
        while start.elapsed() < LONGEST_GATHERING {
            // The connections hand over one event at a time, so give them a turn.
            tokio::task::yield_now().await;
            if self.events.is_empty() {
                break;
            }
            for _ in 0..self.events.len() {
                if let Ok(event) = self.events.try_recv() {
                    self.apply(event, cluster);
                }
            }
        }
        self.update.take().unwrap_or_default()
    }

    fn apply(&mut self, event: Event, cluster: &mut Cluster) {
        let (kind, changed) = match event {
            Event::Put(object) => (object.kind(), cluster.put(object)),
            Event::Delete(kind, id) => (kind, cluster.delete(kind, &id)),
            Event::Listed(kind, ids) => {
                self.end_list(kind);
                (kind, cluster.retain(kind, |id| ids.contains(id)))
            }
            Event::Unavailable(kind) => return self.end_list(kind),
        };
        if changed {
            self.update.get_or_insert_default().changes[kind as usize] += 1;
        }
        for notice in cluster.take_notices() {
            tracing::warn!("{notice}");
        }
    }

    fn end_list(&mut self, kind: Kind) {
        if self.unlisted.extract_if(.., |other| *other == kind).count() > 0 {
            self.update.get_or_insert_default();
        }
    }
}
