//! Gives the pending Services their routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use nftwire::IpVersion;
use smallvec::SmallVec;

use super::change::Change;
use super::claims::{Claims, Held, rank};
use super::desired::{Desired, Intent};
use super::requests::{self, Requests};
use super::route::{Route, Routes};
use super::served::{Asked, Served};
use super::{invalid, pools};
use crate::model::{Config, FrontendKind, Service};
use crate::model::{Problem, ProblemKind, count_local_endpoints};

#[derive(Debug, Default)]
pub(crate) struct Planner {
    pub desired: Desired,
    /// Those that stand since a Service was last committed, by short id.
    pub problems: BTreeMap<Arc<str>, Vec<Problem>>,
    /// An index that each plan first brings up to date, so a plan that is dropped needs no undoing.
    claims: Claims,
}

/// What a plan is made from, besides the Services.
pub(crate) struct Inputs<'a> {
    pub config: &'a Config,
    pub can_hash: bool,
    /// The routes that the kernel has.
    pub current: &'a Routes,
    /// Those that it has lost with a whole table. Services that cannot be compiled get them back.
    pub lost: &'a Routes,
}

/// What a plan tells besides the routes.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    /// Sorted by Service.
    pub problems: Vec<Problem>,
    /// Those of them that last until their Service is planned again, by short id.
    standing: Vec<(Arc<str>, Vec<Problem>)>,
    /// Every planned route, changed or not.
    pub served: Vec<Served>,
    pub local_endpoints: Vec<(Arc<str>, IpVersion, usize)>,
}

/// What a Service will have, unless it loses a conflict.
enum Draft {
    Compile(Requests),
    /// It is invalid or only adopted, and keeps these routes.
    Keep(Vec<Route>),
    /// Only endpoints have come and gone, which gives these.
    Edited(Vec<Route>),
}

impl Planner {
    /// One change for each pending Service, even if its routes stay. They are pending until
    /// [`Self::finish`].
    pub fn plan(&mut self, inputs: &Inputs<'_>) -> (Vec<Change>, Notes) {
        self.claims.reserve(self.desired.entries.len());
        let mut drafts = Vec::with_capacity(self.desired.pending.len());
        while let Some(&index) = self.desired.pending.get(drafts.len()) {
            drafts.push((index, self.draft(index, inputs)));
            // Claiming can hand a destination over, which makes the other claimants pending too.
            if drafts.len() == self.desired.pending.len() {
                let affected = self.claims.take_affected();
                affected.iter().for_each(|id| self.desired.touch_id(id));
            }
        }
        let (mut changes, mut notes) = (Vec::with_capacity(drafts.len()), Notes::default());
        for (index, draft) in drafts {
            changes.extend(draft.and_then(|it| self.route(index, it, inputs, &mut notes)));
        }
        notes.problems.sort_by(|a, b| a.service().cmp(&b.service()));
        (changes, notes)
    }

    /// Ends a commit that left these routes, and forgets the Services that are gone.
    pub fn finish(&mut self, routes: &Routes, notes: &mut Notes) {
        let (entries, pending) = (&mut self.desired.entries, &mut self.desired.pending);
        // From the back, so that a removal moves no entry that is still to be visited.
        pending.sort_unstable();
        while let Some(index) = pending.pop()
            && let Some((id, entry)) = entries.get_index_mut(index)
        {
            (entry.is_pending, entry.was_adopted) = (false, false);
            entry.edits.iter_mut().for_each(|edits| edits.finish());
            self.problems.remove(id);
            if !matches!(entry.intent, Intent::Serve(_)) && !routes.contains_key(id) {
                self.claims.replace(id, &mut entry.claims, Held::new());
                entries.swap_remove_index(index);
            }
        }
        pending.shrink_to(64);
        self.problems.extend(notes.standing.drain(..));
        self.desired.is_edited = false;
    }

