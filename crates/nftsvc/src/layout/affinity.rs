//! The chain of one list of endpoints with affinity, and the maps of who has which seat.
//!
//! A chain is named after the port and not after its content, so that a change rewrites the rules
//! under an unchanged verdict: a packet then sees all of the old rules or all of the new. The rules
//! name only seats, so an endpoint that replaces another is one element.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
use nftwire::prelude::*;
use nftwire::{ChainId, MapId};

use super::keys::proto;
use super::names::NAMES;
use super::placement::Placement;
use super::seats::Seat;
use crate::model::identity::escape;
use crate::model::{AddrPort, Protocol};
use crate::plan::{Affinity, Pool, Route};

/// One of 256 maps from seats to endpoints. For each new rule that uses a map, the kernel walks the map
/// and the rules that use it, and it finds a set by searching all. So they must be small and few.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SeatMap {
    number: u8,
    keeps_port: bool,
}

impl SeatMap {
    fn new(seat: u32, keeps_port: bool) -> Self {
        let number = (seat / 32) as u8;
        Self { number, keeps_port }
    }

    /// The map of each seat that is taken, some more than once.
    pub fn all(version: IpVersion, (routes, placement): Side<'_>) -> impl Iterator<Item = Self> {
        lists(routes, version).into_iter().flat_map(|used| {
            let seats = placement.seats(used.affinity.port).iter();
            (seats.filter(|it| it.endpoint.is_some()))
                .map(move |it| Self::new(it.id, used.keeps_port))
        })
    }

    pub fn name(self) -> String {
        let prefix = if self.keeps_port { "range-" } else { "" };
        format!("{prefix}seats-{:02x}", self.number)
    }

    /// Adds the map unless the table has it.
    pub fn declare(self, table: &mut Table, version: IpVersion) {
        let (name, seat, ip) = (self.name(), numgen::random(1), version.daddr());
        match self.keeps_port {
            _ if table.set(&name).is_some() => {}
            true => _ = table.add_map(Map::new(name, seat, ip)),
            false => _ = table.add_map(Map::new(name, seat, (ip, th::DPORT))),
        }
    }

    /// Who has a seat. An endpoint of a range has port 0.
    pub fn read(table: &Table, seat: u32) -> Option<AddrPort> {
        let with_port = || table.get(&Self::new(seat, false).with_ports())?.get(&seat);
        let without = || {
            table
                .get(&Self::new(seat, true).without_ports())?
                .get(&seat)
        };
        let (ip, port) = with_port().or_else(|| Some((without()?, 0)))?;
        Some(AddrPort { ip, port })
    }

    fn with_ports(self) -> MapId<u32, (IpAddr, u16)> {
        MapId::new(self.name())
    }

    fn without_ports(self) -> MapId<u32, IpAddr> {
        MapId::new(self.name())
    }
}

pub(super) fn chain_id(affinity: &Affinity) -> ChainId {
    let suffix = if affinity.local { "-local" } else { "" };
    ChainId::new(format!("affinity-{:016x}{suffix}", affinity.port))
}

/// All that the rules of a chain depend on.
#[derive(PartialEq)]
struct List {
    keeps_port: bool,
    protocol: Protocol,
    timeout: Duration,
    vacant: Vec<u32>,
    /// The other seats, with their weights.
    taken: Vec<(u32, u32)>,
}

impl List {
    fn of(
        Used {
            keeps_port,
            protocol,
            pool,
            affinity,
        }: Used<'_>,
        seats: &[Seat],
    ) -> Self {
        let closed = pool.closed().iter().map(|&it| (it, 0));
        let weights = HashMap::from_iter(pool.weighted().chain(closed));
        let is_vacant = |it: &&Seat| it.endpoint.is_none() && (it.is_local || !affinity.local);
        let weighted = |it: &Seat| Some((it.id, *weights.get(&it.endpoint?)?));
        Self {
            keeps_port,
            protocol,
            timeout: affinity.timeout,
            vacant: seats.iter().filter(is_vacant).map(|it| it.id).collect(),
            taken: seats.iter().filter_map(weighted).collect(),
        }
    }

