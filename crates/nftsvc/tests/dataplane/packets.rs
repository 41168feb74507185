//! What the conformance lab does not send or cannot see.

use std::collections::BTreeSet;
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use nftsvc::{
    Config, Dataplane, Endpoint, Frontend, Masquerade, Node, Pods, Policy, Port, Service, Sources,
};
use nftwire::IpVersion;
use nftwire::conntrack::Filter;
use testkit::net::{GATEWAY, NODE, Network, Outcome, Transport};

use crate::fixtures::*;

const PATIENCE: Duration = Duration::from_secs(20);

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Runs `test` once in each masquerade mode, on a network of its own.
fn in_both_modes(config: Config, services: &[Service], test: impl Fn(&Network)) {
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        testkit::isolate();
        let network = Network::new();
        let node = Node::new().address(NODE[0]).address(NODE[1]);
        let mut dataplane =
            Dataplane::open(config.clone().node(node).masquerade(masquerade)).unwrap();
        dataplane.replace_all(services);
        drop(commit(&mut dataplane));
        println!("{masquerade:?}");
        test(&network);
    }
}

#[test]
fn sctp_is_served_like_the_other_protocols() {
    let v4 = [
        "10.96.0.1",
        "192.0.2.1",
        "10.244.1.5",
        "10.244.1.9",
        "198.51.100.7",
        "203.0.113.7",
    ];
    let v6 = [
        "fd00:96::1",
        "2001:db8:1b::1",
        "fd00:244:1::5",
        "fd00:244:1::9",
        "2001:db8:a::7",
        "2001:db8:b::7",
    ];
    for (version, addresses) in [v4, v6].into_iter().enumerate() {
        let [vip, lb, endpoint, pod, office, stranger] = addresses.map(ip);
        let port = Port::sctp(9)
            .frontends([Frontend::cluster_ip(vip), Frontend::node_port(30009)])
            .frontend(
                Frontend::load_balancer(lb)
                    .sources(Sources::only([office.into()]))
                    .policy(Policy::Local),
            )
            .endpoint(Endpoint::local((endpoint, 9000)));
        let plain = Service::new("signal")
            .port(port)
            .port(Port::sctp(10).frontend(Frontend::cluster_ip(vip)));
        for service in [plain.clone(), plain.affinity(Duration::from_secs(60))] {
            in_both_modes(config(), &[service], |network| {
                let seen_as = |source| Outcome::reached((endpoint, 9000), source);
                for (from, to, expected) in [
                    (pod, (vip, 9), seen_as(pod)),
                    (endpoint, (vip, 9), seen_as(GATEWAY[version])),
                    (office, (vip, 9), seen_as(GATEWAY[version])),
                    (NODE[version], (vip, 9), seen_as(GATEWAY[version])),
                    (stranger, (NODE[version], 30009), seen_as(GATEWAY[version])),
                    (office, (lb, 9), seen_as(office)),
                    (stranger, (lb, 9), Outcome::Dropped),
                    (pod, (vip, 10), Outcome::Refused),
                    (pod, (vip, 11), Outcome::Refused),
                ] {
                    assert_eq!(
                        network.open(Transport::Sctp, from, to),
                        expected,
                        "{from} to {to:?}"
                    );
                }
            });
        }
    }
}

#[test]
fn a_full_affinity_set_costs_stickiness_and_never_the_connection() {
    let service = plain(1, 257..260).affinity(Duration::from_secs(600));
    in_both_modes(config().affinity_capacity(4), &[service], |network| {
        let endpoints_of = |host: u8| -> BTreeSet<_> {
            let (from, to) = (
                IpAddr::from([198, 51, 100, host]),
                (IpAddr::from(vip(1)), 80),
            );
            (0..25)
                .map(|_| network.open(Transport::Tcp, from, to).endpoint().unwrap())
                .collect()
        };
        let spreads: Vec<_> = (1..=6).map(|host| endpoints_of(host).len()).collect();
        assert_eq!(spreads[..4], [1; 4]);
        assert!(spreads[4] > 1 && spreads[5] > 1, "{spreads:?}");
        assert_eq!(endpoints_of(1).len(), 1);
    });
}

