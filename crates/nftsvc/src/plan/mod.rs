//! Decides what each frontend means and who owns it. Knows nothing of how nftables keeps that.

mod claims;
mod desired;
mod invalid;
mod masquerade;
mod planner;
mod pools;
mod requests;
mod route;
mod selection;
mod sources;

pub use route::{Change, Feature, Route};

pub(crate) use masquerade::{Client, Masquerading};
pub(crate) use planner::{Inputs, Notes, Planner};
pub(crate) use pools::HASH_BUCKETS;
pub(crate) use route::{Affinity, Choice, Hashing, Pool, Routes, Terms};
