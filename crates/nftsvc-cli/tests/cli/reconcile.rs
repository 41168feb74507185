//! `apply` makes the kernel match the files, from wherever it is.

use std::process::Command;

use serde_json::json;
use testkit::nft;

use crate::rig::Fate::{Pod, Refused};
use crate::rig::*;

#[test]
fn a_second_run_writes_nothing() {
    let spec = json!({"spec": {
        "type": "LoadBalancer", "sessionAffinity": "ClientIP", "externalTrafficPolicy": "Local",
        "clusterIPs": ["10.96.0.11", "fd00:96::11"], "ports": [{"name": "TCP", "port": 80, "nodePort": 30080}],
        "loadBalancerSourceRanges": ["192.168.0.0/16"],
    }, "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    let rich = [
        with(service("rich", 11), spec),
        slice("rich", &[2, 3]),
        service_cidr(),
    ];
    let objects = [&web()[..], &rich].concat();
    for flags in [["--masquerade=mark"], ["--masquerade=sets"]] {
        node();
        assert_eq!(
            try_apply(&flags, &objects).exits(0).out,
            "2 Services updated\n"
        );
        assert_eq!(
            writes_nothing(|| try_apply(&flags, &objects)).exits(0).out,
            "no changes\n"
        );
    }
}

#[test]
fn only_the_difference_is_sent() {
    node();
    let with_pods = |pods| [&web()[..], &[service("api", 11), slice("api", pods)]].concat();
    apply(&with_pods(&[2]));
    let plan = try_apply(&["--dry-run"], &with_pods(&[3])).exits(0).out;
    assert!(
        plan.contains("10.244.0.3") && !plan.contains("10.96.0.10") && !plan.contains("rule"),
        "{plan}"
    );
    assert_eq!(apply(&with_pods(&[3])).out, "1 Service updated\n");
    assert_eq!(
        [connect("10.96.0.10:80"), connect("10.96.0.11:80")],
        [Pod(1), Pod(3)]
    );
}

#[test]
fn affinity_survives() {
    node();
    let sticky = with(
        service("web", 10),
        json!({"spec": {"sessionAffinity": "ClientIP"}}),
    );
    apply(&[sticky.clone(), slice("web", &[3])]);
    assert_eq!(connect("10.96.0.10:80"), Pod(3));
    // Were the client forgotten, it would stay by chance once in a million runs.
    for other in 11..21 {
        apply(&[
            sticky.clone(),
            slice("web", &[1, 2, 3, 4]),
            service("other", other),
        ]);
        assert_eq!(connect("10.96.0.10:80"), Pod(3));
    }
}

#[test]
fn what_was_deleted_by_hand_comes_back() {
    node();
    apply(&web());
    for damage in [
        "flush map ip nftsvc backends",
        "delete element ip nftsvc frontends { 10.96.0.10 . tcp . 80 }",
        "flush table ip nftsvc",
        "flush ruleset",
    ] {
        nft(damage);
        assert_ne!(apply(&web()).out, "no changes\n", "{damage}");
        assert_eq!(connect("10.96.0.10:80"), Pod(1), "{damage}");
        writes_nothing(|| apply(&web()));
    }
}

#[test]
fn the_table_names_the_owner_of_each_frontend() {
    node();
    apply(&web());
    assert!(
        nft("list set ip nftsvc frontends")
            .contains(r#"10.96.0.10 . tcp . 80 comment "default/web""#)
    );
}

#[test]
fn stale_udp_flows_are_deleted_and_no_others() {
    node();
    let names = ["moved", "emptied", "deleted", "grown", "draining"];
    let services: Vec<_> = names
        .iter()
        .zip(11..)
        .map(|(name, last)| service(name, last))
        .collect();
    apply(&[&services[..], &names.map(|name| slice(name, &[1]))].concat());
    let [moved, emptied, deleted, grown, draining] =
        [11, 12, 13, 14, 15].map(|last| Flow::to(&format!("10.96.0.{last}:80")));
    let direct = Flow::to("10.244.0.1:8080");
    let flows = [&moved, &emptied, &deleted, &grown, &draining, &direct];
    assert_eq!(flows.map(Flow::ask), [Pod(1); 6]);

    let mut leaving = slice("draining", &[1, 2]);
    leaving["endpoints"][0]["conditions"] = json!({"ready": false, "terminating": true});
    let slices = [
        slice("moved", &[2]),
        slice("emptied", &[]),
        slice("grown", &[1, 2]),
        leaving,
    ];
    let run = apply(&[&services[..2], &services[3..], &slices].concat());
    assert!(run.out.ends_with("; 3 stale flows deleted\n"), "{run:?}");
    assert_eq!(
        flows.map(Flow::is_tracked),
        [false, false, false, true, true, true]
    );
    assert_eq!(
        [&moved, &emptied, &draining].map(Flow::ask),
        [Pod(2), Refused, Pod(1)]
    );
}

#[test]
fn flows_that_cannot_be_deleted_give_status_4_and_fall_to_the_next_run() {
    node();
    apply(&web());
    let flow = Flow::to("10.96.0.10:80");
    assert_eq!(flow.ask(), Pod(1));
    let moved = [service("web", 10), slice("web", &[2])];
    // The clean-up opens the last sockets, so some limit on descriptors fails it alone.
    let limited = |descriptors| {
        let mut command = Command::new("prlimit");
        command.args([&format!("--nofile={descriptors}"), BINARY, "apply"]);
        command.args(["--hostname-override=node-a", "-f", "-"]);
        assert_eq!(connect("10.96.0.10:80"), Pod(1));
        Run::of(&mut command, &list(&moved))
    };
    let mut runs = (3..64).map(limited);
    // With too few, the loader fails.
    let run = runs
        .find(|run| !matches!(run.status, Some(1 | 127)))
        .unwrap();
    let run = run.exits(4).says("stale flows are left");
    assert_eq!(run.out, "1 Service updated\n");
    assert_eq!([connect("10.96.0.10:80"), flow.ask()], [Pod(2), Pod(1)]);

    assert_eq!(apply(&moved).out, "no changes; 1 stale flow deleted\n");
    assert_eq!(flow.ask(), Pod(2));
}

#[test]
fn a_dry_run_changes_neither_rules_nor_flows() {
    node();
    writes_nothing(|| try_apply(&["--dry-run"], &web())).exits(0);
    apply(&web());
    let flow = Flow::to("10.96.0.10:80");
    assert_eq!(flow.ask(), Pod(1));
    let moved = [service("web", 10), slice("web", &[2])];
    let plan = writes_nothing(|| try_apply(&["--dry-run"], &moved))
        .exits(0)
        .out;
    assert!(
        plan.starts_with("# default/web\n#   - cluster IP 10.96.0.10:80/tcp -> 10.244.0.1:8080\n"),
        "{plan}"
    );
    assert!(
        plan.contains("#   + cluster IP 10.96.0.10:80/udp -> 10.244.0.2:8080\n"),
        "{plan}"
    );
    assert!(flow.is_tracked());

    nft(&plan);
    assert_eq!(connect("10.96.0.10:80"), Pod(2));
    assert_eq!(
        try_apply(&["--dry-run"], &moved).out,
        "# dry run: no changes\n"
    );
}
