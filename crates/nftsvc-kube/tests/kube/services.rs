use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nftsvc::{Balancing, Endpoint, Frontend, Policy, Port, Readiness, Service, Sources};

use crate::{assert_has, cluster, lines, problems, service, slice, web};

const PLAIN: &str = "clusterIP: 10.96.0.10, ports: [{port: 80}]";
const DUAL: &str = "clusterIPs: [10.96.0.10, 'fd00:96::10'], ports: [{port: 80}]";
const INGRESS: &str = "status: {loadBalancer: {ingress: [{ip: 192.0.2.1}, {ip: '2001:db8::1'}]}}";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn pod(last: u8) -> SocketAddr {
    ([10, 244, 0, last], 8080).into()
}

fn only(networks: &[&str]) -> Sources {
    Sources::only(networks.iter().map(|text| text.parse().unwrap()))
}

fn frontends(service: &Service) -> &[Frontend] {
    service.get_ports()[0].get_frontends()
}

#[test]
fn every_field_reaches_the_model() {
    let cluster = cluster(&[
        "{kind: Service, metadata: {name: web, annotations: {nftsvc/balancing: source-hash}}, spec: {
           type: LoadBalancer, clusterIP: 10.96.0.10, externalIPs: [198.18.0.1, '2001:db8:e::1'],
           ports: [{name: dns, port: 53, protocol: UDP, nodePort: 30053}], healthCheckNodePort: 30100,
           externalTrafficPolicy: Local, sessionAffinity: ClientIP, futureField: {a: [1]},
           loadBalancerSourceRanges: [' 198.051.100.7/24 ', '::ffff:203.0.113.0/120']},
          status: {loadBalancer: {ingress: [{ip: 192.0.2.1}, {ip: 192.0.2.2, ipMode: Proxy},
           {hostname: lb.example.org}, {ip: '2001:db8::1'}]}}}",
        &slice(
            "a",
            "ports: [{name: dns, port: 8080, protocol: UDP}, {name: dns, port: 9}, {name: x, port: 9}],
             endpoints: [{addresses: [10.244.0.1, 10.244.0.9], nodeName: node-a},
               {addresses: [10.244.0.2], nodeName: node-b,
                hints: {forZones: [{name: z}], forNodes: [{name: m}]}},
               {addresses: [10.244.0.3]}]",
        ),
    ]);
    let ranges = only(&["198.51.100.0/24", "203.0.113.0/24"]);
    let port = Port::udp(53).name("dns").frontends([
        Frontend::cluster_ip(ip("10.96.0.10")),
        Frontend::load_balancer(ip("192.0.2.1"))
            .sources(ranges)
            .policy(Policy::Local),
        Frontend::external_ip(ip("198.18.0.1")).policy(Policy::Local),
        Frontend::node_port(30053).policy(Policy::Local),
    ]);
    let port = port.endpoints([
        Endpoint::local(pod(1)),
        Endpoint::remote(pod(2)).for_zones(["z"]).for_nodes(["m"]),
        Endpoint::unplaced(pod(3)),
    ]);
    let expected = Service::new("default/web")
        .port(port)
        .affinity(Duration::from_secs(10_800));
    assert_eq!(web(&cluster), expected.balancing(Balancing::SourceHash));
    assert_eq!(cluster.health_check_port("default/web"), Some(30100));
}

#[test]
fn conditions_become_readiness() {
    for (conditions, expected) in [
        ("", Some(Readiness::Ready)),
        ("ready: null, serving: false", Some(Readiness::Ready)),
        ("ready: true, terminating: true", Some(Readiness::Ready)),
        ("ready: false, terminating: true", Some(Readiness::Draining)),
        ("ready: false", Some(Readiness::Lingering)),
        ("ready: false, serving: false, terminating: true", None),
    ] {
        let endpoint = format!("{{addresses: [10.244.0.1], conditions: {{{conditions}}}}}");
        let slice = slice(
            "a",
            &format!("ports: [{{port: 8080}}], endpoints: [{endpoint}]"),
        );
        let web = web(&cluster(&[&service(PLAIN, ""), &slice]));
        let found = web.get_ports()[0].get_endpoints().first();
        assert_eq!(found.map(Endpoint::get_readiness), expected, "{conditions}");
    }
}

