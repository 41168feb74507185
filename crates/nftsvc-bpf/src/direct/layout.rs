//! What the maps of direct return hold, and its hashes. The program and the loader both compile this file.
//!
//! Pinned maps outlive a release, so any change here needs a new `LAYOUT` in `maps.rs`. Nodes must also
//! agree on [`bucket`] and [`HANDED_OVER`] while they run different releases, so those never change.

use crate::layout::{Ip, mix, mix_ip};

/// How the source MAC address of a frame that we forward begins. No node forwards such a frame again.
pub const HANDED_OVER: [u8; 3] = *b"nft";

pub const NODES: usize = 1024;
/// The buckets of one page, each the number of a node.
pub const PAGE: usize = 1024;
pub const PAGES_OF_FRONTEND: usize = 64;
/// How many flows share a place in the table of flows.
pub const WAYS: usize = 16;

/// The numbers below [`FIRST_NODE`] stand for this node: [`HERE`] for its own endpoints, and the others
/// for those that we cannot reach. Each is also the index of the counter of its reason.
pub const HERE: u16 = 0;
pub const NO_ROUTE: u16 = 1;
pub const ROUTER: u16 = 2;
pub const TUNNEL: u16 = 3;
pub const OTHER_INTERFACE: u16 = 4;
pub const UNKNOWN_NEIGHBOUR: u16 = 5;
pub const MAP_FULL: u16 = 6;
pub const NO_ENDPOINT: u16 = 7;
pub const FIRST_NODE: u16 = 8;

/// The other counters. The loader keeps the first: how many frontends do not fit.
pub const LEFT_OUT: u16 = HERE;
pub const SOURCE_RANGE: u16 = 8;
pub const LAPSED: u16 = 9;
pub const STRAY_FRAGMENT: u16 = 10;
pub const UNRECORDED: u16 = 11;
pub const COUNTERS: usize = 12;

pub type Page = [u16; PAGE];

/// A frontend's destination, in network byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Key {
    pub ip: Ip,
    pub port: u16,
    pub protocol: u8,
    /// So that an IPv6 packet to a mapped address finds no IPv4 frontend.
    pub is_v4: u8,
}

/// A set of node numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Nodes(pub [u64; NODES / 64]);

impl Nodes {
    #[inline(always)]
    pub fn has(&self, node: u16) -> bool {
        self.0[node as usize % NODES / 64] >> (node % 64) & 1 != 0
    }
}

/// It is overwritten while programs read it, so any mixture of its old and new fields must be right.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Frontend {
    /// Shows a program that the number which it looked up still belongs to its key.
    pub key: Key,
    /// 1 if only the networks in the trie may connect.
    pub has_ranges: u16,
    /// 1 if the client's address alone picks the bucket.
    pub by_source: u16,
    /// The pages of 65,536 buckets. Fewer buckets repeat.
    pub pages: [u16; PAGES_OF_FRONTEND],
    /// The nodes that keep their flows, and those of them that take new ones.
    pub keeping: Nodes,
    pub taking: Nodes,
    /// For the status alone: how many endpoints each reason leaves to nftables.
    pub unreachable: [u32; FIRST_NODE as usize],
}

/// Another node, as the next hop to its endpoints.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Hop {
    /// The frame's destination and source.
    pub macs: [u8; 12],
    /// 0 if the number has never been used.
    pub interface: u32,
    pub address: Ip,
}

/// The data of a key in the trie of source ranges.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Source {
    pub frontend: u32,
    pub ip: Ip,
}

/// Packets and bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub forwarded: [u64; 2],
    pub passed: [u64; 2],
}

/// Constants that the loader writes into the program of one interface.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    pub interface: u32,
    /// The length of the table of flows.
    pub places: u32,
    /// Padded with zeros.
    pub mac: [u8; 8],
}

/// The hash of a client's address, and that of its flow. It has no secret, as all nodes must agree.
#[inline(always)]
pub fn hashes(client: &Ip, port: u16, to: &Key) -> (u64, u64) {
    let source = mix_ip(0, client);
    let rest = (port as u64) << 24 | (to.port as u64) << 8 | to.protocol as u64;
    (source, mix(mix(source, rest), mix_ip(0, &to.ip)))
}

#[inline(always)]
pub fn bucket(hash: u64) -> usize {
    (mix(mix(hash, 0), 0) >> 48) as usize
}
