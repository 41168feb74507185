//! Explanations, held to what real packets do.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::explain::{Choice, Explainer, Explanation, Fate, Packet, Reason};
use nftsvc::nftwire::Connection;
use nftsvc::{
    Balancing, Config, Endpoint, ErrorKind, Frontend, FrontendKind, Masquerade, Pods, Policy, Port,
    Protocol, Service,
};
use testkit::net::{Address, GATEWAY, Network, Outcome, Transport};

use crate::fixtures::*;

const POD: &str = "10.244.9.9";
const STRANGER: &str = "203.0.113.9";

fn packet(from: &str, to: &str) -> Packet {
    Packet::tcp(from.address().ip(), to.address())
}

fn compiled(config: &Config, services: impl IntoIterator<Item = Service>) -> Explainer {
    Explainer::new(config, nftsvc::compile(config, services).unwrap().tables())
}

fn from_kernel() -> Explainer {
    Explainer::read(&mut Connection::open().unwrap(), &Config::new()).unwrap()
}

fn ask(explainer: &Explainer, from: &str, to: &str) -> Explanation {
    explainer.explain(&packet(from, to)).unwrap()
}

fn services() -> Vec<Service> {
    let local = |frontend: Frontend| frontend.policy(Policy::Local);
    let edge = port(4, [1])
        .frontend(local(Frontend::node_port(30080)))
        .frontend(local(Frontend::external_ip([198, 18, 0, 1])))
        .endpoint(Endpoint::local(([10, 244, 9, 9], 8080)));
    let away = Port::tcp(80)
        .frontends([Frontend::cluster_ip(vip(5)), Frontend::node_port(30081)].map(local))
        .endpoints(pods([2]));
    vec![
        plain(1, 2..5),
        plain(2, []),
        guarded(3, &["198.51.100.0/24"]),
        Service::new("edge").port(edge),
        Service::new("away").port(away),
    ]
}

#[test]
fn each_end_of_a_packet_has_its_reason() {
    use {Fate::*, Reason::*};
    let explainer = compiled(&config(), services());
    for (to, service, fate, words) in [
        (
            "192.0.2.1:80",
            Some("svc-3"),
            Dropped(SourceRanges),
            "dropped: 203.0.113.9 is outside the source ranges of svc-3",
        ),
        (
            "10.96.0.2:80",
            Some("svc-2"),
            Refused(NoEndpoints),
            "svc-2 has no usable endpoint",
        ),
        (
            "10.96.0.5:80",
            Some("away"),
            Dropped(NoLocalEndpoints),
            "Local policy for its cluster IP",
        ),
        (
            "192.168.1.10:30081",
            Some("away"),
            Dropped(NoLocalEndpoints),
            "Local policy for outside clients",
        ),
        (
            "10.96.0.1:81",
            None,
            Refused(NoSuchPort),
            "svc-1, which has no port 81/tcp",
        ),
        (
            "10.96.0.99:80",
            None,
            Dropped(UnassignedAddress),
            "no Service has it",
        ),
        ("192.0.2.1:81", None, Untouched, "routed as usual"),
        ("192.168.1.10:22", None, Untouched, "the node itself"),
        (
            "192.168.1.11:30080",
            None,
            Untouched,
            "edge has node port 30080, but 192.168.1.11",
        ),
    ] {
        let found = ask(&explainer, STRANGER, to);
        assert_eq!(
            (found.service(), found.fate()),
            (service, Some(fate)),
            "{found:#}"
        );
        assert_eq!(found.choice(), None);
        assert!(found.to_string().contains(words), "{found}");
    }
}

