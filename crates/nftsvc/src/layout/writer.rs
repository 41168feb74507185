//! Turns changes of routes into operations on the table of one IP version.

use std::sync::{Mutex, PoisonError};

use nftwire::{IpVersion, Table, Transaction};

use super::affinity::{self, SeatMap, Side};
use super::departed::{Departed, replace};
use super::elements::{Placed, put_edit, put_last_affinity_id, put_shared};
use super::moves::Moves;
use super::names::NAMES;
use super::placement::Placement;
use super::read::Found;
use super::shape::{Shape, Shared, Usage};
use super::skeleton::{empty_sets, skeleton};
use super::tier::Tier;
use crate::model::{Config, FrontendKind, Masquerade};
use crate::plan::{Change, Route, Routes};

/// A fragment with more elements in a set is not kept: clearing it would cost its size for ever.
const MOST_TO_REUSE: usize = 128;

/// All that we know of a table besides its routes. Staging leaves it as it is, and returns another.
#[derive(Debug)]
pub(crate) struct Written {
    pub version: IpVersion,
    placement: Placement,
    usage: Usage,
    departed: Departed,
    shape: Shape,
    /// What `shape` and the settings came to. A staged change has one only if it differs.
    skeleton: Option<Box<Table>>,
    /// Scratch: two tables with the skeleton's sets and no elements, which are slow to make.
    fragments: Mutex<Option<Box<[Table; 2]>>>,
}

impl Written {
    /// What is known of a table that we have read and not written.
    pub fn found(version: IpVersion, found: &Found) -> Self {
        Self {
            version,
            placement: match found {
                Found::Ours(_, placement) => placement.clone(),
                _ => Placement::default(),
            },
            usage: Usage::default(),
            departed: found.ours().map(Departed::of).unwrap_or_default(),
            shape: found
                .ours()
                .map(|it| Shape::of(it, version))
                .unwrap_or_default(),
            skeleton: None,
            fragments: Mutex::default(),
        }
    }

    pub(super) fn placement(&self) -> &Placement {
        &self.placement
    }

    /// 0 until the table exists, and fixed from then on.
    pub fn affinity_capacity(&self) -> u32 {
        self.shape.affinity_capacity
    }

    pub fn has_node_ports(&self) -> bool {
        self.usage.totals.node_ports > 0
    }

    /// The whole table, for one change of every Service from what was `found`.
    pub fn whole(&self, config: &Config, found: &Found, all: &[Change]) -> (Self, Table) {
        let version = self.version;
        let routes = || (all.iter()).flat_map(|it| Route::of_version(it.after(), version));
        let (mut next, nothing) = (Self::found(version, found), Usage::default());
        next.placement = next.placement.next(&self.placement, all, version);
        next.usage = nothing.next(routes().map(|route| (route, None, 1)));
        next.shape = next.usage.totals.shape(&next.shape);
        if next.shape.affinity_capacity == 0 {
            next.shape.affinity_capacity = config.affinity_capacity;
        }
        let mut table = skeleton(config, version, &next.shape);
        next.skeleton = Some(table.clone().into());

        put_last_affinity_id(&mut table, &next.placement);
        let totals = &next.usage.totals;
        table[&Tier::Port.sets().frontends].reserve(totals.frontends);
        table[&NAMES.cluster_ips].reserve(totals.cluster_ips);
        for (map, count) in Tier::Port.sets().backends.iter().zip(totals.backends) {
            table[map].reserve(count);
        }
        (nothing.toggled(&next.usage)).for_each(|(shared, _)| put_shared(&mut table, shared));
        routes().for_each(|route| Placed(route, &next.placement).put(&mut table, None));
        // Chains are listed in the order in which they were made, and elements in none.
        let has_affinity = |it: &&Change| {
            let mut pools = it.after().iter().flat_map(Route::pools);
            pools.any(|pool| pool.affinity().is_some())
        };
        let mut with_chains = Vec::from_iter(all.iter().filter(has_affinity));
        with_chains.sort_unstable_by_key(|it| &it.service);
        for change in with_chains {
            let placement = &next.placement;
            next.usage
                .count_seats(SeatMap::all(version, (change.after(), placement)), 1);
            affinity::put(
                &mut table,
                version,
                (change.after(), placement),
                (&[], placement),
            );
        }
        (next, table)
    }

