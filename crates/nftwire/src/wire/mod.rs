//! Between the model and the kernel's bytes.
//!
//! *Lowering* turns a rule's statements into the kernel's expressions, which pass values through
//! registers. *Lifting* is the way back. Attribute numbers are those of
//! `linux/netfilter/nf_tables.h`, and [`attr`] has a module of them for each kind of message and
//! of expression.
//!
//! A module imports only from the groups above its own, and never from this file.

pub(crate) mod attr;
mod common;
mod register;

mod simple;
mod userdata;
mod verdict;

pub(crate) mod element;
mod lift;
mod lower;
mod set;

mod batch;
pub(crate) mod decode;

mod compare;

pub(crate) use batch::Batch;
pub(crate) use common::{HEADER_LEN, header};
#[cfg(test)]
pub(crate) use compare::through_the_wire;
pub(crate) use lift::Surroundings;
pub(crate) use verdict::verdict;
