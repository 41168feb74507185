//! `list`, as a user runs it.

use testkit::{nft, try_run};

#[test]
fn its_output_restores_the_ruleset() {
    let test = std::env::current_exe().unwrap();
    let list = test.ancestors().nth(2).unwrap().join("examples/list");
    testkit::isolate();
    nft(include_str!(
        "../../crates/nftwire/tests/kernel/foreign.nft"
    ));
    let before = nft("list table inet expressions");
    let printed = try_run(list.to_str().unwrap(), &[], "").unwrap();
    nft(&format!("flush ruleset\n{printed}"));
    assert_eq!(nft("list table inet expressions"), before);
    assert_eq!(nft("list tables").lines().count(), 7);
}

#[test]
fn it_fails_if_a_rule_became_a_comment() {
    let list = || {
        testkit::output(
            &mut std::process::Command::new(testkit::example("list")),
            &[],
        )
    };
    for rule in [
        "meta mark set ct id drop",
        "jump { meta mark set ct id drop; }",
    ] {
        testkit::isolate();
        nft("table ip t { chain c { accept comment \"# not understood\"; }; }");
        assert!(list().status.success());
        nft(&format!("add rule ip t c {rule}"));
        let output = list();
        let [text, errors] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(output.status.code(), Some(1));
        assert!(
            errors.starts_with("list: table ip t, chain c: # not understood"),
            "{errors}"
        );
        assert!(
            text.starts_with("table ip t {") && text.ends_with("}\n"),
            "{text}"
        );
    }
}
