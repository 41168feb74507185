//! The nftwire examples, as a user runs them. Each test starts them in a namespace of its own.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use testkit::{example as path, nft, try_run};

/// Checks what became of each packet, and that the namespace around the example is untouched.
fn run(example: &str, fates: &[&str]) -> String {
    testkit::isolate();
    let text = try_run(&path(example), &[], "").unwrap();
    let packets = text.lines().filter(|line| line.starts_with("  "));
    assert_eq!(
        Vec::from_iter(packets.map(|line| line.split_once(": ").unwrap().1)),
        fates,
        "{text}"
    );
    assert_eq!(nft("list ruleset"), "");
    text
}

#[track_caller]
fn says(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{parts:?} in\n{text}"
    );
}

#[test]
fn firewall() {
    let text = run(
        "firewall",
        &[
            "arrived", "arrived", "arrived", "refused", "dropped", "dropped", "arrived",
        ],
    );
    says(&text, &["adds 1 element and 0 rules", "2 unwanted packets"]);
}

#[test]
fn blocklist() {
    let text = run(
        "blocklist",
        &[
            "arrived", "dropped", "dropped", "dropped", "arrived", "dropped",
        ],
    );
    says(
        &text,
        &[
            "198.51.100.9 (wrong password): 1 dropped",
            "203.0.113.7 (trapped): 2 dropped",
        ],
    );
}

#[test]
fn port_forwarding() {
    let fates = [
        "reached 10.244.1.2:80 from 203.0.113.7",
        "reached 10.244.1.2:80 from 10.244.0.1",
        "reached 10.244.1.3:53 from 203.0.113.7",
        "reached 10.244.1.4:53 from 203.0.113.7",
        "arrived",
        "reached 10.244.1.4:53 from 203.0.113.8",
    ];
    run("port_forwarding", &fates);
}

#[test]
fn need_masquerade() {
    let fates = ["10.244.9.1", "10.244.0.1", "10.244.0.1", "203.0.113.3"]
        .map(|source| format!("reached 10.244.1.2:8080 from {source}"));
    let text = run("need_masquerade", &fates.each_ref().map(String::as_str));
    says(&text, &["noted tcp 203.0.113.2:4002 -> 10.96.0.10:80"]);
}

#[test]
fn kill_switch() {
    testkit::cgroup::test(|cgroup| {
        let fates = [
            "arrived", "arrived", "arrived", "dropped", "dropped", "dropped", "dropped", "arrived",
            "arrived",
        ];
        says(&run("kill_switch", &fates), &[cgroup.to_str().unwrap()]);
    });
}

#[test]
fn bridge() {
    let fates = [
        "arrived", "dropped", "arrived", "dropped", "arrived", "dropped", "dropped", "dropped",
    ];
    // 1,400 bytes, less the headers of IP and TCP and the timestamps.
    says(&run("bridge", &fates), &["segments of 1348"]);
}

#[test]
fn network_policy() {
    let fates = [
        "arrived", "dropped", "dropped", "arrived", "arrived", "dropped", "arrived", "arrived",
        "arrived", "refused", "arrived", "dropped",
    ];
    says(
        &run("network_policy", &fates),
        &[
            "4 packets were denied so far",
            "0 packets were denied since",
        ],
    );
}

#[test]
fn monitor() {
    let text = run("monitor", &["dropped"]);
    says(
        &text,
        &[
            "add rule inet watched input udp dport 53 drop",
            "by monitor",
            "inet watched input rule 3 drop",
        ],
    );
}

#[test]
fn here_they_change_the_ruleset_to_what_they_print() {
    for example in [
        "firewall",
        "blocklist",
        "port_forwarding",
        "need_masquerade",
        "kill_switch",
        "bridge",
        "network_policy",
    ] {
        testkit::isolate();
        says(
            &try_run(&path(example), &["--typo"], "").unwrap_err(),
            &["--here"],
        );
        let printed = try_run(&path(example), &["--here"], "").unwrap();
        let listing = nft("list ruleset");
        assert!(listing.starts_with("table "), "{example}");
        assert_eq!(
            nft(&format!("flush ruleset\n{printed}")) + &nft("list ruleset"),
            listing
        );
    }
}

#[test]
fn here_the_monitor_hears_nft() {
    testkit::isolate();
    let mut monitor = Command::new(path("monitor"))
        .arg("--here")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(monitor.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let first = lines.next();
    nft("add table ip heard");
    let heard = [first, lines.next(), lines.next()].map(Option::unwrap_or_default);
    monitor.kill().and_then(|()| monitor.wait()).unwrap();
    assert_eq!(
        heard,
        [
            "# listening",
            "add table ip heard",
            "# generation 2, by nft"
        ]
    );
}
