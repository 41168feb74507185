//! The hash and the table of flows, seen by running the program on many frames.

use nftsvc::{Balancing, Readiness};
use testkit::{cgroup, lan};

use super::frames::{ACK, FIN, Packet, SYN, TCP, UDP};
use super::rig::*;

fn send(program: &Program, flows: std::ops::Range<u32>, protocol: u8, flags: u8) -> Vec<u8> {
    flows
        .map(|it| program.node_of(&flow(it, protocol, flags)))
        .collect()
}

fn share(nodes: &[u8], node: u8) -> f64 {
    nodes.iter().filter(|&&it| it == node).count() as f64 / nodes.len() as f64
}

#[test]
fn load_follows_the_endpoints_and_their_weights() {
    cgroup::test(|_| {
        let (mut cluster, mut web) = (Cluster::new(3, false), Web::with(&[1, 3, 6]));
        cluster.options = cluster.options.clone().capacity(32);
        for (start, shares) in [(0, [0.1, 0.3, 0.6]), (10_000, [0.55, 0.15, 0.3])] {
            cluster.serve(1, [web.seen_by(1).hash_buckets(8192)]);
            let nodes = send(&cluster.program(1), start..start + 10_000, TCP, SYN);
            let status = cluster.status(1);
            for ((node, expected), told) in (1..).zip(shares).zip(tcp(&status, 0).shares()) {
                assert!((share(&nodes, node) - expected).abs() < 0.025, "{node}");
                assert!((told.1 - expected).abs() < 0.025, "{told:?}");
                assert_eq!(told.0, (node != 1).then(|| lan::node(node)[0]));
            }
            web.pods.insert((1, 2), (Readiness::Ready, 11));
        }
    });
}

#[test]
fn a_source_hash_keeps_a_client_on_one_node() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.serve(
            1,
            [Web::with(&[1, 1, 1])
                .seen_by(1)
                .balancing(Balancing::SourceHash)],
        );
        let nodes = send(&cluster.program(1), 0..256 * 20, UDP, 0);
        // These have two addresses, one of each version.
        assert!(nodes.chunks(256).all(|it| it[2..] == it[..254]));
        assert!([1, 2, 3].iter().all(|node| nodes.contains(node)));
    });
}

/// Nodes of different releases must choose alike, so these may never change.
#[test]
fn the_hash_is_that_of_the_first_release() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.tell(1, &Web::with(&[1, 1, 1]));
        let nodes = [TCP, UDP].map(|it| send(&cluster.program(1), 250..270, it, SYN));
        let digits = String::from_iter(nodes.concat().iter().map(u8::to_string));
        assert_eq!(digits, "2222131233113321121231221232111233312232");
    });
}

#[test]
fn a_flood_of_new_flows_evicts_no_active_one() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.options = cluster.options.clone().flows(4096).capacity(16);
        cluster.tell(1, &Web::with(&[1, 1, 0]));
        let program = cluster.program(1);
        let talk = |flags| [TCP, UDP].map(|protocol| send(&program, 0..500, protocol, flags));
        let flood = |start: u32| {
            for (offset, (protocol, flags)) in (0..).zip([(TCP, SYN), (TCP, ACK), (UDP, 0)]) {
                let start = start + offset * 10_000;
                send(&program, start..start + 10_000, protocol, flags);
            }
        };
        let before = talk(SYN);
        assert_eq!(talk(ACK), before);
        flood(1000);
        cluster.tell(1, &Web::with(&[1, 1, 20]));
        flood(100_000);
        assert_eq!(talk(ACK), before);
        assert_eq!(cluster.status(1).unrecorded(), 0);

        // Flows that answer can fill the table. The rest then go by the hash, and still evict none.
        for number in 200_000..210_000 {
            let [first, second] = [SYN, ACK].map(|it| program.node_of(&flow(number, TCP, it)));
            assert_eq!(first, second);
        }
        assert!(cluster.status(1).unrecorded() > 10_000);
        assert_eq!(talk(ACK), before);

        let errors = (0..500).map(|number| {
            let (asked, version) = (flow(number, TCP, 0), number as usize % 2);
            let client = (asked.from, 1024 + number as u16 % 256).into();
            let reply = Packet::transport(TCP, web(version), client, ACK);
            program.node_of(&reply.too_big(lan::node(0)[version]))
        });
        assert!(errors.eq(before[0].iter().copied()));
    });
}

#[test]
fn a_record_binds_a_repeated_syn_but_not_the_next_connection_or_a_flow_whose_node_is_empty() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.tell(1, &Web::with(&[0, 1, 0]));
        let program = cluster.program(1);
        let on_2 = |protocol, flags| share(&send(&program, 0..200, protocol, flags), 2);
        assert_eq!([on_2(TCP, SYN), on_2(UDP, 0)], [1.0; 2]);
        cluster.tell(1, &Web::with(&[0, 1, 20]));
        for flags in [SYN, ACK, FIN | ACK, ACK] {
            assert_eq!(on_2(TCP, flags), 1.0);
        }
        assert!(on_2(TCP, SYN) < 0.2);
        assert_eq!(on_2(UDP, 0), 1.0);
        cluster.tell(1, &Web::with(&[0, 0, 20]));
        assert_eq!([on_2(TCP, ACK), on_2(UDP, 0)], [0.0; 2]);
    });
}
