//! Against a server that each test scripts, for what a real one cannot be made to do.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{ApiServer, Request, Watcher};
use crate::{Cluster, Kind, ProxyConfig};

const PATIENCE: Duration = Duration::from_secs(30);
/// JSON, but of no use to a decoder: half of a surrogate pair.
const UNDECODABLE: &str = r"\ud800";

/// A request that awaits its answer.
struct Call {
    head: String,
    stream: TcpStream,
}

impl Call {
    fn with(self, text: &str) -> Self {
        assert!(self.head.contains(text), "no {text} in {}", self.head);
        self
    }

    /// Each part arrives by itself.
    fn begin(mut self, status: u16) -> Self {
        write!(
            self.stream,
            "HTTP/1.1 {status} X\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        .unwrap();
        self
    }

    fn part(&mut self, bytes: &[u8]) {
        let chunk = [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat();
        self.stream.write_all(&chunk).unwrap();
    }

    fn answer(self, status: u16, body: &str) {
        let mut call = self.begin(status);
        call.part(body.as_bytes());
        _ = call.stream.write_all(b"0\r\n\r\n");
    }

    fn event(&mut self, change: &str, object: &str) {
        self.part(format!("{{\"type\":\"{change}\",\"object\":{object}}}\n").as_bytes());
    }
}

struct Bench {
    calls: HashMap<&'static str, mpsc::UnboundedReceiver<Call>>,
    watcher: Watcher,
    cluster: Cluster,
    folder: tempfile::TempDir,
}

impl Bench {
    async fn new() -> Self {
        Self::observed(|_| {}).await
    }

    async fn observed(observer: impl Fn(&Request) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = format!(
            "{{current-context: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
              clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}],
              users: [{{name: u, user: {{tokenFile: token}}}}]}}",
            listener.local_addr().unwrap()
        );
        fs::write(folder.path().join("kubeconfig"), kubeconfig).unwrap();
        fs::write(folder.path().join("token"), "first\n").unwrap();
        let (mut senders, mut calls) = (Vec::new(), HashMap::new());
        for resource in ["nodes", "servicecidrs", "services", "endpointslices"] {
            let (sender, receiver) = mpsc::unbounded_channel();
            senders.push((format!("/{resource}?"), sender));
            calls.insert(resource, receiver);
        }
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = lines
                    .take_while(|line| !line.is_empty())
                    .collect::<Vec<_>>()
                    .join("\n");
                if let Some((_, sender)) = senders.iter().find(|(path, _)| head.contains(path)) {
                    _ = sender.send(Call { head, stream });
                }
            }
        });
        let cluster = Cluster::new("here", ProxyConfig::default(), nftsvc::Config::new());
        let server = ApiServer::kubeconfig(folder.path().join("kubeconfig")).on_request(observer);
        Self {
            calls,
            watcher: Watcher::start(server, &cluster).await.unwrap(),
            cluster,
            folder,
        }
    }

    /// With these Services listed at version 5, and the watch of them.
    async fn listed(services: &[String]) -> (Self, Call) {
        let mut bench = Self::new().await;
        bench
            .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
            .await;
        bench
            .call("services")
            .await
            .answer(200, &list(services, ""));
        bench.update().await;
        let watch = bench
            .call("services")
            .await
            .with("watch=true")
            .with("resourceVersion=5");
        (bench, watch.begin(200))
    }

    async fn list_nothing(&mut self, resources: &[&str]) {
        for resource in resources {
            self.call(resource).await.answer(200, &list(&[], ""));
        }
    }

    async fn call(&mut self, resource: &str) -> Call {
        timeout(PATIENCE, self.calls.get_mut(resource).unwrap().recv())
            .await
            .unwrap()
            .unwrap()
    }

    /// The Services afterwards, each as its name and port.
    async fn update(&mut self) -> String {
        timeout(PATIENCE, self.watcher.update(&mut self.cluster))
            .await
            .unwrap();
        let describe = |service: nftsvc::Service| match service.get_ports() {
            [port] => format!("{}:{}", &service.id()["ns/".len()..], port.number()),
            ports => format!("{ports:?}"),
        };
        let mut services: Vec<_> = self.cluster.services().map(describe).collect();
        services.sort();
        services.join(" ")
    }

    async fn until(&mut self, services: &str) {
        while self.update().await != services {}
    }

    async fn is_quiet(&mut self) -> bool {
        timeout(
            Duration::from_millis(50),
            self.watcher.update(&mut self.cluster),
        )
        .await
        .is_err()
    }
}

