//! Faults that users of other proxies have reported, in both IP versions. `docs/faults.md` lists
//! them all, with those that other tests hold.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{
    Balancing, Config, Dataplane, Endpoint, Frontend, IpVersion, Node, Pods, Policy, Port,
    ProblemKind, Service, Sources,
};
use nftwire::{Connection, Family, Transaction};
use testkit::inject::{Answer, Call, intercept, lacking, rewriting};
use testkit::net::{NODE, Network, Outcome, Transport};
use testkit::nft;

use crate::fixtures::*;

const HOUR: Duration = Duration::from_secs(3600);

/// The addresses of one IP version.
#[derive(Clone, Copy)]
struct Side(usize);

impl Side {
    fn pick(self, v4: String, v6: String) -> IpAddr {
        [v4, v6][self.0].parse().unwrap()
    }

    fn vip(self, host: u8) -> IpAddr {
        self.pick(format!("10.96.0.{host}"), format!("fd00:96::{host}"))
    }

    fn pod(self, host: u8) -> SocketAddr {
        let ip = self.pick(format!("10.244.1.{host}"), format!("fd00:244:1::{host}"));
        (ip, 8080).into()
    }

    fn outside(self, host: u8) -> IpAddr {
        self.pick(format!("203.0.113.{host}"), format!("2001:db8::{host}"))
    }

    fn port(self, port: Port, host: u8, pods: &[u8]) -> Port {
        port.frontend(Frontend::cluster_ip(self.vip(host)))
            .endpoints(pods.iter().map(|&pod| Endpoint::remote(self.pod(pod))))
    }

    fn dns(self, pods: &[u8]) -> Service {
        let port = self.port(Port::udp(53), 1, pods);
        Service::new("dns").port(port.frontend(Frontend::node_port(30123)))
    }

    fn web(self, host: u8, pods: &[u8]) -> Service {
        Service::new(format!("web-{host}")).port(self.port(Port::tcp(80), host, pods))
    }
}

fn dual() -> Config {
    config().node(Node::new().address(NODE[0]).address(NODE[1]))
}

fn in_both_versions(test: impl Fn(Side, &Network, &mut Dataplane)) {
    for side in [Side(0), Side(1)] {
        testkit::isolate();
        test(side, &Network::new(), &mut Dataplane::open(dual()).unwrap());
    }
}

/// Returns how many flows that deleted.
fn serve(dataplane: &mut Dataplane, services: impl IntoIterator<Item = Service>) -> usize {
    dataplane.replace_all(services);
    commit(dataplane).into_flow_cleanup().run().unwrap().total()
}

fn reach(network: &Network, from: IpAddr, to: (IpAddr, u16)) -> Option<SocketAddr> {
    network.open(Transport::Tcp, from, to).endpoint()
}

#[test]
fn udp_flows_end_with_the_last_endpoint_and_with_the_service() {
    in_both_versions(|side, network, dataplane| {
        let flow = network.hold(Transport::Udp, side.outside(1), (side.vip(1), 53));
        for emptied in [true, false] {
            serve(dataplane, [side.dns(&[1])]);
            assert_eq!(flow.ping().endpoint(), Some(side.pod(1)));
            assert_eq!(serve(dataplane, emptied.then(|| side.dns(&[]))), 1);
            let next = flow.ping();
            assert!(next.endpoint().is_none() && (next == Outcome::Refused) == emptied);
        }
    });
}

#[test]
fn the_clean_up_of_a_node_port_spares_that_port_of_other_hosts() {
    in_both_versions(|side, network, dataplane| {
        serve(dataplane, [side.dns(&[1])]);
        let [ours, other] = [NODE[side.0], side.outside(9)]
            .map(|to| network.hold(Transport::Udp, side.pod(7).ip(), (to, 30123)));
        assert_eq!(ours.ping().endpoint(), Some(side.pod(1)));
        assert_eq!(other.ping(), Outcome::Untranslated);
        assert_eq!(serve(dataplane, [side.dns(&[2])]), 1);
        assert_eq!(ours.ping().endpoint(), Some(side.pod(2)));
    });
}

