//! Handles of new rules, reads that reset, and tables that outlive their owner.

use nftwire::prelude::*;
use nftwire::{ErrorKind, Object, ObjectId, ObjectKind, Position, Quota, memory};

use crate::rules::{always, when};
use crate::support::*;

#[test]
fn a_commit_returns_the_handles_of_its_rules_in_order() {
    for mut connection in [connect(), Connection::in_memory(&memory::Ruleset::new())] {
        // While somebody listens, the kernel packs its answers differently.
        let _monitor = connection.monitor().unwrap();
        let mut table = Table::new(Family::Ip, "t");
        let chain = table.add_chain(Chain::new("c"));
        table[&chain].push(when(tcp::DPORT.eq([1, 5])).jump_inline([always().counter()]));
        table[&chain].extend((0..500).map(|port| when(tcp::DPORT.eq(port))));
        let mut handles = connection.commit_with_handles(&plan(None, &table)).unwrap();

        let mut transaction = Transaction::new();
        transaction.insert_rule(&table, &chain, Position::First, always().drop());
        transaction.delete_rule(&table, &chain, handles.remove(9));
        transaction.replace_rule(&table, &chain, handles[1], always().accept());
        let [first, replacing] = connection.commit_with_handles(&transaction).unwrap()[..] else {
            panic!("two rules are new");
        };
        handles[1] = replacing;
        handles.insert(0, first);
        let found = read(&mut connection, &table);
        assert_eq!(
            Vec::from_iter(found[&chain].rules().iter().filter_map(Rule::handle)),
            handles
        );

        let error = connection.commit_with_handles(&transaction).unwrap_err();
        assert_eq!(
            (error.kind(), error.operation()),
            (ErrorKind::NotFound, Some(1))
        );
        assert_eq!(
            connection.commit_with_handles(&Transaction::new()).unwrap(),
            []
        );
    }
}

/// The value, or `None` on a kernel that lacks the feature and gives this cause.
fn unless_too_old<T>(result: nftwire::Result<T>, cause: &str) -> Option<T> {
    let explain = |error: &nftwire::Error| {
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause),
            "{error}"
        );
        testkit::skip("a part of `state`", &format!("refuses it: {error}"));
    };
    result.inspect_err(explain).ok()
}

#[test]
fn a_reset_returns_each_packet_once() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let counter = table.add_counter("seen");
    let quota = table.add_named(Object::quota("seen", Quota::over(70)));
    let ports = table.add_set(Set::new("ports", udp::DPORT).counters());
    table[&ports].extend([9, 10]);
    let chain = table.add_chain(Chain::filter("in", Hook::Input, 0));
    let other = table.add_chain(Chain::filter("out", Hook::Output, 0));
    table[&chain].extend([
        when(udp::DPORT.in_set(&ports)).count_in(&counter).counter(),
        always().apply(&quota).drop(),
    ]);
    table[&other].push(always().counter());
    let handles = kernel.commit_with_handles(&plan(None, &table)).unwrap();

    // Each datagram has 29 bytes, so the quota lets two pass.
    for arrivals in [&[true, true, false][..], &[true], &[]] {
        assert_eq!(
            Vec::from_iter(arrivals.iter().map(|_| send_udp(9))),
            arrivals
        );
        let sent = arrivals.len() as u64;
        let seen = kernel
            .reset_object(&table, &counter)
            .unwrap()
            .counter()
            .unwrap();
        assert_eq!((seen.packets, seen.bytes), (sent, sent * 29));
        let used = kernel
            .reset_object(&table, &quota)
            .unwrap()
            .get_quota()
            .unwrap()
            .used
            .0;
        assert_eq!(used, (sent * 29).min(70));
        if let Some(rules) = unless_too_old(kernel.reset_rules(&table, &chain), "Linux 6.2") {
            assert_eq!(rules, [(handles[0], seen)]);
        }
        if unless_too_old(kernel.reset_elements(&mut table, &ports), "Linux 6.5").is_some() {
            let count = |port| {
                table[&ports]
                    .element(&port)
                    .unwrap()
                    .counter()
                    .unwrap()
                    .packets
            };
            assert_eq!([9, 10].map(count), [sent, 0]);
        }
    }
    assert_eq!(
        read(&mut kernel, &table)[&other].rules()[0]
            .get_counter()
            .unwrap()
            .packets,
        4
    );

    for mut connection in [kernel, Connection::in_memory(&memory::Ruleset::new())] {
        connection.reconcile(&table).unwrap();
        let error = connection
            .reset_object(&table, ObjectId::new(ObjectKind::QUOTA, "nope"))
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot reset quota ip t nope: it does not exist"
        );
        assert_eq!(
            connection.reset_rules(&table, "nope").unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }
}

#[test]
fn a_persistent_table_outlives_its_owner_and_is_claimed_in_place() {
    let (mut first, mut table) = (connect(), Table::new(Family::Ip, "t").persistent());
    let chain = table.add_chain(Chain::filter("in", Hook::Input, 0));
    table[&chain].push(always().counter());
    if unless_too_old(first.reconcile(&table), "these flags of a table").is_none() {
        return;
    }
    let (mut second, mut changed) = (first.sibling().unwrap(), table.clone());
    changed[&chain].push(always().accept());
    assert_eq!(
        second.reconcile(&changed).unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
    drop(first);
    assert!(send_udp(9));

    assert_eq!(second.reconcile(&changed).unwrap().rules_added(), 1);
    let found = read(&mut second, &table);
    assert!(found == changed, "{found}");
    assert_eq!(found[&chain].rules()[0].get_counter().unwrap().packets, 1);
    let error = second.sibling().unwrap().reconcile(&table).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
}
