//! The dataplane against the real kernel, each test in a network namespace of its own.

mod changes;
mod coexistence;
mod explain;
mod faults;
mod feed;
mod fixtures;
mod flows;
mod hashing;
mod lease;
mod masquerade;
mod packets;
mod peers;
mod problems;
mod repair;
mod restart;
mod statistics;
mod upgrade;
