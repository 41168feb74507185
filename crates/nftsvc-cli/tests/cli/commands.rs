//! `render`, `status` and `cleanup`, and what all commands share.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use testkit::nft;

use crate::rig::Fate::Pod;
use crate::rig::*;

fn status_json() -> Value {
    serde_json::from_str(&nftsvc(&["status", "--json"], "").exits(0).out).unwrap()
}

#[test]
fn rendered_text_is_a_working_table_that_apply_adopts() {
    node();
    nft(&writes_nothing(|| on_text("render", &[], &list(&web())))
        .exits(0)
        .out);
    assert_eq!(connect("10.96.0.10:80"), Pod(1));
    writes_nothing(|| apply(&web()));
}

#[test]
fn status_shows_what_the_kernel_has() {
    node();
    assert_eq!(
        nftsvc(&["status"], "")
            .exits(0)
            .says("the kernel has no table nftsvc")
            .out,
        "table nftsvc: 0 Services, 0 frontends\n"
    );
    let shop = json!({"spec": {
        "type": "LoadBalancer", "sessionAffinity": "ClientIP", "externalTrafficPolicy": "Local",
        "ports": [{"name": "TCP", "port": 80}], "loadBalancerSourceRanges": ["203.0.113.0/24"],
    }, "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    let mut pods = slice("shop", &[1, 2]);
    pods["endpoints"][1]["nodeName"] = "node-b".into();
    let idle = with(
        service("idle", 11),
        json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}}),
    );
    apply(&[with(service("shop", 10), shop), pods, idle]);
    assert_eq!(
        writes_nothing(|| nftsvc(&["status"], "")).exits(0).out,
        "\
table nftsvc: 2 Services, 3 frontends
affinity: IPv4 0 of 262144 (0%), IPv6 0 of 262144 (0%)
SERVICE       FRONTEND           KIND           ENDPOINTS
default/idle  10.96.0.11:53/udp  cluster IP     none: refused
default/shop  10.96.0.10:80/tcp  cluster IP     10.244.0.1:8080
                                                10.244.0.2:8080
                                                affinity 10800s
default/shop  192.0.2.1:80/tcp   load balancer  10.244.0.1:8080 (from outside)
                                                10.244.0.1:8080 (from inside)
                                                10.244.0.2:8080 (from inside)
                                                affinity 10800s
                                                only from 203.0.113.0/24
"
    );
    assert_eq!(
        status_json()["services"][1]["frontends"][1],
        json!({
            "kind": "loadBalancer", "family": "IPv4", "address": "192.0.2.1", "port": 80, "protocol": "tcp",
            "endpoints": [{"address": "10.244.0.1", "port": 8080}, {"address": "10.244.0.2", "port": 8080}],
            "outsideEndpoints": [{"address": "10.244.0.1", "port": 8080}],
            "refuses": false, "sourceRanges": ["203.0.113.0/24"], "affinitySeconds": 10800, "balancing": "random",
            "socketLbAddress": null,
        })
    );
}

#[test]
fn a_table_that_has_lost_rules_is_called_damaged_until_it_is_applied_again() {
    node();
    let hashed = json!({"metadata": {"annotations": {"nftsvc/balancing": "flow-hash"}}});
    let objects = [with(service("web", 10), hashed), slice("web", &[1])];
    let explain = || nftsvc(&["explain", "--from=10.0.0.1", "--to=10.96.0.10:80"], "");
    for (flag, harm, cause) in [
        (
            "--mark-bit=3",
            "flush table ip nftsvc",
            "table ip nftsvc is damaged: it has no rules",
        ),
        (
            "--masquerade=sets",
            "flush chain ip nftsvc masquerade-frontend",
            "\"masquerade-frontend\" has lost",
        ),
        (
            "--count-connections",
            "flush chain ip nftsvc flow-hash",
            "\"flow-hash\" has lost",
        ),
        (
            "--dnat-priority=5",
            "delete chain ip6 nftsvc nat-output",
            "ip6 nftsvc is damaged",
        ),
        (
            "--snat-priority=5",
            "add table ip nftsvc { flags dormant; }",
            "it is dormant",
        ),
    ] {
        try_apply(&[flag], &objects).exits(0);
        nft(harm);
        let status = nftsvc(&["status"], "").exits(0).says(cause);
        assert!(
            status.out.starts_with("table nftsvc (damaged): 1 Service"),
            "{status:?}"
        );
        status.says("`nftsvc apply` repairs it");
        let words = explain().exits(0).says(cause).out;
        assert!(words.contains("default/web"), "{words}");
        assert_eq!(status_json()["damaged"], true);

        try_apply(&[flag], &objects).exits(0);
        assert_eq!(connect("10.96.0.10:80"), Pod(1));
        assert_eq!([nftsvc(&["status"], "").err, explain().err], ["", ""]);
        assert_eq!(status_json()["damaged"], false);
    }
}

