//! Optional counts of new connections.
//!
//! They have sets of their own, because slots move and `backends` is replaced when it grows. These
//! sets have no size, so they never are, and an element stays for as long as its endpoint is listed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use nftwire::prelude::*;
use nftwire::{ChainId, Element, Result};

use super::arrival::by_original;
use super::keys::{Lookup, add_chain};
use super::ranges::Ranges;
use super::shape::Shape;
use super::tier::{Piece, Tier};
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

pub(super) fn add_chains(table: &mut Table, version: IpVersion, shape: &Shape) {
    let rules = by_original(
        table,
        "count",
        &shape.lookups(version),
        shape,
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
    let count = |element: &Element| element.counter().map_or(0, |counter| counter.packets);
    let mut all = foldhash::HashMap::<_, (_, u64, BTreeMap<_, u64>)>::default();
    for tier in Tier::ALL {
        if !has_sets(table, tier) {
            continue;
        }
        let (frontends, endpoints) = (&tier.sets().frontend_counts, &tier.sets().endpoint_counts);
        // Totals last, so that none is below the sum of its endpoints.
        connection.load_elements(table, endpoints.name())?;
        connection.load_elements(table, frontends.name())?;
        for element in table[frontends].iter() {
            let owner = element.get_comment().and_then(unescape);
            if let Some((owner, (to, _))) = owner.zip(ranges.find(tier, element.key())) {
                all.entry(to).or_insert((owner, 0, BTreeMap::new())).1 += count(&element);
            }
        }
        for element in table[endpoints].iter() {
            let (address, protocol, first, ip, port) = element.key();
            if let Some((to, piece)) = ranges.find(tier, (address, protocol, first))
                && let Some((.., endpoints)) = all.get_mut(&to)
            {
                let endpoint = piece.endpoint(AddrPort { ip, port }).into();
                *endpoints.entry(endpoint).or_default() += count(&element);
            }
        }
    }
    let counts = |(destination, (service, total, endpoints))| Counts {
        service,
        destination,
        total,
        endpoints: Vec::from_iter::<BTreeMap<_, _>>(endpoints),
    };
    Ok(Some(all.into_iter().map(counts).collect()))
}
