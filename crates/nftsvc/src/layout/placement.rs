//! Which slot and which affinity id each endpoint has. Both depend on history: an endpoint keeps its
//! slot so that a change writes few elements, and its id so that it keeps its clients.

use std::ops::Deref;

use foldhash::HashMap;
use nftwire::IpVersion;
use smallvec::SmallVec;

use crate::model::{AddrPort, Destination};
use crate::plan::{Change, Choice, Pool, Route};

/// A frontend, and the index of one of its pools.
type PoolKey = (Destination, usize);

/// Of one table, or of the Services that a commit changes in it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Placement {
    /// Most pools lie in sorted order, and have no entry.
    slots: HashMap<PoolKey, Box<[AddrPort]>>,
    /// By the key of the port, and the endpoint.
    pub(super) ids: HashMap<(u64, AddrPort), u32>,
    /// No id is used twice, or an endpoint that comes back would take its old clients back.
    pub(super) last_id: u32,
}

impl Placement {
    /// What the slots of a pool hold, from slot 0 on.
    pub(super) fn slots<'a>(&'a self, at: PoolKey, pool: &'a Pool) -> &'a [AddrPort] {
        match &pool.choice {
            Choice::Hashing(hashing) => &hashing.buckets,
            _ => self.slots.get(&at).map_or(&pool.endpoints, |it| it),
        }
    }

    pub(super) fn set_slots(
        &mut self,
        at: PoolKey,
        pool: &Pool,
        slots: impl Deref<Target = [AddrPort]> + Into<Box<[AddrPort]>>,
    ) {
        if *slots != *pool.endpoints && !matches!(pool.choice, Choice::Hashing(_)) {
            self.slots.insert(at, slots.into());
        }
    }

    /// Places the routes after these changes as close as can be to where `self` has those before.
    /// `earlier` knows ids whose chains the kernel may have lost, while it still has their clients.
    pub(super) fn next(&self, earlier: &Self, changes: &[Change], version: IpVersion) -> Self {
        let (mut next, mut with_affinity) = (Self::default(), Vec::new());
        for change in changes {
            for route in Route::of_version(change.after(), version) {
                let old = Route::find(change.before(), route.destination);
                for (index, pool) in route.pools().enumerate() {
                    with_affinity.extend(pool.affinity().map(|it| (&change.service, it, pool)));
                    let (at, was) = ((route.destination, index), old.map(Route::pools));
                    let before = was.and_then(|mut it| Some(self.slots(at, it.nth(index)?)));
                    if let Some(before) = before.filter(|it| !stays_sorted(it, &pool.endpoints)) {
                        next.set_slots(at, pool, arrange(&pool.endpoints, before));
                    }
                }
            }
        }
        // So that the order in which the Services were given does not change their ids.
        with_affinity.sort_unstable_by_key(|&(service, it, _)| (service, it.position, it.local));
        next.last_id = self.last_id.max(earlier.last_id);
        for (_, affinity, pool) in with_affinity {
            for key in pool.endpoints.iter().map(|&it| (affinity.port, it)) {
                let known = self.ids.get(&key).or_else(|| earlier.ids.get(&key));
                next.ids.entry(key).or_insert_with(|| {
                    next.last_id = next.last_id.wrapping_add(known.is_none().into());
                    known.copied().unwrap_or(next.last_id)
                });
            }
        }
        next
    }

    /// Takes in the result of [`Self::next`], in place of what the `old` routes had.
    pub(super) fn apply<'a>(&mut self, old: impl Iterator<Item = &'a Route>, next: Self) {
        for route in old {
            for (index, pool) in route.pools().enumerate() {
                self.slots.remove(&(route.destination, index));
                if let Some(affinity) = pool.affinity() {
                    for &endpoint in pool.endpoints.iter() {
                        self.ids.remove(&(affinity.port, endpoint));
                    }
                }
            }
        }
        self.slots.extend(next.slots);
        self.ids.extend(next.ids);
        self.last_id = next.last_id;
    }
}

/// Whether endpoints have come or gone only at the end.
fn stays_sorted(slots: &[AddrPort], endpoints: &[AddrPort]) -> bool {
    slots.iter().zip(endpoints).all(|(old, new)| old == new)
}

/// Gives each of the sorted endpoints one of the slots `0..n`: the one it had, if it can.
fn arrange(endpoints: &[AddrPort], before: &[AddrPort]) -> Box<[AddrPort]> {
    let mut placed = SmallVec::<[bool; 16]>::from_elem(false, endpoints.len());
    let mut slots = Box::<[_]>::from(endpoints);
    let mut vacant = SmallVec::<[usize; 8]>::new();
    let mut next = 0;
    for (slot, old) in before.iter().enumerate().take(endpoints.len()) {
        // Slots start out sorted, so the next endpoint is usually the one.
        let guess = (endpoints.get(next) == Some(old)).then_some(next);
        match guess.or_else(|| endpoints.binary_search(old).ok()) {
            Some(index) if !placed[index] => {
                (slots[slot], placed[index], next) = (*old, true, index + 1)
            }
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
    }
}
