//! The reader of layout 1. It is frozen: it spells every name itself, so that the writer can move on,
//! and it yields routes and their placement, from which any writer can start.
//!
//! Somebody may have edited the table. What makes no sense is left out, and so goes with the next
//! commit; where the rest can be read in two ways, it is read in the one that lets less through.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use ipnet::IpNet;
use nftwire::prelude::*;
use nftwire::{Expression, MapId, SetId, Statement};
use smallvec::SmallVec;

use super::placement::Placement;
use crate::model::identity::unescape;
use crate::model::{AddrPort, Balancing, Destination, FrontendKind, Protocol};
use crate::networks;
use crate::plan::{Affinity, Choice, Hashing, Pool, Route, Terms};

pub(super) const VERSION: u32 = 1;
/// A dump takes quadratic time, and from about this many elements on, asking by key is quicker.
const MOST_TO_DUMP: usize = 80_000;
const HASH_BUCKETS: usize = 1024;
/// The prefixes of the maps of each view, and their places in this list.
const VIEWS: [&str; 4] = ["", "external-", "inside-", "outside-"];
const CLUSTER_IP: usize = 0;
const EXTERNAL: usize = 1;
const INSIDE: usize = 2;
const OUTSIDE: usize = 3;
const PROTOCOLS: [(&str, Proto, Protocol); 3] = [
    ("tcp", Proto::TCP, Protocol::Tcp),
    ("udp", Proto::UDP, Protocol::Udp),
    ("sctp", Proto::SCTP, Protocol::Sctp),
];

type Key = (IpAddr, Proto, u16);
type Slot = (IpAddr, Proto, u16, u32);

fn set<'a, K: nftwire::Key>(table: &'a Table, name: &str) -> Option<&'a Set<K>> {
    table.get(&SetId::new(name))
}

fn backends(view: usize) -> MapId<Slot, (IpAddr, u16)> {
    MapId::new(format!("{}backends", VIEWS[view]))
}

/// Fills the sets of an outline in linear time. A large map of endpoints is read by key if
/// `may_skip_dump` says so, given whether the kernel counts its elements and so shows a stray one.
pub(super) fn load(
    connection: &mut Connection,
    table: &mut Table,
    may_skip_dump: impl Fn(bool) -> bool,
) -> nftwire::Result<()> {
    let maps = [CLUSTER_IP, EXTERNAL, INSIDE, OUTSIDE].map(backends);
    let names = table.sets().map(|set| set.name().to_owned());
    for name in names.collect::<Vec<_>>() {
        if name != "affinity" && name != "state" && maps.iter().all(|map| map.name() != name) {
            connection.load_elements(table, name)?;
        }
    }
    // The frontends of a view are those in one set and not in the next.
    let narrowing = ["frontends", "external", "local-policy"];
    for (view, map) in maps.iter().enumerate() {
        let Some(counted) = table.get(map).map(|map| map.kernel_len()) else {
            continue;
        };
        let nth = |index: usize| set::<Key>(table, narrowing.get(index)?);
        let (all, others) = (nth(view.min(INSIDE)).into_iter(), nth(view + 1));
        let mut keys = Vec::from_iter(all.flat_map(Set::iter).map(|element| element.key()));
        keys.retain(|key| others.is_none_or(|set| !set.contains(key)));
        let by_key =
            may_skip_dump(counted.is_some()) && counted.unwrap_or(5 * keys.len()) > MOST_TO_DUMP;
        if by_key {
            let slots = |(ip, protocol, port)| (0..).map(move |slot| (ip, protocol, port, slot));
            table[map].reserve(counted.unwrap_or(keys.len()));
            connection.load_runs(table, map, keys.into_iter().map(slots))?;
        }
        if !by_key || counted.is_some_and(|count| count != table[map].len()) {
            connection.load_elements(table, map.name())?;
        }
    }
    Ok(())
}

