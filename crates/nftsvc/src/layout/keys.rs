//! The key of a frontend, as a value and as the fields of a packet, and the chains that look it up.

use std::net::IpAddr;

use nftwire::prelude::*;
use nftwire::{ChainId, Expr};

use super::names::{Key, NAMES};
use crate::model::{Destination, Protocol};

type Address = Expr<IpAddr>;
pub(super) type Fields = (Address, Expr<Proto>, Expr<u16>);
pub(super) type PairFields = (Address, Expr<Proto>, Expr<u16>, Address, Expr<u16>);

pub(crate) fn proto(protocol: Protocol) -> Proto {
    match protocol {
        Protocol::Tcp => Proto::TCP,
        Protocol::Udp => Proto::UDP,
        Protocol::Sctp => Proto::SCTP,
        Protocol::Any => Proto::from(0),
    }
}

pub(super) fn key(to: Destination) -> Key {
    (to.ip, proto(to.protocol), to.port)
}

pub(super) fn destination((ip, number, port): Key) -> Option<Destination> {
    let protocol = Protocol::WITH_PORTS
        .into_iter()
        .find(|&p| proto(p) == number)?;
    Some(Destination::new(ip, protocol, port))
}

/// A way to find a packet's frontend: by its address, or as a node port, with the address masked
/// out. Node ports share every set, but have their own copy of each chain.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub version: IpVersion,
    pub node_port: bool,
}

impl Lookup {
    pub fn both(version: IpVersion) -> [Self; 2] {
        [false, true].map(|node_port| Self { version, node_port })
    }

    pub fn chain(self, name: &str) -> ChainId {
        chain_id(self.node_port, name)
    }

    /// The key, before the packet is translated.
    pub fn fields(self) -> Fields {
        (self.masked(self.version.daddr()), meta::L4PROTO, th::DPORT)
    }

    /// The key, at any time. Use it in rules from [`for_each_protocol`].
    pub fn original_fields(self) -> Fields {
        let address = self.masked(self.version.original_daddr());
        (address, meta::L4PROTO, ct::ORIGINAL_PROTO_DST)
    }

    /// Declares a set of frontends with one of their endpoints.
    pub fn pair(self) -> PairFields {
        let (address, protocol, port) = self.fields();
        (address, protocol, port, self.version.daddr(), th::DPORT)
    }

    /// The key of such a set, once the packet is translated. See [`Self::original_fields`].
    pub fn original_pair(self) -> PairFields {
        let (address, protocol, port) = self.original_fields();
        // With `th dport`, `nft` would list the rule without the test of the protocol.
        let (to_address, to_port) = (self.version.daddr(), ct::REPLY_PROTO_SRC);
        (address, protocol, port, to_address, to_port)
    }

    fn masked(self, address: Expr<IpAddr>) -> Expr<IpAddr> {
        match self.node_port {
            true => address.and(self.version.unspecified()),
            false => address,
        }
    }
}

pub(super) fn chain_id(node_port: bool, name: &str) -> ChainId {
    let prefix = if node_port { "nodeport-" } else { "" };
    ChainId::new(format!("{prefix}{name}"))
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

/// `nft` loads a key with `ct original proto-dst` in it only after a test of the protocol.
pub(super) fn for_each_protocol() -> impl Iterator<Item = Rule> {
    Protocol::WITH_PORTS.into_iter().map(for_protocol)
}

/// Two ways to tell after routing that a packet was for no node port: by its address, and by its
/// leaving untranslated. A node port that is its own endpoint is untranslated too, but stays.
pub(super) fn not_at_node_port(version: IpVersion) -> [Rule; 2] {
    let elsewhere = Rule::new().when(version.original_daddr().not_in_set(&NAMES.node_port_ips));
    let plain = Rule::new().when(ct::STATUS.none_of(CtStatus::DNAT));
    [elsewhere, plain.when(fib::DADDR_TYPE.ne(AddrType::LOCAL))]
}

pub(super) fn for_protocol(protocol: Protocol) -> Rule {
    Rule::new().when(meta::L4PROTO.eq(proto(protocol)))
}
