//! Turns a fuzzer's bytes into configurations, Services and packets.
//!
//! Zeros, which is also what follows the last byte, always give the plainest choice.

mod extras;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use arbitrary::Unstructured;
use nftsvc::{
    Balancing, FrontendKind, IpNet, IpVersion, Masquerade, Pods, Policy, Protocol, Readiness,
    SourceTranslation,
};

pub use self::extras::is_heavy;
use crate::spec::{
    At, ConfigSpec, EndpointSpec, FrontendSpec, NODE_NAME, Place, PortSpec, Probe, ServiceSpec,
};
use crate::world::{self, Octets};

const PROTOCOLS: [Protocol; 5] = {
    use Protocol::{Sctp, Tcp, Udp};
    [Tcp, Tcp, Tcp, Udp, Sctp]
};

/// The id of [`Generator::crowd`]. Changed at random, it could come to a million elements.
pub const CROWD: &str = "crowd";

pub struct Generator<'a> {
    bytes: Unstructured<'a>,
    /// Most addresses of a case have one IP version, so that they meet.
    usual: IpVersion,
    has_extras: bool,
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let mut generator = Self {
            bytes: Unstructured::new(bytes),
            usual: IpVersion::V4,
            has_extras: false,
        };
        let kind = generator.below(4);
        (generator.usual, generator.has_extras) = (world::VERSIONS[kind % 2], kind > 1);
        generator
    }

    pub fn usual(&self) -> IpVersion {
        self.usual
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.bytes.choose_index(count).unwrap_or(0)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn list<T>(&mut self, counts: &[usize], mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.pick(counts)).map(|_| item(self)).collect()
    }

    fn version(&mut self) -> IpVersion {
        match self.one_in(4) {
            true => self.pick(&world::VERSIONS),
            false => self.usual,
        }
    }

    /// Mostly from `usual`, but anything may stand anywhere.
    fn address(&mut self, usual: &[Octets]) -> IpAddr {
        let pool = match self.below(32) {
            31 => &world::UNUSABLE,
            29 | 30 => &world::CLUSTER_IPS[..],
            26..=28 => &world::EXTERNAL_IPS,
            25 => &world::PODS,
            _ => usual,
        };
        world::address(self.version(), self.pick(pool))
    }

    fn port_number(&mut self, usual: &[u16]) -> u16 {
        if self.one_in(64) {
            self.pick(&[0, u16::MAX])
        } else {
            self.pick(usual)
        }
    }

    fn networks(&mut self, counts: &[usize], pool: &[(Octets, u8)]) -> Vec<IpNet> {
        self.list(counts, |g| world::network(g.version(), g.pick(pool)))
    }

    pub fn config(&mut self) -> ConfigSpec {
        let primary = |version| world::address(version, world::PRIMARY);
        ConfigSpec {
            versions: match self.one_in(8) {
                true => vec![self.version()],
                false => world::VERSIONS.into(),
            },
            zone: self.pick(&[Some("a"), Some("b"), None]),
            primary: match self.one_in(6) {
                true => self.list(&[0, 1, 2], |g| g.address(&world::BOUND)),
                false => world::VERSIONS.map(primary).into(),
            },
            pods: match self.below(6) {
                0 => Pods::Unknown,
                1 => Pods::Interface("cbr0".into()),
                2 => Pods::InterfacePrefix(self.pick(&["pod-", "cbr0"]).into()),
                _ => Pods::Networks(self.networks(&[1, 1, 2, 3, 0], &world::POD_NETWORKS)),
            },
            masquerade: match self.one_in(2) {
                true => Masquerade::Sets,
                false => Masquerade::Mark(self.pick(&[14, 0, 31])),
            },
            masquerade_all: self.one_in(6),
            node_port_addresses: (self.one_in(3))
                .then(|| self.networks(&[1, 2, 3, 0], &world::NODE_NETWORKS)),
            service_cidrs: self.networks(&[0, 1, 2], &world::SERVICE_NETWORKS),
            left_alone: self.networks(&[0, 0, 0, 0, 1, 2], &world::SERVICE_NETWORKS),
            affinity_capacity: if self.one_in(6) { 2 } else { 1 << 18 },
            priorities: match self.one_in(6) {
                true => self.pick(&[[-199, -99, -198], [200, 150, 300], [-101, 1, 99]]),
                false => [-100, 0, 100],
            },
            count_connections: self.one_in(4) || self.extra(3),
            loopback_host_ports: self.extra(3),
        }
    }

    /// Changes a few settings, of those that can change.
    pub fn tweak_config(&mut self, config: &mut ConfigSpec) {
        let other = self.config();
        match self.below(8) {
            0 => config.zone = other.zone,
            1 => config.primary = other.primary,
            2 => (config.pods, config.masquerade_all) = (other.pods, other.masquerade_all),
            3 => config.masquerade = other.masquerade,
            4 => config.left_alone = other.left_alone,
            5 => config.node_port_addresses = other.node_port_addresses,
            6 => config.service_cidrs = other.service_cidrs,
            _ => {
                *config = ConfigSpec {
                    versions: config.versions.clone(),
                    affinity_capacity: config.affinity_capacity,
                    ..other
                }
            }
        }
    }

    pub fn id(&mut self) -> String {
        match self.below(32) {
            31 => String::new(),
            30 => "say \"é\"\\\n;\0".into(),
            29 => "a b:c".into(),
            // Too long for the kernel, and alike as far as it keeps them.
            long @ (27 | 28) => format!("{}{long}", "é".repeat(70)),
            plain => ["a", "b", "c", "d", "e"][plain % 5].into(),
        }
    }

    /// Services with distinct ids.
    pub fn services(&mut self) -> Vec<ServiceSpec> {
        let mut services: Vec<ServiceSpec> = Vec::new();
        for service in self.list(&[1, 2, 3, 4, 6, 0], Self::service) {
            services.retain(|other| other.id != service.id);
            services.push(service);
        }
        services
    }

    pub fn service(&mut self) -> ServiceSpec {
        let mut service = ServiceSpec {
            id: self.id(),
            affinity: self.affinity(),
            balancing: self.balancing(),
            unreadable: self.one_in(32),
            ports: self.list(&[1, 1, 1, 1, 2, 2, 3, 0], Self::port),
            ..ServiceSpec::removed("")
        };
        self.vary_service(&mut service);
        extras::lighten(&mut service);
        if !self.one_in(8) && !self.extra(4) {
            service
                .ports
                .dedup_by_key(|port| (port.protocol, port.number));
        }
        service
    }

    /// A Service with so many cluster IPs that every set with a size grows or shrinks.
    pub fn crowd(&mut self) -> ServiceSpec {
        let frontend = |index: u16| {
            let [high, low] = index.to_be_bytes();
            FrontendSpec {
                kind: FrontendKind::ClusterIp,
                at: At::Address(world::address(self.usual, [10, 96, 16 + high, low])),
                policy: Policy::Cluster,
                sources: None,
                translation: SourceTranslation::Automatic,
            }
        };
        let mut frontends: Vec<_> = (0..800).map(frontend).collect();
        frontends.truncate(self.pick(&[800, 767, 1]));
        let port = PortSpec {
            protocol: Protocol::Tcp,
            number: 80,
            last: 80,
            name: None,
            frontends,
            endpoints: self.list(&[1, 0, 4], |it| it.endpoint(false)),
        };
        ServiceSpec {
            ports: vec![port],
            affinity: self.extra(2).then_some(Duration::from_secs(600)),
            ..ServiceSpec::removed(CROWD)
        }
    }

    fn affinity(&mut self) -> Option<Duration> {
        let seconds = match self.below(64) {
            63 => self.pick(&[0, 365 * 86_400, 366 * 86_400 + 1]),
            48.. => self.pick(&[600, 10_800]),
            _ => return None,
        };
        Some(Duration::from_secs(seconds))
    }

    fn balancing(&mut self) -> Balancing {
        match self.one_in(16) {
            true => self.pick(&[Balancing::FlowHash, Balancing::SourceHash]),
            false => Balancing::Random,
        }
    }

    fn port(&mut self) -> PortSpec {
        let number = self.port_number(&world::PORTS);
        let mut port = PortSpec {
            protocol: self.pick(&PROTOCOLS),
            number,
            last: number,
            name: self.pick(&[None, None, Some("http"), Some("dns"), Some("80/tcp")]),
            frontends: self.list(&[1, 2, 3, 4, 6, 0], Self::frontend),
            endpoints: self.endpoints(),
        };
        self.vary_port(&mut port);
        let number = port.number;
        if let (Some(frontend), Some(endpoint)) =
            (port.frontends.first(), port.endpoints.first_mut())
            && self.one_in(16)
        {
            endpoint.address = match frontend.at {
                At::Address(ip) if !ip.is_loopback() => (ip, number).into(),
                At::Address(_) => endpoint.address,
                At::NodePort(number) => (world::address(self.usual, world::PRIMARY), number).into(),
            };
        }
        port
    }

    fn frontend(&mut self) -> FrontendSpec {
        use FrontendKind::{ClusterIp, ExternalIp, LoadBalancer, NodePort};
        if self.extra(5) {
            return self.host_port();
        }
        let kind = self.pick(&[ClusterIp, LoadBalancer, NodePort, ExternalIp]);
        let (at, guarded) = match kind {
            ClusterIp => (At::Address(self.address(&world::CLUSTER_IPS)), 32),
            NodePort => (At::NodePort(self.port_number(&world::NODE_PORTS)), 32),
            _ => (At::Address(self.address(&world::EXTERNAL_IPS)), 3),
        };
        FrontendSpec {
            kind,
            at,
            policy: self.policy(),
            sources: self.one_in(guarded).then(|| self.ranges()),
            translation: self.translation(),
        }
    }

    fn policy(&mut self) -> Policy {
        self.pick(&[Policy::Cluster, Policy::Cluster, Policy::Local])
    }

    fn ranges(&mut self) -> Vec<IpNet> {
        self.networks(&[1, 2, 3, 4, 0], &world::CLIENT_NETWORKS)
    }

    pub fn endpoints(&mut self) -> Vec<EndpointSpec> {
        let hinted = self.one_in(4);
        let mut endpoints = self.list(&[1, 2, 3, 4, 5, 0], |g| g.endpoint(hinted));
        // Around the sizes at which a ladder ends and a set grows.
        let more = match self.below(64) {
            63 => self.pick(&[130, 400, 800]),
            54.. => self.pick(&[5, 6, 7, 8, 9, 14, 16, 17, 33]),
            _ => return endpoints,
        };
        let (model, step) = (self.endpoint(hinted), 1 + self.below(3));
        endpoints.extend((0..more).map(|index: usize| {
            let [.., high, low] = (index + 1).to_be_bytes();
            let ip = world::address(self.usual, [10, 244, 16 + high, low]);
            EndpointSpec {
                address: SocketAddr::new(ip, 8080),
                place: if index.is_multiple_of(step) {
                    model.place
                } else {
                    Place::Remote
                },
                readiness: Readiness::Ready,
                ..model
            }
        }));
        endpoints
    }

    fn endpoint(&mut self, hinted: bool) -> EndpointSpec {
        use Readiness::{Down, Draining, Lingering, Ready};
        let mut hints = |ours: &'static [&str], both| match hinted {
            true => self.pick(&[ours, &["b"], both, ours, &["b"], &[]]),
            false => &[],
        };
        EndpointSpec {
            zones: hints(&["a"], &["a", "b"]),
            nodes: hints(&[NODE_NAME], &[]),
            address: SocketAddr::new(
                // What becomes of a packet for loopback is a matter of routing.
                Some(self.address(&world::PODS))
                    .filter(|ip| !ip.is_loopback())
                    .unwrap_or(self.usual.unspecified()),
                self.port_number(&[8080, 8080, 8080, 8080, 80, 30080]),
            ),
            place: self.pick(&[
                Place::Remote,
                Place::Local,
                Place::Remote,
                Place::Local,
                Place::Unplaced,
            ]),
            readiness: self.pick(&[
                Ready, Ready, Ready, Ready, Ready, Draining, Draining, Lingering, Down,
            ]),
            weight: 1,
            is_backup: self.extra(6),
        }
    }

    /// Changes one thing, as most updates do.
    pub fn tweak(&mut self, service: &mut ServiceSpec) {
        self.tweak_once(service);
        extras::lighten(service);
    }

    fn tweak_once(&mut self, service: &mut ServiceSpec) {
        let place = self.below(service.ports.len());
        let Some(port) = service.ports.get_mut(place) else {
            return service.ports.push(self.port());
        };
        if self.extra(3) {
            return self.tweak_extra(service, place);
        }
        let frontend = self.below(port.frontends.len());
        let endpoint = self.below(port.endpoints.len());
        match (
            self.below(16),
            port.frontends.get_mut(frontend),
            port.endpoints.get_mut(endpoint),
        ) {
            (1 | 2, _, Some(_)) => drop(port.endpoints.remove(endpoint)),
            (3, _, Some(endpoint)) => *endpoint = self.endpoint(false),
            (4, _, Some(endpoint)) => endpoint.readiness = self.endpoint(false).readiness,
            (5, Some(_), _) => drop(port.frontends.remove(frontend)),
            (6, Some(it), _) if it.policy == Policy::Local => it.policy = Policy::Cluster,
            (6, Some(it), _) => it.policy = Policy::Local,
            (7 | 8, Some(it), _) => it.sources = (!self.one_in(3)).then(|| self.ranges()),
            (9, ..) => port.frontends.push(self.frontend()),
            (10, ..) => {
                let width = port.last.saturating_sub(port.number);
                port.number = self.port_number(&world::PORTS);
                port.last = port.number.saturating_add(width);
            }
            (11, ..) => {
                service.affinity = self
                    .pick(&[Some(600), Some(60), None])
                    .map(Duration::from_secs)
            }
            (12, ..) => service.balancing = self.balancing(),
            (13, ..) => service.unreadable = !service.unreadable,
            (14, ..) => service.ports.push(self.port()),
            (15, ..) => drop(service.ports.remove(place)),
            _ => port.endpoints.push(self.endpoint(false)),
        }
    }

    /// Mostly at a frontend of `services`, or a near miss.
    pub fn probe(&mut self, services: &[ServiceSpec]) -> Probe {
        let ports = services.iter().flat_map(|service| &service.ports);
        let aims: Vec<_> = ports
            .flat_map(|port| port.frontends.iter().map(move |it| (port, it.at)))
            .collect();
        let aim = aims.get(self.below(aims.len()));
        let (mut protocol, mut ip, mut number) = match aim {
            Some(&(port, At::Address(ip))) if ip.is_unspecified() && self.has_extras => {
                let ip = world::address(IpVersion::of(ip), self.pick(&world::BOUND));
                (port.protocol, ip, port.number)
            }
            Some(&(port, At::Address(ip))) => (port.protocol, ip, port.number),
            Some(&(port, At::NodePort(number))) => {
                let pool = if self.one_in(2) {
                    &world::BOUND[..]
                } else {
                    &[world::PRIMARY]
                };
                (port.protocol, self.address(pool), number)
            }
            None => (Protocol::Tcp, self.address(&world::CLUSTER_IPS), 80),
        };
        if let Some((port, _)) = aim.filter(|it| it.0.number < it.0.last) {
            let width = port.last - port.number;
            let within = self.below(usize::from(width) + 1) as u16;
            let offsets = [0, width, within, within, width.wrapping_add(1), u16::MAX];
            number = number.wrapping_add(self.pick(&offsets));
        }
        if protocol == Protocol::Any && !self.one_in(4) || self.extra(12) {
            (protocol, number) = (self.pick(&PROTOCOLS), self.pick(&world::PORTS));
        }
        if self.extra(12) {
            ip = self.address(&world::EXTERNAL_IPS);
        }
        match self.below(16) {
            15 => protocol = self.pick(&PROTOCOLS),
            13 | 14 => ip = self.address(&world::CLUSTER_IPS),
            11 | 12 => number = self.pick(&[80, 53, 30080, 30081, 8080]),
            _ => {}
        }

        let version = IpVersion::of(ip);
        if ip.is_unspecified() || ip.is_multicast() {
            ip = world::address(version, world::PRIMARY);
        }
        let endpoints = aim.map_or(&[][..], |(port, _)| &port.endpoints);
        let endpoint = endpoints
            .get(self.below(endpoints.len()))
            .map(|it| it.address.ip());
        let routable =
            |ip: &IpAddr| !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback());
        let endpoint = endpoint
            .filter(routable)
            .filter(|&it| IpVersion::of(it) == version);
        let from = match (self.below(8), endpoint) {
            _ if ip.is_loopback() && !(ip.is_ipv4() && self.extra(4)) => ip,
            (7, Some(endpoint)) => endpoint,
            (5 | 6, _) => world::address(version, self.pick(&world::BOUND[..5])),
            (3 | 4, _) => world::address(version, self.pick(&world::PODS)),
            _ => world::address(version, self.pick(&world::CLIENTS)),
        };
        let number = number.max(1) * u16::from(protocol != Protocol::Any);
        Probe {
            protocol,
            source: SocketAddr::new(from, 40_000 + self.below(256) as u16),
            destination: SocketAddr::new(ip, number),
            interface: (!world::is_bound(from)).then(|| self.pick(&world::INTERFACES)),
        }
    }
}
