//! Each frontend's source ranges as text, under keys that follow from the frontend's.
//!
//! No rule reads it, and it is never believed. It tells a reader which keys to ask the sets of ranges
//! for, which it could otherwise only dump, in quadratic time.

use std::fmt::Write;
use std::net::IpAddr;
use std::sync::LazyLock;

use foldhash::HashMap;
use nftwire::SetId;
use nftwire::prelude::*;

use super::keys::{Lookup, destination};
use super::names::Slot;
use super::terms::{Purpose, networks_id};
use super::tier::{Piece, Tier};

pub(super) static SET: LazyLock<SetId<Slot>> = LazyLock::new(|| SetId::new("source-lists"));
/// The longest comment that `nft` loads.
const LONGEST: usize = 128;

pub(super) fn declare(table: &mut Table, version: IpVersion) {
    let [by_address, _] = Lookup::of_ports(version);
    let (address, protocol, port) = by_address.fields();
    let set = Set::new(SET.name(), (address, protocol, port, numgen::random(1)));
    table.add_set(set.comment("An index of the source ranges, which no rule reads"));
}

pub(super) fn put(table: &mut Table, piece: Piece, ranges: &[IpNet]) {
    if piece.tier != Tier::Port || ranges.is_empty() {
        return;
    }
    let (set, mut text, mut number) = (&mut table[&*SET], String::new(), 0);
    for range in ranges {
        let end = text.len();
        _ = write!(text, " {range}");
        if text.len() > LONGEST {
            set.insert(piece.slot(number)).comment(&text[1..end]);
            text.drain(..end);
            number += 1;
        }
    }
    set.insert(piece.slot(number)).comment(&text[1..]);
}

/// The keys that each set of ranges should have, by its name.
pub(super) fn keys(table: &Table) -> HashMap<String, Vec<(IpAddr, u16, IpAddr)>> {
    let mut keys = HashMap::<_, Vec<_>>::default();
    for element in table.get(&*SET).into_iter().flat_map(Set::iter) {
        let (address, protocol, port, _) = element.key();
        let Some((to, text)) = destination((address, protocol, port)).zip(element.get_comment())
        else {
            continue;
        };
        let ranges = text.split(' ').filter_map(|it| it.parse::<IpNet>().ok());
        for range in ranges.filter(|it| IpVersion::of(it.addr()) == to.version()) {
            let of_set = keys.entry((to.protocol, range.prefix_len())).or_default();
            of_set.push((address, port, range.addr()));
        }
    }
    let name = |(protocol, prefix)| networks_id(Purpose::Allow, Tier::Port, protocol, prefix);
    keys.into_iter()
        .map(|(set, keys)| (name(set).name().to_owned(), keys))
        .collect()
}
