//! An invalid Service keeps its routes, but whom it newly shuts out is shut out.

use foldhash::HashSet;
use nftwire::IpVersion;

use super::route::{Route, Terms};
use crate::model::FrontendKind::{HostPort, LoadBalancer};
use crate::model::{Config, Destination, Service};

/// The fault may be in the port or the address, so a load balancer that is not found among the
/// frontends gets the terms of every load balancer of its IP version that is.
pub(super) fn tighten(routes: &mut [Route], service: &Service, config: &Config) {
    let frontends = service.ports.iter().flat_map(|port| {
        port.frontends.iter().filter_map(move |frontend| {
            let (ip, protocol, last) = (frontend.address?, port.protocol, port.last);
            let to = Destination {
                last,
                ..Destination::new(ip, protocol, port.number)
            };
            let terms = move || Terms::of(port, frontend, to.version(), config);
            Some((to, frontend.kind, terms))
        })
    });
    let balancers = routes.iter().filter(|it| it.kind() == LoadBalancer);
    let mut unlisted = HashSet::from_iter(balancers.map(|route| route.destination));
    for (to, _, terms) in frontends
        .clone()
        .filter(|it| !it.0.is_on_node() || it.1 == HostPort)
    {
        if let Ok(index) = routes.binary_search_by_key(&to, |route| route.destination) {
            routes[index].terms.tighten(&terms());
            unlisted.remove(&to);
        }
    }
    for version in [IpVersion::V4, IpVersion::V6] {
        let is_unlisted = |to: &Destination| to.version() == version && unlisted.contains(to);
        let mut listed = frontends
            .clone()
            .filter(|it| it.0.version() == version && it.1 == LoadBalancer);
        if unlisted.iter().any(is_unlisted)
            && let Some((.., first)) = listed.next()
        {
            let mut all = first();
            listed.for_each(|(.., terms)| all.tighten(&terms()));
            for route in routes.iter_mut().filter(|it| is_unlisted(&it.destination)) {
                route.terms.tighten(&all);
            }
        }
    }
}
