//! Maps from a frontend and a number to an address alone, which a rule translates to.
//!
//! There `nft` loads a mask only in the first field of a key. So the port comes first, the other
//! fields that would be masked are left out, and each lookup has a map of its own.

use std::net::IpAddr;

use nftwire::prelude::*;
use nftwire::{Expr, MapId};

use super::keys::{Fields, Lookup, declared};
use super::names::Slot;
use super::tier::Tier;
use super::view::View;

pub(super) enum AddressMap {
    ByAddress(MapId<(u16, IpAddr, Proto, u32), IpAddr>),
    OnNode(MapId<(u16, Proto, u32), IpAddr>),
    Whole(MapId<(IpAddr, u32), IpAddr>),
}

impl AddressMap {
    /// The endpoints of a tier that keeps the port, by slot.
    pub fn backends(lookup: Lookup, view: View) -> Self {
        Self::new(lookup, &view.name("backends"))
    }

    /// What clients get in place of the node's address, under the number 0.
    pub fn sources(lookup: Lookup) -> Self {
        Self::new(lookup, "source-addresses")
    }

    fn new(lookup: Lookup, name: &str) -> Self {
        let name = lookup.name(name);
        match lookup.tier {
            Tier::Address => Self::Whole(MapId::new(name)),
            _ if lookup.on_node => Self::OnNode(MapId::new(name)),
            _ => Self::ByAddress(MapId::new(name)),
        }
    }

    pub fn declare(&self, table: &mut Table, version: IpVersion, about: &str) {
        fn add<K: nftwire::Key>(table: &mut Table, map: Map<K, IpAddr>, about: &str) {
            table.add_map(map.comment(about));
        }
        let ((ip, protocol, port), number, to) =
            (declared(version), numgen::random(1), version.daddr());
        match self {
            Self::ByAddress(id) => add(
                table,
                Map::new(id.name(), (port, ip, protocol, number), to),
                about,
            ),
            Self::OnNode(id) => add(
                table,
                Map::new(id.name(), (port, protocol, number), to),
                about,
            ),
            Self::Whole(id) => add(table, Map::new(id.name(), (ip, number), to), about),
        }
    }

    pub fn insert(&self, table: &mut Table, (ip, protocol, port, number): Slot, to: IpAddr) {
        match self {
            Self::ByAddress(id) => table[id].insert((port, ip, protocol, number), to),
            Self::OnNode(id) => table[id].insert((port, protocol, number), to),
            Self::Whole(id) => table[id].insert((ip, number), to),
        };
    }

    pub fn get(&self, table: &Table, (ip, protocol, port, number): Slot) -> Option<IpAddr> {
        match self {
            Self::ByAddress(id) => table.get(id)?.get(&(port, ip, protocol, number)),
            Self::OnNode(id) => table.get(id)?.get(&(port, protocol, number)),
            Self::Whole(id) => table.get(id)?.get(&(ip, number)),
        }
    }

    /// The address that a packet finds.
    pub fn of(&self, (ip, protocol, port): Fields, number: Expr<u32>) -> Expr<IpAddr> {
        match self {
            Self::ByAddress(id) => (port, ip, protocol, number).map(id),
            Self::OnNode(id) => (port, protocol, number).map(id),
            Self::Whole(id) => (ip, number).map(id),
        }
    }
}
