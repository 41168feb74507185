//! Under a limit on its address space.

use std::process::Command;

use serde_json::json;

use crate::rig::*;

fn within(kib: usize, args: &str, input: &str) -> Run {
    let line = format!("ulimit -c 0; ulimit -v {kib}; exec \"$0\" {args}");
    Run::of(Command::new("sh").args(["-c", &line, BINARY]), input)
}

#[test]
fn apply_finishes_or_says_that_memory_ran_out_and_what_it_changed() {
    testkit::isolate();
    let objects = (0..1500).flat_map(|number| {
        let (name, ip) = (
            format!("s{number}"),
            format!("10.96.{}.{}", number / 250, number % 250 + 1),
        );
        let service = with(service(&name, 1), json!({"spec": {"clusterIP": ip}}));
        [service, slice(&name, &[1, 2, 3, 4])]
    });
    let input = list(&Vec::from_iter(objects));
    let mut limits = (4096..1 << 20).step_by(2048);
    limits.find(|&kib| within(kib, "--version", "").status == Some(0));

    let mut refusals = 0;
    let finished = limits.any(|kib| {
        let run = within(kib, "apply --hostname-override=node-a -f -", &input);
        if run.status == Some(0) {
            return true;
        }
        assert!(matches!(run.status, Some(1 | 4)), "{kib}: {run:?}");
        let is_unchanged = run
            .says("out of memory")
            .err
            .contains("Nothing was changed");
        if is_unchanged {
            assert_eq!(testkit::nft("list tables"), "");
            refusals += 1;
        }
        testkit::nft("flush ruleset");
        false
    });
    assert!(finished && refusals > 0, "{refusals}");
}
