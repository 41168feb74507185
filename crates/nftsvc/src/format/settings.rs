//! The records of the settings. Their comments are the schema's descriptions.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;
use serde::{Deserialize, Serialize};

use super::values::{Number, Text, some, texts, unless, values};
use crate::model::{self, Config, Masquerade, Pods};

/// Everything that is not a Service. The defaults are kube-proxy's.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "settings")]
pub(super) struct Settings {
    /// The name of the tables. The default is nftsvc.
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<String>,
    /// The IP versions that are served. The default is both.
    #[serde(skip_serializing_if = "Option::is_none")]
    families: Option<Vec<Text<IpVersion>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<Node>,
    /// Recognises pods by their source address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_networks: Option<Vec<Text<IpNet>>>,
    /// Recognises pods by the interface that they arrive on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_interface: Option<String>,
    /// Recognises pods by the beginning of that interface's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_interface_prefix: Option<String>,
    /// How the decision to masquerade gets past routing. The default is mark:14.
    #[serde(skip_serializing_if = "Option::is_none")]
    masquerade: Option<Text<Masquerade>>,
    /// Whether pods are masqueraded at cluster IPs too.
    #[serde(skip_serializing_if = "Option::is_none")]
    masquerade_all: Option<bool>,
    /// The networks in which the machine's addresses serve node ports. The default is the node's addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    node_port_addresses: Option<Vec<Text<IpNet>>>,
    /// The networks in which packets to addresses without a Service are dropped.
    #[serde(rename = "serviceCIDRs", skip_serializing_if = "Option::is_none")]
    service_cidrs: Option<Vec<Text<IpNet>>>,
    /// The networks in which nothing is served, refused or dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    leave_alone: Option<Vec<Text<IpNet>>>,
    /// How many pairs of client and endpoint are remembered for each IP version. The default is 262144.
    #[serde(skip_serializing_if = "Option::is_none")]
    affinity_capacity: Option<Number<u32>>,
    /// Whether new connections are counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    count_connections: Option<bool>,
    /// Whether host ports are served at 127.0.0.0/8 too.
    #[serde(skip_serializing_if = "Option::is_none")]
    loopback_host_ports: Option<bool>,
    /// The rules yield to another proxy once nobody has renewed them for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease_seconds: Option<Number<Duration>>,
    /// The priority of the chains that translate destinations. The default is -100.
    #[serde(skip_serializing_if = "Option::is_none")]
    dnat_priority: Option<Number<i32>>,
    /// The priority of the chains that refuse and drop. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    filter_priority: Option<Number<i32>>,
    /// The priority of the chain that masquerades. The default is 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    snat_priority: Option<Number<i32>>,
}

/// The machine that the rules are for.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    expecting = "an object with a name, a zone or addresses"
)]
pub(super) struct Node {
    /// What endpoints' forNodes is compared with.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// What endpoints' forZones is compared with.
    #[serde(skip_serializing_if = "Option::is_none")]
    zone: Option<String>,
    /// Its primary addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    addresses: Option<Vec<Text<IpAddr>>>,
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        // No `..`, so that a new setting does not compile until it is written.
        let Config {
            table_name,
            versions,
            node,
            pods,
            masquerade,
            masquerade_all,
            node_port_addresses,
            service_cidrs,
            left_alone,
            left_alone_sorted: _,
            affinity_capacity,
            count_connections,
            loopback_host_ports,
            lease,
            dnat_priority,
            filter_priority,
            snat_priority,
        } = config;
        let (pod_networks, pod_interface, pod_interface_prefix) = match pods {
            Pods::Unknown => (None, None, None),
            Pods::Networks(networks) => (Some(texts(networks)), None, None),
            Pods::Interface(name) => (None, Some(name.clone()), None),
            Pods::InterfacePrefix(name) => (None, None, Some(name.clone())),
        };
        let default = Config::default();
        Self {
            table: unless(&default.table_name, table_name).cloned(),
            families: unless(&default.versions, versions).map(|it| texts(it)),
            node: unless(&default.node, node).map(Node::from),
            pod_networks,
            pod_interface,
            pod_interface_prefix,
            masquerade: unless(default.masquerade, *masquerade).map(Text),
            masquerade_all: unless(false, *masquerade_all),
            node_port_addresses: node_port_addresses.as_deref().map(texts),
            service_cidrs: some(texts(service_cidrs)),
            leave_alone: some(texts(left_alone)),
            affinity_capacity: unless(default.affinity_capacity, *affinity_capacity).map(Number),
            count_connections: unless(false, *count_connections),
            loopback_host_ports: unless(false, *loopback_host_ports),
            lease_seconds: lease.map(Number),
            dnat_priority: unless(default.dnat_priority, *dnat_priority).map(Number),
            filter_priority: unless(default.filter_priority, *filter_priority).map(Number),
            snat_priority: unless(default.snat_priority, *snat_priority).map(Number),
        }
    }
}

impl TryFrom<Settings> for Config {
    type Error = String;

    fn try_from(it: Settings) -> Result<Self, String> {
        let pods = match (it.pod_networks, it.pod_interface, it.pod_interface_prefix) {
            (None, None, None) => Pods::Unknown,
            (Some(networks), None, None) => Pods::Networks(values(networks)),
            (None, Some(name), None) => Pods::Interface(name),
            (None, None, Some(name)) => Pods::InterfacePrefix(name),
            _ => {
                return Err(
                    "give only one of podNetworks, podInterface and podInterfacePrefix".into(),
                );
            }
        };
        let default = Self::default().leave_alone(values(it.leave_alone.unwrap_or_default()));
        let default = (it.families.map(values).into_iter()).fold(default, Self::ip_versions);
        let config = Self {
            table_name: it.table.unwrap_or(default.table_name),
            node: it.node.map(Into::into).unwrap_or_default(),
            pods,
            masquerade: it.masquerade.map_or(default.masquerade, |it| it.0),
            masquerade_all: it.masquerade_all.unwrap_or_default(),
            node_port_addresses: it.node_port_addresses.map(values),
            service_cidrs: values(it.service_cidrs.unwrap_or_default()),
            affinity_capacity: (it.affinity_capacity).map_or(default.affinity_capacity, |it| it.0),
            count_connections: it.count_connections.unwrap_or_default(),
            loopback_host_ports: it.loopback_host_ports.unwrap_or_default(),
            lease: it.lease_seconds.map(|it| it.0),
            dnat_priority: it.dnat_priority.map_or(default.dnat_priority, |it| it.0),
            filter_priority: (it.filter_priority).map_or(default.filter_priority, |it| it.0),
            snat_priority: it.snat_priority.map_or(default.snat_priority, |it| it.0),
            ..default
        };
        config.validate().map_err(|error| error.to_string())?;
        Ok(config)
    }
}

impl From<&model::Node> for Node {
    fn from(node: &model::Node) -> Self {
        let model::Node {
            name,
            zone,
            addresses,
        } = node.clone();
        let addresses = some(texts(&addresses));
        Self {
            name,
            zone,
            addresses,
        }
    }
}

impl From<Node> for model::Node {
    fn from(
        Node {
            name,
            zone,
            addresses,
        }: Node,
    ) -> Self {
        let addresses = values(addresses.unwrap_or_default());
        Self {
            name,
            zone,
            addresses,
        }
    }
}
