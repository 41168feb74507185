//! Where routes lie in a table: one writer, for the newest layout, and one reader for all.
//!
//! Services are set elements. The chains are shared, and depend only on the configuration and the
//! table's shape; affinity alone has chains of its own. `docs/ruleset.md` gives the reasons for
//! the order of the lookups.

mod address_map;
mod affinity;
mod arrival;
mod chains;
pub(crate) mod counters;
mod decode;
mod departed;
mod elements;
pub(crate) mod former;
mod index;
mod keys;
pub(crate) mod lease;
mod load;
mod masquerade;
mod moves;
mod names;
mod part;
mod pickers;
mod placement;
mod ranges;
mod read;
mod readiness;
mod revision;
mod seats;
mod settings;
mod shape;
mod skeleton;
mod source_lists;
mod stamp;
mod terms;
mod tier;
pub(crate) mod trace;
mod view;
mod writer;

pub(crate) use departed::has_strays;
pub(crate) use index::is_editors;
pub(crate) use keys::proto;
pub(crate) use part::{Part, stage_whole};
pub(crate) use read::{Depth, Found, Snapshot, affinity_use, has_lapsed, read_affinity};
pub(crate) use revision::Revision;
pub(crate) use skeleton::{damage, probe_hashing, probe_table};
pub(crate) use stamp::Stamp;
pub(crate) use writer::Written;
