//! Reads and writes one Service of an [`Editor`](crate::Editor)'s table. The index says which
//! elements to load, and the usual reader and writer do the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use nftwire::{Connection, IpVersion, Result, Table, Transaction};

use super::affinity;
use super::elements::{Placed, put_last_affinity_id, put_shared};
use super::index::{self, Places, Record};
use super::keys::key;
use super::names::{LAYOUT_VERSION, NAMES, VERSION};
use super::placement::Placement;
use super::ranges::Ranges;
use super::read::Found;
use super::shape::Usage;
use super::tier::Tier;
use super::writer::Written;
use super::{decode, readiness, revision};
use crate::model::identity::{escape, unescape};
use crate::model::{Config, Destination, Protocol};
use crate::plan::{Change, Route};

/// One of our tables with its chains and sets, and of the elements only one Service's.
#[derive(Debug)]
pub(crate) struct Part {
    pub version: IpVersion,
    pub found: Found,
    /// The Service's. `None` if it takes the whole table to know them.
    pub routes: Option<Vec<Route>>,
    /// The settings in which the table differs from ours.
    pub other_settings: Vec<String>,
}

impl Part {
    /// The caller checks that nobody changed the table meanwhile.
    pub fn read(
        from: &mut Connection,
        config: &Config,
        version: IpVersion,
        service: &str,
    ) -> Result<Self> {
        let outline = from.outline(version.family(), &config.table_name)?;
        let mut found = Found::recognise(from, outline)?;
        let (mut routes, mut other_settings) = (None, Vec::new());
        match &mut found {
            Found::Nothing => routes = Some(Vec::new()),
            Found::Ours(table, placement) if index::is_indexed(table) => {
                index::load(from, table, [Record::Settings, Record::Service(service)])?;
                let settings = Record::Settings.read(table);
                if !settings.is_empty() {
                    other_settings = index::differences(&settings, &index::fingerprint(config));
                    routes = load(from, table, service)?
                        .then(|| decode::routes(table, version, placement))
                        .filter(|routes| routes.iter().all(|it| *it.service == *service));
                }
            }
            _ => {}
        }
        Ok(Self {
            version,
            found,
            routes,
            other_settings,
        })
    }

    /// The destinations that are among these, or are ranges that overlap one, each with its Service.
    pub fn owners(
        &self,
        from: &mut Connection,
        asked: &[Destination],
    ) -> Result<Vec<(Destination, Arc<str>)>> {
        let Some(mut table) = self.found.ours().map(blank) else {
            return Ok(Vec::new());
        };
        let asked = asked.iter().filter(|it| it.version() == self.version);
        let (ranges, mut rivals): (Vec<Destination>, _) = asked.partition(|it| it.is_range());
        if !ranges.is_empty() {
            let known = Ranges::load(from, &mut table)?;
            rivals.extend(ranges.into_iter().flat_map(|it| known.overlapping(it)));
        }
        let mut owners = Vec::new();
        for tier in Tier::ALL {
            let frontends = &tier.sets().frontends;
            let may_be_here = |to: &&Destination| match tier {
                Tier::Port => !to.is_range() && to.protocol != Protocol::Any,
                Tier::Address => to.protocol == Protocol::Any,
                _ => to.is_range(),
            };
            let here = Vec::from_iter(rivals.iter().filter(may_be_here).copied());
            if !here.is_empty() && table.get(frontends).is_some() {
                from.load_runs(&mut table, frontends, here.iter().map(|&to| [key(to)]))?;
                let comment = |to| table[frontends].element(&key(to))?.get_comment();
                let owner = |to| Some((to, unescape(comment(to)?)?));
                owners.extend(here.into_iter().filter_map(owner));
            }
        }
        Ok(owners)
    }