    /// If the set of clients is full, every update fails and ends its rule, and the chain returns.
    fn rules(&self, version: IpVersion) -> Vec<Rule> {
        let client = |id| (version.saddr(), numgen::constant(id));
        let send = |rule: Rule, id| {
            let rule = rule.update_for(&NAMES.affinity, client(id), self.timeout);
            let map = SeatMap::new(id, self.keeps_port);
            match self.keeps_port {
                true => rule.dnat(numgen::constant(id).map(&map.without_ports())),
                // `nft` loads a translation of ports only after a test of the protocol.
                false => (rule.when(meta::L4PROTO.eq(proto(self.protocol))))
                    .dnat(numgen::constant(id).map(&map.with_ports())),
            }
        };
        let forget = |&id| Rule::new().delete_from(&NAMES.affinity, client(id));
        let mut rules = Vec::from_iter(self.vacant.iter().map(forget));
        for &(id, _) in &self.taken {
            rules.push(send(
                Rule::new().when(client(id).in_set(&NAMES.affinity)),
                id,
            ));
        }
        let mut left: u32 = self.taken.iter().map(|it| it.1).sum();
        for &(id, weight) in self.taken.iter().filter(|it| it.1 > 0) {
            let drawn = (weight < left).then(|| numgen::random(left).lt(weight));
            rules.push(send(drawn.into_iter().fold(Rule::new(), Rule::when), id));
            left -= weight;
        }
        // An empty chain would pass for one that somebody has flushed.
        rules.extend(rules.is_empty().then(|| Rule::new().ret()));
        rules
    }
}

/// The routes of one Service, and where they lie.
pub(super) type Side<'a> = (&'a [Route], &'a Placement);

/// A pool with affinity.
#[derive(Clone, Copy)]
struct Used<'a> {
    keeps_port: bool,
    protocol: Protocol,
    pool: &'a Pool,
    affinity: &'a Affinity,
}

impl Used<'_> {
    fn key(&self) -> (u64, bool) {
        (self.affinity.port, self.affinity.local)
    }
}

/// Sorted by their keys, each once.
fn lists(routes: &[Route], version: IpVersion) -> Vec<Used<'_>> {
    let mut lists = Vec::new();
    for route in Route::of_version(routes, version) {
        let protocol = route.destination.protocol;
        lists.extend(route.pools().filter_map(|pool| {
            let (affinity, keeps_port) = (
                pool.affinity()?,
                route.destination.is_range() || protocol == Protocol::Any,
            );
            Some(Used {
                keeps_port,
                protocol,
                pool,
                affinity,
            })
        }));
    }
    lists.sort_unstable_by_key(Used::key);
    lists.dedup_by_key(|it| it.key());
    lists
}

/// Writes the chains and the seats of one side of a Service's change, without what the other has too.
pub(super) fn put(table: &mut Table, version: IpVersion, this: Side<'_>, other: Side<'_>) {
    let others = lists(other.0, version);
    for used in lists(this.0, version) {
        let (keeps_port, port) = (used.keeps_port, used.affinity.port);
        let [seats, other_seats] = [this.1, other.1].map(|it| it.seats(port));
        let same = others.binary_search_by_key(&used.key(), Used::key).ok();
        let list = List::of(used, seats);
        if same.is_none_or(|index| List::of(others[index], other_seats) != list) {
            let mut chain = Chain::new(chain_id(used.affinity).name());
            *chain.rules_mut() = list.rules(version);
            table.add_chain(chain.comment(escape(&this.0[0].service)));
        }

        let of_port = others.get(others.partition_point(|it| it.affinity.port < port));
        let has_same_maps =
            of_port.is_some_and(|it| (it.keeps_port, it.affinity.port) == (keeps_port, port));
        for (index, seat) in seats.iter().enumerate() {
            let is_unchanged = has_same_maps && other_seats.get(index) == Some(seat);
            if let Some(to) = seat.endpoint.filter(|_| !is_unchanged) {
                let map = SeatMap::new(seat.id, keeps_port);
                map.declare(table, version);
                match keeps_port {
                    true => table[&map.without_ports()].insert(seat.id, to.ip),
                    false => table[&map.with_ports()].insert(seat.id, (to.ip, to.port)),
                };
            }
        }
    }
}
