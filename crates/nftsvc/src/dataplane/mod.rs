//! Keeps the kernel in step with the embedder's Services.

mod alarm;
mod api;
mod commit;
mod kernel;
mod neighbours;
mod options;
mod report;

pub use api::Dataplane;
pub(crate) use kernel::read_tables;
pub use options::Options;
pub use report::{Report, Timings};
