use std::net::IpAddr;
use std::time::Duration;

use nftsvc::{Balancing, IpVersion, Policy, Protocol, Sources};

use super::annotations::Extras;
use super::check::{FirstFault, Notices, PROTOCOLS};
use super::decode::{Fault, Label};
use super::raw::{Audience, Raw, Spec};
use crate::address::{self, VERSIONS, parse_ip, parse_network};
use crate::notice::{Severity, choose};

const POLICIES: &[(&str, Policy)] = &[("Cluster", Policy::Cluster), ("Local", Policy::Local)];
const BALANCINGS: &[(&str, Balancing)] = &[
    ("random", Balancing::Random),
    ("flow-hash", Balancing::FlowHash),
    ("source-hash", Balancing::SourceHash),
];
const TYPES: [&str; 4] = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];
const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ServiceSpec {
    pub audience: Audience,
    /// Headless or ExternalName: only DNS serves it.
    pub dns_only: bool,
    pub skip: bool,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    pub ingress: Box<[(IpAddr, Sources)]>,
    pub ports: Box<[ServicePort]>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub affinity: Option<Duration>,
    pub balancing: Balancing,
    pub extras: Option<Box<Extras>>,
    pub health_check_port: Option<u16>,
    pub fault: Option<Box<Fault>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

impl ServiceSpec {
    pub(super) fn new(
        raw: &Raw<'_>,
        fault: Option<Box<Fault>>,
        notices: &mut Notices,
    ) -> Box<Self> {
        let (spec, annotations) = (&raw.spec, &raw.metadata.annotations);
        let mut fault = FirstFault(fault);
        fault.choose("spec.type", &spec.service_type, &TYPES.map(|it| (it, ())));
        let cluster_ips = cluster_ips(spec, &mut fault);
        let ports = ports(spec, &mut fault);
        let affinity = affinity(spec, &mut fault);
        let mut policy = |field, word| fault.choose(field, word, POLICIES);
        let internal_policy = policy("spec.internalTrafficPolicy", &spec.internal_policy);
        let external_policy = policy("spec.externalTrafficPolicy", &spec.external_policy);

        // The API server does not validate annotations, so a bad one must not cost the whole Service.
        let skips = &[("false", false), ("true", true)];
        let skip = annotation("nftsvc/skip", &annotations.skip, skips, notices);
        let balancing = &annotations.balancing;
        let balancing = annotation("nftsvc/balancing", balancing, BALANCINGS, notices);
        let extras = Extras::new(annotations, &ports, &cluster_ips, notices);

        let served = |ip: &IpAddr| cluster_ips.iter().any(|own| own.is_ipv4() == ip.is_ipv4());
        let mut external_ips = notices.each("spec.externalIPs", &spec.external_ips, parse_ip);
        external_ips.retain(served);
        let mut ingress = ingress_ips(raw, notices);
        if fault.0.is_none() {
            ingress.retain(served);
            warn_of_mapped(raw, served, notices);
        }
        let checked = spec.service_type == "LoadBalancer" && external_policy == Policy::Local;
        Box::new(Self {
            audience: raw.metadata.audience(),
            dns_only: spec.service_type == "ExternalName"
                || spec.cluster_ip == "None"
                || spec.cluster_ips.first().is_some_and(|ip| ip == "None"),
            skip,
            cluster_ips,
            external_ips: external_ips.into(),
            ingress: with_sources(ingress, spec, fault.0.is_some(), notices),
            ports,
            internal_policy,
            external_policy,
            affinity,
            balancing,
            extras,
            health_check_port: Some(spec.health_check_port).filter(|&port| checked && port != 0),
            fault: fault.0,
        })
    }
}

fn annotation<T: Copy>(key: &str, word: &Label<'_>, all: &[(&str, T)], to: &mut Notices) -> T {
    let chosen = choose(word.as_deref().unwrap_or_default(), all);
    let chosen = chosen.inspect_err(|cause| to.error(format_args!("annotation {key}: {cause}")));
    chosen.unwrap_or(all[0].1)
}

fn cluster_ips(spec: &Spec<'_>, fault: &mut FirstFault) -> Box<[IpAddr]> {
    let first = (!spec.cluster_ip.is_empty())
        .then(|| fault.check("spec.clusterIP", parse_ip(&spec.cluster_ip)))
        .flatten();
    let listed = spec.cluster_ips.iter().filter(|text| !text.is_empty());
    let mut ips = Vec::with_capacity(spec.cluster_ips.len().max(1));
    ips.extend(listed.filter_map(|text| fault.check("spec.clusterIPs", parse_ip(text))));
    match (first, &ips[..]) {
        (None, []) => fault.fail(
            "spec.clusterIP",
            "there is no cluster IP: the API server assigns one, so read the Service from the \
             cluster or write one in",
        ),
        (Some(first), []) => ips.push(first),
        (Some(first), [listed, ..]) if first != *listed => fault.fail(
            "spec.clusterIPs",
            format!("it begins with {listed}, but spec.clusterIP is {first}"),
        ),
        (_, [_]) => {}
        (_, [one, other]) if one.is_ipv4() != other.is_ipv4() => {}
        _ => fault.fail("spec.clusterIPs", "more than one address of a family"),
    }
    ips.into()
}

fn ports(spec: &Spec<'_>, fault: &mut FirstFault) -> Box<[ServicePort]> {
    if spec.ports.is_empty() {
        fault.fail("spec.ports", "there is no port");
    }
    let ports = spec.ports.iter().enumerate().map(|(index, port)| {
        if port.number == 0 {
            fault.fail(format_args!("spec.ports[{index}].port"), "missing or 0");
        }
        let field = format_args!("spec.ports[{index}].protocol");
        ServicePort {
            name: port.name.as_ref().into(),
            protocol: fault.choose(field, &port.protocol, PROTOCOLS),
            number: port.number,
            node_port: Some(port.node_port).filter(|&port| port != 0),
        }
    });
    let ports: Box<[_]> = ports.collect();
    if ports.len() > 1 {
        let mut names: Vec<_> = ports.iter().map(|p| (&p.name, p.protocol)).collect();
        names.sort_unstable();
        if names.windows(2).any(|pair| pair[0] == pair[1]) {
            let cause = "two ports have the same name, by which endpoints are matched to them";
            fault.fail("spec.ports", cause);
        }
    }
    ports
}

fn affinity(spec: &Spec<'_>, fault: &mut FirstFault) -> Option<Duration> {
    let kinds = &[("None", false), ("ClientIP", true)];
    if !fault.choose("spec.sessionAffinity", &spec.affinity, kinds) {
        return None;
    }
    let seconds = spec.affinity_config.client_ip.timeout_seconds;
    let seconds = seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
    if !(1..=86_400).contains(&seconds) {
        let field = "spec.sessionAffinityConfig.clientIP.timeoutSeconds";
        fault.fail(field, format!("{seconds} is not from 1 to 86400"));
    }
    Some(Duration::from_secs(seconds.unsigned_abs()))
}

/// An IPv4-mapped address looks like IPv6, so its author would not expect an IPv6 Service to ignore it.
fn warn_of_mapped(raw: &Raw<'_>, served: impl Fn(&IpAddr) -> bool, notices: &mut Notices) {
    let ingress = raw.status.load_balancer.ingress.iter().map(|it| &it.ip);
    for text in ingress.chain(&raw.spec.external_ips) {
        let ignored = |ip: &IpAddr| text.contains(':') && ip.is_ipv4() && !served(ip);
        if let Some(ip) = parse_ip(text).ok().filter(ignored) {
            let text = format_args!("{text} means {ip}, and is ignored: no cluster IP is IPv4");
            notices.add(Severity::Warning, text);
        }
    }
}

/// The addresses that a load balancer sends to the node unchanged.
fn ingress_ips(raw: &Raw<'_>, notices: &mut Notices) -> Vec<IpAddr> {
    const FIELD: &str = "status.loadBalancer.ingress";
    let modes = &[("VIP", true), ("Proxy", false)];
    let mut ips = Vec::new();
    for (index, entry) in raw.status.load_balancer.ingress.iter().enumerate() {
        let wanted = choose(&entry.mode, modes).map(|vip| vip && !entry.ip.is_empty());
        match wanted.and_then(|wanted| wanted.then(|| parse_ip(&entry.ip)).transpose()) {
            Ok(ip) => ips.extend(ip),
            Err(cause) => notices.error(format_args!("{FIELD}[{index}]: {cause}")),
        }
    }
    ips
}

/// Gives each ingress address the clients that it admits.
fn with_sources(
    mut ingress: Vec<IpAddr>,
    spec: &Spec<'_>,
    invalid: bool,
    notices: &mut Notices,
) -> Box<[(IpAddr, Sources)]> {
    const FIELD: &str = "spec.loadBalancerSourceRanges";
    if spec.source_ranges.is_empty() && !spec.source_ranges_damaged {
        return ingress.into_iter().map(|ip| (ip, Sources::any())).collect();
    }
    let ranges = notices.each(FIELD, &spec.source_ranges, parse_network);
    // A version without ranges is open, unless one is unreadable: it may be of that version.
    let whole = !spec.source_ranges_damaged && ranges.len() == spec.source_ranges.len();
    let open = VERSIONS.map(|it| (whole && !address::mentions(&ranges, it)).then_some(it));
    let is_open = |version| open.contains(&Some(version));
    for version in VERSIONS {
        let used = ingress.iter().any(|&ip| IpVersion::of(ip) == version);
        // An invalid Service keeps the ranges that it has in the kernel, so nothing opens.
        if used && is_open(version) && !invalid {
            let text = format_args!("{FIELD}: no range is {version}, so {version} is open to all");
            notices.add(Severity::Warning, text);
        }
        if invalid && !used {
            // The kernel may still serve an ingress address that we now cannot read. The unspecified
            // address stands in for it, so that tighter ranges still reach the dataplane.
            ingress.push(address::everything(version).addr());
        }
    }
    let only = Sources::only(ranges.iter().copied());
    let sources = |ip| match is_open(IpVersion::of(ip)) {
        true => (ip, Sources::any()),
        false => (ip, only.clone()),
    };
    ingress.into_iter().map(sources).collect()
}
