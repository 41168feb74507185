//! The interpreter against real packets, on rulesets that are not ours.

use std::collections::BTreeSet;

use nftwire::Connection;
use semantics::generate::Generator;
use semantics::packets::{describe, interpret};

use crate::each_seed;
use crate::wires::{Wires, may_drop};

const CONDITIONS: &[&str] = &[
    "ip saddr 198.51.100.0/25",
    "ip daddr != 10.96.0.0/16",
    "ip6 saddr fd00::c633:6400/120",
    "ip6 daddr fd00::a60:1",
    "tcp dport 80",
    "udp dport != 53",
    "th dport < 81",
    "th dport 53-80",
    "th dport { 53, 8000-9000 }",
    "meta l4proto sctp",
    "meta nfproto ipv6",
    "tcp flags syn",
    "iifname \"cbr*\"",
    "iifname != \"lo\"",
    "iif lo",
    "oifname \"out0\"",
    "oif != lo",
    "fib daddr type local",
    "fib saddr type != local",
    "meta mark 1",
    "meta mark > 1",
    "ct state new",
    "ct state invalid",
    "ct state untracked",
    "ct status dnat",
    "ct status snat",
    "ct status confirmed",
    "ct mark 2",
    "ct original ip daddr 10.96.0.1",
    "meta l4proto tcp ct original proto-dst 80",
    "ip saddr . th dport @pairs",
    "ip saddr != @ranges",
    "ip saddr @seen",
    "ip saddr & 0.0.0.1 == 0.0.0.1",
    "jhash ip saddr mod 2 seed 7 0",
    "jhash ip6 saddr . th dport mod 3 seed 0xdeadbeef offset 4 5",
    "jhash meta mark . meta l4proto mod 2 seed 3 1",
    "jhash th dport mod 2 seed 9 1",
    "numgen random mod 2 0",
];
const ACTIONS: &[&str] = &[
    "accept",
    "drop",
    "return",
    "reject",
    "meta l4proto tcp reject with tcp reset",
    "meta mark set 1",
    "meta mark set meta mark << 1",
    "meta mark set meta mark ^ 3",
    "ct mark set 2",
    "notrack",
    "update @seen { ip saddr }",
    "delete @seen { ip saddr }",
    "counter",
    "jump inner",
    "goto inner",
    "th dport vmap { 80 : accept, 53 : jump inner }",
];
const DNATS: &[&str] = &[
    "dnat ip to 10.244.1.1",
    "dnat ip to 10.96.0.1",
    "dnat ip to 192.168.1.10",
    "dnat ip6 to fd00::af4:101",
    "meta l4proto tcp dnat ip to 10.244.1.2:8080",
    "meta l4proto { tcp, udp } dnat to :80",
    "dnat ip to th dport map { 80 : 10.244.2.1, 30000-40000 : 10.244.2.2 }",
];
const SNATS: &[&str] = &[
    "snat ip to 192.0.2.77",
    "snat ip to 198.51.100.7",
    "snat ip6 to fd00::77",
];

/// Rules that `nft` would refuse, such as for mixing IP versions, are left out.
fn ruleset(generator: &mut Generator<'_>) -> Vec<String> {
    let mut lines = vec![
        "add table inet t; add chain inet t inner; add rule inet t inner meta mark 1 drop".to_owned(),
        "add rule inet t inner meta mark set 2; add set inet t seen { type ipv4_addr; flags dynamic; size 2; }".into(),
        "add set inet t ranges { type ipv4_addr; flags interval; elements = { 198.51.100.128/25, 10.0.0.0/8 }; }".into(),
        "add set inet t pairs { type ipv4_addr . inet_service; flags interval; }".into(),
        "add element inet t pairs { 198.51.100.0/24 . 53-80, 10.244.0.0/16 . 30080 }".into(),
    ];
    for chain in 0..8 {
        let hook = generator.pick(&["prerouting", "input", "forward", "output", "postrouting"]);
        let nat = hook != "forward" && generator.one_in(2);
        let (kind, lowest) = if nat { ("nat", -150) } else { ("filter", -300) };
        let priority = generator.pick(&[lowest, -150, -100, 0, 100, 150]);
        let policy = if generator.one_in(12) {
            "drop"
        } else {
            "accept"
        };
        lines.push(format!("add chain inet t c{chain} {{ type {kind} hook {hook} priority {priority}; policy {policy}; }}"));
        for _ in 0..3 {
            let actions = match hook {
                _ if !nat || generator.one_in(3) => ACTIONS,
                "prerouting" | "output" => DNATS,
                _ => SNATS,
            };
            let mut words = generator.list(&[1, 1, 2], |generator| generator.pick(CONDITIONS));
            words.push(generator.pick(actions));
            let rule = words.join(" ");
            let v4 = ["ip ", "@"].iter().any(|word| rule.contains(word));
            let protocols = ["tcp", "udp", "sctp"]
                .iter()
                .filter(|word| rule.contains(**word))
                .count();
            let v6 = rule.contains("ip6") || rule.contains("ipv6");
            // Not every hook can refuse.
            let refuses = rule.contains("reject") && hook == "postrouting";
            if !(v4 && v6) && protocols < 2 && !refuses {
                lines.push(format!("add rule inet t c{chain} {rule}"));
            }
        }
        // A refusal is a packet too, and must get through.
        lines.push(format!(
            "insert rule inet t c{chain} meta l4proto {{ icmp, icmpv6 }} accept"
        ));
        lines.push(format!("insert rule inet t c{chain} tcp flags rst accept"));
    }
    // A deleted element takes up room until the kernel's next collection, which no listing shows.
    if lines.iter().any(|line| line.contains("delete @seen")) {
        lines[1] = lines[1].replace("size 2", "size 99");
    }
    lines
}

#[test]
fn real_packets_go_where_the_interpreter_says_on_any_ruleset() {
    let (mut wires, mut fates) = (Wires::new(), BTreeSet::new());
    let mut kernel = Connection::open().unwrap();
    each_seed(100, 1024, |bytes| {
        let mut generator = Generator::new(bytes);
        let script = ruleset(&mut generator).join("\n");
        // In one transaction with the new chains, the old ones would keep the kernel's NAT hooks in
        // their place among chains of equal priority, which no listing shows.
        testkit::nft("flush ruleset");
        testkit::nft(&script);
        let (mut tables, services) = (kernel.ruleset().unwrap(), generator.services());
        for _ in 0..30 {
            let probe = wires.fresh(generator.probe(&services));
            if probe.destination.ip().is_loopback() || probe.protocol == nftsvc::Protocol::Any {
                continue;
            }
            let outcomes = interpret(&tables, &probe);
            let seen = wires.send(&probe, may_drop(&outcomes));
            let found: Vec<_> = outcomes.iter().map(describe).collect();
            let outcome = outcomes.iter().find(|outcome| seen.is(outcome, &probe));
            let outcome = outcome
                .unwrap_or_else(|| panic!("{script}\n{probe:?}\n{seen:?} is none of {found:#?}"));
            fates.insert(format!("{:?}", outcome.fate()));
            // Chance, or an answer to the packet, may have changed the dynamic set too.
            kernel.load_elements(&mut tables[0], "seen").unwrap();
        }
    });
    assert_eq!(fates.len(), 5, "{fates:?}");
}
