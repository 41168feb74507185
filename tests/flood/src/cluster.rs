//! The Services under test. Every address exists in both IP versions, numbered 0 and 1.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use nftsvc::{
    Config, Dataplane, Endpoint, Frontend, IpNet, IpVersion, Masquerade, Node, Pods, Policy, Port,
    Protocol, Service, SourceTranslation, Sources,
};
use testkit::net::{NODE, PODS, Transport};

/// How many Services can take traffic. Each has a number, and the lower one wins an address.
pub const SERVICES: u8 = 24;
/// There are fewer load-balancer addresses than Services, so they are contested.
pub const BALANCERS: u8 = 16;
/// The port of every cluster IP and load balancer.
pub const PORT: u16 = 80;
/// The ports of the endpoints.
pub const TARGET_PORTS: [u16; 2] = [8080, 8081];
/// A range of ports, which is one aligned block and two single ports. Its endpoints keep them.
pub const RANGE: RangeInclusive<u16> = 8064..=8081;
/// One port of each of those two kinds.
pub const RANGE_PORTS: [u16; 2] = [8079, 8081];
/// Source ranges of four prefix lengths. Outside clients of group 3, and the node, are in none.
pub const RANGES: [[&str; 2]; 4] = [
    ["198.18.0.0/24", "2001:db8::/48"],
    ["198.18.0.0/23", "2001:db8::/47"],
    ["198.18.2.0/25", "2001:db8:2::/64"],
    ["10.244.0.0/16", "fd00:244::/32"],
];
/// Enough idle Services to make the sized sets grow when they come, and shrink when they go.
const BALLAST: u16 = 2100;

/// One Service, with a cluster IP, a node port and a load balancer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    /// Host numbers. Even ones are on this node.
    pub endpoints: Vec<u8>,
    /// The load-balancer address that it claims.
    pub balancer: u8,
    /// The policy of the cluster IP.
    pub internal_local: bool,
    /// The policy of the other two.
    pub external_local: bool,
    /// Indexes into [`RANGES`].
    pub ranges: Option<Vec<usize>>,
    /// ClientIP affinity, which never times out during a run.
    pub affinity: bool,
    /// Whether the endpoints have [weights](Self::weight).
    pub weighted: bool,
    /// For all of its frontends.
    pub translation: Translation,
    /// A second port, on all of the node's addresses, with the load balancer's policy and ranges.
    pub host_port: bool,
    /// A third: [`RANGE`] on a load balancer of its own, with the same.
    pub port_range: bool,
}

/// Which source the endpoints see.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Translation {
    /// As the kind of frontend and the policy have it.
    #[default]
    Automatic,
    /// The client's.
    Keep,
    /// The node's.
    Masquerade,
    /// The node's for the clients in this one of the [`RANGES`].
    From(usize),
    /// The [`source_address`].
    Address,
}

impl Spec {
    /// Some are 0.
    pub fn weight(&self, host: u8) -> u16 {
        if self.weighted { (host % 5).into() } else { 1 }
    }
}

/// The whole cluster at one moment.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// By number.
    pub services: [Option<Arc<Spec>>; SERVICES as usize],
    /// Whether the idle Services of each IP version are there.
    pub ballast: [bool; 2],
}

impl State {
    /// The Service of this number.
    pub fn get(&self, number: u8) -> Option<&Spec> {
        self.services[usize::from(number)].as_deref()
    }

    /// The same state but for one Service.
    #[must_use]
    pub fn with(&self, number: u8, spec: impl Into<Option<Spec>>) -> Self {
        let mut state = self.clone();
        state.services[usize::from(number)] = spec.into().map(Arc::new);
        state
    }

    /// Everything, for `replace_all`.
    pub fn all(&self) -> impl Iterator<Item = Service> {
        let services = (0..SERVICES).filter_map(|number| Some(service(number, self.get(number)?)));
        services.chain(
            (0..2)
                .filter(|&version| self.ballast[version])
                .flat_map(ballast),
        )
    }

