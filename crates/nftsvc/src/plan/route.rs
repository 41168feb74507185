//! What a frontend means. A new property of frontends is a field of [`Terms`], and a [`Feature`].

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;
use smallvec::SmallVec;

use super::direct::Direct;
use super::masquerade::{Masquerading, OwnSource};
use super::pool::{Choice, Pool};
use super::sorted::Sorted;
use super::sources::{self, Ranges};
use crate::model::{AddrPort, Balancing, Config, Destination, Frontend, FrontendKind};
use crate::model::{Policy, Port, Protocol, SourceTranslation};

/// The routes of Services that have any, by short id, each list sorted by destination.
pub(crate) type Routes = foldhash::HashMap<Arc<str>, Arc<[Route]>>;

/// What one frontend does, with policies, hints, readiness and conflicts resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub(crate) service: Arc<str>,
    pub(crate) destination: Destination,
    pub(crate) terms: Terms,
    pub(crate) pool: Pool,
    pub(crate) outside: Option<Box<Pool>>,
    pub(crate) refuses: bool,
    pub(crate) hairpins: Sorted<IpAddr>,
    /// If connections are counted: the sorted endpoints that are in no pool, and keep their count.
    pub(crate) counted: Box<[AddrPort]>,
    pub(crate) direct: Option<Box<Direct>>,
}

/// The part of a route that does not depend on the endpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub kind: FrontendKind,
    pub has_outside_pool: bool,
    pub masquerading: Masquerading,
    pub own_source: Option<Box<OwnSource>>,
    pub sources: Ranges,
}

impl Terms {
    /// With no optional property. Readers of older layouts, which had fewer, start from this.
    pub fn plain(kind: FrontendKind, has_outside_pool: bool) -> Self {
        Self {
            kind,
            has_outside_pool,
            masquerading: Masquerading::of(kind, has_outside_pool),
            own_source: None,
            sources: None,
        }
    }

    pub(super) fn of(port: &Port, at: &Frontend, version: IpVersion, config: &Config) -> Self {
        let has_outside_pool = at.kind != FrontendKind::ClusterIp && at.policy == Policy::Local;
        let mut terms = Self::plain(at.kind, has_outside_pool);
        terms.sources = sources::allowed(port, at, version, config);
        terms.own_source = OwnSource::of(at, version).map(Box::new);
        terms
    }

    /// Takes in what `other` forbids: a frontend that repeats this one, or an invalid Service's new one.
    pub(super) fn tighten(&mut self, other: &Self) {
        // No `..`, so that a new field does not compile until somebody has decided whether it counts.
        let Self {
            kind: _,
            has_outside_pool: _,
            masquerading: _,
            own_source: _,
            sources,
        } = other;
        self.sources = sources::tighter(self.sources.take(), sources.as_deref());
    }
}

/// Something that a [`Route`] needs of a datapath. See [`Route::features`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Only the [sources](Route::sources) may connect.
    SourceRanges,
    /// A client [keeps its endpoint](Route::affinity).
    Affinity,
    /// A [consistent hash](Route::balancing) chooses the endpoint.
    Hashing,
    /// Every client is masqueraded.
    Masquerade,
    /// Outside clients have [endpoints of their own](Route::outside_endpoints), and only the node
    /// is masqueraded.
    LocalPolicy,
    /// [Some endpoints](Route::hairpin_addresses) are masqueraded when they reach themselves.
    Hairpin,
    /// Clients are [refused](Route::refuses).
    Refusal,
    /// The endpoints have unequal [shares](Route::shares).
    Weights,
    /// The destination is a [range of ports](Destination::last_port) or a whole address.
    PortRange,
    /// It is a host port, or has its own [source translation](Route::source_translation).
    SourceTranslation,
}

impl Route {
    /// The id of the owner, [shortened](crate::Service::new) if it is very long.
    pub fn service(&self) -> &str {
        &self.service
    }

    /// Where clients send to.
    pub fn destination(&self) -> Destination {
        self.destination
    }

    /// What kind of frontend this is.
    pub fn kind(&self) -> FrontendKind {
        self.terms.kind
    }

