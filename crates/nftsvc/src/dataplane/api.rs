//! The calls of a dataplane.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::alarm::Alarm;
use super::guests::Guests;
use super::kernel::Kernel;
use super::look::Round;
use super::pace::{Pace, TICK};
use super::report::Report;
use crate::compiler::Compiler;
use crate::error::{Cause, Error};
use crate::flows::Flows;
use crate::layout::{Depth, lease};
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
pub struct Dataplane {
    pub(super) kernel: Kernel,
    pub(super) compiler: Compiler,
    pub(super) flows: Arc<Flows>,
    /// Whether the first commit may replace a table that we cannot read.
    pub(super) rebuild: bool,
    pub(super) guests: Guests,
    pub(super) round: Round,
    pub(super) pace: Pace,
    pub(super) clock: fn() -> Instant,
    /// `None` without self-repair.
    pub(super) alarm: Option<Alarm>,
    /// Whether the alarm was rung ahead of its tick.
    pub(super) has_rung: bool,
}

impl Dataplane {
    /// Adds a Service, or replaces the one with its id.
    pub fn upsert(&mut self, service: impl Into<Service>) {
        self.compiler.planner.desired.upsert(service.into());
    }

    /// Removes a Service, also one that is adopted or invalid. It need not exist.
    pub fn remove(&mut self, id: &str) {
        self.compiler.planner.desired.remove(id);
    }

    /// Replaces the endpoints of one port of a Service that this dataplane was given.
    ///
    /// # Errors
    ///
    /// [`UnknownPort`](crate::ErrorKind::UnknownPort) for any other port, also that of an adopted Service,
    /// and for a number that two ports have.
    pub fn set_endpoints(
        &mut self,
        id: &str,
        protocol: Protocol,
        port: u16,
        endpoints: impl IntoIterator<Item = Endpoint>,
    ) -> Result<(), Error> {
        let (desired, endpoints) = (
            &mut self.compiler.planner.desired,
            Vec::from_iter(endpoints),
        );
        (desired.set_endpoints((id, protocol, port), endpoints))
            .ok_or_else(|| Cause::UnknownPort(id.into(), protocol, port).into())
    }

    /// Adds one endpoint to a port, or replaces the one with its address.
    ///
    /// With its commit, that costs the same for any number of endpoints while the port has a ready one,
    /// and the Service is plain: no affinity, hash, weights, hints, range, Local policy or problem, and
    /// no address twice. So does an endpoint that is not ready, on a TCP port without counters.
    /// Otherwise, and for the first edit of a port, it costs what
    /// [`set_endpoints`](Self::set_endpoints) does.
    ///
    /// # Errors
    ///
    /// Those of [`set_endpoints`](Self::set_endpoints).
    pub fn upsert_endpoint(
        &mut self,
        id: &str,
        protocol: Protocol,
        port: u16,
        endpoint: Endpoint,
    ) -> Result<(), Error> {
        let desired = &mut self.compiler.planner.desired;
        (desired.edit((id, protocol, port), endpoint.target, Some(endpoint)))
            .ok_or_else(|| Cause::UnknownPort(id.into(), protocol, port).into())
    }

    /// Removes one endpoint, which need not exist, at the cost of [`upsert_endpoint`](Self::upsert_endpoint).
    ///
    /// # Errors
    ///
    /// Those of [`set_endpoints`](Self::set_endpoints).
    pub fn remove_endpoint(
        &mut self,
        id: &str,
        protocol: Protocol,
        port: u16,
        address: impl Into<SocketAddr>,
    ) -> Result<(), Error> {
        let desired = &mut self.compiler.planner.desired;
        (desired.edit((id, protocol, port), address.into().into(), None))
            .ok_or_else(|| Cause::UnknownPort(id.into(), protocol, port).into())
    }

    /// Makes these the only Services. Those that did not change are not compiled again, and only
    /// differences are written, so an embedder may call it with every snapshot.
    ///
    /// It also makes this dataplane the owner of the whole table: a Service that anybody else puts
    /// there later is removed by the next commit or repair. Writers that share a table use
    /// [`upsert`](Self::upsert) and [`remove`](Self::remove) alone.
    pub fn replace_all(&mut self, services: impl IntoIterator<Item = impl Into<Service>>) {
        let services = services.into_iter().map(Into::into);
        self.compiler.planner.desired.replace_all(services);
    }

    /// Changes any setting but the table name and the IP versions. A change to the
    /// [`Node`](crate::Node) or to what is [left alone](Config::leave_alone) compiles every Service again.
    ///
    /// # Errors
    ///
    /// If the [settings](Config::validate) cannot work, or change one of those two. The old ones stay.
    pub fn set_config(&mut self, config: Config) -> Result<(), Error> {
        let recounts = config.count_connections != self.config().count_connections;
        self.compiler.set_config(config)?;
        if recounts {
            // Every route gains or loses elements, which takes a full commit.
            self.kernel.distrust(Depth::Quick);
        }
        Ok(())
    }

