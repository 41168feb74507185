use std::time::Duration;

use nftsvc::{
    Config, Dataplane, Endpoint, Frontend, IpNet, Masquerade, Pods, Port, ProblemKind, Service,
    Sources,
};

use crate::fixtures::*;

fn owner_of(dataplane: &Dataplane, destination: &str) -> Option<String> {
    let mut routes = dataplane.routes();
    let route = routes.find(|route| route.destination().to_string() == destination)?;
    Some(route.service().into())
}

fn problems(dataplane: &mut Dataplane) -> Vec<String> {
    dataplane
        .commit()
        .unwrap()
        .problems()
        .iter()
        .map(ToString::to_string)
        .collect()
}

fn sources() -> Option<Vec<IpNet>> {
    let kernel = open();
    let route = kernel
        .routes()
        .find(|route| route.destination().to_string() == "192.0.2.1:80/tcp");
    route.unwrap().sources().map(<[_]>::to_vec)
}

#[test]
fn a_conflict_has_one_winner_and_the_loser_takes_over() {
    let claimant = |number| {
        let shared = Frontend::external_ip([198, 18, 0, 1]);
        Service::new(format!("svc-{number}")).port(port(number, [number]).frontend(shared))
    };
    let mut dataplane = running([claimant(2)]);
    dataplane.upsert(claimant(1));
    let lost =
        "Service svc-2: external IP 198.18.0.1:80/tcp: Service svc-1 has it as its external IP";
    assert_eq!(problems(&mut dataplane), [lost]);
    assert_eq!(owner_of(&open(), "198.18.0.1:80/tcp").unwrap(), "svc-1");
    assert_eq!(owner_of(&open(), "10.96.0.2:80/tcp").unwrap(), "svc-2");
    assert_eq!(
        dataplane.problems().map(|p| p.kind()).collect::<Vec<_>>(),
        [ProblemKind::Conflict]
    );

    dataplane.remove("svc-1");
    assert!(!commit(&mut dataplane).was_full());
    assert_eq!(owner_of(&open(), "198.18.0.1:80/tcp").unwrap(), "svc-2");
    assert_eq!(dataplane.problems().count(), 0);
    assert_converged(&mut dataplane);
}

#[test]
fn an_external_ip_never_takes_a_cluster_ip_not_even_an_adopted_one() {
    let thief = Service::new("a-thief").port(Port::tcp(80).frontend(Frontend::external_ip(vip(1))));
    drop(running([plain(1, [1])]));
    let mut dataplane = open();
    dataplane.upsert(thief);
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert_eq!(owners(&open()), ["svc-1"]);
}

#[test]
fn an_invalid_service_keeps_what_it_has_and_the_rest_goes_on() {
    let faults = [
        (
            plain(1, [9]).affinity(Duration::ZERO),
            "affinity: a timeout of 0ns is not from a second to a year",
        ),
        (
            plain(1, [9]).port(Port::udp(0)),
            "port 0/udp: port 0 cannot be connected to",
        ),
        (
            plain(1, [9]).port(Port::tcp(80)),
            "port 80/tcp: it is listed twice",
        ),
        (
            plain(1, 0..70_000),
            "port 80/tcp: 70000 endpoints are more than the limit of 65536",
        ),
        (
            Service::new("svc-1").invalid("spec", "two\nlines"),
            "spec: two\\nlines",
        ),
    ];
    for (invalid, message) in faults {
        drop(running([plain(1, [1])]));
        let mut dataplane = open();
        dataplane.replace_all([invalid, plain(2, [2])]);
        assert_eq!(
            problems(&mut dataplane),
            [format!("Service svc-1: {message}")]
        );
        let kept = open()
            .routes()
            .find(|route| route.service() == "svc-1")
            .unwrap()
            .endpoints();
        assert_eq!(kept, [pods([1])[0].address()]);

        dataplane.remove("svc-1");
        drop(commit(&mut dataplane));
        assert_eq!(owners(&open()), ["svc-2"]);
    }
}

