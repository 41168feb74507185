//! The pinned maps: their names, sizes and types.

use std::path::{Path, PathBuf};

use aya::maps::{Map, MapData, MapError};

use super::Options;
use super::layout::{Counts, Frontend, Hop, Key, Settings, Source, WAYS};
use crate::deadline;
use crate::error::{Context, Error};
use crate::pins::Pins;

/// The version of what the maps hold.
pub(super) const LAYOUT: &str = "v1-";

pub(super) const NUMBERS: &str = "NUMBERS";
pub(super) const FRONTENDS: &str = "FRONTENDS";
pub(super) const BUCKETS: &str = "BUCKETS";
pub(super) const SOURCES: &str = "SOURCES";
pub(super) const HOPS: &str = "HOPS";
pub(super) const TRAFFIC: &str = "TRAFFIC";
pub(super) const REASONS: &str = "REASONS";

const RANGES_FOR_EACH_FRONTEND: u32 = 64;

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: it is `repr(C)`, made of integers, and has no padding.
        #[allow(unsafe_code)]
        unsafe impl aya::Pod for $type {}
    )*};
}
plain!(Counts, Frontend, Hop, Key, Settings, Source);

impl Options {
    pub(super) fn places(&self) -> u32 {
        self.flows.div_ceil(WAYS as u32)
    }

    pub(super) fn maps(&self, pins: &Pins) -> PathBuf {
        (pins.folder()).join(format!("{LAYOUT}{}-{}", self.capacity, self.places()))
    }

    /// Every map, with its size unless the program fixes that.
    pub(super) fn sizes(&self) -> [(&'static str, Option<u32>); 10] {
        let capacity = Some(self.capacity);
        [
            (NUMBERS, capacity),
            (FRONTENDS, capacity),
            (BUCKETS, capacity),
            (SOURCES, Some(self.capacity * RANGES_FOR_EACH_FRONTEND)),
            (TRAFFIC, capacity),
            ("FLOWS", Some(self.places())),
            ("FRAGMENTS", None),
            (HOPS, None),
            (REASONS, None),
            (deadline::MAP, None),
        ]
    }
}

pub(super) fn open<T: TryFrom<Map, Error = MapError>>(maps: &Path, name: &str) -> Result<T, Error> {
    let map = MapData::from_pin(maps.join(name)).and_then(Map::from_map_data);
    map.and_then(T::try_from).doing(&reading(name))
}

pub(super) fn reading(name: &str) -> String {
    format!("read the BPF map {name}")
}
