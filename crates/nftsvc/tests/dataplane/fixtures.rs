use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use nftsvc::{
    Balancing, Config, Dataplane, Endpoint, Forwarding, Frontend, IpNet, IpVersion, Masquerade,
    Node, Pods, Policy, Port, Protocol, Report, Service, SourceTranslation, Sources, Statistics,
};
use testkit::net::{NODE, Network, Outcome, Transport};

pub fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

pub fn config() -> Config {
    Config::new()
        .node(Node::new().address([192, 168, 1, 10]))
        .pods(Pods::Networks(vec![
            net("10.244.0.0/16"),
            net("fd00:244::/32"),
        ]))
        .service_cidrs([net("10.96.0.0/12")])
}

pub fn open() -> Dataplane {
    Dataplane::open(config()).unwrap()
}

/// A dataplane in a new namespace, with these Services committed.
pub fn running(services: impl IntoIterator<Item = Service>) -> Dataplane {
    testkit::isolate();
    let mut dataplane = open();
    dataplane.replace_all(services);
    drop(commit(&mut dataplane));
    dataplane
}

pub fn commit(dataplane: &mut Dataplane) -> Report {
    let report = dataplane.commit().unwrap();
    assert_eq!(report.problems(), []);
    report
}

pub fn assert_converged(dataplane: &mut Dataplane) {
    assert_eq!(dataplane.audit().unwrap().transaction().to_string(), "");
}

pub fn vip(number: u32) -> Ipv4Addr {
    (0x0a60_0000 + number).into()
}

pub fn pods(numbers: impl IntoIterator<Item = u32>) -> Vec<Endpoint> {
    let pod = |number| Endpoint::remote((Ipv4Addr::from(0x0af4_0000 + number), 8080));
    numbers.into_iter().map(pod).collect()
}

pub fn port(number: u32, endpoints: impl IntoIterator<Item = u32>) -> Port {
    Port::tcp(80)
        .frontend(Frontend::cluster_ip(vip(number)))
        .endpoints(pods(endpoints))
}

pub fn plain(number: u32, endpoints: impl IntoIterator<Item = u32>) -> Service {
    Service::new(format!("svc-{number}")).port(port(number, endpoints))
}

pub fn guarded(number: u32, ranges: &[&str]) -> Service {
    let sources = Sources::only(ranges.iter().map(|range| net(range)));
    let load_balancer = Frontend::load_balancer([192, 0, 2, 1]).sources(sources);
    Service::new(format!("svc-{number}")).port(port(number, [1]).frontend(load_balancer))
}

/// Services that put something into every set.
pub fn everything() -> Vec<Service> {
    let v6 = |text: &str| text.parse::<std::net::IpAddr>().unwrap();
    let office = Sources::only([
        net("198.51.100.0/24"),
        net("2001:db8:a::/64"),
        net("203.0.113.7/32"),
    ]);
    let edge = Port::udp(53)
        .frontends([
            Frontend::cluster_ip(vip(7)),
            Frontend::cluster_ip(v6("fd00:96::7")),
        ])
        .frontend(Frontend::node_port(30053).policy(Policy::Local))
        .frontend(
            Frontend::load_balancer([192, 0, 2, 7])
                .sources(office.clone())
                .policy(Policy::Local),
        )
        .frontend(Frontend::load_balancer(v6("2001:db8:1b::7")).sources(office))
        .endpoints((1..12).map(|host| Endpoint::local(([10, 244, 1, host], 5353))))
        .endpoint(Endpoint::local((v6("fd00:244:1::1"), 5353)));
    let own = Port::sctp(9).frontend(Frontend::external_ip([198, 18, 0, 1]));
    let hour = Duration::from_secs(3600);
    let pod = |host, port| Endpoint::local(([10, 244, 3, host], port));
    let ranged = |id, port: Port, first| {
        let source = SourceTranslation::Address([192, 0, 2, 99].into());
        let at = Frontend::external_ip([198, 18, 0, 2]).source_translation(source);
        let port = port.frontend(at.sources(Sources::only([net("198.51.100.0/24")])));
        Service::new(id).port(port.endpoints([
            pod(1, first).weight(3),
            pod(2, first),
            pod(3, first).weight(0),
        ]))
    };
    let neighbours = SourceTranslation::MasqueradeFrom([net("10.244.3.0/24")].into());
    let host = Port::range(Protocol::Tcp, 8000..=8016)
        .frontend(Frontend::host_port([0, 0, 0, 0]).source_translation(neighbours))
        .frontend(Frontend::host_port(v6("::")))
        .endpoints([pod(4, 8000), Endpoint::local((v6("fd00:244:3::4"), 8000))]);
    let direct = Port::tcp(443)
        .frontend(Frontend::load_balancer([192, 0, 2, 8]).policy(Policy::Local))
        .endpoints([pod(5, 443).weight(2), pod(6, 443).draining()]);
    vec![
        ranged("rtp", Port::range(Protocol::Udp, 4080..=8448), 4080).affinity(hour),
        ranged("shifted", Port::range(Protocol::Tcp, 100..=103), 200),
        ranged("whole", Port::whole_address(), 0)
            .balancing(Balancing::SourceHash)
            .hash_buckets(16),
        Service::new("host").port(host),
        Service::new("direct")
            .port(direct)
            .forwarding(Forwarding::Direct),
        plain(1, 1..4),
        plain(2, []),
        plain(3, 1..20),
        plain(4, 1..4).affinity(Duration::from_secs(600)),
        plain(5, 1..4).balancing(Balancing::FlowHash),
        Service::new("a \"name\"\n100% odd é").port(port(6, [1])),
        Service::new("edge").port(edge),
        Service::new("long-".repeat(60))
            .port(own.endpoint(Endpoint::unplaced(([198, 18, 0, 1], 9)))),
    ]
}

