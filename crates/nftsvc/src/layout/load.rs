//! Fills the sets of a table from the kernel, in linear time.

use std::net::IpAddr;

use nftwire::prelude::*;
use nftwire::{AnySet, Key, Result, SetId};

use super::names::{NAMES, Pair};
use super::source_lists;
use super::terms::{EXTERNAL, HAS_RANGES, LOCAL_POLICY, Purpose};
use super::tier::Tier;
use super::view::View;

/// A dump takes quadratic time, and from about this many elements on, asking by key is quicker.
const MOST_TO_DUMP: usize = 80_000;
/// The same for a set that has counters and no size, which is slower to walk and takes more messages.
pub(super) const MOST_COUNTS_TO_DUMP: usize = 20_000;
/// The tiers whose maps of endpoints can be that large.
const LARGE: [Tier; 2] = [Tier::Port, Tier::Range1];

/// A large set whose keys follow from others is read by key if `may_skip_dump` says so, given whether
/// the kernel counts its elements and so shows a stray one.
pub(super) fn load(
    connection: &mut Connection,
    table: &mut Table,
    may_skip_dump: impl Fn(bool) -> bool,
) -> Result<()> {
    let maps = LARGE.iter().flat_map(|tier| &tier.sets().backends);
    let mut skipped = Vec::from_iter(maps.map(|map| map.name()));
    skipped.extend([NAMES.affinity.name(), NAMES.state.name()]);
    let ports = Tier::Port.sets();
    let (frontend_counts, endpoint_counts) = (&ports.frontend_counts, &ports.endpoint_counts);
    let derived = [
        NAMES.cluster_ips.name(),
        frontend_counts.name(),
        endpoint_counts.name(),
    ];
    skipped.extend(derived);
    let is_large = |set: &&AnySet| may_skip_dump(true) && set.kernel_len() > Some(MOST_TO_DUMP);
    let ranges = table.sets().filter(is_large).map(|set| set.name());
    let ranges = ranges.filter(|name| name.starts_with(Purpose::Allow.name()));
    let ranges = Vec::from_iter(ranges.map(SetId::new));
    skipped.extend(ranges.iter().map(SetId::name));
    skipped.extend(ranges.first().map(|_| source_lists::SET.name()));
    let names = Vec::from_iter(table.sets().map(|set| set.name().to_owned()));
    for name in names.iter().filter(|it| !skipped.contains(&it.as_str())) {
        connection.load_elements(table, name)?;
    }
    source_ranges(connection, table, &ranges)?;
    for tier in LARGE {
        backends(connection, table, tier, &may_skip_dump)?;
    }

    let most = |most| {
        if may_skip_dump(true) {
            most
        } else {
            usize::MAX
        }
    };
    let cluster_ips = |table: &Table| {
        let keys = frontends(table, Tier::Port, View::ClusterIp);
        keys.into_iter().map(|key| key.0).collect()
    };
    guess(
        connection,
        table,
        &NAMES.cluster_ips,
        most(MOST_TO_DUMP),
        cluster_ips,
    )?;
    let most = most(MOST_COUNTS_TO_DUMP);
    guess(connection, table, frontend_counts, most, |it| {
        keys(it, &ports.frontends)
    })?;
    guess(connection, table, endpoint_counts, most, pairs)
}

/// Loads these large sets of source ranges, by way of their index.
fn source_ranges(
    connection: &mut Connection,
    table: &mut Table,
    sets: &[SetId<(IpAddr, u16, IpAddr)>],
) -> Result<()> {
    if sets.is_empty() {
        return Ok(());
    }
    let index = &*source_lists::SET;
    if table.get(index).is_some() {
        let slots = |(ip, protocol, port)| (0..).map(move |slot| (ip, protocol, port, slot));
        let guarded = keys(table, HAS_RANGES.id(Tier::Port));
        connection.load_runs(table, index, guarded.into_iter().map(slots))?;
        if table[index].kernel_len().unwrap_or(0) != table[index].len() {
            connection.load_elements(table, index.name())?;
        }
    }
    let mut listed = source_lists::keys(table);
    for set in sets {
        let keys = listed.remove(set.name()).unwrap_or_default();
        guess(connection, table, set, MOST_TO_DUMP, |_| keys)?;
    }
    Ok(())
}

/// Loads a set of over `most` elements by the keys that it should have, and dumps it if it has others.
fn guess<K: Key>(
    connection: &mut Connection,
    table: &mut Table,
    set: &SetId<K>,
    most: usize,
    keys: impl FnOnce(&Table) -> Vec<K>,
) -> Result<()> {
    let counted = table.get(set).and_then(|set| set.kernel_len());
    if let Some(count) = counted.filter(|&count| count > most) {
        let keys = keys(table);
        if keys.len() >= count {
            // One run takes the fewest messages. Should a key be missing, the dump follows.
            table[set].reserve(count);
            connection.load_runs(table, set, [keys])?;
        }
        if table[set].len() == count {
            return Ok(());
        }
    }
    match table.get(set) {
        Some(_) => connection.load_elements(table, set.name()),
        None => Ok(()),
    }
}

/// Loads a tier's maps of endpoints, after its sets of frontends.
pub(super) fn backends(
    connection: &mut Connection,
    table: &mut Table,
    tier: Tier,
    may_skip_dump: impl Fn(bool) -> bool,
) -> Result<()> {
    for view in View::ALL {
        let map = &tier.sets().backends[view as usize];
        let Some(counted) = table.get(map).map(|map| map.kernel_len()) else {
            continue;
        };
        let keys = frontends(table, tier, view);
        let by_key =
            may_skip_dump(counted.is_some()) && counted.unwrap_or(5 * keys.len()) > MOST_TO_DUMP;
        if by_key {
            let slots = |(ip, protocol, port)| (0..).map(move |slot| (ip, protocol, port, slot));
            table[map].reserve(counted.unwrap_or(keys.len()));
            connection.load_runs(table, map, keys.into_iter().map(slots))?;
        }
        if !by_key || counted.is_some_and(|count| count != table[map].len()) {
            connection.load_elements(table, map.name())?;
        }
    }
    Ok(())
}

/// The frontends of a view are those in one set and not in the next.
fn frontends(table: &Table, tier: Tier, view: View) -> Vec<super::names::Key> {
    let (all, others) = match view {
        View::ClusterIp => (&tier.sets().frontends, table.get(EXTERNAL.id(tier))),
        View::External => (EXTERNAL.id(tier), table.get(LOCAL_POLICY.id(tier))),
        View::Inside | View::Outside => (LOCAL_POLICY.id(tier), None),
    };
    let mut keys = keys(table, all);
    keys.retain(|key| others.is_none_or(|set| !set.contains(key)));
    keys
}

pub(super) fn keys<K: Key>(table: &Table, set: &SetId<K>) -> Vec<K> {
    let elements = table.get(set).into_iter().flat_map(Set::iter);
    elements.map(|element| element.key()).collect()
}

/// Each frontend of a single port with each endpoint that has a slot of it, once.
pub(super) fn pairs(table: &Table) -> Vec<Pair> {
    let maps = Tier::Port.sets().backends.iter();
    let slots = maps.filter_map(|map| table.get(map)).flat_map(Map::iter);
    let pairs = slots.map(|slot| {
        let ((address, protocol, port, _), (ip, target)) = (slot.key(), slot.value());
        (address, protocol, port, ip, target)
    });
    Vec::from_iter(foldhash::HashSet::from_iter(pairs))
}
