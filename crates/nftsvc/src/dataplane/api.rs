//! The calls of a dataplane.

use std::os::fd::BorrowedFd;

use super::alarm::Alarm;
use super::commit::Engine;
use super::report::Report;
use crate::error::{Cause, Error};
use crate::layout::{self, Depth};
use crate::model::{Config, Endpoint, Problem, Protocol, Service};
use crate::plan::{Change, Route};

/// The Services of one network namespace, and the tables that serve them.
///
/// [`upsert`](Self::upsert), [`remove`](Self::remove), [`set_endpoints`](Self::set_endpoints),
/// [`replace_all`](Self::replace_all) and [`set_config`](Self::set_config) only make changes pending.
/// [`commit`](Self::commit) sends all of them in one atomic transaction. The rules outlive the
/// dataplane and the process.
///
/// # Blocking
///
/// [`open`](Self::open), [`commit`](Self::commit), [`check`](Self::check),
/// [`repair`](Self::repair) and [`audit`](Self::audit) block on the kernel: for tens of
/// microseconds when little changed, and for seconds when 100,000 Services are written or read.
/// Under an async runtime, give the dataplane a thread. No other call does I/O.
#[derive(Debug)]
pub struct Dataplane(pub(super) Engine);

impl Dataplane {
    /// Adds a Service, or replaces the one with its id.
    pub fn upsert(&mut self, service: impl Into<Service>) {
        self.0.compiler.planner.desired.upsert(service.into());
    }

    /// Removes a Service, also one that is adopted or invalid. It need not exist.
    pub fn remove(&mut self, id: &str) {
        self.0.compiler.planner.desired.remove(id);
    }

    /// Replaces the endpoints of one port of a Service that this dataplane was given.
    ///
    /// # Errors
    ///
    /// [`UnknownPort`](crate::ErrorKind::UnknownPort) for any other port, also that of an adopted Service.
    pub fn set_endpoints(
        &mut self,
        id: &str,
        protocol: Protocol,
        port: u16,
        endpoints: impl IntoIterator<Item = Endpoint>,
    ) -> Result<(), Error> {
        let endpoints = endpoints.into_iter().collect();
        let found =
            (self.0.compiler.planner.desired).set_endpoints(id, (protocol, port), endpoints);
        found.ok_or_else(|| Cause::UnknownPort(id.into(), protocol, port).into())
    }

    /// Makes these the only Services. Those that did not change are not compiled again, and only
    /// differences are written, so an embedder may call it with every snapshot.
    ///
    /// It also makes this dataplane the owner of the whole table: a Service that anybody else puts
    /// there later is removed by the next commit or repair. Writers that share a table use
    /// [`upsert`](Self::upsert) and [`remove`](Self::remove) alone.
    pub fn replace_all(&mut self, services: impl IntoIterator<Item = impl Into<Service>>) {
        self.0
            .compiler
            .planner
            .desired
            .replace_all(services.into_iter().map(Into::into));
    }

    /// Changes any setting but the table name and the IP versions. A change to the
    /// [`Node`](crate::Node) or to what is [left alone](Config::leave_alone) compiles every Service again.
    ///
    /// # Errors
    ///
    /// If the [settings](Config::validate) cannot work, or change one of those two. The old ones stay.
    pub fn set_config(&mut self, config: Config) -> Result<(), Error> {
        let recounts = config.count_connections != self.config().count_connections;
        self.0.compiler.set_config(config)?;
        if recounts {
            // Every route gains or loses elements, which takes a full commit.
            self.0.kernel.distrust(Depth::Quick);
        }
        Ok(())
    }

    /// Sends what is pending in one atomic transaction, and repairs what others have changed.
    ///
    /// # Errors
    ///
    /// If the kernel refuses, a competing writer wins every try, or a newer release has taken the table.
    /// Everything is then still pending, and the kernel is unchanged or, if only its answer
    /// was lost, wholly changed. The next commit then reads the tables again.
    pub fn commit(&mut self) -> Result<Report, Error> {
        self.commit_with(|_| ())
    }

