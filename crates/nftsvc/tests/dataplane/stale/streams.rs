//! UDP streams.

use super::*;

#[test]
fn a_stream_ends_when_the_source_ranges_shut_its_client_out() {
    in_every_life(|network, writer| {
        writer.serve(udp(balancer(), &[far(1)]));
        let [out, kept] = [STRANGER, "198.51.100.7"]
            .map(|it| stream(network, it, (ip(BALANCER), 53), at(1, 8080)));
        let closed = balancer().sources(Sources::only([net("198.51.100.0/24")]));
        assert_eq!(writer.serve(udp(closed, &[far(1)])), 1);
        assert!(out.ping() == Outcome::Dropped && kept.ping().endpoint().is_some());
    });
}

#[test]
fn a_stream_ends_when_a_policy_puts_its_endpoint_out_of_reach() {
    let (cluster_ip, by_name) = (
        Frontend::cluster_ip(vip(1)),
        Pods::Interface("pods0".into()),
    );
    // Whether the streams of an outside client, a pod and the node move.
    for (frontend, pods, moves) in [
        (cluster_ip, None, [true; 3]),
        (balancer(), None, [true, false, false]),
        (balancer(), Some(by_name), [true, true, false]),
    ] {
        in_every_life(|network, writer| {
            writer.config = pods
                .iter()
                .cloned()
                .fold(writer.config.clone(), Config::pods);
            writer.serve(udp(frontend.clone(), &[far(1)]));
            let to = (frontend.address().unwrap(), 53);
            let flows =
                [ip(STRANGER), ip(POD), NODE[0]].map(|it| stream(network, it, to, at(1, 8080)));
            let local = frontend.clone().policy(Policy::Local);
            let ended = writer.serve(udp(local.clone(), &[far(1).draining(), near(2)]));
            assert_eq!(ended, moves.iter().filter(|it| **it).count());
            assert_eq!(
                flows
                    .each_ref()
                    .map(|it| it.ping().endpoint() == Some(at(2, 8080))),
                moves
            );
            assert_eq!(
                writer.serve(udp(local, &[far(1), near(2).draining(), near(3)])),
                0
            );
        });
    }
}

#[test]
fn a_stream_ends_when_its_address_no_longer_serves_node_ports() {
    in_every_life(|network, writer| {
        let services = udp(Frontend::node_port(30053), &[far(1)]);
        let narrow = writer.config.clone();
        writer.config = narrow.clone().node_port_addresses([net("0.0.0.0/0")]);
        writer.serve(services.clone());
        let [kept, out] =
            [NODE[0], GATEWAY[0]].map(|it| stream(network, STRANGER, (it, 30053), at(1, 8080)));
        writer.config = narrow;
        assert_eq!(writer.serve(services), 1);
        assert!(out.ping() == Outcome::Untranslated && kept.ping().endpoint().is_some());
    });
}

#[test]
fn a_stream_ends_when_its_address_has_left_the_node() {
    in_every_life(|network, writer| {
        let services = udp(Frontend::node_port(30053), &[far(1)]);
        let usual = writer.config.clone();
        testkit::ip("address add 192.168.1.77/32 dev eth0");
        writer.config = usual.clone().node(Node::new().address(ip("192.168.1.77")));
        writer.serve(services.clone());
        let flow = stream(network, STRANGER, (ip("192.168.1.77"), 30053), at(1, 8080));
        testkit::ip("address del 192.168.1.77/32 dev eth0");
        writer.config = usual;
        assert_eq!(writer.serve(services), 1);
        assert_eq!(flow.ping().endpoint(), None);
    });
}

#[test]
fn an_endpoint_that_takes_no_new_flows_keeps_its_streams_until_it_goes() {
    for idle in [
        far(1).draining(),
        far(1).readiness(Readiness::Lingering),
        far(1).weight(0),
        far(1).backup(true),
        far(1).for_zones(["b"]),
    ] {
        in_every_life(|network, writer| {
            writer.config = writer
                .config
                .clone()
                .node(Node::new().address(NODE[0]).zone("a"));
            writer.serve(udp(balancer(), &[far(1)]));
            let flow = stream(network, POD, (ip(BALANCER), 53), at(1, 8080));
            for host in [2, 3] {
                assert_eq!(
                    writer.serve(udp(balancer(), &[idle.clone(), far(host).for_zones(["a"])])),
                    0
                );
            }
            assert_eq!(
                writer.serve(udp(
                    balancer(),
                    &[far(1).readiness(Readiness::Down), far(3)]
                )),
                1
            );
            assert_eq!(flow.ping().endpoint(), Some(at(3, 8080)));
        });
    }
}

