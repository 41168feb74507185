//! The one small network in which every case plays. Few addresses make for many collisions.
//!
//! Each is written as IPv4, and has a twin in IPv6.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nftsvc::{IpNet, IpVersion};

pub type Octets = [u8; 4];

pub const VERSIONS: [IpVersion; 2] = [IpVersion::V4, IpVersion::V6];
pub const INTERFACES: [&str; 4] = ["eth0", "cbr0", "pod-1", "cbr01"];

pub const WAY_OUT: &str = "out0";

pub const PRIMARY: Octets = [192, 168, 1, 10];
pub const SECONDARY: Octets = [192, 168, 2, 10];
pub const LOOPBACK: Octets = [127, 0, 0, 1];

/// What is bound on the node: also the pods' gateway, a load balancer and a cluster IP.
pub const BOUND: [Octets; 6] = [
    PRIMARY,
    SECONDARY,
    [10, 244, 1, 254],
    [192, 0, 2, 9],
    [10, 96, 0, 9],
    LOOPBACK,
];
pub const CLUSTER_IPS: [Octets; 5] = [
    [10, 96, 0, 1],
    [10, 96, 0, 2],
    [10, 96, 0, 3],
    [10, 97, 0, 1],
    [10, 96, 0, 9],
];
pub const EXTERNAL_IPS: [Octets; 5] = [
    [192, 0, 2, 1],
    [192, 0, 2, 2],
    [192, 0, 2, 9],
    PRIMARY,
    SECONDARY,
];
pub const PODS: [Octets; 6] = [
    [10, 244, 1, 1],
    [10, 244, 1, 2],
    [10, 244, 1, 3],
    [10, 244, 2, 1],
    [10, 244, 2, 2],
    [10, 244, 2, 3],
];
/// Some stand at the very edge of a network below.
pub const CLIENTS: [Octets; 6] = [
    [198, 51, 100, 7],
    [198, 51, 100, 127],
    [198, 51, 100, 128],
    [198, 51, 101, 0],
    [203, 0, 113, 7],
    [192, 168, 1, 11],
];
pub const SOURCES: [Octets; 2] = [[192, 0, 2, 77], [192, 0, 2, 78]];
pub const UNUSABLE: [Octets; 3] = [[0; 4], LOOPBACK, [224, 0, 0, 1]];

pub const CLIENT_NETWORKS: [(Octets, u8); 10] = [
    ([198, 51, 100, 0], 24),
    ([198, 51, 100, 0], 25),
    ([198, 51, 100, 128], 25),
    ([198, 51, 100, 7], 32),
    ([198, 51, 100, 7], 23),
    ([203, 0, 113, 0], 24),
    ([192, 168, 1, 0], 24),
    ([10, 244, 0, 0], 16),
    ([192, 0, 0, 0], 2),
    ([0; 4], 0),
];
pub const NODE_NETWORKS: [(Octets, u8); 6] = [
    ([192, 168, 2, 0], 24),
    ([192, 168, 0, 0], 22),
    (PRIMARY, 32),
    ([0; 4], 0),
    (LOOPBACK, 32),
    ([10, 0, 0, 0], 8),
];
pub const POD_NETWORKS: [(Octets, u8); 3] = [
    ([10, 244, 0, 0], 16),
    ([10, 244, 1, 0], 24),
    ([10, 244, 2, 2], 31),
];
pub const SERVICE_NETWORKS: [(Octets, u8); 6] = [
    ([10, 96, 0, 0], 16),
    ([10, 96, 0, 0], 15),
    ([10, 96, 0, 2], 32),
    ([192, 0, 2, 0], 30),
    (SECONDARY, 32),
    ([10, 244, 2, 0], 24),
];

pub const PORTS: [u16; 3] = [80, 53, 30080];
pub const NODE_PORTS: [u16; 3] = [30080, 30081, 80];
/// They hold those ports and each other, and have aligned blocks of every size.
pub const RANGES: [(u16, u16); 12] = [
    (80, 81),
    (79, 97),
    (80, 95),
    (53, 80),
    (96, 100),
    (30_079, 30_081),
    (30_080, 30_100),
    (29_951, 30_209),
    (28_672, 32_768),
    (1, u16::MAX),
    (65_520, u16::MAX),
    (81, 80),
];

pub fn address(version: IpVersion, octets: Octets) -> IpAddr {
    let v4 = Ipv4Addr::from(octets);
    match version {
        IpVersion::V4 => v4.into(),
        _ if v4.is_unspecified() => Ipv6Addr::UNSPECIFIED.into(),
        _ if v4.is_loopback() => Ipv6Addr::LOCALHOST.into(),
        _ if v4.is_multicast() => Ipv6Addr::from_bits(0xff02 << 112 | 1).into(),
        _ => Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(v4.to_bits())).into(),
    }
}

pub fn network(version: IpVersion, (octets, length): (Octets, u8)) -> IpNet {
    let widen = version == IpVersion::V6 && length > 0;
    IpNet::new_assert(address(version, octets), length + 96 * u8::from(widen))
}

pub fn bound_addresses() -> impl Iterator<Item = IpAddr> {
    let each = |version| BOUND.map(|octets| address(version, octets));
    VERSIONS.into_iter().flat_map(each)
}

pub fn is_bound(ip: IpAddr) -> bool {
    bound_addresses().any(|bound| bound == ip)
}
