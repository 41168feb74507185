//! Whether the daemon keeps up, and whether the node should get traffic.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nftsvc::IpVersion;
use serde_json::{Map, Value, json};

use crate::output::family;

/// A panic ends the process, so no lock is ever left poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Health {
    patience: Duration,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    waiting_since: Option<Instant>,
    synced: Option<Timestamp>,
    leaving: bool,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        Self {
            patience: sync_period.saturating_mul(2),
            state: Mutex::default(),
        }
    }

    pub fn queued(&self, node_eligible: bool) {
        let mut state = lock(&self.state);
        state.waiting_since.get_or_insert_with(Instant::now);
        state.leaving = !node_eligible;
    }

    pub fn synced(&self) {
        let mut state = lock(&self.state);
        (state.waiting_since, state.synced) = (None, Some(Timestamp::now()));
    }

    /// Whether no change has waited for too long.
    pub fn is_live(&self) -> bool {
        lock(&self.state)
            .waiting_since
            .is_none_or(|since| since.elapsed() < self.patience)
    }

    /// The verdict and body of `/livez`, or with the node those of `/healthz`.
    pub fn report(&self, with_node: bool, versions: &[IpVersion]) -> (bool, Value) {
        let live = self.is_live();
        let State {
            synced, leaving, ..
        } = *lock(&self.state);
        let good = live && !(with_node && leaving);
        let now = Timestamp::now().to_string();
        let updated = synced.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let status = |&version| {
            (
                family(version).into(),
                json!({"lastUpdated": updated, "healthy": live}),
            )
        };
        let mut body = json!({
            "lastUpdated": if good { &now } else { &updated },
            "currentTime": now,
            "healthy": live,
            "status": versions.iter().map(status).collect::<Map<_, _>>(),
        });
        if with_node {
            body["nodeEligible"] = (!leaving).into();
        }
        (good, body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_that_waits_too_long_is_unhealthy() {
        let verdicts =
            |health: &Health| [false, true].map(|with_node| health.report(with_node, &[]).0);
        let impatient = Health::new(Duration::ZERO);
        assert_eq!(verdicts(&impatient), [true, true]);
        impatient.queued(true);
        assert_eq!(verdicts(&impatient), [false, false]);
        assert_eq!(
            impatient.report(false, &[IpVersion::V4]).1["status"]["IPv4"]["healthy"],
            false
        );
        impatient.synced();
        assert_eq!(verdicts(&impatient), [true, true]);

        let patient = Health::new(Duration::MAX);
        patient.queued(false);
        assert_eq!(verdicts(&patient), [true, false]);
    }
}
