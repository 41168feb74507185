//! The seats under which clients are remembered, from one state of the tables to the next.

use std::collections::{BTreeMap, BTreeSet};

use nftwire::{Chain, Datum, Expression, Rule, Statement, Table, Value};

/// A port keeps so many vacant seats, or as many as are taken.
const SPARE: usize = 1024;

/// An id counts within one IP version.
type Id = (bool, u32);
/// An endpoint of one port of one Service.
type Member = (String, Value);

#[derive(Default)]
pub struct Ledger {
    current: BTreeMap<Member, Id>,
    /// The port of every id that there ever was.
    owners: BTreeMap<Id, String>,
    /// The ids that rules name, by IP version and port.
    seats: BTreeMap<(bool, String), BTreeSet<u32>>,
}

impl Ledger {
    pub fn record(&mut self, tables: &[Table]) {
        let (mut now, mut taken) = (BTreeMap::new(), BTreeSet::new());
        let mut seats = BTreeMap::<_, BTreeSet<_>>::new();
        for table in tables {
            let seated = seated(table);
            for chain in table.chains() {
                let port = chain.name().trim_end_matches("-local");
                for seat in chain.rules().iter().filter_map(seat) {
                    let id = (table.family() == nftwire::Family::Ip, seat);
                    let owner = self.owners.entry(id).or_insert_with(|| port.into());
                    assert_eq!(owner, port, "affinity id {id:?} has gone to another port");
                    seats
                        .entry((id.0, port.to_owned()))
                        .or_default()
                        .insert(seat);
                    if let Some(endpoint) = seated.get(&seat) {
                        let other = now.insert((port.to_owned(), endpoint.clone()), id);
                        assert!(other.is_none_or(|it| it == id), "{endpoint:?} has two ids");
                        taken.insert(id);
                    }
                }
            }
        }
        assert_eq!(taken.len(), now.len());
        for (member, id) in &now {
            let before = self.current.get(member).unwrap_or(id);
            assert_eq!(before, id, "the affinity id of {member:?} has changed");
        }
        let lately_taken = BTreeSet::from_iter(self.current.values().chain(&taken));
        for (port, ids) in &seats {
            // Its clients' entries would stay until they expire.
            let is_lost = self.seats.get(port).is_some_and(|it| !it.is_subset(ids));
            assert!(!is_lost || ids.len() >= SPARE, "{port:?} has lost a seat");
            // A seat of the local list is not for an endpoint of the other, nor the other way round.
            let local = format!("{}-local", port.1);
            let has_one_list = tables.iter().all(|it| it.chain(&local).is_none());
            if let Some(before) = self.seats.get(port).filter(|_| has_one_list) {
                let has_idle = before
                    .iter()
                    .any(|&id| !lately_taken.contains(&(port.0, id)));
                let has_new = !ids.is_subset(before);
                assert!(!(has_idle && has_new), "{port:?} passes over a vacant seat");
            }
        }
        (self.current, self.seats) = (now, seats);
    }
}

/// The endpoint of each seat that is taken.
pub fn seated(table: &Table) -> BTreeMap<u32, Value> {
    let maps = table.sets().filter(|set| set.name().contains("seats-"));
    let seats = maps.flat_map(|map| map.elements()).map(|element| {
        let (Some(id), Datum::Value(endpoint)) = (element.key().get(), element.datum()) else {
            panic!("{element:?}")
        };
        (id, endpoint.clone())
    });
    seats.collect()
}

/// The id under which a rule remembers or forgets a client.
pub fn seat(rule: &Rule) -> Option<u32> {
    rule.statements().iter().find_map(|it| match it {
        Statement::Update(update) => match update.key.parts() {
            [_, Expression::Numgen { offset, .. }] => Some(*offset),
            _ => None,
        },
        _ => None,
    })
}

/// The endpoint of each rule that has one, in no order. Only a few other rules may be there.
pub fn members(chain: &Chain, seated: &BTreeMap<u32, Value>) -> Vec<Value> {
    let endpoint = |rule| seated.get(&seat(rule)?).cloned();
    let mut members = Vec::from_iter(chain.rules().iter().filter_map(endpoint));
    members.sort_unstable();
    let others = chain.rules().len() - members.len();
    assert!(others <= seated.len().max(SPARE), "vacant seats leak");
    members
}
