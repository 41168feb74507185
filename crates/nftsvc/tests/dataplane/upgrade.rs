//! Every release must adopt the tables of every layout, with nothing lost.
//!
//! `layout-N/` holds what version N left in the kernel for its Services after some changes: `*.nft`
//! is `nft list ruleset`, and `*.clients` is where each client's packets went. They are a
//! record. Never edit them or make them anew; a new layout gets a folder of its own.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{
    Balancing, Config, Dataplane, Editor, Endpoint, Forwarding, Frontend, Masquerade, Node, Policy,
    Port, Protocol, Service, SourceTranslation, Sources,
};
use testkit::net::{NODE, Network, Outcome, Transport};
use testkit::nft;

use crate::fixtures::{assert_converged, commit, config, net, owners};

fn settings(masquerade: Masquerade) -> Config {
    config()
        .node(Node::new().address(NODE[0]).address(NODE[1]))
        .service_cidrs([net("10.96.0.0/12"), net("fd00:96::/32")])
        .masquerade(masquerade)
        .count_connections(true)
}

fn both(v4: &str, v6: &str, host: u8) -> [IpAddr; 2] {
    [v4, v6].map(|prefix| format!("{prefix}{host}").parse().unwrap())
}

/// Even pods are on this node.
fn port(port: Port, host: u8, pods: impl IntoIterator<Item = u8>) -> Port {
    let endpoints = pods.into_iter().flat_map(|pod| {
        let place = [Endpoint::local, Endpoint::remote][usize::from(pod % 2)];
        both("10.244.1.", "fd00:244:1::", pod).map(|ip| place(SocketAddr::new(ip, 8080)))
    });
    port.frontends(both("10.96.0.", "fd00:96::", host).map(Frontend::cluster_ip))
        .endpoints(endpoints)
}

fn services(first_pod: u8) -> Vec<Service> {
    let day = Duration::from_secs(86_400);
    let pods = |count: u8| first_pod..first_pod + count;
    let office = Sources::only(["198.51.100.0/29", "2001:db8:a::/125", "203.0.113.7/32"].map(net));
    let balancers = both("192.0.2.", "2001:db8:1b::", 2).map(|ip| {
        Frontend::load_balancer(ip)
            .sources(office.clone())
            .policy(Policy::Local)
    });
    let edge = port(Port::tcp(80).name("http"), 2, pods(5))
        .frontends(balancers)
        .frontend(Frontend::node_port(30080).policy(Policy::Local));
    let external = both("192.0.2.", "2001:db8:1b::", 6).map(Frontend::external_ip);
    vec![
        Service::new("shop/sticky")
            .port(port(Port::udp(53), 1, pods(10)))
            .affinity(day),
        Service::new("shop/edge").port(edge).affinity(day),
        Service::new("shop/hashed")
            .port(port(Port::tcp(80), 3, pods(4)))
            .balancing(Balancing::SourceHash),
        Service::new("shop/wide").port(port(Port::tcp(80), 4, pods(12))),
        Service::new("shop/empty").port(port(Port::tcp(80), 5, [])),
        Service::new("a \"name\"\n100% odd é")
            .port(port(Port::sctp(9), 6, [1]).frontends(external)),
        Service::new("long-".repeat(60))
            .port(port(Port::tcp(80), 7, pods(3)))
            .affinity(day),
    ]
}

/// What layout 2 can say, and layout 1 could not.
fn additions(first_pod: u8) -> Vec<Service> {
    let day = Duration::from_secs(86_400);
    let at = |host| both("192.0.2.", "2001:db8:1b::", host).map(Frontend::external_ip);
    let pods = |count: u8, number: u16| {
        let ips =
            (first_pod..first_pod + count).flat_map(|it| both("10.244.2.", "fd00:244:2::", it));
        ips.map(move |ip| Endpoint::local((ip, number)))
    };
    let weighted = || {
        pods(3, 8080)
            .zip([1, 1, 3, 3, 0, 0])
            .map(|(it, weight)| it.weight(weight))
    };
    let one = |name, port: Port, frontends: [Frontend; 2], to| {
        Service::new(name).port(port.frontends(frontends).endpoints(pods(1, to)))
    };
    let office = ["198.51.100.0/30", "2001:db8:a::/126"].map(net);
    let guarded = at(11).map(|it| it.sources(Sources::only(office)));
    let media = Port::range(Protocol::Udp, 10000..=20000).frontends(guarded);
    let on_all = ["0.0.0.0", "::"].map(|it| Frontend::host_port(it.parse::<IpAddr>().unwrap()));
    let translated =
        |host, how: SourceTranslation| at(host).map(|it| it.source_translation(how.clone()));
    let [v4, v6] = at(17);
    let [from_v4, from_v6] = both("192.0.2.", "2001:db8:1b::", 77).map(SourceTranslation::Address);
    let given = [
        v4.source_translation(from_v4),
        v6.source_translation(from_v6),
    ];
    let some = translated(18, SourceTranslation::MasqueradeFrom(office.into()));
    let local = at(19).map(|it| it.policy(Policy::Local));
    vec![
        one("host", Port::tcp(8443), on_all, 443),
        Service::new("range")
            .port(media.endpoints(pods(3, 10000)))
            .affinity(day),
        one("shifted", Port::range(Protocol::Tcp, 79..=82), at(12), 8079),
        one("whole", Port::whole_address(), at(13), 0),
        Service::new("weighted-hash")
            .port(Port::tcp(80).frontends(at(14)).endpoints(weighted()))
            .balancing(Balancing::SourceHash)
            .hash_buckets(64),
        Service::new("weighted-sticky")
            .port(Port::tcp(80).frontends(at(15)).endpoints(weighted()))
            .affinity(day),
        one(
            "kept",
            Port::tcp(80),
            translated(16, SourceTranslation::Keep),
            8080,
        ),
        one("given", Port::tcp(80), given, 8080),
        one("some", Port::tcp(80), some, 8080),
        one("direct", Port::tcp(80), local, 8080).forwarding(Forwarding::Direct),
    ]
}