#[test]
fn it_names_the_frontend_and_gives_the_odds() {
    let explainer = compiled(&config(), services());
    for (from, to, kind) in [
        (POD, "10.96.0.1:80", FrontendKind::ClusterIp),
        ("198.51.100.1", "192.0.2.1:80", FrontendKind::LoadBalancer),
        (STRANGER, "198.18.0.1:80", FrontendKind::ExternalIp),
        (STRANGER, "192.168.1.10:30080", FrontendKind::NodePort),
    ] {
        let found = ask(&explainer, from, to);
        let (found_kind, destination) = found.frontend().unwrap();
        assert_eq!(
            (found_kind, destination.port()),
            (kind, to.address().port())
        );
        assert_eq!(found.choice(), Some(Choice::Random));
    }
    for (service, count) in [
        (plain(1, 2..5), 3),
        (plain(1, 2..22), 20),
        (plain(1, 2..7).affinity(Duration::from_secs(60)), 5),
    ] {
        let found = ask(&compiled(&config(), [service]), POD, "10.96.0.1:80");
        assert_eq!(
            (found.endpoints().len(), found.outcomes().len()),
            (count, count)
        );
        let even = |odds: f64| (odds * count as f64 - 1.0).abs() < 1e-3;
        assert!(found.outcomes().iter().all(|it| even(it.odds())), "{found}");
    }
}

#[test]
fn it_foretells_real_packets_from_files_and_from_the_kernel() {
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        let mut dataplane = running(services());
        let (network, config) = (Network::new(), config().masquerade(masquerade));
        dataplane.set_config(config.clone()).unwrap();
        drop(commit(&mut dataplane));
        let explainers = [compiled(&config, services()), from_kernel()];
        let mut fates = BTreeSet::new();
        for from in [POD, "10.244.9.10", STRANGER, "198.51.100.1", "192.168.1.10"] {
            for to in [
                "10.96.0.1:80",
                "10.96.0.1:81",
                "10.96.0.2:80",
                "10.96.0.4:80",
                "10.96.0.5:80",
                "10.96.0.99:80",
                "192.0.2.1:80",
                "198.18.0.1:80",
                "198.18.0.2:80",
                "192.168.1.10:30080",
                "192.168.1.10:30081",
            ] {
                let seen = network.open(Transport::Tcp, from, to);
                for explainer in &explainers {
                    let found = ask(explainer, from, to);
                    assert!(
                        foretold(&found).contains(&seen),
                        "{from} to {to}: {seen:?}\n{found:#}"
                    );
                    fates.extend(found.outcomes().iter().map(|it| it.fate()));
                }
            }
        }
        assert!(fates.len() >= 10, "{fates:?}");
    }
}

fn foretold(explanation: &Explanation) -> Vec<Outcome> {
    let outcomes = explanation.outcomes().iter().map(|it| match it.fate() {
        // The node itself is the endpoint at the gateway's address, and sees the client.
        Fate::Endpoint(to) if it.is_masqueraded() && to.ip() != GATEWAY[0] => {
            Outcome::reached(to, GATEWAY[0])
        }
        Fate::Endpoint(to) => Outcome::reached(to, explanation.packet().source()),
        Fate::Refused(_) => Outcome::Refused,
        Fate::Dropped(_) => Outcome::Dropped,
        _ => Outcome::Untranslated,
    });
    outcomes.collect()
}

#[test]
fn it_knows_the_clients_that_the_kernel_remembers() {
    let _dataplane = running([plain(1, 2..8).affinity(Duration::from_secs(600))]);
    let reached = Network::new().open(Transport::Tcp, POD, "10.96.0.1:80");
    let explainer = from_kernel();

    let known = ask(&explainer, POD, "10.96.0.1:80");
    assert_eq!(known.choice(), Some(Choice::Remembered));
    assert_eq!(known.fate(), reached.endpoint().map(Fate::Endpoint));
    let new = ask(&explainer, STRANGER, "10.96.0.1:80");
    assert_eq!(
        (new.choice(), new.endpoints().len()),
        (Some(Choice::RandomThenRemembered), 6)
    );
}

