//! What rules can change of a packet, and the branches that random numbers split its way into.

use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use indexmap::map::Entry;

use super::{Packet, Step};
use crate::model::{Name, TableId};
use crate::value::{CtStatus, Value};

/// Says that the source's translation is settled, even if that is to leave it alone.
pub const SNAT_DONE: CtStatus = CtStatus(128);
pub const DNAT_DONE: CtStatus = CtStatus(256);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tracking {
    NotYet,
    Untracked,
    New,
}

/// A packet and its connection. The remaining rules treat equal flows alike, so their branches can
/// be joined.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// `None` after a translation for which the kernel picks the address, such as masquerade. The
    /// same holds for the port.
    pub source: Option<IpAddr>,
    pub source_port: Option<u16>,
    pub destination: SocketAddr,
    pub mark: u32,
    pub tracking: Tracking,
    pub status: CtStatus,
    pub connection_mark: u32,
    pub changes: Vec<Change>,
}

/// A change that this packet has made to one key of a dynamic set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub table: TableId,
    pub set: Name,
    pub key: Value,
    pub present: bool,
    pub value: Option<Value>,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Branch {
    pub flow: Flow,
    pub odds: f64,
    pub trace: Vec<Arc<Step>>,
}

impl Branch {
    pub fn new(packet: &Packet) -> Self {
        let flow = Flow {
            source: Some(packet.source.ip()),
            source_port: Some(packet.source.port()),
            destination: packet.destination,
            mark: packet.mark,
            tracking: Tracking::NotYet,
            status: CtStatus::default(),
            connection_mark: 0,
            changes: Vec::new(),
        };
        Self {
            flow,
            odds: 1.0,
            trace: Vec::new(),
        }
    }
}

/// Joins the branches that have equal flows and go on alike. Otherwise each rule that draws a
/// random number would multiply the number of branches.
pub fn merge<T: Hash + Eq>(branches: Vec<(Branch, T)>) -> Vec<(Branch, T)> {
    if branches.len() < 2 {
        return branches;
    }
    let mut merged = IndexMap::<_, _, foldhash::fast::RandomState>::default();
    for (Branch { flow, odds, trace }, next) in branches {
        match merged.entry((flow, next)) {
            Entry::Vacant(entry) => drop(entry.insert((odds, odds, trace))),
            Entry::Occupied(entry) => {
                let (total, best, kept) = entry.into_mut();
                *total += odds;
                if odds > *best {
                    (*best, *kept) = (odds, trace);
                }
            }
        }
    }
    let split = |((flow, next), (odds, _, trace))| (Branch { flow, odds, trace }, next);
    merged.into_iter().map(split).collect()
}
