use std::sync::atomic::{AtomicBool, Ordering};

use nftsvc::{Dataplane, ErrorKind, ProblemKind, Report, Service};
use nftwire::{Connection, Family, Table, Transaction};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use testkit::inject::{Answer, Call, intercept};
use testkit::nft;

use crate::fixtures::*;

/// Whether the descriptor is readable, or becomes so within a second.
fn wakes(dataplane: &Dataplane) -> bool {
    is_readable_within(dataplane, 1)
}

fn is_readable_within(dataplane: &Dataplane, tv_sec: i64) -> bool {
    let descriptor = dataplane.descriptor().unwrap();
    let patience = Timespec { tv_sec, tv_nsec: 0 };
    poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        Some(&patience),
    )
    .unwrap()
        == 1
}

fn is_readable(dataplane: &Dataplane) -> bool {
    is_readable_within(dataplane, 0)
}

/// Whether a loop that polls and repairs would sleep, and write nothing. A tick may fall anywhere.
fn rests(dataplane: &mut Dataplane) -> bool {
    (0..5).any(|_| {
        assert!(dataplane.repair().unwrap().is_none());
        !is_readable(dataplane)
    })
}

const EDITS: [&str; 15] = [
    "flush ruleset",
    "delete table ip6 nftsvc",
    "flush table ip nftsvc",
    "delete table ip nftsvc\nadd table ip nftsvc",
    "add table ip nftsvc { flags dormant; }",
    "add chain ip nftsvc filter-input { policy drop; }",
    "insert rule ip nftsvc services accept",
    "add chain ip nftsvc stray\nadd set ip nftsvc stray { type ipv4_addr; }",
    "flush set ip nftsvc frontends",
    "flush set ip nftsvc firewall\nflush set ip nftsvc external",
    "flush map ip nftsvc dispatch\nflush map ip nftsvc state",
    "delete element ip nftsvc backends { 10.96.0.1 . tcp . 80 . 2 }",
    "delete element ip nftsvc cluster-ips { 10.96.0.1 }\nadd element ip nftsvc cluster-ips { 10.96.9.9 }",
    "add element ip nftsvc frontends { 10.96.9.9 . tcp . 80 }",
    "add element ip nftsvc allow-udp-24 { 192.0.2.7 . 53 . 9.9.9.0 }",
];

#[test]
fn every_edit_is_noticed_and_undone() {
    for edit in EDITS {
        let mut dataplane = running(everything());
        let before = listing();
        nft(edit);
        assert!(dataplane.repair().unwrap().unwrap().repaired(), "{edit}");
        assert_eq!(listing(), before, "{edit}");
        assert!(rests(&mut dataplane), "{edit}");
    }
}

#[test]
fn the_descriptor_keeps_waking_whichever_call_answers_it() {
    let mut dataplane = running([plain(1, [1])]);
    for pod in 2..4 {
        assert!(wakes(&dataplane) && rests(&mut dataplane) && wakes(&dataplane));
        dataplane.upsert(plain(1, [pod]));
        drop(commit(&mut dataplane));
    }
    nft("flush ruleset");
    assert!(wakes(&dataplane) && dataplane.repair().unwrap().unwrap().repaired());
}

#[test]
fn without_a_descriptor_an_edit_is_found_too() {
    drop(running([]));
    let mut dataplane = Dataplane::options()
        .self_repair(false)
        .open(config())
        .unwrap();
    dataplane.replace_all(everything());
    drop(commit(&mut dataplane));
    assert!(dataplane.descriptor().is_none() && dataplane.repair().unwrap().is_none());
    let before = listing();
    nft("flush set ip nftsvc firewall");
    assert!(dataplane.repair().unwrap().unwrap().repaired());
    assert_eq!(listing(), before);
}

#[test]
fn our_own_commits_and_other_tables_cause_no_repair() {
    let mut dataplane = running(everything());
    for count in [1, 2000] {
        (100..100 + count).for_each(|number| dataplane.upsert(plain(number, [1, count])));
        assert!(!commit(&mut dataplane).was_full());
        assert!(rests(&mut dataplane));
    }
    nft("table ip other { chain a {}; }\nadd table inet nftsvc");
    assert!(dataplane.repair().unwrap().is_none());
    nft("delete table ip other");
    dataplane.remove("svc-1");
    assert!(!commit(&mut dataplane).was_full());
}

#[test]
fn a_saved_ruleset_that_is_loaded_again_brings_no_service_back() {
    let mut dataplane = running([plain(1, [1]), plain(2, [1])]);
    let saved = nft("list ruleset");
    dataplane.replace_all([Service::new("z-heir").port(port(1, [2]))]);
    drop(commit(&mut dataplane));
    nft("flush ruleset");
    nft(&saved);
    assert!(dataplane.repair().unwrap().unwrap().repaired());
    assert_eq!(owners(&open()), ["z-heir"]);
}

