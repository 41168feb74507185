//! Listing and deleting real flows. The `conntrack` program is the witness.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use nftwire::conntrack::{Conntrack, Filter, Flow};
use nftwire::{Connection, IpNet, IpVersion, Proto};
use testkit::{Namespace, ip, nft, try_run};

/// A namespace that tracks connections, and translates port 53 to 5353 of a second address.
fn tracking() -> Conntrack {
    testkit::isolate();
    ip(
        "address add 10.0.0.1/24 dev lo\naddress add fd00::1/64 dev lo nodad\naddress add fd00::2/64 dev lo nodad",
    );
    nft("table inet t {
        chain out { type nat hook output priority -100
            udp dport 53 dnat ip to 10.0.0.2:5353
            udp dport 53 dnat ip6 to [fd00::2]:5353
        }
    }");
    Connection::open().unwrap().conntrack().unwrap()
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn client(address: IpAddr) -> UdpSocket {
    UdpSocket::bind((address, 0)).unwrap()
}

fn send(client: &UdpSocket, to: impl Into<SocketAddr>) {
    client.send_to(b"hello", to.into()).unwrap();
}

fn list(conntrack: &Conntrack, filter: &Filter) -> Vec<Flow> {
    conntrack
        .flows(filter)
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

fn witnessed() -> usize {
    try_run("conntrack", &["--count"], "")
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn flows_show_both_directions_and_filters_select_them() {
    let conntrack = tracking();
    for (version, own, server) in [
        (IpVersion::V4, "10.0.0.1", "10.0.0.2"),
        (IpVersion::V6, "fd00::1", "fd00::2"),
    ] {
        let (own, server) = (address(own), address(server));
        let client = client(own);
        send(&client, (own, 53));
        send(&client, (own, 54));
        let _listener = TcpListener::bind((own, 53)).unwrap();
        let _stream = TcpStream::connect((own, 53)).unwrap();

        let all = || Filter::new(version);
        let [dns] = &list(&conntrack, &all().protocol(Proto::UDP).destination_port(53))[..] else {
            panic!()
        };
        let from = client.local_addr().unwrap();
        assert_eq!(
            (dns.original().source(), dns.original().destination()),
            (from, (own, 53).into())
        );
        assert_eq!(
            (dns.reply().source(), dns.reply().destination()),
            ((server, 5353).into(), from)
        );
        assert!(dns.protocol() == Proto::UDP && dns.is_dnat() && !dns.is_snat());
        assert!(!list(&conntrack, &all().destination_port(54))[0].is_dnat());

        let udp = || all().protocol(Proto::UDP);
        for (filter, expected) in [
            (all(), 3),
            (udp(), 2),
            (all().protocol(Proto::SCTP).destination_port(53), 0),
            (all().destination_port(53), 2),
            (udp().source(own).source_port(from.port()), 2),
            (all().source(server), 0),
            (all().destination(own), 3),
            (all().destination(server), 0),
            (all().reply_source(server), 1),
            (all().reply_source(IpNet::new(server, 24).unwrap()), 3),
            (udp().reply_source_port(54), 1),
            (
                udp()
                    .reply_destination(own)
                    .reply_destination_port(from.port()),
                2,
            ),
            (all().reply_destination(server), 0),
        ] {
            assert_eq!(list(&conntrack, &filter).len(), expected, "{filter:?}");
        }
        let before = witnessed();
        assert_eq!(
            conntrack
                .delete_matching(&udp().reply_source(server))
                .unwrap(),
            1
        );
        assert_eq!(witnessed(), before - 1);
        assert!(list(&conntrack, &all()).iter().all(|flow| !flow.is_dnat()));
    }
}

#[test]
fn many_flows_are_deleted_while_they_stream_and_those_gone_are_no_error() {
    let conntrack = tracking();
    let client = client(address("127.0.0.1"));
    for host in 0..6000 {
        send(
            &client,
            (Ipv4Addr::from(0x7f01_0000 + host), 1000 + host as u16 % 3),
        );
    }
    let port = |port| {
        Filter::new(IpVersion::V4)
            .protocol(Proto::UDP)
            .destination_port(port)
    };
    // A listing that is abandoned must not leak into the next.
    assert!(conntrack.flows(&port(1002)).unwrap().next().is_some());

    let flows = list(&conntrack, &port(1000));
    assert_eq!(conntrack.delete(&flows[..500]).unwrap(), 500);
    assert_eq!(conntrack.delete(&flows).unwrap(), 1500);
    assert_eq!(conntrack.delete(&flows).unwrap(), 0);
    assert_eq!(conntrack.delete(&[]).unwrap(), 0);
    assert_eq!(conntrack.delete_matching(&port(1001)).unwrap(), 2000);
    assert_eq!(
        (witnessed(), list(&conntrack, &port(1002)).len()),
        (2000, 2000)
    );
}

#[test]
fn deleting_spares_the_same_addresses_in_other_zones() {
    let conntrack = tracking();
    let own = address("10.0.0.1");
    let client = client(own);
    let zones = ["zone set 0", "zone set 7", "original zone set 8"];
    for (mark, zone) in zones.iter().enumerate() {
        nft(&format!(
            "table ip z; flush table ip z; table ip z {{
                chain raw {{ type filter hook output priority raw; udp dport 54 ct {zone}; }}
                chain late {{ type filter hook output priority 0; udp dport 54 ct mark set {mark}; }}
            }}"
        ));
        send(&client, (own, 54));
    }
    let mut flows = list(&conntrack, &Filter::new(IpVersion::V4));
    flows.sort_by_key(Flow::mark);
    for left in [vec![0, 1], vec![0], vec![]] {
        assert_eq!(conntrack.delete(&[flows.pop().unwrap()]).unwrap(), 1);
        let mut marks: Vec<_> = list(&conntrack, &Filter::new(IpVersion::V4))
            .iter()
            .map(Flow::mark)
            .collect();
        marks.sort_unstable();
        assert_eq!(marks, left);
    }
}

#[test]
fn deleting_spares_a_newer_flow_with_the_same_addresses() {
    let conntrack = tracking();
    let own = address("10.0.0.1");
    let client = client(own);
    let open_all = || (1000..1200).for_each(|port| send(&client, (own, port)));
    open_all();
    let old = list(&conntrack, &Filter::new(IpVersion::V4));
    assert_eq!(conntrack.delete(&old).unwrap(), 200);
    open_all();
    // An id comes from an entry's place in memory, so a few may come back by chance.
    let mistaken = conntrack.delete(&old).unwrap();
    assert!(mistaken < 50, "{mistaken}");
    assert_eq!(witnessed(), 200 - mistaken);
}

#[test]
fn flows_without_ports_are_listed_and_deleted() {
    let conntrack = tracking();
    let ping = "-I -p icmp -s 10.0.0.1 -d 10.0.0.2 --icmp-type 8 --icmp-code 0 --icmp-id 77 -t 60";
    try_run("conntrack", &ping.split(' ').collect::<Vec<_>>(), "").unwrap();
    let flows = list(
        &conntrack,
        &Filter::new(IpVersion::V4).protocol(Proto::ICMP),
    );
    assert_eq!(
        flows[0].to_string(),
        "icmp 10.0.0.1:0 -> 10.0.0.2:0, reply 10.0.0.2:0 -> 10.0.0.1:0"
    );
    assert_eq!((conntrack.delete(&flows).unwrap(), witnessed()), (1, 0));
}

#[test]
fn a_table_stays_with_its_namespace_on_any_thread() {
    let conntrack = tracking();
    send(&client(address("10.0.0.1")), (address("10.0.0.1"), 54));
    let elsewhere =
        move || Namespace::create().run(|| conntrack.delete_matching(&Filter::new(IpVersion::V4)));
    assert_eq!(std::thread::spawn(elsewhere).join().unwrap().unwrap(), 1);
    assert_eq!(witnessed(), 0);
}

#[test]
fn local_addresses_are_ours_and_not_a_peers() {
    tracking();
    ip("address add 10.1.0.1 peer 10.1.0.2 dev lo\naddress add fd01::1 peer fd01::2 dev lo nodad");
    let expected = [
        "10.0.0.1",
        "10.1.0.1",
        "127.0.0.1",
        "::1",
        "fd00::1",
        "fd00::2",
        "fd01::1",
    ]
    .map(address);
    assert_eq!(
        Connection::open().unwrap().local_addresses().unwrap(),
        expected
    );
}

#[test]
fn an_attempt_is_told_from_a_connection_and_is_read_again() {
    let conntrack = tracking();
    for (port, state) in [
        (1, "SYN_SENT"),
        (2, "ESTABLISHED"),
        (3, "ESTABLISHED -u SEEN_REPLY"),
    ] {
        let entry = format!(
            "-I -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport {port} --dport 80 -t 60 --state {state}"
        );
        try_run("conntrack", &entry.split(' ').collect::<Vec<_>>(), "").unwrap();
    }
    let mut flows = list(&conntrack, &Filter::new(IpVersion::V4).unanswered());
    flows.sort_by_key(|flow| flow.original().source());
    assert_eq!(
        Vec::from_iter(flows.iter().map(Flow::is_tcp_attempt)),
        [true, false]
    );

    let now = || {
        conntrack
            .refresh(&flows[0])
            .unwrap()
            .map(|it| it.is_tcp_attempt())
    };
    assert_eq!(now(), Some(true));
    let answer = "-U -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport 1 --dport 80 -u SEEN_REPLY";
    try_run("conntrack", &answer.split(' ').collect::<Vec<_>>(), "").unwrap();
    assert_eq!(now(), Some(false));
    assert_eq!((conntrack.delete(&flows).unwrap(), now()), (2, None));
}
