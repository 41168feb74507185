//! Endpoints from which a port's pools are chosen again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nftwire::IpVersion;

use crate::model::{AddrPort, Endpoint, FrontendKind, Location, Policy, Protocol, Readiness};
use crate::plan::{Direct, Pool, Route};

/// What a Cluster policy chose, and a Local one.
type Pools<'a> = [Option<&'a Pool>; 2];

/// What the routes of one port say of its endpoints of one IP version.
#[derive(Clone, Default)]
pub(super) struct Served<'a> {
    pools: Pools<'a>,
    /// Those of cluster IPs that may have either policy, as the kernel does not record it.
    undecided: Vec<&'a Pool>,
    direct: Option<&'a Direct>,
    routes: Vec<&'a Route>,
}

/// `None` if it is undecided.
fn pools_of(route: &Route) -> Option<Pools<'_>> {
    let pool = &route.pool;
    if route.kind() != FrontendKind::ClusterIp {
        return Some([Some(pool), route.outside.as_deref()]);
    }
    let may_be_here = |it: &AddrPort| route.hairpins.binary_search(&it.ip).is_ok();
    let is_local = match pool.affinity() {
        _ if pool.reachable().next().is_none() && !route.refuses => true,
        Some(affinity) => affinity.local,
        None if pool.endpoints.iter().all(may_be_here) => return None,
        None => false,
    };
    Some([
        Some(pool).filter(|_| !is_local),
        Some(pool).filter(|_| is_local),
    ])
}

fn is_same(a: &Pool, b: &Pool) -> bool {
    match (a.affinity(), b.affinity()) {
        // A shifted range has no affinity.
        (Some(_), None) | (None, Some(_)) => a.weighted().eq(b.weighted()),
        _ => a == b,
    }
}

/// Where connections are counted, each route of a port knows of all of its endpoints.
fn counts_alike(a: &Route, b: &Route) -> bool {
    let known =
        |it: &Route| BTreeSet::from_iter(it.all_endpoints().chain(&it.counted).map(|to| to.ip));
    (a.counted.is_empty() && b.counted.is_empty()) || known(a) == known(b)
}

/// Gives each undecided pool a policy, if that can be done.
fn decide<'a>(
    mut pools: Pools<'a>,
    undecided: impl Iterator<Item = &'a Pool>,
) -> Option<Pools<'a>> {
    for pool in undecided {
        if !pools.iter().flatten().any(|it| is_same(it, pool)) {
            *pools.iter_mut().find(|it| it.is_none())? = Some(pool);
        }
    }
    Some(pools)
}

