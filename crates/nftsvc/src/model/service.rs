use std::sync::Arc;
use std::time::Duration;

use super::endpoint::Endpoint;
use super::frontend::{Frontend, Protocol};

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

    /// Says that the source of this Service could not be read in full.
    ///
    /// It is then treated like any invalid Service: it is reported, and keeps what it has in the
    /// kernel. Only the [source ranges](Frontend::sources) of its frontends still count, and only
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
}

impl From<&Service> for Service {
    fn from(service: &Service) -> Self {
        service.clone()
    }
}

/// How a new connection chooses among the usable endpoints.
///
/// The hashes are consistent: nodes that see the same endpoints choose alike, and when one of n
/// endpoints goes, only its own share of the clients moves. They spread 1,024 buckets over the
/// endpoints, which costs that many map elements for each frontend and grows uneven beyond about
/// a hundred endpoints. From about two hundred on, some endpoints get no bucket. A kernel without
/// `nft_hash` chooses at random instead, which is reported as a [`Problem`](crate::Problem).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Balancing {
    /// At random, with equal odds.
    #[default]
    Random,
    /// By a hash of the client's address and port.
    FlowHash,
    /// By a hash of the client's address alone.
    SourceHash,
}

/// One port of a Service: where it is offered, and who serves it.
///
/// Frontends and endpoints of both IP versions may be mixed. A frontend uses the endpoints of its
/// own version.
///
/// A port may have 1,024 frontends and 65,536 endpoints, and a frontend 16,384 source ranges. More
/// make the Service invalid.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Port {
    pub(crate) protocol: Protocol,
    pub(crate) number: u16,
    pub(crate) name: Option<Box<str>>,
    pub(crate) frontends: Vec<Frontend>,
    pub(crate) endpoints: Vec<Endpoint>,
}

impl Port {
    /// A port without frontends or endpoints.
    pub fn new(protocol: Protocol, number: u16) -> Self {
        Self {
            protocol,
            number,
            name: None,
            frontends: Vec::new(),
            endpoints: Vec::new(),
        }
    }

    /// A TCP port.
    pub fn tcp(number: u16) -> Self {
        Self::new(Protocol::Tcp, number)
    }

    /// A UDP port.
    pub fn udp(number: u16) -> Self {
        Self::new(Protocol::Udp, number)
    }

    /// An SCTP port.
    pub fn sctp(number: u16) -> Self {
        Self::new(Protocol::Sctp, number)
    }

    /// Names the port, so that its clients keep their affinity when its number changes.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.name = Some(name.as_ref().into());
        self
    }

    /// Adds a frontend.
    pub fn frontend(self, frontend: Frontend) -> Self {
        self.frontends([frontend])
    }

    /// Adds frontends. An address that is repeated is one frontend, and keeps its source ranges.
    pub fn frontends(mut self, frontends: impl IntoIterator<Item = Frontend>) -> Self {
        extend_tightly(&mut self.frontends, frontends);
        self
    }

    /// Adds an endpoint.
    pub fn endpoint(self, endpoint: Endpoint) -> Self {
        self.endpoints([endpoint])
    }

    /// Adds endpoints. One that is repeated counts once, and a local or readier entry wins.
    pub fn endpoints(mut self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        extend_tightly(&mut self.endpoints, endpoints);
        self
    }

    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The port number of every frontend but the node ports.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// The name, if it has one.
    pub fn get_name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The frontends, in the order in which they were added.
    pub fn get_frontends(&self) -> &[Frontend] {
        &self.frontends
    }

    /// The endpoints, in the order in which they were added.
    pub fn get_endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }
}

/// Most lists hold one item and live as long as the Service, so short ones get no spare room.
fn extend_tightly<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    let items = items.into_iter();
    if list.len() < 8 {
        list.reserve_exact(items.size_hint().0);
    }
    list.extend(items);
}
