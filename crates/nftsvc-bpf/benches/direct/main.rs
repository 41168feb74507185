//! Compares the processor time for a load balancer's packets: kube-proxy, our rules, and direct return.
//!
//! As root, with kube-proxy in `PATH`: `cargo bench -p nftsvc-bpf --bench direct`. The argument `nftsvc`
//! leaves kube-proxy out. One thread makes bursts of
//! raw frames, and the kernel carries them through all the namespaces before it returns. So that thread's time,
//! less that of a node which drops them at once, is the nodes'. The ways take turns, in short rounds.

#[allow(dead_code)]
#[path = "../../tests/kernel/direct/frames.rs"]
mod frames;
mod lab;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use aya::maps::Array;
use aya::programs::{Xdp, XdpMode};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Socket, Type};
use testkit::Namespace;

use frames::{Packet, UDP};
use lab::{BALANCERS, CLIENT, GENERIC, Lab, NO_SERVICE, Way};

const ROUNDS: usize = 41;
const FRAMES: u32 = 1 << 12;
const BURST: u32 = 64;
/// For new flows through iptables. The kernel leaves a burst that takes 2 ms to another thread.
const SLOW_BURST: u32 = 4;
/// It makes frames of 64 bytes.
const PAYLOAD: usize = 22;
const KNOWN_FLOWS: u64 = 1 << 10;
/// As many as there are ports and addresses.
const NEW_FLOWS: u64 = 1 << 31;
const REQUESTS: u32 = 300;

const WAYS: [(&str, Way); 6] = [
    ("", Way::Nothing),
    ("kube-proxy, iptables", Way::KubeProxy("iptables")),
    ("kube-proxy, nftables", Way::KubeProxy("nftables")),
    ("nftsvc, nftables", Way::Nftables),
    ("Direct, generic XDP", GENERIC),
    ("Direct, native XDP", Way::Direct { native: true }),
];

struct Traffic {
    ebpf: aya::Ebpf,
    /// For each way: what it sends runs into the program `source`.
    feeds: Vec<(Way, UdpSocket)>,
    sent: u64,
}

impl Traffic {
    fn new(labs: &[Lab]) -> Self {
        let object = aya::include_bytes_aligned!("../../programs/traffic.o");
        let ebpf = aya::Ebpf::load(object).expect("the programs");
        let mut it = Self {
            ebpf,
            feeds: Vec::new(),
            sent: 0,
        };
        for name in ["source", "sink"] {
            it.program(name).load().expect("a program");
        }
        for lab in labs {
            it.attach("source", &lab.client, "source");
            it.feeds.push((lab.way, lab.client.run(feed)));
            match lab.way {
                Way::Nothing => it.attach("sink", &lab.nodes[0], "eth0"),
                Way::Direct { native: true } => it.attach("sink", &lab.sink, "eth2"),
                _ => {}
            }
        }
        it
    }

    fn program(&mut self, name: &str) -> &mut Xdp {
        let program = self.ebpf.program_mut(name).expect("a program");
        program.try_into().expect("XDP")
    }

    fn attach(&mut self, program: &str, space: &Namespace, interface: &str) {
        let attached = space.run(|| self.program(program).attach(interface, XdpMode::Driver));
        attached.expect("a program");
    }

    /// Returns the nanoseconds for each frame.
    fn send(&mut self, lab: &Lab, to: Ipv4Addr, flows: u64, [count, burst]: [u32; 2]) -> f64 {
        let mut packet = Packet::transport(UDP, ([198, 18, 0, 0], 0).into(), (to, 80).into(), 0);
        packet.payload.resize(8 + PAYLOAD, 0);
        packet.payload[5] = 8 + PAYLOAD as u8;
        let frame = packet.frame([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
        let feed = &self
            .feeds
            .iter()
            .find(|it| it.0 == lab.way)
            .expect("a feed")
            .1;
        let interface = rustix::net::netdevice::name_to_index(feed, "eth0").expect("eth0");
        let mut state =
            Vec::from_iter(frame.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)));
        state.extend([interface.into(), flows - 1, self.sent]);
        let map = Array::<_, [u64; 11]>::try_from(self.ebpf.map_mut("STATE").expect("a map"));
        let state: [u64; 11] = state.try_into().expect("a state");
        map.and_then(|mut it| it.set(0, state, 0)).expect("a map");
        self.sent += u64::from(count);
        time(count, || {
            for _ in 0..count / burst {
                let frames = &[0; PAYLOAD * BURST as usize][..PAYLOAD * burst as usize];
                feed.send(frames).expect("a burst");
            }
        })
    }

    /// A turn counts only if its frames arrive at `end`.
    fn turn(&mut self, lab: &Lab, to: Ipv4Addr, flows: u64, end: &Namespace) -> f64 {
        if flows == NEW_FLOWS {
            lab.nodes.iter().for_each(|node| node.run(flush_conntrack));
        }
        self.send(lab, to, flows, [KNOWN_FLOWS as u32, SLOW_BURST]);
        let end = if lab.way == Way::Nothing {
            &lab.nodes[0]
        } else {
            end
        };
        let before = end.run(received);
        let is_slow = flows == NEW_FLOWS && lab.way == Way::KubeProxy("iptables");
        let burst = if is_slow { SLOW_BURST } else { BURST };
        let nanos = self.send(lab, to, flows, [FRAMES, burst]);
        let arrived = end.run(received) - before;
        if arrived >= u64::from(FRAMES) * 99 / 100 {
            nanos
        } else {
            eprintln!("{:?}: only {arrived} of {FRAMES} frames arrived", lab.way);
            f64::NAN
        }
    }
}

