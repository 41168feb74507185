//! What a frontend means. A new property of frontends is a field of [`Terms`], and a [`Feature`].

use std::cell::LazyCell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;
use smallvec::SmallVec;

use super::masquerade::Masquerading;
use super::sources::{self, Ranges};
use crate::model::{AddrPort, Balancing, Config, Destination, Frontend, FrontendKind};
use crate::model::{Policy, Port};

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
    pub(crate) hairpins: Box<[IpAddr]>,
}

/// The part of a route that does not depend on the endpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub kind: FrontendKind,
    pub has_outside_pool: bool,
    pub masquerading: Masquerading,
    pub sources: Ranges,
}

impl Terms {
    /// With no optional property. Readers of older layouts, which had fewer, start from this.
    pub fn plain(kind: FrontendKind, has_outside_pool: bool) -> Self {
        Self {
            kind,
            has_outside_pool,
            masquerading: Masquerading::of(kind, has_outside_pool),
            sources: None,
        }
    }

    pub(super) fn of(port: &Port, at: &Frontend, version: IpVersion, config: &Config) -> Self {
        let has_outside_pool = at.kind != FrontendKind::ClusterIp && at.policy == Policy::Local;
        let mut terms = Self::plain(at.kind, has_outside_pool);
        terms.sources = sources::allowed(port, at, version, config);
        terms
    }

    /// Takes in what `other` forbids: a frontend that repeats this one, or an invalid Service's new one.
    pub(super) fn tighten(&mut self, other: &Self) {
        // No `..`, so that a new field does not compile until somebody has decided whether it counts.
        let Self {
            kind: _,
            has_outside_pool: _,
            masquerading: _,
            sources,
        } = other;
        self.sources = sources::tighter(self.sources.take(), sources.as_deref());
    }
}

/// The endpoints that one kind of client is sent to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pool {
    /// Sorted, each once. The frontends of a port share it.
    pub endpoints: Arc<[AddrPort]>,
    pub choice: Choice,
}

/// How a new connection chooses among a pool's endpoints. An empty pool's choice is random.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Choice {
    #[default]
    Random,
    Hashing(Arc<Hashing>),
    Affinity(Arc<Affinity>),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hashing {
    pub by: Balancing,
    /// The endpoint of each value of the hash.
    pub buckets: Box<[AddrPort]>,
}

#[derive(Debug, Eq)]
pub(crate) struct Affinity {
    /// A client keeps its endpoint on all pools with this [key](crate::model::identity::port_key).
    pub port: u64,
    /// Whether the pool is limited to this node. A port has one such list and one other.
    pub local: bool,
    pub timeout: Duration,
    /// The place of the port in its Service. It only orders the output, and so is not compared.
    pub position: usize,
}

impl PartialEq for Affinity {
    fn eq(&self, other: &Self) -> bool {
        (self.port, self.local, self.timeout) == (other.port, other.local, other.timeout)
    }
}

impl Pool {
    pub fn affinity(&self) -> Option<&Affinity> {
        match &self.choice {
            Choice::Affinity(affinity) => Some(affinity),
            _ => None,
        }
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.endpoints.iter().map(|&it| it.into()).collect()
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
        self.pool.affinity().map(|affinity| affinity.timeout)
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
            destination: _,
            terms,
            pool,
            outside: _,
            refuses,
            hairpins,
        } = self;
        let Terms {
            kind: _,
            has_outside_pool,
            masquerading,
            sources,
        } = terms;
        let Pool {
            endpoints: _,
            choice,
        } = pool;
        let all = [
            (Feature::SourceRanges, sources.is_some()),
            match choice {
                Choice::Random => (Feature::Hashing, false),
                Choice::Hashing(_) => (Feature::Hashing, true),
                Choice::Affinity(_) => (Feature::Affinity, true),
            },
            (Feature::Masquerade, *masquerading == Masquerading::All),
            (Feature::LocalPolicy, *has_outside_pool),
            (Feature::Hairpin, !hairpins.is_empty()),
            (Feature::Refusal, *refuses),
        ];
        (all.into_iter()).filter_map(|(feature, needed)| needed.then_some(feature))
    }

    /// The first pool, and then that of outside clients if there is one.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &Pool> + Clone {
        std::iter::once(&self.pool).chain(self.outside.as_deref())
    }

    /// Those of both pools, so one may come twice.
    pub(crate) fn all_endpoints(&self) -> impl Iterator<Item = &AddrPort> {
        self.pools().flat_map(|pool| &*pool.endpoints)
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

/// The routes of one Service before and after a commit, each sorted by destination.
#[derive(Clone, Debug)]
pub struct Change {
    pub(crate) service: Arc<str>,
    pub(crate) was_adopted: bool,
    pub(crate) before: Option<Arc<[Route]>>,
    pub(crate) after: Option<Arc<[Route]>>,
}

impl Change {
    /// The id of the Service, as in [`Route::service`].
    pub fn service(&self) -> &str {
        &self.service
    }

    /// The routes that it had; none if it is new.
    pub fn before(&self) -> &[Route] {
        self.before.as_deref().unwrap_or_default()
    }

    /// The routes that it has now; none if it is gone.
    pub fn after(&self) -> &[Route] {
        self.after.as_deref().unwrap_or_default()
    }

    /// The planner hands back the very list that a Service had if its routes are the same.
    pub(crate) fn differs(&self) -> bool {
        self.before.as_ref().map(Arc::as_ptr) != self.after.as_ref().map(Arc::as_ptr)
    }

    /// Those that differ. A table does not record which route needs a hairpin, so routes that were
    /// read from it list those of other routes too. Dropping one that another still needs is no change.
    pub(crate) fn worth_telling(all: &[Self], were_read: bool) -> Vec<Self> {
        let needed = LazyCell::new(|| {
            let with_routes = all.iter().filter(|it| it.before.is_some());
            let routes = with_routes.flat_map(Self::after);
            foldhash::HashSet::from_iter(routes.flat_map(|route| &route.hairpins))
        });
        let is_same = |(old, new): (&Route, &Route)| {
            let counts = |ip: &_| new.hairpins.binary_search(ip).is_ok() || !needed.contains(ip);
            let mut old = old.clone();
            old.hairpins = old.hairpins.into_iter().filter(counts).collect();
            old == *new
        };
        let differs = |it: &&Self| {
            let is_guess = (were_read || it.was_adopted) && it.before().len() == it.after().len();
            it.differs() && !(is_guess && it.before().iter().zip(it.after()).all(is_same))
        };
        all.iter().filter(differs).cloned().collect()
    }
}
