//! What the fuzzers have found, each in its smallest form.

use std::net::SocketAddr;
use std::time::Duration;

use nftsvc::{
    Balancing, Config, Dataplane, Endpoint, Frontend, Masquerade, Node, Pods, Policy, Port,
    Protocol, Service,
};
use nftwire::Connection;
use nftwire::eval::{Fate, Outcome};
use nftwire::memory::Ruleset;
use nftwire::prelude::*;
use semantics::packets::interpret;
use semantics::spec::Probe;
use semantics::world;

const HOUR: Duration = Duration::from_secs(3600);

fn send(config: &Config, service: &Service, from: [u8; 4], to: SocketAddr) -> Outcome {
    let compiled = nftsvc::compile(config, [service.clone()]).unwrap();
    let probe = Probe {
        protocol: Protocol::Tcp,
        source: (from, 40_000).into(),
        destination: to,
        interface: (from != world::PRIMARY).then_some("eth0"),
    };
    let [outcome] = interpret(compiled.tables(), &probe).try_into().unwrap();
    outcome
}

#[test]
fn a_node_port_that_is_its_own_endpoint_masquerades_in_both_modes() {
    let own = (world::PRIMARY, 30080).into();
    let port = Port::tcp(80)
        .frontend(Frontend::node_port(30080))
        .endpoint(Endpoint::local(own));
    let service = Service::new("web").port(port);
    for mode in [Masquerade::default(), Masquerade::Sets] {
        let config = Config::new()
            .node(Node::new().address(world::PRIMARY))
            .masquerade(mode);
        let outcome = send(&config, &service, world::PRIMARY, own);
        assert_eq!(
            (outcome.fate(), outcome.source()),
            (Fate::Delivered, None),
            "{mode:?}"
        );
    }
}

#[test]
fn a_local_frontend_that_is_its_own_remote_endpoint_serves_pods_and_drops_the_rest() {
    let own: SocketAddr = ([192, 168, 1, 11], 80).into();
    let frontend = Frontend::load_balancer(own.ip()).policy(Policy::Local);
    let port = Port::tcp(80)
        .frontend(frontend)
        .endpoint(Endpoint::remote(own));
    let service = Service::new("web").port(port);
    let config = Config::new().pods(Pods::Networks(vec!["10.244.0.0/16".parse().unwrap()]));
    let fates = [world::PODS[0], world::PRIMARY, world::CLIENTS[0]]
        .map(|from| send(&config, &service, from, own).fate());
    assert_eq!(fates, [Fate::Sent, Fate::Sent, Fate::Dropped]);
}

#[test]
fn a_local_frontend_refuses_if_its_only_endpoint_is_itself_and_takes_no_new_client() {
    let own: SocketAddr = (world::PRIMARY, 80).into();
    let port = Port::tcp(80)
        .frontend(Frontend::external_ip(own.ip()).policy(Policy::Local))
        .endpoint(Endpoint::local(own).weight(0));
    let service = Service::new("web").port(port).affinity(HOUR);
    let outcome = send(&Config::new(), &service, world::CLIENTS[0], own);
    assert_eq!(outcome.fate(), Fate::Rejected(nftwire::Reject::TcpReset));
}

#[test]
fn a_range_keeps_its_seats_through_the_repair_of_its_frontend() {
    testkit::isolate();
    let pods = (1..=3).map(|pod| Endpoint::local(([10, 244, 1, pod], 100)));
    let port = Port::range(Protocol::Tcp, 100..=109)
        .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
        .endpoints(pods);
    let mut dataplane = Dataplane::open(Config::new()).unwrap();
    dataplane.upsert(Service::new("web").port(port).affinity(HOUR));
    drop(dataplane.commit().unwrap());
    let seats = || {
        let table = Connection::open().unwrap().table(Family::Ip, "nftsvc");
        table
            .unwrap()
            .unwrap()
            .set("range-seats-00")
            .unwrap()
            .clone()
    };
    let before = seats();
    assert_eq!(before.len(), 3);
    testkit::nft("flush set ip nftsvc ranges");
    assert!(dataplane.repair().unwrap().is_some());
    assert_eq!(seats(), before);
}

#[test]
fn an_adopted_service_is_repaired_if_only_its_outside_clients_have_affinity_left() {
    testkit::isolate();
    let port = Port::tcp(80)
        .frontend(Frontend::external_ip([192, 0, 2, 1]).policy(Policy::Local))
        .endpoint(Endpoint::local(([10, 244, 1, 1], 80)));
    let mut first = Dataplane::open(Config::new()).unwrap();
    first.upsert(Service::new("web").port(port).affinity(HOUR));
    drop(first.commit().unwrap());
    let chains = || {
        let table = Connection::open().unwrap().table(Family::Ip, "nftsvc");
        let table = table.unwrap().unwrap();
        let names = table.chains().map(|it| it.name().to_owned());
        let mut names = Vec::from_iter(names.filter(|it| it.starts_with("affinity-")));
        names.sort();
        names
    };
    let [cluster, local] = chains().try_into().unwrap();
    testkit::nft(&format!("flush chain ip nftsvc {cluster}"));
    drop(Dataplane::open(Config::new()).unwrap().commit().unwrap());
    assert_eq!(chains(), [local]);
}

#[test]
fn a_restart_writes_nothing_where_a_hash_leaves_endpoints_without_a_bucket() {
    let pods = (1..=1100).map(|port| ([10, 244, (port / 256) as u8, port as u8], port));
    let port = Port::tcp(80)
        .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
        .endpoints(pods.map(Endpoint::local));
    let ruleset = Ruleset::new();
    let open = || {
        let options = Dataplane::options().connection(Connection::in_memory(&ruleset));
        options.open(Config::new()).unwrap()
    };
    let mut first = open();
    first.upsert(
        Service::new("web")
            .port(port)
            .balancing(Balancing::FlowHash),
    );
    let report = first.commit().unwrap();
    let kinds = Vec::from_iter(report.problems().iter().map(|it| it.kind()));
    assert_eq!(kinds, [nftsvc::ProblemKind::IdleEndpoint]);
    assert!(first.routes().all(|route| route.endpoints().len() < 1024));
    assert_eq!(open().commit().unwrap().transaction().to_string(), "");
}

#[test]
fn a_key_whose_byte_order_is_not_the_sets_reads_back_as_it_was_built() {
    testkit::isolate();
    let mut table = Table::new(Family::Ip, "orders");
    let numbers = table.add_set(Set::new(
        "numbers",
        payload::at::<u32>(nftwire::Base::Network, 0),
    ));
    let chain = table.add_chain(Chain::new("check"));
    table[&chain].push(Rule::new().when(numgen::random(2).in_set(&numbers)).drop());
    let mut kernel = Connection::open().unwrap();
    kernel.reconcile(&table).unwrap();
    assert_eq!(kernel.ruleset().unwrap(), [table]);
}

#[test]
fn a_count_of_elements_that_no_memory_holds_is_only_a_hint() {
    let mut table = Table::new(Family::Ip, "hints");
    let ports = table.add_set(Set::new("ports", th::DPORT));
    table[&ports].reserve(usize::MAX);
    table[&ports].insert(80);
    assert_eq!(table[&ports].len(), 1);
}