#[test]
fn a_commit_does_not_wait_for_a_clean_up_that_is_listing_flows() {
    in_both_versions(|side, network, dataplane| {
        serve(dataplane, [side.dns(&[1])]);
        for _ in 0..200 {
            network.open(Transport::Udp, side.outside(1), (side.vip(1), 53));
        }
        dataplane.upsert(side.dns(&[2]));
        let job = commit(dataplane).into_flow_cleanup();
        let mut sends = 0;
        let cleaned = intercept(
            || job.run().unwrap(),
            |call| {
                if call.sends() {
                    sends += 1;
                    dataplane.upsert(side.web(2, &[sends]));
                    assert!(!commit(dataplane).transaction().is_empty());
                }
                Answer::Proceed
            },
        );
        assert!(cleaned.total() == 200 && sends < 10, "{cleaned:?} {sends}");
    });
}

#[test]
fn the_node_may_send_from_each_of_its_load_balancer_addresses() {
    in_both_versions(|side, network, dataplane| {
        let addresses = [side.outside(101), side.outside(102)];
        let node = Sources::only([NODE[side.0].into()]);
        let frontends = addresses.map(|ip| Frontend::load_balancer(ip).sources(node.clone()));
        let port = side.port(Port::tcp(80), 1, &[1]).frontends(frontends);
        serve(dataplane, [Service::new("web").port(port)]);
        for to in addresses {
            for from in addresses {
                assert_eq!(reach(network, from, (to, 80)), Some(side.pod(1)));
            }
            assert_eq!(reach(network, side.outside(1), (to, 80)), None);
        }
    });
}

#[test]
fn a_source_range_of_the_other_version_fails_nothing_and_admits_nobody() {
    in_both_versions(|side, network, dataplane| {
        let [own, other] = [side, Side(1 - side.0)].map(|side| side.outside(1).into());
        for (ranges, admitted) in [(vec![own, other], Some(side.pod(1))), (vec![other], None)] {
            let balancer = Frontend::load_balancer(side.outside(100));
            let port = side.port(Port::tcp(80), 1, &[1]);
            let port = port.frontend(balancer.sources(Sources::only(ranges)));
            serve(dataplane, [Service::new("web").port(port)]);
            let from = |host| reach(network, side.outside(host), (side.outside(100), 80));
            assert_eq!([from(1), from(2)], [admitted, None]);
        }
    });
}

#[test]
fn one_of_two_claimants_serves_an_external_ip_whichever_came_first() {
    in_both_versions(|side, network, dataplane| {
        let contested = side.outside(100);
        let served_by = || reach(network, side.outside(1), (contested, 80));
        for order in [[1, 2], [2, 1]] {
            serve(dataplane, []);
            for host in order {
                let port = side.port(Port::tcp(80), host, &[host]);
                let port = port.frontend(Frontend::external_ip(contested));
                dataplane.upsert(Service::new(host.to_string()).port(port));
                drop(dataplane.commit().unwrap());
            }
            let problems: Vec<_> = dataplane.problems().map(|p| p.kind()).collect();
            assert_eq!(problems, [ProblemKind::Conflict]);
            assert_eq!(served_by(), Some(side.pod(1)));
            dataplane.remove("1");
            drop(commit(dataplane));
            assert_eq!(served_by(), Some(side.pod(2)));
        }
    });
}

