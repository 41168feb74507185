//! What a second datapath needs for direct return.

use std::net::SocketAddr;

use super::shares;
use crate::model::AddrPort;

/// The endpoints of a route with [direct forwarding](crate::Forwarding::Direct). They depend on no
/// hint, so every node has the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Direct {
    /// Sorted by endpoint.
    pub(crate) endpoints: Box<[(AddrPort, u16)]>,
    pub(crate) hash_buckets: u32,
}

impl Direct {
    /// Every endpoint whose node keeps its flows, sorted, with its weight: 0 if it takes no new ones.
    /// For TCP those are all, and for UDP those that would take new ones if there were no better.
    pub fn endpoints(&self) -> impl Iterator<Item = (SocketAddr, u16)> {
        self.endpoints.iter().map(|it| (it.0.into(), it.1))
    }

    /// The endpoint of each of the Service's [buckets](crate::Service::hash_buckets), by the weighted
    /// consistent hash of [`Balancing`](crate::Balancing). It is empty if none has any weight, and
    /// takes time in proportion to the buckets times the endpoints.
    pub fn buckets(&self) -> Vec<SocketAddr> {
        let buckets = shares::buckets(&self.endpoints, self.hash_buckets);
        buckets.into_iter().map(SocketAddr::from).collect()
    }
}
