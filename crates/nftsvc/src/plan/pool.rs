//! Where one kind of client is sent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::sorted::Sorted;
use crate::model::{AddrPort, Balancing};

/// The endpoints that take new connections, and how one is chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pool {
    /// The frontends of a port share it.
    pub endpoints: Sorted<AddrPort>,
    pub choice: Choice,
}

/// One for each endpoint of a pool, from 1, unequal and without a common factor.
pub(crate) type Weights = Arc<[u32]>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Choice {
    #[default]
    Random,
    Weighted(Weights),
    /// Only with endpoints.
    Hashing(Arc<Hashing>),
    /// Also without endpoints, so that the kernel's memory of their clients can be cleared.
    Affinity(Arc<Affinity>),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hashing {
    pub by: Balancing,
    /// The endpoint of each value of the hash.
    pub buckets: Box<[AddrPort]>,
}

#[derive(Debug, Eq)]
pub(crate) struct Affinity {
    /// A client keeps its endpoint on all pools with this [key](crate::model::identity::port_key).
    pub port: u64,
    /// Whether the pool is limited to this node. A port has one such list and one other.
    pub local: bool,
    /// Zero without endpoints.
    pub timeout: Duration,
    pub weights: Option<Weights>,
    /// The sorted endpoints that keep their clients and take no new ones.
    pub closed: Box<[AddrPort]>,
    /// The place of the port in its Service. It only orders the output, and so is not compared.
    pub position: usize,
}

impl PartialEq for Affinity {
    fn eq(&self, other: &Self) -> bool {
        (self.port, self.local, self.timeout) == (other.port, other.local, other.timeout)
            && (&self.weights, &self.closed) == (&other.weights, &other.closed)
    }
}

impl Pool {
    pub fn affinity(&self) -> Option<&Affinity> {
        match &self.choice {
            Choice::Affinity(affinity) => Some(affinity),
            _ => None,
        }
    }

    /// `None` if the odds are equal, or are a hash's.
    pub fn weights(&self) -> Option<&[u32]> {
        match &self.choice {
            Choice::Weighted(weights) => Some(weights),
            Choice::Affinity(affinity) => affinity.weights.as_deref(),
            Choice::Random | Choice::Hashing(_) => None,
        }
    }

    /// The endpoints with their weights.
    pub fn weighted(&self) -> impl Iterator<Item = (AddrPort, u32)> + Clone {
        let weights = self.weights().unwrap_or_default().iter().copied();
        (self.endpoints.iter().copied()).zip(weights.chain(std::iter::repeat(1)))
    }

    pub fn closed(&self) -> &[AddrPort] {
        self.affinity().map_or(&[], |affinity| &affinity.closed)
    }

    /// Every endpoint that a connection can be sent to.
    pub fn reachable(&self) -> impl Iterator<Item = &AddrPort> + Clone {
        self.endpoints.iter().chain(self.closed())
    }

    pub fn reaches(&self, endpoint: &AddrPort) -> bool {
        self.endpoints.contains(endpoint) || self.closed().binary_search(endpoint).is_ok()
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.endpoints.iter().map(|&it| it.into()).collect()
    }

    /// See [`Route::shares`](super::Route::shares).
    pub(super) fn shares(&self) -> Vec<(SocketAddr, u32)> {
        let mut shares = Vec::from_iter(self.weighted());
        if let Choice::Hashing(hashing) = &self.choice {
            let mut buckets = hashing.buckets.to_vec();
            buckets.sort_unstable();
            let runs = buckets.chunk_by(AddrPort::eq);
            shares = runs.map(|run| (run[0], run.len() as u32)).collect();
        }
        shares.extend(self.closed().iter().map(|&it| (it, 0)));
        shares.sort_unstable();
        shares.into_iter().map(|it| (it.0.into(), it.1)).collect()
    }
}
