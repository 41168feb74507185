//! Consistent hashing, by real packets through several nodes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use nftsvc::{Balancing, Config, Endpoint, Frontend, Masquerade, Node, Port, Service};
use testkit::net::{NODE, Network, Transport};

use crate::fixtures::*;

const LOAD_BALANCER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0x1b, 0, 0, 0, 0, 1);

/// Those hosts are local that `is_local` says.
fn web(balancing: Balancing, hosts: &[u8], is_local: fn(u8) -> bool) -> Service {
    let endpoints = hosts.iter().flat_map(|&host| {
        let v6 = Ipv6Addr::new(0xfd00, 0x244, 1, 0, 0, 0, 0, host.into());
        let place = if is_local(host) {
            Endpoint::local
        } else {
            Endpoint::remote
        };
        [IpAddr::from([10, 244, 1, host]), v6.into()].map(|ip| place((ip, 8080)))
    });
    let port = Port::udp(53)
        .frontend(Frontend::load_balancer([192, 0, 2, 1]))
        .frontend(Frontend::load_balancer(LOAD_BALANCER_V6))
        .frontend(Frontend::node_port(30053))
        .endpoints(endpoints);
    Service::new("web").balancing(balancing).port(port)
}

/// Where a new node that has been through this history sends each flow.
fn picks(
    config: Config,
    history: &[Service],
    flows: &[(SocketAddr, SocketAddr)],
) -> Vec<SocketAddr> {
    testkit::isolate();
    let network = Network::new();
    let mut dataplane = nftsvc::Dataplane::open(config.node(Node::new().address(NODE[0]))).unwrap();
    for service in history {
        dataplane.upsert(service);
        drop(commit(&mut dataplane));
    }
    let open = |&(from, to)| network.open(Transport::Udp, from, to).endpoint().unwrap();
    flows.iter().map(open).collect()
}

/// From as many clients, in turn to the two load balancers and the node port.
fn flows(count: u16) -> Vec<(SocketAddr, SocketAddr)> {
    let flow = |number: u16| {
        let [high, low] = number.to_be_bytes();
        let v4 = SocketAddr::from(([100, 64, high, low], 2000 + number));
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0xa, 0, 0, 0, 1, number);
        match number % 3 {
            0 => (v4, ([192, 0, 2, 1], 53).into()),
            1 => (v4, (NODE[0], 30053).into()),
            _ => ((v6, 2000).into(), (LOAD_BALANCER_V6, 53).into()),
        }
    };
    (0..count).map(flow).collect()
}

#[test]
fn nodes_with_different_histories_pick_alike() {
    for balancing in [Balancing::FlowHash, Balancing::SourceHash] {
        let flows = flows(120);
        let fresh = picks(
            config(),
            &[web(balancing, &[1, 2, 3, 4, 5], |_| false)],
            &flows,
        );
        let history = [
            web(Balancing::Random, &[9, 5, 7], |_| true),
            web(balancing, &[5, 8, 2, 11, 12, 13, 14, 15, 16, 17], |_| true),
            web(balancing, &[], |_| true),
            web(balancing, &[4, 2], |_| true),
            web(balancing, &[5, 3, 1, 4, 2], |host| host % 2 == 0),
        ];
        let config = config().masquerade(Masquerade::Sets).table_name("other");
        assert_eq!(picks(config, &history, &flows), fresh);
        assert_eq!(fresh.iter().collect::<BTreeSet<_>>().len(), 10);
    }
}

#[test]
fn only_the_flows_of_an_endpoint_that_goes_move() {
    for balancing in [Balancing::FlowHash, Balancing::SourceHash] {
        let flows = flows(400);
        let all = web(balancing, &[1, 2, 3, 4, 5, 6, 7, 8], |_| false);
        let fewer = web(balancing, &[1, 2, 4, 5, 6, 7, 8], |_| false);
        let before = picks(config(), std::slice::from_ref(&all), &flows);
        let after = picks(config(), &[all, fewer], &flows);

        let gone = ["10.244.1.3:8080", "[fd00:244:1::3]:8080"].map(|it| it.parse().unwrap());
        let pairs = || before.iter().zip(&after);
        assert!(pairs().all(|(before, after)| (before != after) == gone.contains(before)));
        let moved: Vec<_> = pairs().filter(|(a, b)| a != b).map(|(_, to)| to).collect();
        assert!(
            (30..=70).contains(&moved.len()),
            "{} of 400, not about an eighth",
            moved.len()
        );
        assert!(
            moved.iter().collect::<BTreeSet<_>>().len() >= 10,
            "they spread over the rest"
        );
    }
}

#[test]
fn a_source_hash_ignores_the_port_and_the_frontend() {
    let targets = [([192, 0, 2, 1], 53).into(), (NODE[0], 30053).into()];
    let flow = |port: u16| {
        (
            ([100, 64, 0, 1], port).into(),
            targets[usize::from(port % 2)],
        )
    };
    let flows: Vec<_> = (2000..2040).map(flow).collect();
    for (balancing, distinct) in [(Balancing::SourceHash, 1), (Balancing::FlowHash, 4)] {
        let picks = picks(
            config(),
            &[web(balancing, &[1, 2, 3, 4], |_| false)],
            &flows,
        );
        assert_eq!(picks.iter().collect::<BTreeSet<_>>().len(), distinct);
    }
}

#[test]
fn other_services_pay_one_lookup_however_many_ways_of_picking_there_are() {
    use nftsvc::explain::{Explainer, Packet};
    // The rules that a packet tries in the chain `pick`, and all other chains that it passes.
    let way = |services: Vec<Service>| {
        let compiled = nftsvc::compile(&config(), services).unwrap();
        let packet = Packet::tcp([10, 244, 9, 9], (vip(1), 80));
        let found = Explainer::new(&config(), compiled.tables())
            .explain(&packet)
            .unwrap();
        let steps = found.outcomes().iter().flat_map(|outcome| outcome.trace());
        let whole = |name| compiled.tables()[0].chain(name).unwrap().rules().to_vec();
        let (pick, others): (Vec<_>, Vec<_>) = steps.partition(|step| step.chain() == "pick");
        let tried = whole("pick")
            .iter()
            .position(|it| Some(it) == pick[0].rule());
        (
            tried,
            Vec::from_iter(others.iter().map(|it| whole(it.chain()))),
        )
    };
    let all = vec![
        plain(1, 2..5),
        plain(2, 2..5).balancing(Balancing::FlowHash),
        plain(3, 2..5).balancing(Balancing::SourceHash),
        plain(4, 2..50),
        plain(5, 2..5).affinity(std::time::Duration::from_secs(60)),
    ];
    assert_eq!(way(all), way(vec![plain(1, 2..5)]));
}
