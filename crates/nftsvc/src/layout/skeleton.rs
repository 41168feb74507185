//! All of a table that belongs to no Service.

use nftwire::prelude::*;

use super::names::TABLE_COMMENT;
use super::shape::Shape;
use super::{chains, counters, departed, elements, sets};
use crate::model::{Config, Masquerade, Problem, ProblemKind};

/// The sets that routes are written to, with nothing in them.
pub(super) fn empty_sets(config: &Config, version: IpVersion, shape: &Shape) -> Table {
    let mut table = Table::new(version.family(), &config.table_name).comment(TABLE_COMMENT);
    sets::declare(&mut table, version, shape);
    if config.count_connections {
        counters::declare(&mut table, version);
    }
    table
}

pub(super) fn skeleton(config: &Config, version: IpVersion, shape: &Shape) -> Table {
    let mut table = empty_sets(config, version, shape);
    elements::put_settings(&mut table, config, version);
    if config.masquerade == Masquerade::Sets {
        departed::declare(&mut table, version);
    }
    chains::add(&mut table, config, version, shape);
    if config.count_connections {
        counters::add_chains(&mut table, version);
    }
    table
}

/// For a dry run that asks whether the kernel can make the table. One that exists fails it too.
pub(crate) fn probe_table(config: &Config, version: IpVersion) -> Transaction {
    let mut transaction = Transaction::new();
    transaction.reconcile(None, &skeleton(config, version, &Shape::default()));
    transaction
}

/// For a dry run that asks whether the kernel has `nft_hash`.
pub(crate) fn probe_hashing(config: &Config, family: Family) -> Transaction {
    let mut table = Table::new(family, &config.table_name);
    let chain = table.add_chain(Chain::new("probe"));
    table[&chain].push(Rule::new().when(hash::jhash(th::SPORT, 2, 1).eq(0)));
    let mut transaction = Transaction::new();
    transaction.add_table(&table);
    transaction
}

/// Tells that a table from the kernel has lost rules, without knowing how it was configured.
///
/// Other settings and the Services only add chains and rules to those of an empty table with the
/// defaults, and none of our chains is ever empty. A rule that was replaced is not noticed.
pub(crate) fn damage(table: &Table) -> Option<Problem> {
    let mut versions = [IpVersion::V4, IpVersion::V6].into_iter();
    let version = versions.find(|it| it.family() == table.family())?;
    let least = skeleton(&Config::new(), version, &Shape::default());
    let rules = |table: &Table, name| table.chain(name).map_or(0, |chain| chain.rules().len());
    let mut names = least.chains().chain(table.chains()).map(|it| it.name());
    let cause = match names.find(|&name| rules(table, name) < rules(&least, name).max(1)) {
        _ if table.is_dormant() => "it is dormant".into(),
        None => return None,
        Some(_) if table.chains().all(|it| it.rules().is_empty()) => "it has no rules".into(),
        Some(name) => format!("chain {name:?} has lost rules"),
    };
    let field = format!("table {} {} is damaged", table.family(), table.name());
    Some(Problem::new(ProblemKind::DamagedTable, None, field, cause))
}
