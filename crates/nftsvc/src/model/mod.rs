//! The plain values that embedders hand in, and the problems that they get back.

mod config;
mod destination;
mod endpoint;
mod frontend;
pub(crate) mod identity;
mod node;
mod port;
mod problem;
mod service;
pub(crate) mod text;

pub(crate) use config::UNASSIGNED_PRIORITY;
pub use config::{Config, ConfigError, Masquerade, Pods};
pub use destination::{Destination, Protocol};
pub use endpoint::{Endpoint, Readiness, count_local_endpoints};
pub use frontend::{Frontend, FrontendKind, Policy, SourceTranslation, Sources};
pub use node::Node;
pub use port::Port;
pub use problem::{OneLine, Problem, ProblemKind};
pub(crate) use service::HASH_BUCKETS;
pub use service::{Balancing, Forwarding, Service};
pub use text::ParseError;

pub(crate) use endpoint::{AddrPort, Location};
