//! Beside programs that use nftables too, and beside other writers of our table.

use std::net::Ipv4Addr;
use std::time::Duration;

use nftsvc::{Dataplane, Report, Service, Statistics};
use nftwire::{Connection, Family, Transaction};
use testkit::inject::{Answer, Call, intercept};
use testkit::nft;

use crate::fixtures::*;

/// Too many to be compared at once.
fn many() -> impl Iterator<Item = Service> {
    (1..1500).map(|number| plain(number, 1..6))
}

fn commit_elsewhere(connection: &mut Connection) {
    let mut transaction = Transaction::new();
    transaction.destroy_table(Family::Ip, "other");
    connection.commit(&transaction).unwrap();
}

/// Runs `work` while a neighbour commits before each of its requests, and counts those.
/// `before_batch` is told of each transaction, and whether that names a generation.
fn crowded<T: Send>(
    work: impl FnOnce() -> T + Send,
    mut before_batch: impl FnMut(bool),
) -> (T, usize) {
    let (mut neighbour, mut sends) = (Connection::open().unwrap(), 0);
    let result = intercept(work, |call: Call| {
        if call.sends() {
            let mut begins = None;
            call.rewrite(|messages| {
                let kind = u16::from_ne_bytes([messages[0][4], messages[0][5]]);
                begins = (i32::from(kind) == libc::NFNL_MSG_BATCH_BEGIN).then(|| messages[0].len());
            });
            // Deleting a table waits for the kernel's clean-up, so long reads get only some.
            if sends < 60 || sends % 16 == 0 || begins.is_some() {
                commit_elsewhere(&mut neighbour);
            }
            begins.inspect(|&length| before_batch(length > 20));
            sends += 1;
        }
        Answer::Proceed
    });
    (result, sends)
}

fn start(services: impl Iterator<Item = Service>) -> (Dataplane, Report) {
    let mut dataplane = open();
    dataplane.replace_all(services);
    let report = commit(&mut dataplane);
    (dataplane, report)
}

fn endpoints_of(id: &str) -> Vec<std::net::SocketAddr> {
    let found = open();
    let mut routes = found.routes();
    routes.find(|it| it.service() == id).unwrap().endpoints()
}

#[test]
fn no_socket_ever_joins_a_group() {
    testkit::isolate();
    let work = || {
        let (mut dataplane, _) = start(everything().into_iter());
        commit_elsewhere(&mut Connection::open().unwrap());
        assert!(dataplane.repair().unwrap().is_none());
        drop(dataplane.audit().unwrap());
        let connection = &mut Connection::open().unwrap();
        Statistics::read(connection, &config()).unwrap();
        drop(nftsvc::explain::Explainer::read(connection, &config()).unwrap());
    };
    let has_listener = || {
        let sockets = std::fs::read_to_string("/proc/thread-self/net/netlink").unwrap();
        let mut rows = sockets
            .lines()
            .map(|it| Vec::from_iter(it.split_whitespace()));
        rows.any(|row| row[1] == "12" && row[3] != "00000000")
    };
    intercept(work, |_| {
        assert!(!has_listener());
        Answer::Proceed
    });
    let _control = Connection::open().unwrap().monitor().unwrap();
    assert!(has_listener());
}

#[test]
fn a_neighbour_that_wins_every_race_stops_no_start_or_restart() {
    for count in [10, usize::MAX] {
        testkit::isolate();
        let services = || many().take(count);
        let ((_, first), _) = crowded(|| start(services()), |_| ());
        assert_eq!(first.changes().len(), services().count());
        let ((_, second), _) = crowded(|| start(services()), |_| ());
        assert!(second.transaction().is_empty());
        let ((mut dataplane, third), _) = crowded(|| start(services().skip(1)), |_| ());
        assert_eq!(third.changes().len(), 1);
        assert_converged(&mut dataplane);
    }
}

#[test]
fn a_change_beside_a_busy_neighbour_reads_no_service() {
    for shares in [false, true] {
        let mut dataplane = running(many());
        if shares {
            dataplane = open();
            drop(commit(&mut dataplane));
        }
        // A tick that falls into a change adds its look.
        let sends = (10..15).map(|pod| {
            dataplane.upsert(plain(1, [pod]));
            let (report, sends) = crowded(|| commit(&mut dataplane), |_| ());
            assert!(!report.was_full());
            sends
        });
        let least = sends.min().unwrap();
        assert!(least <= 13, "{least}");
        assert_converged(&mut dataplane);
    }
}

