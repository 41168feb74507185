//! The way to a driver from other threads.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::answer::{Answer, Failure, Reply};
use super::health::{Health, LocalEndpoints};
use crate::{Dataplane, IpVersion, Problem, Report, Service};

/// Sends changes to a [`Driver`](super::Driver). No call waits for the driver: each returns an
/// [`Answer`] at once.
///
/// Calls are carried out in the order in which they were made, on any clone. Those that arrive during a
/// commit share the next one. The queue has no limit, so a sender that can outrun the kernel should
/// wait for an answer now and then.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    bell: OwnedFd,
    inbox: Mutex<Inbox>,
    local_endpoints: Mutex<LocalEndpoints>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub messages: Vec<Message>,
    /// When the first change among them came.
    pub since: Option<Instant>,
    pub is_closed: bool,
    pub health: Health,
}

pub(super) type Waiter = Box<dyn FnOnce(Result<(&Report, &Dataplane), &Failure>) + Send>;

pub(super) enum Message {
    Change(Box<dyn FnOnce(&mut Dataplane) -> Waiter + Send>),
    Inspect(Box<dyn FnOnce(&Dataplane) + Send>),
    Stop(Reply<()>),
}

impl Handle {
    /// Adds or replaces a Service. The answer comes when the kernel has it, and lists
    /// [its problems](Dataplane::problems_of).
    pub fn upsert(&self, service: impl Into<Service>) -> Answer<Vec<Problem>> {
        let service = service.into();
        let id = service.id.clone();
        self.change(
            |dataplane| dataplane.upsert(service),
            move |(), report, dataplane| dataplane.problems_of(&[id], report),
        )
    }

    /// Removes a Service, which need not exist.
    pub fn remove(&self, id: impl Into<String>) -> Answer<()> {
        let id = id.into();
        self.change(move |dataplane| dataplane.remove(&id), |(), _, _| ())
    }

    /// Makes these the only Services, as [`Dataplane::replace_all`] does. The answer lists all problems.
    pub fn replace_all(
        &self,
        services: impl IntoIterator<Item = impl Into<Service>>,
    ) -> Answer<Vec<Problem>> {
        let services: Vec<Service> = services.into_iter().map(Into::into).collect();
        self.change(
            |dataplane| dataplane.replace_all(services),
            |(), _, dataplane| dataplane.problems().collect(),
        )
    }

    /// Makes any changes, in one transaction. Both functions run on the driver's thread.
    ///
    /// `edit` makes them pending, and must leave the commit to the driver. Once the kernel has them,
    /// `answer` gets what `edit` returned, and the report, which may cover other callers' changes too.
    pub fn change<E: Send + 'static, T: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Dataplane) -> E + Send + 'static,
        answer: impl FnOnce(E, &Report, &Dataplane) -> T + Send + 'static,
    ) -> Answer<T> {
        let (reply, result) = Answer::new();
        self.send(Message::Change(Box::new(|dataplane| {
            let edited = edit(dataplane);
            Box::new(|outcome| {
                let outcome = outcome.map(|(report, dataplane)| answer(edited, report, dataplane));
                _ = reply.send(outcome.map_err(Failure::clone));
            })
        })));
        result
    }

    /// Looks at the dataplane on the driver's thread, between two commits.
    pub fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Dataplane) -> T + Send + 'static,
    ) -> Answer<T> {
        let (reply, result) = Answer::new();
        let look = |dataplane: &_| _ = reply.send(Ok(look(dataplane)));
        self.send(Message::Inspect(Box::new(look)));
        result
    }

    /// Ends the driver: it tries once to commit what is pending, waits for the flow clean-up, and then
    /// answers. The rules stay. Later calls fail. Dropping every handle does not end it.
    pub fn stop(&self) -> Answer<()> {
        let (reply, result) = Answer::new();
        self.send(Message::Stop(reply));
        result
    }

    /// Whether the driver keeps up. It answers during a commit too.
    pub fn health(&self) -> Health {
        let Inbox { since, health, .. } = &*self.inbox();
        Health {
            waiting_since: health.waiting_since.or(*since),
            ..*health
        }
    }

    /// For a load balancer's health check: the [count of local endpoints](Report::local_endpoints) as
    /// of the last commit. `None` unless the Service is served with an external Local policy.
    pub fn local_endpoints(&self, id: &str, version: IpVersion) -> Option<usize> {
        self.counts().get(id, version)
    }

    pub(super) fn new(bell: OwnedFd) -> Self {
        Self(Arc::new(Shared {
            bell,
            inbox: Mutex::default(),
            local_endpoints: Mutex::default(),
        }))
    }

    pub(super) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn counts(&self) -> MutexGuard<'_, LocalEndpoints> {
        (self.0.local_endpoints.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the driver's descriptor readable.
    pub(super) fn ring(&self) {
        // It fails only after 2^64 rings.
        _ = rustix::io::write(&self.0.bell, &1u64.to_ne_bytes());
    }

    fn send(&self, message: Message) {
        let mut inbox = self.inbox();
        if inbox.is_closed {
            return;
        }
        match message {
            Message::Change(_) => _ = inbox.since.get_or_insert_with(Instant::now),
            Message::Inspect(_) => {}
            Message::Stop(_) => inbox.is_closed = true,
        }
        inbox.messages.push(message);
        let is_first = inbox.messages.len() == 1;
        drop(inbox);
        if is_first {
            self.ring();
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.health()).finish()
    }
}
