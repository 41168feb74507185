//! The dataplane's network namespace: its identity, and the addresses that are bound in it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use nftsvc::nftwire::Connection;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::error::{Context, Error};
use crate::layout::Ip;
use crate::rtnetlink::{enable, subscribe};
use crate::target::{is_routed, words};

/// How long a listing is trusted if the events of pods' namespaces cannot be heard.
const UNHEARD_FOR: Duration = Duration::from_secs(5);

/// The number by which programs know this thread's network namespace. It is never used again.
#[allow(unsafe_code)]
pub(crate) fn namespace_cookie() -> Result<u64, Error> {
    const SO_NETNS_COOKIE: i32 = 71;
    let action = "identify the network namespace";
    let socket = UnixDatagram::unbound().doing(action)?;
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: `value` points to `length` writable bytes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length) } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()).probing(action),
    }
}

/// Lists the addresses only after the kernel has told of a change, so a commit seldom pays for it.
pub(crate) struct BoundAddresses {
    connection: Connection,
    events: OwnedFd,
    is_due: bool,
    /// When a listing is due without an event.
    expiry: Option<Instant>,
}

impl BoundAddresses {
    /// With `pods`, a change of a pod's interfaces counts too.
    pub fn watch(pods: bool) -> Result<Self, Error> {
        let action = "watch the node's addresses";
        let links = if pods { libc::RTMGRP_LINK } else { 0 };
        let events = subscribe(libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR | links);
        let events = events.doing(action)?;
        // It needs CAP_NET_BROADCAST.
        let is_deaf = pods && enable(&events, libc::NETLINK_LISTEN_ALL_NSID).is_err();
        Ok(Self {
            connection: Connection::open().doing(action)?,
            events,
            is_due: true,
            expiry: is_deaf.then(Instant::now),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// The addresses, if they may have changed since the last call.
    pub fn changed(&mut self) -> Option<HashSet<Ip>> {
        let next_event = || rustix::net::recv(&self.events, &mut [0; 1], RecvFlags::empty());
        while let Ok(_) | Err(Errno::NOBUFS) = next_event() {
            self.is_due = true;
        }
        if let Some(expiry) = self.expiry.as_mut().filter(|it| **it <= Instant::now()) {
            (*expiry, self.is_due) = (Instant::now() + UNHEARD_FOR, true);
        }
        if !self.is_due {
            return None;
        }
        let listed = self.connection.local_addresses();
        let listed = listed.inspect_err(|error| tracing::warn!(%error)).ok()?;
        self.is_due = false;
        Some(listed.into_iter().filter(is_routed).map(words).collect())
    }
}