#[test]
fn a_check_leaves_a_repair_due() {
    let mut dataplane = running([plain(1, [1])]);
    nft("flush ruleset");
    drop(dataplane.check().unwrap());
    assert!(dataplane.repair().unwrap().is_some());
    assert_eq!(owners(&open()), ["svc-1"]);
}

#[test]
fn writers_that_share_a_table_are_no_competitors() {
    testkit::isolate();
    let mut writers = [open(), open()];
    for number in 1..10 {
        let writer = &mut writers[number as usize % 2];
        writer.upsert(plain(number, [1]));
        assert!(!commit(writer).repaired());
    }
    assert_eq!(open().routes().count(), 9);
}

#[test]
fn nothing_is_repaired_before_the_first_commit() {
    drop(running(everything()));
    let mut loading = open();
    nft("flush ruleset");
    assert!(loading.repair().unwrap().is_none());
    assert_eq!(nft("list tables"), "");
}

#[test]
fn adopted_services_come_back_after_a_flush() {
    drop(running(everything()));
    let before = listing();
    let mut dataplane = open();
    drop(commit(&mut dataplane));
    nft("flush ruleset");
    drop(dataplane.repair().unwrap());
    assert_eq!(listing(), before);
}

#[test]
fn a_damaged_guard_of_an_adopted_service_is_closed_and_not_opened() {
    drop(running([guarded(1, &["10.1.0.0/16"])]));
    let before = listing();
    nft("flush set ip nftsvc firewall");
    drop(commit(&mut open()));
    assert_eq!(listing(), before);
}

#[test]
fn writers_of_different_services_all_succeed() {
    drop(running([]));
    std::thread::scope(|scope| {
        for writer in 1..3 {
            scope.spawn(move || {
                let mut dataplane = open();
                for number in writer * 100..writer * 100 + 30 {
                    dataplane
                        .upsert(plain(number, 1..4).affinity(std::time::Duration::from_secs(9)));
                    let done = (0..1000).any(|_| match dataplane.commit() {
                        Ok(_) => true,
                        Err(error) if error.kind() == ErrorKind::CompetingWriter => false,
                        Err(error) => panic!("{error}"),
                    });
                    assert!(done);
                }
            });
        }
    });
    let mut dataplane = open();
    assert_eq!(
        dataplane
            .routes()
            .filter(|route| route.affinity().is_some())
            .count(),
        60
    );
    let text = nft("list ruleset");
    let ids = text
        .split("offset ")
        .skip(1)
        .filter_map(|rest| rest.split(' ').next());
    assert_eq!(ids.collect::<std::collections::BTreeSet<_>>().len(), 180);
    assert_converged(&mut dataplane);
}

#[test]
fn a_writer_that_keeps_competing_is_reported() {
    let mut dataplane = running([plain(1, [1])]);
    let mut problems = Vec::new();
    for _ in 0..3 {
        nft("flush set ip nftsvc frontends");
        problems.extend(dataplane.repair().unwrap().unwrap().problems().to_vec());
    }
    let [problem] = &problems[..] else {
        panic!("{problems:?}")
    };
    assert_eq!(problem.kind(), ProblemKind::CompetingWriter);
    assert!(problem.cause().contains("nft monitor"), "{problem}");
}

#[test]
fn a_commit_that_loses_every_race_fails_and_the_next_converges() {
    let mut dataplane = running([plain(1, [1])]);
    dataplane.upsert(plain(2, [1]));
    let mut strays = 0;
    let error = dataplane.commit_with(|_| {
        strays += 1;
        nft(&format!("add chain ip nftsvc stray-{strays}"));
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::CompetingWriter);
    assert_eq!(owners(&open()), ["svc-1"]);
    drop(dataplane.commit().unwrap());
    assert_eq!(owners(&open()), ["svc-1", "svc-2"]);
    assert!(!nft("list ruleset").contains("stray"));
}

#[test]
fn a_busy_writer_of_another_table_does_not_starve_us() {
    drop(running([]));
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut connection = Connection::open().unwrap();
            let mut churn = Transaction::new();
            churn.reconcile(None, &Table::new(Family::Ip, "other"));
            churn.delete_table(Family::Ip, "other");
            for _ in (0..100_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                connection.commit(&churn).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let result = Dataplane::open(config()).and_then(|mut dataplane| {
            dataplane.replace_all((1..2000).map(|number| plain(number, 1..6)));
            drop(dataplane.commit()?);
            (1..200).try_for_each(|number| {
                dataplane.remove(&format!("svc-{number}"));
                dataplane.commit().map(drop)
            })
        });
        done.store(true, Ordering::Relaxed);
        result.unwrap();
    });
    assert_eq!(open().routes().count(), 1800);
}

