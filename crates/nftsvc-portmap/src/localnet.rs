//! `route_localnet`, without which the kernel routes no connection from 127.0.0.1 to a container.

use std::net::Ipv4Addr;
use std::{fs, io};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netdevice};

use crate::failure::{Code, Failure};

const MESSAGE_HEADER: usize = size_of::<libc::nlmsghdr>();
/// With a `struct rtmsg`.
const HEADERS: usize = MESSAGE_HEADER + 12;

pub fn is_enabled(container: Ipv4Addr) -> Result<bool, Failure> {
    let found = setting_if_off(container).map_err(|error| failure(container, &error))?;
    Ok(found.is_none())
}

pub fn enable(container: Ipv4Addr) -> Result<(), Failure> {
    // A write has the kernel forget its cached routes, so it is made only once.
    let enable = || setting_if_off(container)?.map_or(Ok(()), |path| fs::write(path, "1"));
    enable().map_err(|error| failure(container, &error))
}

fn failure(container: Ipv4Addr, error: &io::Error) -> Failure {
    Code::Io.because(format!(
        "route_localnet of the interface that leads to {container}: {error}"
    ))
}

fn setting_if_off(container: Ipv4Addr) -> io::Result<Option<String>> {
    let Some(interface) = interface_towards(container)? else {
        return Ok(None);
    };
    let path = format!("/proc/sys/net/ipv4/conf/{interface}/route_localnet");
    Ok((fs::read_to_string(&path)?.trim() == "0").then_some(path))
}

/// As `ip route get`. `None` if there is no route.
fn interface_towards(address: Ipv4Addr) -> io::Result<Option<String>> {
    let request = [
        &(HEADERS as u32 + 8).to_ne_bytes()[..],
        &libc::RTM_GETROUTE.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[libc::AF_INET as u8, 32],
        &[0; 10],
        &8_u16.to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &address.octets(),
    ];
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 4096];
    let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    if u16::from_ne_bytes([reply[4], reply[5]]) != libc::RTM_NEWROUTE {
        return Ok(None);
    }
    let mut attributes = reply.get(HEADERS..length).unwrap_or_default();
    while let Some(&[a, b, c, d, e, f, g, h]) = attributes.first_chunk() {
        if u16::from_ne_bytes([c, d]) == libc::RTA_OIF {
            let index = u32::from_ne_bytes([e, f, g, h]);
            return Ok(Some(netdevice::index_to_name(&socket, index)?));
        }
        let length = usize::from(u16::from_ne_bytes([a, b]).max(4)).next_multiple_of(4);
        attributes = attributes.get(length..).unwrap_or_default();
    }
    Ok(None)
}
