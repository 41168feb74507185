//! A change through `nftsvc serve`, beside the same request to a handler that does nothing.
//!
//! `cargo bench -p nftsvc-cli --bench socket [-- SERVICES...]`

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

const TURNS: u32 = 40;
const REQUESTS_IN_A_TURN: u32 = 100;
const CLIENTS: u32 = 100;
const CROWD_TIME: Duration = Duration::from_secs(4);

/// It has five endpoints, and each version replaces one.
fn service(number: u32, version: u32) -> String {
    let endpoint = |index: u32| {
        let address = Ipv4Addr::from(0x0a80_0000 + number * 8 + index);
        let port = if index == 0 {
            1024 + version % 60_000
        } else {
            8080
        };
        json!({"address": address, "port": port})
    };
    let frontend = json!({"kind": "clusterIP", "address": Ipv4Addr::from(0x0a60_0001 + number)});
    let endpoints = Vec::from_iter((0..5).map(endpoint));
    let port = json!({"port": 80, "frontends": [frontend], "endpoints": endpoints});
    json!({"id": format!("s{number}"), "ports": [port]}).to_string()
}

struct Client(BufReader<UnixStream>);

impl Client {
    fn connect(socket: &Path) -> Self {
        for _ in 0..6000 {
            if let Ok(stream) = UnixStream::connect(socket) {
                return Self(BufReader::new(stream));
            }
            thread::sleep(Duration::from_millis(10));
        }
        panic!("nobody listens on {socket:?}")
    }

    /// Returns the answer, and how long it took.
    fn call(&mut self, what: &str, body: &str) -> (String, Duration) {
        let length = body.len();
        let request =
            format!("{what} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n{body}");
        let (mut line, mut length, start) = (String::new(), 0, Instant::now());
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        self.0.read_line(&mut line).unwrap();
        assert!(line.contains(" 200 "), "{line}");
        while line != "\r\n" {
            line.clear();
            assert_ne!(self.0.read_line(&mut line).unwrap(), 0);
            let value = line.strip_prefix("content-length:");
            length = value.map_or(length, |it| it.trim().parse().unwrap());
        }
        let mut answer = String::new();
        (&mut self.0)
            .take(length)
            .read_to_string(&mut answer)
            .unwrap();
        (answer, start.elapsed())
    }

    fn put(&mut self, number: u32, version: u32) -> Duration {
        let what = format!("PUT /v1/services/s{number}");
        let (answer, took) = self.call(&what, &service(number, version));
        assert_eq!(answer, "{\"problems\":[]}\n");
        took
    }

    fn commits(&mut self) -> u64 {
        let health: Value = serde_json::from_str(&self.call("GET /v1/health", "").0).unwrap();
        health["commits"].as_u64().unwrap()
    }
}

/// The same HTTP library and runtime. It reads the body, and no more.
#[tokio::main(flavor = "current_thread")]
async fn do_nothing(socket: &Path) {
    let listener = tokio::net::UnixListener::bind(socket).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let answer = service_fn(async |request: Request<Incoming>| {
            _ = request.into_body().collect().await;
            Ok::<_, Infallible>(Response::new("{\"problems\":[]}\n".to_owned()))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn serve(socket: &Path, size: u32) -> (Server, Client) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nftsvc"));
    command
        .args(["serve", "--socket"])
        .arg(socket)
        .stderr(Stdio::null());
    let server = Server(testkit::Namespace::create().run(|| command.spawn().unwrap()));
    let all = Vec::from_iter((0..size).map(|number| service(number, 0))).join(",");
    let mut client = Client::connect(socket);
    client.call("PUT /v1/services", &format!("{{\"services\":[{all}]}}"));
    (server, client)
}

/// Each client changes Services of its own, and waits for every answer. Returns all the waits.
fn crowd(socket: &Path, size: u32) -> (Vec<Duration>, Duration) {
    let start = Instant::now();
    let work = |index: u32| {
        let mut client = Client::connect(socket);
        let versions =
            (TURNS * REQUESTS_IN_A_TURN + 1..).take_while(|_| start.elapsed() < CROWD_TIME);
        let number = |version: u32| version % (size / CLIENTS) * CLIENTS + index;
        Vec::from_iter(versions.map(|version| client.put(number(version), version)))
    };
    thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|index| scope.spawn(move || work(index))));
        let waits = clients
            .into_iter()
            .flat_map(|client| client.join().unwrap());
        (waits.collect(), start.elapsed())
    })
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

fn main() {
    let mut sizes = Vec::from_iter(std::env::args().filter_map(|it| it.parse::<u32>().ok()));
    if sizes.is_empty() {
        sizes = vec![100, 100_000];
    }
    assert!(
        sizes.iter().all(|&size| size >= CLIENTS),
        "each client needs a Service"
    );
    testkit::isolate();
    // As /run is.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let socket = |name: u32| folder.path().join(name.to_string());
    let idle = socket(0);
    thread::spawn(move || do_nothing(&idle));
    let (_servers, mut clients): (Vec<_>, Vec<_>) =
        sizes.iter().map(|&size| serve(&socket(size), size)).unzip();
    let mut idle = Client::connect(&socket(0));

    let (mut floor, mut times) = (Vec::new(), vec![Vec::new(); sizes.len()]);
    for turn in 0..TURNS {
        let versions = || (1..=REQUESTS_IN_A_TURN).map(|it| turn * REQUESTS_IN_A_TURN + it);
        floor.extend(versions().map(|version| idle.put(1, version)));
        for ((client, size), times) in clients.iter_mut().zip(&sizes).zip(&mut times) {
            times.extend(versions().map(|version| client.put(version * 7919 % size, version)));
        }
    }
    let floor = median(&mut floor);
    println!("A handler that does nothing: {floor:.1?}\n");
    println!(
        "| Services | One change | Times the handler's | {CLIENTS} clients, changes a second | Changes in a commit | Their longest wait |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    for ((client, &size), times) in clients.iter_mut().zip(&sizes).zip(&mut times) {
        let (one, commits) = (median(times), client.commits());
        let (waits, took) = crowd(&socket(size), size);
        let (count, longest) = (waits.len() as f64, waits.iter().max().unwrap());
        println!(
            "| {size} | {one:.1?} | {:.1} | {:.0} | {:.0} | {longest:.0?} |",
            one.div_duration_f64(floor),
            count / took.as_secs_f64(),
            count / (client.commits() - commits) as f64,
        );
    }
}
