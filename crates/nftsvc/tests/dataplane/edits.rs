//! Endpoints that come and go one by one.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use nftsvc::{
    Dataplane, Endpoint, ErrorKind, Frontend, Policy, Port, Protocol, Readiness, Service,
};

use crate::fixtures::{assert_converged, commit, config, plain, pods, running, vip};

#[test]
fn an_edit_sends_only_its_elements() {
    let mut dataplane = running([plain(1, 1..=700)]);
    let mut sent = |edit: &dyn Fn(&mut Dataplane) -> Result<(), nftsvc::Error>| {
        edit(&mut dataplane).unwrap();
        let report = commit(&mut dataplane);
        let text = report.transaction().to_string();
        (
            text.matches("10.96.0.1 . tcp . 80").count(),
            report.changes().len(),
        )
    };
    let [first, new] = [1, 701].map(|it| pods([it]).remove(0));
    let add = |it: &mut Dataplane| it.upsert_endpoint("svc-1", Protocol::Tcp, 80, new.clone());
    let remove =
        |it: &mut Dataplane| it.remove_endpoint("svc-1", Protocol::Tcp, 80, first.address());
    assert_eq!(
        [&add as &dyn Fn(&mut _) -> _, &add, &remove, &remove].map(&mut sent),
        [(1, 1), (0, 0), (3, 1), (0, 0)]
    );
    let error = dataplane
        .upsert_endpoint("svc-1", Protocol::Udp, 80, new)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnknownPort);
}

#[test]
fn any_edits_end_as_one_compile_of_their_result() {
    for seed in 0..8 {
        testkit::isolate();
        let mut random = fastrand::Rng::with_seed(seed);
        let config = config().count_connections(seed % 2 == 1);
        let protocol = [Protocol::Tcp, Protocol::Udp][usize::from(seed % 4 == 3)];
        let v6 = |text: &str| text.parse::<IpAddr>().unwrap();
        let policy = [Policy::Cluster, Policy::Local][usize::from(seed == 6)];
        let frontends = [
            Frontend::cluster_ip(vip(1)),
            Frontend::cluster_ip(v6("fd00:96::1")),
            Frontend::node_port(30080).policy(policy),
        ];
        let service = |listed: &BTreeMap<SocketAddr, Endpoint>| {
            let port = Port::new(protocol, 80).frontends(frontends.clone());
            Service::new("web").port(port.endpoints(listed.values().cloned()))
        };
        let rival =
            Service::new("a").port(Port::new(protocol, 80).frontend(Frontend::node_port(30080)));
        // The first lies at the size at which its maps are replaced.
        let start = pods(1000..1000 + [766, 7, 0][seed as usize % 3]);
        let mut listed = BTreeMap::from_iter(start.into_iter().map(|it| (it.address(), it)));
        let mut dataplane = Dataplane::open(config.clone()).unwrap();
        dataplane.upsert(service(&listed));
        for step in 0..120 {
            for _ in 0..random.u8(1..4) {
                let host = random.u8(1..20);
                let ip = if host > 16 {
                    v6(&format!("fd00:244::{host}"))
                } else {
                    [10, 244, 0, host].into()
                };
                let at = SocketAddr::new(ip, if random.u8(..60) == 0 { 30080 } else { 8080 });
                let endpoint = [Endpoint::remote, Endpoint::local][random.usize(..2)](at);
                let endpoint = match random.u8(..100) {
                    0 => endpoint.weight(2),
                    1 => endpoint.for_zones(["a"]),
                    2..6 => endpoint.draining(),
                    6 => endpoint.readiness(Readiness::Down),
                    7 => endpoint.backup(true),
                    8..50 => endpoint,
                    _ => {
                        // An odd one goes first, so that most edits meet a plain port.
                        let odd = listed
                            .values()
                            .find(|it| it.get_weight() != 1 || it.address().port() != 8080);
                        let at = odd.map_or(at, Endpoint::address);
                        listed.remove(&at);
                        dataplane.remove_endpoint("web", protocol, 80, at).unwrap();
                        continue;
                    }
                };
                listed.insert(at, endpoint.clone());
                dataplane
                    .upsert_endpoint("web", protocol, 80, endpoint)
                    .unwrap();
            }
            let rivals = Vec::from_iter((step % 40 == 30).then(|| rival.clone()));
            dataplane.remove("a");
            rivals.iter().for_each(|it| dataplane.upsert(it));
            if step % 7 == 0 {
                drop(dataplane.check().unwrap());
            }
            drop(dataplane.commit().unwrap());
            let compiled =
                nftsvc::compile(&config, rivals.into_iter().chain([service(&listed)])).unwrap();
            let mut routes = Vec::from_iter(dataplane.routes().cloned());
            routes.sort_by_key(|it| (it.service().to_owned(), it.destination()));
            assert_eq!(routes, compiled.routes(), "seed {seed}, step {step}");
            if step % 20 == 19 {
                assert_converged(&mut dataplane);
            }
        }
    }
}

#[test]
fn an_edit_keeps_an_endpoint_that_is_also_listed_as_down() {
    let [twice, new] = [1, 2].map(|host| SocketAddr::from(([10, 244, 1, host], 80)));
    let port = Port::tcp(80)
        .frontend(Frontend::cluster_ip(vip(1)))
        .endpoints([
            Endpoint::local(twice).readiness(Readiness::Down),
            Endpoint::remote(twice),
        ]);
    let mut dataplane = running([Service::new("web").port(port)]);
    (dataplane.upsert_endpoint("web", Protocol::Tcp, 80, Endpoint::remote(new))).unwrap();
    drop(commit(&mut dataplane));
    assert_eq!(dataplane.routes().next().unwrap().endpoints(), [twice, new]);
}