#[test]
fn services_of_dns_and_of_other_proxies_are_not_served() {
    let labelled =
        |label| service(PLAIN, "").replace("name: web", &format!("name: web, labels: {{{label}}}"));
    for text in [
        service("clusterIP: None", ""),
        service("clusterIPs: [None], ports: 5", ""),
        service("type: ExternalName, externalName: example.org", ""),
        labelled("service.kubernetes.io/service-proxy-name: ''"),
        labelled("service.kubernetes.io/headless: null"),
        service(PLAIN, "apiVersion: serving.knative.dev/v1"),
    ] {
        let mut cluster = cluster(&[&text]);
        assert_eq!(
            (cluster.services().count(), cluster.take_notices()),
            (0, vec![]),
            "{text}"
        );
    }
}

#[test]
fn odd_slices_are_ignored_without_failing_their_service() {
    let endpoints = |address| format!("endpoints: [{{addresses: [{address}]}}]");
    let mut cluster = cluster(&[
        &service(PLAIN, ""),
        &slice(
            "good",
            &format!("ports: [{{port: 8080}}], {}", endpoints("10.244.0.1")),
        ),
        &slice(
            "fqdn",
            &format!(
                "addressType: FQDN, ports: [{{port: 8080}}], {}",
                endpoints("a.org")
            ),
        ),
        &slice(
            "portless",
            &format!("ports: null, {}", endpoints("10.244.0.2")),
        ),
        &slice(
            "all-ports",
            &format!("ports: [{{name: ''}}], {}", endpoints("10.244.0.3")),
        ),
        &slice("empty", "ports: [{port: 8080}], endpoints: null"),
        "{kind: EndpointSlice, metadata: {name: web}, ports: [{port: 8080}], endpoints: [{addresses: [10.244.0.4]}]}",
    ]);
    assert_eq!(
        web(&cluster).get_ports()[0].get_endpoints(),
        [Endpoint::unplaced(pod(1))]
    );
    assert_eq!(
        (problems(&cluster), cluster.take_notices()),
        (String::new(), vec![])
    );
}

#[test]
fn an_invalid_service_is_reported_with_its_field_and_cause() {
    let with = |more| format!("{PLAIN}, {more}");
    let ports = |ports| format!("clusterIP: 10.96.0.10, ports: {ports}");
    for (spec, expected) in [
        (
            "ports: [{port: 80}]".into(),
            "spec.clusterIP: there is no cluster IP",
        ),
        (
            "clusterIP: 10.96.0.256".into(),
            r#"spec.clusterIP: "10.96.0.256" is not an IP address"#,
        ),
        (
            with("clusterIPs: [10.96.0.11]"),
            "spec.clusterIPs: it begins with 10.96.0.11",
        ),
        (
            with("clusterIPs: [10.96.0.10, 10.96.0.11]"),
            "more than one address of a family",
        ),
        (ports("[]"), "spec.ports: there is no port"),
        (
            ports("{port: 80}"),
            "spec.ports: expected a list, found an object",
        ),
        (
            ports("[{port: 1}, {port: http}]"),
            r#"spec.ports[1].port: expected a port number up to 65535, found "http""#,
        ),
        (ports("[{port: 65536}]"), "found 65536"),
        (ports("[{port: -1}]"), "found -1"),
        (ports("[{port: 80.5}]"), "found 80.5"),
        (ports("[{name: a}]"), "spec.ports[0].port: missing or 0"),
        (
            ports("[{port: 1, protocol: QUIC}]"),
            r#"protocol: "QUIC" is not one of TCP, UDP, SCTP"#,
        ),
        (
            ports("[{port: 1}, {port: 2}]"),
            "two ports have the same name",
        ),
        (with("type: Nodeport"), "spec.type"),
        (
            with("externalTrafficPolicy: local"),
            "spec.externalTrafficPolicy",
        ),
        (
            with("sessionAffinity: true"),
            "spec.sessionAffinity: expected text, found true",
        ),
        (
            with(
                "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 0}}",
            ),
            "timeoutSeconds: 0 is not from 1 to 86400",
        ),
    ] {
        let problems = problems(&cluster(&[&service(&spec, "")]));
        assert_has(&problems, "Service default/web: ");
        assert_has(&problems, expected);
    }
}

