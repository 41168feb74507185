//! How a destination becomes keys: a single port as it is, and a range as aligned blocks of ports.

use nftwire::IpVersion;

use super::keys::{Lookup, proto};
use super::names::{Key, Pair, Slot};
use crate::model::{AddrPort, Destination, Protocol};
use crate::plan::Route;

/// How many ports one key stands for. Each tier has its own copy of the sets that are keyed by
/// frontend, and a table has those of the tiers that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Tier {
    Port,
    /// One port of a range, which a frontend with that very port overrules.
    Range1,
    Range16,
    Range256,
    Range4096,
    Address,
}

impl Tier {
    pub const ALL: [Self; 6] = [
        Self::Port,
        Self::Range1,
        Self::Range16,
        Self::Range256,
        Self::Range4096,
        Self::Address,
    ];

    pub fn ports(self) -> u32 {
        [1, 1, 16, 256, 4096, 1 << 16][self as usize]
    }

    /// The bits of a port that its key has.
    pub fn mask(self) -> u16 {
        !((self.ports() - 1) as u16)
    }

    /// Whether its endpoints are addresses alone, and a packet keeps its port.
    pub fn keeps_port(self) -> bool {
        self.ports() > 1
    }

    /// The name of this tier's copy of a set or a chain.
    pub fn name(self, name: &str) -> String {
        match self {
            Self::Port => name.into(),
            Self::Address => format!("address-{name}"),
            _ => format!("range-{}-{name}", self.ports()),
        }
    }

    /// Makes something for each tier from its copy of the name.
    pub fn each<T>(name: &str, make: fn(String) -> T) -> [T; 6] {
        Self::ALL.map(|tier| make(tier.name(name)))
    }
}

/// One key of a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub tier: Tier,
    pub key: Key,
    /// How far into the range it begins.
    pub offset: u16,
}

impl Piece {
    /// Sorted by port. `nft` cannot write a shift, so a shifted range has a piece for each port.
    pub fn all(to: Destination, is_shifted: bool) -> impl Iterator<Item = Self> + Clone {
        let (mut next, end) = (u32::from(to.port), u32::from(to.last) + 1);
        std::iter::from_fn(move || {
            let port = u16::try_from(next).ok().filter(|_| next < end)?;
            let fits = |tier: &Tier| next % tier.ports() == 0 && next + tier.ports() <= end;
            let mut blocks = [Tier::Range4096, Tier::Range256, Tier::Range16].into_iter();
            let tier = match to.protocol {
                Protocol::Any => Tier::Address,
                _ if !to.is_range() => Tier::Port,
                _ if is_shifted => Tier::Range1,
                _ => blocks.find(fits).unwrap_or(Tier::Range1),
            };
            next += tier.ports();
            let (key, offset) = ((to.ip, proto(to.protocol), port), port - to.port);
            Some(Self { tier, key, offset })
        })
    }

    pub fn of(route: &Route) -> impl Iterator<Item = Self> + Clone + use<> {
        Self::all(route.destination, is_shifted(route))
    }

    pub fn lookup(self) -> Lookup {
        let address = self.key.0;
        Lookup::new(IpVersion::of(address), self.tier, address.is_unspecified())
    }

    pub fn slot(self, number: u32) -> Slot {
        let (address, protocol, port) = self.key;
        (address, protocol, port, number)
    }

    /// An endpoint as this piece's sets have it: with the port that it gets, or 0 for any.
    pub fn target(self, AddrPort { ip, port }: AddrPort) -> AddrPort {
        let port = match self.tier.keeps_port() {
            true => 0,
            false => port.saturating_add(self.offset),
        };
        AddrPort { ip, port }
    }

    /// The key of this piece with that endpoint.
    pub fn pair(self, endpoint: AddrPort) -> Pair {
        let ((address, protocol, port), to) = (self.key, self.target(endpoint));
        (address, protocol, port, to.ip, to.port)
    }

    /// Undoes [`Self::target`].
    pub fn endpoint(self, AddrPort { ip, port }: AddrPort) -> AddrPort {
        let port = if self.tier.keeps_port() {
            self.key.2
        } else {
            port
        };
        let port = port.saturating_sub(self.offset);
        AddrPort { ip, port }
    }
}

pub(super) fn is_shifted(route: &Route) -> bool {
    let to = route.destination;
    to.is_range() && (route.all_endpoints().chain(&route.counted)).any(|it| it.port != to.port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_any_range_cover_it_once_and_are_few() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = [(1, 65_535), (1, 65_534), (4096, 8191), (65_534, 65_535)];
        let drawn = (0..2000).map(|_| (random.u16(1..), random.u16(1..)));
        for (port, last) in drawn.chain(edges).filter(|(first, last)| first < last) {
            let single = Destination::new([10, 0, 0, 1].into(), Protocol::Udp, port);
            let pieces = Vec::from_iter(Piece::all(Destination { last, ..single }, false));
            let mut next = u32::from(port);
            for Piece { tier, key, .. } in &pieces {
                assert_eq!((u32::from(key.2), key.2 & tier.mask()), (next, key.2));
                next += tier.ports();
            }
            assert_eq!(next, u32::from(last) + 1);
            assert!(pieces.len() <= 104, "{port}-{last}");
        }
    }
}
