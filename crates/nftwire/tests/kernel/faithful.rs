//! Text and copies that must mean what the kernel's rule means, where a listing would not tell.

use std::os::unix::fs::MetadataExt;

use nftwire::Base;
use nftwire::prelude::*;
use testkit::{ip, nft};

use crate::rules::{always, when};
use crate::support::*;

/// The kernel's expressions for all rules, as `nft` shows them.
fn bytecode() -> Vec<String> {
    let program = std::env::var("NFT").unwrap_or_else(|_| "nft".into());
    let text = testkit::try_run(&program, &["--debug=netlink", "list ruleset"], "").unwrap();
    let lines = text.lines().filter(|line| line.starts_with("  ["));
    let lines = Vec::from_iter(lines.map(String::from));
    assert!(!lines.is_empty());
    lines
}

#[test]
fn interfaces_print_by_name_and_so_survive_new_indexes() {
    let ruleset = r#"table ip t {
        set s { type iface_index . inet_service; elements = { "virbr0" . 22 }; }
        chain c {
            iif "virbr0" accept
            oif != { "lo", "virbr0" } drop
            iif vmap { "virbr0" : accept }
            fib daddr oif "virbr0"
            dup to 10.0.0.1 device "virbr0"
            jump { oif "virbr0" accept; }
        }
    }"#;
    let boot = |index: u32| {
        let kernel = connect();
        ip(&format!(
            "link add virbr0 index {index} type veth peer name other index {}",
            7 - index
        ));
        assert_eq!(kernel.interface_index("virbr0").unwrap(), index);
        kernel
    };
    let mut kernel = boot(3);
    nft(ruleset);
    let expected = nft("list ruleset");
    let table = kernel.ruleset().unwrap().remove(0);
    let rule = &table.chain("c").unwrap().rules()[0];
    assert_eq!(rule.to_string(), "iif \"virbr0\" accept");
    assert_eq!(*rule, when(meta::IIF.eq(3)).accept());
    let error = kernel.interface_index("nope").unwrap_err();
    assert_eq!(error.to_string(), "there is no interface \"nope\"");

    boot(4);
    nft(&table.to_string());
    assert_eq!(nft("list ruleset"), expected);
}

#[test]
fn a_cgroup_matches_its_own_sockets_and_prints_as_its_path() {
    testkit::cgroup::test(|own| {
        let (mut kernel, other) = (
            Connection::open().unwrap(),
            testkit::cgroup::Cgroup::create(),
        );
        let mut table = Table::new(Family::Inet, "t");
        let chain = table.add_chain(Chain::filter("out", Hook::Output, 0));
        for path in [own, other.path()] {
            let level = path
                .ancestors()
                .filter(|it| it.join("cgroup.procs").exists())
                .count()
                - 1;
            let id = path.metadata().unwrap().ino();
            table[&chain].push(
                when(socket::cgroup(level as u8).eq(id))
                    .when(udp::DPORT.eq(9))
                    .counter(),
            );
        }
        kernel.reconcile(&table).unwrap();
        send_udp(9);
        let found = read(&mut kernel, &table);
        let counts = found[&chain]
            .rules()
            .iter()
            .map(|it| it.get_counter().unwrap().packets);
        assert_eq!(Vec::from_iter(counts), [1, 0]);
        let path = own.strip_prefix("/sys/fs/cgroup").unwrap();
        assert!(
            found.to_string().contains(&format!("{path:?} udp")),
            "{found}"
        );
        nft(&format!("flush ruleset\n{found}"));
        assert!(read(&mut kernel, &table) == table);
    });
}

