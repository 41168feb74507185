//! The maps of frontends and their buckets, and our copy of them, by which a change writes only what differs.
//!
//! A frontend changes in place, since nftables could not stand in for it meanwhile.

use std::path::Path;

use aya::maps::{Array, MapData, MapError, PerCpuArray, PerCpuValues};
use foldhash::{HashMap, HashSet};

use super::layout::*;
use super::maps::{self, BUCKETS, FRONTENDS, NUMBERS, REASONS, TRAFFIC};
use super::ranges::{self, Ranges, Trie};
use super::target::{Placed, Target};
use crate::error::{Context, Error};

/// One frontend, as the kernel has it.
pub(super) struct Written {
    pub number: u32,
    pub frontend: Frontend,
    pub pages: Vec<(u16, Box<Page>)>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("there is no room")]
    Full,
    #[error(transparent)]
    Kernel(#[from] MapError),
}

pub(super) struct Frontends {
    numbers: aya::maps::HashMap<MapData, Key, u32>,
    frontends: Array<MapData, Frontend>,
    buckets: Array<MapData, Page>,
    traffic: PerCpuArray<MapData, Counts>,
    reasons: PerCpuArray<MapData, u64>,
    trie: Trie,
    written: HashMap<Key, Written>,
    free_numbers: Vec<u32>,
    free_pages: Vec<u16>,
}

/// The frontends that the program sees.
pub(super) fn read(maps: &Path) -> Result<HashMap<Key, Written>, Error> {
    let numbers: aya::maps::HashMap<_, Key, u32> = maps::open(maps, NUMBERS)?;
    let frontends: Array<_, Frontend> = maps::open(maps, FRONTENDS)?;
    let buckets: Array<_, Page> = maps::open(maps, BUCKETS)?;
    let read = |item: Result<(Key, u32), MapError>| {
        let (key, number) = item?;
        let (frontend, mut pages) = (frontends.get(&number, 0)?, Vec::new());
        for page in frontend.pages {
            if pages.iter().all(|it: &(u16, _)| it.0 != page) {
                pages.push((page, Box::new(buckets.get(&page.into(), 0)?)));
            }
        }
        Ok((
            key,
            Written {
                number,
                frontend,
                pages,
            },
        ))
    };
    let all: Result<_, MapError> = numbers.iter().map(read).collect();
    all.doing(&maps::reading(FRONTENDS))
}

