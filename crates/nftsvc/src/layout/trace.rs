//! What the steps of a packet through one of our tables mean.

use std::sync::Arc;

use nftwire::eval::Step;
use nftwire::{Datum, Element, Hook, IpVersion, Statement, Table, Verdict, numgen};

use super::keys::{chain_id, destination, key};
use super::names::{NAMES, SOURCE_RANGES, UNASSIGNED, UNSERVED};
use super::pickers::Picker;
use super::terms::{EXTERNAL, LOAD_BALANCER};
use crate::model::identity::unescape;
use crate::model::{Balancing, Destination, FrontendKind, HASH_BUCKETS};

/// What a rule that matched says of the packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Clue {
    Frontend(Destination, Arc<str>),
    Kind(FrontendKind),
    /// It comes from outside, to a frontend with a Local policy.
    Outside,
    /// Its client has an endpoint from before.
    Remembered,
    /// Its client has none, and gets one to keep.
    Remembering,
    Hashed(Balancing),
    Translated,
    Hairpin,
    // The rest name the place where a packet can end.
    SourceRanges,
    Unserved,
    ClusterIp,
    ServiceCidr,
}

/// For a packet that was sent `to` an address, and a step in `table`.
pub(crate) fn clues(table: &Table, step: &Step, to: Destination) -> Vec<Clue> {
    let names = &*NAMES;
    let found = |name: &str| Some(step.found().find(|(set, _)| *set == name)?.1);
    let mut clues = Vec::new();
    if step.hook() == Hook::Postrouting {
        // Other lookups here only repeat those before routing.
        clues.extend((step.chain() == UNASSIGNED).then_some(Clue::ServiceCidr));
        let hairpin = found(names.hairpin.name()).or(found(names.equal_bytes.name()));
        clues.extend(hairpin.map(|_| Clue::Hairpin));
        return clues;
    }
    if let Some(element) = found(names.frontends.name()) {
        let is_it = |it: &Destination| frontend(table, *it) == Some(element);
        let frontend = [to, to.on_node()].into_iter().find(is_it);
        let both = frontend.zip(owner(element));
        clues.extend(both.map(|(frontend, service)| Clue::Frontend(frontend, service)));
    }
    if let Some(element) = found(EXTERNAL.id.name()) {
        clues.push(Clue::Kind(match element.get_comment() {
            Some(LOAD_BALANCER) => FrontendKind::LoadBalancer,
            _ => FrontendKind::ExternalIp,
        }));
    }
    let chain = step.chain();
    let statements = step.rule().map_or(&[][..], |rule| rule.statements());
    let has = |test: fn(&Statement) -> bool| statements.iter().any(test);
    if has(|it| matches!(it, Statement::Nat(_))) {
        clues.push(Clue::Translated);
        let hash = Picker::parse(chain).filter(|it| it.balancing != Balancing::Random);
        clues.extend(hash.map(|it| Clue::Hashed(it.balancing)));
        let affinity = found(names.affinity.name()).map_or(Clue::Remembering, |_| Clue::Remembered);
        clues.extend(has(|it| matches!(it, Statement::Update(_))).then_some(affinity));
    }
    let is_in = |name| chain == name || chain == chain_id(true, name).name();
    let mut dispatched = names.dispatch.iter().filter_map(|map| found(map.name()));
    let drops = dispatched.any(|it| *it.datum() == Datum::Verdict(Verdict::Drop));
    for (clue, holds) in [
        (Clue::Outside, is_in("outside-pick")),
        (Clue::SourceRanges, chain == SOURCE_RANGES),
        (Clue::Unserved, is_in(UNSERVED) || drops),
        (Clue::ClusterIp, found(names.cluster_ips.name()).is_some()),
    ] {
        clues.extend(holds.then_some(clue));
    }
    clues
}

/// The Service that has a frontend at this address, on whichever port.
pub(crate) fn owner_of_address(table: &Table, to: Destination) -> Option<Arc<str>> {
    let external = table.get(&*EXTERNAL.id)?;
    let frontends = table.get(&NAMES.frontends)?.iter();
    let there = frontends.filter(|it| destination(it.key()).is_some_and(|it| it.ip == to.ip));
    let owners = there.filter_map(|it| Some((external.contains(&it.key()), owner(&it)?)));
    owners.min().map(|(_, owner)| owner)
}

pub(crate) fn owner_of(table: &Table, to: Destination) -> Option<Arc<str>> {
    owner(frontend(table, to)?)
}

/// Makes each hash of the client's port a draw, as it is for a client whose port is not known.
pub(crate) fn forget_source_port(table: &mut Table, version: IpVersion) {
    let pickers = table.chains().filter_map(|it| Picker::parse(it.name()));
    let hashes = pickers.filter(|picker| picker.balancing == Balancing::FlowHash);
    for picker in hashes.collect::<Vec<_>>() {
        // A chain that somebody has edited is run as it is.
        if table[&picker.id()].rules() == picker.chain(version).rules() {
            table[&picker.id()] = picker.chain_of(version, vec![numgen::random(HASH_BUCKETS)]);
        }
    }
}

fn frontend(table: &Table, destination: Destination) -> Option<&Element> {
    table.get(&NAMES.frontends)?.element(&key(destination))
}

fn owner(frontend: &Element) -> Option<Arc<str>> {
    unescape(frontend.get_comment()?)
}
