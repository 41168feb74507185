//! What the kernel says of routes and neighbours.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use foldhash::HashSet;
use nftsvc::IpNet;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::interfaces::Link;
use super::layout::{HERE, NO_ROUTE, TUNNEL};
use crate::rtnetlink::{Lister, find, ip, messages, number, parts, subscribe};

const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTNLGRP_IPV6_RULE: u32 = 19;
const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;

/// An address on one of our interfaces.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Via {
    pub interface: u32,
    pub address: IpAddr,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Neighbour {
    pub mac: Option<[u8; 6]>,
    pub state: u16,
}

/// The next hop to an address, or else the number of the reason why it has none.
pub(super) fn route_to(lister: &mut Lister, to: IpAddr) -> Result<Via, u16> {
    let (mut header, octets) = ([0; 12], octets(to));
    (header[0], header[1]) = (family(to), 8 * octets.len() as u8);
    let parse = |header: &[u8; 12], attributes: &[u8]| {
        Some(match header[7] {
            libc::RTN_LOCAL => Err(HERE),
            _ if find(attributes, RTA_ENCAP).is_some() => Err(TUNNEL),
            libc::RTN_UNICAST => Ok(Via {
                interface: number(find(attributes, libc::RTA_OIF)?)?,
                address: gateway(attributes).unwrap_or(to),
            }),
            _ => return None,
        })
    };
    let request = (libc::RTM_GETROUTE, libc::NLM_F_ACK);
    let found = lister.ask(request, header, &[(libc::RTA_DST, &octets)], parse);
    (found.ok().and_then(|mut all| all.pop())).unwrap_or(Err(NO_ROUTE))
}

/// The gateways of the main table's default routes.
pub(super) fn routers(lister: &mut Lister) -> io::Result<HashSet<IpAddr>> {
    let parse = |header: &[u8; 12], attributes: &[u8]| {
        (header[1] == 0 && header[4] == libc::RT_TABLE_MAIN).then(|| {
            let several = parts(find(attributes, libc::RTA_MULTIPATH).unwrap_or_default());
            let several = several.filter_map(|(_, hop)| gateway(hop.get(4..)?));
            Vec::from_iter(several.chain(gateway(attributes)))
        })
    };
    let found = lister.ask((libc::RTM_GETROUTE, libc::NLM_F_DUMP), [0; 12], &[], parse)?;
    Ok(found.into_iter().flatten().collect())
}

fn gateway(attributes: &[u8]) -> Option<IpAddr> {
    ip(find(attributes, libc::RTA_GATEWAY).or_else(|| find(attributes, RTA_VIA)?.get(2..))?)
}

impl Via {
    /// Without an entry it has no state.
    pub fn neighbour(self, lister: &mut Lister) -> Neighbour {
        let found = self.ask(lister, (libc::RTM_GETNEIGH, libc::NLM_F_ACK), 0);
        (found.ok().and_then(|mut all| all.pop())).map_or_else(Neighbour::default, |it| it.1)
    }

    /// Has the kernel resolve the address, as a packet of its own would. Ours pass its table by.
    pub fn solicit(self, lister: &mut Lister) {
        let request = (libc::RTM_NEWNEIGH, libc::NLM_F_ACK | libc::NLM_F_CREATE);
        if let Err(error) = self.ask(lister, request, libc::NTF_USE) {
            tracing::warn!(address = %self.address, %error, "cannot resolve a next hop");
        }
    }

    fn ask(
        self,
        lister: &mut Lister,
        request: (u16, i32),
        flags: u8,
    ) -> io::Result<Vec<(Self, Neighbour)>> {
        let mut header = [0; 12];
        (header[0], header[10]) = (family(self.address), flags);
        header[4..8].copy_from_slice(&self.interface.to_ne_bytes());
        let address = octets(self.address);
        lister.ask(request, header, &[(libc::NDA_DST, &address)], neighbour)
    }
}

fn neighbour(header: &[u8; 12], attributes: &[u8]) -> Option<(Via, Neighbour)> {
    let via = Via {
        interface: number(&header[4..])?,
        address: ip(find(attributes, libc::NDA_DST)?)?,
    };
    let mac = find(attributes, libc::NDA_LLADDR).and_then(|it| it.try_into().ok());
    let state = u16::from_ne_bytes([header[8], header[9]]);
    Some((via, Neighbour { mac, state }))
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) enum Event {
    Link(Link),
    /// Of the interface with this index. Routes can go with it, unannounced.
    Address(u32),
    Route(IpNet),
    Neighbour(Via, Neighbour),
    /// Any route may have changed: by a rule, by a shared next hop, or by an event that was lost.
    Anything,
}

pub(super) struct Events {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Events {
    pub fn open() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_NEIGH | libc::RTMGRP_IPV4_IFADDR;
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE | libc::RTMGRP_IPV4_RULE;
        let rare = 1 << (RTNLGRP_IPV6_RULE - 1) | 1 << (RTNLGRP_NEXTHOP - 1);
        let (socket, buffer) = (subscribe(groups | routes | rare)?, vec![0; 64 << 10]);
        Ok(Self { socket, buffer })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn take(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        loop {
            match rustix::net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty()) {
                Ok((length, _)) => events.extend(
                    messages(&self.buffer[..length])
                        .filter_map(|it| it.map_or(Some(Event::Anything), event)),
                ),
                Err(Errno::NOBUFS) => events.push(Event::Anything),
                Err(_) => return events,
            }
        }
    }
}

fn event((kind, body): (u16, &[u8])) -> Option<Event> {
    Some(match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => {
            let (header, attributes) = body.split_first_chunk()?;
            Event::Link(Link::parse(header, attributes)?)
        }
        libc::RTM_NEWADDR | libc::RTM_DELADDR => Event::Address(number(body.get(4..)?)?),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            let (header, attributes) = body.split_first_chunk::<12>()?;
            let to = find(attributes, libc::RTA_DST).and_then(ip);
            let network = to.and_then(|to| IpNet::new(to, header[1]).ok());
            network.map_or(Event::Anything, Event::Route)
        }
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
            let (header, attributes) = body.split_first_chunk()?;
            let (via, neighbour) = neighbour(header, attributes)?;
            Event::Neighbour(via, neighbour)
        }
        libc::RTM_NEWRULE | libc::RTM_DELRULE | RTM_NEWNEXTHOP | RTM_DELNEXTHOP => Event::Anything,
        _ => return None,
    })
}
