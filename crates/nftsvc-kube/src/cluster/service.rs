//! Joins a Service with its slices.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use nftsvc::{
    Balancing, Endpoint, Frontend, IpVersion, Port, Protocol, Route, Service, count_local_endpoints,
};

use super::{Cluster, Entry};
use crate::limits::{self, ENTRIES};
use crate::notice::{Notice, some_of};
use crate::object::decode::Fault;
use crate::object::{Place, ServicePort, ServiceSpec, Slice, SliceEndpoint, Weights};

impl Cluster {
    /// The Service with this id, or `None` if there is none for us to serve.
    pub fn service(&self, id: &str) -> Option<Service> {
        let built = || self.build(id, self.services.get(id)?);
        self.plain.get(id).cloned().or_else(built)
    }

    /// Every Service that is ours to serve.
    pub fn services(&self) -> impl Iterator<Item = Service> {
        let entries = self.services.iter();
        let built = entries.filter_map(|(id, entry)| self.build(id, entry));
        built.chain(self.plain.values().cloned())
    }

    /// If all Services together have more than 10,000,000 frontends, endpoints and source ranges,
    /// an error that says so. It looks at every Service.
    pub fn oversize(&self) -> Option<Notice> {
        let sizes = self.services.values().filter_map(|entry| {
            let (spec, offers) = (entry.spec.as_ref()?, self.offers(entry).ok()?);
            let size = match is_annotated(spec, &offers) {
                true => limits::entries(&self.build("", entry)?),
                false => size(spec, &offers),
            };
            (size <= limits::SERVICE_ENTRIES).then_some(size)
        });
        let sizes = sizes.chain(self.plain.values().map(limits::entries));
        let (total, limit) = (sizes.sum::<usize>(), limits::CLUSTER_ENTRIES);
        let text = format_args!("the Services have {total} {ENTRIES}, over the limit of {limit}");
        (total > limit).then(|| Notice::error(text))
    }

    /// The port on which a load balancer asks whether this node has endpoints of the Service.
    pub fn health_check_port(&self, id: &str) -> Option<u16> {
        self.services.get(id)?.spec.as_ref()?.health_check_port
    }

    /// The answer on that port: how many ready endpoints of the Service are on this node, whatever
    /// their ports. `None` if the Service has no cluster IP of this version.
    pub fn health_check_count(&self, id: &str, version: IpVersion) -> Option<usize> {
        let entry = self.services.get(id)?;
        let mut cluster_ips = entry.spec.as_ref()?.cluster_ips.iter();
        let is_served = cluster_ips.any(|&ip| IpVersion::of(ip) == version);
        is_served.then(|| count_local_endpoints(self.listed(entry), version))
    }

