//! The declarations of the sets.

use nftwire::{IpVersion, Map, Set, Table, numgen, th};

use super::keys::Lookup;
use super::names::NAMES;
use super::shape::Shape;
use super::terms;
use super::view::View;

pub(super) fn declare(table: &mut Table, version: IpVersion, shape: &Shape) {
    let names = &*NAMES;
    let [by_address, _] = Lookup::both(version);
    let (saddr, daddr) = (|| version.saddr(), || version.daddr());
    let number = || numgen::constant(0);

    let frontends = Set::new(names.frontends.name(), by_address.fields());
    let about = "Every frontend and its Service. A node port has the unspecified address";
    table.add_set(frontends.size(shape.sizes.frontends).comment(about));
    terms::declare_flags(table, by_address);
    for view in View::ALL {
        let pool = names.pool(view);
        let about = match view {
            View::ClusterIp => "Endpoints of cluster IPs, by frontend and slot",
            View::External => "Endpoints of other frontends, under a Cluster policy",
            View::Inside => "Endpoints for pods and the node under a Local policy",
            View::Outside => "Endpoints for outside clients under a Local policy",
        };
        let (address, protocol, port) = by_address.fields();
        let slot = (address, protocol, port, numgen::random(1));
        let backends = Map::new(pool.backends.name(), slot, (daddr(), th::DPORT)).comment(about);
        table.add_map(backends.size(shape.sizes.backends[view as usize]));
        let dispatch = Map::verdicts(pool.dispatch.name(), by_address.fields());
        table.add_map(dispatch.comment("Frontends with affinity, a hash or over 8 endpoints"));
    }
    (shape.optional.iter()).for_each(|&it| terms::declare_optional(table, version, it));

    let cluster_ips = Set::new(names.cluster_ips.name(), daddr()).size(shape.sizes.cluster_ips);
    table.add_set(cluster_ips.comment("Addresses whose other ports refuse"));
    for (id, about) in [
        (
            &names.service_cidrs,
            "Networks whose unassigned addresses drop",
        ),
        (
            &names.node_port_ips,
            "Networks in which the node's addresses serve node ports",
        ),
    ] {
        table.add_set(Set::new(id.name(), daddr()).intervals().comment(about));
    }
    let hairpin = Set::new(names.hairpin.name(), (saddr(), daddr()));
    table.add_set(hairpin.comment("Endpoints that may be sent to themselves"));
    let affinity = Set::new(names.affinity.name(), (saddr(), number()))
        .dynamic()
        .timeouts();
    let about = "Clients and the ids of their endpoints";
    table.add_set(affinity.size(shape.affinity_capacity).comment(about));
    table.add_map(Map::new(names.state.name(), number(), number()));
}
