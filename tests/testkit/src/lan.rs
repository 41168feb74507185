//! Dual-stack nodes on one switch, each with its pods, and clients behind a router.
//!
//! ```text
//! clients ── [ router ] ── switch ─┬─ eth0 [ node 1 ] pods0 ── 10.244.1.0/24, fd00:244:1::/64
//!                                  └─ eth0 [ node 2 ] pods0 ── ...
//! ```

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::Type;

use crate::{Namespace, ip, net, sysctl};

/// How long anything may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// The MAC address of the router on the switch.
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 1, 0];

fn pair(v4: String, v6: String) -> [IpAddr; 2] {
    [v4, v6].map(|text| text.parse().expect("an address"))
}

/// The addresses of a node on the switch, IPv4 first. Number 0 is the router.
pub fn node(number: u8) -> [IpAddr; 2] {
    let host = 10 + number;
    pair(format!("192.168.1.{host}"), format!("fd00:1::{host}"))
}

/// The MAC address of a node's `eth0`.
pub fn mac(number: u8) -> [u8; 6] {
    [2, 0, 0, 0, 1, number]
}

/// The addresses of a pod, from number 2 on.
pub fn pod(node: u8, number: u8) -> [IpAddr; 2] {
    let v6 = format!("fd00:244:{node}::{number}");
    pair(format!("10.244.{node}.{number}"), v6)
}

/// The addresses of a client, from number 2 on.
pub fn client(number: u8) -> [IpAddr; 2] {
    pair(format!("203.0.113.{number}"), format!("2001:db8::{number}"))
}

/// The load balancer's addresses, which the router sends to [one node](Lan::announce).
pub fn balancer() -> [IpAddr; 2] {
    pair("192.0.2.1".into(), "fd00:80::1".into())
}

/// A node, and the namespace of all its pods.
pub struct Node {
    /// The node's own.
    pub space: Namespace,
    /// It answers for all of their addresses.
    pub pods: Namespace,
    listener: TcpListener,
}

/// A TCP connection with both of its ends.
pub struct Connection {
    /// The client's end.
    pub client: TcpStream,
    /// The pod's end, on port 8080.
    pub server: TcpStream,
    /// The number of the pod's node.
    pub node: u8,
}

/// All the namespaces.
pub struct Lan {
    /// It also holds the switch, whose ports are called `port1` and so on.
    pub router: Namespace,
    /// It answers for all the clients' addresses.
    pub clients: Namespace,
    nodes: Vec<Node>,
}

impl Lan {
    /// Node 1 has the balancer's addresses. With `native`, the switch's ports are fit for native XDP.
    pub fn new(nodes: u8, native: bool) -> Self {
        let (router, clients) = (host(), host());
        let own = assign("switch", node(0));
        let switch = "switch address 02:00:00:00:01:00 type bridge mcast_snooping 0";
        router.run(|| ip(&format!("link add {switch}\n{own}")));
        attach(&router, "clients", &clients, client(1), client(2));
        let join = |number| {
            let (space, pods, port) = (host(), host(), format!("port{number}"));
            let end = format!(
                "eth0 address 02:00:00:00:01:{number:02x} netns {}",
                space.path()
            );
            router.run(|| {
                ip(&format!(
                    "link add {port} up master switch type veth peer name {end}"
                ));
                if native {
                    prepare_for_native_peer(&port);
                }
            });
            let mut commands = assign("eth0", node(number)) + &default_routes(node(0));
            for other in (1..=nodes).filter(|&other| other != number) {
                for ((pods, via), length) in pod(other, 0).iter().zip(node(other)).zip([24, 64]) {
                    commands += &format!("route add {pods}/{length} via {via}\n");
                }
            }
            space.run(|| ip(&commands));
            attach(&space, "pods0", &pods, pod(number, 1), pod(number, 2));
            let listener = pods.run(|| net::listen(8080));
            listener.set_nonblocking(true).expect("a listener");
            Node {
                space,
                pods,
                listener,
            }
        };
        let nodes = (1..=nodes).map(join).collect();
        let lan = Self {
            router,
            clients,
            nodes,
        };
        lan.announce(1);
        (lan.nodes.iter()).for_each(|it| it.space.run(await_links));
        lan.router.run(await_links);
        lan.clients.run(await_links);
        lan
    }

    /// Numbers begin at 1.
    pub fn node(&self, number: u8) -> &Node {
        &self.nodes[usize::from(number) - 1]
    }

    /// Has the router send the balancer's addresses to this node.
    pub fn announce(&self, number: u8) {
        for (address, via) in balancer().into_iter().zip(node(number)) {
            (self.router).run(|| ip(&format!("route replace {address} via {via}")));
        }
    }

