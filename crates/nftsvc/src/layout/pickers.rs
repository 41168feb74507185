//! The shared chains that choose a slot and translate to the endpoint in it.
//!
//! No count of endpoints is stored. A draw that lands on an empty slot falls through to the next
//! rule, so scaling a Service touches one element. Plain sets lead here, and no verdict, since each
//! new one makes the kernel validate the whole table.

use std::net::IpAddr;
use std::sync::LazyLock;

use nftwire::prelude::*;
use nftwire::{ChainId, Expr, MapId};

use super::address_map::AddressMap;
use super::keys::{Lookup, add_chain, declared};
use super::names::Key;
use super::shape::{Optional, Shape};
use super::tier::{Piece, Tier};
use super::view::View;
use crate::model::{Balancing, HASH_BUCKETS};
use crate::plan::{Choice, Pool};

/// The most slots that are served without an element in `pickers`.
const LADDER: u32 = 8;
/// Over half of the slots are filled, so ten draws all miss for under 0.1% of the flows.
const DRAWS: usize = 10;
/// The same on every node. Zero would ask the kernel for a random one.
const HASH_SEED: u32 = 1;
const BALANCINGS: [(Balancing, &str); 3] = [
    (Balancing::Random, "pick"),
    (Balancing::FlowHash, "flow-hash"),
    (Balancing::SourceHash, "source-hash"),
];

pub(super) fn slot_count(pool: &Pool) -> usize {
    match (&pool.choice, pool.weights()) {
        (Choice::Hashing(hashing), _) => hashing.buckets.len(),
        (_, Some(weights)) => weights.iter().sum::<u32>() as usize,
        _ => pool.endpoints.len(),
    }
}

/// The ladder takes 4.5 draws to find a single endpoint, and most cluster IPs have one. So this map has
/// it a second time, for one lookup. It is always there, since a new rule is slow to commit.
static SOLE: LazyLock<MapId<Key, (IpAddr, u16)>> = LazyLock::new(|| MapId::new("sole-endpoints"));

fn has_sole(lookup: Lookup, view: View) -> bool {
    (lookup.tier, lookup.on_node, view) == (Tier::Port, false, View::ClusterIp)
}

pub(super) fn declare_sole(table: &mut Table, version: IpVersion) {
    let map = Map::new(SOLE.name(), declared(version), (version.daddr(), th::DPORT));
    table.add_map(map.comment("A short cut for cluster IPs with one endpoint"));
}

pub(super) fn put_sole(table: &mut Table, piece: Piece, view: View, pool: &Pool) {
    if pool.endpoints.len() == 1 && pool.choice == Choice::Random && has_sole(piece.lookup(), view)
    {
        table[&*SOLE].insert(piece.key, (pool.endpoints[0].ip, pool.endpoints[0].port));
    }
}

/// How a slot is drawn, and from how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Draw(pub Balancing, pub u32);

impl Draw {
    /// For small pools: from 8 slots, then from 7, and so on down.
    pub const LADDER: Self = Self(Balancing::Random, LADDER);
    /// Stands in `pickers` for every frontend that the ladder alone does not serve, so that the others
    /// are spared all further lookups.
    pub const ANY: Self = Self(Balancing::Random, 0);

    /// What a pool needs besides the ladder.
    pub fn of(pool: &Pool) -> Option<Self> {
        let slots = u32::try_from(slot_count(pool)).ok()?;
        let balancing = match &pool.choice {
            Choice::Hashing(hashing) => hashing.by,
            _ if slots > LADDER => Balancing::Random,
            _ => return None,
        };
        Some(Self(balancing, slots.checked_next_power_of_two()?))
    }

    /// Its number in `pickers`. In decimal: whose pool it is, the balancing, and six digits of slots.
    pub fn code(self, view: View) -> u32 {
        u32::from(view == View::Outside) * 10_000_000 + self.0 as u32 * 1_000_000 + self.1
    }
}

/// One of those chains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Picker {
    pub lookup: Lookup,
    pub view: View,
    pub draw: Draw,
}

impl Picker {
    pub fn new(lookup: Lookup, view: View, draw: Draw) -> Self {
        Self { lookup, view, draw }
    }

    pub fn id(self) -> ChainId {
        let (Draw(balancing, slots), name) = (self.draw, BALANCINGS[self.draw.0 as usize].1);
        let name = match balancing != Balancing::Random && slots == HASH_BUCKETS {
            true => name.into(),
            false => format!("{name}-{slots}"),
        };
        self.lookup.chain(&self.view.name(&name))
    }

