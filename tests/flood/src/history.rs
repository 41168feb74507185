//! Random changes. The same seed gives the same history in every process.

use fastrand::Rng;

use crate::cluster::{BALANCERS, RANGES, SERVICES, Spec, State, Translation};

/// Endpoints have host numbers from 1 to this.
pub const HOSTS: u8 = 40;

/// What a change does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One endpoint takes the place of another.
    Replace,
    /// An endpoint comes or goes.
    Step,
    /// A new number of endpoints, on the other side of 8.
    Scale,
    /// A Service comes or goes.
    Presence,
    /// A Service claims another Service's load-balancer address.
    HandOver,
    /// The external traffic policy flips.
    ExternalPolicy,
    /// The internal traffic policy flips.
    InternalPolicy,
    /// Source ranges come, change or go.
    Ranges,
    /// Affinity is turned on or off.
    Affinity,
    /// Weights are turned on or off.
    Weights,
    /// The source translation changes.
    Translation,
    /// A host port comes or goes.
    HostPort,
    /// A range of ports comes or goes.
    PortRange,
    /// Everything about a Service changes at once.
    Rewrite,
    /// The idle Services come or go, so the sized sets are replaced.
    Resize,
}

/// How often each kind occurs in a hundred changes.
const SHARES: [(Kind, usize); 15] = [
    (Kind::Replace, 14),
    (Kind::Step, 11),
    (Kind::Scale, 8),
    (Kind::Presence, 11),
    (Kind::HandOver, 9),
    (Kind::ExternalPolicy, 9),
    (Kind::InternalPolicy, 4),
    (Kind::Ranges, 8),
    (Kind::Affinity, 5),
    (Kind::Weights, 4),
    (Kind::Translation, 4),
    (Kind::HostPort, 3),
    (Kind::PortRange, 3),
    (Kind::Rewrite, 5),
    (Kind::Resize, 2),
];

/// A first state, and the changes to it.
pub struct History {
    /// One more than there are changes.
    pub states: Vec<State>,
    /// What leads from each state to the next, and to which Service.
    pub changes: Vec<(Kind, u8)>,
}

impl History {
    /// Every hundred changes in a row have every kind.
    pub fn random(seed: u64, length: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut state = (0..SERVICES).fold(State::default(), |state, number| {
            state.with(number, spec(rng))
        });
        let mut deck: Vec<_> = SHARES
            .iter()
            .flat_map(|&(kind, share)| vec![kind; share])
            .collect();
        let (mut states, mut changes) = (vec![state.clone()], Vec::new());
        for index in (0..deck.len()).cycle().take(length) {
            if index == 0 {
                rng.shuffle(&mut deck);
            }
            let present: Vec<_> = (0..SERVICES)
                .filter(|&number| state.get(number).is_some())
                .collect();
            let absent = (0..SERVICES).filter(|number| !present.contains(number));
            let absent: Vec<_> = absent.collect();
            let arrives = deck[index] == Kind::Presence && rng.usize(..8) < absent.len();
            let number = rng
                .choice(if arrives { absent } else { present })
                .expect("a Service");
            state = change(rng, &state, deck[index], number);
            states.push(state.clone());
            changes.push((deck[index], number));
        }
        Self { states, changes }
    }
}

fn change(rng: &mut Rng, state: &State, kind: Kind, number: u8) -> State {
    let Some(mut new) = state.get(number).cloned() else {
        return state.with(number, spec(rng));
    };
    let count = new.endpoints.len();
    match kind {
        Kind::Replace => {
            scale(rng, &mut new.endpoints, count + 1);
            if count > 0 {
                new.endpoints.remove(rng.usize(..count));
            }
        }
        Kind::Step => {
            let grows = count == 0 || (count < 20 && rng.bool());
            scale(
                rng,
                &mut new.endpoints,
                if grows { count + 1 } else { count - 1 },
            );
        }
        Kind::Scale => {
            let count = rng.usize(if count > 8 { 0..5 } else { 9..21 });
            scale(rng, &mut new.endpoints, count);
        }
        Kind::Presence => return state.with(number, None),
        Kind::HandOver => {
            let claimed = state.services.iter().flatten().map(|other| other.balancer);
            let others: Vec<_> = claimed
                .filter(|&balancer| balancer != new.balancer)
                .collect();
            new.balancer = rng.choice(others).unwrap_or_default();
        }
        Kind::ExternalPolicy => new.external_local ^= true,
        Kind::InternalPolicy => new.internal_local ^= true,
        Kind::Ranges => {
            while state.get(number) == Some(&new) {
                new.ranges = ranges(rng);
            }
        }
        Kind::Affinity => new.affinity ^= true,
        Kind::Weights => new.weighted ^= true,
        Kind::Translation => {
            while state.get(number) == Some(&new) {
                new.translation = translation(rng);
            }
        }
        Kind::HostPort => new.host_port ^= true,
        Kind::PortRange => new.port_range ^= true,
        Kind::Rewrite => new = spec(rng),
        Kind::Resize => {
            let mut state = state.clone();
            state.ballast[rng.usize(..2)] ^= true;
            return state;
        }
    }
    state.with(number, new)
}

fn spec(rng: &mut Rng) -> Spec {
    let mut endpoints = Vec::new();
    let count = rng.usize(..10);
    scale(rng, &mut endpoints, count);
    Spec {
        endpoints,
        balancer: rng.u8(..BALANCERS),
        internal_local: rng.u8(..4) == 0,
        external_local: rng.bool(),
        ranges: ranges(rng),
        affinity: rng.u8(..4) == 0,
        weighted: rng.u8(..4) == 0,
        translation: translation(rng),
        host_port: rng.bool(),
        port_range: rng.bool(),
    }
}

fn translation(rng: &mut Rng) -> Translation {
    match rng.u8(..12) {
        0 => Translation::Keep,
        1 => Translation::Masquerade,
        2 => Translation::From(rng.usize(..RANGES.len())),
        3 => Translation::Address,
        _ => Translation::Automatic,
    }
}

fn ranges(rng: &mut Rng) -> Option<Vec<usize>> {
    (rng.u8(..3) > 0).then(|| (0..RANGES.len()).filter(|_| rng.bool()).collect())
}

fn scale(rng: &mut Rng, endpoints: &mut Vec<u8>, count: usize) {
    while endpoints.len() > count {
        endpoints.swap_remove(rng.usize(..endpoints.len()));
    }
    while endpoints.len() < count {
        let host = rng.u8(1..=HOSTS);
        if !endpoints.contains(&host) {
            endpoints.push(host);
        }
    }
}
