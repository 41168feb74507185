//! All that a table says of a frontend but for its endpoints: the sets, their elements and the rules
//! that check them. A new property of frontends goes here.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use nftwire::prelude::*;
use nftwire::{ChainId, SetId};

use super::address_map::AddressMap;
use super::arrival::by_original;
use super::keys::{Lookup, add_chain, declared, for_protocol};
use super::lease::while_held;
use super::names::{Key, SOURCE_RANGES};
use super::shape::{Optional, Shape};
use super::source_lists;
use super::tier::{Piece, Tier};
use crate::model::{Config, FrontendKind, Protocol};
use crate::plan::Route;

/// The comments in the set `external`. A frontend without one is an external IP or a node port.
pub(super) const KINDS: [(FrontendKind, &str); 2] = [
    (FrontendKind::LoadBalancer, "load balancer"),
    (FrontendKind::HostPort, "host port"),
];

/// A set of the frontends for which something holds.
pub(super) struct Flag {
    ids: LazyLock<[SetId<Key>; 6]>,
    about: &'static str,
    holds: fn(&Route) -> bool,
    /// What a table must need to have the set.
    only_with: Option<Optional>,
}

pub(super) static EXTERNAL: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("external", SetId::new)),
    about: "Frontends that are not cluster IPs",
    holds: |route| route.kind() != FrontendKind::ClusterIp,
    only_with: None,
};
pub(super) static LOCAL_POLICY: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("local-policy", SetId::new)),
    about: "External frontends that keep outside clients on this node",
    holds: |route| route.terms.has_outside_pool,
    only_with: None,
};
pub(super) static HAS_RANGES: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("firewall", SetId::new)),
    about: "Frontends with source ranges",
    holds: |route| route.sources().is_some(),
    only_with: None,
};
pub(super) static NO_ENDPOINTS: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("no-endpoints", SetId::new)),
    about: "Frontends that refuse, for want of endpoints on any node",
    holds: Route::refuses,
    only_with: None,
};
pub(super) static OWN_ENDPOINT: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("own-endpoint", SetId::new)),
    about: "Frontends that may translate a packet to where it was going",
    holds: is_own_endpoint,
    only_with: None,
};
pub(super) static HOST_PORTS: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("host-ports", SetId::new)),
    about: "Frontends on all of the node's addresses",
    holds: |route| route.kind() == FrontendKind::HostPort && route.destination.is_on_node(),
    only_with: Some(Optional::HostPorts),
};
pub(super) static OWN_SOURCE: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("own-source", SetId::new)),
    about: "Frontends that say themselves who is masqueraded",
    holds: |route| route.terms.own_source.is_some(),
    only_with: Some(Optional::OwnSource),
};
pub(super) static MASQUERADES_PODS: Flag = Flag {
    ids: LazyLock::new(|| Tier::each("masquerade-pods", SetId::new)),
    about: "Those of them that masquerade pods",
    holds: |route| (route.terms.own_source.as_ref()).is_some_and(|own| own.masquerades_pods),
    only_with: Some(Optional::OwnSource),
};
static FLAGS: [&Flag; 8] = [
    &EXTERNAL,
    &LOCAL_POLICY,
    &HAS_RANGES,
    &NO_ENDPOINTS,
    &OWN_ENDPOINT,
    &HOST_PORTS,
    &OWN_SOURCE,
    &MASQUERADES_PODS,
];

impl Flag {
    pub fn id(&self, tier: Tier) -> &SetId<Key> {
        &self.ids[tier as usize]
    }

    /// The beginning of a rule for untranslated packets to such a frontend.
    pub fn found(&self, lookup: Lookup) -> Rule {
        Rule::new().when(lookup.fields().in_set(self.id(lookup.tier)))
    }

    /// The beginnings of the rules for such packets at any time.
    pub fn sent_to(&self, lookup: Lookup) -> impl Iterator<Item = Rule> + Clone {
        lookup.sent_to(self.id(lookup.tier))
    }
}

/// The kernel does not flag a translation that changes nothing, so it looks like a miss.
fn is_own_endpoint(route: &Route) -> bool {
    // The flag also has a true miss dropped, before it could be refused.
    !route.refuses && route.all_endpoints().any(|it| route.is_itself(it))
}

/// What a frontend lists networks of clients for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    Allow,
    Masquerade,
}

impl Purpose {
    pub const ALL: [Self; 2] = [Self::Allow, Self::Masquerade];

    pub fn name(self) -> &'static str {
        ["allow", "masquerade"][self as usize]
    }

    fn of(self, route: &Route) -> &[IpNet] {
        match self {
            Self::Allow => route.sources().unwrap_or_default(),
            Self::Masquerade => (route.terms.own_source.as_ref()).map_or(&[], |it| &it.masqueraded),
        }
    }
}

