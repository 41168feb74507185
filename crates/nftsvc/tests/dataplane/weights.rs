//! Weights, backups and the size of a hash.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::explain::{Explainer, Packet};
use nftsvc::{Balancing, Endpoint, Frontend, Port, ProblemKind, Readiness, Service};
use testkit::net::Transport;

use crate::fixtures::{Case, commit, config, plain, vip};

const HOUR: Duration = Duration::from_secs(3600);

fn service(at: IpAddr, endpoints: impl IntoIterator<Item = Endpoint>) -> Service {
    Service::new("web").port(
        Port::udp(80)
            .frontend(Frontend::cluster_ip(at))
            .endpoints(endpoints),
    )
}

fn weighted(pod: impl Fn(u8) -> IpAddr, weights: &[u16]) -> Vec<Endpoint> {
    let endpoint = |(host, &weight)| Endpoint::remote((pod(host), 8080)).weight(weight);
    (1..).zip(weights).map(endpoint).collect()
}

#[test]
fn the_rules_give_each_endpoint_its_share_to_within_two_percent() {
    for weights in [&[3, 1][..], &[5, 0, 2, 9, 1], &[700, 299, 1001], &[2; 11]] {
        let endpoints = weighted(|host| [10, 244, 1, host].into(), weights);
        let plain = service(vip(1).into(), endpoints.clone());
        for service in [
            plain.clone(),
            plain.clone().affinity(HOUR),
            plain.balancing(Balancing::FlowHash),
        ] {
            let compiled = nftsvc::compile(&config(), [service]).unwrap();
            let packet = Packet::udp([10, 244, 9, 9], (vip(1), 80));
            let found = Explainer::new(&config(), compiled.tables())
                .explain(&packet)
                .unwrap();
            for endpoint in &endpoints {
                let there = found
                    .outcomes()
                    .iter()
                    .filter(|it| it.destination() == endpoint.address());
                let odds: f64 = there.map(|it| it.odds()).sum();
                let share =
                    f64::from(endpoint.get_weight()) / f64::from(weights.iter().sum::<u16>());
                assert!((odds - share).abs() <= share / 50.0, "{weights:?}: {found}");
            }
        }
    }
}

#[test]
fn real_clients_follow_the_weights() {
    Case::each(|case| {
        let plain = service(case.public(1), weighted(|host| case.pod(host), &[9, 0, 1]));
        let hashed = plain
            .clone()
            .balancing(Balancing::SourceHash)
            .hash_buckets(64);
        for service in [plain.clone(), plain.affinity(HOUR), hashed] {
            let _serving = case.serve(&[service]);
            let mut got = [0; 3];
            for client in 1..=250 {
                let endpoint = endpoint_of(case, client);
                got[(1..=3).position(|host| case.pod(host) == endpoint).unwrap()] += 1;
            }
            assert!(got[1] == 0 && (3..60).contains(&got[2]), "{got:?}");
        }
    });
}

fn endpoint_of(case: &Case, client: u8) -> IpAddr {
    let to = SocketAddr::new(case.public(1), 80);
    let outcome = case.network.open(Transport::Udp, case.client(client), to);
    outcome.endpoint().unwrap().ip()
}

#[test]
fn weight_0_keeps_its_sticky_clients_and_takes_no_new_ones() {
    Case::each(|case| {
        let sticky = |weights| {
            service(case.public(1), weighted(|host| case.pod(host), weights)).affinity(HOUR)
        };
        let _serving = case.serve(&[sticky(&[1, 1])]);
        let clients = || BTreeMap::from_iter((1..30).map(|it| (it, endpoint_of(case, it))));
        let before = clients();
        assert!(before.values().any(|it| *it == case.pod(1)));
        let _serving = case.serve(&[sticky(&[0, 1])]);
        assert_eq!(clients(), before);
        assert!((30..60).all(|client| endpoint_of(case, client) == case.pod(2)));
    });
}

#[test]
fn a_backup_serves_only_while_no_other_is_ready_and_a_count_lasts_while_its_endpoint_drains() {
    Case::each(|case| {
        let [main, backup] = [1, 2].map(|host| Endpoint::remote((case.pod(host), 8080)));
        let mut dataplane = case.serve(&[]);
        for (main, serving) in [
            (main.clone(), 1),
            (main.clone().draining(), 2),
            (main.clone().weight(0), 2),
            (main.clone().readiness(Readiness::Lingering), 2),
            (main.clone(), 1),
        ] {
            dataplane.upsert(service(case.public(1), [main, backup.clone().backup(true)]));
            drop(commit(&mut dataplane));
            assert!((1..=10).all(|client| endpoint_of(case, client) == case.pod(serving)));
        }
        assert_eq!(
            case.counts("web").1,
            [(main.address(), 20), (backup.address(), 30)]
        );
    });
}

#[test]
fn an_endpoint_without_a_bucket_is_reported_and_more_buckets_mend_it() {
    let hashed = plain(1, 1..=500).balancing(Balancing::FlowHash);
    let compile = |service| nftsvc::compile(&config(), [service]).unwrap();
    let compiled = compile(hashed.clone());
    let [problem] = compiled.problems() else {
        panic!("{:?}", compiled.problems())
    };
    let idle = 500 - compiled.routes()[0].endpoints().len();
    assert_eq!(problem.kind(), ProblemKind::IdleEndpoint);
    assert_eq!(
        problem.cause(),
        format!("{idle} of 500 endpoints get none of 1024 hash buckets")
    );
    assert_eq!(compile(hashed.clone().hash_buckets(8192)).problems(), []);
    assert_eq!(
        compile(hashed.hash_buckets(1000)).problems()[0].field(),
        "hash buckets"
    );
}
