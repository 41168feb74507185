//! Finds the frontends that a flow may have been sent to.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use nftwire::IpVersion;

use crate::model::{Destination, Protocol};

#[derive(Debug)]
pub(super) struct Index<T> {
    all: HashMap<Destination, T>,
    /// The keys that are ranges, and the most by which a last port ever lay after a first.
    ranges: BTreeSet<Destination>,
    widest: u16,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            all: HashMap::default(),
            ranges: BTreeSet::new(),
            widest: 0,
        }
    }
}

impl<T> Index<T> {
    pub fn get(&self, key: Destination) -> Option<&T> {
        self.all.get(&key)
    }

    pub fn entry(
        &mut self,
        key: Destination,
    ) -> std::collections::hash_map::Entry<'_, Destination, T> {
        if key.is_range() {
            self.ranges.insert(key);
            self.widest = self.widest.max(key.last - key.port);
        }
        self.all.entry(key)
    }

    pub fn reserve(&mut self, total: usize) {
        self.all.reserve(total.saturating_sub(self.all.len()));
    }

    pub fn remove(&mut self, key: Destination) {
        self.all.remove(&key);
        self.ranges.remove(&key);
    }

    pub fn retain(&mut self, keep: impl Fn(&Destination) -> bool) {
        self.all.retain(|key, _| keep(key));
        self.ranges.retain(keep);
    }

    pub fn keys(&self) -> impl Iterator<Item = Destination> {
        self.all.keys().copied()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (Destination, T)> + use<T> {
        std::mem::take(self).all.into_iter()
    }

    /// In the order in which the rules try them: a port at the address, a port on the node, a range
    /// at the address, a range on the node, and the whole address.
    pub fn covering(
        &self,
        protocol: Protocol,
        to: SocketAddr,
        is_local: bool,
    ) -> impl Iterator<Item = (Destination, &T)> {
        let (ip, port) = (to.ip(), to.port());
        let address = Some(ip).filter(|it| !it.is_unspecified());
        let node = is_local.then(|| IpVersion::of(ip).unspecified());
        let places = (address.into_iter().chain(node)).filter(move |_| protocol != Protocol::Any);
        let exact = move |ip: IpAddr| Destination::new(ip, protocol, port);
        let ranges = places.clone().flat_map(move |ip| {
            let starting_at = |port, last| Destination {
                port,
                last,
                ..exact(ip)
            };
            let near =
                starting_at(port.saturating_sub(self.widest), 0)..=starting_at(port, u16::MAX);
            (self.ranges.range(near).rev().copied()).filter(move |it| it.last >= port)
        });
        let whole = address.map(|ip| Destination::new(ip, Protocol::Any, 0));
        let keys = places.map(exact).chain(ranges).chain(whole);
        keys.filter_map(|key| Some((key, self.get(key)?)))
    }
}
