//! The programs on the real kernel. Each test has a cgroup and a BPF file system to itself.

mod changes;
mod direct;
mod layout;
mod lease;
mod lifecycle;
mod node;
mod pods;
mod rig;
