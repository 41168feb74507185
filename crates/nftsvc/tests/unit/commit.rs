//! The commit protocol from the inside, on the in-memory ruleset and with a clock that the test moves.
//! It is a module of `src/dataplane`.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use nftwire::memory::Ruleset;
use nftwire::{Connection, ErrorKind as Refused, Family, MapId, SetId, Table, Transaction};

use crate::layout::Depth;
use crate::{Config, Dataplane, Endpoint, ErrorKind, Frontend, Port, ProblemKind, Service};

thread_local! {
    static NOW: Cell<Instant> = Cell::new(Instant::now());
}

fn wait(seconds: u64) {
    NOW.set(NOW.get() + Duration::from_secs(seconds));
}

fn web(pods: &[u8]) -> Service {
    let endpoints = pods
        .iter()
        .map(|&pod| Endpoint::local(([10, 244, 0, pod], 80)));
    let port = Port::tcp(80).frontend(Frontend::cluster_ip([10, 96, 0, 1]));
    Service::new("web")
        .port(port.endpoints(endpoints))
        .affinity(Duration::from_secs(60))
}

fn running() -> (Ruleset, Dataplane) {
    let ruleset = Ruleset::new();
    let options = Dataplane::options().connection(Connection::in_memory(&ruleset));
    let mut dataplane = options.open(Config::new()).unwrap();
    NOW.set(Instant::now());
    dataplane.clock = || NOW.get();
    dataplane.replace_all([web(&[1, 2])]);
    drop(dataplane.commit().unwrap());
    (ruleset, dataplane)
}

fn destroy_table(ruleset: &Ruleset, name: &str) {
    let mut transaction = Transaction::new();
    transaction.destroy_table(Family::Ip, name);
    Connection::in_memory(ruleset).commit(&transaction).unwrap();
}

#[test]
fn a_staged_commit_that_is_dropped_leaves_no_trace() {
    let [(_, mut tried), (_, mut untried)] = [running(), running()];
    let committed = format!("{:?}", tried.compiler.committed.routes);
    tried.upsert(web(&[3, 4, 5]));
    let staged = tried.compiler.stage(None, None).unwrap();
    assert!(!staged.commit.transaction.is_empty());
    drop(staged);
    assert_eq!(format!("{:?}", tried.compiler.committed.routes), committed);

    // Slots, affinity ids and the counts of shared elements would all show in the next one.
    let [tried, untried] = [&mut tried, &mut untried].map(|dataplane| {
        dataplane.upsert(web(&[2, 5]));
        dataplane.commit().unwrap().transaction().to_string()
    });
    assert_eq!(tried, untried);
}

#[test]
fn a_refused_commit_stays_pending_and_the_next_reads_the_tables() {
    let (ruleset, mut dataplane) = running();
    let before = ruleset.tables();
    dataplane.upsert(web(&[3]));
    ruleset.fail_next_commit(Refused::PermissionDenied);
    assert_eq!(
        dataplane.commit().unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
    assert_eq!(
        (ruleset.tables(), dataplane.kernel.depth()),
        (before, Some(Depth::Quick))
    );

    let report = dataplane.commit().unwrap();
    assert_eq!((report.was_full(), report.changes().len()), (true, 1));
    assert_eq!(dataplane.kernel.depth(), None);
}

#[test]
fn a_surprise_is_worth_one_audit_and_no_more() {
    for (surprises, succeeds) in [(1, true), (2, false)] {
        let (ruleset, mut dataplane) = running();
        dataplane.upsert(web(&[3]));
        (0..surprises).for_each(|_| ruleset.fail_next_commit(Refused::NotFound));
        assert_eq!(dataplane.commit().is_ok(), succeeds);
    }
}

#[test]
fn three_repairs_are_a_fight_only_within_a_minute() {
    for (pause, fights) in [(29, [false, false, true, true]), (30, [false; 4])] {
        let (ruleset, mut dataplane) = running();
        let repair = |_| {
            wait(pause);
            destroy_table(&ruleset, "nftsvc");
            let report = dataplane.repair().unwrap().unwrap();
            (report.problems().iter()).any(|it| it.kind() == ProblemKind::CompetingWriter)
        };
        assert_eq!([(); 4].map(repair), fights);
    }
}

fn edit(ruleset: &Ruleset, change: impl FnOnce(&mut Table)) {
    let mut table = ruleset.tables().swap_remove(0);
    change(&mut table);
    Connection::in_memory(ruleset).reconcile(&table).unwrap();
}

#[test]
fn a_round_takes_a_second_for_4000_elements_and_then_ends() {
    let (ruleset, mut dataplane) = running();
    // Each has four elements.
    dataplane.replace_all((0..6000).map(|number| {
        let frontend = Frontend::cluster_ip(Ipv4Addr::from(0x0a60_0000 + number));
        let endpoints = [1, 2].map(|pod| Endpoint::remote(([10, 244, 0, pod], 80)));
        Service::new(number.to_string()).port(Port::tcp(80).frontend(frontend).endpoints(endpoints))
    }));
    drop(dataplane.commit().unwrap());
    destroy_table(&ruleset, "other");
    let mut seconds = 0;
    while dataplane.repair().unwrap().is_none() && !dataplane.round.is_over() {
        wait(1);
        seconds += 1;
    }
    assert_eq!((seconds, dataplane.round.is_over()), (4, true));
}

#[test]
fn where_the_kernel_does_not_count_a_round_finds_a_stray_element() {
    for must_count in [false, true] {
        let (ruleset, mut dataplane) = running();
        let stray = Ipv4Addr::new(10, 96, 9, 9);
        edit(&ruleset, |it| {
            _ = it[&SetId::new("cluster-ips")].insert(stray)
        });
        // As after a comparison of counts that such a kernel has passed.
        dataplane.kernel.poll().unwrap();
        dataplane.kernel.is_in_doubt = false;
        (dataplane.round.must_count, dataplane.round.is_outdated) = (must_count, true);
        assert_eq!(dataplane.repair().unwrap().is_some(), must_count);
    }
}

#[test]
fn half_a_stamp_is_a_stray_element() {
    let (ruleset, mut dataplane) = running();
    let (before, state) = (ruleset.tables(), MapId::<u32, u32>::new("state"));
    edit(&ruleset, |it| _ = it[&state].insert(u32::MAX, 1 << 31));
    assert!(dataplane.repair().unwrap().unwrap().repaired());
    assert_eq!(ruleset.tables(), before);
}

#[test]
fn the_time_of_a_second_datapath_is_in_none_of_the_timings() {
    let (_, mut dataplane) = running();
    dataplane.upsert(web(&[3]));
    let report = dataplane.commit_with(|_| wait(5)).unwrap();
    assert_eq!(report.timings(), crate::Timings::default());
}
