//! TCP attempts and connections, and SCTP associations.

use super::*;

#[test]
fn an_attempt_moves_when_its_frontend_appears_and_when_its_endpoint_goes() {
    for (from, to, pods) in [
        (
            "10.244.9.9:40001",
            "192.0.2.1:53",
            ["10.244.1.1:8080", "10.244.1.2:8080"],
        ),
        (
            "[fd00:244:9::9]:40001",
            "[2001:db8::1]:53",
            ["[fd00:244:1::1]:8080", "[fd00:244:1::2]:8080"],
        ),
    ] {
        in_lives(&[Life::Daemon, Life::OneShot], |network, writer| {
            silence(network);
            let knock = || network.open(Transport::Tcp, from, to);
            assert_eq!(knock(), Outcome::Untranslated);
            for pod in pods.map(Address::address) {
                let frontend = Frontend::load_balancer(ip(to));
                assert_eq!(
                    writer.serve(one(Protocol::Tcp, frontend, &[Endpoint::remote(pod)])),
                    1
                );
                assert_eq!(knock().endpoint(), Some(pod));
            }
        });
    }
}

#[test]
fn an_established_connection_outlasts_everything() {
    in_every_life(|network, writer| {
        let connect = |from| {
            let connection = network.hold(Transport::Tcp, from, (ip(BALANCER), 53));
            // Its first try, before anything listened, may have left an attempt.
            _ = try_run("conntrack", &["-D", "-p", "tcp", "--state", "SYN_SENT"], "");
            connection
        };
        let early = connect(POD);
        assert_eq!(writer.serve(one(Protocol::Tcp, balancer(), &[far(1)])), 0);
        let served = connect(STRANGER);
        // Conntrack has picked this one up half way, and sees only one direction of it.
        track("tcp -s 10.244.9.8");
        let closed = balancer().sources(Sources::only([net("198.51.100.0/24")]));
        for services in [one(Protocol::Tcp, closed, &[far(2)]), Vec::new()] {
            assert_eq!(writer.serve(services), 0);
            assert_eq!(early.ping(), Outcome::Untranslated);
            assert_eq!(served.ping().endpoint(), Some(at(1, 8080)));
        }
    });
}

#[test]
fn an_attempt_that_is_answered_during_the_clean_up_stays() {
    in_lives(&[Life::Daemon], |network, writer| {
        silence(network);
        writer.serve(one(Protocol::Tcp, balancer(), &[far(1)]));
        for port in [40001, 40002] {
            network.open(Transport::Tcp, (ip(POD), port), (ip(BALANCER), 53));
        }
        writer
            .dataplane
            .replace_all(one(Protocol::Tcp, balancer(), &[far(2)]));
        let job = commit(&mut writer.dataplane).into_flow_cleanup();
        let (mut sends, mut answered) = (0, None);
        let cleaned = intercept(
            || job.run().unwrap(),
            |call| {
                sends += usize::from(call.sends());
                // The first two list the addresses and the flows.
                if call.sends() && sends == 3 {
                    let from = (ip(POD), 40001);
                    answered = Some(network.hold(Transport::Tcp, from, (ip(BALANCER), 53)));
                }
                Answer::Proceed
            },
        );
        assert_eq!(cleaned.total(), 1);
        assert_eq!(answered.unwrap().ping().endpoint(), Some(at(1, 8080)));
    });
}

#[test]
fn an_association_ends_only_when_its_endpoint_is_not_listed_and_only_on_request() {
    let far = |host| Endpoint::remote(at(host, 53));
    let sctp = |endpoints: &[Endpoint]| one(Protocol::Sctp, balancer(), endpoints);
    // The kernel may have no SCTP sockets.
    let associate = || {
        track(
            "sctp -s 203.0.113.7 --dst-nat 10.244.1.1 --orig-vtag 1 --reply-vtag 2 -u SEEN_REPLY",
        );
    };
    in_every_life(|network, writer| {
        writer.serve(sctp(&[far(1)]));
        associate();
        let closed = balancer().sources(Sources::only([net("198.51.100.0/24")]));
        assert_eq!(
            writer.serve(one(Protocol::Sctp, closed.policy(Policy::Local), &[far(1)])),
            0
        );
        assert_eq!(
            writer.serve(sctp(&[far(1).readiness(Readiness::Down), far(2)])),
            0
        );
        assert_eq!(writer.serve(sctp(&[far(2)])), 1);

        let knock = || network.open(Transport::Sctp, "10.244.9.9:40001", (ip(BALANCER), 53));
        assert_eq!(knock().endpoint(), Some(at(2, 53)));
        assert_eq!(writer.serve(sctp(&[far(3)])), 1);
        assert_eq!(knock().endpoint(), Some(at(3, 53)));
    });
    let mut dataplane = running(sctp(&[far(1)]));
    associate();
    dataplane.replace_all(sctp(&[far(2)]));
    assert!(commit(&mut dataplane).into_flow_cleanup().is_empty());
}