    /// Tells a dataplane that has `before` what differs, by the narrowest call.
    pub fn update(&self, before: &Self, dataplane: &mut Dataplane) {
        for number in 0..SERVICES {
            match (before.get(number), self.get(number)) {
                (old, new) if old == new => {}
                (_, None) => dataplane.remove(&id(number)),
                (Some(old), Some(new))
                    if !new.host_port
                        && !new.port_range
                        && *new
                            == (Spec {
                                endpoints: new.endpoints.clone(),
                                ..old.clone()
                            }) =>
                {
                    let endpoints = endpoints(number, new, None);
                    let set =
                        dataplane.set_endpoints(&id(number), protocol(number), PORT, endpoints);
                    set.expect("a known port");
                }
                (_, Some(new)) => dataplane.upsert(service(number, new)),
            }
        }
        for version in 0..2 {
            match (before.ballast[version], self.ballast[version]) {
                (false, true) => ballast(version).for_each(|idle| dataplane.upsert(idle)),
                (true, false) => ballast(version).for_each(|idle| dataplane.remove(idle.id())),
                _ => {}
            }
        }
    }
}

/// The settings for a node of [`testkit::net`].
pub fn config(masquerade: Masquerade) -> Config {
    Config::new()
        .node(Node::new().address(NODE[0]).address(NODE[1]))
        .pods(Pods::Networks(PODS.into()))
        .service_cidrs(["10.96.0.0/16", "fd00:96::/32"].map(network))
        .masquerade(masquerade)
}

/// Most Services are TCP.
pub fn transport(number: u8) -> Transport {
    match SERVICES - number {
        1 => Transport::Sctp,
        2 | 3 => Transport::Udp,
        _ => Transport::Tcp,
    }
}

/// Parses a constant.
pub fn network(text: &str) -> IpNet {
    text.parse().expect("a network")
}

/// The cluster IP of a Service.
pub fn cluster_ip(version: usize, number: u8) -> IpAddr {
    address(version, ([10, 96], [0xfd00, 0x96]), 0, number + 1)
}

/// The node port of a Service.
pub fn node_port(number: u8) -> u16 {
    30_000 + u16::from(number)
}

/// The host port of a Service.
pub fn host_port(number: u8) -> u16 {
    31_000 + u16::from(number)
}

/// The address at which a Service has its range of ports.
pub fn range_address(version: usize, number: u8) -> IpAddr {
    address(version, ([192, 0], [0xfd00, 0x192]), 3, number + 1)
}

/// What endpoints see under [`Translation::Address`].
pub fn source_address(version: usize) -> IpAddr {
    address(version, ([192, 0], [0xfd00, 0x192]), 4, 1)
}

/// A load-balancer address.
pub fn balancer(version: usize, balancer: u8) -> IpAddr {
    address(version, ([192, 0], [0xfd00, 0x192]), 2, balancer + 1)
}

/// A client outside the cluster.
pub fn outsider(version: usize, group: u8, host: u8) -> IpAddr {
    address(version, ([198, 18], [0x2001, 0xdb8]), group, host)
}

/// No two Services share an endpoint, so a connection that goes astray shows.
pub fn endpoint(version: usize, number: u8, host: u8) -> SocketAddr {
    let ip = address(version, ([10, 244], [0xfd00, 0x244]), number + 1, host);
    (ip, TARGET_PORTS[usize::from(host / 2 % 2)]).into()
}

/// A pod of this node that is no endpoint.
pub fn pod(version: usize, host: u8) -> IpAddr {
    endpoint(version, SERVICES, host).ip()
}

/// Whether an endpoint is on this node.
pub fn is_local(host: u8) -> bool {
    host.is_multiple_of(2)
}

fn address(version: usize, (v4, v6): ([u8; 2], [u16; 2]), subnet: u8, host: u8) -> IpAddr {
    match version {
        0 => [v4[0], v4[1], subnet, host].into(),
        _ => [v6[0], v6[1], subnet.into(), 0, 0, 0, 0, host.into()].into(),
    }
}

