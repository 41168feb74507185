//! Ranges of ports and whole addresses.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use nftsvc::{Endpoint, Frontend, Port, Protocol, Service, Sources};
use testkit::net::{GATEWAY, NODE, Outcome, Transport};

use crate::fixtures::{Case, assert_converged, commit, config, reached};

fn range(id: &str, at: IpAddr, ports: RangeInclusive<u16>, to: impl Into<SocketAddr>) -> Service {
    let port = Port::range(Protocol::Tcp, ports).frontend(Frontend::external_ip(at));
    Service::new(id).port(port.endpoint(Endpoint::remote(to)))
}

#[test]
fn a_range_keeps_its_ports_or_shifts_them() {
    Case::each(|case| {
        let (at, pod, client) = (case.public(1), case.pod(2), case.client(1));
        let mut dataplane = case.serve(&[range("rtp", at, 9_999..=20_000, (pod, 9_999))]);
        let inside = [
            9_999, 10_000, 10_239, 10_240, 12_288, 16_383, 19_999, 20_000,
        ];
        for port in inside {
            assert_eq!(
                case.tcp(client, at, port),
                reached(pod, port, case.either(GATEWAY))
            );
        }
        assert_eq!(case.counts("rtp"), (8, vec![((pod, 9_999).into(), 8)]));
        for port in [9_998, 20_001] {
            assert_eq!(case.tcp(case.pod(9), at, port), Outcome::Untranslated);
        }

        dataplane.upsert(range("rtp", at, 9_999..=10_300, (pod, 1_000)));
        drop(commit(&mut dataplane));
        for (port, shifted) in [(9_999, 1_000), (10_240, 1_241), (10_300, 1_301)] {
            assert_eq!(
                case.tcp(client, at, port),
                reached(pod, shifted, case.either(GATEWAY))
            );
        }
        assert_eq!(case.counts("rtp").1, [((pod, 1_000).into(), 3)]);
        assert_converged(&mut dataplane);
    });
}

#[test]
fn a_range_that_keeps_its_ports_takes_few_elements_and_nobody_else_pays_for_it() {
    let at = IpAddr::from([192, 0, 2, 1]);
    let table = |ports| {
        let service = range("rtp", at, ports, ([10, 244, 1, 2], 10_000));
        nftsvc::compile(&config(), [service]).unwrap().tables()[0].clone()
    };
    let elements = |table: &nftwire::Table| table.sets().map(|set| set.len()).sum::<usize>();
    let (single, wide) = (table(10_000..=10_000), table(10_000..=20_000));
    assert_eq!(elements(&wide) - elements(&single), 3 * 41 + 1 - 3);
    assert!(!single.to_string().contains("range-"));
}

#[test]
fn a_port_beats_a_range_which_beats_a_whole_address_and_each_has_its_own_guard() {
    Case::each(|case| {
        let (at, gateway) = (case.public(1), case.either(GATEWAY));
        let service = |id, port: Port, client, to: (IpAddr, u16)| {
            let only = Sources::only([case.client(client).into()]);
            let port = port.frontend(Frontend::load_balancer(at).sources(only));
            Service::new(id).port(port.endpoint(Endpoint::remote(to)))
        };
        let open = Port::tcp(33).frontend(Frontend::external_ip(at));
        let _serving = case.serve(&[
            Service::new("open").port(open.endpoint(Endpoint::remote((case.pod(9), 33)))),
            service("port", Port::tcp(32), 1, (case.pod(1), 32)),
            service(
                "range",
                Port::range(Protocol::Tcp, 31..=47),
                2,
                (case.pod(2), 31),
            ),
            service("address", Port::whole_address(), 3, (case.pod(3), 0)),
        ]);
        for (port, owner) in [(32, 1), (31, 2), (47, 2), (48, 3)] {
            for client in 1..=3 {
                let served = (client == owner).then(|| reached(case.pod(owner), port, gateway));
                assert_eq!(
                    case.tcp(case.client(client), at, port),
                    served.unwrap_or(Outcome::Dropped)
                );
            }
        }
        assert_eq!(
            case.tcp(case.client(7), at, 33),
            reached(case.pod(9), 33, gateway)
        );
        for transport in [Transport::Udp, Transport::Sctp] {
            let outcome = case
                .network
                .open(transport, case.client(3), SocketAddr::new(at, 32));
            assert_eq!(outcome, reached(case.pod(3), 32, gateway));
        }
        assert_eq!(
            case.counts("address"),
            (3, vec![((case.pod(3), 0).into(), 3)])
        );
    });
}

