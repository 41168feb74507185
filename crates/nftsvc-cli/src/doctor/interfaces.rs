//! The node's addresses, and the way to other ones.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use nftsvc::IpVersion;

pub struct Bound {
    pub interface: String,
    pub address: IpAddr,
}

/// Every address but those of loopback and those that hold on one link only.
#[expect(unsafe_code, reason = "the standard library does not list interfaces")]
pub fn list() -> io::Result<Vec<Bound>> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is valid until it is freed. Each entry has a name, and either no address or one
    // of the structure that its family says.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let given = entry.ifa_addr;
            let address: IpAddr = match given.as_ref().map(|it| it.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let address = given.cast::<libc::sockaddr_in>().read_unaligned();
                    address.sin_addr.s_addr.to_ne_bytes().into()
                }
                Some(libc::AF_INET6) => {
                    let address = given.cast::<libc::sockaddr_in6>().read_unaligned();
                    address.sin6_addr.s6_addr.into()
                }
                _ => continue,
            };
            let interface = CStr::from_ptr(entry.ifa_name).to_string_lossy().into();
            found.push(Bound { interface, address });
        }
        libc::freeifaddrs(first);
    }
    found.retain(|bound| match bound.address {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    Ok(found)
}

/// An address that is set aside for documentation, so that only a default route leads to it.
pub fn outsider(version: IpVersion) -> IpAddr {
    match version {
        IpVersion::V4 => Ipv4Addr::new(203, 0, 113, 7).into(),
        IpVersion::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 7).into(),
    }
}

/// The address that the node would send from. Connecting a UDP socket sends nothing.
pub fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((IpVersion::of(destination).unspecified(), 0)).ok()?;
    socket.connect((destination, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
