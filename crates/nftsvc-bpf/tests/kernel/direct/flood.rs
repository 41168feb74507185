//! Real connections through rolling updates and restarts. `CONNECTIONS` and `SEED` set its size and course.

use std::sync::atomic::{AtomicBool, Ordering};

use nftsvc::Readiness;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use testkit::cgroup;
use testkit::lan::{self, Connection};

use super::connections::exchange;
use super::rig::*;

const NODES: u8 = 4;

pub fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

struct Flood {
    cluster: Cluster,
    web: Web,
    random: fastrand::Rng,
    held: Vec<Connection>,
    /// How many connections each step opens. Each lasts 8 steps on average.
    batch: u64,
    opened: u64,
    checks: usize,
    restarts: usize,
}

impl Flood {
    fn open(&mut self) -> Connection {
        let (version, client) = (self.random.usize(..2), self.random.u8(2..200));
        self.opened += 1;
        let from = lan::client(client)[version];
        self.cluster.lan.connect(from, web(version)).unwrap()
    }

    /// The nodes hear of the change one after another, and some have just been restarted.
    fn step(&mut self, pod: (u8, u8), state: Option<Readiness>) {
        match state {
            Some(state) => drop(self.web.pods.insert(pod, (state, 1))),
            None => {
                self.web.pods.remove(&pod);
                (self.held).retain(|it| !lan::pod(pod.0, pod.1).contains(&it.endpoint().ip()));
            }
        }
        let mut order = Vec::from_iter(1..=NODES);
        self.random.shuffle(&mut order);
        for (turn, node) in order.into_iter().enumerate() {
            if self.random.u8(..6) == 0 {
                self.cluster.stop(node);
                self.restarts += 1;
            }
            self.cluster.tell(node, &self.web);
            if turn % 2 == 1 {
                exchange(&self.held);
                self.checks += self.held.len();
            }
        }
        self.held.retain(|_| self.random.u8(..8) > 0);
        for _ in 0..self.batch {
            let connection = self.open();
            self.held.push(connection);
        }
    }

    fn replace_a_pod(&mut self, number: u8) {
        let passing = self.web.pods.keys().filter(|it| it.1 > 2);
        let old = self
            .random
            .choice(Vec::from_iter(passing.copied()))
            .unwrap();
        let new = (self.random.u8(1..=NODES), number);
        self.step(new, Some(Readiness::Ready));
        let unfit = [Readiness::Lingering, Readiness::Down][usize::from(number % 2)];
        for state in [Some(Readiness::Draining), Some(unfit), None] {
            self.step(old, state);
        }
    }
}

#[test]
fn a_flood_through_rolling_updates_and_restarts_loses_no_connection_whose_endpoint_stays() {
    cgroup::test(|_| {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .unwrap();
        let (wanted, web) = (setting("CONNECTIONS", 1000), Web::with(&[2, 3, 0, 0]));
        let mut cluster = Cluster::new(NODES, true);
        cluster.options = cluster.options.flows(1 << 20);
        (1..=NODES).for_each(|node| cluster.tell(node, &web));
        let mut flood = Flood {
            cluster,
            web,
            random: fastrand::Rng::with_seed(setting("SEED", 1)),
            held: Vec::new(),
            batch: (wanted / 20).clamp(1, 250),
            opened: 0,
            checks: 0,
            restarts: 0,
        };
        // These are on pods that stay, and talk even while the maps are being written.
        let mut busy = Vec::from_iter((0..60).map(|_| flood.open()));
        busy.retain(|it| lan::pod(it.node, 2).contains(&it.endpoint().ip()));
        assert!(busy.iter().any(|it| it.node == 2));
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        let talker = std::thread::spawn(move || {
            while !IS_OVER.load(Ordering::Relaxed) {
                exchange(&busy);
                std::thread::sleep(std::time::Duration::from_micros(500));
            }
        });
        for number in (10..100).cycle() {
            if !flood.web.pods.keys().any(|it| it.1 == number) {
                flood.replace_a_pod(number);
            }
            if flood.opened >= wanted {
                break;
            }
        }
        IS_OVER.store(true, Ordering::Relaxed);
        talker.join().unwrap();
        let Flood {
            opened,
            checks,
            restarts,
            ..
        } = flood;
        assert!(restarts > 0 && checks as u64 > opened);
        println!("{opened} connections, {checks} exchanges, {restarts} restarts, none lost");
    });
}