fn id(number: u8) -> String {
    format!("flood/{number:02}")
}

fn protocol(number: u8) -> Protocol {
    match transport(number) {
        Transport::Tcp => Protocol::Tcp,
        Transport::Udp => Protocol::Udp,
        Transport::Sctp => Protocol::Sctp,
    }
}

fn endpoints(number: u8, spec: &Spec, port: Option<u16>) -> impl Iterator<Item = Endpoint> {
    spec.endpoints.iter().flat_map(move |&host| {
        let place = if is_local(host) {
            Endpoint::local
        } else {
            Endpoint::remote
        };
        [0, 1].map(|version| {
            let mut address = endpoint(version, number, host);
            address.set_port(port.unwrap_or(address.port()));
            place(address).weight(spec.weight(host))
        })
    })
}

fn service(number: u8, spec: &Spec) -> Service {
    let policy = |local| {
        if local {
            Policy::Local
        } else {
            Policy::Cluster
        }
    };
    let (internal, external) = (policy(spec.internal_local), policy(spec.external_local));
    let sources = spec.ranges.as_ref().map_or_else(Sources::any, |ranges| {
        Sources::only(ranges.iter().flat_map(|&range| RANGES[range].map(network)))
    });
    let translated = |frontend: Frontend, version| {
        frontend.source_translation(match spec.translation {
            Translation::Automatic => SourceTranslation::Automatic,
            Translation::Keep => SourceTranslation::Keep,
            Translation::Masquerade => SourceTranslation::Masquerade,
            Translation::From(it) => {
                SourceTranslation::MasqueradeFrom(RANGES[it].map(network).into())
            }
            Translation::Address => SourceTranslation::Address(source_address(version)),
        })
    };
    let guarded = |frontend: &dyn Fn(usize) -> Frontend| {
        [0, 1].map(|it| {
            translated(frontend(it), it)
                .policy(external)
                .sources(sources.clone())
        })
    };
    let cluster_ips = [0, 1].map(|it| translated(Frontend::cluster_ip(cluster_ip(it, number)), it));
    let port = Port::new(protocol(number), PORT)
        .frontends(cluster_ips.map(|it| it.policy(internal)))
        .frontends(guarded(&|it| {
            Frontend::load_balancer(balancer(it, spec.balancer))
        }))
        .frontend(translated(Frontend::node_port(node_port(number)), 0).policy(external))
        .endpoints(endpoints(number, spec, None));
    let everywhere = [IpVersion::V4, IpVersion::V6].map(IpVersion::unspecified);
    let on_host = spec.host_port.then(|| {
        Port::new(protocol(number), host_port(number))
            .frontends(guarded(&|it| Frontend::host_port(everywhere[it])))
            .endpoints(endpoints(number, spec, None))
    });
    let range = spec.port_range.then(|| {
        Port::range(protocol(number), RANGE)
            .frontends(guarded(&|it| {
                Frontend::load_balancer(range_address(it, number))
            }))
            .endpoints(endpoints(number, spec, Some(*RANGE.start())))
    });
    let service = Service::new(id(number))
        .port(port)
        .ports(on_host)
        .ports(range);
    if spec.affinity {
        service.affinity(Duration::from_secs(86_400))
    } else {
        service
    }
}

fn ballast(version: usize) -> impl Iterator<Item = Service> {
    (0..BALLAST).map(move |index| {
        let [subnet, host] = (index + 256).to_be_bytes();
        let ip = address(version, ([10, 96], [0xfd00, 0x96]), subnet, host);
        let port = Port::tcp(PORT).frontend(Frontend::cluster_ip(ip));
        let nowhere = Endpoint::remote(endpoint(version, SERVICES + 1, 1));
        Service::new(format!("{version}/{index}")).port(port.endpoint(nowhere))
    })
}
