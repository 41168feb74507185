//! Joins the configuration with our Node.

use std::net::IpAddr;

use ipnet::IpNet;
use nftsvc::{Config, IpVersion, Node, Pods, Policy};

use super::{Cluster, Entry};
use crate::address::{VERSIONS, everything, first_of_each_version, mentions};
use crate::config::DetectLocal;
use crate::notice::{Notice, Quoted, Severity, some_of};
use crate::object::Place;

impl Cluster {
    /// The dataplane's configuration, from kube-proxy's, our Node and the ServiceCIDRs.
    pub fn config(&self) -> Config {
        let mut node = Node::new().name(&self.node_name);
        if let Some(zone) = self.node.as_ref().and_then(|node| node.zone.as_ref()) {
            node = node.zone(zone);
        }
        let pods = match &self.proxy.detect_local {
            DetectLocal::BridgeInterface(name) => Pods::Interface(name.clone()),
            DetectLocal::InterfaceNamePrefix(prefix) => Pods::InterfacePrefix(prefix.clone()),
            _ if self.pod_networks().is_empty() => Pods::Unknown,
            _ => Pods::Networks(self.pod_networks().to_vec()),
        };
        // Only the default proxy drops a ServiceCIDR's unassigned addresses: a named one sees too few.
        let cidrs = self.cidrs.values().filter(|_| self.proxy_name.is_none());
        let skipped = self.skipped.values().flatten();
        let left_alone = skipped.chain(self.base.left_alone());
        let config = (self.base.clone())
            .node(self.addresses().into_iter().fold(node, Node::address))
            .pods(pods)
            .masquerade_all(self.proxy.masquerade_all)
            .service_cidrs(cidrs.flatten().copied())
            .leave_alone(left_alone.copied());
        match &self.proxy.node_port_addresses {
            None => config,
            Some(networks) if self.proxy.node_ports_also_on_primary => {
                let primary = self.addresses().into_iter().map(IpNet::from);
                config.node_port_addresses(networks.iter().copied().chain(primary))
            }
            Some(networks) => {
                let open = unmentioned(networks).map(everything);
                config.node_port_addresses(networks.iter().copied().chain(open))
            }
        }
    }

    /// The name of our Node.
    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// Whether our Node has been seen.
    pub fn has_node(&self) -> bool {
        self.node.is_some()
    }

    /// Whether load balancers should use this node: it is neither being deleted nor about to be.
    pub fn node_eligible(&self) -> bool {
        !self.node_deleted && self.node.as_ref().is_none_or(|node| !node.leaving)
    }

    /// Where the configuration does not fit the Node.
    pub fn doubts(&self) -> Vec<Notice> {
        let mut doubts = Vec::new();
        let mut doubt = |text: String| doubts.push(Notice::new(Severity::Doubt, text));
        let name = Quoted(&self.node_name);
        let addresses = self.addresses();
        if self.has_node() && addresses.is_empty() && self.proxy.node_port_addresses.is_none() {
            let effect = "no node port is served";
            doubt(format!("Node {name} has no IP address, so {effect}"));
        }
        let pods = self.pod_networks();
        let by_node = self.proxy.detect_local == DetectLocal::NodeCidr;
        if by_node && self.has_node() && pods.is_empty() {
            let setting = "detectLocalMode is NodeCIDR";
            doubt(format!("{setting}, but Node {name} has no podCIDR"));
        }
        // Only the versions that we serve and the node has matter. Without addresses it may have any.
        let used = |version: &IpVersion| {
            let owned = addresses.iter().any(|&ip| IpVersion::of(ip) == *version);
            self.base.get_ip_versions().contains(version) && (owned || addresses.is_empty())
        };
        let setting = match by_node {
            true => "the Node's podCIDRs",
            false => "clusterCIDR",
        };
        for version in unmentioned(pods).filter(|it| used(it) && !addresses.is_empty()) {
            doubt(format!(
                "the node has an {version} address, but there is no {version} network in \
                 {setting}: {version} pods are not told from other clients"
            ));
        }
        let given = self.proxy.node_port_addresses.as_deref();
        let given = given.filter(|_| !self.proxy.node_ports_also_on_primary);
        let served = |&version: &IpVersion| mentions(&self.config().node_port_networks(), version);
        for version in unmentioned(given.unwrap_or_default()).filter(|it| used(it) && served(it)) {
            doubt(format!(
                "nodePortAddresses has no {version} network, so every {version} address of the \
                 node serves node ports"
            ));
        }
        doubts
    }