    /// Like [`commit`](Self::commit), for a second datapath that must let go of a route before the
    /// kernel does: `withdraw` is told of the changes just before they are sent, and again before
    /// each retry. Afterwards, publish [`Report::changes`].
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn commit_with(&mut self, mut withdraw: impl FnMut(&[Change])) -> Result<Report, Error> {
        self.call(|engine| engine.commit(&mut withdraw))
    }

    /// Has the kernel check what [`commit`](Self::commit) would send. Nothing changes, and
    /// everything stays pending.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn check(&mut self) -> Result<Report, Error> {
        let result = self.0.check();
        self.0.kernel.end_call(self.0.is_repair_due());
        result
    }

    /// Becomes readable when anybody else changes the namespace's ruleset, and when a call that
    /// succeeded has left a repair due; then call [`repair`](Self::repair). After a commit or a repair
    /// that failed, the caller decides when to try again. `None` with [self-repair](crate::Options::self_repair) off.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.kernel.alarm.as_ref().map(Alarm::descriptor)
    }

    /// Commits if somebody changed our tables or the last commit failed, and otherwise returns
    /// `None` at once. It never writes before the first commit.
    ///
    /// An adopted Service comes back if its table is deleted. Any smaller edit to one, its source
    /// ranges included, cannot be told from its owner's change, and stands.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn repair(&mut self) -> Result<Option<Report>, Error> {
        self.repair_with(|_| ())
    }

    /// Like [`repair`](Self::repair), with the hook of [`commit_with`](Self::commit_with).
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn repair_with(
        &mut self,
        mut withdraw: impl FnMut(&[Change]),
    ) -> Result<Option<Report>, Error> {
        self.call(|engine| {
            engine.kernel.catch_up()?;
            (engine.is_repair_due().then(|| engine.commit(&mut withdraw))).transpose()
        })
    }

    /// Reads every element back and commits, which repairs even what no event told of. The kernel
    /// lists large maps in quadratic time: expect seconds at 100,000 Services.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn audit(&mut self) -> Result<Report, Error> {
        self.audit_with(|_| ())
    }

    /// Like [`audit`](Self::audit), with the hook of [`commit_with`](Self::commit_with).
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn audit_with(&mut self, withdraw: impl FnMut(&[Change])) -> Result<Report, Error> {
        self.0.kernel.distrust(Depth::Audit);
        self.commit_with(withdraw)
    }

    /// The routes as of the last commit, or as [`open`](Self::open) found them, in no set order.
    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.0
            .compiler
            .committed
            .routes
            .values()
            .flat_map(|it| &**it)
    }

    /// Every problem that stands, whichever commit reported it. Right after [`open`](Self::open), it
    /// tells of [tables that have lost rules](crate::ProblemKind::DamagedTable).
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let last = &self.0.compiler.committed;
        let found = self.0.kernel.snapshot().filter(|_| last.settings.is_none());
        let tables = found.into_iter().flat_map(|it| &it.tables);
        let damage = tables.filter_map(|found| layout::damage(&found.ours()?.0));
        let standing = last.service_problems.values().flatten();
        standing
            .chain(&last.setting_problems)
            .cloned()
            .chain(damage)
    }

    /// The settings. After the first commit, their IP versions are those that the kernel has.
    pub fn config(&self) -> &Config {
        &self.0.compiler.settings.config
    }

    /// Wraps the calls that write. After an error the descriptor is left quiet, or a loop that
    /// polls it would spin for as long as the kernel refuses.
    fn call<T>(&mut self, call: impl FnOnce(&mut Engine) -> Result<T, Error>) -> Result<T, Error> {
        let result = call(&mut self.0);
        self.0
            .kernel
            .end_call(result.is_ok() && self.0.is_repair_due());
        result
    }
}
