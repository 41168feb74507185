//! What is left to nftables, and why.

use std::time::Duration;

use nftsvc::driver::Datapath;
use nftsvc::{Change, Dataplane, Report};
use nftsvc_bpf::direct::{DirectReturn, Reason, Status};
use testkit::{cgroup, lan};

use super::connections::{connect, exchange, nodes};
use super::frames::{Packet, UDP};
use super::rig::*;

fn lacks(status: &Status, expected: Option<Reason>) -> bool {
    [0, 1]
        .iter()
        .all(|&it| tcp(status, it).unreachable().eq(expected.map(|it| (it, 1))))
}

/// Replaces node 1's routes to the pods of node 3.
fn reroute(cluster: &Cluster, kind: &str, [v4, v6]: [&str; 2]) {
    let routes = [
        format!("10.244.3.0/24 {v4}"),
        format!("fd00:244:3::/64 {v6}"),
    ];
    cluster.ip(
        1,
        &routes
            .map(|it| format!("route replace {kind} {it}\n"))
            .concat(),
    );
}

#[test]
fn an_endpoint_out_of_reach_is_left_to_nftables_and_keeps_its_connections() {
    cgroup::test(|_| {
        let mut cluster = Cluster::serving(3, false, &Web::with(&[1, 1, 1]));
        let held = connect(&cluster, 20);
        assert_eq!(nodes(&held), [1, 2, 3]);
        cluster.ip(1, "link add vx up type vxlan id 1 dstport 4789");
        cluster.on(1, || {
            for version in ["ipv4", "ipv6"] {
                testkit::sysctl(&format!("{version}/neigh/eth0/retrans_time_ms"), "100");
            }
        });
        for (reason, kind, routes) in [
            (Reason::NoRoute, "blackhole", ["", ""]),
            (Reason::Router, "", ["via 192.168.1.10", "via fd00:1::10"]),
            (Reason::Tunnel, "", ["dev vx"; 2]),
            (Reason::OtherInterface, "", ["dev pods0"; 2]),
            (
                Reason::UnknownNeighbour,
                "",
                ["via 192.168.1.99", "via fd00:1::99"],
            ),
        ] {
            reroute(&cluster, kind, routes);
            cluster.settle(1, |status| lacks(status, Some(reason)));
            assert_eq!(cluster.left(1, reason), 0);
            assert_eq!(nodes(&connect(&cluster, 20)), [1, 2], "{reason}");
            assert!(cluster.left(1, reason) > 0);
            exchange(&held);
        }

        // With no endpoint of its own, nftables would drop those packets.
        cluster.tell(1, &Web::with(&[0, 1, 1]));
        assert_eq!(nodes(&connect(&cluster, 20)), [2]);

        cluster.ip(
            3,
            "address add 192.168.1.99/24 dev eth0\naddress add fd00:1::99/64 dev eth0",
        );
        cluster.settle(1, |status| lacks(status, None));
        assert_eq!(nodes(&connect(&cluster, 20)), [2, 3]);
    });
}

#[test]
fn a_restart_while_a_route_is_gone_keeps_the_connections() {
    cgroup::test(|_| {
        let web = Web::with(&[1, 1, 1]);
        let mut cluster = Cluster::serving(3, false, &web);
        let held = connect(&cluster, 20);
        cluster.stop(1);
        reroute(&cluster, "blackhole", ["", ""]);
        cluster.tell(1, &web);
        assert!(lacks(&cluster.status(1), Some(Reason::NoRoute)));
        exchange(&held);
    });
}

#[test]
fn nothing_is_sent_on_from_an_interface_whose_packets_may_be_merged() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.ip(1, "link add public up type bridge");
        cluster.on(1, || {
            let mut dataplane = Dataplane::open(cluster.config.clone()).unwrap();
            let mut direct = cluster
                .options
                .open(["eth0", "public"], &cluster.config)
                .unwrap();
            dataplane.upsert(Web::with(&[1, 1, 0]).seen_by(1));
            drop(dataplane.commit_beside(&mut direct).unwrap());
        });
        cluster.tell(2, &Web::with(&[1, 1, 0]));
        assert!(lacks(&cluster.status(1), Some(Reason::OtherInterface)));
        assert_eq!(nodes(&connect(&cluster, 10)), [1]);
    });
}

#[test]
fn a_router_that_is_no_default_gateway_does_not_get_its_packets_back() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        reroute(&cluster, "", ["via 192.168.1.10", "via fd00:1::10"]);
        cluster.ip(1, "route del 0.0.0.0/0\nroute del ::/0");
        cluster.ip(
            1,
            "route add 203.0.113.0/24 via 192.168.1.10\nroute add 2001:db8::/64 via fd00:1::10",
        );
        cluster.tell(1, &Web::with(&[1, 0, 5]));
        assert_eq!(nodes(&connect(&cluster, 10)), [1]);
        assert!(cluster.left(1, Reason::Router) > 0);
        assert!(
            cluster
                .status(1)
                .frontends()
                .all(|it| it.forwarded().packets == 0)
        );
    });
}