    /// If our Node is missing and packets would fare otherwise with it, an error that says why and
    /// lists the Nodes that were seen. It looks at every Service.
    pub fn missing_node(&self) -> Option<Notice> {
        if self.has_node() {
            return None;
        }
        let reason = if self.proxy.detect_local == DetectLocal::NodeCidr {
            "detectLocalMode NodeCIDR needs its podCIDRs".into()
        } else {
            // An endpoint that is on a node of our name shows that the name is right.
            let mut endpoints = self.slices.values().flat_map(|slice| &slice.endpoints);
            let name_known = endpoints.any(|endpoint| endpoint.place == Place::Here);
            let need = |(id, entry)| Some((id, self.need_of_node(entry, name_known)?));
            let (id, need) = self.services.iter().find_map(need)?;
            format!("Service {id} {need}")
        };
        let others = self.other_nodes.iter().map(|name| &**name);
        let seen = match others.len() {
            0 => "no other Node was seen".into(),
            _ => format!("the Nodes are {}", some_of(others)),
        };
        let name = Quoted(&self.node_name);
        let text = format_args!("no usable Node is named {name}, and {reason}; {seen}");
        Some(Notice::error(text))
    }

    fn need_of_node(&self, entry: &Entry, name_known: bool) -> Option<&'static str> {
        let spec = entry.spec.as_ref().filter(|spec| spec.fault.is_none())?;
        let endpoints = || self.slices_of(entry).flat_map(|(_, it)| &it.endpoints);
        let addresses = self.addresses();
        let lacks = |ip: &IpAddr| addresses.iter().all(|own| own.is_ipv4() != ip.is_ipv4());
        let node_ports = spec.ports.iter().any(|port| port.node_port.is_some());
        let external = node_ports || !spec.ingress.is_empty() || !spec.external_ips.is_empty();
        let local = spec.internal_policy == Policy::Local
            || (external && spec.external_policy == Policy::Local);
        // A Local policy ignores hints, but pods reach an external frontend as under Cluster.
        let follows_hints = external || spec.internal_policy == Policy::Cluster;
        let hints = || endpoints().filter_map(|it| it.hints.as_ref().filter(|_| follows_hints));
        let on_primary =
            self.proxy.node_port_addresses.is_none() || self.proxy.node_ports_also_on_primary;
        if node_ports && on_primary && spec.cluster_ips.iter().any(lacks) {
            Some("has a node port, which is served on the Node's addresses")
        } else if local && !name_known && endpoints().any(|e| e.place == Place::Elsewhere) {
            Some("has a Local traffic policy, which needs to know the endpoints on this node")
        } else if hints().any(|hints| !hints.zones.is_empty()) {
            Some("has topology hints, which need the Node's zone")
        } else if !name_known && hints().next().is_some() {
            Some("has hints for nodes, which need this node's name to be right")
        } else if (spec.ingress.iter()).any(|(ip, from)| from.networks().is_some() && lacks(ip)) {
            Some("has source ranges, which are compared with the Node's addresses")
        } else {
            None
        }
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let bound = Some(self.proxy.bind_address);
        let bound = bound.filter(|ip| !ip.is_unspecified() && !ip.is_loopback());
        let own = self.node.iter().flat_map(|node| &node.addresses);
        first_of_each_version(bound.into_iter().chain(own.copied()))
    }

    fn pod_networks(&self) -> &[IpNet] {
        match (&self.proxy.detect_local, &self.node) {
            (DetectLocal::ClusterCidr, _) => &self.proxy.cluster_cidrs,
            (DetectLocal::NodeCidr, Some(node)) => &node.pod_cidrs,
            _ => &[],
        }
    }
}

/// The other IP version, if all the networks are of one.
fn unmentioned(networks: &[IpNet]) -> impl Iterator<Item = IpVersion> {
    let missing = move |&version: &IpVersion| !networks.is_empty() && !mentions(networks, version);
    VERSIONS.into_iter().filter(missing)
}
