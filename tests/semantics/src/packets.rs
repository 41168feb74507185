//! Holds compiled tables to the meaning of their Services, packet by packet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use nftsvc::explain::{self, Explainer, Reason};
use nftsvc::{Balancing, Compiled, Config, Masquerade, Protocol};
use nftwire::eval::{Fate, Host, Outcome, Packet, Unknown};
use nftwire::{Proto, Reject, Statement, Table};

use crate::generate::Generator;
use crate::meaning::{Meaning, Served, Source, meaning};
use crate::spec::{ConfigSpec, PortSpec, Probe, ServiceSpec};
use crate::{reports, world};

/// The fuzz target: any Services, compiled, treat any packets as they should.
pub fn fuzz(bytes: &[u8]) {
    let mut generator = Generator::new(bytes);
    let (config, services) = (generator.config(), generator.services());
    let compiled = compiled(&config, &services);
    let tables = compiled.tables().to_vec();
    if generator.one_in(8) {
        let backwards: Vec<_> = services.iter().rev().cloned().collect();
        assert!(
            tables == compile(&config, &backwards),
            "the order matters: {services:#?}"
        );
    }
    let damage = Explainer::new(&Config::new(), &tables).problems().next();
    assert_eq!(damage, None, "{config:?}");
    let mut judge = Judge::new(&config, &services, tables);
    for _ in 0..48 {
        let probe = generator.probe(&services);
        judge.check(&probe, |outcomes| generator.below(outcomes.len()));
        if let Meaning::Served(served) = meaning(&config, &services, &probe) {
            reports::check_route(compiled.routes(), &probe, &served);
        }
        if generator.is_spent() {
            break;
        }
    }
}

pub fn compile(config: &ConfigSpec, services: &[ServiceSpec]) -> Vec<Table> {
    compiled(config, services).tables().to_vec()
}

fn compiled(config: &ConfigSpec, services: &[ServiceSpec]) -> Compiled {
    nftsvc::compile(&config.build(), services).expect("valid settings")
}

pub fn interpret(tables: &[Table], probe: &Probe) -> Vec<Outcome> {
    try_interpret(tables, probe).unwrap_or_else(|unknown| panic!("{probe:?}: {unknown}"))
}

fn try_interpret(tables: &[Table], probe: &Probe) -> Result<Vec<Outcome>, Unknown> {
    let protocol = match probe.protocol {
        Protocol::Tcp => Proto::TCP,
        Protocol::Udp => Proto::UDP,
        Protocol::Sctp => Proto::SCTP,
        _ => Proto::ICMP,
    };
    let packet = Packet::new(protocol, probe.source, probe.destination).link_header([2; 12]);
    let packet = probe
        .interface
        .into_iter()
        .fold(packet, Packet::arriving_on);
    let everywhere = world::VERSIONS.map(|version| world::network(version, ([0; 4], 0)));
    let host = world::bound_addresses().fold(Host::new(), Host::address);
    let host = everywhere
        .into_iter()
        .fold(host, |host, all| host.route(all, world::WAY_OUT));
    host.run(tables, &packet)
}

/// Empties the sets of departed endpoints, as time does.
pub(crate) fn expire_departed(tables: &mut [Table]) {
    for table in tables {
        let names = table.sets().map(|set| set.name().to_owned());
        for name in Vec::from_iter(names.filter(|it| it.ends_with("departed"))) {
            table.set_mut(&name).into_iter().for_each(|set| set.clear());
        }
    }
}

/// Checks a series of packets, of which the earlier ones leave their affinity behind.
pub struct Judge<'a> {
    config: &'a ConfigSpec,
    services: &'a [ServiceSpec],
    tables: Vec<Table>,
    /// The endpoints that a port of a Service has given to a client.
    given: BTreeMap<((String, usize), IpAddr), BTreeSet<SocketAddr>>,
}

impl<'a> Judge<'a> {
    pub fn new(config: &'a ConfigSpec, services: &'a [ServiceSpec], tables: Vec<Table>) -> Self {
        Self {
            config,
            services,
            tables,
            given: BTreeMap::new(),
        }
    }

    /// The interpreter knows no ping, and does not route between loopback and other hosts.
    pub fn can_follow(&self, probe: &Probe) -> bool {
        let is_loopback = probe.destination.ip().is_loopback();
        probe.protocol != Protocol::Any
            && !(is_loopback && try_interpret(&self.tables, probe).is_err())
    }

