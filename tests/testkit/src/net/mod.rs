//! A dual-stack node between outside clients and pods, and flows through it.
//!
//! ```text
//! outside: every other address ── eth0 [ node ] pods0 ── pods: 10.244.0.0/16, fd00:244::/32
//! ```
//!
//! Each side answers for all of its addresses, so any of them can be a client or an endpoint.
//!
//! ```
//! use testkit::net::{Network, Outcome, Transport};
//!
//! testkit::isolate();
//! let network = Network::new();
//! let outcome = network.open(Transport::Tcp, "203.0.113.7", "10.96.0.10:80");
//! assert_eq!(outcome, Outcome::Untranslated);
//! ```

mod flow;
mod sctp;
mod tap;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use ipnet::IpNet;
use socket2::{Domain, Protocol, Socket, Type};

pub use flow::{Address, Held, Outcome, Transport};

use crate::{Namespace, rtnetlink, sysctl};

/// The node's addresses on `eth0`, IPv4 first.
pub const NODE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 168, 1, 10)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 0x10)),
];

/// The node's addresses on `pods0`: the source that a pod sees of a masqueraded flow.
pub const GATEWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 244, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x244, 0, 0, 0, 0, 0, 1)),
];

/// The networks behind `pods0`.
pub const PODS: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 244, 0, 0)), 16),
    IpNet::new_assert(
        IpAddr::V6(Ipv6Addr::new(0xfd00, 0x244, 0, 0, 0, 0, 0, 0)),
        32,
    ),
];

const EVERYTHING: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0),
];

/// The three namespaces. It needs no program, and works in a user namespace.
pub struct Network {
    /// The namespace of the thread that made the network.
    pub node: Namespace,
    /// Behind `eth0`, the node's default route.
    pub outside: Namespace,
    /// Behind `pods0`. Even a pod's packet to itself goes through the node.
    pub pods: Namespace,
}

impl Network {
    /// Makes this thread's namespace the node. Call [`crate::isolate`] first.
    #[expect(clippy::new_without_default, reason = "it changes the namespace")]
    pub fn new() -> Self {
        assert!(
            crate::ISOLATED.get(),
            "call isolate() first, on this thread"
        );
        for (key, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            // Every refusal is sent, however many there are.
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "\n"),
        ] {
            sysctl(key, value);
        }
        trust_sources();
        Self {
            node: Namespace::current(),
            outside: attach(100, "eth0", NODE, EVERYTHING),
            pods: attach(101, "pods0", GATEWAY, PODS),
        }
    }

    /// The namespace that has this address.
    pub fn home(&self, address: IpAddr) -> &Namespace {
        let own = NODE.contains(&address) || GATEWAY.contains(&address);
        if own || address.is_loopback() || address.is_unspecified() {
            &self.node
        } else if PODS.iter().any(|pods| pods.contains(&address)) {
            &self.pods
        } else {
            &self.outside
        }
    }

    /// Listens on a TCP port of every pod, in both IP versions.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.pods.run(|| listen(port))
    }
}

/// A socket of this thread's namespace that is bound to `address`, be it assigned there or not.
pub fn bind(
    address: SocketAddr,
    kind: Type,
    protocol: Option<Protocol>,
) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, protocol)?;
    match address {
        SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
        SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
    }
    // Only for chosen ports: UDP would otherwise give two sockets the same free one.
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Listens on a TCP port of every address of this thread's namespace, in both IP versions.
pub fn listen(port: u16) -> TcpListener {
    let socket =
        bind((Ipv6Addr::UNSPECIFIED, port).into(), Type::STREAM, None).expect("a free port");
    socket.listen(4096).expect("listen");
    socket.into()
}

/// Whether an echo request from this thread's namespace is answered from where it was sent.
pub fn ping(from: IpAddr, to: IpAddr) -> bool {
    let id = fastrand::u16(..);
    let (protocol, request, reply, header) = match to {
        IpAddr::V4(_) => (Protocol::ICMPV4, 8, 0, 20),
        IpAddr::V6(_) => (Protocol::ICMPV6, 128, 129, 0),
    };
    // The sequence number makes the sum all ones. The kernel sums ICMPv6 itself.
    let words = [request << 8, !(request << 8), id, !id].map(u16::to_be_bytes);
    let socket = bind((from, 0).into(), Type::RAW, Some(protocol)).expect("a raw socket");
    let (socket, mut answer) = (std::net::UdpSocket::from(socket), [0; 64]);
    let patience = Some(std::time::Duration::from_millis(200));
    socket.set_read_timeout(patience).expect("a timeout");
    socket.send_to(&words.concat(), (to, 0)).expect("a route");
    let sender = socket.recv_from(&mut answer).map(|(_, sender)| sender.ip());
    sender.is_ok_and(|it| it == to) && answer[header] == reply
}

/// A new namespace inherits the machine's reverse path filter.
fn trust_sources() {
    sysctl("ipv4/conf/all/rp_filter", "0");
    sysctl("ipv4/conf/default/rp_filter", "0");
}

/// Makes the namespace of `networks`, at the other end of a new link.
fn attach(index: u32, name: &str, addresses: [IpAddr; 2], networks: [IpNet; 2]) -> Namespace {
    let side = Namespace::create();
    side.run(|| {
        trust_sources();
        sysctl("ipv6/conf/default/accept_redirects", "0");
    });
    rtnetlink::add_veth(index, name, &side);
    rtnetlink::set_up(index);
    side.run(|| {
        rtnetlink::set_up(index);
        rtnetlink::await_carrier(index);
        for everything in EVERYTHING {
            rtnetlink::add_route(index, everything);
            rtnetlink::accept_everything(name, everything);
        }
    });
    rtnetlink::await_carrier(index);
    for (address, network) in addresses.into_iter().zip(networks) {
        rtnetlink::add_address(index, address);
        rtnetlink::add_route(index, network);
    }
    side
}
