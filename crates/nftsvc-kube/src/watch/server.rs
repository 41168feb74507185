//! What a program says about its API server, and what it is told.

use crate::Kind;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

type RequestObserver = Arc<dyn Fn(&Request) + Send + Sync>;

/// Where the API server is, and who we are to it.
///
/// The server and its proxy are chosen once. Files of tokens and certificates are read for each
/// request, so they may rotate. A credential plugin's answer and the secrets inside a kubeconfig are
/// kept until they expire or are refused.
#[derive(Clone)]
#[must_use]
pub struct ApiServer {
    pub(super) kubeconfig: Option<PathBuf>,
    pub(super) url: Option<String>,
    pub(super) on_request: Option<RequestObserver>,
    pub(super) on_heard: Option<Arc<dyn Fn(Kind) + Send + Sync>>,
}

/// A request that was answered or failed, for metrics.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) host: Arc<str>,
    pub(super) status: Option<u16>,
    pub(super) duration: Duration,
}

impl Request {
    /// The server's host and port.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The HTTP status, if there was an answer.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// The time until the answer's headers arrived, or the request failed.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

/// Why an [`ApiServer`] cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {subject}: {cause}")]
pub struct ConnectError {
    subject: String,
    cause: String,
}

impl fmt::Debug for ApiServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiServer")
            .field("kubeconfig", &self.kubeconfig)
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}

impl ApiServer {
    /// The server and the service account of the pod that we run in.
    pub fn in_cluster() -> Self {
        Self {
            kubeconfig: None,
            url: None,
            on_request: None,
            on_heard: None,
        }
    }

    /// The current context of a kubeconfig file.
    pub fn kubeconfig(path: impl Into<PathBuf>) -> Self {
        Self {
            kubeconfig: Some(path.into()),
            ..Self::in_cluster()
        }
    }

    /// Replaces the server's URL, which the kubeconfig then need not have. Without a kubeconfig, no
    /// credentials are sent to it.
    pub fn url(self, url: impl Into<String>) -> Self {
        Self {
            url: Some(url.into()),
            ..self
        }
    }

    /// Calls `observer` after every request. It runs on the runtime, and must not block.
    pub fn on_request(self, observer: impl Fn(&Request) + Send + Sync + 'static) -> Self {
        Self {
            on_request: Some(Arc::new(observer)),
            ..self
        }
    }

    /// Calls `observer` whenever the server tells us of a kind: after a whole list, and after each
    /// event. A refusal or an error does not count. In a quiet cluster the server sends
    /// a bookmark event every minute. It runs on the runtime, and must not block.
    pub fn on_heard(self, observer: impl Fn(Kind) + Send + Sync + 'static) -> Self {
        Self {
            on_heard: Some(Arc::new(observer)),
            ..self
        }
    }

    pub(super) fn unusable(&self, cause: String) -> ConnectError {
        let subject = match (&self.kubeconfig, &self.url) {
            (Some(path), _) => format!("the kubeconfig {path:?}"),
            (None, Some(url)) => format!("the server {url:?}"),
            (None, None) => "a pod's service account, and no kubeconfig is given".into(),
        };
        ConnectError { subject, cause }
    }
}
