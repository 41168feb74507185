//! Lets the kernel refuse a commit if another [`Editor`](crate::Editor) came first. The generation
//! would do that too, but commits to any table move it.
//!
//! Each commit adds the next number to a map, with a random value. The kernel refuses to give a key
//! a second value, so only one commit can follow a revision. Nothing is deleted until the map is
//! long, because a process that has deleted something waits for an RCU grace period as it exits.

use std::time::Duration;

use nftwire::prelude::*;
use nftwire::{ErrorKind, MapId};

use crate::model::Config;

pub(super) const NAME: &str = "editor-revisions";
const LONGEST: u32 = 64;
/// Set in the key of an element that reserves the commit after that number, until it expires.
const RESERVED: u32 = 1 << 31;

/// What tells the present state of our tables from every other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Revision(Vec<(IpVersion, Log)>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Log {
    /// The value of number 0, which tells the maps before and after a flush apart.
    epoch: Option<u32>,
    last: u32,
}

/// Dynamic, so that comparing tables leaves its elements out.
pub(super) fn declare(table: &mut Table) -> MapId<u32, u32> {
    let map = Map::new(NAME, numgen::constant(0), numgen::constant(0));
    let about = "The latest commits, by which writers take turns";
    table.add_map(map.dynamic().timeouts().comment(about))
}

fn blank(config: &Config, version: IpVersion) -> (Table, MapId<u32, u32>) {
    let mut table = Table::new(version.family(), &config.table_name);
    let map = declare(&mut table);
    (table, map)
}

impl Revision {
    /// Also returns the token of the writer who has reserved the next commit.
    pub fn read(from: &mut Connection, config: &Config) -> nftwire::Result<(Self, Option<u32>)> {
        let (mut logs, mut holder) = (Vec::new(), None);
        for &version in &config.versions {
            let (mut table, map) = blank(config, version);
            match from.load_elements(&mut table, NAME) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                loaded => loaded?,
            }
            let map = &table[&map];
            let numbers = map.iter().map(|it| it.key()).filter(|&it| it < RESERVED);
            let (epoch, last) = (map.get(&0), numbers.max().unwrap_or(0));
            holder = holder.or(map.get(&(RESERVED | last)));
            logs.push((version, Log { epoch, last }));
        }
        Ok((Self(logs), holder))
    }

    /// Ends a transaction, which then fails unless the tables are still at this revision. It moves
    /// all of them on, also the `new` ones that it makes, and may `reserve` the commit after it.
    pub fn advance(
        &self,
        config: &Config,
        new: &[IpVersion],
        (token, reserve): (u32, Option<Duration>),
        transaction: &mut Transaction,
    ) {
        for &version in &config.versions {
            let known = self.0.iter().find(|it| it.0 == version).map(|it| it.1);
            let Some(log) = known.or(new.contains(&version).then(Log::default)) else {
                continue;
            };
            let (mut table, map) = blank(config, version);
            let mut next = log.epoch.map_or(0, |_| log.last + 1);
            table[&map].insert(0, log.epoch.unwrap_or(token));
            table[&map].insert(next, token);
            if next >= LONGEST || (log.epoch.is_none() && log.last > 0) {
                transaction.add_elements(&table, &table[&map]);
                transaction.flush_set(&table, NAME);
                table.clear_elements();
                next = 0;
                table[&map].insert(next, token);
            }
            if let Some(timeout) = reserve {
                table[&map].insert(RESERVED | next, token).timeout(timeout);
            }
            transaction.add_elements(&table, &table[&map]);
        }
    }
}
