//! Which flows end and which stay: `docs/flows.md`, with real packets.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{Config, Dataplane, Endpoint, Frontend, Node, Pods, Policy, Port, Protocol};
use nftsvc::{Readiness, Service, SourceTranslation, Sources};
use testkit::inject::{Answer, intercept};
use testkit::net::{Address, GATEWAY, Held, NODE, Network, Outcome, Transport};
use testkit::{nft, try_run};

use crate::fixtures::*;

const POD: &str = "10.244.9.9";
const STRANGER: &str = "203.0.113.7";
const BALANCER: &str = "192.0.2.1";

fn ip(text: &str) -> IpAddr {
    text.address().ip()
}

fn at(host: u8, port: u16) -> SocketAddr {
    ([10, 244, 1, host], port).into()
}

fn far(host: u8) -> Endpoint {
    Endpoint::remote(at(host, 8080))
}

fn near(host: u8) -> Endpoint {
    Endpoint::local(at(host, 8080))
}

fn balancer() -> Frontend {
    Frontend::load_balancer(ip(BALANCER))
}

fn one(protocol: Protocol, frontend: Frontend, endpoints: &[Endpoint]) -> Vec<Service> {
    let port = Port::new(protocol, 53).frontend(frontend);
    vec![Service::new("one").port(port.endpoints(endpoints.to_vec()))]
}

fn udp(frontend: Frontend, endpoints: &[Endpoint]) -> Vec<Service> {
    one(Protocol::Udp, frontend, endpoints)
}

/// How the changes of a test are made.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Daemon,
    /// Each by a process of its own.
    OneShot,
    /// The process dies after each commit, and the next one cleans up.
    Crashing,
}

struct Writer {
    life: Life,
    config: Config,
    dataplane: Dataplane,
}

impl Writer {
    fn open(config: &Config) -> Dataplane {
        let options = Dataplane::options().end_sctp_associations(true);
        options.open(config.clone()).unwrap()
    }

    /// Returns how many flows that ended.
    fn serve(&mut self, services: Vec<Service>) -> usize {
        if self.life != Life::Daemon {
            self.dataplane = Self::open(&self.config);
        }
        self.dataplane.set_config(self.config.clone()).unwrap();
        self.dataplane.replace_all(services.clone());
        let mut report = commit(&mut self.dataplane);
        if self.life == Life::Crashing {
            self.dataplane = Self::open(&self.config);
            self.dataplane.replace_all(services);
            report = commit(&mut self.dataplane);
            assert_eq!(report.transaction().to_string(), "");
        }
        report.into_flow_cleanup().run().unwrap().total()
    }
}

fn in_lives(lives: &[Life], test: impl Fn(&Network, &mut Writer)) {
    for &life in lives {
        println!("{life:?}");
        testkit::isolate();
        let network = Network::new();
        // Conntrack is on before our first commit, as on any real node.
        nft("table inet tracking { chain c { ct state new accept; }; }");
        let config = config().node(Node::new().address(NODE[0]).address(NODE[1]));
        let dataplane = Writer::open(&config);
        let mut writer = Writer {
            life,
            config,
            dataplane,
        };
        test(&network, &mut writer);
        assert_converged(&mut writer.dataplane);
    }
}

fn in_every_life(test: impl Fn(&Network, &mut Writer)) {
    in_lives(&[Life::Daemon, Life::OneShot, Life::Crashing], test);
}

/// A UDP stream that has reached this endpoint.
fn stream<'a>(
    network: &'a Network,
    from: impl Address,
    to: impl Address,
    endpoint: SocketAddr,
) -> Held<'a> {
    let flow = network.hold(Transport::Udp, from, to);
    assert_eq!(flow.ping().endpoint(), Some(endpoint));
    flow
}

/// Enters an established connection to the load balancer.
fn track(protocol_and_more: &str) {
    let entry = format!(
        "-I -p {protocol_and_more} -d {BALANCER} --sport 7 --dport 53 --state ESTABLISHED -t 600"
    );
    try_run("conntrack", &Vec::from_iter(entry.split(' ')), "").unwrap();
}

/// Has both sides ignore a SYN to a closed port, as a dead host does.
fn silence(network: &Network) {
    let rules =
        "table inet t { chain c { type filter hook output priority 0; tcp flags rst drop; }; }";
    for side in [&network.pods, &network.outside] {
        side.run(|| nft(rules));
    }
}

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