#[test]
fn a_frontend_may_be_its_own_endpoint() {
    let (pod, client) = (ip("10.244.1.5"), ip("198.51.100.7"));
    let own = |frontend, address| {
        Port::tcp(8080)
            .frontend(frontend)
            .endpoint(Endpoint::local(address))
    };
    let services = [
        Service::new("on-the-node").port(own(Frontend::external_ip(NODE[0]), (NODE[0], 8080))),
        Service::new("node-port").port(own(Frontend::node_port(30080), (NODE[0], 30080))),
        Service::new("routed").port(own(Frontend::external_ip(pod), (pod, 8080))),
    ];
    in_both_modes(config(), &services, |network| {
        let open = |to| network.open(Transport::Tcp, client, to);
        // The node gets these as if there were no Service.
        assert_eq!(open((NODE[0], 8080)), open((NODE[0], 8081)));
        assert_eq!(open((NODE[0], 30080)), open((NODE[0], 8081)));
        assert_ne!(open((NODE[0], 8080)), Outcome::Dropped);
        assert_eq!(open((pod, 8080)), Outcome::Untranslated);
        let _held = network.hold(Transport::Tcp, (client, 4000), (pod, 8080));
        let conntrack = nftwire::Connection::open().unwrap().conntrack().unwrap();
        let mut flows = conntrack
            .flows(&Filter::new(IpVersion::V4))
            .unwrap()
            .map(Result::unwrap);
        let flow = flows
            .find(|flow| flow.original().source().port() == 4000)
            .unwrap();
        assert_eq!(flow.reply().destination().ip(), GATEWAY[0]);
    });
}

#[test]
fn an_external_ip_on_another_port_of_a_cluster_ip_keeps_its_own_policy() {
    let (pod, client) = (ip("10.244.1.5"), ip("198.51.100.7"));
    let frontend = Frontend::external_ip(vip(1)).policy(Policy::Local);
    let guest = Service::new("guest").port(
        Port::tcp(81)
            .frontend(frontend)
            .endpoint(Endpoint::local((pod, 8080))),
    );
    in_both_modes(config(), &[plain(1, [261]), guest], |network| {
        let open = |port| network.open(Transport::Tcp, client, (IpAddr::from(vip(1)), port));
        assert_eq!(open(80), Outcome::reached((pod, 8080), GATEWAY[0]));
        assert_eq!(open(81), Outcome::reached((pod, 8080), client));
    });
}

#[test]
fn pods_on_a_filtered_bridge_keep_their_address() {
    if !std::path::Path::new("/proc/sys/net/bridge").exists() {
        return testkit::skip("a filtered bridge", "has not loaded br_netfilter");
    }
    for pods in [
        Pods::Interface("cbr0".into()),
        Pods::InterfacePrefix("cbr".into()),
    ] {
        for masquerade in [Masquerade::default(), Masquerade::Sets] {
            testkit::isolate();
            testkit::ip("link add cbr0 up type bridge\naddress add 10.244.0.254/24 dev cbr0");
            testkit::sysctl("ipv4/ip_forward", "1");
            testkit::sysctl("bridge/bridge-nf-call-iptables", "1");
            let [client, server] = [1, 2].map(|host| {
                let pod = testkit::Namespace::create();
                testkit::ip(&format!("link add port{host} up master cbr0 type veth peer name eth0 netns {}", pod.path()));
                let setup = format!("link set eth0 up\naddress add 10.244.0.{host}/24 dev eth0\nroute add default via 10.244.0.254");
                pod.run(|| testkit::ip(&setup));
                pod
            });
            let mut dataplane =
                Dataplane::open(config().pods(pods.clone()).masquerade(masquerade)).unwrap();
            dataplane.upsert(plain(1, [2]));
            drop(commit(&mut dataplane));

            let listener = server
                .run(|| std::net::TcpListener::bind("0.0.0.0:8080"))
                .unwrap();
            let connect = || TcpStream::connect_timeout(&(vip(1), 80).into(), PATIENCE);
            let _connection = client.run(connect).unwrap();
            assert_eq!(
                listener.accept().unwrap().1.ip(),
                ip("10.244.0.1"),
                "{pods:?} {masquerade:?}"
            );
        }
    }
}

#[test]
fn every_tcp_connect_is_refused_though_icmp_is_rationed() {
    crate::fixtures::Case::each(|case| {
        testkit::sysctl("ipv4/icmp_ratemask", "6168");
        testkit::sysctl("ipv6/icmp/ratemask", "0-1");
        let port = Port::tcp(80).frontend(Frontend::cluster_ip(case.public(1)));
        let _serving = case.serve(&[Service::new("empty").port(port)]);
        for from in [case.client(1), case.pod(1), case.either(NODE)] {
            for port in [80, 81].repeat(20) {
                assert_eq!(case.tcp(from, case.public(1), port), Outcome::Refused);
            }
        }
    });
}
