//! Real sockets, in native and in generic XDP.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};

use nftsvc::{Forwarding, Readiness, Service};
use socket2::{Domain, Socket};
use testkit::cgroup;
use testkit::lan::{self, Connection, eventually};

use super::frames::{ACK, FIN, Packet, TCP, UDP};
use super::rig::*;

/// So many of each IP version.
pub fn connect(cluster: &Cluster, count: u8) -> Vec<Connection> {
    let open = |number: u8| {
        [0, 1].map(|version| {
            let from = lan::client(2 + number)[version];
            let connection = cluster.lan.connect(from, web(version)).unwrap();
            assert_eq!(
                connection.server.peer_addr().unwrap().ip().to_canonical(),
                from
            );
            connection
        })
    };
    (0..count).flat_map(open).collect()
}

pub fn nodes(connections: &[Connection]) -> Vec<u8> {
    Vec::from_iter(BTreeSet::from_iter(connections.iter().map(|it| it.node)))
}

pub fn exchange(connections: &[Connection]) {
    connections.iter().for_each(|it| it.exchange(100).unwrap());
}

/// Runs a test in both modes.
fn in_each_mode(web: &Web, test: impl Fn(Cluster)) {
    cgroup::test(|_| {
        for native in [false, true] {
            let cluster = Cluster::serving(3, native, web);
            // Linux tells from 6.3 whether a veth is fit for it.
            let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
            let version = Vec::from_iter(release.split('.').take(2).flat_map(str::parse::<u8>));
            let native = native && version[..] >= [6, 3][..];
            assert!(cluster.status(1).interfaces().eq([("eth0", native)]));
            test(cluster);
        }
    });
}

#[test]
fn pods_of_every_node_see_the_client_and_answer_past_the_first_node() {
    in_each_mode(&Web::with(&[1, 1, 1]), |cluster| {
        let connections = connect(&cluster, 30);
        assert_eq!(nodes(&connections), [1, 2, 3]);
        connections
            .iter()
            .for_each(|it| it.exchange(20_000).unwrap());

        let (status, others) = (cluster.status(1), cluster.status(2));
        let elsewhere = connections.iter().filter(|it| it.node != 1).count() as u64;
        let bytes = tcp(&status, 0).forwarded().bytes + tcp(&status, 1).forwarded().bytes;
        assert!(bytes > elsewhere * 20_000, "{bytes}");
        assert!(tcp(&status, 0).passed().packets > 0);
        assert_eq!(
            tcp(&others, 0).forwarded().packets + tcp(&others, 0).passed().packets,
            0
        );
        let tracked = cluster.on(1, || {
            std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap()
        });
        assert_eq!(tracked.trim().parse(), Ok(60 - elsewhere));
    });
}

#[test]
fn connections_outlast_changes_restarts_and_a_move_of_the_address() {
    let mut web = Web::with(&[1, 2, 0]);
    cgroup::test(|_| {
        let mut cluster = Cluster::serving(3, true, &web);
        let mut connections = connect(&cluster, 20);
        cluster.lan.announce(3);
        exchange(&connections);
        exchange(&connections);

        web.pods
            .extend((2..8).map(|pod| ((3, pod), (Readiness::Ready, 1))));
        // The node's rules chose between its two pods, whichever the hash meant.
        web.pods.remove(&(2, 2));
        connections.retain(|it| !lan::pod(2, 2).contains(&it.endpoint().ip()));
        web.pods.insert((1, 2), (Readiness::Lingering, 1));
        web.pods.insert((2, 3), (Readiness::Draining, 1));
        for node in [3, 2, 1] {
            cluster.tell(node, &web);
            exchange(&connections);
        }
        assert_eq!(nodes(&connections), [1, 2]);
        assert_eq!(nodes(&connect(&cluster, 10)), [3]);

        cluster.stop(3);
        exchange(&connections);
        cluster.tell(3, &web);
        exchange(&connections);
    });
}

#[test]
fn nodes_that_disagree_pass_no_packet_on() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        // Each has a pod, and sends nearly everything to the next.
        for (node, next) in [(1, 2), (2, 3), (3, 1)] {
            let pods = [
                ((node, 2), (Readiness::Draining, 1)),
                ((next, 2), (Readiness::Ready, 1)),
            ];
            cluster.tell(
                node,
                &Web {
                    pods: pods.into(),
                    sources: None,
                },
            );
        }
        assert_eq!(nodes(&connect(&cluster, 5)), [2]);
        for node in [2, 3] {
            assert!(
                cluster
                    .status(node)
                    .frontends()
                    .all(|it| it.forwarded().packets == 0)
            );
        }
    });
}

