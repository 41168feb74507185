//! `apply` is killed at each of its socket calls, or at a sample without the variable `EVERY_FAULT`.

use nftsvc::nftwire::Connection;
use testkit::inject::{Answer, intercept};

use crate::rig::Fate::Pod;
use crate::rig::*;

#[test]
fn a_killed_apply_leaves_the_old_tables_or_the_new_and_the_next_converges() {
    node();
    let old = [&web()[..], &[service("gone", 11), slice("gone", &[1])]].concat();
    let new = [service("web", 10), slice("web", &[2])];
    let mut kernel = Connection::open().unwrap();
    // The records of the clean-up tell of earlier trials, and count down.
    let mut tables = || {
        let mut tables = kernel.ruleset().unwrap();
        for table in &mut tables {
            table.set_mut("former-endpoints").unwrap().retain(|_| false);
        }
        tables
    };
    apply(&old);
    let old_tables = tables();

    // Returns the run, its number of calls, and the flows of the Services that move and go.
    let trial = |signal, at| {
        apply(&old);
        let flows = ["10.96.0.10:80", "10.96.0.11:80"].map(Flow::to);
        assert_eq!(flows.each_ref().map(Flow::ask), [Pod(1); 2]);
        let mut calls = 0_usize;
        let run = intercept(
            || try_apply(&[], &new),
            |call| {
                if Some(calls) == at {
                    call.signal(signal);
                }
                calls += 1;
                Answer::Proceed
            },
        );
        (run, calls, flows)
    };
    let (_, calls, _) = trial(0, None);
    let new_tables = tables();

    let every = std::env::var_os("EVERY_FAULT").is_some();
    for signal in [libc::SIGKILL, libc::SIGTERM] {
        let mut seen = [false; 2];
        for step in (0..calls)
            .rev()
            .filter(|step| every || (calls - step).is_power_of_two())
        {
            let (run, made, [moved, gone]) = trial(signal, Some(step));
            // The number of datagrams in a dump varies.
            if made <= step {
                continue;
            }
            let (after, case) = (tables(), format!("signal {signal} at call {step}: {run:?}"));
            let is_new = after == new_tables;
            assert!(is_new || after == old_tables, "{case}");
            let finished = is_new && signal == libc::SIGTERM;
            assert_eq!(run.status, finished.then_some(0), "{case}");
            seen[usize::from(is_new)] = true;

            apply(&new);
            assert!(tables() == new_tables, "{case}");
            assert_eq!(moved.ask(), Pod(2), "{case}");
            assert!(!gone.is_tracked(), "{case}");
        }
        assert_eq!(seen, [true; 2]);
    }
}
