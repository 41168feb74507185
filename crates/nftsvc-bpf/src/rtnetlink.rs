//! Netlink requests and events, and lists of interfaces and addresses, also of other namespaces. That needs only
//! `CAP_NET_ADMIN`, where entering one would need `CAP_SYS_ADMIN` and a file that names it.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::layout::InterfaceName;

const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_TARGET_NETNSID: u16 = 46;
const IFA_TARGET_NETNSID: u16 = 10;
const MESSAGE_HEADER: usize = size_of::<libc::nlmsghdr>();

/// The number that our namespace has given to another.
pub(crate) type Peer = [u8; 4];

pub(crate) struct Interface {
    pub name: InterfaceName,
    /// It is up, and is not loopback.
    pub leads_out: bool,
    /// Where its other end is.
    pub peer: Option<Peer>,
}

pub(crate) struct Lister {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Lister {
    pub fn open() -> io::Result<Self> {
        Self::of_protocol(None)
    }

    pub fn of_protocol(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = rustix::net::socket_with(family, SocketType::RAW, flags, protocol)?;
        // Otherwise the kernel ignores the namespace in a request for addresses.
        enable(&socket, libc::NETLINK_GET_STRICT_CHK)?;
        let buffer = vec![0; 64 << 10];
        Ok(Self { socket, buffer })
    }

    /// Those of `peer`, or else our own.
    pub fn interfaces(&mut self, peer: Option<Peer>) -> io::Result<Vec<Interface>> {
        const HEADER: usize = size_of::<libc::ifinfomsg>();
        let target = peer.map(|peer| (IFLA_TARGET_NETNSID, peer));
        self.dump::<HEADER, _>(libc::RTM_GETLINK, target, |header, attributes| {
            let flags = i32::from_ne_bytes(header.as_chunks().0[2]);
            let (given, mut name) = (find(attributes, libc::IFLA_IFNAME)?, [0; 16]);
            name.get_mut(..given.len())?.copy_from_slice(given);
            Some(Interface {
                name,
                leads_out: flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP,
                peer: find(attributes, IFLA_LINK_NETNSID).and_then(|id| id.try_into().ok()),
            })
        })
    }

    pub fn addresses(&mut self, peer: Peer) -> io::Result<Vec<IpAddr>> {
        const HEADER: usize = size_of::<libc::ifaddrmsg>();
        let target = Some((IFA_TARGET_NETNSID, peer));
        self.dump::<HEADER, _>(libc::RTM_GETADDR, target, |_, attributes| {
            ip(find(attributes, libc::IFA_LOCAL).or(find(attributes, libc::IFA_ADDRESS))?)
        })
    }

    /// Sends a request, and parses each message of the answer.
    pub fn ask<const HEADER: usize, T>(
        &mut self,
        (kind, flags): (u16, i32),
        header: [u8; HEADER],
        attributes: &[(u16, &[u8])],
        parse: impl Fn(&[u8; HEADER], &[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut request = [&[0; MESSAGE_HEADER][..], &header].concat();
        for (kind, value) in attributes {
            let length = 4 + value.len() as u16;
            request.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), *value].concat());
            request.resize(request.len().next_multiple_of(4), 0);
        }
        let (length, flags) = (request.len() as u32, libc::NLM_F_REQUEST | flags);
        request[..4].copy_from_slice(&length.to_ne_bytes());
        request[4..6].copy_from_slice(&kind.to_ne_bytes());
        request[6..8].copy_from_slice(&(flags as u16).to_ne_bytes());
        rustix::net::send(&self.socket, &request, SendFlags::empty())?;

        let mut found = Vec::new();
        loop {
            let (length, _) =
                rustix::net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty())?;
            for message in messages(&self.buffer[..length]) {
                let (kind, body) = message.ok_or(io::ErrorKind::InvalidData)?;
                if let libc::NLMSG_DONE | libc::NLMSG_ERROR = kind.into() {
                    return match body.first_chunk().map(|&code| i32::from_ne_bytes(code)) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
                        _ => Ok(found),
                    };
                }
                let parts = body.split_first_chunk();
                found.extend(parts.and_then(|(header, attributes)| parse(header, attributes)));
            }
        }
    }

    fn dump<const HEADER: usize, T>(
        &mut self,
        kind: u16,
        target: Option<(u16, Peer)>,
        parse: impl Fn(&[u8; HEADER], &[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let target = target.as_ref().map(|(kind, peer)| (*kind, &peer[..]));
        let request = (kind, libc::NLM_F_DUMP);
        self.ask(request, [0; HEADER], target.as_slice(), parse)
    }
}

/// A socket that hears the events of these groups, and never blocks.
pub(crate) fn subscribe(groups: i32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let events = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    rustix::net::bind(&events, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(events)
}

/// The kind and the body of each, or `None` for one that is cut short.
pub(crate) fn messages(mut rest: &[u8]) -> impl Iterator<Item = Option<(u16, &[u8])>> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, e, f] = rest.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = rest.get(MESSAGE_HEADER..length);
        rest = (body.and(rest.get(length.next_multiple_of(4)..))).unwrap_or_default();
        Some(body.map(|body| (u16::from_ne_bytes([e, f]), body)))
    })
}

/// The type and the payload of each attribute. A route's several next hops have this form too.
pub(crate) fn parts(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let payload = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        let kind = u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16;
        Some((kind, payload))
    })
}

pub(crate) fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    parts(attributes).find_map(|it| (it.0 == kind).then_some(it.1))
}

pub(crate) fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

pub(crate) fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Turns on an option of a netlink socket.
#[allow(unsafe_code)]
pub(crate) fn enable(socket: &OwnedFd, option: i32) -> io::Result<()> {
    let (fd, on) = (socket.as_raw_fd(), 1_i32);
    // SAFETY: the value is an integer of four bytes.
    match unsafe { libc::setsockopt(fd, libc::SOL_NETLINK, option, (&raw const on).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
