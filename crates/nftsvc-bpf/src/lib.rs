//! Chooses a TCP connection's endpoint in `connect()`, so that its packets need no NAT.
//!
//! [`SocketLb`] attaches eBPF programs to a cgroup and keeps them in step with a
//! [`Dataplane`](nftsvc::Dataplane). They take only the connections that they can serve exactly as
//! nftables would; all others pass untouched, and nftables serves them. `getpeername` keeps
//! answering with the Service's address.
//!
//! ```no_run
//! use nftsvc::{Config, Dataplane, Endpoint, Frontend, Port, Service};
//! use nftsvc_bpf::SocketLb;
//!
//! let mut dataplane = Dataplane::open(Config::new())?;
//! let mut socket_lb = SocketLb::open("/sys/fs/cgroup", dataplane.config())?;
//!
//! let port = Port::tcp(80)
//!     .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
//!     .endpoints([Endpoint::remote(([10, 244, 2, 11], 8080))]);
//! dataplane.upsert(Service::new("web").port(port));
//! let report = socket_lb.commit(&mut dataplane)?; // in place of dataplane.commit()
//! report.into_flow_cleanup().run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The programs outlive the process, as the rules do. So whoever once enabled them must call
//! [`remove`] before committing without them, or they go on serving the old endpoints.
//!
//! It needs Linux 5.14 on a little-endian machine, cgroup v2, a BPF file system, `CAP_BPF` and
//! `CAP_NET_ADMIN`. The compiled programs ship with the crate, so building it needs no BPF tools.
//!
//! [`direct`] is the crate's other datapath: direct return in XDP, for load-balancer addresses.
//!
//! # Panics
//!
//! No call panics, whatever it is given and whatever the kernel answers.

#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod addresses;
mod balancer;
mod cgroup;
mod deadline;
pub mod direct;
mod endpoints;
mod error;
mod layout;
mod needs;
mod options;
mod pins;
mod pod_interfaces;
mod pod_networks;
mod programs;
mod rtnetlink;
mod status;
mod target;

pub use balancer::SocketLb;
pub use error::{Error, ErrorKind};
pub use options::Options;
pub use status::Status;

/// Embedders move these between threads, so no private field may take that away.
const _: () = {
    const fn sendable<T: Send>() {}
    const fn shareable<T: Send + Sync>() {}
    sendable::<(SocketLb, direct::DirectReturn)>();
    shareable::<(direct::Options, direct::Status)>();
    shareable::<(Error, Options, Status)>();
};

/// Detaches the programs that serve `config`'s table in this thread's network namespace, and says
/// whether there were any. Established connections stay, and nftables serves the new ones.
///
/// # Errors
///
/// If what is pinned cannot be opened or removed.
pub fn remove(config: &nftsvc::Config) -> Result<bool, Error> {
    Options::default().remove(config)
}

/// Whether `cgroup` is the mount that a container gets of its own cgroup, and not the host's. Programs
/// on it balance that container's sockets and no others.
pub fn is_confined(cgroup: impl AsRef<std::path::Path>) -> bool {
    cgroup::Cgroup::open(cgroup.as_ref()).is_ok_and(|cgroup| cgroup.is_confined())
}

/// What is installed for `config`'s table in this thread's network namespace, if anything.
///
/// # Errors
///
/// If what is pinned cannot be read.
pub fn status(config: &nftsvc::Config) -> Result<Option<Status>, Error> {
    Options::default().status(config)
}
