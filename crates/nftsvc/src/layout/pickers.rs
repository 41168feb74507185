//! The shared chains that choose a slot and translate to the endpoint in it.
//!
//! No count of endpoints is stored. A draw that lands on an empty slot falls through to the next
//! rule, so scaling a Service touches one element and no verdict.

use nftwire::prelude::*;
use nftwire::{ChainId, Expr};

use super::keys::{Lookup, chain_id};
use super::names::NAMES;
use super::view::View;
use crate::model::{Balancing, Destination, HASH_BUCKETS};
use crate::plan::{Choice, Pool};

/// The most endpoints that are served without an element in `dispatch`.
const LADDER: u32 = 8;
/// Over half of the slots are filled, so ten draws all miss for under 0.1% of the flows.
const DRAWS: usize = 10;
/// The same on every node. Zero would ask the kernel for a random one.
const HASH_SEED: u32 = 1;

pub(super) fn slot_count(pool: &Pool) -> usize {
    match &pool.choice {
        Choice::Hashing(hashing) => hashing.buckets.len(),
        _ => pool.endpoints.len(),
    }
}

/// One of those chains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Picker {
    node_port: bool,
    pub view: View,
    pub balancing: Balancing,
    slots: u32,
}

impl Picker {
    fn new(node_port: bool, view: View, balancing: Balancing, slots: u32) -> Self {
        Self {
            node_port,
            view,
            balancing,
            slots,
        }
    }

    /// The chain for small pools, which draws from 8 slots, then from 7, and so on down.
    pub fn ladder(node_port: bool, view: View) -> Self {
        Self::new(node_port, view, Balancing::Random, LADDER)
    }

    /// The chain that a pool needs besides the ladder.
    pub fn of(to: Destination, view: View, pool: &Pool) -> Option<Self> {
        let slots = u32::try_from(slot_count(pool)).ok()?;
        let balancing = match &pool.choice {
            Choice::Hashing(hashing) => hashing.by,
            Choice::Random if slots > LADDER => Balancing::Random,
            _ => return None,
        };
        let (node_port, slots) = (to.is_on_node(), slots.checked_next_power_of_two()?);
        Some(Self::new(node_port, view, balancing, slots))
    }

    pub fn id(self) -> ChainId {
        let name = match self.balancing {
            Balancing::Random => format!("pick-{}", self.slots),
            Balancing::FlowHash => "flow-hash".into(),
            Balancing::SourceHash => "source-hash".into(),
        };
        chain_id(self.node_port, &self.view.name(&name))
    }

    /// Undoes [`Self::id`], for all but the ladders.
    pub fn parse(name: &str) -> Option<Self> {
        let (balancing, slots) = match name.rsplit_once("pick-") {
            Some((_, slots)) => (Balancing::Random, slots.parse().ok()?),
            None if name.ends_with("flow-hash") => (Balancing::FlowHash, HASH_BUCKETS),
            None if name.ends_with("source-hash") => (Balancing::SourceHash, HASH_BUCKETS),
            None => return None,
        };
        let node_port = name.starts_with("nodeport-");
        let pickers = View::ALL.map(|view| Self::new(node_port, view, balancing, slots));
        let picker = pickers.into_iter().find(|it| it.id().name() == name);
        picker.filter(|_| slots > LADDER && slots.is_power_of_two())
    }

    pub fn chain(self, version: IpVersion) -> Chain {
        let flow = (version.saddr(), th::SPORT);
        let slots: Vec<Expr<u32>> = match self.balancing {
            // With n endpoints every hit is uniform, and the draw from n slots cannot miss.
            Balancing::Random if self.slots == LADDER => {
                (1..=LADDER).rev().map(numgen::random).collect()
            }
            Balancing::Random => {
                let draws = [self.slots; DRAWS].into_iter().chain([self.slots / 2]);
                draws.map(numgen::random).collect()
            }
            Balancing::FlowHash => vec![hash::jhash(flow, self.slots, HASH_SEED)],
            Balancing::SourceHash => vec![hash::jhash(version.saddr(), self.slots, HASH_SEED)],
        };
        self.chain_of(version, slots)
    }

    /// With a rule for each of these ways to name a slot.
    pub fn chain_of(self, version: IpVersion, slots: Vec<Expr<u32>>) -> Chain {
        let lookup = Lookup::both(version)[usize::from(self.node_port)];
        let mut chain = Chain::new(self.id().name());
        let backends = &NAMES.backends[self.view as usize];
        for slot in slots {
            let (address, protocol, port) = lookup.fields();
            chain.push(Rule::new().dnat((address, protocol, port, slot).map(backends)));
        }
        let ladder = Self::ladder(self.node_port, self.view);
        if self != ladder {
            // Reached only during a commit. Chains nest 16 deep, so sizes cannot lead to each other.
            chain.push(Rule::new().goto(&ladder.id()));
        }
        chain
    }
}
