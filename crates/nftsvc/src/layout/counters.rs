//! Optional counts of new connections.
//!
//! They have sets of their own, because slots move and `backends` is replaced when it grows. These
//! sets have no size, so they never are, and an element stays for as long as its endpoint is listed.

use std::net::SocketAddr;
use std::sync::Arc;

use nftwire::prelude::*;
use nftwire::{ChainId, Element, Result, SetId};

use super::arrival::by_original;
use super::keys::{Lookup, add_chain};
use super::load;
use super::names::{Key, Pair};
use super::ranges::Ranges;
use super::shape::Shape;
use super::terms::{EXTERNAL, LOCAL_POLICY};
use super::tier::{Piece, Tier};
use crate::model::Config;
use crate::model::identity::{escape, unescape};
use crate::model::{AddrPort, Destination};
use crate::plan::Route;

/// Just before conntrack confirms the connection, so that one that a firewall drops is not counted.
const PRIORITY: i32 = i32::MAX - 1;

pub(super) fn declare(table: &mut Table, version: IpVersion, tier: Tier) {
    let ([by_address, _], sets) = (Lookup::of_ports(version), tier.sets());
    let frontends = Set::new(sets.frontend_counts.name(), by_address.fields()).counters();
    table.add_set(frontends.comment("New connections by frontend"));
    let endpoints = Set::new(sets.endpoint_counts.name(), by_address.pair()).counters();
    table.add_set(endpoints.comment("New connections by frontend and endpoint"));
}

pub(super) fn add_chains(table: &mut Table, config: &Config, version: IpVersion, shape: &Shape) {
    let rules = by_original(
        table,
        "count",
        &shape.lookups(version),
        (config, shape),
        |_, lookup| {
            // A lookup counts the element that it finds.
            let count = |rule: Rule| {
                let sets = lookup.tier.sets();
                rule.when(lookup.original_pair().in_set(&sets.endpoint_counts))
                    .when(lookup.original_fields().in_set(&sets.frontend_counts))
            };
            lookup.protocols().map(count).map(Rule::accept).collect()
        },
    );
    let count = add_chain(table, ChainId::new("count"), rules);

    // A connection is unconfirmed for one packet, which passes one of these hooks in that state.
    for hook in [Hook::Input, Hook::Postrouting] {
        let mut chain = Chain::filter(format!("count-{hook}"), hook, PRIORITY);
        let first = ct::STATUS.none_of(CtStatus::CONFIRMED);
        chain.push(Rule::new().when(first).goto(&count));
        table.add_chain(chain);
    }
}

/// The comments make a frontend start from zero when it goes to another Service.
pub(super) fn put<Endpoints: Iterator<Item = AddrPort>>(
    table: &mut Table,
    route: &Route,
    piece: Piece,
    listed: impl FnOnce() -> Endpoints,
) {
    let sets = piece.tier.sets();
    let Some(frontends) = table.get_mut(&sets.frontend_counts) else {
        return;
    };
    let owner = escape(&route.service);
    frontends.insert(piece.key).comment(&owner);
    let endpoints = &mut table[&sets.endpoint_counts];
    for endpoint in listed() {
        endpoints.insert(piece.pair(endpoint)).comment(&owner);
    }
}

/// The counts of one frontend. They sort by Service and destination.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Counts {
    pub service: Arc<str>,
    pub destination: Destination,
    pub total: u64,
    pub endpoints: Vec<(SocketAddr, u64)>,
}

