//! Clients that come back after every commit. Each has one entry, and keeps an endpoint that stays.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use nftsvc::{Protocol, Route};
use nftwire::{AnySet, Family, SetId, Table};

use super::affinity::{seat, seated};
use crate::packets::interpret;
use crate::spec::Probe;
use crate::world;

/// A chain, and a client that uses no other chain of its port.
type Visitor = (String, IpAddr);

#[derive(Default)]
pub struct Clients {
    /// What their packets left in the set `affinity`. The history's own tables stay without it.
    entries: BTreeMap<Family, AnySet>,
    /// The seat that each got last, and who had it then.
    homes: BTreeMap<Visitor, (u32, nftwire::Value)>,
    visits: usize,
}

impl Clients {
    pub fn visit<'a>(&mut self, mut tables: Vec<Table>, routes: impl Iterator<Item = &'a Route>) {
        for table in &mut tables {
            if let Some(entries) = self.entries.remove(&table.family()) {
                *table.set_mut("affinity").expect("the set") = entries;
            }
            self.forget_strays(table);
        }
        let is_small = |it: &&Route| it.affinity().is_some() && it.shares().len() < 40;
        let mut destinations = Vec::from_iter(routes.filter(is_small).map(Route::destination));
        destinations.retain(|it| it.address().is_none_or(|ip| !ip.is_loopback()));
        destinations.sort_unstable();
        for to in destinations.into_iter().take(3) {
            let address = |octets| world::address(to.version(), octets);
            for from in [world::CLIENTS[0], world::PODS[0]] {
                let ip = to.address().unwrap_or(address(world::PRIMARY));
                let probe = Probe {
                    protocol: Some(to.protocol())
                        .filter(|it| *it != Protocol::Any)
                        .unwrap_or(Protocol::Udp),
                    source: (address(from), 40_000).into(),
                    destination: SocketAddr::new(ip, to.last_port().max(1)),
                    interface: Some("eth0"),
                };
                self.send(&mut tables, &probe);
            }
        }
        let entries = |it: &Table| Some((it.family(), it.set("affinity")?.clone()));
        self.entries = tables.iter().filter_map(entries).collect();
    }

    /// A client whose endpoint is now only in the port's other list may well have a second entry.
    fn forget_strays(&mut self, table: &mut Table) {
        let (seated, is_v4) = (seated(table), table.family() == Family::Ip);
        self.homes.retain(|(chain, client), (id, _)| {
            let rules = table.chain(chain).map(|it| it.rules());
            let is_listed = rules.is_some_and(|it| it.iter().any(|it| seat(it) == Some(*id)));
            let stays = client.is_ipv4() != is_v4
                || rules.is_some() && (is_listed || !seated.contains_key(id));
            if !stays {
                table[&affinity()].remove(&(*client, *id));
            }
            stays
        });
    }

    fn send(&mut self, tables: &mut [Table], probe: &Probe) {
        let (outcomes, client) = (interpret(tables, probe), probe.source.ip());
        let remembered = |outcome: &nftwire::eval::Outcome| {
            let mut steps = outcome
                .trace()
                .filter(|it| it.chain().starts_with("affinity-"));
            steps.find_map(|step| {
                let (_, found) = step.found().find(|it| it.0.contains("seats-"))?;
                Some((step.chain().to_owned(), found.key().get::<u32>()?))
            })
        };
        self.visits += 1;
        let outcome = &outcomes[self.visits % outcomes.len()];
        let family = nftsvc::IpVersion::of(client).family();
        let place = tables.iter().position(|it| it.family() == family);
        let (table, visitor) = (&mut tables[place.expect("a table")], remembered(outcome));
        let seated = seated(table);
        let Some((chain, id)) = visitor else { return };
        let other = match chain.strip_suffix("-local") {
            Some(port) => port.to_owned(),
            None => format!("{chain}-local"),
        };
        if self.homes.contains_key(&(other, client)) {
            return;
        }
        let home = (self.homes).insert((chain.clone(), client), (id, seated[&id].clone()));
        if let Some((before, _)) = home.filter(|it| seated.get(&it.0) == Some(&it.1)) {
            let stays = |it| remembered(it).is_some_and(|it| it.1 == before);
            assert!(outcomes.iter().all(stays), "{probe:?} left seat {before}");
        }
        outcome.apply([&mut *table]);
        let chains = table
            .chains()
            .filter(|it| it.name().get(..25) == chain.get(..25));
        let ids = BTreeSet::from_iter(chains.flat_map(|it| it.rules()).filter_map(seat));
        let has = |id: &u32| table[&affinity()].contains(&(client, *id));
        assert_eq!(
            Vec::from_iter(ids.into_iter().filter(has)),
            [id],
            "{probe:?}"
        );
    }
}

fn affinity() -> SetId<(IpAddr, u32)> {
    SetId::new("affinity")
}
