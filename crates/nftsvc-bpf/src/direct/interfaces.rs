//! What the kernel says of an interface.

use std::io;

use nftsvc::OneLine;
use rustix::net::netlink;

use crate::error::{Context, Error, ErrorKind};
use crate::rtnetlink::{Lister, find, number};

const IFLA_XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_DRV: u8 = 1;
/// The attributes that hold the id of a native, a generic and an offloaded program.
const PROGRAM_IDS: [u16; 3] = [5, 6, 7];
/// Those that carry Ethernet frames. Others are known by their type.
const TUNNELS: [&str; 6] = [
    "vxlan",
    "geneve",
    "gretap",
    "ip6gretap",
    "erspan",
    "ip6erspan",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub is_tunnel: bool,
    pub is_veth: bool,
    /// Whether it is a bridge, a VLAN, a veth or the like, and no card.
    pub is_virtual: bool,
    /// The id of its XDP program.
    pub program: Option<u32>,
    pub is_native: bool,
}

impl Link {
    /// One that the program can be attached to.
    pub fn named(lister: &mut Lister, name: &str) -> Result<Self, Error> {
        let refuse = |cause| {
            let message = format!("cannot use the interface {}: {cause}", OneLine(name));
            Error::new(ErrorKind::Interface, message)
        };
        let is_possible = (1..libc::IFNAMSIZ).contains(&name.len()) && !name.contains('\0');
        let text = [name.as_bytes(), &[0]].concat();
        let found = is_possible.then(|| ask(lister, 0, &[(libc::IFLA_IFNAME, &text)]));
        match found.transpose().doing("look up an interface")?.flatten() {
            None => Err(refuse("there is none of that name")),
            Some(link) if link.is_tunnel => Err(refuse("it is a tunnel, or not Ethernet")),
            Some(link) => Ok(link),
        }
    }

    pub fn at(lister: &mut Lister, index: u32) -> io::Result<Option<Self>> {
        ask(lister, index, &[])
    }

    pub fn parse(header: &[u8; 16], attributes: &[u8]) -> Option<Self> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace('\0', "");
        let nested = |outer, inner| find(find(attributes, outer)?, inner);
        let kind = nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND).map(text);
        let is_ethernet = header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
        let mac = find(attributes, libc::IFLA_ADDRESS).and_then(|it| it.try_into().ok());
        Some(Self {
            index: number(&header[4..])?,
            name: text(find(attributes, libc::IFLA_IFNAME)?),
            mac: mac.unwrap_or_default(),
            mtu: number(find(attributes, libc::IFLA_MTU)?)?,
            is_tunnel: !is_ethernet || kind.as_deref().is_some_and(|it| TUNNELS.contains(&it)),
            is_virtual: kind.is_some(),
            is_veth: kind.as_deref() == Some("veth"),
            program: (PROGRAM_IDS.iter()).find_map(|&id| number(nested(libc::IFLA_XDP, id)?)),
            is_native: nested(libc::IFLA_XDP, IFLA_XDP_ATTACHED) == Some(&[XDP_ATTACHED_DRV]),
        })
    }

    /// A veth takes a native program, and then loses all that it sends unless its peer has GRO on.
    pub fn suits_native(&self) -> bool {
        !self.is_veth || self.can_send_natively().unwrap_or(false)
    }

    /// The kernel tells from Linux 6.3.
    fn can_send_natively(&self) -> Option<bool> {
        const DEV_GET: u8 = 1;
        const IFINDEX: u16 = 1;
        const XDP_FEATURES: u16 = 3;
        const NDO_XMIT: u32 = 4;
        let mut lister = Lister::of_protocol(Some(netlink::GENERIC)).ok()?;
        let mut get = |family: u16, command: u8, given: (u16, &[u8]), wanted: u16| {
            let parse = |_: &_, attributes: &[u8]| find(attributes, wanted).map(Vec::from);
            let answer = lister.ask(
                (family, libc::NLM_F_ACK),
                [command, 1, 0, 0],
                &[given],
                parse,
            );
            answer.ok()?.pop()
        };
        let family = get(
            libc::GENL_ID_CTRL as u16,
            libc::CTRL_CMD_GETFAMILY as u8,
            (libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0"),
            libc::CTRL_ATTR_FAMILY_ID as u16,
        )?;
        let (family, index) = (family.try_into().ok()?, self.index.to_ne_bytes());
        let features = get(
            u16::from_ne_bytes(family),
            DEV_GET,
            (IFINDEX, &index),
            XDP_FEATURES,
        )?;
        Some(number(&features)? & NDO_XMIT != 0)
    }
}

fn ask(lister: &mut Lister, index: u32, attributes: &[(u16, &[u8])]) -> io::Result<Option<Link>> {
    let mut header = [0; 16];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    let request = (libc::RTM_GETLINK, libc::NLM_F_ACK);
    match lister.ask(request, header, attributes, Link::parse) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        found => Ok(found?.pop()),
    }
}
