//! What a second datapath learns from the changes.

use std::net::IpAddr;
use std::time::Duration;

use nftsvc::{Balancing, Endpoint, Feature, Frontend, Policy, Port, Report, Service, Sources};

use crate::fixtures::*;

const POD: [u8; 4] = [10, 244, 1, 1];

fn served_by(endpoint: Endpoint) -> Service {
    Service::new("web").port(port(1, []).endpoint(endpoint))
}

/// Before and after each change.
fn hairpins(report: &Report) -> Vec<[Vec<IpAddr>; 2]> {
    let sides = report.changes().iter().map(|it| [it.before(), it.after()]);
    sides
        .map(|it| it.map(|routes| routes[0].hairpin_addresses().to_vec()))
        .collect()
}

#[test]
fn a_change_of_hairpins_alone_is_told_also_across_a_restart() {
    let [remote, local] = [Endpoint::remote, Endpoint::local].map(|it| served_by(it((POD, 80))));
    let (none, pod) = (Vec::new(), vec![IpAddr::from(POD)]);
    for (restarts, adopts) in [(false, false), (true, false), (true, true)] {
        let mut dataplane = running([remote.clone()]);
        for (service, told) in [(&local, [&none, &pod]), (&remote, [&pod, &none])] {
            if restarts {
                dataplane = open();
            }
            if adopts {
                drop(commit(&mut dataplane));
            }
            dataplane.upsert(service);
            assert_eq!(hairpins(&commit(&mut dataplane)), [told.map(Vec::clone)]);
        }
    }
}

#[test]
fn a_hairpin_that_goes_is_told_though_another_service_still_needs_it() {
    let local = Endpoint::local((POD, 80));
    let other = Service::new("other").port(port(2, []).endpoint(local.clone()));
    let mut dataplane = running([served_by(local), other]);
    dataplane.upsert(served_by(Endpoint::remote((POD, 80))));
    let report = commit(&mut dataplane);
    assert!(report.transaction().is_empty());
    assert_eq!(hairpins(&report), [[vec![IpAddr::from(POD)], vec![]]]);
}

#[test]
fn a_route_names_the_features_that_it_needs_also_when_it_is_read_back() {
    use Feature::*;
    let at =
        |frontend| Service::new("web").port(Port::tcp(80).frontend(frontend).endpoints(pods([1])));
    let balancer = || Frontend::load_balancer([192, 0, 2, 1]);
    let cases: [(Service, &[Feature]); 9] = [
        (plain(1, 1..20), &[]),
        (plain(1, []), &[Refusal]),
        (plain(1, [1]).affinity(Duration::from_secs(60)), &[Affinity]),
        (plain(1, [1]).balancing(Balancing::SourceHash), &[Hashing]),
        (served_by(Endpoint::local((POD, 80))), &[Hairpin]),
        (at(balancer()), &[Masquerade]),
        (
            at(balancer().sources(Sources::only([]))),
            &[SourceRanges, Masquerade],
        ),
        (
            at(balancer().policy(Policy::Local)),
            &[LocalPolicy, Hairpin],
        ),
        (at(Frontend::cluster_ip(vip(1)).policy(Policy::Local)), &[]),
    ];
    for (service, features) in cases {
        for dataplane in [running([service.clone()]), open()] {
            let needed = Vec::from_iter(dataplane.routes().next().unwrap().features());
            assert_eq!(needed, features, "{service:?}");
        }
    }
}

#[test]
fn an_adopted_hairpin_that_goes_is_told_though_a_new_service_needs_it() {
    let local = Endpoint::local((POD, 80));
    drop(running([served_by(local.clone())]));
    let mut dataplane = open();
    drop(commit(&mut dataplane));
    dataplane.upsert(served_by(Endpoint::remote((POD, 80))));
    dataplane.upsert(Service::new("other").port(port(2, []).endpoint(local)));
    assert_eq!(commit(&mut dataplane).changes().len(), 2);
}