#[test]
fn an_interface_prefix_matches_by_name_and_needs_no_interface() {
    in_both_versions(|side, network, dataplane| {
        let balancer = Frontend::load_balancer(side.outside(100)).policy(Policy::Local);
        let web = Service::new("web").port(side.port(Port::tcp(80), 1, &[1]).frontend(balancer));
        for (prefix, expected) in [("azv", None), ("pod", Some(side.pod(1)))] {
            let pods = Pods::InterfacePrefix(prefix.into());
            dataplane.set_config(dual().pods(pods)).unwrap();
            serve(dataplane, [web.clone()]);
            let to = (side.outside(100), 80);
            assert_eq!(reach(network, side.pod(7).ip(), to), expected);
        }
    });
}

#[test]
fn each_port_has_its_own_affinity() {
    in_both_versions(|side, network, dataplane| {
        let ports = [80, 81].map(|number| side.port(Port::tcp(number), 1, &[1, 2]));
        serve(dataplane, [Service::new("web").ports(ports).affinity(HOUR)]);
        let choices = || -> Vec<_> {
            let choose = |host| [80, 81].map(|port| reach(network, host, (side.vip(1), port)));
            (1..40).map(|host| choose(side.outside(host))).collect()
        };
        let first = choices();
        assert!(first.iter().any(|[a, b]| a != b));
        assert_eq!(choices(), first);
    });
}

#[test]
fn an_endpoint_may_come_back_at_once() {
    in_both_versions(|side, network, dataplane| {
        for pods in [&[1][..], &[], &[1], &[2], &[1]] {
            serve(
                dataplane,
                [side.web(1, pods), side.web(2, pods).affinity(HOUR)],
            );
            for host in [1, 2] {
                let reached = reach(network, side.outside(1), (side.vip(host), 80));
                assert_eq!(reached, pods.first().map(|&pod| side.pod(pod)));
            }
            assert_converged(dataplane);
        }
    });
}

#[test]
fn a_start_over_chains_at_other_priorities_keeps_affinity() {
    in_both_versions(|side, network, dataplane| {
        let web = || [side.web(1, &[1, 2, 3]).affinity(HOUR)];
        let choices = || -> Vec<_> {
            let choose = |host| reach(network, side.outside(host), (side.vip(1), 80)).unwrap();
            (1..30).map(choose).collect()
        };
        let earlier = dual()
            .dnat_priority(-120)
            .filter_priority(10)
            .snat_priority(90);
        dataplane.set_config(earlier).unwrap();
        serve(dataplane, web());
        let before = choices();
        let mut kernel = Connection::open().unwrap();
        let generation = kernel.generation().unwrap();
        serve(&mut Dataplane::open(dual()).unwrap(), web());
        assert_eq!(kernel.generation().unwrap(), generation.next());
        assert!(!nft("list ruleset").contains("+ 10"));
        assert_eq!(choices(), before);
    });
}

#[test]
fn a_larger_cluster_has_no_more_chains_or_sets_and_a_change_lists_nothing() {
    let measure = |count: u32| {
        let services = (1..=count).flat_map(|n| [plain(2 * n, [n]), plain(2 * n + 1, n..n + 50)]);
        let mut dataplane = running(services);
        let outline = Connection::open().unwrap().outline(Family::Ip, "nftsvc");
        let outline = outline.unwrap().unwrap();
        dataplane.upsert(plain(2, [9]));
        let mut sends = 0;
        let count_sends = |call: Call| {
            sends += usize::from(call.sends());
            Answer::Proceed
        };
        drop(intercept(|| commit(&mut dataplane), count_sends));
        (outline.chains().len(), outline.sets().len(), sends)
    };
    let small = measure(1);
    assert_eq!((small.2, measure(200)), (1, small));
}

