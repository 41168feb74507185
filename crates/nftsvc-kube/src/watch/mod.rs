//! Keeps a [`Cluster`] in step with the API server. It needs the feature `watch`, and a tokio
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

mod answer;
mod client;
mod error;
mod follow;
mod history;
mod pauses;
mod query;
mod server;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::cluster::Cluster;
use crate::object::Kind;
use client::Client;
use follow::{Event, Follower};
use history::History;
use query::Query;
pub use server::{ApiServer, ConnectError, Request};

/// How long `update` goes on collecting events that keep arriving, before it returns.
const LONGEST_GATHERING: Duration = Duration::from_millis(10);
/// How long the first update waits for ServiceCIDRs once it has all else. They only add a rule that
/// drops, but going without would take that rule out of the tables that a restart adopts.
const SERVICE_CIDR_PATIENCE: Duration = Duration::from_secs(2);

/// Lists and watches our Node, the ServiceCIDRs, the Services and the EndpointSlices.
///
/// It outlasts outages, expired resource versions, a restore of etcd, new credentials, a cluster
/// without ServiceCIDRs, objects that cannot be decoded and a panic in a watch, and logs them through
/// `tracing`. No failure takes anything out of the [`Cluster`]. Dropping it ends the watches.
#[derive(Debug)]
pub struct Watcher {
    events: mpsc::Receiver<Event>,
    unlisted: Vec<Kind>,
    /// Since when only the ServiceCIDRs have been unlisted.
    nearly_listed: Option<Instant>,
    update: Option<Update>,
    _tasks: JoinSet<()>,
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
        let (client, history) = (Client::new(server)?, Arc::new(History::new()));
        let (sender, events) = mpsc::channel(256);
        let mut tasks = JoinSet::new();
        tasks.spawn((history.clone()).guard(client.clone(), Query::of_nothing(cluster)));
        for kind in Kind::ALL {
            let (query, client) = (Query::new(kind, cluster), client.clone());
            tasks.spawn(Follower::new(kind, query, client, history.clone(), sender.clone()).run());
        }
        Ok(Self {
            events,
            unlisted: Kind::ALL.into(),
            nearly_listed: None,
            update: None,
            _tasks: tasks,
        })
    }

    /// Waits for a change, and puts it into `cluster` with all others that have arrived.
    ///
    /// The first call returns only when every first list is complete, so what is built after any
    /// call is a whole cluster. Only the ServiceCIDRs may come later, if their list fails or is slow.
    /// It is cancel safe. The cluster's [notices](Cluster::take_notices) are taken, and logged.
    pub async fn update(&mut self, cluster: &mut Cluster) -> Update {
        while self.update.is_none() || !self.unlisted.is_empty() {
            let event = if self.unlisted == [Kind::ServiceCidr] {
                let since = *self.nearly_listed.get_or_insert_with(Instant::now);
                let event = timeout_at(since + SERVICE_CIDR_PATIENCE, self.events.recv()).await;
                event.unwrap_or_else(|_| {
                    tracing::warn!("going on without ServiceCIDRs until they can be listed");
                    Some(Event::Unavailable(Kind::ServiceCidr))
                })
            } else {
                self.events.recv().await
            };
            match event {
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
