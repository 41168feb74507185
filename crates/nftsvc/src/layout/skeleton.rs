//! All of a table that belongs to no Service.

use std::sync::LazyLock;

use nftwire::prelude::*;

use super::keys::Lookup;
use super::names::{NAMES, TABLE_COMMENT};
use super::shape::Shape;
use super::view::View;
use super::{chains, counters, departed, elements, lease, terms};
use crate::model::{Config, Masquerade, Problem, ProblemKind};

/// The sets that routes are written to, with nothing in them.
pub(super) fn empty_sets(config: &Config, version: IpVersion, shape: &Shape) -> Table {
    let mut table = Table::new(version.family(), &config.table_name).comment(TABLE_COMMENT);
    let names = &*NAMES;
    let [by_address, _] = Lookup::both(version);
    let (saddr, daddr) = (|| version.saddr(), || version.daddr());
    let number = || numgen::constant(0);

    let frontends = Set::new(names.frontends.name(), by_address.fields());
    let about = "Every frontend and its Service. A node port has the unspecified address";
    table.add_set(frontends.size(shape.sizes.frontends).comment(about));
    terms::declare_flags(&mut table, by_address);
    for (index, view) in View::ALL.into_iter().enumerate() {
        let about = match view {
            View::ClusterIp => "Endpoints of cluster IPs, by frontend and slot",
            View::External => "Endpoints of other frontends, under a Cluster policy",
            View::Inside => "Endpoints for pods and the node under a Local policy",
            View::Outside => "Endpoints for outside clients under a Local policy",
        };
        let (address, protocol, port) = by_address.fields();
        let slot = (address, protocol, port, numgen::random(1));
        let backends = Map::new(names.backends[index].name(), slot, (daddr(), th::DPORT));
        table.add_map(backends.comment(about).size(shape.sizes.backends[index]));
        let dispatch = Map::verdicts(names.dispatch[index].name(), by_address.fields());
        table.add_map(dispatch.comment("Frontends with affinity, a hash or over 8 endpoints"));
    }
    (shape.optional.iter()).for_each(|&it| terms::declare_optional(&mut table, version, it));

    let cluster_ips = Set::new(names.cluster_ips.name(), daddr()).size(shape.sizes.cluster_ips);
    table.add_set(cluster_ips.comment("Addresses whose other ports refuse"));
    let networks = |id: &nftwire::SetId<_>| Set::new(id.name(), daddr()).intervals();
    let about = "Networks whose unassigned addresses drop";
    table.add_set(networks(&names.service_cidrs).comment(about));
    let about = "Networks in which the node's addresses serve node ports";
    table.add_set(networks(&names.node_port_ips).comment(about));
    let hairpin = Set::new(names.hairpin.name(), (saddr(), daddr()));
    table.add_set(hairpin.comment("Endpoints that may be sent to themselves"));
    let affinity = Set::new(names.affinity.name(), (saddr(), number())).dynamic();
    let about = "Clients and the ids of their endpoints";
    table.add_set((affinity.timeouts().size(shape.affinity_capacity)).comment(about));
    table.add_map(Map::new(names.state.name(), number(), number()));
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
    if config.lease.is_some() {
        table.add_set(lease::set());
    }
    chains::add(&mut table, config, version, shape);
    if config.count_connections {
        counters::add_chains(&mut table, version);
    }
    table
}

/// For a dry run that asks whether the kernel can make the table. If there is one already, the answer
/// is that it exists, and never that it is unsupported.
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
    static LEAST: LazyLock<[Table; 2]> = LazyLock::new(|| {
        [IpVersion::V4, IpVersion::V6].map(|it| skeleton(&Config::new(), it, &Shape::default()))
    });
    let least = LEAST.iter().find(|it| it.family() == table.family())?;
    let rules = |table: &Table, name| table.chain(name).map_or(0, |chain| chain.rules().len());
    let mut names = least.chains().chain(table.chains()).map(|it| it.name());
    let cause = match names.find(|&name| rules(table, name) < rules(least, name).max(1)) {
        _ if table.is_dormant() => "it is dormant".into(),
        None => return None,
        Some(_) if table.chains().all(|it| it.rules().is_empty()) => "it has no rules".into(),
        Some(name) => format!("chain {name:?} has lost rules"),
    };
    let field = format!("table {} {} is damaged", table.family(), table.name());
    Some(Problem::new(ProblemKind::DamagedTable, None, field, cause))
}
