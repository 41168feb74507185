//! `nftsvc serve`: a server in a folder of its own, and a client.

mod changes;
mod refusals;
mod restarts;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::{self, BINARY};

pub struct Server {
    child: Child,
    socket: PathBuf,
}

fn node() -> tempfile::TempDir {
    rig::node();
    tempfile::tempdir().unwrap()
}

impl Server {
    fn start(folder: impl AsRef<Path>) -> Self {
        Self::start_by(Command::new(BINARY), folder, &[])
    }

    fn start_by(mut command: Command, folder: impl AsRef<Path>, flags: &[&str]) -> Self {
        let socket = folder.as_ref().join("s");
        command.args(["serve", "--socket"]).arg(&socket).args(flags);
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let is_serving = log.any(|line| {
            eprintln!("{line}");
            line.contains("serving")
        });
        assert!(is_serving);
        std::thread::spawn(move || log.for_each(|line| eprintln!("{line}")));
        let server = Self { child, socket };
        // The answer follows the first commit.
        server.done("POST /v1/batch", &json!({}));
        server
    }

    fn send(&self, text: &str) -> UnixStream {
        let mut stream = UnixStream::connect(&self.socket).unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    fn call(&self, what: &str, body: &str) -> (u16, Value) {
        let length = body.len();
        answer(self.send(&format!(
            "{what} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n{body}"
        )))
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let (status, body) = self.call(&format!("GET {path}"), "");
        assert_eq!(status, 200, "{body}");
        body
    }

    #[track_caller]
    fn done(&self, what: &str, body: &Value) {
        assert_eq!(
            self.call(what, &body.to_string()),
            (200, json!({"problems": []}))
        );
    }

    #[track_caller]
    fn put(&self, service: &Value) {
        let id = service["id"].as_str().unwrap().bytes();
        let id = String::from_iter(id.map(|byte| format!("%{byte:02x}")));
        self.done(&format!("PUT /v1/services/{id}"), service);
    }

    fn list(&self) -> Value {
        self.get("/v1/services")["services"].take()
    }

    fn follow(&self) -> impl Iterator<Item = Value> + use<> {
        let lines = BufReader::new(self.send("GET /v1/changes HTTP/1.0\r\n\r\n")).lines();
        let events = lines.map(Result::unwrap).filter(|it| it.starts_with('{'));
        let events = events.map(|line| serde_json::from_str(&line).unwrap());
        events.filter(|event| *event != json!({"changes": []}))
    }
}

/// As in a crash.
impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn answer(mut stream: UnixStream) -> (u16, Value) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    (
        head[9..12].parse().unwrap(),
        serde_json::from_str(body).unwrap(),
    )
}

/// At 10.96.0.`last`, on TCP and UDP port 80.
fn service(id: &str, last: u8, pods: &[u8]) -> Value {
    let frontend = json!({"kind": "clusterIP", "address": format!("10.96.0.{last}")});
    let endpoint = |pod| json!({"address": format!("10.244.0.{pod}"), "port": 8080});
    let endpoints = Value::from_iter(pods.iter().map(endpoint));
    let port =
        |it| json!({"protocol": it, "port": 80, "frontends": [frontend], "endpoints": endpoints});
    json!({"id": id, "ports": [port("tcp"), port("udp")]})
}

fn pod_at(last: u8) -> rig::Fate {
    rig::connect(&format!("10.96.0.{last}:80"))
}

fn routed() -> Vec<String> {
    let dataplane = nftsvc::Dataplane::open(nftsvc::Config::new()).unwrap();
    let ids = dataplane.routes().map(|route| route.service().to_owned());
    Vec::from_iter(std::collections::BTreeSet::from_iter(ids))
}
