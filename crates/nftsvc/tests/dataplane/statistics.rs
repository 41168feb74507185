//! Connection counters, and the use of the affinity set.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use nftsvc::nftwire::Connection;
use nftsvc::{
    Balancing, Config, Connections, Dataplane, Endpoint, Frontend, IpVersion, Masquerade, Policy,
    Port, Protocol, Service, Statistics,
};
use testkit::net::{Address, NODE, Network, Outcome, Transport};

use crate::fixtures::*;

const POD: &str = "10.244.9.9";
const STRANGER: &str = "203.0.113.9";

fn counting(config: Config, services: impl IntoIterator<Item = Service>) -> Dataplane {
    let mut dataplane = Dataplane::open(config.count_connections(true)).unwrap();
    dataplane.replace_all(services);
    drop(commit(&mut dataplane));
    dataplane
}

fn network() -> Network {
    testkit::isolate();
    Network::new()
}

fn statistics() -> Statistics {
    Statistics::read(&mut Connection::open().unwrap(), &Config::new()).unwrap()
}

fn counts(destination: &str) -> Connections {
    let statistics = statistics();
    let mut all = statistics.connections().unwrap().iter();
    all.find(|it| it.destination().to_string() == destination)
        .unwrap()
        .clone()
}

#[test]
fn every_kind_of_connection_counts_once_at_its_endpoint() {
    let v6 = |text: &str| text.address().ip();
    let service = |number: u32| {
        let ports = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(|protocol| {
            Port::new(protocol, 80)
                .frontend(Frontend::cluster_ip(vip(number)))
                .frontend(Frontend::cluster_ip(v6(&format!("fd00:96::{number}"))))
                .frontend(Frontend::node_port(30000 + number as u16).policy(Policy::Local))
                .endpoints(pods([2, 3]))
                .endpoint(Endpoint::local((NODE[0], 8080)))
                .endpoint(Endpoint::local((v6("fd00:244::2"), 8080)))
        });
        Service::new(format!("svc-{number}")).ports(ports)
    };
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        let network = network();
        let sticky = service(2).affinity(Duration::from_secs(60));
        let hashed = service(3).balancing(Balancing::FlowHash);
        let _dataplane = counting(
            config().masquerade(masquerade),
            [service(1), sticky, hashed],
        );

        let mut sent = BTreeMap::<(String, SocketAddr), u64>::new();
        for (transport, protocol) in Transport::ALL.into_iter().zip(["tcp", "udp", "sctp"]) {
            for number in 1..=3 {
                let mut open = |from: &str, to: String, frontend: Option<String>| {
                    let endpoint = network.open(transport, from, &*to).endpoint().unwrap();
                    let frontend = format!("{}/{protocol}", frontend.unwrap_or(to));
                    *sent.entry((frontend, endpoint)).or_default() += 1;
                };
                for from in [POD, STRANGER, "192.168.1.10"].repeat(2) {
                    open(from, format!("10.96.0.{number}:80"), None);
                    let node_port = format!("0.0.0.0:3000{number}");
                    open(from, format!("192.168.1.10:3000{number}"), Some(node_port));
                }
                open("fd00:244::9", format!("[fd00:96::{number}]:80"), None);
            }
        }
        let mut counted = BTreeMap::new();
        for frontend in statistics().connections().unwrap() {
            let used = frontend.endpoints().iter().filter(|(_, count)| *count > 0);
            counted.extend(
                used.clone()
                    .map(|&(to, count)| ((frontend.destination().to_string(), to), count)),
            );
            assert_eq!(frontend.total(), used.map(|(_, count)| count).sum());
        }
        assert_eq!(counted, sent);
    }
}

#[test]
fn later_packets_and_packets_that_end_here_do_not_count() {
    let network = network();
    let dns = Port::udp(53)
        .frontend(Frontend::cluster_ip(vip(1)))
        .endpoints(pods([2]));
    let own = Port::tcp(80)
        .frontend(Frontend::node_port(30080))
        .endpoint(Endpoint::local((NODE[0], 30080)))
        .endpoint(Endpoint::remote(([192, 168, 1, 11], 30080)));
    let services = [
        plain(1, [2]).port(dns),
        guarded(2, &["198.51.100.0/24"]),
        Service::new("own").port(own),
    ];
    let _dataplane = counting(config().node_port_addresses([net("0.0.0.0/0")]), services);

    let held = network.hold(Transport::Udp, POD, "10.96.0.1:53");
    (0..3).for_each(|_| assert!(held.ping().endpoint().is_some()));
    // A flow that gets no answer stays "new".
    (0..3).for_each(|_| _ = network.open(Transport::Udp, "10.244.9.9:5000", "10.96.0.1:53"));
    assert_eq!(counts("10.96.0.1:53/udp").total(), 2);

    assert_eq!(
        network.open(Transport::Tcp, STRANGER, "192.0.2.1:80"),
        Outcome::Dropped
    );
    assert_eq!(counts("192.0.2.1:80/tcp").total(), 0);

    assert_eq!(
        network.open(Transport::Tcp, POD, "192.168.1.11:30080"),
        Outcome::Untranslated
    );
    assert_eq!(counts("0.0.0.0:30080/tcp").total(), 0);
    (0..12).for_each(|_| _ = network.open(Transport::Tcp, POD, "192.168.1.10:30080"));
    assert_eq!(counts("0.0.0.0:30080/tcp").total(), 12);

    testkit::nft(
        "table ip netpol { chain c { type filter hook postrouting priority 200; drop; }; }",
    );
    assert_eq!(
        network.open(Transport::Tcp, POD, "10.96.0.1:80"),
        Outcome::Dropped
    );
    assert_eq!(counts("10.96.0.1:80/tcp").total(), 0);
}

