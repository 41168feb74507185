//! What the next start finds.

use std::fs;

use super::*;
use crate::rig::Fate::Pod;
use crate::rig::{nftsvc, writes_nothing};

fn append(folder: &Path, text: &str) {
    let file = fs::File::options()
        .append(true)
        .open(folder.join("s.state"));
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn a_restart_loses_nothing_that_the_kernel_does_not_keep() {
    let folder = node();
    let server = Server::start(&folder);
    let mut long = service(&"long".repeat(50), 3, &[3, 4]);
    long["ports"][0]["endpoints"][1]["readiness"] = "draining".into();
    let (winner, loser) = (service("a", 1, &[1]), service("b", 1, &[2]));
    let batch = json!({"put": [winner, loser, long, service("gone", 4, &[1])]});
    assert_eq!(server.call("POST /v1/batch", &batch.to_string()).0, 200);
    assert_eq!(server.call("DELETE /v1/services/gone", "").0, 200);
    drop(server);

    let server = writes_nothing(|| Server::start(&folder));
    assert_eq!(server.list(), json!([winner, loser, long]));
    assert_eq!(
        server.get(&format!("/v1/services/{}", "long".repeat(50))),
        long
    );
    assert_eq!(server.call("DELETE /v1/services/a", "").0, 200);
    assert_eq!(pod_at(1), Pod(2));
    drop(server);

    // As after a reboot.
    testkit::nft("flush ruleset");
    let _server = Server::start(&folder);
    assert_eq!([1, 3].map(pod_at), [2, 3].map(Pod));
}

#[test]
fn a_crash_leaves_a_batch_wholly_made_or_not_at_all() {
    let folder = node();
    Server::start(&folder).put(&service("a", 1, &[1]));
    let batch = json!({"put": [service("b", 2, &[2])], "delete": ["a"]});
    append(folder.path(), &batch.to_string());
    let server = writes_nothing(|| Server::start(&folder));
    assert_eq!(server.list(), json!([service("a", 1, &[1])]));
    drop(server);
    append(folder.path(), "\n");
    assert_eq!(Server::start(&folder).list(), batch["put"]);
    assert_eq!(routed(), ["b"]);
}

#[test]
fn without_the_state_file_the_kernels_services_stay_and_can_be_changed() {
    let folder = node();
    let put = [service("a", 1, &[1]), service("b", 2, &[2])];
    Server::start(&folder).done("POST /v1/batch", &json!({"put": put}));
    fs::remove_file(folder.path().join("s.state")).unwrap();
    let server = writes_nothing(|| Server::start(&folder));
    writes_nothing(|| server.done("PUT /v1/services", &server.get("/v1/services")));
    assert_eq!(routed(), ["a", "b"]);
    server.put(&service("a", 1, &[3]));
    assert_eq!([1, 2].map(pod_at), [3, 2].map(Pod));
    assert_eq!(server.call("DELETE /v1/services/b", "").0, 200);
    assert_eq!(routed(), ["a"]);
}

#[test]
fn a_state_file_that_is_deleted_comes_back() {
    let folder = node();
    let server = Server::start(&folder);
    server.put(&service("a", 1, &[1]));
    fs::remove_file(folder.path().join("s.state")).unwrap();
    server.put(&service("b", 2, &[2]));
    drop(server);
    testkit::nft("flush ruleset");
    let _server = Server::start(&folder);
    assert_eq!(routed(), ["a", "b"]);
}

#[test]
fn the_state_file_does_not_grow_with_history() {
    let folder = node();
    let server = Server::start(&folder);
    server.put(&service("a", 1, &[1]));
    let bulky = |round: u8| json!({"id": "b", "ports": [{"protocol": "tcp", "port": round, "name": "n".repeat(500_000)}]});
    (1..=24).for_each(|round| server.put(&bulky(round)));
    assert!(folder.path().join("s.state").metadata().unwrap().len() < 6 << 20);
    drop(server);
    assert!(Server::start(&folder).list() == json!([service("a", 1, &[1]), bulky(24)]));
}

#[test]
fn a_socket_or_state_that_is_not_ours_is_left_alone() {
    let folder = node();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let refuses = |socket, state, table, why| {
        let before = fs::read(path(state)).ok();
        let words = [
            "serve",
            "--socket",
            &path(socket),
            "--state",
            &path(state),
            "--table",
            table,
        ];
        writes_nothing(|| nftsvc(&words, "")).exits(1).says(why);
        assert_eq!(fs::read(path(state)).ok(), before);
        assert!(!folder.path().join("other").exists());
    };
    let server = Server::start(&folder);
    fs::write(path("notes"), "keep me").unwrap();
    refuses("s", "new", "nftsvc", "another program listens");
    refuses("other", "new", "nftsvc", "has the table nftsvc");
    refuses("other", "s.state", "second", "is using it");
    refuses("notes", "notes", "nftsvc", "is not a socket");
    refuses("other", "notes", "second", "not a state file");
    refuses("no/folder", "new", "nftsvc", "No such file");
    server.put(&service("a", 1, &[1]));
    drop(server);
    refuses("other", "s.state", "second", "that of the table \"nftsvc\"");
    append(folder.path(), "{\"put\": 7}\n");
    refuses("other", "s.state", "nftsvc", "line 3: put");
    fs::write(path("newer"), "{\"nftsvcState\": 2}\n").unwrap();
    refuses("other", "newer", "nftsvc", "a newer nftsvc");
}