#[test]
fn an_undecodable_slice_makes_its_service_invalid() {
    for (fields, expected) in [
        ("endpoints: none", "endpoints: expected a list"),
        (
            "endpoints: [{conditions: {ready: 1}}]",
            "endpoints[0].conditions.ready: expected true or false",
        ),
        ("ports: [{port: 70000}]", "ports[0].port"),
        ("addressType: ipv4", "addressType"),
    ] {
        let problems = problems(&cluster(&[&service(PLAIN, ""), &slice("a", fields)]));
        assert_has(
            problems,
            &format!("Service default/web: EndpointSlice default/a: {expected}"),
        );
    }
}

#[test]
fn an_unreadable_address_costs_only_itself() {
    let mut cluster = cluster(&[
        &service(
            &format!("{PLAIN}, externalIPs: [nope, 198.18.0.1]"),
            "status: {loadBalancer: {ingress: [{ip: 1.2.3}]}}",
        ),
        &slice(
            "a",
            "addressType: IPv4, ports: [{port: 8080}],
             endpoints: [{addresses: [x]}, {addresses: ['fd00::1']}, {}, {addresses: [10.244.0.1]}]",
        ),
    ]);
    assert_eq!(
        lines(cluster.take_notices()),
        [
            r#"Service default/web: spec.externalIPs[0]: "nope" is not an IP address"#,
            r#"Service default/web: status.loadBalancer.ingress[0]: "1.2.3" is not an IP address"#,
            r#"EndpointSlice default/a: endpoints[0].addresses: "x" is not an IP address"#,
            "EndpointSlice default/a: endpoints[1].addresses: fd00::1 is not IPv4, as addressType says",
            "EndpointSlice default/a: endpoints[2].addresses: there is no address",
        ]
    );
    let web = web(&cluster);
    assert_eq!(
        frontends(&web)[1..],
        [Frontend::external_ip(ip("198.18.0.1"))]
    );
    assert_eq!(
        web.get_ports()[0].get_endpoints(),
        [Endpoint::unplaced(pod(1))]
    );
}

#[test]
fn a_family_is_open_only_if_every_range_was_read() {
    let sources = |ranges: &str| {
        let spec = format!("{DUAL}, loadBalancerSourceRanges: {ranges}");
        let mut cluster = cluster(&[&service(&spec, INGRESS)]);
        let web = web(&cluster);
        let balancers = frontends(&web)
            .iter()
            .filter(|f| f.kind() == nftsvc::FrontendKind::LoadBalancer);
        let sources: Vec<_> = balancers
            .map(|frontend| frontend.get_sources().clone())
            .collect();
        (sources, lines(cluster.take_notices()).join("\n"))
    };
    let office = only(&["10.0.0.0/8"]);
    let (open, warning) = sources("[10.0.0.0/8]");
    assert_eq!(open, [office.clone(), Sources::any()]);
    assert_has(warning, "IPv6 is open to all");
    for ranges in [
        "[10.0.0.0/8, 'fd00::/129']",
        "[10.0.0.0/8, [x]]",
        "[10.0.0.0/8, null]",
    ] {
        assert_eq!(
            sources(ranges).0,
            [office.clone(), office.clone()],
            "{ranges}"
        );
    }
    for ranges in ["[10.0.0.1]", "['']", "10.0.0.0/8", "{a: b}"] {
        assert_eq!(sources(ranges).0, [only(&[]), only(&[])], "{ranges}");
    }
}

