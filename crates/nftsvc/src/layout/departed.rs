//! Without a mark, the masquerade is decided after the translation, and a commit can fall between
//! the two. So a commit that ends a frontend or changes its view names the endpoints that it took
//! away. A packet that is on its way to one of them is dropped, and its next try sees the new state.

use std::time::Duration;

use foldhash::HashMap;
use nftwire::prelude::*;
use nftwire::{ChainId, Element, Transaction};

use super::keys::{Lookup, add_chain, for_each_protocol, key};
use super::names::{NAMES, Pair};
use super::view::View;
use crate::model::{AddrPort, Config};
use crate::plan::{Change, Route};

/// Far longer than a packet takes, and over before a client tries again.
const LINGER: Duration = Duration::from_millis(200);
/// The time runs from when the kernel reads an element, so more would expire before the commit.
const MOST: usize = 10_000;

/// What the kernel's sets may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Departed {
    #[default]
    Nothing,
    /// What we wrote. It expires, so removing it is not worth a commit.
    Ours,
    /// What somebody else wrote, which would drop packets for too long.
    Stray,
}

impl Departed {
    pub(super) fn of(table: &Table) -> Self {
        let sets = NAMES.departed.iter().filter_map(|id| table.get(id));
        // The kernel rounds to its clock.
        let judge = |element: &Element| match element.get_timeout() {
            Some(timeout) if !timeout.is_zero() && timeout < 2 * LINGER => Self::Ours,
            _ => Self::Stray,
        };
        let found = sets.flat_map(|set| set.elements()).map(judge);
        found.max().unwrap_or(Self::Nothing)
    }
}

pub(super) fn declare(table: &mut Table, version: IpVersion) {
    let [by_address, _] = Lookup::both(version);
    for id in &NAMES.departed {
        let set = Set::new(id.name(), by_address.pair()).dynamic();
        let about = "Former endpoints of frontends that have just gone or changed their policy";
        // Only whole seconds come back from the kernel unchanged, so each element has its own.
        table.add_set(set.timeout(Duration::from_secs(1)).comment(about));
    }
}

/// The chain that drops such packets, for outside clients under a Local policy or for all others.
pub(super) fn check(lookup: Lookup, outside: bool) -> ChainId {
    lookup.chain(NAMES.departed[usize::from(outside)].name())
}

pub(super) fn add_check(table: &mut Table, lookup: Lookup, outside: bool) -> ChainId {
    let set = &NAMES.departed[usize::from(outside)];
    let rules =
        for_each_protocol().map(|rule| rule.when(lookup.original_pair().in_set(set)).drop());
    let untranslated = Rule::new().when(ct::STATUS.none_of(CtStatus::DNAT)).ret();
    let rules = [untranslated].into_iter().chain(rules);
    add_chain(table, check(lookup, outside), rules)
}

/// Queues what departs with these changes, in place of what the sets `hold`.
pub(super) fn replace(
    hold: Departed,
    transaction: &mut Transaction,
    config: &Config,
    version: IpVersion,
    changes: &[Change],
) -> Departed {
    if hold != Departed::Nothing {
        // This commit may bring such an endpoint back.
        let table = Table::new(version.family(), &config.table_name);
        (NAMES.departed.iter()).for_each(|set| transaction.flush_set(&table, set.name()));
    }
    let is_kept = |old: &Route, new: Option<&Route>| new.map(View::of) == Some(View::of(old));
    let ended = changes.iter().flat_map(|change| {
        let after = |old: &Route| Route::find(change.after(), old.destination);
        Route::of_version(change.before(), version).filter(move |old| !is_kept(old, after(old)))
    });
    let mut ended = ended.peekable();
    if ended.peek().is_none() {
        return Departed::Nothing;
    }
    let after = changes.iter().flat_map(Change::after);
    let successors: HashMap<_, _> = after.map(|route| (route.destination, route)).collect();

    let mut table = Table::new(version.family(), &config.table_name);
    declare(&mut table, version);
    for old in ended {
        match successors.get(&old.destination) {
            Some(new) if is_kept(old, Some(new)) => {}
            Some(new) => {
                for (set, pool) in NAMES.departed.iter().zip(new.pools()) {
                    put(&mut table[set], old, &pool.endpoints);
                }
            }
            None => put(&mut table[&NAMES.departed[0]], old, &[]),
        }
    }
    (table.sets()).for_each(|set| transaction.add_elements(&table, set));
    Departed::of(&table)
}

fn put(set: &mut Set<Pair>, old: &Route, staying: &[AddrPort]) {
    let (address, protocol, port) = key(old.destination);
    for endpoint in old.all_endpoints() {
        if staying.binary_search(endpoint).is_err() && set.len() < MOST {
            let pair = (address, protocol, port, endpoint.ip, endpoint.port);
            set.insert(pair).timeout(LINGER);
        }
    }
}
