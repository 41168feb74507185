//! Notices a server whose resource versions went back, as after a restore of etcd.
//!
//! Such a server accepts a watch from a version that it has not reached, and sends nothing until it
//! does. So a follower that has reason to doubt says so here, and one request settles it for all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{Instant, sleep_until};

use super::answer::{Item, Sink, retry_after};
use super::client::Client;
use super::error::{Result, describe};
use super::pauses::Pauses;
use super::query::Query;
use crate::object::Kind;

pub(super) struct History {
    /// Of all kinds, as etcd numbers its changes in one sequence.
    highest_version: AtomicU64,
    /// The latest time at which the server may have been replaced.
    doubted: Sender<Instant>,
    restored: Sender<()>,
}

impl History {
    pub fn new() -> Self {
        Self {
            highest_version: AtomicU64::new(0),
            doubted: Sender::new(Instant::now()),
            restored: Sender::new(()),
        }
    }

    /// Notes that a kind has gone from one version to another. Those that are no numbers tell nothing.
    pub fn advance(&self, from: &str, to: &str) {
        let Ok(to) = to.parse() else { return };
        self.highest_version.fetch_max(to, Relaxed);
        if from.parse().is_ok_and(|from: u64| to < from) {
            self.doubt(Instant::now());
        }
    }

    /// Has the server's version checked, unless that was done after `since`.
    pub fn doubt(&self, since: Instant) {
        self.doubted.send_modify(|time| *time = since.max(*time));
    }

    /// Changes whenever everything must be listed afresh.
    pub fn restores(&self) -> Receiver<()> {
        self.restored.subscribe()
    }

    /// Settles doubts for ever, by listing what `query` selects.
    pub fn guard(self: Arc<Self>, client: Client, query: Query) -> impl Future<Output = ()> {
        let (mut doubts, mut checked) = (self.doubted.subscribe(), *self.doubted.borrow());
        let mut pauses = Pauses::of_requests();
        async move {
            while doubts.wait_for(|since| *since > checked).await.is_ok() {
                let start = Instant::now();
                match self.check(&client, &query).await {
                    Ok(()) => checked = start,
                    Err(error) => {
                        let cause = describe(&*error);
                        tracing::warn!("cannot check the server's resource version: {cause}");
                        sleep_until(pauses.next_try(retry_after(&error))).await;
                    }
                }
            }
        }
    }

    async fn check(&self, client: &Client, query: &Query) -> Result<()> {
        let seen = self.highest_version.load(Relaxed);
        let answer = client.get(&query.newest()).await?;
        let newest = answer.list(Kind::Node, &mut Discard).await?;
        let newest = newest.resource_version;
        if newest.parse().is_ok_and(|newest: u64| newest < seen) {
            tracing::warn!(
                "the API server's resource version went back from {seen} to {newest}, as after a \
                 restore of etcd: listing everything again"
            );
            self.highest_version.store(0, Relaxed);
            self.restored.send_replace(());
        }
        Ok(())
    }
}

struct Discard;

impl Sink for Discard {
    async fn take(&mut self, _: Item) {}
}