    /// Queues the Service's change. `false` if that takes the whole table: because it lacks a rule
    /// or a set that the Service needs, or has an element that is nobody's.
    pub fn stage(
        &self,
        from: &mut Connection,
        config: &Config,
        change: &Change,
        transaction: &mut Transaction,
    ) -> Result<bool> {
        let (version, service) = (self.version, change.service());
        let has_routes = Route::of_version(change.after(), version).next().is_some();
        let Found::Ours(table, was) = &self.found else {
            return Ok(!has_routes);
        };
        let placement = was.next(was, std::slice::from_ref(change), version);
        let new = (change.after(), &placement);
        if has_routes && !readiness::is_ready(table, config, version, new) {
            return Ok(false);
        }

        let empty = blank(table);
        let (mut after, shared) = fragment(&empty, version, change.after(), &placement);
        let (had, has) = (index::read_places(table, service), index::places(&after));
        // A map of seats comes with its first element.
        let arriving = has.difference(&had).filter(|it| index::has_set(table, it));
        let mut others = empty;
        if !index::load_places(from, &mut others, arriving)? {
            return Ok(false);
        }
        let joined = index::places(&others);
        if !joined.is_subset(&shared) {
            return Ok(false);
        }

        let mut before = without_chains(table);
        let comment = escape(service);
        for chain in table.chains() {
            if chain.get_comment() == Some(&comment) || after.chain(chain.name()).is_some() {
                _ = before.add_chain(chain.clone());
            }
        }
        before[&NAMES.state].clear();
        if placement.last_id != was.last_id {
            put_last_affinity_id(&mut before, was);
            put_last_affinity_id(&mut after, &placement);
        }

        // What other Services need too is neither added nor deleted. Only its count changes.
        let recounted = || had.difference(&has).chain(&joined);
        index::load(from, &mut before, recounted().map(|it| Record::Users(it)))?;
        let mut staying = Places::new();
        for place in recounted() {
            let users = index::read_users(&before, place);
            let users = match has.contains(place) {
                true => users.saturating_add(1),
                false => users.saturating_sub(1),
            };
            index::write_users(&mut after, place, users);
            staying.extend((users > 0).then(|| place.clone()));
        }
        index::remove(&mut before, &staying);
        index::remove(&mut after, &staying);
        Record::Settings.write(&mut after, &Record::Settings.read(table));
        index::write_places(&mut after, service, &has);
        transaction.reconcile(Some(&before), &after);
        Ok(true)
    }
}

/// Queues all that differs between a table that was read whole and `all` Services, with their index.
pub(crate) fn stage_whole(
    config: &Config,
    version: IpVersion,
    found: &Found,
    all: &[Change],
    transaction: &mut Transaction,
) -> Written {
    let (written, mut table) = Written::found(version, found).whole(config, found, all);
    let (empty, mut users) = (blank(&table), BTreeMap::<_, usize>::new());
    index::declare(&mut table);
    revision::declare(&mut table);
    Record::Settings.write(&mut table, &index::fingerprint(config));
    for change in all {
        let (own, shared) = fragment(&empty, version, change.after(), written.placement());
        index::write_places(&mut table, change.service(), &index::places(&own));
        (shared.into_iter()).for_each(|place| *users.entry(place).or_default() += 1);
    }
    (users.iter()).for_each(|(place, &users)| index::write_users(&mut table, place, users));
    transaction.reconcile(found.ours(), &table);
    written
}

/// Loads a Service's elements. `false` if the table is of an older layout, or is damaged.
fn load(from: &mut Connection, table: &mut Table, service: &str) -> Result<bool> {
    let layout = table
        .get(&NAMES.state)
        .and_then(|it| it.get(&LAYOUT_VERSION));
    for set in Tier::ALL.iter().flat_map(|tier| &tier.sets().departed) {
        if table.get(set).is_some() {
            from.load_elements(table, set.name())?;
        }
    }
    let places = index::read_places(table, service);
    let is_sound = layout == Some(VERSION) && table.set(revision::NAME).is_some();
    Ok(is_sound && index::load_places(from, table, &places)?)
}

/// The elements and chains of these routes, and the places of those that other Services may need too.
fn fragment(
    empty: &Table,
    version: IpVersion,
    all: &[Route],
    placement: &Placement,
) -> (Table, Places) {
    let routes = Route::of_version(all, version);
    let (mut table, nothing) = (empty.clone(), Usage::default());
    let usage = nothing.next(routes.clone().map(|route| (route, None, 1)));
    (nothing.toggled(&usage)).for_each(|(shared, _)| put_shared(&mut table, shared));
    let shared = index::places(&table);
    routes.for_each(|route| Placed(route, placement).put(&mut table, None));
    affinity::put(&mut table, version, (all, placement), (&[], placement));
    (table, shared)
}

fn without_chains(table: &Table) -> Table {
    let mut sets = Table::new(table.family(), table.name());
    table.sets().for_each(|set| sets.add_any_set(set.clone()));
    sets
}

fn blank(table: &Table) -> Table {
    let mut blank = without_chains(table);
    blank.clear_elements();
    blank
}
