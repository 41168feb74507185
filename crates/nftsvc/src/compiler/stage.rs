//! The commit protocol: [`Compiler::stage`] changes nothing, and its result is applied or dropped.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use nftwire::{IpVersion, Transaction};

use super::settings::{Missing, Settings};
use crate::layout::{Found, Snapshot, Written};
use crate::model::{Config, ConfigError, Problem};
use crate::plan::{Change, Inputs, Notes, Planner, Route, Routes};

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
    pub routes: Routes,
    pub service_problems: BTreeMap<Arc<str>, Vec<Problem>>,
    pub setting_problems: Vec<Problem>,
    /// One for each IP version.
    tables: Vec<Written>,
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
    /// Every Service that was planned, changed or not.
    planned: Vec<Change>,
    tables: Vec<Written>,
    setting_problems: Vec<Problem>,
}

impl Compiler {
    /// Starts from the tables that an earlier run left.
    pub fn new(settings: Arc<Settings>, found: Option<&Snapshot>) -> Self {
        let tables: Vec<_> = found
            .iter()
            .flat_map(|it| &it.tables)
            .map(Written::found)
            .collect();
        let committed = Committed {
            routes: found.map(|it| it.routes.clone()).unwrap_or_default(),
            setting_problems: settings.problems(&tables),
            tables,
            ..Committed::default()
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
        if (&new.node, &new.excluded) != (&old.node, &old.excluded) {
            self.planner.touch_all(self.committed.routes.keys());
        }
        if new != old {
            (self.settings, self.planner.desired.is_edited) = (settings, true);
        }
        Ok(())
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
        let (config, last) = (&settings.config, &self.committed);
        let lost = found
            .map(|found| last.lost_routes(config, found))
            .unwrap_or_default();
        if let Some(found) = found {
            self.planner
                .touch_all(found.routes.keys().chain(lost.keys()));
        }
        let (planned, mut notes) = self.planner.plan(&Inputs {
            config,
            no_hashing: settings.missing.hashing.as_deref(),
            current: found.map_or(&last.routes, |found| &found.routes),
            lost: &lost,
        });
        let changes = differing(&planned, found.is_some());

        let reconfigured = !(last.settings.as_ref()).is_some_and(|it| Arc::ptr_eq(it, &settings));
        let mut transaction = Transaction::new();
        let stage = |(index, (table, &version)): (usize, (&Written, &IpVersion))| {
            let Some(found) = found.map(|found| &found.tables[index]) else {
                return table.stage(
                    (config, reconfigured),
                    version,
                    &last.routes,
                    &changes,
                    &mut transaction,
                );
            };
            if let Found::Other(_) = found {
                transaction.delete_table(version.family(), &config.table_name);
            }
            let (next, whole) = table.whole(config, version, found, &planned);
            transaction.reconcile(found.ours().map(|it| &it.0), &whole);
            next
        };
        let mut tables: Vec<_> = last
            .tables
            .iter()
            .zip(&config.versions)
            .enumerate()
            .map(stage)
            .collect();
        Written::stage_departed(&mut tables, config, &changes, &mut transaction);

        let (is_full, setting_problems) = (found.is_some(), settings.problems(&tables));
        let new =
            (setting_problems.iter()).filter(|it| is_full || !last.setting_problems.contains(it));
        notes.problems.extend(new.cloned());
        let settings = reconfigured.then_some(settings);
        Ok(Staged {
            commit: Commit {
                transaction,
                changes,
                notes,
                is_full,
                settings,
            },
            compiler: self,
            planned,
            tables,
            setting_problems,
        })
    }
}

impl Committed {
    /// The routes of the IP versions whose table is gone.
    fn lost_routes(&self, config: &Config, found: &Snapshot) -> Routes {
        let tables = config.versions.iter().zip(&found.tables);
        let gone = Vec::from_iter(
            tables.filter_map(|(version, it)| it.ours().is_none().then_some(*version)),
        );
        let is_lost = |route: &&Route| gone.contains(&route.destination.version());
        let services = self
            .routes
            .iter()
            .filter(|(_, routes)| routes.iter().any(|it| is_lost(&it)));
        services
            .map(|(id, routes)| (id.clone(), routes.iter().filter(is_lost).cloned().collect()))
            .collect()
    }
}

/// The kernel does not record which route needs a hairpin, so routes that were `read` from it list
/// those of other routes too. Dropping such a one is no change, while some route still needs it.
fn differing(planned: &[Change], read: bool) -> Vec<Change> {
    let needed = LazyCell::new(|| {
        let routes = planned.iter().flat_map(Change::after);
        foldhash::HashSet::from_iter(routes.flat_map(Route::hairpin_addresses))
    });
    let differs = |it: &&Change| {
        it.before != it.after && !(read && it.only_drops_hairpins(|ip| needed.contains(&ip)))
    };
    planned.iter().filter(differs).cloned().collect()
}

impl Staged<'_> {
    /// Records that the kernel has the commit.
    pub fn apply(self) -> Commit {
        let Self {
            mut commit,
            compiler,
            planned,
            tables,
            setting_problems,
        } = self;
        let last = &mut compiler.committed;
        if let Some(settings) = &commit.settings {
            (compiler.settings, last.settings) = (settings.clone(), Some(settings.clone()));
        }
        if commit.is_full {
            last.tables = tables;
            last.routes.clear();
            last.routes.reserve(planned.len());
        } else {
            let versions = &compiler.settings.config.versions;
            for ((table, next), &version) in last.tables.iter_mut().zip(tables).zip(versions) {
                table.apply(version, &commit.changes, next);
            }
        }
        for Change { service, after, .. } in planned {
            last.service_problems.remove(&service);
            match after {
                Some(routes) => last.routes.insert(service, routes),
                None => last.routes.remove(&service),
            };
        }
        last.service_problems
            .extend(commit.notes.standing.drain(..));
        last.setting_problems = setting_problems;
        compiler.planner.finish(&last.routes);
        commit
    }
}