#[test]
fn it_computes_the_kernels_hashes() {
    let _dataplane = running([
        plain(1, 2..8).balancing(Balancing::FlowHash),
        plain(2, 2..8).balancing(Balancing::SourceHash),
    ]);
    let (network, explainer) = (Network::new(), from_kernel());
    for (to, choice) in [
        ("10.96.0.1:80", Choice::FlowHash),
        ("10.96.0.2:80", Choice::SourceHash),
    ] {
        for host in 1..20 {
            let from = SocketAddr::from(([203, 0, 113, host], 2000 + u16::from(host)));
            let packet = Packet::tcp(from.ip(), to.address()).source_port(from.port());
            let found = explainer.explain(&packet).unwrap();
            let reached = network.open(Transport::Tcp, from, to).endpoint().unwrap();
            assert_eq!(
                (found.choice(), found.endpoints()),
                (Some(choice), vec![reached])
            );
        }
    }
    let any_port = ask(&explainer, STRANGER, "10.96.0.1:80");
    assert_eq!(
        (any_port.choice(), any_port.endpoints().len()),
        (Some(Choice::FlowHash), 6)
    );
    let sum: f64 = any_port.outcomes().iter().map(|it| it.odds()).sum();
    assert!((sum - 1.0).abs() < 1e-9);
}

#[test]
fn it_tells_what_the_rules_do_and_not_what_was_meant() {
    let _dataplane = running([plain(1, [2])]);
    testkit::nft("insert rule ip nftsvc services ip saddr 203.0.113.9 drop");
    let found = ask(&from_kernel(), STRANGER, "10.96.0.1:80");
    assert_eq!(found.fate(), Some(Fate::Dropped(Reason::OtherRule)));
    assert!(
        found.to_string().contains("rule 1 of chain \"services\""),
        "{found}"
    );
}

#[test]
fn other_tables_take_part_when_they_are_given() {
    let _dataplane = running([plain(1, [2, 3])]);
    testkit::nft(
        "table inet netpol {
            chain source-ranges { type filter hook forward priority 10; ip daddr 10.244.0.3 drop; }
            chain ports { type nat hook prerouting priority -90; tcp dport 81 dnat ip to 10.244.0.7:80; }
            chain slow { type filter hook forward priority 11; tcp dport 82 limit rate 1/second drop; }
        }",
    );
    let explainer = Explainer::new(&config(), &Connection::open().unwrap().ruleset().unwrap());
    let found = ask(&explainer, POD, "10.96.0.1:80");
    let ends: Vec<_> = found
        .outcomes()
        .iter()
        .map(|it| (it.destination(), it.fate()))
        .collect();
    let [allowed, denied] = ["10.244.0.2:8080", "10.244.0.3:8080"].map(Address::address);
    assert_eq!(
        ends,
        [
            (allowed, Fate::Endpoint(allowed)),
            (denied, Fate::Dropped(Reason::OtherRule))
        ]
    );
    assert_eq!((found.fate(), found.endpoints()), (None, vec![allowed]));

    let redirected = Fate::Redirected("10.244.0.7:80".address());
    assert_eq!(
        ask(&explainer, POD, "192.0.2.9:81").fate(),
        Some(redirected)
    );
    let unknown = explainer.explain(&packet(POD, "192.0.2.9:82")).unwrap_err();
    assert_eq!(unknown.step().unwrap().chain(), "slow");
}

#[test]
fn pods_are_recognised_by_the_interface() {
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        let config = config()
            .pods(Pods::Interface("cbr0".into()))
            .masquerade(masquerade);
        let explainer = compiled(&config, [plain(1, [2])]);
        let masqueraded =
            |packet: Packet| explainer.explain(&packet).unwrap().outcomes()[0].is_masqueraded();
        assert!(!masqueraded(
            packet(POD, "10.96.0.1:80").arriving_on("cbr0")
        ));
        assert!(masqueraded(packet(POD, "10.96.0.1:80").arriving_on("eth0")));
        assert!(masqueraded(packet(POD, "10.96.0.1:80")));
        assert!(masqueraded(packet("192.168.1.10", "10.96.0.1:80")));
    }
}

