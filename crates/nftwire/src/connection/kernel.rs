//! The real ruleset, behind a netlink socket.

use std::io;

use super::{Backend, Census, Generation, Mode, Monitor, Run, explain};
use crate::conntrack::Conntrack;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{AnySet, Elements, Family, Object, ObjectId, Rule, RuleHandle, Table, TableId};
use crate::netlink::{Attributes, Namespace, Protocol, Socket, Writer, messages};
use crate::transaction::Transaction;
use crate::wire::attr::{generation, message};
use crate::wire::{self, Batch, decode};

/// The buffers of a larger batch are given back after its commit.
const KEPT_BATCH_LEN: usize = 256 << 10;

pub(super) fn socket(namespace: &Namespace, protocol: Protocol) -> Result<Socket> {
    namespace.socket(protocol).map_err(|error| {
        let (kind, cause) = match error.raw_os_error() {
            Some(libc::EPERM) => (
                ErrorKind::PermissionDenied,
                "entering another network namespace needs CAP_SYS_ADMIN",
            ),
            Some(libc::EINVAL) => (ErrorKind::Invalid, "the descriptor is no network namespace"),
            _ => return Error::os("open a netlink socket", error),
        };
        Error::new(kind, format!("cannot open a netlink socket: {cause}")).caused_by(error)
    })
}

pub(super) struct Kernel {
    namespace: Namespace,
    pub socket: Socket,
    batch: Batch,
    conntrack: Conntrack,
}

impl Kernel {
    pub fn open(namespace: Namespace) -> Result<Self> {
        Ok(Self {
            socket: socket(&namespace, Protocol::Netfilter)?,
            conntrack: Conntrack::new(Some(namespace.clone())),
            namespace,
            batch: Batch::default(),
        })
    }

    /// Asks about one family or all, and hands over each reply with its family.
    pub fn query(
        &mut self,
        kind: u16,
        flags: u16,
        family: Option<Family>,
        attributes: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Option<Family>, Attributes<'_>),
    ) -> io::Result<()> {
        self.socket
            .query(kind, flags, &wire::header(family), attributes, |reply| {
                each(
                    reply.payload.first().copied().and_then(Family::from_number),
                    reply.attributes(wire::HEADER_LEN),
                );
            })
    }

