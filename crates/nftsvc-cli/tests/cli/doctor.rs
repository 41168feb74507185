//! `doctor`, on nodes that have the faults and on nodes that only look as if they had.

use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::inject::lacking;
use testkit::{Namespace, ip, nft, sysctl, try_run};

use crate::rig::*;

const BACKENDS: [&str; 2] = ["iptables-nft", "iptables-legacy"];
const IPTABLES_MODE: &str = "{mode: iptables, clusterCIDR: '10.244.0.0/16'}";
const DUAL_STACK: &str = "{mode: iptables, clusterCIDR: '10.244.0.0/16,fd00:244::/56'}";

/// With no `config`, it is not given one.
fn findings(config: &str, flags: &[&str]) -> Vec<Value> {
    let file = if config.is_empty() {
        &[][..]
    } else {
        &["--config=-"]
    };
    let run = writes_nothing(|| nftsvc(&[&["doctor", "--json"], file, flags].concat(), config));
    let mut answer: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:?}"));
    let all: Vec<Value> = serde_json::from_value(answer["findings"].take()).unwrap();
    run.exits(if all.iter().any(|it| it["level"] == "warning") {
        5
    } else {
        0
    });
    all
}

/// Asserts that there is one warning for each of `parts`, in order, and gives the commands that mend them.
#[track_caller]
fn warns(config: &str, flags: &[&str], parts: &[&str]) -> Vec<String> {
    let mut found = findings(config, flags);
    found.retain(|it| it["level"] == "warning");
    let fits = |(finding, part): (&Value, &&str)| finding["text"].as_str().unwrap().contains(part);
    assert!(
        found.len() == parts.len() && found.iter().zip(parts).all(fits),
        "{found:#?}"
    );
    let command = |it: &Value| Some(it["remedy"].as_str()?.split('`').nth(1)?.to_owned());
    found.iter().filter_map(command).collect()
}

fn shell(command: &str) {
    try_run("sh", &["-c", command], "").unwrap();
}

fn restore(tool: &str, table: &str, rules: &str) {
    let rules = Vec::from_iter(rules.lines().map(str::trim)).join("\n");
    let text = format!("*{table}\n{rules}\nCOMMIT\n");
    try_run(&format!("{tool}-restore"), &[], &text).unwrap();
}

/// Docker's chains, behind those of kube-proxy.
const DOCKER: &str = ":FORWARD DROP
    -N DOCKER
    -N DOCKER-USER
    -N KUBE-FORWARD
    -A FORWARD -m comment --comment forwarding -j KUBE-FORWARD
    -A FORWARD -j DOCKER-USER
    -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    -A FORWARD -o docker0 -j DOCKER
    -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
    -A DOCKER-USER -j RETURN
    -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
    -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
    -A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";

#[test]
fn a_forward_policy_of_drop_is_found_and_the_remedy_lets_packets_through() {
    for tool in BACKENDS {
        testkit::isolate();
        let (client, pod) = (Namespace::create(), Namespace::create());
        for (far, name, net) in [(&client, "eth0", "192.168.1"), (&pod, "pod", "10.244.0")] {
            ip(&format!(
                "link add {name} up type veth peer name eth0 netns {}
                 address add {net}.10/24 dev {name}",
                far.path()
            ));
            let script =
                "link set eth0 up\naddress add NET.1/24 dev eth0\nroute add default via NET.10";
            far.run(|| ip(&script.replace("NET", net)));
        }
        sysctl("ipv4/ip_forward", "1");
        let _server = pod.run(|| std::net::TcpListener::bind("0.0.0.0:8080").unwrap());
        let passes = |patience| {
            let to = "10.96.0.10:80".parse().unwrap();
            client.run(|| TcpStream::connect_timeout(&to, Duration::from_millis(patience)).is_ok())
        };
        warns(IPTABLES_MODE, &[], &[]);
        restore(tool, "filter", DOCKER);
        warns(IPTABLES_MODE, &["--keep-kube-proxy-rules"], &[]);
        let policy = format!("the policy of chain FORWARD in table filter of {tool} drops IPv4");
        warns("", &[], &[&policy]);
        let remedies = warns(IPTABLES_MODE, &[], &[&policy]);

        shell(&format!("{tool} -F KUBE-FORWARD; {tool} -D FORWARD 1"));
        apply(&web());
        assert!(!passes(200));
        shell(&remedies[0]);
        assert!(passes(10_000));
        warns(IPTABLES_MODE, &[], &[]);
    }
}

