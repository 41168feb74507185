//! One attempt to change one Service: on the part of the tables that it touches, or else on all.

use std::sync::Arc;

use nftwire::ErrorKind::{Busy, Exists, Full, NotFound};
use nftwire::{IpVersion, Transaction};

use super::turns::Turn;
use crate::compiler::{Commit, Settings};
use crate::error::{Cause, Error};
use crate::layout::{self, Depth, Found, Part, Snapshot, Written};
use crate::model::{Config, Problem, ProblemKind, Service};
use crate::networks;
use crate::plan::{Change, Newcomer, Notes, Planner, Route, Routes};

pub(super) struct Edit<'a> {
    pub settings: &'a Arc<Settings>,
    /// The short one.
    pub id: Arc<str>,
    /// `None` removes it.
    pub service: Option<Service>,
    pub takes_over: bool,
    pub is_dry_run: bool,
}

impl Edit<'_> {
    pub fn attempt(&self, turn: &mut Turn<'_>) -> Result<Commit, Error> {
        let parts = read_parts(turn, &self.id)?;
        let mut are_ours = true;
        for part in &parts {
            match refusal(&part.found, &part.other_settings) {
                Some(cause) if !self.takes_over => return Err(cause.into()),
                refusal => are_ours &= refusal.is_none(),
            }
        }
        if are_ours && let Some(commit) = self.stage_parts(turn, &parts)? {
            let error = match self.send(turn, commit, &[]) {
                Ok(commit) => return Ok(commit),
                Err(error) => error,
            };
            // A set has outgrown its size, or is not what the index says.
            let may_help = matches!(error.kernel_kind(), Some(Full | NotFound | Exists | Busy));
            if !may_help || turn.is_lost(None)? {
                return Err(error);
            }
        }
        let (commit, written) = self.stage_whole(turn)?;
        self.send(turn, commit, &written)
    }

    /// `None` if the change takes the whole tables.
    fn stage_parts(&self, turn: &mut Turn<'_>, parts: &[Part]) -> Result<Option<Commit>, Error> {
        let Some(routes) = routes_of(parts) else {
            return Ok(None);
        };
        let current = (!routes.is_empty()).then(|| (self.id.clone(), routes.into()));
        let (change, notes) = self.plan(&Routes::from_iter(current))?;
        let newcomer = Newcomer::of(&change);
        let asked = newcomer.destinations();
        let (mut owners, mut transaction) = (Vec::new(), Transaction::new());
        for part in parts {
            owners.extend(part.owners(turn.connection, &asked)?);
        }
        newcomer.admit(owners).map_err(Cause::Service)?;
        for part in parts {
            if !part.stage(turn.connection, turn.config, &change, &mut transaction)? {
                return Ok(None);
            }
        }
        let found = parts.iter().filter(|it| it.found.ours().is_some());
        let written = found.map(|it| Written::found(it.version, &it.found));
        let commit = self.finish(change, notes, written.collect(), transaction);
        Ok(Some(commit))
    }

    /// Also returns the IP versions that have a table afterwards.
    fn stage_whole(&self, turn: &mut Turn<'_>) -> Result<(Commit, Vec<IpVersion>), Error> {
        let config = turn.config;
        let snapshot = read_whole(turn)?;
        // A dataplane moves no revision, and may have made a table since the parts were read.
        let refused = snapshot.tables.iter().find_map(|it| refusal(it, &[]));
        refused.filter(|_| !self.takes_over).map_or(Ok(()), Err)?;
        let (change, notes) = self.plan(&snapshot.routes)?;
        let routes = snapshot.routes.values().flat_map(|routes| routes.iter());
        let stays = |route: &&Route| self.takes_over && route.service != self.id;
        (routes.clone().filter(stays)).try_for_each(|route| refuse_forbidden(route, config))?;
        let owners = routes.map(|route| (route.destination, route.service.clone()));
        (Newcomer::of(&change).admit(owners)).map_err(Cause::Service)?;

        let others = snapshot.routes.iter().filter(|(id, _)| **id != self.id);
        let kept = others.map(|(id, routes)| Change {
            service: id.clone(),
            was_adopted: false,
            is_edit: false,
            before: Some(routes.clone()),
            after: Some(routes.clone()),
        });
        let all = Vec::from_iter(kept.chain([change.clone()]));
        let (mut written, mut transaction) = (Vec::new(), Transaction::new());
        for (&version, found) in config.versions.iter().zip(&snapshot.tables) {
            // A table is made for its first Service, so a host without IPv6 needs no setting.
            if found.ours().is_some() || Route::of_version(change.after(), version).count() > 0 {
                let table = layout::stage_whole(config, version, found, &all, &mut transaction);
                written.push(table);
            }
        }
        let versions = written.iter().map(|it| it.version).collect();
        let mut commit = self.finish(change, notes, written, transaction);
        commit.is_full = true;
        Ok((commit, versions))
    }

    /// Plans the Service as if it were alone.
    fn plan(&self, current: &Routes) -> Result<(Change, Notes), Error> {
        let mut planner = Planner::default();
        match &self.service {
            Some(service) => planner.desired.upsert(service.clone()),
            None => planner.desired.remove(&self.id),
        }
        let (mut changes, notes) = planner.plan(&self.settings.inputs(current, &Routes::default()));
        if let Some(problem) = notes.problems.iter().find(|it| it.is_error()) {
            return Err(Cause::Service(problem.clone()).into());
        }
        let nothing = || Change {
            service: self.id.clone(),
            was_adopted: false,
            is_edit: false,
            before: None,
            after: None,
        };
        Ok((changes.pop().unwrap_or_else(nothing), notes))
    }

    fn finish(
        &self,
        change: Change,
        mut notes: Notes,
        mut written: Vec<Written>,
        mut transaction: Transaction,
    ) -> Commit {
        let changes = Change::worth_telling(&[change], true);
        let config = &self.settings.config;
        Written::stage_departed(&mut written, config, &changes, &mut transaction);
        notes.problems.extend(self.settings.problems(&written));
        Commit {
            transaction,
            changes,
            notes,
            settings: Some(self.settings.clone()),
            ..Commit::default()
        }
    }

    fn send(
        &self,
        turn: &mut Turn<'_>,
        mut it: Commit,
        new: &[IpVersion],
    ) -> Result<Commit, Error> {
        let transaction = &mut it.transaction;
        if !self.is_dry_run {
            turn.commit(transaction, new)?;
        } else if !transaction.is_empty() {
            let checked = turn.connection.check(transaction);
            checked.map_err(|error| Error::refused(error, transaction))?;
        }
        Ok(it)
    }
}

