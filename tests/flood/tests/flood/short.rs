//! The flood and churn programs, briefly.

use std::collections::HashMap;
use std::process::Command;

/// The exit status, and the figures of the report by their labels.
fn flood(arguments: &str) -> (Option<i32>, HashMap<String, usize>) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flood"));
    let output = testkit::output(
        command.args(arguments.split(' ')).arg("--time-limit=300"),
        b"",
    );
    let report = String::from_utf8(output.stdout).unwrap();
    println!("{report}{}", String::from_utf8_lossy(&output.stderr));
    let rows = report.lines().filter_map(|line| line.rsplit_once(' '));
    (
        output.status.code(),
        rows.map(|(label, count)| (label.trim().into(), count.parse().unwrap()))
            .collect(),
    )
}

#[test]
fn no_connection_suffers_from_changes_and_kills() {
    for mode in ["mark", "sets"] {
        let (status, counts) = flood(&format!(
            "--connections=10000 --changes=200 --kills=5 --masquerade={mode}"
        ));
        assert_eq!(status, Some(0));
        assert_eq!((counts["changes"], counts["kills"]), (200, 5));
        for label in ["that replaced sets", "served", "bound by affinity"] {
            assert!(counts[label] > 0, "{label}");
        }
    }
}

#[test]
fn the_judge_finds_each_planted_defect() {
    for (defect, fault) in [
        ("missing-endpoint", "lost"),
        ("stray-endpoint", "misrouted"),
        ("no-local-policy", "wrongly masqueraded"),
        ("no-ranges", "let past a firewall"),
        ("no-weights", "misrouted"),
        ("no-translation", "wrongly masqueraded"),
        ("no-adoption", "moved despite affinity"),
    ] {
        let (status, counts) = flood(&format!(
            "--connections=4000 --changes=3 --kills=3 --defect={defect}"
        ));
        assert_eq!(status, Some(1), "{defect}");
        assert!(counts[fault] > 0, "{defect}");
    }
}

#[test]
fn a_short_churn_is_flat_unless_something_leaks() {
    let churn = |arguments: &[&str]| {
        let output = testkit::output(
            Command::new(env!("CARGO_BIN_EXE_churn")).args(arguments),
            b"",
        );
        let report = String::from_utf8(output.stdout).unwrap();
        println!("{report}{}", String::from_utf8_lossy(&output.stderr));
        let grown = report.lines().filter(|line| line.ends_with("grew"));
        let grown = grown.filter_map(|line| line.split(' ').next().map(String::from));
        (output.status.code(), grown.collect::<Vec<_>>())
    };
    assert_eq!(churn(&["--minutes=0"]), (Some(0), vec![]));
    let (status, grown) = churn(&["--minutes=0", "--leak"]);
    assert_eq!(status, Some(1));
    for figure in ["heap", "descriptors", "chains", "rules", "elements"] {
        assert!(grown.iter().any(|grown| grown == figure), "{figure}");
    }
}
