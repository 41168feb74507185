//! The flags that several commands share.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use nftsvc::{Config, ErrorKind, IpNet, IpVersion, Masquerade, Node};
use nftsvc_kube::{Cluster, Mode, ProxyConfig, limits};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::input;
use crate::output::Misuse;

/// Which tables are meant.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Tables")]
pub struct TableOptions {
    /// The name of our ip and ip6 tables.
    #[arg(long, value_name = "NAME", default_value = "nftsvc", value_parser = table_name)]
    pub table: String,
    /// Work in this network namespace, such as /run/netns/NAME or /proc/PID/ns/net.
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
}

impl TableOptions {
    /// Moves this thread, and those that it starts from now on, to the namespace.
    pub fn enter_namespace(&self) -> Result<()> {
        let Some(path) = &self.netns else {
            return Ok(());
        };
        let subject = || format!("--netns {}", path.display());
        let file = File::open(path).with_context(subject)?;
        match move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)) {
            Err(Errno::INVAL) => bail!("{}: it is not a network namespace", subject()),
            Err(Errno::PERM) => bail!("{}: entering it needs CAP_SYS_ADMIN", subject()),
            result => result.with_context(subject),
        }
    }

    /// The defaults for these tables, in the IP versions that the kernel has.
    pub fn config(&self) -> Config {
        let config = Config::new().table_name(&self.table);
        match has_ipv6() {
            true => config,
            false => config.ip_versions([IpVersion::V4]),
        }
    }
}

/// Whether kube-proxy would serve node ports and health checks on every address.
pub fn kube_proxy_serves_everywhere(config: &ProxyConfig) -> bool {
    config.mode != Mode::Nftables
        && config.node_port_addresses.is_none()
        && !config.node_ports_also_on_primary
}

/// Whether the kernel has IPv6 sockets, which it lacks after a boot with `ipv6.disable=1`.
pub fn has_ipv6() -> bool {
    let socket = rustix::net::socket(AddressFamily::INET6, SocketType::DGRAM, None);
    socket.err() != Some(Errno::AFNOSUPPORT)
}

/// Adds the flag that gets past an error of the dataplane, where there is one.
pub fn with_remedy(error: nftsvc::Error) -> anyhow::Error {
    remedy(Some(error.kind()), error.into())
}

#[cfg(feature = "daemon")]
pub fn failure_with_remedy(failure: nftsvc::driver::Failure) -> anyhow::Error {
    remedy(failure.error().map(nftsvc::Error::kind), failure.into())
}

