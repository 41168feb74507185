//! Conflicts among short-lived writers: whoever has a destination keeps it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::change::Change;
use super::route::Route;
use crate::model::{Destination, FrontendKind, Problem, ProblemKind};

/// The routes of a change whose destinations its Service did not have.
pub(crate) struct Newcomer<'a>(Vec<&'a Route>);

impl<'a> Newcomer<'a> {
    pub fn of(change: &'a Change) -> Self {
        let is_new = |it: &&Route| Route::find(change.before(), it.destination).is_none();
        Self(change.after().iter().filter(is_new).collect())
    }

    /// The destinations whose owners decide.
    pub fn destinations(&self) -> Vec<Destination> {
        self.0.iter().flat_map(|route| wanted(route)).collect()
    }

    /// Fails with the first route that would take packets from one of these owners.
    pub fn admit(
        &self,
        owners: impl IntoIterator<Item = (Destination, Arc<str>)>,
    ) -> Result<(), Problem> {
        let Some(service) = self.0.first().map(|route| &route.service) else {
            return Ok(());
        };
        let others = owners.into_iter().filter(|(_, owner)| owner != service);
        let (ranges, exact): (BTreeMap<_, _>, _) = others.partition(|it| it.0.is_range());
        // Ranges of one address never overlap, so only the last that begins in time can.
        let overlapping = |to: Destination| {
            let (port, last) = (to.last, u16::MAX);
            let found = ranges
                .range(..=Destination { port, last, ..to })
                .next_back();
            found.filter(|(it, _)| {
                (it.ip, it.protocol) == (to.ip, to.protocol) && it.last >= to.port
            })
        };
        let rival = |to: Destination| match to.is_range() {
            true => overlapping(to),
            false => exact.get_key_value(&to),
        };
        for route in &self.0 {
            if let Some((there, owner)) = wanted(route).find_map(rival) {
                let field = format!("{} {}", route.kind(), route.destination);
                let cause = match *there == route.destination {
                    true => format!("Service {owner} has it"),
                    false => format!("it overlaps {there} of Service {owner}"),
                };
                let kind = ProblemKind::Conflict;
                return Err(Problem::new(kind, Some(service), field, cause));
            }
        }
        Ok(())
    }
}

/// A host port on one address would take that address from a port on all of them.
fn wanted(route: &Route) -> impl Iterator<Item = Destination> + use<> {
    let to = route.destination;
    let narrows = route.kind() == FrontendKind::HostPort && !to.is_on_node();
    std::iter::once(to).chain(narrows.then(|| to.on_node()))
}
