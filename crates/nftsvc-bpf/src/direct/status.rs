use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use aya::maps::{Array, MapError, PerCpuArray};
use nftsvc::{Protocol, Route};

use super::frontends::{self, Written};
use super::layout::{Counts, FIRST_NODE, Hop, Key, LEFT_OUT, UNRECORDED};
use super::maps::{self, HOPS, LAYOUT, REASONS, TRAFFIC};
use super::reason::{COUNTED, Reason};
use super::{attach, hops, target};
use crate::deadline::Deadline;
use crate::error::{Context, Error};
use crate::pins::{Pins, subfolders};
use crate::target::from_words;

/// What the attached program does, as read from the kernel by [`status`](super::status).
#[derive(Clone, Debug)]
pub struct Status {
    interfaces: Vec<(String, bool)>,
    has_lapsed: bool,
    frontends: BTreeMap<(SocketAddr, Protocol), Forwarded>,
    left: Vec<(Reason, u64)>,
    unrecorded: u64,
    left_out: u64,
}

/// A frontend that the program serves.
#[derive(Clone, Debug)]
pub struct Forwarded {
    key: Key,
    shares: Vec<(Option<IpAddr>, f64)>,
    unreachable: Vec<(Reason, u32)>,
    counts: Counts,
}

/// A count of IP packets, and of their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The packets.
    pub packets: u64,
    /// Their bytes, with the IP headers.
    pub bytes: u64,
}

impl Status {
    pub(super) fn read(pins: &Pins) -> Result<Option<Self>, Error> {
        let links = attach::attached(pins)?;
        let maps = subfolders(pins.folder(), LAYOUT)?.pop();
        let Some(maps) = maps.filter(|_| !links.is_empty()) else {
            return Ok(None);
        };
        let (hops, traffic) = (maps::open(&maps, HOPS)?, maps::open(&maps, TRAFFIC)?);
        let frontends = frontends::read(&maps)?.into_iter().map(|(key, written)| {
            let forwarded = Forwarded::read(&written, &hops, &traffic)?;
            Ok(((key.address(), key.protocol()), forwarded))
        });
        let frontends: Result<_, MapError> = frontends.collect();
        let reasons: PerCpuArray<_, u64> = maps::open(&maps, REASONS)?;
        let count = |number: u16| {
            let counts = reasons.get(&number.into(), 0);
            Ok(counts.doing(&maps::reading(REASONS))?.iter().sum())
        };
        let left = COUNTED.map(|(reason, number)| Ok((reason, count(number)?)));
        Ok(Some(Self {
            interfaces: links
                .into_iter()
                .map(|it| (it.name, it.is_native))
                .collect(),
            has_lapsed: Deadline::has_passed(&maps)?,
            frontends: frontends.doing(&maps::reading(TRAFFIC))?,
            left: left.into_iter().collect::<Result<_, Error>>()?,
            unrecorded: count(UNRECORDED)?,
            left_out: count(LEFT_OUT)?,
        }))
    }

    /// The interfaces that have the program, in order, each with whether it runs in the driver.
    pub fn interfaces(&self) -> impl ExactSizeIterator<Item = (&str, bool)> {
        self.interfaces.iter().map(|it| (it.0.as_str(), it.1))
    }

