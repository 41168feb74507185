//! The fuzzers' world on the real kernel: one namespace, whose interfaces are files.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nftsvc::Protocol;
use nftwire::conntrack::Filter;
use nftwire::eval::{Fate, Outcome};
use semantics::meaning::{Meaning, Source};
use semantics::spec::Probe;
use semantics::world::{self, VERSIONS};
use socket2::{Domain, Socket, Type};

const TCP: u8 = 6;
const UDP: u8 = 17;
const SCTP: u8 = 132;
const ICMP: [u8; 2] = [1, 58];
const RAW: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Arrived {
        source: SocketAddr,
        destination: SocketAddr,
    },
    Refused,
    Nothing,
}

impl Seen {
    pub fn is(self, outcome: &Outcome, probe: &Probe) -> bool {
        match (self, outcome.fate()) {
            (
                Self::Arrived {
                    source,
                    destination,
                },
                Fate::Delivered | Fate::Sent,
            ) => {
                // To a bound address in IPv6 a masquerade may change only the port.
                let source_is = outcome
                    .source()
                    .map_or(source != probe.source, |ip| ip == source.ip());
                source_is && destination == outcome.destination()
            }
            (Self::Refused, Fate::Rejected(_)) | (Self::Nothing, Fate::Dropped) => true,
            _ => false,
        }
    }

    pub fn means(self, expected: &Meaning, probe: &Probe) -> bool {
        match (self, expected) {
            (
                Self::Arrived {
                    source,
                    destination,
                },
                Meaning::Untouched,
            ) => (source, destination) == (probe.source, probe.destination),
            (
                Self::Arrived {
                    source,
                    destination,
                },
                Meaning::Served(served),
            ) => {
                (served.endpoints.get(&destination)).is_some_and(|share| match share.source {
                    Source::Address(ip) => source.ip() == ip,
                    // A ping keeps its id, and the node may masquerade to the address that it had.
                    Source::Node => source != probe.source || probe.interface.is_none(),
                    Source::Either => true,
                })
            }
            (Self::Refused, Meaning::Refused) | (Self::Nothing, Meaning::Dropped) => true,
            _ => false,
        }
    }
}

pub fn may_drop(outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|it| it.fate() == Fate::Dropped)
}

pub struct Wires {
    ways_in: [File; world::INTERFACES.len()],
    way_out: File,
    senders: [UdpSocket; 2],
    /// A raw socket for each bound address and protocol.
    listeners: Vec<(IpAddr, u8, UdpSocket)>,
    last_port: u16,
}

impl Wires {
    /// Moves this thread to a new namespace.
    pub fn new() -> Self {
        testkit::isolate();
        for (key, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv4/conf/all/route_localnet", "1"),
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "0"),
        ] {
            testkit::sysctl(key, value);
        }
        let (ways_in, way_out) = (world::INTERFACES.map(tunnel), tunnel(world::WAY_OUT));
        let out = world::WAY_OUT;
        // The first address of a device is the one that masquerades.
        let mut commands = vec![format!(
            "addr add 10.255.0.1/32 dev lo\naddr add 10.255.0.2/32 dev {out}"
        )];
        commands.push(format!("addr add fd01::2/128 dev {out} nodad"));
        commands.extend(
            world::INTERFACES
                .iter()
                .chain([&out])
                .map(|name| format!("link set {name} up")),
        );
        let bound = world::bound_addresses().filter(|ip| !ip.is_loopback());
        commands.extend(bound.map(|ip| {
            format!(
                "addr add {ip} dev lo{}",
                if ip.is_ipv6() { " nodad" } else { "" }
            )
        }));
        commands.push(format!(
            "route add 0.0.0.0/0 dev {out}\nroute add ::/0 dev {out}"
        ));
        testkit::ip(&commands.join("\n"));

        let listen = |ip: IpAddr| {
            [TCP, UDP, SCTP, ICMP[usize::from(ip.is_ipv6())]].map(|it| (ip, it, raw(ip, it)))
        };
        let mut wires = Self {
            ways_in,
            way_out,
            senders: VERSIONS.map(|version| raw(version.unspecified(), RAW)),
            listeners: world::bound_addresses().flat_map(listen).collect(),
            last_port: 1024,
        };
        // The kernel adds the routes to its own IPv6 addresses a moment later.
        for ip in world::bound_addresses() {
            let start = Instant::now();
            while !testkit::ip(&format!("route get {ip}")).starts_with("local") {
                assert!(
                    start.elapsed() < Duration::from_secs(30),
                    "{ip} does not become local"
                );
            }
        }
        wires.collect();
        wires
    }

    /// The same probe as a connection that the kernel has never seen.
    pub fn fresh(&mut self, probe: Probe) -> Probe {
        if self.last_port == u16::MAX {
            let flows = nftwire::Connection::open().unwrap().conntrack().unwrap();
            for version in VERSIONS {
                flows.delete_matching(&Filter::new(version)).unwrap();
            }
            self.last_port = 1024;
        }
        self.last_port += 1;
        Probe {
            source: (probe.source.ip(), self.last_port).into(),
            ..probe
        }
    }

    /// The kernel is all but always done when the write returns, so silence is waited out only if
    /// the packet cannot be dropped.
    pub fn send(&mut self, probe: &Probe, may_be_silent: bool) -> Seen {
        let packet = packet(probe);
        match world::INTERFACES
            .iter()
            .position(|&name| Some(name) == probe.interface)
        {
            Some(index) => self.ways_in[index].write_all(&packet).unwrap(),
            None => {
                let to = probe.destination.ip();
                let sent = self.senders[usize::from(to.is_ipv6())].send_to(&packet, (to, 0));
                // That is how the sender learns of a drop.
                assert!(
                    sent.is_ok()
                        || sent.is_err_and(|error| error.raw_os_error() == Some(libc::EPERM))
                );
            }
        }
        let start = Instant::now();
        loop {
            let seen = self.collect();
            if seen != Seen::Nothing || may_be_silent || start.elapsed() > Duration::from_secs(5) {
                return seen;
            }
        }
    }

    fn collect(&mut self) -> Seen {
        let (mut all, mut buffer) = (Vec::new(), [0; 2048]);
        while let Ok(length) = self.way_out.read(&mut buffer) {
            all.extend(read_packet(&buffer[..length]));
        }
        for (ip, protocol, socket) in &self.listeners {
            while let Ok((length, from)) = socket.recv_from(&mut buffer) {
                all.extend(match ip {
                    IpAddr::V4(_) => read_packet(&buffer[..length]),
                    IpAddr::V6(_) => read_transport(*protocol, from.ip(), *ip, &buffer[..length]),
                });
            }
        }
        // What was delivered is refused too, since nothing listens.
        let arrived = all.iter().find(|seen| matches!(seen, Seen::Arrived { .. }));
        *arrived.or(all.first()).unwrap_or(&Seen::Nothing)
    }
}

