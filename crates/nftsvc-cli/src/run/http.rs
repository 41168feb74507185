//! The listeners, on a thread that nothing else keeps busy.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::Request;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nftsvc::IpVersion;
use nftsvc::driver::Handle;
use nftsvc_kube::ProxyConfig;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::{sleep, timeout};

use super::health::lock;
use super::routes::Site;
use super::{Shared, process};

/// Beyond this many clients the oldest is dropped, so idle ones cannot use up our descriptors.
const MOST_CLIENTS: usize = 256;
/// For a client to ask, and to read the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A port is dark for this long at most after the proxy that we replace has let go of it.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
struct Server {
    shared: Arc<Shared>,
    clients: Arc<Mutex<VecDeque<AbortHandle>>>,
}

/// Starts the thread, which also stops the driver on a signal. With `may_wait` a port that is taken is
/// never fatal, as the proxy that we replace is expected to have it.
pub fn start(
    config: &ProxyConfig,
    may_wait: bool,
    shared: &Arc<Shared>,
    driver: Handle,
) -> Result<()> {
    let runtime = process::runtime()?;
    let server = Server {
        shared: shared.clone(),
        clients: Arc::default(),
    };
    let entered = runtime.enter();
    let sites = [
        (config.healthz_bind_address, Site::Health),
        (config.metrics_bind_address, Site::metrics(config)),
    ];
    for (address, site) in sites {
        let Some(address) = address else { continue };
        let bound = (config.bind_address_hard_fail && !may_wait)
            .then(|| bind(address, &site))
            .transpose();
        let bound = bound.with_context(|| format!("cannot listen on {address}"))?;
        tokio::spawn(server.clone().listen(address, site, bound));
    }
    tokio::spawn(server.follow_checks(config.sync_period));
    let end = process::stop_on_signal(driver)?;
    drop(entered);
    process::spawn("http", move || runtime.block_on(end))
}

impl Server {
    /// The node's addresses are looked at once in each `period`.
    async fn follow_checks(self, period: Duration) {
        let mut listeners = BTreeMap::<SocketAddr, JoinHandle<()>>::new();
        loop {
            _ = timeout(period, self.shared.checks.moved()).await;
            let wanted = match self.shared.checks.addresses() {
                Ok(wanted) => wanted,
                Err(error) => {
                    tracing::error!("cannot find the addresses for health checks: {error}");
                    continue;
                }
            };
            let gone: Vec<_> = listeners
                .extract_if(.., |address, _| !wanted.contains(address))
                .collect();
            for (_, listener) in gone {
                listener.abort();
                _ = listener.await;
            }
            for address in wanted {
                let listen =
                    || tokio::spawn(self.clone().listen(address, Site::Check(address), None));
                listeners.entry(address).or_insert_with(listen);
            }
        }
    }

    async fn listen(self, address: SocketAddr, site: Site, bound: Option<TcpListener>) {
        let listener = match bound {
            Some(listener) => listener,
            None => self.bind_patiently(address, &site).await,
        };
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream, site.clone()),
                Err(error) => {
                    tracing::debug!("cannot accept on {address}: {error}");
                    sleep(RETRY).await;
                }
            }
            // A client that has asked is answered before a crowd behind it can push it out.
            tokio::task::yield_now().await;
        }
    }

    async fn bind_patiently(&self, address: SocketAddr, site: &Site) -> TcpListener {
        let mut waited = false;
        loop {
            match bind(address, site) {
                Ok(listener) if waited => {
                    tracing::info!("listening on {address}");
                    if matches!(site, Site::Health) {
                        self.shared.switch_over.repeat(&self.shared);
                    }
                    return listener;
                }
                Ok(listener) => return listener,
                Err(_) if waited => {}
                Err(error) => {
                    tracing::warn!("cannot listen on {address}, and will keep trying: {error}")
                }
            }
            waited = true;
            sleep(RETRY).await;
        }
    }

    fn admit(&self, stream: TcpStream, site: Site) {
        let shared = self.shared.clone();
        let answer = service_fn(move |request: Request<_>| {
            let (site, shared, uri) = (site.clone(), shared.clone(), request.uri().clone());
            async move { Ok::<_, Infallible>(site.answer(uri.path(), &shared).await) }
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false)
            .half_close(true)
            .title_case_headers(true)
            .max_buf_size(32 << 10);
        let exchange = timeout(
            CLIENT_TIMEOUT,
            http.serve_connection(TokioIo::new(stream), answer),
        );

        let mut clients = lock(&self.clients);
        clients.retain(|client| !client.is_finished());
        clients.push_back(tokio::spawn(exchange).abort_handle());
        if clients.len() > MOST_CLIENTS {
            clients.pop_front().inspect(AbortHandle::abort);
        }
    }
}

/// As in Go, the two servers take `0.0.0.0` and `::` to mean every address of both versions.
fn bind(address: SocketAddr, site: &Site) -> io::Result<TcpListener> {
    let is_check = matches!(site, Site::Check(_));
    if is_check || !address.ip().is_unspecified() {
        return bind_exactly(address, is_check);
    }
    let any = match crate::options::has_ipv6() {
        true => IpVersion::V6.unspecified(),
        false => IpVersion::V4.unspecified(),
    };
    bind_exactly((any, address.port()).into(), false)
}

fn bind_exactly(address: SocketAddr, is_check: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    // The Node may name an address before an interface has it.
    sockopt::set_ip_freebind(&socket, is_check)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, is_check)?;
    }
    socket.bind(address)?;
    socket.listen(1024)
}
