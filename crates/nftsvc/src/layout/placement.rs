//! Which slot and which seat each endpoint has. Both depend on history: an endpoint keeps its
//! slot so that a change writes few elements, and its seat so that it keeps its clients.

use std::ops::Deref;

use foldhash::HashMap;
use nftwire::IpVersion;
use smallvec::SmallVec;

use super::moves::{Moves, Slots};
use super::seats::{self, Seat};
use crate::model::{AddrPort, Destination};
use crate::plan::{Change, Choice, Pool, Route, Terms};

/// A frontend, and the index of one of its pools.
pub(super) type PoolKey = (Destination, usize);

/// Of one table, or of the Services that a commit changes in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Placement {
    /// Most pools lie in sorted order, and have no entry.
    slots: HashMap<PoolKey, Slots>,
    /// In a result of [`Self::next`], in place of `slots` for the pools of an edit.
    pub(super) moves: HashMap<Destination, Moves>,
    /// By the key of the port, each list sorted by id.
    pub(super) seats: HashMap<u64, Vec<Seat>>,
    /// No id goes to a second port, or that would get the clients of the first.
    pub(super) last_id: u32,
}

impl Placement {
    /// What the slots of a pool hold, from slot 0 on.
    pub(super) fn slots<'a>(&'a self, at: PoolKey, pool: &'a Pool) -> &'a [AddrPort] {
        match &pool.choice {
            Choice::Hashing(hashing) => &hashing.buckets,
            _ => self
                .slots
                .get(&at)
                .map_or_else(|| &pool.endpoints[..], |it| &it.list),
        }
    }

    pub(super) fn seats(&self, port: u64) -> &[Seat] {
        self.seats.get(&port).map_or(&[], |it| it)
    }

    pub(super) fn set_slots(
        &mut self,
        at: PoolKey,
        pool: &Pool,
        slots: impl Deref<Target = [AddrPort]> + Into<Vec<AddrPort>>,
    ) {
        if *slots != *pool.endpoints && !matches!(pool.choice, Choice::Hashing(_)) {
            self.slots.insert(at, Slots::new(slots.into()));
        }
    }

    /// Places the routes after these changes as close as can be to where `self` has those before.
    /// `earlier` knows seats whose chains the kernel may have lost, while it still has their clients.
    pub(super) fn next(&self, earlier: &Self, changes: &[Change], version: IpVersion) -> Self {
        let (mut next, mut with_affinity) = (Self::default(), Vec::new());
        for change in changes {
            for route in Route::of_version(change.after(), version) {
                let old = Route::find(change.before(), route.destination);
                if let Some(old) = old.filter(|_| change.is_edit) {
                    next.moves.insert(route.destination, self.moves(old, route));
                    continue;
                }
                for (index, pool) in route.pools().enumerate() {
                    with_affinity.extend(pool.affinity().map(|it| (change, it, pool)));
                    let (at, was) = ((route.destination, index), old.map(Route::pools));
                    let before = was.and_then(|mut it| Some(self.slots(at, it.nth(index)?)));
                    if pool.weights().is_some() {
                        let repeat = |(to, weight)| std::iter::repeat_n(to, weight as usize);
                        let wanted = Vec::from_iter(pool.weighted().flat_map(repeat));
                        next.set_slots(at, pool, arrange(&wanted, before.unwrap_or_default()));
                    } else if let Some(before) =
                        before.filter(|it| !stays_sorted(it, &pool.endpoints))
                    {
                        next.set_slots(at, pool, arrange(&pool.endpoints, before));
                    }
                }
            }
        }
        // So that the order in which the Services were given does not change their ids.
        with_affinity
            .sort_unstable_by_key(|&(change, it, _)| (&change.service, it.position, it.port));
        next.last_id = self.last_id.max(earlier.last_id);
        for pools in with_affinity.chunk_by(|a, b| a.1.port == b.1.port) {
            let (change, port) = (pools[0].0, pools[0].1.port);
            let list = |local| pools.iter().find(|it| it.1.local == local).map(|it| it.2);
            let some = pools.iter().find_map(|it| it.2.reachable().next());
            let first = some.map_or(0, |it| it.port);
            let known = seats::restored(self.seats(port), earlier.seats(port), first);
            // Else a packet could get the newcomer with the masquerade of the old terms.
            let may_hand_over = terms(change.before()).eq(terms(change.after()));
            let lists = [false, true].map(list);
            let seats = seats::next(known, lists, may_hand_over, &mut next.last_id);
            next.seats.insert(port, seats);
        }
        next
    }

