//! Reads the affinity chains, as far as their rules are still there.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use nftwire::prelude::*;
use nftwire::{Expression, Statement};

use crate::layout::affinity::SeatMap;
use crate::layout::placement::Placement;
use crate::layout::seats::Seat;
use crate::model::AddrPort;

/// One chain.
pub(super) struct List {
    pub port: u64,
    pub local: bool,
    pub timeout: Duration,
    /// The endpoints, with whether a rule gives them new clients. Those of a range have port 0.
    pub members: BTreeMap<AddrPort, bool>,
}

/// By the name of the chain. Notes the seats.
pub(super) fn read<'a>(
    table: &'a Table,
    version: IpVersion,
    placement: &mut Placement,
) -> HashMap<&'a str, List> {
    let mut seats = HashMap::<_, BTreeMap<_, _>>::default();
    let lists = table.chains().filter_map(|chain| {
        let name = chain.name().strip_prefix("affinity-")?;
        let mut list = List {
            port: u64::from_str_radix(name.get(..16)?, 16).ok()?,
            local: name.ends_with("-local"),
            timeout: Duration::ZERO,
            members: BTreeMap::new(),
        };
        for rule in chain.rules() {
            let Some((id, timeout)) = seat(rule) else {
                continue;
            };
            let endpoint = match rule.statements().last() {
                // Layout 1 has the endpoint in the rule.
                Some(Statement::Nat(nat)) => nat
                    .socket_addr()
                    .map(Into::into)
                    .or_else(|| SeatMap::read(table, id)),
                _ => None,
            };
            let endpoint = endpoint.filter(|it: &AddrPort| IpVersion::of(it.ip) == version);
            let is_local = list.local;
            let seat = Seat {
                id,
                endpoint,
                is_local,
            };
            seats
                .entry(list.port)
                .or_default()
                .entry(id)
                .or_insert(seat)
                .is_local |= is_local;
            placement.last_id = placement.last_id.max(id);
            if let Some((endpoint, timeout)) = endpoint.zip(timeout) {
                // An endpoint has one rule for its clients, and one for new ones.
                list.members
                    .entry(endpoint)
                    .and_modify(|it| *it = true)
                    .or_default();
                list.timeout = timeout;
            }
        }
        Some((chain.name(), list)).filter(|_| !chain.rules().is_empty())
    });
    let lists = lists.collect();
    let by_port = seats.into_iter();
    placement.seats = by_port
        .map(|(port, it)| (port, it.into_values().collect()))
        .collect();
    lists
}

/// The id under which a rule remembers or forgets a client, and for how long.
fn seat(rule: &Rule) -> Option<(u32, Option<Duration>)> {
    rule.statements()
        .iter()
        .find_map(|statement| match statement {
            Statement::Update(update) => match update.key.parts() {
                [_, Expression::Numgen { offset, .. }] => Some((*offset, update.timeout)),
                _ => None,
            },
            _ => None,
        })
}
