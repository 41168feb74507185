//! Removes the rules that kube-proxy left, once ours are in place.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nftsvc::Config;
use nftsvc::nftwire::{Chain, Connection, Policy, Table, Transaction};

use super::pace::Backoff;
use super::{Shared, process};
use crate::doctor;
use crate::rules::kube_proxy::{self, TABLE as NFTABLES_TABLE};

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
            let mut backoff = Backoff::new(Duration::from_secs(30), Instant::now());
            for _ in 0..10 {
                let Err(error) = remove(&config) else { return };
                tracing::warn!("{error:#}");
                shared.metrics.failed_to_clean_up();
                backoff.troubled(Instant::now());
                std::thread::sleep(backoff.ready().saturating_duration_since(Instant::now()));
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
    let remove = || -> Result<Vec<String>> {
        let mut connection = Connection::open()?;
        let (mut transaction, mut removed) = (Transaction::new(), Vec::new());
        for table in connection.tables()? {
            let (family, name) = (table.family(), table.name());
            if !config
                .get_ip_versions()
                .iter()
                .any(|version| version.family() == family)
            {
                continue;
            }
            if name == NFTABLES_TABLE && name != config.get_table_name() {
                transaction.destroy_table(family, name);
                removed.push(format!("table {family} {name}"));
            } else if kube_proxy::has_chains_in(name)
                && let Some(table) = connection.outline(family, name)?
                && let count @ 1.. = remove_chains(&mut transaction, &table)
            {
                removed.push(format!("{count} chains of {family} {name}"));
            }
        }
        connection.commit(&transaction)?;
        Ok(removed)
    };
    let removed = remove().context("cannot remove kube-proxy's rules")?;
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

/// Says how many chains go. One that another program's chain jumps to has to stay, but is emptied.
fn remove_chains(transaction: &mut Transaction, table: &Table) -> usize {
    // Past a policy of drop, these let Service traffic and health checks through. Without them the
    // switch-over itself would be an outage. The daemon warns that a reboot loses them.
    let drops = |name| {
        table
            .chain(name)
            .and_then(Chain::base)
            .is_some_and(|it| it.policy == Policy::Drop)
    };
    let openers = [("KUBE-FORWARD", "FORWARD"), ("KUBE-NODEPORTS", "INPUT")];
    let is_needed = |chain: &str| openers.iter().any(|it| it.0 == chain && drops(it.1));
    let is_kube_proxys =
        |chain: &str| kube_proxy::owns_chain(table.name(), chain) && !is_needed(chain);
    let (theirs, others): (Vec<_>, Vec<_>) = table
        .chains()
        .partition(|chain| is_kube_proxys(chain.name()));
    let mut in_use = HashSet::new();
    for chain in others {
        for rule in chain.rules() {
            match (
                rule.target().filter(|target| is_kube_proxys(target)),
                rule.handle(),
            ) {
                // Plugins use this one to ask for masquerading, and we honour its mark.
                (Some(target @ "KUBE-MARK-MASQ"), _) => _ = in_use.insert(target),
                (Some(_), Some(handle)) if chain.base().is_some() => {
                    transaction.delete_rule(table, chain.name(), handle)
                }
                (Some(target), _) => _ = in_use.insert(target),
                (None, _) => {}
            }
        }
    }
    let names = theirs.iter().map(|chain| chain.name());
    let works_on = |name: &str| name == "KUBE-MARK-MASQ" && in_use.contains(name);
    names
        .clone()
        .filter(|name| !works_on(name))
        .for_each(|name| transaction.flush_chain(table, name));
    let unused = names.filter(|name| !in_use.contains(name));
    unused
        .map(|name| transaction.delete_chain(table, name))
        .count()
}
