//! kube-proxy's configuration.

mod fields;
mod locate;
mod read;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::notice::Notice;

/// A `KubeProxyConfiguration`, checked and with kube-proxy's defaults filled in.
///
/// ```
/// let config = nftsvc_kube::ProxyConfig::read(b"{mode: nftables, nftables: {masqueradeBit: 0}}")?;
/// assert_eq!((config.masquerade_bit, config.sync_period.as_secs()), (0, 30));
/// # Ok::<(), nftsvc_kube::ReadError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProxyConfig {
    /// The mode that the configuration was written for. It names the section that is read.
    pub mode: Mode,
    /// The node's name, if it is not the machine's. See [`node_name`](Self::node_name).
    pub hostname_override: Option<String>,
    /// Replaces the node's primary address of its IP version, unless it is unspecified or loopback.
    pub bind_address: IpAddr,
    /// Where `/healthz` and `/livez` are served, if anywhere.
    pub healthz_bind_address: Option<SocketAddr>,
    /// Where `/metrics` is served, if anywhere.
    pub metrics_bind_address: Option<SocketAddr>,
    /// Whether a failure to listen is fatal.
    pub bind_address_hard_fail: bool,
    /// The file that says how to reach the API server. `None` means in-cluster.
    pub kubeconfig: Option<PathBuf>,
    /// Requests a second to the API server. A negative number means no limit.
    pub qps: f32,
    /// Requests that may go over `qps` at once.
    pub burst: u32,
    /// The cluster's pod networks, at most one for each IP version.
    pub cluster_cidrs: Vec<IpNet>,
    /// How packets from pods are recognised.
    pub detect_local: DetectLocal,
    /// The networks in which the node's addresses serve node ports. `None` means its primary ones.
    pub node_port_addresses: Option<Vec<IpNet>>,
    /// Whether `primary` is listed: the primary addresses then serve node ports beside any networks.
    pub node_ports_also_on_primary: bool,
    /// Whether pods are masqueraded at cluster IPs too.
    pub masquerade_all: bool,
    /// The bit of the packet mark that asks for masquerading.
    pub masquerade_bit: u8,
    /// The time between checks of the kernel's rules.
    pub sync_period: Duration,
    /// The least time that kube-proxy leaves between two syncs.
    pub min_sync_period: Duration,
    /// The time between kube-proxy's replays of its cache.
    pub config_sync_period: Duration,
    /// Kernel settings for connection tracking.
    pub conntrack: Conntrack,
    /// The process's `oom_score_adj`.
    pub oom_score_adj: i32,
    /// How much is logged, from 0.
    pub verbosity: u32,
    /// How it is logged.
    pub log_format: LogFormat,
    /// Unknown fields, settings without effect, and doubtful combinations.
    pub notices: Vec<Notice>,
}

/// kube-proxy's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// `nftables`, the mode that nftsvc behaves like.
    Nftables,
    /// `iptables`, or no mode.
    Iptables,
    /// `ipvs`.
    Ipvs,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
        })
    }
}

/// The values of `logging.format`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LogFormat {
    /// `text`.
    #[default]
    Text,
    /// `json`.
    Json,
}

/// The values of `detectLocalMode`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DetectLocal {
    /// By [`ProxyConfig::cluster_cidrs`].
    ClusterCidr,
    /// By the Node's `podCIDRs`.
    NodeCidr,
    /// By this interface.
    BridgeInterface(String),
    /// By the interfaces whose names begin with this prefix.
    InterfaceNamePrefix(String),
}

/// Kernel settings for connection tracking. Zero leaves a setting alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conntrack {
    /// Tracked connections for each CPU.
    pub max_per_core: u32,
    /// The least number of tracked connections, unless `max_per_core` is zero.
    pub min: u32,
    /// How long an idle TCP connection is remembered.
    pub tcp_established_timeout: Duration,
    /// How long a half-closed TCP connection is remembered.
    pub tcp_close_wait_timeout: Duration,
    /// Whether segments outside the window count as valid.
    pub tcp_be_liberal: bool,
    /// How long an unanswered UDP flow is remembered.
    pub udp_timeout: Duration,
    /// How long an answered UDP flow is remembered.
    pub udp_stream_timeout: Duration,
}

impl ProxyConfig {
    /// The node's name: `flag`, else `hostnameOverride`, else the machine's, in lower case.
    ///
    /// # Errors
    ///
    /// If the name is blank, or the machine's is needed and cannot be read.
    pub fn node_name(&self, flag: Option<&str>) -> std::io::Result<String> {
        let flag = flag.filter(|flag| !flag.is_empty());
        let name = match flag.or(self.hostname_override.as_deref()) {
            Some(name) => name.into(),
            None => std::fs::read_to_string("/proc/sys/kernel/hostname")?,
        };
        match name.trim() {
            "" => Err(std::io::Error::other("the node's name is empty")),
            name => Ok(name.to_lowercase()),
        }
    }
}
