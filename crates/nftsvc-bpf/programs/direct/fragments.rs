//! Only a datagram's first fragment has ports. It leaves a note by which the others follow it.

use crate::direct::NODES;
use crate::kernel::*;
use crate::layout::{mix, mix_ip};
use crate::packet::Datagram;
use crate::{Choice, tick};

const NOTES: usize = 1 << 16;
const PATIENCE: u8 = 4;

map! {
    /// From the top: 30 bits of the datagram's hash, its node (10 bits), its frontend (16) and the time (8).
    FRAGMENTS: ARRAY<u32, u64>, NOTES, 0
}

#[inline(always)]
fn note_of<const V6: bool>(datagram: &Datagram) -> Option<(u64, *mut u64)> {
    // In IPv6 the protocol is no part of a datagram's identity.
    let protocol = if V6 { 256 } else { datagram.protocol as u64 };
    let addresses = mix_ip(mix_ip(0, &datagram.source), &datagram.destination);
    let hash = mix(mix(addresses, protocol << 32 | datagram.id as u64), 0);
    let note = FRAGMENTS.at(&(hash as u32 % NOTES as u32))?;
    Some((hash >> 34 | 1, note))
}

/// Without a choice, the datagram must not follow an earlier one that had its id.
#[inline(always)]
pub fn lead<const V6: bool>(datagram: &Datagram, choice: Option<Choice>) {
    let Some((tag, note)) = note_of::<V6>(datagram) else {
        return;
    };
    let word = match choice {
        Some(it) => tag << 34 | (it.node as u64) << 24 | (it.frontend as u64) << 8 | tick() & 255,
        // SAFETY: it is an element of an array.
        None if unsafe { note.read_volatile() } >> 34 == tag => 0,
        None => return,
    };
    // SAFETY: as above.
    unsafe { note.write_volatile(word) }
}

#[inline(always)]
pub fn follow<const V6: bool>(datagram: &Datagram) -> Option<Choice> {
    let (tag, note) = note_of::<V6>(datagram)?;
    // SAFETY: it is an element of an array.
    let word = unsafe { note.read_volatile() };
    let age = (tick() as u8).wrapping_add(1).wrapping_sub(word as u8);
    (word >> 34 == tag && age <= PATIENCE).then_some(Choice {
        frontend: (word >> 8) as u16 as u32,
        node: (word >> 24) as u16 % NODES as u16,
    })
}