    /// The endpoints that take new connections, sorted.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.pool.addresses()
    }

    /// The endpoints that clients from outside the cluster get instead, under an external
    /// [`Policy::Local`].
    pub fn outside_endpoints(&self) -> Option<Vec<SocketAddr>> {
        self.outside.as_deref().map(Pool::addresses)
    }

    /// The [endpoints](Self::endpoints), each with how many of the kernel's slots or buckets it has.
    /// With affinity there are also those with 0, which only keep their clients.
    pub fn shares(&self) -> Vec<(SocketAddr, u32)> {
        self.pool.shares()
    }

    /// The same for the [outside endpoints](Self::outside_endpoints).
    pub fn outside_shares(&self) -> Option<Vec<(SocketAddr, u32)>> {
        self.outside.as_deref().map(Pool::shares)
    }

    /// Which source address the endpoints see.
    pub fn source_translation(&self) -> SourceTranslation {
        let own = self.terms.own_source.as_ref();
        own.map_or(SourceTranslation::Automatic, |own| own.told())
    }

    /// What a second datapath needs, if the Service asks for [direct](crate::Forwarding::Direct)
    /// forwarding here. It is no [`Feature`], since the route means the same without it.
    pub fn direct(&self) -> Option<&Direct> {
        self.direct.as_deref()
    }

    /// Whether clients are refused, as the port has no usable endpoint on any node. Otherwise a
    /// client for which there is no endpoint is dropped.
    pub fn refuses(&self) -> bool {
        self.refuses
    }

    /// The only networks that may connect, or `None` for everybody.
    pub fn sources(&self) -> Option<&[IpNet]> {
        self.terms.sources.as_deref()
    }

    /// The affinity timeout. A route without endpoints has none.
    pub fn affinity(&self) -> Option<Duration> {
        Some(self.pool.affinity()?.timeout).filter(|it| !it.is_zero())
    }

    /// How a new client's endpoint is chosen.
    pub fn balancing(&self) -> Balancing {
        match &self.pool.choice {
            Choice::Hashing(hashing) => hashing.by,
            _ => Balancing::Random,
        }
    }

    /// The sorted addresses of the endpoints that may be clients of this route too, and are then
    /// masqueraded when they reach themselves. A route that was read from the kernel may list more
    /// than need be.
    pub fn hairpin_addresses(&self) -> &[IpAddr] {
        &self.hairpins
    }

    /// What the route needs, beyond drawing one of its [endpoints](Self::endpoints) with equal odds
    /// and masquerading as at a [cluster IP](Config::unmasqueraded_networks).
    ///
    /// A second datapath should name the features that it accepts, and leave every other route to
    /// nftables. It then stays right when a release adds a feature.
    ///
    /// ```
    /// # use nftsvc::{Feature, Route};
    /// fn is_mine(route: &Route) -> bool {
    ///     route.features().all(|it| matches!(it, Feature::Hairpin | Feature::Hashing))
    /// }
    /// ```
    pub fn features(&self) -> impl Iterator<Item = Feature> + use<> {
        // No `..` and no `_ =>`, so that nothing new compiles until it is given a feature.
        let Self {
            service: _,
            destination,
            terms,
            pool,
            outside: _,
            refuses,
            hairpins,
            counted: _,
            direct: _,
        } = self;
        let Terms {
            kind: _,
            has_outside_pool,
            masquerading,
            own_source,
            sources,
        } = terms;
        let Pool {
            endpoints: _,
            choice,
        } = pool;
        let all = [
            (Feature::SourceRanges, sources.is_some()),
            match choice {
                Choice::Random | Choice::Weighted(_) => (Feature::Hashing, false),
                Choice::Hashing(_) => (Feature::Hashing, true),
                Choice::Affinity(_) => (Feature::Affinity, self.affinity().is_some()),
            },
            (
                Feature::Masquerade,
                *masquerading == Masquerading::All && own_source.is_none(),
            ),
            (Feature::LocalPolicy, *has_outside_pool),
            (Feature::Hairpin, !hairpins.is_empty()),
            (Feature::Refusal, *refuses),
            (Feature::Weights, pool.weights().is_some()),
            (
                Feature::PortRange,
                destination.is_range() || destination.protocol == Protocol::Any,
            ),
            (Feature::SourceTranslation, own_source.is_some()),
        ];
        (all.into_iter()).filter_map(|(feature, needed)| needed.then_some(feature))
    }

    /// The first pool, and then that of outside clients if there is one.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &Pool> + Clone {
        std::iter::once(&self.pool).chain(self.outside.as_deref())
    }

    /// Those of both pools, so one may come twice.
    pub(crate) fn all_endpoints(&self) -> impl Iterator<Item = &AddrPort> + Clone {
        self.pools().flat_map(Pool::reachable)
    }

    /// Whether a connection can be sent to this endpoint.
    pub(crate) fn reaches(&self, endpoint: &AddrPort) -> bool {
        self.pools().any(|pool| pool.reaches(endpoint))
    }

    /// Whether a packet that is sent to this endpoint may keep its destination.
    pub(crate) fn is_itself(&self, endpoint: &AddrPort) -> bool {
        let to = self.destination;
        endpoint.port == to.port && (to.is_on_node() || endpoint.ip == to.ip)
    }

    /// The route to a destination, among routes that are sorted by theirs.
    pub(crate) fn find(routes: &[Self], destination: Destination) -> Option<&Self> {
        let found = routes.binary_search_by_key(&destination, |route| route.destination);
        routes.get(found.ok()?)
    }

    /// Sorted routes as they are kept. Most Services have one, which is spared a `Vec`.
    pub(crate) fn share(routes: SmallVec<[Self; 1]>) -> Arc<[Self]> {
        match routes.into_inner() {
            Ok(one) => Arc::new(one),
            Err(several) => several.into_vec().into(),
        }
    }

    /// Those of `all` that have this IP version.
    pub(crate) fn of_version(
        all: &[Self],
        version: IpVersion,
    ) -> impl Iterator<Item = &Self> + Clone {
        (all.iter()).filter(move |route| route.destination.version() == version)
    }
}
