//! Decides what each frontend means and who owns it. Knows nothing of how nftables keeps that.

mod change;
mod claims;
mod desired;
mod direct;
mod edits;
mod invalid;
mod masquerade;
mod newcomer;
mod planner;
mod pool;
mod pools;
mod requests;
mod route;
mod selection;
mod served;
mod shares;
mod sorted;
mod sources;
mod validity;
mod weights;

pub use change::Change;
pub use direct::Direct;
pub use route::{Feature, Route};

pub(crate) use masquerade::{Client, Masquerading, OwnSource};
pub(crate) use newcomer::Newcomer;
pub(crate) use planner::{Inputs, Notes, Planner};
pub(crate) use pool::{Affinity, Choice, Hashing, Pool};
pub(crate) use route::{Routes, Terms};
pub(crate) use served::{Served, Standing};
pub(crate) use shares::reduced;
