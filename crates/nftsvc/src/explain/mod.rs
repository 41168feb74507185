//! What becomes of a packet, and why, in terms of Services.
//!
//! An [`Explainer`] runs the rules themselves in [`nftwire::eval`], so its answers are about the
//! ruleset and not about what was meant by it. Compiled rules need no kernel and no privileges,
//! which makes this a way to test Services:
//!
//! ```
//! use nftsvc::explain::{Explainer, Fate, Packet, Reason};
//! use nftsvc::{Config, Endpoint, Frontend, Port, Service, Sources};
//!
//! let office = Sources::only(["198.51.100.0/24".parse()?]);
//! let web = Service::new("shop/web").port(
//!     Port::tcp(443)
//!         .frontend(Frontend::load_balancer([192, 0, 2, 1]).sources(office))
//!         .endpoint(Endpoint::remote(([10, 244, 2, 5], 8443))),
//! );
//! let config = Config::new();
//! let explainer = Explainer::new(&config, nftsvc::compile(&config, [web])?.tables());
//!
//! let stranger = explainer.explain(&Packet::tcp([203, 0, 113, 7], ([192, 0, 2, 1], 443)))?;
//! assert_eq!(stranger.service(), Some("shop/web"));
//! assert_eq!(stranger.fate(), Some(Fate::Dropped(Reason::SourceRanges)));
//! println!("{stranger}"); // dropped: 203.0.113.7 is outside the source ranges of shop/web
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The structure of an [`Explanation`] is stable. Its wording and the rules in its traces are not.

mod explanation;
mod packet;
mod words;

use std::net::IpAddr;

use nftwire::eval::{self, Host};
use nftwire::{Connection, Table};

use crate::error::Error;
use crate::layout;
use crate::layout::trace::{self, Clue};
use crate::model::{Balancing, Config, FrontendKind, Problem};

pub use explanation::{Choice, Explanation, Fate, Outcome, Reason};
pub use nftwire::eval::{Step, Unknown};
pub use packet::Packet;

/// Tables and the node that has them, ready for questions.
#[derive(Clone, Debug)]
#[must_use]
pub struct Explainer {
    table_name: String,
    tables: Vec<Table>,
    addresses: Vec<IpAddr>,
}

