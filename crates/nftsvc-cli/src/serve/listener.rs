//! The socket, and its connections.

use std::convert::Infallible;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use rustix::process::umask;
use tokio::net::UnixListener;

use super::api::Api;

/// For a client to begin its next request. Go's client lets go of an idle connection after 90 seconds.
const IDLE_PATIENCE: Duration = Duration::from_secs(120);
/// At the end, for the last answers to be written.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// Replaces a socket that nobody listens on, and nothing else that a slip of the flag may name.
    pub fn bind(path: &Path, mode: u32) -> Result<Self> {
        let bind = || {
            if let Ok(found) = fs::symlink_metadata(path) {
                ensure!(
                    found.file_type().is_socket(),
                    "it exists, and is not a socket"
                );
                match std::os::unix::net::UnixStream::connect(path) {
                    Ok(_) => bail!("another program listens on it"),
                    Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => bail!(error),
                    Err(_) => fs::remove_file(path)?,
                }
            }
            // So that nobody else can connect before the mode is set.
            let usual = umask(0o177.into());
            let socket = UnixListener::bind(path);
            umask(usual);
            let (socket, path) = (socket?, path.to_owned());
            let listener = Self { socket, path };
            fs::set_permissions(&listener.path, fs::Permissions::from_mode(mode))?;
            Ok(listener)
        };
        bind().with_context(|| format!("--socket {}", path.display()))
    }

    pub async fn serve_until<T>(self, api: Api, end: impl Future<Output = T>) -> T {
        let (api, connections) = (Arc::new(api), GracefulShutdown::new());
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(IDLE_PATIENCE)
            .half_close(true);
        let mut end = std::pin::pin!(end);
        let ended = loop {
            let accepted = tokio::select! {
                accepted = self.socket.accept() => accepted,
                ended = &mut end => break ended,
            };
            let Ok((stream, _)) = accepted else {
                // We have no descriptor left, until a client goes.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let api = api.clone();
            let answer = service_fn(move |request| {
                let api = api.clone();
                async move { Ok::<_, Infallible>(api.answer(request).await) }
            });
            tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), answer)));
        };
        drop(self);
        _ = tokio::time::timeout(LAST_ANSWERS, connections.shutdown()).await;
        ended
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
