//! The chain of one list of endpoints with affinity.
//!
//! It is named after the port and not after its content, so that a change rewrites the rules under
//! an unchanged verdict: a packet then sees all of the old rules or all of the new.

use std::net::SocketAddr;

use nftwire::ChainId;
use nftwire::prelude::*;

use super::keys::proto;
use super::names::NAMES;
use super::placement::Placement;
use crate::model::AddrPort;
use crate::model::identity::escape;
use crate::plan::{Pool, Route};

/// Adds the pool's chain unless another frontend of the port has. `None` without affinity.
///
/// If the set of clients is full, every update fails and ends its rule. The chain then returns, and
/// the ladder serves the client without affinity.
pub(super) fn add_chain(
    table: &mut Table,
    route: &Route,
    pool: &Pool,
    placement: &Placement,
) -> Option<ChainId> {
    let affinity = pool.affinity().filter(|_| !pool.endpoints.is_empty())?;
    let suffix = if affinity.local { "-local" } else { "" };
    let id = ChainId::new(format!("affinity-{:016x}{suffix}", affinity.port));
    if table.get(&id).is_some() {
        return Some(id);
    }
    let member = |&endpoint| Some((endpoint, *placement.ids.get(&(affinity.port, endpoint))?));
    let members: Vec<_> = pool.endpoints.iter().filter_map(member).collect();
    let client = |id| (route.destination.version().saddr(), numgen::constant(id));
    let send = |rule: Rule, &(endpoint, id): &(AddrPort, u32)| {
        rule.update_for(&NAMES.affinity, client(id), affinity.timeout)
            .when(meta::L4PROTO.eq(proto(route.destination.protocol)))
            .dnat(SocketAddr::from(endpoint))
    };
    let mut chain = Chain::new(id.name()).comment(escape(&route.service));
    for member in &members {
        let known = client(member.1).in_set(&NAMES.affinity);
        chain.push(send(Rule::new().when(known), member));
    }
    let count = u32::try_from(members.len()).unwrap_or(u32::MAX);
    for (left, member) in (1..=count).rev().zip(&members) {
        let drawn = match left {
            1 => Rule::new(),
            _ => Rule::new().when(numgen::random(left).eq(0)),
        };
        chain.push(send(drawn, member));
    }
    Some(table.add_chain(chain))
}