#[test]
fn a_writer_that_slips_in_before_an_unguarded_commit_is_not_overwritten() {
    // With no stamp in the table at first, and with one.
    for has_stamp in [false, true] {
        drop(running(many()));
        let [mut ours, mut theirs] = [open(), open()];
        ours.upsert(plain(1, 1..6 + u32::from(has_stamp)));
        drop(commit(&mut ours));
        // Each replaces another slot, so nothing but the stamp keeps the two from mixing.
        ours.upsert(plain(2, [1, 2, 3, 4, 50]));
        theirs.upsert(plain(2, [60, 2, 3, 4, 5]));
        let mut slipped = false;
        let slip_in = |is_guarded: bool| {
            if !is_guarded && !std::mem::replace(&mut slipped, true) {
                drop(commit(&mut theirs));
            }
        };
        let (report, _) = crowded(|| commit(&mut ours), slip_in);
        assert!(slipped && report.was_full());
        let wanted = pods([1, 2, 3, 4, 50]);
        assert_eq!(
            endpoints_of("svc-2"),
            Vec::from_iter(wanted.iter().map(|it| it.address()))
        );
    }
}

#[test]
fn two_owners_that_start_together_do_not_mix_their_tables() {
    for count in [10, usize::MAX] {
        drop(running(many().take(count)));
        let [mut first, mut second] = [open(), open()];
        let with = |service| many().take(count).skip(1).chain([service]);
        first.replace_all(with(plain(1, [60, 2, 3, 4, 5])));
        second.replace_all(with(plain(1, [1, 2, 3, 4, 50])));
        drop((commit(&mut first), commit(&mut second)));
        assert_converged(&mut second);
    }
}

#[test]
fn in_a_large_table_all_but_edits_in_place_are_found_by_one_call() {
    let mut dataplane = running(many());
    let saved = nft("list ruleset");
    for edit in [
        "flush table ip nftsvc",
        "flush chain ip nftsvc services",
        "add chain ip nftsvc stray",
        "add table ip6 nftsvc { flags dormant; }",
        "delete element ip nftsvc cluster-ips { 10.96.0.77 }",
        "add element ip nftsvc cluster-ips { 10.96.99.77 }",
        &format!(
            "flush ruleset\n{}",
            saved.replacen("svc-77\"", "svc-0\"", 1)
        ),
    ] {
        nft(edit);
        let report = dataplane.repair().unwrap();
        assert!(report.is_some_and(|it| it.repaired()), "{edit:.50}");
    }
}

#[test]
fn an_edit_in_place_is_found_by_repairs_and_by_commits_beside_a_busy_neighbour() {
    let mut dataplane = running(many());
    let mut neighbour = Connection::open().unwrap();
    for only_commits in [false, true] {
        let stray = Ipv4Addr::new(10, 96, 99, 77);
        nft(&format!(
            "delete element ip nftsvc cluster-ips {{ {} }}\nadd element ip nftsvc cluster-ips {{ {stray} }}",
            vip(77)
        ));
        let found = (10..300).any(|pod| {
            std::thread::sleep(Duration::from_millis(100));
            commit_elsewhere(&mut neighbour);
            if only_commits {
                dataplane.upsert(plain(1, [pod]));
                return commit(&mut dataplane).repaired();
            }
            dataplane.repair().unwrap().is_some()
        });
        assert!(found);
        assert_converged(&mut dataplane);
    }
}

#[test]
fn no_change_of_ours_looks_like_an_edit_afterwards() {
    let mut dataplane = running([]);
    let mut neighbour = Connection::open().unwrap();
    let mut changed = |dataplane: &mut Dataplane| {
        drop(dataplane.commit().unwrap());
        commit_elsewhere(&mut neighbour);
        assert!(dataplane.repair().unwrap().is_none());
    };
    let lease = Duration::from_secs(60);
    let other = config().count_connections(true).lease(lease);
    for config in [config(), other.masquerade(nftsvc::Masquerade::Sets)] {
        dataplane.set_config(config).unwrap();
        changed(&mut dataplane);
        for service in everything() {
            dataplane.upsert(service);
            changed(&mut dataplane);
        }
        for services in [many().collect(), Vec::new()] {
            dataplane.renew_lease().unwrap();
            dataplane.replace_all(services);
            changed(&mut dataplane);
        }
    }
}