#[test]
fn user_data_of_a_newer_nft_is_skipped_in_our_table_and_in_others() {
    let compiled = nftsvc::compile(&config().table_name("other"), everything()).unwrap();
    let ours = nftsvc::compile(&config(), everything()).unwrap();
    testkit::isolate();
    let mut transaction = Transaction::new();
    for table in compiled.tables().iter().chain(ours.tables()) {
        transaction.reconcile(None, table);
    }
    // Each set's comment becomes a record of a type that no release knows.
    let mut changed = 0;
    let write = || Connection::open().unwrap().commit(&transaction).unwrap();
    rewriting(write, |message| {
        let is_set = message[4..6] == 0x0a09u16.to_ne_bytes();
        let Some(mut records) = is_set.then(|| attribute(message, 13)).flatten() else {
            return;
        };
        while let [kind, length, rest @ ..] = records {
            if *kind == 7 {
                (*kind, changed) = (200, changed + 1);
            }
            records = &mut rest[usize::from(*length)..];
        }
    });
    assert!(changed > 0);
    let mut dataplane = open();
    assert_eq!(dataplane.routes().count(), ours.routes().len());
    serve(&mut dataplane, everything());
    assert_converged(&mut dataplane);
}

/// The payload of an attribute of an nftables message.
fn attribute(message: &mut [u8], wanted: u16) -> Option<&mut [u8]> {
    let mut rest = &mut message[20..];
    while let [a, b, c, d, ..] = *rest {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let whole = rest.split_off_mut(..length.next_multiple_of(4))?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return Some(&mut whole[4..length]);
        }
    }
    None
}

#[test]
fn a_kernel_without_some_part_of_ipv6_nftables_runs_single_stack() {
    let services = |pod| [Side(0).web(1, &[pod]), Side(1).web(2, &[pod])];
    for part in ["family", "nat", "masq", "fib", "reject"] {
        testkit::isolate();
        let network = Network::new();
        let problems = lacking(libc::NFPROTO_IPV6, part, || {
            let mut dataplane = Dataplane::open(dual()).unwrap();
            dataplane.replace_all(services(1));
            let checked = dataplane.check().unwrap().problems().to_vec();

            let mut dataplane = Dataplane::open(dual()).unwrap();
            dataplane.replace_all(services(1));
            assert_eq!(dataplane.commit().unwrap().problems(), checked);
            dataplane.set_config(dual()).unwrap();
            serve(&mut dataplane, services(2));
            assert_eq!(dataplane.config().get_ip_versions(), [IpVersion::V4]);
            checked
        });
        let [problem] = &problems[..] else {
            panic!("{part}: {problems:?}")
        };
        assert_eq!(problem.kind(), ProblemKind::IgnoredSetting);
        assert!(problem.cause().contains("the kernel lacks"), "{problem}");
        assert_eq!(nft("list tables"), "table ip nftsvc\n");
        let reached = reach(&network, Side(0).outside(1), (Side(0).vip(1), 80));
        assert_eq!(reached, Some(Side(0).pod(2)));
    }
}

#[test]
fn a_kernel_without_nft_hash_chooses_at_random_and_keeps_ipv6() {
    for (side, family) in [(Side(0), libc::NFPROTO_IPV4), (Side(1), libc::NFPROTO_IPV6)] {
        for is_first_commit in [true, false] {
            testkit::isolate();
            let network = Network::new();
            let problems = lacking(family, "hash", || {
                let mut dataplane = Dataplane::open(dual()).unwrap();
                if !is_first_commit {
                    serve(&mut dataplane, []);
                }
                let hashed = side.web(1, &[1]).balancing(Balancing::FlowHash);
                dataplane.replace_all([hashed, Side(1).web(2, &[2])]);
                let problems = dataplane.commit().unwrap().problems().to_vec();
                assert_eq!(dataplane.config().get_ip_versions().len(), 2);
                problems
            });
            let problems: Vec<_> = problems.iter().map(ToString::to_string).collect();
            let cause = "the kernel lacks nft_hash, so endpoints are chosen at random";
            assert_eq!(problems, [format!("Service web-1: balancing: {cause}")]);
            for (side, host) in [(side, 1), (Side(1), 2)] {
                let reached = reach(&network, side.outside(1), (side.vip(host), 80));
                assert_eq!(reached, Some(side.pod(host)));
            }
        }
    }
}

