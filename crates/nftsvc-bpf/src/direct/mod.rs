//! Direct return: an XDP program hands a load balancer's packets to the nodes of its endpoints.
//!
//! For a Service with [`Forwarding::Direct`](nftsvc::Forwarding::Direct), the node where a packet enters
//! picks an endpoint by a consistent hash, and sends the packet on with new MAC addresses and nothing else
//! changed. The rules of that endpoint's node serve it as any outside client's, and the reply goes straight
//! to the client. The nodes must share a layer-2 network.
//!
//! ```no_run
//! use nftsvc::{Config, Dataplane, Endpoint, Forwarding, Frontend, Policy, Port, Service};
//! use nftsvc_bpf::direct::DirectReturn;
//!
//! let mut dataplane = Dataplane::open(Config::new())?;
//! let mut direct = DirectReturn::open(["eth0"], dataplane.config())?;
//!
//! let port = Port::tcp(443)
//!     .frontend(Frontend::load_balancer([192, 0, 2, 1]).policy(Policy::Local))
//!     .endpoint(Endpoint::local(([10, 244, 1, 5], 8443)))
//!     .endpoint(Endpoint::remote(([10, 244, 2, 5], 8443)));
//! dataplane.upsert(Service::new("web").forwarding(Forwarding::Direct).port(port));
//! let report = dataplane.commit_beside(&mut direct)?; // in place of dataplane.commit()
//! report.into_flow_cleanup().run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The program outlives the process, as the rules do. So whoever once enabled it must call [`remove`]
//! before committing without it. It needs Linux 5.14 on a little-endian machine, a BPF file system,
//! `CAP_BPF`, `CAP_NET_ADMIN` and `CAP_PERFMON`.

mod attach;
mod forwarder;
mod frontends;
mod hops;
mod interfaces;
// Some of it is only the program's.
#[allow(dead_code)]
mod layout;
mod maps;
mod options;
mod ranges;
mod reason;
mod routing;
mod status;
mod target;

use nftsvc::Config;

pub(crate) use attach::{LINK, detach_all};
pub use forwarder::DirectReturn;
pub use options::Options;
pub use reason::Reason;
pub use status::{Forwarded, Status, Traffic};

use crate::Error;

/// Detaches the program that serves `config`'s table in this thread's network namespace, and says whether
/// there was one. The connections that it led to other nodes break.
///
/// # Errors
///
/// If what is pinned cannot be opened or removed.
pub fn remove(config: &Config) -> Result<bool, Error> {
    Options::default().remove(config)
}

/// What is installed for `config`'s table in this thread's network namespace, if anything.
///
/// # Errors
///
/// If what is pinned cannot be read.
pub fn status(config: &Config) -> Result<Option<Status>, Error> {
    Options::default().status(config)
}