#[test]
fn a_deleted_table_is_missed_although_the_other_is_there() {
    node();
    apply(&web());
    nft("delete table ip nftsvc");
    for args in [
        &["status"][..],
        &["explain", "--from=10.0.0.1", "--to=10.96.0.10:80"],
    ] {
        nftsvc(args, "")
            .exits(0)
            .says("no table ip nftsvc, so IPv4 is not served; `nftsvc apply` makes it");
    }
}

#[test]
fn names_stay_text_wherever_they_are_written() {
    for name in [
        "a\" } \n flush ruleset # \u{1b}[2J\\".into(),
        "é".repeat(5000),
    ] {
        node();
        nft("add table ip bystander");
        let objects = [service(&name, 10), slice(&name, &[1])];
        nft(&try_apply(&["--dry-run"], &objects).exits(0).out);
        nftsvc(&["cleanup"], "").exits(0);
        nft(&on_text("render", &[], &list(&objects)).exits(0).out);
        assert_eq!(connect("10.96.0.10:80"), Pod(1));
        writes_nothing(|| apply(&objects));
        nft("list table ip bystander");
        let table = nftsvc(&["status"], "").exits(0).out;
        assert!(
            table.lines().count() == 4 && !table.contains('\u{1b}'),
            "{table}"
        );
        assert_eq!(status_json()["services"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn cleanup_deletes_our_tables_and_no_others() {
    node();
    nft("add table ip bystander");
    apply(&web());
    assert_eq!(nftsvc(&["cleanup"], "").exits(0).out, "2 tables deleted\n");
    assert_eq!(nft("list tables"), "table ip bystander\n");
    assert_eq!(
        writes_nothing(|| nftsvc(&["cleanup"], "")).exits(0).out,
        "0 tables deleted\n"
    );
}

#[test]
fn a_folder_is_read_in_the_order_of_its_names() {
    let folder = tempfile::tempdir().unwrap();
    let render = || on_text("render", &["-f", folder.path().to_str().unwrap()], "");
    render()
        .exits(1)
        .says("there is no .json, .yaml or .yml file");
    for (name, text) in [
        ("1.json", list(&[service("web", 10), slice("web", &[2])])),
        ("2.YML", slice("web", &[1]).to_string()),
        ("README.md", "{".into()),
        (".#2.yaml", "{".into()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    assert_eq!(
        render().exits(0).out,
        on_text("render", &[], &list(&web())).out
    );
}

#[test]
fn closed_or_full_output_is_no_panic() {
    node();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, list(&web())).unwrap();
    let path = file.path().to_str().unwrap();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let full = || Stdio::from(fs::File::create("/dev/full").unwrap());
    for (args, when_full) in [
        (&["apply", "-f", path][..], 0),
        (&["render", "-f", path], 1),
        (&["status"], 1),
    ] {
        let status = |out: &dyn Fn() -> Stdio| {
            Command::new(BINARY)
                .args(args)
                .stdout(out())
                .stderr(out())
                .status()
                .unwrap()
                .code()
        };
        assert_eq!(
            (status(&closed), status(&full)),
            (Some(0), Some(when_full)),
            "{args:?}"
        );
    }
}
