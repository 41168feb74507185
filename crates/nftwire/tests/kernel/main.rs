//! nftwire against the real kernel.

mod conntrack;
mod errors;
mod faithful;
mod foreign;
mod memory;
mod modules;
mod monitor;
mod packets;
mod reading;
mod reconcile;
mod rules;
mod sets;
mod state;
mod statements;
mod support;