#[test]
fn odd_questions_get_plain_answers() {
    let explainer = compiled(&config(), everything());
    let found = ask(&explainer, POD, "10.96.0.6:80");
    assert_eq!(found.service(), Some("a \"name\"\n100% odd é"));
    assert_eq!(found.to_string().lines().count(), 2, "{found}");

    let own = Packet::new(Protocol::Sctp, [203, 0, 113, 9], ([198, 18, 0, 1], 9));
    let fate = explainer.explain(&own).unwrap().fate();
    assert_eq!(fate, Some(Fate::Endpoint(own.destination())));
    assert_eq!(
        ask(&explainer, "::ffff:10.244.9.9", "[::ffff:10.96.0.1]:80").service(),
        Some("svc-1")
    );

    let ingress = Port::tcp(80)
        .frontend(Frontend::external_ip([198, 18, 0, 1]).policy(Policy::Local))
        .endpoint(Endpoint::remote(([198, 18, 0, 1], 80)));
    let elsewhere = compiled(&config(), [Service::new("ingress").port(ingress)]);
    let fate = ask(&elsewhere, STRANGER, "198.18.0.1:80").fate();
    assert_eq!(fate, Some(Fate::Dropped(Reason::NoLocalEndpoints)));

    let mixed = Packet::tcp("fd00::1".parse::<IpAddr>().unwrap(), (vip(1), 80));
    assert!(
        explainer
            .explain(&mixed)
            .unwrap_err()
            .to_string()
            .contains("IP versions")
    );
}

#[test]
fn only_our_tables_are_read() {
    testkit::isolate();
    assert!(from_kernel().tables().is_empty());
    testkit::nft("add table ip nftsvc");
    let error = Explainer::read(&mut Connection::open().unwrap(), &config()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ForeignTable);
}

#[test]
fn host_ports_ranges_weights_sources_and_direct_forwarding_have_their_words() {
    use nftsvc::{Forwarding, SourceTranslation};
    let pod = |last: u8, port| Endpoint::local(([10, 244, 0, last], port));
    let at = |last: u8| Frontend::load_balancer([192, 0, 2, last]);
    let given = SourceTranslation::Address([192, 168, 1, 99].into());
    let host = Port::tcp(8080).frontend(Frontend::host_port([0, 0, 0, 0]));
    let range = Port::range(Protocol::Tcp, 5000..=5999).frontend(at(1).source_translation(given));
    let whole = Port::whole_address().frontend(at(1).source_translation(SourceTranslation::Keep));
    let direct = Port::tcp(80).frontend(at(2).policy(Policy::Local));
    let services = [
        Service::new("host").port(host.endpoints([pod(1, 80).weight(3), pod(2, 80)])),
        Service::new("range").port(range.endpoint(pod(3, 6000))),
        Service::new("whole").port(whole.endpoint(pod(4, 0))),
        (Service::new("direct").forwarding(Forwarding::Direct))
            .port(direct.endpoint(Endpoint::remote(([10, 244, 1, 1], 80)))),
    ];
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        let node = nftsvc::Node::new().address([192, 168, 1, 10]);
        let explainer = compiled(
            &Config::new().node(node).masquerade(masquerade),
            services.clone(),
        );
        let words = |from, to| ask(&explainer, from, to).to_string();
        assert_eq!(
            words(STRANGER, "192.168.1.10:8080"),
            "served: host takes it at its host port, and picks an endpoint at random\n   \
             75.0%  10.244.0.1:80, which sees 203.0.113.9\n   25.0%  10.244.0.2:80, which sees 203.0.113.9"
        );
        assert_eq!(
            words("127.0.0.1", "127.0.0.1:8080"),
            "untouched: host has host port 8080, but 127.0.0.1 does not serve host ports, so it goes to the node itself"
        );
        assert_eq!(
            words(STRANGER, "192.0.2.1:5123"),
            "served: range takes it at its load balancer, which has ports 5000-5999, and picks an endpoint at random\n  \
             100.0%  10.244.0.3:6123, which sees 192.168.1.99 in place of the client"
        );
        assert_eq!(
            words(STRANGER, "192.0.2.1:22"),
            "served: whole takes it at its load balancer, which has the whole address, and picks an endpoint at random\n  \
             100.0%  10.244.0.4:22, which sees 203.0.113.9"
        );
        assert_eq!(
            words(STRANGER, "192.0.2.2:80"),
            "dropped: direct has a Local policy for outside clients, and no usable endpoint on this node\n\
             forwarding is direct: where a second datapath takes the packet first, it goes unchanged to an endpoint on any node"
        );
        assert!(!words("192.168.1.10", "192.0.2.2:80").contains("forwarding"));
    }
}
