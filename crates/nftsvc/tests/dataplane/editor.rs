//! Short-lived writers. `tests/semantics` has their random histories.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nftsvc::nftwire::{Connection, Family, Table, Transaction};
use nftsvc::{Config, Dataplane, Editor, Endpoint, Error, ErrorKind, Frontend, IpVersion};
use nftsvc::{Masquerade, Port, Protocol, Report, Service};
use testkit::net::{Network, Outcome, Transport};
use testkit::nft;

use crate::fixtures::{commit, config, everything, listing, net, open, plain, vip};

fn put(service: Service) -> Result<Report, Error> {
    Editor::open(config())?.put(service)
}

fn remove(id: &str) -> Report {
    Editor::open(config()).unwrap().remove(id).unwrap()
}

fn ids() -> Vec<String> {
    let routes = Editor::open(config()).unwrap().routes().unwrap();
    let mut ids = Vec::from_iter(routes.iter().map(|it| it.service().to_owned()));
    ids.dedup();
    ids
}

fn host_ports(id: &str, address: [u8; 4], first: u16, last: u16) -> Service {
    let port = Port::range(Protocol::Udp, first..=last).frontend(Frontend::host_port(address));
    Service::new(id).port(port.endpoint(Endpoint::local(([10, 244, 1, 5], first))))
}

#[track_caller]
fn assert_refused(call: impl FnOnce() -> Result<Report, Error>, kind: ErrorKind, message: &str) {
    let before = listing();
    let error = call().unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (kind, message));
    assert_eq!(listing(), before);
}

#[test]
fn once_the_table_has_their_rules_services_come_and_go_without_a_whole_read() {
    testkit::isolate();
    everything()
        .into_iter()
        .for_each(|it| drop(put(it).unwrap()));
    let compiled = nftsvc::compile(&config(), everything()).unwrap();
    let mut editor = Editor::open(config()).unwrap();
    for service in everything() {
        let removed = remove(service.id());
        assert!(!removed.was_full() && removed.changes().len() == 1);
        assert_eq!(editor.get(service.id()).unwrap(), []);
        assert!(!editor.check(&service).unwrap().transaction().is_empty());

        assert!(!put(service.clone()).unwrap().was_full(), "{service:?}");
        assert_eq!(editor.put(&service).unwrap().transaction().to_string(), "");
        let told = |it: &nftsvc::Route| (it.destination(), it.endpoints(), it.affinity());
        let id = Service::short_id(service.id());
        let planned = compiled.routes().iter().filter(|it| it.service() == id);
        let found = editor.get(service.id()).unwrap();
        assert!(found.iter().map(told).eq(planned.map(told)), "{found:?}");
    }
    let saved = nft("list ruleset");
    nft(&format!("flush ruleset\n{saved}"));
    assert!(!remove("edge").was_full());
    assert_eq!(ids().len(), everything().len() - 1);
}

#[test]
fn adding_deletes_nothing_and_makes_no_table_that_it_does_not_need() {
    testkit::isolate();
    assert!(remove("absent").transaction().is_empty());
    assert_eq!(nft("list tables"), "");
    assert!(put(plain(1, [1])).unwrap().was_full());
    assert_eq!(nft("list tables"), "table ip nftsvc\n");
    let sent = put(plain(2, [2])).unwrap().transaction().to_string();
    assert!(
        !sent.contains("delete") && !sent.contains("flush"),
        "{sent}"
    );
}

#[test]
fn the_first_owner_keeps_its_port_whatever_the_ids() {
    testkit::isolate();
    let (any, one) = ([0; 4], [192, 168, 1, 10]);
    drop(put(host_ports("m", any, 53, 53)).unwrap());
    drop(put(host_ports("range", any, 1000, 1999)).unwrap());
    drop(put(host_ports("a", any, 54, 54)).unwrap());
    for (address, first, last, cause) in [
        (any, 53, 53, "0.0.0.0:53/udp: Service m has it"),
        (
            one,
            53,
            53,
            "192.168.1.10:53/udp: it overlaps 0.0.0.0:53/udp of Service m",
        ),
        (
            any,
            1000,
            1999,
            "0.0.0.0:1000-1999/udp: Service range has it",
        ),
        (
            any,
            900,
            1000,
            "0.0.0.0:900-1000/udp: it overlaps 0.0.0.0:1000-1999/udp of Service range",
        ),
        (
            one,
            1500,
            1501,
            "192.168.1.10:1500-1501/udp: it overlaps 0.0.0.0:1000-1999/udp of Service range",
        ),
    ] {
        let newcomer = || put(host_ports("a", address, first, last));
        let message = format!("Service a: host port {cause}");
        assert_refused(newcomer, ErrorKind::Conflict, &message);
    }
    drop(put(host_ports("inside", any, 1500, 1500)).unwrap());
    drop(put(host_ports("beside", any, 2000, 2001)).unwrap());
    drop(put(host_ports("range", any, 900, 1100)).unwrap());
    assert!(!remove("range").was_full());

    // A port on all addresses leaves the earlier one its own.
    drop(remove("m"));
    drop(put(host_ports("a", one, 53, 53)).unwrap());
    drop(put(host_ports("m", any, 53, 53)).unwrap());
    assert!(
        put(host_ports("a", one, 53, 53))
            .unwrap()
            .changes()
            .is_empty()
    );
}

