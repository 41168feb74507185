//! Lists one kind, watches it from there, and starts over when it must.

use std::collections::HashSet;
use std::mem::replace;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::FutureExt;
use kube::core::params::{ListParams, VersionMatch, WatchParams};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tower::BoxError;
use tracing::{debug, info, warn};

use super::client::{Client, describe};
use super::stream::{Change, Item, Sink, Status, Stream};
use crate::cluster::Cluster;
use crate::object::{Kind, Object};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Jitter makes each pause up to twice as long, so that nodes do not all return at once after an outage.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(LONGEST_PAUSE.as_secs() / 2))
    .with_jitter()
    .without_max_times();
/// A watch that lasted this long starts the pauses over, even if it ended in an error.
const STEADY: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than any watch that we ask for.
const BODY_TIMEOUT: Duration = Duration::from_secs(320);
/// The resource version that lets the server answer from its cache, as it does kube-proxy's first lists.
const ANY_VERSION: &str = "0";

type Ids = HashSet<Box<str>, foldhash::fast::RandomState>;

/// What a [`Follower`] tells the watcher.
pub(super) enum Event {
    Put(Object),
    Delete(Kind, Box<str>),
    /// A list is complete, and had these objects.
    Listed(Kind, Ids),
    /// The server does not offer the kind, and we can do without.
    Unavailable(Kind),
}

pub(super) struct Follower {
    kind: Kind,
    client: Client,
    resource: kube::core::Request,
    selectors: ListParams,
    events: mpsc::Sender<Event>,
    /// The newest that we have seen. Empty makes the next list ask for the server's newest.
    resource_version: String,
    must_list: bool,
    listed: Ids,
}

impl Follower {
    pub fn new(kind: Kind, cluster: &Cluster, client: Client, events: mpsc::Sender<Event>) -> Self {
        let resource = kube::core::Request::new(match kind {
            Kind::Node => "/api/v1/nodes",
            Kind::ServiceCidr => "/apis/networking.k8s.io/v1/servicecidrs",
            Kind::Service => "/api/v1/services",
            Kind::EndpointSlice => "/apis/discovery.k8s.io/v1/endpointslices",
        });
        let selectors = ListParams {
            label_selector: Some(cluster.label_selector(kind)).filter(|labels| !labels.is_empty()),
            field_selector: (kind == Kind::Node)
                .then(|| format!("metadata.name={}", cluster.node_name())),
            ..ListParams::default()
        };
        Self {
            kind,
            client,
            resource,
            selectors,
            events,
            resource_version: ANY_VERSION.into(),
            must_list: true,
            listed: Ids::default(),
        }
    }

    /// Never returns, whatever fails or panics.
    pub async fn run(mut self) {
        let (kind, mut pauses) = (self.kind, PAUSES.build());
        let (mut unavailable, mut expired) = (false, false);
        loop {
            let start = Instant::now();
            let result = AssertUnwindSafe(self.follow()).catch_unwind().await;
            let result = result.unwrap_or_else(|_| {
                // Our resource version may be past an event that was never delivered.
                self.must_list = true;
                Err("the task panicked".into())
            });
            let steady = !self.must_list && start.elapsed() > STEADY;
            if steady {
                (pauses, expired) = (PAUSES.build(), false);
            }
            let mut wait = pauses.next().unwrap_or(LONGEST_PAUSE);
            if let Err(error) = result {
                let status = error.downcast_ref::<Status>();
                match status.map(|status| status.code) {
                    // Permissions are checked first, so an unknown kind can give 403 too.
                    Some(403 | 404) if kind == Kind::ServiceCidr => {
                        if !replace(&mut unavailable, true) {
                            warn!("going on without ServiceCIDRs until there are any: {error}");
                        }
                        self.send(Event::Unavailable(kind)).await;
                    }
                    // Our resource version is too old (410), or newer than the server's (504).
                    Some(410 | 504) => {
                        info!("listing {kind} objects again: {error}");
                        // This is the usual first answer after an outage, so do not wait long.
                        if !replace(&mut expired, true) {
                            wait = PAUSES.build().next().unwrap_or(wait);
                        }
                        if replace(&mut self.must_list, true) {
                            self.resource_version.clear();
                        }
                    }
                    _ => {
                        let cause = describe(&*error);
                        warn!("cannot follow {kind} objects, and will try again: {cause}");
                        // A new watch would be sent the same malformed event. A list gets past it.
                        self.must_list |= error.is::<serde_json::Error>();
                    }
                }
                let asked = status.map_or(0, |status| status.details.retry_after_seconds);
                let asked = Duration::from_secs(asked).min(LONGEST_PAUSE);
                wait = wait.max(asked.mul_f32(1.0 + fastrand::f32()));
            } else if steady {
                // The server ends every watch after the time that we asked for.
                wait = Duration::ZERO;
            }
            sleep(wait).await;
            self.client.renew().await;
        }
    }

