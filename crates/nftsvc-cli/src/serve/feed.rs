//! `GET /v1/changes`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use http_body_util::StreamBody;
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use nftsvc::driver::Handle;
use nftsvc::{Change, Dataplane, Report, Route};
use serde::Serialize;
use tokio::sync::broadcast;

use super::reply::{self, Refusal, Response};

/// A reader that is this many commits behind is let go, so that it holds up nobody.
const BACKLOG: usize = 4096;
/// Only a write shows that a reader has gone.
const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Event {
    /// All of them: the reader starts its copy again.
    Routes(Vec<Route>),
    Changes(Vec<Change>),
}

impl Event {
    fn all(dataplane: &Dataplane) -> Arc<Self> {
        Arc::new(Self::Routes(dataplane.routes().cloned().collect()))
    }

    async fn line(self: Arc<Self>) -> Bytes {
        let is_small = matches!(&*self, Self::Changes(changes) if changes.len() <= 100);
        reply::aside(!is_small, move || reply::line(&self).into()).await
    }
}

/// The streams end when it is dropped.
pub struct Feed(broadcast::Sender<Arc<Event>>);

/// Where readers join.
pub struct Door(broadcast::WeakSender<Arc<Event>>);

impl Feed {
    pub fn new() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }

    pub fn door(&self) -> Door {
        Door(self.0.downgrade())
    }

    pub fn tell(&self, report: &Report, dataplane: &Dataplane) {
        if self.0.receiver_count() == 0 {
            return;
        }
        match report.changes() {
            _ if report.was_full() => _ = self.0.send(Event::all(dataplane)),
            [] => {}
            changes => _ = self.0.send(Arc::new(Event::Changes(changes.into()))),
        }
    }
}

impl Door {
    pub async fn follow(&self, driver: &Handle) -> Result<Response, Refusal> {
        let feed = self.0.clone();
        // On the driver's thread, so that no commit comes between the two.
        let join = move |dataplane: &_| Some((Event::all(dataplane), feed.upgrade()?.subscribe()));
        let stopping = || Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping");
        let (first, later) = driver.inspect(join).await?.ok_or_else(stopping)?;
        let later = stream::unfold(later, |mut events| async {
            let next = tokio::time::timeout(HEARTBEAT, events.recv()).await;
            let nothing = |_| Ok(Arc::new(Event::Changes(Vec::new())));
            Some((next.unwrap_or_else(nothing).ok()?, events))
        });
        let lines = stream::iter([first]).chain(later).then(Event::line);
        let body = StreamBody::new(lines.map(|line| Ok(Frame::data(line))));
        Ok(reply::with_body("application/x-ndjson", body))
    }
}
