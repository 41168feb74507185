//! What is due, and when. It is handed the time.

use std::time::{Duration, Instant};

use super::pace::{Backoff, Pace};

const USUAL_PERIOD: Duration = Duration::from_secs(30);
/// A period of centuries is valid, and must not overflow the clock.
const LONGEST_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Schedule {
    /// There is a change, or a commit has failed.
    pub is_pending: bool,
    /// A look has found our tables changed.
    pub is_suspect: bool,
    pub pace: Pace,
    failures: Backoff,
    repairs: Backoff,
    period: Duration,
    /// When to commit without a change. Never before the first commit.
    refresh: Option<Instant>,
    renewed: Option<Instant>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            is_pending: false,
            is_suspect: false,
            pace: Pace::new(Duration::ZERO, now),
            failures: Backoff::new(LONGEST_PAUSE, now),
            repairs: Backoff::new(LONGEST_PAUSE, now),
            period: USUAL_PERIOD,
            refresh: None,
            renewed: None,
        }
    }

    pub fn set_period(&mut self, period: Duration, now: Instant) {
        self.period = period.clamp(Duration::from_millis(1), LONGEST_PERIOD);
        let backoff = || Backoff::new(period.min(LONGEST_PAUSE), now);
        (self.failures, self.repairs) = (backoff(), backoff());
    }

    /// Says whether to renew the lease now.
    pub fn take_renewal(&mut self, lease: Option<Duration>, now: Instant) -> bool {
        let is_due = self.renewal(lease, now).is_some_and(|due| due <= now);
        self.renewed = is_due.then_some(now).or(self.renewed);
        is_due
    }

    /// Says whether to write now: a commit if one [is pending](Self::is_pending), or else a repair.
    pub fn take_write(&mut self, now: Instant) -> bool {
        if self.refresh.is_some_and(|due| due <= now) {
            (self.refresh, self.is_pending) = (Some(now + self.period), true);
        }
        self.write().is_some_and(|due| due <= now)
    }

    pub fn committed(&mut self, start: Instant, end: Instant, was_full: bool) {
        (self.is_pending, self.is_suspect) = (false, false);
        self.pace.committed(start, end);
        match self.refresh {
            None => self.refresh = Some(end + self.period),
            // So that a fight over our tables does not take a whole core.
            Some(_) if was_full => self.repairs.troubled(end),
            Some(_) => {}
        }
    }

    pub fn failed(&mut self, now: Instant) {
        (self.is_pending, self.is_suspect) = (true, false);
        self.failures.troubled(now);
    }

    pub fn next(&self, lease: Option<Duration>, now: Instant) -> Option<Instant> {
        let all = [self.write(), self.refresh, self.renewal(lease, now)];
        all.into_iter().flatten().min()
    }

    fn write(&self) -> Option<Instant> {
        let change = self.is_pending.then(|| self.pace.ready());
        let repair = self.is_suspect.then(|| self.repairs.ready());
        let first = change.into_iter().chain(repair).min()?;
        Some(first.max(self.failures.ready()))
    }

    /// Two renewals in a row can fail before the lease lapses.
    fn renewal(&self, lease: Option<Duration>, now: Instant) -> Option<Instant> {
        let pause = (lease? / 4).min(LONGEST_PERIOD);
        Some(self.renewed.map_or(now, |last| last + pause))
    }
}
