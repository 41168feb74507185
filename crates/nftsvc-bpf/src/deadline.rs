//! The time after which the programs leave everything to nftables, as nobody keeps their maps.

use std::path::Path;
use std::time::Duration;

use aya::maps::{Array, Map, MapData};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Error};

pub(crate) const MAP: &str = "DEADLINE";
const NEVER: u64 = 0;

pub(crate) struct Deadline {
    map: Array<MapData, u64>,
    written: u64,
}

impl Deadline {
    pub fn adopt(maps: &Path) -> Result<Self, Error> {
        let action = "read the BPF map of the deadline";
        let map = MapData::from_pin(maps.join(MAP));
        let map = map.and_then(|map| Array::try_from(Map::Array(map)));
        let map = map.doing(action)?;
        let written = map.get(&0, 0).doing(action)?;
        Ok(Self { map, written })
    }

    /// Programs of the first release have no such map.
    pub fn has_passed(maps: &Path) -> Result<bool, Error> {
        let deadline = maps.join(MAP).exists().then(|| Self::adopt(maps));
        Ok(deadline.transpose()?.is_some_and(|it| it.is_past()))
    }

    pub fn is_past(&self) -> bool {
        self.written != NEVER && self.written <= after(Duration::ZERO)
    }

    pub fn renew(&mut self, lease: Option<Duration>) {
        let deadline = lease.map_or(NEVER, after);
        if deadline != self.written {
            match self.map.set(0, deadline, 0) {
                Ok(()) => self.written = deadline,
                Err(error) => tracing::warn!(%error, "cannot renew the lease of the eBPF programs"),
            }
        }
    }
}

/// On the programs' clock.
fn after(time: Duration) -> u64 {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    u64::try_from(now.saturating_add(time).as_nanos()).unwrap_or(u64::MAX)
}
