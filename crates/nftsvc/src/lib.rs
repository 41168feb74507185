//! Service load balancing on nftables, for CNI plugins and proxies.
//!
//! Describe [`Service`]s as plain values, and a [`Dataplane`] keeps the kernel in step with them
//! over netlink. Packets go where Kubernetes' kube-proxy would send them, and a change costs the
//! same among 100,000 Services as among 100.
//!
//! ```no_run
//! use std::time::Duration;
//! use nftsvc::{Config, Dataplane, Endpoint, Frontend, Node, Policy, Port, Service, Sources};
//!
//! let office = Sources::only(["198.51.100.0/24".parse()?]);
//! let web = Service::new("shop/web").affinity(Duration::from_secs(600)).port(
//!     Port::tcp(443)
//!         .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
//!         .frontend(Frontend::node_port(30443))
//!         .frontend(Frontend::load_balancer([192, 0, 2, 1]).sources(office).policy(Policy::Local))
//!         .endpoint(Endpoint::local(([10, 244, 1, 5], 8443)))
//!         .endpoint(Endpoint::remote(([10, 244, 2, 5], 8443)).draining()),
//! );
//! let config = Config::new().node(Node::new().address([192, 168, 1, 10]));
//!
//! println!("{}", nftsvc::compile(&config, [&web])?); // no I/O: the ruleset as nft text
//!
//! let mut dataplane = Dataplane::open(config)?; // adopts what an earlier run left
//! dataplane.replace_all([web]); // or upsert, remove, set_endpoints
//! let report = dataplane.commit()?; // one atomic transaction
//! for problem in report.problems() {
//!     eprintln!("{problem}"); // that Service alone was affected
//! }
//! report.into_flow_cleanup().run()?; // here, or on another thread
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A program that keeps running gives the dataplane to a [`driver`], which also retries and repairs.
//! Nothing else starts a thread, and nothing starts a process or needs a runtime. The library logs
//! through `tracing`.
//!
//! # Panics
//!
//! No call panics, whatever it is given and whatever the kernel answers. What is wrong with a Service
//! is a [`Problem`], and what stops a call is an [`Error`].

#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod compiler;
mod dataplane;
pub mod driver;
mod error;
pub mod explain;
mod flows;
#[cfg(feature = "serde")]
pub mod format;
mod layout;
mod model;
mod networks;
mod plan;
mod shortfall;
mod statistics;

pub use ipnet::IpNet;
pub use nftwire::{self, IpVersion};

pub use compiler::{Compiled, compile};
pub use dataplane::{Dataplane, Editor, Options, Report, Timings};
pub use error::{Error, ErrorKind};
pub use flows::{Cleaned, FlowCleanup};
pub use model::{
    Balancing, Config, ConfigError, Destination, Endpoint, Forwarding, Frontend, FrontendKind,
    Masquerade, Node, OneLine, ParseError, Pods, Policy, Port, Problem, ProblemKind, Protocol,
    Readiness, Service, SourceTranslation, Sources, count_local_endpoints,
};
pub use plan::{Change, Direct, Feature, Route};
pub use shortfall::Shortfall;
pub use statistics::{AffinityUsage, Connections, Statistics};
