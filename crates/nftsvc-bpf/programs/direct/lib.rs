//! The XDP program of direct return. `../build` compiles it into `direct.o`, which the crate embeds.
//!
//! It never drops a frame, and changes nothing but the MAC addresses of one that it forwards. Nothing is
//! linked in, so every function must be inlined and none may panic.

#![no_std]
#![feature(asm_experimental_arch)]

#[allow(dead_code)]
#[path = "../../src/direct/layout.rs"]
mod direct;
mod flows;
mod fragments;
mod frame;
#[allow(dead_code)]
#[path = "../kernel.rs"]
mod kernel;
#[allow(dead_code)]
#[path = "../../src/layout.rs"]
mod layout;
mod packet;

use direct::*;
use flows::{CLOSING, Found, NEW, Place, Record};
use frame::{Context, Header, PASS, Rest, SEND_BACK, redirect, require};
use kernel::{ALLOCATE_ON_USE, ARRAY, HASH, Map, TRIE, helper, map};
use layout::Ip;
use packet::{Datagram, Part, Signal, TCP, is_same};

const PER_CPU_ARRAY: usize = 6;
/// It has the kernel align the elements to a page, and so to cache lines.
const MAPPABLE: usize = 1 << 10;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 18] = *b"MIT OR Apache-2.0\0";

#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata")]
static SETTINGS: Settings = Settings {
    interface: 0,
    places: 0,
    mac: [0; 8],
};

#[inline(always)]
fn setting<T>(field: *const T) -> T {
    // SAFETY: it is part of a static. The read is volatile because the loader sets the value.
    unsafe { field.read_volatile() }
}

#[repr(C)]
pub struct Prefix {
    length: u32,
    source: Source,
}

// The loader sets the sizes that are 1 here, but for the deadline's.
map! {
    /// Each frontend's number. An element is never replaced, as a lookup could miss it meanwhile.
    NUMBERS: HASH<Key, u32>, 1, 0
}
map! { FRONTENDS: ARRAY<u32, Frontend>, 1, 0 }
map! { BUCKETS: ARRAY<u32, Page>, 1, 0 }
map! { SOURCES: TRIE<Prefix, u8>, 1, ALLOCATE_ON_USE }
map! { HOPS: ARRAY<u32, Hop>, NODES, 0 }
map! { FLOWS: ARRAY<u32, Place>, 1, MAPPABLE }
map! { TRAFFIC: PER_CPU_ARRAY<u32, Counts>, 1, 0 }
map! { REASONS: PER_CPU_ARRAY<u32, u64>, COUNTERS, 0 }
map! {
    /// When the frontends stop being trusted, or 0 for never.
    DEADLINE: ARRAY<u32, u64>, 1, 0
}

#[derive(Clone, Copy)]
struct Choice {
    frontend: u32,
    node: u16,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "xdp")]
extern "C" fn nftsvc_direct(context: &Context) -> u32 {
    receive(Rest::of(context)).unwrap_or(PASS)
}

#[inline(always)]
fn receive(frame: Rest) -> Option<u32> {
    const IPV4: u16 = 0x0800_u16.to_be();
    const IPV6: u16 = 0x86dd_u16.to_be();
    const MARK: u64 = u64::from_le_bytes([
        HANDED_OVER[0],
        HANDED_OVER[1],
        HANDED_OVER[2],
        0,
        0,
        0,
        0,
        0,
    ]);

    let ethernet = frame.header::<14>()?;
    // A switch floods frames to every node while it does not know their destination.
    let own = setting((&raw const SETTINGS.mac).cast::<u64>());
    require(ethernet.get::<0, u64>() << 16 == own << 16)?;
    require(ethernet.get::<6, u64>() << 40 != MARK << 40)?;
    match ethernet.get::<12, u16>() {
        IPV4 => serve::<false>(ethernet, frame.skip(14)),
        IPV6 => serve::<true>(ethernet, frame.skip(14)),
        _ => None,
    }
}

#[inline(always)]
fn serve<const V6: bool>(ethernet: Header<14>, packet: Rest) -> Option<u32> {
    let datagram = Datagram::read::<V6>(packet)?;
    require(datagram.length <= packet.len())?;
    let choice = if datagram.part == Part::Later {
        let choice = fragments::follow::<V6>(&datagram).or_else(|| leave(STRAY_FRAGMENT))?;
        let frontend = FRONTENDS.at(&choice.frontend)?;
        require(is_same(&frontend.key.ip, &datagram.destination))?;
        admit(choice.frontend, frontend, &datagram.source, now())?;
        choice
    } else {
        let choice = choose::<V6>(&datagram);
        if datagram.part == Part::First {
            fragments::lead::<V6>(&datagram, choice);
        }
        choice?
    };

    let counts = TRAFFIC.at(&choice.frontend)?;
    let verdict = hand_over(ethernet, choice.node);
    let [packets, bytes] = match verdict {
        Some(_) => &mut counts.forwarded,
        None => &mut counts.passed,
    };
    *packets += 1;
    *bytes += datagram.length as u64;
    verdict
}