    /// Checks a Service, and brings its claims up to date.
    fn draft(&mut self, index: usize, inputs: &Inputs<'_>) -> Option<(Draft, Vec<Problem>)> {
        let (config, mut problems) = (inputs.config, Vec::new());
        let (id, entry) = self.desired.entries.get_index_mut(index)?;
        if let (Intent::Serve(service), Some(edits)) = (&entry.intent, &entry.edits)
            && entry.is_only_edited
            && !self.problems.contains_key(id)
            && let Some(routes) =
                (inputs.current.get(id)).and_then(|it| edits.routes(service, it, config))
        {
            return Some((Draft::Edited(routes), problems));
        }
        let kept = || {
            let lists = [inputs.current, inputs.lost].map(|routes| routes.get(id));
            let mut routes = lists.map(|it| it.map_or(&[][..], |it| it)).concat();
            routes.sort_unstable_by_key(|route| route.destination);
            routes
        };
        let draft = match &entry.intent {
            Intent::Adopted if !self.desired.owns_table => Draft::Keep(kept()),
            Intent::Adopted | Intent::Remove => Draft::Compile(Requests::new()),
            Intent::Serve(service) => match requests::validate(service) {
                Ok(()) => Draft::Compile(requests::of(service, config, &mut problems)),
                Err(problem) => {
                    problems.push(problem);
                    let mut routes = kept();
                    invalid::tighten(&mut routes, service, config);
                    Draft::Keep(routes)
                }
            },
        };
        let claims = match &draft {
            Draft::Compile(requests) => (requests.iter())
                .map(|it| (it.destination, rank(it.terms.kind, false)))
                .collect(),
            Draft::Keep(routes) | Draft::Edited(routes) => (routes.iter())
                .map(|it| (it.destination, rank(it.kind(), !problems.is_empty())))
                .collect(),
        };
        self.claims.replace(id, &mut entry.claims, claims);
        Some((draft, problems))
    }

    fn route(
        &self,
        index: usize,
        (draft, mut problems): (Draft, Vec<Problem>),
        inputs: &Inputs<'_>,
        notes: &mut Notes,
    ) -> Option<Change> {
        let (id, entry) = self.desired.entries.get_index(index)?;
        let service = match &entry.intent {
            Intent::Serve(service) => Some(service),
            Intent::Adopted | Intent::Remove => None,
        };
        let subject = Some(service.map_or(id, |service| &service.id));
        let mut conflicts = Vec::new();
        let mut wins = |destination, kind: FrontendKind| {
            let rival = self.claims.rival(destination, id);
            conflicts.extend(rival.map(|(there, ((theirs, _), owner))| {
                let field = format!("{kind} {destination}");
                let cause = match there == destination {
                    true => format!("Service {owner} has it as its {theirs}"),
                    false => format!("it overlaps {theirs} {there} of Service {owner}"),
                };
                Problem::new(ProblemKind::Conflict, subject, field, cause)
            }));
            rival.is_none()
        };
        let draft = match (draft, service) {
            // Another Service has claimed one of its destinations since.
            (Draft::Edited(_), Some(service)) if !entry.is_only_edited => {
                Draft::Compile(requests::of(service, inputs.config, &mut problems))
            }
            (draft, _) => draft,
        };
        let is_edit = matches!(draft, Draft::Edited(_));
        let mut asked = None;
        let routes = match (draft, service) {
            (Draft::Edited(routes), _) => routes.into(),
            (Draft::Compile(mut requests), Some(service)) => {
                notes.count_local_endpoints(service, &requests);
                requests.retain(|request| wins(request.destination, request.terms.kind));
                problems.append(&mut conflicts);
                asked = Some((service, Asked::all(&requests)));
                pools::routes(id, service, inputs, requests, &mut problems)
            }
            (Draft::Compile(_), None) => SmallVec::new(),
            // We cannot compile this Service again, so a frontend that it loses never returns. Its
            // conflicts are reported once, and do not stand.
            (Draft::Keep(mut routes), _) => {
                routes.retain(|route| wins(route.destination, route.kind()));
                routes.into()
            }
        };
        notes.problems.extend_from_slice(&problems);
        notes.problems.append(&mut conflicts);
        if !problems.is_empty() {
            notes.standing.push((id.clone(), problems));
        }
        let before = inputs.current.get(id).cloned();
        let after = match &before {
            Some(before) if **before == *routes => Some(before.clone()),
            _ => (!routes.is_empty()).then(|| Route::share(routes)),
        };
        if let Some(routes) = &after {
            notes.served.extend(Served::all(routes, asked, is_edit));
        }
        Some(Change {
            service: id.clone(),
            was_adopted: entry.was_adopted,
            is_edit,
            before,
            after,
        })
    }
}

impl Notes {
    fn count_local_endpoints(&mut self, service: &Service, requests: &Requests) {
        for version in [IpVersion::V4, IpVersion::V6] {
            let mut checked = requests.iter().filter(|it| it.terms.has_outside_pool);
            if checked.any(|request| request.destination.version() == version) {
                let valid = (service.ports.iter())
                    .flat_map(|port| port.endpoints.iter().filter(|it| it.fault(port).is_none()));
                let count = count_local_endpoints(valid, version);
                (self.local_endpoints).push((service.id.clone(), version, count));
            }
        }
    }
}
