//! Flowtables, queues and a bridge's own fields, which a small kernel may be built without. There
//! these tests check the error.
//! `tests/old-kernel` sets `ALL_MODULES`, and then they must work.

use std::io::{Read, Write};
use std::net::TcpStream;

use neli::consts::socket::{Msg, NlFamily};
use neli::socket::NlSocket;
use nftwire::prelude::*;
use nftwire::{ErrorKind, Flowtable, Object, ObjectKind, QueueFlags, RawExpression, memory};
use testkit::net::Network;
use testkit::nft;

use crate::rules::{IP, always, check, when};
use crate::support::*;

/// Reconciles the table, unless the kernel lacks a part of it and the error says `cause`.
fn takes(kernel: &mut Connection, table: &Table, cause: &str) -> bool {
    let Err(error) = kernel.reconcile(table) else {
        return true;
    };
    assert!(std::env::var_os("ALL_MODULES").is_none(), "{error}");
    assert!(error.to_string().contains(cause), "{error}");
    false
}

/// Binds a queue of `nfnetlink_queue`.
fn listen(queue: u16) -> NlSocket {
    let socket =
        NlSocket::connect(NlFamily::Netfilter, None, neli::utils::Groups::empty()).unwrap();
    let (configure, request) = (0x302_u16, 1_u16);
    let attribute = |kind: u16, value: &[u8]| {
        [
            &(value.len() as u16 + 4).to_ne_bytes(),
            &kind.to_ne_bytes(),
            value,
        ]
        .concat()
    };
    // The command to bind, and the wish to be told of packets without their bytes.
    let settings = [
        attribute(1, &[1, 0, 0, 0]),
        attribute(2, &[0, 0, 0, 0, 1, 0, 0, 0]),
    ]
    .concat();
    let len = 20 + settings.len() as u32;
    let message: [&[u8]; 6] = [
        &len.to_ne_bytes(),
        &configure.to_ne_bytes(),
        &request.to_ne_bytes(),
        &[0; 10],
        &queue.to_be_bytes(),
        &settings,
    ];
    socket.send(message.concat(), Msg::empty()).unwrap();
    socket
}

#[test]
#[rustfmt::skip]
fn queues_work_or_are_named_as_missing() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Inet, "t"));
    let chain = table.add_chain(Chain::filter("in", Hook::Input, 0));
    table[&chain].extend([
        when(udp::DPORT.eq(1)).queue(300),
        when(udp::DPORT.eq(2)).queue_with(300..=300, QueueFlags::BYPASS),
        when(udp::DPORT.eq(3)).queue_by(numgen::random_from(300, 1), QueueFlags::default()),
        when(udp::DPORT.eq(4)).queue(301),
    ]);
    if !takes(&mut kernel, &table, "the kernel lacks the `queue` expression") {
        return;
    }
    assert_eq!([1, 2, 3, 4].map(send_udp), [false, true, false, false]);
    let listener = listen(300);
    let queued = |port| {
        assert!(!send_udp(port), "it waits for a verdict");
        listener.recv(&mut [0; 4096], Msg::DONTWAIT).is_ok()
    };
    assert_eq!([1, 2, 3, 4].map(queued), [true, true, true, false]);

    check(IP, [
        ("queue to 0", always().queue(0)),
        ("queue flags bypass,fanout to 4-7", always().queue_with(4..=7, QueueFlags::BYPASS | QueueFlags::FANOUT)),
        ("queue flags bypass to symhash mod 4", always().queue_by(hash::symhash(4), QueueFlags::BYPASS)),
    ]);
    let mut kernel = connect();
    nft("table ip t { chain c { queue to oifname map { \"eth0\" : 1, \"ppp0\" : 258 }; }; }");
    let table = kernel.ruleset().unwrap().remove(0);
    let expected = take_listing();
    nft(&table.to_string());
    assert_lists_as(&expected, "as printed");
    kernel.reconcile(&table).unwrap();
    assert_lists_as(&expected, "copied");
}

#[test]
#[rustfmt::skip]
fn fields_of_a_bridge_work_or_are_named_as_missing() {
    let mut table = Table::new(Family::Bridge, "t");
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].push(when(meta::IBRNAME.eq("br0")));
    if takes(&mut connect(), &table, "does not support this use of the `meta` expression") {
        check(&[Family::Bridge], [
            ("meta ibrname \"br0\" meta obrname \"br*\"", when(meta::IBRNAME.eq("br0")).when(meta::OBRNAME.eq("br*"))),
            ("meta ibrpvid 300 meta ibrvproto vlan", when(meta::IBRPVID.eq(300)).when(meta::IBRVPROTO.eq(ether::VLAN))),
        ]);
    }
}

