//! Listening for changes to the ruleset, and for packet traces.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use super::{Connection, Generation, Trace};
use crate::error::{Error, Result};
use crate::model::{AnySet, Chain, Element, Family, NameMap, Object, Origin, Rule, Table};
use crate::netlink::{Attributes, Message, Socket, messages};
use crate::wire::attr::{chain, elements, generation, message as m, rule, table};
use crate::wire::{self, Surroundings, decode, element::Codec};

const CHANGES_GROUP: u32 = 7;
const TRACES_GROUP: u32 = 9;
/// The kernel uses this memory only while events wait.
const BUFFER_LEN: usize = 4 << 20;

/// Where a [`Monitor`] gets its events.
pub(crate) trait Source: AsFd + Send + Sync {
    fn try_next(&mut self) -> Result<Option<Event>>;
    fn listen(&mut self, listen: bool) -> Result<()>;
    fn ignore(&mut self, sender: u32) -> Result<()>;
}

/// A stream of [`Event`]s that never blocks.
///
/// Wait until its descriptor is readable, with `poll` or an async runtime, and then call
/// [`try_next`](Self::try_next) until that returns `None`.
pub struct Monitor(pub(crate) Box<dyn Source>);

impl Monitor {
    pub(super) fn listen(socket: Socket, traces: bool) -> Result<Self> {
        socket
            .grow_receive_buffer(BUFFER_LEN)
            .map_err(|error| Error::os("size the monitor's buffer", error))?;
        let group = if traces { TRACES_GROUP } else { CHANGES_GROUP };
        let mut monitor = Self(Box::new(Listener {
            socket,
            group,
            events: VecDeque::new(),
        }));
        monitor.resume().map(|()| monitor)
    }

    /// The next event, if one is waiting.
    ///
    /// # Errors
    ///
    /// If the socket fails. Lost events are no error, but an [`Event::Overflow`].
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        self.0.try_next()
    }

    /// Stops listening, which spares a large commit the cost of its events. Events that are
    /// waiting stay; those until [`resume`](Self::resume) are missed without notice.
    ///
    /// # Errors
    ///
    /// If the kernel refuses to change what the socket listens to.
    pub fn pause(&mut self) -> Result<()> {
        self.0.listen(false)
    }

    /// Listens again.
    ///
    /// # Errors
    ///
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the process has given up
    /// `CAP_NET_ADMIN` meanwhile.
    pub fn resume(&mut self) -> Result<()> {
        self.0.listen(true)
    }

    /// From now on, leaves out the commits of this connection, in place of any named before. Their
    /// events then neither wake the listener nor fill its buffer.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the socket filter that drops those events.
    pub fn ignore(&mut self, connection: &Connection) -> Result<()> {
        self.0.ignore(connection.port_id())
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Monitor {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.as_fd()).finish()
    }
}

struct Listener {
    socket: Socket,
    group: u32,
    events: VecDeque<Event>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Source for Listener {
    fn try_next(&mut self) -> Result<Option<Event>> {
        while self.events.is_empty() {
            match self.socket.receive() {
                Ok(Some(datagram)) => self
                    .events
                    .extend(messages(datagram).filter_map(Event::decode)),
                Ok(None) => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    // The kernel goes on dropping events, without a word, until the queue is empty.
                    self.socket.drain();
                    return Ok(Some(Event::Overflow));
                }
                Err(error) => return Err(Error::os("receive events", error)),
            }
        }
        Ok(self.events.pop_front())
    }

    fn listen(&mut self, listen: bool) -> Result<()> {
        self.socket
            .set_membership(self.group, listen)
            .map_err(|error| Error::os("listen for nftables events", error))
    }

    fn ignore(&mut self, sender: u32) -> Result<()> {
        self.socket
            .discard_from(sender)
            .map_err(|error| Error::os("filter nftables events", error))
    }
}

/// Something that happened in the kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// An object was added or deleted. The changes of a transaction are followed by its commit.
    Change(Change),
    /// A transaction has ended.
    Commit(Commit),
    /// A traced packet took a step.
    Trace(Trace),
    /// Events came faster than they were read, and some are lost. Read the ruleset again: all
    /// that happens after this is reported.
    Overflow,
}

impl Event {
    /// The [`port_id`](crate::Connection::port_id) of the socket that caused it, or 0 if none did.
    pub fn sender(&self) -> u32 {
        match self {
            Self::Change(change) => change.sender,
            Self::Commit(commit) => commit.sender,
            Self::Trace(_) | Self::Overflow => 0,
        }
    }

