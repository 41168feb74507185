//! Which node each endpoint is behind, and the map of those nodes.
//!
//! The table of flows names nodes by number, so a node keeps its number, also over restarts.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use aya::maps::{Array, MapData};
use foldhash::{HashMap, HashSet};
use nftsvc::IpNet;

use super::interfaces::Link;
use super::layout::*;
use super::maps::{self, HOPS};
use super::routing::{self, Via};
use crate::error::{Context, Error};
use crate::rtnetlink::Lister;
use crate::target::{from_words, words};

const PATIENCE: Duration = Duration::from_millis(250);

/// Where an endpoint's packets go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Reach {
    /// For new flows: the number of a node, or of a reason.
    pub now: u16,
    /// The last node that it had. That one keeps its flows while a route or a neighbour flaps.
    pub last: Option<u16>,
}

struct Way {
    via: Result<Via, u16>,
    last: Option<u16>,
}

#[derive(Default)]
struct Node {
    /// It has one as soon as its MAC address is known.
    number: Option<u16>,
    has_mac: bool,
    is_silent: bool,
    was_looked_up: bool,
}

pub(super) struct Hops {
    map: Array<MapData, Hop>,
    written: Vec<Hop>,
    lister: Lister,
    /// The interfaces by which frames can leave.
    exits: Vec<Link>,
    routers: Option<HashSet<IpAddr>>,
    ways: BTreeMap<IpAddr, Way>,
    nodes: HashMap<Via, Node>,
    /// How many endpoints there were after the last [`Self::keep_only`].
    kept: usize,
    lacks_numbers: bool,
    /// When we last heard of a node for the first time.
    last_new: Option<Instant>,
}

impl Hops {
    pub fn adopt(maps: &Path) -> Result<Self, Error> {
        let map: Array<_, Hop> = maps::open(maps, HOPS)?;
        let written: Result<Vec<_>, _> = map.iter().collect();
        let written = written.doing(&maps::reading(HOPS))?;
        let used = (0..).zip(&written).filter(|(_, hop)| hop.interface != 0);
        let node = |number| Node {
            number: Some(number),
            has_mac: true,
            ..Node::default()
        };
        Ok(Self {
            nodes: used.map(|(number, hop)| (via(hop), node(number))).collect(),
            map,
            written,
            lister: Lister::open().doing("read the routes")?,
            exits: Vec::new(),
            routers: None,
            ways: BTreeMap::new(),
            kept: 0,
            lacks_numbers: false,
            last_new: None,
        })
    }

    /// A frame that a native program sends to a generic one's interface, or that is too long for it, would
    /// be lost without a trace. A virtual interface gives a generic program merged packets of any length.
    pub fn set_interfaces(&mut self, all: &[Link]) {
        let takes = |exit: &Link, it: &Link| {
            let merges = it.is_virtual && !it.is_native;
            exit == it || !merges && exit.mtu >= it.mtu && exit.is_native >= it.is_native
        };
        let exits = (all.iter()).filter(|exit| all.iter().all(|it| takes(exit, it)));
        self.exits = exits.cloned().collect();
    }

    pub fn reach(&mut self, endpoint: IpAddr) -> Reach {
        let known = self.ways.get(&endpoint).map(|way| (way.via, way.last));
        let (via, last) = known.unwrap_or_else(|| (self.resolve(endpoint), None));
        let (now, node) = via.map_or_else(|reason| (reason, None), |via| self.number(via));
        let last = node.or(last);
        self.ways.insert(endpoint, Way { via, last });
        Reach { now, last }
    }

    fn resolve(&mut self, endpoint: IpAddr) -> Result<Via, u16> {
        let via = routing::route_to(&mut self.lister, endpoint)?;
        if !self.exits.iter().any(|it| it.index == via.interface) {
            let link = Link::at(&mut self.lister, via.interface).ok().flatten();
            let is_tunnel = link.is_some_and(|it| it.is_tunnel);
            return Err(if is_tunnel { TUNNEL } else { OTHER_INTERFACE });
        }
        if self.routers.is_none() {
            self.routers = routing::routers(&mut self.lister).ok();
        }
        let is_router = (self.routers.as_ref()).is_none_or(|all| all.contains(&via.address));
        if is_router && via.address != endpoint {
            return Err(ROUTER);
        }
        Ok(via)
    }

    /// What new flows get, and the node's number if it has one.
    fn number(&mut self, via: Via) -> (u16, Option<u16>) {
        if !self.nodes.contains_key(&via) {
            self.last_new = Some(Instant::now());
        }
        if !self.nodes.entry(via).or_default().was_looked_up {
            self.look_up(via, false);
        }
        let node = self.nodes.entry(via).or_default();
        let now = match node.number {
            _ if node.is_silent || !node.has_mac => UNKNOWN_NEIGHBOUR,
            number => number.unwrap_or(MAP_FULL),
        };
        (now, node.number)
    }

