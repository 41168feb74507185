//! The driver, and one turn of its loop.

use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, mem, thread};

use super::answer::Failure;
use super::cleaner::Cleaner;
use super::handle::{Handle, Message, Waiter};
use super::pace::Pace;
use super::schedule::Schedule;
use super::wakers::{Source, Wakers};
use super::{Datapath, with_causes};
use crate::{Cleaned, Dataplane, Error, ErrorKind, Report};

/// The embedder's part in each commit. It runs on the driver's thread, and `()` does nothing.
pub trait Hooks {
    /// Makes changes pending, just before a commit that is no mere repair. With
    /// [`Driver::ask_for_commit`], a Service that changes many times between two commits is built once.
    fn stage(&mut self, _dataplane: &mut Dataplane) {}

    /// The kernel has a commit, which took so long. Handles get their answers afterwards.
    fn committed(&mut self, _report: &Report, _dataplane: &Dataplane, _took: Duration) {}

    /// A commit has failed, and will be tried again.
    fn failed(&mut self, _error: &Error) {}
}

impl Hooks for () {}

/// Keeps a [`Dataplane`] at work. See the [module](super).
///
/// It writes nothing, but for the lease, until the first change. Give it a thread with
/// [`spawn`](Self::spawn) or [`run`](Self::run), or call [`turn`](Self::turn) from a loop of your own.
/// When there first are stale flows, it starts one more thread for them.
pub struct Driver {
    dataplane: Dataplane,
    datapaths: Vec<Box<dyn Datapath + Send>>,
    handle: Handle,
    waiters: Vec<Waiter>,
    schedule: Schedule,
    wakers: Wakers,
    /// Whether the descriptors of the dataplane and the datapaths can all wake us.
    is_armed: bool,
    has_stopped: bool,
    cleaner: Cleaner,
}