fn run(test: impl Future<Output = ()>) {
    testkit::isolate();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(test);
}

/// Its version is its port.
fn service(name: &str, port: u16) -> String {
    let metadata = format!(
        r#""name":"{name}","namespace":"ns","resourceVersion":"{port}","uid":"é\u00e9\"]}}""#
    );
    let spec =
        format!(r#""clusterIP":"10.96.0.1","ports":[{{"port":{port}}}],"x":[-1.5e3,true,null]"#);
    format!(r#"{{"metadata":{{{metadata}}},"spec":{{{spec}}}}}"#)
}

fn damaged(name: &str, port: u16) -> String {
    service(name, port).replace("10.96.0.1", UNDECODABLE)
}

fn list(items: &[String], next: &str) -> String {
    let metadata = format!(r#"{{"resourceVersion":"5","continue":"{next}"}}"#);
    format!(
        r#"{{"kind":"List","count":1234, "metadata": {metadata},"items": [ {} ]}}"#,
        items.join(" ,\n")
    )
}

#[test]
fn the_first_update_waits_for_every_page_of_every_list() {
    run(async {
        let mut bench = Bench::new().await;
        bench
            .call("nodes")
            .await
            .with("metadata.name%3Dhere")
            .answer(200, &list(&[], ""));
        bench.list_nothing(&["servicecidrs"]).await;
        let first = bench
            .call("services")
            .await
            .with("service-proxy-name")
            .with("resourceVersion=0");
        first.answer(200, &list(&[service("a", 1)], "more"));
        let second = bench.call("services").await.with("continue=more");
        assert!(bench.is_quiet().await);
        second.answer(200, &list(&[service("b", 2)], ""));
        bench.call("endpointslices").await.answer(403, "{}");
        let slices = bench.call("endpointslices").await;
        assert!(bench.is_quiet().await);
        slices.answer(200, r#"{"items":null,"metadata":{"resourceVersion":"5"}}"#);
        assert_eq!(bench.update().await, "a:1 b:2");
    });
}

#[test]
fn a_cluster_without_service_cidrs_is_served_and_may_get_them() {
    for status in [403, 404] {
        run(async {
            let mut bench = Bench::new().await;
            bench
                .list_nothing(&["nodes", "services", "endpointslices"])
                .await;
            bench
                .call("servicecidrs")
                .await
                .answer(status, "page not found");
            bench.update().await;
            let cidr = r#"{"metadata":{"name":"a"},"spec":{"cidrs":["10.96.0.0/16"]}}"#;
            bench
                .call("servicecidrs")
                .await
                .answer(200, &list(&[cidr.into()], ""));
            assert_eq!(
                bench
                    .watcher
                    .update(&mut bench.cluster)
                    .await
                    .changes(Kind::ServiceCidr),
                1
            );
        });
    }
}

#[test]
fn a_watch_resumes_where_it_ended_and_an_expired_one_lists_again() {
    run(async {
        let (mut bench, mut watch) = Bench::listed(&[service("a", 1), service("b", 2)]).await;
        watch.event("MODIFIED", &service("a", 6));
        assert_eq!(bench.update().await, "a:6 b:2");
        watch.event("BOOKMARK", r#"{"metadata":{"resourceVersion":"8"}}"#);
        watch.stream.write_all(b"0\r\n\r\n").unwrap();

        let mut watch = bench
            .call("services")
            .await
            .with("resourceVersion=8")
            .begin(200);
        watch.event(
            "ERROR",
            r#"{"kind":"Status","status":"Failure","code":410}"#,
        );
        // A server that was restored from a backup has not reached our version.
        bench
            .call("services")
            .await
            .with("NotOlderThan")
            .answer(504, "{}");
        let newest = bench.call("services").await;
        assert!(!newest.head.contains("resourceVersion"), "{}", newest.head);
        newest.answer(200, &list(&[service("a", 6), service("c", 3)], ""));
        bench.until("a:6 c:3").await;
    });
}

#[test]
fn an_answer_that_is_no_whole_list_deletes_nothing() {
    let whole = list(&[service("a", 1), service("b", 2)], "");
    let cut = &whole[..whole.find(" ,").unwrap()];
    for answer in [
        cut,
        "{}",
        r#"{"metadata":{"resourceVersion":"5"}}"#,
        "<html>",
        "[]",
    ] {
        run(async {
            let (mut bench, mut watch) = Bench::listed(&[service("a", 1), service("b", 2)]).await;
            watch.part(b"not an event\n");
            bench.call("services").await.answer(200, answer);
            let again = bench.call("services").await;
            assert!(
                !again.head.contains("watch=") && bench.is_quiet().await,
                "{answer}"
            );
        });
    }
}

#[test]
fn an_undecodable_object_stays_as_it_was_and_stops_no_other() {
    run(async {
        let (mut bench, mut watch) =
            Bench::listed(&[service("a", 1), damaged("b", 2), service("c", 3)]).await;
        watch.event("MODIFIED", &damaged("a", 6));
        watch.event("DELETED", &damaged("c", 7));
        assert_eq!(bench.update().await, "a:1");
        watch.event("ERROR", r#"{"code":410}"#);
        let relist = bench.call("services").await.with("resourceVersion=7");
        relist.answer(200, &list(&[damaged("a", 6), service("d", 4)], ""));
        let _watch = bench.call("services").await.with("watch=true");
        assert_eq!(bench.update().await, "a:1 d:4");
    });
}

#[test]
fn a_rotated_token_is_used_at_once_and_a_lost_one_is_remembered() {
    run(async {
        let (mut bench, watch) = Bench::listed(&[]).await;
        let token = bench.folder.path().join("token");
        fs::write(&token, "second").unwrap();
        drop(watch.with("Bearer first\n"));
        let call = bench.call("services").await.with("Bearer second");
        fs::remove_file(token).unwrap();
        call.answer(401, "{}");
        bench.call("services").await.with("Bearer second");
    });
}

#[test]
fn a_kind_whose_watch_panics_is_listed_again() {
    run(async {
        let mut bench = Bench::observed(|request| assert_ne!(request.status(), Some(418))).await;
        bench
            .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
            .await;
        for (name, expected) in [("a", "a:1"), ("b", "b:1")] {
            let call = bench.call("services").await;
            assert!(!call.head.contains("watch="), "{}", call.head);
            call.answer(200, &list(&[service(name, 1)], ""));
            bench.until(expected).await;
            bench.call("services").await.with("watch=true").begin(418);
        }
    });
}

#[test]
fn bytes_may_arrive_in_any_pieces() {
    let body = list(&[service("a", 1), damaged("x", 9), service("b", 2)], "");
    let event = format!("{{\"object\":{},\"type\":\"ADDED\"}}\n", service("c", 6));
    for seed in 0..40 {
        run(async {
            let (mut bench, mut random) = (Bench::new().await, fastrand::Rng::with_seed(seed));
            bench
                .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
                .await;
            for (text, expected) in [(&body, "a:1 b:2"), (&event, "a:1 b:2 c:6")] {
                let (mut call, mut rest) =
                    (bench.call("services").await.begin(200), text.as_bytes());
                while let Some(piece) =
                    rest.split_off(..random.usize(1..=seed as usize + 1).min(rest.len()).max(1))
                {
                    call.part(piece);
                }
                call.part(b"");
                assert_eq!(bench.update().await, expected, "seed {seed}");
            }
        });
    }
}

#[test]
fn an_unusable_kubeconfig_is_named_and_not_quoted() {
    run(async {
        let bench = Bench::new().await;
        let path = bench.folder.path().join("broken");
        fs::write(&path, "users:\n- user: {token: secret}\n  name: [").unwrap();
        let error = Watcher::start(ApiServer::kubeconfig(&path), &bench.cluster)
            .await
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("broken") && !error.contains("secret"),
            "{error}"
        );
    });
}
