//! Which flows each endpoint of a frontend may keep. A route tells that only of those in its pools.

use std::cmp::Reverse;
use std::sync::Arc;

use nftwire::IpVersion;
use smallvec::SmallVec;

use super::requests::Requests;
use super::route::Route;
use crate::model::{AddrPort, Destination, Endpoint, Policy, Port, Protocol, Readiness, Service};

/// What an endpoint keeps. Each includes those above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Nothing,
    /// SCTP associations. It is down, or out of the policy's reach.
    Associations,
    /// The flows of pods and the node. It is on another node, under an external Local policy.
    InsideFlows,
    AllFlows,
}

/// The sorted endpoints that keep more than the pools say. Mostly there is none.
type Spare = Arc<[(AddrPort, Standing)]>;

#[derive(Clone, Debug)]
pub(crate) struct Served {
    routes: Arc<[Route]>,
    index: usize,
    /// `None` for a Service that we did not compile.
    pub spare: Option<Spare>,
    /// Whether only ready endpoints came and went, which leaves the spare ones as they were.
    is_edit: bool,
}

/// What a route no longer knows of its request. TCP needs none: an established connection always
/// stays, and an attempt may as well move whenever its endpoint leaves the pool.
pub(super) struct Asked(Destination, usize, Policy);

impl Asked {
    pub fn all(requests: &Requests) -> SmallVec<[Self; 2]> {
        let lasting = (requests.iter()).filter(|it| it.destination.protocol != Protocol::Tcp);
        let mut all =
            SmallVec::from_iter(lasting.map(|it| Self(it.destination, it.port, it.policy)));
        all.sort_unstable_by_key(|it: &Self| it.0);
        all
    }
}

impl Served {
    pub(super) fn all(
        routes: &Arc<[Route]>,
        compiled: Option<(&Service, SmallVec<[Asked; 2]>)>,
        is_edit: bool,
    ) -> impl Iterator<Item = Self> {
        Self::unlisted(routes).map(move |mut served| {
            if let Some((service, asked)) = &compiled {
                let found = asked.binary_search_by_key(&served.destination(), |it| it.0);
                let found = found.ok().map(|index| &asked[index]);
                let spare = found.map(|it| served.find_spare(&service.ports[it.1], it.2));
                served.spare = Some(spare.unwrap_or_default());
            }
            Self { is_edit, ..served }
        })
    }

    /// Routes of which nothing more is known.
    pub fn unlisted(routes: &Arc<[Route]>) -> impl Iterator<Item = Self> {
        (0..routes.len()).map(|index| Self {
            routes: routes.clone(),
            index,
            spare: None,
            is_edit: false,
        })
    }

    fn find_spare(&self, port: &Port, policy: Policy) -> Spare {
        let (route, to) = (self.route(), self.destination());
        let in_version = |it: &&Endpoint| IpVersion::of(it.target.ip) == to.version();
        let listed = port.endpoints.iter().filter(in_version);
        let pooled = route
            .outside
            .as_deref()
            .unwrap_or(&route.pool)
            .endpoints
            .len();
        if pooled == port.endpoints.len() || pooled == listed.clone().count() {
            return Spare::default();
        }
        let standing = |it: &Endpoint| match (it.readiness, policy) {
            (Readiness::Down, _) => Standing::Associations,
            (_, Policy::Local) if !it.is_local() => match route.outside {
                Some(_) => Standing::InsideFlows,
                None => Standing::Associations,
            },
            _ => Standing::AllFlows,
        };
        let least = match to.protocol {
            Protocol::Udp => Standing::InsideFlows,
            _ => Standing::Associations,
        };
        let all = listed.filter(|it| it.fault(port).is_none());
        let all = all.map(|it| (it.target, standing(it)));
        let mut spare = Vec::from_iter(all.filter(|it| it.1 >= least && it.1 > self.pooled(it.0)));
        spare.sort_unstable_by_key(|it| (it.0, Reverse(it.1)));
        spare.dedup_by_key(|it| it.0);
        spare.into()
    }

    /// Takes the spare endpoints of the last commit if the Service was not compiled anew: it was
    /// edited, or has become invalid.
    pub fn inherit(&mut self, last: &Self) {
        if self.spare.is_none() && (self.is_edit || last.route().pools().eq(self.route().pools())) {
            self.spare.clone_from(&last.spare);
        }
    }

    pub fn route(&self) -> &Route {
        &self.routes[self.index]
    }

    pub fn destination(&self) -> Destination {
        self.route().destination
    }

    /// What the route alone says.
    pub fn pooled(&self, endpoint: AddrPort) -> Standing {
        let route = self.route();
        match route.outside.as_deref() {
            Some(outside) if outside.reaches(&endpoint) => Standing::AllFlows,
            _ if !route.pool.reaches(&endpoint) => Standing::Nothing,
            Some(_) => Standing::InsideFlows,
            None => Standing::AllFlows,
        }
    }

    pub fn standing(&self, endpoint: AddrPort) -> Standing {
        let spare = self.spare.as_deref().unwrap_or_default();
        let found = spare.binary_search_by_key(&endpoint, |it| it.0);
        found.map_or_else(|_| self.pooled(endpoint), |index| spare[index].1)
    }

    /// The endpoints that may have another standing in `next`, among them all that leave a pool.
    pub fn unsettled(&self, next: Option<&Self>) -> Vec<AddrPort> {
        let kept = next.and_then(|it| it.spare.as_ref());
        let spare = (self.spare.as_deref())
            .filter(|_| kept.map(Arc::as_ptr) != self.spare.as_ref().map(Arc::as_ptr));
        let mut found = Vec::from_iter(spare.into_iter().flatten().map(|it| it.0));
        let (old, new) = (self.route(), next.map(Self::route));
        match new.filter(|new| new.outside.is_some() == old.outside.is_some()) {
            None => found.extend(old.all_endpoints()),
            Some(new) if std::ptr::eq(old, new) => {}
            Some(new) => {
                for (old, new) in old.pools().zip(new.pools()) {
                    found.extend(old.endpoints.without(&new.endpoints));
                    let opens = |it: &&AddrPort| new.closed().binary_search(it).is_err();
                    found.extend(old.closed().iter().filter(opens));
                }
            }
        }
        found
    }
}
