//! Who owns a destination that several Services ask for.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::model::{Destination, FrontendKind};

/// The lowest claim wins, so the winner depends on no history.
type Claim = (Rank, Arc<str>);
/// The kind, and whether the claim is outdated.
type Rank = (FrontendKind, bool);

/// Cluster IPs and node ports are handed out one to a Service. If a valid Service asks for one that
/// an invalid Service still has, it has been handed out again.
pub(super) fn rank(kind: FrontendKind, is_invalid: bool) -> Rank {
    let is_handed_out = matches!(kind, FrontendKind::ClusterIp | FrontendKind::NodePort);
    (kind, is_invalid && is_handed_out)
}

/// The claims of one Service.
pub(super) type Held = SmallVec<[(Destination, Rank); 1]>;

#[derive(Debug, Default)]
pub(super) struct Claims {
    /// Each list is sorted and not empty.
    by_destination: HashMap<Destination, SmallVec<[Claim; 1]>>,
    /// Destinations that passed from one claimant to another.
    handed_over: Vec<Destination>,
    /// How many claims have lost. Usually none has, and then nobody needs to be looked up.
    losers: usize,
    /// The destinations that are ranges, and the most by which a last port ever lay after a first.
    ranges: BTreeSet<Destination>,
    widest: u16,
}

impl Claims {
    pub fn reserve(&mut self, destinations: usize) {
        let more = destinations.saturating_sub(self.by_destination.len());
        self.by_destination.reserve(more);
    }

    /// Makes `new` the claims of a Service that has `held` so far.
    pub fn replace(&mut self, service: &Arc<str>, held: &mut Held, new: Held) {
        if *held != new {
            for (destination, rank) in std::mem::replace(held, new) {
                self.remove(destination, rank, service);
            }
            for &(destination, rank) in &*held {
                self.add(destination, rank, service);
            }
        }
    }

    fn add(&mut self, destination: Destination, rank: Rank, service: &Arc<str>) {
        let claims = self.by_destination.entry(destination).or_default();
        let claim = (rank, service.clone());
        let place = claims.partition_point(|other| *other < claim);
        if !claims.is_empty() {
            self.losers += 1;
            self.handed_over.extend((place == 0).then_some(destination));
        }
        claims.insert(place, claim);
        if destination.is_range() {
            self.ranges.insert(destination);
            self.widest = self.widest.max(destination.last - destination.port);
            self.touch_overlapping(destination);
        }
    }

    /// The other ranges that have a port in common with this destination, if it is a range.
    fn overlapping(&self, to: Destination) -> impl Iterator<Item = Destination> {
        let starting_at = |port, last| Destination { port, last, ..to };
        let first = starting_at(to.port.saturating_sub(self.widest), 0);
        let near =
            (to.is_range()).then(|| self.ranges.range(first..=starting_at(to.last, u16::MAX)));
        let near = near.into_iter().flatten().copied();
        near.filter(move |it| it.last >= to.port && *it != to)
    }

    fn touch_overlapping(&mut self, to: Destination) {
        let others = Vec::from_iter(self.overlapping(to));
        self.handed_over.extend(others);
    }

    fn remove(&mut self, destination: Destination, rank: Rank, service: &Arc<str>) {
        if let Entry::Occupied(mut claims) = self.by_destination.entry(destination)
            && let Ok(place) = claims.get().binary_search(&(rank, service.clone()))
        {
            claims.get_mut().remove(place);
            if claims.get().is_empty() {
                claims.remove();
                self.ranges.remove(&destination);
            } else {
                self.losers -= 1;
                self.handed_over.extend((place == 0).then_some(destination));
            }
            self.touch_overlapping(destination);
        }
    }

    /// The claim that beats this Service's, if one does, and what it is for. A range yields to any
    /// lower claim that overlaps it, even one that has lost itself, so that no chain of them matters.
    pub fn rival(&self, to: Destination, service: &str) -> Option<(Destination, &Claim)> {
        if self.losers == 0 && !to.is_range() {
            return None;
        }
        let lowest = |it| Some((it, self.by_destination.get(&it)?.first()?));
        let all = self.overlapping(to).chain([to]).filter_map(lowest);
        all.min_by_key(|it| it.1).filter(|it| *it.1.1 != *service)
    }

    /// Everybody who claims a destination whose winner changed since the last call.
    pub fn take_affected(&mut self) -> Vec<Arc<str>> {
        let mut destinations = std::mem::take(&mut self.handed_over);
        destinations.sort_unstable();
        destinations.dedup();
        let lists = (destinations.iter()).filter_map(|it| self.by_destination.get(it));
        lists.flatten().map(|claim| claim.1.clone()).collect()
    }
}
