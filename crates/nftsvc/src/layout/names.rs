//! The names of the sets that all routes share. They are part of the stored format.

use std::net::IpAddr;
use std::sync::LazyLock;

use nftwire::{MapId, Proto, SetId, Verdict};

use super::tier::Tier;
use super::view::View;

/// The layout that we write, as the table records it.
pub(super) const VERSION: u32 = 2;
pub(super) const TABLE_COMMENT: &str = "Services, managed by nftsvc";
/// The chains in which packets end: for their source, refused, or for want of an endpoint or a Service.
pub(super) const SOURCE_RANGES: &str = "source-ranges";
pub(super) const REFUSE: &str = "refuse";
pub(super) const UNSERVED: &str = "unserved";
pub(super) const UNASSIGNED: &str = "unassigned";
/// And for loopback, from another host.
pub(super) const LOOPBACK_GUARD: &str = "loopback-guard";
/// Keys of the map `state`.
pub(super) const LAYOUT_VERSION: u32 = 0;
pub(super) const LAST_AFFINITY_ID: u32 = 1;

/// A frontend, or a piece of one. A port on all of the node's addresses has the unspecified one.
pub(super) type Key = (IpAddr, Proto, u16);
/// A frontend and one of its endpoints.
pub(super) type Pair = (IpAddr, Proto, u16, IpAddr, u16);
/// A frontend and a number.
pub(super) type Slot = (IpAddr, Proto, u16, u32);

/// The sets that a table has once.
pub(super) struct Names {
    pub ranges: SetId<(IpAddr, Proto, u16, u16)>,
    pub direct: MapId<Key, u32>,
    pub direct_endpoints: MapId<Pair, u16>,
    pub cluster_ips: SetId<IpAddr>,
    pub service_cidrs: SetId<IpAddr>,
    pub node_port_ips: SetId<IpAddr>,
    pub host_port_ips: SetId<IpAddr>,
    pub hairpin: SetId<(IpAddr, IpAddr)>,
    pub equal_bytes: SetId<(u8, u8)>,
    pub affinity: SetId<(IpAddr, u32)>,
    pub lease: SetId<u32>,
    pub state: MapId<u32, u32>,
}

pub(super) static NAMES: LazyLock<Names> = LazyLock::new(|| Names {
    ranges: SetId::new("ranges"),
    direct: MapId::new("direct"),
    direct_endpoints: MapId::new("direct-endpoints"),
    cluster_ips: SetId::new("cluster-ips"),
    service_cidrs: SetId::new("service-cidrs"),
    node_port_ips: SetId::new("nodeport-ips"),
    host_port_ips: SetId::new("hostport-ips"),
    hairpin: SetId::new("hairpin"),
    equal_bytes: SetId::new("equal-bytes"),
    affinity: SetId::new("affinity"),
    lease: SetId::new("lease"),
    state: MapId::new("state"),
});

/// The sets that it has for each tier. The arrays of four are indexed by [`View`].
pub(super) struct TierNames {
    pub frontends: SetId<Key>,
    /// Not in a tier that keeps the port.
    pub backends: [MapId<Slot, (IpAddr, u16)>; 4],
    pub dispatch: [MapId<Key, Verdict>; 4],
    pub pickers: SetId<Slot>,
    /// One for each of a route's two pools.
    pub departed: [SetId<Pair>; 2],
    pub frontend_counts: SetId<Key>,
    pub endpoint_counts: SetId<Pair>,
}

impl Tier {
    pub fn sets(self) -> &'static TierNames {
        static ALL: LazyLock<[TierNames; 6]> = LazyLock::new(|| Tier::ALL.map(names));
        &ALL[self as usize]
    }
}

fn names(tier: Tier) -> TierNames {
    let of_views = |name| View::ALL.map(|view| tier.name(&view.name(name)));
    TierNames {
        frontends: SetId::new(tier.name("frontends")),
        backends: of_views("backends").map(MapId::new),
        dispatch: of_views("dispatch").map(MapId::new),
        pickers: SetId::new(tier.name("pickers")),
        departed: ["departed", "outside-departed"].map(|it| SetId::new(tier.name(it))),
        frontend_counts: SetId::new(tier.name("frontend-counts")),
        endpoint_counts: SetId::new(tier.name("endpoint-counts")),
    }
}
