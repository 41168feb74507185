//! What we have heard of the namespace's other writers. It is handed the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// For this long after another's commit, a further one is likely.
const CROWDED: Duration = Duration::from_secs(2);
/// So many repairs in so little time are a fight.
const FIGHT: (usize, Duration) = (3, Duration::from_secs(60));

#[derive(Debug, Default)]
pub(super) struct Neighbours {
    last_commit: Option<Instant>,
    /// Whether the commit whose events are being read has touched our tables.
    is_touching: bool,
    /// Whether any has since our last commit.
    pub have_touched: bool,
    intruder: Option<String>,
    repairs: VecDeque<Instant>,
}

impl Neighbours {
    pub fn touched_ours(&mut self) {
        (self.is_touching, self.have_touched) = (true, true);
    }

    /// Ends somebody's commit. `by` is missing if only the generation told of it.
    pub fn committed(&mut self, by: Option<&nftwire::Commit>, now: Instant) {
        self.last_commit = Some(now);
        if let Some(commit) = by.filter(|_| std::mem::take(&mut self.is_touching)) {
            self.intruder = Some(format!("{:?} (pid {})", commit.process(), commit.pid()));
        }
    }

    pub fn are_busy(&self, now: Instant) -> bool {
        self.last_commit.is_some_and(|then| now - then <= CROWDED)
    }

    /// Counts a repair, and says whether there have been too many.
    pub fn repaired(&mut self, now: Instant) -> bool {
        self.repairs.retain(|&then| now - then < FIGHT.1);
        self.repairs.push_front(now);
        self.repairs.truncate(FIGHT.0);
        self.repairs.len() == FIGHT.0
    }

    /// The last program that touched our tables, in words.
    pub fn intruder(&self) -> &str {
        self.intruder.as_deref().unwrap_or("another program")
    }
}
