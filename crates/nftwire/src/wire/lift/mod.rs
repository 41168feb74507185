//! From the kernel's expressions to statements: the inverse of lowering, and of what `nft` does.

mod action;
mod condition;
mod key;
mod load;
mod registers;
mod rule;
mod state;
mod store;

pub(super) use rule::{piecemeal, rule};
pub(crate) use state::Surroundings;
