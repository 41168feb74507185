//! What must hold after every commit.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use nftsvc::{Balancing, Compiled, Destination, FrontendKind, IpNet, Report, Route};
use nftsvc::{Direct, SourceTranslation};

use super::{History, leaks, open};
use crate::generate::Generator;
use crate::meaning::is_valid;
use crate::packets::Judge;

/// Of the first pool, and of the outside clients' if they have their own.
type Pools<T> = (Vec<T>, Option<Vec<T>>);

/// All that a route tells, but for its source ranges and its hairpins.
#[derive(Debug, PartialEq)]
pub struct View {
    place: (String, Destination, FrontendKind),
    endpoints: Pools<SocketAddr>,
    shares: Pools<(SocketAddr, u32)>,
    translation: SourceTranslation,
    direct: Option<Direct>,
    refuses: bool,
    choice: (Option<Duration>, Balancing),
}

fn view(route: &Route) -> View {
    View {
        place: (
            route.service().to_owned(),
            route.destination(),
            route.kind(),
        ),
        endpoints: (route.endpoints(), route.outside_endpoints()),
        shares: (route.shares(), route.outside_shares()),
        translation: route.source_translation(),
        direct: route.direct().cloned(),
        refuses: route.refuses(),
        choice: (route.affinity(), route.balancing()),
    }
}

pub fn views<'a>(routes: impl IntoIterator<Item = &'a Route>) -> Vec<(View, Option<Vec<IpNet>>)> {
    let mut routes: Vec<_> = routes.into_iter().collect();
    routes.sort_by_key(|route| route.destination());
    routes
        .into_iter()
        .map(|route| (view(route), route.sources().map(<[_]>::to_vec)))
        .collect()
}

/// Routes that were read from the kernel may list more hairpins than they need, and others none.
fn assert_hairpins<'a>(
    routes: impl IntoIterator<Item = &'a Route>,
    right: impl IntoIterator<Item = &'a Route>,
    may_list_more: impl Fn(&Route) -> bool,
) {
    let right: BTreeMap<_, _> = right.into_iter().map(|it| (it.destination(), it)).collect();
    for route in routes {
        let needed = right[&route.destination()].hairpin_addresses();
        let mut listed = route.hairpin_addresses().to_vec();
        listed.retain(|ip| needed.contains(ip) || !may_list_more(route));
        assert_eq!(listed, needed, "the hairpins of {route:?}");
    }
}

fn conflict(a: Destination, b: Destination) -> bool {
    let place = |it: Destination| (it.version(), it.address(), it.protocol());
    let are_ranges = [a, b].iter().all(|it| it.port() < it.last_port());
    let meet = a.port().max(b.port()) <= a.last_port().min(b.last_port());
    a == b || place(a) == place(b) && are_ranges && meet
}

impl History {
    fn compiled(&self) -> Compiled {
        nftsvc::compile(&self.config.build(), self.wishes.values()).expect("valid settings")
    }

    /// The Services that have routes, but cannot be compiled: they are invalid, or only adopted.
    pub(super) fn kept(&self) -> BTreeSet<String> {
        let kept = |id: &String| self.wishes.get(id).map_or(!self.pruned, |it| !is_valid(it));
        let routed = self.feed.iter().filter(|(_, routes)| !routes.is_empty());
        routed.map(|(id, _)| id.clone()).filter(kept).collect()
    }