#[test]
fn an_invalid_service_still_tightens_its_source_ranges_and_never_loosens_them() {
    let mut dataplane = running([guarded(1, &["10.0.0.0/8", "11.1.0.0/16"])]);
    dataplane
        .upsert(guarded(1, &["10.1.0.0/16", "11.0.0.0/8", "12.0.0.0/8"]).invalid("spec", "bad"));
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert_eq!(sources().unwrap(), [net("10.1.0.0/16"), net("11.1.0.0/16")]);

    dataplane.upsert(guarded(1, &["0.0.0.0/0"]).invalid("spec", "bad"));
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert_eq!(sources().unwrap().len(), 2);

    let unreadable =
        Frontend::load_balancer([0, 0, 0, 0]).sources(Sources::only([net("11.0.0.0/8")]));
    dataplane.upsert(Service::new("svc-1").port(Port::tcp(0).frontend(unreadable)));
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert_eq!(sources().unwrap(), [net("11.1.0.0/16")]);
    assert_converged(&mut dataplane);
}

#[test]
fn an_invalid_service_yields_a_cluster_ip_that_was_handed_out_again() {
    let mut dataplane = running([plain(1, [1])]);
    let heir = Service::new("z-heir").port(port(1, [2]));
    dataplane.replace_all([Service::new("svc-1").invalid("spec", "bad"), heir]);
    assert_eq!(problems(&mut dataplane).len(), 2);
    assert_eq!(owners(&open()), ["z-heir"]);
    let standing: Vec<_> = dataplane.problems().map(|problem| problem.kind()).collect();
    assert_eq!(standing, [ProblemKind::InvalidService]);
}

#[test]
fn an_invalid_service_does_not_keep_what_was_only_checked() {
    testkit::isolate();
    let mut dataplane = open();
    dataplane.upsert(plain(1, [1]));
    drop(dataplane.check().unwrap());
    assert_eq!(dataplane.routes().count(), 0);
    dataplane.upsert(plain(1, [1]).invalid("spec", "bad"));
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert_eq!(open().routes().count(), 0);
}

#[test]
fn a_repeated_address_keeps_its_source_ranges() {
    let guarded = Frontend::load_balancer([192, 0, 2, 1]).sources(Sources::only([net("fd00::/8")]));
    let port = port(1, [1]).frontends([Frontend::external_ip([192, 0, 2, 1]), guarded]);
    drop(running([Service::new("web").port(port)]));
    assert_eq!(sources().unwrap(), []);
}

#[test]
fn an_unusable_address_costs_that_frontend_or_endpoint_alone() {
    let port = port(1, [1])
        .frontends([
            Frontend::external_ip([0, 0, 0, 0]),
            Frontend::load_balancer([127, 0, 0, 1]),
        ])
        .frontend(Frontend::node_port(30080).sources(Sources::only([])))
        .endpoint(Endpoint::remote(([10, 244, 0, 2], 0)));
    let compiled = nftsvc::compile(&config(), [Service::new("web").port(port)]).unwrap();
    let fields: Vec<_> = compiled
        .problems()
        .iter()
        .map(|problem| problem.field())
        .collect();
    let expected = [
        "endpoint 10.244.0.2:0",
        "external IP 0.0.0.0",
        "load balancer 127.0.0.1",
        "node port 30080",
    ];
    assert_eq!(
        fields,
        expected.map(|part| format!("{part} of port 80/tcp"))
    );
    let [route] = compiled.routes() else {
        panic!("{compiled}")
    };
    assert_eq!(route.endpoints(), [pods([1])[0].address()]);
}

#[test]
fn two_services_with_one_id_are_both_refused() {
    let compiled = nftsvc::compile(
        &config(),
        [plain(1, [1]), plain(1, [2]), plain(2, [1]), plain(2, [1])],
    )
    .unwrap();
    assert_eq!(
        compiled.problems()[0].to_string(),
        "Service svc-1: id: two different Services have it"
    );
    assert_eq!((compiled.problems().len(), compiled.routes().len()), (1, 1));
}

#[test]
fn node_ports_that_nothing_serves_are_reported() {
    let web = Service::new("web").port(Port::tcp(80).frontend(Frontend::node_port(30080)));
    let loopback_only = Config::new().node_port_addresses([net("127.0.0.0/8")]);
    assert_eq!(
        nftsvc::compile(&loopback_only, [&web]).unwrap().problems()[0].field(),
        "node ports"
    );
    assert_eq!(nftsvc::compile(&config(), [&web]).unwrap().problems(), []);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (config, setting) in [
        (config().table_name("two words"), "table name"),
        (config().ip_versions([]), "IP versions"),
        (config().masquerade(Masquerade::Mark(32)), "masquerade bit"),
        (
            config().pods(Pods::InterfacePrefix(String::new())),
            "pod interface",
        ),
        (config().affinity_capacity(0), "affinity capacity"),
        (config().dnat_priority(-200), "DNAT priority"),
        (config().filter_priority(-100), "filter priority"),
        (config().snat_priority(i32::MAX), "SNAT priority"),
    ] {
        assert_eq!(
            nftsvc::compile(&config, everything())
                .unwrap_err()
                .setting(),
            setting
        );
    }
}

