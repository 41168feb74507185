//! Whether a host firewall stops Service traffic. In iptables and IPVS mode kube-proxy opens iptables'
//! chains for it, and a table of ours cannot.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nftsvc::nftwire::eval::{Fate, Host, Packet, Step};
use nftsvc::nftwire::prelude::*;
use nftsvc::nftwire::{ChainType, Statement};
use nftsvc::{Masquerade, Pods};
use nftsvc_kube::Mode;

use super::interfaces::{Bound, outsider, source_for};
use super::{Subject, some_of};
use crate::finding::Finding;
use crate::output::{count, family};
use crate::rules::{Foreign, kube_proxy};

/// Stands for any port of Kubernetes' default range.
const SOME_NODE_PORT: u16 = 31987;
/// Each costs another run through the chains.
const MOST_SKIPPED_RULES: usize = 200;
const MOST_HEALTH_PORTS: usize = 32;

pub fn check(subject: &Subject, tables: &[Foreign], interfaces: &[Bound]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let versions = subject.config.get_ip_versions().iter();
    for probe in versions.filter_map(|&version| Probe::new(subject, version, interfaces)) {
        let firewalls = tables.iter().filter(|it| it.sees(probe.version));
        for foreign in firewalls.filter(|it| it.table.name() != kube_proxy::TABLE) {
            for chain in foreign.table.chains() {
                let base = chain.base().filter(|base| base.kind == ChainType::Filter);
                let firewall = || Firewall::new(subject, foreign, chain);
                findings.extend(match base.map(|base| base.hook) {
                    Some(Hook::Forward) => forward(subject, &probe, firewall()),
                    Some(Hook::Input) => input(subject, &probe, firewall()),
                    _ => None,
                });
            }
        }
    }
    findings
}

/// A client outside the cluster, and an endpoint to which this node sends it.
struct Probe {
    version: IpVersion,
    host: Host,
    own: IpAddr,
    arrival: String,
    endpoint: IpAddr,
}

impl Probe {
    /// `None` if the cluster does not seem to use this version.
    fn new(subject: &Subject, version: IpVersion, interfaces: &[Bound]) -> Option<Self> {
        let is_ours = |ip: &IpAddr| IpVersion::of(*ip) == version;
        let networks = match subject.config.get_pods() {
            Pods::Networks(networks) => &networks[..],
            _ => &[],
        };
        let addresses = subject.config.get_node().addresses().iter().copied();
        let own = addresses
            .chain(interfaces.iter().map(|it| it.address))
            .find(is_ours);
        let (some_node, some_pod): (IpAddr, IpAddr) = match version {
            IpVersion::V4 => (
                Ipv4Addr::new(192, 0, 2, 1).into(),
                Ipv4Addr::new(198, 51, 100, 1).into(),
            ),
            IpVersion::V6 => (
                Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1).into(),
                Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1).into(),
            ),
        };
        // Rather no real pod, whose network policy would pass for the node's firewall.
        let pods = networks.iter().find(|it| is_ours(&it.addr()));
        let endpoint = pods.and_then(|it| it.hosts().next_back());
        let endpoint = endpoint.or(subject.served.endpoints.iter().copied().find(is_ours));
        let may_be_used = networks.is_empty() && (own.is_some() || version == IpVersion::V4);
        let is_local = |ip: &IpAddr| interfaces.iter().any(|it| it.address == *ip);
        let endpoint = endpoint.or(may_be_used.then_some(some_pod))?;
        let endpoint = if is_local(&endpoint) {
            some_pod
        } else {
            endpoint
        };

        let interface_of = |ip: Option<IpAddr>| {
            let bound = interfaces.iter().find(|it| Some(it.address) == ip);
            // An address can have a label such as `eth0:1`.
            bound.and_then(|it| it.interface.split(':').next())
        };
        let arrival = interface_of(own).unwrap_or("eth0");
        let departure = interface_of(source_for(endpoint)).unwrap_or(arrival);
        let own = own.unwrap_or(some_node);
        Some(Self {
            version,
            host: Host::new().address(own).route(endpoint, departure),
            own,
            arrival: arrival.into(),
            endpoint,
        })
    }

    fn packet(&self, port: u16) -> Packet {
        let client = (outsider(self.version), 40_000);
        Packet::new(Proto::TCP, client, (self.own, port)).arriving_on(&self.arrival)
    }
}

fn forward(subject: &Subject, probe: &Probe, mut firewall: Firewall<'_>) -> Option<Finding> {
    let mut ours = Table::new(probe.version.family(), "translation");
    let chain = ours.add_chain(Chain::nat("prerouting", Hook::Prerouting, Priority::DSTNAT));
    ours[&chain].push(Rule::new().dnat(SocketAddr::new(probe.endpoint, 8080)));
    let mark = match subject.config.get_masquerade() {
        Masquerade::Mark(bit) => 1 << bit,
        _ => 0,
    };
    let stop = firewall.stop(probe, Some(&ours), &probe.packet(SOME_NODE_PORT).mark(mark))?;
    let text = format!(
        "{stop} {} connections that this node forwards to a Service's endpoints{}",
        family(probe.version),
        firewall.caveat(),
    );
    let remedy = firewall.remedy(
        "-m conntrack --ctstate DNAT",
        "ct status dnat",
        "--zone=trusted --add-source=POD_CIDR",
    );
    Some(Finding::warning("firewall", text, remedy))
}

