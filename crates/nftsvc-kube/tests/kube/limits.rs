use nftsvc_kube::{ProxyConfig, limits, read_objects};

use crate::{assert_has, cluster, problems, service, slice};

const DEEP: &str = "nested deeper than the limit of 64 levels";
const ALIASES: &str = "aliases are over the limit of 1000000 values or 64 MiB, at line";

fn error(text: &str) -> String {
    read_objects(text.as_bytes()).unwrap_err().to_string()
}

fn list(count: usize, entry: impl Fn(usize) -> String) -> String {
    format!("[{}]", (0..count).map(entry).collect::<Vec<_>>().join(","))
}

#[test]
fn deep_nesting_is_refused_without_using_up_the_stack() {
    let lists = r#"{"kind":"List","items":["#.repeat(100_000);
    assert_has(error(&lists), "the limit of 127 levels: recursion limit");
    assert_has(
        ProxyConfig::read(lists.as_bytes()).unwrap_err(),
        "the limit of 127 levels: recursion limit",
    );
    assert_has(error(&lists.replace('"', " ").replace(':', ": ")), DEEP);
    assert_has(error(&"- ".repeat(100_000)), DEEP);
    let block: String = (0..200)
        .map(|depth| format!("{}a:\n", " ".repeat(depth)))
        .collect();
    assert_has(error(&block), DEEP);
    assert_has(ProxyConfig::read(block.as_bytes()).unwrap_err(), DEEP);
}

#[test]
fn aliases_cannot_expand_without_bound() {
    let mut bomb = String::from("kind: List\na0: &a0 [x, x, x, x, x, x, x, x, x]\n");
    for level in 1..10 {
        bomb += &format!(
            "a{level}: &a{level} {}\n",
            list(9, |_| format!("*a{}", level - 1))
        );
    }
    assert_has(error(&bomb), ALIASES);
    let long = format!(
        "kind: List\na: &a {}\nb: {}",
        "x".repeat(1 << 16),
        list(2000, |_| "*a".into())
    );
    assert_has(error(&long), ALIASES);
}

#[test]
fn a_long_list_costs_only_its_object() {
    let ips = list(500_001, |_| "null".into());
    let text = format!(
        r#"{{"kind":"Service","metadata":{{"name":"web"}},"spec":{{"externalIPs":{ips}}}}}"#
    );
    let mut cluster = cluster(&[]);
    cluster.extend(crate::objects(&text));
    assert_has(
        problems(&cluster),
        "spec.externalIPs: the object's lists are over the limit of 500000",
    );
}

#[test]
fn lists_that_multiply_are_refused_before_they_do() {
    let address = |n: usize| format!("10.1.{}.{}", n / 256, n % 256);
    let wide = |frontends| {
        let spec = format!(
            "clusterIP: 10.96.0.1, ports: [{{port: 80}}], externalIPs: {}",
            list(frontends, address)
        );
        let endpoints = list(999, |n| format!("{{addresses: [{}]}}", address(n)));
        [
            service(&spec, ""),
            slice(
                "a",
                &format!("ports: [{{port: 80}}], endpoints: {endpoints}"),
            ),
        ]
        .join("\n---\n")
    };
    assert_has(problems(&cluster(&[&wide(1000)])), "1001000 entries");

    let (largest, mut cluster) = (wide(999), cluster(&[]));
    for n in 0..11 {
        assert_eq!(cluster.oversize(), None);
        cluster.extend(crate::objects(
            &largest.replace("{name: ", &format!("{{namespace: n{n}, name: ")),
        ));
    }
    assert_has(cluster.oversize().unwrap(), "11000000 entries");
}

#[test]
fn endless_documents_and_items_are_refused() {
    let too_many = 1_000_001;
    assert_has(
        error(&"{}".repeat(too_many)),
        "more documents than the limit",
    );
    // The first document is bad syntax, so the parser has not been asked.
    assert_has(
        error(&"---\n]\n".repeat(too_many)),
        "more documents than the limit",
    );
    assert_has(
        error(&list(too_many, |_| "{}".into())),
        "more items than the limit",
    );
}

#[test]
fn a_large_configuration_is_refused() {
    let error = ProxyConfig::read(&vec![b' '; limits::CONFIG_BYTES + 1]).unwrap_err();
    assert_has(error, "over the limit of 4 MiB");
}

#[test]
fn a_small_configuration_cannot_grow_large() {
    let entries = |count, value: &str| {
        let entries = Vec::from_iter((0..count).map(|n| format!(r#""k{n}": {value}"#)));
        format!("{{{}}}", entries.join(","))
    };
    let wide = format!(r#"{{"{}": {}}}"#, "x".repeat(1000), entries(1000, "1"));
    let notices = ProxyConfig::read(wide.as_bytes()).unwrap().notices;
    assert!(notices.last().unwrap().to_string().ends_with("xxx\"…"));

    let data = entries(5, r##""# KubeProxyConfiguration""##);
    let error = ProxyConfig::read(format!(r#"{{"data": {data}}}"#).as_bytes()).unwrap_err();
    assert_has(error, "all mention KubeProxyConfiguration: keep one");
}

#[test]
fn hints_that_every_port_would_copy_are_bounded() {
    let web = service("clusterIP: 10.96.0.1, ports: [{port: 80}]", "");
    let hinted = |count, length| {
        let zones = list(count, |_| format!("{{name: {}}}", "z".repeat(length)));
        let endpoint = format!("{{addresses: [10.1.0.1], hints: {{forZones: {zones}}}}}");
        let fields = format!("ports: [{{port: 80}}], endpoints: [{endpoint}]");
        problems(&cluster(&[&web, &slice("a", &fields)]))
    };
    assert_eq!(hinted(8, 253), "");
    for (count, length) in [(33, 1), (1, 4097)] {
        assert_has(hinted(count, length), "endpoints[0].hints: over the limit");
    }
}
