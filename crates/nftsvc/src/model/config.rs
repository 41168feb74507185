use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;

use super::node::Node;
use crate::networks;

/// The lowest priority that the kernel allows a nat chain: just after conntrack.
pub(crate) const UNASSIGNED_PRIORITY: i32 = -199;

/// Everything that is not a Service. The defaults are kube-proxy's.
///
/// ```
/// use nftsvc::{Config, Masquerade, Node, Pods};
///
/// let config = Config::new()
///     .node(Node::new().address([192, 168, 1, 10]))
///     .pods(Pods::Networks(vec!["10.244.0.0/16".parse()?]))
///     .masquerade(Masquerade::Sets);
/// config.validate()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) table_name: String,
    pub(crate) versions: Vec<IpVersion>,
    pub(crate) node: Node,
    pub(crate) pods: Pods,
    pub(crate) masquerade: Masquerade,
    pub(crate) masquerade_all: bool,
    pub(crate) node_port_addresses: Option<Vec<IpNet>>,
    pub(crate) service_cidrs: Vec<IpNet>,
    pub(crate) left_alone: Vec<IpNet>,
    /// The same without overlaps and sorted, for binary search.
    pub(crate) left_alone_sorted: Vec<IpNet>,
    pub(crate) affinity_capacity: u32,
    pub(crate) count_connections: bool,
    pub(crate) loopback_host_ports: bool,
    pub(crate) lease: Option<Duration>,
    pub(crate) dnat_priority: i32,
    pub(crate) filter_priority: i32,
    pub(crate) snat_priority: i32,
}

/// How to tell that a packet comes from a pod.
///
/// Pods are not masqueraded at cluster IPs, and are exempt from
/// [`Policy::Local`](crate::Policy::Local) on the other frontends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "detectLocalMode")]
#[non_exhaustive]
pub enum Pods {
    /// There is no way. Nobody is masqueraded at cluster IPs, and only the node is exempt.
    #[default]
    Unknown,
    /// By its source address. An IP version that is not listed is [`Unknown`](Self::Unknown).
    Networks(Vec<IpNet>),
    /// By the interface that it arrives on, such as a bridge.
    Interface(String),
    /// By the beginning of that interface's name.
    InterfacePrefix(String),
}

impl Pods {
    pub(crate) fn networks(&self) -> &[IpNet] {
        match self {
            Self::Networks(networks) => networks,
            _ => &[],
        }
    }
}

/// How the decision to masquerade gets from before routing to after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Masquerade {
    /// By this bit (0 to 31) of the packet mark, which others may set too.
    Mark(u8),
    /// By looking the connection up again. No rule reads or writes the mark.
    Sets,
}

impl Default for Masquerade {
    /// Bit 14, which CNI plugins expect of kube-proxy.
    fn default() -> Self {
        Self::Mark(14)
    }
}

/// A setting that cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid {setting}: {cause}")]
pub struct ConfigError {
    pub(crate) setting: &'static str,
    pub(crate) cause: String,
}

