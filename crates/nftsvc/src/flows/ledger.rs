//! Which endpoints may keep the flows of each UDP frontend, and which frontends need a look.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use ipnet::IpNet;
use nftwire::IpVersion;

use crate::model::{AddrPort, Destination, Protocol};
use crate::plan::{Change, Notes};

/// Sorted endpoints, or `None` for a Service that we did not compile, whose flows all stay.
type Serving = Option<Box<[AddrPort]>>;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    serving: HashMap<Destination, Serving>,
    /// The frontends that may have stale flows, present or gone, and the commit that did it.
    due: HashMap<Destination, u64>,
    commits: u64,
    node_port_networks: Vec<IpNet>,
}

/// What one walk of the conntrack table deals with: all that was due when it began.
pub(super) struct Work {
    version: IpVersion,
    commits: u64,
    pub only_port: Option<u16>,
}

impl Ledger {
    pub fn concerns(changes: &[Change], notes: &Notes) -> bool {
        !notes.serving.is_empty() || udp_before(changes).next().is_some()
    }

    /// Records a commit. After a full one every frontend is due: the rules may have been missing.
    pub fn record(&mut self, changes: &[Change], notes: &mut Notes, full: bool) {
        self.commits += 1;
        let mut before: HashMap<Destination, Serving> = HashMap::default();
        if full {
            before.extend(
                self.serving
                    .drain()
                    .map(|(destination, _)| (destination, None)),
            );
        }
        for destination in udp_before(changes) {
            before.insert(destination, self.serving.remove(&destination).flatten());
        }
        for (destination, now) in notes.serving.drain(..) {
            let earlier = before.remove(&destination).flatten();
            let earlier = earlier.or_else(|| self.serving.remove(&destination).flatten());
            if let Some(now) = &now {
                let stays = |endpoint| now.binary_search(endpoint).is_ok();
                if !earlier
                    .as_ref()
                    .is_some_and(|earlier| earlier.iter().all(stays))
                {
                    self.due.insert(destination, self.commits);
                }
            }
            self.serving.insert(destination, now.or(earlier));
        }
        self.due
            .extend(before.into_keys().map(|gone| (gone, self.commits)));
    }

    /// A commit whose answer was lost may have removed frontends, which no later read shows. The
    /// next commit is a full one, and finds those of these that are gone.
    pub fn record_failure(&mut self, changes: &[Change]) {
        for destination in udp_before(changes) {
            self.serving.entry(destination).or_default();
        }
    }

    /// An address that starts to serve node ports may have flows that went to the node itself.
    pub fn set_node_port_networks(&mut self, networks: &[IpNet]) {
        if networks != self.node_port_networks {
            self.node_port_networks = networks.into();
            self.commits += 1;
            let node_ports = self.serving.keys().filter(|d| d.is_node_port());
            self.due
                .extend(node_ports.map(|&destination| (destination, self.commits)));
        }
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn work(&self, version: IpVersion) -> Option<Work> {
        let mut ports = self
            .due
            .keys()
            .filter(|d| d.version() == version)
            .map(|d| d.port);
        let first = ports.next()?;
        Some(Work {
            version,
            commits: self.commits,
            only_port: ports.all(|port| port == first).then_some(first),
        })
    }

    pub(super) fn finish(&mut self, work: &Work) {
        self.due
            .retain(|due, commit| due.version() != work.version || *commit > work.commits);
        self.due.shrink_to(2 * self.due.len());
    }

    pub(super) fn is_stale(
        &self,
        sent_to: SocketAddr,
        served_by: SocketAddr,
        translated: bool,
        own_addresses: &[IpAddr],
    ) -> bool {
        let ip = sent_to.ip();
        let at = |ip| Destination {
            ip,
            protocol: Protocol::Udp,
            port: sent_to.port(),
        };
        let serves_node_ports = self.node_port_networks.iter().any(|net| net.contains(&ip))
            && own_addresses.contains(&ip);
        let node_port = serves_node_ports.then(|| at(IpVersion::of(ip).unspecified()));
        let frontends = [
            Some(at(ip)).filter(|exact| !exact.is_node_port()),
            node_port,
        ];
        let mut frontends = frontends.iter().flatten();
        if !frontends
            .clone()
            .any(|frontend| self.due.contains_key(frontend))
        {
            return false;
        }
        match frontends.find_map(|frontend| self.serving.get(frontend)) {
            Some(Some(serving)) => serving.binary_search(&served_by.into()).is_err(),
            Some(None) => false,
            // The frontend is gone, and a flow that goes straight to the address is none of ours.
            None => translated,
        }
    }
}

fn udp_before(changes: &[Change]) -> impl Iterator<Item = Destination> {
    let destinations = changes
        .iter()
        .flat_map(Change::before)
        .map(|route| route.destination);
    destinations.filter(|destination| destination.protocol == Protocol::Udp)
}
