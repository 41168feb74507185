//! Direct return, on nodes that each test makes.

mod connections;
mod fallback;
mod flood;
mod frames;
mod lifecycle;
mod rig;
mod rules;
mod table;
