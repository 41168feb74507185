//! Endpoints that come and go one by one.
//!
//! In most ports the pool is simply the ready endpoints. Then an edit changes the routes without a
//! look at the other endpoints. Any other edit has its Service planned anew.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use nftwire::IpVersion;

use super::requests::{self, MOST_ENDPOINTS};
use super::route::Route;
use crate::model::{AddrPort, Balancing, Config, Endpoint, Forwarding, Location, Policy, Port};
use crate::model::{Protocol, Readiness, Service};

/// What is kept about a Service from its first edit on, by the place of each edited port.
#[derive(Debug, Default)]
pub(super) struct Edits(BTreeMap<usize, PortEdits>);

#[derive(Debug, Default)]
struct PortEdits {
    positions: HashMap<AddrPort, usize>,
    per_address: HashMap<IpAddr, usize>,
    /// How many endpoints have a weight, hints or a fault, or repeat an address.
    irregular: isize,
    /// How many are ready and no backup, in IPv4 and IPv6.
    ready: [isize; 2],
    /// Since the last commit: whether each edited endpoint is now in the pool, and is a hairpin.
    pooled: BTreeMap<AddrPort, bool>,
    hairpins: BTreeMap<IpAddr, bool>,
    /// Whether one of them is or was listed and in no pool.
    has_idle: bool,
}

fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.readiness == Readiness::Ready && !endpoint.is_backup
}

impl PortEdits {
    fn new(port: &mut Port) -> Self {
        // An entry that is down is as if it were not listed, and must not hide a repeat.
        let key = |it: &Endpoint| (it.target, it.readiness == Readiness::Down);
        (port.endpoints).sort_unstable_by(|a, b| (key(a), a.rank()).cmp(&(key(b), b.rank())));
        port.endpoints.dedup_by_key(|it| it.target);
        let mut edits = Self::default();
        for (position, endpoint) in port.endpoints.iter().enumerate() {
            edits.positions.insert(endpoint.target, position);
            edits.count(port, endpoint, 1);
        }
        edits
    }

    fn count(&mut self, port: &Port, endpoint: &Endpoint, step: isize) {
        let ip = endpoint.target.ip;
        let others = self.per_address.remove(&ip).unwrap_or(0) - usize::from(step < 0);
        let all = others + usize::from(step > 0);
        self.per_address.extend((all > 0).then_some((ip, all)));
        let has_hints = !endpoint.zone_hints().is_empty() || !endpoint.node_hints().is_empty();
        let is_odd = endpoint.weight != 1 || has_hints || endpoint.fault(port).is_some();
        self.irregular += step * (isize::from(is_odd) + isize::from(others > 0));
        self.ready[usize::from(ip.is_ipv6())] += step * isize::from(is_ready(endpoint));
    }

    /// Whether the pool of this IP version is the ready endpoints.
    fn is_simple(&self, ip: IpAddr) -> bool {
        self.irregular == 0 && self.ready[usize::from(ip.is_ipv6())] > 0
    }
}

impl Edits {
    /// Lists `new` in place of whatever the port has at that address. `None` if that changes nothing,
    /// and otherwise whether [`Self::routes`] can follow it.
    pub fn make(
        &mut self,
        (place, port): (usize, &mut Port),
        at: AddrPort,
        new: Option<Endpoint>,
    ) -> Option<bool> {
        let edits = self.0.entry(place).or_insert_with(|| PortEdits::new(port));
        let position = edits.positions.get(&at).copied();
        if position.and_then(|it| port.endpoints.get(it)) == new.as_ref() {
            return None;
        }
        let was_simple = edits.is_simple(at.ip);
        if let Some(position) = position {
            let old = port.endpoints.swap_remove(position);
            edits.positions.remove(&at);
            (edits.positions).extend(port.endpoints.get(position).map(|it| (it.target, position)));
            edits.count(port, &old, -1);
            edits.has_idle |= !is_ready(&old);
        }
        let pooled = new.as_ref().filter(|it| is_ready(it));
        edits.pooled.insert(at, pooled.is_some());
        (edits.hairpins).insert(
            at.ip,
            pooled.is_some_and(|it| it.location != Location::Remote),
        );
        if let Some(new) = new {
            edits.count(port, &new, 1);
            edits.has_idle |= !is_ready(&new);
            edits.positions.insert(at, port.endpoints.len());
            port.endpoints.push(new);
        }
        Some(was_simple && edits.is_simple(at.ip) && port.endpoints.len() <= MOST_ENDPOINTS)
    }

    pub fn finish(&mut self) {
        for edits in self.0.values_mut() {
            (edits.pooled, edits.hairpins, edits.has_idle) = Default::default();
        }
    }

    /// The routes of a Service that had no problem, after the edits. `None` if it must be planned anew.
    pub fn routes(
        &self,
        service: &Service,
        before: &Arc<[Route]>,
        config: &Config,
    ) -> Option<Vec<Route>> {
        let is_plain = service.affinity.is_none()
            && (service.balancing, service.forwarding) == (Balancing::Random, Forwarding::Nat)
            // The health check of a Local policy counts over all ports.
            && before.iter().all(|it| it.outside.is_none());
        let mut routes = is_plain.then(|| before.to_vec())?;
        for (&place, edits) in self.0.iter().filter(|it| !it.1.pooled.is_empty()) {
            let port = service.ports.get(place)?;
            // Counters and flows also depend on the endpoints that are in no pool.
            let minds_idle = config.count_connections || port.protocol != Protocol::Tcp;
            let is_single = port.number == port.last && port.protocol != Protocol::Any;
            let has_one_pool = port.frontends.iter().all(|it| it.policy == Policy::Cluster);
            if (edits.has_idle && minds_idle) || !is_single || !has_one_pool {
                return None;
            }
            for &version in &config.versions {
                edits.apply(port, version, config, before, &mut routes)?;
            }
        }
        Some(routes)
    }
}

impl PortEdits {
    fn apply(
        &self,
        port: &Port,
        version: IpVersion,
        config: &Config,
        before: &[Route],
        routes: &mut [Route],
    ) -> Option<()> {
        let (mut pooled, mut hairpins) = (self.pooled.clone(), self.hairpins.clone());
        pooled.retain(|it, _| IpVersion::of(it.ip) == version);
        hairpins.retain(|it, _| IpVersion::of(*it) == version);
        let mut lists = None;
        for frontend in port.frontends.iter().filter(|_| !pooled.is_empty()) {
            let Some(to) = requests::destination(port, frontend, version, config) else {
                continue;
            };
            let index = before.binary_search_by_key(&to, |it| it.destination).ok()?;
            let (old, new) = (&before[index], &mut routes[index]);
            if pooled.keys().any(|it| old.is_itself(it)) {
                return None;
            }
            let edit = || {
                (
                    old.pool.endpoints.edited(&pooled),
                    old.hairpins.edited(&hairpins),
                )
            };
            (new.pool.endpoints, new.hairpins) = lists.get_or_insert_with(edit).clone();
        }
        Some(())
    }
}