#[test]
fn anything_invalid_fails_the_whole_service() {
    testkit::isolate();
    drop(put(plain(1, [1])).unwrap());
    let bad = plain(1, [2]).port(Port::tcp(81).frontend(Frontend::external_ip([224, 0, 0, 1])));
    let message =
        "Service svc-1: external IP 224.0.0.1 of port 81/tcp: a multicast address cannot be served";
    assert_refused(|| put(bad), ErrorKind::InvalidService, message);
    let leased = Editor::open(config().lease(Duration::from_secs(9)));
    assert_eq!(leased.unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn other_settings_are_refused_by_name_unless_they_take_over() {
    testkit::isolate();
    drop(put(plain(1, [1])).unwrap());
    let other = || Editor::open(config().masquerade(Masquerade::Sets).snat_priority(90)).unwrap();
    let message = "table ip nftsvc was written with other settings: masquerade, snat_priority";
    assert_refused(
        || other().put(plain(2, [2])),
        ErrorKind::OtherSettings,
        message,
    );
    assert_refused(
        || other().remove("svc-1"),
        ErrorKind::OtherSettings,
        message,
    );
    assert_eq!(other().get("svc-1").unwrap().len(), 1);

    drop(other().take_over(true).put(plain(2, [2])).unwrap());
    assert_eq!(ids(), ["svc-1", "svc-2"]);
    assert!(!nft("list ruleset").contains("meta mark"));
    assert_refused(|| put(plain(3, [3])), ErrorKind::OtherSettings, message);
}

#[test]
fn settings_that_would_leave_a_service_half_served_are_refused() {
    testkit::isolate();
    drop(put(plain(1, [1])).unwrap());
    let mut ipv4 = Editor::open(config().ip_versions([IpVersion::V4])).unwrap();
    let message = "table ip nftsvc was written with other settings: ip_versions";
    assert_refused(|| ipv4.remove("svc-1"), ErrorKind::OtherSettings, message);

    let spared = Editor::open(config().leave_alone([net("10.96.0.1/32")])).unwrap();
    let error = spared.take_over(true).put(plain(2, [2])).unwrap_err();
    assert!(
        error.to_string().contains("svc-1") && error.to_string().contains("leave_alone"),
        "{error}"
    );
    assert_eq!(ids(), ["svc-1"]);
}

#[test]
fn editors_and_a_dataplane_refuse_each_others_table_until_told_to_take_it() {
    testkit::isolate();
    let mut dataplane = open();
    dataplane.upsert(plain(1, [1]));
    drop(commit(&mut dataplane));
    assert!(!nft("list ruleset").contains("editor"));
    let message = "table ip nftsvc was written by a dataplane, and an editor cannot share it";
    assert_refused(|| put(plain(2, [2])), ErrorKind::ForeignTable, message);

    let mut editor = Editor::open(config()).unwrap().take_over(true);
    drop(editor.put(plain(2, [2])).unwrap());
    assert!(!remove("svc-1").was_full());
    let message = "table ip nftsvc was written by an editor, and a dataplane cannot share it";
    assert_refused(|| open().commit(), ErrorKind::ForeignTable, message);
    assert_eq!(open().routes().count(), 1);

    let mut dataplane = Dataplane::options().rebuild(true).open(config()).unwrap();
    drop(commit(&mut dataplane));
    assert!(!nft("list ruleset").contains("editor"));
    assert_eq!(ids(), ["svc-2"]);
}

#[test]
fn a_change_puts_back_what_was_taken_from_the_table() {
    testkit::isolate();
    let network = Network::new();
    let reaches = |number| {
        let outcome = network.open(Transport::Tcp, "10.244.9.9", (vip(number), 80));
        outcome
            == Outcome::reached(
                format!("10.244.0.{}:8080", number + 1).as_str(),
                "10.244.9.9",
            )
    };
    drop(put(plain(1, [2])).unwrap());
    for damage in [
        "flush table ip nftsvc",
        "add table ip nftsvc { flags dormant; }",
        "flush set ip nftsvc editor-index",
        "delete set ip nftsvc editor-index",
        "flush map ip nftsvc editor-revisions",
        "delete map ip nftsvc editor-revisions",
        "add element ip nftsvc backends { 10.96.0.2 . tcp . 80 . 0 : 10.244.7.7 . 1 }",
    ] {
        nft(damage);
        drop(put(plain(2, [3])).unwrap());
        assert!(reaches(1) && reaches(2), "{damage}");
        assert!(!remove("svc-2").was_full() && !reaches(2), "{damage}");
        assert!(nft("list map ip nftsvc editor-revisions").contains("elements"));
    }
}

#[test]
fn the_flows_of_a_udp_port_follow_its_owner() {
    testkit::isolate();
    let network = Network::new();
    let dns = |id: &str, pod| {
        let port = Port::udp(53).frontend(Frontend::cluster_ip(vip(1)));
        Service::new(id).port(port.endpoint(Endpoint::local(([10, 244, 1, pod], 53))))
    };
    let clean = |report: Report| report.into_flow_cleanup().run().unwrap().total();
    let flow = network.hold(Transport::Udp, "10.244.9.9", (vip(1), 53));
    for (id, pod) in [("first", 1), ("first", 2)] {
        clean(put(dns(id, pod)).unwrap());
        assert_eq!(flow.ping().endpoint(), Some(([10, 244, 1, pod], 53).into()));
    }
    assert_eq!(clean(put(dns("first", 2)).unwrap()), 0);
    assert_eq!(clean(remove("first")), 1);
    assert!(remove("first").into_flow_cleanup().is_empty());
}

#[test]
fn writers_at_once_beside_a_busy_neighbour_all_succeed_and_a_port_has_one_winner() {
    const WRITERS: u32 = 16;
    testkit::isolate();
    let config = Config::new().ip_versions([IpVersion::V4]);
    let editor = || Editor::open(config.clone()).unwrap();
    // Together they outgrow the sets, and all need one hairpin.
    let wide = |writer: u32| {
        let frontends = (0..64).map(|it| Frontend::cluster_ip(vip(writer * 64 + it)));
        let port = Port::tcp(80).endpoint(Endpoint::local(([10, 244, 1, 5], 80)));
        Service::new(format!("wide-{writer}")).port(port.frontends(frontends))
    };
    let write = |writer| {
        drop(editor().put(wide(writer)).unwrap());
        let port = Port::tcp(1).frontend(Frontend::node_port(1));
        let contested = editor().put(Service::new(format!("rival-{writer}")).port(port));
        contested
            .map_err(|it| assert_eq!(it.kind(), ErrorKind::Conflict, "{it}"))
            .is_ok()
    };
    let is_done = AtomicBool::new(false);
    let neighbour = || {
        let (mut connection, mut transaction) = (Connection::open().unwrap(), Transaction::new());
        transaction.add_table(&Table::new(Family::Ip, "neighbour"));
        transaction.delete_table(Family::Ip, "neighbour");
        while !is_done.load(Ordering::Relaxed) {
            connection.commit(&transaction).unwrap();
        }
    };
    let results = std::thread::scope(|scope| {
        scope.spawn(neighbour);
        let writers = Vec::from_iter((0..WRITERS).map(|it| scope.spawn(move || write(it))));
        let results = Vec::from_iter(writers.into_iter().map(|it| it.join()));
        is_done.store(true, Ordering::Relaxed);
        results
    });
    assert_eq!(
        results
            .into_iter()
            .flat_map(|it| it.unwrap().then_some(()))
            .count(),
        1
    );
    assert_eq!(editor().routes().unwrap().len(), WRITERS as usize * 64 + 1);
    for writer in 0..WRITERS {
        assert!(nft("list set ip nftsvc hairpin").contains("10.244.1.5"));
        drop(editor().remove(&format!("wide-{writer}")).unwrap());
    }
    assert!(!nft("list ruleset").contains("10.244.1.5"));
}

#[test]
fn the_reservation_of_a_writer_that_died_expires() {
    testkit::isolate();
    drop(put(plain(1, [1])).unwrap());
    nft("add element ip nftsvc editor-revisions { 2147483648 timeout 300ms : 7 }");
    drop(put(plain(2, [1])).unwrap());
    assert!(!nft("list map ip nftsvc editor-revisions").contains("2147483648"));
}