#[test]
fn a_whole_address_answers_pings() {
    Case::each(|case| {
        let port = Port::whole_address().frontend(Frontend::external_ip(case.public(1)));
        let to_pod = port.clone().endpoint(Endpoint::remote((case.pod(2), 0)));
        let mut dataplane = case.serve(&[Service::new("nat").port(to_pod)]);
        let ping = || {
            case.network
                .outside
                .run(|| testkit::net::ping(case.client(1), case.public(1)))
        };
        // The kernel answers only from an address that it was given.
        let assign = format!("address add {} dev lo", case.pod(2));
        (case.network.pods).run(|| testkit::try_run("ip", &["-batch", "-"], &assign).unwrap());
        assert!(ping());
        assert_eq!(case.counts("nat").0, 1);
        dataplane.upsert(Service::new("nat").port(port));
        drop(commit(&mut dataplane));
        assert!(!ping());
    });
}

#[test]
fn a_client_keeps_its_endpoint_on_all_ports_of_a_range_on_the_node() {
    Case::each(|case| {
        let port = Port::range(Protocol::Tcp, 1_023..=1_300)
            .frontends([
                Frontend::node_port(1_023),
                Frontend::external_ip(case.public(1)),
            ])
            .endpoints((1..9).map(|host| Endpoint::remote((case.pod(host), 1_023))));
        let _serving = case.serve(&[Service::new("sip")
            .port(port)
            .affinity(Duration::from_secs(60))]);
        for client in (1..6).map(|host| case.client(host)) {
            let pod = case
                .tcp(client, case.public(1), 1_023)
                .endpoint()
                .unwrap()
                .ip();
            for port in [1_024, 1_280, 1_300] {
                assert_eq!(
                    case.tcp(client, case.either(NODE), port),
                    reached(pod, port, case.either(GATEWAY))
                );
            }
        }
    });
}

#[test]
fn ranges_that_overlap_are_a_conflict_until_one_lets_go() {
    Case::each(|case| {
        let at = case.public(1);
        let mut dataplane = case.serve(&[range("b", at, 150..=300, (case.pod(2), 150))]);
        let pod_at = |port| case.tcp(case.pod(9), at, port).endpoint().map(|it| it.ip());
        dataplane.upsert(range("a", at, 100..=150, (case.pod(1), 100)));
        let report = dataplane.commit().unwrap();
        let [problem] = report.problems() else {
            panic!("{report:?}")
        };
        assert_eq!(problem.service(), Some("b"));
        assert!(
            problem.cause().ends_with(":100-150/tcp of Service a"),
            "{problem}"
        );
        assert_eq!([150, 151].map(pod_at), [Some(case.pod(1)), None]);

        dataplane.upsert(range("a", at, 100..=149, (case.pod(1), 100)));
        drop(commit(&mut dataplane));
        assert_eq!([149, 150].map(pod_at), [1, 2].map(|it| Some(case.pod(it))));
        assert_converged(&mut dataplane);
    });
}

#[test]
fn what_cannot_be_a_range_is_named() {
    let (at, pod) = (IpAddr::from([192, 0, 2, 1]), IpAddr::from([10, 244, 1, 2]));
    let whole = |at: Frontend, port| {
        Service::new("s").port(
            Port::whole_address()
                .frontend(at)
                .endpoint(Endpoint::remote((pod, port))),
        )
    };
    let many = (1..=17).map(|host| Endpoint::remote(([10, 244, 1, host], 2)));
    let huge = Port::range(Protocol::Tcp, 1..=65_000).frontend(Frontend::external_ip(at));
    let second = Port::range(Protocol::Tcp, 9..=20).frontend(Frontend::external_ip(at));
    for (service, text) in [
        (
            range("s", at, RangeInclusive::new(9, 8), (pod, 9)),
            "ports 9-8/tcp: it ends before it begins",
        ),
        (
            range("s", at, 1..=9, (pod, 65_530)),
            "its range ends after 65535",
        ),
        (
            range("s", at, 1..=9, (pod, 1)).port(second),
            "it overlaps 192.0.2.1:1-9/tcp",
        ),
        (
            range("s", at, 1..=9, (pod, 2)).affinity(Duration::from_secs(9)),
            "a shifted range has no affinity",
        ),
        (
            Service::new("s").port(huge.endpoints(many)),
            "over the limit of 1048576",
        ),
        (
            whole(Frontend::external_ip(at), 80),
            "so the port must be 0",
        ),
        (
            whole(Frontend::host_port([0, 0, 0, 0]), 0),
            "every packet for the node",
        ),
    ] {
        let compiled = nftsvc::compile(&config(), [service]).unwrap();
        let [problem] = compiled.problems() else {
            panic!("{text}: {:?}", compiled.problems())
        };
        assert!(problem.to_string().ends_with(text), "{problem}");
    }
}
