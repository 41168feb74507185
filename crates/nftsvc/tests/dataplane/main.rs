//! The dataplane against the real kernel, each test in a network namespace of its own.

mod affinity;
mod changes;
mod coexistence;
mod edits;
mod explain;
mod faults;
mod feed;
mod fixtures;
mod flows;
mod hashing;
mod host_ports;
mod lease;
mod masquerade;
mod overlaps;
mod packets;
mod peers;
mod problems;
mod ranges;
mod repair;
mod restart;
mod sources;
mod stale;
mod statistics;
mod upgrade;
mod weights;
