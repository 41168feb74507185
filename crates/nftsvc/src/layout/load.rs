//! Fills the sets of a table from the kernel, in linear time.

use nftwire::prelude::*;

use super::names::NAMES;
use super::terms::{EXTERNAL, LOCAL_POLICY};
use super::tier::Tier;
use super::view::View;

/// A dump takes quadratic time, and from about this many elements on, asking by key is quicker.
const MOST_TO_DUMP: usize = 80_000;
/// The tiers whose maps of endpoints can be that large.
const LARGE: [Tier; 2] = [Tier::Port, Tier::Range1];

/// A large map of endpoints is read by key if `may_skip_dump` says so, given whether the kernel counts
/// its elements and so shows a stray one.
pub(super) fn load(
    connection: &mut Connection,
    table: &mut Table,
    may_skip_dump: impl Fn(bool) -> bool,
) -> nftwire::Result<()> {
    let maps = LARGE.iter().flat_map(|tier| &tier.sets().backends);
    let mut skipped = Vec::from_iter(maps.map(|map| map.name()));
    skipped.extend([NAMES.affinity.name(), NAMES.state.name()]);
    let names = Vec::from_iter(table.sets().map(|set| set.name().to_owned()));
    for name in names.iter().filter(|it| !skipped.contains(&it.as_str())) {
        connection.load_elements(table, name)?;
    }
    for (tier, view) in (LARGE.into_iter()).flat_map(|tier| View::ALL.map(|view| (tier, view))) {
        let map = &tier.sets().backends[view as usize];
        let Some(counted) = table.get(map).map(|map| map.kernel_len()) else {
            continue;
        };
        // The frontends of a view are those in one set and not in the next.
        let (all, others) = match view {
            View::ClusterIp => (&tier.sets().frontends, table.get(EXTERNAL.id(tier))),
            View::External => (EXTERNAL.id(tier), table.get(LOCAL_POLICY.id(tier))),
            View::Inside | View::Outside => (LOCAL_POLICY.id(tier), None),
        };
        let all = table.get(all).into_iter().flat_map(Set::iter);
        let mut keys = Vec::from_iter(all.map(|element| element.key()));
        keys.retain(|key| others.is_none_or(|set| !set.contains(key)));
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
