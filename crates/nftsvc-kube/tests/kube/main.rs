//! Objects and configuration, through the public API. Nothing here touches the kernel.

mod annotations;
mod cluster;
mod config;
mod files;
mod limits;
mod node;
mod plain;
mod services;

use nftsvc::{Config, Service};
use nftsvc_kube::{Cluster, Object, ProxyConfig, read_objects};

const NODE: &str = "
kind: Node
metadata: {name: node-a, labels: {topology.kubernetes.io/zone: zone-a}}
spec: {podCIDRs: [10.244.1.0/24, 'fd00:244:1::/64']}
status: {addresses: [{type: InternalIP, address: 192.168.1.10}, {type: InternalIP, address: 'fd00:1::10'}]}
";

fn objects(text: &str) -> Vec<Object> {
    read_objects(text.as_bytes()).unwrap().objects
}

/// A Service `default/web` with these fields in its spec, and these beside it.
fn service(spec: &str, rest: &str) -> String {
    format!("{{kind: Service, metadata: {{name: web}}, spec: {{{spec}}}, {rest}}}")
}

/// A slice of `default/web` with these fields.
fn slice(name: &str, fields: &str) -> String {
    let labels = "labels: {kubernetes.io/service-name: web}";
    format!("{{kind: EndpointSlice, metadata: {{name: {name}, {labels}}}, {fields}}}")
}

fn configured(config: &str, documents: &[&str]) -> Cluster {
    let config = ProxyConfig::read(format!("{{mode: nftables, {config}}}").as_bytes()).unwrap();
    let mut cluster = Cluster::new("node-a", config, Config::new());
    cluster.extend(objects(&documents.join("\n---\n")));
    cluster
}

/// Our Node, and these documents.
fn cluster(documents: &[&str]) -> Cluster {
    configured("", &[&[NODE], documents].concat())
}

fn web(cluster: &Cluster) -> Service {
    cluster.service("default/web").unwrap()
}

fn lines<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// What the compiler says of the cluster's Services.
fn problems(cluster: &Cluster) -> String {
    let compiled = nftsvc::compile(&cluster.config(), cluster.services()).unwrap();
    lines(compiled.problems()).join("\n")
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
