//! Whether a table can take more routes as elements alone, judged without knowing its other routes.

use nftwire::{AnySet, Chain, IpVersion, Table};

use super::address_map::AddressMap;
use super::affinity::SeatMap;
use super::keys::Lookup;
use super::shape::{Optional, Shape, Usage};
use super::skeleton::skeleton;
use crate::model::Config;
use crate::plan::Route;

/// Whether the table has every set and rule that it would have with these routes alone.
pub(super) fn is_ready<'a>(
    table: &Table,
    config: &Config,
    version: IpVersion,
    routes: impl Iterator<Item = &'a Route> + Clone,
) -> bool {
    let usage = Usage::default().next(routes.clone().map(|route| (route, None, 1)));
    let mut shape = usage.totals.shape(&Shape::of(table, version));
    // All other options only add rules, but this one also replaces one.
    if let AddressMap::ByAddress(map) = AddressMap::sources(Lookup::of_ports(version)[0])
        && table.get(&map).is_some()
    {
        shape.optional.insert(Optional::SourceAddresses);
    }
    let mut needed = skeleton(config, version, &shape);
    for map in routes.filter_map(SeatMap::of) {
        if table.set(map.name()).is_some() {
            map.declare(&mut needed, version);
        }
    }
    covers(table, &needed)
}

/// Whether a table has all these sets and rules. Other Services may need more between them.
fn covers(table: &Table, needed: &Table) -> bool {
    let has_set = |set: &AnySet| {
        let is_alike = |it: &AnySet| {
            (it.key_types(), it.value_types(), it.is_map())
                == (set.key_types(), set.value_types(), set.is_map())
        };
        table.set(set.name()).is_some_and(is_alike)
    };
    let has_chain = |chain: &Chain| {
        let found = (table.chain(chain.name())).filter(|it| it.base() == chain.base());
        found.is_some_and(|found| {
            let mut rules = found.rules().iter();
            (chain.rules().iter()).all(|rule| rules.any(|it| it == rule))
        })
    };
    !table.is_dormant() && needed.sets().all(has_set) && needed.chains().all(has_chain)
}
