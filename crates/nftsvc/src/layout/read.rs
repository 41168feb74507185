//! Recognises our tables in the kernel, and has them read.

use std::sync::Arc;

use foldhash::HashMap;
use nftwire::{Connection, Key, Result, Set, SetId, Table};
use smallvec::SmallVec;

use super::names::{LAYOUT_VERSION, NAMES, TABLE_COMMENT, VERSION};
use super::placement::Placement;
use super::{decode, load};
use crate::error::Unreadable;
use crate::model::Config;
use crate::plan::{Route, Routes};

/// How hard to look for elements that should not be there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// A large map of endpoints is dumped only if the kernel counts more elements than we find.
    Quick,
    /// Also if the kernel does not count them.
    Suspicious,
    /// Everything is dumped.
    Audit,
}

/// What the kernel has under the name of one of our tables.
#[derive(Debug)]
pub(crate) enum Found {
    Nothing,
    Ours(Box<Table>, Placement),
    Other(Unreadable),
}

impl Found {
    /// Tells whose table it is. That takes only its sets, of which it loads `state`.
    pub fn recognise(connection: &mut Connection, table: Option<Table>) -> Result<Self> {
        let Some(mut table) = table else {
            return Ok(Self::Nothing);
        };
        if table.get(&NAMES.state).is_some() {
            connection.load_elements(&mut table, NAMES.state.name())?;
        }
        let (id, state) = (table.id().clone(), table.get(&NAMES.state));
        let is_foreign = |it: Table| it.get_comment() != Some(TABLE_COMMENT);
        Ok(match state.and_then(|it| it.get(&LAYOUT_VERSION)) {
            Some(it) if !(1..=VERSION).contains(&it) => {
                Self::Other(Unreadable::NewerLayout(id, it, VERSION))
            }
            // A table's comment cannot be changed, so it still tells if somebody deleted the version.
            None if (connection.outline(id.family(), id.name())?).is_some_and(is_foreign) => {
                Self::Other(Unreadable::ForeignTable(id))
            }
            _ => Self::Ours(table.into(), Placement::default()),
        })
    }

    pub fn ours_mut(&mut self) -> Option<&mut Table> {
        match self {
            Self::Ours(table, _) => Some(table),
            _ => None,
        }
    }

    pub fn ours(&self) -> Option<&Table> {
        match self {
            Self::Ours(table, _) => Some(table),
            _ => None,
        }
    }
}

/// Our tables as the kernel had them, without their clients' affinity.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub depth: Depth,
    /// One for each of the configured IP versions.
    pub tables: Vec<Found>,
    pub routes: Arc<Routes>,
}

impl Snapshot {
    /// The caller checks that nobody changed the tables meanwhile.
    pub fn read(connection: &mut Connection, config: &Config, depth: Depth) -> Result<Self> {
        let (mut tables, mut routes) = (Vec::new(), HashMap::<_, SmallVec<[Route; 1]>>::default());
        let may_skip_dump =
            |is_counted| depth == Depth::Quick || is_counted && depth < Depth::Audit;
        for &version in &config.versions {
            let outline = connection.outline(version.family(), &config.table_name)?;
            let mut found = Found::recognise(connection, outline)?;
            if let Found::Ours(table, placement) = &mut found {
                load::load(connection, table, may_skip_dump)?;
                let decoded = decode::routes(table, version, placement);
                routes.reserve(decoded.len());
                for route in decoded {
                    routes.entry(route.service.clone()).or_default().push(route);
                }
            }
            tables.push(found);
        }
        let share = |(id, mut routes): (_, SmallVec<[Route; 1]>)| {
            routes.sort_unstable_by_key(|route| route.destination);
            (id, Route::share(routes))
        };
        Ok(Self {
            depth,
            tables,
            routes: Arc::new(routes.into_iter().map(share).collect()),
        })
    }
}

/// Adds the clients that packets have entered, which a [`Snapshot`] leaves out.
pub(crate) fn read_affinity(connection: &mut Connection, table: &mut Table) -> Result<()> {
    load_if_there(connection, table, &NAMES.affinity)
}

fn load_if_there<K: Key>(from: &mut Connection, table: &mut Table, set: &SetId<K>) -> Result<()> {
    match table.get(set) {
        Some(_) => from.load_elements(table, set.name()),
        None => Ok(()),
    }
}

/// Whether the table has a lease, and that has run out.
pub(crate) fn has_lapsed(connection: &mut Connection, table: &mut Table) -> Result<bool> {
    load_if_there(connection, table, &NAMES.lease)?;
    Ok(table.get(&NAMES.lease).is_some_and(|set| set.is_empty()))
}

/// The entries and the size of the affinity set. It is dumped only if the kernel gave no count.
pub(crate) fn affinity_use(from: &mut Connection, table: &mut Table) -> Result<Option<[usize; 2]>> {
    let counted = table.get(&NAMES.affinity).and_then(|set| set.kernel_len());
    if counted.is_none() {
        read_affinity(from, table)?;
    }
    let usage = |set: &Set<_>| Some([counted.unwrap_or(set.len()), set.get_size()? as usize]);
    Ok(table.get(&NAMES.affinity).and_then(usage))
}
