use std::time::Duration;

use nftsvc::{
    Dataplane, Endpoint, ErrorKind, FlowCleanup, Frontend, IpVersion, Masquerade, Node, Policy,
    Port, Protocol, Report, Service,
};
use nftwire::Operation;

use crate::fixtures::*;

/// The elements added and removed, when nothing else changed.
fn elements(report: &Report) -> (usize, usize) {
    let summary = report.transaction().summary();
    let counts = (summary.elements_added(), summary.elements_removed());
    let mut operations = report.transaction().operations().iter();
    let of_elements = |operation: &Operation| {
        let summary = operation.summary();
        summary.elements_added() + summary.elements_removed() > 0
    };
    assert!(operations.all(of_elements), "{}", report.transaction());
    assert!(!report.was_full());
    counts
}

#[test]
fn a_small_map_in_a_large_cluster_is_not_replaced_again_and_again() {
    let mut dataplane = running((1..2000).map(|number| plain(number, [1])));
    let port = Port::tcp(80).frontend(Frontend::external_ip([192, 0, 2, 1]));
    let wide = Service::new("wide").port(port.endpoints(pods(1..1000)));
    for round in 0..2 {
        dataplane.upsert(wide.clone());
        let added = commit(&mut dataplane).transaction().to_string();
        assert_eq!(added.contains("add map"), round == 0);
        dataplane.remove("wide");
        assert!(
            !commit(&mut dataplane)
                .transaction()
                .to_string()
                .contains("add map")
        );
    }
}

#[test]
fn a_change_sends_only_its_elements() {
    let mut dataplane = running((1..300).map(|number| plain(number, 1..6)));
    let mut set = |endpoints: &[u32]| {
        dataplane
            .set_endpoints("svc-7", Protocol::Tcp, 80, pods(endpoints.to_vec()))
            .unwrap();
        elements(&commit(&mut dataplane))
    };
    assert_eq!(set(&[1, 2, 3, 4, 5, 6]), (1, 0));
    assert_eq!(set(&[6, 5, 4, 3, 2, 1]), (0, 0));
    assert_eq!(set(&[1, 2, 9, 4, 5, 6]), (1, 1));
    assert_eq!(set(&[2, 9, 4, 5, 6]), (1, 2));

    dataplane.upsert(plain(1000, 1..3));
    assert_eq!(elements(&commit(&mut dataplane)), (4, 0));
    dataplane.remove("svc-1000");
    let report = commit(&mut dataplane);
    assert_eq!(elements(&report), (0, 4));
    let [change] = report.changes() else {
        panic!("{report:?}")
    };
    assert_eq!(
        (
            change.service(),
            change.before().len(),
            change.after().len()
        ),
        ("svc-1000", 1, 0)
    );
    assert_converged(&mut dataplane);
}

#[test]
fn a_snapshot_writes_only_what_differs() {
    let mut dataplane = running((1..50).map(|number| plain(number, 1..3)));
    dataplane.replace_all((2..50).map(|number| plain(number, 1..3 + u32::from(number == 9))));
    let report = commit(&mut dataplane);
    assert_eq!((elements(&report), report.changes().len()), ((1, 4), 2));
    assert_converged(&mut dataplane);
}

#[test]
fn an_unchanged_source_range_is_not_rewritten() {
    let mut dataplane = running([guarded(1, &["10.1.0.0/16", "10.2.0.0/16"])]);
    dataplane.upsert(guarded(1, &["10.1.0.0/16", "10.3.0.0/16"]));
    // The range, and its line in the index.
    assert_eq!(elements(&commit(&mut dataplane)), (2, 2));
}

#[test]
fn sets_grow_and_shrink_and_nothing_is_left_behind() {
    let mut dataplane = running([]);
    let empty = listing();
    dataplane.replace_all(everything());
    for number in 100..2100 {
        dataplane.upsert(plain(number, 1..4));
        if number % 250 == 0 {
            assert!(!commit(&mut dataplane).was_full());
            assert_converged(&mut dataplane);
        }
    }
    dataplane.replace_all([plain(1, [1])]);
    assert!(!commit(&mut dataplane).was_full());
    dataplane.remove("svc-1");
    drop(commit(&mut dataplane));
    let without_counter = |lines: Vec<String>| -> Vec<_> {
        lines
            .into_iter()
            .filter(|line| !line.contains("last affinity id"))
            .collect()
    };
    assert_eq!(without_counter(listing()), without_counter(empty));
}