impl ConfigError {
    /// The setting, in words, which may change between releases.
    pub fn setting(&self) -> &str {
        self.setting
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            table_name: "nftsvc".into(),
            versions: vec![IpVersion::V4, IpVersion::V6],
            node: Node::default(),
            pods: Pods::default(),
            masquerade: Masquerade::default(),
            masquerade_all: false,
            node_port_addresses: None,
            service_cidrs: Vec::new(),
            left_alone: Vec::new(),
            left_alone_sorted: Vec::new(),
            affinity_capacity: 1 << 18,
            count_connections: false,
            loopback_host_ports: false,
            lease: None,
            dnat_priority: -100,
            filter_priority: 0,
            snat_priority: 100,
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names our tables, one for each IP version. The default is `nftsvc`.
    pub fn table_name(mut self, name: impl Into<String>) -> Self {
        self.table_name = name.into();
        self
    }

    /// Serves only these IP versions. The other's frontends are ignored, and its table is neither
    /// read nor written. The default is both.
    ///
    /// With both, a kernel that cannot make the IPv6 table gets the IPv4 one alone, and the first
    /// commit reports that as a [`Problem`](crate::Problem). [`Dataplane::config`](crate::Dataplane::config)
    /// then has IPv4 alone.
    pub fn ip_versions(mut self, versions: impl IntoIterator<Item = IpVersion>) -> Self {
        self.versions = versions.into_iter().collect();
        self.versions.sort();
        self.versions.dedup();
        self
    }

    /// Describes this machine.
    pub fn node(mut self, node: Node) -> Self {
        self.node = node;
        self
    }

    /// Sets how packets from pods are recognised.
    pub fn pods(mut self, pods: Pods) -> Self {
        self.pods = pods;
        self
    }

    /// Sets how masquerading is done. Packets fare the same either way.
    pub fn masquerade(mut self, masquerade: Masquerade) -> Self {
        self.masquerade = masquerade;
        self
    }

    /// Masquerades pods at cluster IPs too.
    pub fn masquerade_all(mut self, all: bool) -> Self {
        self.masquerade_all = all;
        self
    }

    /// Serves node ports on whichever addresses the machine has in these networks, now or later,
    /// instead of on the [node's primary addresses](Node::address). Loopback never serves them.
    pub fn node_port_addresses(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.node_port_addresses = Some(networks.into_iter().collect());
        self
    }

    /// Drops packets to addresses in these networks that no Service has.
    pub fn service_cidrs(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.service_cidrs = networks.into_iter().collect();
        self
    }

    /// Leaves packets to these networks wholly alone, for a node-local cache or another proxy: no
    /// frontend in them is served, and nothing is refused or dropped.
    pub fn leave_alone(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.left_alone = networks.into_iter().collect();
        self.left_alone_sorted = networks::outermost(self.left_alone.iter().copied());
        self
    }

    /// Sets how many pairs of client and port are remembered for each IP version: 262,144 by
    /// default, at about 100 bytes each while in use. Further clients are served without affinity.
    ///
    /// It is fixed when the table is made. Another value for a table that exists is reported.
    pub fn affinity_capacity(mut self, entries: u32) -> Self {
        self.affinity_capacity = entries;
        self
    }

    /// Counts new connections by frontend and endpoint, for [`Statistics`](crate::Statistics).
    ///
    /// It is off by default, and then costs nothing. On, it takes one more element for each frontend
    /// and each of its endpoints, and two more lookups for a connection's first packet. Turning it
    /// off discards the counts.
    pub fn count_connections(mut self, on: bool) -> Self {
        self.count_connections = on;
        self
    }

    /// Serves [host ports](crate::Frontend::host_port) at `127.0.0.0/8` too. The embedder must set
    /// `route_localnet` on the interfaces that lead to the endpoints. Since that opens loopback to
    /// other hosts, we then drop what arrives from or for it on any interface but `lo`.
    pub fn loopback_host_ports(mut self, on: bool) -> Self {
        self.loopback_host_ports = on;
        self
    }

    /// Has the rules yield to another proxy once [nobody has renewed](crate::Dataplane::renew_lease)
    /// them for this long: a second to a day. They then translate after nat chains at -100, so they
    /// serve on if there is no other proxy. By default they keep their place for ever.
    pub fn lease(mut self, timeout: Duration) -> Self {
        self.lease = Some(timeout);
        self
    }

    /// Sets the priority of the chains that translate destinations: -100 by default. They also use
    /// the next higher one.
    ///
    /// The kernel runs all such chains at -100, so this only orders ours among the others.
    pub fn dnat_priority(mut self, priority: i32) -> Self {
        self.dnat_priority = priority;
        self
    }

    /// Sets the priority of the input, forward and output chains that refuse and drop: 0 by
    /// default. They must run after destinations are translated, at -100.
    pub fn filter_priority(mut self, priority: i32) -> Self {
        self.filter_priority = priority;
        self
    }

    /// Sets the priority of the chain that masquerades: 100 by default.
    ///
    /// The kernel runs all such chains at 100, so this only orders ours among the others.
    pub fn snat_priority(mut self, priority: i32) -> Self {
        self.snat_priority = priority;
        self
    }

    /// The name of our tables.
    pub fn get_table_name(&self) -> &str {
        &self.table_name
    }

    /// The IP versions that are served.
    pub fn get_ip_versions(&self) -> &[IpVersion] {
        &self.versions
    }

    /// This machine.
    pub fn get_node(&self) -> &Node {
        &self.node
    }

    /// How packets from pods are recognised.
    pub fn get_pods(&self) -> &Pods {
        &self.pods
    }

    /// How masquerading is done.
    pub fn get_masquerade(&self) -> Masquerade {
        self.masquerade
    }

    /// The timeout of the [lease](Self::lease), if there is one.
    pub fn get_lease(&self) -> Option<Duration> {
        self.lease
    }

    /// The networks that are [left alone](Self::leave_alone), as they were given.
    pub fn left_alone(&self) -> &[IpNet] {
        &self.left_alone
    }

    /// Whether pods are masqueraded at cluster IPs too.
    pub fn get_masquerade_all(&self) -> bool {
        self.masquerade_all
    }

    /// The [networks for node ports](Self::node_port_addresses), if any were given.
    pub fn get_node_port_addresses(&self) -> Option<&[IpNet]> {
        self.node_port_addresses.as_deref()
    }

    /// The networks in which addresses without a Service are dropped.
    pub fn get_service_cidrs(&self) -> &[IpNet] {
        &self.service_cidrs
    }

    /// How many pairs of client and endpoint are remembered for each IP version.
    pub fn get_affinity_capacity(&self) -> u32 {
        self.affinity_capacity
    }

    /// Whether new connections are counted.
    pub fn get_count_connections(&self) -> bool {
        self.count_connections
    }

    /// Whether host ports are served at `127.0.0.0/8` too.
    pub fn get_loopback_host_ports(&self) -> bool {
        self.loopback_host_ports
    }

    /// The priority of the chains that translate destinations.
    pub fn get_dnat_priority(&self) -> i32 {
        self.dnat_priority
    }

    /// The priority of the chains that refuse and drop.
    pub fn get_filter_priority(&self) -> i32 {
        self.filter_priority
    }

    /// The priority of the chain that masquerades.
    pub fn get_snat_priority(&self) -> i32 {
        self.snat_priority
    }

    /// The networks in which the machine's addresses serve node ports, without overlaps.
    pub fn node_port_networks(&self) -> Vec<IpNet> {
        let primary = || self.node.addresses.iter().map(|&ip| ip.into()).collect();
        let wanted = self.node_port_addresses.clone().unwrap_or_else(primary);
        let loopback = [
            IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8),
            IpNet::from(IpAddr::from(Ipv6Addr::LOCALHOST)),
        ];
        networks::subtract(&wanted, &[&loopback[..], &self.left_alone_sorted].concat())
    }

