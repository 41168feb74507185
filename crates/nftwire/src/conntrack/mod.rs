//! Lists and deletes tracked connections.
//!
//! NAT rules see only a connection's first packet. After they change, deleting a connection's entry
//! makes its next packet meet the new rules.
//!
//! ```no_run
//! use nftwire::{Connection, IpVersion, Proto, conntrack::Filter};
//!
//! # let gone = std::net::IpAddr::from([10, 0, 0, 7]);
//! let stale = Filter::new(IpVersion::V4).protocol(Proto::UDP).destination_port(53).reply_source(gone);
//! let deleted = Connection::open()?.conntrack()?.delete_matching(&stale)?;
//! # Ok::<(), nftwire::Error>(())
//! ```

mod filter;
mod flow;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io};

pub use filter::Filter;
pub use flow::{Direction, Flow};

use crate::error::{Error, Result};
use crate::netlink::{Message, Namespace, Protocol, Socket, Writer, flag, messages};
use crate::value::IpVersion;

const SUBSYSTEM: u8 = 1;
const NEW: u8 = 0;
const GET: u8 = 1;
const DELETE: u8 = 2;
const FAMILY_HEADER_LEN: usize = 4;
/// How many deletions are sent at once. Each may fail, and all their errors must fit the default
/// receive buffer.
const DELETES_PER_SEND: usize = 96;

fn begin(
    request: &mut Writer,
    socket: &mut Socket,
    kind: u8,
    flags: u16,
    version: IpVersion,
) -> usize {
    let header: [u8; FAMILY_HEADER_LEN] = [version.family() as u8, 0, 0, 0];
    request.begin_message(
        u16::from_be_bytes([SUBSYSTEM, kind]),
        flags,
        socket.sequences(1),
        &header,
    )
}

/// Sockets are kept for the next call. Closing one soon after a commit waits for the kernel to free
/// what that commit deleted, and holds up the next commit meanwhile.
struct Sockets {
    namespace: Namespace,
    idle: Mutex<Vec<Socket>>,
}

impl Sockets {
    fn take(&self) -> io::Result<Socket> {
        let idle = self
            .idle
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop();
        idle.map_or_else(|| self.namespace.socket(Protocol::Netfilter), Ok)
    }

    fn put_back(&self, socket: Socket) {
        self.idle
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(socket);
    }
}

/// The connection-tracking table of a network namespace, from
/// [`Connection::conntrack`](crate::Connection::conntrack). It is cheap to clone, and any thread may
/// use it. Its calls block while the kernel works.
#[derive(Clone)]
pub struct Conntrack(Option<Arc<Sockets>>);

impl Conntrack {
    /// Opens no socket yet. Without a namespace the table is always empty.
    pub(crate) fn new(namespace: Option<Namespace>) -> Self {
        Self(namespace.map(|namespace| {
            Arc::new(Sockets {
                namespace,
                idle: Mutex::default(),
            })
        }))
    }

    /// Streams the connections that match, which may be deleted meanwhile. One that comes or goes
    /// during the listing may be left out, and the kernel may repeat one.
    ///
    /// Each call makes the kernel scan its whole table, so ask once and sort out the answers.
    ///
    /// # Errors
    ///
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without `CAP_NET_ADMIN`, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the kernel has no netlink interface to
    /// conntrack. An error can also come later, as an item of the stream.
    pub fn flows(&self, filter: &Filter) -> Result<Flows> {
        let mut flows = Flows {
            filter: filter.clone(),
            ready: VecDeque::new(),
            dump: None,
        };
        let Some(sockets) = &self.0 else {
            return Ok(flows);
        };
        // Old kernels ignore a filter, and some refuse it. All conditions are checked here anyway.
        let started = flows
            .start(sockets, true)
            .or_else(|error| match error.raw_os_error() {
                Some(libc::EINVAL | libc::EOPNOTSUPP) => flows.start(sockets, false),
                _ => Err(error),
            });
        started.map(|()| flows).map_err(cannot_list)
    }

    /// What the table has for this connection's addresses now, if anything.
    ///
    /// # Errors
    ///
    /// As for [`flows`](Self::flows).
    pub fn refresh(&self, flow: &Flow) -> Result<Option<Flow>> {
        let Some(sockets) = &self.0 else {
            return Ok(None);
        };
        let get = || {
            let (mut socket, mut found) = (sockets.take()?, None);
            let asked = socket.query(
                u16::from_be_bytes([SUBSYSTEM, GET]),
                0,
                &[flow.version().family() as u8, 0, 0, 0],
                |request| flow.write_identity(request, &mut Vec::new()),
                |message| found = Some(parse(message)),
            );
            match asked {
                Err(error) if error.raw_os_error() != Some(libc::ENOENT) => return Err(error),
                _ => sockets.put_back(socket),
            }
            found.transpose()
        };
        get().map_err(cannot_list)
    }

