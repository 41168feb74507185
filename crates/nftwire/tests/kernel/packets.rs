//! Real packets, for what a listing cannot show: byte order in registers, and checksums.

use std::net::UdpSocket;

use nftwire::prelude::*;
use nftwire::{Base, CtLabels, Match};
use testkit::net::{Network, Outcome, Transport};

use crate::support::*;

#[test]
fn numbers_in_the_machines_byte_order_compare_as_numbers() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Inet, "t"));
    let ranges = table.add_set(Set::new("ranges", (meta::MARK, ip::DSCP)).intervals());
    table[&ranges].insert_range((0xff, 40)..=(0x103, 50));
    let marks = table.add_map(Map::new("marks", udp::DPORT, meta::MARK));
    table[&marks].insert(9, 0x102);
    let cases = [
        (meta::MARK.eq(0x102), 1),
        (meta::MARK.gt(0xff), 1),
        (meta::MARK.lt(3), 0),
        (meta::MARK.eq(0xff..=0x200), 1),
        (meta::MARK.eq([1..=3, 0x103..=0x200]), 0),
        (ip::DSCP.eq([45, 46]), 1),
        (ip::DSCP.and(0x30).eq(0x20), 1),
        ((meta::MARK, ip::DSCP).in_set(&ranges), 1),
        (udp::DPORT.map(&marks).gt(0xff), 1),
        (meta::OIFNAME.eq(["l*", "x"]), 1),
        (meta::OIFNAME.eq("l"), 0),
        (tcp::DPORT.eq(9), 0),
        (ip6::HOPLIMIT.ne(0), 0),
    ];
    let chain = table.add_chain(Chain::filter("out", Hook::Output, 0));
    table[&chain].push(
        Rule::new()
            .set(meta::MARK, udp::DPORT.map(&marks))
            .set(ip::DSCP, 46),
    );
    table[&chain].extend(
        cases
            .iter()
            .map(|case| Rule::new().when(case.0.clone()).counter()),
    );
    kernel.reconcile(&table).unwrap();
    let socket = UdpSocket::bind("127.0.0.1:9").unwrap();
    socket.send_to(b"x", "127.0.0.1:9").unwrap();

    let found = read(&mut kernel, &table);
    assert!(found == table, "{found}");
    for (rule, (_, packets)) in found[&chain].rules()[1..].iter().zip(cases) {
        assert_eq!(rule.get_counter().unwrap().packets, packets, "{rule}");
    }
}

#[test]
fn translated_and_rewritten_packets_arrive() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Inet, "t"));
    let network = Network::new();
    let chain = table.add_chain(Chain::nat("in", Hook::Prerouting, Priority::DSTNAT));
    let mangle = table.add_chain(Chain::filter("through", Hook::Forward, Priority::MANGLE));
    table[&mangle].push(Rule::new().set(ip::TTL, 9).set(ip::DSCP, 10));
    table[&mangle].push(Rule::new().set(ip6::HOPLIMIT, 9).set(ip6::DSCP, 10));
    let flows = [
        ("203.0.113.7", "10.96.0.1:80", "10.244.1.1:8080"),
        ("2001:db8::7", "[fd00:96::1]:80", "[fd00:244::1]:8080"),
    ];
    for (_, service, endpoint) in flows {
        let [service, endpoint] = [service, endpoint].map(parse::<std::net::SocketAddr>);
        let version = IpVersion::of(service.ip());
        let key = (version.daddr(), th::DPORT);
        let map = table.add_map(Map::new(version.to_string(), &key, &key));
        table[&map].insert(
            (service.ip(), service.port()),
            (endpoint.ip(), endpoint.port()),
        );
        table[&chain].push(Rule::new().dnat(key.map(&map)));
    }
    kernel.reconcile(&table).unwrap();
    for (client, service, endpoint) in flows {
        for transport in Transport::ALL {
            assert_eq!(
                network.open(transport, client, service),
                Outcome::reached(endpoint, client)
            );
        }
    }
}

/// Counts, for each condition, the packets on `hook` while `send` runs.
fn count<const N: usize>(
    family: Family,
    chain: Chain,
    conditions: [Match; N],
    send: impl FnOnce(),
) -> [u64; N] {
    let (mut kernel, mut table) = (Connection::open().unwrap(), Table::new(family, "counting"));
    let chain = table.add_chain(chain);
    table[&chain]
        .extend(conditions.map(|it| Rule::new().when(udp::DPORT.eq(9)).when(it).counter()));
    kernel.reconcile(&table).unwrap();
    send();
    let found = read(&mut kernel, &table);
    std::array::from_fn(|index| found[&chain].rules()[index].get_counter().unwrap().packets)
}