impl Frontends {
    pub fn adopt(maps: &Path, capacity: u32) -> Result<Self, Error> {
        let written = read(maps)?;
        let numbers = HashSet::from_iter(written.values().map(|it| it.number));
        let pages = HashSet::from_iter(written.values().flat_map(|it| it.frontend.pages));
        let all = || (0..capacity).rev();
        Ok(Self {
            numbers: maps::open(maps, NUMBERS)?,
            frontends: maps::open(maps, FRONTENDS)?,
            buckets: maps::open(maps, BUCKETS)?,
            traffic: maps::open(maps, TRAFFIC)?,
            reasons: maps::open(maps, REASONS)?,
            trie: Trie::adopt(maps)?,
            written,
            free_numbers: all().filter(|it| !numbers.contains(it)).collect(),
            free_pages: (all().map(|it| it as u16).filter(|it| !pages.contains(it))).collect(),
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.written.keys().copied()
    }

    /// Shuts out the sources that `ranges` does not allow, and lets no other in.
    pub fn narrow(&mut self, key: &Key, ranges: &Ranges) {
        let Some(mut written) = self.written.remove(key) else {
            return;
        };
        let old = (written.frontend.has_ranges != 0).then(|| self.trie.of(written.number));
        match self.set_ranges(&mut written, &ranges::common(&old, ranges)) {
            Ok(()) => drop(self.written.insert(*key, written)),
            Err(_) => self.release(written),
        }
    }

    pub fn remove(&mut self, key: &Key) {
        if let Some(written) = self.written.remove(key) {
            self.release(written);
        }
    }

    /// Makes a frontend lead to `placed`, or else leaves it wholly to nftables.
    pub fn publish(&mut self, key: Key, target: &Target, placed: &Placed) -> Result<(), Failure> {
        let old = self.written.remove(&key);
        let is_new = old.is_none();
        let mut written = old.map_or_else(|| self.reserve(key), Ok)?;
        let result = self.write(&mut written, target, placed).and_then(|()| {
            if is_new {
                self.reset_traffic(written.number)?;
                self.numbers.insert(key, written.number, 0)?;
            }
            Ok(())
        });
        match result {
            Ok(()) => drop(self.written.insert(key, written)),
            Err(_) => self.release(written),
        }
        result
    }

    /// Leaves the count where the status finds it.
    pub fn tell_left_out(&mut self, count: usize) -> Result<(), MapError> {
        let mut counts = self.reasons.get(&LEFT_OUT.into(), 0)?.to_vec();
        counts.iter_mut().take(1).for_each(|it| *it = count as u64);
        (self.reasons).set(LEFT_OUT.into(), PerCpuValues::try_from(counts)?, 0)
    }

    fn reserve(&mut self, key: Key) -> Result<Written, Failure> {
        Ok(Written {
            number: self.free_numbers.pop().ok_or(Failure::Full)?,
            frontend: Frontend {
                key,
                has_ranges: 0,
                // No frontend has this, so the first write is not skipped.
                by_source: u16::MAX,
                pages: [0; PAGES_OF_FRONTEND],
                keeping: Nodes::default(),
                taking: Nodes::default(),
                unreachable: Default::default(),
            },
            pages: Vec::new(),
        })
    }

    /// In this order, every bucket's node is among those that keep flows at every instant.
    fn write(&mut self, it: &mut Written, target: &Target, placed: &Placed) -> Result<(), Failure> {
        let contents = placed.buckets.as_chunks::<PAGE>().0;
        let lacking = contents.len().saturating_sub(it.pages.len());
        let spare = (self.free_pages.len().checked_sub(lacking)).ok_or(Failure::Full)?;
        // No page has this content, so each new one is written.
        let blank = |page| (page, Box::new([u16::MAX; PAGE]));
        it.pages.extend(self.free_pages.drain(spare..).map(blank));

        self.set_ranges(it, &target.ranges)?;
        let mut frontend = it.frontend;
        (frontend.keeping.0.iter_mut().zip(placed.keeping.0)).for_each(|(old, new)| *old |= new);
        self.set(it, frontend)?;
        for ((page, old), new) in it.pages.iter_mut().zip(contents) {
            if **old != *new {
                self.buckets.set((*page).into(), new, 0)?;
                **old = *new;
            }
        }
        // Its node may be one that an earlier process knew. A connection loses nothing by staying.
        let keeps_all =
            placed.has_unplaced && i32::from(frontend.key.protocol) == libc::IPPROTO_TCP;
        let frontend = Frontend {
            by_source: target.by_source.into(),
            pages: std::array::from_fn(|at| it.pages[at % contents.len()].0),
            keeping: if keeps_all {
                frontend.keeping
            } else {
                placed.keeping
            },
            taking: placed.taking,
            unreachable: placed.unreachable,
            ..frontend
        };
        self.set(it, frontend)?;
        (self.free_pages).extend(it.pages.drain(contents.len()..).map(|it| it.0));
        Ok(())
    }

    /// A source that was allowed and stays so is let in throughout.
    fn set_ranges(&mut self, it: &mut Written, ranges: &Ranges) -> Result<(), MapError> {
        if it.frontend.has_ranges == 0 {
            // A writer that died may have left some.
            self.trie.keep_only(it.number, ranges)?;
        }
        self.trie.add(it.number, ranges)?;
        let has_ranges = ranges.is_some().into();
        self.set(
            it,
            Frontend {
                has_ranges,
                ..it.frontend
            },
        )?;
        self.trie.keep_only(it.number, ranges)
    }

    fn set(&mut self, it: &mut Written, frontend: Frontend) -> Result<(), MapError> {
        if it.frontend != frontend {
            self.frontends.set(it.number, frontend, 0)?;
            it.frontend = frontend;
        }
        Ok(())
    }

    fn reset_traffic(&mut self, number: u32) -> Result<(), MapError> {
        let zeros = vec![Counts::default(); self.traffic.get(&number, 0)?.len()];
        self.traffic.set(number, PerCpuValues::try_from(zeros)?, 0)
    }

    /// Deleting allocates nothing, so it fails only for an element that is not there.
    fn release(&mut self, written: Written) {
        let _ = self.numbers.remove(&written.frontend.key);
        let _ = self.trie.keep_only(written.number, &None);
        self.free_numbers.push(written.number);
        (self.free_pages).extend(written.pages.into_iter().map(|it| it.0));
    }
}