    /// A frontend that has just gone may have hidden another with the same endpoint. A packet that this
    /// one serves looks like one that straddled the commit, so it must wait for `departed` to expire.
    pub fn outwait_departed(&mut self, probe: &Probe) {
        let is_held_back = |outcome: &Outcome| {
            let mut chains = outcome.trace().map(|step| step.chain());
            let served = chains.find_map(|it| it.strip_suffix("serve"));
            let dropped = chains
                .next_back()
                .and_then(|it| it.strip_suffix("departed"));
            dropped.is_some_and(|it| Some(it.trim_end_matches("outside-")) != served)
        };
        let outcomes = try_interpret(&self.tables, probe).unwrap_or_default();
        if outcomes.iter().any(is_held_back) {
            expire_departed(&mut self.tables);
        }
    }

    /// `choose` says which of the outcomes came true.
    pub fn check(&mut self, probe: &Probe, choose: impl FnOnce(&[Outcome]) -> usize) {
        if !self.can_follow(probe) {
            return;
        }
        let expected = meaning(self.config, self.services, probe);
        let outcomes = interpret(&self.tables, probe);
        if let Err(fault) = self.compare(probe, &expected, &outcomes) {
            let fails = |services: &[ServiceSpec]| {
                let judge = Judge::new(self.config, services, compile(self.config, services));
                let expected = meaning(self.config, services, probe);
                judge.compare(probe, &expected, &interpret(&judge.tables, probe)) == Err(fault)
            };
            let (config, least) = (self.config, shrink(self.services.to_vec(), fails));
            let found: Vec<_> = outcomes.iter().take(12).map(describe).collect();
            let found = found.join("\n");
            panic!(
                "{fault}\n{probe:?}\nexpected {expected:?}\nfound {found}\n{config:?}\nshrunk to {least:?}"
            );
        }
        self.check_explanation(probe, &expected, &outcomes);
        let outcome = &outcomes[choose(&outcomes)];
        outcome.apply(&mut self.tables);
        if remembered_for(outcome).is_none() {
            return;
        }
        let expected = match expected {
            // A cluster IP with the source ranges of a frontend that lost to it drops after choosing.
            Meaning::Dropped => {
                let mut open = self.services.to_vec();
                let ports = open.iter_mut().flat_map(|it| &mut it.ports);
                (ports.flat_map(|it| &mut it.frontends)).for_each(|it| it.sources = None);
                meaning(self.config, &open, probe)
            }
            other => other,
        };
        if let Meaning::Served(served) = expected {
            let given = self
                .given
                .entry((served.owner.clone(), probe.source.ip()))
                .or_default();
            given.insert(served.endpoints[&outcome.destination()].endpoint);
        }
    }

    /// `outcomes` have been found right.
    fn check_explanation(&self, probe: &Probe, expected: &Meaning, outcomes: &[Outcome]) {
        use explain::Fate::{Dropped, Endpoint, Refused, Untouched};
        let packet = explain::Packet::new(probe.protocol, probe.source.ip(), probe.destination);
        let packet = probe
            .interface
            .into_iter()
            .fold(packet, explain::Packet::arriving_on);
        let explainer =
            Explainer::new(&Config::new(), &self.tables).local_addresses(world::bound_addresses());
        let found = explainer
            .explain(&packet.source_port(probe.source.port()))
            .expect("an explanation");
        let agrees = |it: &explain::Outcome| match (expected, it.fate()) {
            (Meaning::Refused, Refused(why)) | (Meaning::Dropped, Dropped(why)) => {
                why != Reason::OtherRule
            }
            (Meaning::Untouched, Untouched) => found.service().is_none(),
            (Meaning::Served(served), Endpoint(to)) => {
                // The kernel keeps only the beginning of a long id.
                let owner = found.service().and_then(|id| id.split('~').next());
                let same = |way: &Outcome| {
                    let is_translated = way.source() != Some(probe.source.ip());
                    (way.destination(), is_translated) == (to, it.is_masqueraded())
                };
                owner.is_some_and(|id| served.owner.0.starts_with(id)) && outcomes.iter().any(same)
            }
            _ => false,
        };
        assert!(
            found.outcomes().iter().all(agrees),
            "{probe:?}: expected {expected:?}, explained {found:#}"
        );
    }

