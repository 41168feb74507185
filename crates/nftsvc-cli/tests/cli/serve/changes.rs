//! Requests that are carried out.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::rig::Fate::Pod;
use crate::rig::Flow;

#[test]
fn a_service_is_put_got_explained_and_deleted() {
    let folder = node();
    let server = Server::start(&folder);
    let web = service("shop/wéb %?#\n", 1, &[1]);
    let path = "/v1/services/shop%2Fw%C3%A9b%20%25%3F%23%0A";
    server.put(&web);
    assert_eq!(pod_at(1), Pod(1));
    assert_eq!(
        (server.get(path), server.list()),
        (web.clone(), json!([web]))
    );

    let question = json!({"from": "203.0.113.7", "to": "10.96.0.1:80/udp"}).to_string();
    let (_, told) = server.call("POST /v1/explain", &question);
    assert_eq!(told["service"], web["id"]);
    assert_eq!(told["outcomes"][0]["destination"], "10.244.0.1:8080");

    for _ in 0..2 {
        assert_eq!(server.call(&format!("DELETE {path}"), "").0, 200);
    }
    assert_eq!(server.call(&format!("GET {path}"), "").0, 404);
    assert_eq!((server.list(), routed()), (json!([]), vec![]));

    // As Windows saves it.
    let saved = format!("\u{feff}{:#}\n", service("a", 1, &[2])).replace('\n', "\r\n");
    assert_eq!(server.call("PUT /v1/services/a", &saved).0, 200);
    assert_eq!(server.list(), json!([service("a", 1, &[2])]));
}

#[test]
fn a_batch_is_one_transaction_and_replacing_all_removes_the_rest() {
    let folder = node();
    rig::apply(&rig::web());
    let server = Server::start(&folder);
    server.put(&service("a", 1, &[1]));
    let mut kernel = nftsvc::nftwire::Connection::open().unwrap();
    let before = kernel.generation().unwrap();
    let put = [service("b", 1, &[2]), service("c", 3, &[3])];
    server.done("POST /v1/batch", &json!({"put": put, "delete": ["a"]}));
    assert_eq!(kernel.generation().unwrap(), before.next());
    assert_eq!([1, 3, 10].map(pod_at), [2, 3, 1].map(Pod));

    server.done("PUT /v1/services", &json!({"services": [put[1]]}));
    assert_eq!(
        (server.list(), routed()),
        (json!([put[1]]), vec!["c".into()])
    );
    server.done("PUT /v1/services?force=true", &json!({"services": null}));
    assert_eq!((server.list(), routed()), (json!([]), vec![]));
}

#[test]
fn an_answer_names_the_problems_that_the_change_has_or_makes() {
    let folder = node();
    let server = Server::start(&folder);
    let problems = |id: &str, last| {
        let body = service(id, last, &[1]).to_string();
        let (status, mut told) = server.call(&format!("PUT /v1/services/{id}"), &body);
        assert_eq!(status, 200);
        told["problems"].take()
    };
    assert_eq!(problems("b", 1), json!([]));
    let conflicts = problems("a", 1);
    assert_eq!(
        [&conflicts[0]["kind"], &conflicts[0]["service"]],
        ["conflict", "b"]
    );
    assert_eq!(problems("b", 1), conflicts);
    assert_eq!(problems("c", 3), json!([]));
    assert_eq!(server.get("/v1/problems")["problems"], conflicts);
}

#[test]
fn the_stream_has_all_routes_then_each_change_and_all_again_after_a_repair() {
    let folder = node();
    let server = Server::start(&folder);
    server.put(&service("a", 1, &[1]));
    let mut events = server.follow();
    assert_eq!(events.next().unwrap()["routes"][1]["service"], "a");
    server.put(&service("a", 1, &[2]));
    let change = events.next().unwrap()["changes"][0].take();
    let endpoints = ["before", "after"].map(|it| &change[it][0]["endpoints"][0]["address"]);
    assert_eq!(endpoints, ["10.244.0.1", "10.244.0.2"]);
    testkit::nft("flush ruleset");
    assert_eq!(events.next().unwrap()["routes"][1]["service"], "a");
    assert_eq!(pod_at(1), Pod(2));
    assert_eq!(server.get("/v1/health")["repairs"], 1);
}

