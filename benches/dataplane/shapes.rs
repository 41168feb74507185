//! Changes in clusters whose Services all have an awkward shape.

use std::cell::LazyCell;

use nftsvc::{Dataplane, Protocol, Service};
use testkit::Namespace;

use crate::cluster::{self, Cluster, Kind, PORT};
use crate::record::{Recorder, Sample, timed};

/// Pod numbers from here on belong to no Service of the cluster.
const SPARE_PODS: u32 = 6_000_000;

pub fn measure(recorder: &mut Recorder) {
    let wide = [(100, 10), (100_000, 10), (100, 50), (100_000, 50)].map(|it| (it, Kind::Plain));
    let sticky = [(100, 5), (10_000, 5), (1, 5_000)].map(|it| (it, Kind::Affinity));
    let long = [(1, 50), (1, 5_000), (1, 50_000)].map(|it| (it, Kind::Plain));
    for ((services, endpoints), kind) in wide.into_iter().chain(sticky).chain(long) {
        let cluster = Cluster {
            services,
            endpoints,
            kind,
        };
        let mut dataplane = LazyCell::new(|| {
            let open = || Dataplane::open(cluster::config()).unwrap();
            let mut dataplane = Namespace::create().run(open);
            commit(&mut dataplane, |it| it.replace_all(cluster.all()));
            dataplane
        });
        let first = |pods: &[u32]| cluster::service(0, kind, pods.iter().copied());
        let other = |kind, pods| cluster::service(services, kind, SPARE_PODS..SPARE_PODS + pods);
        let gone = || Service::new(cluster::id(services));
        let pods = Vec::from_iter(cluster.pods(0));
        let more = [&pods[..], &[SPARE_PODS]].concat();
        for (name, before, after) in [
            ("AddService", gone(), other(kind, endpoints.min(50))),
            ("AddServiceWithoutAffinity", gone(), other(Kind::Plain, 10)),
            ("EightToNine", other(Kind::Plain, 8), other(Kind::Plain, 9)),
            ("ReplaceEndpoint", first(&pods), first(&more[1..])),
            ("AddEndpoint", first(&pods), first(&more)),
        ] {
            recorder.measure(&format!("shape/{name}"), &cluster.name(), || {
                let [before, after] = [&before, &after].map(Service::clone);
                commit(&mut dataplane, |it| it.upsert(before));
                commit(&mut dataplane, |it| it.upsert(after))
            });
        }

        let (id, mut turn) = (cluster::id(0), 0);
        for (name, is_addition) in [("UpsertOne", true), ("RemoveOne", false)] {
            recorder.measure(&format!("shape/{name}"), &cluster.name(), || {
                turn += 1;
                let endpoint = cluster::endpoint(kind, turn % endpoints);
                let address = endpoint.address();
                let dataplane = &mut *dataplane;
                dataplane
                    .upsert_endpoint(&id, Protocol::Tcp, PORT, endpoint.clone())
                    .unwrap();
                commit(dataplane, |_| ());
                let removal = commit(dataplane, |it| {
                    it.remove_endpoint(&id, Protocol::Tcp, PORT, address)
                        .unwrap()
                });
                let addition = commit(dataplane, |it| {
                    it.upsert_endpoint(&id, Protocol::Tcp, PORT, endpoint)
                        .unwrap()
                });
                if is_addition { addition } else { removal }
            });
        }
    }
}

fn commit(dataplane: &mut Dataplane, change: impl FnOnce(&mut Dataplane)) -> Sample {
    let (report, took) = timed(|| {
        change(dataplane);
        dataplane.commit().unwrap()
    });
    assert!(report.problems().is_empty());
    (took, None)
}