#[test]
fn iptables_rules_are_followed_in_both_backends_and_versions() {
    let cases = [
        (
            ":FORWARD DROP\n-A FORWARD -d PODS -m comment --comment flannel -j ACCEPT",
            false,
        ),
        (
            ":FORWARD DROP\n-A FORWARD ! -d PODS -m comment --comment other -j ACCEPT",
            true,
        ),
        (
            ":FORWARD DROP\n-A FORWARD -i eth+ -m state --state NEW -j ACCEPT",
            false,
        ),
        (
            ":FORWARD DROP\n-A FORWARD -i eth -m state --state NEW -j ACCEPT",
            true,
        ),
        (
            ":FORWARD DROP\n-A FORWARD -j MARK --set-xmark 1/1\n-A FORWARD -m mark --mark 1/1 -j ACCEPT",
            false,
        ),
        (
            "-A FORWARD -m state --state ESTABLISHED -j ACCEPT\n-A FORWARD -j REJECT",
            true,
        ),
        (
            "-N A\n-A FORWARD -m limit --limit 1/s -j LOG\n-A FORWARD -g A\n-A FORWARD -j DROP",
            false,
        ),
        (
            "-N A\n-A FORWARD -j A\n-A A -p tcp -m multiport ! --dports 22,80:90 -j DROP",
            true,
        ),
        (
            "-A FORWARD -p tcp --dport 25 -j REJECT\n-A FORWARD -m conntrack --ctstate INVALID -j DROP",
            false,
        ),
    ];
    for tool in BACKENDS {
        node();
        for (rules, stops) in cases {
            restore(
                tool,
                "filter",
                &format!(
                    ":FORWARD ACCEPT\n{}",
                    rules.replace("PODS", "10.244.0.0/16")
                ),
            );
            let rules = format!(
                ":FORWARD ACCEPT\n{}",
                rules.replace("PODS", "fd00:244::/48")
            );
            restore(&tool.replace("ip", "ip6"), "filter", &rules);
            let expected = if stops {
                &["IPv4 connections", "IPv6 connections"][..]
            } else {
                &[]
            };
            warns(DUAL_STACK, &[], expected);
        }
        restore(&tool.replace("ip", "ip6"), "filter", ":FORWARD DROP");
        warns(IPTABLES_MODE, &[], &[]);
    }
}

#[test]
fn a_native_firewall_counts_unless_it_accepts_translated_connections() {
    node();
    nft("table inet firewalld {
        set trusted { type ipv4_addr; elements = { 192.0.2.9 }; }
        chain pre { type filter hook prerouting priority 10; fib saddr . iif oif missing drop; }
        chain zones { ip saddr @trusted accept; limit rate 1/second log; }
        chain forward { type filter hook forward priority 10; ct state established,related accept;
            jump zones; reject with icmpx admin-prohibited; }
    }");
    let remedies = warns(
        "",
        &[],
        &["a rule of chain forward in table inet firewalld rejects"],
    );
    assert!(remedies[0].starts_with("firewall-cmd"));
    nft("insert rule inet firewalld forward ct status dnat accept");
    warns("", &[], &[]);
    nft("table inet own { chain c { type filter hook forward priority 0; policy drop; }; }");
    shell(&warns("", &[], &["the policy of chain c in table inet own drops"])[0]);
    warns("", &[], &[]);
}

#[test]
fn health_check_ports_that_only_kube_proxy_opened_are_named() {
    for tool in BACKENDS {
        node();
        let rules = ":INPUT DROP\n-N KUBE-NODEPORTS\n-A INPUT -j KUBE-NODEPORTS
            -A INPUT -p tcp --dport 22 -j ACCEPT
            -A KUBE-NODEPORTS -p tcp -m comment --comment web -m tcp --dport 31000 -j ACCEPT";
        restore(tool, "filter", rules);
        let remedies = warns("", &[], &["health-check node port 31000"]);
        shell(&remedies[0]);
        warns("", &[], &[]);
    }
}

