//! Writes routes and settings as elements, into tables that have their sets.

use nftwire::{IpVersion, Table, Verdict};

use super::address_map::AddressMap;
use super::keys::key;
use super::names::{LAST_AFFINITY_ID, LAYOUT_VERSION, NAMES, VERSION};
use super::pickers::Draw;
use super::placement::Placement;
use super::shape::{Shared, Sizes};
use super::tier::{Piece, Tier, is_shifted};
use super::view::View;
use super::{affinity, counters, ranges, terms};
use crate::model::identity::escape;
use crate::model::{AddrPort, Config, FrontendKind};
use crate::networks;
use crate::plan::{Pool, Route};

pub(super) fn put_settings(table: &mut Table, config: &Config, version: IpVersion) {
    let service_cidrs = networks::subtract(&config.service_cidrs, &config.left_alone_sorted);
    for (set, networks) in [
        (&NAMES.service_cidrs, service_cidrs),
        (&NAMES.node_port_ips, config.node_port_networks()),
    ] {
        for network in networks::of_version(&networks, version) {
            table[set].insert_net(network);
        }
    }
    let element = table[&NAMES.state].insert(LAYOUT_VERSION, VERSION);
    element.comment("layout version");
}

pub(super) fn put_last_affinity_id(table: &mut Table, placement: &Placement) {
    let element = table[&NAMES.state].insert(LAST_AFFINITY_ID, placement.last_id);
    element.comment("last affinity id");
}

pub(super) fn put_shared(table: &mut Table, shared: Shared) {
    match shared {
        Shared::ClusterIp(address) => _ = table[&NAMES.cluster_ips].insert(address),
        Shared::Hairpin(address) => _ = table[&NAMES.hairpin].insert((address, address)),
        // It comes and goes with the seats in it.
        Shared::Seats(_) => {}
    }
}

/// What leads a frontend's packets past the ladder.
fn put_choice(table: &mut Table, piece: Piece, view: View, pool: &Pool) {
    let sets = piece.tier.sets();
    if let Some(affinity) = pool.affinity() {
        let verdict = Verdict::jump(&affinity::chain_id(affinity));
        table[&sets.dispatch[view as usize]].insert(piece.key, verdict);
    }
    super::pickers::put_sole(table, piece, view, pool);
    let draw = Draw::of(pool);
    let any = (draw.is_some() || pool.affinity().is_some()).then_some(Draw::ANY);
    for draw in any.into_iter().chain(draw) {
        table[&sets.pickers].insert(piece.slot(draw.code(view)));
    }
}

/// Writes one side of an edit: the `slots` that change, and what the `other` side does not have.
pub(super) fn put_edit(
    table: &mut Table,
    route: &Route,
    other: &Route,
    slots: &[(usize, AddrPort)],
) {
    let view = View::of(route);
    for piece in Piece::of(route) {
        let map = &mut table[&piece.tier.sets().backends[view as usize]];
        for &(slot, AddrPort { ip, port }) in slots {
            map.insert(piece.slot(slot as u32), (ip, port));
        }
        put_choice(table, piece, view, &route.pool);
        counters::put(table, route, piece, || {
            route.pool.endpoints.without(&other.pool.endpoints)
        });
    }
}

/// A route, and where it lies.
#[derive(Clone, Copy)]
pub(super) struct Placed<'a>(pub &'a Route, pub &'a Placement);

impl<'a> Placed<'a> {
    /// Writes what belongs to this route alone. What is the same in `counterpart`, the route on the
    /// other side of a change, is left out.
    pub fn put(self, table: &mut Table, counterpart: Option<Placed<'_>>) {
        let route = self.0;
        let counterpart = counterpart.filter(|other| is_shifted(other.0) == is_shifted(route));
        let has_new_terms = counterpart.is_none_or(|other| !terms::are_same(other.0, route));
        ranges::put(table, route.destination);
        self.put_direct(table);
        for piece in Piece::of(route) {
            if has_new_terms {
                self.put_frontend(table, piece);
                terms::put(table, route, piece);
            }
            counters::put(table, route, piece, || {
                route.all_endpoints().chain(&route.counted).copied()
            });
            for (view, pool) in View::pools(route) {
                let same = counterpart.map_or(&[][..], |other| other.slots(view));
                self.put_slots(table, piece, view, same);
                put_choice(table, piece, view, pool);
            }
        }
    }

    fn put_direct(self, table: &mut Table) {
        let (Some(direct), to) = (self.0.direct(), key(self.0.destination)) else {
            return;
        };
        table[&NAMES.direct].insert(to, direct.hash_buckets);
        let endpoints = &mut table[&NAMES.direct_endpoints];
        for &(AddrPort { ip, port }, weight) in &direct.endpoints {
            endpoints.insert((to.0, to.1, to.2, ip, port), weight);
        }
    }

    /// Writes the route into those sets that are being replaced by ones of another size.
    pub fn put_resized(self, table: &mut Table, old: Sizes, new: Sizes) {
        if old.cluster_ips != new.cluster_ips && self.0.kind() == FrontendKind::ClusterIp {
            put_shared(table, Shared::ClusterIp(self.0.destination.ip));
        }
        let Some(piece) = Piece::of(self.0).next().filter(|it| it.tier == Tier::Port) else {
            return;
        };
        if old.frontends != new.frontends {
            self.put_frontend(table, piece);
        }
        for (view, _) in View::pools(self.0) {
            if old.backends[view as usize] != new.backends[view as usize] {
                self.put_slots(table, piece, view, &[]);
            }
        }
    }

    fn slots(self, view: View) -> &'a [AddrPort] {
        let pool = View::pools(self.0).enumerate().find(|it| it.1.0 == view);
        pool.map_or(&[], |(index, (_, pool))| {
            self.1.slots((self.0.destination, index), pool)
        })
    }

    fn put_frontend(self, table: &mut Table, piece: Piece) {
        let element = table[&piece.tier.sets().frontends].insert(piece.key);
        element.comment(escape(&self.0.service));
    }

    fn put_slots(self, table: &mut Table, piece: Piece, view: View, except: &[AddrPort]) {
        let slots = self.slots(view);
        if except.starts_with(slots) {
            return;
        }
        let mut except = except.iter();
        let changed = (0..).zip(slots).filter(|it| except.next() != Some(it.1));
        let changed = changed.map(|(slot, &to)| (piece.slot(slot), piece.target(to)));
        if piece.tier.keeps_port() {
            let map = AddressMap::backends(piece.lookup(), view);
            changed.for_each(|(slot, to)| map.insert(table, slot, to.ip));
        } else {
            let map = &mut table[&piece.tier.sets().backends[view as usize]];
            changed.for_each(|(slot, to)| _ = map.insert(slot, (to.ip, to.port)));
        }
    }
}
