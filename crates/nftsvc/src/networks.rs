//! Set arithmetic on lists of networks. Every result is sorted and has no overlaps or host bits.

use ipnet::IpNet;
use nftwire::IpVersion;

pub(crate) fn of_version(networks: &[IpNet], version: IpVersion) -> Vec<IpNet> {
    let wanted = |network: &IpNet| IpVersion::of(network.addr()) == version;
    outermost(networks.iter().copied().filter(wanted))
}

/// Leaves out the networks that another one holds. Neighbours stay apart, so that a change to one
/// range never rewrites another.
pub(crate) fn outermost(networks: impl IntoIterator<Item = IpNet>) -> Vec<IpNet> {
    let mut networks: Vec<_> = networks.into_iter().map(|net| net.trunc()).collect();
    networks.sort_unstable();
    networks.dedup_by(|later, earlier| earlier.contains(&*later));
    networks
}

/// Whether one of `networks`, which are a result of this module, holds all of `inner`.
pub(crate) fn holds(networks: &[IpNet], inner: &IpNet) -> bool {
    let after = networks.partition_point(|network| network.addr() <= inner.addr());
    (networks[..after].last()).is_some_and(|network| network.contains(inner))
}

/// Both lists are results of this module.
pub(crate) fn intersect(left: &[IpNet], right: &[IpNet]) -> Vec<IpNet> {
    let from_left = left.iter().filter(|network| holds(right, network));
    let from_right = right.iter().filter(|network| holds(left, network));
    outermost(from_left.chain(from_right).copied())
}

pub(crate) fn subtract(networks: &[IpNet], holes: &[IpNet]) -> Vec<IpNet> {
    let (holes, mut rest) = (outermost(holes.iter().copied()), Vec::new());
    for network in outermost(networks.iter().copied()) {
        keep_around(network, &holes, &mut rest);
    }
    rest
}

fn keep_around(network: IpNet, holes: &[IpNet], rest: &mut Vec<IpNet>) {
    if holds(holes, &network) {
        return;
    }
    let next = holes.get(holes.partition_point(|hole| hole.addr() < network.addr()));
    let has_hole = next.is_some_and(|hole| network.contains(hole));
    match network.subnets(network.prefix_len() + 1) {
        Ok(halves) if has_hole => halves.for_each(|half| keep_around(half, holes, rest)),
        _ => rest.push(network),
    }
}

/// Whether it is IPv4 written as IPv6, like `::ffff:10.0.0.0/104`. No packet has such an address.
pub(crate) fn is_mapped(network: &IpNet) -> bool {
    network.network().to_canonical() != network.network()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nets(text: &str) -> Vec<IpNet> {
        text.split(' ').map(|net| net.parse().unwrap()).collect()
    }

    #[test]
    fn outermost_drops_covered_networks_and_host_bits() {
        let given = nets("10.0.1.7/24 10.0.1.0/28 ::/0 10.0.0.0/24 10.0.1.0/24 fd00::/8");
        assert_eq!(outermost(given), nets("10.0.0.0/24 10.0.1.0/24 ::/0"));
    }

    #[test]
    fn intersection_keeps_the_narrower_of_each_pair() {
        let left = nets("10.0.0.0/8 11.1.0.0/16 12.0.0.0/8");
        let both = intersect(&left, &nets("10.2.0.0/16 11.0.0.0/8"));
        assert_eq!(both, nets("10.2.0.0/16 11.1.0.0/16"));
    }

    #[test]
    fn subtraction_splits_around_holes() {
        let holes = nets("10.0.0.1/32 11.0.0.0/7 ::1/128");
        let rest = subtract(&nets("10.0.0.0/30 11.0.0.0/8 ::/127"), &holes);
        assert_eq!(rest, nets("::/128"));
        let rest = subtract(&nets("10.0.0.0/30"), &nets("10.0.0.1/32"));
        assert_eq!(rest, nets("10.0.0.0/32 10.0.0.2/31"));
    }
}
