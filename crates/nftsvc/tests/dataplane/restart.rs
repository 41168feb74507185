use nftsvc::{Dataplane, ErrorKind, Masquerade, ProblemKind, Service};
use testkit::nft;

use crate::fixtures::*;

fn restart(services: Vec<Service>) -> String {
    let mut dataplane = open();
    dataplane.replace_all(services);
    let report = commit(&mut dataplane);
    assert_eq!(report.changes().is_empty(), report.transaction().is_empty());
    report.transaction().to_string()
}

#[test]
fn a_restart_writes_nothing() {
    drop(running(everything()));
    assert_eq!(restart(everything()), "");
}

#[test]
fn adopted_services_stay_exactly_as_they_are() {
    let first = running(everything());
    let before = listing();
    let mut second = open();
    assert_eq!(owners(&second), owners(&first));
    assert_eq!(commit(&mut second).transaction().to_string(), "");

    second.upsert(plain(50, [1]));
    drop(commit(&mut second));
    let mut third = open();
    third.remove("svc-50");
    drop(commit(&mut third));
    assert_eq!(listing(), before);
}

#[test]
fn an_adopted_service_is_removed_by_its_id_whatever_that_is() {
    drop(running(everything()));
    let mut dataplane = open();
    for service in everything() {
        dataplane.remove(service.id());
    }
    drop(commit(&mut dataplane));
    assert_eq!(open().routes().count(), 0);
}

#[test]
fn text_from_nft_and_from_us_loads_as_the_same_table() {
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        testkit::isolate();
        let config = config().masquerade(masquerade);
        let apply = || {
            let mut dataplane = Dataplane::open(config.clone()).unwrap();
            dataplane.replace_all(everything());
            commit(&mut dataplane).transaction().to_string()
        };
        assert_ne!(apply(), "");
        for text in [
            nft("list ruleset"),
            nftsvc::compile(&config, everything()).unwrap().to_string(),
        ] {
            nft("flush ruleset");
            nft(&text);
            assert_eq!(apply(), "");
        }
    }
}

#[test]
fn a_large_table_is_read_by_key_and_still_repaired() {
    let services = || {
        (1..1001)
            .map(|number| plain(number, 1..90))
            .collect::<Vec<_>>()
    };
    drop(running(services()));
    assert_eq!(restart(services()), "");

    let mut connection = nftwire::Connection::open().unwrap();
    let mut table = connection
        .table(nftwire::Family::Ip, "nftsvc")
        .unwrap()
        .unwrap();
    let id = nftwire::MapId::<
        (std::net::Ipv4Addr, nftwire::Proto, u16, u32),
        (std::net::Ipv4Addr, u16),
    >::new("backends");
    assert!(table[&id].remove(&(vip(5), nftwire::Proto::TCP, 80, 40)));
    table[&id].insert((vip(5000), nftwire::Proto::TCP, 80, 3), (vip(1), 1));
    connection.reconcile(&table).unwrap();

    let mut dataplane = open();
    dataplane.replace_all(services());
    let summary = commit(&mut dataplane).transaction().summary();
    assert!(summary.elements_added() > 0);
    assert_converged(&mut dataplane);
}

#[test]
fn another_affinity_capacity_is_reported_and_the_set_is_kept() {
    drop(running([]));
    let report = Dataplane::open(config().affinity_capacity(10))
        .unwrap()
        .commit()
        .unwrap();
    assert!(report.transaction().is_empty());
    let [problem] = report.problems() else {
        panic!("{report:?}")
    };
    assert_eq!(
        (problem.kind(), problem.field()),
        (ProblemKind::IgnoredSetting, "affinity capacity")
    );
}

#[test]
fn a_table_that_is_not_ours_is_refused_unless_we_may_rebuild() {
    let newer = "delete element ip nftsvc state { 0 }\nadd element ip nftsvc state { 0 : 3 }";
    let foreign = "delete table ip nftsvc\ntable ip nftsvc { chain theirs {}; }";
    for (edit, kind) in [
        (newer, ErrorKind::NewerLayout),
        (foreign, ErrorKind::ForeignTable),
    ] {
        let mut first = running([plain(1, [1])]);
        let ours = listing();
        nft(edit);
        let theirs = listing();
        assert_eq!(Dataplane::open(config()).unwrap_err().kind(), kind);
        assert_eq!(
            Dataplane::options().cleanup(&config()).unwrap_err().kind(),
            kind
        );
        let statistics =
            nftsvc::Statistics::read(&mut nftwire::Connection::open().unwrap(), &config());
        assert_eq!(statistics.unwrap_err().kind(), kind);
        if kind == ErrorKind::NewerLayout {
            assert_eq!(first.repair().unwrap_err().kind(), kind);
        }
        assert_eq!(listing(), theirs);

        let mut dataplane = Dataplane::options().rebuild(true).open(config()).unwrap();
        dataplane.replace_all([plain(1, [1])]);
        drop(commit(&mut dataplane));
        assert_eq!(listing(), ours);
    }
}

#[test]
fn cleanup_removes_our_tables_alone() {
    drop(running(everything()));
    nft("add table ip other");
    assert_eq!(Dataplane::options().cleanup(&config()).unwrap(), 2);
    assert_eq!(Dataplane::options().cleanup(&config()).unwrap(), 0);
    assert_eq!(nft("list tables"), "table ip other\n");
}

#[test]
fn another_namespace_is_reached_by_its_descriptor() {
    testkit::isolate();
    let other = testkit::Namespace::create();
    let connection = nftwire::Connection::open_in(&other).unwrap();
    let mut dataplane = Dataplane::options()
        .connection(connection)
        .open(config())
        .unwrap();
    dataplane.replace_all(everything());
    commit(&mut dataplane).into_flow_cleanup().run().unwrap();
    assert_eq!(nft("list tables"), "");
    other.run(|| nft("flush ruleset"));
    assert!(dataplane.repair().unwrap().unwrap().repaired());
    assert_eq!(other.run(|| owners(&open())), owners(&dataplane));
}

#[test]
fn many_source_ranges_are_read_by_key_and_their_index_is_not_believed() {
    let service = |number: u32| {
        let range =
            |nth: u32| std::net::IpAddr::from(((number * 1000 + 2 * nth) << 8).to_be_bytes());
        let ranges = (1..=500).map(|nth| nftsvc::IpNet::new(range(nth), 24).unwrap());
        let frontend = nftsvc::Frontend::load_balancer([192, 0, 2, number as u8]);
        let port = port(number, [1]).frontend(frontend.sources(nftsvc::Sources::only(ranges)));
        Service::new(number.to_string()).port(port)
    };
    let services = || Vec::from_iter((1..162).map(service));
    drop(running(services()));
    if !kernel_counts_elements("source ranges by key") {
        return;
    }
    let written = testkit::inject::rewriting(
        || restart(services()),
        |message| {
            let is_dump = u16::from_ne_bytes([message[6], message[7]]) & 0x300 == 0x300;
            assert!(!(is_dump && message.windows(12).any(|it| it == b"allow-tcp-24")));
        },
    );
    assert_eq!(written, "");

    let [lost, stray] = ["192.0.2.1 . 80 . 0.3.234.0", "192.0.2.1 . 80 . 9.9.9.0"];
    let edit = |verb, element| format!("{verb} element ip nftsvc allow-tcp-24 {{ {element} }}\n");
    nft(&(edit("delete", lost) + &edit("add", stray)));
    let mut dataplane = open();
    dataplane.replace_all(services());
    let mended = commit(&mut dataplane).transaction().to_string();
    assert!(mended.contains(stray) && mended.contains(lost), "{mended}");
}