/// The tables as `nft` lists them, in an order that depends on no history.
pub fn listing() -> Vec<String> {
    let text = testkit::nft("list ruleset");
    let is_history = |block: &&str| block.contains("set former-endpoints {");
    let text = String::from_iter(text.split_inclusive("\n\t}\n").filter(|it| !is_history(it)));
    let words = |line: &str| {
        line.replace("elements = {", "")
            .trim_matches([' ', '\t', '}'])
            .to_owned()
    };
    let mut lines: Vec<_> = text
        .split(['\n', ','])
        .map(words)
        .filter(|line| !line.is_empty() && !is_stamp(line))
        .collect();
    lines.sort();
    lines
}

/// Whether it is one of the two elements of `state` that each commit of a sharing writer replaces.
fn is_stamp(element: &str) -> bool {
    let key = element.split_once(" : ").map(|it| it.0.parse::<u32>());
    key.is_some_and(|key| key.is_ok_and(|key| key >= 1 << 31))
}

pub fn owners(dataplane: &Dataplane) -> Vec<String> {
    let mut owners: Vec<_> = dataplane
        .routes()
        .map(|route| route.service().to_owned())
        .collect();
    owners.sort();
    owners.dedup();
    owners
}

/// One IP version and one masquerade mode, on a network of their own.
pub struct Case {
    pub network: Network,
    pub config: Config,
    version: usize,
}

impl Case {
    /// Runs a test for each of the four.
    pub fn each(test: impl Fn(&Self)) {
        for masquerade in [Masquerade::default(), Masquerade::Sets] {
            for version in [0, 1] {
                testkit::isolate();
                println!("{masquerade:?}, IPv{}", [4, 6][version]);
                let node = Node::new().address(NODE[0]).address(NODE[1]);
                let config = config().node(node).masquerade(masquerade);
                test(&Self {
                    network: Network::new(),
                    config: config.count_connections(true),
                    version,
                });
            }
        }
    }

    pub fn either(&self, both: [IpAddr; 2]) -> IpAddr {
        both[self.version]
    }

    fn host(&self, prefixes: [&str; 2], host: u8) -> IpAddr {
        format!("{}{host}", prefixes[self.version]).parse().unwrap()
    }

    pub fn pod(&self, host: u8) -> IpAddr {
        self.host(["10.244.1.", "fd00:244:1::"], host)
    }

    pub fn client(&self, host: u8) -> IpAddr {
        self.host(["198.51.100.", "2001:db8:a::"], host)
    }

    pub fn public(&self, host: u8) -> IpAddr {
        self.host(["192.0.2.", "2001:db8:1b::"], host)
    }

    pub fn anywhere(&self) -> IpAddr {
        IpVersion::of(self.pod(1)).unspecified()
    }

    /// Commits these Services. A restart must find the same routes and write nothing, and so must one
    /// after the tables went through `nft`.
    pub fn serve(&self, services: &[Service]) -> Dataplane {
        let start = || {
            let mut dataplane = Dataplane::open(self.config.clone()).unwrap();
            dataplane.replace_all(services);
            let report = commit(&mut dataplane);
            (dataplane, report)
        };
        drop(start());
        testkit::nft(&format!("flush ruleset\n{}", testkit::nft("list ruleset")));
        let (dataplane, report) = start();
        assert_eq!(report.transaction().to_string(), "");
        assert!(report.changes().is_empty(), "{:#?}", report.changes());
        dataplane
    }

    pub fn tcp(&self, from: IpAddr, to: IpAddr, port: u16) -> Outcome {
        self.network
            .open(Transport::Tcp, from, SocketAddr::new(to, port))
    }

    /// The counts of a Service's first frontend, by endpoint.
    pub fn counts(&self, id: &str) -> (u64, Vec<(SocketAddr, u64)>) {
        let mut kernel = nftwire::Connection::open().unwrap();
        let statistics = Statistics::read(&mut kernel, &self.config).unwrap();
        let mut all = statistics.connections().unwrap().iter();
        let counts = all.find(|it| it.service() == id).unwrap();
        (counts.total(), counts.endpoints().to_vec())
    }
}

pub fn reached(endpoint: IpAddr, port: u16, source: IpAddr) -> Outcome {
    Outcome::reached(SocketAddr::new(endpoint, port), source)
}

/// Whether the kernel says how many elements the sets of our table have. If not, `test` is skipped.
pub fn kernel_counts_elements(test: &str) -> bool {
    let table = nftwire::Connection::open()
        .unwrap()
        .sets(nftwire::Family::Ip, "nftsvc");
    let counts = (table.unwrap().unwrap().sets()).any(|set| set.kernel_len().is_some());
    if !counts {
        testkit::skip(test, "does not count a set's elements");
    }
    counts
}
