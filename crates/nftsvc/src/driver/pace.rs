//! When the next commit may be.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Lets a few commits through at once, and then spaces them out so that a burst coalesces.
#[derive(Debug)]
pub(super) struct Pace {
    longest_wait: Duration,
    /// When the commits so far will have been paid for.
    paid: Instant,
    ready: Instant,
}

impl Pace {
    const BURST: u32 = 8;
    const LEAST_COST: Duration = Duration::from_millis(10);

    pub fn new(longest_wait: Duration, now: Instant) -> Self {
        Self {
            longest_wait,
            paid: now,
            ready: now,
        }
    }

    pub fn ready(&self) -> Instant {
        self.ready
    }

    /// Under a steady stream of changes, commits take a quarter of the time at most, unless that
    /// would space them by more than the longest wait.
    pub fn committed(&mut self, start: Instant, end: Instant) {
        let cost = ((end - start) * 4)
            .max(Self::LEAST_COST)
            .min(self.longest_wait);
        self.paid = (self.paid.max(start) + cost).min(start + cost * Self::BURST);
        self.ready = self
            .paid
            .checked_sub(cost * (Self::BURST - 1))
            .unwrap_or(start);
    }
}

/// When to try again, after pauses that double while trouble lasts.
#[derive(Debug)]
pub(super) struct Backoff {
    schedule: ExponentialBuilder,
    pauses: ExponentialBackoff,
    pause: Duration,
    ready: Instant,
}

impl Backoff {
    const SHORTEST: Duration = Duration::from_millis(50);

    pub fn new(longest: Duration, now: Instant) -> Self {
        let schedule = ExponentialBuilder::new()
            .with_min_delay(Self::SHORTEST)
            .with_max_delay(longest.max(Self::SHORTEST))
            .without_max_times();
        Self {
            schedule,
            pauses: schedule.build(),
            pause: Duration::ZERO,
            ready: now,
        }
    }

    pub fn ready(&self) -> Instant {
        self.ready
    }

    /// Trouble that stayed away for longer than the last pause, and a second, starts over.
    pub fn troubled(&mut self, now: Instant) {
        if now.saturating_duration_since(self.ready) > self.pause.max(Duration::from_secs(1)) {
            self.pauses = self.schedule.build();
        }
        self.pause = self.pauses.next().unwrap_or(self.pause);
        self.ready = now + self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// The waits of commits that each follow the last as soon as they may.
    fn waits(pace: &mut Pace, mut now: Instant, took: Duration) -> Vec<u128> {
        let wait = |_| {
            let wait = pace.ready().saturating_duration_since(now);
            pace.committed(now + wait, now + wait + took);
            now += wait + took;
            wait.as_millis()
        };
        (0..12).map(wait).collect()
    }

    #[test]
    fn only_a_burst_waits_and_never_beyond_longest_wait() {
        let now = Instant::now();
        let mut pace = Pace::new(1000 * MS, now);
        let burst = [0, 0, 0, 0, 0, 0, 0, 0, 10, 10, 10, 10];
        assert_eq!(waits(&mut pace, now, Duration::ZERO), burst);
        assert_eq!(waits(&mut pace, now + 500 * MS, Duration::ZERO), burst);
        assert_eq!(
            waits(&mut Pace::new(2 * MS, now), now, Duration::ZERO)[11],
            2
        );
        assert_eq!(
            waits(&mut Pace::new(1000 * MS, now), now, 100 * MS)[11],
            300
        );
    }

    #[test]
    fn a_slow_commit_does_not_hold_back_the_next_change() {
        let now = Instant::now();
        let mut pace = Pace::new(1000 * MS, now);
        pace.committed(now, now + 900 * MS);
        assert_eq!(waits(&mut pace, now + 900 * MS, Duration::ZERO)[0], 0);
        assert!(pace.ready() < now + 1100 * MS);
    }

    #[test]
    fn pauses_double_up_to_the_limit_and_start_over_after_quiet() {
        let mut backoff = Backoff::new(300 * MS, Instant::now());
        let mut pause = |after: Duration| {
            let now = backoff.ready() + after;
            backoff.troubled(now);
            (backoff.ready() - now).as_millis()
        };
        assert_eq!(
            [0, 0, 0, 0, 0, 2000].map(|after| pause(after * MS)),
            [50, 100, 200, 300, 300, 50]
        );
    }
}
