//! `--socket-lb`, and what other commands show of it.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use nftsvc::explain::Explanation;
use nftsvc::{Config, Dataplane, OneLine, Protocol, Report, Route};
use nftsvc_bpf::{SocketLb, Status};
use serde_json::{Value, json};

use crate::output::{self, count};

#[derive(Args, Clone)]
#[command(next_help_heading = "Balancing at connect() time")]
pub struct SocketLbOptions {
    /// Balance the node's TCP sockets in this cgroup with eBPF. Without it, earlier programs are
    /// detached.
    #[arg(long, value_name = "CGROUP")]
    socket_lb: Option<PathBuf>,
    /// Balance pods' sockets too. A service mesh then no longer sees Service addresses.
    #[arg(long, requires = "socket_lb")]
    socket_lb_pods: bool,
    /// Serve TCP node ports on 127.0.0.1 and ::1.
    #[arg(long, requires = "socket_lb")]
    socket_lb_localhost: bool,
}

impl SocketLbOptions {
    /// Attaches the programs, or else detaches those of an earlier run, which would go stale.
    pub fn start(&self, config: &Config) -> Result<Writer> {
        let Some(cgroup) = &self.socket_lb else {
            return remove(config).map(|_| Writer(None));
        };
        let options = SocketLb::options()
            .pods(self.socket_lb_pods)
            .localhost_node_ports(self.socket_lb_localhost);
        Ok(Writer(Some(options.open(cgroup, config)?)))
    }
}

pub fn remove(config: &Config) -> Result<bool> {
    Ok(nftsvc_bpf::remove(config)?)
}

/// Writes a dataplane's changes to the kernel, and to the programs if they are wanted.
pub struct Writer(Option<SocketLb>);

impl Writer {
    pub fn commit(&mut self, dataplane: &mut Dataplane) -> Result<Report, nftsvc::Error> {
        match &mut self.0 {
            Some(socket_lb) => socket_lb.commit(dataplane),
            None => dataplane.commit(),
        }
    }

    /// For commands without a log, where the library's own warning goes unheard.
    pub fn warn_if_full(&self) {
        if let Some(left_out @ 1..) = self.0.as_ref().map(SocketLb::left_out) {
            let frontends = count(left_out, "frontend");
            output::warning(format_args!(
                "the BPF map is full: {frontends} left to nftables"
            ));
        }
    }
}

#[cfg(feature = "daemon")]
impl Writer {
    pub fn repair(&mut self, dataplane: &mut Dataplane) -> Result<Option<Report>, nftsvc::Error> {
        match &mut self.0 {
            Some(socket_lb) => socket_lb.repair(dataplane),
            None => dataplane.repair(),
        }
    }

    /// When it is readable, a repair is due.
    pub fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.0.as_ref().map(SocketLb::descriptor)
    }
}

/// What the programs in the kernel do, if there are any.
#[derive(Default)]
pub struct Balanced(Option<Status>);

impl Balanced {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self(nftsvc_bpf::status(config)?))
    }

    pub fn summary(&self) -> Option<String> {
        let status = self.0.as_ref()?;
        let frontends = count(status.frontends().len(), "frontend");
        let whom = sockets(status, status.balances_pods());
        Some(format!("socket balancing: {frontends}, for {whom}"))
    }

    pub fn json(&self) -> Value {
        let describe = |status: &Status| json!({"cgroup": status.cgroup().to_string_lossy(), "pods": status.balances_pods()});
        self.0.as_ref().map_or(Value::Null, describe)
    }

    pub fn address_of(&self, route: &Route) -> Option<SocketAddr> {
        self.0.as_ref()?.address_of(route)
    }

    /// In words and as JSON, how the programs take a connection before it makes the packet.
    pub fn explain(&self, found: &Explanation, from_node: bool) -> Option<(String, Value)> {
        let packet = found.packet();
        let status = self
            .0
            .as_ref()
            .filter(|_| packet.protocol() == Protocol::Tcp)?;
        let endpoints = status.endpoints(packet.destination())?;
        let pods = status.balances_pods() && !packet.destination().ip().is_loopback();
        let list: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
        let text = format!(
            "balanced at connect(): {} go straight to {}, without NAT; the rules get those that \
             the programs leave",
            sockets(status, pods),
            list.join(" or ")
        );
        let cgroup = status.cgroup().to_string_lossy();
        let fields = json!({"cgroup": cgroup, "pods": pods, "endpoints": endpoints});
        // The programs leave a pod to the rules if those might masquerade it.
        let is_plain = !found.outcomes().iter().any(|it| it.is_masqueraded());
        (from_node || (pods && is_plain)).then_some((text, fields))
    }
}

fn sockets(status: &Status, pods: bool) -> String {
    let whose = if pods {
        "the node and its pods"
    } else {
        "the node"
    };
    format!(
        "sockets of {whose} in {}",
        OneLine(&status.cgroup().to_string_lossy())
    )
}
