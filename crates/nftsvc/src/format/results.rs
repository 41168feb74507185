//! The records of what comes back. A later release may add fields to them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use nftwire::IpVersion;
use serde::{Deserialize, Serialize};

use super::values::{Number, Text, texts, unless};
use crate::model::{self, Balancing, FrontendKind, ProblemKind, Protocol, SourceTranslation};
use crate::plan;

/// What one frontend does, with policies, hints, readiness and conflicts resolved.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub(super) struct Route<'a> {
    /// The id of the owner, shortened if it is over 128 bytes.
    service: &'a str,
    kind: Text<FrontendKind>,
    family: Text<IpVersion>,
    /// Null for a port on all of the node's addresses.
    address: Option<Text<IpAddr>>,
    protocol: Text<Protocol>,
    /// A whole address has 0.
    port: Number<u16>,
    /// The last port of a range.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_port: Option<Number<u16>>,
    endpoints: Vec<Target>,
    /// What outside clients get instead, under a local policy.
    outside_endpoints: Option<Vec<Target>>,
    /// Whether clients are refused. Otherwise one for which there is no endpoint is dropped.
    refuses: bool,
    /// Null for everybody.
    source_ranges: Option<Vec<Text<IpNet>>>,
    affinity_seconds: Option<Number<Duration>>,
    balancing: Text<Balancing>,
    /// Absent if it is automatic.
    #[serde(skip_serializing_if = "Option::is_none")]
    source_translation: Option<Text<SourceTranslation>>,
    /// With direct forwarding, the endpoints that a second datapath chooses among.
    #[serde(skip_serializing_if = "Option::is_none")]
    direct_endpoints: Option<Vec<Target>>,
}

/// An endpoint of a route.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Target {
    address: Text<IpAddr>,
    port: Number<u16>,
    /// Its share of new clients, against the others'. Absent without weights. With 0 it only keeps its clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    share: Option<Number<u32>>,
}

impl Target {
    fn new(to: SocketAddr, share: Option<u32>) -> Self {
        Self {
            address: Text(to.ip()),
            port: Number(to.port()),
            share: share.map(Number),
        }
    }
}

impl<'a> From<&'a plan::Route> for Route<'a> {
    fn from(route: &'a plan::Route) -> Self {
        let (to, is_weighted) = (route.destination, route.is_weighted());
        let targets = |shares: Vec<(SocketAddr, u32)>| {
            let target = |(to, share)| Target::new(to, is_weighted.then_some(share));
            shares.into_iter().map(target).collect()
        };
        let direct = |(to, weight): (_, u16)| Target::new(to, Some(weight.into()));
        let translation = unless(SourceTranslation::Automatic, route.source_translation());
        Self {
            service: route.service(),
            kind: Text(route.kind()),
            family: Text(to.version()),
            address: to.address().map(Text),
            protocol: Text(to.protocol),
            port: Number(to.port),
            last_port: unless(to.port, to.last).map(Number),
            endpoints: targets(route.shares()),
            outside_endpoints: route.outside_shares().map(targets),
            refuses: route.refuses(),
            source_ranges: route.sources().map(texts),
            affinity_seconds: route.affinity().map(Number),
            balancing: Text(route.balancing()),
            source_translation: translation.map(Text),
            direct_endpoints: (route.direct()).map(|it| it.endpoints().map(direct).collect()),
        }
    }
}

/// The routes of one Service before and after a commit.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Change<'a> {
    service: &'a str,
    before: Vec<Route<'a>>,
    after: Vec<Route<'a>>,
}

impl<'a> From<&'a plan::Change> for Change<'a> {
    fn from(change: &'a plan::Change) -> Self {
        Self {
            service: change.service(),
            before: change.before().iter().map(Route::from).collect(),
            after: change.after().iter().map(Route::from).collect(),
        }
    }
}

/// Something that was wrong, and did not stop the rest.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(expecting = "a problem")]
pub(super) struct Problem {
    kind: Text<ProblemKind>,
    /// Whether the input was invalid in itself. The other problems are warnings.
    #[serde(default)]
    error: bool,
    /// Null if the problem is with the table or the settings.
    service: Option<String>,
    /// The part that is wrong, in words.
    field: String,
    /// Why, in words.
    cause: String,
}

impl From<&model::Problem> for Problem {
    fn from(problem: &model::Problem) -> Self {
        Self {
            kind: Text(problem.kind()),
            error: problem.is_error(),
            service: problem.service().map(Into::into),
            field: problem.field().into(),
            cause: problem.cause().into(),
        }
    }
}

impl From<Problem> for model::Problem {
    fn from(it: Problem) -> Self {
        let service = it.service.map(Into::into);
        Self::new(it.kind.0, service.as_ref(), it.field, it.cause)
    }
}
