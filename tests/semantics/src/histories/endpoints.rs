//! The steps that change only endpoints.

use nftsvc::{Endpoint, Error, ErrorKind, Protocol};

use super::{History, shown};
use crate::generate::{Generator, is_heavy};
use crate::spec::{PortSpec, ServiceSpec};

impl History {
    pub(super) fn set_endpoints(
        &mut self,
        mut service: ServiceSpec,
        generator: &mut Generator<'_>,
    ) {
        let mut endpoints = generator.endpoints();
        if let Some(mut port) = service.ports.first().cloned() {
            generator.vary_endpoints(&port, &mut endpoints);
            port.endpoints = endpoints.clone();
            endpoints.retain(|_| !is_heavy(&service, &port));
        }
        self.log
            .push(format!("set_endpoints {:?} {endpoints:?}", service.id));
        let (protocol, number) = first_port(&service);
        let list = endpoints.iter().map(Endpoint::from);
        let result = self
            .dataplane
            .set_endpoints(&service.id, protocol, number, list);
        if let Some(port) = edited(&mut service, result) {
            port.endpoints = endpoints;
        }
        self.wishes.insert(shown(&service.id), service);
    }

    pub(super) fn edit_endpoints(
        &mut self,
        mut service: ServiceSpec,
        generator: &mut Generator<'_>,
    ) {
        let (protocol, number) = first_port(&service);
        // A range with a new endpoint may be shifted, and too large.
        let is_wide = |it: &PortSpec| it.last.saturating_sub(it.number) > 20;
        for _ in 0..4 * usize::from(!service.ports.iter().any(is_wide)) {
            let listed = service.ports.first().map_or(&[][..], |it| &it.endpoints);
            let old = listed.get(generator.below(listed.len()));
            let (mut new, kind) = (generator.newcomer(old), generator.below(3));
            new.address = old.filter(|_| kind > 0).unwrap_or(&new).address;
            let (id, at) = (&service.id, new.address);
            let new = (kind < 2).then_some(new);
            self.log.push(format!("edit {id:?} {at} {new:?}"));
            let result = match &new {
                Some(new) => self
                    .dataplane
                    .upsert_endpoint(id, protocol, number, new.into()),
                None => self.dataplane.remove_endpoint(id, protocol, number, at),
            };
            if let Some(port) = edited(&mut service, result) {
                port.endpoints.retain(|it| it.address != at);
                port.endpoints.extend(new);
            }
            self.wishes.insert(shown(&service.id), service.clone());
            if generator.one_in(2) {
                self.commit(generator);
            }
        }
    }

    /// Endpoints with affinity come and go, over several commits and restarts.
    pub(super) fn roll_out(&mut self, mut service: ServiceSpec, generator: &mut Generator<'_>) {
        service.affinity = Some(std::time::Duration::from_secs(600));
        for _ in 0..5 {
            for port in service.ports.iter_mut().take(1) {
                let (model, count) = (port.endpoints.first().cloned(), port.endpoints.len());
                let kept = count.saturating_sub(generator.pick(&[1, 0, 2]));
                port.endpoints.drain(..count - kept);
                let newcomers = generator.list(&[1, 2, 0], |it| it.newcomer(model.as_ref()));
                port.endpoints.extend(newcomers);
            }
            if service.ports.iter().any(|it| is_heavy(&service, it)) {
                return;
            }
            self.upsert(service.clone());
            self.commit(generator);
            if generator.one_in(6) {
                self.reopen(generator);
            }
        }
    }
}

fn first_port(service: &ServiceSpec) -> (Protocol, u16) {
    (service.ports.first()).map_or((Protocol::Tcp, 80), |it| (it.protocol, it.number))
}

/// The first port, if a call could name it. The call's `result` must say the same.
fn edited(service: &mut ServiceSpec, result: Result<(), Error>) -> Option<&mut PortSpec> {
    let name = first_port(service);
    let named = service
        .ports
        .iter()
        .filter(|it| (it.protocol, it.number) == name);
    let expected = (named.count() != 1).then_some(ErrorKind::UnknownPort);
    assert_eq!(result.err().map(|error| error.kind()), expected);
    service.ports.first_mut().filter(|_| expected.is_none())
}