    async fn follow(&mut self) -> Result<(), BoxError> {
        let late = |_| "the answer did not end in time";
        if self.must_list {
            let listed = timeout(BODY_TIMEOUT, self.list()).await;
            listed.map_err(late)??;
            self.must_list = false;
        }
        let watched = timeout(BODY_TIMEOUT, self.watch()).await;
        watched.map_err(late)?
    }

    async fn list(&mut self) -> Result<(), BoxError> {
        let mut page = self.selectors.clone().limit(500);
        // With a limit, kube leaves out resource version 0, and the list would bypass the server's cache.
        page.limit.take_if(|_| self.resource_version == ANY_VERSION);
        if !self.resource_version.is_empty() {
            page = page
                .at(&self.resource_version)
                .matching(VersionMatch::NotOlderThan);
        }
        self.listed.clear();
        loop {
            let mut stream = get(&self.client, self.resource.list(&page)?).await?;
            let metadata = stream.list(self.kind, self).await?;
            let Some(token) = metadata.r#continue.filter(|token| !token.is_empty()) else {
                self.resource_version = metadata.resource_version;
                break;
            };
            page = self.selectors.clone().limit(500).continue_token(&token);
        }
        let listed = std::mem::take(&mut self.listed);
        debug!(objects = listed.len(), "listed {} objects", self.kind);
        self.send(Event::Listed(self.kind, listed)).await;
        Ok(())
    }

    async fn watch(&mut self) -> Result<(), BoxError> {
        let params = WatchParams {
            label_selector: self.selectors.label_selector.clone(),
            field_selector: self.selectors.field_selector.clone(),
            timeout: Some(fastrand::u32(200..290)),
            ..WatchParams::default()
        };
        let mut stream = get(
            &self.client,
            self.resource.watch(&params, &self.resource_version)?,
        )
        .await?;
        while let Some((change, item)) = stream.event(self.kind).await? {
            if !item.resource_version().is_empty() {
                self.resource_version = item.resource_version().into();
            }
            match change {
                Change::Put => self.put(item).await,
                Change::Delete => self.send(Event::Delete(self.kind, item.id().into())).await,
                Change::Bookmark => {}
            }
        }
        Ok(())
    }

    async fn put(&self, item: Item) {
        match item {
            Item::Whole(object) => self.send(Event::Put(object)).await,
            Item::Damaged { id, cause, .. } => {
                let kind = self.kind;
                warn!("{kind} {id:?} cannot be decoded, and stays as it was: {cause}");
            }
        }
    }

    async fn send(&self, event: Event) {
        // This fails only once the watcher is dropped, which aborts this task too.
        _ = self.events.send(event).await;
    }
}

impl Sink for Follower {
    async fn take(&mut self, item: Item) {
        self.listed.insert(item.id().into());
        self.put(item).await;
    }
}

async fn get(client: &Client, request: http::Request<Vec<u8>>) -> Result<Stream, BoxError> {
    let response = timeout(ANSWER_TIMEOUT, client.send(request)).await;
    let response = response.map_err(|_| "the server did not answer in time")??;
    let code = response.status();
    let mut stream = Stream::new(response.into_body());
    if code.is_success() {
        return Ok(stream);
    }
    // A proxy in front of the server may send a body that is no Status.
    let mut status: Status = stream.value().await.unwrap_or_default();
    status.code = code.as_u16();
    Err(status.into())
}
