//! The one element that says that our writer lives. See [`Config::lease`].

use nftwire::prelude::*;

use super::names::NAMES;
use crate::model::Config;

/// Dynamic, so that comparing tables leaves its element out.
pub(super) fn set() -> Set<u32> {
    let set = Set::new(NAMES.lease.name(), numgen::random(1)).dynamic();
    set.timeouts().comment("Empty once the writer has gone")
}

/// Continues a rule, so that it stops matching when the lease lapses.
pub(super) fn while_held(rule: Rule, config: &Config) -> Rule {
    // A draw from one number is a constant that `nft` can write as a key, and has no shared counter.
    let is_held = config.lease.map(|_| numgen::random(1).in_set(&NAMES.lease));
    is_held.into_iter().fold(rule, Rule::when)
}

/// Lets a packet pass once the lease has lapsed, if its cluster IP is bound on the node. IPVS binds
/// them, and takes packets only after all nat chains.
pub(super) fn yield_to_ipvs(config: &Config, version: IpVersion) -> Option<Rule> {
    config.lease?;
    let to_cluster_ip = Rule::new().when(version.daddr().in_set(&NAMES.cluster_ips));
    let lapsed = to_cluster_ip.when(numgen::random(1).not_in_set(&NAMES.lease));
    Some(lapsed.when(fib::DADDR_TYPE.eq(AddrType::LOCAL)).accept())
}

/// Unless it `may_revive`, the kernel refuses it as not found if the lease has lapsed or is missing.
pub(crate) fn renew(config: &Config, may_revive: bool, transaction: &mut Transaction) {
    for (version, timeout) in (config.versions.iter()).filter_map(|it| Some((it, config.lease?))) {
        let (table, mut set) = (Table::new(version.family(), &config.table_name), set());
        set.insert(0).timeout(timeout);
        match may_revive {
            true => transaction.flush_set(&table, set.name()),
            false => transaction.delete_elements(&table, &set),
        }
        transaction.add_elements(&table, &set);
    }
}
