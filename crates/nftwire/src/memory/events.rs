//! Monitors of the in-memory ruleset.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::connection::{Commit, Event, Generation, Monitor, Source};
use crate::error::Result;
use crate::netlink::{Message, Writer, messages};
use crate::wire::attr::{elements, message};
use crate::wire::{self, Batch};

/// More events than this overflow a monitor.
const CAPACITY: usize = 1 << 15;

#[derive(Default)]
pub(super) struct Listeners(Vec<Weak<Mutex<Inbox>>>);

impl Listeners {
    /// Adds a monitor. One for traces gets no events, because no packets pass through this ruleset.
    pub fn add(&mut self, traces: bool) -> io::Result<Monitor> {
        let (button, bell) = UnixDatagram::pair()?;
        bell.set_nonblocking(true)?;
        let inbox = Arc::new(Mutex::new(Inbox {
            events: VecDeque::new(),
            listening: true,
            ignored: None,
            button,
        }));
        self.0.retain(|inbox| inbox.strong_count() > 0);
        self.0.extend((!traces).then(|| Arc::downgrade(&inbox)));
        Ok(Monitor(Box::new(Listener { inbox, bell })))
    }

    /// The kernel's events have the same format as the requests that cause them, so decode the
    /// events from the batch.
    pub fn notify(&self, batch: &Batch, effective: &[bool], sender: u32, generation: Generation) {
        for inbox in self.0.iter().filter_map(Weak::upgrade) {
            let mut inbox = lock(&inbox);
            if !inbox.listening || inbox.ignored == Some(sender) {
                continue;
            }
            for request in messages(batch.bytes()) {
                if batch
                    .operation_of(request.sequence)
                    .is_some_and(|index| effective.get(index) == Some(&true))
                {
                    changes(
                        Message {
                            port: sender,
                            ..request
                        },
                        |event| inbox.push(event),
                    );
                }
            }
            inbox.push(Event::Commit(Commit {
                sender,
                generation,
                pid: std::process::id(),
                process: "".into(),
            }));
        }
    }
}

/// The kernel reports elements one by one.
fn changes(request: Message<'_>, mut report: impl FnMut(Event)) {
    let attributes = request.attributes(wire::HEADER_LEN);
    let has_list = matches!(
        request.kind,
        message::NEW_ELEMENTS | message::DELETE_ELEMENTS
    );
    let Some(list) = attributes.nested(elements::LIST).filter(|_| has_list) else {
        return Event::decode(request).into_iter().for_each(report);
    };
    let mut single = Writer::default();
    for (kind, entry) in list {
        single.clear();
        single.raw(&request.payload[..wire::HEADER_LEN]);
        attributes
            .filter(|(kind, _)| *kind != elements::LIST)
            .for_each(|(kind, value)| _ = single.put(kind, value));
        single.nest(elements::LIST, |list| _ = list.put(kind, entry));
        Event::decode(Message {
            payload: single.bytes(),
            ..request
        })
        .into_iter()
        .for_each(&mut report);
    }
}

struct Inbox {
    events: VecDeque<Event>,
    listening: bool,
    ignored: Option<u32>,
    /// Makes the monitor's descriptor readable: one datagram sent here stays unread for as long as
    /// events wait.
    button: UnixDatagram,
}

impl Inbox {
    fn push(&mut self, event: Event) {
        match self.events.back() {
            // It fails only if the listener is gone.
            None => _ = self.button.send(&[0]),
            Some(Event::Overflow) => return,
            Some(_) if self.events.len() == CAPACITY => {
                return self.events = [Event::Overflow].into();
            }
            Some(_) => {}
        }
        self.events.push_back(event);
    }
}

fn lock(inbox: &Mutex<Inbox>) -> MutexGuard<'_, Inbox> {
    inbox.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Listener {
    inbox: Arc<Mutex<Inbox>>,
    bell: UnixDatagram,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Source for Listener {
    fn try_next(&mut self) -> Result<Option<Event>> {
        let mut inbox = lock(&self.inbox);
        if inbox.events.len() == 1 {
            _ = self.bell.recv(&mut [0]);
        }
        Ok(inbox.events.pop_front())
    }

    fn listen(&mut self, listen: bool) -> Result<()> {
        lock(&self.inbox).listening = listen;
        Ok(())
    }

    fn ignore(&mut self, sender: u32) -> Result<()> {
        lock(&self.inbox).ignored = Some(sender);
        Ok(())
    }
}