#[test]
fn time_labels_routes_and_shifts_have_their_true_values() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Inet, "t"));
    let label = |bit| CtLabels::bit(bit).unwrap();
    let chain = table.add_chain(Chain::filter("out", Hook::Output, -1));
    table[&chain].push(
        Rule::new()
            .set(ct::LABEL, label(100))
            .set(ip::DSCP, 46)
            .set(meta::MARK, ip::DSCP.shift_left(4).or(1)),
    );
    kernel.reconcile(&table).unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    let nanos = |time: std::time::Duration| time.as_nanos() as u64;
    let cases = [
        (meta::TIME.eq(nanos(now)..=nanos(now + HOUR)), 1),
        (meta::TIME.lt(nanos(now)), 0),
        (meta::HOUR.lt(86_400), 1),
        (ct::LABEL.any_of(label(100)), 1),
        (ct::LABEL.any_of(label(99) | label(4)), 0),
        (meta::MARK.eq(46 << 4 | 1), 1),
        (udp::DPORT.shift_left(0).eq(9), 1),
        (rt::MTU.gt(1500), 1),
        (rt::IP_NEXTHOP.eq(v4("127.0.0.1")), 1),
        (meta::NFPROTO.eq(IpVersion::V6), 0),
        (socket::WILDCARD.eq(false), 1),
        (
            payload::ipv4_at(Base::Network, 16).eq(net("127.0.0.0/8")),
            1,
        ),
    ];
    let out = Chain::filter("out", Hook::Output, 0);
    let counts = count(Family::Inet, out, cases.clone().map(|it| it.0), || {
        assert!(send_udp(9))
    });
    assert_eq!(counts, cases.map(|it| it.1));
    assert!(read(&mut kernel, &table) == table);
}

#[test]
fn frames_are_read_forwarded_and_copied() {
    let (mut kernel, network) = (connect(), Network::new());
    let mac: MacAddr = parse("02:00:00:00:00:09");
    network
        .outside
        .run(|| testkit::ip(&format!("link set eth0 address {mac}")));
    let send = || network.open(Transport::Udp, "203.0.113.7", "10.244.1.1:9");
    let on = |hook| Chain::filter("c", hook, 0).device("eth0");
    let conditions = [
        ether::SADDR.eq(mac),
        ether::SADDR.eq(MacAddr::BROADCAST),
        vlan::ID.eq(0),
        fib::saddr().iif().exists().eq(true),
    ];
    assert_eq!(
        count(Family::Netdev, on(Hook::Ingress), conditions, || _ = send()),
        [1, 0, 0, 1]
    );
    testkit::ip(&format!("link set eth0 address {mac}"));
    let back = || _ = network.open(Transport::Udp, "10.244.1.1", "203.0.113.7:9");
    assert_eq!(
        count(
            Family::Netdev,
            on(Hook::Egress),
            [ether::SADDR.eq(mac), ether::SADDR.ne(mac)],
            back
        ),
        [1, 0]
    );

    // Routing would not lead there, and the pods answer for every address.
    let pods = kernel.interface_index("pods0").unwrap();
    for (rule, copies) in [
        (Rule::new(), 0),
        (Rule::new().dup(pods), 1),
        (Rule::new().fwd(pods), 1),
        (Rule::new().fwd_via(v4("10.244.1.1"), pods), 1),
    ] {
        let mut table = Table::new(Family::Netdev, "t");
        let chain = table.add_chain(on(Hook::Ingress));
        table[&chain].push(
            rule.statements()
                .iter()
                .cloned()
                .fold(Rule::new().when(udp::DPORT.eq(9)), Rule::then),
        );
        kernel.reconcile(&table).unwrap();
        let send = || {
            _ = network
                .node
                .run(|| network.open(Transport::Udp, "203.0.113.7", "192.168.1.10:9"))
        };
        let seen = network.pods.run(|| {
            testkit::nft("flush ruleset");
            count(
                Family::Netdev,
                Chain::filter("c", Hook::Ingress, 0).device("pods0"),
                [ip::DADDR.eq(v4("192.168.1.10"))],
                send,
            )
        });
        assert_eq!(seen, [copies], "{rule}");
    }
}

#[test]
fn a_transparent_proxy_gets_packets_for_other_addresses() {
    let (mut kernel, network) = (connect(), Network::new());
    testkit::ip("rule add fwmark 1 lookup 100\nroute add local default dev lo table 100");
    let proxy = testkit::net::bind(parse("127.0.0.1:3128"), socket2::Type::DGRAM, None).unwrap();
    proxy.set_nonblocking(true).unwrap();
    let mut table = Table::new(Family::Inet, "t");
    let chain = table.add_chain(Chain::filter("in", Hook::Prerouting, Priority::MANGLE));
    let to = parse::<std::net::SocketAddr>("127.0.0.1:3128");
    table[&chain].push(
        Rule::new()
            .when(udp::DPORT.eq(53))
            .tproxy(to)
            .set(meta::MARK, 1),
    );
    kernel.reconcile(&table).unwrap();
    let proxy = UdpSocket::from(proxy);
    let proxied = [53, 54].map(|port| {
        network.open(
            Transport::Udp,
            "203.0.113.7",
            format!("10.244.1.1:{port}").as_str(),
        );
        proxy.recv(&mut [0; 64]).is_ok()
    });
    assert_eq!(proxied, [true, false]);
}
