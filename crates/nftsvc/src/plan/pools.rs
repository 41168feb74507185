//! Gives a Service's requests their endpoints.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::requests::{Request, Requests};
use super::route::{Affinity, Choice, Hashing, Pool, Route};
use super::selection::{self, Endpoints};
use crate::model::identity::{hash, port_key};
use crate::model::{AddrPort, Balancing, Endpoint, Location, Node, Policy, Readiness, Service};

/// The same on every node and in every release: changing it moves every flow.
pub(crate) const HASH_BUCKETS: u32 = 1024;

/// The requests are grouped by port and IP version. The result is sorted by destination.
pub(super) fn routes(
    id: &Arc<str>,
    service: &Service,
    balancing: Balancing,
    node: &Node,
    requests: Requests,
) -> SmallVec<[Route; 1]> {
    let mut routes = SmallVec::<[Route; 1]>::with_capacity(requests.len());
    let group = |request: &Request| (request.port, request.destination.version());
    let mut requests = requests.into_iter().peekable();
    while let Some((position, version)) = requests.peek().map(group) {
        let port = &service.ports[position];
        let all = selection::distinct(port, version);
        let refuses = all.iter().all(|it| it.readiness == Readiness::Lingering);
        // Each is made when a frontend first needs it, and is shared with the port's others.
        let [cluster, local] = [Policy::Cluster, Policy::Local].map(|policy| {
            let all = &all;
            LazyCell::new(move || {
                let mut endpoints = selection::select(all, policy, node);
                let choice = match service.affinity {
                    _ if endpoints.is_empty() => Choice::Random,
                    Some(timeout) => Choice::Affinity(Arc::new(Affinity {
                        port: port_key(id, port),
                        local: policy == Policy::Local,
                        timeout: whole_seconds(timeout),
                        position,
                    })),
                    None if balancing == Balancing::Random => Choice::Random,
                    None => hashing(balancing, &mut endpoints),
                };
                let here = endpoints
                    .iter()
                    .filter(|it| it.location != Location::Remote);
                let here: SmallVec<[_; 8]> = here.map(|it| it.target.ip).collect();
                let endpoints = endpoints.iter().map(|it| it.target).collect();
                (Pool { endpoints, choice }, here)
            })
        });
        while let Some(request) = requests.next_if(|it| group(it) == (position, version)) {
            let (first, outside) = match request.policy {
                Policy::Cluster => (&*cluster, None),
                Policy::Local if request.terms.has_outside_pool => (&*cluster, Some(&*local)),
                Policy::Local => (&*local, None),
            };
            let mut hairpins = first.1.clone();
            if let Some(outside) = outside {
                // Under an external Local policy, a pod of another node comes by without masquerade.
                hairpins = SmallVec::from_iter(first.0.endpoints.iter().map(|it| it.ip));
                let is_new = |ip: &&_| {
                    first
                        .0
                        .endpoints
                        .binary_search_by_key(*ip, |it| it.ip)
                        .is_err()
                };
                hairpins.extend(outside.1.iter().filter(is_new).copied());
                hairpins.sort_unstable();
            }
            hairpins.dedup();
            routes.push(Route {
                service: id.clone(),
                destination: request.destination,
                terms: request.terms,
                pool: first.0.clone(),
                outside: outside.map(|it| it.0.clone().into()),
                refuses,
                hairpins: hairpins[..].into(),
            });
        }
    }
    routes.sort_unstable_by_key(|route| route.destination);
    routes
}

/// Rounds up. Affinity counts in seconds, which every datapath and clock rate keeps exactly.
fn whole_seconds(timeout: Duration) -> Duration {
    Duration::from_secs(timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0))
}

/// Also leaves out the endpoints that win no bucket, as they get no connection.
fn hashing(by: Balancing, endpoints: &mut Endpoints<'_>) -> Choice {
    let buckets = buckets(endpoints);
    endpoints.retain(|endpoint| buckets.contains(&endpoint.target));
    Choice::Hashing(Arc::new(Hashing { by, buckets }))
}

/// Rendezvous hashing: each bucket goes to the endpoint that scores highest for it. That needs no
/// history, and an endpoint that comes or goes moves no bucket between two others.
fn buckets(endpoints: &[&Endpoint]) -> Box<[AddrPort]> {
    let seed = |e: &&Endpoint| (hash(e.address().to_string().as_bytes()) as u64, e.target);
    let seeds: Vec<_> = endpoints.iter().map(seed).collect();
    let winner = |bucket| seeds.iter().max_by_key(|(seed, _)| score(*seed, bucket));
    let winners = (0..HASH_BUCKETS).filter_map(winner);
    winners.map(|&(_, endpoint)| endpoint).collect()
}

/// The output of the SplitMix64 generator with this seed, at this position.
fn score(seed: u64, bucket: u32) -> u64 {
    let x = seed.wrapping_add(u64::from(bucket).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_buckets_of_an_endpoint_that_goes_move() {
        let all = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10].map(|it| Endpoint::remote(([10, 0, 0, it], 80)));
        let all: Vec<_> = all.iter().collect();
        let (before, after) = (buckets(&all), buckets(&all[1..]));
        let moved: Vec<_> = before.iter().zip(&after).filter(|(a, b)| a != b).collect();
        assert!(moved.iter().all(|(from, _)| **from == all[0].target));
        assert!((70..135).contains(&moved.len()), "{}", moved.len());
    }
}
