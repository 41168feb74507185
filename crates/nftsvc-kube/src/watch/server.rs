//! Reaching the API server.

use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{HeaderValue, USER_AGENT};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use tower::{BoxError, ServiceBuilder};

const AGENT: &str = concat!("nftsvc/", env!("CARGO_PKG_VERSION"));

type Observer = Arc<dyn Fn(&Request) + Send + Sync>;

/// Where the API server is, and who we are to it.
///
/// The files are read again for each watch, so tokens and certificates may rotate.
#[derive(Clone)]
#[must_use]
pub struct ApiServer {
    kubeconfig: Option<PathBuf>,
    url: Option<String>,
    observer: Option<Observer>,
}

/// A request that was answered or failed, for metrics.
#[derive(Clone, Debug)]
pub struct Request {
    host: Arc<str>,
    status: Option<u16>,
    duration: Duration,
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
            observer: None,
        }
    }

    /// The current context of a kubeconfig file.
    pub fn kubeconfig(path: impl Into<PathBuf>) -> Self {
        Self {
            kubeconfig: Some(path.into()),
            ..Self::in_cluster()
        }
    }

    /// Replaces the server's URL. Without a kubeconfig, no credentials are sent to it.
    pub fn url(self, url: impl Into<String>) -> Self {
        Self {
            url: Some(url.into()),
            ..self
        }
    }

    /// Calls `observer` after every request. It runs on the runtime, and must not block.
    pub fn on_request(self, observer: impl Fn(&Request) + Send + Sync + 'static) -> Self {
        Self {
            observer: Some(Arc::new(observer)),
            ..self
        }
    }

    pub(super) async fn connect(&self) -> Result<Client, ConnectError> {
        let server = self.clone();
        // A credential plugin is a program that may take its time.
        let load = move || tokio::runtime::Handle::current().block_on(server.load());
        let loaded = tokio::task::spawn_blocking(load).await;
        loaded
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| ConnectError {
                subject: match (&self.kubeconfig, &self.url) {
                    (Some(path), _) => format!("the kubeconfig {path:?}"),
                    (None, Some(url)) => format!("the server {url:?}"),
                    (None, None) => "a pod's service account, and no kubeconfig is given".into(),
                },
                cause: describe(&*error),
            })
    }

    async fn load(self) -> Result<Client, BoxError> {
        let url = self.url.as_deref().map(|url| match url.contains("://") {
            true => url.parse::<http::Uri>(),
            false => format!("https://{url}").parse(),
        });
        let url = url.transpose()?;
        let mut config = match (&self.kubeconfig, &url) {
            (Some(path), _) => {
                let (file, current) = (Kubeconfig::read_from(path)?, KubeConfigOptions::default());
                kube::Config::from_custom_kubeconfig(file, &current).await?
            }
            (None, Some(url)) => kube::Config::new(url.clone()),
            (None, None) => kube::Config::incluster()?,
        };
        config.cluster_url = url.unwrap_or(config.cluster_url);
        let agent = HeaderValue::from_static(AGENT);
        config.headers.push((USER_AGENT, agent));
        // As in client-go, the file beats an inline token, and may end with a newline.
        if let Some(path) = config.auth_info.token_file.take() {
            match std::fs::read_to_string(&path) {
                Ok(token) => config.auth_info.token = Some(token.trim().into()),
                Err(_) if config.auth_info.token.is_some() => {}
                Err(error) => return Err(format!("the token file {path:?}: {error}").into()),
            }
        }

        // kube's own connector has no keep-alive, so a watch would outlive a server that vanished.
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(10)));
        tcp.set_keepalive(Some(Duration::from_secs(15)));
        tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
        tcp.set_keepalive_retries(Some(3));
        let host = config.cluster_url.authority();
        let host = host.ok_or("the server's URL has no host")?;
        Ok(Client {
            host: host.as_str().rsplit('@').next().unwrap_or_default().into(),
            kube: match config.cluster_url.scheme_str() {
                Some("http") => stack(&config, tcp)?,
                _ => stack(&config, config.rustls_https_connector_with_connector(tcp)?)?,
            },
            server: self,
        })
    }
}

fn stack(
    config: &kube::Config,
    connector: impl Connect + Clone + Send + Sync + 'static,
) -> Result<kube::Client, kube::Error> {
    let mut http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    http.http1_max_buf_size(128 << 10);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http.build::<_, Body>(connector));
    Ok(kube::Client::new(service, "default"))
}

#[derive(Clone)]
pub(super) struct Client {
    server: ApiServer,
    kube: kube::Client,
    host: Arc<str>,
}

impl Client {
    /// Reads the credentials again, and keeps the old ones if that fails.
    pub async fn renew(&mut self) {
        match self.server.connect().await {
            Ok(client) => *self = client,
            Err(error) => tracing::warn!("{error}; going on with the previous credentials"),
        }
    }

    pub async fn send(
        &self,
        request: http::Request<Vec<u8>>,
    ) -> kube::Result<http::Response<Body>> {
        let start = Instant::now();
        let response = self.kube.send(request.map(Body::from)).await;
        if let Some(observer) = &self.server.observer {
            observer(&Request {
                host: self.host.clone(),
                status: response.as_ref().ok().map(|it| it.status().as_u16()),
                duration: start.elapsed(),
            });
        }
        response
    }
}

/// An error and its causes, on one line. Some errors repeat their cause, and some hide it.
pub(super) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for error in std::iter::successors(Some(error), |&error| error.source()) {
        // Only the first line: the kubeconfig's parser goes on to quote the file, which holds secrets.
        let message = error.to_string();
        let line = message.lines().next().unwrap_or_default();
        if !text.contains(line) {
            text.extend([if text.is_empty() { "" } else { ": " }, line]);
        }
    }
    text
}
