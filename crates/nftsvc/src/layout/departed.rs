//! Without a mark, the masquerade is decided after the translation, and a commit can fall between
//! the two. So a commit that ends a frontend or changes its view names the endpoints that it took
//! away. A packet that is on its way to one of them is dropped, and its next try sees the new state.

use std::time::Duration;

use foldhash::HashMap;
use nftwire::prelude::*;
use nftwire::{ChainId, Element, Transaction};

use super::keys::{Lookup, add_chain};
use super::shape::Shape;
use super::tier::{Piece, Tier};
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
        let ids = Tier::ALL.iter().flat_map(|tier| &tier.sets().departed);
        let sets = ids.filter_map(|id| table.get(id));
        // The kernel rounds to its clock.
        let judge = |element: &Element| match element.get_timeout() {
            Some(timeout) if !timeout.is_zero() && timeout < 2 * LINGER => Self::Ours,
            _ => Self::Stray,
        };
        let found = sets.flat_map(|set| set.elements()).map(judge);
        found.max().unwrap_or(Self::Nothing)
    }
}

/// Whether the kernel's copies of this table's sets hold what somebody else wrote.
pub(crate) fn has_strays(connection: &mut Connection, ours: &Table) -> nftwire::Result<bool> {
    let mut found = Table::new(ours.family(), ours.name());
    let ids = Tier::ALL.iter().flat_map(|tier| &tier.sets().departed);
    for set in ids.filter_map(|id| ours.set(id)) {
        found.add_any_set(set.clone());
        connection.load_elements(&mut found, set.name())?;
    }
    Ok(Departed::of(&found) == Departed::Stray)
}

pub(super) fn declare(table: &mut Table, version: IpVersion, tier: Tier) {
    let [by_address, _] = Lookup::of_ports(version);
    for id in &tier.sets().departed {
        let set = Set::new(id.name(), by_address.pair()).dynamic();
        let about = "Former endpoints of frontends that have just gone or changed their policy";
        // Only whole seconds come back from the kernel unchanged, so each element has its own.
        table.add_set(set.timeout(Duration::from_secs(1)).comment(about));
    }
}

/// The chain that drops such packets, for outside clients under a Local policy or for all others.
pub(super) fn add_check(table: &mut Table, lookup: Lookup, outside: bool) -> ChainId {
    let set = &lookup.tier.sets().departed[usize::from(outside)];
    let rules = (lookup.protocols()).map(|it| it.when(lookup.original_pair().in_set(set)).drop());
    let untranslated = Rule::new().when(ct::STATUS.none_of(CtStatus::DNAT)).ret();
    let rules = [untranslated].into_iter().chain(rules);
    let name = Tier::Port.sets().departed[usize::from(outside)].name();
    add_chain(table, lookup.chain(name), rules)
}

/// Queues what departs with these changes, in place of what the sets `hold`.
pub(super) fn replace(
    hold: Departed,
    transaction: &mut Transaction,
    config: &Config,
    (version, shape): (IpVersion, &Shape),
    changes: &[Change],
) -> Departed {
    if hold != Departed::Nothing {
        // This commit may bring such an endpoint back.
        let table = Table::new(version.family(), &config.table_name);
        let sets = shape.tiers().flat_map(|tier| &tier.sets().departed);
        sets.for_each(|set| transaction.flush_set(&table, set.name()));
    }
    let is_kept = |old: &Route, new: Option<&Route>| {
        new.is_some_and(|new| {
            View::of(new) == View::of(old) && new.terms.own_source == old.terms.own_source
        })
    };
    let ended = changes.iter().flat_map(|change| {
        let after = |old: &Route| Route::find(change.after(), old.destination);
        Route::of_version(change.before(), version).filter(move |old| !is_kept(old, after(old)))
    });
    let mut ended = ended.peekable();
    if ended.peek().is_none() {
        return Departed::Nothing;
    }
    // By piece, as a range may go on with other bounds.
    let after = (changes.iter()).flat_map(|it| Route::of_version(it.after(), version));
    let pieces = after.flat_map(|new| Piece::of(new).map(move |it| ((it.tier, it.key), (new, it))));
    let successors = HashMap::from_iter(pieces);

    let mut table = Table::new(version.family(), &config.table_name);
    (shape.tiers()).for_each(|tier| declare(&mut table, version, tier));
    for (old, piece) in ended.flat_map(|old| Piece::of(old).map(move |piece| (old, piece))) {
        match successors.get(&(piece.tier, piece.key)) {
            Some(&(new, _)) if is_kept(old, Some(new)) => {}
            Some(&(new, theirs)) => {
                // A frontend with its own say has one check for the clients of both pools.
                let is_own = new.terms.own_source.is_some();
                for (index, pool) in new.pools().enumerate() {
                    let stays = |it| pool.reaches(&it) || (is_own && new.reaches(&it));
                    let left = old
                        .all_endpoints()
                        .filter(|&&it| !stays(theirs.endpoint(piece.target(it))));
                    put(&mut table, piece, index, left);
                }
            }
            None => put(&mut table, piece, 0, old.all_endpoints()),
        }
    }
    (table.sets()).for_each(|set| transaction.add_elements(&table, set));
    Departed::of(&table)
}

fn put<'a>(table: &mut Table, piece: Piece, pool: usize, left: impl Iterator<Item = &'a AddrPort>) {
    // A tier goes with its last route.
    if let Some(set) = table.get_mut(&piece.tier.sets().departed[pool]) {
        for &endpoint in left.take(MOST.saturating_sub(set.len())) {
            set.insert(piece.pair(endpoint)).timeout(LINGER);
        }
    }
}
