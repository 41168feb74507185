//! The commit protocol: [`Compiler::stage`] leaves what was committed as it is, and its result is
//! applied or dropped.

use std::sync::Arc;

use foldhash::HashMapExt;
use nftwire::Transaction;

use super::settings::{Missing, Settings};
use crate::layout::{self, Found, Snapshot, Written, lease};
use crate::model::{Config, ConfigError, Problem};
use crate::plan::{Change, Notes, Planner, Route, Routes};

/// What the embedder has asked for, and what the kernel was given.
#[derive(Debug)]
pub(crate) struct Compiler {
    pub planner: Planner,
    pub settings: Arc<Settings>,
    pub committed: Committed,
}

/// As of the last commit, or as the tables were first found. Only [`Staged::apply`] changes it.
#[derive(Debug, Default)]
pub(crate) struct Committed {
    /// `None` before the first commit.
    pub settings: Option<Arc<Settings>>,
    /// At first shared with the snapshot that they were found in.
    pub routes: Arc<Routes>,
    /// What was wrong with the tables as they were first found.
    damage: Vec<Problem>,
    /// One for each IP version.
    pub tables: Vec<Written>,
}

/// What a commit sends and tells.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    pub transaction: Transaction,
    /// The Services whose routes differ.
    pub changes: Vec<Change>,
    pub notes: Notes,
    pub is_full: bool,
    /// The settings, if they are not those of the last commit.
    pub settings: Option<Arc<Settings>>,
}

/// A commit that the kernel does not have yet. It holds the compiler, so that nothing can come between
/// staging and applying it.
#[must_use]
pub(crate) struct Staged<'a> {
    pub commit: Commit,
    compiler: &'a mut Compiler,
    /// The Services that `tables` hold: all of them in a full commit.
    placed: Vec<Change>,
    tables: Vec<Written>,
}

impl Compiler {
    /// Starts from the tables that an earlier run left.
    pub fn new(settings: Arc<Settings>, found: Option<&Snapshot>) -> Self {
        let tables = (found.iter().flat_map(|it| &it.tables)).zip(&settings.config.versions);
        let committed = Committed {
            settings: None,
            damage: tables
                .clone()
                .filter_map(|it| layout::damage(it.0.ours()?))
                .collect(),
            routes: found.map(|it| it.routes.clone()).unwrap_or_default(),
            tables: tables.map(|it| Written::found(*it.1, it.0)).collect(),
        };
        Self {
            planner: Planner::default(),
            settings,
            committed,
        }
    }

    pub fn set_config(&mut self, config: Config) -> Result<(), ConfigError> {
        let settings = Settings::new(config, self.settings.missing.clone())?;
        let (new, old) = (&settings.config, &self.settings.config);
        for (setting, same) in [
            ("table name", new.table_name == old.table_name),
            ("IP versions", new.versions == old.versions),
        ] {
            if !same {
                let cause = "it cannot change while the dataplane is open".into();
                return Err(ConfigError { setting, cause });
            }
        }
        if (&new.node, &new.left_alone_sorted, new.loopback_host_ports)
            != (&old.node, &old.left_alone_sorted, old.loopback_host_ports)
        {
            self.planner.desired.touch_all(self.committed.routes.keys());
        }
        if new != old {
            self.settings = settings;
            self.planner.desired.is_edited = true;
        }
        Ok(())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let of_services = self.planner.problems.values().flatten().cloned();
        let damage = self.committed.damage.iter().cloned();
        of_services.chain(self.setting_problems()).chain(damage)
    }

    /// The settings that have no effect on the tables of the last commit.
    fn setting_problems(&self) -> Vec<Problem> {
        let settings = self.committed.settings.as_ref().unwrap_or(&self.settings);
        settings.problems(&self.committed.tables)
    }

