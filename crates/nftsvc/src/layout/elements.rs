//! Writes routes and settings as elements, into tables that have their sets.

use nftwire::{IpVersion, Table, Verdict};

use super::keys::key;
use super::names::{LAST_AFFINITY_ID, LAYOUT_VERSION, NAMES, VERSION};
use super::pickers::Picker;
use super::placement::Placement;
use super::shape::{Shared, Sizes};
use super::view::View;
use super::{affinity, counters, terms};
use crate::model::identity::escape;
use crate::model::{AddrPort, Config, FrontendKind};
use crate::networks;
use crate::plan::Route;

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
        Shared::ClusterIp(address) => table[&NAMES.cluster_ips].insert(address),
        Shared::Hairpin(address) => table[&NAMES.hairpin].insert((address, address)),
    };
}

/// A route, and where it lies.
#[derive(Clone, Copy)]
pub(super) struct Placed<'a>(pub &'a Route, pub &'a Placement);

impl<'a> Placed<'a> {
    /// Writes what belongs to this route alone, and its affinity chains. What is the same in
    /// `counterpart`, the route on the other side of a change, is left out.
    pub fn put(self, table: &mut Table, counterpart: Option<Placed<'_>>) {
        let Self(route, placement) = self;
        if counterpart.is_none_or(|other| !terms::are_same(other.0, route)) {
            self.put_frontend(table);
            terms::put(table, route);
        }
        counters::put_route(table, route);
        for (view, pool) in View::pools(route) {
            self.put_slots(
                table,
                view,
                counterpart.map_or(&[], |other| other.slots(view)),
            );
            let verdict = if let Some(chain) = affinity::add_chain(table, route, pool, placement) {
                Verdict::jump(&chain)
            } else if let Some(picker) = Picker::of(route.destination, view, pool) {
                Verdict::goto(&picker.id())
            } else if pool.endpoints.is_empty() && terms::is_own_endpoint(route) {
                // Later on, a client that found no endpoint would pass for one that was sent to itself.
                Verdict::Drop
            } else {
                continue;
            };
            table[&NAMES.dispatch[view as usize]].insert(key(route.destination), verdict);
        }
    }

    /// Writes the route into those sets that are being replaced by ones of another size.
    pub fn put_resized(self, table: &mut Table, old: Sizes, new: Sizes) {
        if old.cluster_ips != new.cluster_ips && self.0.kind() == FrontendKind::ClusterIp {
            put_shared(table, Shared::ClusterIp(self.0.destination.ip));
        }
        if old.frontends != new.frontends {
            self.put_frontend(table);
        }
        for (view, _) in View::pools(self.0) {
            if old.backends[view as usize] != new.backends[view as usize] {
                self.put_slots(table, view, &[]);
            }
        }
    }

    fn slots(self, view: View) -> &'a [AddrPort] {
        let pool = View::pools(self.0).enumerate().find(|it| it.1.0 == view);
        pool.map_or(&[], |(index, (_, pool))| {
            self.1.slots((self.0.destination, index), pool)
        })
    }

    fn put_frontend(self, table: &mut Table) {
        let element = table[&NAMES.frontends].insert(key(self.0.destination));
        element.comment(escape(&self.0.service));
    }

    fn put_slots(self, table: &mut Table, view: View, except: &[AddrPort]) {
        let slots = self.slots(view);
        if except.starts_with(slots) {
            return;
        }
        let (address, protocol, port) = key(self.0.destination);
        let (map, mut except) = (&mut table[&NAMES.backends[view as usize]], except.iter());
        for (slot, to) in (0..).zip(slots).filter(|it| except.next() != Some(it.1)) {
            map.insert((address, protocol, port, slot), (to.ip, to.port));
        }
    }
}
