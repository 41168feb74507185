//! Checks a Service, and lists the destinations that it asks for.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use nftwire::IpVersion;
use smallvec::SmallVec;

use super::route::Terms;
use super::sources::MOST_FRONTENDS;
use crate::model::{Balancing, Config, Destination, Frontend, FrontendKind, Policy, Port, Service};
use crate::model::{Problem, ProblemKind};
use crate::networks;

const SHORTEST_AFFINITY: Duration = Duration::from_secs(1);
const LONGEST_AFFINITY: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const MOST_ENDPOINTS: usize = 1 << 16;
const MOST_RANGES: usize = 1 << 14;

/// A destination that a Service asks for.
pub(super) struct Request {
    pub destination: Destination,
    pub terms: Terms,
    pub policy: Policy,
    /// An index into the Service's ports.
    pub port: usize,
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
    for port in &service.ports {
        let ranges = |frontend: &Frontend| frontend.sources.networks().map_or(0, <[_]>::len);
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
        if port.number == 0 {
            return invalid(&describe(port), "port 0 cannot be connected to");
        }
    }
    if let Some(port) = repeated(&service.ports, |port| Some((port.protocol, port.number))) {
        return invalid(&describe(port), "it is listed twice");
    }
    if let Some(port) = repeated(&service.ports, |it| Some((it.protocol, it.get_name()?))) {
        return invalid(&describe(port), "another port has the same name");
    }
    Ok(())
}

fn repeated<'a, K: Ord>(ports: &'a [Port], key: fn(&'a Port) -> Option<K>) -> Option<&'a Port> {
    if ports.len() < 2 {
        return None;
    }
    let mut seen = std::collections::BTreeSet::new();
    let is_repeat = |port: &&'a Port| key(port).is_some_and(|key| !seen.insert(key));
    ports.iter().find(is_repeat)
}

fn describe(port: &Port) -> String {
    format!("port {}/{}", port.number, port.protocol)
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
            if let Some(cause) = endpoint.fault() {
                let field = format!("endpoint {} of {}", endpoint.address(), describe(port));
                report(ProblemKind::InvalidEndpoint, field, cause);
            }
        }
        for frontend in &port.frontends {
            let field = || match frontend.address {
                Some(address) => format!("{} {address} of {}", frontend.kind, describe(port)),
                None => format!("node port {} of {}", frontend.node_port, describe(port)),
            };
            if let Some(cause) = frontend.fault() {
                report(ProblemKind::InvalidFrontend, field(), cause);
                continue;
            }
            let ranges = frontend.sources.networks().unwrap_or_default();
            if let Some(range) = ranges.iter().find(|range| networks::is_mapped(range)) {
                let cause = format!("source range {range} is IPv4-mapped, and admits nobody");
                report(ProblemKind::IgnoredSetting, field(), &cause);
            }
            let served = |&version| destination(port, frontend, version, config);
            requests.extend(config.versions.iter().filter_map(served).map(|to| Request {
                destination: to,
                terms: Terms::of(port, frontend, to.version(), config),
                policy: frontend.policy,
                port: index,
            }));
        }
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
    requests.sort_by_key(|request| (request.port, request.destination.version()));
    requests
}

fn destination(
    port: &Port,
    frontend: &Frontend,
    version: IpVersion,
    config: &Config,
) -> Option<Destination> {
    let in_version = |ip: IpAddr| IpVersion::of(ip) == version;
    let Some(ip) = frontend.address else {
        let cluster_ips = (port.frontends.iter()).filter(|it| it.kind == FrontendKind::ClusterIp);
        let mut cluster_ips = cluster_ips.filter_map(Frontend::address).peekable();
        let is_served = cluster_ips.peek().is_none() || cluster_ips.any(in_version);
        let to = Destination::new(version.unspecified(), port.protocol, frontend.node_port);
        return is_served.then_some(to);
    };
    let is_served = in_version(ip) && !networks::holds(&config.left_alone_sorted, &ip.into());
    is_served.then_some(Destination::new(ip, port.protocol, port.number))
}