/// The networks of one protocol and prefix length. One interval set for all would be copied whole by
/// every commit that touches it, and fills in quadratic time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Networks(Purpose, Lookup, Protocol, u8);

pub(super) fn networks_id(
    purpose: Purpose,
    tier: Tier,
    protocol: Protocol,
    prefix: u8,
) -> SetId<(IpAddr, u16, IpAddr)> {
    SetId::new(tier.name(&format!("{}-{protocol}-{prefix}", purpose.name())))
}

/// Tells `need` of the optional sets that the terms of a route are in.
pub(super) fn needs(route: &Route, lookups: &[Lookup], mut need: impl FnMut(Optional)) {
    let optional = FLAGS
        .iter()
        .filter(|it| it.only_with.is_some() && (it.holds)(route));
    optional.filter_map(|it| it.only_with).for_each(&mut need);
    if route.destination.is_on_node() && route.sources().is_some() {
        // A node port has those of a host port that repeats it.
        need(Optional::HostPorts);
    }
    if (route.terms.own_source.as_ref()).is_some_and(|own| own.address.is_some()) {
        need(Optional::SourceAddresses);
    }
    for purpose in Purpose::ALL {
        // The chain `guard` has rules for the protocols that have a set, so even no range needs one.
        let is_closed = purpose == Purpose::Allow && route.sources().is_some_and(<[_]>::is_empty);
        let none = is_closed.then(|| IpNet::from(route.destination.ip));
        for network in purpose.of(route).iter().chain(&none) {
            let (protocol, prefix) = (route.destination.protocol, network.prefix_len());
            let networks =
                |&lookup| Optional::Networks(Networks(purpose, lookup, protocol, prefix));
            lookups.iter().map(networks).for_each(&mut need);
        }
    }
}

pub(super) fn declare(table: &mut Table, version: IpVersion, tier: Tier, shape: &Shape) {
    for flag in FLAGS
        .iter()
        .filter(|it| it.only_with.is_none_or(|it| shape.has(it)))
    {
        table.add_set(Set::new(flag.id(tier).name(), declared(version)).comment(flag.about));
    }
    if shape.has(Optional::SourceAddresses) {
        for lookup in shape
            .lookups(version)
            .into_iter()
            .filter(|it| it.tier == tier)
        {
            AddressMap::sources(lookup).declare(
                table,
                version,
                "What clients get in place of the node's address",
            );
        }
    }
    for Networks(purpose, _, protocol, prefix) in shape.networks().filter(|it| it.1.tier == tier) {
        let fields = (version.daddr(), th::DPORT, version.saddr());
        let set = Set::new(networks_id(purpose, tier, protocol, prefix).name(), fields);
        let what = ["Source ranges", "Masqueraded networks"][purpose as usize];
        table.add_set(set.comment(format!("{what} that are a /{prefix}")));
        if (purpose, tier) == (Purpose::Allow, Tier::Port) {
            source_lists::declare(table, version);
        }
    }
}

/// Whether [`put`] writes the same for both routes.
pub(super) fn are_same(a: &Route, b: &Route) -> bool {
    a.terms == b.terms && FLAGS.iter().all(|flag| (flag.holds)(a) == (flag.holds)(b))
}

pub(super) fn put(table: &mut Table, route: &Route, piece @ Piece { tier, key, .. }: Piece) {
    for flag in FLAGS.iter().filter(|flag| (flag.holds)(route)) {
        let element = table[flag.id(tier)].insert(key);
        let kind = KINDS.iter().find(|it| it.0 == route.kind());
        if let Some((_, comment)) = kind.filter(|_| std::ptr::eq(*flag, &EXTERNAL)) {
            element.comment(comment);
        }
    }
    if let Some(address) = route.terms.own_source.as_ref().and_then(|own| own.address) {
        AddressMap::sources(piece.lookup()).insert(table, piece.slot(0), address);
    }
    source_lists::put(table, piece, Purpose::Allow.of(route));
    for purpose in Purpose::ALL {
        // Making a name costs more than an element.
        for run in purpose
            .of(route)
            .chunk_by(|a, b| a.prefix_len() == b.prefix_len())
        {
            let id = networks_id(
                purpose,
                tier,
                route.destination.protocol,
                run[0].prefix_len(),
            );
            let set = &mut table[&id];
            (run.iter()).for_each(|network| _ = set.insert((key.0, key.2, network.addr())));
        }
    }
}

/// The beginnings of the rules that match a client in one of its frontend's networks.
pub(super) fn listed(
    purpose: Purpose,
    lookup: Lookup,
    shape: &Shape,
) -> impl Iterator<Item = Rule> {
    let sets = shape
        .networks()
        .filter(move |it| (it.0, it.1) == (purpose, lookup));
    sets.map(Networks::start)
}