    /// Deletes these connections, and returns how many of them were still there.
    ///
    /// Entries with the same addresses in other zones stay. So does a newer entry with the same
    /// addresses, unless the kernel happens to give it the id of the old one.
    ///
    /// # Errors
    ///
    /// As for [`flows`](Self::flows). Some of the connections may be deleted by then. One that is
    /// gone already is no error.
    pub fn delete(&self, flows: &[Flow]) -> Result<usize> {
        let Some(sockets) = self.0.as_ref().filter(|_| !flows.is_empty()) else {
            return Ok(0);
        };
        let delete = || {
            let mut socket = sockets.take()?;
            let deleted = flows
                .chunks(DELETES_PER_SEND)
                .map(|flows| delete_at_once(&mut socket, flows));
            let deleted = deleted.sum::<io::Result<usize>>()?;
            sockets.put_back(socket);
            Ok(deleted)
        };
        delete().map_err(|error| Error::os("delete tracked connections", error))
    }

    /// Deletes the connections that match, in constant memory, and returns how many they were.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Self::delete).
    pub fn delete_matching(&self, filter: &Filter) -> Result<usize> {
        let (mut flows, mut deleted) = (self.flows(filter)?, 0);
        loop {
            let some: Vec<Flow> = flows
                .by_ref()
                .take(DELETES_PER_SEND)
                .collect::<Result<_>>()?;
            if some.is_empty() {
                return Ok(deleted);
            }
            deleted += self.delete(&some)?;
        }
    }
}

impl fmt::Debug for Conntrack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conntrack").finish_non_exhaustive()
    }
}

/// Asks for no acknowledgements: only failures are answered.
fn delete_at_once(socket: &mut Socket, flows: &[Flow]) -> io::Result<usize> {
    let (mut request, mut scratch) = (Writer::default(), Vec::new());
    for flow in flows {
        let start = begin(&mut request, socket, DELETE, 0, flow.version());
        flow.write_identity(&mut request, &mut scratch);
        request.end_message(start);
    }
    socket.send(request.bytes())?;
    let mut deleted = Ok(flows.len());
    socket.receive_many(|message| match (message.outcome(), &mut deleted) {
        (Some(Err(refusal)), Ok(count)) if refusal.errno == libc::ENOENT => {
            *count = count.saturating_sub(1)
        }
        (Some(Err(refusal)), Ok(_)) => deleted = Err(refusal.into()),
        _ => {}
    })?;
    deleted
}

fn parse(message: Message<'_>) -> io::Result<Flow> {
    Flow::parse(message.attributes(FAMILY_HEADER_LEN).0)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
}

fn cannot_list(error: io::Error) -> Error {
    Error::os("list tracked connections", error)
}

/// The connections that [`Conntrack::flows`] finds. It ends after an error.
#[must_use]
pub struct Flows {
    filter: Filter,
    ready: VecDeque<Flow>,
    /// Closing the socket is the only way to abandon a dump, so only a finished one is put back.
    dump: Option<(Socket, Arc<Sockets>)>,
}

impl Flows {
    fn start(&mut self, sockets: &Arc<Sockets>, filter_in_kernel: bool) -> io::Result<()> {
        let (mut socket, mut request) = (sockets.take()?, Writer::default());
        let start = begin(
            &mut request,
            &mut socket,
            GET,
            flag::DUMP,
            self.filter.version,
        );
        if filter_in_kernel {
            self.filter.write(&mut request);
        }
        request.end_message(start);
        socket.send(request.bytes())?;
        self.dump = Some((socket, sockets.clone()));
        self.receive()
    }

    fn receive(&mut self) -> io::Result<()> {
        let Some((mut socket, sockets)) = self.dump.take() else {
            return Ok(());
        };
        let mut finished = false;
        for message in messages(socket.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?) {
            if let Some(outcome) = message.outcome() {
                outcome?;
                finished = true;
                break;
            }
            let flow = parse(message)?;
            if self.filter.matches(&flow) {
                self.ready.push_back(flow);
            }
        }
        if finished {
            sockets.put_back(socket);
        } else {
            self.dump = Some((socket, sockets));
        }
        Ok(())
    }
}

impl Iterator for Flows {
    type Item = Result<Flow>;

    fn next(&mut self) -> Option<Result<Flow>> {
        while self.ready.is_empty() && self.dump.is_some() {
            if let Err(error) = self.receive() {
                self.ready.clear();
                return Some(Err(cannot_list(error)));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}

impl std::iter::FusedIterator for Flows {}

impl fmt::Debug for Flows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flows")
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
