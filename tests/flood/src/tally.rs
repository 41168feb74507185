//! Counts, and the report.

use std::collections::BTreeMap;
use std::time::Duration;

use flood::judge::Verdict;
use testkit::net::Outcome;

const EXAMPLES: usize = 5;

#[derive(Default)]
pub struct Writes {
    pub changes: usize,
    pub resizes: usize,
    pub kills: usize,
    /// Kills that came before the change was in the kernel.
    pub unwritten: usize,
}

#[derive(Default)]
pub struct Tally {
    pub connections: usize,
    pub overlapping: usize,
    pub overlapping_own: usize,
    /// Connections that affinity tied to one endpoint.
    pub bound: usize,
    served: usize,
    verdicts: BTreeMap<Verdict, usize>,
}

impl Tally {
    /// Counts one try, and prints the first few of each verdict that is not right.
    pub fn judged(&mut self, verdict: Verdict, describe: impl FnOnce() -> String) {
        let count = self.verdicts.entry(verdict).or_default();
        *count += 1;
        if verdict != Verdict::Right && *count <= EXAMPLES {
            eprintln!("{verdict:?}: {}", describe());
        }
    }

    pub fn ended(&mut self, outcome: Outcome) {
        self.connections += 1;
        self.served += usize::from(outcome.endpoint().is_some());
    }

    pub fn has_faults(&self) -> bool {
        self.verdicts.keys().any(|verdict| verdict.is_fault())
    }

    pub fn print(&self, writes: &Writes, elapsed: Duration) {
        let count = |verdict| self.verdicts.get(&verdict).copied().unwrap_or(0);
        for (what, count) in [
            ("seconds", elapsed.as_secs() as usize),
            ("changes", writes.changes),
            ("  that replaced sets", writes.resizes),
            ("kills", writes.kills),
            ("  before the commit", writes.unwritten),
            ("connections", self.connections),
            ("  served", self.served),
            ("  bound by affinity", self.bound),
            ("  during a change", self.overlapping),
            ("  during their own Service's", self.overlapping_own),
            ("SYNs sent again", count(Verdict::Retry)),
            ("in a known window", count(Verdict::InWindow)),
            ("lost", count(Verdict::Lost)),
            ("misrouted", count(Verdict::Misrouted)),
            ("moved despite affinity", count(Verdict::Unstuck)),
            ("wrongly masqueraded", count(Verdict::WronglyMasqueraded)),
            ("let past a firewall", count(Verdict::PastFirewall)),
        ] {
            println!("{what:<30}{count:>9}");
        }
    }
}
