//! Keeps one HTTP/2 connection for all requests, or where the server lacks HTTP/2, one for each.
//!
//! hyper-util's pool learns of HTTP/2 only from a handshake, and by then has begun one for each kind.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::Empty;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::time::{Instant, sleep_until};

use super::dial::Route;
use crate::watch::error::Result;
use crate::watch::pauses::Pauses;

/// client-go's: a connection that is silent for so long gets a ping, and so long to answer it.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

enum Connection {
    Http1(http1::SendRequest<Empty<Bytes>>),
    Http2(http2::SendRequest<Empty<Bytes>>),
}

impl Connection {
    fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    fn is_busy(&self) -> bool {
        matches!(self, Self::Http1(sender) if !sender.is_ready())
    }
}

pub(super) struct Connections {
    route: Route,
    open: Vec<Connection>,
    /// What they were opened with.
    tls: Option<Arc<ClientConfig>>,
    pauses: Pauses,
    next_try: Option<Instant>,
}

impl Connections {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            open: Vec::new(),
            tls: None,
            pauses: Pauses::of_connecting(),
            next_try: None,
        }
    }

    pub async fn wait_after_failure(&self) {
        if let Some(time) = self.next_try {
            sleep_until(time).await;
        }
    }

    /// Connects if it must, and returns once the request is on its way.
    pub async fn send(
        &mut self,
        path: &str,
        headers: HeaderMap,
        tls: Option<&Arc<ClientConfig>>,
    ) -> Result<BoxFuture<'static, hyper::Result<Response<Incoming>>>> {
        // The server judges each request by the certificate of its connection. Watches that are
        // under way keep theirs.
        if tls.map(Arc::as_ptr) != self.tls.as_ref().map(Arc::as_ptr) {
            (self.open, self.tls) = (Vec::new(), tls.cloned());
        }
        // A connection that has just finished an answer, or broken, needs a turn to say so.
        tokio::task::yield_now().await;
        self.open.retain(|connection| !connection.is_closed());
        let mut connection = match self.open.iter().position(|it| !it.is_busy()) {
            Some(index) => self.open.swap_remove(index),
            None => self.connect().await?,
        };
        let request = self.request(path, headers, &connection)?;
        let sent = match &mut connection {
            Connection::Http1(sender) => sender.send_request(request).boxed(),
            Connection::Http2(sender) => sender.send_request(request).boxed(),
        };
        self.open.push(connection);
        Ok(sent)
    }

    fn request(
        &self,
        path: &str,
        mut headers: HeaderMap,
        connection: &Connection,
    ) -> Result<Request<Empty<Bytes>>> {
        let (url, relay) = (&self.route.url, self.route.relay());
        let is_http1 = matches!(connection, Connection::Http1(_));
        if is_http1 {
            headers.insert(HOST, url.authority.as_str().parse()?);
        }
        let authorization = relay.and_then(|proxy| proxy.basic_auth().cloned());
        headers.extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
        let target = match is_http1 && relay.is_none() {
            true => format!("{}{path}", url.prefix),
            false => format!("{}://{}{}{path}", url.scheme, url.authority, url.prefix),
        };
        let mut request = Request::get(target).body(Empty::new())?;
        *request.headers_mut() = headers;
        Ok(request)
    }

    async fn connect(&mut self) -> Result<Connection> {
        let opened = self.route.open(self.tls.as_ref()).await;
        self.next_try = (opened.is_err()).then(|| self.pauses.next_try(Duration::ZERO));
        let (stream, is_http2) = opened?;
        self.pauses.start_over();
        let stream = TokioIo::new(stream);
        // Each task ends with its connection, whose errors reach the requests.
        if is_http2 {
            let (sender, task) = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_AFTER)
                .keep_alive_timeout(PING_TIMEOUT)
                .keep_alive_while_idle(true)
                .handshake(stream)
                .await?;
            tokio::spawn(task);
            Ok(Connection::Http2(sender))
        } else {
            let mut builder = http1::Builder::new();
            let (sender, task) = builder.max_buf_size(128 << 10).handshake(stream).await?;
            tokio::spawn(task);
            Ok(Connection::Http1(sender))
        }
    }
}
