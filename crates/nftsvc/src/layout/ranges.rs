//! The set that says which pieces make one range. No rule reads it.

use std::collections::BTreeSet;

use nftwire::prelude::*;

use super::keys::{declared, destination, key};
use super::names::{Key, NAMES};
use super::tier::{Piece, Tier};
use crate::model::{Destination, Protocol};

pub(super) fn declare(table: &mut Table, version: IpVersion) {
    let (address, protocol, first) = declared(version);
    let set = Set::new(NAMES.ranges.name(), (address, protocol, first, th::DPORT));
    table.add_set(set.comment("The first and the last port of each range"));
}

pub(super) fn put(table: &mut Table, to: Destination) {
    let (address, protocol, first) = key(to);
    if to.is_range() {
        table[&NAMES.ranges].insert((address, protocol, first, to.last));
    }
}

/// The ranges of a table. None overlaps another.
pub(super) struct Ranges(BTreeSet<Destination>);

impl Ranges {
    pub fn of(table: &Table) -> Self {
        let elements = table.get(&NAMES.ranges).into_iter().flat_map(Set::iter);
        let all = BTreeSet::from_iter(elements.filter_map(|element| {
            let (address, protocol, first, last) = element.key();
            let to = destination((address, protocol, first))?;
            (first < last && to.protocol != Protocol::Any).then_some(Destination { last, ..to })
        }));
        // Only somebody else can have written one that overlaps.
        let mut ranges = Vec::from_iter(all);
        ranges.dedup_by(|it, before| it.ip == before.ip && before.covers(it.protocol, it.port));
        Self(ranges.into_iter().collect())
    }

    pub fn load(connection: &mut Connection, table: &mut Table) -> nftwire::Result<Self> {
        if table.get(&NAMES.ranges).is_some() {
            connection.load_elements(table, NAMES.ranges.name())?;
        }
        Ok(Self::of(table))
    }

    /// Those that have a port in common with this range.
    pub fn overlapping(&self, to: Destination) -> impl Iterator<Item = Destination> {
        let (port, last) = (to.last, u16::MAX);
        let earlier = self.0.range(..=Destination { port, last, ..to }).rev();
        let meets = move |it: &Destination| {
            (it.ip, it.protocol) == (to.ip, to.protocol) && it.last >= to.port
        };
        earlier.copied().take_while(meets)
    }

    /// The destination that a key of this tier belongs to, and which piece of it that is.
    pub fn find(&self, tier: Tier, key: Key) -> Option<(Destination, Piece)> {
        let first = destination(key)?;
        let to = match tier {
            Tier::Port => Some(first).filter(|it| it.protocol != Protocol::Any),
            Tier::Address => Some(first).filter(|it| (it.protocol, it.port) == (Protocol::Any, 0)),
            _ => {
                let last = u16::MAX;
                let before = self.0.range(..=Destination { last, ..first }).next_back();
                (before.copied())
                    .filter(|it| it.ip == first.ip && it.covers(first.protocol, first.port))
            }
        }?;
        let offset = first.port - to.port;
        Some((to, Piece { tier, key, offset }))
    }
}
