//! What keeps socket balancing from working on this node.

use std::path::Path;

use nftsvc::{Config, OneLine};
use nftsvc_bpf::{SocketLb, is_confined};

use super::SocketLbOptions;
use crate::finding::Finding;

const CHECK: &str = "socket-lb";
const USUAL_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
pub const MOUNT_THE_HOSTS: &str = "Mount the host's /sys/fs/cgroup into the container, as a hostPath volume, and give --socket-lb that path";

pub fn confined(cgroup: &Path) -> String {
    format!(
        "the cgroup mount {} is a container's own and not the host's, so --socket-lb on it balances no \
         socket of the node or its pods",
        OneLine(&cgroup.to_string_lossy())
    )
}

impl SocketLbOptions {
    pub fn confinement(&self) -> Option<Finding> {
        let cgroup = self.socket_lb.as_deref().filter(|it| is_confined(it))?;
        Some(Finding::warning(CHECK, confined(cgroup), MOUNT_THE_HOSTS))
    }

    /// The rest, which a daemon learns by starting.
    pub fn findings(&self, config: &Config) -> Vec<Finding> {
        let mut findings = Vec::new();
        let attached = nftsvc_bpf::status(config).unwrap_or_else(|error| {
            let remedy = "Run with CAP_BPF to have the programs examined";
            findings.push(Finding::note(CHECK, error.to_string(), remedy));
            None
        });
        if let Some(Err(error)) = self
            .socket_lb
            .as_ref()
            .map(|it| SocketLb::options().check(it))
        {
            let remedy = "Mend that, or run without --socket-lb";
            findings.push(Finding::warning(CHECK, error.to_string(), remedy));
        }
        match (attached, &self.socket_lb) {
            (Some(status), _) if status.is_confined() && self.confinement().is_none() => {
                findings.push(Finding::warning(
                    CHECK,
                    confined(status.cgroup()),
                    MOUNT_THE_HOSTS,
                ));
            }
            (Some(status), _) if status.has_lapsed() => {
                let text = "the eBPF programs of a daemon that has gone are still attached, and do nothing";
                findings.push(Finding::note(
                    "leftovers",
                    text,
                    "`nftsvc cleanup` detaches them",
                ));
            }
            (None, None) => {
                let mounts = USUAL_MOUNTS.into_iter().filter(|it| is_confined(it));
                let remedy = format!("That matters only if you turn it on. {MOUNT_THE_HOSTS}");
                findings
                    .extend(mounts.map(|it| Finding::note(CHECK, confined(it.as_ref()), &remedy)));
            }
            _ => {}
        }
        findings
    }
}