    /// Checks the settings, as [`compile`](crate::compile) and
    /// [`Dataplane::open`](crate::Dataplane::open) do.
    ///
    /// # Errors
    ///
    /// Names the first setting that cannot work, and why.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let refuse = |setting, cause: String| Err(ConfigError { setting, cause });
        let name = &self.table_name;
        if !is_word(name, 128) || !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
            let rule = "a letter, then up to 127 letters, digits, '-', '_' or '.'";
            return refuse("table name", format!("{name:?} is not {rule}"));
        }
        if self.versions.is_empty() {
            return refuse("IP versions", "there is none".into());
        }
        if let Masquerade::Mark(bit @ 32..) = self.masquerade {
            return refuse("masquerade bit", format!("{bit} is not from 0 to 31"));
        }
        if let Pods::Interface(name) | Pods::InterfacePrefix(name) = &self.pods {
            let longest = 15 - usize::from(matches!(self.pods, Pods::InterfacePrefix(_)));
            if !is_word(name, longest) {
                let rule = format!("1 to {longest} letters, digits, '-', '_' or '.'");
                return refuse("pod interface", format!("{name:?} is not {rule}"));
            }
        }
        if self.affinity_capacity == 0 {
            return refuse("affinity capacity", "it must be at least 1".into());
        }
        if let Some(lease) = (self.lease).filter(|it| !(1..=86_400).contains(&it.as_secs())) {
            return refuse("lease", format!("{lease:?} is not from a second to a day"));
        }
        let (unassigned, drop) = (UNASSIGNED_PRIORITY, "the Service networks' drop");
        for (setting, priority, floor, after) in [
            ("DNAT priority", self.dnat_priority, -200, "conntrack"),
            ("SNAT priority", self.snat_priority, unassigned, drop),
            ("filter priority", self.filter_priority, -100, "DNAT"),
        ] {
            if priority <= floor {
                let cause = format!("{priority} does not run after {after}, at {floor}");
                return refuse(setting, cause);
            }
            if priority == i32::MAX {
                let cause = format!("{priority} does not run before conntrack confirms the flow");
                return refuse(setting, cause);
            }
        }
        Ok(())
    }
}

fn is_word(text: &str, longest: usize) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=longest).contains(&text.len()) && text.bytes().all(plain)
}
