use std::fmt;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use nftsvc::driver::Datapath;
use nftsvc::{Change, Config, Dataplane, Report, Route};

use crate::addresses::{BoundAddresses, namespace_cookie};
use crate::cgroup::Cgroup;
use crate::deadline::Deadline;
use crate::endpoints::Endpoints;
use crate::layout::Address;
use crate::pins::{Owner, Pins};
use crate::pod_interfaces::PodInterfaces;
use crate::pod_networks::PodNetworks;
use crate::target::{self, Target};
use crate::{Error, Options, needs, programs};

/// Programs on a cgroup that follow one [`Dataplane`].
///
/// Call [`commit`](Self::commit), [`repair`](Self::repair) and [`audit`](Self::audit) here instead
/// of on the dataplane. BPF maps and nftables share no transaction, so each of them first withdraws
/// the frontends that change, then commits, and then publishes them again. In between, and for good
/// if the process dies there, nftables serves them.
///
/// Dropping it leaves the programs at work: for good, or with a [lease](Config::lease) until that long
/// after the last commit or renewal. They then leave every connection to nftables. Every call blocks on the kernel.
pub struct SocketLb {
    endpoints: Endpoints,
    pod_networks: PodNetworks,
    pod_interfaces: Option<PodInterfaces>,
    deadline: Deadline,
    bound: BoundAddresses,
    localhost_node_ports: bool,
    /// Frontends that were withdrawn and have not been published since.
    withdrawn: HashSet<Address>,
    /// Whether the next commit's changes will not be enough to bring the maps up to date.
    is_behind: bool,
    _lock: File,
}

impl SocketLb {
    /// Balances the sockets of `cgroup` and its descendants that are in this thread's network
    /// namespace, which must be the dataplane's. Of `config`, only the table name is used.
    ///
    /// What an earlier run left goes on working, and the first commit corrects it.
    ///
    /// # Errors
    ///
    /// If the kernel, the cgroup, the file system or our privileges do not allow it, or another
    /// process has the programs open. The [kind](Error::kind) says which.
    pub fn open(cgroup: impl AsRef<Path>, config: &Config) -> Result<Self, Error> {
        Self::options().open(cgroup, config)
    }

    /// Options for opening: pods, node ports on localhost, the capacity or another file system.
    pub fn options() -> Options {
        Options::default()
    }

    pub(crate) fn open_with(
        options: &Options,
        cgroup: &Path,
        config: &Config,
    ) -> Result<Self, Error> {
        needs::SOCKET_LB.check()?;
        let cgroup = Cgroup::open(cgroup)?;
        let namespace = namespace_cookie()?;
        let pins = Pins::create(&options.file_system, config, Owner::Sockets)?;
        let lock = pins.lock()?;
        let maps = pins.maps(options.capacity);
        if let Err(error) = programs::attach(&maps, &cgroup, namespace, options) {
            // The first error is the one to tell.
            let _ = pins.remove_if_unused();
            return Err(error);
        }
        pins.remove_maps_except(Some(&maps))?;
        Ok(Self {
            endpoints: Endpoints::adopt(&maps, options.capacity)?,
            pod_networks: PodNetworks::adopt(&maps)?,
            pod_interfaces: (options.pods.then(|| PodInterfaces::adopt(&maps))).transpose()?,
            deadline: Deadline::adopt(&maps)?,
            bound: BoundAddresses::watch(options.pods)?,
            localhost_node_ports: options.localhost_node_ports,
            withdrawn: HashSet::default(),
            is_behind: true,
            _lock: lock,
        })
    }

    /// [`Dataplane::commit`], with the programs kept in step.
    ///
    /// # Errors
    ///
    /// Only the dataplane can fail. A frontend that cannot be written to the maps is
    /// [left out](Self::left_out).
    pub fn commit(&mut self, dataplane: &mut Dataplane) -> Result<Report, nftsvc::Error> {
        dataplane.commit_beside(self)
    }

    /// [`Dataplane::repair`], with the programs kept in step. It also commits when the node has
    /// given up a cluster IP that was bound on it.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::repair`].
    pub fn repair(&mut self, dataplane: &mut Dataplane) -> Result<Option<Report>, nftsvc::Error> {
        dataplane.repair_beside(self)
    }

    /// [`Dataplane::audit`], with the programs kept in step.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::audit`].
    pub fn audit(&mut self, dataplane: &mut Dataplane) -> Result<Report, nftsvc::Error> {
        dataplane.audit_beside(self)
    }

