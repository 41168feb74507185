//! Whether a table can take more routes as elements alone, judged without knowing its other routes.

use nftwire::{AnySet, Chain, IpVersion, Table};

use super::affinity::{SeatMap, Side};
use super::shape::{Shape, Usage};
use super::skeleton::skeleton;
use crate::model::Config;
use crate::plan::Route;

/// Whether the table has every set and rule of its own shape, widened by what a Service needs.
pub(super) fn is_ready(table: &Table, config: &Config, version: IpVersion, new: Side<'_>) -> bool {
    let steps = Route::of_version(new.0, version).map(|route| (route, None, 1));
    let mut present = Shape::of(table, version);
    let mut shape = Usage::default().next(steps).totals.shape(&present);
    shape.optional.append(&mut present.optional);
    let mut needed = skeleton(config, version, &shape);
    let maps = SeatMap::all(version, new).filter(|it| table.set(it.name()).is_some());
    maps.for_each(|it| it.declare(&mut needed, version));
    covers(table, &needed)
}

/// Whether a table has all these sets and rules. It may have more between them.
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
