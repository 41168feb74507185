//! Lists one kind, watches it from there, and starts over when it must.
//!
//! A list is what costs the server, so we list only where client-go's reflector would too.

use std::collections::HashSet;
use std::mem::take;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, info, warn};

use super::answer::{Change, Item, Malformed, Sink, Status, retry_after};
use super::client::{Client, Unreachable};
use super::error::{BoxError, Result, describe};
use super::history::History;
use super::pauses::Pauses;
use super::query::{ANY_VERSION, Query};
use crate::object::{Kind, Object};

/// In seconds. client-go asks for 300 to 600.
const WATCH_LENGTH: std::ops::Range<u64> = 600..900;
/// How far from the length that we asked for the server may end a watch.
const WATCH_LEEWAY: Duration = Duration::from_secs(30);
/// A watch that ends sooner counts as a failure, so that a broken server is not asked in a loop.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A server that has restarted refuses an old version at once. A longer silence makes us doubt it.
const SILENCE_AFTER_A_BREAK: Duration = Duration::from_secs(2);
/// So does a silence that has outlasted two bookmarks, which come every minute.
const USUAL_SILENCE: Duration = Duration::from_secs(150);
const LIST_TIMEOUT: Duration = Duration::from_mins(5);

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

#[derive(Clone, Copy, PartialEq)]
enum Step {
    ListCached,
    /// The cache cannot serve our version.
    ListNewest,
    Watch,
    /// The last watch ended early, at this time, so the next may reach another server.
    Resume(Instant),
}

pub(super) struct Follower {
    kind: Kind,
    query: Query,
    client: Client,
    history: Arc<History>,
    events: mpsc::Sender<Event>,
    step: Step,
    /// The last that we have seen.
    resource_version: String,
    listed: Ids,
    pauses: Pauses,
    /// While the server does not offer the kind.
    absence: Option<Pauses>,
}

impl Follower {
    pub fn new(
        kind: Kind,
        query: Query,
        client: Client,
        history: Arc<History>,
        events: mpsc::Sender<Event>,
    ) -> Self {
        Self {
            kind,
            query,
            client,
            history,
            events,
            step: Step::ListCached,
            resource_version: ANY_VERSION.into(),
            listed: Ids::default(),
            pauses: Pauses::of_requests(),
            absence: None,
        }
    }

    /// Never returns, whatever fails or panics.
    pub async fn run(mut self) {
        let mut restores = self.history.restores();
        loop {
            let next_try = tokio::select! {
                biased;
                _ = restores.changed() => {
                    (self.step, self.resource_version) = (Step::ListNewest, ANY_VERSION.into());
                    self.pauses.next_try(Duration::ZERO)
                }
                next_try = self.take_step() => next_try,
            };
            // A timer would cost a start a millisecond for each step.
            if next_try > Instant::now() {
                sleep_until(next_try).await;
            }
        }
    }

    /// Returns the time for the next one.
    async fn take_step(&mut self) -> Instant {
        let step = async {
            match self.step {
                Step::ListCached | Step::ListNewest => {
                    let listed = timeout(LIST_TIMEOUT, self.list()).await;
                    listed.map_err(|_| "the list did not end in time")?
                }
                Step::Watch | Step::Resume(_) => self.watch().await,
            }
        };
        let result = AssertUnwindSafe(step).catch_unwind().await;
        let result = result.unwrap_or_else(|_| {
            // Our resource version may be past an event that was never delivered.
            self.step = Step::ListCached;
            Err("the task panicked".into())
        });
        match result {
            Ok(()) => Instant::now(),
            Err(error) => self.recover(error).await,
        }
    }