    /// Undoes [`Self::id`], for all but the ladders.
    pub fn parse(name: &str, version: IpVersion) -> Option<Self> {
        let (balancing, slots) = BALANCINGS.into_iter().find_map(|(balancing, word)| {
            let slots = match name.rsplit_once(word)?.1 {
                "" if balancing != Balancing::Random => HASH_BUCKETS,
                slots => slots.strip_prefix('-')?.parse().ok()?,
            };
            Some((balancing, slots))
        })?;
        let views = |lookup| View::ALL.map(|view| Self::new(lookup, view, Draw(balancing, slots)));
        let mut all = Lookup::all(version).flat_map(views);
        let picker = all.find(|it| it.id().name() == name);
        picker.filter(|_| slots > LADDER && slots.is_power_of_two())
    }

    pub fn chain(self) -> Chain {
        let (version, Draw(balancing, slots)) = (self.lookup.version, self.draw);
        self.chain_of(match balancing {
            // With n endpoints every hit is uniform, and the draw from n slots cannot miss.
            Balancing::Random if slots == LADDER => {
                (1..=LADDER).rev().map(numgen::random).collect()
            }
            Balancing::Random => {
                let draws = [slots; DRAWS].into_iter().chain([slots / 2]);
                draws.map(numgen::random).collect()
            }
            Balancing::FlowHash => {
                vec![hash::jhash((version.saddr(), th::SPORT), slots, HASH_SEED)]
            }
            Balancing::SourceHash => vec![hash::jhash(version.saddr(), slots, HASH_SEED)],
        })
    }

    /// With a rule for each of these ways to name a slot.
    pub fn chain_of(self, slots: Vec<Expr<u32>>) -> Chain {
        let mut chain = Chain::new(self.id().name());
        let (lookup, view) = (self.lookup, self.view);
        for slot in slots {
            chain.push(if lookup.tier.keeps_port() {
                Rule::new().dnat(AddressMap::backends(lookup, view).of(lookup.fields(), slot))
            } else {
                let (address, protocol, port) = lookup.fields();
                let key = (address, protocol, port, slot);
                Rule::new().dnat(key.map(&lookup.tier.sets().backends[view as usize]))
            });
        }
        if self.draw != Draw::LADDER {
            // Reached only during a commit. Chains nest 16 deep, so sizes cannot lead to each other.
            let ladder = Self::new(self.lookup, self.view, Draw::LADDER);
            chain.push(Rule::new().goto(&ladder.id()));
        }
        chain
    }
}

/// The chain in which the packets of a view arrive once their masquerade is settled.
pub(super) fn entry(lookup: Lookup, view: View) -> ChainId {
    lookup.chain(&view.name("pick"))
}

/// Adds that chain and those that it leads to. The rules `on_miss` get a packet that finds no endpoint.
pub(super) fn add_chains(
    table: &mut Table,
    lookup: Lookup,
    view: View,
    shape: &Shape,
    on_miss: Vec<Rule>,
) {
    let sets = lookup.tier.sets();
    let key = |draw: Draw| {
        let (address, protocol, port) = lookup.fields();
        // Unlike `numgen::constant`, a draw from one number has no counter for processors to share.
        (
            address,
            protocol,
            port,
            numgen::random_from(draw.code(view), 1),
        )
    };
    let mut ladder = Picker::new(lookup, view, Draw::LADDER).chain();
    ladder.rules_mut().extend(on_miss);
    let ladder = table.add_chain(ladder);

    // The affinity chain returns if the set of clients is full, and a picker then serves them.
    let sticky = Rule::new().vmap(lookup.fields(), &sets.dispatch[view as usize]);
    let mut rules = Vec::from_iter(
        shape
            .has(Optional::Affinity(lookup, view))
            .then_some(sticky),
    );
    for picker in shape
        .pickers()
        .filter(|it| (it.lookup, it.view) == (lookup, view))
    {
        let chain = table.add_chain(picker.chain());
        rules.push(
            Rule::new()
                .when(key(picker.draw).in_set(&sets.pickers))
                .goto(&chain),
        );
    }
    if rules.len() > 1 {
        let is_plain = key(Draw::ANY).not_in_set(&sets.pickers);
        rules.insert(0, Rule::new().when(is_plain).goto(&ladder));
    }
    if has_sole(lookup, view) {
        rules.insert(0, Rule::new().dnat(lookup.fields().map(&SOLE)));
    }
    rules.push(Rule::new().goto(&ladder));
    add_chain(table, entry(lookup, view), rules);
}
