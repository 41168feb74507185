//! The annotations for what Kubernetes has no field for.

use nftsvc::{Forwarding, IpVersion, SourceTranslation};
use nftsvc_kube::{Cluster, Severity};

use crate::{assert_has, cluster, lines, objects, problems, web};

fn slice(annotations: &str) -> String {
    format!(
        "{{kind: EndpointSlice, ports: [{{port: 5000, protocol: UDP}}],
          metadata: {{name: a, labels: {{kubernetes.io/service-name: web}}, annotations: {{{annotations}}}}},
          endpoints: [{{addresses: [10.244.1.1], nodeName: node-a}}, {{addresses: [10.244.2.1]}},
            {{addresses: [10.244.2.2]}}]}}"
    )
}

fn annotated(of_service: &str, of_slice: &str) -> Cluster {
    let service = format!(
        "{{kind: Service, metadata: {{name: web, annotations: {{{of_service}}}}},
          spec: {{clusterIPs: [10.96.0.10, 'fd00:96::10'], ports: [{{port: 5000, protocol: UDP, nodePort: 30000}}],
            externalIPs: [192.0.2.1], externalTrafficPolicy: Local}}}}"
    );
    cluster(&[&service, &slice(of_slice)])
}

fn weights(cluster: &Cluster) -> Vec<u16> {
    let service = web(cluster);
    let endpoints = service.get_ports()[0].get_endpoints().iter();
    endpoints.map(|it| it.get_weight()).collect()
}

#[test]
fn the_narrowest_weight_counts_and_the_services_before_the_slices() {
    let mut cluster = annotated(
        "nftsvc/weights: '10.244.2.0/24 = 3,\n\n 10.244.2.2=7,'",
        "nftsvc/weights: 2",
    );
    assert_eq!(
        (weights(&cluster), cluster.take_notices()),
        (vec![2, 3, 7], vec![])
    );
    assert_eq!(
        cluster.health_check_count("default/web", IpVersion::V4),
        Some(1)
    );

    assert!(cluster.put(objects(&slice("nftsvc/weights: 0")).remove(0)));
    assert_eq!(weights(&cluster), [0, 3, 7]);
    assert_eq!(
        cluster.health_check_count("default/web", IpVersion::V4),
        Some(0)
    );
}

#[test]
fn a_range_widens_its_port_and_has_no_node_port() {
    let mut cluster = annotated("nftsvc/port-ranges: 5000-5999/UDP", "");
    let compiled = nftsvc::compile(&cluster.config(), cluster.services()).unwrap();
    assert_eq!(
        lines(compiled.routes().iter().map(|it| it.destination())),
        [
            "10.96.0.10:5000-5999/udp",
            "192.0.2.1:5000-5999/udp",
            "[fd00:96::10]:5000-5999/udp"
        ]
    );
    assert_has(&cluster.take_notices()[0], "so 30000 is not served");
}

#[test]
fn each_frontend_gets_the_source_address_of_its_family() {
    let translations = |value: &str| {
        let mut cluster = annotated(&format!("nftsvc/source-translation: '{value}'"), "");
        assert_eq!(problems(&cluster), "");
        let service = web(&cluster);
        let frontends = service.get_ports()[0].get_frontends().iter();
        let all = lines(frontends.map(|it| it.get_source_translation()));
        (all.join(" "), lines(cluster.take_notices()).concat())
    };
    assert_eq!(translations("keep").0, "keep keep keep keep");
    assert_eq!(
        translations("fd00::9, 10.0.0.9").0,
        "10.0.0.9 fd00::9 10.0.0.9 fd00::9"
    );
    // In YAML's quotes, two line ends are one.
    assert_eq!(
        translations("masquerade-from:\n\n      10.0.0.0/8\n\n      192.168.0.0/16"),
        translations("masquerade-from:10.0.0.0/8,192.168.0.0/16")
    );
    let (one, warning) = translations("10.0.0.9");
    assert_eq!(
        one,
        format!(
            "10.0.0.9 {} 10.0.0.9 10.0.0.9",
            SourceTranslation::Automatic
        )
    );
    assert_has(warning, "no address is IPv6");
}

#[test]
fn buckets_and_forwarding_reach_the_model() {
    let cluster = annotated("nftsvc/hash-buckets: 4096, nftsvc/forwarding: direct", "");
    let service = web(&cluster);
    assert_eq!(
        (service.get_hash_buckets(), service.get_forwarding()),
        (4096, Forwarding::Direct)
    );
    assert_eq!(problems(&cluster), "");
}

#[test]
fn a_bad_annotation_is_named_and_costs_only_itself() {
    let plain = web(&annotated("", ""));
    for (name, value, cause) in [
        (
            "weights",
            "10.0.0.1=65536",
            "\"10.0.0.1=65536\" is not a weight from 0 to 65535",
        ),
        ("weights", "node-a=1", "\"node-a\" is not an IP address"),
        (
            "weights",
            "10.0.0.1=1,10.0.0.1/32=2",
            "contradicts an earlier entry",
        ),
        ("port-ranges", "5000-4000/udp", "is not a range such as"),
        ("port-ranges", "5000-6000", "it has no 5000/tcp"),
        (
            "source-translation",
            "snat",
            "\"snat\" is not automatic, keep, masquerade",
        ),
        (
            "source-translation",
            "127.0.0.1",
            "not an address that an endpoint can answer to",
        ),
        (
            "source-translation",
            "10.0.0.1,10.0.0.2",
            "more than one address of a family",
        ),
        (
            "hash-buckets",
            "1000",
            "\"1000\" is not a power of two from 16 to 65536",
        ),
        ("forwarding", "dsr", "\"dsr\" is not one of nat, direct"),
    ] {
        let mut cluster = annotated(&format!("nftsvc/{name}: '{value}'"), "");
        let [notice] = &cluster.take_notices()[..] else {
            panic!("{name}: {value}");
        };
        assert_has(
            notice,
            &format!("Service default/web: annotation nftsvc/{name}: "),
        );
        assert_has(notice, cause);
        assert_eq!(
            (notice.severity(), &web(&cluster)),
            (Severity::Error, &plain)
        );
    }
}

#[test]
fn annotations_cannot_multiply_a_service_past_the_limit() {
    let all = "nftsvc/port-ranges: 5000-65000/udp, nftsvc/balancing: flow-hash, nftsvc/hash-buckets: 65536";
    assert_has(problems(&annotated(all, "")), "over the limit of 1000000");
}
