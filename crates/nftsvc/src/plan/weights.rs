//! From a route's shares back to weights.

use super::pool::{Choice, Pool};
use super::route::Route;
use super::shares;

impl Route {
    /// Whether weights have a say in its [shares](Self::shares). A hash's differ by chance too, and
    /// telling the two apart takes as long as making its buckets.
    pub fn is_weighted(&self) -> bool {
        self.pools().any(Pool::is_weighted)
    }
}

impl Pool {
    fn is_weighted(&self) -> bool {
        match &self.choice {
            Choice::Hashing(_) => !self.hashes_so(&vec![1; self.endpoints.len()]),
            _ => self.weights().is_some() || !self.closed().is_empty(),
        }
    }

    /// Whether it has the buckets that these weights of its endpoints give.
    fn hashes_so(&self, weights: &[u16]) -> bool {
        let Choice::Hashing(hashing) = &self.choice else {
            return false;
        };
        let weighted = Vec::from_iter(self.endpoints.iter().copied().zip(weights.iter().copied()));
        shares::buckets(&weighted, hashing.buckets.len() as u32) == hashing.buckets
    }
}

#[cfg(feature = "serde")]
impl Pool {
    /// Adds weights for its endpoints to those that are known of a port's other pools, on their scale.
    pub(crate) fn add_weights(
        &self,
        known: &mut std::collections::BTreeMap<crate::model::AddrPort, u16>,
    ) {
        let given = Vec::from_iter(self.endpoints.iter().map_while(|it| known.get(it).copied()));
        if given.len() == self.endpoints.len() && self.has_weights(&given) {
            return;
        }
        let own = self.nearest_weights();
        let both = self.endpoints.iter().zip(&own);
        let common = both
            .clone()
            .find_map(|(to, &own)| Some((u32::from(*known.get(to)?), u32::from(own))));
        let (theirs, ours) = common.unwrap_or((1, 1));
        // Multiplying all alike changes no share, but a hash treats weights of 1 apart.
        let is_whole = own
            .iter()
            .all(|&it| (u32::from(it) * theirs).is_multiple_of(ours));
        let factor = if is_whole { 1 } else { ours };
        let scale = |weight: u16, times: u32, by: u32| {
            (u64::from(weight) * u64::from(times) / u64::from(by)).clamp(1, u16::MAX.into()) as u16
        };
        known
            .values_mut()
            .for_each(|it| *it = scale(*it, factor, 1));
        for (&to, &weight) in both {
            known
                .entry(to)
                .or_insert(scale(weight, theirs * factor, ours));
        }
    }

    fn has_weights(&self, weights: &[u16]) -> bool {
        match &self.choice {
            Choice::Hashing(_) => self.hashes_so(weights),
            _ => shares::slots(weights.iter().copied()).as_deref() == self.weights(),
        }
    }

    fn nearest_weights(&self) -> Vec<u16> {
        /// Each try takes as long as making the buckets.
        const TRIES: usize = 8;
        let narrow = |share: u32| share.clamp(1, u16::MAX.into()) as u16;
        let Choice::Hashing(hashing) = &self.choice else {
            return self.weighted().map(|it| narrow(it.1)).collect();
        };
        // The least weights that round to these numbers of buckets are likely those that were given.
        let counts = Vec::from_iter(self.shares().into_iter().map(|it| u64::from(it.1)));
        let buckets = hashing.buckets.len() as u64;
        let with_total = |total: u64| {
            let weight = |&count: &u64| {
                let weight = (count * total + buckets / 2) / buckets;
                (weight > 0 && (weight * buckets).abs_diff(count * total) < total)
                    .then(|| narrow(weight as u32))
            };
            let weights: Vec<_> = counts.iter().map(weight).collect::<Option<_>>()?;
            (weights.iter().map(|&it| u64::from(it)).sum::<u64>() == total).then_some(weights)
        };
        let likely = (counts.len() as u64 + 1..=buckets).filter_map(with_total);
        let mut tries = [vec![1; counts.len()]]
            .into_iter()
            .chain(likely)
            .take(TRIES);
        let exact = tries.find(|weights| self.hashes_so(weights));
        exact.unwrap_or_else(|| counts.iter().map(|&it| narrow(it as u32)).collect())
    }
}
