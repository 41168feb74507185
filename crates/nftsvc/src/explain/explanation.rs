use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nftwire::eval::Step;

use super::packet::Packet;
use crate::model::{Destination, FrontendKind};

/// All that can become of a packet. It prints in a person's words, and with `{:#}` also the rules.
#[derive(Clone, Debug)]
pub struct Explanation {
    pub(super) packet: Packet,
    pub(super) frontend: Option<(Arc<str>, Destination, FrontendKind)>,
    pub(super) choice: Option<Choice>,
    pub(super) outcomes: Vec<Outcome>,
    pub(super) from_outside: bool,
    pub(super) to_node: bool,
    /// The Service that has the address on other ports, or the port on other addresses of the node.
    pub(super) near_miss: Option<(Arc<str>, FrontendKind)>,
    pub(super) is_direct: bool,
    /// The Service that the table lists for an untouched packet's very destination.
    pub(super) bypassed: Option<Arc<str>>,
}

impl Explanation {
    /// Joins the outcomes that differ only in what a client cannot see.
    pub(super) fn sort(&mut self) {
        let key = |it: &Outcome| (it.destination, it.fate, it.masqueraded, it.source);
        self.outcomes.sort_by_key(key);
        self.outcomes.dedup_by(|later, kept| {
            let same = key(later) == key(kept);
            kept.odds += if same { later.odds } else { 0.0 };
            same
        });
    }

    /// The packet that was asked about.
    pub fn packet(&self) -> &Packet {
        &self.packet
    }

    /// The id of the Service whose frontend takes the packet, as in
    /// [`Route::service`](crate::Route::service).
    pub fn service(&self) -> Option<&str> {
        self.frontend.as_ref().map(|(service, ..)| &**service)
    }

    /// That frontend.
    pub fn frontend(&self) -> Option<(FrontendKind, Destination)> {
        self.frontend.as_ref().map(|&(_, to, kind)| (kind, to))
    }

    /// Whether that frontend asks for [direct forwarding](crate::Forwarding::Direct). A second datapath
    /// may then take an outside client's packet first, and the outcomes tell of one that it leaves.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// How an endpoint is chosen, if one is.
    pub fn choice(&self) -> Option<Choice> {
        self.choice
    }

    /// What can happen, sorted by destination. There is at least one, and their odds add up to 1.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The packet's fate, if it can have only one.
    pub fn fate(&self) -> Option<Fate> {
        let fate = self.outcomes.first()?.fate;
        Some(fate).filter(|_| self.outcomes.iter().all(|it| it.fate == fate))
    }

    /// The endpoints that the packet can reach, sorted.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        let served = (self.outcomes.iter()).filter(|it| matches!(it.fate, Fate::Endpoint(_)));
        let mut endpoints: Vec<_> = served.map(|it| it.destination).collect();
        endpoints.dedup();
        endpoints
    }
}

/// One thing that can become of a packet.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub(super) fate: Fate,
    pub(super) odds: f64,
    pub(super) destination: SocketAddr,
    pub(super) masqueraded: bool,
    pub(super) source: Option<IpAddr>,
    pub(super) hairpin: bool,
    pub(super) trace: Vec<Step>,
}

impl Outcome {
    /// Where the packet ends.
    pub fn fate(&self) -> Fate {
        self.fate
    }

    /// How likely this is, above 0 and up to 1. It is counted out, not sampled.
    pub fn odds(&self) -> f64 {
        self.odds
    }

    /// Where the packet was going in the end. For one that a firewall drops after translation, this
    /// is the endpoint that it was meant for.
    pub fn destination(&self) -> SocketAddr {
        self.destination
    }

    /// Whether the receiver sees another address in place of the client's.
    pub fn is_masqueraded(&self) -> bool {
        self.masqueraded
    }

    /// The address that the receiver sees: the client's, or [one that was given](crate::SourceTranslation::Address).
    /// `None` for whichever the node has on the way there.
    pub fn source(&self) -> Option<IpAddr> {
        self.source
    }

    /// The rules that matched, in order. If the packet is refused or dropped, the last one did it.
    pub fn trace(&self) -> &[Step] {
        &self.trace
    }
}

/// Where a packet ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Fate {
    /// A Service sends it to this endpoint.
    Endpoint(SocketAddr),
    /// It goes where it was sent to.
    Untouched,
    /// Another table sends it there.
    Redirected(SocketAddr),
    /// The client is told that it cannot connect.
    Refused(Reason),
    /// The client hears nothing.
    Dropped(Reason),
}

/// Why a packet is refused or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The client is outside the frontend's [source ranges](crate::Frontend::sources).
    SourceRanges,
    /// The port has no usable endpoint on any node.
    NoEndpoints,
    /// A [Local policy](crate::Policy::Local) applies, and all endpoints are on other nodes.
    NoLocalEndpoints,
    /// The address is a cluster IP, and its Service has no such port.
    NoSuchPort,
    /// The address is in a [Service network](crate::Config::service_cidrs), and no Service has it.
    UnassignedAddress,
    /// A rule or a policy that nftsvc did not write. See [`Outcome::trace`].
    OtherRule,
    /// It comes from another host, and is for [loopback](crate::Config::loopback_host_ports).
    Loopback,
}

/// How a connection's endpoint is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Choice {
    /// At random.
    Random,
    /// At random, and [affinity](crate::Service::affinity) then keeps the client there.
    RandomThenRemembered,
    /// By affinity: the client has been there before.
    Remembered,
    /// By a hash of the client's address and port.
    FlowHash,
    /// By a hash of the client's address.
    SourceHash,
}