#[test]
fn the_text_has_the_same_protocol_tests_and_checksums() {
    let tests = [
        "meta l4proto icmp icmp type echo-request",
        "meta l4proto icmpv6 icmpv6 type echo-request",
        "meta l4proto igmp igmp type 17",
        "icmp type echo-request",
        "icmpv6 id 7",
        "meta protocol ip icmp type echo-request",
        "meta protocol arp arp operation reply",
        "ether type ip ip ttl 1",
        "ether daddr 02:00:00:00:00:01 meta protocol ip ip ttl 1",
        "@ll,48,48 7",
        "ip protocol set 1",
        "ip6 nexthdr set 6 ip6 length set 9",
        "ether type set 0x800",
        "ip daddr set 10.0.0.1",
        "meta protocol ip @nh,128,32 set 7",
        "meta l4proto tcp @th,16,16 set 7",
        "th dport set 7",
    ];
    for family in ["bridge", "netdev", "inet"] {
        let mut kernel = connect();
        // Only in those two families do `meta protocol` and `meta nfproto` differ.
        let rules = tests
            .iter()
            .filter(|it| family != "inet" || !it.contains("meta protocol"));
        let rules = Vec::from_iter(rules.copied()).join("\n");
        nft(&format!("table {family} t {{ chain c {{\n{rules}\n}}; }}"));
        let (expected, table) = (bytecode(), kernel.ruleset().unwrap().remove(0));
        nft(&format!("flush ruleset\n{table}"));
        assert_eq!(bytecode(), expected, "{table}");
        nft("flush ruleset");
        kernel.reconcile(&table).unwrap();
        let tests_and_sums = |code: Vec<String>| {
            let kept = code
                .iter()
                .filter_map(|it| it.split_once("meta load").or(it.split_once("csum_type")));
            Vec::from_iter(kept.map(|it| it.1.to_owned()))
        };
        assert_eq!(
            tests_and_sums(bytecode()),
            tests_and_sums(expected),
            "{table}"
        );
    }
}

#[test]
fn a_write_that_nft_cannot_express_says_so() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].extend([
        always().set(th::DPORT, 7),
        always().set(payload::at::<u16>(Base::Network, 20), 7),
        always().set(tcp::FLAGS, tcp::FLAGS.or(TcpFlags::ACK)),
    ]);
    kernel.reconcile(&table).unwrap();
    let found = read(&mut kernel, &table);
    assert_eq!(
        Vec::from_iter(found[&chain].rules().iter().map(Rule::to_string)),
        [
            "th dport set 7 # not exact: the rule also mends checksums",
            "@nh,160,16 set 7 # not exact: the rule also mends checksums",
            "tcp flags set tcp flags | ack",
        ]
    );
    assert!(found == table);
}

#[test]
fn raw_payload_equals_itself_when_it_comes_back_with_a_name() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let (ttl, source) = (
        payload::at::<u8>(Base::Network, 8),
        payload::ipv4_at(Base::Network, 12),
    );
    let marks = table.add_map(Map::new("marks", &source, meta::MARK));
    let tcp = || when(meta::L4PROTO.eq(Proto::TCP));
    let rules = |n: u8| {
        [
            when(ttl.eq(n)),
            when(ttl.eq([n, 99])),
            when(source.eq(net(&format!("{n}.0.0.0/8")))),
            when(payload::at::<u16>(Base::Network, 12).eq(u16::from(n))),
            when(payload::at::<u8>(Base::Network, 1).and(0xfc).eq(n << 2)),
            tcp().when(payload::at::<u32>(Base::Transport, 0).eq(u32::from(n))),
            always().set(meta::MARK, source.map(&marks).or(n.into())),
            always().set(payload::at::<u16>(Base::Network, 4), u16::from(n)),
            when(meta::L4PROTO.eq(Proto::ICMP)).when(icmp::TYPE.eq(n)),
            always().reject_with(Reject::Icmp(n)),
            when(ttl.eq(9)).jump_inline([when(ttl.eq(n))]),
        ]
    };
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].extend(rules(3));
    kernel.reconcile(&table).unwrap();
    let found = read(&mut kernel, &table);
    for ((read, same), other) in found[&chain].rules().iter().zip(rules(3)).zip(rules(1)) {
        assert!(
            [*read == same, same == *read] == [true; 2],
            "`{read}` should be `{same}`"
        );
        assert!(*read != other, "`{read}` should not be `{other}`");
    }
    assert_eq!(found[&chain].rules()[0].to_string(), "ip ttl 3");
    assert!(found == table);
    assert_eq!(kernel.reconcile(&table).unwrap().rules_added(), 0);
}

#[test]
fn a_plain_set_that_rules_update_can_be_copied() {
    let mut kernel = connect();
    nft("table ip t { set s { type ipv4_addr; }; chain c {}; }");
    nft("add rule ip t c add @s { ip saddr }");
    let table = kernel.ruleset().unwrap().remove(0);
    nft("flush ruleset");
    kernel.reconcile(&table).unwrap();
    assert_eq!(
        plan(Some(&read(&mut kernel, &table)), &table).to_string(),
        ""
    );
}

#[test]
fn a_rule_whose_tests_contradict_each_other_is_kept_as_it_is() {
    let mut kernel = connect();
    nft("table inet t { chain c { ip ttl 1 meta nfproto ipv6 reject; }; }");
    let (expected, table) = (bytecode(), kernel.ruleset().unwrap().remove(0));
    assert!(table.chain("c").unwrap().rules()[0].is_opaque());
    nft("flush ruleset");
    kernel.reconcile(&table).unwrap();
    assert_eq!(bytecode(), expected);
}

