//! What is read from a table, written as a file and applied again changes nothing.

use nftsvc::format::Document;
use nftsvc::nftwire::{Connection, memory};
use nftsvc::{Balancing, Config, Dataplane, Endpoint, Frontend, Port, Service};

use crate::generate::Generator;
use crate::{read, written};

#[track_caller]
fn assert_round_trip(
    connect: impl Fn() -> Connection,
    config: &Config,
    services: &[Service],
) -> Document {
    let open = |config: &Config| {
        let options = Dataplane::options().self_repair(false);
        options.connection(connect()).open(config.clone()).unwrap()
    };
    let mut first = open(config);
    first.replace_all(services);
    let report = first.commit().unwrap();
    assert!(
        !report.problems().iter().any(|it| it.is_error()),
        "{:?}",
        report.problems()
    );

    let blank = Config::new().table_name(config.get_table_name());
    let settings = Config::read(&mut connect(), &blank).unwrap();
    let exported = Document::from_routes(settings, open(&blank).routes());
    let document: Document = read(&written(&exported).to_string()).unwrap();
    let mut second = open(document.settings.as_ref().unwrap());
    second.replace_all(&document.services);
    let report = second.check().unwrap();
    let sent = report.transaction().to_string();
    let is_renewal =
        |line: &str| config.get_lease().is_some() && line.split(' ').nth(4) == Some("lease");
    let is_bad = |it: &nftsvc::Problem| it.is_error();
    let culprit = |all: &[Service]| {
        let id = report.changes().first().map(|it| it.service());
        written(
            &all.iter()
                .find(|it| Some(&*Service::short_id(it.id())) == id),
        )
    };
    assert!(
        sent.lines().all(is_renewal) && !report.problems().iter().any(is_bad),
        "{}\n{}\nbecame\n{}\n{}\n{:.1500}\n{:?}",
        written(config),
        culprit(services),
        written(&document.settings),
        culprit(&document.services),
        sent.lines()
            .filter(|it| !is_renewal(it))
            .collect::<Vec<_>>()
            .join("\n"),
        report.problems()
    );
    document
}

fn case(seed: u64, services: u8) -> (Config, Vec<Service>) {
    let mut generator = Generator::new(seed);
    (
        generator.config(),
        (0..services).map(|it| generator.service(it)).collect(),
    )
}

#[test]
fn generated_services_come_back_from_memory() {
    let rounds = std::env::var("ROUNDS").map_or(1, |text| text.parse().unwrap());
    for seed in 0..12 * rounds {
        let (ruleset, (config, services)) = (memory::Ruleset::new(), case(seed, 25));
        _ = assert_round_trip(|| Connection::in_memory(&ruleset), &config, &services);
    }
}

#[test]
fn generated_services_come_back_from_the_kernel() {
    testkit::isolate();
    for seed in 1000..1004 {
        let (config, services) = case(seed, 25);
        _ = assert_round_trip(|| Connection::open().unwrap(), &config, &services);
        Dataplane::options().cleanup(&config).unwrap();
    }
}

#[test]
fn what_needs_no_trick_comes_back_as_it_was_given() {
    let ruleset = memory::Ruleset::new();
    let endpoint = |last: u8, weight| Endpoint::remote(([10, 244, 0, last], 8080)).weight(weight);
    let host = |last: u8| {
        let port = Port::tcp(22).frontend(Frontend::host_port([192, 168, 1, last]));
        port.endpoint(Endpoint::unplaced(([10, 88, 0, last], 22)))
    };
    let web = Port::tcp(80)
        .frontends([
            Frontend::cluster_ip([10, 96, 0, 1]),
            Frontend::node_port(30080),
        ])
        .endpoints([endpoint(1, 3), endpoint(2, 1), endpoint(3, 7)]);
    let services = [
        Service::new("ssh").ports([host(1), host(2)]),
        Service::new("web").balancing(Balancing::FlowHash).port(web),
    ];
    let document = assert_round_trip(
        || Connection::in_memory(&ruleset),
        &Config::new(),
        &services,
    );
    assert_eq!(document.services, services);
}

#[test]
fn a_copy_of_an_exported_port_does_not_share_its_affinity() {
    let ruleset = memory::Ruleset::new();
    let port = |name: &str, last: u8| {
        let port = Port::tcp(80)
            .name(name)
            .frontend(Frontend::cluster_ip([10, 96, 0, last]));
        port.endpoint(Endpoint::remote(([10, 244, 0, last], 80)))
    };
    let sticky = |id, port| {
        Service::new(id)
            .affinity(std::time::Duration::from_secs(60))
            .port(port)
    };
    let connect = || Connection::in_memory(&ruleset);
    let document = assert_round_trip(connect, &Config::new(), &[sticky("a", port("http", 1))]);
    let name = document.services[0].get_ports()[0].get_name().unwrap();
    let both = [sticky("a", port(name, 1)), sticky("b", port(name, 2))];
    assert_eq!(
        assert_round_trip(connect, &Config::new(), &both).services,
        both
    );
}
