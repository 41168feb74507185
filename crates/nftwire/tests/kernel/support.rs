//! What the tests share.

use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::time::Duration;

use nftwire::prelude::*;
use testkit::nft;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn v4(text: &str) -> Ipv4Addr {
    parse(text)
}

pub fn v6(text: &str) -> Ipv6Addr {
    parse(text)
}

pub fn any(text: &str) -> IpAddr {
    parse(text)
}

pub fn net(text: &str) -> IpNet {
    parse(text)
}

/// A connection to a new, empty namespace.
pub fn connect() -> Connection {
    testkit::isolate();
    Connection::open().unwrap()
}

pub fn read(kernel: &mut Connection, like: &Table) -> Table {
    kernel
        .table(like.family(), like.name())
        .unwrap()
        .expect("the table")
}

pub fn plan(current: Option<&Table>, desired: &Table) -> Transaction {
    let mut transaction = Transaction::new();
    transaction.reconcile(current, desired);
    transaction
}

/// What `nft` lists, without the time that elements have left. The ruleset is then flushed.
pub fn take_listing() -> Vec<String> {
    let listing = nft("list ruleset");
    assert!(listing.starts_with("table"));
    nft("flush ruleset");
    let timeless = |line: &str| {
        let mut parts = line.trim().split(" expires ");
        let start = parts.next().unwrap().to_owned();
        parts.fold(start, |line, part| {
            line + part.trim_start_matches(char::is_alphanumeric)
        })
    };
    listing.lines().map(timeless).collect()
}

#[track_caller]
pub fn assert_lists_as(expected: &[String], how: &str) {
    let found = take_listing();
    let differing: Vec<_> = expected
        .iter()
        .zip(&found)
        .filter(|(a, b)| a != b)
        .collect();
    assert!(
        differing.is_empty() && expected.len() == found.len(),
        "{how}: {differing:#?}"
    );
}

#[track_caller]
fn assert_same(read: &Table, built: &Table, how: &str) {
    for (read, built) in read.chains().zip(built.chains()) {
        for (read, built) in read.rules().iter().zip(built.rules()) {
            assert_eq!(read, built, "{how}: `{read}` should be `{built}`");
        }
    }
    for (read, built) in read.sets().zip(built.sets()) {
        assert!(read == built, "{how}: {read} should be {built}");
    }
    assert!(read == built, "{how}: {read} should be {built}");
}

/// Holds `built` to what `nft` makes of `text`: over netlink, as printed, and as read back.
#[track_caller]
pub fn assert_means(kernel: &mut Connection, built: &Table, text: &str) {
    nft(text);
    assert_same(&read(kernel, built), built, "written by nft");
    let expected = take_listing();

    kernel
        .reconcile(built)
        .unwrap_or_else(|error| panic!("{error}"));
    assert_same(&read(kernel, built), built, "written by us");
    assert_lists_as(&expected, "over netlink");

    nft(&format!("{built:#}"));
    assert_lists_as(&expected, "as a printed table");
}

/// Sends one datagram over loopback to a socket on `port`, and says whether it arrived.
pub fn send_udp(port: u16) -> bool {
    let socket = std::net::UdpSocket::bind(("127.0.0.1", port)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.send_to(b"x", ("127.0.0.1", port)).is_ok() && socket.recv(&mut [0]).is_ok()
}