impl Networks {
    fn start(self) -> Rule {
        let Self(purpose, lookup, protocol, prefix) = self;
        let source = lookup.version.original_saddr();
        let source = match IpNet::new(lookup.version.unspecified(), prefix) {
            Ok(it) if prefix < it.max_prefix_len() => source.and(it.netmask()),
            _ => source,
        };
        let (address, _, port) = lookup.original_fields();
        let set = networks_id(purpose, lookup.tier, protocol, prefix);
        for_protocol(protocol).when((address, port, source).in_set(&set))
    }
}

/// The optional sets of terms that a table from the kernel has rules for.
pub(super) fn present(table: &Table, version: IpVersion) -> Vec<Optional> {
    let has = |name: &str| table.set(name).is_some();
    let flags = FLAGS.iter().filter(|it| has(it.id(Tier::Port).name()));
    let mut all = Vec::from_iter(flags.filter_map(|it| it.only_with));
    all.extend(has("source-addresses").then_some(Optional::SourceAddresses));
    let shared = table
        .chains()
        .filter(|it| !it.name().starts_with("affinity-"));
    let rules = Vec::from_iter(shared.flat_map(Chain::rules).map(Rule::statements));
    for name in table.sets().map(|set| set.name()) {
        let Some(Ok(prefix)) = name.rsplit('-').next().map(str::parse) else {
            continue;
        };
        let protocols = Protocol::WITH_PORTS.into_iter().chain([Protocol::Any]);
        let named = protocols.filter(|it| name.contains(&format!("-{it}-")));
        for (protocol, purpose) in named.flat_map(|it| Purpose::ALL.map(|purpose| (it, purpose))) {
            let lookups = Lookup::all(version)
                .filter(|it| networks_id(purpose, it.tier, protocol, prefix).name() == name);
            let networks = lookups.map(|lookup| Networks(purpose, lookup, protocol, prefix));
            let is_read = |it: &Networks| {
                let start = it.start();
                rules
                    .iter()
                    .any(|rule| rule.starts_with(start.statements()))
            };
            all.extend(networks.filter(is_read).map(Optional::Networks));
        }
    }
    all
}

/// A node port has no source ranges.
fn may_have_ranges(lookup: Lookup, shape: &Shape) -> bool {
    !lookup.on_node || shape.has(Optional::HostPorts)
}

/// What a packet passes after `frontends` is read and before `backends` is. So one that finds both
/// meets this check too, also while its Service comes and goes.
pub(super) fn check(lookup: Lookup, shape: &Shape) -> Option<Rule> {
    let check = HAS_RANGES.found(lookup).jump(&lookup.chain(SOURCE_RANGES));
    may_have_ranges(lookup, shape).then_some(check)
}

/// Adds the chains that [`check`] leads to. Returns the one that checks again, for a packet that was
/// checked as one Service's and translated as the next's.
pub(super) fn add_chains(
    table: &mut Table,
    config: &Config,
    version: IpVersion,
    shape: &Shape,
) -> ChainId {
    let mut lookups = shape.lookups(version);
    let last = lookups.iter().rposition(|&it| may_have_ranges(it, shape));
    lookups.truncate(last.map_or(0, |it| it + 1));
    let rules = by_original(
        table,
        "guard",
        &lookups,
        (config, shape),
        |table, lookup| {
            let mut rules = Vec::new();
            if may_have_ranges(lookup, shape) {
                let allowed = listed(Purpose::Allow, lookup, shape).map(Rule::ret);
                let all = allowed.chain([Rule::new().drop()]);
                let ranges = add_chain(table, lookup.chain(SOURCE_RANGES), all);
                let sets = shape
                    .networks()
                    .filter(|it| (it.0, it.1) == (Purpose::Allow, lookup));
                let has_ranges = lookup.original_fields().in_set(HAS_RANGES.id(lookup.tier));
                let protocols = BTreeSet::from_iter(sets.map(|it| it.2)).into_iter();
                let guarded = protocols.map(|it| for_protocol(it).when(has_ranges.clone()));
                // Without the lease our ranges are stale, and must not overrule the proxy that took the packet.
                rules.extend(guarded.map(|rule| while_held(rule, config).jump(&ranges)));
            }
            if lookups.last() != Some(&lookup) || lookup.tier != Tier::Port {
                // The ranges of a wider frontend around it do not count.
                rules.extend(
                    lookup
                        .sent_to(&lookup.tier.sets().frontends)
                        .map(Rule::accept),
                );
            }
            rules
        },
    );
    let idle = rules.is_empty().then(|| Rule::new().accept());
    add_chain(table, ChainId::new("guard"), rules.into_iter().chain(idle))
}