/// The other Services cannot be planned anew for the settings of a take-over.
fn refuse_forbidden(route: &Route, config: &Config) -> Result<(), Cause> {
    let cause = match route.destination.address() {
        Some(ip) if ip.is_loopback() && !config.loopback_host_ports => "loopback_host_ports",
        Some(ip) if networks::holds(&config.left_alone_sorted, &ip.into()) => "leave_alone",
        _ => return Ok(()),
    };
    let field = format!("{} {}", route.kind(), route.destination);
    let cause = format!("the new {cause} forbids it, so change that Service first");
    let kind = ProblemKind::InvalidService;
    Err(Cause::Service(Problem::new(
        kind,
        Some(&route.service),
        field,
        cause,
    )))
}

/// Why a table is not ours to edit.
fn refusal(found: &Found, other_settings: &[String]) -> Option<Cause> {
    let (table, names) = (found.ours()?, other_settings.join(", "));
    let id = table.id().clone();
    match layout::is_editors(table) {
        true => (!names.is_empty()).then_some(Cause::OtherSettings(id, names)),
        false => Some(Cause::OtherKind(id, "a dataplane", "an editor")),
    }
}

pub(super) fn read_parts(turn: &mut Turn<'_>, id: &str) -> Result<Vec<Part>, Error> {
    let read = |&version| Part::read(turn.connection, turn.config, version, id);
    let parts: Vec<_> = (turn.config.versions.iter().map(read)).collect::<Result<_, _>>()?;
    recognise(parts.iter().map(|it| &it.found))?;
    Ok(parts)
}

pub(super) fn read_whole(turn: &mut Turn<'_>) -> Result<Snapshot, Error> {
    let snapshot = Snapshot::read(turn.connection, turn.config, Depth::Audit)?;
    recognise(&snapshot.tables)?;
    Ok(snapshot)
}

fn recognise<'a>(tables: impl IntoIterator<Item = &'a Found>) -> Result<(), Cause> {
    tables.into_iter().try_for_each(|found| match found {
        Found::Other(why) => Err(Cause::Table(why.clone())),
        _ => Ok(()),
    })
}

/// The Service's sorted routes, unless it takes the whole tables to know them.
pub(super) fn routes_of(parts: &[Part]) -> Option<Vec<Route>> {
    let by_table: Option<Vec<_>> = parts.iter().map(|it| it.routes.as_deref()).collect();
    let mut routes = by_table?.concat();
    routes.sort_unstable_by_key(|route| route.destination);
    Some(routes)
}

/// A dataplane would delete the index, and with `replace_all` the editors' Services too.
pub(super) fn refuse_edited(snapshot: Option<&Snapshot>) -> Result<(), Cause> {
    let tables = snapshot.into_iter().flat_map(|it| &it.tables);
    match (tables.filter_map(Found::ours)).find(|it| layout::is_editors(it)) {
        Some(it) => Err(Cause::OtherKind(
            it.id().clone(),
            "an editor",
            "a dataplane",
        )),
        None => Ok(()),
    }
}