#[inline(always)]
fn choose<const V6: bool>(datagram: &Datagram) -> Option<Choice> {
    let flow = datagram.flow::<V6>()?;
    let number = NUMBERS.get(&flow.to)?;
    let (source_hash, hash) = hashes(&flow.client, flow.port, &flow.to);
    let places = setting(&raw const SETTINGS.places) as u64;
    let place = FLOWS.at(&(((hash as u32 as u64 * places) >> 32) as u32))?;
    let frontend = FRONTENDS.at(&number)?;
    let key = &frontend.key;
    require(is_same(&key.ip, &flow.to.ip) && key.port == flow.to.port)?;
    require(key.protocol == flow.to.protocol)?;
    let now = now();
    admit(number, frontend, &flow.client, now)?;

    let (tag, tick) = (flows::tag(hash, flow.to.protocol == TCP), now >> 30);
    let found = place.find(tag);
    if let Found::Record(way, record) = found
        && is_binding(record, flow.signal, frontend, tick)
    {
        let probation = match flow.signal {
            Signal::None => record.probation().saturating_sub(1),
            Signal::Closes => CLOSING,
            Signal::Opens | Signal::Error => record.probation(),
        };
        let (frontend, node) = (number, record.node());
        let renewed = Record::new(tag, tick, probation, node);
        if renewed != record && flow.signal != Signal::Error {
            place.set(way, renewed);
        }
        return Some(Choice { frontend, node });
    }

    let bucket = bucket([hash, source_hash][(frontend.by_source != 0) as usize]);
    let page = BUCKETS.at(&(frontend.pages[bucket / PAGE % PAGES_OF_FRONTEND] as u32))?;
    let node = page[bucket % PAGE] % NODES as u16;
    // The page may just have gone to another frontend.
    require(node < FIRST_NODE || frontend.keeping.has(node))?;
    if flow.signal != Signal::Error {
        let way = match found {
            Found::Record(way, _) | Found::Room(way) => Some(way),
            Found::Nothing => place.victim(tag, tick).or_else(|| leave(UNRECORDED)),
        };
        let is_closing = flow.signal == Signal::Closes;
        if let Some(way) = way {
            let probation = if is_closing { CLOSING } else { NEW };
            place.set(way, Record::new(tag, tick, probation, node));
        }
    }
    let frontend = number;
    Some(Choice { frontend, node })
}

/// A flow stays while its node has any endpoint: that node chose one, and we do not know which.
#[inline(always)]
fn is_binding(record: Record, signal: Signal, frontend: &Frontend, tick: u64) -> bool {
    match signal {
        // A repeated SYN must go where the first went. A new connection on an old port need not.
        Signal::Opens => record.probation() <= NEW && frontend.taking.has(record.node()),
        _ => frontend.keeping.has(record.node()) && !record.has_ended(tick),
    }
}

#[inline(always)]
fn admit(number: u32, frontend: &Frontend, client: &Ip, now: u64) -> Option<()> {
    let deadline = DEADLINE.get(&0)?;
    if deadline != 0 && now >= deadline {
        return leave(LAPSED);
    }
    if frontend.has_ranges != 0 {
        let prefix = Prefix {
            length: 8 * size_of::<Source>() as u32,
            source: Source {
                frontend: number,
                ip: *client,
            },
        };
        SOURCES.get(&prefix).or_else(|| leave(SOURCE_RANGE))?;
    }
    Some(())
}

#[inline(always)]
fn hand_over(ethernet: Header<14>, node: u16) -> Option<u32> {
    require(node != HERE)?;
    if node < FIRST_NODE {
        return leave(node);
    }
    let hop = HOPS.at(&(node as u32))?;
    // SAFETY: an element of an array is aligned to 8 bytes, and has these 12.
    let (first, last) = unsafe {
        let macs = (&raw const hop.macs).cast::<u64>();
        (macs.read_volatile(), macs.add(1).cast::<u32>().read())
    };
    // A node would have served the packet. What gives it to us is a router, and would do so again.
    if first << 16 == ethernet.get::<6, u64>() << 16 {
        return leave(ROUTER);
    }
    ethernet.set::<0, _>(first);
    ethernet.set::<8, _>(last);
    if hop.interface == setting(&raw const SETTINGS.interface) {
        Some(SEND_BACK)
    } else {
        Some(redirect(hop.interface))
    }
}

/// Counts a reason.
#[inline(always)]
fn leave<T>(reason: u16) -> Option<T> {
    *REASONS.at(&(reason as u32))? += 1;
    None
}

/// Nanoseconds of `CLOCK_MONOTONIC`, as of the last timer interrupt, which is much quicker to read.
#[inline(always)]
fn now() -> u64 {
    helper!(160, fn() -> u64)
}

#[inline(always)]
fn tick() -> u64 {
    now() >> 30
}
