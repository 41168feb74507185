//! Netlink itself: messages, attributes and sockets. Nothing here knows of nftables.

mod read;
mod socket;
mod write;

pub(crate) use read::{Attributes, Message, Refusal, messages};
pub(crate) use socket::{Namespace, Protocol, Socket};
pub(crate) use write::{NESTED, Writer};

pub(crate) const HEADER_LEN: usize = 16;

/// Message flags. Those from 0x100 up mean one thing in a query and another in a change.
pub(crate) mod flag {
    pub const REQUEST: u16 = 0x1;
    pub const ACK: u16 = 0x4;
    pub const ECHO: u16 = 0x8;
    pub const DUMP_INTERRUPTED: u16 = 0x10;
    pub const DUMP: u16 = 0x300;
    pub const REPLACE: u16 = 0x100;
    pub const EXCLUSIVE: u16 = 0x200;
    pub const CREATE: u16 = 0x400;
    pub const APPEND: u16 = 0x800;
}