#[test]
fn the_streams_of_a_removed_service_end_even_at_an_endpoint_that_drained() {
    in_every_life(|network, writer| {
        let flows = [1, 2].map(|host| {
            writer.serve(udp(balancer(), &[far(1).draining(), far(host)]));
            stream(network, POD, (ip(BALANCER), 53), at(host, 8080))
        });
        assert_eq!(writer.serve(Vec::new()), 2);
        assert!(flows.iter().all(|it| it.ping() == Outcome::Untranslated));
        let records = nft("list set ip nftsvc former-endpoints");
        assert_eq!(records.matches("timeout 1h").count(), 2, "{records}");
    });
}

#[test]
fn a_stream_ends_when_its_source_translation_changes() {
    in_every_life(|network, writer| {
        let with = |translation| udp(balancer().source_translation(translation), &[far(1)]);
        writer.serve(with(SourceTranslation::Automatic));
        let flow = stream(network, STRANGER, (ip(BALANCER), 53), at(1, 8080));
        for (translation, ended, source) in [
            (SourceTranslation::Masquerade, 0, GATEWAY[0]),
            (SourceTranslation::Keep, 1, ip(STRANGER)),
            (SourceTranslation::Address(NODE[0]), 1, NODE[0]),
            (
                SourceTranslation::MasqueradeFrom([net("198.51.100.0/24")].into()),
                1,
                ip(STRANGER),
            ),
            (SourceTranslation::Automatic, 1, GATEWAY[0]),
        ] {
            assert_eq!(writer.serve(with(translation)), ended);
            assert_eq!(flow.ping(), Outcome::reached(at(1, 8080), source));
        }
    });
}

#[test]
fn a_stream_follows_the_closest_of_ports_ranges_and_whole_addresses() {
    let (here, anywhere) = (Frontend::host_port(NODE[0]), Frontend::host_port([0; 4]));
    let range = || Port::range(Protocol::Udp, 5000..=5009);
    // From the loosest. Each has the endpoint that the stream gets, and the first port of that.
    let all = [
        (
            Port::whole_address(),
            &Frontend::external_ip(NODE[0]),
            at(1, 5003),
            0,
        ),
        (range(), &anywhere, at(2, 6003), 6000),
        (range(), &here, at(3, 5003), 5000),
        (Port::udp(5003), &anywhere, at(4, 80), 80),
        (Port::udp(5003), &here, at(5, 81), 81),
    ];
    let services = Vec::from_iter(all.iter().map(|(port, frontend, to, first)| {
        let port = port.clone().frontend(Frontend::clone(frontend));
        Service::new(to.to_string()).port(port.endpoint(Endpoint::remote((to.ip(), *first))))
    }));
    in_every_life(|network, writer| {
        let flow = network.hold(Transport::Udp, STRANGER, (NODE[0], 5003));
        assert_eq!(flow.ping(), Outcome::Untranslated);
        for count in (1..=5).chain((1..5).rev()) {
            assert_eq!(writer.serve(services[..count].into()), 1, "{count}");
            assert_eq!(flow.ping().endpoint(), Some(all[count - 1].2));
        }
        assert_eq!(writer.serve(services.clone()), 1);
        assert_eq!(flow.ping().endpoint(), Some(all[4].2));
        assert_eq!(writer.serve(services[4..].into()), 0);
    });
}

#[test]
fn a_host_port_takes_the_streams_to_every_local_address_and_to_loopback_on_request() {
    in_every_life(|network, writer| {
        testkit::sysctl("ipv4/conf/all/route_localnet", "1");
        let services = udp(Frontend::host_port([0; 4]), &[near(1)]);
        let flows = [
            (ip(STRANGER), GATEWAY[0]),
            (ip("127.0.0.1"), ip("127.0.0.1")),
            (ip(POD), ip(STRANGER)),
        ]
        .map(|(from, to)| network.hold(Transport::Udp, from, (to, 53)));
        let served = || flows.each_ref().map(|it| it.ping().endpoint().is_some());
        assert_eq!(served(), [false; 3]);
        for loopback in [false, true, false] {
            writer.config = writer.config.clone().loopback_host_ports(loopback);
            assert_eq!(writer.serve(services.clone()), 1);
            assert_eq!(served(), [true, loopback, false]);
        }
    });
}

#[test]
fn endpoints_that_come_and_go_one_by_one_take_only_their_streams() {
    in_lives(&[Life::Daemon], |network, writer| {
        let _flows = [1, 2].map(|host| {
            writer.serve(udp(balancer(), &[far(1).draining(), far(host)]));
            stream(network, POD, (ip(BALANCER), 53), at(host, 8080))
        });
        let dataplane = &mut writer.dataplane;
        dataplane
            .upsert_endpoint("one", Protocol::Udp, 53, far(3))
            .unwrap();
        assert!(commit(dataplane).into_flow_cleanup().is_empty());
        for host in [2, 1] {
            dataplane
                .remove_endpoint("one", Protocol::Udp, 53, at(host, 8080))
                .unwrap();
            assert_eq!(
                commit(dataplane).into_flow_cleanup().run().unwrap().total(),
                1
            );
        }
    });
}