impl Driver {
    /// A driver that commits each change at once.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn new(dataplane: Dataplane) -> io::Result<Self> {
        let (wakers, bell) = Wakers::new()?;
        let handle = Handle::new(bell);
        handle.ring();
        Ok(Self {
            dataplane,
            datapaths: Vec::new(),
            handle,
            waiters: Vec::new(),
            schedule: Schedule::new(Instant::now()),
            wakers,
            is_armed: false,
            has_stopped: false,
            cleaner: Cleaner::default(),
        })
    }

    /// Adds a second datapath.
    #[must_use]
    pub fn datapath(mut self, datapath: impl Datapath + Send + 'static) -> Self {
        self.datapaths.push(Box::new(datapath));
        self.is_armed = false;
        self
    }

    /// Lets eight commits through at once, and then spaces them out: by 10 ms or more, so that they take
    /// a quarter of the time, but never by more than `longest_wait`. It saves processor time under a
    /// stream of changes, and slows a caller who waits for each answer.
    #[must_use]
    pub fn pace(mut self, longest_wait: Duration) -> Self {
        self.schedule.pace = Pace::new(longest_wait, Instant::now());
        self
    }

    /// Sets how often it commits without a change, which takes up a flow clean-up that failed: every 30
    /// seconds by default. The pauses between retries double from 50 ms up to this, or to 10 seconds.
    #[must_use]
    pub fn period(mut self, period: Duration) -> Self {
        self.schedule.set_period(period, Instant::now());
        self
    }

    /// Tells `observer`, on the clean-up's thread, what each one deleted and how long it took.
    #[must_use]
    pub fn on_cleaned(
        mut self,
        observer: impl Fn(&Cleaned, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.cleaner.observer = Some(Arc::new(observer));
        self
    }

    /// A handle, which can be cloned and sent to other threads.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// The dataplane.
    pub fn dataplane(&self) -> &Dataplane {
        &self.dataplane
    }

    /// [Runs](Self::run) on a new thread, without hooks.
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn spawn(self) -> io::Result<Handle> {
        let handle = self.handle();
        let thread = thread::Builder::new().name("nftsvc".into());
        thread.spawn(move || {
            (self.run(&mut ())).inspect_err(|it| tracing::error!("giving up: {}", with_causes(it)))
        })?;
        Ok(handle)
    }

    /// Blocks until a handle [stops](Handle::stop) it.
    ///
    /// # Errors
    ///
    /// Those of [`turn`](Self::turn).
    pub fn run(mut self, hooks: &mut impl Hooks) -> Result<(), Failure> {
        while self.take_turn(hooks, true)?.is_continue() {}
        Ok(())
    }

    /// For a loop of your own: it becomes readable when a [`turn`](Self::turn) is due, timers included.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wakers.descriptor()
    }

    /// Says that [`Hooks::stage`] has changes. Call [`turn`](Self::turn) next.
    pub fn ask_for_commit(&mut self) {
        self.schedule.is_pending = true;
        (self.handle.inbox().health.waiting_since).get_or_insert_with(Instant::now);
    }

    /// Does what is due, which is one commit at most, and breaks once the driver has stopped.
    ///
    /// # Errors
    ///
    /// If the first commit can never succeed, as without privileges, or the last one before a stop
    /// fails. The driver has then stopped. Every other failure is tried again.
    pub fn turn(&mut self, hooks: &mut impl Hooks) -> Result<ControlFlow<()>, Failure> {
        self.take_turn(hooks, false)
    }

    fn take_turn(
        &mut self,
        hooks: &mut dyn Hooks,
        blocks: bool,
    ) -> Result<ControlFlow<()>, Failure> {
        if self.has_stopped {
            return Ok(ControlFlow::Break(()));
        }
        let [_, ruleset, datapath] = self.wakers.take(blocks);
        // Only a look, so that a tick does not bring a paced commit forward.
        if ruleset && self.dataplane.needs_repair() {
            self.schedule.is_suspect = true;
            (self.handle.inbox().health.waiting_since).get_or_insert_with(Instant::now);
        }
        if let Some(reply) = self.read_inbox() {
            self.has_stopped = true;
            let written = self.schedule.is_pending.then(|| self.write(hooks));
            self.cleaner.finish();
            let written = written.unwrap_or(Ok(()));
            _ = reply.send(written.clone());
            return written.map(ControlFlow::Break);
        }
        let now = Instant::now();
        if ruleset || datapath || self.datapaths.next_upkeep().is_some_and(|due| due <= now) {
            let wants_commit = self.datapaths.upkeep(&self.dataplane);
            self.schedule.is_pending |= wants_commit && self.dataplane.has_committed();
            self.is_armed = false;
        }
        if self.schedule.take_renewal(self.lease(), now)
            && let Err(error) = self.dataplane.renew_lease_beside(&mut self.datapaths)
        {
            tracing::error!("cannot renew the lease: {}", with_causes(&error));
        }
        if self.schedule.take_write(now) {
            self.write(hooks)?;
        }
        self.arm();
        Ok(ControlFlow::Continue(()))
    }

    /// Returns whom to tell, if we are to stop.
    fn read_inbox(&mut self) -> Option<super::answer::Reply<()>> {
        let messages = {
            let mut inbox = self.handle.inbox();
            inbox.health.waiting_since = inbox.health.waiting_since.or(inbox.since.take());
            mem::take(&mut inbox.messages)
        };
        for message in messages {
            match message {
                Message::Change(edit) => {
                    self.waiters.push(edit(&mut self.dataplane));
                    self.schedule.is_pending = true;
                }
                Message::Inspect(look) => look(&self.dataplane),
                Message::Stop(reply) => return Some(reply),
            }
        }
        None
    }

    /// The only place that writes our tables.
    fn write(&mut self, hooks: &mut dyn Hooks) -> Result<(), Failure> {
        let start = Instant::now();
        let written = if self.schedule.is_pending {
            hooks.stage(&mut self.dataplane);
            self.dataplane.commit_beside(&mut self.datapaths).map(Some)
        } else {
            // It includes the datapaths' upkeep, which may change their descriptors.
            self.is_armed = false;
            self.dataplane.repair_beside(&mut self.datapaths)
        };
        match written {
            Ok(Some(report)) => self.finish(report, start, hooks),
            Ok(None) => {
                self.schedule.is_suspect = false;
                self.handle.inbox().health.waiting_since = None;
            }
            Err(error) => return self.fail(error, hooks),
        }
        Ok(())
    }

    fn finish(&mut self, report: Report, start: Instant, hooks: &mut dyn Hooks) {
        let end = Instant::now();
        self.schedule.committed(start, end, report.was_full());
        self.handle.counts().follow(&report, &self.dataplane);
        {
            let health = &mut self.handle.inbox().health;
            (health.waiting_since, health.last_commit) = (None, Some(SystemTime::now()));
            health.commits += 1;
            health.repairs += u64::from(report.repaired());
        }
        hooks.committed(&report, &self.dataplane, end - start);
        (self.waiters.drain(..)).for_each(|waiter| waiter(Ok((&report, &self.dataplane))));
        if report.repaired() {
            tracing::warn!("repaired our tables, which somebody else had changed");
        }
        self.cleaner.take(report.into_flow_cleanup());
    }

    fn fail(&mut self, error: Error, hooks: &mut dyn Hooks) -> Result<(), Failure> {
        let may_pass = matches!(error.kind(), ErrorKind::Kernel | ErrorKind::CompetingWriter);
        self.has_stopped |= !may_pass && !self.dataplane.has_committed();
        self.handle.inbox().health.failures += 1;
        if self.has_stopped {
            self.close();
        } else {
            tracing::error!("cannot commit, and will try again: {}", with_causes(&error));
            self.ask_for_commit();
            self.schedule.failed(Instant::now());
            hooks.failed(&error);
        }
        let failure = Failure {
            error: Some(Arc::new(error)),
            is_pending: !self.has_stopped,
        };
        (self.waiters.drain(..)).for_each(|waiter| waiter(Err(&failure)));
        if self.has_stopped {
            Err(failure)
        } else {
            Ok(())
        }
    }

    fn arm(&mut self) {
        if !self.is_armed {
            let ruleset = self.dataplane.descriptor();
            if let Some(descriptor) = ruleset.filter(|_| !self.schedule.is_suspect) {
                self.wakers.arm(descriptor, Source::Ruleset);
            }
            for descriptor in self.datapaths.descriptors() {
                self.wakers.arm(descriptor, Source::Datapath);
            }
            self.is_armed = !self.schedule.is_suspect;
        }
        let next = self.schedule.next(self.lease(), Instant::now());
        if let Some(deadline) = next.into_iter().chain(self.datapaths.next_upkeep()).min() {
            self.wakers.wake_at(deadline);
        }
    }

    fn lease(&self) -> Option<Duration> {
        self.dataplane.config().get_lease()
    }

    /// Fails the calls that wait in the inbox, and all later ones.
    fn close(&self) {
        let mut inbox = self.handle.inbox();
        (inbox.is_closed, inbox.health.has_stopped) = (true, true);
        let unread = mem::take(&mut inbox.messages);
        // What they hold may call a handle when it is dropped.
        drop(inbox);
        drop(unread);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Driver").field("schedule", &self.schedule)).finish_non_exhaustive()
    }
}