impl Explainer {
    /// For tables that were [compiled](crate::Compiled::tables), or are in an
    /// [in-memory ruleset](nftwire::memory::Ruleset::tables). Others' tables may be among them, such
    /// as a network policy's.
    ///
    /// `config` says which tables are ours, and gives the [node's addresses](crate::Node::address).
    pub fn new<'a>(config: &Config, tables: impl IntoIterator<Item = &'a Table>) -> Self {
        Self {
            table_name: config.table_name.clone(),
            tables: tables.into_iter().cloned().collect(),
            addresses: config.node.addresses.clone(),
        }
    }

    /// For our tables as they are in the kernel now, with the clients that they remember and the
    /// addresses that the namespace has. Other tables are not read. It blocks, and needs
    /// `CAP_NET_ADMIN`.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::open`](crate::Dataplane::open).
    pub fn read(connection: &mut Connection, config: &Config) -> Result<Self, Error> {
        let mut explainer = Self::new(config, []).local_addresses(connection.local_addresses()?);
        explainer.tables = crate::dataplane::read_tables(connection, config)?;
        Ok(explainer)
    }

    /// Adds addresses that the node has. Loopback's are always among them.
    pub fn local_addresses(mut self, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        self.addresses.extend(addresses);
        self
    }

    /// The tables that packets are run through.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// Those of our tables that have [lost rules](crate::ProblemKind::DamagedTable). Packets then
    /// pass Services by that the tables still list.
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let ours = self.tables.iter().filter(|it| it.name() == self.table_name);
        ours.filter_map(layout::damage)
    }

    /// Follows the first packet of a new connection. Nothing is changed or remembered.
    ///
    /// # Errors
    ///
    /// It fails for a packet that cannot exist, and at a rule of somebody else's that depends on
    /// more than the packet, such as a rate limit.
    pub fn explain(&self, packet: &Packet) -> Result<Explanation, Unknown> {
        let explanation = self.run(&self.tables, packet)?;
        if explanation.choice != Some(Choice::FlowHash) || packet.source_port.is_some() {
            return Ok(explanation);
        }
        let mut tables = self.tables.clone();
        for table in tables.iter_mut().filter(|it| self.is_ours(it, packet)) {
            trace::forget_source_port(table, packet.destination.version());
        }
        self.run(&tables, packet)
    }

    fn is_ours(&self, table: &Table, packet: &Packet) -> bool {
        (table.name(), table.family()) == (&self.table_name, packet.destination.version().family())
    }

    fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains(&address)
    }

    fn run(&self, tables: &[Table], packet: &Packet) -> Result<Explanation, Unknown> {
        let host = (self.addresses.iter().copied()).fold(Host::new(), Host::address);
        let ours = tables.iter().find(|table| self.is_ours(table, packet));
        let mut lowered = packet.lower(self.is_local(packet.source));
        if ours.is_some_and(trace::has_direct) {
            // Our rules then ask whether another node has handed the frame over.
            lowered = lowered.link_header([0; 12]);
        }
        let ways = host.run(tables, &lowered)?;

        let to = packet.destination;
        let clues = |step: &Step| {
            let id = step.table();
            let table = ours.filter(|it| (it.name(), it.family()) == (id.name(), id.family()));
            table.map_or_else(Vec::new, |table| trace::clues(table, step, to))
        };
        let mut explanation = Explanation {
            packet: packet.clone(),
            frontend: None,
            choice: None,
            outcomes: Vec::new(),
            from_outside: false,
            to_node: self.is_local(to.ip),
            near_miss: None,
            bypassed: None,
            is_direct: false,
        };
        for way in &ways {
            let seen: Vec<_> = way.trace().flat_map(clues).collect();
            let last = way.trace().rfind(|step| !trace::is_refusal(step));
            let last = last.map(clues).unwrap_or_default();
            seen.iter().for_each(|clue| learn(&mut explanation, clue));
            (explanation.outcomes).push(outcome(packet, way, &seen, &last));
        }
        explanation.sort();
        let taken = ours.zip(explanation.frontend());
        explanation.is_direct = taken.is_some_and(|(table, (_, to))| trace::is_direct(table, to));

        match (ours, explanation.fate()) {
            (Some(table), Some(Fate::Refused(Reason::NoSuchPort))) => {
                explanation.near_miss =
                    trace::owner_of_address(table, to).zip(Some(FrontendKind::ClusterIp));
            }
            (Some(table), Some(Fate::Untouched)) => {
                explanation.near_miss = trace::owner_of(table, to, true);
                explanation.bypassed = trace::owner_of(table, to, false).map(|it| it.0);
            }
            _ => {}
        }
        Ok(explanation)
    }
}

/// Notes what holds for every outcome.
fn learn(explanation: &mut Explanation, clue: &Clue) {
    match clue {
        Clue::Frontend(service, destination, kind) => {
            (explanation.frontend).get_or_insert_with(|| (service.clone(), *destination, *kind));
        }
        Clue::Outside => explanation.from_outside = true,
        Clue::Translated => _ = explanation.choice.get_or_insert(Choice::Random),
        Clue::Remembered => explanation.choice = Some(Choice::Remembered),
        Clue::Remembering => explanation.choice = Some(Choice::RandomThenRemembered),
        Clue::Hashed(Balancing::SourceHash) => explanation.choice = Some(Choice::SourceHash),
        Clue::Hashed(_) => explanation.choice = Some(Choice::FlowHash),
        _ => {}
    }
}

/// `last` are the clues of the last step alone.
fn outcome(packet: &Packet, way: &eval::Outcome, seen: &[Clue], last: &[Clue]) -> Outcome {
    let reason = |unserved| match last.last() {
        Some(Clue::SourceRanges) => Reason::SourceRanges,
        Some(Clue::Unserved) => unserved,
        Some(Clue::ClusterIp) => Reason::NoSuchPort,
        Some(Clue::ServiceCidr) => Reason::UnassignedAddress,
        Some(Clue::Loopback) => Reason::Loopback,
        _ => Reason::OtherRule,
    };
    let destination = way.destination();
    let fate = match way.fate() {
        eval::Fate::Dropped => Fate::Dropped(reason(Reason::NoLocalEndpoints)),
        eval::Fate::Rejected(_) => Fate::Refused(reason(Reason::NoEndpoints)),
        _ if seen.contains(&Clue::Translated) => Fate::Endpoint(destination),
        _ if destination != packet.destination() => Fate::Redirected(destination),
        _ => Fate::Untouched,
    };
    Outcome {
        fate,
        odds: way.odds(),
        destination,
        masqueraded: way.source() != Some(packet.source),
        source: way.source(),
        hairpin: seen.contains(&Clue::Hairpin),
        trace: way.trace().cloned().collect(),
    }
}