#[test]
fn of_concurrent_changes_the_kernel_the_list_and_the_file_keep_the_same() {
    let folder = node();
    let server = Server::start(&folder);
    std::thread::scope(|scope| {
        for pod in 1..=4 {
            let server = &server;
            scope.spawn(move || {
                (1..=30).for_each(|it| server.put(&service(&format!("{it:02}"), it, &[pod])))
            });
        }
    });
    let list = server.list();
    for last in 1..=30 {
        let Pod(pod) = pod_at(last) else { panic!() };
        assert_eq!(
            list[usize::from(last) - 1],
            service(&format!("{last:02}"), last, &[pod])
        );
    }
    drop(server);
    assert_eq!(rig::writes_nothing(|| Server::start(&folder).list()), list);
}

#[test]
fn a_signal_ends_streams_and_stale_flows_and_leaves_the_rules() {
    let folder = node();
    let mut server = Server::start(&folder);
    server.put(&service("a", 1, &[1]));
    let flow = Flow::to("10.96.0.1:80");
    assert_eq!(flow.ask(), Pod(1));
    let mut events = server.follow();
    events.next().unwrap();
    server.put(&service("a", 1, &[2]));
    testkit::try_run("kill", &[&server.child.id().to_string()], "").unwrap();
    assert!(server.child.wait().unwrap().success());
    assert_eq!((flow.ask(), events.count()), (Pod(2), 1));
    assert!(!server.socket.exists());
}

#[test]
fn the_socket_and_the_state_are_their_owners_alone() {
    let folder = node();
    let mode = |name| {
        folder
            .path()
            .join(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    let mut lax = Command::new("sh");
    lax.args(["-c", r#"umask 0; exec "$0" "$@""#, BINARY]);
    drop(Server::start_by(lax, &folder, &[]));
    assert_eq!(["s", "s.state"].map(mode), [0o600; 2]);
    let _server = Server::start_by(Command::new(BINARY), &folder, &["--socket-mode=660"]);
    assert_eq!(["s", "s.state"].map(mode), [0o660, 0o600]);
}

#[test]
fn the_description_is_whole_and_its_operations_exist() {
    let folder = node();
    let server = Server::start(&folder);
    let description = server.get("/v1/openapi.json");
    for reference in description.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(description.pointer(pointer).is_some(), "{pointer}");
    }
    for (path, operations) in description["paths"].as_object().unwrap() {
        for method in ["get", "put", "post", "delete", "patch"] {
            server.put(&service("a", 1, &[1]));
            let what = format!("{} {}", method.to_uppercase(), path.replace("{id}", "a"));
            let mut status = [0; 12];
            let mut stream = server.send(&format!("{what} HTTP/1.0\r\n\r\n"));
            stream.read_exact(&mut status).unwrap();
            let expected = match operations.get(method) {
                None => b"405",
                Some(it) if it.get("requestBody").is_some() => b"400",
                Some(_) => b"200",
            };
            assert_eq!(&status[9..], expected, "{what}");
        }
    }
}

#[test]
fn node_ports_are_served_at_the_address_in_the_settings() {
    let folder = node();
    let file = folder.path().join("settings.yaml");
    std::fs::write(&file, "settings: {node: {addresses: [192.168.1.10]}}").unwrap();
    let flags = ["--settings", file.to_str().unwrap()];
    let server = Server::start_by(Command::new(BINARY), &folder, &flags);
    let mut web = service("a", 1, &[2]);
    web["ports"][0]["frontends"] = json!([{"kind": "nodePort", "port": 30080}]);
    server.put(&web);
    assert_eq!(rig::connect("192.168.1.10:30080"), Pod(2));

    std::fs::write(&file, server.get("/v1/services").to_string()).unwrap();
    let words = [
        &["serve", "--socket", server.socket.to_str().unwrap()],
        &flags[..],
    ]
    .concat();
    rig::nftsvc(&words, "").exits(1).says("only settings");
}
