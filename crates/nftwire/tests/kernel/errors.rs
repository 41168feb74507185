//! What each failure is called, and that it changes nothing.

use std::os::unix::fs::MetadataExt;

use nftwire::ErrorKind::{self, *};
use nftwire::prelude::*;
use nftwire::{ChainId, CtPhase, Flowtable, Object, RawExpression, RuleHandle, SetId};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::support::*;

fn ports(name: &str, numbers: impl IntoIterator<Item = u16>) -> Set<u16> {
    let mut set = Set::new(name, tcp::DPORT);
    set.extend(numbers);
    set
}

fn started() -> (Connection, Table) {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let two = table.add_set(ports("two", [1]).size(2));
    let ranges = table.add_set(ports("ranges", []).intervals());
    table[&ranges].insert_range(10..=20);
    let (input, leaf) = (
        table.add_chain(Chain::filter("in", Hook::Input, 0)),
        table.add_chain(Chain::new("leaf")),
    );
    table[&input].push(Rule::new().when(tcp::DPORT.in_set(&two)).jump(&leaf));
    kernel.reconcile(&table).unwrap();
    (kernel, table)
}

#[test]
#[rustfmt::skip]
fn each_failure_names_its_operation_and_cause() {
    let (mut kernel, table) = started();
    let mut fails = |kind: ErrorKind, text: &str, queue: &dyn Fn(&mut Transaction)| {
        let mut transaction = Transaction::new();
        transaction.add_chain(&table, &Chain::new("witness"));
        queue(&mut transaction);
        for error in [kernel.check(&transaction).unwrap_err(), kernel.commit(&transaction).unwrap_err()] {
            assert!(error.kind() == kind && error.to_string().contains(text), "{text}: {:?}: {error}", error.kind());
            assert!(error.operation() >= Some(1) || error.to_string().starts_with("cannot commit"), "{error}");
        }
        assert!(read(&mut kernel, &table) == table);
    };
    let (t, rule) = (&table, Rule::new);
    fails(NotFound, "cannot delete table ip6 t: the table does not exist", &|x| x.delete_table(Family::Ip6, "t"));
    fails(NotFound, "cannot add rule ip t nope drop: the chain does not exist", &|x| x.add_rule(t, "nope", rule().drop()));
    fails(NotFound, "no rule has that handle", &|x| x.delete_rule(t, "in", RuleHandle::new(99).unwrap()));
    fails(NotFound, "cannot delete element ip t two: 7 is not in the set", &|x| x.delete_elements(t, &ports("two", [1, 7])));
    fails(NotFound, "cannot add element ip t nope: the set does not exist", &|x| x.add_elements(t, &ports("nope", [1])));
    fails(NotFound, "cannot delete element ip t nope: the set does not exist", &|x| x.delete_elements(t, &ports("nope", [1])));
    fails(Full, "the set is full at 6", &|x| x.add_elements(t, &ports("two", [5, 6])));
    fails(Exists, "15 overlaps an element", &|x| x.add_elements(t, &ports("ranges", [15]).intervals()));
    fails(Busy, "cannot delete set ip t two: a rule or an element still uses it", &|x| x.delete_set(t, "two"));
    fails(Busy, "cannot delete chain ip t leaf: a rule", &|x| x.delete_chain(t, "leaf"));
    fails(Invalid, "the ip family has no egress hook", &|x| x.add_chain(t, &Chain::filter("c", Hook::Egress, 0)));
    fails(Unsupported, "cannot have this hook", &|x| x.add_chain(t, &Chain::nat("c", Hook::Forward, 0)));
    fails(Invalid, "1 to 255 bytes", &|x| x.add_chain(t, &Chain::new("c".repeat(256))));
    fails(Invalid, "no NUL", &|x| x.delete_chain(t, "leaf\0tail"));
    fails(Invalid, "cannot hold a `%`", &|x| x.add_set(t, &ports("s%d", [])));
    fails(Invalid, "at 1-2, a range needs a set with intervals", &|x| {
        let mut set = ports("two", []);
        set.insert_range(1..=2);
        x.add_elements(t, &set);
    });
    fails(Invalid, "the key is no ipv4_addr . ipv6_addr: an address has the wrong IP version", &|x| {
        let mut set = Set::new("pairs", (IpVersion::V4.saddr(), IpVersion::V6.daddr()));
        set.insert((any("::1"), any("10.0.0.1")));
        x.add_set(t, &set);
    });

    let helper = |name, family| Object::ct_helper("h", name, Proto::TCP, family);
    let timeout = |phase, time| Object::ct_timeout("p", Proto::TCP, Family::Ip, [(phase, time)]);
    for (kind, text, bad) in [
        (Unsupported, "cannot add ct helper ip t h: the kernel has no helper of this name", helper("gopher", Family::Ip)),
        (Invalid, "a helper's name must have 1 to 15 bytes", helper("sixteen-letters!", Family::Ip)),
        (Invalid, "must be ip, ip6 or inet, and not arp", helper("ftp", Family::Arp)),
        (Invalid, "cannot add ct timeout ip t p: tcp has no phase Replied", timeout(CtPhase::Replied, SECOND)),
        (Invalid, "the timeout of close must be", timeout(CtPhase::Close, SECOND / 2)),
        (Invalid, "a flowtable cannot have a comment", Object::flowtable("f", Flowtable::new(["lo"])).comment("c")),
    ] {
        fails(kind, text, &|x| x.add_object(t, &bad));
    }

    let (first, last) = (9, 1);
    for (kind, text, bad) in [
        (NotFound, "a set that it uses does not exist", rule().when(tcp::DPORT.in_set(&SetId::new("nope")))),
        (NotFound, "the chain that it leads to does not exist", rule().goto(&ChainId::new("nope"))),
        (Unsupported, "cannot lead to a base chain", rule().jump(&ChainId::new("in"))),
        (Unsupported, "the kernel lacks the `teleport` expression", rule().raw(RawExpression::new("teleport"))),
        (Unsupported, "type of chain", rule().masquerade()),
        (Loop, "in a circle", rule().jump(&ChainId::new("leaf"))),
        (Invalid, "wrong IP version", rule().when(ip::SADDR.eq(net("fd00::/8")))),
        (Invalid, "wrong IP version", rule().when(IpVersion::V4.saddr().and(any("ffff::")).eq(any("10.0.0.0")))),
        (Invalid, "another IP version", rule().when(ip6::HOPLIMIT.eq(1))),
        (Invalid, "another IP version", rule().dnat(any("::1"))),
        (Invalid, "two protocols", rule().when(tcp::DPORT.eq(1)).when(udp::DPORT.eq(1))),
        (Invalid, "too long", rule().when(meta::IIFNAME.eq("sixteen-letters!"))),
        (Invalid, "is no dscp of 6 bits", rule().when(ip::DSCP.eq(64))),
        (Invalid, "ends before it starts", rule().when(tcp::DPORT.eq(first..=last))),
        (Invalid, "a modulus cannot be 0", rule().when(numgen::random(0).eq(0))),
        (Invalid, "`tcp flags` can be set only to a constant", rule().set(tcp::FLAGS, tcp::DPORT.map_of(tcp::FLAGS, [(1, TcpFlags::ACK)]))),
        (Invalid, "its `queue` has a number or a range that does not exist", rule().queue_with(first..=last, Default::default())),
        (Invalid, "its `exthdr` has a number", rule().when(sctp::chunk_flags(99).eq(1))),
        (Invalid, "`rt mtu` cannot be set", rule().set(rt::MTU, 1)),
        (Invalid, "`ip ttl` is no raw payload", rule().overwrite(ip::TTL, 1)),
        (Invalid, "`tproxy` takes one address", rule().tproxy(1..=2)),
        (Invalid, "takes only ports", rule().nat(nftwire::NatKind::Redirect, v4("10.0.0.1"), NatFlags::default())),
        (Invalid, "`dup` needs a gateway", rule().dup(1)),
        (Invalid, "need an nflog group", rule().log(Log::new().snap_len(9))),
        (Invalid, "messages of its `icmp type` do not have", rule().when(icmp::TYPE.eq(icmp::REDIRECT)).when(icmp::ID.eq(1))),
        (Invalid, "`vlan` is the outer tag", rule().when(vlan::TYPE.eq(ether::VLAN)).when(vlan::ID.eq(1))),
        (Invalid, "the comment has 254 bytes, and there is room for 253", rule().comment("c".repeat(254))),
    ] {
        fails(kind, text, &|x| x.add_rule(t, "leaf", bad.clone()));
    }
}

