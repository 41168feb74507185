use nftwire::{Connection, Transaction};
use semantics::generate::Generator;
use semantics::meaning::{Meaning, meaning};
use semantics::packets::{self, Judge, describe};

use crate::wires::{Wires, may_drop};
use crate::{each_seed, these_seeds};

#[test]
fn compiled_tables_do_what_their_services_mean() {
    each_seed(600, 1024, packets::fuzz);
    // Rare: a node port's number inside a range at an address that is not the node's.
    these_seeds([3549], 1024, packets::fuzz);
}

/// The judge holds the interpreter's outcomes to the meaning, and the real one must be among them.
/// A packet that the interpreter cannot follow is held to the meaning itself.
#[test]
fn real_packets_do_what_the_interpreter_and_the_meaning_say() {
    let mut wires = Wires::new();
    let mut kernel = Connection::open().unwrap();
    each_seed(150, 1024, |bytes| {
        let mut generator = Generator::new(bytes);
        let (config, services) = (generator.config(), generator.services());
        let tables = packets::compile(&config, &services);
        let mut transaction = Transaction::new();
        for table in kernel.tables().unwrap() {
            transaction.delete_table(table.family(), table.name());
        }
        tables
            .iter()
            .for_each(|table| transaction.reconcile(None, table));
        kernel.commit(&transaction).unwrap();
        let mut judge = Judge::new(&config, &services, tables);
        for _ in 0..40 {
            let probe = wires.fresh(generator.probe(&services));
            if !judge.can_follow(&probe) {
                let expected = meaning(&config, &services, &probe);
                // The judge would not know of the entry that it leaves.
                if !matches!(&expected, Meaning::Served(it) if it.affinity.is_some()) {
                    let seen = wires.send(&probe, expected == Meaning::Dropped);
                    assert!(
                        seen.means(&expected, &probe),
                        "{probe:?}\n{seen:?} is not {expected:?}\n{config:?}\n{services:?}"
                    );
                }
            }
            judge.check(&probe, |outcomes| {
                let seen = wires.send(&probe, may_drop(outcomes));
                outcomes
                    .iter()
                    .position(|outcome| seen.is(outcome, &probe))
                    .unwrap_or_else(|| {
                        let outcomes: Vec<_> = outcomes.iter().map(describe).collect();
                        panic!(
                            "{probe:?}\n{seen:?} is none of {outcomes:#?}\n{config:?}\n{services:?}"
                        )
                    })
            });
        }
    });
}
