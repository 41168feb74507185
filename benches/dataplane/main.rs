//! The dataplane against the real kernel, with self-repair on. It needs root.
//!
//! `cargo bench -p nftsvc-benches --bench dataplane -- REGEX` runs a part; `memory` and `neighbours` name the last two.

mod changes;
mod cluster;
mod flows;
mod limit;
mod memory;
mod neighbours;
mod record;
mod shapes;

use std::cell::LazyCell;
use std::time::Duration;

use nftsvc::Dataplane;
use nftwire::{Connection, Family, Transaction};
use testkit::Namespace;

use crate::cluster::{Cluster, Kind, config};
use crate::limit::Limit;
use crate::record::{Recorder, timed};

const CLUSTERS: [Cluster; 5] = [
    Cluster::plain(100, 5),
    Cluster::plain(1_000, 5),
    Cluster::plain(10_000, 5),
    Cluster::plain(100_000, 5),
    Cluster::plain(5_000, 50),
];

fn main() {
    testkit::isolate();
    if memory::run_as_child(&CLUSTERS) {
        return;
    }
    let mut recorder = Recorder::new();
    for cluster in CLUSTERS {
        pure(&mut recorder, cluster);
        cold(&mut recorder, cluster);
        adoption(&mut recorder, cluster);
        changes::measure(&mut recorder, cluster);
    }
    for (kind, sizes) in [
        (Kind::SourceRanges, [1_000, 10_000, 100_000]),
        (Kind::Affinity, [300, 3_000, 30_000]),
    ] {
        for services in sizes {
            cold(
                &mut recorder,
                Cluster {
                    services,
                    endpoints: 5,
                    kind,
                },
            );
        }
    }
    shapes::measure(&mut recorder);
    flows::measure(&mut recorder);
    recorder.finish();
    let is_wanted = |part| (std::env::args().skip(1)).all(|it| it == "--bench" || it == part);
    if is_wanted("memory") {
        memory::measure(&CLUSTERS);
    }
    if is_wanted("neighbours") {
        neighbours::measure();
    }
}

fn pure(recorder: &mut Recorder, cluster: Cluster) {
    recorder.measure("compile", &cluster.name(), || {
        let services = cluster.all();
        (
            timed(|| nftsvc::compile(&config(), services).unwrap()).1,
            None,
        )
    });
    let transaction = LazyCell::new(|| {
        let mut transaction = Transaction::new();
        for table in nftsvc::compile(&config(), cluster.all()).unwrap().tables() {
            transaction.reconcile(None, table);
        }
        transaction
    });
    recorder.measure("encode", &cluster.name(), || {
        let transaction = &*transaction;
        (timed(|| transaction.encode().unwrap()).1, None)
    });
}

/// From plain values to the kernel's answer: `replace_all` and `commit`.
fn cold(recorder: &mut Recorder, cluster: Cluster) {
    let limit = Limit::new();
    let mut connection = Connection::open().unwrap();
    let mut cleanup = Transaction::new();
    cleanup.delete_table(Family::Ip, "nftsvc");
    cleanup.delete_table(Family::Ip6, "nftsvc");
    recorder.measure("cold", &cluster.name(), || {
        let (mut dataplane, services) = (Dataplane::open(config()).unwrap(), cluster.all());
        let (report, took) = timed(|| {
            dataplane.replace_all(services);
            dataplane.commit().unwrap()
        });
        drop(dataplane);
        // The kernel frees a table in the background, which must not slow the next sample.
        let let_it_free = || std::thread::sleep(took / 3 + Duration::from_millis(20));
        connection.commit(&cleanup).unwrap();
        let_it_free();
        let kernel = limit.commit(report.transaction());
        limit.commit(&cleanup);
        let_it_free();
        (took, Some(kernel))
    });
}

/// A restart: `open`, `replace_all` and a commit that finds nothing to write.
fn adoption(recorder: &mut Recorder, cluster: Cluster) {
    let restart = |services| {
        let mut dataplane = Dataplane::open(config()).unwrap();
        dataplane.replace_all(services);
        (dataplane.commit().unwrap(), dataplane)
    };
    let namespace = LazyCell::new(|| {
        let namespace = Namespace::create();
        drop(namespace.run(|| restart(cluster.all())));
        namespace
    });
    recorder.measure("adoption", &cluster.name(), || {
        let services = cluster.all();
        let ((report, _), took) = namespace.run(|| timed(|| restart(services)));
        assert!(report.transaction().is_empty());
        (took, None)
    });
}
