//! Bad input gets a clear error and loses nothing.

use std::process::Command;

use serde_json::json;
use testkit::inject::{Answer, intercept};

use crate::rig::Fate::{Lost, Pod, Refused};
use crate::rig::*;

#[test]
fn a_file_that_cannot_be_parsed_changes_nothing() {
    node();
    apply(&web());
    let folder = tempfile::tempdir().unwrap();
    let moved = list(&[service("web", 10), slice("web", &[2])]);
    for (flag, name, text, cause) in [
        (
            "-f",
            "cut.json",
            "{\"kind\": \"List\",\n\"items\": [",
            "EOF while parsing a list at line 2 column 10",
        ),
        (
            "-f",
            "tabs.yaml",
            "kind: Service\nspec:\n\ta: b\n",
            "line 3",
        ),
        (
            "--config",
            "config.yaml",
            "nftables: {masqueradeBit: 32}",
            "nftables.masqueradeBit",
        ),
    ] {
        let path = folder.path().join(name);
        let flags = [flag, path.to_str().unwrap(), "--force"];
        writes_nothing(|| on_text("apply", &flags, &moved))
            .exits(1)
            .says(name)
            .says("No such file");
        std::fs::write(&path, text).unwrap();
        writes_nothing(|| on_text("apply", &flags, &moved))
            .exits(1)
            .says(name)
            .says(cause);
    }
}

#[test]
fn input_that_does_not_fit_in_memory_is_refused_like_any_other() {
    node();
    apply(&web());
    // Bytes that are not UTF-8 make a copy of the file necessary.
    let mut file = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut file, &[0x80; 64]).unwrap();
    file.as_file().set_len(180 << 20).unwrap();
    for command in ["render", "apply"] {
        let mut capped = Command::new("prlimit");
        capped
            .args(["--as=335544320", BINARY, command, "-f"])
            .arg(file.path());
        writes_nothing(|| Run::of(&mut capped, ""))
            .exits(1)
            .says("does not fit in memory");
    }
}

#[test]
fn a_file_over_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 << 30).unwrap();
    let mut capped = Command::new("prlimit");
    capped
        .args(["--as=268435456", BINARY, "render", "-f"])
        .arg(file.path());
    Run::of(&mut capped, "")
        .exits(1)
        .says("over the limit of 1024 MiB");
}

#[test]
fn an_invalid_service_keeps_what_it_had_while_the_rest_is_programmed() {
    let broken_service = [
        with(service("web", 10), json!({"spec": {"ports": "80"}})),
        slice("web", &[2]),
    ];
    let broken_slice = [
        service("web", 10),
        with(slice("web", &[2]), json!({"endpoints": 7})),
    ];
    for (broken, field) in [
        (broken_service, "spec.ports"),
        (broken_slice, "EndpointSlice default/web: endpoints"),
    ] {
        node();
        apply(&web());
        let objects = [&broken[..], &[service("api", 11), slice("api", &[3])]].concat();
        let message = format!("error: Service default/web: {field}: expected a list");
        try_apply(&[], &objects).exits(3).says(&message);
        assert_eq!(
            [connect("10.96.0.10:80"), connect("10.96.0.11:80")],
            [Pod(1), Pod(3)]
        );
        on_text("render", &[], &list(&objects))
            .exits(3)
            .says(&message);
    }
}

#[test]
fn an_invalid_service_gets_tighter_ranges_but_never_wider_ones() {
    node();
    let objects = |range: &str, patch| {
        let guarded = json!({
            "spec": {"type": "LoadBalancer", "loadBalancerSourceRanges": [range]},
            "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}},
        });
        [
            with(with(service("web", 10), guarded), patch),
            slice("web", &[1]),
        ]
    };
    let broken = || json!({"spec": {"ports": 5}, "status": 5});
    apply(&objects("192.168.0.0/16", json!({})));
    assert_eq!(connect("192.0.2.1:80"), Pod(1));
    for range in ["203.0.113.0/24", "0.0.0.0/0"] {
        try_apply(&[], &objects(range, broken())).exits(3);
        assert_eq!(
            [connect("192.0.2.1:80"), connect("10.96.0.10:80")],
            [Lost, Pod(1)],
            "{range}"
        );
    }
}

#[test]
fn a_bad_address_is_an_error_and_a_conflict_only_a_warning() {
    node();
    let external =
        |name, last, ips| with(service(name, last), json!({"spec": {"externalIPs": ips}}));
    let one = [
        external("a", 10, json!(["198.18.0.1", "junk"])),
        slice("a", &[1]),
    ];
    try_apply(&[], &one)
        .exits(3)
        .says("standard input: Service default/a: spec.externalIPs[1]");
    assert_eq!(connect("198.18.0.1:80"), Pod(1));
    let both = [
        external("a", 10, json!(["198.18.0.1"])),
        external("b", 11, json!(["198.18.0.1"])),
        slice("a", &[1]),
    ];
    apply(&both).says("warning: Service default/b");
}

#[test]
fn names_that_match_nothing_are_warned_of() {
    let headless = with(service("db", 11), json!({"spec": {"clusterIP": "None"}}));
    let astray = with(
        slice("web", &[1]),
        json!({"metadata": {"namespace": "shop"}}),
    );
    let objects = [
        service("web", 10),
        astray,
        headless,
        slice("db", &[2]),
        service("dns", 12),
        slice("dns", &[3]),
        service("api", 13),
        with(slice("api", &[4]), json!({"ports": [{"port": 8080}]})),
    ];
    on_text(
        "render",
        &["--skip-service=default/dns,default/dsn"],
        &list(&objects),
    )
    .exits(0)
    .says("EndpointSlices belong to Services that are not in the input: \"shop/web\"\n")
    .says("to skip are not in the input: \"default/dsn\"\n")
    .says("match none in their EndpointSlices: \"default/api\"\n");
}

