//! Checks a Service, and lists the destinations that it asks for.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;
use smallvec::SmallVec;

use super::route::Terms;
use super::sources::MOST_FRONTENDS;
use super::{selection, shares};
use crate::model::{Balancing, Config, Destination, Frontend, FrontendKind, Policy, Port, Service};
use crate::model::{Forwarding, Problem, ProblemKind, Protocol, SourceTranslation};
use crate::networks;

const SHORTEST_AFFINITY: Duration = Duration::from_secs(1);
const LONGEST_AFFINITY: Duration = Duration::from_secs(365 * 24 * 60 * 60);
pub(super) const MOST_ENDPOINTS: usize = 1 << 16;
const MOST_RANGES: usize = 1 << 14;
const MOST_SHIFTED: u64 = 1 << 20;

/// A destination that a Service asks for.
pub(super) struct Request {
    pub destination: Destination,
    pub terms: Terms,
    pub policy: Policy,
    /// An index into the Service's ports.
    pub port: usize,
    /// Whether it is a range that some endpoint serves on other ports.
    pub is_shifted: bool,
    pub is_direct: bool,
}

pub(super) type Requests = SmallVec<[Request; 1]>;

/// Finds what makes a whole Service invalid.
pub(super) fn validate(service: &Service) -> Result<(), Problem> {
    let invalid = |field: &str, cause: &str| {
        let kind = ProblemKind::InvalidService;
        Err(Problem::new(kind, Some(&service.id), field, cause))
    };
    if let Some((field, cause)) = service.fault.as_deref() {
        return invalid(field, cause);
    }
    if service.id.is_empty() {
        return invalid("id", "it is empty");
    }
    if let Some(timeout) = service.affinity
        && !(SHORTEST_AFFINITY..=LONGEST_AFFINITY).contains(&timeout)
    {
        let cause = format!("a timeout of {timeout:?} is not from a second to a year");
        return invalid("affinity", &cause);
    }
    let buckets = service.hash_buckets;
    if !buckets.is_power_of_two() || !(16..=1 << 16).contains(&buckets) {
        let cause = format!("{buckets} is not a power of two from 16 to 65536");
        return invalid("hash buckets", &cause);
    }
    for port in &service.ports {
        let ranges = |it: &Frontend| {
            networks_of(it)
                .map(<[_]>::len)
                .into_iter()
                .max()
                .unwrap_or(0)
        };
        let most_ranges = port.frontends.iter().map(ranges).max().unwrap_or(0);
        for (count, what, most) in [
            (port.frontends.len(), "frontends", MOST_FRONTENDS),
            (port.endpoints.len(), "endpoints", MOST_ENDPOINTS),
            (most_ranges, "source ranges", MOST_RANGES),
        ] {
            if count > most {
                let cause = format!("{count} {what} are more than the limit of {most}");
                return invalid(&describe(port), &cause);
            }
        }
        let fault = match (port.protocol, port.number, port.last) {
            (Protocol::Any, 0, 0) => continue,
            (Protocol::Any, ..) => "only a whole address has any protocol, and it has no port",
            (_, 0, _) => "port 0 cannot be connected to",
            (_, first, last) if last < first => "it ends before it begins",
            _ => continue,
        };
        return invalid(&describe(port), fault);
    }
    let addresses = |port: &Port| {
        let host = |it: &Frontend| it.address.filter(|_| it.kind == FrontendKind::HostPort);
        let mut all = BTreeSet::from_iter(port.frontends.iter().map(host));
        all.extend(all.is_empty().then_some(None));
        let number = (port.protocol, port.number, port.last);
        all.into_iter().map(move |address| (number, address))
    };
    if let Some(port) = repeated(&service.ports, addresses) {
        return invalid(&describe(port), "it is listed twice");
    }
    if let Some(port) = repeated(&service.ports, |it| Some((it.protocol, it.get_name()?))) {
        return invalid(&describe(port), "another port has the same name");
    }
    let unnamed = |it: &Port| {
        (service.affinity.is_some() && it.name.is_none()).then_some((it.protocol, it.number))
    };
    if let Some(port) = repeated(&service.ports, unnamed) {
        return invalid(
            &describe(port),
            "with affinity, ports of one number need names",
        );
    }
    Ok(())
}