#[test]
fn a_service_that_opens_nothing_is_not_called_open() {
    let half = format!("{DUAL}, loadBalancerSourceRanges: [10.0.0.0/8]");
    let invalid = service(&format!("{half}, sessionAffinity: x"), INGRESS);
    let skipped = service(&half, INGRESS).replace("web", "web, annotations: {nftsvc/skip: 'true'}");
    for text in [invalid, skipped] {
        assert_eq!(cluster(&[&text]).take_notices(), [], "{text}");
    }
}

#[test]
fn a_mapped_address_is_ipv4_wherever_it_stands() {
    let read = |prefix: &str, length: u8| {
        let spec = format!(
            "clusterIP: '{prefix}10.96.0.10', ports: [{{port: 80}}], externalIPs: ['{prefix}198.18.0.1'],
             loadBalancerSourceRanges: ['{prefix}10.0.0.0/{length}']"
        );
        let mut cluster = cluster(&[
            &format!(
                "{{kind: Node, metadata: {{name: node-a}}, spec: {{podCIDR: '{prefix}10.0.0.0/{length}'}},
                  status: {{addresses: [{{type: InternalIP, address: '{prefix}192.168.1.11'}}]}}}}"
            ),
            &service(&spec, &format!("status: {{loadBalancer: {{ingress: [{{ip: '{prefix}192.0.2.1'}}]}}}}")),
            &slice("a", &format!("addressType: IPv4, ports: [{{port: 80}}], endpoints: [{{addresses: ['{prefix}10.244.0.1']}}]")),
        ]);
        assert_eq!(cluster.take_notices(), []);
        (web(&cluster), cluster.config())
    };
    assert_eq!(read("::ffff:", 104), read("", 8));
}

#[test]
fn a_mapped_address_that_was_meant_as_ipv6_is_reported() {
    let mut cluster = cluster(&[
        &service(
            "clusterIP: 'fd00:96::10', ports: [{port: 80}], externalIPs: ['::ffff:198.18.0.1'],
             loadBalancerSourceRanges: ['::ffff:10.0.0.0/64']",
            "status: {loadBalancer: {ingress: [{ip: '::ffff:192.0.2.1'}]}}",
        ),
        &slice(
            "a",
            "addressType: IPv6, ports: [{port: 80}], endpoints: [{addresses: ['::ffff:10.0.0.1']}]",
        ),
    ]);
    let notices = lines(cluster.take_notices()).join("\n");
    for expected in [
        "::ffff:192.0.2.1 means 192.0.2.1, and is ignored",
        "::ffff:198.18.0.1 means 198.18.0.1, and is ignored",
        r#""::ffff:10.0.0.0/64" is not a CIDR"#,
        "::ffff:10.0.0.1 means 10.0.0.1, which is not IPv6",
    ] {
        assert_has(&notices, expected);
    }
}

#[test]
fn an_invalid_service_still_carries_its_ranges() {
    let spec = "clusterIP: 10.96.0.10, ports: 5, loadBalancerSourceRanges: [10.0.0.0/8]";
    let web = web(&cluster(&[&service(spec, "status: broken")]));
    let guard = Frontend::load_balancer(ip("0.0.0.0")).sources(only(&["10.0.0.0/8"]));
    assert_eq!(frontends(&web)[0], guard);
}

#[test]
fn names_cannot_forge_a_line() {
    let text =
        service(&format!("{PLAIN}, externalIPs: [\"a\\nb\"]"), "").replace("web", r#""x\ny""#);
    let notices = lines(cluster(&[&text]).take_notices());
    assert_eq!(
        notices,
        [r#"Service default/x\ny: spec.externalIPs[0]: "a\nb" is not an IP address"#]
    );
}