#[test]
fn a_check_leaves_the_problems_that_stand() {
    let mut dataplane = running([]);
    dataplane.upsert(plain(1, [1]).invalid("spec", "unreadable"));
    assert_eq!(problems(&mut dataplane).len(), 1);
    let standing = |dataplane: &Dataplane| -> Vec<_> {
        let problems = dataplane.problems();
        problems
            .map(|it| it.service().unwrap().to_owned())
            .collect()
    };
    dataplane.replace_all([plain(1, [1]), plain(2, [1]).invalid("spec", "unreadable")]);
    let checked = dataplane.check().unwrap();
    assert_eq!(standing(&dataplane), ["svc-1"]);

    let committed = dataplane.commit().unwrap();
    assert_eq!(standing(&dataplane), ["svc-2"]);
    let [checked, committed] = [checked, committed].map(|it| {
        (
            it.transaction().to_string(),
            it.was_full(),
            it.problems().to_vec(),
        )
    });
    assert_eq!(checked, committed);
}

#[test]
fn an_ipv4_mapped_address_is_reported_wherever_it_stands() {
    let mapped: std::net::IpAddr = "::ffff:10.0.0.1".parse().unwrap();
    let network = || [net("::ffff:10.0.0.0/104")];
    let kinds = |config: Config, service: Service| -> Vec<_> {
        let compiled = nftsvc::compile(&config, [service]).unwrap();
        compiled.problems().iter().map(|it| it.kind()).collect()
    };
    let web = |port: Port| Service::new("web").port(port);
    let ranges = Frontend::load_balancer([192, 0, 2, 1]).sources(Sources::only(network()));
    for (port, kind) in [
        (
            port(1, []).endpoint(Endpoint::remote((mapped, 80))),
            ProblemKind::InvalidEndpoint,
        ),
        (
            port(1, [1]).frontend(Frontend::external_ip(mapped)),
            ProblemKind::InvalidFrontend,
        ),
        (port(1, [1]).frontend(ranges), ProblemKind::IgnoredSetting),
    ] {
        assert_eq!(kinds(config(), web(port)), [kind]);
    }
    for config in [
        config().node(nftsvc::Node::new().address(mapped)),
        config().pods(Pods::Networks(network().into())),
        config().node_port_addresses(network()),
        config().service_cidrs(network()),
        config().leave_alone(network()),
    ] {
        assert_eq!(kinds(config, plain(1, [1])), [ProblemKind::IgnoredSetting]);
    }
}

/// Comparing every old range with every new one would take a quarter of a billion steps for each port.
#[test]
fn an_invalid_service_tightens_the_most_ranges_that_a_frontend_may_have() {
    let ranges = |first: u32, prefix| -> Vec<_> {
        let network = |n: u32| IpNet::new_assert(std::net::Ipv4Addr::from(n << 8).into(), prefix);
        (first..first + 16_384).map(network).collect()
    };
    let web = |ranges| {
        let frontend = Frontend::load_balancer([192, 0, 2, 1]).sources(Sources::only(ranges));
        Service::new("web").port(port(1, [1]).frontend(frontend))
    };
    let mut dataplane = running([web(ranges(70_000, 24))]);
    dataplane.upsert(web(ranges(71_000, 25)).invalid("spec", "unreadable"));
    assert_eq!(problems(&mut dataplane).len(), 1);
    assert!(sources().unwrap() == ranges(71_000, 25)[..15_384]);
}

#[test]
fn an_endpoint_that_cannot_be_sent_to_passes_no_health_check() {
    let addresses = [
        "10.244.0.1:80",
        "10.244.0.1:81",
        "224.0.0.1:80",
        "0.0.0.0:80",
        "[::ffff:10.0.0.1]:80",
    ];
    let endpoints =
        addresses.map(|it| Endpoint::local(it.parse::<std::net::SocketAddr>().unwrap()));
    let versions = [nftsvc::IpVersion::V4, nftsvc::IpVersion::V6];
    assert_eq!(
        versions.map(|it| nftsvc::count_local_endpoints(&endpoints, it)),
        [1, 0]
    );
}

#[test]
fn text_is_padded_after_it_is_escaped() {
    assert_eq!(format!("{:6}|", nftsvc::OneLine("a\nb")), "a\\nb  |");
}
