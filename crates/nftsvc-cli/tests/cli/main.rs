//! The `nftsvc` binary, on the real kernel. Each test has a network namespace of its own.

mod bad_input;
mod commands;
mod doctor;
mod explain;
mod flows;
mod format;
#[cfg(feature = "daemon")]
mod kernels;
mod memory;
mod reconcile;
mod rig;
#[cfg(feature = "daemon")]
mod serve;
mod sharing;
mod signals;
#[cfg(feature = "socket-lb")]
mod socket_lb;
#[cfg(feature = "socket-lb")]
mod xdp;
