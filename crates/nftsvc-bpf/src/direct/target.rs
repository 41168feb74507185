//! Which routes the program takes, and which node it gives each of their buckets.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nftsvc::{Balancing, Direct, Feature, Protocol, Route};

use super::hops::Hops;
use super::layout::*;
use super::ranges::{self, Ranges};
use crate::target::words;

/// What a route asks for.
pub(super) struct Target {
    direct: Direct,
    /// For each bucket, the index of its endpoint.
    buckets: Arc<[u32]>,
    /// The sorted endpoints that this node's own rules give outside clients.
    local: Vec<SocketAddr>,
    pub ranges: Ranges,
    pub by_source: bool,
}

/// A target, with nodes in the place of endpoints.
pub(super) struct Placed {
    /// At least a page of them.
    pub buckets: Vec<u16>,
    pub keeping: Nodes,
    pub taking: Nodes,
    pub unreachable: [u32; FIRST_NODE as usize],
    /// Whether some endpoint takes flows, and we have never seen its node.
    pub has_unplaced: bool,
}

pub(super) fn key(route: &Route) -> Option<Key> {
    let destination = route.direct().map(|_| route.destination())?;
    let ip = destination.address()?;
    let protocol = match destination.protocol() {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        _ => return None,
    };
    Some(Key {
        ip: words(ip),
        port: destination.port().to_be(),
        protocol: protocol as u8,
        is_v4: ip.is_ipv4().into(),
    })
}

/// What leaves a route to nftables: whatever is not named here, also a feature of a later release.
pub(super) fn obstacle(route: &Route) -> Option<Feature> {
    use Feature::*;
    // The program does the first three. The rules of the endpoint's node do the rest.
    let is_accepted = |it: &Feature| {
        matches!(
            it,
            SourceRanges | Hashing | Weights | LocalPolicy | Hairpin | Refusal
        )
    };
    route.features().find(|it| !is_accepted(it))
}

impl Target {
    /// The buckets are costly, so they are taken from any of `similar` that has the same endpoints.
    pub fn of(route: &Route, similar: [Option<&Self>; 2]) -> Option<Self> {
        let direct = route.direct().filter(|_| obstacle(route).is_none())?;
        let same = similar
            .into_iter()
            .flatten()
            .find(|it| it.direct == *direct);
        let draw = || {
            let endpoints = Vec::from_iter(direct.endpoints().map(|it| it.0));
            let index = |to| endpoints.binary_search(&to).unwrap_or_default() as u32;
            direct.buckets().into_iter().map(index).collect()
        };
        Some(Self {
            direct: direct.clone(),
            buckets: same.map_or_else(draw, |it| it.buckets.clone()),
            local: route.outside_endpoints()?,
            ranges: ranges::of(route),
            by_source: route.balancing() == Balancing::SourceHash,
        })
    }

    pub fn remote_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.direct.endpoints().map(|it| it.0);
        all.filter(|it| !self.is_local(it)).map(|it| it.ip())
    }

    fn is_local(&self, endpoint: &SocketAddr) -> bool {
        self.local.binary_search(endpoint).is_ok()
    }

    pub fn place(&self, hops: &mut Hops) -> Placed {
        let (mut keeping, mut taking) = (Nodes::default(), Nodes::default());
        let (mut nodes, mut unreachable) = (Vec::new(), [0; FIRST_NODE as usize]);
        let serves_here = !self.local.is_empty();
        let (mut keeps_here, mut has_unplaced) = (serves_here, false);
        for (endpoint, weight) in self.direct.endpoints() {
            let reach = (!self.is_local(&endpoint)).then(|| hops.reach(endpoint.ip()));
            let (node, last) = reach.map_or((HERE, None), |it| (it.now, it.last));
            nodes.push(node);
            keeping.extend(last);
            // One that only finishes its connections is in no pool, so it may be ours.
            keeps_here |= weight == 0 && last.is_none();
            if weight > 0 {
                taking.extend((node >= FIRST_NODE || serves_here).then_some(node));
                if let NO_ROUTE..FIRST_NODE = node {
                    unreachable[usize::from(node)] += 1;
                    has_unplaced |= last.is_none();
                }
            }
        }
        keeping.extend((HERE..FIRST_NODE).filter(|_| keeps_here));

        let mut buckets = Vec::from_iter(self.buckets.iter().map(|&it| nodes[it as usize]));
        if !serves_here {
            fill_holes(&mut buckets);
        }
        if buckets.is_empty() {
            buckets.push(NO_ENDPOINT);
        }
        Placed {
            buckets: buckets.repeat(PAGE.div_ceil(buckets.len())),
            keeping,
            taking,
            unreachable,
            has_unplaced,
        }
    }
}

/// Where nftables would drop a packet for want of a local endpoint, the next bucket's node does better.
fn fill_holes(buckets: &mut [u16]) {
    if let Some(mut next) = buckets.iter().copied().find(|&it| it >= FIRST_NODE) {
        for node in buckets.iter_mut().rev() {
            if *node < FIRST_NODE {
                *node = next;
            }
            next = *node;
        }
    }
}

impl Extend<u16> for Nodes {
    fn extend<T: IntoIterator<Item = u16>>(&mut self, nodes: T) {
        (nodes.into_iter()).for_each(|node| self.0[usize::from(node / 64)] |= 1 << (node % 64));
    }
}
