//! Addresses as Kubernetes reads them: leading zeros are decimal, an IPv4-mapped address is IPv4,
//! and a network may have host bits and spaces around it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use nftsvc::IpVersion;

use crate::notice::Quoted;

pub(crate) const VERSIONS: [IpVersion; 2] = [IpVersion::V4, IpVersion::V6];

pub(crate) fn parse_ip(text: &str) -> Result<IpAddr, String> {
    let bare = text.trim_ascii();
    let v6 = || Some(bare.parse::<Ipv6Addr>().ok()?.to_canonical());
    let ip = parse_v4(bare).map(IpAddr::V4).or_else(v6);
    ip.ok_or_else(|| format!("{} is not an IP address", Quoted(text)))
}

/// Unlike the standard parser, this accepts leading zeros. It makes one pass, for speed.
fn parse_v4(text: &str) -> Option<Ipv4Addr> {
    let (mut address, mut dots, mut octet) = (0u32, 0, None::<u8>);
    for byte in text.bytes() {
        match byte {
            b'0'..=b'9' => {
                let tens = octet.unwrap_or(0).checked_mul(10)?;
                octet = Some(tens.checked_add(byte - b'0')?);
            }
            b'.' if dots < 3 => {
                (address, dots) = (address << 8 | u32::from(octet.take()?), dots + 1)
            }
            _ => return None,
        }
    }
    (dots == 3).then_some((address << 8 | u32::from(octet?)).into())
}

pub(crate) fn parse_network(text: &str) -> Result<IpNet, String> {
    let parse = || {
        let (address, length) = text.split_once('/')?;
        let ip = parse_ip(address).ok()?;
        let is_mapped = ip.is_ipv4() && address.contains(':');
        let mapped_bits = if is_mapped { 96 } else { 0 };
        let length = length.trim().parse::<u8>().ok()?.checked_sub(mapped_bits)?;
        Some(IpNet::new(ip, length).ok()?.trunc())
    };
    parse().ok_or_else(|| format!("{} is not a CIDR such as 192.0.2.0/24", Quoted(text)))
}

/// The network that holds every address of a version.
pub(crate) fn everything(version: IpVersion) -> IpNet {
    match version {
        IpVersion::V4 => IpNet::V4(Default::default()),
        IpVersion::V6 => IpNet::V6(Default::default()),
    }
}

pub(crate) fn mentions(networks: &[IpNet], version: IpVersion) -> bool {
    networks.iter().any(|n| IpVersion::of(n.addr()) == version)
}

/// The first address of each version, in their order.
pub(crate) fn first_of_each_version(ips: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
    let mut firsts: Vec<IpAddr> = Vec::with_capacity(2);
    for ip in ips {
        if firsts.iter().all(|first| first.is_ipv4() != ip.is_ipv4()) {
            firsts.push(ip);
        }
    }
    firsts
}
