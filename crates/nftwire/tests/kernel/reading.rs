//! Large reads, and reads while others write.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nftwire::prelude::*;
use nftwire::{ErrorKind, MapId};

use crate::support::*;

/// Lists of each length from 0 to 11, and one that takes several windows.
fn lists() -> (Table, MapId<(u16, u32), u32>) {
    let mut table = Table::new(Family::Ip, "t");
    let map =
        table.add_map(Map::new("lists", (th::DPORT, numgen::random(1)), meta::MARK).size(20_000));
    for port in 0..2000 {
        for slot in 0..if port == 7 {
            3000
        } else {
            u32::from(port % 12)
        } {
            table[&map].insert((port, slot), slot + 1);
        }
    }
    table[&map].insert((1, 0), 9).comment("c".repeat(251));
    (table, map)
}

#[test]
fn a_set_comes_back_whole_while_the_kernel_resizes_it() {
    let mut kernel = connect();
    for round in 0..2 {
        let mut table = Table::new(Family::Ip, format!("round-{round}"));
        let marks = table.add_set(Set::new("marks", meta::MARK));
        // The last element fills three quarters of the buckets, which starts a resize.
        table[&marks].extend(0..=98_304_u32);
        kernel.reconcile(&table).unwrap();
        let read = kernel.table(Family::Ip, table.name()).unwrap().unwrap();
        assert_eq!(read[&marks].len(), table[&marks].len());
    }
}

#[test]
fn a_large_map_comes_back_by_dump_and_by_key() {
    let (mut kernel, (mut table, map)) = (connect(), lists());
    table[&map].insert((2, 3), 0);
    kernel.reconcile(&table).unwrap();
    let outline = kernel.outline(Family::Ip, "t").unwrap().unwrap();
    assert!(
        outline[&map].is_empty()
            && outline[&map]
                .kernel_len()
                .is_none_or(|len| len == table[&map].len())
    );

    let (mut dumped, mut by_key) = (outline.clone(), outline);
    kernel.load_elements(&mut dumped, &map).unwrap();
    assert!(dumped == table);

    kernel
        .load_runs(
            &mut by_key,
            &map,
            (0..2000).map(|port| (0..).map(move |slot| (port, slot))),
        )
        .unwrap();
    assert_eq!(
        (by_key[&map].get(&(2, 3)), by_key[&map].len() + 1),
        (None, table[&map].len()),
        "beyond a hole"
    );
    kernel
        .load_runs(&mut by_key, &map, [vec![], vec![(2, 3)], vec![(2, 4)]])
        .unwrap();
    assert!(by_key == table);

    testkit::nft("delete map ip t lists");
    assert_eq!(
        kernel
            .load_runs(&mut by_key, &map, [[(1, 0)]])
            .unwrap_err()
            .kind(),
        ErrorKind::NotFound
    );
    assert_eq!(
        kernel.load_elements(&mut by_key, &map).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert!(kernel.outline(Family::Ip6, "t").unwrap().is_none());
}

#[test]
fn many_ranges_are_split_between_messages() {
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let set = table.add_set(Set::new("ranges", meta::MARK).intervals());
    (0..5000).for_each(|start| _ = table[&set].insert_range(start * 3..=start * 3 + 1 + start % 2));
    table[&set].insert_range(u32::MAX - 1..=u32::MAX);
    kernel.reconcile(&table).unwrap();
    assert!(read(&mut kernel, &table) == table);
}

/// Runs `read` while another connection goes back and forth between two tables.
fn during_churn(kernel: &mut Connection, states: [&Table; 2], read: impl FnOnce(&mut Connection)) {
    let (mut writer, done) = (kernel.sibling().unwrap(), &AtomicBool::new(false));
    let steps = [
        plan(Some(states[0]), states[1]),
        plan(Some(states[1]), states[0]),
    ];
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let pauses = [2000; 14].into_iter().chain([200]).cycle();
            // The longer pause lets a slow machine's reader through.
            for (step, per_second) in steps.iter().cycle().zip(pauses) {
                if done.load(Relaxed) {
                    break;
                }
                writer.commit(step).unwrap();
                std::thread::sleep(SECOND / per_second);
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| read(kernel)));
        done.store(true, Relaxed);
        result.unwrap();
    });
}

#[test]
fn a_read_never_mixes_two_generations() {
    let mut kernel = connect();
    let [one, two] = [1, 2].map(|mark| {
        let mut table = Table::new(Family::Ip, "t");
        for name in ["a", "b", "c"] {
            let set = table.add_set(Set::new(name, meta::MARK));
            table[&set].insert(mark);
        }
        table
    });
    kernel.reconcile(&one).unwrap();
    during_churn(&mut kernel, [&one, &two], |kernel| {
        let (mut last, mut changes) = (true, 0);
        while changes < 100 {
            let found = read(kernel, &one);
            assert!(found == one || found == two, "{found}");
            changes += usize::from(std::mem::replace(&mut last, found == one) != last);
        }
    });
}

#[test]
fn an_outline_is_whole_while_another_table_changes() {
    let mut kernel = connect();
    let chains = |name, count| {
        let mut table = Table::new(Family::Ip, name);
        for number in 0..count {
            let chain = table.add_chain(Chain::new(format!("c{number}")));
            table[&chain].extend((name == "ours").then(|| Rule::new().when(tcp::DPORT.eq(number))));
        }
        table
    };
    let (many, none, ours) = (
        chains("theirs", 20),
        chains("theirs", 0),
        chains("ours", 1500),
    );
    kernel.reconcile(&many).unwrap();
    kernel.reconcile(&ours).unwrap();
    during_churn(&mut kernel, [&many, &none], |kernel| {
        for _ in 0..10 {
            assert!(kernel.outline(Family::Ip, "ours").unwrap().unwrap() == ours);
        }
    });
}

#[test]
fn a_census_follows_transactions_and_a_part_is_compared_by_key() {
    testkit::isolate();
    let memory = nftwire::memory::Ruleset::new();
    for mut connection in [Connection::open().unwrap(), Connection::in_memory(&memory)] {
        let version = |ports: std::ops::Range<u16>, chain: &str| {
            let mut table = Table::new(Family::Ip, "counted");
            let set = table.add_set(Set::new("ports", tcp::DPORT));
            ports.for_each(|port| _ = table[&set].insert(port));
            let chain = table.add_chain(Chain::new(chain));
            table[&chain].push(Rule::new().when(tcp::DPORT.in_set(&set)).drop());
            table
        };
        let (first, second) = (version(1..500, "a"), version(200..600, "b"));
        assert!(connection.census(first.id()).unwrap().is_none());
        assert!(!connection.holds(&first).unwrap());
        connection.reconcile(&first).unwrap();

        let (mut census, mut transaction) = (nftwire::Census::of(&first), Transaction::new());
        transaction.reconcile(Some(&first), &second);
        transaction.add_chain(&second, &Chain::new("more"));
        connection.commit(&transaction).unwrap();
        let counted = connection.census(first.id()).unwrap().unwrap();
        assert!(!census.agrees_with(&counted));
        census.follow(&transaction);
        assert!(census.agrees_with(&counted));
        assert_eq!(Vec::from_iter(census.elements().unwrap()), [("ports", 400)]);

        let parts = [
            (300..600, "b"),
            (300..601, "b"),
            (300..600, "a"),
            (300..600, "more"),
        ];
        let held = parts.map(|(ports, chain)| connection.holds(&version(ports, chain)).unwrap());
        assert_eq!(held, [true, false, false, false]);
    }
}
