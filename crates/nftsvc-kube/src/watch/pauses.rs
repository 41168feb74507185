//! How long to wait before asking again. Thousands of nodes fail together, and must not return together.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

/// After this long without a failure, the pauses start over.
const CALM: Duration = Duration::from_mins(2);
/// A mistaken `Retry-After` must not stop a node for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(10);

/// Each pause is longer than the last, and jitter makes it up to twice as long again.
pub(super) struct Pauses {
    plan: ExponentialBuilder,
    rest: ExponentialBackoff,
    last_end: Instant,
}

impl Pauses {
    /// For the requests of one kind. These are client-go's.
    pub fn of_requests() -> Self {
        Self::new(Duration::from_millis(800), 2.0, Duration::from_secs(30))
    }

    /// For connecting. All kinds share them, so even these make fewer attempts than client-go.
    pub fn of_connecting() -> Self {
        Self::new(Duration::from_millis(400), 2.0, Duration::from_secs(15))
    }

    /// For a kind that the server does not offer us, which only an upgrade or a new role changes.
    pub fn of_absent_kind() -> Self {
        Self::new(Duration::from_secs(15), 4.0, Duration::from_mins(5))
    }

    fn new(first: Duration, factor: f32, longest: Duration) -> Self {
        let plan = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_factor(factor)
            .with_max_delay(longest)
            .with_jitter()
            .without_max_times();
        Self {
            plan,
            rest: plan.build(),
            last_end: Instant::now(),
        }
    }

    /// When to try again after a failure now. The server may have `asked` for a pause.
    pub fn next_try(&mut self, asked: Duration) -> Instant {
        if self.last_end.elapsed() > CALM {
            self.rest = self.plan.build();
        }
        let asked = asked.min(LONGEST_RETRY_AFTER);
        let asked = asked.mul_f32(1.0 + fastrand::f32() / 2.0);
        self.last_end = Instant::now() + hurried(self.rest.next().unwrap_or_default().max(asked));
        self.last_end
    }

    pub fn start_over(&mut self) {
        self.rest = self.plan.build();
    }
}

/// The unit tests go through many failures, and wait for a hundredth of each pause.
pub(super) fn hurried(pause: Duration) -> Duration {
    if cfg!(test) { pause / 100 } else { pause }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In seconds, by a clock that stands still.
    async fn wait(pauses: &mut Pauses, asked: u64) -> f64 {
        let pause = pauses.next_try(Duration::from_secs(asked)) - Instant::now();
        tokio::time::advance(pause).await;
        pause.as_secs_f64() * 100.0
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_obey_the_server_and_start_over_after_a_calm() {
        let within = |pause: f64, least: f64, most: f64| {
            assert!(least - 0.01 <= pause && pause <= most + 0.01, "{pause}");
        };
        let mut pauses = Pauses::of_requests();
        for least in [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30.0, 30.0] {
            within(wait(&mut pauses, 0).await, least, least * 2.0);
        }
        within(wait(&mut pauses, 1).await, 30.0, 60.0);
        within(wait(&mut pauses, 120).await, 120.0, 180.0);
        within(wait(&mut pauses, u64::MAX).await, 600.0, 900.0);
        tokio::time::advance(CALM * 2).await;
        within(wait(&mut pauses, 0).await, 0.8, 1.6);

        let mut pauses = Pauses::of_absent_kind();
        for least in [15.0, 60.0, 240.0, 300.0, 300.0] {
            within(wait(&mut pauses, 0).await, least, least * 2.0);
        }
    }
}
