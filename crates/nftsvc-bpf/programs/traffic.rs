//! For the benchmark and the tests: a source and a sink of raw frames, which cost no socket buffer.

#![no_std]
#![feature(asm_experimental_arch)]
#![allow(dead_code)]

#[path = "direct/frame.rs"]
mod frame;
mod kernel;
#[path = "../src/layout.rs"]
mod layout;

use frame::{Context, Rest, redirect};
use kernel::{ARRAY, Map, map};

const DROP: u32 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct State {
    /// An IPv4 datagram of UDP without a checksum, whose id is 0 and whose source ends in two zeros.
    frame: [u64; 8],
    interface: u64,
    /// The bits of `sent` that tell flows apart.
    mask: u64,
    sent: u64,
}

map! { STATE: ARRAY<u32, State>, 1, 0 }

/// Overwrites its frame with that of the next flow, and sends it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "xdp")]
extern "C" fn source(context: &Context) -> u32 {
    send(Rest::of(context)).unwrap_or(DROP)
}

#[inline(always)]
fn send(frame: Rest) -> Option<u32> {
    let state = STATE.at(&0)?;
    for (index, word) in state.frame.iter().enumerate() {
        frame.skip(8 * index).header::<8>()?.set::<0, _>(*word);
    }
    let (headers, flow) = (frame.header::<36>()?, state.sent & state.mask);
    // The id makes up for the source, so that the checksum stays right.
    headers.set::<18, _>(!(flow >> 15) as u16);
    headers.set::<28, _>((flow >> 15) as u16);
    headers.set::<34, _>((flow as u16 | 1 << 15).to_be());
    state.sent += 1;
    Some(redirect(state.interface as u32))
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "xdp")]
extern "C" fn sink(_: &Context) -> u32 {
    DROP
}
