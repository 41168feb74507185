//! Any history of calls, restarts, failures and hand edits ends as one compile of its last state.

mod affinity;
mod checks;
mod clients;
mod edits;
mod endpoints;
mod leaks;

use std::collections::{BTreeMap, BTreeSet};

use nftsvc::{Dataplane, ErrorKind, Frontend, Port, Report, Route, Service};
use nftwire::memory::Ruleset;
use nftwire::{Connection, Table};

use self::affinity::Ledger;
use self::checks::views;
use self::clients::Clients;
use crate::generate::{CROWD, Generator};
use crate::meaning::is_valid;
use crate::packets::expire_departed;
use crate::spec::{ConfigSpec, ServiceSpec};

/// The fuzz target.
pub fn fuzz(bytes: &[u8]) {
    let memory = Ruleset::new();
    run(Connection::in_memory(&memory), Some(memory), bytes);
}

/// Plays a history on an empty ruleset. One in `memory` can also be made to fail.
pub fn run(kernel: Connection, memory: Option<Ruleset>, bytes: &[u8]) {
    let mut generator = Generator::new(bytes);
    let config = generator.config();
    let self_repair = !generator.one_in(4);
    let mut history = History {
        dataplane: open(&kernel, &config, self_repair),
        kernel,
        memory,
        config,
        self_repair,
        wishes: BTreeMap::new(),
        pruned: false,
        feed: BTreeMap::new(),
        adopted: BTreeSet::new(),
        ledger: Ledger::default(),
        clients: Clients::default(),
        log: Vec::new(),
    };
    for _ in 0..40 {
        history.step(&mut generator);
        if generator.is_spent() {
            break;
        }
    }
    history.wishes.retain(|_, service| is_valid(service));
    history.replace_all();
    history.commit(&mut generator);
    history.check_rest();
}

struct History {
    kernel: Connection,
    memory: Option<Ruleset>,
    dataplane: Dataplane,
    config: ConfigSpec,
    self_repair: bool,
    /// The Services that this dataplane was given, by the id that routes show.
    wishes: BTreeMap<String, ServiceSpec>,
    /// Whether it was told that there are no others.
    pruned: bool,
    /// The routes of each Service, by the change feed alone.
    feed: BTreeMap<String, Vec<Route>>,
    /// The Services whose routes in the feed were read from the kernel.
    adopted: BTreeSet<String>,
    ledger: Ledger,
    clients: Clients,
    log: Vec<String>,
}

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the history:\n{}\n{:?}", self.log.join("\n"), self.config);
        }
    }
}

fn open(kernel: &Connection, config: &ConfigSpec, self_repair: bool) -> Dataplane {
    let options = Dataplane::options().connection(kernel.sibling().expect("a connection"));
    options
        .self_repair(self_repair)
        .open(config.build())
        .expect("our own tables")
}

fn is_large(tables: &[Table]) -> bool {
    let sets = tables.iter().flat_map(Table::sets);
    sets.map(|set| set.len()).sum::<usize>() > 2000
}

/// The id as routes show it.
fn shown(id: &str) -> String {
    if id.len() < 64 {
        return id.into();
    }
    let service = Service::new(id).port(Port::tcp(1).frontend(Frontend::node_port(1)));
    let compiled = nftsvc::compile(&nftsvc::Config::new(), [service]).expect("valid settings");
    compiled.routes()[0].service().into()
}

impl History {
    fn step(&mut self, generator: &mut Generator<'_>) {
        let ids: Vec<_> = self
            .wishes
            .keys()
            .filter(|id| *id != CROWD)
            .cloned()
            .collect();
        let some = ids
            .get(generator.below(ids.len()))
            .map(|id| self.wishes[id].clone());
        match (generator.below(32), some) {
            (4..=10, Some(mut service)) => {
                generator.tweak(&mut service);
                self.upsert(service);
            }
            (11 | 12, Some(service)) => self.set_endpoints(service, generator),
            (13 | 14, _) => self.remove(&generator.id()),
            (15, _) => {
                self.wishes.retain(|_, _| !generator.one_in(4));
                self.wishes.extend(
                    generator
                        .services()
                        .into_iter()
                        .map(|it| (shown(&it.id), it)),
                );
                self.replace_all();
            }
            (16 | 17, _) => {
                generator.tweak_config(&mut self.config);
                self.log.push(format!("set_config {:?}", self.config));
                self.dataplane
                    .set_config(self.config.build())
                    .expect("valid settings");
            }
            (18 | 19, _) => self.reopen(generator),
            (20, _) => {
                self.log.push("check".into());
                let before = self.tables();
                drop(self.dataplane.check().expect("a valid transaction"));
                assert!(before == self.tables(), "a dry run wrote");
            }
            (21, _) => self.disturb(generator),
            (26, _) => self.fail(generator),
            (27, _) if generator.one_in(4) => self.upsert(generator.crowd()),
            (22..=24, _) => return self.edit(generator),
            (28, Some(service)) => self.roll_out(service, generator),
            (29 | 30, Some(service)) => self.edit_endpoints(service, generator),
            (25, _) => self.check_rest_after_commit(generator),
            _ => self.upsert(generator.service()),
        }
        if !generator.one_in(3) {
            self.commit(generator);
        }
    }

