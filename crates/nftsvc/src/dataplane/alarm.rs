//! The descriptor that an embedder polls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

/// Readable while events wait. Our own calls read those too, so it can also be set by hand, for a
/// repair that a call has heard of and not made.
#[derive(Debug)]
pub(super) struct Alarm {
    pub both: OwnedFd,
    by_hand: OwnedFd,
    is_set: bool,
}

impl Alarm {
    pub fn new(events: BorrowedFd<'_>) -> io::Result<Self> {
        let both = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let by_hand = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        for source in [events, by_hand.as_fd()] {
            epoll::add(&both, source, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self {
            both,
            by_hand,
            is_set: false,
        })
    }

    /// Setting it again wakes an edge-triggered poll again.
    pub fn set(&mut self, on: bool) {
        // These fail only for a counter that is empty or about to overflow.
        if std::mem::replace(&mut self.is_set, on) {
            _ = rustix::io::read(&self.by_hand, &mut [0; 8]);
        }
        if on {
            _ = rustix::io::write(&self.by_hand, &1u64.to_ne_bytes());
        }
    }
}
