use std::net::IpAddr;

use nftsvc::{Dataplane, Endpoint, FlowCleanup, Frontend, Port, Readiness, Service};
use testkit::net::{Held, NODE, Network, Outcome, Transport};

use crate::fixtures::*;

const CLIENT: &str = "10.244.9.9";

fn dns(number: u32, endpoints: Vec<Endpoint>) -> Service {
    let frontends = [
        Frontend::cluster_ip(vip(number)),
        Frontend::node_port(30000 + number as u16),
    ];
    Service::new(format!("dns-{number}"))
        .port(Port::udp(53).frontends(frontends).endpoints(endpoints))
}

fn change(dataplane: &mut Dataplane, service: Service) -> FlowCleanup {
    dataplane.upsert(service);
    commit(dataplane).into_flow_cleanup()
}

fn deleted(job: FlowCleanup) -> usize {
    job.run().unwrap().total()
}

fn start() -> (Network, Dataplane) {
    let mut dataplane = running([dns(1, pods([301])), dns(2, pods([301]))]);
    assert_eq!(deleted(commit(&mut dataplane).into_flow_cleanup()), 0);
    (Network::new(), dataplane)
}

fn flow(network: &Network, number: u32) -> Held<'_> {
    let flow = network.hold(Transport::Udp, CLIENT, (IpAddr::from(vip(number)), 53));
    assert!(flow.ping().endpoint().is_some());
    flow
}

fn reaches(flow: &Held<'_>, pod: u32) -> bool {
    flow.ping().endpoint() == Some(pods([pod])[0].address())
}

#[test]
fn only_a_change_that_can_strand_a_flow_makes_a_job() {
    let (_, mut dataplane) = start();
    assert_eq!(deleted(change(&mut dataplane, plain(3, [1]))), 0);
    assert!(change(&mut dataplane, plain(3, [1, 2])).is_empty());
    assert!(change(&mut dataplane, dns(1, pods([301, 302]))).is_empty());
    let lingering = pods([301, 302])
        .into_iter()
        .map(|pod| pod.readiness(Readiness::Lingering));
    assert!(change(&mut dataplane, dns(1, lingering.collect())).is_empty());
    assert!(!change(&mut dataplane, dns(1, pods([302]))).is_empty());
}

#[test]
fn the_job_runs_on_another_thread_and_takes_only_that_services_flows() {
    let (network, mut dataplane) = start();
    let flows: Vec<_> = (0..300).map(|_| flow(&network, 1)).collect();
    let other = flow(&network, 2);
    let job = change(&mut dataplane, dns(1, pods([302])));
    assert!(reaches(&flows[0], 301));
    assert_eq!(std::thread::spawn(|| deleted(job)).join().unwrap(), 300);
    assert!(flows.iter().all(|flow| reaches(flow, 302)) && reaches(&other, 301));
    assert!(commit(&mut dataplane).into_flow_cleanup().is_empty());
}

#[test]
fn a_late_job_spares_the_flows_that_a_later_commit_made_valid() {
    let (network, mut dataplane) = start();
    let old = flow(&network, 1);
    let late = change(&mut dataplane, dns(1, pods([302])));
    drop(change(&mut dataplane, dns(1, pods([303]))));
    let new = flow(&network, 1);
    drop(change(&mut dataplane, dns(1, pods([301, 303]))));
    assert_eq!(deleted(late), 0);
    assert!(reaches(&old, 301) && reaches(&new, 303));
}

#[test]
fn the_work_of_a_dropped_job_falls_to_the_next() {
    let (network, mut dataplane) = start();
    let stranded = flow(&network, 1);
    dataplane.remove("dns-1");
    drop(commit(&mut dataplane));
    assert_eq!(deleted(change(&mut dataplane, plain(3, [1]))), 1);
    assert_eq!(stranded.ping(), Outcome::Dropped);
}

#[test]
fn a_restart_looks_at_every_service_that_it_is_given_and_at_no_adopted_one() {
    let (network, mut dataplane) = start();
    let flows = [flow(&network, 1), flow(&network, 2)];
    dataplane.replace_all([dns(1, pods([302])), dns(2, pods([302]))]);
    drop((commit(&mut dataplane), dataplane));

    let mut dataplane = open();
    assert_eq!(deleted(change(&mut dataplane, dns(1, pods([302])))), 1);
    assert!(reaches(&flows[0], 302) && reaches(&flows[1], 301));
    dataplane.replace_all([dns(1, pods([302])), dns(2, pods([302]))]);
    assert_eq!(deleted(commit(&mut dataplane).into_flow_cleanup()), 1);
    assert!(reaches(&flows[1], 302));
}

#[test]
fn a_flow_that_began_while_the_table_was_gone_is_picked_up_by_the_repair() {
    let (network, mut dataplane) = start();
    testkit::nft("flush ruleset\ntable ip tracking { chain c { ct state new accept; }; }");
    let [to_node, elsewhere] = [NODE[0], [203, 0, 113, 9].into()]
        .map(|to| network.hold(Transport::Udp, CLIENT, (to, 30001)));
    assert!(!reaches(&to_node, 301) && !reaches(&elsewhere, 301));
    assert_eq!(
        deleted(dataplane.repair().unwrap().unwrap().into_flow_cleanup()),
        1
    );
    assert!(reaches(&to_node, 301));
}
