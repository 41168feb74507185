//! The trie of source ranges.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{MapData, MapError};
use foldhash::HashMap;
use nftsvc::{IpNet, Route};

use super::layout::Source;
use super::maps::{self, SOURCES};
use crate::error::{Context, Error};
use crate::target::{from_words, words};

/// IPv4 networks are mapped into IPv6. `None` lets everybody in.
pub(super) type Ranges = Option<BTreeSet<Network>>;

/// Its first address, and its length.
pub(super) type Network = (Ipv6Addr, u32);

pub(super) fn of(route: &Route) -> Ranges {
    let network = |it: &IpNet| {
        let host_bits = u32::from(it.max_prefix_len() - it.prefix_len());
        (from_words(words(it.network())), 128 - host_bits)
    };
    Some(route.sources()?.iter().map(network).collect())
}

/// Those that both allow. Two networks are either apart, or one is within the other.
pub(super) fn common(a: &Ranges, b: &Ranges) -> Ranges {
    let (Some(a), Some(b)) = (a, b) else {
        return a.clone().or_else(|| b.clone());
    };
    let is_within = |all: &BTreeSet<Network>, inner: &Network| {
        all.range(..=inner).next_back().is_some_and(|outer| {
            let differing = outer.0.to_bits() ^ inner.0.to_bits();
            outer.1 <= inner.1.min(differing.leading_zeros())
        })
    };
    let (of_a, of_b) = (a.iter().filter(|it| is_within(b, it)), b.iter());
    Some((of_a.chain(of_b.filter(|it| is_within(a, it))).copied()).collect())
}

pub(super) struct Trie {
    map: LpmTrie<MapData, Source, u8>,
    /// By the frontend's number.
    present: HashMap<u32, BTreeSet<Network>>,
}

impl Trie {
    pub fn adopt(maps: &Path) -> Result<Self, Error> {
        let map: LpmTrie<_, Source, u8> = maps::open(maps, SOURCES)?;
        let mut present = HashMap::<_, BTreeSet<_>>::default();
        for key in map.keys() {
            let key = key.doing(&maps::reading(SOURCES))?;
            let network = (
                from_words(key.data().ip),
                key.prefix_len().saturating_sub(32),
            );
            (present.entry(key.data().frontend).or_default()).insert(network);
        }
        Ok(Self { map, present })
    }

    pub fn of(&self, frontend: u32) -> BTreeSet<Network> {
        self.present.get(&frontend).cloned().unwrap_or_default()
    }

    pub fn add(&mut self, frontend: u32, ranges: &Ranges) -> Result<(), MapError> {
        for network in ranges.iter().flatten() {
            let present = self.present.entry(frontend).or_default();
            if !present.contains(network) {
                self.map.insert(&key(frontend, network), 0, 0)?;
                present.insert(*network);
            }
        }
        Ok(())
    }

    pub fn keep_only(&mut self, frontend: u32, ranges: &Ranges) -> Result<(), MapError> {
        let Some(present) = self.present.get_mut(&frontend) else {
            return Ok(());
        };
        let is_doomed = |it: &Network| ranges.as_ref().is_none_or(|kept| !kept.contains(it));
        for network in Vec::from_iter(present.iter().copied().filter(is_doomed)) {
            self.map.remove(&key(frontend, &network))?;
            present.remove(&network);
        }
        Ok(())
    }
}

fn key(frontend: u32, &(first, length): &Network) -> Key<Source> {
    let ip = words(IpAddr::V6(first));
    Key::new(32 + length, Source { frontend, ip })
}
