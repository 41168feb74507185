//! Ports on the node's own addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nftsvc::{Dataplane, Endpoint, Frontend, Port, ProblemKind, Service, Sources};
use testkit::net::{GATEWAY, NODE, Outcome, Transport, listen};

use crate::fixtures::{Case, commit, reached};

fn mapping(at: IpAddr, to: IpAddr, port: u16) -> Port {
    (Port::tcp(80).frontend(Frontend::host_port(at))).endpoint(Endpoint::local((to, port)))
}

#[test]
fn outside_clients_keep_their_address_and_pods_are_masqueraded() {
    Case::each(|case| {
        let (pod, client, gateway) = (case.pod(2), case.client(1), case.either(GATEWAY));
        let _serving = case.serve(&[Service::new("web").port(mapping(case.anywhere(), pod, 8080))]);
        for address in [case.either(NODE), gateway] {
            assert_eq!(case.tcp(client, address, 80), reached(pod, 8080, client));
            for neighbour in [pod, case.pod(3)] {
                assert_eq!(
                    case.tcp(neighbour, address, 80),
                    reached(pod, 8080, gateway)
                );
            }
            assert_eq!(case.tcp(address, address, 80), reached(pod, 8080, address));
        }
        assert_eq!(
            case.tcp(case.pod(3), case.public(1), 80),
            Outcome::Untranslated
        );
        assert_eq!(case.counts("web").0, 8);
    });
}

#[test]
fn the_other_ip_version_and_loopback_stay_the_hosts() {
    Case::each(|case| {
        let _serving =
            case.serve(&[Service::new("web").port(mapping(case.anywhere(), case.pod(2), 8080))]);
        let _own = listen(80);
        let other = case.either([NODE[1], NODE[0]]);
        for address in [other, "127.0.0.1".parse().unwrap(), "::1".parse().unwrap()] {
            assert_eq!(case.tcp(address, address, 80), Outcome::Untranslated);
        }
    });
}

#[test]
fn one_service_maps_a_port_on_two_addresses_and_one_address_beats_all() {
    Case::each(|case| {
        let ([node, gateway], client) = ([NODE, GATEWAY].map(|it| case.either(it)), case.client(1));
        let two = [
            mapping(node, case.pod(2), 1),
            mapping(gateway, case.pod(3), 2),
        ];
        let all = mapping(case.anywhere(), case.pod(4), 3);
        let mut dataplane = case.serve(&[
            Service::new("two").ports(two),
            Service::new("all").port(all),
        ]);
        assert_eq!(case.tcp(client, node, 80), reached(case.pod(2), 1, client));
        assert_eq!(
            case.tcp(client, gateway, 80),
            reached(case.pod(3), 2, client)
        );
        dataplane.remove("two");
        drop(commit(&mut dataplane));
        assert_eq!(case.tcp(client, node, 80), reached(case.pod(4), 3, client));
    });
}

#[test]
fn source_ranges_guard_it_and_another_tables_traffic_to_its_number_is_left_alone() {
    Case::each(|case| {
        let (pod, node) = (case.pod(2), case.either(NODE));
        let guarded =
            Frontend::host_port(case.anywhere()).sources(Sources::only([case.client(1).into()]));
        let port = Port::tcp(80).endpoint(Endpoint::local((pod, 80)));
        let _serving = case.serve(&[Service::new("web").port(port.clone().frontend(guarded))]);
        assert_eq!(
            case.tcp(case.client(1), node, 80),
            reached(pod, 80, case.client(1))
        );
        assert_eq!(case.tcp(case.client(2), node, 80), Outcome::Dropped);

        let mut proxy = Dataplane::open(case.config.clone().table_name("proxy")).unwrap();
        proxy.upsert(Service::new("web").port(port.frontend(Frontend::cluster_ip(case.public(1)))));
        drop(commit(&mut proxy));
        assert_eq!(
            case.tcp(case.pod(3), case.public(1), 80),
            reached(pod, 80, case.pod(3))
        );
    });
}

#[test]
fn loopback_is_served_on_request_and_closed_to_other_hosts() {
    let localhost = IpAddr::from(Ipv4Addr::LOCALHOST);
    Case::each(|case| {
        let pod = IpAddr::from([10, 244, 1, 2]);
        let at = case.either([localhost, Ipv4Addr::UNSPECIFIED.into()]);
        let mut dataplane = Dataplane::open(case.config.clone()).unwrap();
        dataplane.upsert(Service::new("web").port(mapping(at, pod, 8080)));
        let problems = Vec::from_iter(
            dataplane
                .commit()
                .unwrap()
                .problems()
                .iter()
                .map(|it| it.kind()),
        );
        assert_eq!(problems == [ProblemKind::InvalidFrontend], at == localhost);

        testkit::sysctl("ipv4/conf/all/route_localnet", "1");
        let _private = listen(99);
        // A neighbour that routes loopback to the node.
        let intrude = |port| {
            let to = SocketAddr::new([127, 0, 0, 9].into(), port);
            case.network.open(Transport::Tcp, "10.244.1.7", to)
        };
        case.network.pods.run(|| {
            testkit::sysctl("ipv4/conf/all/route_localnet", "1");
            let rules = "rule add to 127.0.0.9 iif lo lookup main pref 0\nrule del pref 0 lookup local\nrule add pref 1 lookup local";
            testkit::try_run("ip", &["-batch", "-"], rules).unwrap();
        });
        assert_eq!(intrude(99), Outcome::Untranslated);

        dataplane
            .set_config(case.config.clone().loopback_host_ports(true))
            .unwrap();
        drop(commit(&mut dataplane));
        assert_eq!(
            case.tcp(localhost, localhost, 80),
            reached(pod, 8080, GATEWAY[0])
        );
        assert_eq!([99, 80].map(intrude), [Outcome::Dropped; 2]);
        // Its 16 million addresses would fill the set.
        if at.is_unspecified() {
            assert!(!testkit::nft("list set ip nftsvc hostport-ips").contains("127."));
        }
    });
}

#[test]
fn explain_names_the_guard_of_loopback() {
    use nftsvc::explain::{Explainer, Fate, Packet, Reason};
    let config = nftsvc::Config::new().loopback_host_ports(true);
    let compiled = nftsvc::compile(&config, [Service::new("none")]).unwrap();
    let packet = Packet::tcp([203, 0, 113, 7], ([127, 0, 0, 1], 80));
    let found = Explainer::new(&config, compiled.tables()).explain(&packet);
    assert_eq!(found.unwrap().fate(), Some(Fate::Dropped(Reason::Loopback)));
}
