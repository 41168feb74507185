//! What the steps of a packet through one of our tables mean.

use std::sync::Arc;

use nftwire::eval::Step;
use nftwire::{Datum, Element, Hook, IpVersion, SetId, Statement, Table, Verdict, numgen};

use super::keys::{Lookup, key};
use super::names::{Key, LOOPBACK_GUARD, NAMES, REFUSE, SOURCE_RANGES, UNASSIGNED, UNSERVED};
use super::pickers::{self, Picker};
use super::ranges::Ranges;
use super::terms::{EXTERNAL, HOST_PORTS, KINDS, OWN_ENDPOINT};
use super::tier::Tier;
use super::view::View;
use crate::model::identity::unescape;
use crate::model::{Balancing, Destination, FrontendKind};

/// What a rule that matched says of the packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Clue {
    Frontend(Arc<str>, Destination, FrontendKind),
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
    Loopback,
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
    let lookups = || Lookup::all(to.version());
    let statements = step.rule().map_or(&[][..], |rule| rule.statements());
    // A rule that returns has found a frontend that is not the packet's.
    let is_passed_by = statements.last() == Some(&Statement::Verdict(Verdict::Return));
    for tier in Tier::ALL.into_iter().filter(|_| !is_passed_by) {
        let keyed =
            [&tier.sets().frontends, HOST_PORTS.id(tier)].map(|set| (set, found(set.name())));
        let is_it = |it: &Lookup| {
            let element = |set: &SetId<Key>| table.get(set)?.element(&it.key(to));
            keyed
                .iter()
                .any(|&(set, found)| found.is_some() && element(set) == found)
        };
        let lookup = lookups().filter(|it| it.tier == tier).find(is_it);
        clues.extend(lookup.and_then(|it| frontend(table, it, to)));
    }
    let chain = step.chain();
    let has = |test: fn(&Statement) -> bool| statements.iter().any(test);
    if has(|it| matches!(it, Statement::Nat(_))) {
        clues.push(Clue::Translated);
        let hash = Picker::parse(chain, to.version()).map(|it| it.draw.0);
        clues.extend(hash.filter(|&it| it != Balancing::Random).map(Clue::Hashed));
        let affinity = found(names.affinity.name()).map_or(Clue::Remembering, |_| Clue::Remembered);
        clues.extend(has(|it| matches!(it, Statement::Update(_))).then_some(affinity));
    }
    let is_in = |name| lookups().any(|it| it.chain(name).name() == chain);
    let is_outside = lookups().any(|it| pickers::entry(it, View::Outside).name() == chain);
    let is_own = lookups().any(|it| found(OWN_ENDPOINT.id(it.tier).name()).is_some());
    // Layout 1 has a verdict for that.
    let mut dispatched = Tier::Port
        .sets()
        .dispatch
        .iter()
        .filter_map(|map| found(map.name()));
    let drops = dispatched.any(|it| *it.datum() == Datum::Verdict(Verdict::Drop));
    for (clue, holds) in [
        (Clue::Outside, is_outside),
        (Clue::Loopback, chain == LOOPBACK_GUARD),
        (Clue::SourceRanges, is_in(SOURCE_RANGES)),
        (Clue::Unserved, is_in(UNSERVED) || is_own || drops),
        (Clue::ClusterIp, found(names.cluster_ips.name()).is_some()),
    ] {
        clues.extend(holds.then_some(clue));
    }
    clues
}

/// Whether the step only carries out the refusal that an earlier one has decided.
pub(crate) fn is_refusal(step: &Step) -> bool {
    step.chain() == REFUSE
}

/// The Service that has a frontend at this address, on whichever port.
pub(crate) fn owner_of_address(table: &Table, to: Destination) -> Option<Arc<str>> {
    let owners = Tier::ALL.into_iter().filter_map(|tier| {
        let external = table.get(EXTERNAL.id(tier))?;
        let there = table
            .get(&tier.sets().frontends)?
            .iter()
            .filter(|it| it.key().0 == to.ip);
        there
            .filter_map(|it| Some((external.contains(&it.key()), owner(&it)?)))
            .min()
    });
    owners.min().map(|(_, owner)| owner)
}

/// The Service whose frontend, at the address or else `on_node`, has the port.
pub(crate) fn owner_of(
    table: &Table,
    to: Destination,
    on_node: bool,
) -> Option<(Arc<str>, FrontendKind)> {
    let mut lookups = Lookup::all(to.version()).filter(|it| it.on_node == on_node);
    match lookups.find_map(|it| frontend(table, it, to))? {
        Clue::Frontend(service, _, kind) => Some((service, kind)),
        _ => None,
    }
}

pub(crate) fn has_direct(table: &Table) -> bool {
    table.get(&NAMES.direct).is_some()
}

/// Whether this frontend asks for direct forwarding.
pub(crate) fn is_direct(table: &Table, frontend: Destination) -> bool {
    let found = |map: &nftwire::Map<Key, u32>| map.get(&key(frontend)).is_some();
    !frontend.is_range() && table.get(&NAMES.direct).is_some_and(found)
}

/// Makes each hash of the client's port a draw, as it is for a client whose port is not known.
pub(crate) fn forget_source_port(table: &mut Table, version: IpVersion) {
    let pickers = table
        .chains()
        .filter_map(|it| Picker::parse(it.name(), version));
    let hashes = pickers.filter(|picker| picker.draw.0 == Balancing::FlowHash);
    for picker in hashes.collect::<Vec<_>>() {
        // A chain that somebody has edited is run as it is.
        if table[&picker.id()].rules() == picker.chain().rules() {
            table[&picker.id()] = picker.chain_of(vec![numgen::random(picker.draw.1)]);
        }
    }
}

fn frontend(table: &Table, lookup: Lookup, to: Destination) -> Option<Clue> {
    let (tier, key) = (lookup.tier, lookup.key(to));
    let service = owner(table.get(&tier.sets().frontends)?.element(&key)?)?;
    let external = table
        .get(EXTERNAL.id(tier))
        .and_then(|set| set.element(&key));
    let kind = match external.map(|found| {
        KINDS
            .into_iter()
            .find(|it| found.get_comment() == Some(it.1))
    }) {
        Some(Some((kind, _))) => kind,
        _ if lookup.on_node => FrontendKind::NodePort,
        Some(None) => FrontendKind::ExternalIp,
        None => FrontendKind::ClusterIp,
    };
    Some(Clue::Frontend(
        service,
        Ranges::of(table).find(tier, key)?.0,
        kind,
    ))
}

fn owner(frontend: &Element) -> Option<Arc<str>> {
    unescape(frontend.get_comment()?)
}
