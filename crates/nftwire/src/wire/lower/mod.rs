//! From statements to the kernel's expressions: registers, byte order and implied protocol tests.
//!
//! Registers are counted in words of four bytes. A statement starts at word 0, and an expression
//! may use all words from its own on, because what lies to its right is computed later.

mod action;
mod load;
mod rule;
mod state;
mod store;

pub(super) use rule::rule;
pub(super) use state::{Anonymous, Target};
