//! `--socket-lb`. Each test has a cgroup and a BPF file system to itself.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::cgroup;

use crate::rig::*;

const LOCALHOST: &str = "127.0.0.1:30080";

fn on_node_port(pods: &[u8]) -> [Value; 2] {
    let ports = json!([{"name": "TCP", "port": 80, "nodePort": 30080}]);
    let patch = json!({"spec": {"type": "NodePort", "ports": ports}});
    [with(service("web", 10), patch), slice("web", pods)]
}

fn flags(cgroup: &Path) -> [&str; 3] {
    [
        "--socket-lb",
        cgroup.to_str().unwrap(),
        "--socket-lb-localhost",
    ]
}

fn is_pinned() -> bool {
    Path::new("/sys/fs/bpf/nftsvc").exists()
}

#[test]
fn apply_attaches_and_status_shows_it() {
    cgroup::test(|cgroup| {
        node();
        try_apply(
            &[&flags(cgroup)[..], &["--dry-run"]].concat(),
            &on_node_port(&[1]),
        )
        .exits(0);
        assert!(!is_pinned());
        for pod in [1, 2] {
            try_apply(&flags(cgroup), &on_node_port(&[pod])).exits(0);
            assert_eq!(
                [LOCALHOST, "10.96.0.10:80"].map(connect),
                [Fate::Pod(pod); 2]
            );
        }

        let text = nftsvc(&["status"], "").exits(0).out;
        let summary = format!(
            "2 frontends, for sockets of the node in {}",
            cgroup.display()
        );
        assert!(text.contains(&summary), "{text}");
        assert!(
            text.contains("balanced at connect() to 127.0.0.1:30080"),
            "{text}"
        );
        let status: Value = serde_json::from_str(&nftsvc(&["status", "--json"], "").out).unwrap();
        assert_eq!(
            status["socketLb"],
            json!({"cgroup": cgroup, "pods": false, "lapsed": false})
        );
        assert_eq!(
            status["services"][0]["frontends"][0]["socketLbAddress"],
            "10.96.0.10:80"
        );
    });
}

#[test]
fn explain_shows_it_for_the_clients_that_it_may_take() {
    cgroup::test(|cgroup| {
        node();
        let explain = |from, to, more: &[&str]| {
            let args = [&["explain", "--from", from, "--to", to], more].concat();
            nftsvc(&args, "").exits(0).out
        };
        let balanced = |from, to| {
            let answer: Value = serde_json::from_str(&explain(from, to, &["--json"])).unwrap();
            answer["socketLb"].clone()
        };
        let (own, pod, web) = ("192.168.1.10", "10.244.7.7", "10.96.0.10:80");
        let fields =
            |pods| json!({"cgroup": cgroup, "pods": pods, "endpoints": ["10.244.0.1:8080"]});

        try_apply(&flags(cgroup), &on_node_port(&[1])).exits(0);
        assert_eq!(balanced(own, web), fields(false));
        assert_eq!(balanced("127.0.0.1", LOCALHOST), fields(false));
        for (from, to) in [
            (pod, web),
            (own, "10.96.0.10:80/udp"),
            (own, "192.168.1.10:30080"),
        ] {
            assert_eq!(balanced(from, to), Value::Null, "{from} {to}");
        }
        let text = explain("127.0.0.1", LOCALHOST, &[]);
        assert!(text.contains("go straight to 10.244.0.1:8080"), "{text}");

        let with_pods = [&flags(cgroup)[..], &["--socket-lb-pods"]].concat();
        try_apply(&with_pods, &on_node_port(&[1])).exits(0);
        assert_eq!(balanced(pod, web), fields(true));
        assert_eq!(balanced("127.0.0.1", LOCALHOST), fields(false));
        try_apply(&with_pods, &on_node_port(&[9])).exits(0);
        assert_eq!(balanced("10.244.0.9", web), Value::Null, "a hairpin");
        apply(&on_node_port(&[1]));
        assert_eq!(balanced(own, web), Value::Null);
    });
}

