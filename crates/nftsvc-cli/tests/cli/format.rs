//! Files in our own format, and what `status` and `explain` say of what only they can ask for.

use serde_json::{Value, json};

use crate::rig::*;

const FILE: &str = "
settings: {node: {addresses: [192.168.1.10]}}
services:
- id: host
  ports:
  - port: 2222
    frontends: [{kind: hostPort, address: 0.0.0.0}]
    endpoints: [{address: 10.244.0.1, port: 8080, weight: 3}, {address: 10.244.0.2, port: 8080}]
- id: media
  ports:
  - port: 8000
    lastPort: 8999
    frontends: [{kind: externalIP, address: 192.0.2.1, sourceTranslation: 192.168.1.10}]
    endpoints: [{address: 10.244.0.3}]
  - protocol: any
    frontends: [{kind: externalIP, address: 192.0.2.2}]
    endpoints: [{address: 10.244.0.4}]
- id: wide
  forwarding: direct
  ports:
  - port: 80
    frontends: [{kind: loadBalancer, address: 192.0.2.3, policy: local}]
    endpoints: [{address: 10.244.0.1, port: 8080, location: local}]
";

fn on_file(command: &[&str], text: &str) -> Run {
    nftsvc(&[command, &["-f", "-"]].concat(), text)
}

#[test]
fn a_file_without_kubernetes_is_served_and_shown() {
    node();
    assert_eq!(on_file(&["apply", "--strict"], FILE).exits(0).err, "");
    assert!(matches!(connect("192.168.1.10:2222"), Fate::Pod(1 | 2)));
    assert_eq!(connect("192.0.2.1:8080"), Fate::Pod(3));
    assert_eq!(connect("192.0.2.2:8080"), Fate::Pod(4));
    assert_eq!(
        nftsvc(&["status"], "").exits(0).out,
        "table nftsvc: 3 Services, 4 frontends
SERVICE  FRONTEND                 KIND           ENDPOINTS
host     0.0.0.0:2222/tcp         host port      10.244.0.1:8080, share 3/4
                                                 10.244.0.2:8080, share 1/4
media    192.0.2.1:8000-8999/tcp  external IP    10.244.0.3:8000-8999
                                                 source translation 192.168.1.10
media    all of 192.0.2.2         external IP    10.244.0.4
wide     192.0.2.3:80/tcp         load balancer  10.244.0.1:8080 (from outside)
                                                 10.244.0.1:8080 (from inside)
                                                 direct forwarding to 1 endpoint
"
    );
    let status: Value = nftsvc(&["status", "--json"], "").out.parse().unwrap();
    let [host, media, wide] = [0, 1, 2].map(|it| &status["services"][it]["frontends"][0]);
    assert_eq!(
        (&host["kind"], &host["endpoints"][0]["share"]),
        (&json!("hostPort"), &json!(3))
    );
    assert_eq!(
        (&media["lastPort"], &media["sourceTranslation"]),
        (&json!(8999), &json!("192.168.1.10"))
    );
    assert_eq!(
        wide["directEndpoints"],
        json!([{"address": "10.244.0.1", "port": 8080, "share": 1}])
    );
}

#[test]
fn explain_and_render_take_such_a_file() {
    assert!(
        on_file(&["render"], FILE)
            .exits(0)
            .out
            .contains("10.244.0.4")
    );
    let to = "--to=192.0.2.1:8123,192.0.2.3:80";
    let run = on_file(&["explain", "--json", "--from=203.0.113.7", to], FILE).exits(0);
    let lines = Vec::from_iter(run.out.lines().map(|it| it.parse::<Value>().unwrap()));
    assert_eq!(lines[0]["frontend"]["lastPort"], 8999);
    assert_eq!(lines[0]["outcomes"][0]["destination"], "10.244.0.3:8123");
    assert_eq!(lines[0]["outcomes"][0]["source"], "192.168.1.10");
    assert_eq!(
        [&lines[0]["direct"], &lines[1]["direct"]],
        [&Value::Null, &json!(true)]
    );
}

#[test]
fn apply_takes_an_export_back_and_writes_nothing() {
    node();
    let sticky = json!({"spec": {"sessionAffinity": "ClientIP", "ports": [{"name": "TCP", "port": 80, "nodePort": 30080}]}});
    let objects = [
        with(service("web", 10), sticky),
        slice("web", &[1, 2]),
        service_cidr(),
    ];
    try_apply(
        &["--table=a", "--masquerade=sets", "--count-connections"],
        &objects,
    )
    .exits(0);
    on_file(
        &[
            "apply",
            "--table=b",
            "--mark-bit=3",
            "--loopback-host-ports",
        ],
        FILE,
    )
    .exits(0);
    writes_nothing(|| {
        for table in ["--table=a", "--table=b"] {
            let export = nftsvc(&["status", "--export", table], "").exits(0);
            assert_eq!(export.err, "");
            assert_eq!(
                on_file(&["apply"], &export.out).exits(0).out,
                "no changes\n"
            );
        }
    });
    let one = nftsvc(&["status", "--export", "--table=b", "wide"], "").exits(0);
    assert_eq!((one.out.lines().count(), &*one.err), (3, ""));
}

#[test]
fn an_export_names_the_service_that_it_cannot_give_exactly() {
    node();
    let endpoint = |n: u32| json!({"address": format!("10.244.1.{n}"), "weight": 1000 + 377 * n});
    let port = json!({"port": 80, "frontends": [{"kind": "clusterIP", "address": "10.96.0.1"}],
        "endpoints": (1..40).map(endpoint).collect::<Value>()});
    let odd = json!({"id": "odd", "balancing": "flow-hash", "hashBuckets": 256, "ports": [port]});
    on_file(&["apply"], &odd.to_string()).exits(0);
    let export = nftsvc(&["status", "--export"], "")
        .exits(0)
        .says("would change Service odd");
    assert_eq!(
        on_file(&["apply"], &export.out).exits(0).out,
        "1 Service updated\n"
    );
}

#[test]
fn a_service_with_a_bad_value_keeps_what_it_had() {
    node();
    on_file(&["apply"], FILE).exits(0);
    writes_nothing(|| {
        let run = on_file(&["apply"], &FILE.replace("lastPort", "endPort"));
        run.exits(3)
            .says("Service media: ports[0].endPort: unknown field");
        on_file(&["apply"], &FILE.replace("id: media", "name: media")).exits(1);
        on_file(&["apply"], "services: []")
            .exits(1)
            .says("would empty a working table");
    });
}

#[test]
fn settings_have_one_source() {
    let both = format!("{FILE}---\n{}", list(&web()));
    on_file(&["render"], &both)
        .exits(1)
        .says("both settings and Kubernetes objects");
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "mode: nftables").unwrap();
    let flag = format!("--config={}", config.path().display());
    on_file(&["render", &flag], FILE)
        .exits(2)
        .says("so --config has no say");
}

#[test]
fn loopback_host_ports_need_their_flag() {
    node();
    let text = "{id: a, ports: [{port: 2222, frontends: [{kind: hostPort, address: 127.0.0.1}],
        endpoints: [{address: 10.244.0.1, port: 8080}]}]}";
    on_file(&["apply"], text)
        .exits(3)
        .says("loopback host ports are turned off");
    on_file(&["apply", "--loopback-host-ports"], text).exits(0);
    assert_eq!(connect("127.0.0.1:2222"), Fate::Pod(1));
}
