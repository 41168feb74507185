//! Holds what the library tells of a packet's frontend to its meaning: routes and counters.

use nftsvc::{Balancing, Protocol, Route};
use nftwire::Table;
use nftwire::eval::Outcome;

use crate::meaning::{Meaning, Served};
use crate::spec::Probe;

/// A hash's shares do not show in one packet, and direct forwarding in none.
pub fn check_route(routes: &[Route], probe: &Probe, served: &Served) {
    let route = routes.iter().find(|route| {
        let to = route.destination();
        let ip = to.address().unwrap_or(to.version().unspecified());
        (ip, to.port(), to.last_port()) == served.frontend
            && [probe.protocol, Protocol::Any].contains(&to.protocol())
    });
    let route = route.unwrap_or_else(|| panic!("no route for {served:?}"));
    let direct = route.direct().map(|it| Vec::from_iter(it.endpoints()));
    assert_eq!(direct, served.direct, "{route:?}");

    let weights = || served.endpoints.values().map(|it| f64::from(it.weight));
    if served.affinity.is_some() || served.balancing == Balancing::Random {
        return;
    }
    let outside = route.outside_shares().filter(|_| served.is_outside);
    let shares = outside.unwrap_or_else(|| route.shares());
    assert_eq!(
        shares.iter().map(|it| it.1).sum::<u32>(),
        served.hash_buckets
    );
    if weights().any(|it| it != 1.0) {
        let unit = f64::from(served.hash_buckets) / weights().sum::<f64>();
        for share in served.endpoints.values() {
            let got = shares.iter().find(|it| it.0 == share.endpoint);
            let error = f64::from(got.map_or(0, |it| it.1)) - unit * f64::from(share.weight);
            assert!(error.abs() < 1.0, "{share:?} among {shares:?}");
        }
    }
}

/// A connection counts once, for its Service, which has a counter for each endpoint that it lists.
pub fn is_counted_as(tables: &[Table], outcome: &Outcome, expected: &Meaning) -> bool {
    let found = outcome
        .trace()
        .flat_map(|step| step.found().map(move |it| (step, it)));
    let counts = Vec::from_iter(found.filter(|it| it.1.0.ends_with("-counts")));
    let Meaning::Served(served) = expected else {
        return counts.is_empty();
    };
    let [(step, (set, _)), (_, (_, frontend))] = counts[..] else {
        return false;
    };
    let table = tables.iter().find(|it| it.id() == step.table());
    let all = table
        .and_then(|it| it.set(set))
        .into_iter()
        .flat_map(|it| it.elements());
    let listed = all.filter(|it| it.key().starts_with(frontend.key()));
    let is_plain = served.owner.0.len() == 1;
    listed.count() == served.listed
        && (!is_plain || frontend.get_comment() == Some(&served.owner.0))
}