#[test]
fn devices_by_prefix_work_or_are_named_as_missing() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Netdev, "t"));
    table.add_chain(Chain::filter("in", Hook::Ingress, 0).device("l*"));
    match kernel.reconcile(&table) {
        Ok(_) => assert_eq!(read(&mut kernel, &table), table),
        Err(error) => {
            assert_eq!(error.kind(), Unsupported, "{error}");
            assert!(error.to_string().contains("by a prefix"), "{error}");
        }
    }
}

#[test]
fn a_flood_of_failures_keeps_the_first_and_the_connection() {
    let (mut kernel, table) = started();
    let mut transaction = Transaction::new();
    transaction.add_chain(&table, &Chain::new("witness"));
    (0..100_000).for_each(|number| transaction.delete_chain(&table, format!("c{number}")));
    let error = kernel.commit(&transaction).unwrap_err();
    assert_eq!(
        (error.kind(), error.operation(), error.raw_os_error()),
        (NotFound, Some(1), Some(2))
    );
    assert_eq!(
        error.to_string(),
        "cannot delete chain ip t c0: it does not exist"
    );
    assert!(read(&mut kernel, &table) == table);
}

#[test]
fn a_check_changes_nothing_and_a_stale_generation_is_refused() {
    let (mut kernel, table) = started();
    let (generation, mut transaction) = (kernel.generation().unwrap(), Transaction::new());
    transaction.add_chain(&table, &Chain::new("new"));
    kernel.check(&transaction).unwrap();
    assert!(read(&mut kernel, &table) == table);
    kernel.commit_at(&Transaction::new(), generation).unwrap();

    testkit::nft("add table ip6 elsewhere");
    for stale in [&transaction, &Transaction::new()] {
        assert_eq!(
            kernel.commit_at(stale, generation).unwrap_err().kind(),
            Conflict
        );
    }
    kernel.commit_at(&transaction, generation.next()).unwrap();
    assert!(read(&mut kernel, &table).chain("new").is_some());
}

