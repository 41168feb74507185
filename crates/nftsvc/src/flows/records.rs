//! Keeps the tables' [records of former endpoints](crate::layout::former) up to date.

use foldhash::{HashMap, HashSet};
use nftwire::Transaction;

use crate::layout::Snapshot;
use crate::layout::former::{self, Record};
use crate::model::{AddrPort, Config, Destination};
use crate::plan::{Served, Standing};

/// The most expiring records that the tables are given. Then they start again without any.
const MOST: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Records {
    /// Those that still count: the ones that do not expire, and all those of Services that we have
    /// not compiled.
    by_frontend: HashMap<Destination, Vec<Record>>,
    expiring: usize,
}

/// The records as a commit leaves them.
pub(super) struct Edit {
    /// Of the frontends whose records change, or of all.
    next: Records,
    is_whole: bool,
    written: Vec<Record>,
}

impl Records {
    pub fn of(&self, frontend: Destination) -> &[Record] {
        self.by_frontend.get(&frontend).map_or(&[], |it| it)
    }

    /// Starts from the tables, if they were read.
    pub fn edit(&self, found: Option<&Snapshot>) -> Edit {
        let mut next = Self {
            expiring: if found.is_some() { 0 } else { self.expiring },
            ..Self::default()
        };
        for record in found.into_iter().flat_map(former::read) {
            next.expiring += usize::from(record.expires);
            (next.by_frontend.entry(record.frontend).or_default()).push(record);
        }
        Edit {
            next,
            is_whole: found.is_some(),
            written: Vec::new(),
        }
    }

    pub fn apply(&mut self, edit: Edit) {
        if edit.is_whole {
            self.by_frontend.clear();
        }
        for (frontend, records) in edit.next.by_frontend {
            match records.is_empty() {
                true => self.by_frontend.remove(&frontend),
                false => self.by_frontend.insert(frontend, records),
            };
        }
        self.expiring = edit.next.expiring;
    }
}

impl Edit {
    pub fn frontends(&self) -> impl Iterator<Item = Destination> {
        self.next.by_frontend.keys().copied()
    }

    /// Records the endpoints that have `left` a frontend's pools, and has the records of those that are
    /// no longer listed expire. Returns the earlier records' endpoints that are no longer listed.
    pub fn update(
        &mut self,
        last: &Records,
        frontend: Destination,
        now: Option<&Served>,
        left: HashSet<AddrPort>,
    ) -> Vec<AddrPort> {
        let recorded = if self.is_whole { &self.next } else { last }.of(frontend);
        if recorded.is_empty() && left.is_empty() {
            return Vec::new();
        }
        let had = HashMap::from_iter(recorded.iter().map(|it| (it.endpoint, it.expires)));
        let is_known = now.is_none_or(|it| it.spare.is_some());
        let is_gone = |it| is_known && now.is_none_or(|now| now.standing(it) == Standing::Nothing);
        let mut all = Vec::from_iter(left.iter().chain(had.keys()).copied());
        all.sort_unstable();
        all.dedup();
        let mut kept = Vec::new();
        for endpoint in all {
            let had = had.get(&endpoint).copied();
            let expires = match is_known && left.contains(&endpoint) {
                true => is_gone(endpoint),
                false => is_gone(endpoint) || had.unwrap_or(true),
            };
            let record = Record {
                frontend,
                endpoint,
                expires,
            };
            if had != Some(expires) || expires && left.contains(&endpoint) {
                self.written.push(record);
            }
            kept.extend((!expires || !is_known).then_some(record));
        }
        self.next.by_frontend.insert(frontend, kept);
        had.into_keys().filter(|&it| is_gone(it)).collect()
    }

    pub fn write(&mut self, last: &Records, config: &Config, transaction: &mut Transaction) {
        if self.written.is_empty() {
            return;
        }
        let (new, mut all): (Vec<_>, Vec<_>) = self.written.drain(..).partition(|it| it.expires);
        let flush = self.next.expiring + new.len() > MOST;
        if flush {
            let next = &self.next.by_frontend;
            let stays = |it: &(&_, _)| !self.is_whole && !next.contains_key(it.0);
            let kept = last.by_frontend.iter().filter(stays).chain(next);
            all = kept.flat_map(|it| it.1).copied().collect();
            self.next.expiring = 0;
        }
        self.next.expiring += new.len().min(MOST);
        all.extend(new.into_iter().take(MOST));
        for &version in &config.versions {
            former::write(&all, flush, (version, &config.table_name), transaction);
        }
    }
}