    /// Queues the difference of two fragments of the table: the changed Services before and after,
    /// and the skeleton only if that changes too. `routes` are those of all Services, before.
    /// `None` if the commit leaves this table alone.
    pub fn stage(
        &self,
        config: &Config,
        reconfigured: bool,
        routes: &Routes,
        changes: &[Change],
        transaction: &mut Transaction,
    ) -> Option<Self> {
        let version = self.version;
        // Each route of this version, with the one on the other side of its change.
        let steps = changes.iter().flat_map(|it| {
            let side = move |these, others, step| {
                let routes = Route::of_version(these, version);
                routes.map(move |route| (route, Route::find(others, route.destination), step))
            };
            side(it.after(), it.before(), 1).chain(side(it.before(), it.after(), -1))
        });
        if !reconfigured && self.departed == Departed::Nothing {
            steps.clone().next()?;
        }
        let usage = self.usage.next(steps.clone());
        let shape = usage.totals.shape(&self.shape);
        let is_reshaped = reconfigured || shape != self.shape;
        // A map that is replaced needs all slots of every pool.
        let whole = |it: &Change| Change {
            is_edit: false,
            ..it.clone()
        };
        let unabridged =
            (shape.sizes != self.shape.sizes).then(|| Vec::from_iter(changes.iter().map(whole)));
        let changes = unabridged.as_deref().unwrap_or(changes);
        let mut next = Self {
            version,
            placement: self.placement.next(&self.placement, changes, version),
            usage,
            departed: self.departed,
            skeleton: is_reshaped.then(|| skeleton(config, version, &shape).into()),
            shape,
            fragments: Mutex::default(),
        };
        let (placement, shape) = (&next.placement, &next.shape);
        for change in changes {
            next.usage.count_seats(
                SeatMap::all(version, (change.before(), &self.placement)),
                -1,
            );
            next.usage
                .count_seats(SeatMap::all(version, (change.after(), placement)), 1);
        }

        let mut scratch = (self.fragments.lock()).unwrap_or_else(PoisonError::into_inner);
        let mut fragments = match (&self.skeleton, &next.skeleton, scratch.take()) {
            (Some(before), Some(after), _) => Box::new([before, after].map(|it| Table::clone(it))),
            (_, _, Some(fragments)) => fragments,
            _ => {
                // Clones share their definitions, which spares comparing them.
                let empty = empty_sets(config, version, shape);
                Box::new([empty.clone(), empty])
            }
        };
        let [before, after] = &mut *fragments;
        if shape.sizes != self.shape.sizes {
            let changed: foldhash::HashSet<_> = changes.iter().map(|it| &it.service).collect();
            let others = routes.iter().filter(|(id, _)| !changed.contains(id));
            let others = others.flat_map(|(_, routes)| Route::of_version(routes, version));
            let others = others.map(|route| Placed(route, &self.placement));
            let new = steps.filter(|it| it.2 > 0);
            for placed in others.chain(new.map(|(route, ..)| Placed(route, placement))) {
                placed.put_resized(after, self.shape.sizes, shape.sizes);
            }
        }
        for (shared, arrives) in self.usage.toggled(&next.usage) {
            put_shared(if arrives { after } else { before }, shared);
        }
        let seat_maps = || self.usage.seat_maps(&next.usage);
        for (map, is_there) in seat_maps() {
            let sides = [&mut *before, &mut *after].into_iter().zip(is_there);
            (sides.filter(|it| it.1)).for_each(|(table, _)| map.declare(table, version));
        }
        for change in changes {
            if change.is_edit {
                for (old, new) in change.before().iter().zip(change.after()) {
                    if let Some(Moves { sides, .. }) = placement.moves.get(&new.destination) {
                        put_edit(before, old, new, &sides[0]);
                        put_edit(after, new, old, &sides[1]);
                    }
                }
                continue;
            }
            let was = (change.before(), &self.placement);
            put_fragment(before, version, was, (change.after(), placement));
            put_fragment(after, version, (change.after(), placement), was);
        }
        if placement.last_id != self.placement.last_id {
            put_last_affinity_id(before, &self.placement);
            put_last_affinity_id(after, placement);
        }
        transaction.reconcile(Some(before), after);

        for (map, _) in seat_maps() {
            before.remove_set(map.name());
            after.remove_set(map.name());
        }
        let is_small = |table: &Table| {
            table.chains().len() == 0 && table.sets().all(|set| set.len() <= MOST_TO_REUSE)
        };
        if is_small(before) && is_small(after) {
            before.clear_elements();
            after.clear_elements();
            *scratch = Some(fragments);
        }
        Some(next)
    }

    /// What the table has besides its Services. `None` until it is written.
    pub fn shared(&self) -> Option<Table> {
        let mut table = Table::clone(self.skeleton.as_ref()?);
        put_last_affinity_id(&mut table, &self.placement);
        Some(table)
    }

    /// Adds to [`Self::shared`] what the table has for these committed routes.
    pub fn put(&self, routes: &[Route], table: &mut Table) {
        let placement = &self.placement;
        put_fragment(table, self.version, (routes, placement), (&[], placement));
        for route in Route::of_version(routes, self.version) {
            (route.hairpins.iter()).for_each(|&ip| put_shared(table, Shared::Hairpin(ip)));
            if route.kind() == FrontendKind::ClusterIp {
                put_shared(table, Shared::ClusterIp(route.destination.ip));
            }
        }
    }

    /// Ends a transaction with the endpoints that depart, for all `staged` tables.
    pub fn stage_departed(
        staged: &mut [Self],
        config: &Config,
        changes: &[Change],
        transaction: &mut Transaction,
    ) {
        let has_strays = staged.iter().any(|it| it.departed == Departed::Stray);
        if config.masquerade == Masquerade::Sets && (has_strays || !transaction.is_empty()) {
            for it in staged {
                it.departed = replace(
                    it.departed,
                    transaction,
                    config,
                    (it.version, &it.shape),
                    changes,
                );
            }
        }
    }

    /// Takes in what [`Self::stage`] returned for these changes, now that the kernel has them.
    pub fn apply(&mut self, changes: &[Change], next: Self) {
        let old = (changes.iter()).flat_map(|it| Route::of_version(it.before(), next.version));
        self.placement.apply(old, next.placement);
        self.usage.apply(next.usage);
        (self.departed, self.shape) = (next.departed, next.shape);
        self.skeleton = next.skeleton.or(self.skeleton.take());
    }
}

/// Writes one side of a Service's change, without what the other side has too.
fn put_fragment(table: &mut Table, version: IpVersion, this: Side<'_>, other: Side<'_>) {
    for route in Route::of_version(this.0, version) {
        let counterpart = Route::find(other.0, route.destination).map(|it| Placed(it, other.1));
        Placed(route, this.1).put(table, counterpart);
    }
    affinity::put(table, version, this, other);
}
