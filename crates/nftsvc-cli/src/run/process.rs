//! The process itself: its log, its limits, its threads and its end.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use nftsvc::driver::Handle;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Within the 30 seconds that a kubelet gives.
const STOP_PATIENCE: Duration = Duration::from_secs(25);

pub fn start_logging(verbosity: u32, json: bool) {
    let debug_from = |least| {
        if verbosity >= least {
            Level::DEBUG
        } else {
            Level::INFO
        }
    };
    let filter = Targets::new()
        .with_target("nft", debug_from(2))
        .with_default(debug_from(6));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false);
    // It would report a closed log by printing, which panics.
    let lines = lines.log_internal_errors(false);
    let lines = if json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.boxed()
    };
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(lines).with(filter),
    );
}

/// Best effort, as a container is rarely allowed both.
pub fn claim_resources(oom_score_adj: i32) {
    raise_file_limit();
    if let Err(error) = fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        tracing::debug!("cannot set oom_score_adj: {error}");
    }
}

pub fn raise_file_limit() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    _ = setrlimit(Resource::Nofile, files);
}

/// Makes a panic in any thread or task end the process. Without one of them the daemon would pass
/// its health checks and do only a part of its work.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

pub fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread")
}

/// The driver ends the flow clean-up, and its thread then the process. A second signal does not wait.
pub fn stop_on_signal(driver: Handle) -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        signalled().await;
        tracing::info!("stopping; the rules stay in place");
        drop(driver.stop());
        _ = tokio::time::timeout(STOP_PATIENCE, signalled()).await;
        tracing::warn!("not waiting for the commit or the flow clean-up; the next start does them");
        std::process::exit(0)
    })
}

/// Starts the process afresh, under the name that it was called by.
pub fn restart() -> Result<()> {
    tracing::info!("the configuration has changed: restarting");
    let mut words = env::args_os();
    let error = Command::new(env::current_exe()?)
        .arg0(words.next().unwrap_or_default())
        .args(words)
        .exec();
    Err(error).context("cannot restart")
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    /// Runs itself again as the process that is to end.
    #[test]
    fn a_panic_in_a_thread_or_task_ends_the_process() {
        const PLACE: &str = "NFTSVC_TEST_PANIC_IN";
        if let Ok(place) = env::var(PLACE) {
            abort_on_panic();
            let runtime = runtime().unwrap();
            return match place.as_str() {
                "thread" => drop(thread::spawn(|| panic!("planted")).join()),
                _ => drop(runtime.block_on(runtime.spawn(async { panic!("planted") }))),
            };
        }
        for place in ["thread", "task"] {
            let child = Command::new("prlimit")
                .arg("--core=0")
                .arg(env::current_exe().unwrap())
                .args(["a_panic_in_a_thread_or_task", "--nocapture"])
                .env(PLACE, place)
                .output()
                .unwrap();
            assert_eq!(child.status.signal(), Some(libc::SIGABRT), "{place}");
            assert!(String::from_utf8_lossy(&child.stderr).contains("planted"));
        }
    }
}