    fn moves(&self, old: &Route, new: &Route) -> Moves {
        match self.slots.get(&(old.destination, 0)) {
            _ if old.pool == new.pool => Moves::default(),
            Some(slots) => slots.moves(&old.pool, &new.pool),
            None => Slots::new(old.pool.endpoints.to_vec()).moves(&old.pool, &new.pool),
        }
    }

    /// Takes in the result of [`Self::next`], in place of what the `old` routes had.
    pub(super) fn apply<'a>(&mut self, old: impl Iterator<Item = &'a Route>, mut next: Self) {
        for route in old {
            if let Some(moves) = next.moves.remove(&route.destination) {
                if moves.sides.iter().any(|it| !it.is_empty()) {
                    let sorted = || Slots::new(route.pool.endpoints.to_vec());
                    self.slots
                        .entry((route.destination, 0))
                        .or_insert_with(sorted)
                        .apply(moves);
                }
                continue;
            }
            for (index, pool) in route.pools().enumerate() {
                self.slots.remove(&(route.destination, index));
                if let Some(affinity) = pool.affinity() {
                    self.seats.remove(&affinity.port);
                }
            }
        }
        self.slots.extend(next.slots);
        self.seats.extend(next.seats);
        self.last_id = next.last_id;
    }
}

/// Whether endpoints have come or gone only at the end.
fn stays_sorted(slots: &[AddrPort], endpoints: &[AddrPort]) -> bool {
    slots.iter().zip(endpoints).all(|(old, new)| old == new)
}

fn terms(routes: &[Route]) -> impl Iterator<Item = (Destination, &Terms)> {
    routes.iter().map(|it| (it.destination, &it.terms))
}

/// Gives each of the sorted endpoints, which may repeat, one of the slots `0..n`: one that it had, if
/// it can.
fn arrange(endpoints: &[AddrPort], before: &[AddrPort]) -> Box<[AddrPort]> {
    let mut placed = SmallVec::<[bool; 16]>::from_elem(false, endpoints.len());
    let mut slots = Box::<[_]>::from(endpoints);
    let mut vacant = SmallVec::<[usize; 8]>::new();
    let mut next = 0;
    for (slot, old) in before.iter().enumerate().take(endpoints.len()) {
        // Slots start out sorted, so the next endpoint is usually the one.
        let guess = (endpoints.get(next) == Some(old)).then_some(next);
        let search = || {
            // The repeats of an endpoint are placed from the first on.
            let [first, end] = [false, true]
                .map(|past| endpoints.partition_point(|it| it < old || (past && it == old)));
            Some(first + placed[first..end].partition_point(|it| *it)).filter(|&it| it < end)
        };
        match guess.filter(|&it| !placed[it]).or_else(search) {
            Some(index) => (slots[slot], placed[index], next) = (*old, true, index + 1),
            _ => vacant.push(slot),
        }
    }
    let unplaced = endpoints.iter().zip(placed).filter(|(_, placed)| !placed);
    for (slot, (endpoint, _)) in vacant.into_iter().chain(before.len()..).zip(unplaced) {
        slots[slot] = *endpoint;
    }
    slots
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots_after(before: &[u16], now: &[u16]) -> Vec<u16> {
        let ip = [10, 0, 0, 1].into();
        let [before, now] =
            [before, now].map(|it| Vec::from_iter(it.iter().map(|&port| AddrPort { ip, port })));
        arrange(&now, &before).iter().map(|it| it.port).collect()
    }

    #[test]
    fn endpoints_keep_their_slots_and_the_last_fills_a_hole() {
        assert_eq!(slots_after(&[], &[1, 2, 3]), [1, 2, 3]);
        assert_eq!(slots_after(&[5, 3, 4], &[1, 3, 4, 5]), [5, 3, 4, 1]);
        assert_eq!(slots_after(&[5, 3, 4], &[3, 4]), [4, 3]);
        assert_eq!(slots_after(&[5, 3, 4], &[4, 5, 9]), [5, 9, 4]);
        assert_eq!(slots_after(&[5, 5, 3], &[3, 4, 5]), [5, 4, 3]);
        assert_eq!(slots_after(&[5, 3, 5, 3], &[3, 5, 5, 5]), [5, 3, 5, 5]);
    }
}
