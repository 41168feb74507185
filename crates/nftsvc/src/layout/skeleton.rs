//! All of a table that belongs to no Service.

use std::sync::LazyLock;

use nftwire::prelude::*;

use super::address_map::AddressMap;
use super::keys::{Lookup, declared};
use super::names::{LAYOUT_VERSION, NAMES, TABLE_COMMENT, VERSION};
use super::shape::{Optional, Shape};
use super::tier::Tier;
use super::view::View;
use super::{arrival, chains, counters, departed, elements, lease, ranges, terms};
use crate::model::{Config, Masquerade, Problem, ProblemKind};

/// The sets that routes are written to, with nothing in them.
pub(super) fn empty_sets(config: &Config, version: IpVersion, shape: &Shape) -> Table {
    let mut table = Table::new(version.family(), &config.table_name).comment(TABLE_COMMENT);
    let names = &*NAMES;
    let (saddr, daddr) = (|| version.saddr(), || version.daddr());
    let number = || numgen::constant(0);

    for tier in shape.tiers() {
        declare_tier(&mut table, version, tier, shape);
        if config.count_connections {
            counters::declare(&mut table, version, tier);
        }
    }
    if shape
        .tiers()
        .any(|it| it != Tier::Port && it != Tier::Address)
    {
        ranges::declare(&mut table, version);
    }
    if shape.has(Optional::Direct) {
        let frontends = Map::new(names.direct.name(), declared(version), number());
        table.add_map(frontends.comment("Frontends with direct return, and their hash buckets"));
        let pair = Lookup::of_ports(version)[0].pair();
        let endpoints = Map::new(names.direct_endpoints.name(), pair, th::DPORT);
        table.add_map(endpoints.comment("Their endpoints on all nodes, and their weights"));
    }
    super::pickers::declare_sole(&mut table, version);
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
    table
}

fn declare_tier(table: &mut Table, version: IpVersion, tier: Tier, shape: &Shape) {
    // A size of 0 is none.
    let (sets, sizes) = (
        tier.sets(),
        if tier == Tier::Port {
            shape.sizes
        } else {
            Default::default()
        },
    );
    let slot = || {
        let (address, protocol, port) = declared(version);
        (address, protocol, port, numgen::random(1))
    };
    let frontends = Set::new(sets.frontends.name(), declared(version));
    let about = "Every frontend and its Service. A node port has the unspecified address";
    table.add_set(frontends.size(sizes.frontends).comment(about));
    terms::declare(table, version, tier, shape);
    let mut has_pickers = shape.pickers().any(|it| it.lookup.tier == tier);
    for (index, view) in View::ALL.into_iter().enumerate() {
        let about = match view {
            View::ClusterIp => "Endpoints of cluster IPs, by frontend and slot",
            View::External => "Endpoints of other frontends, under a Cluster policy",
            View::Inside => "Endpoints for pods and the node under a Local policy",
            View::Outside => "Endpoints for outside clients under a Local policy",
        };
        let (name, ip) = (sets.backends[index].name(), version.daddr());
        if tier.keeps_port() {
            for lookup in shape
                .lookups(version)
                .into_iter()
                .filter(|it| it.tier == tier)
            {
                AddressMap::backends(lookup, view).declare(table, version, about);
            }
        } else {
            let backends = Map::new(name, slot(), (ip, th::DPORT));
            table.add_map(backends.comment(about).size(sizes.backends[index]));
        }
        let is_sticky = |on_node| {
            shape.has(Optional::Affinity(
                Lookup::new(version, tier, on_node),
                view,
            ))
        };
        if is_sticky(false) || is_sticky(true) {
            let dispatch = Map::verdicts(sets.dispatch[index].name(), declared(version));
            table.add_map(dispatch.comment("Frontends with affinity"));
            has_pickers = true;
        }
    }
    if has_pickers {
        let pickers = Set::new(sets.pickers.name(), slot());
        table.add_set(pickers.comment("Frontends with affinity, a hash or over 8 slots"));
    }
}

pub(super) fn skeleton(config: &Config, version: IpVersion, shape: &Shape) -> Table {
    let mut table = empty_sets(config, version, shape);
    elements::put_settings(&mut table, config, version);
    if config.masquerade == Masquerade::Sets {
        (shape.tiers()).for_each(|tier| departed::declare(&mut table, version, tier));
    }
    if arrival::notes_addresses(shape) {
        table.add_set(arrival::host_port_ips(version));
    }
    table.add_set(super::former::set(version));
    if config.lease.is_some() {
        table.add_set(lease::set());
    }
    chains::add(&mut table, config, version, shape);
    if config.count_connections {
        counters::add_chains(&mut table, config, version, shape);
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
    static LEAST: LazyLock<[[Table; 2]; 2]> = LazyLock::new(|| {
        [Masquerade::default(), Masquerade::Sets].map(|masquerade| {
            let config = Config::new().masquerade(masquerade);
            [IpVersion::V4, IpVersion::V6].map(|it| skeleton(&config, it, &Shape::default()))
        })
    });
    let has_no_mark = table.get(&Tier::Port.sets().departed[0]).is_some();
    let least = &LEAST[usize::from(has_no_mark)];
    let least = least.iter().find(|it| it.family() == table.family())?;
    let rules = |table: &Table, name| table.chain(name).map_or(0, |chain| chain.rules().len());
    // An older layout has other chains.
    let is_newest = table
        .get(&NAMES.state)
        .and_then(|it| it.get(&LAYOUT_VERSION))
        .is_none_or(|it| it == VERSION);
    let rules_due = |name| {
        if is_newest {
            rules(least, name).max(1)
        } else {
            1
        }
    };
    let expected = least.chains().filter(|it| is_newest || it.base().is_some());
    let mut names = expected.chain(table.chains()).map(|it| it.name());
    let cause = match names.find(|&name| rules(table, name) < rules_due(name)) {
        _ if table.is_dormant() => "it is dormant".into(),
        None => return None,
        Some(_) if table.chains().all(|it| it.rules().is_empty()) => "it has no rules".into(),
        Some(name) => format!("chain {name:?} has lost rules"),
    };
    let field = format!("table {} {} is damaged", table.family(), table.name());
    Some(Problem::new(ProblemKind::DamagedTable, None, field, cause))
}
