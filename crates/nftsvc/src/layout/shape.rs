//! What the routes of a table need of its shared sets and chains.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use indexmap::IndexMap;
use nftwire::{IpVersion, Statement, Table};

use super::affinity::SeatMap;
use super::keys::Lookup;
use super::names::NAMES;
use super::pickers::{Draw, Picker, entry, slot_count};
use super::terms::{self, Networks};
use super::tier::Tier;
use super::view::View;
use crate::model::FrontendKind;
use crate::plan::Route;

/// The kernel gives a set of this size 1,024 buckets, and one of twice the size twice as many.
const SMALLEST_SIZE: u32 = 768;
/// With more frontends with affinity than this, a new rule takes the kernel milliseconds to validate.
const MANY_WITH_AFFINITY: usize = 256;

/// Everything besides the configuration that the shared sets and chains depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Shape {
    pub sizes: Sizes,
    pub optional: BTreeSet<Optional>,
    pub affinity_capacity: u32,
}

/// Sets and rules that a table has only while some route needs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Optional {
    /// Any but the two of single ports.
    Lookup(Lookup),
    Picker(Picker),
    Affinity(Lookup, View),
    Networks(Networks),
    HostPorts,
    OwnSource,
    SourceAddresses,
    Direct,
}

/// Size hints make a set four times quicker to fill. They are also caps, so a set grows by being
/// replaced. The sets for source ranges and for ranges of ports have none, and are never replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sizes {
    pub frontends: u32,
    pub backends: [u32; 4],
    pub cluster_ips: u32,
}

impl Shape {
    /// What is worth keeping of a table from the kernel.
    pub fn of(table: &Table, version: IpVersion) -> Self {
        let size = |name| table.set(name).and_then(|set| set.get_size()).unwrap_or(0);
        let pickers = table
            .chains()
            .filter_map(|it| Picker::parse(it.name(), version));
        let mut optional = BTreeSet::from_iter(pickers.map(Optional::Picker));
        optional.extend(terms::present(table, version));
        optional.extend(table.get(&NAMES.direct).map(|_| Optional::Direct));
        for (lookup, view) in Lookup::all(version).flat_map(|it| View::ALL.map(|view| (it, view))) {
            if let Some(chain) = table.chain(entry(lookup, view).name()) {
                let mut statements = chain.rules().iter().flat_map(|rule| rule.statements());
                let is_sticky = statements.any(|it| matches!(it, Statement::Vmap(..)));
                optional.extend(is_sticky.then_some(Optional::Affinity(lookup, view)));
                optional.extend((lookup.tier != Tier::Port).then_some(Optional::Lookup(lookup)));
            }
        }
        let sets = Tier::Port.sets();
        Self {
            sizes: Sizes {
                frontends: size(sets.frontends.name()),
                backends: sets.backends.each_ref().map(|map| size(map.name())),
                cluster_ips: size(NAMES.cluster_ips.name()),
            },
            optional,
            affinity_capacity: size(NAMES.affinity.name()),
        }
    }

    pub fn has(&self, optional: Optional) -> bool {
        self.optional.contains(&optional)
    }

    /// In the order in which a packet tries them.
    pub fn lookups(&self, version: IpVersion) -> Vec<Lookup> {
        let is_used = |it: &Lookup| it.tier == Tier::Port || self.has(Optional::Lookup(*it));
        let mut lookups = Vec::from_iter(Lookup::all(version).filter(is_used));
        lookups.sort_unstable_by_key(Lookup::rank);
        lookups
    }

    pub fn tiers(&self) -> impl Iterator<Item = Tier> {
        let is_of = |tier, it: &Optional| matches!(it, Optional::Lookup(it) if it.tier == tier);
        let is_used = move |&tier: &Tier| {
            tier == Tier::Port || self.optional.iter().any(|it| is_of(tier, it))
        };
        Tier::ALL.into_iter().filter(is_used)
    }

    pub fn pickers(&self) -> impl Iterator<Item = Picker> {
        self.optional.iter().filter_map(|it| match it {
            Optional::Picker(picker) => Some(*picker),
            _ => None,
        })
    }

