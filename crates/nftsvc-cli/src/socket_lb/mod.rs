//! `--socket-lb`, and what other commands show of it.

mod findings;
#[cfg(feature = "daemon")]
mod successor;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use nftsvc::driver::Datapath;
#[cfg(feature = "daemon")]
use nftsvc::driver::Driver;
use nftsvc::explain::Explanation;
use nftsvc::{Config, Dataplane, OneLine, Protocol, Report, Route};
use nftsvc_bpf::direct::DirectReturn;
use nftsvc_bpf::{SocketLb, Status};
use serde_json::{Value, json};

use crate::finding::Finding;
use crate::output::{self, count};
use crate::xdp::{Forwarding, XdpOptions};
#[cfg(feature = "daemon")]
pub use successor::Successor;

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
    // Every command that takes one kind of eBPF program takes the other.
    #[command(flatten)]
    xdp: XdpOptions,
}

impl SocketLbOptions {
    pub fn serves_localhost(&self) -> bool {
        self.socket_lb_localhost
    }

    pub fn direct_findings(&self, config: &Config, routes: &[&Route]) -> Vec<Finding> {
        self.xdp.findings(config, routes.iter().copied())
    }

    /// Attaches the programs, or else detaches those of an earlier run, which would go stale.
    pub fn start(&self, config: &Config) -> Result<Writer> {
        self.xdp.check(config)?;
        let sockets = match &self.socket_lb {
            Some(cgroup) => Some(self.open(cgroup, config)?),
            None => remove(config).map(|_| None)?,
        };
        Ok(Writer(sockets, self.xdp.start(config)?))
    }

    /// Like [`Self::start`], for a daemon, which may have to wait for the one that it replaces.
    #[cfg(feature = "daemon")]
    pub fn add_to(&self, driver: Driver) -> Result<Driver> {
        let (options, config) = (self.clone(), driver.dataplane().config().clone());
        self.xdp.check(&config)?;
        self.xdp.add_to(match self.socket_lb.clone() {
            Some(cgroup) => {
                driver.datapath(Successor::open(move || options.open(&cgroup, &config))?)
            }
            None => remove(&config).map(|_| driver)?,
        })
    }

    fn open(&self, cgroup: &Path, config: &Config) -> Result<SocketLb, nftsvc_bpf::Error> {
        let options = SocketLb::options().pods(self.socket_lb_pods);
        (options.localhost_node_ports(self.socket_lb_localhost)).open(cgroup, config)
    }
}

pub fn remove(config: &Config) -> Result<bool> {
    Ok(nftsvc_bpf::remove(config)?)
}

/// Writes a dataplane's changes to the kernel, and to the programs that are wanted.
pub struct Writer(Option<SocketLb>, Option<DirectReturn>);

impl Writer {
    pub fn commit(&mut self, dataplane: &mut Dataplane) -> Result<Report, nftsvc::Error> {
        let sockets = self.0.iter_mut().map(|it| it as &mut dyn Datapath);
        let both = sockets.chain(self.1.iter_mut().map(|it| it as _));
        dataplane.commit_beside(&mut Vec::from_iter(both))
    }

    /// For commands without a log, where the library's own warning goes unheard.
    pub fn warn_of_gaps(&self, dataplane: &Dataplane) {
        if let Some(left_out @ 1..) = self.0.as_ref().map(SocketLb::left_out) {
            let frontends = count(left_out, "frontend");
            output::warning(format_args!(
                "the BPF map is full: {frontends} left to nftables"
            ));
        }
        if self.1.is_some() {
            crate::xdp::warn_of_gaps(dataplane);
        }
    }
}

/// What the programs in the kernel do, if there are any.
#[derive(Default)]
pub struct Balanced {
    sockets: Option<Status>,
    pub xdp: Forwarding,
}

impl Balanced {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            sockets: nftsvc_bpf::status(config)?,
            xdp: Forwarding::read(config)?,
        })
    }

    pub fn summary(&self) -> Option<String> {
        let status = self.sockets.as_ref()?;
        if status.has_lapsed() {
            return Some("socket balancing: lapsed, so nftables serves every socket".into());
        }
        if status.is_confined() {
            let (text, remedy) = (
                findings::confined(status.cgroup()),
                findings::MOUNT_THE_HOSTS,
            );
            return Some(format!(
                "socket balancing: not at work, as {text}. {remedy}"
            ));
        }
        let frontends = count(status.frontends().len(), "frontend");
        let whom = sockets(status, status.balances_pods());
        Some(format!("socket balancing: {frontends}, for {whom}"))
    }

    pub fn json(&self) -> Value {
        let Some(status) = &self.sockets else {
            return Value::Null;
        };
        let mut fields = json!({
            "cgroup": status.cgroup().to_string_lossy(),
            "pods": status.balances_pods() && !status.is_confined(),
            "lapsed": status.has_lapsed(),
        });
        if status.is_confined() {
            fields["confined"] = true.into();
        }
        fields
    }

    pub fn address_of(&self, route: &Route) -> Option<SocketAddr> {
        self.at_work()?.address_of(route)
    }

    fn at_work(&self) -> Option<&Status> {
        self.sockets.as_ref().filter(|status| !status.is_confined())
    }

    /// In words and as JSON, how the programs take a connection before it makes the packet.
    pub fn explain(&self, found: &Explanation, from_node: bool) -> Option<(String, Value)> {
        let packet = found.packet();
        let status = self
            .at_work()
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