    /// The answer for a Service that is [invalid](Service::invalid), and so keeps what it has among
    /// `routes`: only the endpoints that those lead to count. `None` if it has no route of this version.
    ///
    /// Routes do not say who is ready, so the slices decide. If one of them cannot be read, an
    /// endpoint that no other lists counts unless the routes show it to be draining.
    pub fn kept_health_check_count<'a>(
        &self,
        id: &str,
        version: IpVersion,
        routes: impl IntoIterator<Item = &'a Route>,
    ) -> Option<usize> {
        let (entry, short_id) = (self.services.get(id)?, Service::short_id(id));
        let is_its =
            |it: &&Route| it.service() == short_id && it.destination().version() == version;
        let mut routes = routes.into_iter().filter(is_its).peekable();
        routes.peek()?;
        let is_unreadable = self
            .slices_of(entry)
            .any(|(_, slice)| slice.fault.is_some());
        let listed: BTreeSet<_> = self.listed(entry).map(|it| it.address().ip()).collect();
        let (mut routed, mut unlisted) = (BTreeSet::new(), Vec::new());
        for route in routes {
            let (here, everywhere) = (
                route.outside_endpoints().unwrap_or_default(),
                route.endpoints(),
            );
            routed.extend(here.iter().map(SocketAddr::ip));
            // Pods pass a draining endpoint by while any node has a ready one.
            let ready = here
                .into_iter()
                .filter(|it| everywhere.binary_search(it).is_ok());
            unlisted.extend(ready.filter(|it| is_unreadable && !listed.contains(&it.ip())));
        }
        let known = self
            .listed(entry)
            .filter(|it| routed.contains(&it.address().ip()));
        let endpoints = known.chain(unlisted.into_iter().map(Endpoint::local));
        Some(count_local_endpoints(endpoints, version))
    }

    /// The endpoints of all slices, whatever their ports.
    fn listed<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = Endpoint> {
        let spec = entry.spec.as_deref();
        self.slices_of(entry).flat_map(move |(_, slice)| {
            let weights = weights(spec, slice);
            (slice.endpoints.iter()).map(move |it| self.endpoint(it, 0, weights))
        })
    }

    pub(super) fn slices_of<'a>(
        &'a self,
        entry: &'a Entry,
    ) -> impl Iterator<Item = (&'a str, &'a Slice)> {
        let slice = |id: &'a std::sync::Arc<str>| Some((&**id, &**self.slices.get(id)?));
        entry.slices.iter().filter_map(slice)
    }

    /// The slices' endpoints, sorted by port. One invalid slice fails all, as the rest could be empty.
    fn offers<'a>(&'a self, entry: &'a Entry) -> Result<Vec<Offer<'a>>, Fault> {
        let mut offers = Vec::new();
        for (id, slice) in self.slices_of(entry) {
            if let Some(fault) = &slice.fault {
                return Err(Fault::new(format!("EndpointSlice {id}"), fault.to_string()));
            }
            offers.extend(slice.ports.iter().map(|port| Offer {
                key: (&port.name, port.protocol),
                number: port.number,
                slice,
            }));
        }
        offers.sort_by_key(|offer| offer.key);
        Ok(offers)
    }

    /// Once all files are [loaded](Self::load), warnings of names that match nothing in them, and
    /// are likely misspelt. It looks at every Service.
    pub fn unmatched(&self) -> Vec<Notice> {
        let absent = |id: &&str| !self.serves(id) && !self.unserved.contains(*id);
        let warn = |what: &str, ids: Vec<&str>| {
            let names = some_of(ids.iter().copied());
            let text = format_args!("{what}: {names}");
            (!ids.is_empty()).then(|| Notice::warning(text))
        };
        let unknown = self.services.iter().filter(|(_, it)| it.spec.is_none());
        let owners = unknown.map(|(id, _)| &**id).filter(absent).collect();
        let skipped = self.skip.iter().map(String::as_str).filter(absent);
        let all = self.services.iter();
        let mismatched = all.filter(|(_, entry)| self.has_unmatched_port(entry));
        let orphans = "EndpointSlices belong to Services that are not in the input";
        let ports =
            "Services have a port whose name and protocol match none in their EndpointSlices";
        let warnings = [
            warn(orphans, owners),
            warn("Services to skip are not in the input", skipped.collect()),
            warn(ports, mismatched.map(|(id, _)| &**id).collect()),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// Whether a port has no endpoints while a slice has a port that the Service lacks.
    fn has_unmatched_port(&self, entry: &Entry) -> bool {
        let spec = entry.spec.as_ref().filter(|spec| spec.fault.is_none());
        let (Some(spec), Ok(offers)) = (spec, self.offers(entry)) else {
            return false;
        };
        let mut counts = spec.ports.iter().map(|port| matching(&offers, port).len());
        counts.clone().sum::<usize>() < offers.len() && counts.any(|count| count == 0)
    }

    fn build(&self, id: &str, entry: &Entry) -> Option<Service> {
        let spec = entry.spec.as_deref()?;
        if let Some(fault) = &spec.fault {
            return Some(invalid(id, spec, fault));
        }
        let offers = match self.offers(entry) {
            Ok(offers) => offers,
            Err(fault) => return Some(invalid(id, spec, &fault)),
        };
        let too_large = |cause| Some(invalid(id, spec, &Fault::new("spec", cause)));
        if let Err(cause) = limits::check_entries(size(spec, &offers)) {
            return too_large(cause);
        }
        let ports = (0..spec.ports.len()).map(|index| self.port(spec, index, &offers));
        let service = Service::new(id).ports(ports).balancing(spec.balancing);
        let service = spec.affinity.into_iter().fold(service, Service::affinity);
        if !is_annotated(spec, &offers) {
            return Some(service);
        }
        let service = (spec.extras.iter()).fold(service, |service, it| it.service(service));
        limits::check_entries(limits::entries(&service)).map_or_else(too_large, |()| Some(service))
    }

    fn port(&self, spec: &ServiceSpec, index: usize, offers: &[Offer<'_>]) -> Port {
        let (port, extras) = (&spec.ports[index], spec.extras.as_deref());
        let last = extras.and_then(|it| it.ranges.get(&index).copied());
        let inside = spec.cluster_ips.iter().map(|&ip| Frontend::cluster_ip(ip));
        let external = spec
            .external_ips
            .iter()
            .map(|&ip| Frontend::external_ip(ip));
        // The API server has set only the first of its ports aside.
        let node_port = port
            .node_port
            .filter(|_| last.is_none())
            .map(Frontend::node_port);
        let outside = balancers(spec).chain(external).chain(node_port);
        let frontends = inside
            .map(|frontend| frontend.policy(spec.internal_policy))
            .chain(outside.map(|frontend| frontend.policy(spec.external_policy)))
            .map(|frontend| {
                extras
                    .iter()
                    .fold(frontend, |frontend, it| it.frontend(frontend))
            });
        let numbers = port.number..=last.unwrap_or(port.number);
        let mut built = Port::range(port.protocol, numbers).name(&port.name);
        for offer in matching(offers, port) {
            let endpoints = offer.slice.endpoints.iter();
            let weights = weights(Some(spec), offer.slice);
            built =
                built.endpoints(endpoints.map(|each| self.endpoint(each, offer.number, weights)));
        }
        built.frontends(frontends)
    }

    fn endpoint(
        &self,
        endpoint: &SliceEndpoint,
        port: u16,
        weights: [Option<&Weights>; 2],
    ) -> Endpoint {
        let address = (endpoint.ip, port);
        let built = match endpoint.place {
            Place::Here => Endpoint::local(address),
            // Without a Node our name may be wrong and the pod local, so it keeps its hairpin masquerade.
            Place::Elsewhere if self.node.is_some() => Endpoint::remote(address),
            Place::Elsewhere | Place::Unknown => Endpoint::unplaced(address),
        };
        let weight = weights.iter().find_map(|it| (*it)?.of(endpoint.ip));
        let built = built
            .readiness(endpoint.readiness)
            .weight(weight.unwrap_or(1));
        match &endpoint.hints {
            Some(hints) => built.for_zones(&hints.zones).for_nodes(&hints.nodes),
            None => built,
        }
    }
}

/// The endpoints of one slice, on one of its ports.
struct Offer<'a> {
    key: (&'a str, Protocol),
    number: u16,
    slice: &'a Slice,
}

/// The offers with the port's name and protocol, out of those sorted by that.
fn matching<'a, 'b>(offers: &'a [Offer<'b>], port: &ServicePort) -> &'a [Offer<'b>] {
    let key = (&*port.name, port.protocol);
    let rest = &offers[offers.partition_point(|offer| offer.key < key)..];
    &rest[..rest.partition_point(|offer| offer.key == key)]
}

