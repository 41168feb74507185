//! `--xdp`. Each test has a BPF file system to itself.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};
use testkit::cgroup;
use testkit::lan::{self, Lan};

use crate::rig::*;

const XDP: [&str; 2] = ["--xdp", "eth0"];

/// A Service with a pod on each of three nodes, as one of them sees it.
fn objects(here: u8) -> [Value; 2] {
    let patch = json!({
        "metadata": {"annotations": {"nftsvc/forwarding": "direct"}},
        "spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local",
            "ports": [{"name": "TCP", "port": 80}], "loadBalancerSourceRanges": ["203.0.113.0/24"]},
        "status": {"loadBalancer": {"ingress": [{"ip": lan::balancer()[0]}]}},
    });
    let endpoints = [1, 2, 3].map(|node| {
        let name = if node == here { "node-a" } else { "other" };
        json!({"addresses": [lan::pod(node, 2)[0]], "nodeName": name})
    });
    [
        with(service("web", 10), patch),
        with(slice("web", &[]), json!({"endpoints": endpoints})),
    ]
}

fn cluster() -> Lan {
    let lan = Lan::new(3, false);
    for node in 1..=3 {
        lan.node(node)
            .space
            .run(|| try_apply(&XDP, &objects(node)).exits(0));
    }
    lan
}

fn reached(lan: &Lan) -> Vec<u8> {
    let connect = |_| {
        lan.connect(lan::client(7)[0], (lan::balancer()[0], 80).into())
            .unwrap()
            .node
    };
    Vec::from_iter(BTreeSet::from_iter((0..50).map(connect)))
}

fn ask(args: &[&str]) -> Value {
    serde_json::from_str(&nftsvc(&[args, &["--json"]].concat(), "").out).unwrap()
}

#[test]
fn apply_forwards_and_status_and_explain_show_it() {
    cgroup::test(|_| {
        let lan = cluster();
        assert_eq!(reached(&lan), [1, 2, 3]);
        lan.node(1).space.run(|| {
            let text = nftsvc(&["status"], "").exits(0).out;
            for part in [
                "direct return: 1 frontend, on eth0 (generic)\n",
                "% to 192.168.1.13\n",
            ] {
                assert!(text.contains(part), "{text}");
            }
            let status = ask(&["status"]);
            assert_eq!(
                status["xdp"]["interfaces"],
                json!([{"name": "eth0", "mode": "generic"}])
            );
            let frontends = status["services"][0]["frontends"].as_array().unwrap();
            let shown = frontends.iter().find_map(|it| it.get("xdp")).unwrap();
            // Each connection is at least a SYN and an ACK.
            let count = |what: &str| {
                shown["forwarded"][what].as_u64().unwrap() + shown["passed"][what].as_u64().unwrap()
            };
            assert!(count("packets") >= 100 && count("bytes") >= 40 * count("packets"));

            let explain = |from, more: &[&str]| {
                ask(&[&["explain", "--from", from, "--to", "192.0.2.1:80"], more].concat())["xdp"]
                    .take()
            };
            let shares = explain("203.0.113.7", &[])["shares"].take();
            let hops = Value::from_iter(
                shares
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["nextHop"].clone()),
            );
            assert_eq!(hops, json!([null, "192.168.1.12", "192.168.1.13"]));
            assert_eq!(explain("198.51.100.7", &[]), Value::Null);
            assert_eq!(
                explain("203.0.113.7", &["--interface", "pods0"]),
                Value::Null
            );
        });
    });
}

#[test]
fn apply_without_the_flag_and_cleanup_detach() {
    cgroup::test(|_| {
        let lan = cluster();
        lan.node(1).space.run(|| apply(&objects(1)));
        assert_eq!(reached(&lan), [1]);
        for node in [2, 3] {
            let said = lan
                .node(node)
                .space
                .run(|| nftsvc(&["cleanup"], "").exits(0).out);
            assert!(said.starts_with("direct return detached\n"), "{said}");
        }
        assert!(!Path::new("/sys/fs/bpf/nftsvc").exists());
    });
}

#[test]
fn a_wrong_interface_changes_nothing() {
    cgroup::test(|_| {
        node();
        let refused = writes_nothing(|| try_apply(&["--xdp", "eth0,eth9"], &objects(1)));
        refused
            .exits(1)
            .says("cannot use the interface eth9: there is none of that name");
        assert!(!testkit::ip("link").contains("xdp") && !Path::new("/sys/fs/bpf/nftsvc").exists());
    });
}

#[test]
fn doctor_finds_what_is_out_of_reach_and_a_strict_path_filter() {
    cgroup::test(|_| {
        let findings = |flags: &[&str]| {
            let all = ask(&[&["doctor"], flags].concat())["findings"].take();
            let ours = all
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["check"] == "direct-return");
            Vec::from_iter(ours.map(|it| format!("{} {}", it["level"], it["text"]))).join("\n")
        };
        let has = |flags: &[&str], level: &str, part: &str| {
            let found = findings(flags);
            let is_it = |line: &str| line.starts_with(&format!("\"{level}")) && line.contains(part);
            assert!(found.lines().any(is_it), "{found}");
        };
        let lan = Lan::new(3, false);
        lan.node(1).space.run(|| {
            assert_eq!(findings(&XDP), "");
            has(&["--xdp", "lo"], "warning", "not Ethernet");
            apply(&objects(1));
            has(&[], "note", "without --xdp");
            testkit::sysctl("ipv4/conf/all/rp_filter", "1");
            has(&XDP, "note", "strict rp_filter on eth0");
            has(&["--xdp", "pods0"], "warning", "strict rp_filter on pods0");

            testkit::ip("route del 10.244.3.0/24");
            let text = "192.0.2.1:80/tcp (cannot reach 1 endpoint: router)";
            try_apply(&XDP, &objects(1)).exits(0).says(text);
            has(&[], "warning", text);
        });
    });
}