    pub fn networks(&self) -> impl Iterator<Item = Networks> {
        self.optional.iter().filter_map(|it| match it {
            Optional::Networks(networks) => Some(*networks),
            _ => None,
        })
    }
}

/// An element or a map that several routes may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shared {
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
    Seats(SeatMap),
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
    with_affinity: usize,
    optional: BTreeMap<Optional, usize>,
}

type Step<'a> = (&'a Route, Option<&'a Route>, isize);

impl Usage {
    /// The counts once these routes have come (1) or gone (-1). Each comes with the route that it
    /// replaces or is replaced by, as what both need is not worth counting.
    pub fn next<'a>(&self, steps: impl Iterator<Item = Step<'a>>) -> Self {
        let (mut totals, mut shared) = (self.totals.clone(), IndexMap::default());
        let is_cluster_ip = |route: &Route| route.kind() == FrontendKind::ClusterIp;
        let none = Default::default();
        for (route, other, step) in steps {
            totals.count(route, step);
            let mut count = |element| *shared.entry(element).or_insert(0) += step;
            let hairpins = route
                .hairpins
                .without(other.map_or(&none, |it| &it.hairpins));
            hairpins.map(Shared::Hairpin).for_each(&mut count);
            if is_cluster_ip(route) && !other.is_some_and(is_cluster_ip) {
                count(Shared::ClusterIp(route.destination.ip));
            }
        }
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

    /// Adds to a result of [`Self::next`] the seats that have come (1) or gone (-1).
    pub fn count_seats(&mut self, maps: impl Iterator<Item = SeatMap>, step: isize) {
        maps.for_each(|map| *self.shared.entry(Shared::Seats(map)).or_insert(0) += step);
    }

    /// The maps of seats that the routes in `next` use, and whether the table has each before and after.
    pub fn seat_maps(&self, next: &Self) -> impl Iterator<Item = (SeatMap, [bool; 2])> {
        next.shared.iter().filter_map(|(shared, more)| {
            let Shared::Seats(map) = shared else {
                return None;
            };
            let before = self.shared.get(shared).copied().unwrap_or(0);
            Some((*map, [before > 0, before + more > 0]))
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
        let (lookups, optional) = (Lookup::of(route), &mut self.optional);
        let mut need = |it| adjust(optional.entry(it).or_default(), step);
        let is_sized = lookups.iter().all(|it| it.tier == Tier::Port);
        for (count, counts) in [
            (&mut self.frontends, is_sized),
            (&mut self.node_ports, route.kind() == FrontendKind::NodePort),
            (&mut self.with_affinity, route.pool.affinity().is_some()),
        ] {
            adjust(count, step * isize::from(counts));
        }
        for (view, pool) in View::pools(route) {
            let slots = slot_count(pool) as isize * isize::from(is_sized);
            adjust(&mut self.backends[view as usize], step * slots);
            for &lookup in &lookups {
                let picker =
                    Draw::of(pool).map(|it| Optional::Picker(Picker::new(lookup, view, it)));
                let affinity = pool.affinity().map(|_| Optional::Affinity(lookup, view));
                picker.into_iter().chain(affinity).for_each(&mut need);
            }
        }
        if !is_sized {
            lookups
                .iter()
                .copied()
                .map(Optional::Lookup)
                .for_each(&mut need);
        }
        route.direct.iter().for_each(|_| need(Optional::Direct));
        terms::needs(route, &lookups, need);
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
        let is_worth_keeping = |optional: &&Optional| match optional {
            _ if self.with_affinity > MANY_WITH_AFFINITY => true,
            // The kernel walks a map for each new chain that uses it. There is a fixed number of them.
            Optional::Picker(picker) if picker.lookup.tier == Tier::Port => {
                let [old, new] = [current.sizes, sizes].map(|it| it.backends[picker.view as usize]);
                old == new && new > 4 * SMALLEST_SIZE
            }
            _ => false,
        };
        let idle = current.optional.iter().filter(is_worth_keeping);
        let optional = self.optional.keys().chain(idle).copied().collect();
        Shape {
            sizes,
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