    fn compare(
        &self,
        probe: &Probe,
        expected: &Meaning,
        outcomes: &[Outcome],
    ) -> Result<(), &'static str> {
        let all = |test: &dyn Fn(&Outcome) -> bool| outcomes.iter().all(test);
        let ends = |fate| all(&|it| it.fate() == fate);
        let arrives = |it: &Outcome| matches!(it.fate(), Fate::Delivered | Fate::Sent);
        let unchanged =
            |it: &Outcome| it.destination() == probe.destination && it.source().is_some();
        if self.config.count_connections {
            let is_right = |it: &Outcome| reports::is_counted_as(&self.tables, it, expected);
            require(all(&is_right), "wrongly counted")?;
        }
        let served = match expected {
            Meaning::Refused => {
                let answer = match probe.protocol {
                    Protocol::Tcp => Reject::TcpReset,
                    _ => Reject::PortUnreachable,
                };
                return require(ends(Fate::Rejected(answer)), "not refused");
            }
            Meaning::Dropped => return require(ends(Fate::Dropped), "not dropped"),
            Meaning::Untouched => {
                return require(
                    all(&|it| arrives(it) && unchanged(it) && it.mark() == 0),
                    "touched",
                );
            }
            Meaning::Served(served) => served,
        };
        require(all(&arrives), "not served")?;
        let full = served.affinity.is_some() && self.is_affinity_full(probe);
        let mut odds = BTreeMap::<_, f64>::new();
        for outcome in outcomes {
            let share = served
                .endpoints
                .get(&outcome.destination())
                .ok_or("a wrong endpoint")?;
            let has_source = match share.source {
                Source::Address(ip) => outcome.source() == Some(ip),
                Source::Node => outcome.source().is_none(),
                Source::Either => outcome.source().is_none_or(|it| it == probe.source.ip()),
            };
            require(has_source, "wrong masquerading")?;
            let may_be_marked =
                outcome.fate() == Fate::Delivered && self.config.masquerade != Masquerade::Sets;
            require(may_be_marked || outcome.mark() == 0, "a mark is left")?;
            require(
                remembered_for(outcome) == served.affinity
                    || full && remembered_for(outcome).is_none(),
                "a wrong affinity timeout",
            )?;
            *odds.entry(share.endpoint).or_default() += outcome.odds();
        }

