//! The network of one way. All addresses are IPv4, and all neighbours are fixed.
//!
//! ```text
//! client ── eth0 [ first ] eth1 ── [ second ] ── pod      and from the second back to the client
//!                  eth2 ── sink    for the first node's time alone
//!                  eth3 ── sink    for traffic that is for no Service
//! ```
//!
//! A generic program on a veth sends only where it receives. So its first node has the client for a sink,
//! and no second node.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command};

use nftsvc::{Config, Dataplane, Endpoint, Forwarding, Frontend, Pods, Policy, Port, Service};
use nftsvc_bpf::direct::{self, DirectReturn};
use testkit::{Namespace, ip, lan};

const SERVICES: u32 = 1000;
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(172, 20, 0, 1);
pub const NO_SERVICE: Ipv4Addr = Ipv4Addr::new(172, 20, 3, 2);

/// The load balancers and their one endpoint each: in the sink, in a pod that drops, and in one that answers.
pub const BALANCERS: [(Ipv4Addr, Ipv4Addr); 3] = [
    (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(10, 254, 0, 2)),
    (Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(10, 255, 0, 3)),
    (Ipv4Addr::new(192, 0, 2, 3), Ipv4Addr::new(10, 255, 0, 2)),
];

/// A frame to it is dropped as soon as it arrives.
const NOBODY: &str = "02:00:00:00:ff:ff";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The first node drops everything in XDP. This is what making the frames costs.
    Nothing,
    KubeProxy(&'static str),
    Nftables,
    Direct {
        native: bool,
    },
}

pub const GENERIC: Way = Way::Direct { native: false };

pub struct Lab {
    pub way: Way,
    pub client: Namespace,
    pub nodes: [Namespace; 2],
    pub pod: Namespace,
    pub sink: Namespace,
}

/// Makes the network `172.20.NUMBER.0/24`, in which `a` is 1 and `b` is 2. Without `is_heard`, `b` drops all.
fn join(number: u8, a: (&Namespace, &str), b: (&Namespace, &str), is_heard: bool) {
    let mac = |end: u8| format!("02:00:00:00:{number:02x}:{end:02x}");
    let peer = format!("peer name {} address {} netns {}", b.1, mac(2), b.0.path());
    (a.0).run(|| {
        ip(&format!(
            "link add {} address {} type veth {peer}",
            a.1,
            mac(1)
        ))
    });
    let heard = if is_heard { mac(2) } else { NOBODY.into() };
    for ((space, name), own, other, theirs) in [(a, 1, 2, heard), (b, 2, 1, mac(1))] {
        space.run(|| {
            ip(&format!(
                "address add 172.20.{number}.{own}/24 dev {name}\nlink set {name} up\n\
                 neigh add 172.20.{number}.{other} lladdr {theirs} dev {name}"
            ))
        });
    }
}

impl Lab {
    pub fn new(way: Way) -> Self {
        let [client, first, second, pod, sink] = [(); 5].map(|()| {
            let space = lan::host();
            space.run(|| testkit::sysctl("ipv6/conf/default/disable_ipv6", "1"));
            space
        });
        join(0, (&client, "eth0"), (&first, "eth0"), true);
        join(1, (&first, "eth1"), (&second, "eth0"), true);
        join(2, (&first, "eth2"), (&sink, "eth2"), false);
        join(3, (&first, "eth3"), (&sink, "eth3"), false);
        join(4, (&second, "pods0"), (&pod, "eth0"), true);
        join(5, (&second, "back"), (&client, "back"), true);
        client.run(|| {
            ip(&format!(
                "route add default via 172.20.0.2\nlink add feed up type veth peer name source\n\
                 link set source up\naddress add 172.20.6.1/24 dev feed\n\
                 neigh add 172.20.6.2 lladdr {NOBODY} dev feed"
            ))
        });
        first.run(|| {
            // Raw frames need GRO to come in, also without a program.
            lan::prepare_for_native_peer("eth0");
            ip(
                "route add default via 172.20.0.1\nroute add 10.255.0.0/24 via 172.20.1.2\n\
                route add 10.254.0.0/24 via 172.20.2.2",
            )
        });
        second.run(|| {
            ip(&format!(
                "route add default via 172.20.5.2\nroute add 10.255.0.2 via 172.20.4.2\n\
                 route add 10.255.0.3 dev pods0\nneigh add 10.255.0.3 lladdr {NOBODY} dev pods0"
            ))
        });
        pod.run(|| ip("address add 10.255.0.2 dev eth0\nroute add default via 172.20.4.1"));
        client.run(|| lan::prepare_for_native_peer("eth0"));
        if way == GENERIC {
            let sink = format!("neigh add 172.20.0.3 lladdr {NOBODY} dev eth0");
            first.run(|| {
                ip(&format!(
                    "{sink}\nroute replace 10.254.0.0/24 via 172.20.0.3"
                ))
            });
        }
        if way == (Way::Direct { native: true }) {
            first.run(|| lan::prepare_for_native_peer("eth1"));
            second.run(|| lan::prepare_for_native_peer("eth0"));
            sink.run(|| lan::prepare_for_native_peer("eth2"));
        }
        for space in [&client, &first, &second, &pod, &sink] {
            space.run(lan::await_links);
        }
        let nodes = [first, second];
        Self {
            way,
            client,
            nodes,
            pod,
            sink,
        }
    }

