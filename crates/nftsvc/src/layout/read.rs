//! Recognises our tables in the kernel, and has the reader of their layout read them.

use foldhash::HashMap;
use nftwire::{Connection, Table};
use smallvec::SmallVec;

use super::names::{LAYOUT_VERSION, NAMES, TABLE_COMMENT, VERSION};
use super::placement::Placement;
use super::v1;
use crate::error::Refusal;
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
    Ours(Box<(Table, Placement)>),
    Other(Refusal),
}

impl Found {
    pub fn ours(&self) -> Option<&(Table, Placement)> {
        match self {
            Self::Ours(ours) => Some(ours),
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
    pub routes: Routes,
}

impl Snapshot {
    /// The caller checks that nobody changed the tables meanwhile.
    pub fn read(
        connection: &mut Connection,
        config: &Config,
        depth: Depth,
    ) -> nftwire::Result<Self> {
        let (mut tables, mut routes) = (Vec::new(), HashMap::<_, SmallVec<[Route; 1]>>::default());
        let may_skip_dump =
            |is_counted| depth == Depth::Quick || is_counted && depth < Depth::Audit;
        for &version in &config.versions {
            let Some(mut table) = connection.outline(version.family(), &config.table_name)? else {
                tables.push(Found::Nothing);
                continue;
            };
            if let Some(refusal) = recognise(connection, &mut table)? {
                tables.push(Found::Other(refusal));
                continue;
            }
            v1::load(connection, &mut table, may_skip_dump)?;
            let (found, placement) = v1::decode(&table, version);
            routes.reserve(found.len());
            for route in found {
                routes.entry(route.service.clone()).or_default().push(route);
            }
            tables.push(Found::Ours(Box::new((table, placement))));
        }
        let share = |(id, mut routes): (_, SmallVec<[Route; 1]>)| {
            routes.sort_unstable_by_key(|route| route.destination);
            (id, Route::share(routes))
        };
        let routes = routes.into_iter().map(share).collect();
        Ok(Self {
            depth,
            tables,
            routes,
        })
    }
}

/// Why we cannot read this table, if we cannot. It needs only the table's sets, and loads `state`.
pub(crate) fn recognise(
    connection: &mut Connection,
    table: &mut Table,
) -> nftwire::Result<Option<Refusal>> {
    if table.get(&NAMES.state).is_some() {
        connection.load_elements(table, NAMES.state.name())?;
    }
    let id = table.id().clone();
    Ok(
        match table
            .get(&NAMES.state)
            .and_then(|it| it.get(&LAYOUT_VERSION))
        {
            Some(VERSION) => None,
            Some(found) => Some(Refusal::NewerLayout(id, found, VERSION)),
            None => {
                // A table's comment cannot be changed, so it still tells if somebody deleted the version.
                let outline = connection.outline(table.family(), table.name())?;
                let is_foreign = outline.is_some_and(|it| it.get_comment() != Some(TABLE_COMMENT));
                is_foreign.then_some(Refusal::ForeignTable(id))
            }
        },
    )
}

/// Adds the clients that packets have entered, which a [`Snapshot`] leaves out.
pub(crate) fn read_affinity(connection: &mut Connection, table: &mut Table) -> nftwire::Result<()> {
    match table.get(&NAMES.affinity) {
        Some(_) => connection.load_elements(table, NAMES.affinity.name()),
        None => Ok(()),
    }
}

/// The entries and the size of the affinity set. It is dumped only if the kernel gave no count.
pub(crate) fn read_affinity_usage(
    connection: &mut Connection,
    table: &mut Table,
) -> nftwire::Result<Option<(usize, usize)>> {
    let counted = table.get(&NAMES.affinity).and_then(|set| set.kernel_len());
    if counted.is_none() {
        read_affinity(connection, table)?;
    }
    let usage =
        |set: &nftwire::Set<_>| Some((counted.unwrap_or(set.len()), set.get_size()? as usize));
    Ok(table.get(&NAMES.affinity).and_then(usage))
}