fn input(subject: &Subject, probe: &Probe, mut firewall: Firewall<'_>) -> Option<Finding> {
    let served = &subject.served;
    let may_come = !served.is_complete && served.health_ports.is_empty();
    let ports = served.health_ports.iter().copied().take(MOST_HEALTH_PORTS);
    let ports = ports.chain(may_come.then_some(SOME_NODE_PORT));
    let (ports, stops): (Vec<_>, Vec<_>) = ports
        .filter_map(|port| Some((port, firewall.stop(probe, None, &probe.packet(port))?)))
        .unzip();
    let (stop, version) = (stops.first()?, family(probe.version));
    let (which, range): (String, String) = match (may_come, &ports[..]) {
        (true, _) => (
            "node ports, should a Service get one".into(),
            "30000-32767".into(),
        ),
        (false, [port]) => (format!("node port {port}"), port.to_string()),
        (false, _) => (format!("node ports {}", some_of(&ports)), "PORT".into()),
    };
    let text = format!(
        "{stop} load balancers' {version} connections to health-check {which}{}",
        firewall.caveat()
    );
    let remedy = firewall.remedy(
        &format!("-p tcp --dport {}", range.replace('-', ":")),
        &format!("tcp dport {range}"),
        &format!("--add-port={range}/tcp"),
    );
    // Only there did kube-proxy open the ports. Elsewhere the firewall may well admit the real load
    // balancer, whose address we do not know.
    let was_open = subject.setup.mode != Mode::Nftables && firewall.foreign.iptables().is_some();
    Some(Finding::warning("firewall", text, remedy).matters_if(!may_come && was_open))
}

/// One base chain, as it will be after the switch-over.
struct Firewall<'a> {
    foreign: &'a Foreign,
    chain: &'a str,
    table: Table,
    skipped: usize,
    /// How many of the skipped rules might have let the packet through.
    doubts: usize,
}

impl<'a> Firewall<'a> {
    fn new(subject: &Subject, foreign: &'a Foreign, chain: &'a Chain) -> Self {
        let mut table = foreign.table.clone();
        for other in foreign
            .table
            .chains()
            .filter(|it| it.name() != chain.name())
        {
            let goes = !subject.setup.keeps_kube_proxy
                && kube_proxy::owns_chain(foreign.table.name(), other.name());
            if goes || other.base().is_some() {
                table.remove_chain(other.name());
                table.add_chain(Chain::new(other.name()));
            }
        }
        Self {
            foreign,
            chain: chain.name(),
            table,
            skipped: 0,
            doubts: 0,
        }
    }

    /// What stops the packet, if something does. A rule that cannot be followed is taken not to match.
    fn stop(&mut self, probe: &Probe, ours: Option<&Table>, packet: &Packet) -> Option<String> {
        let outcomes = loop {
            match probe
                .host
                .run(ours.into_iter().chain([&self.table]), packet)
            {
                Ok(outcomes) => break outcomes,
                Err(unknown) if unknown.step().and_then(|it| self.skip(it)).is_some() => {}
                Err(_) => {
                    let policy = self.table.chain(self.chain)?.base()?.policy;
                    let place = format!("chain {} in {}", self.chain, self.foreign);
                    return (policy == Policy::Drop)
                        .then(|| format!("the policy of {place} may drop"));
                }
            }
        };
        let outcome = outcomes.first()?;
        let verb = match outcome.fate() {
            Fate::Dropped => "drops",
            Fate::Rejected(_) => "rejects",
            _ => return None,
        };
        let step = outcome.trace().next_back()?;
        let what = step.rule().map_or("the policy", |_| "a rule");
        Some(format!(
            "{what} of chain {} in {} {verb}",
            step.chain(),
            self.foreign
        ))
    }

    fn skip(&mut self, step: &Step) -> Option<()> {
        let (rule, rules) = (
            step.rule()?,
            self.table.chain_mut(step.chain())?.rules_mut(),
        );
        drop(rules.remove(rules.iter().position(|it| it == rule)?));
        let only_stops = matches!(
            rule.statements().last(),
            Some(Statement::Verdict(Verdict::Drop) | Statement::Reject(_))
        );
        self.doubts += usize::from(!only_stops);
        self.skipped += 1;
        (self.skipped <= MOST_SKIPPED_RULES).then_some(())
    }

    fn caveat(&self) -> String {
        match self.doubts {
            0 => String::new(),
            rules => format!(
                ", leaving aside {} that nftsvc cannot follow",
                count(rules, "rule")
            ),
        }
    }

    /// Takes the condition in the words of each tool.
    fn remedy(&self, iptables: &str, nft: &str, firewalld: &str) -> String {
        let (table, chain) = (&self.foreign.table, self.chain);
        let (family, name) = (table.family(), table.name());
        let command = match self.foreign.iptables() {
            Some(tool) => format!("{tool} -t {name} -I {chain} {iptables} -j ACCEPT"),
            None if name == "firewalld" => {
                format!("firewall-cmd --permanent {firewalld} && firewall-cmd --reload")
            }
            None => format!("nft insert rule {family} {name} {chain} {nft} accept"),
        };
        format!(
            "nftsvc cannot open another's firewall: run `{command}`, and have it outlast a reboot"
        )
    }
}