        let mut given = self
            .given
            .get(&(served.owner.clone(), probe.source.ip()))
            .cloned()
            .unwrap_or_default();
        given.retain(|endpoint| served.endpoints.values().any(|it| it.endpoint == *endpoint));
        // A port has no affinity at a frontend that shifts its range.
        if !given.is_empty() && served.affinity.is_some() {
            require(
                odds.len() == 1 && odds.keys().all(|it| given.contains(it)),
                "affinity is lost",
            )
        } else if served.affinity.is_none() && served.balancing != Balancing::Random {
            require(odds.len() == 1, "a hash leaves a choice")?;
            self.compare_hashes(probe, served, outcomes[0].destination())
        } else {
            let weights = || served.endpoints.values().map(|it| u32::from(it.weight));
            let total: u32 = weights().sum();
            let is_whole = |unit: &u32| weights().all(|it| it % unit == 0);
            let unit = (1..=weights().min().unwrap_or(1))
                .rfind(is_whole)
                .unwrap_or(1);
            // Beyond so many slots the weights are rounded, and the least of them gets a whole one.
            let slot = match total / unit > 1 << 16 {
                true => f64::from(total >> 16) + 1.0,
                false => 0.0,
            };
            let slack = if slot > 0.0 || weights().all(|it| it / unit > 64) {
                0.02
            } else if total / unit > 8 && (served.affinity.is_none() || full) {
                // Beyond a ladder's 8 slots, up to 0.1% of the flows may go to the lower half.
                1e-3
            } else {
                1e-9
            };
            let is_fair = served.endpoints.values().all(|it| {
                let odds = odds.get(&it.endpoint).unwrap_or(&0.0);
                (odds * f64::from(total) / f64::from(it.weight) - 1.0).abs()
                    < slack + slot / f64::from(it.weight)
            });
            require(is_fair, "uneven odds")
        }
    }

    fn is_affinity_full(&self, probe: &Probe) -> bool {
        let ours = self
            .given
            .iter()
            .filter(|((_, client), _)| client.is_ipv4() == probe.source.is_ipv4());
        ours.map(|(_, endpoints)| endpoints.len()).sum::<usize>()
            >= self.config.affinity_capacity as usize
    }

    /// The choice stays when another endpoint goes, and by source also from another port.
    fn compare_hashes(
        &self,
        probe: &Probe,
        served: &Served,
        chosen: SocketAddr,
    ) -> Result<(), &'static str> {
        if probe.destination.ip().is_loopback() {
            // Another choice may be one that the interpreter cannot follow.
            return Ok(());
        }
        let choice = |tables: &[Table], probe| interpret(tables, &probe)[0].destination();
        let from_port = |port| {
            choice(
                &self.tables,
                Probe {
                    source: (probe.source.ip(), port).into(),
                    ..*probe
                },
            )
        };
        let follows_port = (1..64).any(|port| from_port(port) != chosen);
        let is_plain = |it: &Served| it.endpoints.values().all(|it| it.weight == 1);
        let is_by_flow = served.balancing == Balancing::FlowHash && served.endpoints.len() > 1;
        // Otherwise one endpoint may have nearly all buckets.
        let is_spread = is_plain(served) && served.hash_buckets >= 64;
        require(
            follows_port == is_by_flow || is_by_flow && !is_spread,
            "a hash takes the wrong fields",
        )?;

        let others = served.endpoints.iter().filter(|it| *it.0 != chosen);
        let other = others
            .map(|it| &it.1.endpoint)
            .next()
            .filter(|_| is_plain(served));
        // It takes a compile, so only some packets do it.
        let Some(other) = other.filter(|_| probe.source.port().is_multiple_of(8)) else {
            return Ok(());
        };
        let mut services = self.services.to_vec();
        let owner = services
            .iter_mut()
            .find(|service| service.id == served.owner.0)
            .ok_or("no owner")?;
        owner.ports[served.owner.1]
            .endpoints
            .retain(|endpoint| endpoint.address != *other);
        // Hints may come into force as it goes, and so may the affinity of a range that it shifted.
        let narrower = matches!(meaning(self.config, &services, probe),
            Meaning::Served(after) if after.endpoints.contains_key(&chosen) && after.affinity.is_none()
                && after.endpoints.keys().all(|it| served.endpoints.contains_key(it)));
        require(
            !narrower || choice(&compile(self.config, &services), *probe) == chosen,
            "a hash is not consistent",
        )
    }
}

fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(fault)
}

fn remembered_for(outcome: &Outcome) -> Option<std::time::Duration> {
    let mut statements = outcome
        .trace()
        .flat_map(|step| step.rule())
        .flat_map(|rule| rule.statements());
    statements.find_map(|statement| match statement {
        Statement::Update(update) if update.key.parts().len() == 2 => update.timeout,
        _ => None,
    })
}

pub fn describe(outcome: &Outcome) -> String {
    let chains: Vec<_> = outcome.trace().map(|step| step.chain()).collect();
    let (odds, fate, from, to) = (
        outcome.odds(),
        outcome.fate(),
        outcome.source(),
        outcome.destination(),
    );
    format!(
        "{odds} {fate:?} from {from:?} to {to}, mark {}, by {chains:?}",
        outcome.mark()
    )
}

/// Takes away whatever a fault can do without.
fn shrink(
    mut services: Vec<ServiceSpec>,
    fails: impl Fn(&[ServiceSpec]) -> bool,
) -> Vec<ServiceSpec> {
    fn cut<T>(list: &mut Vec<T>, place: &mut usize) -> bool {
        let here = *place < list.len();
        if here {
            drop(list.remove(*place))
        } else {
            *place -= list.len()
        }
        here
    }
    let mut tried = 0;
    loop {
        let (mut smaller, place) = (services.clone(), &mut tried.clone());
        let in_port = |it: &mut PortSpec, place: &mut _| {
            cut(&mut it.frontends, place) || cut(&mut it.endpoints, place)
        };
        let in_service = |it: &mut ServiceSpec, place: &mut _| {
            cut(&mut it.ports, place) || it.ports.iter_mut().any(|it| in_port(it, place))
        };
        if !(cut(&mut smaller, place) || smaller.iter_mut().any(|it| in_service(it, place))) {
            return services;
        }
        if fails(&smaller) {
            services = smaller
        } else {
            tried += 1
        }
    }
}
