//! Makes connections, most of them to what is being changed, and has each one judged.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fastrand::Rng;
use flood::cluster::{self, RANGE_PORTS, SERVICES, State};
use flood::history::{History, Kind};
use flood::judge::{Affinities, Probe, Target, Verdict};
use testkit::net::{NODE, Network};

use crate::client::Client;
use crate::tally::Tally;
use crate::{Options, Progress};

/// Linux sends a SYN this often.
const MOST_TRIES: usize = 7;

pub fn run(options: &Options, history: &History, network: &Network, progress: &Progress) -> Tally {
    let deadline = Instant::now() + Duration::from_secs(options.time_limit);
    let mut rng = Rng::with_seed(options.seed);
    let mut client = Client::new(network);
    let mut affinities = Affinities::default();
    let mut tally = Tally::default();
    while !progress.finished.load(SeqCst) && Instant::now() < deadline {
        let probe = aim(&mut rng, history, progress);
        let from = client.fresh_source(probe);
        for tries in 1..=MOST_TRIES {
            let (first, mut last) = (progress.committed.load(SeqCst), 0);
            let outcome = client.connect(from, probe, || last = progress.ordered.load(SeqCst));
            let states = &history.states[first..=last];
            let mut verdict = probe.judge(states, outcome);
            let observe =
                |endpoint| affinities.observe(probe, endpoint, &history.states, first..=last);
            let stuck = outcome.endpoint().and_then(observe);
            if stuck == Some(false) && verdict == Verdict::Right {
                verdict = Verdict::Unstuck;
            } else if verdict == Verdict::Retry && tries == MOST_TRIES {
                verdict = Verdict::Lost;
            } else if verdict == Verdict::WronglyMasqueraded && probe.is_in_window(states) {
                verdict = Verdict::InWindow;
            }
            tally.judged(verdict, || {
                let (changes, to) = (&history.changes[first..last], probe.destination());
                format!(
                    "{from} to {to} ({:?}): {outcome:?} in state {first}, during {changes:?}",
                    probe.target
                )
            });
            if verdict != Verdict::Retry {
                tally.ended(outcome);
                tally.bound += usize::from(stuck.is_some());
                tally.overlapping += usize::from(first < last);
                tally.overlapping_own += usize::from(probe.sees_change(states));
                break;
            }
        }
        progress.connections.store(tally.connections, SeqCst);
    }
    tally
}

/// During a change, nine connections in ten go to its Service.
fn aim(rng: &mut Rng, history: &History, progress: &Progress) -> Probe {
    let (first, last) = (
        progress.committed.load(SeqCst),
        progress.ordered.load(SeqCst),
    );
    let number = match history.changes[first..last].first() {
        Some(&(kind, number)) if kind != Kind::Resize && rng.u8(..10) > 0 => number,
        _ => rng.u8(..SERVICES),
    };
    let state = &history.states[if rng.bool() { first } else { last }];
    probe(rng, state, number)
}

fn probe(rng: &mut Rng, state: &State, number: u8) -> Probe {
    let (spec, version) = (state.get(number), rng.usize(..2));
    let target = match (rng.u8(..6), spec) {
        (0, _) => Target::NodePort(number),
        (1 | 2, Some(spec)) => Target::Balancer(spec.balancer, cluster::transport(number)),
        (3, _) => Target::HostPort(number),
        (4, _) => Target::Range(number, RANGE_PORTS[rng.usize(..2)]),
        _ => Target::ClusterIp(number),
    };
    let member = spec.and_then(|spec| rng.choice(&spec.endpoints).copied());
    let client = match (rng.u8(..10), member) {
        (0, _) => NODE[version],
        (1 | 2, Some(host)) if cluster::is_local(host) => {
            cluster::endpoint(version, number, host).ip()
        }
        (1..=3, _) => cluster::pod(version, rng.u8(1..=4)),
        _ => cluster::outsider(version, rng.u8(..4), rng.u8(1..=4)),
    };
    Probe { client, target }
}