#[test]
fn node_ports_in_use_on_other_addresses_are_found_in_conntrack() {
    node();
    let rules = "-N KUBE-NODEPORTS\n-A OUTPUT -j KUBE-NODEPORTS
        -A KUBE-NODEPORTS -p tcp -m comment --comment web -m tcp --dport 20080 -j DNAT --to 10.244.0.1:8080
        -A OUTPUT -p tcp --dport 30443 -j DNAT --to 10.244.0.2:8080";
    restore("iptables-nft", "nat", rules);
    assert_eq!(connect("192.168.1.10:20080"), Fate::Pod(1));
    assert_eq!(connect("127.0.0.1:30443"), Fate::Pod(2), "a host port");
    warns(IPTABLES_MODE, &[], &[]);

    ip("address add 172.20.0.5/24 dev eth0");
    warns(
        IPTABLES_MODE,
        &[],
        &["secondary addresses 172.20.0.5 of eth0"],
    );
    assert_eq!(
        ["172.20.0.5:20080", "127.0.0.1:20080"].map(connect),
        [Fate::Pod(1); 2]
    );
    let used = [
        "in use on 172.20.0.5 (port 20080)",
        "in use on 127.0.0.1 (port 20080)",
    ];
    warns(IPTABLES_MODE, &[], &used);
    // Without a pod network, nothing tells the addresses of the rig's pods from the node's.
    warns("", &[], &[used[0], used[1], "addresses 10.244.0.1 of lo"]);
    warns("mode: nftables", &["--dnat-priority=-101"], &used);
    warns(
        "{mode: iptables, nodePortAddresses: [0.0.0.0/0]}",
        &[],
        &used[1..],
    );

    let objects = tempfile::NamedTempFile::new().unwrap();
    let ports = json!([{"name": "TCP", "port": 80, "nodePort": 20080}]);
    let web = with(
        service("web", 10),
        json!({"spec": {"type": "NodePort", "ports": ports}}),
    );
    let addresses = json!([{"type": "InternalIP", "address": "172.20.0.5"}]);
    let own = with(
        node_object("node-b"),
        json!({"status": {"addresses": addresses}}),
    );
    std::fs::write(&objects, list(&[web, own])).unwrap();
    let flags = [
        "--hostname-override=node-b",
        "-f",
        objects.path().to_str().unwrap(),
    ];
    warns(IPTABLES_MODE, &flags, &["in use on 192.168.1.10", used[1]]);
}

#[test]
fn a_tie_is_with_a_nat_chain_that_stays_and_does_something() {
    for tool in BACKENDS {
        node();
        let idle = "-N DOCKER\n-N KUBE-POSTROUTING\n-A PREROUTING -j DOCKER\n-A DOCKER -i docker0 -j RETURN
            -A POSTROUTING -j KUBE-POSTROUTING\n-A KUBE-POSTROUTING -j MASQUERADE";
        restore(tool, "nat", idle);
        nft("table ip kube-proxy { chain c { type nat hook output priority -100; counter; }; }");
        warns("mode: nftables", &[], &[]);
        shell(&format!(
            "{tool} -t nat -A PREROUTING -j CONNMARK --set-mark 1"
        ));
        let tie = format!("priority -100 with PREROUTING in table nat of {tool}:");
        warns("mode: nftables", &[], &[&tie]);
        warns("mode: nftables", &["--dnat-priority=-101"], &[]);
        warns(IPTABLES_MODE, &[], &[]);
        nft(
            "table inet plugin { chain c { type nat hook postrouting priority 99; masquerade; }; }",
        );
        warns(
            IPTABLES_MODE,
            &[],
            &["priority 99 with c in table inet plugin"],
        );
    }
}

#[test]
fn leftovers_are_told_apart_by_who_can_remove_them() {
    node();
    nft("add table ip kube-proxy");
    let text = nftsvc(&["doctor"], "").exits(0).out;
    assert!(
        text.contains("note: leftovers: kube-proxy has rules in table ip kube-proxy"),
        "{text}"
    );
    apply(&web());
    warns("", &[], &["beside our table nftsvc"]);
    nft("delete table ip kube-proxy\nflush table ip nftsvc");
    warns("", &[], &["table ip nftsvc is damaged"]);
    nftsvc(&["cleanup"], "").exits(0);

    nft("add table ip nftsvc");
    ip("link add kube-ipvs0 type bridge\naddress add 10.96.0.10/32 dev kube-ipvs0");
    restore(
        "iptables-legacy",
        "nat",
        "-N KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES",
    );
    warns(
        "",
        &[],
        &[
            "nftsvc",
            "IPVS mode has left",
            "left rules in iptables-legacy",
        ],
    );
}

#[test]
fn a_missing_module_is_named() {
    node();
    assert_eq!(findings(IPTABLES_MODE, &[]), [] as [Value; 0]);
    for (expression, module, status) in [
        ("masq", "nft_masq", 5),
        ("numgen", "nft_numgen", 5),
        ("fib", "nft_fib_ipv4", 5),
        ("reject", "nft_reject_ipv4", 5),
        ("hash", "nft_hash", 0),
    ] {
        let run = lacking(libc::NFPROTO_IPV4, expression, || nftsvc(&["doctor"], ""));
        let text = run.exits(status).out;
        assert!(text.contains(&format!("`modprobe {module}`")), "{text}");
        assert_eq!(text.matches("modules:").count(), 1, "{text}");
    }
}