fn services_of_layout_2(first_pod: u8) -> Vec<Service> {
    [services(first_pod), additions(first_pod)].concat()
}

fn probe(network: &Network, protocol: &str, from: &str, to: &str) -> String {
    let transport = Transport::ALL
        .into_iter()
        .find(|t| format!("{t:?}") == protocol);
    match network.open(transport.unwrap(), from, to) {
        Outcome::Reached { endpoint, source } => format!("{endpoint} from {source}"),
        other => format!("{other:?}"),
    }
}

fn assert_fare_as_recorded(network: &Network, clients: &str) {
    assert!(clients.lines().count() > 100);
    for line in clients.lines() {
        let [protocol, from, to, outcome] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert_eq!(probe(network, protocol, from, to), outcome, "{line}");
    }
}

fn adopts(masquerade: Masquerade, services: Vec<Service>, tables: &str, clients: &str) {
    testkit::isolate();
    let network = Network::new();
    nft(tables);
    assert!(connections(masquerade) > 0);
    assert_fare_as_recorded(&network, clients);
    let counted = connections(masquerade);

    // First as a program that knows no Service, then as their owner.
    let mut dataplane = Dataplane::open(settings(masquerade)).unwrap();
    let found = owners(&dataplane);
    assert_eq!(found.len(), services.len());
    assert_eq!(commit(&mut dataplane).changes().len(), 0);
    dataplane.replace_all(services);
    assert_eq!(commit(&mut dataplane).changes().len(), 0);
    assert_eq!(
        (owners(&dataplane), connections(masquerade)),
        (found, counted)
    );
    assert_fare_as_recorded(&network, clients);
    assert_converged(&mut dataplane);

    // The record remembers clients of pods 1 and 2, which had gone. They must not take them back.
    let pods = (1..13).filter(|pod| *pod != 2);
    let sticky = Service::new("shop/sticky").port(port(Port::udp(53), 1, pods));
    dataplane.upsert(sticky.affinity(Duration::from_secs(86_400)));
    drop(commit(&mut dataplane));
    assert_fare_as_recorded(&network, clients);
}

fn connections(masquerade: Masquerade) -> u64 {
    let mut kernel = nftwire::Connection::open().unwrap();
    let statistics = nftsvc::Statistics::read(&mut kernel, &settings(masquerade)).unwrap();
    statistics
        .connections()
        .unwrap()
        .iter()
        .map(|frontend| frontend.total())
        .sum()
}

#[test]
fn layout_1_with_a_mark_is_adopted() {
    let tables = include_str!("layout-1/mark.nft");
    adopts(
        Masquerade::Mark(14),
        services(3),
        tables,
        include_str!("layout-1/mark.clients"),
    );
}

#[test]
fn layout_1_without_a_mark_is_adopted() {
    let tables = include_str!("layout-1/sets.nft");
    adopts(
        Masquerade::Sets,
        services(3),
        tables,
        include_str!("layout-1/sets.clients"),
    );
}

#[test]
fn layout_2_with_a_mark_is_adopted() {
    let tables = include_str!("layout-2/mark.nft");
    let clients = include_str!("layout-2/mark.clients");
    adopts(
        Masquerade::Mark(14),
        services_of_layout_2(3),
        tables,
        clients,
    );
}

#[test]
fn layout_2_without_a_mark_is_adopted() {
    let tables = include_str!("layout-2/sets.nft");
    let clients = include_str!("layout-2/sets.clients");
    adopts(Masquerade::Sets, services_of_layout_2(3), tables, clients);
}

#[test]
fn editors_go_on_with_their_tables_of_layout_2() {
    testkit::isolate();
    nft(include_str!("layout-2/editor.nft"));
    let mut editor = Editor::open(settings(Masquerade::Sets)).unwrap();
    for service in additions(3) {
        let rival = Service::new("rival").ports(service.get_ports().to_vec());
        assert_eq!(
            editor.put(rival).unwrap_err().kind(),
            nftsvc::ErrorKind::Conflict
        );
        assert_eq!(editor.put(service.clone()).unwrap().changes().len(), 0);
        assert_eq!(editor.remove(service.id()).unwrap().changes().len(), 1);
    }
    assert_eq!(editor.routes().unwrap(), []);
}
