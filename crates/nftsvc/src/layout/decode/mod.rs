//! Turns a table into routes and their placement, from which the writer starts.
//!
//! It reads layouts 1 and 2. The first has fewer sets, and the two places in which it says something
//! in another way are marked. Recorded tables of each layout hold this reader to them.
//!
//! Somebody may have edited the table. What makes no sense is left out, and so goes with the next
//! commit; where the rest can be read in two ways, it is read in the one that lets less through.

mod lists;
mod pools;

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;
use nftwire::SetId;
use nftwire::prelude::*;

use super::address_map::AddressMap;
use super::keys::proto;
use super::names::{Key, LAST_AFFINITY_ID, NAMES, Pair};
use super::placement::Placement;
use super::ranges::Ranges;
use super::terms::{EXTERNAL, Flag, HAS_RANGES, KINDS, LOCAL_POLICY, NO_ENDPOINTS};
use super::terms::{MASQUERADES_PODS, OWN_SOURCE, Purpose};
use super::tier::{Piece, Tier};
use super::view::View;
use crate::model::identity::unescape;
use crate::model::{AddrPort, Destination, FrontendKind, Protocol};
use crate::networks;
use crate::plan::{Client, Direct, OwnSource, Route, Terms};
use pools::Pools;

/// The routes of a loaded table. Notes where they lie.
pub(super) fn routes(table: &Table, version: IpVersion, placement: &mut Placement) -> Vec<Route> {
    let last_id = table
        .get(&NAMES.state)
        .and_then(|it| it.get(&LAST_AFFINITY_ID));
    placement.last_id = last_id.unwrap_or(0);
    let lists = lists::read(table, version, placement);
    let ranges = Ranges::of(table);
    let mut routes = Vec::new();
    // A range is read from its first piece, and if two tiers have one, from the first of them.
    let mut seen = foldhash::HashSet::default();
    for tier in Tier::ALL {
        let Some(frontends) = table.get(&tier.sets().frontends) else {
            continue;
        };
        let mut reader = Reader::new(table, tier, Pools::new(table, tier, &lists));
        routes.reserve(frontends.len());
        routes.extend(frontends.iter().filter_map(|element| {
            let (to, piece) = ranges.find(tier, element.key())?;
            let is_first = piece.offset == 0 && (!to.is_range() || seen.insert(to));
            let owner = element
                .get_comment()
                .filter(|_| is_first && to.version() == version);
            let service = unescape(owner?)?;
            Some(reader.route(service, to, piece, placement))
        }));
    }
    routes
}

/// The sets of one tier.
struct Reader<'a> {
    table: &'a Table,
    pools: Pools<'a>,
    /// The sets of [`FLAGS`].
    flags: [Option<&'a Set<Key>>; 6],
    cluster_ips: Option<&'a Set<IpAddr>>,
    hairpin: Option<&'a Set<(IpAddr, IpAddr)>>,
    /// By [`Purpose`].
    networks: [HashMap<Key, Vec<IpNet>>; 2],
    counted: HashMap<Key, Vec<(AddrPort, ())>>,
    direct: HashMap<Key, Vec<(AddrPort, u16)>>,
}

static FLAGS: [&Flag; 6] = [
    &EXTERNAL,
    &LOCAL_POLICY,
    &HAS_RANGES,
    &NO_ENDPOINTS,
    &OWN_SOURCE,
    &MASQUERADES_PODS,
];

impl<'a> Reader<'a> {
    fn new(table: &'a Table, tier: Tier, pools: Pools<'a>) -> Self {
        let counted = table.get(&tier.sets().endpoint_counts).into_iter();
        let direct = table
            .get(&NAMES.direct_endpoints)
            .filter(|_| tier == Tier::Port);
        let weights = direct.into_iter().flat_map(Map::iter);
        Self {
            table,
            pools,
            flags: FLAGS.map(|flag| table.get(flag.id(tier))),
            cluster_ips: table.get(&NAMES.cluster_ips),
            hairpin: table.get(&NAMES.hairpin).filter(|set| !set.is_empty()),
            networks: Purpose::ALL.map(|purpose| networks(table, tier, purpose)),
            counted: by_frontend(counted.flat_map(Set::iter).map(|it| (it.key(), ()))),
            direct: by_frontend(weights.map(|it| (it.key(), it.value()))),
        }
    }

