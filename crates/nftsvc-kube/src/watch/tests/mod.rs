//! Against a server that each test scripts, for what a real one cannot be made to do.

mod answers;
mod credentials;
mod following;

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
    /// Of the answer.
    headers: String,
    stream: TcpStream,
}

impl Call {
    fn with(self, text: &str) -> Self {
        assert!(self.head.contains(text), "no {text} in {}", self.head);
        self
    }

    fn without(self, text: &str) -> Self {
        assert!(!self.head.contains(text), "{text} in {}", self.head);
        self
    }

    fn header(mut self, line: &str) -> Self {
        self.headers.extend([line, "\r\n"]);
        self
    }

    /// Each part arrives by itself.
    fn begin(mut self, status: u16) -> Self {
        let usual = "Connection: close\r\nTransfer-Encoding: chunked\r\n";
        write!(
            self.stream,
            "HTTP/1.1 {status} X\r\n{}{usual}\r\n",
            self.headers
        )
        .unwrap();
        self
    }

    fn part(&mut self, bytes: &[u8]) {
        let chunk = [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat();
        // The client hangs up on an answer that is over a limit.
        _ = self.stream.write_all(&chunk);
    }

    fn answer(self, status: u16, body: impl AsRef<[u8]>) {
        let mut call = self.begin(status);
        call.part(body.as_ref());
        _ = call.stream.write_all(b"0\r\n\r\n");
    }

    fn end(mut self) {
        self.part(b"");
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
        Self::with("tokenFile: token", |server| server.on_request(observer)).await
    }

    /// With these fields in the kubeconfig's user.
    async fn with(user: &str, adjust: impl FnOnce(ApiServer) -> ApiServer) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = format!(
            "{{current-context: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
              clusters: [{{name: c, cluster: {{server: 'http://{}/gateway/'}}}}],
              users: [{{name: u, user: {{{user}}}}}]}}",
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
                    _ = sender.send(Call {
                        head,
                        headers: String::new(),
                        stream,
                    });
                }
            }
        });
        let cluster = Cluster::new("here", ProxyConfig::default(), nftsvc::Config::new());
        let server = adjust(ApiServer::kubeconfig(folder.path().join("kubeconfig")));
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
        bench.call("services").await.answer(200, list(services, ""));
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
            self.call(resource).await.answer(200, list(&[], ""));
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
