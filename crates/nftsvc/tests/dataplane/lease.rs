//! Tables with a lease go first while their writer lives, and last once it has gone.

use std::time::Duration;

use nftsvc::{Config, Dataplane, Masquerade, Statistics};
use nftwire::Connection;
use testkit::net::{Network, Outcome, Transport};
use testkit::nft;

use crate::fixtures::*;

const HOUR: Duration = Duration::from_secs(3600);
const OURS: &str = "10.244.0.1:8080";
const THEIRS: &str = "10.244.0.2:8080";
const ADMITTED: &str = "198.51.100.1";
const STRANGER: &str = "203.0.113.9";

/// It admits everybody, and has moved the Service to another pod.
const OTHER_PROXY: &str = "table ip other {
    chain prerouting { type nat hook prerouting priority -100; jump serve; }
    chain output { type nat hook output priority -100; jump serve; }
    chain serve { ip daddr { 10.96.0.1, 192.0.2.1 } tcp dport 80 dnat to 10.244.0.2:8080; }
}";

fn start(config: Config) -> Dataplane {
    let mut dataplane = Dataplane::open(config).unwrap();
    dataplane.replace_all([guarded(1, &["198.51.100.0/24"])]);
    drop(commit(&mut dataplane));
    dataplane
}

fn has_lapsed() -> bool {
    let statistics = Statistics::read(&mut Connection::open().unwrap(), &config());
    statistics.unwrap().has_lapsed()
}

/// Gives the tables the shortest lease, and waits for its end.
fn lapse(dataplane: &mut Dataplane) {
    let config = dataplane.config().clone().lease(Duration::from_secs(1));
    dataplane.set_config(config).unwrap();
    drop(commit(dataplane));
    std::thread::sleep(Duration::from_millis(1100));
    assert!(has_lapsed());
}

/// Where the node and a client get at the cluster IP, and both clients at the load balancer.
fn served(network: &Network) -> [Option<String>; 4] {
    let (vip, balancer) = ("10.96.0.1:80", "192.0.2.1:80");
    let flows = [
        ("192.168.1.10", vip),
        (STRANGER, vip),
        (ADMITTED, balancer),
        (STRANGER, balancer),
    ];
    flows.map(|(from, to)| {
        Some(
            network
                .open(Transport::Tcp, from, to)
                .endpoint()?
                .to_string(),
        )
    })
}

#[test]
fn another_proxy_decides_once_the_lease_has_lapsed_and_without_one_we_serve_on() {
    let ours = [Some(OURS), Some(OURS), Some(OURS), None].map(|it| it.map(String::from));
    let theirs = [THEIRS; 4].map(|it| Some(it.to_owned()));
    for (priority, masquerade) in [(-101, Masquerade::default()), (-150, Masquerade::Sets)] {
        testkit::isolate();
        let network = Network::new();
        let config = config()
            .lease(HOUR)
            .dnat_priority(priority)
            .masquerade(masquerade);
        let mut dataplane = start(config.clone());
        nft(OTHER_PROXY);
        assert_eq!((served(&network), has_lapsed()), (ours.clone(), false));

        lapse(&mut dataplane);
        assert_eq!(served(&network), theirs);
        nft("delete table ip other");
        assert_eq!(served(&network), ours);

        // A restart takes the lead back, and writes nothing else.
        nft(OTHER_PROXY);
        let mut dataplane = Dataplane::open(config).unwrap();
        assert_eq!((served(&network), has_lapsed()), (theirs.clone(), true));
        let sent = commit(&mut dataplane).transaction().to_string();
        let is_stamp = |line: &str| line.contains(" state { ") && line.contains("4294967295");
        let mut rest = sent.lines().filter(|line| !is_stamp(line));
        assert!(rest.all(|line| line.contains(" lease")), "{sent}");
        assert_eq!(served(&network), ours);
    }
}

#[test]
fn a_renewal_sends_nothing_that_is_pending_and_costs_no_full_commit() {
    testkit::isolate();
    let mut dataplane = start(config().lease(HOUR));
    lapse(&mut dataplane);
    assert_converged(&mut dataplane);
    dataplane.set_config(config().lease(HOUR)).unwrap();
    drop(commit(&mut dataplane));
    nft("table ip other {}");
    dataplane.upsert(plain(2, [1]));
    assert!(dataplane.renew_lease().unwrap());
    assert_eq!(owners(&open()), ["svc-1"]);
    assert!(dataplane.repair().unwrap().is_none());
    let report = commit(&mut dataplane);
    assert!(!report.was_full() && !report.transaction().to_string().contains("lease"));
}

#[test]
fn before_its_first_commit_a_writer_prolongs_a_lease_but_revives_none() {
    testkit::isolate();
    let renews = || {
        Dataplane::open(config().lease(2 * HOUR))
            .unwrap()
            .renew_lease()
            .unwrap()
    };
    assert!(!renews());
    let mut dataplane = start(config());
    assert!(!renews());
    dataplane.set_config(config().lease(HOUR)).unwrap();
    drop(commit(&mut dataplane));
    assert!(renews() && nft("list set ip6 nftsvc lease").contains("timeout 2h"));
    lapse(&mut dataplane);
    assert!(!renews() && has_lapsed());
}

#[test]
fn a_cluster_ip_that_is_bound_on_the_node_is_its_own_once_the_lease_has_lapsed() {
    testkit::isolate();
    let network = Network::new();
    let mut dataplane = start(config().lease(HOUR));
    testkit::ip("address add 10.96.0.1/32 dev lo");
    let fate = |from| network.open(Transport::Tcp, from, "10.96.0.1:80");
    assert_eq!(served(&network)[1].as_deref(), Some(OURS));
    lapse(&mut dataplane);
    assert_eq!(
        ["192.168.1.10", STRANGER].map(fate),
        [Outcome::Untranslated; 2]
    );
    assert_eq!(served(&network)[2].as_deref(), Some(OURS));
}

#[test]
fn a_repair_brings_the_lease_back_and_a_renewal_ends_one_without_a_timeout() {
    testkit::isolate();
    let mut dataplane = start(config().lease(HOUR));
    nft("flush ruleset");
    assert!(dataplane.repair().unwrap().unwrap().repaired() && !has_lapsed());

    nft("flush set ip nftsvc lease\nadd element ip nftsvc lease { 0 }");
    assert!(dataplane.renew_lease().unwrap());
    assert!(nft("list set ip nftsvc lease").contains("timeout 1h"));
}

#[test]
fn a_lease_comes_and_goes_without_a_trace_and_survives_a_trip_through_nft() {
    testkit::isolate();
    let mut dataplane = start(config());
    let without = listing();
    assert!(!dataplane.renew_lease().unwrap() && !has_lapsed());

    dataplane.set_config(config().lease(HOUR)).unwrap();
    drop(commit(&mut dataplane));
    let saved = nft("list ruleset");
    nft("flush ruleset");
    nft(&saved);
    assert_converged(&mut dataplane);
    assert!(!has_lapsed());

    drop(start(config()));
    assert_eq!(listing(), without);
}

#[test]
fn a_lease_of_no_time_or_of_years_is_refused() {
    for timeout in [Duration::from_millis(999), 25 * HOUR, Duration::MAX] {
        let error = config().lease(timeout).validate().unwrap_err();
        assert_eq!(error.setting(), "lease");
    }
}
