use std::sync::Arc;
use std::time::Duration;

use super::port::{Port, extend_tightly};

/// The same on every node and in every release: changing it moves every flow.
pub(crate) const HASH_BUCKETS: u32 = 1024;

/// Ports that share a name, session affinity and a way of balancing.
///
/// Building cannot fail: [`compile`](crate::compile) and
/// [`Dataplane::commit`](crate::Dataplane::commit) report what is wrong as
/// [`Problem`](crate::Problem)s.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Service {
    pub(crate) id: Arc<str>,
    pub(crate) ports: Vec<Port>,
    pub(crate) affinity: Option<Duration>,
    pub(crate) balancing: Balancing,
    pub(crate) hash_buckets: u32,
    pub(crate) forwarding: Forwarding,
    pub(crate) fault: Option<Box<(String, String)>>,
}

impl Service {
    /// A Service without ports. The id is any text but the empty one.
    ///
    /// The kernel keeps 128 bytes of it. Routes show a longer id in its [short form](Self::short_id),
    /// and either form names the Service.
    pub fn new(id: impl AsRef<str>) -> Self {
        Self {
            id: id.as_ref().into(),
            ports: Vec::new(),
            affinity: None,
            balancing: Balancing::default(),
            hash_buckets: HASH_BUCKETS,
            forwarding: Forwarding::default(),
            fault: None,
        }
    }

    /// Adds a port.
    pub fn port(self, port: Port) -> Self {
        self.ports([port])
    }

    /// Adds ports.
    pub fn ports(mut self, ports: impl IntoIterator<Item = Port>) -> Self {
        extend_tightly(&mut self.ports, ports);
        self
    }

    /// Keeps each client address with one endpoint of each port, on all of the port's frontends,
    /// until it has opened no connection for `timeout` (one second to a year).
    #[doc(alias = "ClientIP", alias = "sessionAffinity")]
    pub fn affinity(mut self, timeout: Duration) -> Self {
        self.affinity = Some(timeout);
        self
    }

    /// Sets how new connections choose an endpoint. [Affinity](Self::affinity) overrides it.
    pub fn balancing(mut self, balancing: Balancing) -> Self {
        self.balancing = balancing;
        self
    }

    /// Sets how many buckets a [hash](Balancing) spreads over the endpoints: a power of two from 16
    /// to 65,536, and 1,024 by default. Each is a map element for each frontend. With ten for each
    /// endpoint hardly any goes without, and with a hundred their shares are within a fifth or so.
    pub fn hash_buckets(mut self, buckets: u32) -> Self {
        self.hash_buckets = buckets;
        self
    }

    /// Sets how packets get to endpoints on other nodes.
    pub fn forwarding(mut self, forwarding: Forwarding) -> Self {
        self.forwarding = forwarding;
        self
    }

    /// Says that the source of this Service could not be read in full.
    ///
    /// It is then treated like any invalid Service: it is reported, and keeps what it has in the
    /// kernel. Only the [source ranges](crate::Frontend::sources) of its frontends still count, and only
    /// where they are tighter than before. The first fault is the one reported.
    pub fn invalid(mut self, field: impl Into<String>, cause: impl Into<String>) -> Self {
        self.fault
            .get_or_insert_with(|| Box::new((field.into(), cause.into())));
        self
    }

    /// The id, as it was given.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The ports, in the order in which they were added.
    pub fn get_ports(&self) -> &[Port] {
        &self.ports
    }

    /// The affinity timeout, if there is one.
    pub fn get_affinity(&self) -> Option<Duration> {
        self.affinity
    }

    /// How new connections choose an endpoint.
    pub fn get_balancing(&self) -> Balancing {
        self.balancing
    }

    /// How many buckets a hash spreads over the endpoints.
    pub fn get_hash_buckets(&self) -> u32 {
        self.hash_buckets
    }

    /// How packets get to endpoints on other nodes.
    pub fn get_forwarding(&self) -> Forwarding {
        self.forwarding
    }

    /// The field and the cause, if the Service was said to be [invalid](Self::invalid).
    pub fn get_invalid(&self) -> Option<(&str, &str)> {
        let (field, cause) = self.fault.as_deref()?;
        Some((field, cause))
    }
}

impl From<&Service> for Service {
    fn from(service: &Service) -> Self {
        service.clone()
    }
}

/// How a new connection chooses among the usable endpoints.
///
/// The hashes are consistent: nodes that see the same endpoints choose alike, and when one of n
/// endpoints goes, only its own share of the clients moves. They spread
/// [buckets](Service::hash_buckets) over the endpoints. If any has a [weight](crate::Endpoint::weight)
/// but 1, each gets its share to the bucket, and a few more clients move.
///
/// An endpoint that gets no bucket is a [`Problem`](crate::Problem). So is a kernel without
/// `nft_hash`, which chooses at random instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Balancing {
    /// At random, by the endpoints' weights.
    #[default]
    Random,
    /// By a hash of the client's address and port.
    FlowHash,
    /// By a hash of the client's address alone.
    SourceHash,
}

/// How packets for load-balancer and external addresses get to an endpoint on another node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Forwarding {
    /// By nftables, as the frontend's [`Policy`](crate::Policy) has it.
    #[default]
    Nat,
    /// Unchanged, by a second datapath, to a node that serves them and answers the client itself. It
    /// takes a Local policy and single TCP or UDP ports. See [`Route::direct`](crate::Route::direct).
    Direct,
}