fn remedy(kind: Option<ErrorKind>, error: anyhow::Error) -> anyhow::Error {
    match kind {
        Some(ErrorKind::ForeignTable | ErrorKind::NewerLayout) => anyhow::anyhow!(
            "{error:#}; --table chooses another name, --rebuild on apply or run replaces that \
             table, and `nftsvc cleanup --force` deletes it"
        ),
        _ => error,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
enum MasqueradeBy {
    /// A bit of the packet mark, as kube-proxy does.
    #[default]
    Mark,
    /// Looking the connection up again. No rule touches the mark.
    Sets,
}

/// How Services become rules.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Proxy")]
pub struct ProxyOptions {
    /// A KubeProxyConfiguration, or the ConfigMap that holds one.
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The name of our Node [default: the configuration's, or the machine's].
    #[arg(long, value_name = "NAME")]
    pub hostname_override: Option<String>,
    /// Refuse doubtful combinations of settings, instead of warning of them.
    #[arg(long)]
    pub strict: bool,
    /// How the decision to masquerade is carried past routing.
    #[arg(long, value_name = "BY", default_value = "mark")]
    masquerade: MasqueradeBy,
    /// The bit of the packet mark [default: the configuration's masqueradeBit, or 14].
    #[arg(long, value_name = "0-31", value_parser = clap::value_parser!(u8).range(..32))]
    mark_bit: Option<u8>,
    /// The priority of the chains that translate destinations [default: -100; for `run` in iptables or
    /// IPVS mode, -101].
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    dnat_priority: Option<i32>,
    /// The priority of the chains that refuse and drop [default: 0].
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    filter_priority: Option<i32>,
    /// The priority of the chain that masquerades [default: 100; for `run` in iptables or IPVS mode, 99].
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    snat_priority: Option<i32>,
    /// How many clients' endpoints are remembered for each IP version [default: 262144].
    #[arg(long, value_name = "N")]
    affinity_capacity: Option<u32>,
    /// Count new connections by Service and endpoint, for `status` and the metrics.
    #[arg(long)]
    count_connections: bool,
    /// Serve host ports at 127.0.0.0/8 too. Set route_localnet on the interfaces that lead to the endpoints.
    #[arg(long)]
    loopback_host_ports: bool,
    /// Neither serve, refuse nor drop packets to these addresses or networks.
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    leave_alone: Vec<IpNet>,
    /// Do not serve these Services, and leave their cluster IPs alone.
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', value_parser = service_id)]
    skip_service: Vec<String>,
    /// Serve only the Services whose label service.kubernetes.io/service-proxy-name has this value.
    #[arg(long, value_name = "NAME", value_parser = label_value)]
    pub service_proxy_name: Option<String>,
}

impl ProxyOptions {
    /// The file's configuration, or the defaults. The caller reports its notices.
    pub fn proxy_config(&self) -> Result<ProxyConfig> {
        let Some(path) = &self.config else {
            return Ok(ProxyConfig::default());
        };
        let bytes = input::read(path, limits::CONFIG_BYTES)?;
        ProxyConfig::read(&bytes).with_context(|| input::name(path))
    }

    /// The priorities at which the daemon translates destinations, and masquerades.
    pub fn daemon_priorities(&self, mode: Mode) -> (i32, i32) {
        // In the other modes kube-proxy's rules come before those that plugins append to iptables'
        // chains. At the same priority, the order would depend on who started first.
        let lead = i32::from(mode != Mode::Nftables);
        (
            self.dnat_priority.unwrap_or(-100 - lead),
            self.snat_priority.unwrap_or(100 - lead),
        )
    }

    /// An empty cluster whose configuration is valid.
    pub fn cluster(&self, table: &TableOptions, proxy: ProxyConfig) -> Result<Cluster> {
        self.cluster_over(table.config(), proxy)
    }

    /// The same, with other `defaults` for the flags that are not given.
    pub fn cluster_over(&self, defaults: Config, mut proxy: ProxyConfig) -> Result<Cluster> {
        proxy.masquerade_bit = self.mark_bit.unwrap_or(proxy.masquerade_bit);
        let base = self.over(defaults)?;
        let name = proxy.node_name(self.hostname_override.as_deref());
        let name = name.context("cannot name this node: use --hostname-override")?;
        let cluster = Cluster::new(name, proxy, base).skip(&self.skip_service);
        let cluster = self
            .service_proxy_name
            .iter()
            .fold(cluster, Cluster::proxy_name);
        cluster.config().validate()?;
        Ok(cluster)
    }

    /// The settings of a file in our own format, under the flags that are not at their defaults.
    pub fn over_file(&self, settings: Config, table: &TableOptions) -> Result<Config> {
        if self.config.is_some() {
            bail!(Misuse("it has settings, so --config has no say".into()));
        }
        let node = settings.get_node().clone();
        let node = self.hostname_override.iter().fold(node, Node::name);
        let name = Some(&table.table).filter(|name| *name != Config::new().get_table_name());
        let settings = name
            .into_iter()
            .fold(settings.node(node), Config::table_name);
        self.over(settings)
    }

    fn over(&self, base: Config) -> Result<Config> {
        let masquerade = match (self.masquerade, self.mark_bit) {
            (MasqueradeBy::Mark, None) => base.get_masquerade(),
            (MasqueradeBy::Mark, Some(bit)) => Masquerade::Mark(bit),
            (MasqueradeBy::Sets, None) => Masquerade::Sets,
            (MasqueradeBy::Sets, Some(_)) => {
                bail!(Misuse("--masquerade sets has no use for --mark-bit".into()))
            }
        };
        let config = (base.clone())
            .masquerade(masquerade)
            .count_connections(self.count_connections || base.get_count_connections())
            .loopback_host_ports(self.loopback_host_ports || base.get_loopback_host_ports())
            .leave_alone(base.left_alone().iter().chain(&self.leave_alone).copied())
            .dnat_priority(self.dnat_priority.unwrap_or(base.get_dnat_priority()))
            .filter_priority(self.filter_priority.unwrap_or(base.get_filter_priority()))
            .snat_priority(self.snat_priority.unwrap_or(base.get_snat_priority()))
            .affinity_capacity(
                self.affinity_capacity
                    .unwrap_or(base.get_affinity_capacity()),
            );
        config
            .validate()
            .map_err(|error| Misuse(error.to_string()))?;
        Ok(config)
    }
}

fn table_name(text: &str) -> Result<String, nftsvc::ConfigError> {
    Config::new()
        .table_name(text)
        .validate()
        .map(|()| text.into())
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let address = || text.trim().parse::<std::net::IpAddr>().map(IpNet::from);
    let network = text.trim().parse().or_else(|_| address());
    Ok(network
        .map_err(|_| "it is not an IP address or a CIDR")?
        .trunc())
}

fn service_id(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => Ok(text.into()),
        _ => Err("it is not NAMESPACE/NAME"),
    }
}

/// It goes into a label selector, where other characters have a meaning.
fn label_value(text: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match (1..=63).contains(&text.len()) && text.chars().all(plain) {
        true => Ok(text.into()),
        false => Err("a label's value is 1 to 63 letters, digits, '-', '_' or '.'"),
    }
}