/// Its source ranges, and the networks that it masquerades.
fn networks_of(frontend: &Frontend) -> [&[IpNet]; 2] {
    let sources = frontend.sources.networks().unwrap_or_default();
    match &frontend.source_translation {
        SourceTranslation::MasqueradeFrom(networks) => [sources, networks],
        _ => [sources, &[]],
    }
}

/// The first port that has a key of an earlier one.
fn repeated<'a, Keys: IntoIterator<Item: Ord>>(
    ports: &'a [Port],
    keys: impl Fn(&'a Port) -> Keys,
) -> Option<&'a Port> {
    if ports.len() < 2 {
        return None;
    }
    let mut seen = BTreeSet::new();
    let is_repeat = |port: &&'a Port| keys(port).into_iter().any(|key| !seen.insert(key));
    ports.iter().find(is_repeat)
}

pub(super) fn describe(port: &Port) -> String {
    match (port.protocol, port.number, port.last) {
        (Protocol::Any, 0, 0) => "the whole address".into(),
        (protocol, first, last) if first == last => format!("port {first}/{protocol}"),
        (protocol, first, last) => format!("ports {first}-{last}/{protocol}"),
    }
}

/// The usable destinations of a valid Service, each once, in the order of its ports.
pub(super) fn of(service: &Service, config: &Config, problems: &mut Vec<Problem>) -> Requests {
    let mut report = |kind, field: String, cause: &str| {
        problems.push(Problem::new(kind, Some(&service.id), field, cause));
    };
    if service.affinity.is_some() && service.balancing != Balancing::Random {
        let cause = "affinity overrides it";
        report(ProblemKind::IgnoredSetting, "balancing".into(), cause);
    }
    let mut requests = Requests::new();
    for (index, port) in service.ports.iter().enumerate() {
        for endpoint in &port.endpoints {
            if let Some(cause) = endpoint.fault(port) {
                let field = format!("endpoint {} of {}", endpoint.address(), describe(port));
                report(ProblemKind::InvalidEndpoint, field, cause);
            }
        }
        for frontend in &port.frontends {
            let field = || match frontend.address {
                Some(address) => format!("{} {address} of {}", frontend.kind, describe(port)),
                None => format!("node port {} of {}", frontend.node_port, describe(port)),
            };
            if let Some(cause) = frontend.fault(config).or_else(|| misfit(port, frontend)) {
                report(ProblemKind::InvalidFrontend, field(), cause);
                continue;
            }
            let ranges = frontend.sources.networks().unwrap_or_default();
            if let Some(range) = ranges.iter().find(|range| networks::is_mapped(range)) {
                let cause = format!("source range {range} is IPv4-mapped, and admits nobody");
                report(ProblemKind::IgnoredSetting, field(), &cause);
            }
            let served = |&version| destination(port, frontend, version, config);
            for to in config.versions.iter().filter_map(served) {
                let elements = shifted_elements(service, port, to);
                if elements > MOST_SHIFTED {
                    let cause = format!(
                        "shifting it takes {elements} map elements, over the limit of {MOST_SHIFTED}"
                    );
                    report(ProblemKind::InvalidFrontend, field(), &cause);
                    continue;
                }
                if elements > 0 && service.affinity.is_some() {
                    report(
                        ProblemKind::IgnoredSetting,
                        field(),
                        "a shifted range has no affinity",
                    );
                }
                requests.push(Request {
                    destination: to,
                    terms: Terms::of(port, frontend, to.version(), config),
                    policy: frontend.policy,
                    port: index,
                    is_shifted: elements > 0,
                    is_direct: service.forwarding == Forwarding::Direct
                        && may_be_direct(port, frontend),
                });
            }
        }
    }
    if service.forwarding == Forwarding::Direct && !requests.iter().any(|it| it.is_direct) {
        let cause = "it takes a load-balancer or external address with a Local policy, and a single TCP or UDP port";
        report(
            ProblemKind::IgnoredSetting,
            "direct forwarding".into(),
            cause,
        );
    }
    // Of those with one destination the first counts.
    requests.sort_by_key(|it| (it.destination, it.port, it.terms.kind, Reverse(it.policy)));
    requests.dedup_by(|repeat, first| {
        if repeat.destination != first.destination {
            return false;
        }
        if repeat.port != first.port {
            let field = format!("{} {}", repeat.terms.kind, repeat.destination);
            report(ProblemKind::InvalidFrontend, field, "two ports have it");
        }
        first.terms.tighten(&repeat.terms);
        true
    });
    let mut previous: Option<Destination> = None;
    requests.retain(
        |Request {
             destination: to,
             terms,
             ..
         }| {
            let same_place = previous.filter(|it| (it.ip, it.protocol) == (to.ip, to.protocol));
            if let Some(other) = same_place.filter(|it| to.is_range() && it.last >= to.port) {
                let (field, cause) = (
                    format!("{} {to}", terms.kind),
                    format!("it overlaps {other}"),
                );
                report(ProblemKind::InvalidFrontend, field, &cause);
                return false;
            }
            previous = to.is_range().then_some(*to).or(previous);
            true
        },
    );
    requests.sort_by_key(|it| (it.port, it.destination.version(), it.is_shifted));
    requests
}

