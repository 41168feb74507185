//! What Services mean, stated apart from the compiler, and the bodies of the fuzz targets.
//!
//! Each target takes any bytes, and panics if it finds a fault. `fuzz/` feeds them from libFuzzer,
//! and the tests of this crate from fixed seeds.
#![allow(missing_docs, reason = "only tests and fuzz targets use this crate")]

pub mod generate;
pub mod histories;

pub mod meaning;
pub mod netlink;
pub mod packets;
pub mod readers;
mod reports;
pub mod spec;
pub mod world;
