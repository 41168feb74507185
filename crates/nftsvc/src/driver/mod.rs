//! The loop around a dataplane.

mod datapath;

pub use datapath::Datapath;
