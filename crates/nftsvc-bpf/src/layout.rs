//! What the maps hold. The programs and the loader both compile this file.
//!
//! Pinned maps outlive a release, so any change here needs a new `LAYOUT` in `pins.rs`.

/// An address in network byte order. IPv4 is mapped into IPv6.
pub type Ip = [u32; 4];

/// Padded with zeros.
pub type InterfaceName = [u8; 16];

/// An address and a port, in network byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Address {
    pub ip: Ip,
    /// In the first two bytes on a little-endian machine, as the kernel presents it.
    pub port: u32,
}

/// The key of an endpoint. A frontend's slots have no holes, and it is visible while it has slot 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    pub frontend: Address,
    pub index: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Entry {
    pub endpoint: Address,
    /// In slot 0: how many slots there are.
    pub count: u32,
    /// In slot 0: the [`hairpin_bits`] of every endpoint that may be a pod of this node.
    pub hairpins: u64,
    /// The kernel gives a deleted element's memory to the next one at once, even while a program is
    /// reading it. This checksum shows that a copy is whole and belongs to the key.
    pub seal: u64,
}

impl Entry {
    #[inline(always)]
    pub fn seal_for(&self, slot: &Slot) -> u64 {
        let key = mix_address(slot.index as u64, &slot.frontend);
        let value = mix_address(mix(key, self.count as u64), &self.endpoint);
        mix(value, self.hairpins)
    }
}

/// The data of a key in the trie of pod networks.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct PodAddress {
    /// 1 for IPv4, so that no IPv6 network holds the mapped addresses.
    pub is_v4: u32,
    pub ip: Ip,
}

/// Constants that the loader writes into the programs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// The cookie of the dataplane's network namespace.
    pub home: u64,
    /// Tells these programs from those that they replace.
    pub fingerprint: u64,
    /// 1 if sockets of other namespaces are balanced too.
    pub pods: u64,
}

/// Two bits of a Bloom filter. A false match only leaves a connection to nftables.
#[inline(always)]
pub fn hairpin_bits(ip: &Ip) -> u64 {
    let hash = mix(mix_ip(0, ip), 0);
    1 << (hash >> 58) | 1 << (hash >> 52 & 63)
}

#[inline(always)]
fn mix_address(hash: u64, address: &Address) -> u64 {
    mix(mix_ip(hash, &address.ip), address.port as u64)
}

#[inline(always)]
pub fn mix_ip(hash: u64, ip: &Ip) -> u64 {
    let high = (ip[0] as u64) << 32 | ip[1] as u64;
    let low = (ip[2] as u64) << 32 | ip[3] as u64;
    mix(mix(hash, high), low)
}

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
