//! Compares connections from the node to a pod: direct, through nftables, and through eBPF.
//!
//! As root: `cargo bench -p nftsvc-bpf --bench connect`. One thread is both client and server, so a figure is the
//! whole path's processor time, with no wake-up in it. The ways take turns, in short rounds.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use nftsvc::{Config, Dataplane, Endpoint, Frontend, Pods, Port, Service};
use nftsvc_bpf::SocketLb;
use socket2::SockRef;
use testkit::net::{GATEWAY, Network, PODS};

const SERVICES: u16 = 5000;
const ENDPOINTS: u8 = 5;
const ROUNDS: usize = 200;
const TURN: usize = 100;

fn cluster_ip(service: u16) -> SocketAddr {
    let [high, low] = service.to_be_bytes();
    ([10, 96, high, low], 80).into()
}

fn endpoint(service: u16, index: u8) -> SocketAddr {
    let [high, low] = (256 + service * u16::from(ENDPOINTS) + u16::from(index)).to_be_bytes();
    ([10, 244, high, low], 8080).into()
}

fn service(number: u16) -> Service {
    let endpoints = (0..ENDPOINTS).map(|index| Endpoint::remote(endpoint(number, index)));
    let port = Port::tcp(80).frontend(Frontend::cluster_ip(cluster_ip(number).ip()));
    Service::new(format!("bench/{number}")).port(port.endpoints(endpoints))
}

/// A node of its own, so that no way pays for another's conntrack entries.
struct Way {
    name: &'static str,
    network: Network,
    listener: TcpListener,
    targets: Vec<SocketAddr>,
    /// Microseconds, one for each round: to connect, for a request, and for a one-request connection.
    samples: [Vec<f64>; 3],
}

impl Way {
    fn new(name: &'static str, cgroup: Option<&Path>, targets: Vec<SocketAddr>) -> Self {
        testkit::isolate();
        let network = Network::new();
        let config = Config::new().pods(Pods::Networks(PODS.into()));
        let mut dataplane = Dataplane::open(config.clone()).expect("a dataplane");
        dataplane.replace_all((1..=SERVICES).map(service));
        let report = match cgroup {
            Some(cgroup) => SocketLb::open(cgroup, &config)
                .expect("eBPF")
                .commit(&mut dataplane),
            None => dataplane.commit(),
        };
        drop(report.expect("a commit"));
        // The route to the endpoint gives a socket the gateway's address; that to a cluster IP does not.
        let listener = network.listen(8080);
        let (client, _server, _) = connect(&listener, targets[0]);
        let is_translated = client.local_addr().expect("an address").ip() != GATEWAY[0];
        assert_eq!(is_translated, name == "nftables");
        Self {
            name,
            network,
            listener,
            targets,
            samples: Default::default(),
        }
    }

    fn take_turn(&mut self) {
        let mut targets = self.targets.iter().cycle();
        let mut open = || connect(&self.listener, *targets.next().expect("a target"));
        let figures = self.network.node.run(|| {
            let (mut connecting, mut whole) = (Vec::new(), Vec::new());
            for _ in 0..TURN {
                let start = Instant::now();
                let (client, server, took) = open();
                request(&client, &server);
                drop((client, server));
                whole.push(micros(start.elapsed()));
                connecting.push(micros(took));
            }
            let (client, server, _) = open();
            let time_request = |_| {
                let start = Instant::now();
                request(&client, &server);
                micros(start.elapsed())
            };
            [connecting, (0..TURN).map(time_request).collect(), whole].map(median)
        });
        for (samples, figure) in self.samples.iter_mut().zip(figures) {
            samples.push(figure);
        }
    }
}

/// Also returns how long `socket()` and `connect()` took.
fn connect(listener: &TcpListener, to: SocketAddr) -> (TcpStream, TcpStream, Duration) {
    let start = Instant::now();
    let client = TcpStream::connect(to).expect("a connection");
    let took = start.elapsed();
    SockRef::from(&client)
        .set_linger(Some(Duration::ZERO))
        .expect("SO_LINGER");
    (client, listener.accept().expect("a connection").0, took)
}

fn request(client: &TcpStream, server: &TcpStream) {
    let mut message = [0; 100];
    for (mut from, mut to) in [(client, server), (server, client)] {
        from.write_all(&message)
            .and_then(|()| to.read_exact(&mut message))
            .expect("a message");
    }
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    testkit::cgroup::main(|cgroup| {
        let used = SERVICES / 2;
        let endpoints = (0..ENDPOINTS).map(|index| endpoint(used, index)).collect();
        let mut ways = [
            Way::new("direct", None, endpoints),
            Way::new("nftables", None, vec![cluster_ip(used)]),
            Way::new("eBPF", Some(cgroup), vec![cluster_ip(used)]),
        ];
        for round in 0..ROUNDS {
            (0..3).for_each(|turn| ways[(round + turn) % 3].take_turn());
        }
        println!(
            "| Path | Connect, µs | Requests/s, one connection | Requests/s, a connection each |"
        );
        println!("| --- | --- | --- | --- |");
        for way in &ways {
            // The median of the rounds, and of each round's ratio to the direct way's same round.
            let [connect, kept, fresh] = [0, 1, 2].map(|figure| {
                let pairs = way.samples[figure].iter().zip(&ways[0].samples[figure]);
                let ratio = median(pairs.map(|(own, direct)| own / direct).collect());
                let time = median(way.samples[figure].clone());
                match figure {
                    0 => format!("{time:.1} ({:+.1}%)", 100.0 * (ratio - 1.0)),
                    _ => format!("{:.0} ({:+.1}%)", 1e6 / time, 100.0 * (1.0 / ratio - 1.0)),
                }
            });
            println!("| {} | {connect} | {kept} | {fresh} |", way.name);
        }
    });
}
