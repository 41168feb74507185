//! What becomes of a change to the files that the daemon was started with.
//!
//! A kubelet updates a mounted ConfigMap on all nodes within a minute, by pointing a link at new
//! files. To take that up would turn one mistake into an outage everywhere, so like kube-proxy we
//! wait for a restart, which a rollout makes node by node. A file that is edited is this node's own.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;

use super::process;

/// `judge` says whether the file has new, valid settings.
pub fn follow_config(path: &Path, judge: impl Fn() -> Result<bool> + Send + 'static) -> Result<()> {
    // No contents count as known, as the file may have changed since it was read.
    on_change(path, None, move |is_relinked| {
        let outcome = judge().and_then(|differs| match (differs, is_relinked()) {
            (true, false) => process::restart(),
            (true, true) => {
                tracing::warn!("the mounted configuration has changed, and waits for a restart");
                Ok(())
            }
            (false, _) => Ok(()),
        });
        if let Err(error) = outcome {
            tracing::error!("keeping the configuration that is in use: {error:#}");
        }
    })
}

pub fn follow_kubeconfig(path: &Path) -> Result<()> {
    let at_start = path.is_file().then(|| fs::read(path).ok()).flatten();
    on_change(path, at_start, |_| {
        tracing::warn!(
            "the kubeconfig has changed, and waits for a restart; only its credentials are taken \
             sooner, if the server refuses ours"
        );
    })
}

/// Tells `react` of contents other than the `known` ones, and lets it ask whether the path now leads
/// to another file. Polling sees a swap of links, which a file watch may not.
fn on_change(
    path: &Path,
    mut known: Option<Vec<u8>>,
    react: impl Fn(&dyn Fn() -> bool) + Send + 'static,
) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let (first_target, path) = (path.canonicalize().ok(), PathBuf::from(path));
    process::spawn("config", move || {
        let mut previous = None;
        loop {
            thread::sleep(Duration::from_secs(1));
            let now = fs::read(&path).ok();
            // A file that is half written may well be valid, so wait until it is at rest.
            if now == previous && now != known {
                known.clone_from(&now);
                react(&|| path.canonicalize().ok() != first_target);
            }
            previous = now;
        }
    })
}
