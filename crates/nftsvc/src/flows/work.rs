//! The frontends that may have stale flows, and the dumps that find those flows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashSet;
use nftwire::IpVersion;
use nftwire::conntrack::Filter;

use super::index::Index;
use crate::layout::proto;
use crate::model::{AddrPort, Destination, Protocol};

/// An embedder that runs no job must not grow for ever, and an attempt times out in two minutes.
const MOST_FOR_TCP: usize = 1 << 16;

/// The endpoints that a frontend has had. By them we know the flows that we translated.
pub(super) type Former = HashSet<AddrPort>;

/// Among a frontend's former endpoints, it says that the source translation has changed.
pub(super) fn retranslated(frontend: Destination) -> AddrPort {
    let ip = frontend.version().unspecified();
    AddrPort { ip, port: 0 }
}

/// Among the former endpoints of a UDP frontend, it stands for any address with this one's port.
pub(super) fn any_like(endpoint: AddrPort) -> AddrPort {
    let ip = IpVersion::of(endpoint.ip).unspecified();
    AddrPort { ip, ..endpoint }
}

/// The same for any port.
pub(super) fn anyone(frontend: Destination) -> AddrPort {
    let ip = frontend.version().unspecified();
    AddrPort { ip, port: u16::MAX }
}

/// The address and the port, if all frontends of a dump have the same.
type Common = (Option<IpAddr>, Option<u16>);

#[derive(Debug, Default)]
pub(super) struct Work {
    /// Present or gone.
    pub frontends: Index<Former>,
    /// Whether every present one is due, too.
    pub is_all: bool,
    dumps: BTreeMap<(Protocol, IpVersion), Common>,
    noted_for_tcp: usize,
}

impl Work {
    pub fn is_empty(&self) -> bool {
        self.dumps.is_empty()
    }

    pub fn add(&mut self, frontend: Destination, former: impl IntoIterator<Item = AddrPort>) {
        self.dump(frontend);
        let known = self.frontends.entry(frontend).or_default();
        known.extend(former);
        if frontend.protocol == Protocol::Tcp {
            self.noted_for_tcp += known.len().clamp(1, 8);
        }
    }

    /// Widens the dumps to this frontend's flows.
    pub fn dump(&mut self, to: Destination) {
        let has_one_port = !to.is_range() && to.protocol != Protocol::Any;
        let (address, port) = (to.address(), has_one_port.then_some(to.port));
        let dump = self.dumps.entry((to.protocol, to.version()));
        let common = dump.or_insert((address, port));
        *common = (
            common.0.filter(|_| common.0 == address),
            common.1.filter(|_| common.1 == port),
        );
    }

    pub fn forget_old_attempts(&mut self) {
        if self.noted_for_tcp > MOST_FOR_TCP {
            self.frontends.retain(|it| it.protocol != Protocol::Tcp);
            (self.noted_for_tcp, self.is_all) = (0, true);
        }
    }

    pub fn absorb(&mut self, mut other: Self) {
        if self.is_empty() {
            return *self = other;
        }
        self.forget_old_attempts();
        (other.frontends.drain()).for_each(|(frontend, former)| self.add(frontend, former));
        self.is_all |= other.is_all;
        (self.dumps).extend(other.dumps.into_keys().map(|it| (it, (None, None))));
    }

    /// Each makes the kernel walk its table.
    pub fn filters(&self) -> impl Iterator<Item = (IpVersion, Filter)> {
        (self.dumps.iter()).map(|(&(protocol, version), &(address, port))| {
            let mut filter = match protocol {
                Protocol::Any => Filter::new(version),
                Protocol::Tcp => Filter::new(version).protocol(proto(protocol)).unanswered(),
                _ => Filter::new(version).protocol(proto(protocol)),
            };
            filter = address.into_iter().fold(filter, Filter::destination);
            (
                version,
                port.into_iter().fold(filter, Filter::destination_port),
            )
        })
    }
}