/// Has `nft` load the rules, and then their printed text, which must give the same expressions.
#[track_caller]
fn assert_text_is_exact(family: &str, rules: &[&str]) {
    let mut kernel = connect();
    for rule in rules {
        nft(&format!(
            "flush ruleset\ntable {family} t {{ chain c {{ {rule}; }}; }}"
        ));
        let (expected, table) = (bytecode(), kernel.ruleset().unwrap().remove(0));
        nft(&format!("flush ruleset\n{table}"));
        assert_eq!(bytecode(), expected, "{table}");
    }
}

#[test]
fn the_text_spells_out_the_tests_that_nft_would_not_imply() {
    for family in ["bridge", "netdev"] {
        assert_text_is_exact(
            family,
            &[
                "ip saddr 10.0.0.1 ether type vlan vlan id 5",
                "meta protocol ip6 udp dport 53 ether type vlan vlan id 5",
                "ether type vlan meta protocol arp vlan id . arp saddr ip { 5 . 10.0.0.1 }",
                "ether type vlan meta protocol ip ip saddr . vlan id { 10.0.0.1 . 5 }",
            ],
        );
    }
    assert_text_is_exact(
        "inet",
        &[
            "ether saddr 02:00:00:00:00:01 meta nfproto ipv4 ip ttl 1",
            "vlan id 4 meta nfproto ipv6 ip6 saddr ::1",
            "icmp type { 0, 3, 8 } icmp type { 0, 8 } icmp id 1",
            "icmpv6 type { 1, 2 } icmpv6 type 2 icmpv6 mtu 1280",
        ],
    );
}

#[test]
fn several_labels_are_set_in_words_that_nft_loads() {
    assert_text_is_exact("inet", &["ct label set 3 | 100"]);
}

#[test]
fn tproxy_to_a_port_names_the_version_that_its_rule_tests_for() {
    let (_kernel, mut table) = (connect(), Table::new(Family::Inet, "t"));
    let chain = table.add_chain(Chain::new("c"));
    for address in [ip::DADDR.eq(v4("10.0.0.1")), ip6::DADDR.eq(v6("::1"))] {
        table[&chain].push(when(address).when(tcp::DPORT.eq(80)).tproxy(15001));
    }
    nft(&table.to_string());
    let listed = nft("list ruleset");
    assert!(
        listed.contains("10.0.0.1 tcp dport 80 tproxy ip to :15001"),
        "{listed}"
    );
    assert!(
        listed.contains("::1 tcp dport 80 tproxy ip6 to :15001"),
        "{listed}"
    );
}

#[test]
fn a_route_check_as_a_key_does_not_print_as_the_interface() {
    let routed = fib::daddr().iif().exists();
    let verdicts = [(false, Verdict::Drop), (true, Verdict::Accept)];
    assert_eq!(
        always().vmap_of(&routed, verdicts).to_string(),
        "fib daddr . iif check vmap { missing : drop, exists : accept }"
    );
    assert_eq!(routed.eq(true).to_string(), "fib daddr . iif oif exists");
}

#[test]
fn a_table_that_was_built_can_print_with_names() {
    testkit::cgroup::test(|own| {
        let mut kernel = Connection::open().unwrap();
        let is_cgroup = |path: &&std::path::Path| path.join("cgroup.procs").exists();
        let ids = own
            .ancestors()
            .filter(is_cgroup)
            .map(|it| it.metadata().unwrap().ino());
        let mut table = Table::new(Family::Inet, "t");
        let chain = table.add_chain(Chain::new("c"));
        // From the root down.
        for (level, id) in (0..).zip(Vec::from_iter(ids).into_iter().rev()) {
            table[&chain].push(when(socket::cgroup(level).eq(id)).when(meta::OIF.eq(1)));
        }
        let named = kernel.with_names(table.clone()).unwrap();
        assert!(
            named == table && named.to_string().contains("oif \"lo\""),
            "{named}"
        );
        nft(&named.to_string());
        assert!(read(&mut kernel, &table) == table);
    });
}

#[test]
fn the_lack_of_a_label_does_not_print_as_label_0() {
    assert_text_is_exact(
        "inet",
        &[
            "ct label ! 28 drop",
            "ct label != 0 ^ 0",
            "ct label set 0 ^ 0",
        ],
    );
}