    fn upsert(&mut self, service: ServiceSpec) {
        self.log.push(format!("upsert {service:?}"));
        self.dataplane.upsert(&service);
        self.wishes.insert(shown(&service.id), service);
    }

    fn remove(&mut self, id: &str) {
        self.log.push(format!("remove {id:?}"));
        self.dataplane.remove(id);
        // To the checks, it is now a Service that has no ports.
        self.wishes.insert(shown(id), ServiceSpec::removed(id));
    }

    fn replace_all(&mut self) {
        self.log
            .push(format!("replace_all {:?}", self.wishes.values()));
        self.dataplane.replace_all(self.wishes.values());
        self.pruned = true;
    }

    /// As after a crash: what was pending is lost.
    fn reopen(&mut self, generator: &mut Generator<'_>) {
        self.log.push("reopen".into());
        let before = self.tables();
        self.dataplane = open(&self.kernel, &self.config, self.self_repair);
        assert!(before == self.tables(), "opening wrote");
        assert_eq!(
            views(self.dataplane.routes()),
            views(self.feed.values().flatten()),
            "adoption"
        );
        self.pruned = false;
        match generator.one_in(2) {
            true => self.wishes.clear(),
            false => self.replace_all(),
        }
    }

    /// Another writer gets in before each try of a commit, so many times that it may give up.
    fn disturb(&mut self, generator: &mut Generator<'_>) {
        let mut times = generator.pick(&[1, 2, usize::MAX]);
        self.log.push(format!("commit, disturbed {times} times"));
        let (before, kernel) = (self.tables(), &mut self.kernel);
        let result = self.dataplane.commit_with(|_| {
            if times > 0 && !before.is_empty() {
                times -= 1;
                edits::touch(kernel, &before[0]);
            }
        });
        match result {
            Ok(report) => self.check_commit(&report, generator),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::CompetingWriter, "{error}");
                assert!(before == self.tables(), "a failed commit wrote");
            }
        }
    }

    /// The kernel refuses some commits, for causes that are worth another try and others.
    fn fail(&mut self, generator: &mut Generator<'_>) {
        use nftwire::ErrorKind::{Busy, Conflict, NotFound, PermissionDenied};
        let Some(memory) = self.memory.clone() else {
            return self.disturb(generator);
        };
        let causes = generator.list(&[1, 2, 3], |it| {
            it.pick(&[PermissionDenied, Conflict, NotFound, Busy])
        });
        self.log.push(format!("commit, refused with {causes:?}"));
        let before = self.tables();
        causes
            .iter()
            .for_each(|&cause| memory.fail_next_commit(cause));
        let result = self.dataplane.commit();
        // Uses up the failures that are left.
        let mut harmless = nftwire::Transaction::new();
        harmless.destroy_table(nftwire::Family::Arp, "other");
        while self.kernel.commit(&harmless).is_err() {}
        match result {
            Ok(report) => self.check_commit(&report, generator),
            Err(_) => assert!(before == self.tables(), "a failed commit wrote"),
        }
    }

    fn edit(&mut self, generator: &mut Generator<'_>) {
        self.commit(generator);
        let (before, routes) = (self.tables(), views(self.feed.values().flatten()));
        let whole = self.kept().is_empty();
        for _ in 0..generator.pick(&[1, 1, 2, 4]) {
            self.log.push(edits::by_hand(&mut self.kernel, generator));
        }
        let damaged = before != self.tables();
        let report = match generator.below(4) {
            3 => self.dataplane.audit().map(Some),
            2 => self.dataplane.commit().map(Some),
            _ => self.dataplane.repair(),
        };
        let mut report = report.expect("a repair");
        // Looks are paced by the clock, and a few in a row at a large table use up their credit.
        if damaged && is_large(&before) && !report.as_ref().is_some_and(Report::repaired) {
            std::thread::sleep(std::time::Duration::from_secs(3));
            report = self.dataplane.repair().expect("a repair").or(report);
        }
        assert!(report.is_some() || !damaged, "the edit went unnoticed");
        // The feed goes on from what the kernel had, which the edit has changed behind its back.
        for change in report.iter().flat_map(Report::changes) {
            self.feed
                .insert(change.service().into(), change.after().into());
        }
        if whole {
            let strangers = |route: &&Route| self.wishes.get(route.service()).is_some_and(is_valid);
            assert_eq!(
                views(self.dataplane.routes().filter(strangers)),
                routes,
                "the repair"
            );
        } else {
            (self.ledger, self.clients) = Default::default();
        }
        self.restart_feed();
        self.check_state(generator);
    }

    fn commit(&mut self, generator: &mut Generator<'_>) {
        self.log.push("commit".into());
        let report = self.dataplane.commit().expect("a commit");
        self.check_commit(&report, generator);
    }

    fn tables(&mut self) -> Vec<Table> {
        let mut tables = self.kernel.ruleset().expect("the ruleset");
        tables.sort_by_key(Table::family);
        // No rule reads these, and they tell of the past.
        let records = tables
            .iter_mut()
            .flat_map(|it| it.set_mut("former-endpoints"));
        records.for_each(|set| set.clear());
        // On a real clock, these may expire between any two looks.
        if self.memory.is_none() {
            expire_departed(&mut tables);
        }
        tables
    }
}