    /// The kernel works through a batch while it is sent, and answers only what fails. So no
    /// answer means success, and the first answer is kept even if later ones overflow the socket.
    fn exchange(&mut self, transaction: &Transaction) -> Result<Vec<RuleHandle>> {
        let Self { socket, batch, .. } = self;
        if batch.echo {
            make_room_for_echoes(
                socket,
                transaction.summary().rules_added(),
                batch.bytes().len(),
            )?;
        }
        socket
            .send(batch.bytes())
            .map_err(|error| explain::unsent(error, batch.bytes().len(), socket.send_limit()))?;
        let (mut first, mut lost, mut handles) = (None, None, Vec::new());
        loop {
            match socket.receive() {
                Ok(None) => break,
                Ok(Some(datagram)) => {
                    for reply in messages(datagram).filter(|reply| batch.owns(reply.sequence)) {
                        first = first.or_else(|| reply.outcome()?.err());
                        if reply.kind == message::NEW_RULE {
                            handles.extend(decode::handle(reply.attributes(wire::HEADER_LEN)));
                        }
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost = Some(error),
                Err(error) => return Err(Error::os("learn whether the commit succeeded", error)),
            }
        }
        match (first, lost) {
            (Some(refusal), _) => Err(explain::refusal(transaction, batch, refusal)),
            (None, Some(error)) => Err(Error::os("learn whether the commit succeeded", error)),
            (None, None) => Ok(handles),
        }
    }
}

/// An echo that does not fit the socket is lost after the commit, so refuse before it.
fn make_room_for_echoes(socket: &Socket, rules: usize, batch_len: usize) -> Result<()> {
    // The kernel packs echoes into buffers, and charges for their whole size. While somebody
    // listens to events, it may take a buffer for each.
    let (usual, worst) = (
        batch_len * 3 + rules * 256,
        batch_len * 3 + rules * (16 << 10),
    );
    let room = socket.grow_receive_buffer(worst.clamp(256 << 10, 1 << 29));
    match room.map_err(|error| Error::os("size the socket's buffer", error))? {
        room if room < usual => Err(Error::new(
            ErrorKind::TooLarge,
            format!(
                "cannot receive the handles of {rules} rules through a socket buffer of {room}: raise net.core.rmem_max to {}, or run with CAP_NET_ADMIN in the first user namespace",
                usual.div_ceil(2)
            ),
        )),
        _ => Ok(()),
    }
}

impl Backend for Kernel {
    fn commit(
        &mut self,
        transaction: &Transaction,
        at: Option<Generation>,
        mode: Mode,
    ) -> Result<Vec<RuleHandle>> {
        self.batch.echo = mode == Mode::CommitWithHandles;
        let result = self
            .batch
            .encode(
                transaction,
                self.socket.sequences(0),
                at.map(|at| at.0),
                mode != Mode::Check,
            )
            .and_then(|()| {
                self.socket.sequences(self.batch.messages());
                self.exchange(transaction)
            });
        if self.batch.bytes().len() > KEPT_BATCH_LEN {
            self.batch = Batch::default();
        }
        result
    }

    fn generation(&mut self) -> Result<Generation> {
        let mut found = None;
        let asked = self.query(
            message::GET_GENERATION,
            0,
            None,
            |_| {},
            |_, reply| found = reply.u32(generation::ID),
        );
        let found = asked.and_then(|()| Ok(found.ok_or(io::ErrorKind::InvalidData)?));
        found
            .map(Generation)
            .map_err(|error| explain::unread("the ruleset's generation", error))
    }

    fn tables(&mut self) -> Result<Vec<TableId>> {
        self.read_tables()
            .map_err(|error| explain::unread("the list of tables", error))
    }

    fn outline(&mut self, table: &TableId) -> Result<Option<Table>> {
        super::retrying(format_args!("read table {table}"), || {
            self.read_outline(table, None)
                .map_err(|error| explain::unread(format_args!("table {table}"), error))
        })
    }

    fn sets(&mut self, table: &TableId) -> Result<Option<Table>> {
        self.read_sets(table)
            .map_err(|error| explain::unread(format_args!("the sets of table {table}"), error))
    }

    fn outline_for(&mut self, part: &Table) -> Result<Option<Table>> {
        // Objects are only listed all together.
        let only = part.objects.is_empty().then_some(&part.chains);
        self.read_outline(&part.id, only)
            .map_err(|error| explain::unread(format_args!("table {}", part.id), error))
    }

    fn census(&mut self, table: &TableId) -> Result<Option<Census>> {
        self.read_census(table)
            .map_err(|error| explain::unread(format_args!("table {table}"), error))
    }

    fn elements(&mut self, table: &TableId, set: &AnySet) -> Result<Elements> {
        self.read_elements(table, set)
            .map_err(|error| explain::unread(format_args!("set {table} {}", set.name()), error))
    }

    fn runs<'a>(
        &mut self,
        table: &TableId,
        set: &mut AnySet,
        runs: &mut dyn Iterator<Item = Run<'a>>,
    ) -> Result<()> {
        self.read_runs(table, set, runs)
    }

    fn reset_object(&mut self, table: &TableId, object: &ObjectId) -> Result<Option<Object>> {
        self.take_object(table, object).map_err(|error| {
            explain::unread(
                format_args!("{} {table} {}", object.kind(), object.name()),
                error,
            )
        })
    }

    fn reset_rules(&mut self, table: &TableId, chain: &str) -> Result<Option<Vec<Rule>>> {
        self.take_rules(table, chain).map_err(|error| {
            explain::not_reset(format_args!("chain {table} {chain}"), "6.2", error)
        })
    }

    fn reset_elements(&mut self, table: &TableId, set: &AnySet) -> Result<Elements> {
        self.take_elements(table, set).map_err(|error| {
            explain::not_reset(format_args!("set {table} {}", set.name()), "6.5", error)
        })
    }

    fn monitor(&self, traces: bool) -> Result<Monitor> {
        Monitor::listen(socket(&self.namespace, Protocol::Netfilter)?, traces)
    }

    fn sibling(&self) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Self::open(self.namespace.clone())?))
    }

    fn port_id(&self) -> u32 {
        self.socket.port()
    }

    fn namespace(&self) -> Option<&Namespace> {
        Some(&self.namespace)
    }

    fn conntrack(&self) -> Conntrack {
        self.conntrack.clone()
    }
}
