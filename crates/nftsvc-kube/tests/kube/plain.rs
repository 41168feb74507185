//! Files in nftsvc's own format.

use nftsvc::{Config, Endpoint, Frontend, Port, Service, Sources};
use nftsvc_kube::{Manifest, read_file, read_objects};

use crate::{assert_has, cluster, lines, service};

const WEB: &str = r#"{"id": "404", "ports": [{"port": 80, "frontends": [{"kind": "clusterIP", "address": "10.96.0.1"}],
    "endpoints": [{"address": "10.0.0.1", "port": 8080}]}]}"#;
const YAML: &str = "# The shop
ports:
- port: 80.0
  frontends: [{kind: ClusterIP, address: 10.96.0.1}]
  endpoints:
  - &pod {address: 10.0.0.1, port: 8080, forZones: }
id: 404
";

fn read(text: &str) -> Manifest {
    read_file(text.as_bytes()).unwrap()
}

fn fault(text: &str) -> String {
    let service = read(text).services.remove(0);
    let (field, cause) = service.get_invalid().unwrap();
    format!("{}: {field}: {cause}", service.id())
}

#[test]
fn every_way_to_save_a_service_gives_the_same() {
    let port = Port::tcp(80).frontend(Frontend::cluster_ip([10, 96, 0, 1]));
    let web = [Service::new("404").port(port.endpoint(Endpoint::unplaced(([10, 0, 0, 1], 8080))))];
    for text in [
        WEB.into(),
        format!("[{WEB}]"),
        format!(r#"{{"services": [{WEB}], "version": 1}}"#),
        format!("{{\"version\": 1}}\n{WEB}"),
        YAML.into(),
        format!("---\nversion: 1\nservices:\n---\n{YAML}...\n"),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
            let manifest = read_file(bytes).unwrap();
            assert_eq!(
                (&manifest.services[..], manifest.notices),
                (&web[..], vec![]),
                "{text}"
            );
        }
    }
    assert_has(read_objects(WEB.as_bytes()).unwrap_err(), "kind is missing");
}

#[test]
fn objects_with_keys_like_ours_are_still_objects() {
    let manifest = read(
        "{ports: [{port: 80}], endpoints: [{addresses: [10.0.0.1]}], kind: EndpointSlice,
          metadata: {name: a, labels: {kubernetes.io/service-name: web}}}\n---
         \n{id: x, services: [1], version: 7, kind: Mesh}\n---
         \n{apiVersion: v1, items: [{id: y}], kind: MeshList}",
    );
    assert_eq!((manifest.services.len(), manifest.notices.len()), (0, 0));
    let mut cluster = cluster(&[&service("clusterIP: 10.96.0.1, ports: [{port: 80}]", "")]);
    cluster.load(manifest);
    assert_eq!(crate::web(&cluster).get_ports()[0].get_endpoints().len(), 1);
}

#[test]
fn a_bad_value_costs_only_its_service() {
    let manifest = read(&format!(
        r#"{{"services": [{{"id": "a", "ports": 3}}, {WEB}]}}"#
    ));
    let is_invalid = manifest
        .services
        .iter()
        .map(|it| it.get_invalid().is_some());
    assert_eq!(Vec::from_iter(is_invalid), [true, false]);
    for (text, part) in [
        (
            "{id: a, ports: [{port: 1, endpoint: []}]}",
            "a: ports[0].endpoint: unknown field",
        ),
        ("{affinity: 5, id: a}", "a: affinity: unknown field"),
        (
            "{id: a, ports: [{port: 1, name: 007}]}",
            "ports[0].name: invalid type",
        ),
        (
            "{id: a, ports: [{port: 1, name: 1.10}]}",
            "put it in quotes",
        ),
        (
            r#"{"id": "a", "ports": [{"port": 1, "port": 2}]}"#,
            "a: ports[0].port: the key is given twice",
        ),
    ] {
        assert_has(fault(text), part);
    }
}

#[test]
fn an_invalid_service_still_has_the_source_ranges_that_can_be_read() {
    let text = "{id: a, ports: [{port: 1, frontends: [
        {kind: loadBalancer, address: 192.0.2.1, sourceRanges: [10.0.0.0/8, 11.0.0.0/88, any]}]}]}";
    let service = read(text).services.remove(0);
    let sources = service.get_ports()[0].get_frontends()[0].get_sources();
    assert_eq!(*sources, Sources::only(["10.0.0.0/8".parse().unwrap()]));
    assert_has(fault(text), "sourceRanges[1]");
}

#[test]
fn what_could_lose_a_service_refuses_the_file() {
    for (text, part) in [
        (
            "{services: [{id: a}, {Id: b}]}",
            "services[1]: Id: unknown field",
        ),
        (
            "{services: [{ports: []}]}",
            "services[0]: missing field `id`",
        ),
        ("[{id: a}, {name: b}]", "and no id"),
        ("[{id: a}, {id: [b]}]", "[1]: id: invalid type"),
        ("{services: {id: a}}", "services: expected a list"),
        ("{version: 1, service: []}", "service: unknown field"),
        (
            "{settings: {new: 1}, version: 2}",
            "this release knows only 1",
        ),
        (
            "{settings: {masquerade: 'mark:32'}}",
            "settings: invalid masquerade bit",
        ),
        (
            "{settings: {}}\n---\n{settings: {table: b}}",
            "document 2: settings: they differ",
        ),
        (
            r#"{"table": "nftsvc", "damaged": false, "services": []}"#,
            "status --export",
        ),
    ] {
        assert_has(read_file(text.as_bytes()).unwrap_err(), part);
    }
    let settings = read("settings: {table: edge}").settings;
    assert_eq!(settings, Some(Config::new().table_name("edge")));
}

#[test]
fn the_later_of_two_services_counts_whatever_their_formats() {
    let object = service("clusterIP: 10.96.0.1, ports: [{port: 80}]", "");
    let mut cluster = cluster(&[]);
    for (text, ports) in [(&*object, 1), ("id: default/web", 0), (&object, 1)] {
        cluster.load(read(text));
        let all = cluster.services().map(|it| it.get_ports().len());
        assert_eq!(Vec::from_iter(all), [ports]);
    }
    let twice = "Service default/web is given twice, and the later one counts";
    assert_eq!(lines(cluster.take_notices()), [twice; 2]);
}

#[test]
fn the_limits_are_those_of_objects() {
    let hashed = |id: usize, ports: usize| {
        let port = |number| format!("{{port: {number}, frontends: [{{kind: nodePort, port: 1}}]}}");
        let ports = lines((1..=ports).map(port)).join(",");
        format!("{{id: s{id}, balancing: flow-hash, hashBuckets: 65536, ports: [{ports}]}}")
    };
    assert_has(fault(&hashed(0, 16)), "over the limit of 1000000");
    let mut cluster = cluster(&[]);
    cluster.load(read(
        &lines((0..11).map(|id| hashed(id, 15))).join("\n---\n"),
    ));
    assert_has(cluster.oversize().unwrap(), "over the limit of 10000000");
    let long = format!(r#"{{"id": "a", "ports": [{}0]}}"#, "0,".repeat(500_000));
    assert_has(fault(&long), "over the limit of 500000 entries");
}
