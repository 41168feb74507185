use std::ops::RangeInclusive;

use super::{Endpoint, Frontend, Protocol};

/// One port of a Service: where it is offered, and who serves it.
///
/// Frontends and endpoints of both IP versions may be mixed. A frontend uses the endpoints of its
/// own version. Ports of a Service may have the same number if they are host ports on different addresses.
///
/// A port may have 1,024 frontends and 65,536 endpoints, and a frontend 16,384 source ranges. More
/// make the Service invalid.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Port {
    pub(crate) protocol: Protocol,
    pub(crate) number: u16,
    pub(crate) last: u16,
    pub(crate) name: Option<Box<str>>,
    pub(crate) frontends: Vec<Frontend>,
    pub(crate) endpoints: Vec<Endpoint>,
}

impl Port {
    /// A port without frontends or endpoints.
    pub fn new(protocol: Protocol, number: u16) -> Self {
        Self::range(protocol, number..=number)
    }

    /// A range of ports, as for RTP or games. A node port and an endpoint name the first port of a
    /// range as wide.
    ///
    /// If all endpoints keep the ports, it costs at most 104 map elements for each. A range that is
    /// shifted costs one for each port, and has no affinity.
    pub fn range(protocol: Protocol, numbers: RangeInclusive<u16>) -> Self {
        Self {
            protocol,
            number: *numbers.start(),
            last: *numbers.end(),
            name: None,
            frontends: Vec::new(),
            endpoints: Vec::new(),
        }
    }

    /// Everything that is sent to the frontends' addresses and to no port or range of any Service,
    /// in any protocol: one-to-one NAT. The endpoints have port 0.
    pub fn whole_address() -> Self {
        Self::new(Protocol::Any, 0)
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

    /// The last port of a range, and otherwise [the number](Self::number).
    pub fn last_number(&self) -> u16 {
        self.last
    }

    /// The last port of a range as wide as this one, if there is room for it.
    pub(crate) fn last_from(&self, first: u16) -> Option<u16> {
        first.checked_add(self.last.checked_sub(self.number)?)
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
pub(super) fn extend_tightly<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    let items = items.into_iter();
    if list.len() < 8 {
        list.reserve_exact(items.size_hint().0);
    }
    list.extend(items);
}
