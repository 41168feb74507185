//! Which routes were frontends of one port.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use nftwire::IpVersion;

use super::endpoints::Served;
use crate::model::identity::{name_for_key, port_key};
use crate::model::{Config, Frontend, FrontendKind, Port, Protocol, Service};
use crate::model::{SourceTranslation, Sources};
use crate::plan::Route;

/// A port, as far as its routes are known.
#[derive(Clone)]
struct Draft<'a> {
    port: Port,
    /// The routes of each.
    frontends: Vec<Vec<&'a Route>>,
    affinity_key: Option<u64>,
    /// For each IP version.
    served: [Served<'a>; 2],
}

/// The routes are sorted by kind and destination.
pub(super) fn of(service: &Service, routes: &[&Route], config: &Config, node: &str) -> Vec<Port> {
    let mut by_number = BTreeMap::<_, Vec<Draft<'_>>>::new();
    let mut node_ports = BTreeMap::<_, Vec<_>>::new();
    for &route in routes {
        let to = route.destination;
        let number = (to.protocol, to.port, to.last);
        if route.kind() == FrontendKind::NodePort {
            node_ports.entry(number).or_default().push(route);
            continue;
        }
        // Only host ports can be on several ports of one number, and they come last.
        let drafts = by_number.entry(number).or_default();
        let is_free = route.kind() == FrontendKind::HostPort;
        match (drafts.iter_mut()).find(|it| !is_free || it.fit(&[route]).is_some()) {
            Some(draft) => draft.take(&[route]),
            None => drafts.push(Draft::new(to.port, &[route])),
        }
    }
    let mut numbers = BTreeSet::from_iter(by_number.keys().copied());
    let (mut drafts, mut others) = (Vec::new(), Vec::new());
    for alike in by_number.into_values() {
        let mut alike = alike.into_iter();
        drafts.extend(alike.next());
        others.extend(alike);
    }
    let mut rest = Vec::from_iter(node_ports.into_values());
    let mut next = 0;
    for must_be_evident in [true, false] {
        rest.retain(|routes| {
            let mut place = |routes: &[&Route]| {
                let fits = |&index: &usize| {
                    let draft: &Draft<'_> = &drafts[index];
                    draft.serves_node_port_in(routes, config)
                        && draft
                            .fit(routes)
                            .is_some_and(|is_evident| is_evident || !must_be_evident)
                };
                // The search goes on after the last find, so that it is short, and like ports take turns.
                let index = (next..drafts.len()).chain(0..next).find(fits)?;
                next = index + 1;
                Some(index)
            };
            if let Some(index) = place(routes) {
                drafts[index].take(routes);
                return false;
            }
            let apart = routes.iter().map(|&route| place(&[route]).zip(Some(route)));
            let apart = apart.collect::<Option<Vec<_>>>();
            (apart.iter().flatten()).for_each(|&(index, route)| drafts[index].take(&[route]));
            apart.is_none()
        });
    }
    for routes in rest {
        // Nothing records the number of a port that has only node ports.
        let to = routes[0].destination;
        let width = to.last - to.port;
        let mut free = (to.port..=u16::MAX - width).chain(1..to.port);
        let number = free.find(|&it| numbers.insert((to.protocol, it, it + width)));
        others.push(Draft::new(number.unwrap_or(to.port), &routes));
    }
    drafts.append(&mut others);
    let mut names = BTreeSet::new();
    let finish = |(index, draft): (_, Draft<'_>)| draft.finish(index, service, node, &mut names);
    drafts.into_iter().enumerate().map(finish).collect()
}

impl<'a> Draft<'a> {
    fn new(number: u16, routes: &[&'a Route]) -> Self {
        let to = routes[0].destination;
        let mut draft = Self {
            port: Port::range(to.protocol, number..=number + (to.last - to.port)),
            frontends: Vec::new(),
            affinity_key: None,
            served: Default::default(),
        };
        draft.take(routes);
        draft
    }

    /// `None` if the routes cannot be of this port, and else whether they evidently are.
    fn fit(&self, routes: &[&Route]) -> Option<bool> {
        routes.iter().try_fold(false, |is_evident, route| {
            let to = route.destination;
            let keys = self.affinity_key.zip(affinity_key(route));
            let is_alike = to.protocol == self.port.protocol
                && self.port.last_from(to.port) == Some(to.last)
                && keys.is_none_or(|(ours, its)| ours == its);
            let shares_a_pool =
                is_alike.then(|| self.served[to.version() as usize].fit(route))??;
            Some(is_evident || shares_a_pool || keys.is_some())
        })
    }

    /// A node port has the IP versions of its port's cluster IPs, or else all.
    fn serves_node_port_in(&self, routes: &[&Route], config: &Config) -> bool {
        let cluster_ips =
            (self.frontends.iter().flatten()).filter(|it| it.kind() == FrontendKind::ClusterIp);
        let versions = BTreeSet::from_iter(cluster_ips.map(|it| it.destination.version()));
        let served =
            (config.versions.iter()).filter(|it| versions.is_empty() || versions.contains(it));
        served
            .copied()
            .eq(routes.iter().map(|it| it.destination.version()))
    }

    /// Adds a frontend: one route, or those of a node port in each IP version.
    fn take(&mut self, routes: &[&'a Route]) {
        for route in routes {
            self.affinity_key = self.affinity_key.or(affinity_key(route));
            self.served[route.destination.version() as usize].take(route);
        }
        self.frontends.push(routes.into());
    }

    fn finish(
        self,
        index: usize,
        service: &Service,
        node: &str,
        unnamed: &mut BTreeSet<(Protocol, u16)>,
    ) -> Port {
        let mut port =
            (self.port).frontends(self.frontends.iter().map(|it| frontend(it, &self.served)));
        for (version, served) in [IpVersion::V4, IpVersion::V6].into_iter().zip(self.served) {
            port.endpoints
                .extend(served.endpoints(version, node, service.affinity.is_some()));
        }
        let own = port_key(&service.id, &port);
        let has_own = self.affinity_key.is_none_or(|key| key == own);
        if service.affinity.is_none() || (has_own && unnamed.insert((port.protocol, port.number))) {
            return port;
        }
        // With affinity, ports of one number need names.
        let name = match self.affinity_key {
            Some(key) => name_for_key(&service.id, port.protocol, key),
            None => format!("port-{index}"),
        };
        port.name(name)
    }
}

fn affinity_key(route: &Route) -> Option<u64> {
    (route.pools()).find_map(|pool| Some(pool.affinity()?.port))
}

fn frontend(routes: &[&Route], served: &[Served<'_>; 2]) -> Frontend {
    let (route, to) = (routes[0], routes[0].destination);
    let is_node_port = route.kind() == FrontendKind::NodePort;
    Frontend {
        kind: route.kind(),
        address: (!is_node_port).then_some(to.ip),
        node_port: if is_node_port { to.port } else { 0 },
        policy: served[to.version() as usize].policy(route),
        sources: Sources(route.sources().map(Into::into)),
        source_translation: source_translation(routes),
    }
}

/// Joins what each IP version has of it.
fn source_translation(routes: &[&Route]) -> SourceTranslation {
    let told = Vec::from_iter(routes.iter().map(|it| it.source_translation()));
    let address = told
        .iter()
        .find(|it| matches!(it, SourceTranslation::Address(_)));
    if address.is_some() || told.iter().all(|it| *it == told[0]) {
        return address.unwrap_or(&told[0]).clone();
    }
    let own = routes.iter().filter_map(|it| it.terms.own_source.as_ref());
    let networks = own.flat_map(|it| it.masqueraded.iter().copied());
    SourceTranslation::MasqueradeFrom(networks.collect::<Vec<IpNet>>().into())
}
