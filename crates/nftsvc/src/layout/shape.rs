//! What the routes of a table need of its shared sets and chains.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use indexmap::IndexMap;
use nftwire::Table;

use super::names::NAMES;
use super::pickers::{Picker, slot_count};
use super::terms::Optional;
use super::view::View;
use crate::model::FrontendKind;
use crate::plan::Route;

/// The kernel gives a set of this size 1,024 buckets, and one of twice the size twice as many.
const SMALLEST_SIZE: u32 = 768;

/// Everything besides the configuration that the shared sets and chains depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Shape {
    pub sizes: Sizes,
    pub pickers: BTreeSet<Picker>,
    pub optional: BTreeSet<Optional>,
    pub affinity_capacity: u32,
}

/// Size hints make a set four times quicker to fill. They are also caps, so a set grows by being
/// replaced. The sets for source ranges have none, and are never replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sizes {
    pub frontends: u32,
    pub backends: [u32; 4],
    pub cluster_ips: u32,
}

impl Shape {
    /// What is worth keeping of a table from the kernel.
    pub fn of(table: &Table) -> Self {
        let size = |name| table.set(name).and_then(|set| set.get_size()).unwrap_or(0);
        let pickers = table.chains().filter_map(|it| Picker::parse(it.name()));
        Self {
            sizes: Sizes {
                frontends: size(NAMES.frontends.name()),
                backends: NAMES.backends.each_ref().map(|map| size(map.name())),
                cluster_ips: size(NAMES.cluster_ips.name()),
            },
            pickers: pickers.collect(),
            optional: BTreeSet::new(),
            affinity_capacity: size(NAMES.affinity.name()),
        }
    }
}

/// An element that several routes may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shared {
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
}

/// Counts over the routes of one table, so that a change need not look at the other routes.
#[derive(Debug, Default)]
pub(super) struct Usage {
    pub totals: Totals,
    /// How many routes need each element. In a result of [`Self::next`], how many more.
    shared: IndexMap<Shared, isize, foldhash::fast::RandomState>,
}

/// The counts that are few enough to copy with each commit.
#[derive(Clone, Debug, Default)]
pub(super) struct Totals {
    pub frontends: usize,
    pub backends: [usize; 4],
    pub cluster_ips: usize,
    pub node_ports: usize,
    pickers: BTreeMap<Picker, usize>,
    optional: BTreeMap<Optional, usize>,
}

type Step<'a> = (&'a Route, Option<&'a Route>, isize);

impl Usage {
    /// The counts once these routes have come (1) or gone (-1). Each comes with the route that it
    /// replaces or is replaced by, as what both need is not worth counting.
    pub fn next<'a>(&self, steps: impl Iterator<Item = Step<'a>>) -> Self {
        let (mut totals, mut shared) = (self.totals.clone(), IndexMap::default());
        let is_cluster_ip = |route: &Route| route.kind() == FrontendKind::ClusterIp;
        for (route, other, step) in steps {
            totals.count(route, step);
            let mut count = |element| *shared.entry(element).or_insert(0) += step;
            for ip in &route.hairpins {
                if other.is_none_or(|other| other.hairpins.binary_search(ip).is_err()) {
                    count(Shared::Hairpin(*ip));
                }
            }
            if is_cluster_ip(route) && !other.is_some_and(is_cluster_ip) {
                count(Shared::ClusterIp(route.destination.ip));
            }
        }
        totals.pickers.retain(|_, count| *count > 0);
        totals.optional.retain(|_, count| *count > 0);
        let mut next = Self { totals, shared };
        let cluster_ips = (self.toggled(&next)).filter(|it| matches!(it.0, Shared::ClusterIp(_)));
        let more = cluster_ips.map(|it| if it.1 { 1 } else { -1 }).sum();
        adjust(&mut next.totals.cluster_ips, more);
        next
    }

    /// The shared elements that arrive (`true`) or leave with `next`.
    pub fn toggled<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = (Shared, bool)> + 'a {
        let changed = next.shared.iter().filter(|(_, more)| **more != 0);
        changed.filter_map(|(element, more)| {
            let before = self.shared.get(element).copied().unwrap_or(0);
            (before == 0 || before + more == 0).then_some((*element, before == 0))
        })
    }

    pub fn apply(&mut self, next: Self) {
        self.totals = next.totals;
        for (element, more) in next.shared.into_iter().filter(|(_, more)| *more != 0) {
            let count = self.shared.entry(element).or_insert(0);
            *count += more;
            if *count == 0 {
                self.shared.swap_remove(&element);
            }
        }
    }
}

impl Totals {
    fn count(&mut self, route: &Route, step: isize) {
        adjust(&mut self.frontends, step);
        if route.destination.is_on_node() {
            adjust(&mut self.node_ports, step);
        }
        for (view, pool) in View::pools(route) {
            let slots = slot_count(pool) as isize;
            adjust(&mut self.backends[view as usize], step * slots);
            if let Some(picker) = Picker::of(route.destination, view, pool) {
                adjust(self.pickers.entry(picker).or_default(), step);
            }
        }
        Optional::of(route).for_each(|it| adjust(self.optional.entry(it).or_default(), step));
    }

    /// The shape that serves these routes and is closest to the current one.
    pub fn shape(&self, current: &Shape) -> Shape {
        let frontends = size(self.frontends, current.sizes.frontends);
        let backends = |view: usize| {
            let now = current.sizes.backends[view];
            // Filling a map anew walks every route, which shrinking a small one is not worth.
            size(self.backends[view], now).max(if now <= frontends { now } else { 0 })
        };
        let sizes = Sizes {
            frontends,
            backends: std::array::from_fn(backends),
            cluster_ips: size(self.cluster_ips, current.sizes.cluster_ips),
        };
        let (mut pickers, mut optional) = (BTreeSet::new(), BTreeSet::new());
        pickers.extend(self.pickers.keys());
        optional.extend(self.optional.keys());
        // The kernel walks a map for each new chain that uses it, so while the map is large an
        // idle chain is worth keeping. There is a fixed number of them.
        pickers.extend(current.pickers.iter().filter(|picker| {
            let [old, new] = [current.sizes, sizes].map(|it| it.backends[picker.view as usize]);
            old == new && new > 4 * SMALLEST_SIZE
        }));
        Shape {
            sizes,
            pickers,
            optional,
            affinity_capacity: current.affinity_capacity,
        }
    }
}

fn size(count: usize, current: u32) -> u32 {
    let count = u32::try_from(count).unwrap_or(u32::MAX).min(1 << 30);
    let multiple = (count + count / 2).div_ceil(SMALLEST_SIZE);
    match current >= SMALLEST_SIZE && (current / 8..=current).contains(&count) {
        true => current,
        false => SMALLEST_SIZE * multiple.next_power_of_two(),
    }
}

fn adjust(count: &mut usize, by: isize) {
    *count = count.saturating_add_signed(by);
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_leave_room_and_do_not_flap() {
        assert_eq!(size(0, 0), 768);
        assert_eq!(size(0, 1536), 768);
        assert_eq!(size(768, 768), 768);
        assert_eq!(size(769, 768), 1536);
        assert_eq!(size(768, 1536), 1536);
        assert_eq!(size(50_000, 0), 98_304);
        assert_eq!(size(13_000, 98_304), 98_304);
        assert_eq!(size(5_000, 98_304), 12_288);
    }
}
