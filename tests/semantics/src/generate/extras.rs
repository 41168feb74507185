//! What Kubernetes' Services do not have: host ports, ranges, weights and source addresses.
//!
//! Half of the cases have none of it, so that the rest keeps meeting as often.

use std::net::SocketAddr;

use nftsvc::{Balancing, Forwarding, FrontendKind, Protocol, SourceTranslation};

use super::Generator;
use crate::spec::{At, EndpointSpec, FrontendSpec, PortSpec, ServiceSpec};
use crate::world;

/// More elements than this make a case too slow.
const MOST_ELEMENTS: usize = 3000;

impl Generator<'_> {
    /// Like [`Self::one_in`] in a case with extras. Other cases spend no byte on it.
    pub fn extra(&mut self, count: usize) -> bool {
        self.has_extras && self.one_in(count)
    }

    pub(super) fn vary_service(&mut self, service: &mut ServiceSpec) {
        if self.extra(4) {
            service.balancing = self.pick(&[Balancing::FlowHash, Balancing::SourceHash]);
            service.hash_buckets = self.pick(&[16, 64, 16, 32, 64, 16, 128, 2048, 8, 100]);
        }
        if self.extra(4) {
            service.forwarding = Forwarding::Direct;
        }
    }

    pub(super) fn vary_port(&mut self, port: &mut PortSpec) {
        if self.extra(4) {
            (port.number, port.last) = self.pick(&world::RANGES);
        } else if self.extra(8) {
            (port.protocol, port.number, port.last) = (Protocol::Any, 0, 0);
        }
        if self.extra(8) {
            let on_node = |it: &FrontendSpec| it.kind == FrontendKind::HostPort;
            port.frontends.retain(on_node);
            port.frontends.push(self.host_port());
        }
        let mut endpoints = std::mem::take(&mut port.endpoints);
        self.vary_endpoints(port, &mut endpoints);
        port.endpoints = endpoints;
    }

    /// Mostly, a range keeps its ports.
    pub fn vary_endpoints(&mut self, port: &PortSpec, endpoints: &mut [EndpointSpec]) {
        if (port.number < port.last || port.protocol == Protocol::Any) && !self.one_in(4) {
            let keep = |it: &mut EndpointSpec| it.address.set_port(port.number);
            endpoints.iter_mut().for_each(keep);
        }
        if self.extra(3) {
            // The last are too many for a slot each.
            let lists: [&[u16]; 4] = [&[1, 2, 3, 0], &[0, 1], &[6, 4, 10], &[1000, 1999, 3001]];
            let weights = self.pick(&lists);
            let (start, few) = (self.below(4), if weights[0] > 1 { usize::MAX } else { 40 });
            for (index, endpoint) in endpoints.iter_mut().enumerate().take(few) {
                endpoint.weight = weights[(start + index) % weights.len()];
            }
            if endpoints.len() > 40 && weights[0] > 100 {
                endpoints.iter_mut().for_each(|it| it.weight = 1000);
            }
        }
    }

    pub(super) fn host_port(&mut self) -> FrontendSpec {
        let pool = self.pick(&[&[[0; 4]][..], &world::BOUND]);
        FrontendSpec {
            kind: FrontendKind::HostPort,
            at: At::Address(self.address(pool)),
            policy: self.policy(),
            sources: self.one_in(4).then(|| self.ranges()),
            translation: self.translation(),
        }
    }

    pub(super) fn translation(&mut self) -> SourceTranslation {
        if !self.extra(3) {
            return SourceTranslation::Automatic;
        }
        match self.below(4) {
            0 => SourceTranslation::Keep,
            1 => SourceTranslation::Masquerade,
            2 => SourceTranslation::MasqueradeFrom(self.ranges().into()),
            _ => SourceTranslation::Address(self.address(&world::SOURCES)),
        }
    }

    pub(super) fn tweak_extra(&mut self, service: &mut ServiceSpec, place: usize) {
        let port = &mut service.ports[place];
        let frontend = self.below(port.frontends.len());
        let endpoint = self.below(port.endpoints.len());
        match (
            self.below(8),
            port.frontends.get_mut(frontend),
            port.endpoints.get_mut(endpoint),
        ) {
            (0 | 1, _, Some(it)) => it.weight = self.pick(&[0, 1, 2, 9]),
            (2, _, Some(it)) => it.is_backup ^= true,
            (3 | 4, Some(it), _) => it.translation = self.translation(),
            (5, ..) => port.last = port.last.saturating_add(self.pick(&[1, 16, 300])),
            (6, ..) => self.vary_port(port),
            _ => self.vary_service(service),
        }
    }

    /// An endpoint at an address that few have, and otherwise like `model`.
    pub fn newcomer(&mut self, model: Option<&EndpointSpec>) -> EndpointSpec {
        let mut endpoint = self.endpoint(false);
        let ip = world::address(self.usual, [10, 244, 3, self.below(16) as u8]);
        endpoint.address = SocketAddr::new(ip, model.map_or(8080, |it| it.address.port()));
        endpoint
    }
}

/// Whether a range would take too many elements.
pub fn is_heavy(service: &ServiceSpec, port: &PortSpec) -> bool {
    let width = usize::from(port.last.saturating_sub(port.number));
    let is_elsewhere = |it: &FrontendSpec| matches!(it.at, At::NodePort(at) if at != port.number);
    let is_shifted = port.frontends.iter().any(is_elsewhere)
        || (port.endpoints.iter()).any(|it| it.address.port() != port.number);
    let slots = match service.balancing {
        Balancing::Random => port
            .endpoints
            .iter()
            .map(|it| usize::from(it.weight) + 1)
            .sum(),
        _ => service.hash_buckets as usize,
    };
    let pieces = if is_shifted { width } else { width.min(30) };
    width > 1 && pieces * (slots + 2) * port.frontends.len() > MOST_ELEMENTS
}

pub(super) fn lighten(service: &mut ServiceSpec) {
    for place in 0..service.ports.len() {
        if is_heavy(service, &service.ports[place]) {
            service.ports[place].last = service.ports[place].number + 1;
        }
    }
}
