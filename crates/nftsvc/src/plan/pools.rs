//! Gives a Service's requests their endpoints.

use std::cell::LazyCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nftwire::IpVersion;
use smallvec::SmallVec;

use super::direct::Direct;
use super::planner::Inputs;
use super::pool::{Affinity, Choice, Hashing, Pool};
use super::requests::{self, Request, Requests};
use super::route::Route;
use super::selection::{self, Endpoints};
use super::shares;
use super::sorted::Sorted;
use crate::model::identity::port_key;
use crate::model::{Balancing, Location, Node, Policy, Problem, ProblemKind};
use crate::model::{Port, Protocol, Readiness, Service};

/// The requests are grouped by port and IP version. The result is sorted by destination.
pub(super) fn routes(
    id: &Arc<str>,
    service: &Service,
    inputs: &Inputs<'_>,
    requests: Requests,
    problems: &mut Vec<Problem>,
) -> SmallVec<[Route; 1]> {
    let mut report = |kind, field: String, cause: String| {
        let problem = Problem::new(kind, Some(&service.id), field, cause);
        problems.extend((!problems.contains(&problem)).then_some(problem));
    };
    let mut balancing = service.balancing;
    if !inputs.can_hash && std::mem::take(&mut balancing) != Balancing::Random {
        let cause = "the kernel lacks nft_hash, so endpoints are chosen at random";
        report(
            ProblemKind::IgnoredSetting,
            "balancing".into(),
            cause.into(),
        );
    }
    let mut routes = SmallVec::<[Route; 1]>::with_capacity(requests.len());
    let group = |it: &Request| (it.port, it.destination.version(), it.is_shifted);
    let mut requests = requests.into_iter().peekable();
    while let Some(this @ (position, version, is_shifted)) = requests.peek().map(group) {
        let port = &service.ports[position];
        let all = selection::distinct(port, version);
        let refuses = (all.iter()).all(|it| it.readiness == Readiness::Lingering || it.weight == 0);
        // Each is made when a frontend first needs it, and is shared with the port's others.
        let [cluster, local] = [Policy::Cluster, Policy::Local].map(|policy| {
            let all = &all;
            LazyCell::new(move || {
                let mut chosen = selection::select(all, policy, &inputs.config.node);
                let (mut closed, selected) = (Endpoints::new(), chosen.len());
                let weights = || shares::slots(chosen.iter().map(|it| it.weight));
                let choice = match service.affinity.filter(|_| !is_shifted) {
                    Some(timeout) => {
                        closed = selection::closed(all, policy);
                        Choice::Affinity(Arc::new(Affinity {
                            port: port_key(id, port),
                            local: policy == Policy::Local,
                            timeout: match chosen.len() + closed.len() {
                                0 => Duration::ZERO,
                                _ => whole_seconds(timeout),
                            },
                            weights: weights(),
                            closed: closed.iter().map(|it| it.target).collect(),
                            position,
                        }))
                    }
                    None if balancing == Balancing::Random || chosen.is_empty() => {
                        weights().map_or(Choice::Random, Choice::Weighted)
                    }
                    None => hashing(balancing, service.hash_buckets, &mut chosen),
                };
                let here =
                    (chosen.iter().chain(&closed)).filter(|it| it.location != Location::Remote);
                let endpoints = chosen.iter().map(|it| it.target).collect();
                Made {
                    pool: Pool { endpoints, choice },
                    here: here.map(|it| it.target.ip).collect(),
                    idle: selected - chosen.len(),
                }
            })
        });
        while let Some(request) = requests.next_if(|it| group(it) == this) {
            let (first, outside) = match request.policy {
                Policy::Cluster => (&*cluster, None),
                Policy::Local if request.terms.has_outside_pool => (&*cluster, Some(&*local)),
                Policy::Local => (&*local, None),
            };
            if let Some(made) = [first].into_iter().chain(outside).find(|it| it.idle > 0) {
                let (idle, buckets) = (made.idle, service.hash_buckets);
                let all = idle + made.pool.endpoints.len();
                let cause = format!("{idle} of {all} endpoints get none of {buckets} hash buckets");
                report(ProblemKind::IdleEndpoint, requests::describe(port), cause);
            }
            let mut route = Route {
                service: id.clone(),
                destination: request.destination,
                terms: request.terms,
                pool: first.pool.clone(),
                outside: outside.map(|it| it.pool.clone().into()),
                refuses,
                hairpins: hairpins(first, outside),
                counted: Box::default(),
                direct: request
                    .is_direct
                    .then(|| direct(port, version, service).into()),
            };
            if inputs.config.count_connections {
                let targets = all.iter().map(|it| it.target);
                route.counted = targets.filter(|it| !route.reaches(it)).collect();
            }
            routes.push(route);
        }
    }
    routes.sort_unstable_by_key(|route| route.destination);
    routes
}

struct Made {
    pool: Pool,
    /// The addresses of its endpoints that may be on this node.
    here: SmallVec<[IpAddr; 8]>,
    /// How many endpoints a hash has left out.
    idle: usize,
}

fn hairpins(first: &Made, outside: Option<&Made>) -> Sorted<IpAddr> {
    let mut hairpins = outside.unwrap_or(first).here.clone();
    if outside.is_some() {
        // Under an external Local policy, a pod of another node comes by without masquerade.
        hairpins.extend(first.pool.reachable().map(|it| it.ip));
    }
    hairpins.sort_unstable();
    hairpins.dedup();
    hairpins[..].into()
}

/// Rounds up. Affinity counts in seconds, which every datapath and clock rate keeps exactly.
fn whole_seconds(timeout: Duration) -> Duration {
    Duration::from_secs(timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0))
}

/// Also leaves out the endpoints that win no bucket, as they get no connection.
fn hashing(by: Balancing, count: u32, endpoints: &mut Endpoints<'_>) -> Choice {
    let weighted = Vec::from_iter(endpoints.iter().map(|it| (it.target, it.weight)));
    let buckets = shares::buckets(&weighted, count);
    let winners = foldhash::HashSet::from_iter(&buckets);
    endpoints.retain(|endpoint| winners.contains(&endpoint.target));
    Choice::Hashing(Arc::new(Hashing { by, buckets }))
}

fn direct(port: &Port, version: IpVersion, service: &Service) -> Direct {
    let mut all = selection::listed(port, version);
    // Nothing ends a TCP connection while its endpoint is listed. A UDP flow may lose its endpoint
    // unseen, so it stays with a node only while that could give it another.
    all.retain(|it| port.protocol == Protocol::Tcp || selection::is_fit(it));
    let serving = selection::select(&all, Policy::Cluster, &Node::new());
    let serves = |to| serving.binary_search_by_key(&to, |it| it.target).is_ok();
    let weighted = all
        .iter()
        .map(|it| (it.target, it.weight * u16::from(serves(it.target))));
    Direct {
        endpoints: weighted.collect(),
        hash_buckets: service.hash_buckets,
    }
}
