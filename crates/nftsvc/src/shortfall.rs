//! A guard for those who replace all Services with a list that may be incomplete.

use std::collections::BTreeSet;

use crate::{Config, Dataplane, Problem, ProblemKind, Route, Service, compile};

/// What a list of Services lacks altogether, from [`Dataplane::shortfall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortfall {
    /// None of them can be programmed.
    #[non_exhaustive]
    Services {
        /// Whether the table has routes that would go.
        is_loss: bool,
    },
    /// None of them has an endpoint.
    #[non_exhaustive]
    Endpoints {
        /// Whether the table has endpoints, which would all go.
        is_loss: bool,
    },
}

impl Shortfall {
    /// Whether the list would take everything from a working table.
    pub fn is_loss(self) -> bool {
        let (Self::Services { is_loss } | Self::Endpoints { is_loss }) = self;
        is_loss
    }
}

impl Dataplane {
    /// Ask this before [`replace_all`](Self::replace_all), with the settings that the Services will
    /// have. A list that takes everything away is more likely a failed read than an empty cluster.
    pub fn shortfall(&self, config: &Config, services: &[Service]) -> Option<Shortfall> {
        let programmable = |it| compile(config, [it]).is_ok_and(|it| !it.routes().is_empty());
        if !services.iter().any(programmable) {
            // An invalid Service keeps what it has, and its tighter source ranges must still get in.
            let compiled = compile(config, services).ok()?;
            let invalid = |problem: &&Problem| problem.kind() == ProblemKind::InvalidService;
            let kept = compiled.problems().iter().filter(invalid);
            let kept =
                BTreeSet::from_iter(kept.filter_map(Problem::service).map(Service::short_id));
            let is_loss = self.routes().any(|route| !kept.contains(route.service()));
            return Some(Shortfall::Services { is_loss });
        }
        let mut ports = services.iter().flat_map(Service::get_ports);
        let serves = |route: &Route| {
            !route.endpoints().is_empty()
                || route.outside_endpoints().is_some_and(|it| !it.is_empty())
        };
        (ports.all(|port| port.get_endpoints().is_empty())).then(|| Shortfall::Endpoints {
            is_loss: self.routes().any(serves),
        })
    }
}