    /// Gives both nodes their rules. kube-proxy does so in the background.
    pub fn serve(&self) -> Vec<Child> {
        let serve = |(is_second, node): (bool, &Namespace)| {
            node.run(|| match self.way {
                Way::Nothing => None,
                Way::KubeProxy(mode) => Some(start_kube_proxy(mode)),
                _ => {
                    self.commit(is_second);
                    None
                }
            })
        };
        [false, true]
            .into_iter()
            .zip(&self.nodes)
            .filter_map(serve)
            .collect()
    }

    fn commit(&self, is_second: bool) {
        let pods = Pods::Networks(vec!["10.128.0.0/9".parse().expect("a network")]);
        let config = Config::new().pods(pods);
        let mut dataplane = Dataplane::open(config.clone()).expect("a dataplane");
        let at = |start: [u8; 4], index| Ipv4Addr::from(u32::from_be_bytes(start) + index);
        for index in 0..SERVICES {
            let endpoints =
                (0..5).map(|it| Endpoint::remote((at([10, 128, 0, 1], 5 * index + it), 8080)));
            let port = Port::tcp(80).frontend(Frontend::cluster_ip(at([10, 96, 0, 1], index)));
            dataplane.upsert(Service::new(index.to_string()).port(port.endpoints(endpoints)));
        }
        let (forwarding, policy) = match self.way {
            Way::Direct { .. } => (Forwarding::Direct, Policy::Local),
            _ => (Forwarding::Nat, Policy::Cluster),
        };
        for (index, (address, pod)) in BALANCERS.into_iter().enumerate() {
            let place = if is_second && index > 0 {
                Endpoint::local
            } else {
                Endpoint::remote
            };
            let endpoint = place(SocketAddr::from((pod, 8080)));
            let frontend = Frontend::load_balancer(address).policy(policy);
            let ports = [Port::tcp(80), Port::udp(80)];
            let ports = ports.map(|it| it.frontend(frontend.clone()).endpoint(endpoint.clone()));
            dataplane.upsert(
                Service::new(address.to_string())
                    .forwarding(forwarding)
                    .ports(ports),
            );
        }
        let Way::Direct { native } = self.way else {
            return drop(dataplane.commit().expect("a commit"));
        };
        let interfaces = &["eth0", "eth1", "eth2"][..if is_second || !native { 1 } else { 3 }];
        let direct = DirectReturn::options()
            .generic(!native)
            .open(interfaces, &config);
        drop((dataplane.commit_beside(&mut direct.expect("XDP"))).expect("a commit"));
        let status = direct::status(&config).expect("a status").expect("XDP");
        assert!(status.interfaces().all(|it| it.1 == native));
    }
}

/// The script ends when the rules are there.
fn start_kube_proxy(mode: &str) -> Child {
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../benches/scale/leave_rules.py"
    );
    let mut command = Command::new("python3");
    command.args(["-B", script, mode, &SERVICES.to_string()]);
    command.args(BALANCERS.map(|(address, pod)| format!("{address}={pod}")));
    command.spawn().expect("python3")
}