    async fn recover(&mut self, error: BoxError) -> Instant {
        let (kind, asked) = (self.kind, retry_after(&error));
        let was_watching = matches!(self.step, Step::Watch | Step::Resume(_));
        match error.downcast_ref::<Status>() {
            // Permissions are checked first, so an unknown kind can give 403 too.
            Some(status) if matches!(status.code, 403 | 404) && kind == Kind::ServiceCidr => {
                self.send(Event::Unavailable(kind)).await;
                let absence = self.absence.get_or_insert_with(|| {
                    warn!("going on without ServiceCIDRs until there are any: {error}");
                    Pauses::of_absent_kind()
                });
                return absence.next_try(asked);
            }
            Some(status) if status.code == 400 && self.query.simplify() => return Instant::now(),
            Some(status) if status.refuses_version() => {
                info!("listing {kind} objects again: {error}");
                self.step = match was_watching {
                    true => Step::ListCached,
                    false => Step::ListNewest,
                };
            }
            _ => {
                let cause = describe(&*error);
                warn!("cannot follow {kind} objects, and will try again: {cause}");
                // The client makes the pauses between attempts to connect, for all kinds at once.
                if error.is::<Unreachable>() {
                    return Instant::now();
                }
                // A new watch would be sent the same event. A list gets past it.
                if was_watching && error.is::<Malformed>() {
                    self.step = Step::ListCached;
                }
            }
        }
        self.pauses.next_try(asked)
    }

    async fn list(&mut self) -> Result<()> {
        let mut path = match self.step {
            Step::ListNewest => self.query.newest(),
            _ => self.query.cached(&self.resource_version),
        };
        self.listed.clear();
        let version = loop {
            let answer = self.client.get(&path).await?;
            let page = answer.list(self.kind, self).await?;
            match page.r#continue.filter(|token| !token.is_empty()) {
                Some(token) => path = self.query.next_page(&token),
                None => break page.resource_version,
            }
        };
        let listed = take(&mut self.listed);
        debug!(objects = listed.len(), "listed {} objects", self.kind);
        self.advance(&version);
        self.send(Event::Listed(self.kind, listed)).await;
        (self.step, self.absence) = (Step::Watch, None);
        Ok(())
    }

    async fn watch(&mut self) -> Result<()> {
        let mut broken = match self.step {
            Step::Resume(time) => Some(time),
            _ => None,
        };
        let length = Duration::from_secs(fastrand::u64(WATCH_LENGTH));
        let path = self.query.watch(&self.resource_version, length);
        let mut answer = self.client.get(&path).await?;
        let start = Instant::now();
        self.absence = None;
        let events = async {
            loop {
                let (since, patience) = match broken.take() {
                    Some(time) => (time, SILENCE_AFTER_A_BREAK),
                    None => (Instant::now(), USUAL_SILENCE),
                };
                let mut next = pin!(answer.event(self.kind));
                let event = match timeout(patience, &mut next).await {
                    Ok(event) => event,
                    Err(_) => {
                        self.history.doubt(since);
                        next.await
                    }
                };
                match event? {
                    Some((change, item)) => self.apply(change, item).await,
                    None => return Ok(()),
                }
            }
        };
        let ended: Result<()> = (timeout(length + WATCH_LEEWAY, events).await)
            .unwrap_or_else(|_| Err("the watch did not end in time".into()));
        let lasted = start.elapsed();
        self.step = Step::Resume(Instant::now());
        match ended {
            Ok(()) if lasted < SHORTEST_WATCH => return Err("the watch ended at once".into()),
            Ok(()) if lasted + WATCH_LEEWAY > length => self.step = Step::Watch,
            Ok(()) => {}
            // As in client-go, a connection that breaks is no reason to pause.
            Err(error) if lasted >= SHORTEST_WATCH && error.is::<hyper::Error>() => {
                let cause = describe(&*error);
                info!("the watch of {} objects broke: {cause}", self.kind);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn apply(&mut self, change: Change, item: Item) {
        self.advance(item.resource_version());
        match change {
            Change::Put => self.put(item).await,
            Change::Delete => self.send(Event::Delete(self.kind, item.id().into())).await,
            Change::Bookmark => {}
        }
    }

    fn advance(&mut self, version: &str) {
        self.client.heard(self.kind);
        if !version.is_empty() {
            self.history.advance(&self.resource_version, version);
            version.clone_into(&mut self.resource_version);
        }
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