/// The kernel cuts each of its datagrams into a burst.
#[allow(unsafe_code)]
fn feed() -> UdpSocket {
    let socket = UdpSocket::bind("172.20.6.1:0").expect("a socket");
    socket.connect("172.20.6.2:9").expect("a route");
    let (fd, size) = (socket.as_raw_fd(), PAYLOAD as i32);
    // SAFETY: the value is an integer of four bytes.
    let result = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            4,
        )
    };
    assert_eq!(result, 0);
    socket
}

fn time(count: u32, work: impl FnOnce()) -> f64 {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("a time");
    let start = now();
    work();
    (now() - start).as_nanos() as f64 / f64::from(count)
}

/// The packets of all interfaces of this thread's namespace.
fn received() -> u64 {
    let text = std::fs::read_to_string("/proc/thread-self/net/dev").expect("procfs");
    let packets = |line: &str| {
        line.split_once(':')?
            .1
            .split_whitespace()
            .nth(1)?
            .parse::<u64>()
            .ok()
    };
    text.lines().filter_map(packets).sum()
}

fn flush_conntrack() {
    let (family, protocol) = (libc::AF_NETLINK.into(), libc::NETLINK_NETFILTER.into());
    let mut socket = Socket::new(family, Type::RAW, Some(protocol)).expect("netlink");
    let mut request = [0; 20];
    // Its length, IPCTNL_MSG_CT_DELETE and NLM_F_REQUEST.
    (request[0], request[4], request[5], request[6]) = (20, 2, 1, 1);
    socket.write_all(&request).expect("a flush");
}

/// One thread is both client and server, so this is the whole path's time, with no wake-up in it.
fn requests(lab: &Lab) -> f64 {
    if lab.way == Way::Nothing {
        return 0.0;
    }
    let listener = lab.pod.run(|| testkit::net::listen(8080));
    let client = (lab.client).run(|| TcpStream::connect((BALANCERS[2].0, 80)));
    let (client, (server, from)) = (client.expect("TCP"), listener.accept().expect("TCP"));
    assert_eq!(
        from.ip().to_canonical() == CLIENT,
        matches!(lab.way, Way::Direct { .. })
    );
    let mut message = [0; 100];
    time(REQUESTS, || {
        for _ in 0..REQUESTS {
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                from.write_all(&message).expect("a message");
                to.read_exact(&mut message).expect("a message");
            }
        }
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values.filter(|it| !it.is_nan()));
    assert!(values.len() > ROUNDS / 2, "most turns lost frames");
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// For each way but the first: the median of the rounds, and of each round's ratio to our rules.
fn measure(labs: &[Lab], has_second: bool, mut turn: impl FnMut(&Lab) -> f64) -> Vec<String> {
    let takes_part = |way: &usize| !has_second || labs[*way].way != GENERIC;
    let round = |round| {
        let mut times = vec![0.0; labs.len()];
        for way in (0..labs.len())
            .map(|step| (round + step) % labs.len())
            .filter(takes_part)
        {
            times[way] = turn(&labs[way]);
        }
        Vec::from_iter(times.iter().map(|it| it - times[0]))
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let cell = |way: usize| {
        if !takes_part(&way) {
            return String::new();
        }
        let ratio = median(rounds.iter().map(|it| it[labs.len() - 3] / it[way]));
        format!(
            "{:.0} ({ratio:.2})",
            median(rounds.iter().map(|it| it[way]))
        )
    };
    (1..labs.len()).map(cell).collect()
}

fn main() {
    testkit::cgroup::main(|_| {
        let mut ways = Vec::from(WAYS);
        if std::env::args().any(|it| it == "nftsvc") {
            ways.retain(|it| !matches!(it.1, Way::KubeProxy(_)));
        }
        let labs = Vec::from_iter(ways.iter().map(|it| Lab::new(it.1)));
        for mut proxy in labs.iter().flat_map(Lab::serve) {
            assert!(proxy.wait().expect("kube-proxy").success());
        }
        let mut traffic = Traffic::new(&labs);
        // A table of flows that has been in use for long has no empty places.
        (labs[labs.len() - 2..].iter())
            .for_each(|lab| _ = traffic.send(lab, BALANCERS[0].0, NEW_FLOWS, [3 << 19, BURST]));

        println!("Nanoseconds for each packet. In brackets, the speed-up over our own rules.\n");
        println!(
            "| Traffic{} |",
            Vec::from_iter(ways.iter().map(|it| it.0)).join(" | ")
        );
        println!("|{}", " --- |".repeat(ways.len()));
        let row = |name: &str, cells: Vec<String>| println!("| {name} | {} |", cells.join(" | "));
        for (name, to, flows) in [
            ("First node, known flows", BALANCERS[0].0, KNOWN_FLOWS),
            ("First node, new flows", BALANCERS[0].0, NEW_FLOWS),
            ("First node, no Service", NO_SERVICE, KNOWN_FLOWS),
            ("Both nodes, known flows", BALANCERS[1].0, KNOWN_FLOWS),
            ("Both nodes, new flows", BALANCERS[1].0, NEW_FLOWS),
        ] {
            let has_second = to == BALANCERS[1].0;
            let turn = |lab: &Lab| {
                let end = match to {
                    _ if has_second => &lab.pod,
                    _ if lab.way == GENERIC && to != NO_SERVICE => &lab.client,
                    _ => &lab.sink,
                };
                traffic.turn(lab, to, flows, end)
            };
            row(name, measure(&labs, has_second, turn));
        }
        row(
            "End to end, a TCP request and its answer",
            measure(&labs, true, requests),
        );
    });
}
