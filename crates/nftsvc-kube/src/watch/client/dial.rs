//! Opens a stream to the server: TCP, then a proxy's tunnel, then TLS.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::{ServiceExt, service_fn};

use super::access::{Access, Url};
use super::proxy;
use crate::watch::error::{About, BoxError, Result};

const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// For all the steps together.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(super) type Stream = Box<dyn Duplex>;

/// No connection could be made.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {route}")]
pub(in crate::watch) struct Unreachable {
    route: String,
    source: BoxError,
}

impl Unreachable {
    /// Whether TLS failed, and not the network.
    pub(super) fn is_distrust(&self) -> bool {
        let error = self.source.downcast_ref::<std::io::Error>();
        error.is_some_and(|error| error.kind() == ErrorKind::InvalidData)
    }
}

pub(super) struct Route {
    pub url: Url,
    name: ServerName<'static>,
    proxy: Option<Intercept>,
}

impl Route {
    pub fn new(access: &Access) -> Result<Self> {
        let (url, variable) = (&access.url, |name: &str| std::env::var(name).ok());
        let name = match &access.server_name {
            Some(name) => ServerName::try_from(name.clone()).about("tls-server-name")?,
            None => ServerName::try_from(url.host().to_owned()).about("the server")?,
        };
        Ok(Self {
            url: url.clone(),
            name,
            proxy: proxy::choose(url, access.proxy_url.as_deref(), variable)?,
        })
    }

    /// The proxy, if it is sent the requests themselves. It gets no tunnel for plain HTTP.
    pub fn relay(&self) -> Option<&Intercept> {
        (self.proxy.as_ref()).filter(|proxy| !self.url.is_tls() && !is_socks(proxy))
    }

    /// Also says whether the server speaks HTTP/2.
    pub async fn open(&self, tls: Option<&Arc<ClientConfig>>) -> Result<(Stream, bool)> {
        let opened = timeout(TIMEOUT, async {
            let stream = self.reach(tls).await?;
            let Some(tls) = tls.filter(|_| self.url.is_tls()) else {
                return Ok((stream, false));
            };
            let stream = TlsConnector::from(tls.clone()).connect(self.name.clone(), stream);
            let stream = stream.await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok((Box::new(stream) as Stream, is_http2))
        });
        let opened = opened.await.unwrap_or_else(|late| Err(late.into()));
        opened.map_err(|source| {
            let proxy = self.proxy.as_ref();
            let proxy = proxy.map(|proxy| format!(" through the proxy {}", proxy.uri()));
            let route = format!("{}{}", self.url.authority, proxy.unwrap_or_default());
            Unreachable { route, source }.into()
        })
    }

    async fn reach(&self, tls: Option<&Arc<ClientConfig>>) -> Result<Stream> {
        let (url, host) = (&self.url, self.url.authority.host());
        let server: Uri = format!("{}://{host}:{}", url.scheme, url.port()).parse()?;
        let Some(proxy) = &self.proxy else {
            return connect(server).await;
        };
        let (address, tls) = (proxy.uri().clone(), tls.cloned());
        let to_proxy = service_fn(move |address| connect_to_proxy(address, tls.clone()));
        let stream = if self.relay().is_some() {
            to_proxy.oneshot(address).await?
        } else if is_socks(proxy) {
            let mut socks = SocksV5::new(address, to_proxy);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            socks.oneshot(server).await.map_err(|it| it.to_string())?
        } else {
            let authorization = proxy.basic_auth().cloned().into_iter();
            let tunnel = authorization.fold(Tunnel::new(address, to_proxy), Tunnel::with_auth);
            tunnel.oneshot(server).await?
        };
        Ok(stream.into_inner())
    }
}

fn is_socks(proxy: &Intercept) -> bool {
    matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h"))
}

/// As in Go, an https proxy is trusted by the same authorities as the server.
async fn connect_to_proxy(address: Uri, tls: Option<Arc<ClientConfig>>) -> Result<TokioIo<Stream>> {
    let host = address.host().unwrap_or_default();
    let stream = match address.scheme_str() {
        Some("http") => connect(address).await?,
        Some("https") => {
            let mut tls = Arc::unwrap_or_clone(tls.ok_or("an https proxy needs an https server")?);
            tls.alpn_protocols.clear();
            let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
            let handshake =
                TlsConnector::from(Arc::new(tls)).connect(name, connect(address).await?);
            Box::new(handshake.await?)
        }
        _ => {
            let port = address.port_u16().unwrap_or(1080);
            connect(format!("socks5://{host}:{port}").parse()?).await?
        }
    };
    Ok(TokioIo::new(stream))
}

async fn connect(address: Uri) -> Result<Stream> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_TIMEOUT));
    // For HTTP/1.1, where a watch would outlive a server that vanished. HTTP/2 pings sooner.
    tcp.set_keepalive(Some(Duration::from_secs(35)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_keepalive_retries(Some(2));
    Ok(Box::new(tcp.oneshot(address).await?.into_inner()))
}
