//! Bad, huge, slow and abandoned requests.

use std::net::Shutdown;

use super::*;
use crate::rig::Fate::Pod;
use crate::rig::{with, writes_nothing};

#[test]
fn bad_requests_say_why_and_change_nothing() {
    let folder = node();
    let server = Server::start(&folder);
    let (a, moved, b) = (
        service("a", 1, &[1]),
        service("a", 1, &[2]),
        service("b", 2, &[2]),
    );
    server.put(&a);
    let state = || std::fs::read(folder.path().join("s.state")).unwrap();
    let before = state();
    let invalid = with(moved.clone(), json!({"affinitySeconds": 0}));
    let wide = json!({"id": "c", "ports": [{"port": 70000}]});
    let refuses = |what: &str, body: &dyn std::fmt::Display, status, part: &str| {
        let (found, told) = writes_nothing(|| server.call(what, &body.to_string()));
        let says_why = told["error"].as_str().is_some_and(|it| it.contains(part));
        assert!(found == status && says_why, "{what}: {found} {told}");
    };

    let one = "PUT /v1/services/a";
    refuses(one, &"", 400, "not a JSON object");
    refuses(one, &r#"["a"]"#, 400, "not a JSON object");
    refuses(one, &r#"{"id": "a""#, 400, "EOF");
    refuses(one, &format!("{moved}{moved}"), 400, "trailing");
    refuses(one, &format!("{{\"id\":{}", "[".repeat(100_000)), 400, "id");
    refuses(one, &json!({"id": "a", "prots": []}), 400, "prots");
    refuses(one, &b, 400, "id: the path has another");
    refuses(one, &invalid, 422, "Service a: affinity");
    refuses("PUT /v1/services/a?dryRun=true", &moved, 400, "dryRun");
    refuses("DELETE /v1/services/", &"", 400, "empty");
    refuses("DELETE /v1/services/%ff", &"", 400, "UTF-8");
    refuses("DELETE /v1/services", &"", 405, "GET, PUT");
    refuses("GET /v2/services", &"", 404, "openapi.json");

    let batch = "POST /v1/batch";
    refuses(
        batch,
        &json!({"put": [b, wide]}),
        400,
        "put[1].ports[0].port",
    );
    refuses(batch, &json!({"put": [b, invalid]}), 422, "affinity");
    refuses(
        batch,
        &json!({"put": [b, b]}),
        400,
        "put[1].id: b is named twice",
    );
    refuses(
        batch,
        &json!({"put": [moved], "delete": ["a"]}),
        400,
        "delete[0]",
    );
    refuses(batch, &json!({"remove": ["a"]}), 400, "remove");

    let hashed = |id: String, frontends: u8| {
        let frontend = |it| json!({"kind": "clusterIP", "address": format!("10.97.0.{it}")});
        let mut service = with(
            service(&id, 1, &[1]),
            json!({"balancing": "flow-hash", "hashBuckets": 65536}),
        );
        service["ports"][0]["frontends"] = (1..=frontends).map(frontend).collect();
        service
    };
    refuses(
        batch,
        &json!({"put": [hashed("c".into(), 16)]}),
        413,
        "Service c would take",
    );
    let many = Value::from_iter((0..80).map(|it| hashed(it.to_string(), 1)));
    refuses(batch, &json!({"put": many}), 413, "all Services would take");

    let all = "PUT /v1/services";
    refuses(all, &"{}", 409, "force=true");
    refuses(
        all,
        &json!({"services": [service("a", 1, &[])]}),
        409,
        "every endpoint",
    );
    refuses(
        all,
        &json!({"services": [b], "settings": {}}),
        400,
        "settings",
    );
    refuses(all, &json!({"services": [b], "version": 2}), 400, "version");

    let packet = |to| json!({"from": "10.0.0.1", "to": to});
    refuses("POST /v1/explain", &packet("10.96.0.1"), 400, "to: ");
    refuses("POST /v1/explain", &packet("[fd00::1]:80"), 400, "version");
    assert_eq!(
        (server.list(), pod_at(1), state()),
        (json!([a]), Pod(1), before)
    );
}

#[test]
fn huge_slow_and_abandoned_requests_hold_up_nobody() {
    let folder = node();
    let server = Server::start(&folder);
    let body = service("late", 9, &[1]).to_string();
    let begin = |length: usize| {
        server.send(&format!(
            "PUT /v1/services/late HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{body}"
        ))
    };
    assert_eq!(answer(begin(1 << 40)).0, 413);
    // What has come of each is a whole Service.
    let stalled = begin(body.len() + 1);
    let cut = begin(body.len() + 1);
    cut.shutdown(Shutdown::Write).unwrap();
    assert_eq!(answer(cut).0, 400);
    drop(begin(body.len() + 1));
    let _silent = Vec::from_iter((0..300).map(|_| server.send("GET /v1/serv")));

    server.put(&service("a", 1, &[1]));
    assert_eq!(answer(stalled).0, 408);
    assert_eq!(server.list(), json!([service("a", 1, &[1])]));
    assert_eq!(routed(), ["a"]);
}

#[test]
fn a_stream_that_is_not_read_is_ended_without_a_gap() {
    let folder = node();
    let server = Server::start(&folder);
    let mut events = server.follow();
    events.next().unwrap();
    let version = |number: u16| {
        let frontend = json!({"kind": "clusterIP", "address": "10.96.0.1"});
        let endpoint = json!({"address": "10.244.0.1", "port": number});
        json!({"id": "a", "ports": [{"port": 80, "frontends": [frontend], "endpoints": [endpoint]}]})
    };
    // More than the backlog and all buffers hold.
    (1..=5500).for_each(|number| server.put(&version(number)));
    let ports = events.map(|mut it| it["changes"][0]["after"][0]["endpoints"][0]["port"].take());
    let ports = Vec::from_iter(ports.take(5500));
    assert!((1..5500).contains(&ports.len()));
    assert!(ports.iter().zip(1..).all(|(port, number)| *port == number));
}

#[test]
fn a_change_that_cannot_be_kept_is_not_made() {
    let folder = node();
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"trap '' XFSZ; exec prlimit --fsize=1500 "$0" "$@""#,
        BINARY,
    ]);
    let server = Server::start_by(limited, &folder, &[]);
    server.put(&service("a", 1, &[1]));
    let many = json!({"put": Vec::from_iter((2..9).map(|it| service(&it.to_string(), it, &[1])))});
    let (status, told) = writes_nothing(|| server.call("POST /v1/batch", &many.to_string()));
    assert_eq!(status, 507, "{told}");
    server.put(&service("b", 2, &[2]));
    drop(server);
    let expected = json!([service("a", 1, &[1]), service("b", 2, &[2])]);
    assert_eq!(Server::start(&folder).list(), expected);
}