#[test]
fn an_owned_table_is_safe_from_others() {
    let (mut owner, table) = (connect(), Table::new(Family::Ip, "t").owned());
    let (mut other, mut transaction) = (owner.sibling().unwrap(), Transaction::new());
    owner.reconcile(&table).unwrap();
    transaction.delete_table(Family::Ip, "t");
    assert_eq!(
        other.commit(&transaction).unwrap_err().to_string(),
        "cannot delete table ip t: another process owns the table"
    );
    assert_eq!(owner.reconcile(&table).unwrap(), Default::default());
}

#[test]
fn a_missing_capability_is_named() {
    let (mut kernel, table) = started();
    let elsewhere = testkit::Namespace::create();
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::SYS_ADMIN;
    set_capabilities(None, sets).unwrap();
    assert!(
        Connection::open_in(&elsewhere)
            .unwrap_err()
            .to_string()
            .contains("CAP_SYS_ADMIN")
    );
    kernel.sibling().unwrap().generation().unwrap();

    sets.effective -= CapabilitySet::NET_ADMIN;
    set_capabilities(None, sets).unwrap();
    let errors = [
        kernel.commit(&plan(None, &table)).err(),
        kernel.ruleset().err(),
        kernel.monitor().err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert!(
            error.kind() == PermissionDenied && error.to_string().contains("CAP_NET_ADMIN"),
            "{error}"
        );
    }

    // Without the capability, the send buffer cannot pass the system's limit either.
    let mut large = Transaction::new();
    let comment = "c".repeat(250);
    (0..200_000).for_each(|_| large.add_rule(&table, "in", Rule::new().comment(&comment)));
    let error = kernel.commit(&large).unwrap_err();
    assert!(
        error.kind() == TooLarge && error.to_string().contains("net.core.wmem_max"),
        "{error}"
    );
}

#[test]
fn another_namespace_is_reached_without_staying_there() {
    let (mut home, elsewhere) = (connect(), testkit::Namespace::create());
    let here = || std::fs::metadata("/proc/thread-self/ns/net").unwrap().ino();
    let before = here();
    let away = Connection::open_in(&elsewhere).unwrap();
    away.sibling()
        .unwrap()
        .reconcile(&Table::new(Family::Ip, "far"))
        .unwrap();
    assert_eq!((here(), home.tables().unwrap()), (before, vec![]));
    assert_eq!(
        elsewhere.run(|| testkit::nft("list tables")),
        "table ip far\n"
    );
    assert_eq!(
        Connection::open_in(std::fs::File::open("/dev/null").unwrap())
            .unwrap_err()
            .kind(),
        Invalid
    );
}