fn fast_path(flowtable: Flowtable) -> Table {
    let mut table = Table::new(Family::Inet, "t");
    let fast = table.add_named(Object::flowtable("quick", flowtable));
    let chain = table.add_chain(Chain::filter("through", Hook::Forward, 0));
    table[&chain].push(always().counter().apply(&fast));
    table
}

#[test]
fn flowtables_work_or_are_named_as_missing() {
    let (mut kernel, network) = (connect(), Network::new());
    let table = fast_path(Flowtable::new(["pods0", "eth0"]).priority(-5).counters());
    if !takes(&mut kernel, &table, "the kernel lacks flowtables") {
        return;
    }
    let listener = network.listen(80);
    let mut client: TcpStream = network.outside.run(|| {
        let socket =
            testkit::net::bind(parse("203.0.113.7:0"), socket2::Type::STREAM, None).unwrap();
        socket
            .connect(&parse::<std::net::SocketAddr>("10.244.1.1:80").into())
            .unwrap();
        socket.into()
    });
    let mut server = listener.accept().unwrap().0;
    for _ in 0..50 {
        client
            .write_all(b"x")
            .and_then(|()| server.read_exact(&mut [0]))
            .unwrap();
        server
            .write_all(b"y")
            .and_then(|()| client.read_exact(&mut [0]))
            .unwrap();
    }
    let found = read(&mut kernel, &table);
    let seen = found.chain("through").unwrap().rules()[0]
        .get_counter()
        .unwrap()
        .packets;
    assert!(
        (1..10).contains(&seen),
        "{seen} of over 100 packets took the slow path"
    );

    nft("flush ruleset");
    let text = "table inet t {
        flowtable quick { hook ingress priority -5; devices = { eth0, pods0 }; counter; }
        chain through { type filter hook forward priority 0; counter flow add @quick; }
    }";
    assert_means(&mut kernel, &table, text);
    changes_and_deletes(&mut kernel);
    let error = kernel
        .reconcile(&fast_path(Flowtable::new(["nope"])))
        .unwrap_err();
    assert!(
        error.to_string().contains("a device does not exist"),
        "{error}"
    );

    // A flowtable that somebody else keeps in our table stays while our rules use it.
    kernel.reconcile(&table).unwrap();
    let mut borrowing = Table::new(Family::Inet, "t");
    let chain = borrowing.add_chain(Chain::filter("through", Hook::Forward, 0));
    borrowing[&chain]
        .push(always().raw(RawExpression::new("flow_offload").attribute(1, b"quick\0")));
    assert_eq!(kernel.reconcile(&borrowing).unwrap().objects_removed(), 0);
    assert_eq!(kernel.reconcile(&borrowing).unwrap().rules_added(), 0);
}

fn changes_and_deletes(connection: &mut Connection) {
    let [one, two] =
        [&["eth0"][..], &["eth0", "pods0"]].map(|devices| fast_path(Flowtable::new(devices)));
    for table in [&one, &two, &one, &Table::new(Family::Inet, "t"), &two] {
        connection
            .reconcile(table)
            .unwrap_or_else(|error| panic!("{error}"));
        assert!(read(connection, table) == *table);
    }
    let mut transaction = Transaction::new();
    transaction.delete_object(&two, ObjectKind::FLOWTABLE, "quick");
    assert_eq!(transaction.to_string(), "delete flowtable inet t quick\n");
    assert_eq!(
        connection.commit(&transaction).unwrap_err().kind(),
        ErrorKind::Busy
    );
}

#[test]
fn the_ruleset_in_memory_has_flowtables() {
    changes_and_deletes(&mut Connection::in_memory(&memory::Ruleset::new()));
}

#[test]
fn a_borrowed_flowtable_stays_when_an_object_of_its_name_is_replaced() {
    let with_quota = |bytes| {
        let mut table = fast_path(Flowtable::new(["eth0"]));
        table.add_named(Object::quota("quick", nftwire::Quota::until(bytes)));
        table
    };
    let (current, mut desired) = (with_quota(1), with_quota(2));
    desired.remove_object(ObjectKind::FLOWTABLE, "quick");
    let changes = plan(Some(&current), &desired).to_string();
    assert!(
        changes.contains("delete quota") && !changes.contains("delete flowtable"),
        "{changes}"
    );
}
