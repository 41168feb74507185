//! Compares tables that have a history with fresh ones. Only sizes, slots and seats may differ.

use std::collections::{BTreeMap, BTreeSet};

use nftwire::{AnySet, Datum, Table};

use super::affinity::{members, seated};

/// Above this size of its map of endpoints, an idle chain that picks an endpoint is worth keeping.
const LARGE: u32 = 3072;
/// With more frontends with affinity than this, all idle rules and sets are.
const MANY_WITH_AFFINITY: usize = 256;

pub fn compare(found: &[Table], fresh: &[Table]) {
    assert_eq!(found.len(), fresh.len());
    for (found, fresh) in found.iter().zip(fresh) {
        assert_eq!(found.is_dormant(), fresh.is_dormant());
        assert_eq!(found.objects().len(), 0);
        let keeps_all = fresh.set("dispatch").map_or(0, AnySet::len) > MANY_WITH_AFFINITY;
        let may_idle = |name: &str| {
            let name = name.trim_start_matches("nodeport-");
            let view = ["pick", "flow-hash", "source-hash"].map(|it| name.split_once(it));
            let map = |(view, _)| found.set(format!("{view}backends"))?.get_size();
            view.into_iter().flatten().find_map(map) > Some(LARGE)
        };
        let idle = found.chains().map(|chain| chain.name());
        let idle = Vec::from_iter(idle.filter(|name| fresh.chain(name).is_none()));
        for name in &idle {
            let may_stay = may_idle(name) || keeps_all && !name.starts_with("affinity-");
            assert!(may_stay, "chain {name} leaks");
        }
        let seats = [found, fresh].map(seated);
        for chain in fresh.chains() {
            let name = chain.name();
            let ours = found.chain(name).unwrap_or_else(|| panic!("no {name}"));
            if name.starts_with("affinity-") {
                // The ledger checks the ids, and packets what these rules do.
                assert_eq!(members(ours, &seats[0]), members(chain, &seats[1]));
                assert_eq!(ours.get_comment(), chain.get_comment());
            } else if !(keeps_all || name.ends_with("pick") && may_idle(name) && !idle.is_empty()) {
                assert_eq!(ours, chain);
            }
        }
        // Which map has a seat depends on its id.
        let is_seats = |set: &&AnySet| set.name().contains("seats-");
        assert!(found.sets().filter(is_seats).all(|it| !it.is_empty()));
        assert_eq!(seats[0].len(), seats[1].len());
        for set in (found.sets()).filter(|it| !is_seats(it) && fresh.set(it.name()).is_none()) {
            let name = set.name();
            let may_stay = keeps_all || name == "pickers" && !idle.is_empty();
            assert!(may_stay, "set {name} leaks");
            assert!(set.is_empty() || name.ends_with("departed"), "{set:?}");
        }
        for set in fresh.sets().filter(|it| !is_seats(it)) {
            let name = set.name();
            let ours = found.set(name).unwrap_or_else(|| panic!("no {name}"));
            compare_sets(ours.clone(), set.clone());
        }
    }
}

fn compare_sets(mut found: AnySet, mut fresh: AnySet) {
    let name = fresh.name().to_owned();
    assert!(
        found
            .get_size()
            .is_none_or(|size| size as usize >= found.len()),
        "{name} is over its size"
    );
    if name != "affinity" && found.get_size().is_some() {
        found.set_size(fresh.get_size());
    }
    if name.ends_with("departed") {
        // They expire by themselves. Packets show that none is in the way.
        found.clear();
    }
    if name == "state" {
        for set in [&mut found, &mut fresh] {
            set.retain(|element| element.key().get() != Some(1_u32));
            // The stamp of writers that share a table.
            set.retain(|element| element.key().get() < Some(1_u32 << 31));
        }
    }
    if name.ends_with("backends") {
        assert_eq!(lists(&found), lists(&fresh), "{name}");
        found.clear();
        fresh.clear();
    }
    assert!(found == fresh, "{name} differs:\n{found:?}\n{fresh:?}");
}

/// For each key but its last number: the numbers, and the endpoints in no order.
/// The order of a hash's buckets is held by the routes that another process reads.
fn lists(set: &AnySet) -> impl PartialEq + std::fmt::Debug + use<> {
    let mut lists = BTreeMap::<_, (BTreeSet<_>, Vec<_>)>::new();
    for element in set.elements() {
        let Datum::Value(endpoint) = element.datum() else {
            panic!("{element:?}")
        };
        let (frontend, number) = element.key().split_at(element.key().len() - 4);
        let (numbers, endpoints) = lists.entry(frontend.to_vec()).or_default();
        numbers.insert(number.to_vec());
        endpoints.push(endpoint.clone());
    }
    lists.values_mut().for_each(|it| it.1.sort_unstable());
    lists
}
