//! The key of a frontend, as a value and as the fields of a packet, and the chains that look it up.

use std::net::IpAddr;

use nftwire::prelude::*;
use nftwire::{ChainId, Expr, SetId};
use smallvec::SmallVec;

use super::names::Key;
use super::tier::{Piece, Tier, is_shifted};
use crate::model::{Destination, Protocol};
use crate::plan::Route;

type Address = Expr<IpAddr>;
pub(super) type Fields = (Address, Expr<Proto>, Expr<u16>);
pub(super) type PairFields = (Address, Expr<Proto>, Expr<u16>, Address, Expr<u16>);

pub(crate) fn proto(protocol: Protocol) -> Proto {
    match protocol {
        Protocol::Tcp => Proto::TCP,
        Protocol::Udp => Proto::UDP,
        Protocol::Sctp => Proto::SCTP,
        // Reserved, and without a name that `nft` would take for a keyword.
        Protocol::Any => Proto::from(255),
    }
}

pub(super) fn key(to: Destination) -> Key {
    (to.ip, proto(to.protocol), to.port)
}

pub(super) fn destination((ip, number, port): Key) -> Option<Destination> {
    let mut all = Protocol::WITH_PORTS.into_iter().chain([Protocol::Any]);
    Some(Destination::new(
        ip,
        all.find(|&it| proto(it) == number)?,
        port,
    ))
}

/// A way to find a packet's frontend: in one tier, and by its address or on the node, with the
/// address masked out. The two share every set, but each lookup has its own copy of each chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Lookup {
    pub version: IpVersion,
    pub tier: Tier,
    pub on_node: bool,
}

impl Lookup {
    pub fn new(version: IpVersion, tier: Tier, on_node: bool) -> Self {
        Self {
            version,
            tier,
            on_node,
        }
    }

    /// The two that every table has.
    pub fn of_ports(version: IpVersion) -> [Self; 2] {
        [false, true].map(|on_node| Self::new(version, Tier::Port, on_node))
    }

    pub fn all(version: IpVersion) -> impl Iterator<Item = Self> {
        let both = move |tier| [false, true].map(|on_node| Self::new(version, tier, on_node));
        Tier::ALL.into_iter().flat_map(both)
    }

    /// Those that lead to a route, each once.
    pub fn of(route: &Route) -> SmallVec<[Self; 4]> {
        let mut all = SmallVec::new();
        let most = if is_shifted(route) { 1 } else { usize::MAX };
        for piece in Piece::of(route).take(most) {
            let lookup = piece.lookup();
            all.extend((!all.contains(&lookup)).then_some(lookup));
        }
        all
    }

    /// Sorts them in the order in which they are tried: ports, then ranges, then whole addresses.
    pub fn rank(&self) -> impl Ord + use<> {
        let (tier, on_node) = (self.tier, self.on_node);
        (tier != Tier::Port, tier == Tier::Address, on_node, tier)
    }

    pub fn chain(self, name: &str) -> ChainId {
        ChainId::new(self.name(name))
    }

    /// The name of this lookup's copy of something.
    pub fn name(self, name: &str) -> String {
        let prefix = if self.on_node { "nodeport-" } else { "" };
        format!("{prefix}{}", self.tier.name(name))
    }

    /// The key that it makes of a packet to this place.
    pub fn key(self, to: Destination) -> Key {
        let ip = if self.on_node { to.on_node().ip } else { to.ip };
        let protocol = if self.tier == Tier::Address {
            Protocol::Any
        } else {
            to.protocol
        };
        (ip, proto(protocol), to.port & self.tier.mask())
    }

    /// The key, before the packet is translated.
    pub fn fields(self) -> Fields {
        self.masked(self.version.daddr(), th::DPORT)
    }

    /// The key, at any time. Use it in rules from [`Self::protocols`].
    pub fn original_fields(self) -> Fields {
        let port = match self.tier {
            Tier::Address => th::DPORT,
            _ => ct::ORIGINAL_PROTO_DST,
        };
        self.masked(self.version.original_daddr(), port)
    }

    /// Declares a set of frontends with one of their endpoints.
    pub fn pair(self) -> PairFields {
        let (address, protocol, port) = declared(self.version);
        (address, protocol, port, self.version.daddr(), th::DPORT)
    }

    /// The key of such a set, once the packet is translated. See [`Self::original_fields`].
    pub fn original_pair(self) -> PairFields {
        let (address, protocol, port) = self.original_fields();
        // With `th dport`, `nft` would list the rule without the test of the protocol.
        let to_port = match self.tier {
            Tier::Address => port.clone(),
            tier if tier.keeps_port() => ct::REPLY_PROTO_SRC.and(0),
            _ => ct::REPLY_PROTO_SRC,
        };
        (address, protocol, port, self.version.daddr(), to_port)
    }

    /// The beginnings of rules that together take every packet with such a key. `nft` loads a key
    /// with `ct original proto-dst` in it only after a test of the protocol.
    pub fn protocols(self) -> impl Iterator<Item = Rule> + Clone {
        let all: &[_] = match self.tier {
            Tier::Address => &[Protocol::Any],
            _ => &Protocol::WITH_PORTS,
        };
        all.iter().copied().map(for_protocol)
    }

    /// Those, for packets that were sent to a frontend in this set.
    pub fn sent_to(self, set: &SetId<Key>) -> impl Iterator<Item = Rule> + Clone {
        (self.protocols()).map(move |rule| rule.when(self.original_fields().in_set(set)))
    }

    fn masked(self, address: Address, port: Expr<u16>) -> Fields {
        let address = match self.on_node {
            true => address.and(self.version.unspecified()),
            false => address,
        };
        match self.tier {
            Tier::Port | Tier::Range1 => (address, meta::L4PROTO, port),
            Tier::Address => (address, meta::L4PROTO.or(proto(Protocol::Any)), port.and(0)),
            tier => (address, meta::L4PROTO, port.and(tier.mask())),
        }
    }
}

/// Declares a set of frontends.
pub(super) fn declared(version: IpVersion) -> Fields {
    (version.daddr(), meta::L4PROTO, th::DPORT)
}

pub(super) fn add_chain(
    table: &mut Table,
    id: ChainId,
    rules: impl IntoIterator<Item = Rule>,
) -> ChainId {
    let mut chain = Chain::new(id.name());
    chain.rules_mut().extend(rules);
    table.add_chain(chain)
}

pub(super) fn for_protocol(protocol: Protocol) -> Rule {
    let test = (protocol != Protocol::Any).then(|| meta::L4PROTO.eq(proto(protocol)));
    test.into_iter().fold(Rule::new(), Rule::when)
}