#[test]
fn counts_survive_restarts_moving_slots_and_growth() {
    let network = network();
    let mut dataplane = counting(config(), [plain(1, 2..5)]);
    (0..60).for_each(|_| _ = network.open(Transport::Tcp, POD, "10.96.0.1:80"));
    let before = counts("10.96.0.1:80/tcp");
    assert!(before.endpoints().iter().all(|&(_, count)| count > 0));

    // The last endpoint moves into the first's slot, and `backends` outgrows its size.
    dataplane.upsert(plain(1, 3..5));
    drop(commit(&mut dataplane));
    (2..400).for_each(|number| dataplane.upsert(plain(number, 2..5)));
    drop(commit(&mut dataplane));
    assert_converged(&mut dataplane);
    drop(dataplane);
    let mut dataplane = counting(
        config().masquerade_all(true),
        [plain(1, 3..5).affinity(Duration::from_secs(9))],
    );
    let after = counts("10.96.0.1:80/tcp");
    assert_eq!(
        (after.total(), after.endpoints()),
        (60, &before.endpoints()[1..])
    );
    assert_eq!(statistics().connections().unwrap().len(), 1);

    dataplane.replace_all([Service::new("heir").port(port(1, [3]))]);
    drop(commit(&mut dataplane));
    let inherited = counts("10.96.0.1:80/tcp");
    assert_eq!(
        (
            inherited.service(),
            inherited.total(),
            inherited.endpoints()[0].1
        ),
        ("heir", 0, 0)
    );
}

#[test]
fn counting_can_be_turned_on_and_off_and_leaves_nothing() {
    let mut dataplane = running(everything());
    let without = listing();
    assert_eq!(statistics().connections(), None);
    assert!(!without.iter().any(|line| line.contains("count")));

    dataplane
        .set_config(config().count_connections(true))
        .unwrap();
    assert!(!commit(&mut dataplane).repaired());
    assert_eq!(
        statistics().connections().unwrap().len(),
        dataplane.routes().count()
    );
    assert_converged(&mut dataplane);

    dataplane.set_config(config()).unwrap();
    drop(commit(&mut dataplane));
    assert_eq!(listing(), without);
}

#[test]
fn counts_survive_a_trip_through_nft() {
    let network = network();
    let mut dataplane = counting(config(), everything());
    network.open(Transport::Tcp, POD, "10.96.0.1:80");
    let saved = testkit::nft("list ruleset");
    testkit::nft(&format!("flush ruleset\n{saved}"));
    drop(commit(&mut dataplane));
    network.open(Transport::Tcp, POD, "10.96.0.1:80");
    assert_eq!(counts("10.96.0.1:80/tcp").total(), 2);
}

#[test]
fn the_affinity_set_shows_how_full_it_is() {
    let network = network();
    assert_eq!(statistics(), Statistics::default());
    let mut dataplane = Dataplane::open(config().affinity_capacity(5)).unwrap();
    dataplane.upsert(plain(1, 2..5).affinity(Duration::from_secs(600)));
    drop(commit(&mut dataplane));
    let usage = || -> Vec<_> {
        let each = statistics().affinity().to_vec();
        each.iter()
            .map(|it| (it.version(), it.used(), it.capacity()))
            .collect()
    };
    for (clients, used) in [(0, 0), (3, 3), (9, 5)] {
        for host in 1..=clients {
            let outcome = network.open(Transport::Tcp, ([203, 0, 113, host], 0), "10.96.0.1:80");
            assert!(outcome.endpoint().is_some());
        }
        assert_eq!(usage(), [(IpVersion::V4, used, 5), (IpVersion::V6, 0, 5)]);
    }
}

#[test]
fn large_sets_of_counts_are_read_by_key() {
    testkit::isolate();
    let (network, config) = (Network::new(), config().count_connections(true));
    let mut dataplane = Dataplane::open(config.clone()).unwrap();
    let services = || (2..420).map(|it| plain(it, 1..51)).chain([plain(1, [257])]);
    dataplane.replace_all(services());
    drop(commit(&mut dataplane));
    (0..3).for_each(|_| _ = network.open(Transport::Tcp, "203.0.113.7", "10.96.0.1:80"));
    if !kernel_counts_elements("counts by key") {
        return;
    }

    let read = || {
        let statistics = Statistics::read(&mut Connection::open().unwrap(), &config);
        let mut restarted = Dataplane::open(config.clone()).unwrap();
        restarted.replace_all(services());
        assert!(commit(&mut restarted).transaction().is_empty());
        statistics.unwrap()
    };
    let statistics = testkit::inject::rewriting(read, |message| {
        let is_dump = u16::from_ne_bytes([message[6], message[7]]) & 0x300 == 0x300;
        let names_it = message.windows(16).any(|it| it == b"endpoint-counts\0");
        assert!(!(is_dump && names_it && message[16] == libc::NFPROTO_IPV4 as u8));
    });
    let all = statistics.connections().unwrap();
    let endpoints = all.iter().map(|it| it.endpoints().len());
    assert_eq!((all.len(), endpoints.sum()), (419, 418 * 50 + 1));
    let used = Vec::from_iter(all.iter().filter(|it| it.total() > 0));
    let pod = pods([257])[0].address();
    assert_eq!((used.len(), used[0].endpoints()), (1, &[(pod, 3)][..]));
}