/// The Service's, which go first, and the slice's.
fn weights<'a>(spec: Option<&'a ServiceSpec>, slice: &'a Slice) -> [Option<&'a Weights>; 2] {
    let of_service = spec.and_then(|spec| spec.extras.as_ref()?.weights.as_deref());
    [of_service, slice.weights.as_deref()]
}

/// Whether it may have more entries than [`size`] sees.
fn is_annotated(spec: &ServiceSpec, offers: &[Offer<'_>]) -> bool {
    spec.extras.is_some() || offers.iter().any(|it| it.slice.weights.is_some())
}

fn balancers(spec: &ServiceSpec) -> impl Iterator<Item = Frontend> {
    let ingress = spec.ingress.iter();
    ingress.map(|(ip, sources)| Frontend::load_balancer(*ip).sources(sources.clone()))
}

/// About how many set elements the Service needs. Ports, addresses and endpoints multiply, so a
/// small object can ask for billions.
fn size(spec: &ServiceSpec, offers: &[Offer<'_>]) -> usize {
    const HASH_BUCKETS: usize = 1024;
    let ranges = spec.ingress.iter().filter_map(|(_, from)| from.networks());
    let ranges: usize = ranges.map(<[_]>::len).sum();
    let addresses = spec.cluster_ips.len() + spec.external_ips.len() + spec.ingress.len();
    let is_hashed = spec.balancing != Balancing::Random;
    let least = if is_hashed { HASH_BUCKETS } else { 0 };
    let sizes = spec.ports.iter().map(|port| {
        let endpoints = matching(offers, port)
            .iter()
            .map(|it| it.slice.endpoints.len());
        let each = 1 + endpoints.sum::<usize>().max(least);
        let frontends = addresses + usize::from(port.node_port.is_some());
        frontends.saturating_mul(each).saturating_add(ranges)
    });
    sizes.fold(0, usize::saturating_add)
}

/// A Service that keeps what it has in the kernel, except that tighter source ranges apply.
fn invalid(id: &str, spec: &ServiceSpec, fault: &Fault) -> Service {
    // All addresses of a version have the same ranges, so one frontend of each is enough.
    let one_of =
        |version| balancers(spec).find(|lb| lb.address().map(IpVersion::of) == Some(version));
    let frontends = crate::address::VERSIONS.into_iter().filter_map(one_of);
    let first = spec.ports.first();
    let port = first.map_or(Port::tcp(0), |it| Port::new(it.protocol, it.number));
    let service = Service::new(id).port(port.frontends(frontends));
    service.invalid(&fault.field, &fault.cause)
}
