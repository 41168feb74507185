//! The daemon on a kernel that lacks a part of nftables.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use testkit::inject::lacking;
use testkit::nft;

use crate::rig::*;

/// An API server that lists our Node and nothing else, and whose watches stay quiet.
fn api_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut watches = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            _ = stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
            if head.contains("watch=") {
                watches.push(stream);
            } else {
                let items = Vec::from_iter(head.contains("/nodes").then(|| node_object("node-a")));
                let list = json!({"metadata": {"resourceVersion": "1"}, "items": items});
                _ = stream.write_all(list.to_string().as_bytes());
            }
        }
    });
    url
}

fn get(port: u16, path: &str) -> String {
    let (mut stream, mut reply) = (
        TcpStream::connect(("127.0.0.1", port)).unwrap(),
        String::new(),
    );
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply.split_once("\r\n\r\n").unwrap().1.into()
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn without_an_ipv6_table_kube_proxy_keeps_ipv6_and_we_do_not_vouch_for_it() {
    testkit::isolate();
    nft("add table ip kube-proxy\nadd table ip6 kube-proxy");
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let contents = json!({"current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": api_server()}}]});
    std::fs::write(&kubeconfig, contents.to_string()).unwrap();

    let (health, metrics) = lacking(libc::NFPROTO_IPV6, "masq", || {
        let mut command = Command::new(BINARY);
        command.args([
            "run",
            "--hostname-override=node-a",
            "--conntrack-max-per-core=0",
        ]);
        command.arg("--kubeconfig").arg(kubeconfig.path());
        let mut daemon = Daemon(command.stderr(Stdio::piped()).spawn().unwrap());
        let mut log = BufReader::new(daemon.0.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("removed kube-proxy's rules")));
        (get(10256, "/healthz"), get(10249, "/metrics"))
    });
    assert_eq!(
        nft("list tables"),
        "table ip6 kube-proxy\ntable ip nftsvc\n"
    );
    let health: Value = serde_json::from_str(&health).unwrap();
    assert_eq!(
        Vec::from_iter(health["status"].as_object().unwrap().keys()),
        ["IPv4"]
    );
    assert!(
        metrics.contains("\"IPv4\"") && !metrics.contains("\"IPv6\""),
        "{metrics}"
    );
}
