//! Whether the daemon keeps up, and whether the node should get traffic.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use nftsvc::IpVersion;
use nftsvc::driver::Handle;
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
    driver: Handle,
    patience: Duration,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    leaving: bool,
    /// We have gone on without a Node that the rules need, and a rollout must not follow us.
    lacks_node: bool,
    is_ready: bool,
}

impl Health {
    pub fn new(driver: Handle, sync_period: Duration) -> Self {
        Self {
            driver,
            patience: sync_period.saturating_mul(2),
            state: Mutex::default(),
        }
    }

    pub fn set_eligible(&self, node_eligible: bool) {
        lock(&self.state).leaving = !node_eligible;
    }

    pub fn go_on_without_node(&self) {
        lock(&self.state).lacks_node = true;
    }

    /// Notes a commit, and says whether it is the one that makes us ready.
    pub fn becomes_ready(&self, has_node: bool) -> bool {
        let mut state = lock(&self.state);
        (has_node || !state.lacks_node) && !std::mem::replace(&mut state.is_ready, true)
    }

    /// Whether no change has waited for too long.
    pub fn is_live(&self) -> bool {
        (self.driver.health().waiting()).is_none_or(|waiting| waiting < self.patience)
    }

    /// The verdict and the body.
    pub fn report(&self, probe: Probe, versions: &[IpVersion]) -> (bool, Value) {
        let live = self.is_live();
        let State {
            leaving, is_ready, ..
        } = *lock(&self.state);
        let synced = self.driver.health().last_commit();
        let synced = synced.and_then(|time| Timestamp::try_from(time).ok());
        let good = match probe {
            Probe::Livez => live,
            Probe::Healthz => live && !leaving,
            Probe::Readyz => live && is_ready,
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
    use nftsvc::driver::Driver;
    use nftsvc::nftwire::{Connection, memory::Ruleset};
    use nftsvc::{Config, Dataplane};

    use super::*;

    fn start(sync_period: Duration) -> (Driver, Health) {
        let options = Dataplane::options().connection(Connection::in_memory(&Ruleset::new()));
        let driver = Driver::new(options.open(Config::new()).unwrap()).unwrap();
        let health = Health::new(driver.handle(), sync_period);
        (driver, health)
    }

    fn sync(driver: &mut Driver, health: &Health) {
        driver.ask_for_commit();
        assert!(driver.turn(&mut ()).unwrap().is_continue());
        health.becomes_ready(true);
    }

    fn verdicts(health: &Health) -> [bool; 3] {
        [Probe::Livez, Probe::Healthz, Probe::Readyz].map(|probe| health.report(probe, &[]).0)
    }

    #[test]
    fn only_a_change_that_waits_too_long_is_unhealthy() {
        let (mut driver, impatient) = start(Duration::ZERO);
        sync(&mut driver, &impatient);
        assert_eq!(verdicts(&impatient), [true; 3]);
        driver.ask_for_commit();
        assert_eq!(verdicts(&impatient), [false; 3]);
        assert_eq!(
            impatient.report(Probe::Livez, &[IpVersion::V4]).1["status"]["IPv4"]["healthy"],
            false
        );
        sync(&mut driver, &impatient);
        assert_eq!(verdicts(&impatient), [true; 3]);

        let (mut driver, patient) = start(Duration::MAX);
        sync(&mut driver, &patient);
        driver.ask_for_commit();
        patient.set_eligible(false);
        assert_eq!(verdicts(&patient), [true, false, true]);
    }

    #[test]
    fn before_the_first_sync_it_is_alive_but_neither_ready_nor_updated() {
        let (mut driver, health) = start(Duration::MAX);
        let updated = || health.report(Probe::Healthz, &[]).1["lastUpdated"].take();
        assert_eq!(verdicts(&health), [true, true, false]);
        assert_eq!(updated(), NEVER);
        sync(&mut driver, &health);
        assert_ne!(updated(), NEVER);
    }
}
