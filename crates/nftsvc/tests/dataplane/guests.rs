//! The embedder's own tables.

use std::net::Ipv4Addr;

use nftsvc::{Dataplane, ErrorKind};
use nftwire::prelude::*;
use testkit::net::{Network, Transport};
use testkit::nft;

use crate::fixtures::*;

/// Drops what these hosts of 203.0.0.0/16 send.
fn policy(hosts: impl IntoIterator<Item = u32>) -> Table {
    let mut table = Table::new(Family::Ip, "bans");
    let banned = table.add_set(Set::new("banned", ip::SADDR));
    for host in hosts {
        table[&banned].insert(Ipv4Addr::from(0xcb00_0000 + host));
    }
    let chain = table.add_chain(Chain::filter("in", Hook::Prerouting, Priority::FILTER));
    table[&chain].push(Rule::new().when(ip::SADDR.in_set(&banned)).counter().drop());
    table
}

fn hosting(table: Table) -> Dataplane {
    let mut dataplane = running([plain(1, [257])]);
    dataplane.upsert_table(table).unwrap();
    drop(commit(&mut dataplane));
    dataplane
}

#[test]
fn a_table_is_committed_with_the_services_and_keeps_its_counters() {
    const CLIENT: u32 = 113 * 256 + 7;
    let mut dataplane = running([]);
    let (network, mut kernel) = (Network::new(), Connection::open().unwrap());
    let reaches = |from| {
        (network
            .open(Transport::Udp, from, "10.96.0.1:53")
            .endpoint())
        .is_some()
    };
    let dns = || {
        let port = nftsvc::Port::udp(53).frontend(nftsvc::Frontend::cluster_ip(vip(1)));
        nftsvc::Service::new("dns").port(port.endpoints(pods([257])))
    };
    let before = kernel.generation().unwrap();
    dataplane.upsert(dns());
    dataplane.upsert_table(policy([CLIENT])).unwrap();
    drop(dataplane.check().unwrap());
    assert!(!commit(&mut dataplane).was_full());
    assert_eq!(kernel.generation().unwrap(), before.next());
    assert_eq!(["203.0.113.7", "203.0.113.8"].map(reaches), [false, true]);

    let counted = nft("list chain ip bans in");
    assert!(!counted.contains("packets 0"), "{counted}");
    let mut restarted = open();
    restarted.upsert_table(policy([CLIENT])).unwrap();
    restarted.replace_all([dns()]);
    assert!(commit(&mut restarted).transaction().is_empty());
    restarted.upsert_table(policy([])).unwrap();
    let report = commit(&mut restarted);
    assert_eq!((report.transaction().len(), report.repaired()), (1, false));
    assert!(reaches("203.0.113.7"));
    assert_eq!(nft("list chain ip bans in"), counted);
}

#[test]
fn a_table_is_repaired_until_it_is_removed() {
    for hosts in [1..3, 1..2000] {
        let mut dataplane = hosting(policy(hosts));
        let before = listing();
        for edit in [
            "flush ruleset",
            "delete table ip bans",
            "flush chain ip bans in",
            "delete element ip bans banned { 203.0.0.1 }",
        ] {
            nft(edit);
            assert!(dataplane.repair().unwrap().unwrap().repaired(), "{edit}");
            assert_eq!(listing(), before, "{edit}");
        }
        nft("add table ip other");
        assert!(dataplane.repair().unwrap().is_none());

        for _ in 0..2 {
            dataplane.remove_table(Family::Ip, "bans").unwrap();
            drop(commit(&mut dataplane));
            assert!(!nft("list tables").contains("bans"));
        }
        nft("add table ip bans");
        assert!(dataplane.repair().unwrap().is_none());
    }
}

#[test]
fn a_refused_table_changes_nothing_and_can_be_replaced() {
    let mut dataplane = hosting(policy([1]));
    let (before, mut broken) = (listing(), policy([1]));
    broken.remove_set("banned");
    dataplane.upsert_table(broken).unwrap();
    dataplane.upsert(plain(2, [1]));
    let error = dataplane.commit().unwrap_err();
    assert_eq!(error.operation().unwrap().table().name(), "bans");
    assert_eq!(listing(), before);

    dataplane.upsert_table(policy([1])).unwrap();
    drop(commit(&mut dataplane));
    assert_eq!(owners(&open()), ["svc-1", "svc-2"]);
}

#[test]
fn our_own_tables_cannot_be_given_or_removed() {
    let mut dataplane = running([]);
    let error = (dataplane.upsert_table(Table::new(Family::Ip6, "nftsvc"))).unwrap_err();
    assert_eq!(
        error.to_string(),
        "invalid table: ip6 nftsvc is the dataplane's own"
    );
    let error = dataplane.remove_table(Family::Ip, "nftsvc").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(commit(&mut dataplane).transaction().is_empty());
}