#[allow(unsafe_code)]
fn tunnel(name: &str) -> File {
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .unwrap();
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2]
        .copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the buffer is as large as the `ifreq` that the kernel reads and writes.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(status, 0);
    file
}

fn raw(ip: IpAddr, protocol: u8) -> UdpSocket {
    let address = SocketAddr::new(ip, 0);
    let protocol = Some(i32::from(protocol).into());
    let socket = Socket::new(
        Domain::for_address(address),
        Type::RAW.nonblocking(),
        protocol,
    )
    .unwrap();
    socket.bind(&address.into()).unwrap();
    socket.into()
}

fn read_packet(packet: &[u8]) -> Option<Seen> {
    let v4 = |at: usize| Some(Ipv4Addr::from(*packet[at..].first_chunk::<4>()?).into());
    let v6 = |at: usize| Some(Ipv6Addr::from(*packet[at..].first_chunk::<16>()?).into());
    match packet[0] >> 4 {
        4 => read_transport(packet[9], v4(12)?, v4(16)?, &packet[20..]),
        _ => read_transport(packet[6], v6(8)?, v6(24)?, &packet[40..]),
    }
}

fn read_transport(protocol: u8, from: IpAddr, to: IpAddr, bytes: &[u8]) -> Option<Seen> {
    let port = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
    match (protocol, bytes) {
        (1, [3, ..]) | (58, [1, ..]) => Some(Seen::Refused),
        (1, [8, ..]) | (58, [128, ..]) => Some(Seen::Arrived {
            source: (from, port(4)).into(),
            destination: (to, 0).into(),
        }),
        (TCP, _) if bytes[13] != 2 => Some(Seen::Refused),
        (SCTP, _) if bytes[12] != 1 => None,
        (TCP | UDP | SCTP, _) => Some(Seen::Arrived {
            source: (from, port(0)).into(),
            destination: (to, port(2)).into(),
        }),
        _ => None,
    }
}

fn packet(probe: &Probe) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let addresses = [octets(probe.source), octets(probe.destination)].concat();
    let (protocol, rest, sum_at): (_, &[u8], _) = match probe.protocol {
        Protocol::Tcp => (
            TCP,
            &[0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 0xff, 0xff, 0, 0, 0, 0],
            16,
        ),
        Protocol::Udp => (UDP, &[0, 8, 0, 0], 6),
        Protocol::Any => (ICMP[usize::from(probe.source.is_ipv6())], &[], 2),
        _ => (
            SCTP,
            &[
                0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1,
            ],
            8,
        ),
    };
    let ports = [probe.source, probe.destination].map(|address| address.port().to_be_bytes());
    let mut body = [ports.as_flattened(), rest].concat();
    if probe.protocol == Protocol::Any {
        // A ping has the source port as its id.
        let request = if probe.source.is_ipv4() { 8 } else { 128 };
        body.splice(..0, [request, 0, 0, 0]);
    }
    let length = body.len() as u8;
    let sum = match protocol {
        1 => checksum(&body).to_vec(),
        SCTP => crc32c(&body).to_le_bytes().to_vec(),
        _ => checksum(&[&addresses, &[0, protocol, 0, length][..], &body].concat()).to_vec(),
    };
    body[sum_at..][..sum.len()].copy_from_slice(&sum);
    if probe.source.is_ipv6() {
        return [
            &[0x60, 0, 0, 0, 0, length, protocol, 64][..],
            &addresses,
            &body,
        ]
        .concat();
    }
    let start = [0x45, 0, 0, 20 + length, 0, 0, 0x40, 0, 64, protocol];
    [
        &start[..],
        &checksum(&[&start[..], &addresses].concat()),
        &addresses,
        &body,
    ]
    .concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&pair| u32::from(u16::from_be_bytes(pair)))
        .sum();
    (!((sum % 0xffff) as u16)).to_be_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))
}