#[test]
fn a_working_table_is_emptied_only_by_force() {
    let manifest =
        "kind: Deployment\n---\nkind: Service\nmetadata: {name: app}\nspec: {ports: [{port: 80}]}";
    let headless = with(service("web", 10), json!({"spec": {"clusterIP": "None"}}));
    let unusable = with(
        service("other", 10),
        json!({"spec": {"clusterIP": "0.0.0.0"}}),
    );
    let no_service = "no Service that can be programmed";
    for (text, cause, forced) in [
        (String::new(), no_service, 0),
        (
            r#"{"apiVersion": "v1", "items": [], "kind": "List"}"#.into(),
            no_service,
            0,
        ),
        (
            manifest.into(),
            "Service default/app: spec.clusterIP: there is no cluster IP",
            3,
        ),
        (list(&[headless, slice("web", &[1])]), no_service, 0),
        (list(&[unusable, slice("web", &[1])]), no_service, 3),
        (list(&[service("web", 10)]), "no EndpointSlice", 0),
    ] {
        node();
        apply(&web());
        for flags in [&[][..], &["--dry-run"]] {
            writes_nothing(|| on_text("apply", flags, &text))
                .exits(1)
                .says(cause)
                .says("--force");
        }
        on_text("apply", &["--force"], &text).exits(forced);
        // Only the records of the flow clean-up may still name the endpoint.
        testkit::nft("flush set ip nftsvc former-endpoints");
        assert!(
            !testkit::nft("list ruleset").contains("10.244.0.1"),
            "{text}"
        );
    }
}

#[test]
fn a_table_with_nothing_to_lose_needs_no_force() {
    node();
    apply(&[]).says("warning: the input has no Service");
    apply(&[service("web", 10)]).says("warning: the input has no EndpointSlice");
    apply(&[service("web", 11)]);
    assert_eq!(connect("10.96.0.11:80"), Refused);
}

#[test]
fn a_missing_node_is_refused_if_the_result_depends_on_it() {
    node();
    let as_stranger = |objects: &[_]| {
        let text = list(&[objects, &[node_object("node-b")]].concat());
        nftsvc(
            &["apply", "--force", "--hostname-override=node-z", "-f", "-"],
            &text,
        )
    };
    as_stranger(&web()).exits(0);
    assert_eq!(connect("10.96.0.10:80"), Pod(1));
    let local = with(
        service("web", 10),
        json!({"spec": {"internalTrafficPolicy": "Local"}}),
    );
    writes_nothing(|| as_stranger(&[local, slice("web", &[1])]))
        .exits(1)
        .says(r#"no usable Node is named "node-z""#)
        .says(r#"the Nodes are "node-a", "node-b""#);
}

#[test]
fn without_the_capability_only_render_works() {
    node();
    let run = |args: &[&str]| {
        let mut command = Command::new("setpriv");
        command
            .args(["--bounding-set=-net_admin", "--inh-caps=-net_admin", BINARY])
            .args(args);
        Run::of(&mut command, &list(&web()))
    };
    for args in [&["apply", "-f", "-"][..], &["status"], &["cleanup"]] {
        run(args).exits(1).says("CAP_NET_ADMIN");
    }
    assert!(
        run(&["render", "-f", "-"])
            .exits(0)
            .out
            .contains("default/web")
    );
}

#[test]
fn a_kernel_without_netfilter_is_named() {
    node();
    lacking(libc::AF_NETLINK, libc::EPROTONOSUPPORT, || {
        try_apply(&[], &web())
    })
    .exits(1)
    .says("the kernel lacks");
}

#[test]
fn a_kernel_without_ipv6_runs_single_stack() {
    node();
    let dual = json!({"spec": {"clusterIPs": ["10.96.0.10", "fd00:96::10"]}});
    let objects = [with(service("web", 10), dual), slice("web", &[1])];
    lacking(libc::AF_INET6, libc::EAFNOSUPPORT, || apply(&objects));
    assert_eq!(connect("10.96.0.10:80"), Pod(1));
    assert_eq!(testkit::nft("list tables"), "table ip nftsvc\n");
}

/// Fails sockets of a family, as a kernel without it would.
fn lacking(family: i32, errno: i32, work: impl FnOnce() -> Run + Send) -> Run {
    intercept(work, |call| match call.opens(family) {
        true => Answer::Fail(errno),
        false => Answer::Proceed,
    })
}

#[test]
fn doubts_warn_unless_strict() {
    node();
    writes_nothing(|| try_apply(&["--strict"], &web()))
        .exits(1)
        .says("clusterCIDR is empty");
    apply(&web()).says("warning: detectLocalMode is ClusterCIDR, but clusterCIDR is empty");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    node();
    for (flag, status, cause) in [
        ("--filter-priority=-100", 2, "does not run after DNAT"),
        ("--table=a b", 2, "invalid table name"),
        ("--affinity-capacity=0", 2, "affinity capacity"),
        ("--netns=/dev/null", 1, "not a network namespace"),
        ("--filename=-", 2, "standard input can be read once"),
        ("--mark-bit=32", 2, "--mark-bit"),
        ("--skip-service=web", 2, "NAMESPACE/NAME"),
        ("--service-proxy-name=a,b", 2, "label's value"),
    ] {
        writes_nothing(|| try_apply(&[flag], &web()))
            .exits(status)
            .says(cause);
    }
}
