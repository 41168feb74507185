//! The table that remembers each flow's node.
//!
//! A record is one word, so processors share the table without a lock. Where two write at once, the
//! flow that loses is recorded by its next packet. Nothing is ever deleted, only replaced.

use crate::direct::{NODES, WAYS};
use crate::frame::opaque;

/// In the clock's ticks of 2^30 ns.
const UDP_FORGOTTEN: u64 = 112;
const TCP_IDLE: u64 = 839;
const TCP_FORGOTTEN: u64 = 10_059;

/// How many more packets a flow must send before its record is safe from replacement. A connection that
/// closes sends a few more; one that is only half closed goes on.
pub const NEW: u64 = 1;
pub const CLOSING: u64 = 7;

const CLOCK: u64 = (1 << 20) - 1;

/// From the top: a 1, 29 bits of the flow's hash, whether it is TCP, the time of its last packet (20
/// bits), its probation (3) and its node (10).
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Record(u64);

#[inline(always)]
pub fn tag(hash: u64, is_tcp: bool) -> u64 {
    1 << 30 | hash >> 35 << 1 | is_tcp as u64
}

impl Record {
    #[inline(always)]
    pub fn new(tag: u64, tick: u64, probation: u64, node: u16) -> Self {
        Self(tag << 33 | (tick & CLOCK) << 13 | probation << 10 | node as u64)
    }

    #[inline(always)]
    pub fn node(self) -> u16 {
        self.0 as u16 % NODES as u16
    }

    #[inline(always)]
    pub fn probation(self) -> u64 {
        self.0 >> 10 & 7
    }

    /// Another processor's clock may be a tick ahead.
    #[inline(always)]
    fn age(self, tick: u64) -> u64 {
        (tick + 1).wrapping_sub(self.0 >> 13) & CLOCK
    }

    #[inline(always)]
    fn is_tcp(self) -> bool {
        self.0 >> 33 & 1 != 0
    }

    /// A UDP flow ends only by silence.
    #[inline(always)]
    pub fn has_ended(self, tick: u64) -> bool {
        !self.is_tcp() && self.age(tick) > UDP_FORGOTTEN
    }

    #[inline(always)]
    fn is_spare(self, tick: u64) -> bool {
        self.probation() != 0 || self.has_ended(tick) || self.age(tick) > TCP_FORGOTTEN
    }
}

/// The records of the flows whose hashes lead here. Each flow begins to look at a way of its own, and mostly
/// finds its record there. That also keeps a flood from replacing only the newest.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place([Record; WAYS]);

pub enum Found {
    Record(usize, Record),
    Room(usize),
    Nothing,
}

impl Place {
    #[inline(always)]
    fn get(&self, way: usize) -> Record {
        // SAFETY: a reference is valid.
        unsafe { (&raw const self.0[way % WAYS]).read_volatile() }
    }

    #[inline(always)]
    pub fn set(&mut self, way: usize, record: Record) {
        // SAFETY: a reference is valid.
        unsafe { (&raw mut self.0[opaque(way) % WAYS]).write_volatile(record) }
    }

    #[inline(always)]
    pub fn find(&self, tag: u64) -> Found {
        for step in 0..WAYS {
            let way = step + (tag >> 1) as usize;
            let record = self.get(way);
            if record.0 >> 33 == tag {
                return Found::Record(way, record);
            } else if record.0 == 0 {
                return Found::Room(way);
            }
        }
        Found::Nothing
    }

    /// The record that a new flow may replace: never that of an active one.
    #[inline(always)]
    pub fn victim(&self, tag: u64, tick: u64) -> Option<usize> {
        let mut idle = None;
        for step in 0..WAYS {
            let way = step + (tag >> 1) as usize;
            let record = self.get(way);
            if record.is_spare(tick) {
                return Some(way);
            } else if record.age(tick) > TCP_IDLE {
                idle = Some(way);
            }
        }
        idle
    }
}