    /// Connects from a client's address. It is closed with a reset, so that no port stays in use.
    pub fn connect(&self, from: IpAddr, to: SocketAddr) -> std::io::Result<Connection> {
        let socket = (self.clients).run(|| net::bind((from, 0).into(), Type::STREAM, None))?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect_timeout(&to.into(), PATIENCE)?;
        let accept = |(node, it): (u8, &Node)| Some((node, it.listener.accept().ok()?.0));
        let (node, server) = eventually(|| (1..).zip(&self.nodes).find_map(accept));
        server.set_read_timeout(Some(PATIENCE))?;
        let client = socket.into();
        Ok(Connection {
            client,
            server,
            node,
        })
    }

    /// A UDP socket on port 8080 of a pod.
    pub fn udp_server(&self, node: u8, address: IpAddr) -> UdpSocket {
        udp(&self.node(node).pods, (address, 8080).into())
    }

    /// A UDP socket of a client.
    pub fn udp_client(&self, address: IpAddr) -> UdpSocket {
        udp(&self.clients, (address, 0).into())
    }
}

impl Connection {
    /// Sends so many bytes each way.
    pub fn exchange(&self, bytes: usize) -> std::io::Result<()> {
        use std::io::{Read, Write};
        let mut message = vec![0; bytes];
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.write_all(&message)?;
            to.read_exact(&mut message)?;
        }
        Ok(())
    }

    /// The pod's address and port.
    pub fn endpoint(&self) -> SocketAddr {
        let address = self.server.local_addr().expect("an address");
        (address.ip().to_canonical(), address.port()).into()
    }
}

/// Asks until there is an answer.
#[track_caller]
pub fn eventually<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "it did not happen");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn udp(space: &Namespace, address: SocketAddr) -> UdpSocket {
    let socket = space.run(|| net::bind(address, Type::DGRAM, None));
    let socket = socket.expect("a UDP socket");
    socket.set_read_timeout(Some(PATIENCE)).expect("a timeout");
    socket.into()
}

/// A namespace that forwards, and can use its addresses at once.
pub fn host() -> Namespace {
    let space = Namespace::create();
    space.run(|| {
        sysctl("ipv4/ip_forward", "1");
        sysctl("ipv6/conf/all/forwarding", "1");
        for scope in ["all", "default"] {
            sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0");
            sysctl(&format!("ipv4/conf/{scope}/send_redirects"), "0");
            sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0");
        }
    });
    space
}

/// Waits until the interfaces of this thread's namespace can send.
pub fn await_links() {
    let is_up = |line: &str| line.starts_with("lo ") || line.contains(" UP ");
    let list = || crate::try_run("ip", &["-brief", "link"], "").expect("ip");
    eventually(|| list().lines().all(is_up).then_some(()));
}

fn assign(device: &str, [v4, v6]: [IpAddr; 2]) -> String {
    format!(
        "address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device}\nlink set {device} up\n"
    )
}

fn default_routes([v4, v6]: [IpAddr; 2]) -> String {
    format!("route add default via {v4}\nroute add default via {v6}\n")
}

/// Puts `leaf` behind `parent`, where it answers for all the addresses of their link.
fn attach(
    parent: &Namespace,
    name: &str,
    leaf: &Namespace,
    gateway: [IpAddr; 2],
    own: [IpAddr; 2],
) {
    let mut commands = format!(
        "link add {name} type veth peer name eth0 netns {}\n",
        leaf.path()
    );
    let mut theirs = assign("eth0", own) + &default_routes(gateway);
    commands += &format!("link set {name} up\n");
    for ((gateway, own), length) in gateway.into_iter().zip(own).zip([24, 64]) {
        let network = ipnet::IpNet::new_assert(own, length).trunc();
        commands += &format!("address add {gateway} dev {name}\nroute add {own} dev {name}\n");
        commands += &format!("route add {network} via {own} dev {name} onlink\n");
        theirs += &format!("route add local {network} dev lo table 100\n");
    }
    parent.run(|| ip(&commands));
    leaf.run(|| {
        ip(&theirs);
        for version in ["-4", "-6"] {
            let rule = [version, "rule", "add", "iif", "eth0", "table", "100"];
            crate::try_run("ip", &rule, "").expect("a rule");
        }
    });
}

/// Turns GRO on and checksum offload off for a veth of this thread's namespace, as `ethtool -K` does. Its
/// peer can then run native XDP.
#[allow(unsafe_code)]
pub fn prepare_for_native_peer(name: &str) {
    const SET_TX_CHECKSUM: u32 = 0x17;
    const SET_GRO: u32 = 0x2c;
    let socket = socket2::Socket::new(socket2::Domain::IPV4, Type::DGRAM, None).expect("a socket");
    for mut command in [[SET_TX_CHECKSUM, 0], [SET_GRO, 1]] {
        let mut request = libc::ifreq {
            ifr_name: std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |&it| it as _)),
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_data: command.as_mut_ptr().cast(),
            },
        };
        // SAFETY: the request points to an `ethtool_value`, which outlives the call.
        let result =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
        assert_eq!(result, 0, "{name}: {}", std::io::Error::last_os_error());
    }
}