/// The routes of a loaded table. Notes where they lie.
pub(super) fn decode(table: &Table, version: IpVersion, placement: &mut Placement) -> Vec<Route> {
    let pool = |it| Some((Chain::name(it), affinity(it, version, placement)?));
    let pools = Pools {
        backends: std::array::from_fn(|view| table.get(&backends(view))),
        dispatch: VIEWS.map(|prefix| table.get(&MapId::new(format!("{prefix}dispatch")))),
        with_affinity: table.chains().filter_map(pool).collect(),
    };
    let state = table.get(&MapId::<u32, u32>::new("state"));
    placement.last_id = (placement.last_id).max(state.and_then(|it| it.get(&1)).unwrap_or(0));

    let keyed = |name| set::<Key>(table, name);
    let [external, local_policy] = ["external", "local-policy"].map(keyed);
    let [firewall, no_endpoints] = ["firewall", "no-endpoints"].map(keyed);
    let cluster_ips = set::<IpAddr>(table, "cluster-ips");
    let hairpin = set::<(IpAddr, IpAddr)>(table, "hairpin").filter(|set| !set.is_empty());
    let mut ranges = ranges(table);
    let frontends = keyed("frontends").into_iter().flat_map(Set::iter);
    let routes = frontends.filter_map(|element| {
        let key @ (ip, number, port) = element.key();
        let (.., protocol) = PROTOCOLS.into_iter().find(|it| it.1 == number)?;
        let (service, to) = (element.get_comment()?, Destination::new(ip, protocol, port));
        let service = unescape(service).filter(|_| to.version() == version)?;
        let is_in = |set: Option<&Set<Key>>| set.is_some_and(|set| set.contains(&key));
        let has_endpoints = |&view: &usize| pools.slots(key, view).next().is_some();
        let is_cluster_ip = || cluster_ips.is_some_and(|set| set.contains(&ip));
        let kind = match external.and_then(|set| set.element(&key)) {
            _ if to.is_on_node() => FrontendKind::NodePort,
            Some(it) if it.get_comment() == Some("load balancer") => FrontendKind::LoadBalancer,
            None if is_cluster_ip() || has_endpoints(&CLUSTER_IP) => FrontendKind::ClusterIp,
            _ => FrontendKind::ExternalIp,
        };
        let is_local = is_in(local_policy);
        let mut terms = Terms::plain(kind, is_local);
        let allowed = ranges.remove(&to).or(is_in(firewall).then(Vec::new));
        terms.sources = allowed.map(|ranges| networks::outermost(ranges).into());

        // A set that has lost the frontend, or gained it, must not cost it its endpoints.
        let own = match kind {
            _ if is_local => INSIDE,
            FrontendKind::ClusterIp => CLUSTER_IP,
            _ => EXTERNAL,
        };
        let mut views = [own, CLUSTER_IP, EXTERNAL, INSIDE].into_iter();
        let mut read = |index, view| {
            let (pool, slots) = pools.get(key, view);
            placement.set_slots((to, index), &pool, &slots[..]);
            pool
        };
        let pool = read(0, views.find(has_endpoints).unwrap_or(own));
        let outside = is_local.then(|| read(1, OUTSIDE));
        let endpoints = outside.iter().chain([&pool]).flat_map(|it| &*it.endpoints);
        let may_return = |&ip: &IpAddr| hairpin.is_some_and(|set| set.contains(&(ip, ip)));
        Some(Route {
            hairpins: sorted(endpoints.map(|it| it.ip).filter(may_return).collect()),
            service,
            destination: to,
            terms,
            pool,
            outside: outside.map(Box::new),
            refuses: is_in(no_endpoints),
            counted: Box::default(),
            direct: None,
        })
    });
    routes.collect()
}