    /// Reads a node's neighbour entry, and says whether that changes where flows go. An entry that ages
    /// or fails is resolved again, which in time brings the next event.
    pub fn look_up(&mut self, via: Via, has_failed: bool) -> bool {
        let Some(mut node) = self.nodes.remove(&via) else {
            return false;
        };
        let before = (node.number, node.has_mac, node.is_silent);
        let neighbour = via.neighbour(&mut self.lister);
        if let libc::NUD_NONE | libc::NUD_STALE | libc::NUD_FAILED = neighbour.state {
            via.solicit(&mut self.lister);
        }
        node.was_looked_up = true;
        node.is_silent |= has_failed || neighbour.state == libc::NUD_FAILED;
        if let Some(mac) = neighbour.mac {
            (node.has_mac, node.is_silent) = (true, false);
            node.number = node.number.or_else(|| self.free_number(via));
            node.number = node.number.filter(|&number| self.write(number, via, mac));
            self.lacks_numbers |= node.number.is_none();
        }
        let has_changed = before != (node.number, node.has_mac, node.is_silent);
        self.nodes.insert(via, node);
        has_changed
    }

    /// The node's old number, else one that no flow can name, else that of a node which has gone.
    fn free_number(&self, wanted: Via) -> Option<u16> {
        let all = || (0..).zip(&self.written).skip(FIRST_NODE.into());
        let is_gone =
            |number, hop| (self.nodes.get(&via(hop))).is_none_or(|it| it.number != Some(number));
        let found = (all().find(|(_, hop)| via(hop) == wanted))
            .or_else(|| all().find(|(_, hop)| hop.interface == 0))
            .or_else(|| all().find(|&(number, hop)| is_gone(number, hop)));
        found.map(|(number, _)| number)
    }

    fn write(&mut self, number: u16, via: Via, mac: [u8; 6]) -> bool {
        let exit = self.exits.iter().find(|it| it.index == via.interface);
        let own = exit.map(|it| it.mac).unwrap_or_default();
        let mut hop = Hop {
            macs: [0; 12],
            interface: via.interface,
            address: words(via.address),
        };
        (hop.macs).copy_from_slice(&[&mac[..], &HANDED_OVER, &own[3..]].concat());
        let written = &mut self.written[usize::from(number)];
        if *written != hop && self.map.set(number.into(), hop, 0).is_ok() {
            *written = hop;
        }
        *written == hop
    }

    /// Asks again for the routes to the endpoints in `network`, or to all, and says whether any differs.
    pub fn reroute(&mut self, network: Option<IpNet>) -> bool {
        let endpoints: Vec<_> = match network {
            Some(it) => self.ways.range(it.network()..=it.broadcast()),
            None => self.ways.range(..),
        }
        .map(|(&endpoint, _)| endpoint)
        .collect();
        if network.is_none() {
            self.routers = None;
            (self.nodes.values_mut()).for_each(|node| node.was_looked_up = false);
        }
        let mut has_changed = network.is_none();
        for endpoint in endpoints {
            let via = self.resolve(endpoint);
            let way = self.ways.get_mut(&endpoint);
            has_changed |= way.is_some_and(|way| std::mem::replace(&mut way.via, via) != via);
        }
        has_changed
    }

    /// How much longer it is worth waiting for new nodes to tell their MAC addresses.
    pub fn patience(&self) -> Option<Duration> {
        let left = PATIENCE.checked_sub(self.last_new?.elapsed())?;
        let is_awaited = |node: &Node| !node.has_mac && !node.is_silent;
        self.nodes.values().any(is_awaited).then_some(left)
    }

    /// Whether [`Self::keep_only`] is worth its time, which is in proportion to all endpoints.
    pub fn is_cluttered(&self) -> bool {
        self.ways.len() > 2 * self.kept || self.lacks_numbers
    }

    /// Forgets other endpoints and their nodes, and says whether a node that had no number may now get one.
    pub fn keep_only(&mut self, endpoints: HashSet<IpAddr>) -> bool {
        self.ways.retain(|endpoint, _| endpoints.contains(endpoint));
        self.kept = self.ways.len();
        let vias = HashSet::from_iter(self.ways.values().filter_map(|way| way.via.ok()));
        let lasts = HashSet::from_iter(self.ways.values().filter_map(|way| way.last));
        let had = self.nodes.len();
        (self.nodes).retain(|via, node| {
            vias.contains(via) || node.number.is_some_and(|it| lasts.contains(&it))
        });
        let has_room = self.lacks_numbers && self.nodes.len() < had;
        if has_room {
            self.lacks_numbers = false;
            (self.nodes.values_mut()).for_each(|node| node.was_looked_up &= node.number.is_some());
        }
        has_room
    }
}

pub(super) fn via(hop: &Hop) -> Via {
    Via {
        interface: hop.interface,
        address: from_words(hop.address).to_canonical(),
    }
}
