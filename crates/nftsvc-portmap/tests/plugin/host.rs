//! A dual-stack host with an outside client, two containers on a bridge and one on a routed link.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use testkit::net::{Network, Transport, listen};
use testkit::{Namespace, ip, sysctl};

/// Each has an IPv4 and an IPv6 address.
pub type Pair = [&'static str; 2];

pub const HOST: Pair = ["192.168.1.10", "fd00:1::10"];
pub const SECOND: Pair = ["192.168.1.11", "fd00:1::11"];
pub const OUTSIDE: Pair = ["192.168.1.100", "fd00:1::100"];
pub const BRIDGE: Pair = ["10.88.0.1", "fd00:88::1"];
pub const CONTAINERS: [(&str, Pair); 3] = [
    ("a", ["10.88.0.2/16", "fd00:88::2/64"]),
    ("b", ["10.88.0.3/16", "fd00:88::3/64"]),
    ("routed", ["10.89.0.2/24", "fd00:89::2/64"]),
];
pub const ROUTED_GATEWAY: Pair = ["10.89.0.1", "fd00:89::1"];
/// Every container listens on these.
const PORTS: [u16; 2] = [80, 81];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// By this container on this port, which saw this source. The client got the answer.
    Answered(&'static str, u16, IpAddr),
    Refused,
    /// The packet or its answer.
    Lost,
}

struct Server {
    container: &'static str,
    port: u16,
    tcp: TcpListener,
    udp: UdpSocket,
}

pub struct Host {
    /// Only for its clock: it tells when packets have come to rest.
    queues: Network,
    clients: Vec<(&'static str, Namespace)>,
    servers: Vec<Server>,
}

impl Host {
    /// Moves this thread to a new namespace, and makes that the host.
    pub fn new() -> Self {
        testkit::isolate();
        prepare();
        sysctl("ipv4/ip_forward", "1");
        sysctl("ipv6/conf/all/forwarding", "1");
        ip("link add cni0 type bridge mcast_snooping 0\nlink set cni0 up");
        let mut clients = vec![("host", Namespace::current())];
        let mut attach = |name: &'static str, addresses: [String; 2], gateway: Pair| {
            let space = Namespace::create();
            space.run(prepare);
            let peer = format!("peer name eth0 netns {}", space.path());
            ip(&format!(
                "link add name to-{name} type veth {peer}\nlink set to-{name} up"
            ));
            space.run(|| {
                assign("eth0", addresses);
                let [v4, v6] = gateway.map(|it| format!("route add default via {it}"));
                ip(&format!("link set eth0 up\n{v4}\n{v6}"));
            });
            clients.push((name, space));
        };
        attach("outside", in_subnet(OUTSIDE, 24), HOST);
        for ((name, addresses), gateway) in
            CONTAINERS.into_iter().zip([BRIDGE, BRIDGE, ROUTED_GATEWAY])
        {
            attach(name, addresses.map(String::from), gateway);
        }
        assign("to-outside", in_subnet(HOST, 24));
        assign("to-outside", in_subnet(SECOND, 24));
        assign("cni0", in_subnet(BRIDGE, 16));
        assign("to-routed", in_subnet(ROUTED_GATEWAY, 24));
        for port in ["to-a", "to-b"] {
            ip(&format!(
                "link set {port} master cni0\nlink set {port} type bridge_slave hairpin on"
            ));
        }

        let mut servers = Vec::new();
        for &(container, ref space) in &clients[2..] {
            for port in PORTS {
                let udp = space.run(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap());
                let tcp = space.run(|| listen(port));
                udp.set_nonblocking(true)
                    .and(tcp.set_nonblocking(true))
                    .unwrap();
                servers.push(Server {
                    container,
                    port,
                    tcp,
                    udp,
                });
            }
        }
        let queues = Network {
            node: Namespace::current(),
            outside: Namespace::create(),
            pods: Namespace::current(),
        };
        let host = Self {
            queues,
            clients,
            servers,
        };
        host.await_links();
        host
    }

    pub fn clients(&self) -> impl Iterator<Item = &'static str> {
        self.clients.iter().map(|it| it.0)
    }

    pub fn space(&self, client: &str) -> &Namespace {
        &self.clients.iter().find(|it| it.0 == client).unwrap().1
    }

    /// Whether the bridge's own packets pass the IP hooks, as with `br_netfilter`.
    pub fn filter_bridge(&self, on: bool) {
        for tables in ["iptables", "ip6tables"] {
            sysctl(
                &format!("bridge/bridge-nf-call-{tables}"),
                if on { "1" } else { "0" },
            );
        }
    }

    /// A request of a new flow, and its answer.
    pub fn ask(&self, client: &str, transport: Transport, address: &str, port: u16) -> Fate {
        self.exchange(&self.connect(client, transport, address, port))
    }

    pub fn connect(&self, client: &str, transport: Transport, address: &str, port: u16) -> Socket {
        let to = SocketAddr::new(address.parse().unwrap(), port);
        let kind = if transport == Transport::Tcp {
            Type::STREAM
        } else {
            Type::DGRAM
        };
        let socket = self.space(client).run(|| {
            let socket = Socket::new(Domain::for_address(to), kind, None).unwrap();
            // A port that the kernel picks may still have a conntrack entry.
            let from = nftsvc::IpVersion::of(to.ip()).unspecified();
            socket
                .bind(&SocketAddr::new(from, next_port()).into())
                .unwrap();
            socket
        });
        socket.set_nonblocking(true).unwrap();
        self.settle(|| _ = socket.connect(&to.into()));
        socket
    }

    pub fn exchange(&self, mut socket: &Socket) -> Fate {
        let sent = self.settle(|| socket.write(b"?"));
        let mut streams: Vec<TcpStream> = Vec::new();
        let mut answer = |server: &Server| {
            let source = if let Ok((mut stream, source)) = server.tcp.accept() {
                _ = self.settle(|| stream.write(b"!"));
                streams.push(stream);
                source
            } else {
                let (_, source) = server.udp.recv_from(&mut [0]).ok()?;
                _ = self.settle(|| server.udp.send_to(b"!", source));
                source
            };
            Some(Fate::Answered(
                server.container,
                server.port,
                source.ip().to_canonical(),
            ))
        };
        // A request that came too late for its own exchange must not stand in the way of this one.
        let latest = |server| std::iter::from_fn(|| answer(server)).last();
        let arrival = self.servers.iter().filter_map(latest).last();
        match sent.and_then(|_| socket.read(&mut [0])) {
            Ok(1) => arrival.unwrap(),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Fate::Refused,
            _ => Fate::Lost,
        }
    }

    /// Long enough for a handshake with the discovery of each neighbour on its way.
    pub fn settle<T>(&self, send: impl FnOnce() -> T) -> T {
        (self.queues).settle(|| self.queues.settle(|| self.queues.settle(send)))
    }

    fn await_links(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        for client in self.clients() {
            for address in CONTAINERS.iter().flat_map(|it| it.1) {
                let address = address.split('/').next().unwrap();
                while !matches!(
                    self.ask(client, Transport::Udp, address, 80),
                    Fate::Answered(..)
                ) {
                    assert!(
                        Instant::now() < deadline,
                        "no link from {client} to {address}"
                    );
                    std::thread::sleep(Duration::from_millis(20));
                }
            }
        }
    }
}

fn next_port() -> u16 {
    thread_local!(static NEXT: std::cell::Cell<u16> = const { std::cell::Cell::new(10_000) });
    NEXT.replace(NEXT.get() + 1)
}

fn prepare() {
    for (key, value) in [
        ("ipv6/conf/default/accept_dad", "0"),
        ("ipv6/conf/default/accept_redirects", "0"),
        ("ipv4/conf/all/send_redirects", "0"),
        ("ipv4/conf/default/send_redirects", "0"),
        // Every refusal is sent, however many there are.
        ("ipv4/icmp_ratemask", "0"),
        ("ipv6/icmp/ratemask", "\n"),
    ] {
        sysctl(key, value);
    }
}

fn in_subnet([v4, v6]: Pair, length: u8) -> [String; 2] {
    [format!("{v4}/{length}"), format!("{v6}/64")]
}

fn assign(device: &str, [v4, v6]: [String; 2]) {
    ip(&format!(
        "address add {v4} dev {device}\naddress add {v6} dev {device} nodad"
    ));
}