#[test]
fn a_change_that_the_kernel_refuses_is_taken_back() {
    let folder = node();
    let server = Server::start(&folder);
    let kept = json!([service("a", 1, &[1]), service("b", 2, &[2])]);
    server.done("POST /v1/batch", &json!({"put": kept}));
    // Nobody else can write to a table while the process that owns it lives.
    let mut owner = Command::new("nft")
        .arg("-i")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let take = "delete table ip nftsvc; add table ip nftsvc { flags owner; }\n";
    owner
        .stdin
        .as_ref()
        .unwrap()
        .write_all(take.as_bytes())
        .unwrap();
    testkit::lan::eventually(|| {
        testkit::nft("list table ip nftsvc")
            .contains("flags owner")
            .then_some(())
    });
    let batch = json!({"put": [service("a", 1, &[3]), service("c", 3, &[3])], "delete": ["b"]});
    assert_eq!(server.call("POST /v1/batch", &batch.to_string()).0, 503);
    assert_eq!(server.list(), kept);

    drop(owner.stdin.take());
    owner.wait().unwrap();
    server.done("POST /v1/batch", &json!({}));
    assert_eq!(routed(), ["a", "b"]);
    assert_eq!(pod_at(1), rig::Fate::Pod(1));
    drop(server);
    assert_eq!(Server::start(&folder).list(), kept);
}

#[test]
fn unfinished_bodies_cannot_fill_the_memory() {
    let folder = node();
    let server = Server::start(&folder);
    let (head, part) = (
        "POST /v1/batch HTTP/1.1\r\ncontent-length: 200000000\r\n\r\n",
        vec![b' '; 1 << 20],
    );
    let clients = [(); 3].map(|()| server.send(head));
    let refused = (0..190)
        .flat_map(|_| &clients)
        .find(|&(mut it)| it.write_all(&part).is_err());
    let mut status = [0; 12];
    refused.unwrap().read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 503");
    server.put(&service("a", 1, &[1]));
}