/// In no set order, or `None` if the table does not count. A range has the sum of its pieces.
pub(crate) fn read(connection: &mut Connection, table: &mut Table) -> Result<Option<Vec<Counts>>> {
    let has_sets = |table: &Table, tier: Tier| {
        let sets = tier.sets();
        table.get(&sets.frontend_counts).is_some() && table.get(&sets.endpoint_counts).is_some()
    };
    if !has_sets(table, Tier::Port) {
        return Ok(None);
    }
    let ranges = Ranges::load(connection, table)?;
    let mut all = foldhash::HashMap::<_, (_, u64, Vec<_>)>::default();
    for tier in Tier::ALL {
        if !has_sets(table, tier) {
            continue;
        }
        let (frontends, endpoints) = (&tier.sets().frontend_counts, &tier.sets().endpoint_counts);
        let (keys, pairs) = keys_of_large_sets(connection, table, tier)?.unzip();
        // Totals last, so that none is below the sum of its endpoints.
        let mut shares = Vec::new();
        each(connection, table, endpoints, pairs, |pair, element| {
            shares.push((pair, count(element)));
        })?;
        each(connection, table, frontends, keys, |key, element| {
            let owner = element.get_comment().and_then(unescape);
            if let Some((owner, (to, _))) = owner.zip(ranges.find(tier, key)) {
                all.entry(to).or_insert((owner, 0, Vec::new())).1 += count(element);
            }
        })?;
        for ((address, protocol, first, ip, port), count) in shares {
            if let Some((to, piece)) = ranges.find(tier, (address, protocol, first))
                && let Some((.., endpoints)) = all.get_mut(&to)
            {
                endpoints.push((piece.endpoint(AddrPort { ip, port }).into(), count));
            }
        }
    }
    let counts = |(destination, (service, total, endpoints))| Counts {
        service,
        destination,
        total,
        endpoints: summed(endpoints),
    };
    Ok(Some(all.into_iter().map(counts).collect()))
}

fn count(element: &Element) -> u64 {
    element.counter().map_or(0, |counter| counter.packets)
}

fn summed(mut shares: Vec<(SocketAddr, u64)>) -> Vec<(SocketAddr, u64)> {
    shares.sort_unstable();
    let sum = |same: &[(SocketAddr, u64)]| (same[0].0, same.iter().map(|it| it.1).sum());
    shares.chunk_by(|a, b| a.0 == b.0).map(sum).collect()
}

/// `None` if the counts are few enough to dump. An endpoint without a slot has no key to find it by.
fn keys_of_large_sets(
    connection: &mut Connection,
    table: &Table,
    tier: Tier,
) -> Result<Option<(Vec<Key>, Vec<Pair>)>> {
    let sets = tier.sets();
    let counted = table[&sets.endpoint_counts].kernel_len();
    if tier != Tier::Port || counted.is_some_and(|it| it <= load::MOST_COUNTS_TO_DUMP) {
        return Ok(None);
    }
    let mut table = table.clone();
    for set in [&sets.frontends, EXTERNAL.id(tier), LOCAL_POLICY.id(tier)] {
        if table.get(set).is_some() {
            connection.load_elements(&mut table, set.name())?;
        }
    }
    load::backends(connection, &mut table, tier, |_| true)?;
    let pairs = load::pairs(&table);
    let is_large = counted.unwrap_or(pairs.len()) > load::MOST_COUNTS_TO_DUMP;
    Ok(is_large.then(|| (load::keys(&table, &sets.frontends), pairs)))
}

/// Visits the kernel's elements of a set: those with these keys, a few at a time, or else all.
fn each<K: nftwire::Key + Copy>(
    connection: &mut Connection,
    table: &mut Table,
    set: &SetId<K>,
    keys: Option<Vec<K>>,
    mut visit: impl FnMut(K, &Element),
) -> Result<()> {
    let mut drain = |set: &mut Set<K>| {
        set.iter()
            .for_each(|element| visit(element.key(), &element));
        set.clear();
    };
    let Some(keys) = keys else {
        connection.load_elements(table, set.name())?;
        drain(&mut table[set]);
        return Ok(());
    };
    for some in keys.chunks(1024) {
        connection.load_runs(table, set, some.iter().map(|&key| [key]))?;
        drain(&mut table[set]);
    }
    Ok(())
}