    /// [`Dataplane::renew_lease`], for the programs too. Those that have lapsed wait for a commit.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::renew_lease`].
    pub fn renew_lease(&mut self, dataplane: &mut Dataplane) -> Result<bool, nftsvc::Error> {
        dataplane.renew_lease_beside(self)
    }

    /// Becomes readable when the node's addresses or the pods' interfaces change; then call
    /// [`repair`](Self::repair). A cluster IP that is bound on the node is left to nftables.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.bound.descriptor()
    }

    /// How many frontends are left to nftables for want of [room](Options::capacity) or memory.
    pub fn left_out(&self) -> usize {
        self.endpoints.left_out()
    }
}

impl Datapath for SocketLb {
    fn prepare(&mut self, config: &Config) {
        self.pod_networks.withdraw(config);
    }

    fn withdraw(&mut self, changes: &[Change]) {
        for (frontend, target) in self.outcome(changes) {
            // nftables cannot stand in on localhost, so there the endpoints change in place.
            let stays = target.is_some() && frontend.is_localhost();
            if !stays && self.endpoints.withdraw(frontend, target.as_ref()) {
                self.withdrawn.insert(frontend);
            }
        }
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        self.follow_addresses();
        let Some(report) = report else {
            self.is_behind = true;
            return;
        };
        let left_out = self.left_out();
        if !self.is_behind && !report.was_full() {
            self.write(self.outcome(report.changes()));
        }
        // A retry can drop a change whose frontend an earlier attempt withdrew.
        if self.is_behind || report.was_full() || !self.withdrawn.is_empty() {
            let gone = self.endpoints.frontends().map(|frontend| (frontend, None));
            let everything = gone.chain(self.targets(dataplane.routes())).collect();
            self.write(everything);
            self.withdrawn.clear();
            self.is_behind = false;
        }
        self.endpoints.fill_room();
        self.pod_networks.publish(dataplane.config());
        self.deadline.renew(dataplane.config().get_lease());
        if self.left_out() > left_out {
            let frontends = self.left_out();
            tracing::warn!(
                frontends,
                "the BPF map is full, so nftables serves the rest"
            );
        }
    }

    fn lease_renewed(&mut self, config: &Config) {
        if !(self.is_behind && self.deadline.is_past()) {
            self.deadline.renew(config.get_lease());
        }
    }

    fn upkeep(&mut self, _: &Dataplane) -> bool {
        let was_behind = self.is_behind;
        self.follow_addresses() && !was_behind
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.descriptor()]
    }
}

impl SocketLb {
    fn write(&mut self, targets: HashMap<Address, Option<Target>>) {
        // Removals come first, to make room.
        for (&frontend, target) in &targets {
            self.withdrawn.remove(&frontend);
            if target.is_none() {
                self.endpoints.remove(frontend);
            }
        }
        for (frontend, target) in targets {
            if let Some(target) = target {
                self.endpoints.publish(frontend, target);
            }
        }
    }

    /// Returns whether frontends that were hidden are to be published again.
    fn follow_addresses(&mut self) -> bool {
        let addresses = self.bound.changed();
        if let (Some(_), Some(pod_interfaces)) = (&addresses, &mut self.pod_interfaces) {
            pod_interfaces.refresh();
        }
        let has_released = addresses.is_some_and(|bound| self.endpoints.hide_only(bound));
        self.is_behind |= has_released;
        has_released
    }

    /// Where each frontend that the changes touch leads afterwards. It may have changed its owner.
    fn outcome(&self, changes: &[Change]) -> HashMap<Address, Option<Target>> {
        let before = changes.iter().flat_map(Change::before);
        let gone = before.filter_map(|route| Some((target::frontend(route)?, None)));
        let after = changes.iter().flat_map(Change::after);
        gone.chain(self.targets(after)).collect()
    }

    fn targets<'a>(
        &self,
        routes: impl Iterator<Item = &'a Route>,
    ) -> impl Iterator<Item = (Address, Option<Target>)> {
        routes.filter_map(|route| {
            let frontend = target::frontend(route)?;
            let is_wanted = self.localhost_node_ports || !frontend.is_localhost();
            Some((frontend, is_wanted.then(|| Target::of(route)).flatten()))
        })
    }
}

impl fmt::Debug for SocketLb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocketLb")
            .field("frontends", &self.endpoints.frontends().count())
            .field("left_out", &self.left_out())
            .finish_non_exhaustive()
    }
}
