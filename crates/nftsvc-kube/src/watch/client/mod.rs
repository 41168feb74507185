//! Sends requests to the API server, for all kinds over one connection.

mod access;
mod connections;
mod credentials;
mod dial;
mod kubeconfig;
mod plugin;
mod proxy;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, StatusCode};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::answer::{ACCEPTED, Answer};
use super::error::{Result, describe};
use super::server::{ApiServer, ConnectError, Request};
use connections::Connections;
use credentials::Credentials;
pub(super) use dial::Unreachable;

const AGENT: &str = concat!("nftsvc/", env!("CARGO_PKG_VERSION"));
/// For an answer's headers, and for all of a refusal.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Client(Arc<Shared>);

struct Shared {
    server: ApiServer,
    host: Arc<str>,
    headers: HeaderMap,
    /// Held until a request is on its way, so that the first to need a connection or a plugin's
    /// answer gets it for all.
    turn: Mutex<(Credentials, Connections)>,
}

impl Client {
    pub fn new(server: ApiServer) -> Result<Self, ConnectError> {
        let shared = Shared::new(&server).map_err(|error| server.unusable(describe(&*error)))?;
        Ok(Self(Arc::new(shared)))
    }

    /// A refusal is a [`Status`](super::answer::Status).
    pub async fn get(&self, path: &str) -> Result<Answer> {
        let mut turn = self.0.turn.lock().await;
        let (credentials, connections) = &mut *turn;
        connections.wait_after_failure().await;
        credentials.refresh().await?;
        let mut headers = self.0.headers.clone();
        headers.extend(credentials.authorization().map(|it| (AUTHORIZATION, it)));
        let start = Instant::now();
        let sent = connections.send(path, headers, credentials.tls()).await;
        let sent = sent.inspect_err(|error| {
            self.observe(start, None);
            if error.downcast_ref().is_some_and(Unreachable::is_distrust) {
                credentials.distrusted();
            }
        })?;
        drop(turn);

        let late = |_| "the server did not answer in time";
        let response: Result<_> =
            async { Ok(timeout(ANSWER_TIMEOUT, sent).await.map_err(late)??) }.await;
        let status = response.as_ref().ok().map(hyper::Response::status);
        self.observe(start, status);
        if status == Some(StatusCode::UNAUTHORIZED) {
            self.0.turn.lock().await.0.refused(start);
        }
        let answer = timeout(ANSWER_TIMEOUT, Answer::new(response?)).await;
        answer.map_err(late)?
    }

    /// Tells the program that the server has told us of the cluster.
    pub fn heard(&self, kind: crate::Kind) {
        self.0.server.on_heard.iter().for_each(|tell| tell(kind));
    }

    fn observe(&self, start: Instant, status: Option<StatusCode>) {
        if let Some(tell) = &self.0.server.on_request {
            tell(&Request {
                host: self.0.host.clone(),
                status: status.map(|status| status.as_u16()),
                duration: start.elapsed(),
            });
        }
    }
}

impl Shared {
    fn new(server: &ApiServer) -> Result<Self> {
        let access = kubeconfig::find(server)?;
        let mut headers = access.user.impersonation.clone();
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));
        headers.insert(ACCEPT, HeaderValue::from_static(ACCEPTED));
        if access.compresses {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let host = access.url.authority.as_str().into();
        let connections = Connections::new(dial::Route::new(&access)?);
        let credentials = Credentials::new(server.clone(), access)?;
        Ok(Self {
            server: server.clone(),
            host,
            headers,
            turn: Mutex::new((credentials, connections)),
        })
    }
}
