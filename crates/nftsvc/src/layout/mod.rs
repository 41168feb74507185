//! Where routes lie in a table: one writer, for the newest layout, and a reader for each layout.
//!
//! Services are set elements. The chains are shared, and depend only on the configuration and the
//! table's shape; affinity alone has chains of its own. `docs/ruleset.md` gives the reasons for
//! the order of the lookups.

mod affinity;
mod chains;
pub(crate) mod counters;
mod departed;
mod elements;
mod keys;
pub(crate) mod lease;
mod masquerade;
mod names;
mod pickers;
mod placement;
mod read;
mod shape;
mod skeleton;
mod terms;
pub(crate) mod trace;
mod v1;
mod view;
mod writer;

pub(crate) use keys::proto;
pub(crate) use read::{Depth, Found, Snapshot, affinity_use, has_lapsed, read_affinity};
pub(crate) use skeleton::{damage, probe_hashing, probe_table};
pub(crate) use writer::Written;
