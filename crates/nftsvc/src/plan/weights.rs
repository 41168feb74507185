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
