//! Any history of an editor's calls leaves the elements of one compile of the Services that it took.

use std::collections::{BTreeMap, BTreeSet};

use nftsvc::{Config, Editor, ErrorKind, Route, Service};
use nftwire::memory::Ruleset;
use nftwire::{AnySet, Connection, Table};
use semantics::generate::Generator;

use crate::each_seed;

#[test]
fn an_editors_history_in_memory_ends_as_one_compile() {
    each_seed(12, 1024, |it| {
        run(Connection::in_memory(&Ruleset::new()), it)
    });
}

#[test]
fn an_editors_history_on_the_real_kernel_ends_as_one_compile() {
    each_seed(2, 1024, |bytes| {
        testkit::isolate();
        run(Connection::open().unwrap(), bytes);
    });
}

fn run(mut kernel: Connection, bytes: &[u8]) {
    let mut generator = Generator::new(bytes);
    let config = generator.config().build();
    let mut editor = Editor::new(kernel.sibling().unwrap(), config.clone()).unwrap();
    let mut taken = BTreeMap::new();
    while !generator.is_spent() {
        let mut service = generator.service();
        if generator.one_in(6) {
            drop(editor.remove(&service.id).unwrap());
            taken.remove(&service.id);
        } else {
            if let Some(earlier) = taken.get(&service.id).filter(|_| generator.one_in(2)) {
                service.clone_from(earlier);
                generator.tweak(&mut service);
            }
            let generation = kernel.generation().unwrap();
            if let Err(error) = editor.put(&service) {
                let kinds = [ErrorKind::Conflict, ErrorKind::InvalidService];
                assert!(kinds.contains(&error.kind()), "{error}");
                assert_eq!(kernel.generation().unwrap(), generation);
                continue;
            }
            assert_eq!(
                editor.check(&service).unwrap().transaction().to_string(),
                ""
            );
            taken.insert(service.id.clone(), service);
        }
        let services = Vec::from_iter(taken.values().map(Service::from));
        assert_as_compiled(&mut editor, &mut kernel, &config, &services);
        if let Some(other) = services.get(generator.below(services.len())) {
            assert!(!editor.check(other).unwrap().was_full(), "{other:?}");
        }
    }
    taken.keys().for_each(|id| drop(editor.remove(id).unwrap()));
    assert_as_compiled(&mut editor, &mut kernel, &config, &[]);
    for table in kernel.ruleset().unwrap() {
        let index = table.set("editor-index").unwrap().elements();
        let names = BTreeSet::from_iter(index.map(|it| it.key()[..12].to_vec()));
        assert_eq!(names.len(), 1, "only the settings may be left: {table}");
    }
}

fn assert_as_compiled(
    editor: &mut Editor,
    kernel: &mut Connection,
    config: &Config,
    all: &[Service],
) {
    let compiled = nftsvc::compile(config, all).unwrap();
    let told = |it: &Route| {
        let place = (it.service().to_owned(), it.destination(), it.kind());
        let choice = (
            it.shares(),
            it.outside_shares(),
            it.affinity(),
            it.balancing(),
        );
        let terms = (it.sources().map(<[_]>::to_vec), it.source_translation());
        (place, choice, terms, it.refuses())
    };
    let [found, planned] = [&editor.routes().unwrap()[..], compiled.routes()];
    assert_eq!(
        Vec::from_iter(found.iter().map(told)),
        Vec::from_iter(planned.iter().map(told))
    );

    for table in kernel.ruleset().unwrap() {
        let right = compiled
            .tables()
            .iter()
            .find(|it| it.id() == table.id())
            .unwrap();
        let (found, needed) = (keys(&table), keys(right));
        let mut stray = Vec::from_iter(found.difference(&needed));
        // A whole read cannot tell which Service needs a hairpin, so one may outlast its need.
        stray.retain(|it| all.is_empty() || it.0 != "hairpin");
        assert_eq!(
            (stray, Vec::from_iter(needed.difference(&found))),
            (vec![], vec![])
        );
        for chain in right.chains().filter(|it| it.get_comment().is_none()) {
            let found = table.chain(chain.name()).map_or(&[][..], |it| it.rules());
            assert!(found.len() >= chain.rules().len(), "{}", chain.name());
        }
        let own_chains = |it: &Table| {
            let chains = it.chains().filter(|it| it.get_comment().is_some());
            BTreeSet::from_iter(chains.map(|it| it.name().to_owned()))
        };
        assert_eq!(own_chains(&table), own_chains(right));
    }
}

/// Which endpoint has which slot or seat, and so which map, depends on the history. So values are left
/// out, and seats are only counted.
fn keys(table: &Table) -> BTreeSet<(&str, Vec<u8>)> {
    let is_compared =
        |it: &&AnySet| !it.is_dynamic() && !it.has_intervals() && it.name() != "editor-index";
    let (mut keys, mut seats) = (BTreeSet::new(), 0_usize..);
    for set in table.sets().filter(is_compared) {
        keys.extend(
            set.elements()
                .map(|it| match set.name().contains("seats-") {
                    true => ("seats", seats.next().unwrap().to_be_bytes().to_vec()),
                    false => (set.name(), it.key().to_vec()),
                }),
        );
    }
    keys
}