#[test]
fn the_number_of_rules_does_not_depend_on_the_number_of_services() {
    let rules = |copies: u32| -> usize {
        let services = (0..copies).flat_map(|n| [plain(2 * n + 1, 1..3), plain(2 * n + 2, 1..30)]);
        let compiled = nftsvc::compile(&config(), services).unwrap();
        compiled
            .tables()
            .iter()
            .flat_map(|t| t.chains())
            .map(|chain| chain.rules().len())
            .sum()
    };
    assert_eq!(rules(1), rules(1000));
}

#[test]
fn the_order_of_the_services_does_not_matter() {
    let mut services = everything();
    services.extend((10..20).map(|number| plain(number, 1..3).affinity(Duration::from_secs(5))));
    let text = nftsvc::compile(&config(), &services).unwrap().to_string();
    for seed in 0..5 {
        fastrand::Rng::with_seed(seed).shuffle(&mut services);
        assert_eq!(
            nftsvc::compile(&config(), &services).unwrap().to_string(),
            text
        );
    }
}

#[test]
fn settings_change_in_place() {
    let mut dataplane = running(everything());
    dataplane
        .set_config(config().service_cidrs([net("10.96.0.0/12"), net("10.0.0.0/24")]))
        .unwrap();
    assert_eq!(elements(&commit(&mut dataplane)), (1, 0));
    let node = Node::new().address([198, 51, 100, 1]);
    let changed = config()
        .masquerade(Masquerade::Sets)
        .node(node)
        .filter_priority(5)
        .dnat_priority(-90);
    dataplane.set_config(changed).unwrap();
    assert!(!commit(&mut dataplane).was_full());
    assert!(!listing().iter().any(|line| line.contains("meta mark")));
    assert_converged(&mut dataplane);

    let error = dataplane
        .set_config(config().table_name("other"))
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "invalid table name: it cannot change while the dataplane is open"
    );
}

#[test]
fn a_check_changes_nothing_and_leaves_the_changes_pending() {
    let mut dataplane = running([plain(1, [1]), plain(2, [1])]);
    let before = listing();
    dataplane.replace_all([plain(1, [2])]);
    let checked = dataplane.check().unwrap();
    assert!(dataplane.repair().unwrap().is_none());
    assert_eq!(listing(), before);
    assert_eq!(
        commit(&mut dataplane).transaction().summary(),
        checked.transaction().summary()
    );
    assert_eq!(owners(&open()), ["svc-1"]);
}

#[test]
fn endpoints_need_a_known_port() {
    let mut dataplane = running([plain(1, [1])]);
    for (id, port) in [("svc-2", 80), ("svc-1", 81)] {
        let error = dataplane
            .set_endpoints(id, Protocol::Tcp, port, [])
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnknownPort);
    }
}

#[test]
fn health_checks_count_ready_local_addresses() {
    let local = |host| Endpoint::local(([10, 244, 1, host], 8080));
    let port = |number, endpoints: [Endpoint; 2]| {
        let frontend = Frontend::load_balancer([192, 0, 2, 1]).policy(Policy::Local);
        Port::tcp(number)
            .frontend(frontend)
            .endpoints(endpoints)
            .endpoints(pods([9]))
    };
    let mut dataplane = running([]);
    let web = Service::new("web").ports([
        port(80, [local(1), local(2)]),
        port(81, [local(1), local(3).draining()]),
    ]);
    dataplane.replace_all([web, plain(1, [1])]);
    let report = commit(&mut dataplane);
    assert_eq!(
        report.local_endpoints().collect::<Vec<_>>(),
        [("web", IpVersion::V4, 2)]
    );
}

#[test]
fn types_cross_threads() {
    fn send<T: Send>() {}
    fn send_and_sync<T: Send + Sync>() {}
    send::<Dataplane>();
    send::<FlowCleanup>();
    send_and_sync::<nftsvc::Error>();
    send_and_sync::<Report>();
}
