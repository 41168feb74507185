//! Direct return, on nodes that each test makes.

mod connections;
mod fallback;
mod flood;
mod frames;
mod layout;
mod lifecycle;
mod rig;
mod rules;
mod table;
