//! Which endpoints may keep the flows of each UDP frontend, and which frontends need a look.

use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::IpNet;
use nftwire::{IpVersion, conntrack::Flow};

use crate::compiler::Commit;
use crate::model::{AddrPort, Destination, Protocol};
use crate::plan::Change;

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
    pub fn concerns(commit: &Commit) -> bool {
        let has_udp = !commit.notes.serving.is_empty() || udp_before(&commit.changes).count() > 0;
        has_udp || commit.is_full || commit.settings.is_some()
    }

    /// Records a commit, and says whether any frontend is due. After a full one all are: the rules
    /// may have been missing.
    pub fn record(&mut self, commit: &mut Commit) -> bool {
        self.commits += 1;
        let networks = (commit.settings.as_ref()).map(|it| it.config.node_port_networks());
        if let Some(networks) = networks.filter(|it| *it != self.node_port_networks) {
            // An address that starts to serve node ports may have flows that went to the node itself.
            let node_ports = self.serving.keys().filter(|it| it.is_on_node());
            self.due.extend(node_ports.map(|&it| (it, self.commits)));
            self.node_port_networks = networks;
        }
        let mut before: HashMap<Destination, Serving> = HashMap::default();
        if commit.is_full {
            before.extend(self.serving.drain().map(|(to, _)| (to, None)));
        }
        for destination in udp_before(&commit.changes) {
            before.insert(destination, self.serving.remove(&destination).flatten());
        }
        for (destination, now) in commit.notes.serving.drain(..) {
            let earlier = before.remove(&destination).flatten();
            let earlier = earlier.or_else(|| self.serving.remove(&destination).flatten());
            if let Some(now) = &now {
                let stays = |endpoint| now.binary_search(endpoint).is_ok();
                if !earlier.as_ref().is_some_and(|it| it.iter().all(stays)) {
                    self.due.insert(destination, self.commits);
                }
            }
            self.serving.insert(destination, now.or(earlier));
        }
        let gone = before.into_keys();
        self.due.extend(gone.map(|it| (it, self.commits)));
        self.has_work()
    }

    /// A commit whose answer was lost may have removed frontends, which no later read shows. The
    /// next commit is a full one, and finds those of these that are gone.
    pub fn record_failure(&mut self, changes: &[Change]) {
        for destination in udp_before(changes) {
            self.serving.entry(destination).or_default();
        }
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn work(&self, version: IpVersion) -> Option<Work> {
        let due = self.due.keys().filter(|it| it.version() == version);
        let mut ports = due.map(|it| it.port);
        let first = ports.next()?;
        Some(Work {
            version,
            commits: self.commits,
            only_port: ports.all(|port| port == first).then_some(first),
        })
    }

    pub(super) fn finish(&mut self, work: &Work) {
        (self.due).retain(|due, commit| due.version() != work.version || *commit > work.commits);
        self.due.shrink_to(2 * self.due.len());
    }

    pub(super) fn is_stale(&self, flow: &Flow, own_addresses: &[IpAddr]) -> bool {
        let (sent_to, served_by) = (flow.original().destination(), flow.reply().source());
        let ip = sent_to.ip();
        let to = Destination::new(ip, Protocol::Udp, sent_to.port());
        let serves_node_ports = self.node_port_networks.iter().any(|net| net.contains(&ip))
            && own_addresses.contains(&ip);
        let node_port = serves_node_ports.then(|| to.on_node());
        let exact = Some(to).filter(|it| !it.is_on_node());
        let mut frontends = exact.iter().chain(&node_port);
        if !frontends.clone().any(|it| self.due.contains_key(it)) {
            return false;
        }
        match frontends.find_map(|frontend| self.serving.get(frontend)) {
            Some(Some(serving)) => serving.binary_search(&served_by.into()).is_err(),
            Some(None) => false,
            // The frontend is gone, and a flow that goes straight to the address is none of ours.
            None => flow.is_dnat(),
        }
    }
}

fn udp_before(changes: &[Change]) -> impl Iterator<Item = Destination> {
    let routes = changes.iter().flat_map(Change::before);
    let destinations = routes.map(|route| route.destination);
    destinations.filter(|destination| destination.protocol == Protocol::Udp)
}
