//! `flows`, and the Services that it and `status` are asked for.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::rig::*;

fn flows(services: &[&str]) -> Vec<Value> {
    let run = nftsvc(&[&["flows", "--json"], services].concat(), "").exits(0);
    let mut answer: Value = serde_json::from_str(&run.out).unwrap();
    serde_json::from_value(answer["flows"].take()).unwrap()
}

fn shop(pods: &[u8]) -> [Value; 2] {
    let ports = json!([{"name": "TCP", "port": 80, "nodePort": 30080}]);
    let patch = json!({"spec": {"type": "NodePort", "ports": ports}});
    [with(service("shop", 11), patch), slice("shop", pods)]
}

#[test]
fn flows_are_listed_by_service_with_their_endpoints() {
    node();
    apply(&[web(), shop(&[2])].concat());
    assert_eq!(Flow::to("10.96.0.10:80").ask(), Fate::Pod(1));
    assert_eq!(connect("10.244.0.3:8080"), Fate::Pod(3), "for no Service");
    let held = TcpStream::connect("192.168.1.10:30080").unwrap();
    let client = held.local_addr().unwrap();

    assert_eq!(flows(&[]).len(), 2);
    let [web] = &flows(&["default/web"])[..] else {
        panic!("not one flow");
    };
    assert_eq!(
        [
            &web["protocol"],
            &web["endpoint"]["address"],
            &web["masqueradedAs"]
        ],
        [&json!("udp"), &json!("10.244.0.1"), &Value::Null]
    );
    let mut found = flows(&["shop"]);
    assert!(found[0]["masqueradedAs"].take().is_object());
    let expected = json!({
        "service": "default/shop", "protocol": "tcp", "answered": true, "serving": true,
        "client": {"address": client.ip(), "port": client.port()},
        "frontend": {"address": "192.168.1.10", "port": 30080},
        "endpoint": {"address": "10.244.0.2", "port": 8080},
        "masqueradedAs": null,
    });
    assert_eq!(found, [expected]);

    apply(&shop(&[3]));
    let text = writes_nothing(|| nftsvc(&["flows"], "").exits(0).out);
    let lines = Vec::from_iter(text.lines());
    assert_eq!(lines.len(), 2, "{text}");
    assert!(lines[1].contains("10.244.0.2:8080") && lines[1].ends_with("endpoint has left"));
}

#[test]
fn status_shows_only_the_services_that_are_named() {
    node();
    apply(&[web(), shop(&[2])].concat());
    let text = nftsvc(&["status", "default/shop"], "").exits(0).out;
    assert!(
        text.contains("10.96.0.11:80") && !text.contains("web"),
        "{text}"
    );
    let both = nftsvc(&["status", "--json", "web", "default/shop", "shop"], "").exits(0);
    let both: Value = serde_json::from_str(&both.out).unwrap();
    assert_eq!(both["services"].as_array().unwrap().len(), 2);
    for command in ["status", "flows"] {
        let run = nftsvc(&[command, "web", "other/web", "we"], "").exits(1);
        assert_eq!(run.says(r#"no Service "other/web", "we""#).out, "");
    }
}