    pub(crate) fn decode(message: Message<'_>) -> Option<Self> {
        let (attributes, sender) = (message.attributes(wire::HEADER_LEN), message.port);
        if message.kind == m::NEW_GENERATION {
            return Some(Self::Commit(Commit {
                sender,
                generation: Generation(attributes.u32(generation::ID)?),
                pid: attributes.u32(generation::PID).unwrap_or(0),
                process: decode::name(attributes, generation::PROCESS).unwrap_or_default(),
            }));
        }
        let family = Family::from_number(*message.payload.first()?)?;
        let (subject, added) = match message.kind {
            m::TRACE => {
                return Some(Self::Trace(Trace {
                    family,
                    attributes: attributes.0.into(),
                }));
            }
            m::NEW_TABLE | m::DELETE_TABLE | m::DESTROY_TABLE => (Subject::Table, m::NEW_TABLE),
            m::NEW_CHAIN | m::DELETE_CHAIN | m::DESTROY_CHAIN => (Subject::Chain, m::NEW_CHAIN),
            m::NEW_RULE | m::DELETE_RULE | m::DESTROY_RULE => (Subject::Rule, m::NEW_RULE),
            m::NEW_SET | m::DELETE_SET | m::DESTROY_SET => (Subject::Set, m::NEW_SET),
            m::NEW_ELEMENTS | m::DELETE_ELEMENTS | m::DESTROY_ELEMENTS => {
                (Subject::Element, m::NEW_ELEMENTS)
            }
            m::NEW_OBJECT | m::DELETE_OBJECT | m::DESTROY_OBJECT => {
                (Subject::Object, m::NEW_OBJECT)
            }
            m::NEW_FLOWTABLE | m::DELETE_FLOWTABLE | m::DESTROY_FLOWTABLE => {
                (Subject::Flowtable, m::NEW_FLOWTABLE)
            }
            _ => return None,
        };
        Some(Self::Change(Change {
            sender,
            family,
            subject,
            added: message.kind == added,
            attributes: attributes.0.into(),
        }))
    }
}

/// The kind of thing that a [`Change`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// A table.
    Table,
    /// A chain.
    Chain,
    /// A rule.
    Rule,
    /// A set or a map.
    Set,
    /// An element, or one bound of a range.
    Element,
    /// A named counter, quota or other object.
    Object,
    /// A flowtable.
    Flowtable,
}

/// One addition or deletion. Its details are decoded only when they are asked for.
#[derive(Clone, Debug)]
pub struct Change {
    sender: u32,
    family: Family,
    subject: Subject,
    added: bool,
    attributes: Box<[u8]>,
}

impl Change {
    /// The [`port_id`](crate::Connection::port_id) of the socket that made it.
    pub fn sender(&self) -> u32 {
        self.sender
    }

    /// The table's family.
    pub fn family(&self) -> Family {
        self.family
    }

    /// The table's name.
    pub fn table(&self) -> &str {
        Attributes(&self.attributes)
            .str(table::NAME)
            .unwrap_or_default()
    }

    /// What kind of thing changed.
    pub fn subject(&self) -> Subject {
        self.subject
    }

    /// Whether it was added or updated, and not deleted.
    pub fn is_addition(&self) -> bool {
        self.added
    }

    /// Its name. For a rule that is the chain's, and for an element the set's.
    pub fn name(&self) -> &str {
        let kind = match self.subject {
            Subject::Table => table::NAME,
            Subject::Chain => chain::NAME,
            _ => rule::CHAIN,
        };
        Attributes(&self.attributes).str(kind).unwrap_or_default()
    }

    fn about(&self, subject: Subject) -> Option<Attributes<'_>> {
        (self.subject == subject).then_some(Attributes(&self.attributes))
    }

    /// The chain, without rules, if this is about one.
    pub fn chain(&self) -> Option<Chain> {
        decode::chain(self.family, self.about(Subject::Chain)?).map(|(chain, _)| chain)
    }

    /// The set or map, without elements, if this is about one.
    pub fn set(&self) -> Option<AnySet> {
        decode::set(self.about(Subject::Set)?)
    }

    /// The named object or the flowtable, if this is about one.
    pub fn object(&self) -> Option<Object> {
        match self.subject {
            Subject::Flowtable => decode::flowtable(Attributes(&self.attributes)),
            _ => decode::object(self.about(Subject::Object)?),
        }
    }

    /// The rule, if this is about one. `table` gives the types of the maps that it uses; with an
    /// empty one, such a rule is opaque. Anonymous sets appear under the kernel's names for them.
    pub fn rule(&self, table: &Table) -> Option<Rule> {
        Some(decode::rule(
            self.about(Subject::Rule)?,
            Surroundings {
                table: &Origin::of(table),
                anonymous: &NameMap::default(),
            },
        ))
    }

    /// The element, if this is about one of a set that `table` has. Of a range with one part,
    /// it is only the start.
    pub fn element(&self, table: &Table) -> Option<Element> {
        let entry = self.about(Subject::Element)?.list(elements::LIST).next()?;
        Codec::new(table.set(self.name())?)
            .entry(entry)
            .filter(|(_, is_end)| !is_end)
            .map(|(element, _)| element)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, subject) = (
            Table::new(self.family, self.table()),
            format!("{:?}", self.subject).to_lowercase(),
        );
        write!(
            f,
            "{} {subject} {}",
            if self.added { "add" } else { "delete" },
            table.id
        )?;
        if self.subject != Subject::Table {
            write!(f, " {}", crate::print::name(self.name()))?;
        }
        self.rule(&table)
            .iter()
            .try_for_each(|rule| write!(f, " {rule}"))
    }
}

/// The end of a transaction.
#[derive(Clone, Debug)]
pub struct Commit {
    pub(crate) sender: u32,
    pub(crate) generation: Generation,
    pub(crate) pid: u32,
    pub(crate) process: std::sync::Arc<str>,
}

impl Commit {
    /// The [`port_id`](crate::Connection::port_id) of the socket that sent it.
    pub fn sender(&self) -> u32 {
        self.sender
    }

    /// The generation that it began.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// The id of the thread that sent it, in the first PID namespace.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The name of that thread, of at most 15 bytes.
    pub fn process(&self) -> &str {
        &self.process
    }
}
