//! Sockets of other network namespaces.

use std::net::SocketAddr;

use nftsvc::{Endpoint, Pods, Service};
use nftsvc_bpf::SocketLb;

use testkit::net::{Address, GATEWAY};
use testkit::{cgroup, ip};

use crate::rig::*;

#[test]
fn pods_are_balanced_only_on_request() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        drop(Proxy::serving(cgroup, SocketLb::options(), web([1, 2])));
        rig.pod.run(|| rig.expect(WEB, By::Nftables, &[1, 2]));

        drop(Proxy::serving(
            cgroup,
            SocketLb::options().pods(true),
            web([1, 2]),
        ));
        rig.pod.run(|| {
            // The first connection shows the pod's address.
            assert_eq!(
                [WEB_MAPPED, WEB[1]].map(|to| rig.connect(to).by),
                [By::Nftables; 2]
            );
            rig.expect(WEB, By::Bpf, &[1, 2]);
            for (to, source) in [(WEB[0], POD[0]), (WEB[1], POD[1]), (WEB_MAPPED, POD[0])] {
                let flow = rig.connect(to);
                assert_eq!((flow.by, flow.source), (By::Bpf, source.address().ip()));
            }
        });
    });
}

#[test]
fn a_pod_that_may_draw_itself_is_left_to_nftables() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        let with_local = |addresses: [&str; 2]| {
            let endpoints = addresses.map(|ip| Endpoint::local((ip.address().ip(), 8080)));
            Service::new("web").port(web_port([1]).endpoints(endpoints))
        };
        let mut proxy = Proxy::serving(cgroup, SocketLb::options().pods(true), with_local(POD));
        for (to, pod) in WEB.into_iter().zip(POD) {
            let reached = rig.pod.run(|| rig.reach(to, By::Nftables));
            assert!(reached.contains(&(pod.address().ip(), 8080).into()));
            assert_eq!(rig.reach(to, By::Bpf), reached);
        }

        proxy.serve([with_local(["10.244.2.2", "fd00:244:2::2"])]);
        rig.pod.run(|| rig.expect(WEB, By::Bpf, &[1, 2]));
    });
}

#[test]
fn the_map_follows_an_endpoint_that_only_turns_out_to_be_local() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        let web = |place: fn(SocketAddr) -> Endpoint| {
            let endpoints = POD.map(|ip| place((ip.address().ip(), 8080).into()));
            Service::new("web").port(web_port([]).endpoints(endpoints))
        };
        let options = SocketLb::options().pods(true);
        let mut proxy = Proxy::serving(cgroup, options, web(Endpoint::remote));
        proxy.serve([web(Endpoint::local)]);
        for to in WEB {
            // The first connection shows the pod's address.
            let flows = rig.pod.run(|| [to; 3].map(|to| rig.connect(to).by));
            assert_eq!(flows, [By::Nftables; 3]);
        }
    });
}

#[test]
fn a_pod_that_is_masqueraded_is_left_to_nftables() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        let mut proxy = Proxy::serving(cgroup, SocketLb::options().pods(true), web([1]));
        drop(rig.pod.run(|| WEB.map(|to| rig.connect(to))));
        let networks = |list: &[&str]| {
            config().pods(Pods::Networks(
                list.iter().map(|net| net.parse().unwrap()).collect(),
            ))
        };
        for (config, is_masqueraded) in [
            (config().masquerade_all(true), [true; 2]),
            (config(), [false; 2]),
            (networks(&["10.244.2.0/24", "fd00:244:2::/64"]), [true; 2]),
            (
                networks(&["10.244.1.8/29", "fd00:244:1::/124"]),
                [false, true],
            ),
            (networks(&["10.244.1.0/29", "::/0"]), [true, false]),
            (networks(&["10.244.2.0/24"]), [true, false]),
            (config().pods(Pods::Interface("other".into())), [true; 2]),
            (config().pods(Pods::Unknown), [false; 2]),
        ] {
            proxy.configure(config.clone());
            for version in 0..2 {
                let expected = match is_masqueraded[version] {
                    true => (By::Nftables, GATEWAY[version]),
                    false => (By::Bpf, POD[version].address().ip()),
                };
                let flow = rig.pod.run(|| rig.connect(WEB[version]));
                assert_eq!((flow.by, flow.source), expected, "{config:?}");
            }
            rig.expect(WEB, By::Bpf, &[1]);
        }
    });
}

/// Gives the pod an interface on which nobody answers, with routes to remote pod 1.
fn plug_second_interface(rig: &Rig) {
    let [v4, v6] = remote(1).map(|endpoint| endpoint.ip());
    rig.pod.run(|| {
        ip(&format!(
            "link add link pod1 name net1 type macvlan
             address add 172.30.0.5/24 dev net1
             address add fd00:30::5/64 dev net1
             link set net1 up
             route add {v4} via 172.30.0.1
             route add {v6} via fd00:30::1"
        ))
    });
}

#[test]
fn a_pod_with_a_second_interface_is_left_to_nftables_for_as_long_as_it_has_it() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        plug_second_interface(&rig);
        let mut proxy = Proxy::serving(cgroup, SocketLb::options().pods(true), web([1, 2]));
        rig.pod.run(|| rig.expect(WEB, By::Nftables, &[1, 2]));

        rig.pod.run(|| ip("link delete net1"));
        proxy.repair();
        rig.pod.run(|| rig.expect(WEB, By::Bpf, &[1, 2]));

        rig.pod.run(|| ip("address add 10.244.2.200/24 dev pod1"));
        proxy.repair();
        rig.pod.run(|| rig.expect(WEB, By::Nftables, &[1, 2]));
    });
}

#[test]
fn an_interface_that_the_loader_has_not_seen_yet_gets_no_connection() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        let mut proxy = Proxy::serving(cgroup, SocketLb::options().pods(true), web([1]));
        drop(rig.pod.run(|| WEB.map(|to| rig.connect(to))));
        plug_second_interface(&rig);
        for (to, source) in [(WEB[0], POD[0]), (WEB[1], POD[1]), (WEB_MAPPED, POD[0])] {
            let flow = rig.pod.run(|| rig.connect(to));
            assert_eq!((flow.by, flow.source), (By::Bpf, source.address().ip()));
        }
        proxy.repair();
        rig.pod.run(|| rig.expect(WEB, By::Nftables, &[1]));
    });
}

#[test]
fn a_new_pod_is_left_to_nftables_until_the_loader_has_seen_it() {
    cgroup::test(|cgroup| {
        let mut proxy = Proxy::serving(cgroup, SocketLb::options().pods(true), web([1]));
        let rig = Rig::new();
        rig.pod.run(|| rig.expect(WEB, By::Nftables, &[1]));
        proxy.repair();
        rig.pod.run(|| rig.expect(WEB, By::Bpf, &[1]));
    });
}