/// Why a frontend that is sound in itself cannot be one of this port.
fn misfit(port: &Port, frontend: &Frontend) -> Option<&'static str> {
    let is_on_node = frontend.address.is_none_or(|ip| ip.is_unspecified());
    if port.protocol == Protocol::Any && is_on_node {
        return Some("it would take every packet for the node");
    }
    (port.last_from(frontend.node_port).is_none()).then_some("its range ends after 65535")
}

fn may_be_direct(port: &Port, frontend: &Frontend) -> bool {
    matches!(
        frontend.kind,
        FrontendKind::LoadBalancer | FrontendKind::ExternalIp
    ) && frontend.policy == Policy::Local
        && matches!(port.protocol, Protocol::Tcp | Protocol::Udp)
        && port.number == port.last
}

/// The most that a range needs if some endpoint serves it on other ports, and otherwise 0.
fn shifted_elements(service: &Service, port: &Port, to: Destination) -> u64 {
    let endpoints = to
        .is_range()
        .then(|| selection::distinct(port, to.version()));
    let Some(endpoints) = endpoints.filter(|all| all.iter().any(|it| it.target.port != to.port))
    else {
        return 0;
    };
    let weights = endpoints.iter().map(|it| it.weight.max(1));
    let slots = match (service.balancing, shares::slots(weights)) {
        (Balancing::Random, Some(slots)) => slots.iter().sum(),
        (Balancing::Random, None) => endpoints.len() as u32,
        _ => service.hash_buckets,
    };
    u64::from(slots) * (u64::from(to.last - to.port) + 1)
}

pub(super) fn destination(
    port: &Port,
    frontend: &Frontend,
    version: IpVersion,
    config: &Config,
) -> Option<Destination> {
    let in_version = |ip: IpAddr| IpVersion::of(ip) == version;
    let at = |ip, first| {
        let last = port.last_from(first)?;
        Some(Destination {
            last,
            ..Destination::new(ip, port.protocol, first)
        })
    };
    let Some(ip) = frontend.address else {
        let cluster_ips = (port.frontends.iter()).filter(|it| it.kind == FrontendKind::ClusterIp);
        let mut cluster_ips = cluster_ips.filter_map(Frontend::address).peekable();
        let is_served = cluster_ips.peek().is_none() || cluster_ips.any(in_version);
        return at(version.unspecified(), frontend.node_port).filter(|_| is_served);
    };
    let is_served = in_version(ip) && !networks::holds(&config.left_alone_sorted, &ip.into());
    at(ip, port.number).filter(|_| is_served)
}
