//! Optional counts of new connections.
//!
//! They have sets of their own, because slots move and `backends` is replaced when it grows. These
//! sets have no size, so they never are, and an element stays for as long as its endpoint does.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use nftwire::prelude::*;
use nftwire::{ChainId, Element, Result};

use super::keys::{Lookup, add_chain, destination, for_each_protocol, key, not_at_node_port};
use super::names::NAMES;
use crate::model::Destination;
use crate::model::identity::{escape, unescape};
use crate::plan::Route;

/// Just before conntrack confirms the connection, so that one that a firewall drops is not counted.
const PRIORITY: i32 = i32::MAX - 1;

pub(super) fn declare(table: &mut Table, version: IpVersion) {
    let [by_address, _] = Lookup::both(version);
    let frontends = Set::new(NAMES.frontend_counts.name(), by_address.fields()).counters();
    table.add_set(frontends.comment("New connections by frontend"));
    let endpoints = Set::new(NAMES.endpoint_counts.name(), by_address.pair()).counters();
    table.add_set(endpoints.comment("New connections by frontend and endpoint"));
}

pub(super) fn add_chains(table: &mut Table, version: IpVersion) {
    // A lookup counts the element that it finds.
    let count = |lookup: Lookup| {
        for_each_protocol().map(move |rule| {
            rule.when(lookup.original_pair().in_set(&NAMES.endpoint_counts))
                .when(lookup.original_fields().in_set(&NAMES.frontend_counts))
                .accept()
        })
    };
    let [by_address, by_node_port] = Lookup::both(version);
    let no_node_port = not_at_node_port(version).map(Rule::accept);
    let rules = (count(by_address).chain(no_node_port)).chain(count(by_node_port));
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
pub(super) fn put_route(table: &mut Table, route: &Route) {
    let Some(frontends) = table.get_mut(&NAMES.frontend_counts) else {
        return;
    };
    let (owner, (address, protocol, port)) = (escape(&route.service), key(route.destination));
    frontends.insert((address, protocol, port)).comment(&owner);
    let endpoints = &mut table[&NAMES.endpoint_counts];
    for endpoint in route.all_endpoints() {
        let pair = (address, protocol, port, endpoint.ip, endpoint.port);
        endpoints.insert(pair).comment(&owner);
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

/// In no set order, or `None` if the table does not count.
pub(crate) fn read(connection: &mut Connection, table: &mut Table) -> Result<Option<Vec<Counts>>> {
    let (frontends, endpoints) = (&NAMES.frontend_counts, &NAMES.endpoint_counts);
    if table.get(frontends).is_none() || table.get(endpoints).is_none() {
        return Ok(None);
    }
    // Totals last, so that none is below the sum of its endpoints.
    connection.load_elements(table, endpoints.name())?;
    connection.load_elements(table, frontends.name())?;

    let count = |element: &Element| element.counter().map_or(0, |counter| counter.packets);
    let mut by_frontend = HashMap::<_, Vec<_>>::default();
    for element in table[endpoints].iter() {
        let (address, protocol, port, ip, target) = element.key();
        let list = by_frontend.entry((address, protocol, port)).or_default();
        list.push((SocketAddr::new(ip, target), count(&element)));
    }
    let counts = table[frontends].iter().filter_map(|element| {
        let mut endpoints = by_frontend.remove(&element.key()).unwrap_or_default();
        endpoints.sort_unstable();
        Some(Counts {
            service: unescape(element.get_comment()?)?,
            destination: destination(element.key())?,
            total: count(&element),
            endpoints,
        })
    });
    Ok(Some(counts.collect()))
}
