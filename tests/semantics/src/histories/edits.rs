//! What an operator or another program might do to our tables.

use std::net::IpAddr;

use nftwire::prelude::*;
use nftwire::{ChainId, Connection, MapId, SetId};

use crate::generate::Generator;
use crate::world;

/// Makes two commits that undo each other.
pub fn touch(kernel: &mut Connection, table: &Table) {
    let mut touched = table.clone();
    touched.add_chain(Chain::new("passing"));
    for table in [&touched, table] {
        kernel.reconcile(table).expect("a new chain");
    }
}

/// Makes one change, unless the kernel refuses it, and says which.
pub fn by_hand(kernel: &mut Connection, generator: &mut Generator<'_>) -> String {
    let mut tables = kernel.ruleset().expect("the ruleset");
    tables.sort_by_key(|table| table.family() != generator.usual().family());
    let place = usize::from(generator.one_in(4));
    let Some(before) = tables.get(place).or(tables.first()) else {
        return "no edit".into();
    };
    let mut transaction = Transaction::new();
    match generator.below(16) {
        15 => transaction.delete_table(before.family(), before.name()),
        14 => {
            let mut after = before.clone();
            for chain in before.chains() {
                after[&ChainId::new(chain.name())].rules_mut().clear();
            }
            transaction.reconcile(Some(before), &after);
        }
        _ => transaction.reconcile(Some(before), &changed(before.clone(), generator)),
    }
    format!(
        "by hand, {:?}:\n{transaction}",
        kernel.commit(&transaction).map_err(|error| error.kind())
    )
}

fn changed(mut table: Table, generator: &mut Generator<'_>) -> Table {
    // By name, as the kernel and its model may list them in different orders.
    let mut chains: Vec<_> = table
        .chains()
        .map(|chain| chain.name().to_owned())
        .collect();
    let mut sets: Vec<_> = table
        .sets()
        .filter(|set| !set.is_empty() && !set.name().ends_with("departed"))
        .map(|set| set.name().to_owned())
        .collect();
    chains.sort();
    sets.sort();
    chains.truncate(generator.pick(&[usize::MAX, 2]));
    let chain = ChainId::new(generator.pick(&chains));
    let set = sets
        .get(generator.below(sets.len()))
        .and_then(|name| table.set_mut(name));
    match (generator.below(12), set) {
        (0..=2, Some(set)) => {
            let mut keys: Vec<_> = set
                .elements()
                .map(|element| element.key().clone())
                .collect();
            keys.sort();
            let key = generator.pick(&keys);
            set.retain(|element| *element.key() != key);
        }
        (3, Some(set)) => set.clear(),
        (4, _) => table[&chain].rules_mut().clear(),
        (5, _) => {
            let rules = table[&chain].rules_mut();
            let place = generator.below(rules.len());
            rules.extract_if(place.., |_| true).next();
        }
        (6, _) => table[&chain].rules_mut().insert(0, Rule::new().drop()),
        (7, _) => drop(table.remove_chain(chain.name())),
        (8, _) if generator.one_in(4) => return table.dormant(true),
        (8, _) => {
            drop(table.add_chain(Chain::filter("stray", Hook::Forward, 5).policy(Policy::Drop)))
        }
        _ => add_element(&mut table, generator),
    }
    table
}

fn add_element(table: &mut Table, generator: &mut Generator<'_>) {
    type Key = (IpAddr, Proto, u16);
    let version = if table.family() == Family::Ip {
        IpVersion::V4
    } else {
        IpVersion::V6
    };
    let pod = world::address(version, generator.pick(&world::PODS));
    let tier = match generator.extra(3) {
        true => generator.pick(&["range-1-", "range-16-", "address-"]),
        false => "",
    };
    let frontends = table.get(&SetId::<Key>::new(format!("{tier}frontends")));
    let mut keys: Vec<_> = frontends
        .iter()
        .flat_map(|set| set.iter())
        .map(|it| it.key())
        .collect();
    keys.sort();
    keys.push((
        world::address(version, world::CLUSTER_IPS[0]),
        Proto::TCP,
        80,
    ));
    let key @ (address, protocol, port) = generator.pick(&keys);
    let sets = [
        "frontends",
        "external",
        "local-policy",
        "firewall",
        "no-endpoints",
        "own-endpoint",
    ];
    let more = ["host-ports", "own-source", "masquerade-pods"];
    let view = generator.pick(&["", "external-", "inside-", "outside-"]);
    // Many sets are there only while they are in use.
    fn insert<K: nftwire::Key>(table: &mut Table, name: String, key: K) {
        if let Some(set) = table.get_mut(&SetId::<K>::new(name)) {
            set.insert(key);
        }
    }
    fn put<K: nftwire::Key, V: nftwire::MapValue>(
        table: &mut Table,
        name: String,
        key: K,
        value: V,
    ) {
        if let Some(map) = table.get_mut(&MapId::<K, V>::new(name)) {
            map.insert(key, value);
        }
    }
    let kinds = if generator.extra(2) { 10 } else { 5 };
    match generator.below(kinds) {
        0 | 1 => {
            let slot = generator.pick(&[0_u32, 1, 2, 7, 8, 5000]);
            let (name, key) = (
                format!("{tier}{view}backends"),
                (address, protocol, port, slot),
            );
            put(table, name, key, (pod, 8080_u16));
        }
        2 => put(table, format!("{tier}{view}dispatch"), key, Verdict::Drop),
        3 => insert(table, format!("{tier}{}", generator.pick(&sets)), key),
        4 if generator.one_in(2) => insert(table, "hairpin".into(), (pod, pod)),
        4 => insert(table, "cluster-ips".into(), pod),
        5 => insert(table, format!("{tier}{}", generator.pick(&more)), key),
        6 => {
            let code = generator.pick(&[0_u32, 16, 1_000_016, 2_001_024]);
            insert(
                table,
                format!("{tier}pickers"),
                (address, protocol, port, code),
            );
        }
        7 => {
            let (first, last) = generator.pick(&world::RANGES);
            insert(table, "ranges".into(), (address, protocol, first, last));
        }
        8 => put(table, "direct".into(), key, 16_u32),
        _ => {
            let names = table.sets().map(|set| set.name().to_owned());
            let name = names.filter(|it| it.starts_with("seats-")).min();
            put(
                table,
                name.unwrap_or("none".into()),
                50_000_u32,
                (pod, 8080_u16),
            );
        }
    }
}
