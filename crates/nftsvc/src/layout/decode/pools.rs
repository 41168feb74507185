//! Reads the endpoints of a frontend, and how one is chosen.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use nftwire::prelude::*;
use smallvec::SmallVec;

use super::lists::List;
use crate::layout::address_map::AddressMap;
use crate::layout::names::{Key, Slot};
use crate::layout::pickers::Draw;
use crate::layout::placement::{Placement, PoolKey};
use crate::layout::seats;
use crate::layout::tier::{Piece, Tier};
use crate::layout::view::View;
use crate::model::{AddrPort, Balancing};
use crate::plan::{Affinity, Choice, Hashing, Pool, reduced};

/// The maps of one tier.
pub(super) struct Pools<'a> {
    backends: [Option<&'a Map<Slot, (IpAddr, u16)>>; 4],
    table: &'a Table,
    dispatch: [Option<&'a Map<Key, Verdict>>; 4],
    pickers: Option<&'a Set<Slot>>,
    lists: &'a HashMap<&'a str, List>,
}

impl<'a> Pools<'a> {
    pub fn new(table: &'a Table, tier: Tier, lists: &'a HashMap<&'a str, List>) -> Self {
        let sets = tier.sets();
        Self {
            backends: sets.backends.each_ref().map(|id| table.get(id)),
            table,
            dispatch: sets.dispatch.each_ref().map(|id| table.get(id)),
            pickers: table.get(&sets.pickers),
            lists,
        }
    }

    pub fn slots(&self, piece: Piece, view: View) -> impl Iterator<Item = AddrPort> {
        let addresses =
            (piece.tier.keeps_port()).then(|| AddressMap::backends(piece.lookup(), view));
        (0..).map_while(move |slot| {
            let (ip, port) = match &addresses {
                Some(map) => (map.get(self.table, piece.slot(slot))?, 0),
                None => self.backends[view as usize]?.get(&piece.slot(slot))?,
            };
            Some(piece.endpoint(AddrPort { ip, port }))
        })
    }

    /// Notes its slots.
    pub fn read(&self, piece: Piece, view: View, at: PoolKey, placement: &mut Placement) -> Pool {
        let slots: SmallVec<[_; 8]> = self.slots(piece, view).collect();
        let verdict = self.dispatch[view as usize].and_then(|map| map.get(&piece.key));
        let chain = verdict.as_ref().and_then(Verdict::chain).unwrap_or("");
        let hash = self.hash(piece, view, slots.len(), chain);
        let list = self.lists.get(chain);
        let pool = if list.is_none() && hash.is_none() && slots.is_sorted_by(|a, b| a < b) {
            let (endpoints, choice) = (slots[..].into(), Choice::Random);
            Pool { endpoints, choice }
        } else {
            let mut shares = BTreeMap::new();
            slots
                .iter()
                .for_each(|&it| *shares.entry(it).or_insert(0) += 1);
            let choice = match (list, hash) {
                (Some(list), _) => affinity(list, at.0.port, &mut shares, placement),
                (_, Some(by)) => Choice::Hashing(Arc::new(Hashing {
                    by,
                    buckets: slots[..].into(),
                })),
                _ => reduced(shares.values().copied().collect())
                    .map_or(Choice::Random, Choice::Weighted),
            };
            let endpoints = shares.into_keys().collect();
            Pool { endpoints, choice }
        };
        placement.set_slots(at, &pool, &slots[..]);
        pool
    }

    fn hash(&self, piece: Piece, view: View, slots: usize, chain: &str) -> Option<Balancing> {
        let slots = u32::try_from(slots)
            .ok()
            .filter(|it| *it >= 16 && it.is_power_of_two())?;
        let is_it = |&(by, name): &(_, &str)| {
            let key = piece.slot(Draw(by, slots).code(view));
            // Layout 1 has a verdict instead.
            self.pickers.is_some_and(|set| set.contains(&key)) || chain.ends_with(name)
        };
        let all = [
            (Balancing::FlowHash, "flow-hash"),
            (Balancing::SourceHash, "source-hash"),
        ];
        Some(all.into_iter().find(is_it)?.0)
    }
}

/// The chain says who the endpoints are, and `shares` is made to agree with it. Those of a range get
/// its `first` port.
fn affinity(
    list: &List,
    first: u16,
    shares: &mut BTreeMap<AddrPort, u32>,
    placement: &mut Placement,
) -> Choice {
    let with_port = |it| seats::with_port(it, first);
    for seat in placement.seats.get_mut(&list.port).into_iter().flatten() {
        seat.endpoint = seat.endpoint.map(with_port);
    }
    let (mut closed, slots) = (Vec::new(), std::mem::take(shares));
    for (endpoint, is_open) in list.members.iter().map(|it| (with_port(*it.0), *it.1)) {
        match slots.get(&endpoint).copied().or(is_open.then_some(1)) {
            Some(share) => _ = shares.insert(endpoint, share),
            None => closed.push(endpoint),
        }
    }
    if list.members.is_empty() && !slots.is_empty() {
        // Its seats are lost, which must not cost it its endpoints.
        *shares = slots;
        return reduced(shares.values().copied().collect())
            .map_or(Choice::Random, Choice::Weighted);
    }
    Choice::Affinity(Arc::new(Affinity {
        port: list.port,
        local: list.local,
        timeout: list.timeout,
        weights: reduced(shares.values().copied().collect()),
        closed: super::sorted(closed),
        position: 0,
    }))
}
