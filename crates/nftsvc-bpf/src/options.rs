use std::path::{Path, PathBuf};

use nftsvc::Config;

use crate::cgroup::Cgroup;
use crate::pins::{Owner, Pins, check_file_system};
use crate::{Error, SocketLb, Status, addresses, needs};

/// How a [`SocketLb`] is opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) pods: bool,
    pub(crate) localhost_node_ports: bool,
    pub(crate) capacity: u32,
    pub(crate) file_system: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pods: false,
            localhost_node_ports: false,
            capacity: 1 << 19,
            file_system: "/sys/fs/bpf".into(),
        }
    }
}

impl Options {
    /// Also balances the cgroup's sockets in other network namespaces. It is off by default,
    /// because a service mesh's sidecar must see Service addresses.
    ///
    /// Connections that nftables would masquerade are still left to it, and so is the first one of
    /// each pod, which shows the pod's address. Where [pods](nftsvc::Pods) are known by their
    /// interface, which `connect()` cannot see, all of them are left to it. So is a pod with several
    /// interfaces, which might route an endpoint another way than the cluster IP, and one that is newer
    /// than the last commit or [repair](SocketLb::repair).
    pub fn pods(mut self, pods: bool) -> Self {
        self.pods = pods;
        self
    }

    /// Serves TCP node ports on 127.0.0.1 and ::1 to the node's own sockets. It is off by default.
    ///
    /// nftables cannot serve these addresses, so what is left to it is refused.
    pub fn localhost_node_ports(mut self, serve: bool) -> Self {
        self.localhost_node_ports = serve;
        self
    }

    /// Sets how many pairs of frontend and endpoint the programs hold: 524,288 by default. Each
    /// costs 16 bytes of kernel memory, and about 130 more while in use. Frontends that do not fit
    /// are left to nftables. Opening with another capacity than before starts afresh.
    pub fn capacity(mut self, pairs: u32) -> Self {
        self.capacity = pairs.max(1);
        self
    }

    /// Sets where the BPF file system is mounted: `/sys/fs/bpf` by default.
    pub fn file_system(mut self, path: impl Into<PathBuf>) -> Self {
        self.file_system = path.into();
        self
    }

    /// [`SocketLb::open`] with these options.
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn open(&self, cgroup: impl AsRef<Path>, config: &Config) -> Result<SocketLb, Error> {
        SocketLb::open_with(self, cgroup.as_ref(), config)
    }

    /// Looks for what [`open`](Self::open) needs, and loads and changes nothing.
    ///
    /// # Errors
    ///
    /// Those of `open` that show without loading a program.
    pub fn check(&self, cgroup: impl AsRef<Path>) -> Result<(), Error> {
        needs::SOCKET_LB.check()?;
        Cgroup::open(cgroup.as_ref())?;
        addresses::namespace_cookie()?;
        check_file_system(&self.file_system)
    }

    /// [`remove`](crate::remove) in this [file system](Self::file_system).
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn remove(&self, config: &Config) -> Result<bool, Error> {
        match Pins::find(&self.file_system, config, Owner::Sockets)? {
            Some(pins) => pins.remove().map(|()| true),
            None => Ok(false),
        }
    }

    /// [`status`](crate::status) in this [file system](Self::file_system).
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn status(&self, config: &Config) -> Result<Option<Status>, Error> {
        let pins = Pins::find(&self.file_system, config, Owner::Sockets)?;
        pins.map_or(Ok(None), |pins| Status::read(&pins))
    }
}
