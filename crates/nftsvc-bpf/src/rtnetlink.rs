//! Lists interfaces and addresses, also those of other network namespaces. That needs only
//! `CAP_NET_ADMIN`, where entering one would need `CAP_SYS_ADMIN` and a file that names it.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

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
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = rustix::net::socket_with(family, SocketType::RAW, flags, None)?;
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
            let bytes =
                find(attributes, libc::IFA_LOCAL).or(find(attributes, libc::IFA_ADDRESS))?;
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
        })
    }

    fn dump<const HEADER: usize, T>(
        &mut self,
        kind: u16,
        target: Option<(u16, Peer)>,
        parse: impl Fn(&[u8; HEADER], &[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut request = vec![0; MESSAGE_HEADER + HEADER];
        if let Some((attribute, peer)) = target {
            request.extend([&8_u16.to_ne_bytes()[..], &attribute.to_ne_bytes(), &peer].concat());
        }
        let (length, flags) = (request.len() as u32, libc::NLM_F_REQUEST | libc::NLM_F_DUMP);
        request[..4].copy_from_slice(&length.to_ne_bytes());
        request[4..6].copy_from_slice(&kind.to_ne_bytes());
        request[6..8].copy_from_slice(&(flags as u16).to_ne_bytes());
        rustix::net::send(&self.socket, &request, SendFlags::empty())?;

        let mut found = Vec::new();
        loop {
            let (length, _) =
                rustix::net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty())?;
            let mut rest = &self.buffer[..length];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest.get(MESSAGE_HEADER..length);
                let body = body.ok_or(io::ErrorKind::InvalidData)?;
                if let libc::NLMSG_DONE | libc::NLMSG_ERROR = u16::from_ne_bytes([e, f]).into() {
                    return match body.first_chunk().map(|&code| i32::from_ne_bytes(code)) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
                        _ => Ok(found),
                    };
                }
                let parts = body.split_first_chunk();
                found.extend(parts.and_then(|(header, attributes)| parse(header, attributes)));
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let payload = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(payload);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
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
