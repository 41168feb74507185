//! Nodes on a switch, each with a dataplane and the program.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use aya::programs::{ProgramFd, loaded_programs};
use nftsvc::driver::Datapath;
use nftsvc::{Config, Dataplane, Endpoint, Forwarding, Frontend, Policy, Port, Protocol};
use nftsvc::{Readiness, Service, Sources};
use nftsvc_bpf::direct::{self, DirectReturn, Options, Reason, Status};
use testkit::lan::{self, Lan, ROUTER_MAC};

use super::frames::{self, Packet};

pub const PASS: u32 = 2;
pub const SEND_BACK: u32 = 3;

/// The Service's address of IPv4 (0) or IPv6 (1).
pub fn web(version: usize) -> SocketAddr {
    (lan::balancer()[version], 80).into()
}

/// The one Service, which has TCP and UDP on port 80.
#[derive(Clone, Default)]
pub struct Web {
    /// By node and number.
    pub pods: BTreeMap<(u8, u8), (Readiness, u16)>,
    pub sources: Option<Vec<&'static str>>,
}

impl Web {
    /// With so many pods on node 1, on node 2 and so on.
    pub fn with(pods: &[u8]) -> Self {
        let of_node = |(node, &count): (u8, &u8)| (2..2 + count).map(move |pod| (node, pod));
        let pods = (1..).zip(pods).flat_map(of_node);
        Self {
            pods: pods.map(|pod| (pod, (Readiness::Ready, 1))).collect(),
            sources: None,
        }
    }

    pub fn seen_by(&self, here: u8) -> Service {
        let endpoints = self
            .pods
            .iter()
            .flat_map(|(&(node, pod), &(state, weight))| {
                let place = if node == here {
                    Endpoint::local
                } else {
                    Endpoint::remote
                };
                let addresses = lan::pod(node, pod).map(|ip| SocketAddr::from((ip, 8080)));
                addresses.map(|it| place(it).readiness(state).weight(weight))
            });
        let frontends = lan::balancer().map(|ip| {
            let frontend = Frontend::load_balancer(ip).policy(Policy::Local);
            match &self.sources {
                Some(all) => {
                    frontend.sources(Sources::only(all.iter().map(|it| it.parse().unwrap())))
                }
                None => frontend,
            }
        });
        let ports = [Port::tcp(80), Port::udp(80)];
        let ports = ports.map(|it| it.frontends(frontends.clone()).endpoints(endpoints.clone()));
        Service::new("web")
            .forwarding(Forwarding::Direct)
            .ports(ports)
    }
}

pub struct Proxy {
    pub dataplane: Dataplane,
    pub direct: DirectReturn,
}

pub struct Cluster {
    pub lan: Lan,
    pub options: Options,
    pub config: Config,
    proxies: BTreeMap<u8, Proxy>,
}

impl Cluster {
    /// Its nodes run nothing yet.
    pub fn new(nodes: u8, native: bool) -> Self {
        Self {
            lan: Lan::new(nodes, native),
            options: DirectReturn::options().capacity(16).flows(1 << 16),
            config: Config::new(),
            proxies: BTreeMap::new(),
        }
    }

    pub fn serving(nodes: u8, native: bool, web: &Web) -> Self {
        let mut cluster = Self::new(nodes, native);
        (1..=nodes).for_each(|node| cluster.tell(node, web));
        cluster
    }

    pub fn on<T>(&self, node: u8, work: impl FnOnce() -> T) -> T {
        self.lan.node(node).space.run(work)
    }

    pub fn ip(&self, node: u8, commands: &str) -> String {
        self.on(node, || testkit::ip(commands))
    }

    /// Starts the node's proxy if it is not running.
    pub fn proxy<T>(&mut self, node: u8, work: impl FnOnce(&mut Proxy) -> T) -> T {
        self.lan.node(node).space.run(|| {
            work(self.proxies.entry(node).or_insert_with(|| Proxy {
                dataplane: Dataplane::open(self.config.clone()).unwrap(),
                direct: self.options.open(["eth0"], &self.config).unwrap(),
            }))
        })
    }

    pub fn stop(&mut self, node: u8) {
        self.proxies.remove(&node);
    }

    pub fn tell(&mut self, node: u8, web: &Web) {
        self.serve(node, [web.seen_by(node)]);
    }

    pub fn serve(&mut self, node: u8, services: impl IntoIterator<Item = Service>) {
        self.proxy(node, |it| {
            it.dataplane.replace_all(services);
            let report = it.dataplane.commit_beside(&mut it.direct).unwrap();
            assert_eq!(report.problems(), []);
        });
    }

    /// Does the node's upkeep until its status satisfies.
    #[track_caller]
    pub fn settle(&mut self, node: u8, is_done: impl Fn(&Status) -> bool) {
        lan::eventually(|| {
            self.proxy(node, |it| it.direct.upkeep(&it.dataplane));
            is_done(&self.status(node)).then_some(())
        });
    }

    pub fn status(&self, node: u8) -> Status {
        self.on(node, || direct::status(&self.config))
            .unwrap()
            .unwrap()
    }

    pub fn left(&self, node: u8, reason: Reason) -> u64 {
        let status = self.status(node);
        status
            .left_to_nftables()
            .find(|it| it.0 == reason)
            .unwrap()
            .1
    }

    /// The id of the XDP program on the node's `eth0`.
    pub fn program_id(&self, node: u8) -> Option<u32> {
        let text = self.ip(node, "link show eth0");
        let id = text.split_once("prog/xdp id ")?.1.split(' ').next()?;
        Some(id.parse().unwrap())
    }

    pub fn program(&self, node: u8) -> Program {
        let id = self.program_id(node).unwrap();
        let found = loaded_programs().flatten().find(|it| it.id() == id);
        Program(found.unwrap().fd().unwrap(), node)
    }
}

pub fn tcp(status: &Status, version: usize) -> &direct::Forwarded {
    status.frontend(Protocol::Tcp, web(version)).unwrap()
}

/// A node's program, to be run on frames.
pub struct Program(ProgramFd, u8);

impl Program {
    /// The node that gets a frame, which is this one if the program passes it.
    pub fn take(&self, frame: &[u8]) -> u8 {
        match frames::run(&self.0, frame) {
            (PASS, after) => {
                assert_eq!(after, frame);
                self.1
            }
            (verdict, after) => {
                let source = [b'n', b'f', b't', 0, 1, self.1];
                let expected = [&lan::mac(after[5])[..], &source, &frame[12..]].concat();
                assert_eq!((verdict, &after), (SEND_BACK, &expected));
                assert_ne!(after[5], self.1);
                after[5]
            }
        }
    }

    /// The same for a packet from the router.
    pub fn node_of(&self, packet: &Packet) -> u8 {
        self.take(&packet.frame(ROUTER_MAC, lan::mac(self.1)))
    }
}

/// The packet of one of many flows.
pub fn flow(number: u32, protocol: u8, flags: u8) -> Packet {
    let version = number as usize % 2;
    let [_, high, middle, low] = number.to_be_bytes();
    let ip = match version {
        0 => [198, 18, high, middle].into(),
        _ => [0x2001, 0xdb8, 1, 0, 0, 0, high.into(), middle.into()].into(),
    };
    let from = SocketAddr::new(ip, 1024 + u16::from(low));
    Packet::transport(protocol, from, web(version), flags)
}