#[test]
fn a_new_node_and_new_mac_addresses_are_followed() {
    cgroup::test(|_| {
        let mut cluster = Cluster::serving(3, false, &Web::with(&[0, 1, 0]));
        let web = Web::with(&[0, 0, 1]);
        [3, 1].into_iter().for_each(|node| cluster.tell(node, &web));
        let held = connect(&cluster, 2);
        for node in [3, 1] {
            cluster.on(node, || {
                testkit::sysctl("ipv4/conf/eth0/arp_notify", "1");
                testkit::sysctl("ipv6/conf/eth0/ndisc_notify", "1");
            });
            cluster.ip(
                node,
                &format!("link set eth0 address 02:00:00:00:02:0{node}"),
            );
        }
        let has_heard = |cluster: &Cluster| cluster.ip(1, "neigh").matches("00:02:03").count() >= 2;
        lan::eventually(|| {
            for node in [1, 3] {
                cluster.proxy(node, |it| it.direct.upkeep(&it.dataplane));
            }
            has_heard(&cluster).then_some(())
        });
        cluster.settle(1, |status| lacks(status, None));
        exchange(&held);
    });
}

#[test]
fn frontends_that_do_not_fit_or_have_affinity_are_left_whole() {
    cgroup::test(|_| {
        let (mut cluster, web) = (Cluster::new(2, false), Web::with(&[1, 1]));
        cluster.options = cluster.options.clone().capacity(5);
        let mut outcome = |service| {
            cluster.serve(1, [service]);
            let status = cluster.status(1);
            cluster.proxy(1, |it| {
                let left = it.dataplane.routes().filter_map(|it| status.of(it)?.err());
                assert_eq!(it.direct.left_out(), status.left_out());
                (it.direct.left_out(), Vec::from_iter(left))
            })
        };
        let (wide, sticky) = (web.seen_by(1).hash_buckets(2048), Duration::from_secs(60));
        assert_eq!(outcome(wide), (2, vec![Reason::MapFull; 2]));
        assert_eq!(outcome(web.seen_by(1).hash_buckets(16)), (0, vec![]));
        assert_eq!(
            outcome(web.seen_by(1).affinity(sticky)),
            (0, vec![Reason::Feature; 4])
        );
        assert_eq!(nodes(&connect(&cluster, 10)), [1]);

        cluster.tell(1, &Web::default());
        let refusal = cluster
            .lan
            .connect(lan::client(2)[0], super::rig::web(0))
            .err();
        assert_eq!(
            refusal.unwrap().kind(),
            std::io::ErrorKind::ConnectionRefused
        );
        assert_eq!(cluster.left(1, Reason::NoEndpoint), 1);
    });
}

/// Looks at the program at the instant before nftables changes.
struct Halfway<'a, F>(&'a mut DirectReturn, F);

impl<F: FnMut()> Datapath for Halfway<'_, F> {
    fn withdraw(&mut self, changes: &[Change]) {
        self.0.withdraw(changes);
        self.1();
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        self.0.publish(dataplane, report);
    }
}

#[test]
fn during_a_commit_only_the_sources_that_both_sides_allow_are_forwarded() {
    cgroup::test(|_| {
        let (mut cluster, mut web) = (Cluster::new(2, false), Web::with(&[0, 1]));
        cluster.tell(1, &web);
        let program = cluster.program(1);
        let forwarded = || {
            let passes = |host: &u8| {
                let from = ([198, 18, 0, *host], 1000).into();
                program.node_of(&Packet::transport(UDP, from, super::rig::web(0), 0)) == 2
            };
            Vec::from_iter((0..8).filter(passes))
        };
        type Hosts = &'static [u8];
        let steps: [(Option<&[&str]>, Hosts, Hosts); 5] = [
            (Some(&["198.18.0.0/30"]), &[0, 1, 2, 3], &[0, 1, 2, 3]),
            (
                Some(&["198.18.0.2/31", "198.18.0.4/31"]),
                &[2, 3],
                &[2, 3, 4, 5],
            ),
            (
                Some(&["198.18.0.0/30", "198.18.0.5/32"]),
                &[2, 3, 5],
                &[0, 1, 2, 3, 5],
            ),
            (Some(&["2001:db8::/32"]), &[], &[]),
            (None, &[], &[0, 1, 2, 3, 4, 5, 6, 7]),
        ];
        for (step, (sources, halfway, after)) in steps.into_iter().enumerate() {
            if step == 2 {
                cluster.stop(1);
            }
            web.sources = sources.map(Vec::from);
            let mut seen = Vec::new();
            cluster.proxy(1, |it| {
                it.dataplane.upsert(web.seen_by(1));
                let mut datapath = Halfway(&mut it.direct, || seen.push(forwarded()));
                drop(it.dataplane.commit_beside(&mut datapath).unwrap());
            });
            assert_eq!(
                (seen, forwarded()),
                (vec![halfway.into()], after.into()),
                "{step}"
            );
        }
        assert!(cluster.left(1, Reason::SourceRange) > 0);
    });
}