#[test]
fn cleanup_and_an_apply_without_the_option_detach() {
    cgroup::test(|cgroup| {
        node();
        try_apply(&flags(cgroup), &on_node_port(&[1])).exits(0);
        try_apply(&["--dry-run"], &on_node_port(&[2])).exits(0);
        try_apply(&[], &[]).exits(1);
        assert_eq!(connect(LOCALHOST), Fate::Pod(1));
        apply(&on_node_port(&[2]));
        assert_eq!(
            [LOCALHOST, "10.96.0.10:80"].map(connect),
            [Fate::Refused, Fate::Pod(2)]
        );
        assert!(!is_pinned());

        try_apply(&flags(cgroup), &on_node_port(&[1])).exits(0);
        nftsvc(&["cleanup"], "").exits(0);
        assert_eq!(connect(LOCALHOST), Fate::Refused);
        assert!(!is_pinned());
    });
}

#[test]
fn a_containers_own_cgroup_is_not_taken_for_the_hosts() {
    cgroup::test(|cgroup| {
        node();
        let mount = tempfile::tempdir().unwrap();
        let path = mount.path().to_str().unwrap();
        let in_container = |args: &[&str]| {
            let mut command = Command::new("unshare");
            let script = r#"mount --bind "$0" "$1" && shift && exec "$@""#;
            command.args(["--mount", "sh", "-c", script]).arg(cgroup);
            command.args([path, BINARY]).args(args);
            Run::of(command.args(["--socket-lb", path]), &list(&web()))
        };
        let (apply, fault) = (
            ["apply", "--hostname-override=node-a", "-f-"],
            "not the host's",
        );
        assert!(in_container(&["doctor"]).exits(5).out.contains(fault));
        in_container(&apply).exits(0).says(fault);
        let text = nftsvc(&["status"], "").exits(0).out;
        assert!(
            text.contains(fault) && !text.contains("balanced at"),
            "{text}"
        );
        let status: Value = serde_json::from_str(&nftsvc(&["status", "--json"], "").out).unwrap();
        assert_eq!(status["socketLb"]["confined"], true);
        assert!(nftsvc(&["doctor"], "").exits(5).out.contains(fault));
        nftsvc(&["cleanup"], "").exits(0);

        // A node that is itself a container has its pods' cgroups below its own.
        std::fs::create_dir(cgroup.join("pods")).unwrap();
        let runs = [in_container(&["doctor"]), in_container(&apply)];
        std::fs::remove_dir(cgroup.join("pods")).unwrap();
        assert!(
            runs.map(|run| run.exits(0))
                .iter()
                .all(|run| !run.err.contains(fault))
        );
        assert!(nftsvc(&["status"], "").out.contains("balanced at"));
        let refusal = nftsvc(&["doctor", "--socket-lb=/proc"], "").exits(5);
        assert!(refusal.out.contains("not a cgroup v2"));
    });
}

#[test]
fn what_is_missing_is_named_and_the_rules_stay() {
    cgroup::test(|cgroup| {
        node();
        apply(&on_node_port(&[1]));
        let next = on_node_port(&[2]);
        writes_nothing(|| {
            try_apply(&["--socket-lb-pods"], &next)
                .exits(2)
                .says("--socket-lb <CGROUP>");
            try_apply(&["--socket-lb", "/proc"], &next)
                .exits(1)
                .says("not a cgroup v2");
            let through = |wrapper: &[&str]| {
                let mut command = Command::new(wrapper[0]);
                command
                    .args(&wrapper[1..])
                    .args([BINARY, "apply", "--hostname-override=node-a"]);
                Run::of(command.args(["-f", "-"]).args(flags(cgroup)), &list(&next)).exits(1)
            };
            through(&["setpriv", "--bounding-set=-bpf,-sys_admin"]).says("needs CAP_BPF");
            let hide = r#"mount -t tmpfs none /sys/fs/bpf && exec "$0" "$@""#;
            through(&["unshare", "--mount", "sh", "-c", hide]).says("no BPF file system");
        });
        assert!(!is_pinned());
    });
}
