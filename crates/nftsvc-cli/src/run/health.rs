//! Whether the daemon keeps up, and whether the node should get traffic.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nftsvc::IpVersion;
use serde_json::{Map, Value, json};

use crate::output::family;

/// Go's zero time.
const NEVER: &str = "0001-01-01T00:00:00Z";

/// A panic ends the process, so no lock is ever left poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The questions that the health port answers.
#[derive(Clone, Copy)]
pub enum Probe {
    /// Whether a restart would not help.
    Livez,
    /// Whether load balancers should use the node.
    Healthz,
    /// Whether a rollout may go on.
    Readyz,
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
    /// The rules are made without a Node that they need.
    lacks_node: bool,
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

    pub fn set_lacks_node(&self, lacks_node: bool) {
        lock(&self.state).lacks_node = lacks_node;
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

    /// The verdict and the body.
    pub fn report(&self, probe: Probe, versions: &[IpVersion]) -> (bool, Value) {
        let live = self.is_live();
        let State {
            synced,
            leaving,
            lacks_node,
            ..
        } = *lock(&self.state);
        let good = match probe {
            Probe::Livez => live,
            Probe::Healthz => live && !leaving,
            Probe::Readyz => live && synced.is_some() && !lacks_node,
        };
        let now = Timestamp::now().to_string();
        let updated = synced.map_or(NEVER.into(), |time| time.to_string());
        let status = |&version| {
            (
                family(version).into(),
                json!({"lastUpdated": updated, "healthy": live}),
            )
        };
        let mut body = json!({
            // kube-proxy's is the present while all is well, because no change is waiting.
            "lastUpdated": if good && synced.is_some() { &now } else { &updated },
            "currentTime": now,
            "healthy": live,
            "status": versions.iter().map(status).collect::<Map<_, _>>(),
        });
        match probe {
            Probe::Livez => {}
            Probe::Healthz => body["nodeEligible"] = (!leaving).into(),
            Probe::Readyz => body["ready"] = good.into(),
        }
        (good, body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(health: &Health) -> [bool; 3] {
        [Probe::Livez, Probe::Healthz, Probe::Readyz].map(|probe| health.report(probe, &[]).0)
    }

    #[test]
    fn only_a_change_that_waits_too_long_is_unhealthy() {
        let impatient = Health::new(Duration::ZERO);
        impatient.synced();
        assert_eq!(verdicts(&impatient), [true; 3]);
        impatient.queued(true);
        assert_eq!(verdicts(&impatient), [false; 3]);
        assert_eq!(
            impatient.report(Probe::Livez, &[IpVersion::V4]).1["status"]["IPv4"]["healthy"],
            false
        );
        impatient.synced();
        assert_eq!(verdicts(&impatient), [true; 3]);

        let patient = Health::new(Duration::MAX);
        patient.synced();
        patient.queued(false);
        assert_eq!(verdicts(&patient), [true, false, true]);
    }

    #[test]
    fn before_the_first_sync_it_is_alive_but_neither_ready_nor_updated() {
        let health = Health::new(Duration::MAX);
        let updated = || health.report(Probe::Healthz, &[]).1["lastUpdated"].take();
        assert_eq!(verdicts(&health), [true, true, false]);
        assert_eq!(updated(), NEVER);
        health.synced();
        assert_ne!(updated(), NEVER);
    }
}