#[test]
fn what_the_second_node_does_not_translate_does_not_come_back() {
    cgroup::test(|_| {
        let mut cluster = Cluster::serving(2, false, &Web::with(&[0, 1]));
        let count = |cluster: &Cluster| {
            cluster
                .status(1)
                .frontends()
                .map(|it| it.forwarded().packets)
                .sum::<u64>()
        };
        let send = |cluster: &Cluster, protocol: u8, flags| {
            for version in [0, 1] {
                let from = SocketAddr::new(lan::client(2)[version], 1234);
                let bytes = Packet::transport(protocol, from, web(version), flags).bytes();
                let to = SocketAddr::new(web(version).ip(), 0);
                let raw = Some(libc::IPPROTO_RAW.into());
                let open = || Socket::new(Domain::for_address(to), libc::SOCK_RAW.into(), raw);
                cluster
                    .lan
                    .clients
                    .run(open)
                    .unwrap()
                    .send_to(&bytes, &to.into())
                    .unwrap();
            }
            // A circle takes microseconds.
            std::thread::sleep(std::time::Duration::from_millis(200));
        };
        // Every neighbour is then known, so that nothing waits on the way.
        let _held = connect(&cluster, 1);
        let before = count(&cluster);
        send(&cluster, TCP, FIN | ACK);
        assert_eq!(count(&cluster), before + 2);

        // Node 2 has not yet heard of the UDP port.
        let tcp_only = Web::with(&[0, 1]).seen_by(2).get_ports()[0].clone();
        cluster.serve(
            2,
            [Service::new("web")
                .forwarding(Forwarding::Direct)
                .port(tcp_only)],
        );
        send(&cluster, UDP, 0);
        assert_eq!(count(&cluster), before + 4);
    });
}

#[test]
fn a_connection_stays_with_a_pod_that_is_down_and_a_stream_leaves_a_node_that_would_drop_it() {
    cgroup::test(|_| {
        for state in [Readiness::Down, Readiness::Lingering] {
            let mut web = Web::with(&[0, 1, 1]);
            let mut cluster = Cluster::serving(3, false, &web);
            let held = connect(&cluster, 10);
            let streams = |cluster: &Cluster| {
                let program = cluster.program(1);
                BTreeSet::from_iter((0..40).map(|it| program.node_of(&flow(it, UDP, 0))))
            };
            assert_eq!(
                (nodes(&held), streams(&cluster)),
                (vec![2, 3], [2, 3].into())
            );
            web.pods.insert((2, 2), (state, 1));
            (1..=3).for_each(|node| cluster.tell(node, &web));
            exchange(&held);
            assert_eq!(streams(&cluster), [3].into());
        }
    });
}

fn receive(servers: &[UdpSocket]) -> (usize, usize, SocketAddr) {
    let mut buffer = vec![0; 10_000];
    eventually(|| {
        servers.iter().enumerate().find_map(|(index, server)| {
            server.set_nonblocking(true).unwrap();
            let (length, from) = server.recv_from(&mut buffer).ok()?;
            Some((index, length, from))
        })
    })
}

#[test]
fn fragments_follow_their_flow() {
    in_each_mode(&Web::with(&[1, 1, 1]), |cluster| {
        for version in [0, 1] {
            let servers = [1, 2, 3].map(|it| cluster.lan.udp_server(it, lan::pod(it, 2)[version]));
            let mut seen = BTreeSet::new();
            for _ in 0..40 {
                let client = cluster.lan.udp_client(lan::client(7)[version]);
                client.connect(web(version)).unwrap();
                client.send(&[1; 10]).unwrap();
                let (node, ..) = receive(&servers);
                client.send(&[1; 5000]).unwrap();
                let from = client.local_addr().unwrap();
                assert_eq!(receive(&servers), (node, 5000, from));
                servers[node].send_to(&[1; 5000], from).unwrap();
                assert_eq!(client.recv(&mut [0; 6000]).unwrap(), 5000);
                seen.insert(node);
            }
            assert_eq!(seen.len(), 3);
        }
    });
}

#[test]
fn pods_learn_of_a_narrow_path_to_the_client() {
    in_each_mode(&Web::with(&[0, 1, 1]), |cluster| {
        let connections = connect(&cluster, 12);
        assert_eq!(nodes(&connections), [2, 3]);
        cluster.lan.router.run(|| {
            testkit::ip("link set clients mtu 1280");
            testkit::sysctl("ipv4/icmp_ratemask", "0");
        });
        for mut connection in connections {
            use std::io::{Read, Write};
            connection.server.write_all(&[0; 10_000]).unwrap();
            connection.client.read_exact(&mut [0; 10_000]).unwrap();
            assert!(
                socket2::SockRef::from(&connection.server)
                    .tcp_mss()
                    .unwrap()
                    < 1280
            );
        }
    });
}