    /// Whether the [lease](nftsvc::Config::lease) has run out, so that nothing is forwarded.
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed
    }

    /// The frontends that the program has, in order.
    pub fn frontends(&self) -> impl ExactSizeIterator<Item = &Forwarded> {
        self.frontends.values()
    }

    /// The frontend at an address, if the program has it.
    pub fn frontend(&self, protocol: Protocol, address: SocketAddr) -> Option<&Forwarded> {
        self.frontends.get(&(address, protocol))
    }

    /// What has become of a route, if it [asks](Route::direct) for direct return.
    pub fn of(&self, route: &Route) -> Option<Result<&Forwarded, Reason>> {
        let key = target::key(route)?;
        Some(match self.frontend(key.protocol(), key.address()) {
            _ if self.has_lapsed => Err(Reason::Lapsed),
            None if target::obstacle(route).is_some() => Err(Reason::Feature),
            found => found.ok_or(Reason::MapFull),
        })
    }

    /// How many packets each reason has left to nftables.
    pub fn left_to_nftables(&self) -> impl Iterator<Item = (Reason, u64)> {
        self.left.iter().copied()
    }

    /// How many frontends do not [fit](super::Options::capacity).
    pub fn left_out(&self) -> usize {
        self.left_out as usize
    }

    /// How many packets found no room for their flow in the [table](super::Options::flows).
    pub fn unrecorded(&self) -> u64 {
        self.unrecorded
    }
}

impl Forwarded {
    fn read(
        written: &Written,
        hops: &Array<aya::maps::MapData, Hop>,
        traffic: &PerCpuArray<aya::maps::MapData, Counts>,
    ) -> Result<Self, MapError> {
        let mut buckets = BTreeMap::<_, u32>::new();
        for &node in written.pages.iter().flat_map(|it| it.1.iter()) {
            *(buckets.entry((node >= FIRST_NODE).then_some(node))).or_default() += 1;
        }
        let (all, mut shares) = (f64::from(buckets.values().sum::<u32>()), Vec::new());
        for (node, count) in buckets {
            let hop = node.map(|node| hops.get(&node.into(), 0)).transpose()?;
            shares.push((hop.map(|it| hops::via(&it).address), f64::from(count) / all));
        }
        shares.sort_by_key(|it| it.0);
        let unreachable = COUNTED.into_iter().filter_map(|(reason, number)| {
            let count = *written.frontend.unreachable.get(usize::from(number))?;
            (count > 0).then_some((reason, count))
        });
        let add = |a: [u64; 2], b: [u64; 2]| [a[0] + b[0], a[1] + b[1]];
        let add = |sum: Counts, it: &Counts| Counts {
            forwarded: add(sum.forwarded, it.forwarded),
            passed: add(sum.passed, it.passed),
        };
        Ok(Self {
            key: written.frontend.key,
            shares,
            unreachable: unreachable.collect(),
            counts: (traffic.get(&written.number, 0)?.iter()).fold(Counts::default(), add),
        })
    }

    /// Its address and port.
    pub fn address(&self) -> SocketAddr {
        self.key.address()
    }

    /// TCP or UDP.
    pub fn protocol(&self) -> Protocol {
        self.key.protocol()
    }

    /// The next hops in order, each with its share of the new flows. `None` is this node's nftables.
    pub fn shares(&self) -> impl Iterator<Item = (Option<IpAddr>, f64)> {
        self.shares.iter().copied()
    }

    /// How many of its endpoints the program cannot reach, for each reason that there is.
    pub fn unreachable(&self) -> impl Iterator<Item = (Reason, u32)> {
        self.unreachable.iter().copied()
    }

    /// What was handed to other nodes.
    pub fn forwarded(&self) -> Traffic {
        let [packets, bytes] = self.counts.forwarded;
        Traffic { packets, bytes }
    }

    /// What entered here and went to this node's nftables. What another node handed over is not counted again.
    pub fn passed(&self) -> Traffic {
        let [packets, bytes] = self.counts.passed;
        Traffic { packets, bytes }
    }
}

impl Key {
    pub(super) fn address(&self) -> SocketAddr {
        let ip = from_words(self.ip);
        let ip = if self.is_v4 == 0 {
            ip.into()
        } else {
            ip.to_canonical()
        };
        SocketAddr::new(ip, u16::from_be(self.port))
    }

    fn protocol(&self) -> Protocol {
        match self.protocol.into() {
            libc::IPPROTO_TCP => Protocol::Tcp,
            _ => Protocol::Udp,
        }
    }
}
