//! Which flows end and which stay: `docs/flows.md`, with real packets. This file has the fixtures.

mod cleanup;
mod connections;
mod streams;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{Config, Dataplane, Endpoint, Frontend, Node, Pods, Policy, Port, Protocol};
use nftsvc::{Readiness, Service, SourceTranslation, Sources};
use testkit::inject::{Answer, intercept};
use testkit::net::{Address, GATEWAY, Held, NODE, Network, Outcome, Transport};
use testkit::{nft, try_run};

use crate::fixtures::*;

const POD: &str = "10.244.9.9";
const STRANGER: &str = "203.0.113.7";
const BALANCER: &str = "192.0.2.1";

fn ip(text: &str) -> IpAddr {
    text.address().ip()
}

fn at(host: u8, port: u16) -> SocketAddr {
    ([10, 244, 1, host], port).into()
}

fn far(host: u8) -> Endpoint {
    Endpoint::remote(at(host, 8080))
}

fn near(host: u8) -> Endpoint {
    Endpoint::local(at(host, 8080))
}

fn balancer() -> Frontend {
    Frontend::load_balancer(ip(BALANCER))
}

fn one(protocol: Protocol, frontend: Frontend, endpoints: &[Endpoint]) -> Vec<Service> {
    let port = Port::new(protocol, 53).frontend(frontend);
    vec![Service::new("one").port(port.endpoints(endpoints.to_vec()))]
}

fn udp(frontend: Frontend, endpoints: &[Endpoint]) -> Vec<Service> {
    one(Protocol::Udp, frontend, endpoints)
}

/// How the changes of a test are made.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Daemon,
    /// Each by a process of its own.
    OneShot,
    /// The process dies after each commit, and the next one cleans up.
    Crashing,
}

struct Writer {
    life: Life,
    config: Config,
    dataplane: Dataplane,
}

impl Writer {
    fn open(config: &Config) -> Dataplane {
        let options = Dataplane::options().end_sctp_associations(true);
        options.open(config.clone()).unwrap()
    }

    /// Returns how many flows that ended.
    fn serve(&mut self, services: Vec<Service>) -> usize {
        if self.life != Life::Daemon {
            self.dataplane = Self::open(&self.config);
        }
        self.dataplane.set_config(self.config.clone()).unwrap();
        self.dataplane.replace_all(services.clone());
        let mut report = commit(&mut self.dataplane);
        if self.life == Life::Crashing {
            self.dataplane = Self::open(&self.config);
            self.dataplane.replace_all(services);
            report = commit(&mut self.dataplane);
            assert_eq!(report.transaction().to_string(), "");
        }
        report.into_flow_cleanup().run().unwrap().total()
    }
}

fn in_lives(lives: &[Life], test: impl Fn(&Network, &mut Writer)) {
    for &life in lives {
        println!("{life:?}");
        testkit::isolate();
        let network = Network::new();
        // Conntrack is on before our first commit, as on any real node.
        nft("table inet tracking { chain c { ct state new accept; }; }");
        let config = config().node(Node::new().address(NODE[0]).address(NODE[1]));
        let dataplane = Writer::open(&config);
        let mut writer = Writer {
            life,
            config,
            dataplane,
        };
        test(&network, &mut writer);
        assert_converged(&mut writer.dataplane);
    }
}

fn in_every_life(test: impl Fn(&Network, &mut Writer)) {
    in_lives(&[Life::Daemon, Life::OneShot, Life::Crashing], test);
}

/// A UDP stream that has reached this endpoint.
fn stream<'a>(
    network: &'a Network,
    from: impl Address,
    to: impl Address,
    endpoint: SocketAddr,
) -> Held<'a> {
    let flow = network.hold(Transport::Udp, from, to);
    assert_eq!(flow.ping().endpoint(), Some(endpoint));
    flow
}

/// Enters an established connection to the load balancer.
fn track(protocol_and_more: &str) {
    let entry = format!(
        "-I -p {protocol_and_more} -d {BALANCER} --sport 7 --dport 53 --state ESTABLISHED -t 600"
    );
    try_run("conntrack", &Vec::from_iter(entry.split(' ')), "").unwrap();
}

/// Has both sides ignore a SYN to a closed port, as a dead host does.
fn silence(network: &Network) {
    let rules =
        "table inet t { chain c { type filter hook output priority 0; tcp flags rst drop; }; }";
    for side in [&network.pods, &network.outside] {
        side.run(|| nft(rules));
    }
}