struct Pools<'a> {
    backends: [Option<&'a Map<Slot, (IpAddr, u16)>>; 4],
    dispatch: [Option<&'a Map<Key, Verdict>>; 4],
    /// By the name of the chain.
    with_affinity: HashMap<&'a str, Pool>,
}

impl Pools<'_> {
    fn slots(&self, (ip, protocol, port): Key, view: usize) -> impl Iterator<Item = AddrPort> {
        let slots =
            (0..).map_while(move |slot| self.backends[view]?.get(&(ip, protocol, port, slot)));
        slots.map(|(ip, port)| AddrPort { ip, port })
    }

    fn get(&self, key: Key, view: usize) -> (Pool, SmallVec<[AddrPort; 8]>) {
        let slots: SmallVec<_> = self.slots(key, view).collect();
        let verdict = self.dispatch[view].and_then(|map| map.get(&key));
        let chain = verdict.as_ref().and_then(Verdict::chain).unwrap_or("");
        if let Some(pool) = self.with_affinity.get(chain) {
            return (pool.clone(), slots);
        }
        let is_hash = |name| chain.ends_with(name) && slots.len() == HASH_BUCKETS;
        let by = (is_hash("flow-hash").then_some(Balancing::FlowHash))
            .or(is_hash("source-hash").then_some(Balancing::SourceHash));
        let choice = by.map_or(Choice::Random, |by| {
            let buckets = slots[..].into();
            Choice::Hashing(Arc::new(Hashing { by, buckets }))
        });
        let endpoints = match slots.is_sorted_by(|a, b| a < b) {
            true => slots[..].into(),
            false => sorted(slots.to_vec()),
        };
        (Pool { endpoints, choice }, slots)
    }
}

/// The pool of an affinity chain, as far as its rules are still there. Notes their ids.
fn affinity(chain: &Chain, version: IpVersion, placement: &mut Placement) -> Option<Pool> {
    let name = chain.name().strip_prefix("affinity-")?;
    let port = u64::from_str_radix(name.get(..16)?, 16).ok()?;
    let (mut endpoints, mut timeout) = (Vec::new(), None);
    for (endpoint, id, lasts) in chain.rules().iter().filter_map(member) {
        if IpVersion::of(endpoint.ip) == version {
            placement.ids.entry((port, endpoint)).or_insert(id);
            (placement.last_id, timeout) = (placement.last_id.max(id), Some(lasts));
            endpoints.push(endpoint);
        }
    }
    let choice = Choice::Affinity(Arc::new(Affinity {
        port,
        local: name.ends_with("-local"),
        timeout: timeout?,
        weights: None,
        closed: Box::default(),
        position: 0,
    }));
    let endpoints = sorted(endpoints);
    Some(Pool { endpoints, choice })
}

/// The endpoint that a rule sends to, the id under which it remembers the client, and for how long.
fn member(rule: &Rule) -> Option<(AddrPort, u32, Duration)> {
    let [before @ .., Statement::Nat(nat)] = rule.statements() else {
        return None;
    };
    for statement in before {
        if let Statement::Update(update) = statement
            && let [_, Expression::Numgen { offset, .. }] = update.key.parts()
        {
            return Some((nat.socket_addr()?.into(), *offset, update.timeout?));
        }
    }
    None
}

/// From sets with names like `allow-tcp-24`.
fn ranges(table: &Table) -> HashMap<Destination, Vec<IpNet>> {
    let mut ranges = HashMap::<_, Vec<_>>::default();
    let sets = table.sets().filter_map(|it| {
        let (name, prefix) = it.name().strip_prefix("allow-")?.split_once('-')?;
        let (_, _, protocol) = PROTOCOLS.into_iter().find(|it| it.0 == name)?;
        let set = set::<(IpAddr, u16, IpAddr)>(table, it.name())?;
        Some((set, protocol, prefix.parse().ok()?))
    });
    for (set, protocol, prefix) in sets {
        for (ip, port, source) in set.iter().map(|element| element.key()) {
            let of_frontend = ranges.entry(Destination::new(ip, protocol, port));
            // The rule masks the source, so an element with host bits matches nothing.
            let range = IpNet::new(source, prefix).into_iter();
            (of_frontend.or_default()).extend(range.filter(|it| *it == it.trunc()));
        }
    }
    ranges
}

fn sorted<T: Ord, List: From<Vec<T>>>(mut items: Vec<T>) -> List {
    items.sort_unstable();
    items.dedup();
    items.into()
}
