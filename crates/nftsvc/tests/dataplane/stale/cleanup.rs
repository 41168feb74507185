//! The clean-up itself: its records, its pace, and the flows of other programs.

use super::*;

#[test]
fn a_start_without_a_table_or_an_endpoint_strands_no_stream() {
    in_lives(&[Life::OneShot], |network, writer| {
        writer.serve(udp(balancer(), &[far(1)]));
        let flow = stream(network, POD, (ip(BALANCER), 53), at(1, 8080));
        nft("delete table ip nftsvc");
        assert_eq!(writer.serve(udp(balancer(), &[])), 1);
        writer.serve(udp(balancer(), &[far(2)]));
        assert_eq!(flow.ping().endpoint(), Some(at(2, 8080)));
    });
}

#[test]
fn the_records_are_bounded_and_keep_an_endpoint_that_drains() {
    in_lives(&[Life::Daemon], |network, writer| {
        writer.serve(udp(balancer(), &[far(1)]));
        let _flow = stream(network, POD, (ip(BALANCER), 53), at(1, 8080));
        for round in 1..5 {
            let mut endpoints = pods(4000 * round..4000 * (round + 1));
            endpoints.push(far(1).draining());
            assert_eq!(writer.serve(udp(balancer(), &endpoints)), 0);
        }
        let records = nft("list set ip nftsvc former-endpoints");
        assert_eq!(records.matches(" . udp . ").count(), 4001);
        writer.life = Life::OneShot;
        assert_eq!(writer.serve(udp(balancer(), &[far(2)])), 1);
    });
}

#[test]
fn a_flow_that_another_program_translated_is_never_deleted() {
    for (protocol, transport) in [
        (Protocol::Udp, Transport::Udp),
        (Protocol::Tcp, Transport::Tcp),
    ] {
        in_every_life(|network, writer| {
            silence(network);
            writer.serve(Vec::new());
            nft(
                "table ip other { chain c { type nat hook prerouting priority -150;
                meta l4proto { tcp, udp } dnat to 10.244.1.7:8080; }; }",
            );
            let outcome = network.open(transport, POD, (ip(BALANCER), 53));
            assert_eq!(outcome.endpoint(), Some(at(7, 8080)));
            let closed = balancer().sources(Sources::only([net("198.51.100.0/24")]));
            for services in [
                one(protocol, balancer(), &[far(1)]),
                one(protocol, closed, &[far(2)]),
                Vec::new(),
            ] {
                assert_eq!(writer.serve(services), 0);
            }
        });
    }
}

#[test]
fn a_walk_is_followed_by_a_pause_that_run_does_not_take() {
    in_lives(&[Life::Daemon], |_, writer| {
        let mut change = |host| {
            writer.dataplane.replace_all(udp(balancer(), &[far(host)]));
            commit(&mut writer.dataplane).into_flow_cleanup()
        };
        let (first, second) = (change(1), change(2));
        assert_eq!(first.pause(), Duration::ZERO);
        let slow = |call: testkit::inject::Call| {
            std::thread::sleep(Duration::from_millis(if call.sends() { 150 } else { 0 }));
            Answer::Proceed
        };
        intercept(|| first.run().unwrap(), slow);
        assert!((1..=2000).contains(&second.pause().as_millis()));
    });
}

#[test]
fn a_start_without_a_table_takes_over_the_streams_to_the_endpoints_port() {
    in_lives(&[Life::Daemon], |network, writer| {
        nft(
            "table ip other { chain c { type nat hook prerouting priority -100;
            ip saddr 10.244.9.9 udp dport 53 dnat to 10.244.1.7:8080;
            udp dport 53 dnat to 10.244.1.7:15053; }; }",
        );
        let [moved, kept] = [(POD, 8080), (STRANGER, 15053)]
            .map(|it| stream(network, it.0, (ip(BALANCER), 53), at(7, it.1)));
        assert_eq!(writer.serve(udp(balancer(), &[far(1)])), 1);
        assert_eq!(moved.ping().endpoint(), Some(at(1, 8080)));
        assert_eq!(kept.ping().endpoint(), Some(at(7, 15053)));
    });
}
