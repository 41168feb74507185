//! From routes back to Services. A route lacks some of what its Service said, so these are the
//! nearest Services that compile to the same routes.

mod endpoints;
mod ports;

use std::collections::BTreeMap;
use std::time::Duration;

use super::Document;
use crate::model::{Config, Endpoint, Forwarding, Service};
use crate::plan::{Choice, Route};

/// What hints call the node, if the settings do not name it.
const THIS_NODE: &str = "this-node";

impl Document {
    /// The nearest Services that give these routes under these settings, which may come from
    /// [`Config::read`].
    ///
    /// They have [short ids](Service::short_id), and neither the frontends nor the endpoints that are
    /// in no route. Weights that were rounded can come out a little different, so compare with
    /// [`Dataplane::check`](crate::Dataplane::check) where that matters.
    pub fn from_routes<'a>(
        mut settings: Config,
        routes: impl IntoIterator<Item = &'a Route>,
    ) -> Self {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for route in routes {
            by_service.entry(route.service()).or_default().push(route);
        }
        let name = (settings.node.name.clone()).unwrap_or(THIS_NODE.into());
        let service = |(id, routes)| service(id, routes, &settings, &name);
        let mut document = Self::new(by_service.into_iter().map(service));
        let ports = document.services.iter().flat_map(Service::get_ports);
        if (ports.flat_map(|it| &it.endpoints)).any(|it: &Endpoint| it.hints.is_some()) {
            settings.node.name = Some(name);
        }
        document.settings = Some(settings);
        document
    }
}

fn service(id: &str, mut routes: Vec<&Route>, config: &Config, node: &str) -> Service {
    let mut service = Service::new(id);
    for route in &routes {
        for pool in route.pools() {
            match &pool.choice {
                Choice::Affinity(it) => service.affinity = service.affinity.max(Some(it.timeout)),
                Choice::Hashing(it) => {
                    (service.balancing, service.hash_buckets) = (it.by, it.buckets.len() as u32);
                }
                Choice::Random | Choice::Weighted(_) => {}
            }
        }
        if let Some(direct) = &route.direct {
            (service.forwarding, service.hash_buckets) = (Forwarding::Direct, direct.hash_buckets);
        }
    }
    if service.affinity == Some(Duration::ZERO) {
        // Without an endpoint the kernel keeps no timeout. This is Kubernetes' default.
        service.affinity = Some(Duration::from_secs(10_800));
    }
    routes.sort_by_key(|route| (route.kind(), route.destination));
    let ports = ports::of(&service, &routes, config, node);
    service.ports(ports)
}
