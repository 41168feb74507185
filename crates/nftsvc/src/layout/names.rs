//! The names of the sets that all routes share. They are part of the stored format.

use std::net::IpAddr;
use std::sync::LazyLock;

use nftwire::{MapId, Proto, SetId, Verdict};

use super::view::View;

/// The layout that we write, as the table records it.
pub(super) const VERSION: u32 = 1;
pub(super) const TABLE_COMMENT: &str = "Services, managed by nftsvc";
/// The chains in which packets end: for their source, for want of an endpoint, or of a Service.
pub(super) const SOURCE_RANGES: &str = "source-ranges";
pub(super) const UNSERVED: &str = "unserved";
pub(super) const UNASSIGNED: &str = "unassigned";
/// Keys of the map `state`.
pub(super) const LAYOUT_VERSION: u32 = 0;
pub(super) const LAST_AFFINITY_ID: u32 = 1;

/// A frontend. A node port has the unspecified address.
pub(super) type Key = (IpAddr, Proto, u16);
/// A frontend and one of its endpoints.
pub(super) type Pair = (IpAddr, Proto, u16, IpAddr, u16);
type Backends = MapId<(IpAddr, Proto, u16, u32), (IpAddr, u16)>;

/// The arrays of four are indexed by [`View`].
pub(super) struct Names {
    pub frontends: SetId<Key>,
    pub backends: [Backends; 4],
    pub dispatch: [MapId<Key, Verdict>; 4],
    pub cluster_ips: SetId<IpAddr>,
    pub service_cidrs: SetId<IpAddr>,
    pub node_port_ips: SetId<IpAddr>,
    pub hairpin: SetId<(IpAddr, IpAddr)>,
    pub equal_bytes: SetId<(u8, u8)>,
    /// One for each of a route's two pools.
    pub departed: [SetId<Pair>; 2],
    pub affinity: SetId<(IpAddr, u32)>,
    pub lease: SetId<u32>,
    pub state: MapId<u32, u32>,
    pub frontend_counts: SetId<Key>,
    pub endpoint_counts: SetId<Pair>,
}

pub(super) static NAMES: LazyLock<Names> = LazyLock::new(|| Names {
    frontends: SetId::new("frontends"),
    backends: View::ALL.map(|view| MapId::new(view.name("backends"))),
    dispatch: View::ALL.map(|view| MapId::new(view.name("dispatch"))),
    cluster_ips: SetId::new("cluster-ips"),
    service_cidrs: SetId::new("service-cidrs"),
    node_port_ips: SetId::new("nodeport-ips"),
    hairpin: SetId::new("hairpin"),
    equal_bytes: SetId::new("equal-bytes"),
    departed: ["departed", "outside-departed"].map(SetId::new),
    affinity: SetId::new("affinity"),
    lease: SetId::new("lease"),
    state: MapId::new("state"),
    frontend_counts: SetId::new("frontend-counts"),
    endpoint_counts: SetId::new("endpoint-counts"),
});