/// Makes a full commit, and has a flush follow it before the call
/// returns. `follow_up` answers the transaction that is to undo the flush.
fn commit_and_be_flushed(dataplane: &mut Dataplane, follow_up: Answer) -> Report {
    (100..200).for_each(|number| dataplane.upsert(plain(number, [1])));
    let (mut kernel, mut transactions) = (Connection::open().unwrap(), 0);
    let before = kernel.generation().unwrap();
    let answer = |call: Call| {
        if kernel.generation().unwrap() == before.next() {
            nft("delete table ip6 nftsvc");
        }
        let mut is_transaction = false;
        if call.sends() {
            call.rewrite(|messages| is_transaction = messages.len() > 2);
        }
        transactions += usize::from(is_transaction);
        match is_transaction && transactions > 1 {
            true => follow_up,
            false => Answer::Proceed,
        }
    };
    intercept(|| dataplane.audit().unwrap(), answer)
}

#[test]
fn a_follow_up_that_fails_is_reported_and_wakes_the_poll() {
    let mut dataplane = running([]);
    let report = commit_and_be_flushed(&mut dataplane, Answer::Fail(libc::EPERM));
    assert_eq!(nft("list tables"), "table ip nftsvc\n");
    assert!(is_readable(&dataplane));
    let kinds: Vec<_> = report.problems().iter().map(|it| it.kind()).collect();
    assert_eq!(kinds, [ProblemKind::RepairDue]);

    assert!(dataplane.repair().unwrap().unwrap().repaired());
    assert_eq!(nft("list tables"), "table ip nftsvc\ntable ip6 nftsvc\n");
    assert!(rests(&mut dataplane));
}

#[test]
fn a_follow_up_keeps_the_problems_that_are_told_only_once() {
    let external = nftsvc::Frontend::external_ip(vip(2));
    drop(running([
        Service::new("adopted").port(port(1, [1]).frontend(external))
    ]));
    let mut dataplane = open();
    drop(commit(&mut dataplane));
    dataplane.upsert(plain(2, [1]));
    let report = commit_and_be_flushed(&mut dataplane, Answer::Proceed);
    assert!(report.was_full() && report.repaired());
    let problems = report.problems().iter().map(|it| (it.kind(), it.service()));
    assert_eq!(
        Vec::from_iter(problems),
        [(ProblemKind::Conflict, Some("adopted"))]
    );
}

#[test]
fn a_check_that_finds_an_edit_wakes_the_poll() {
    let mut dataplane = running([plain(1, [1])]);
    nft("flush ruleset");
    drop(dataplane.check().unwrap());
    assert!(is_readable(&dataplane));
}

#[test]
fn damage_that_was_found_stands_until_a_commit_has_mended_it() {
    drop(running([plain(1, [1])]));
    nft("flush chain ip nftsvc services");
    let mut dataplane = open();
    nft("flush chain ip nftsvc guard");
    assert!(dataplane.repair().unwrap().is_none());
    dataplane
        .set_config(config().count_connections(true))
        .unwrap();
    drop(dataplane.check().unwrap());
    let kinds: Vec<_> = dataplane.problems().map(|it| it.kind()).collect();
    assert_eq!(kinds, [ProblemKind::DamagedTable]);
    drop(commit(&mut dataplane));
    assert_eq!(dataplane.problems().count(), 0);
}

#[test]
fn a_check_that_the_kernel_refuses_makes_no_repair_due() {
    let mut dataplane = running([]);
    dataplane.upsert(plain(1, [1]));
    // The kernel finds no set of that name.
    let refusal = testkit::inject::lacking(libc::NFPROTO_IPV4, "frontends", || dataplane.check());
    assert!(refusal.unwrap_err().operation().is_some());
    assert!(rests(&mut dataplane));
}

#[test]
fn an_adopted_service_loses_the_endpoint_whose_affinity_rules_were_deleted() {
    let hour = std::time::Duration::from_secs(3600);
    drop(running([plain(1, 1..4).affinity(hour)]));
    let saved = nft("list ruleset");
    let kept: Vec<_> = saved
        .lines()
        .filter(|it| !it.contains("offset 3 map @seats"))
        .collect();
    nft("flush ruleset");
    nft(&kept.join("\n"));
    let mut dataplane = open();
    drop(commit(&mut dataplane));
    assert_converged(&mut dataplane);
    let endpoints = open().routes().next().unwrap().endpoints();
    assert_eq!(
        endpoints,
        Vec::from_iter(pods(1..3).iter().map(|it| it.address()))
    );
}
