//! The one element that says that our writer lives. See [`Config::lease`].

use nftwire::prelude::*;

use super::names::NAMES;
use crate::model::Config;

/// Dynamic, so that comparing tables leaves its element out.
pub(super) fn set() -> Set<u32> {
    let set = Set::new(NAMES.lease.name(), numgen::random(1)).dynamic();
    set.timeouts().comment("Empty once the writer has gone")
}

/// The beginning of a rule that stops matching when the lease lapses.
pub(super) fn while_held(config: &Config) -> Rule {
    // A draw from one number is a constant that `nft` can write as a key, and has no shared counter.
    let is_held = config.lease.map(|_| numgen::random(1).in_set(&NAMES.lease));
    is_held.into_iter().fold(Rule::new(), Rule::when)
}

pub(crate) fn renew(config: &Config, transaction: &mut Transaction) {
    for (version, timeout) in (config.versions.iter()).filter_map(|it| Some((it, config.lease?))) {
        let (table, mut set) = (Table::new(version.family(), &config.table_name), set());
        set.insert(0).timeout(timeout);
        transaction.flush_set(&table, set.name());
        transaction.add_elements(&table, &set);
    }
}
