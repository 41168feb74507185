//! Reading what others wrote.

use nftwire::prelude::*;
use nftwire::{Base, RawExpression};
use testkit::nft;

use crate::support::*;

#[test]
fn what_nft_wrote_prints_and_commits_to_the_same_listing() {
    comes_back(include_str!("foreign.nft"));
}

#[test]
fn so_do_rulesets_in_common_styles() {
    comes_back(include_str!("styles.nft"));
}

#[track_caller]
fn comes_back(ruleset: &str) {
    let mut kernel = connect();
    nft(ruleset);
    let tables = kernel.ruleset().unwrap();
    let expected = take_listing();
    let text: String = tables.iter().map(|table| format!("{table:#}")).collect();
    assert_eq!(
        Vec::from_iter(text.lines().filter(|line| line.contains("# not"))),
        [""; 0]
    );

    nft(&text);
    assert_lists_as(&expected, "as printed");

    for table in &tables {
        kernel
            .reconcile(table)
            .unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(plan(Some(&read(&mut kernel, table)), table).to_string(), "");
    }
    assert_lists_as(&expected, "over netlink");
}

#[test]
fn fields_across_two_bytes_print_as_keys_of_named_sets() {
    let mut kernel = connect();
    nft("table ip6 t {
        set classes { typeof ip6 dscp; }
        set offsets { typeof frag frag-off; }
        chain c { ip6 dscp @classes frag frag-off @offsets; }
    }");
    let table = kernel.table(Family::Ip6, "t").unwrap().unwrap();
    assert_eq!(
        table.chain("c").unwrap().rules()[0].to_string(),
        "ip6 dscp @classes frag frag-off @offsets"
    );
}

#[test]
fn a_range_ends_where_its_field_does() {
    let mut kernel = connect();
    nft("table ip t {
        set s { typeof vlan id; flags interval; elements = { 9-4095 }; }
        chain c { ip hdrlength { 1, 6-15 }; ip dscp { 1, 48-63 }; }
    }");
    let table = kernel.table(Family::Ip, "t").unwrap().unwrap();
    let text = table.to_string();
    for range in ["9-4095", "6-15", "0x30-0x3f"] {
        assert!(text.contains(range), "{text}");
    }
    nft(&format!("flush ruleset\n{text}"));
    assert_eq!(read(&mut kernel, &table), table);
    nft("flush ruleset");
    kernel.reconcile(&table).unwrap();
    assert_eq!(read(&mut kernel, &table), table);
}

#[test]
fn an_unknown_rule_is_kept_whole_and_prints_as_a_comment() {
    let mut kernel = connect();
    nft(
        "table ip6 t { chain next {}; chain c { meta mark set ct id jump next comment \"mine\"; accept; }; }",
    );
    let table = kernel.table(Family::Ip6, "t").unwrap().unwrap();
    let rule = &table.chain("c").unwrap().rules()[0];
    assert!(rule.is_opaque());
    assert_eq!(
        (rule.target(), rule.get_comment()),
        (Some("next"), Some("mine"))
    );
    assert_eq!(
        rule.to_string(),
        "# not understood: [ct] [meta] [immediate] comment \"mine\""
    );

    let expected = take_listing();
    kernel.reconcile(&table).unwrap();
    assert_lists_as(&expected, "copied");
    kernel.reconcile(&table).unwrap();
    let mut changed = table.clone();
    changed.add_chain(Chain::new("next").comment("replaced"));
    for desired in [&changed, &table] {
        assert_eq!(
            kernel.reconcile(desired).unwrap().rules_added(),
            1,
            "it leads to a chain that is made again"
        );
    }
    nft(&format!("flush ruleset\n{table}"));
    assert_eq!(
        read(&mut kernel, &table).chain("c").unwrap().rules(),
        [Rule::new().accept()]
    );
}

#[test]
fn raw_parts_reach_the_kernel_and_are_not_written_twice() {
    let mut kernel = connect();
    let word = u32::to_be_bytes;
    let strip_timestamps = RawExpression::new("exthdr")
        .attribute(6, word(1))
        .attribute(2, [8]);

    let mut table = Table::new(Family::Ip, "t");
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].extend([
        Rule::new()
            .when(tcp::DPORT.eq(80))
            .raw(strip_timestamps)
            .accept(),
        Rule::new().raw(RawExpression::new("notrack")),
        Rule::new().when(payload::at::<u8>(Base::Network, 8).eq(3)),
    ]);
    assert_eq!(kernel.reconcile(&table).unwrap().rules_added(), 3);
    assert_eq!(kernel.reconcile(&table).unwrap().rules_added(), 0);
    assert_eq!(
        take_listing()[2..5],
        [
            "tcp dport 80 reset tcp option timestamp accept",
            "notrack",
            "ip ttl 3"
        ]
    );
}

#[test]
fn hostile_text_stays_text() {
    let mut kernel = connect();
    let attack = "x\"\n}\n}\nflush ruleset\n# \\";
    let mut table = Table::new(Family::Ip, "t").comment(attack);
    let set = table.add_set(Set::new("s", tcp::DPORT).comment(attack));
    table[&set].insert(1).comment("é".repeat(125));
    let chain = table.add_chain(Chain::new("c").comment(attack));
    table[&chain].push(Rule::new().log(Log::new().prefix(attack)).comment(attack));
    kernel.reconcile(&table).unwrap();
    assert!(read(&mut kernel, &table) == table);

    nft(&format!("flush ruleset\ntable ip witness {{}}\n{table}"));
    assert_eq!(kernel.tables().unwrap().len(), 2);
    let loaded = read(&mut kernel, &table);
    assert_eq!(
        loaded[&chain].rules()[0].get_comment(),
        Some("x' } } flush ruleset # \\")
    );
    assert_eq!(
        loaded[&set].element(&1).unwrap().get_comment(),
        Some(&*"é".repeat(64))
    );
    assert_eq!(Chain::new("a { }").to_string(), "chain \"a { }\" {\n}");
}
