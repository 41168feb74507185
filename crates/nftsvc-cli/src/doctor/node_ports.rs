//! Addresses on which kube-proxy served node ports, and we do not.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use nftsvc::Pods;
use nftsvc::nftwire::conntrack::Filter;
use nftsvc::nftwire::prelude::*;
use nftsvc::nftwire::{Error, Operand, Statement};
use nftsvc_kube::Mode;

use super::interfaces::Bound;
use super::{Served, Subject, some_of};
use crate::finding::Finding;
use crate::rules::{Foreign, kube_proxy};

const CHECK: &str = "node-ports";
const DEFAULT_RANGE: RangeInclusive<u16> = 30000..=32767;
/// The beginnings of the names of interfaces whose addresses are for containers, or are Services'.
const INNER_INTERFACES: &str = "kube- nodelocaldns docker br- podman virbr cni cbr flannel tunl vxlan cali cilium_ weave antrea- veth";

/// Takes the ports from kube-proxy's iptables chains.
pub fn learn(served: &mut Served, tables: &[Foreign]) {
    for Foreign { table, .. } in tables {
        let ports = match table.name() {
            "filter" => &mut served.health_ports,
            _ => &mut served.node_ports,
        };
        let rules = table
            .chain("KUBE-NODEPORTS")
            .into_iter()
            .flat_map(Chain::rules);
        let fields = [th::DPORT, tcp::DPORT, udp::DPORT, sctp::DPORT];
        for statement in rules.flat_map(Rule::statements) {
            if let Statement::Match(condition) = statement
                && let Operand::Value(port) = &condition.operand
                && fields
                    .iter()
                    .any(|it| *it.expression() == condition.expression)
            {
                ports.extend(port.get::<u16>());
            }
        }
    }
}

pub fn check(
    subject: &Subject,
    kernel: &Connection,
    tables: &[Foreign],
    interfaces: &[Bound],
) -> Vec<Finding> {
    let (config, served, mode) = (&subject.config, &subject.served, subject.setup.mode);
    if served.is_complete && served.node_ports.is_empty() {
        return Vec::new();
    }
    // In nftables mode kube-proxy serves the same addresses as we do, and knows them better than a guess.
    let is_alike = tables.iter().any(|it| it.table.name() == kube_proxy::TABLE);
    if is_alike && mode == Mode::Nftables && !served.is_complete {
        return Vec::new();
    }
    let networks = config.node_port_networks();
    let is_unserved = |ip: &IpAddr| !networks.iter().any(|it| it.contains(ip));
    let unserved = Vec::from_iter(interfaces.iter().filter(|it| is_unserved(&it.address)));
    let guess = match served.is_complete {
        true => "",
        false => ", unless the Node, which -f can give, has another primary address",
    };
    let widen = format!(
        "Add them to nodePortAddresses, where [0.0.0.0/0, \"::/0\"] serves every address; it now comes to [{}]{guess}",
        some_of(&networks)
    );
    let localhost = "Have those clients use the node's address, or for TCP run with --socket-lb and \
                     --socket-lb-localhost";

    let mut findings = Vec::new();
    let addresses = unserved.iter().filter(|it| it.interface != "kube-ipvs0");
    let used = in_use(subject, kernel, addresses.map(|it| it.address).collect());
    // The check of modules tells of a conntrack that cannot be asked.
    let used = used.unwrap_or_default();
    for (remedy, is_loopback) in [(&*widen, false), (localhost, true)] {
        let used = used
            .iter()
            .filter(|(ip, _)| ip.is_loopback() == is_loopback);
        let used =
            Vec::from_iter(used.map(|(ip, ports)| format!("{ip} (port {})", some_of(ports))));
        if !used.is_empty() {
            let text = format!(
                "node ports are in use on {}, where they are not served",
                some_of(used)
            );
            findings.push(Finding::warning(CHECK, text, remedy));
        }
    }

    let is_inner = |bound: &Bound| {
        INNER_INTERFACES
            .split(' ')
            .any(|it| bound.interface.starts_with(it))
            || matches!(config.get_pods(), Pods::Networks(pods) if pods.iter().any(|it| it.contains(&bound.address)))
    };
    // Without an address of this version, the Node has no Services of it either.
    let has_version = |ip: IpAddr| {
        (config.get_node().addresses().iter()).any(|own| own.is_ipv4() == ip.is_ipv4())
    };
    let idle = unserved
        .iter()
        .filter(|it| !is_inner(it) && has_version(it.address) && !used.contains_key(&it.address));
    let idle = Vec::from_iter(idle.map(|it| format!("{} of {}", it.address, it.interface)));
    if subject.setup.served_everywhere && !idle.is_empty() {
        let text = format!(
            "unlike in {mode} mode, node ports are not served on the secondary addresses {}; \
             conntrack shows no client there now",
            some_of(idle)
        );
        findings
            .push(Finding::warning(CHECK, text, widen).matters_if(!served.node_ports.is_empty()));
    }
    let localnet = std::fs::read_to_string("/proc/sys/net/ipv4/conf/all/route_localnet");
    if localnet.is_ok_and(|it| it.trim() == "1")
        && !subject.setup.socket_lb.serves_localhost()
        && !used.keys().any(IpAddr::is_loopback)
    {
        let text = "route_localnet is on, as for node ports on loopback, which nftsvc does not serve; \
                    conntrack shows no client there now";
        findings.push(Finding::note(CHECK, text, localhost));
    }
    findings
}

/// The node ports to which conntrack has a translated connection, on loopback or on these addresses.
fn in_use(
    subject: &Subject,
    kernel: &Connection,
    addresses: HashSet<IpAddr>,
) -> Result<BTreeMap<IpAddr, BTreeSet<u16>>, Error> {
    let known = &subject.served.node_ports;
    let is_node_port =
        |port| known.contains(&port) || (known.is_empty() && DEFAULT_RANGE.contains(&port));
    let (conntrack, mut used) = (kernel.conntrack()?, BTreeMap::<_, BTreeSet<_>>::new());
    for &version in subject.config.get_ip_versions() {
        for flow in conntrack.flows(&Filter::new(version))? {
            let flow = flow?;
            let to = flow.original().destination();
            let is_lost = match to.ip().is_loopback() {
                true => {
                    !(subject.setup.socket_lb.serves_localhost() && flow.protocol() == Proto::TCP)
                }
                false => addresses.contains(&to.ip()),
            };
            if is_lost && flow.is_dnat() && is_node_port(to.port()) {
                used.entry(to.ip()).or_default().insert(to.port());
            }
        }
    }
    Ok(used)
}