    /// Sends what is pending in one atomic transaction, and repairs what others have changed, as far
    /// as that has been [found](Self::repair).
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
        let result = self.converge(&mut withdraw);
        self.end_call(result)
    }

    /// Has the kernel check what [`commit`](Self::commit) would send. Nothing changes, and
    /// everything stays pending.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn check(&mut self) -> Result<Report, Error> {
        self.look()?;
        let result = self.retry(None);
        self.ring_if_repair_is_due();
        result
    }

    /// Becomes readable four times a second, and when a call has left a repair due; then call
    /// [`repair`](Self::repair) or [`commit`](Self::commit), also if the last one failed. `None` with
    /// [self-repair](crate::Options::self_repair) off.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.alarm.as_ref().map(Alarm::as_fd)
    }

    /// Commits if it finds that somebody changed our tables, or if the last commit failed, and
    /// otherwise returns `None`. It never writes before the first commit.
    ///
    /// While nobody else commits in the namespace, that takes one request. After a commit to any
    /// table, it compares the shared rules and the numbers of chains, sets and elements. The
    /// Services follow over this call and later ones: 8,000 elements at once, then 4,000 a second.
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
        withdraw: impl FnMut(&[Change]),
    ) -> Result<Option<Report>, Error> {
        match self.look() {
            Ok(()) if self.is_repair_due() => self.commit_with(withdraw).map(Some),
            looked => self.end_call(looked.map(|()| None).map_err(Error::from)),
        }
    }

    /// Renews the [lease](Config::lease) at once, as the first commit does, and says whether it is held.
    /// Call it several times within the lease's timeout. What is pending stays so.
    ///
    /// Before the first commit it only prolongs a lease that is still held, since another proxy may
    /// have taken over from adopted tables whose lease has lapsed.
    ///
    /// # Errors
    ///
    /// If the kernel refuses.
    pub fn renew_lease(&mut self) -> Result<bool, Error> {
        let mut transaction = nftwire::Transaction::new();
        let committed = self.compiler.committed.settings.as_ref();
        let config = committed.map_or(self.config(), |settings| &settings.config);
        lease::renew(config, committed.is_some(), &mut transaction);
        match self.kernel.send_aside(&transaction) {
            Err(error) if error.kind() == nftwire::ErrorKind::NotFound => Ok(false),
            sent => sent.map(|()| !transaction.is_empty()).map_err(Error::from),
        }
    }

    /// Reads every element back and commits, which repairs at once whatever differs. The kernel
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
        self.kernel.distrust(Depth::Audit);
        self.commit_with(withdraw)
    }

    /// The routes as of the last commit, or as [`open`](Self::open) found them, in no set order.
    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.compiler.committed.routes.values().flat_map(|it| &**it)
    }

    /// Every problem that stands, whichever commit reported it. Right after [`open`](Self::open), it
    /// tells of [tables that have lost rules](crate::ProblemKind::DamagedTable).
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.compiler.problems()
    }

    /// What a change of these Services should hear of the commit that `report` tells of: the problems
    /// that stand for them, the table's, and the conflicts of those that lost a frontend to them.
    pub fn problems_of(&self, ids: &[impl AsRef<str>], report: &Report) -> Vec<Problem> {
        let ids = IndexSet::<_>::from_iter(ids.iter().map(|id| Service::short_id(id.as_ref())));
        let standing = ids
            .iter()
            .filter_map(|id| self.compiler.planner.problems.get(&**id));
        let of_table = report.problems().iter().filter(|it| it.service().is_none());
        let all = standing.flatten().chain(of_table);
        all.chain(report.conflicts_lost_to(&ids)).cloned().collect()
    }

    /// The settings. After the first commit, their IP versions are those that the kernel has.
    pub fn config(&self) -> &Config {
        &self.compiler.settings.config
    }

    /// The look with which [`repair`](Self::repair) begins. If that fails, a repair will say why.
    pub(crate) fn needs_repair(&mut self) -> bool {
        let looked = self.look();
        self.end_call(looked.map_err(Error::from)).is_err() || self.is_repair_due()
    }

    /// Ends the calls that write. After an error the descriptor is quiet until the next tick, or a
    /// loop that polls it would spin for as long as the kernel refuses.
    fn end_call<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        let now = (self.clock)();
        if std::mem::take(&mut self.has_rung) || self.pace.is_tick_due(now) {
            self.pace.ticked(now);
            self.alarm.iter().for_each(|alarm| alarm.ring_in(TICK));
        }
        if result.is_ok() {
            self.ring_if_repair_is_due();
        }
        result
    }

    fn ring_if_repair_is_due(&mut self) {
        if let Some(alarm) = self.alarm.as_ref().filter(|_| self.is_repair_due()) {
            alarm.ring_in(Duration::ZERO);
            self.has_rung = true;
        }
    }
}
