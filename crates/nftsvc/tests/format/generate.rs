//! Valid Services and settings that use everything that the builders can say.

use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use nftsvc::*;

pub struct Generator(Rng);

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.0.u8(..count) == 0
    }

    fn networks(&mut self, choices: &[&str]) -> Vec<IpNet> {
        let chosen = choices.iter().filter(|_| self.one_in(2));
        chosen.map(|it| it.parse().unwrap()).collect()
    }

    pub fn config(&mut self) -> Config {
        let node = Node::new().name("here").zone("near");
        let pods =
            Pods::Networks(self.networks(&["10.244.0.0/16", "10.250.0.7/32", "fd00:244::/64"]));
        let (name, prefix) = (
            Pods::Interface("br0".into()),
            Pods::InterfacePrefix("veth".into()),
        );
        let (v4, v6) = (IpVersion::V4, IpVersion::V6);
        let mut config = Config::new()
            .table_name(self.pick(&["nftsvc", "other"]))
            .ip_versions(self.pick(&[vec![v4, v6], vec![v4, v6], vec![v4], vec![v6]]))
            .node(
                node.address([192, 168, 1, 10])
                    .address(ip(true, [168, 1, 10])),
            )
            .pods(self.pick(&[Pods::Unknown, pods, name, prefix]))
            .masquerade(self.pick(&[
                Masquerade::default(),
                Masquerade::Mark(31),
                Masquerade::Sets,
            ]))
            .masquerade_all(self.one_in(4))
            .leave_alone(self.networks(&["169.254.20.10/32", "10.96.200.0/24", "fd00:99::/64"]))
            .affinity_capacity(self.pick(&[1 << 18, 1000]))
            .count_connections(self.one_in(3))
            .loopback_host_ports(self.one_in(3))
            .dnat_priority(self.pick(&[-100, -101]))
            .filter_priority(self.pick(&[0, -10]))
            .snat_priority(self.pick(&[100, 99]));
        if self.one_in(2) {
            config = config
                .service_cidrs(["10.96.0.0/16", "fd00:96::/64"].map(|it| it.parse().unwrap()));
        }
        if self.one_in(3) {
            config = config.node_port_addresses(self.networks(&["0.0.0.0/0", "fd00::/16"]));
        }
        if self.one_in(4) {
            config = config.lease(Duration::from_secs(600));
        }
        config
    }

    /// No two numbers give Services that claim one destination.
    pub fn service(&mut self, number: u8) -> Service {
        let id = self
            .pick(&["shop/web", "a \"%\n é", &"long".repeat(40)])
            .to_owned();
        let hashes = [Balancing::FlowHash, Balancing::SourceHash];
        let service = Service::new(format!("{id}-{number}"));
        let service = match self.0.u8(..4) {
            0 => service.affinity(Duration::from_millis(self.pick(&[1500, 600_000]))),
            1 => (service.balancing(self.pick(&hashes))).hash_buckets(self.pick(&[64, 128])),
            _ => service,
        };
        let versions = self.pick(&[&[false][..], &[true], &[false, true]]);
        let ports = Vec::from_iter((0..self.0.u16(1..4)).map(|it| self.port(number, it, versions)));
        let forwarding = self.pick(&[Forwarding::Nat, Forwarding::Nat, Forwarding::Direct]);
        service.forwarding(forwarding).ports(ports)
    }

    fn port(&mut self, service: u8, index: u16, versions: &[bool]) -> Port {
        let protocol = self.pick(&[Protocol::Tcp, Protocol::Tcp, Protocol::Udp, Protocol::Sctp]);
        let first = 1000 + 100 * u16::from(service) + 30 * index;
        let mut port = match self.0.u8(..8) {
            0 if index == 0 => Port::whole_address(),
            1 | 2 => Port::range(protocol, first..=first + self.pick(&[2, 24])),
            _ => Port::new(protocol, first),
        };
        if self.one_in(2) {
            port = port.name(format!("port {index}"));
        }
        let is_whole = port.protocol() == Protocol::Any;
        let target = if is_whole || self.one_in(2) {
            port.number()
        } else {
            8080
        };
        let has_cluster_ips = !self.one_in(4);
        let mut frontends = Vec::new();
        for &is_v6 in versions {
            let at = |net| ip(is_v6, [net, 0, service + 1]);
            let everywhere = if is_v6 {
                IpAddr::from([0; 16])
            } else {
                IpAddr::from([0; 4])
            };
            let host = if is_whole || self.one_in(2) {
                at(168)
            } else {
                everywhere
            };
            frontends.extend(has_cluster_ips.then(|| Frontend::cluster_ip(at(96))));
            for outer in [
                Frontend::load_balancer(at(1)),
                Frontend::external_ip(at(2)),
                Frontend::host_port(host),
            ] {
                let ranges = Sources::only(self.networks(&[
                    "203.0.113.0/24",
                    "198.51.100.7/32",
                    "2001:db8::/32",
                ]));
                let sources = self.pick(&[Sources::any(), Sources::any(), ranges]);
                frontends.extend(self.one_in(3).then(|| outer.sources(sources)));
            }
            let has_hints = self.one_in(4);
            let has_weights = self.one_in(3);
            for last in 0..self.pick(&[0, 1, 2, 3, 5, 10]) {
                let endpoint = self.endpoint((ip(is_v6, [244, 0, last + 1]), target), has_hints);
                let weight = if has_weights {
                    self.pick(&[0, 1, 2, 3, 6])
                } else {
                    1
                };
                port = port.endpoint(endpoint.weight(weight));
            }
        }
        frontends
            .extend((!is_whole && self.one_in(2)).then(|| Frontend::node_port(first + 29_000)));
        port.frontends(frontends.into_iter().map(|it| self.terms(it)))
    }

    fn terms(&mut self, frontend: Frontend) -> Frontend {
        let is_v6 = frontend.address().map_or(self.one_in(2), |it| it.is_ipv6());
        let translation = match self.0.u8(..10) {
            0 => SourceTranslation::Keep,
            1 => SourceTranslation::Masquerade,
            2 => SourceTranslation::MasqueradeFrom(
                self.networks(&["10.88.0.0/16", "fd00:88::/64"]).into(),
            ),
            3 => SourceTranslation::Address(ip(is_v6, [168, 1, 99])),
            _ => SourceTranslation::Automatic,
        };
        let policy = self.pick(&[Policy::Cluster, Policy::Local]);
        frontend.policy(policy).source_translation(translation)
    }

    fn endpoint(&mut self, address: (IpAddr, u16), has_hints: bool) -> Endpoint {
        use Readiness::{Down, Draining, Lingering, Ready};
        let places = [
            Endpoint::local(address),
            Endpoint::remote(address),
            Endpoint::unplaced(address),
        ];
        let endpoint = (self.pick(&places).backup(self.one_in(6)))
            .readiness(self.pick(&[Ready, Ready, Ready, Ready, Draining, Lingering, Down]));
        match has_hints {
            true => (endpoint.for_zones([self.pick(&["near", "far"])]))
                .for_nodes(self.one_in(2).then_some("here")),
            false => endpoint,
        }
    }
}

fn ip(is_v6: bool, [a, b, c]: [u8; 3]) -> IpAddr {
    match is_v6 {
        true => [0xfd00, a.into(), 0, 0, 0, 0, b.into(), c.into()].into(),
        false => [10, a, b, c].into(),
    }
}