    fn route(
        &mut self,
        service: Arc<str>,
        to: Destination,
        piece: Piece,
        placement: &mut Placement,
    ) -> Route {
        let key = piece.key;
        let [external, local, guarded, refuses, own, pods] =
            self.flags.map(|set| set?.element(&key));
        let has_endpoints = |&view: &View| self.pools.slots(piece, view).next().is_some();
        let comment = external.and_then(|it| it.get_comment());
        let is_cluster_ip = || self.cluster_ips.is_some_and(|set| set.contains(&to.ip));
        let kind = match KINDS.into_iter().find(|it| Some(it.1) == comment) {
            Some((kind @ FrontendKind::HostPort, _)) => kind,
            _ if to.is_on_node() => FrontendKind::NodePort,
            Some((kind, _)) => kind,
            None if external.is_some() => FrontendKind::ExternalIp,
            None if is_cluster_ip() || has_endpoints(&View::ClusterIp) => FrontendKind::ClusterIp,
            None => FrontendKind::ExternalIp,
        };
        let mut terms = Terms::plain(kind, local.is_some());
        let [allowed, masqueraded] = self.networks.each_mut().map(|it| it.remove(&key));
        let allowed = allowed.or(guarded.map(|_| Vec::new()));
        terms.sources = allowed.map(|ranges| networks::outermost(ranges).into());
        if own.is_some() || kind == FrontendKind::HostPort {
            terms.own_source = Some(Box::new(OwnSource {
                masquerades_pods: pods.is_some(),
                masqueraded: networks::outermost(masqueraded.unwrap_or_default()).into(),
                address: AddressMap::sources(piece.lookup()).get(self.table, piece.slot(0)),
            }));
        }

        // A set that has lost the frontend, or gained it, must not cost it its endpoints.
        let own = View::for_client(terms.masquerading, Client::Node);
        let mut views = [own, View::ClusterIp, View::External, View::Inside].into_iter();
        let view = views.find(has_endpoints).unwrap_or(own);
        let pool = self.pools.read(piece, view, (to, 0), placement);
        let outside = local.map(|_| self.pools.read(piece, View::Outside, (to, 1), placement));
        let buckets = self
            .table
            .get(&NAMES.direct)
            .filter(|_| piece.tier == Tier::Port);
        let buckets = buckets
            .and_then(|map| map.get(&key))
            .filter(|it| *it <= 1 << 16);
        let mut route = Route {
            service,
            destination: to,
            terms,
            pool,
            outside: outside.map(Box::new),
            refuses: refuses.is_some(),
            hairpins: Default::default(),
            counted: Box::default(),
            direct: buckets.map(|hash_buckets| {
                let endpoints = sorted(self.direct.remove(&key).unwrap_or_default());
                Box::new(Direct {
                    endpoints,
                    hash_buckets,
                })
            }),
        };
        let may_return = |&ip: &IpAddr| self.hairpin.is_some_and(|set| set.contains(&(ip, ip)));
        route.hairpins = sorted(
            route
                .all_endpoints()
                .map(|it| it.ip)
                .filter(may_return)
                .collect(),
        );
        if let Some(counted) = self.counted.remove(&key) {
            let counted = counted.into_iter().map(|it| piece.endpoint(it.0));
            route.counted = sorted(counted.filter(|it| !route.reaches(it)).collect());
        }
        route
    }
}

fn by_frontend<T>(pairs: impl Iterator<Item = (Pair, T)>) -> HashMap<Key, Vec<(AddrPort, T)>> {
    let mut lists = HashMap::<_, Vec<_>>::default();
    for ((address, protocol, first, ip, port), value) in pairs {
        let list = lists.entry((address, protocol, first)).or_default();
        list.push((AddrPort { ip, port }, value));
    }
    lists
}

/// From sets with names like `allow-tcp-24`.
fn networks(table: &Table, tier: Tier, purpose: Purpose) -> HashMap<Key, Vec<IpNet>> {
    let (mut lists, start) = (HashMap::<_, Vec<_>>::default(), tier.name(purpose.name()));
    let sets = table.sets().filter_map(|it| {
        let (name, prefix) = it
            .name()
            .strip_prefix(&start)?
            .strip_prefix('-')?
            .split_once('-')?;
        let mut protocols = Protocol::WITH_PORTS.into_iter().chain([Protocol::Any]);
        let protocol = proto(protocols.find(|it| it.to_string() == name)?);
        let set = table.get(&SetId::<(IpAddr, u16, IpAddr)>::new(it.name()))?;
        Some((set, protocol, prefix.parse().ok()?))
    });
    for (set, protocol, prefix) in sets {
        for (ip, port, source) in set.iter().map(|element| element.key()) {
            // The rule masks the source, so an element with host bits matches nothing.
            let network = IpNet::new(source, prefix).into_iter();
            let list = lists.entry((ip, protocol, port)).or_default();
            list.extend(network.filter(|it| *it == it.trunc()));
        }
    }
    lists
}

fn sorted<T: Ord, List: From<Vec<T>>>(mut items: Vec<T>) -> List {
    items.sort_unstable();
    items.dedup();
    items.into()
}