    /// Makes the transaction for what is pending: against the last commit, or, given the tables as
    /// they were `found`, for every Service. `missing` replaces what the settings know of the kernel.
    pub fn stage(
        &mut self,
        found: Option<&Snapshot>,
        missing: Option<&Missing>,
    ) -> Result<Staged<'_>, ConfigError> {
        let settings = match missing {
            Some(missing) => Settings::new(self.settings.config.clone(), missing.clone())?,
            None => self.settings.clone(),
        };
        let (mut commit, placed) = self.plan(&settings, found);
        let is_same = |last: &Arc<_>| Arc::ptr_eq(last, &settings);
        let reconfigured = !self.committed.settings.as_ref().is_some_and(is_same);
        let config = &settings.config;
        let transaction = &mut commit.transaction;

        let mut tables = Vec::with_capacity(config.versions.len());
        let last = &self.committed;
        // IPv6 is the last, and may have been given up just now.
        for (index, table) in last.tables.iter().enumerate().take(config.versions.len()) {
            let Some(found) = found.and_then(|it| it.tables.get(index)) else {
                let routes = &last.routes;
                tables.extend(table.stage(config, reconfigured, routes, &placed, transaction));
                continue;
            };
            if let Found::Other(_) = found {
                transaction.delete_table(table.version.family(), &config.table_name);
            }
            let (next, whole) = table.whole(config, found, &placed);
            transaction.reconcile(found.ours(), &whole);
            tables.push(next);
        }
        Written::stage_departed(&mut tables, config, &commit.changes, transaction);
        // A repair may have made the lease's set anew.
        if reconfigured || (commit.is_full && !transaction.is_empty()) {
            lease::renew(config, true, transaction);
        }

        let mut problems = settings.problems(&tables);
        problems.retain(|it| commit.is_full || !self.setting_problems().contains(it));
        commit.notes.problems.append(&mut problems);
        commit.settings = reconfigured.then_some(settings);
        Ok(Staged {
            commit,
            compiler: self,
            placed,
            tables,
        })
    }

    /// A commit that lacks its transaction, and the Services that this must place.
    fn plan(&mut self, settings: &Settings, found: Option<&Snapshot>) -> (Commit, Vec<Change>) {
        let is_full = found.is_some();
        let current = found.map_or(&self.committed.routes, |found| &found.routes);
        let lost = found.map(|found| self.committed.lost_routes(&settings.config, found));
        let lost = lost.unwrap_or_default();
        if is_full {
            let in_kernel = current.keys().chain(lost.keys());
            self.planner.desired.touch_all(in_kernel);
        }
        let (mut planned, notes) = self.planner.plan(&settings.inputs(current, &lost));
        let commit = Commit {
            changes: Change::worth_telling(&planned, is_full),
            notes,
            is_full,
            ..Commit::default()
        };
        planned.retain(|change| is_full || change.differs());
        (commit, planned)
    }
}

impl Committed {
    /// The routes of the IP versions whose table is gone.
    fn lost_routes(&self, config: &Config, found: &Snapshot) -> Routes {
        let tables = config.versions.iter().zip(&found.tables);
        let gone = Vec::from_iter(tables.filter(|it| it.1.ours().is_none()).map(|it| *it.0));
        let is_lost = |route: &&Route| gone.contains(&route.destination.version());
        let lost = self.routes.iter().filter_map(|(id, routes)| {
            routes.iter().find(is_lost)?;
            Some((id.clone(), routes.iter().filter(is_lost).cloned().collect()))
        });
        lost.collect()
    }
}

impl Staged<'_> {
    /// Records that the kernel has the commit.
    pub fn apply(self) -> Commit {
        let mut commit = self.commit;
        let compiler = self.compiler;
        let last = &mut compiler.committed;
        if let Some(settings) = &commit.settings {
            compiler.settings = settings.clone();
            last.settings = Some(settings.clone());
        }
        if commit.is_full {
            last.tables = self.tables;
            last.damage.clear();
            last.routes = Routes::with_capacity(self.placed.len()).into();
        } else {
            for next in self.tables {
                if let Some(table) = last.tables.iter_mut().find(|it| it.version == next.version) {
                    table.apply(&self.placed, next);
                }
            }
        }
        let routes = Arc::make_mut(&mut last.routes);
        for Change { service, after, .. } in self.placed {
            match after {
                Some(after) => routes.insert(service, after),
                None => routes.remove(&service),
            };
        }
        compiler.planner.finish(&last.routes, &mut commit.notes);
        commit
    }
}
