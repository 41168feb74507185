//! Affinity through rollouts, restarts and a full set.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{Dataplane, Endpoint, Frontend, Port, Protocol, Service, SourceTranslation, Sources};
use testkit::net::Transport;

use crate::fixtures::{Case, commit, plain, running};

const HOUR: Duration = Duration::from_secs(3600);

fn sticky(case: &Case, pods: impl IntoIterator<Item = u8>) -> Service {
    let endpoints = pods
        .into_iter()
        .map(|host| Endpoint::remote((case.pod(host), 8080)));
    let port = Port::udp(80).frontend(Frontend::cluster_ip(case.public(1)));
    Service::new("web")
        .port(port.endpoints(endpoints))
        .affinity(HOUR)
}

fn endpoints(case: &Case, clients: u8) -> Vec<IpAddr> {
    let to = SocketAddr::new(case.public(1), 80);
    let open = |host| case.network.open(Transport::Udp, case.client(host), to);
    (1..=clients)
        .map(|host| open(host).endpoint().unwrap().ip())
        .collect()
}

fn entries() -> usize {
    let list = |family| testkit::nft(&format!("list set {family} nftsvc affinity"));
    (list("ip") + &list("ip6")).matches(" expires ").count()
}

#[test]
fn a_client_has_one_entry_and_moves_only_when_its_endpoint_goes() {
    Case::each(|case| {
        let mut dataplane = case.serve(&[sticky(case, 1..=4)]);
        let mut before = endpoints(case, 40);
        // One by one with a surge, two at once, all at once, by way of none, and down to one.
        let rollouts = [
            1..=5,
            2..=5,
            2..=6,
            3..=6,
            5..=8,
            9..=12,
            0..=0,
            13..=16,
            16..=16,
        ];
        for (step, pods) in rollouts.into_iter().enumerate() {
            let pods = Vec::from_iter(pods.filter(|it| *it > 0));
            if step % 2 == 0 {
                dataplane = Dataplane::open(case.config.clone()).unwrap();
            }
            dataplane.upsert(sticky(case, pods.clone()));
            drop(commit(&mut dataplane));
            if pods.is_empty() {
                continue;
            }
            let (after, pods) = (
                endpoints(case, 40),
                Vec::from_iter(pods.iter().map(|&it| case.pod(it))),
            );
            for (old, new) in before.iter().zip(&after) {
                assert!(
                    pods.contains(new) && (old == new || !pods.contains(old)),
                    "step {step}"
                );
            }
            assert_eq!(entries(), 40, "step {step}");
            before = after;
        }
    });
}

#[test]
fn a_large_service_that_is_recreated_has_one_entry_for_each_client() {
    Case::each(|case| {
        let mut dataplane = case.serve(&[sticky(case, 1..=250)]);
        for _ in 0..2 {
            endpoints(case, 40);
            assert_eq!(entries(), 40);
            for service in [sticky(case, []), sticky(case, 1..=250)] {
                dataplane.upsert(service);
                drop(commit(&mut dataplane));
            }
        }
    });
}

#[test]
fn when_the_set_is_full_new_clients_spread_over_all_endpoints() {
    Case::each(|case| {
        let mut dataplane = Dataplane::open(case.config.clone().affinity_capacity(2)).unwrap();
        dataplane.upsert(sticky(case, 1..=12));
        drop(commit(&mut dataplane));
        let first = endpoints(case, 250);
        assert_eq!(BTreeSet::from_iter(&first).len(), 12);
        assert_eq!((entries(), &endpoints(case, 2)[..]), (2, &first[..2]));
    });
}

/// A rule or a verdict makes the kernel validate the whole table.
#[test]
fn these_changes_write_no_rule_and_no_verdict() {
    let mut dataplane = running([
        plain(1, 1..20).affinity(HOUR),
        plain(2, 1..10),
        plain(3, 1..9),
    ]);
    for (service, elements) in [
        (plain(1, 2..21).affinity(HOUR), 2),
        (plain(3, 1..10), 3),
        (plain(4, 1..11), 14),
    ] {
        dataplane.upsert(service);
        let report = commit(&mut dataplane);
        let (summary, text) = (
            report.transaction().summary(),
            report.transaction().to_string(),
        );
        assert_eq!(
            (summary.rules_added(), summary.elements_added()),
            (0, elements),
            "{text}"
        );
        assert!(!text.contains("jump") && !text.contains("goto"), "{text}");
    }
}

#[test]
fn idle_rules_that_are_kept_for_many_with_affinity_are_nothing_to_repair() {
    let ip = |host: u16| IpAddr::from([10, 96, (host / 256) as u8, host as u8]);
    let pod = |port| Endpoint::local(([10, 244, 1, 1], port));
    let many = Port::tcp(80).frontends((1..300).map(ip).map(Frontend::cluster_ip));
    let office = Sources::only([crate::fixtures::net("198.51.100.0/24")]);
    let frontends = [Frontend::host_port([0; 4]), Frontend::external_ip(ip(999))].map(|it| {
        it.sources(office.clone())
            .source_translation(SourceTranslation::Address(ip(998)))
    });
    let range = Port::range(Protocol::Udp, 96..=112).frontends(frontends);
    let mut dataplane = running([
        Service::new("many")
            .port(many.endpoint(pod(80)))
            .affinity(HOUR),
        Service::new("brief")
            .port(range.endpoint(pod(96)))
            .affinity(HOUR),
    ]);
    dataplane.remove("brief");
    assert_eq!(
        commit(&mut dataplane).transaction().summary().rules_added(),
        0
    );
    assert_eq!(dataplane.audit().unwrap().transaction().to_string(), "");
    let mut next = Dataplane::open(dataplane.config().clone()).unwrap();
    assert_eq!(commit(&mut next).transaction().to_string(), "");
}
