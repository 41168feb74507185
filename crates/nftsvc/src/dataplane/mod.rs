//! Keeps the kernel in step with the embedder's Services.

mod alarm;
mod api;
mod commit;
mod edit;
mod editor;
mod guests;
mod kernel;
mod look;
mod options;
mod pace;
mod report;
#[cfg(test)]
#[path = "../../tests/unit/commit.rs"]
mod tests;
mod turns;

pub use api::Dataplane;
pub use editor::Editor;
pub(crate) use kernel::read_tables;
pub use options::Options;
pub use report::{Report, Timings};
