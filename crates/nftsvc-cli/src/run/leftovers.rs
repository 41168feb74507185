//! Removes the rules that kube-proxy left, once ours are in place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use nftsvc::Config;
use nftsvc::nftwire::Connection;
use nftsvc_kube::kube_proxy::{self, TABLE as NFTABLES_TABLE};

use super::{Shared, process};
use crate::doctor;

/// A step that is taken once, and never on a timer: that would undo a rollback.
pub struct SwitchOver {
    is_wanted: bool,
    begun: AtomicBool,
}

impl SwitchOver {
    pub fn new(is_wanted: bool) -> Self {
        Self {
            is_wanted,
            begun: AtomicBool::new(false),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.is_wanted && !self.begun.load(Ordering::SeqCst)
    }

    pub fn begin(&self, shared: &Arc<Shared>) {
        self.begun.store(true, Ordering::SeqCst);
        self.repeat(shared);
    }

    /// For when the health port has come free: a kube-proxy that still ran has put its rules back.
    pub fn repeat(&self, shared: &Arc<Shared>) {
        if !self.begun.load(Ordering::SeqCst) {
            return;
        }
        let (config, shared) = (shared.served(), shared.clone());
        let work = move || {
            for doublings in 0..10 {
                let Err(error) = remove(&config) else { return };
                tracing::warn!("{error:#}");
                shared.metrics.failed_to_clean_up();
                std::thread::sleep(Duration::from_millis(50 << doublings));
            }
            tracing::error!(
                "giving up on kube-proxy's rules, which `kube-proxy --cleanup` removes"
            );
        };
        if let Err(error) = process::spawn("leftovers", work) {
            tracing::error!("cannot remove kube-proxy's rules: {error:#}");
        }
    }
}

/// Removes in one transaction what netlink can reach, and names the commands for the rest.
pub fn remove(config: &Config) -> Result<()> {
    let unreachable = doctor::leftovers::unreachable();
    let warnings = unreachable.iter().filter(|finding| finding.is_warning);
    warnings.for_each(|finding| tracing::warn!("{finding}"));
    let removed = Connection::open().and_then(|mut it| kube_proxy::remove_rules(&mut it, config));
    let removed = removed.context("cannot remove kube-proxy's rules")?;
    if !removed.is_empty() {
        tracing::info!("removed kube-proxy's rules: {}", removed.join(", "));
    }
    // An earlier run may have had that name, and its programs would serve stale endpoints for ever.
    if config.get_table_name() != NFTABLES_TABLE
        && crate::socket_lb::remove(&Config::new().table_name(NFTABLES_TABLE))?
    {
        tracing::info!("detached the socket balancing of the table {NFTABLES_TABLE}");
    }
    Ok(())
}