    /// The lowest wins a destination. What a cluster hands out, an invalid Service yields to a valid one.
    fn rank<'a>(&self, route: &'a Route) -> (FrontendKind, bool, &'a str) {
        let (kind, id) = (route.kind(), route.service());
        let handed_out = matches!(kind, FrontendKind::ClusterIp | FrontendKind::NodePort);
        let invalid = self.wishes.get(id).is_some_and(|it| !is_valid(it));
        (kind, handed_out && invalid, id)
    }

    pub(super) fn check_commit(&mut self, report: &Report, generator: &mut Generator<'_>) {
        let kept = self.kept();
        for change in report.changes() {
            self.adopted.remove(change.service());
            let before = self
                .feed
                .insert(change.service().into(), change.after().into());
            assert_eq!(
                views(change.before()),
                views(before.iter().flatten()),
                "the feed has a gap"
            );
            for old in change
                .before()
                .iter()
                .filter(|_| kept.contains(change.service()))
            {
                let now = self
                    .dataplane
                    .routes()
                    .find(|it| it.destination() == old.destination());
                let Some(now) = now else {
                    // Its rival may have other bounds, and may have lost too.
                    let is_told = report.problems().iter().any(|it| {
                        it.kind() == nftsvc::ProblemKind::Conflict
                            && it.to_string().contains(&old.destination().to_string())
                    });
                    let is_range = old.destination().port() < old.destination().last_port();
                    assert!(is_range && is_told, "a kept route is lost: {old:?}");
                    continue;
                };
                if now.service() == old.service() {
                    assert_eq!(view(now), view(old), "a kept route has changed");
                    let within = |outer: &[IpNet], net| outer.iter().any(|it| it.contains(net));
                    let tighter = |outer| {
                        now.sources()
                            .is_some_and(|nets| nets.iter().all(|net| within(outer, net)))
                    };
                    assert!(
                        old.sources().is_none_or(tighter),
                        "kept ranges are wider: {old:?} {now:?}"
                    );
                } else {
                    assert!(self.rank(now) < self.rank(old), "{now:?} ousts {old:?}");
                }
            }
        }
        assert_eq!(
            views(self.feed.values().flatten()),
            views(self.dataplane.routes()),
            "the feed"
        );
        if report.was_full() {
            self.restart_feed();
        }
        let was_read = |route: &Route| self.adopted.contains(route.service());
        assert_hairpins(
            self.feed.values().flatten(),
            self.dataplane.routes(),
            was_read,
        );
        self.check_state(generator);
    }

    /// As a second datapath does after a full commit.
    pub(super) fn restart_feed(&mut self) {
        self.feed.clear();
        for route in self.dataplane.routes() {
            let routes = self.feed.entry(route.service().into()).or_default();
            routes.push(route.clone());
        }
        self.adopted = self.kept();
    }

    pub(super) fn check_state(&mut self, generator: &mut Generator<'_>) {
        let (tables, compiled, kept) = (self.tables(), self.compiled(), self.kept());
        self.ledger.record(&tables);
        self.clients.visit(tables.clone(), self.dataplane.routes());
        let held = kept.iter().flat_map(|id| &self.feed[id]);
        let held: BTreeSet<_> = held.map(Route::destination).collect();
        let ranges = Vec::from_iter(held.iter().filter(|it| it.port() < it.last_port()));
        let free = |route: &&Route| {
            let to = route.destination();
            !held.contains(&to) && !ranges.iter().any(|&&it| conflict(it, to))
        };
        assert_eq!(
            views(self.dataplane.routes().filter(free)),
            views(compiled.routes().iter().filter(free))
        );
        let routes = self.dataplane.routes().filter(free);
        assert_hairpins(routes, compiled.routes(), |_| false);
        if !kept.is_empty() {
            return;
        }
        let text = |problem: &nftsvc::Problem| problem.to_string();
        let problems: BTreeSet<_> = self.dataplane.problems().map(|it| text(&it)).collect();
        let expected = compiled
            .problems()
            .iter()
            .filter(|it| it.service() != Some(""));
        let problems = problems
            .into_iter()
            .filter(|it| !it.starts_with("Service : "));
        assert_eq!(
            problems.collect::<BTreeSet<_>>(),
            expected.map(text).collect()
        );

        leaks::compare(&tables, compiled.tables());
        let services: Vec<_> = self.wishes.values().cloned().collect();
        let mut judge = Judge::new(&self.config, &services, tables);
        for probe in generator.list(&[0, 1, 2], |generator| generator.probe(&services)) {
            judge.outwait_departed(&probe);
            judge.check(&probe, |_| 0);
        }
    }

    pub(super) fn check_rest_after_commit(&mut self, generator: &mut Generator<'_>) {
        self.commit(generator);
        self.check_rest();
    }

    /// After a commit, nothing has anything left to write.
    pub(super) fn check_rest(&mut self) {
        self.log
            .push("commit, audit and commit in another process".into());
        let mut other = open(&self.kernel, &self.config, false);
        assert_eq!(
            views(other.routes()),
            views(self.dataplane.routes()),
            "adoption"
        );
        assert_hairpins(other.routes(), self.dataplane.routes(), |_| true);
        let mut reports = vec![
            self.dataplane.commit(),
            self.dataplane.audit(),
            other.commit(),
        ];
        if self.kept().is_empty() {
            other.replace_all(self.wishes.values());
            reports.push(other.commit());
        }
        for (index, report) in reports.into_iter().enumerate() {
            let report = report.expect("a commit");
            assert!(
                report.transaction().is_empty(),
                "call {index} wrote:\n{}",
                report.transaction()
            );
            assert!(
                report.changes().is_empty(),
                "call {index} told of {:?}",
                report.changes()
            );
        }
        // The audit was a full commit.
        self.restart_feed();
    }
}
