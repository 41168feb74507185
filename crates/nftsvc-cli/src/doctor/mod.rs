//! What would break on this node. `nftsvc doctor` prints it, and the daemon logs it.

pub mod command;
mod firewall;
pub mod interfaces;
mod kernel;
pub mod leftovers;
mod node_ports;
mod order;

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use nftsvc::nftwire::Connection;
use nftsvc::{Config, FrontendKind, IpVersion, Route};
use nftsvc_kube::{Cluster, Mode, ProxyConfig};

use crate::finding::Finding;
use crate::options::{ProxyOptions, kube_proxy_serves_everywhere};
use crate::rules::Foreign;
use crate::socket_lb::SocketLbOptions;

/// How the daemon runs here, or would.
#[derive(Clone)]
pub struct Setup {
    mode: Mode,
    tcp_be_liberal: bool,
    /// Whether kube-proxy would serve node ports on every address.
    served_everywhere: bool,
    /// Of translating destinations, and of masquerading.
    priorities: (i32, i32),
    keeps_kube_proxy: bool,
    socket_lb: SocketLbOptions,
}

impl Setup {
    pub fn new(
        config: &ProxyConfig,
        proxy: &ProxyOptions,
        socket_lb: &SocketLbOptions,
        keeps_kube_proxy: bool,
    ) -> Self {
        Self {
            mode: config.mode,
            tcp_be_liberal: config.conntrack.tcp_be_liberal,
            served_everywhere: kube_proxy_serves_everywhere(config),
            priorities: proxy.daemon_priorities(config.mode),
            keeps_kube_proxy,
            socket_lb: socket_lb.clone(),
        }
    }
}

/// What the daemon serves, as far as it is known.
#[derive(Default)]
struct Served {
    /// Whether the cluster's objects were seen, so that an empty list means that there are none.
    is_complete: bool,
    node_ports: BTreeSet<u16>,
    health_ports: BTreeSet<u16>,
    /// One for each IP version that has any.
    endpoints: Vec<IpAddr>,
}

/// The daemon on this node.
pub struct Subject {
    setup: Setup,
    config: Config,
    served: Served,
}

impl Subject {
    pub fn new<'a>(
        setup: Setup,
        config: Config,
        cluster: &Cluster,
        routes: impl Iterator<Item = &'a Route>,
    ) -> Self {
        let mut served = Served {
            is_complete: true,
            ..Served::default()
        };
        for route in routes {
            let (to, known) = (route.destination(), &mut served.endpoints);
            if route.kind() == FrontendKind::NodePort {
                served.node_ports.insert(to.port());
            }
            if !known.iter().any(|&ip| IpVersion::of(ip) == to.version()) {
                known.extend(route.endpoints().first().map(|it| it.ip()));
            }
            (served.health_ports).extend(cluster.health_check_port(route.service()));
        }
        Self {
            setup,
            config,
            served,
        }
    }

    /// The checks that the daemon makes too. It finds out about the kernel by committing, and about
    /// leftovers by removing them.
    fn examine(&self, kernel: &Connection, tables: &[Foreign]) -> Result<Vec<Finding>> {
        let interfaces = interfaces::list()?;
        let mut findings = firewall::check(self, tables, &interfaces);
        findings.extend(node_ports::check(self, kernel, tables, &interfaces));
        findings.extend(order::check(self, tables));
        findings.extend(kernel::check_invalid_packets(&self.setup));
        findings.extend(self.setup.socket_lb.confinement());
        Ok(findings)
    }

    #[cfg(feature = "daemon")]
    pub fn warn(&self, told: &mut std::collections::HashSet<String>) {
        let findings = || {
            let mut kernel = Connection::open()?;
            let tables = crate::rules::read(&mut kernel, &self.config)?;
            self.examine(&kernel, &tables)
        };
        match findings() {
            Err(error) => tracing::warn!("cannot examine this node: {error:#}"),
            Ok(findings) => {
                let warnings = findings.iter().filter(|finding| finding.is_warning);
                let warnings: Vec<_> = warnings.map(Finding::to_string).collect();
                for warning in warnings.iter().filter(|it| !told.contains(*it)) {
                    tracing::warn!("{warning}");
                }
                tracing::info!(warnings = warnings.len(), "examined this node");
                *told = warnings.into_iter().collect();
            }
        }
    }
}

/// The first few, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(8).map(|it| it.to_string())).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