#[test]
fn a_service_that_the_kernel_cannot_serve_does_not_cost_ipv6() {
    testkit::isolate();
    lacking(libc::NFPROTO_IPV6, "dynset", || {
        let mut dataplane = Dataplane::open(dual()).unwrap();
        dataplane.replace_all([Side(1).web(1, &[1]).affinity(HOUR)]);
        let error = dataplane.commit().unwrap_err();
        assert_eq!(error.kind(), nftsvc::ErrorKind::Unsupported);
        let operation = error.operation().unwrap().to_string();
        assert!(
            operation.starts_with("add rule ip6 nftsvc affinity-"),
            "{operation}"
        );
        assert!(
            error.to_string().contains("rule ip6 nftsvc affinity-"),
            "{error}"
        );
        serve(&mut dataplane, [Side(1).web(1, &[1])]);
        assert_eq!(dataplane.routes().count(), 1);
    });
}

#[test]
fn a_check_does_not_give_up_ipv6() {
    testkit::isolate();
    let mut dataplane = Dataplane::open(dual()).unwrap();
    dataplane.replace_all([Side(1).web(1, &[1])]);
    let checked = lacking(libc::NFPROTO_IPV6, "nat", || dataplane.check().unwrap());
    assert_eq!(checked.problems().len(), 1);
    // The module has been loaded since.
    assert_eq!(commit(&mut dataplane).changes().len(), 1);
    assert_eq!(nft("list tables"), "table ip nftsvc\ntable ip6 nftsvc\n");
}

#[test]
fn an_ipv6_table_that_exists_is_never_left_behind() {
    drop(running([]));
    let before = listing();
    let result = lacking(libc::NFPROTO_IPV6, "dynset", || {
        let mut dataplane = open();
        dataplane.replace_all([Side(1).web(1, &[1]).affinity(HOUR)]);
        dataplane.commit().map(drop)
    });
    assert_eq!(result.unwrap_err().kind(), nftsvc::ErrorKind::Unsupported);
    assert_eq!(listing(), before);
}

#[test]
fn a_node_with_ipv6_switched_off_serves_ipv4() {
    testkit::isolate();
    let (network, side) = (Network::new(), Side(0));
    testkit::sysctl("ipv6/conf/all/disable_ipv6", "1");
    let ipv6 = Service::new("six").port(Side(1).port(Port::udp(53), 1, &[1]));
    serve(
        &mut Dataplane::open(dual()).unwrap(),
        [side.web(1, &[1]), ipv6],
    );
    let reached = reach(&network, side.outside(1), (side.vip(1), 80));
    assert_eq!(reached, Some(side.pod(1)));
}

/// No message asks for one, so these are as unexpected as that of a module that loads.
#[test]
fn extra_acknowledgements_are_skipped_and_after_too_many_the_tables_are_read() {
    for (extra, overflows) in [(1, false), (usize::MAX, true)] {
        let mut dataplane = running([]);
        dataplane.replace_all((1..4).map(|number| plain(number, 1..20).affinity(HOUR)));
        let result = intercept(
            || dataplane.commit().map(drop),
            |call| {
                if call.sends() {
                    call.socket().unwrap().set_recv_buffer_size(8192).unwrap();
                    call.rewrite(|messages| {
                        for message in messages.iter_mut().skip(1).take(extra) {
                            let flags = u16::from_ne_bytes([message[6], message[7]]);
                            let acknowledge = libc::NLM_F_ACK as u16;
                            assert_eq!(flags & acknowledge, 0);
                            message[6..8].copy_from_slice(&(flags | acknowledge).to_ne_bytes());
                        }
                    });
                }
                Answer::Proceed
            },
        );
        assert_eq!(result.is_err(), overflows, "{result:?}");
        let next = commit(&mut dataplane);
        assert_eq!((next.was_full(), next.transaction().len()), (overflows, 0));
        assert_eq!(open().routes().count(), 3);
    }
}
