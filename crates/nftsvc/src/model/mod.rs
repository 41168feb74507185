//! The plain values that embedders hand in, and the problems that they get back.

mod config;
mod endpoint;
mod frontend;
pub(crate) mod identity;
mod node;
mod problem;
mod service;

pub(crate) use config::UNASSIGNED_PRIORITY;
pub use config::{Config, ConfigError, Masquerade, Pods};
pub use endpoint::{Endpoint, Readiness, count_local_endpoints};
pub use frontend::{Destination, Frontend, FrontendKind, Policy, Protocol, Sources};
pub use node::Node;
pub use problem::{OneLine, Problem, ProblemKind};
pub use service::{Balancing, Port, Service};

pub(crate) use endpoint::{AddrPort, Location};
