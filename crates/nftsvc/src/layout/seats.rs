//! The ids under which the kernel remembers the clients of a port with affinity.
//!
//! An id stands for a seat, and not for an endpoint. One that arrives takes the seat of one that left,
//! with those of its clients who have not been back, who had to move anyway. So a client has one
//! entry, however many rollouts there were.

use foldhash::{HashMap, HashSet};

use crate::model::AddrPort;
use crate::plan::Pool;

/// A vacant seat costs each new connection a rule. So many are kept, or as many as are taken.
const SPARE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seat {
    pub id: u32,
    pub endpoint: Option<AddrPort>,
    /// Whether it is in the port's local list. A client may have a seat there and one elsewhere, and
    /// would move if a newcomer brought the second into that list.
    pub is_local: bool,
}

/// The kernel has no port for an endpoint of a range, so it is read with 0 in place of the `first`.
pub(super) fn with_port(endpoint: AddrPort, first: u16) -> AddrPort {
    match endpoint.port {
        0 => AddrPort {
            port: first,
            ..endpoint
        },
        _ => endpoint,
    }
}

/// The seats that were `found`, with those from `earlier` whose endpoints the kernel has lost.
/// If it has lost the frontends of a range, reading could not give them its `first` port.
pub(super) fn restored(found: &[Seat], earlier: &[Seat], first: u16) -> Vec<Seat> {
    let mut found = found.to_vec();
    if found == earlier {
        return found;
    }
    for seat in &mut found {
        seat.endpoint = seat.endpoint.map(|it| with_port(it, first));
    }
    let seated = HashSet::from_iter(found.iter().filter_map(|it| it.endpoint));
    let lost = (earlier.iter()).filter(|it| it.endpoint.is_none_or(|it| !seated.contains(&it)));
    let mut seats = Vec::from_iter(found.iter().chain(lost).copied());
    seats.sort_by_key(|it| (it.id, it.endpoint.is_none()));
    seats.dedup_by_key(|it| it.id);
    seats
}

/// Seats the endpoints of a port's two lists, the cluster's and the local one, from where they were.
/// Unless it `may_hand_over`, a seat stays vacant for one commit.
pub(super) fn next(
    mut seats: Vec<Seat>,
    [cluster, local]: [Option<&Pool>; 2],
    may_hand_over: bool,
    last_id: &mut u32,
) -> Vec<Seat> {
    let mut standing = HashMap::default();
    for (pool, is_local) in [(cluster, false), (local, true)] {
        standing.extend((pool.iter().flat_map(|it| it.reachable())).map(|&it| (it, is_local)));
    }
    let most_vacant = standing.len().max(SPARE);
    // For each kind of endpoint. The seats that were just left come last, and so are taken first.
    let mut free = [Vec::new(), Vec::new()];
    for (index, seat) in seats.iter_mut().enumerate().rev() {
        if let Some(is_local) = seat.endpoint.and_then(|it| standing.remove(&it)) {
            seat.is_local = is_local;
            continue;
        }
        let was_taken = seat.endpoint.take().is_some();
        seat.is_local = local.is_some() && (seat.is_local || cluster.is_none());
        if may_hand_over || !was_taken {
            free[usize::from(seat.is_local)].push((was_taken, index));
        }
    }
    free.iter_mut().for_each(|it| it.sort_by_key(|it| it.0));

    let mut newcomers = Vec::from_iter(standing);
    newcomers.sort_unstable();
    for (endpoint, is_local) in newcomers {
        let endpoint = Some(endpoint);
        if let Some((_, index)) = free[usize::from(is_local)].pop() {
            seats[index].endpoint = endpoint;
            continue;
        }
        *last_id = last_id.wrapping_add(1);
        let id = *last_id;
        seats.push(Seat {
            id,
            endpoint,
            is_local,
        });
    }
    let mut vacant = 0..most_vacant;
    seats.retain(|seat| seat.endpoint.is_some() || vacant.next().is_some());
    seats
}
