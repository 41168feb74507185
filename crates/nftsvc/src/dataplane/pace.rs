//! How often and how much the dataplane may look at its tables. It is handed the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nftwire::Table;

/// How often the generation is polled.
pub(super) const TICK: Duration = Duration::from_millis(250);
/// Elements that are compared in a second.
const RATE: isize = 4_000;
/// The most that is saved up while there is nothing to compare.
const BURST: isize = 8_000;
/// A caller that comes late makes up for this much of the time.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// What it costs to read a rule, and a chain or a set without its content, in elements.
const RULE: usize = 4;
pub(super) const MEMBER: usize = 8;
/// So many repairs in so little time are a fight.
const FIGHT: (usize, Duration) = (3, Duration::from_secs(60));

/// What it costs to read, in elements.
pub(super) fn cost(table: &Table) -> usize {
    let chains = table.chains().map(|it| MEMBER + RULE * it.rules().len());
    chains.chain(table.sets().map(|set| set.len())).sum()
}

#[derive(Debug)]
pub(super) struct Pace {
    next_tick: Instant,
    /// What may be compared, as of `credited`. A part that cannot be split leaves a debt.
    credit: isize,
    credited: Instant,
    repairs: VecDeque<Instant>,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            next_tick: now + TICK,
            credit: BURST,
            credited: now,
            repairs: VecDeque::new(),
        }
    }

    pub fn is_tick_due(&self, now: Instant) -> bool {
        now >= self.next_tick
    }

    pub fn ticked(&mut self, now: Instant) {
        self.next_tick = now + TICK;
    }

    /// How many elements may be compared now. `is_behind` says that some were waiting for that.
    pub fn credit(&self, now: Instant, is_behind: bool) -> isize {
        let gap = (now - self.credited).min(LONGEST_GAP);
        let earned = gap.as_micros() as isize / (1_000_000 / RATE);
        let most = if is_behind { BURST.max(earned) } else { BURST };
        (self.credit + earned).min(most)
    }

    pub fn spend(&mut self, now: Instant, is_behind: bool, cost: usize) {
        self.credit = self.credit(now, is_behind).saturating_sub_unsigned(cost);
        self.credited = now;
    }

    /// Counts a repair, and says whether there have been too many.
    pub fn repaired(&mut self, now: Instant) -> bool {
        self.repairs.retain(|&then| now - then < FIGHT.1);
        self.repairs.push_front(now);
        self.repairs.truncate(FIGHT.0);
        self.repairs.len() == FIGHT.0
    }
}