impl<'a> Served<'a> {
    fn decided(&self) -> Pools<'a> {
        decide(self.pools, self.undecided.iter().copied()).unwrap_or(self.pools)
    }

    /// The policy of a route that it has taken.
    pub fn policy(&self, route: &Route) -> Policy {
        let is_local = match pools_of(route) {
            Some([_, local]) => local.is_some(),
            None => self.decided()[0].is_some_and(|it| !is_same(it, &route.pool)),
        };
        if is_local {
            Policy::Local
        } else {
            Policy::Cluster
        }
    }

    /// `None` if this route, which is no cluster IP, cannot be one of these. Otherwise whether it
    /// shares a pool with them.
    pub fn fit(&self, route: &Route) -> Option<bool> {
        let its = pools_of(route)?;
        let mut pairs = (self.pools.into_iter().zip(its)).filter_map(|(ours, its)| ours.zip(its));
        let is_shared = |pool: &&Pool| its.iter().flatten().any(|it| is_same(it, pool));
        let shares_a_pool = pairs.clone().count() > 0 || self.undecided.iter().any(is_shared);
        decide(
            [0, 1].map(|it| self.pools[it].or(its[it])),
            self.undecided.iter().copied(),
        )?;
        let is_alike = (self.routes.first())
            .is_none_or(|it| it.refuses == route.refuses && counts_alike(it, route));
        (is_alike && pairs.all(|(a, b)| is_same(a, b))).then_some(shares_a_pool)
    }

    pub fn take(&mut self, route: &'a Route) {
        let its = pools_of(route);
        for (ours, its) in self.pools.iter_mut().zip(its.unwrap_or_default()) {
            *ours = its.filter(|it| it.affinity().is_some()).or(*ours).or(its);
        }
        if its.is_none() && !self.undecided.contains(&&route.pool) {
            self.undecided.push(&route.pool);
        }
        self.direct = self.direct.or(route.direct.as_deref());
        self.routes.push(route);
    }

    pub fn endpoints(&self, version: IpVersion, node: &str, has_affinity: bool) -> Vec<Endpoint> {
        let Some(first) = self.routes.first() else {
            return Vec::new();
        };
        let pools @ [cluster, local] = self.decided();
        let direct = self.direct.iter().flat_map(|it| &it.endpoints);
        let serving = BTreeMap::from_iter(direct.clone().copied().filter(|it| it.1 > 0));
        let mut weights = serving.clone();
        (pools.into_iter().flatten()).for_each(|pool| pool.add_weights(&mut weights));

        let has = |pool: Option<&Pool>, to: &AddrPort| {
            pool.is_some_and(|it| {
                it.endpoints.binary_search(to).is_ok() || it.closed().binary_search(to).is_ok()
            })
        };
        let is_near = |to: &AddrPort| cluster.is_none() || has(cluster, to);
        // The endpoints of a Local policy that a Cluster policy passes by were backups or draining,
        // or else hints made the choice.
        let mut here = local.iter().flat_map(|it| &*it.endpoints);
        let are_backups = here.all(|to| !is_near(to) && !serving.contains_key(to));
        let is_backup = |to: &AddrPort| are_backups && has(local, to);
        let is_hinted = weights.keys().any(|to| !is_near(to) && !is_backup(to));

        // Under an external Local policy every endpoint is a hairpin, wherever it is.
        let telling = self.routes.iter().filter(|it| it.outside.is_none());
        let hairpins =
            BTreeSet::<IpAddr>::from_iter(telling.flat_map(|it| it.hairpins.iter()).copied());
        let endpoint = |to: AddrPort| {
            let location = match hairpins.contains(&to.ip) {
                _ if has(local, &to) => Location::Local,
                true => Location::Unplaced,
                false => Location::Remote,
            };
            Endpoint::new(to.into(), location)
        };

        let mut all = BTreeMap::new();
        for (&to, &weight) in &weights {
            let hint = is_hinted.then(|| if is_near(&to) { node } else { "another-node" });
            all.insert(
                to,
                endpoint(to)
                    .weight(weight)
                    .backup(is_backup(&to))
                    .for_nodes(hint),
            );
        }
        for &to in pools.into_iter().flatten().flat_map(Pool::closed) {
            all.insert(to, endpoint(to).weight(0));
        }
        // A route drops, and does not refuse, if some endpoint is ready on another node.
        let needs_another = !first.refuses && weights.is_empty();
        let readiness = if needs_another {
            Readiness::Ready
        } else {
            Readiness::Lingering
        };
        // A range without an endpoint in use does not record the ports of those that it counts.
        let is_vague =
            |it: &&&Route| it.destination.is_range() && it.all_endpoints().next().is_none();
        let exact = (self.routes.iter().filter(|it| !is_vague(it))).flat_map(|it| &it.counted);
        let mut known = BTreeSet::from_iter(
            all.keys()
                .copied()
                .chain(exact.clone().copied())
                .map(|it| it.ip),
        );
        let vague = self
            .routes
            .iter()
            .filter(is_vague)
            .flat_map(|it| &it.counted);
        let counted = exact.chain(vague.filter(|it| known.insert(it.ip)));
        let mut is_found = false;
        let counted = counted.map(|&to| Endpoint::remote(to).readiness(readiness));
        for endpoint in counted {
            is_found |= !all.contains_key(&endpoint.target);
            all.entry(endpoint.target).or_insert(endpoint);
        }
        // Those that only keep their flows with direct forwarding.
        for &(to, _) in direct {
            let is_stream = first.destination.protocol == Protocol::Udp;
            let endpoint = all
                .entry(to)
                .or_insert(Endpoint::remote(to).readiness(Readiness::Down));
            if is_stream && !pools.iter().any(|&pool| has(pool, &to)) && !weights.contains_key(&to)
            {
                *endpoint = Endpoint::remote(to)
                    .readiness(Readiness::Draining)
                    .backup(true);
            }
        }
        // A range has no affinity if some endpoint serves it on other ports.
        let ports = |with_affinity| {
            let routes = self
                .routes
                .iter()
                .filter(move |it| it.pool.affinity().is_some() == with_affinity);
            routes.map(|it| it.destination.port)
        };
        let needs_shift = has_affinity
            && first.destination.is_range()
            && ports(false).any(|port| all.keys().all(|it| it.port == port));
        let other = (1..=u16::MAX).find(|&it| ports(false).all(|port| port != it));
        let other = other.filter(|_| needs_shift);
        let port = ports(true)
            .next()
            .or(other)
            .unwrap_or(first.destination.port);
        let is_needed = needs_shift || (needs_another && !is_found);
        let stand_in = is_needed.then(|| stand_in(version, port).readiness(readiness));
        all.into_values().chain(stand_in).collect()
    }
}

/// No route leads to it. Its address is one of those for documentation.
fn stand_in(version: IpVersion, port: u16) -> Endpoint {
    let ip: IpAddr = match version {
        IpVersion::V4 => [192, 0, 2, 0].into(),
        IpVersion::V6 => [0x2001, 0xdb8, 0, 0, 0, 0, 0, 0].into(),
    };
    Endpoint::remote((ip, port))
}
