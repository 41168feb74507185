//! A transaction as one datagram.

use super::attr::{
    self, chain, elements, flowtable, flowtable_hook, hook, message, object, rule, set, table,
};
use super::common::{ANONYMOUS_SET, BOUND_CHAIN, Encoded, header, hooks, put_name};
use super::element::Codec;
use super::{lower, simple, userdata};
use crate::error::{Error, Result};
use crate::model::{
    AnySet, Body, Chain, Definition, Element, Flowtable, Hook, Object, ObjectKind, Policy, Rule,
    Sets, Statement, TableId,
};
use crate::netlink::flag::{APPEND, CREATE, ECHO, EXCLUSIVE, REPLACE};
use crate::netlink::{Message, Writer, messages};
use crate::print;
use crate::transaction::{Action, NewRule, Operation, Position, Transaction};

/// A list of elements is continued in a new message after this many bytes. An attribute's length
/// has 16 bits, and the largest element must still fit.
const LIST_LEN: usize = 60_000;
/// The header of the messages that begin and end a batch. 10 is nftables' number among netfilter's
/// subsystems.
const MARKER: [u8; 4] = [0, 0, 0, 10];

/// The bytes of a transaction, and buffers for the next one.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    out: Writer,
    scratch: Writer,
    first_sequence: u32,
    messages: u32,
    /// The number of each operation's first message.
    starts: Vec<u32>,
    last_id: u32,
    /// Whether the kernel is asked to answer with each new rule of a named chain.
    pub echo: bool,
}

impl Transaction {
    /// The netlink messages that a commit sends.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for the first operation that makes no sense, such as
    /// an IPv6 address in an IPv4 set.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut batch = Batch::default();
        batch.encode(self, 0, None, true)?;
        Ok(batch.out.into_bytes())
    }
}

enum Owner<'a> {
    Named(&'a str),
    Anonymous(u32),
}

impl Batch {
    /// Encodes a transaction. With `end` false it leaves out the closing message, so that the
    /// kernel checks the batch and then undoes it.
    pub fn encode(
        &mut self,
        transaction: &Transaction,
        sequence: u32,
        generation: Option<u32>,
        end: bool,
    ) -> Result<()> {
        self.out.clear();
        self.starts.clear();
        (self.first_sequence, self.messages, self.last_id) = (sequence, 0, 0);
        self.out
            .reserve(transaction.operations().iter().map(size_guess).sum());
        let start = self.begin(message::BATCH_BEGIN, 0, MARKER);
        if let Some(generation) = generation {
            self.out.u32(attr::batch::GENERATION, generation);
        }
        self.out.end_message(start);
        for (index, operation) in transaction.operations().iter().enumerate() {
            self.starts.push(self.messages);
            self.operation(operation).map_err(|cause| {
                Error::invalid(cause).in_operation(index, print::brief(operation))
            })?;
        }
        if end {
            let start = self.begin(message::BATCH_END, 0, MARKER);
            self.out.end_message(start);
        }
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        self.out.bytes()
    }

    /// How many sequence numbers the batch took.
    pub fn messages(&self) -> u32 {
        self.messages
    }

    /// Whether this sequence number is of this batch.
    pub fn owns(&self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.first_sequence) < self.messages
    }

    /// The index of the last operation that starts by this sequence number.
    pub fn operation_of(&self, sequence: u32) -> Option<usize> {
        let number = sequence.wrapping_sub(self.first_sequence);
        self.starts
            .partition_point(|&start| start <= number)
            .checked_sub(1)
    }

    /// The message with this sequence number, and the index of its operation.
    pub fn find(&self, sequence: u32) -> Option<(usize, Message<'_>)> {
        let number = sequence.wrapping_sub(self.first_sequence);
        let index = self.operation_of(sequence)?;
        let message = messages(self.bytes()).nth(number as usize)?;
        (message.kind != message::BATCH_END).then_some((index, message))
    }

    fn begin(&mut self, kind: u16, flags: u16, header: [u8; 4]) -> usize {
        self.messages += 1;
        self.out.begin_message(
            kind,
            flags,
            self.first_sequence.wrapping_add(self.messages - 1),
            &header,
        )
    }

    /// Writes one message. The table's name is attribute 1 in all of them.
    fn message(
        &mut self,
        kind: u16,
        flags: u16,
        table: &TableId,
        fill: impl FnOnce(&mut Writer) -> Encoded,
    ) -> Encoded {
        let start = self.begin(kind, flags, header(Some(table.family)));
        put_name(&mut self.out, table::NAME, &table.name)?;
        fill(&mut self.out)?;
        self.out.end_message(start);
        if self.out.overflowed() {
            Err("it is too large for a netlink attribute".into())
        } else {
            Ok(())
        }
    }

    fn operation(
        &mut self,
        Operation {
            table: id,
            action,
            exclusive,
        }: &Operation,
    ) -> Encoded {
        let create = if *exclusive {
            CREATE | EXCLUSIVE
        } else {
            CREATE
        };
        let mut named = |kind, attribute, name: &str| {
            self.message(kind, 0, id, |out| put_name(out, attribute, name))
        };
        match action {
            Action::FlushChain(name, _) => named(message::DELETE_RULE, rule::CHAIN, name),
            Action::DeleteChain(name) => named(message::DELETE_CHAIN, chain::NAME, name),
            Action::FlushSet(name) => named(message::DELETE_ELEMENTS, elements::SET, name),
            Action::DeleteSet(name) => named(message::DELETE_SET, set::NAME, name),
            Action::DeleteObject(ObjectKind::FLOWTABLE, name) => {
                named(message::DELETE_FLOWTABLE, flowtable::NAME, name)
            }
            Action::AddTable { flags, comment } => {
                self.message(message::NEW_TABLE, create, id, |out| {
                    userdata::put_comment(
                        out.u32(table::FLAGS, *flags),
                        table::USERDATA,
                        comment.as_deref(),
                    )
                })
            }
            Action::SetTableFlags(flags) => self.message(message::NEW_TABLE, 0, id, |out| {
                out.u32(table::FLAGS, *flags);
                Ok(())
            }),
            Action::DeleteTable => self.message(message::DELETE_TABLE, 0, id, |_| Ok(())),
            Action::AddChain(new) => self.message(message::NEW_CHAIN, create, id, |out| {
                put_chain(out, id, new)
            }),
            Action::SetPolicy(name, policy) => self.message(message::NEW_CHAIN, 0, id, |out| {
                put_name(
                    out.u32(chain::POLICY, (*policy == Policy::Accept).into()),
                    chain::NAME,
                    name,
                )
            }),
            Action::AddRule(NewRule {
                chain,
                position,
                rule,
                sets,
            }) => self.rule(id, Owner::Named(chain), *position, rule, sets),
            Action::DeleteRule(name, handle) => self.message(message::DELETE_RULE, 0, id, |out| {
                put_name(out.u64(rule::HANDLE, handle.get()), rule::CHAIN, name)
            }),
            Action::AddSet(new) if new.name.contains('%') => {
                Err("the name of a set cannot hold a `%`".into())
            }
            Action::AddSet(new) => self.set(id, create, new.name(), new).map(drop),
            Action::AddElements(list) => {
                self.elements(id, Some(create), &list.set, None, list.iter())
            }
            Action::DeleteElements(list) => self.elements(id, None, &list.set, None, list.iter()),
            Action::AddObject(new) => {
                let kind = if new.kind == ObjectKind::FLOWTABLE {
                    message::NEW_FLOWTABLE
                } else {
                    message::NEW_OBJECT
                };
                self.message(kind, create, id, |out| put_object(out, new))
            }
            Action::DeleteObject(kind, name) => {
                self.message(message::DELETE_OBJECT, 0, id, |out| {
                    put_name(out.u32(object::TYPE, kind.0), object::NAME, name)
                })
            }
        }
    }

    fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn set(
        &mut self,
        table: &TableId,
        flags: u16,
        name: &str,
        definition: &Definition,
    ) -> Encoded<u32> {
        let id = self.new_id();
        self.message(message::NEW_SET, flags, table, |out| {
            put_name(out.u32(set::ID, id), set::NAME, name)?;
            super::set::encode(out, definition)
        })?;
        Ok(id)
    }

    /// Writes messages that add the elements with these netlink flags, or that delete them if
    /// `flags` is `None`.
    fn elements<'a>(
        &mut self,
        table: &TableId,
        flags: Option<u16>,
        set: &Definition,
        id: Option<u32>,
        all: impl Iterator<Item = &'a Element>,
    ) -> Encoded {
        let codec = Codec::new(set);
        let kind = if flags.is_some() {
            message::NEW_ELEMENTS
        } else {
            message::DELETE_ELEMENTS
        };
        let mut write = |all: &mut dyn Iterator<Item = &Element>| {
            let mut next = all.next();
            // A message without elements would flush the set.
            while next.is_some() {
                self.message(kind, flags.unwrap_or(0), table, |out| {
                    match id {
                        Some(id) => {
                            _ = out
                                .str(elements::SET, ANONYMOUS_SET)
                                .u32(elements::SET_ID, id)
                        }
                        None => put_name(out, elements::SET, set.name())?,
                    }
                    let list = out.begin(elements::LIST);
                    while let Some(element) = next.filter(|_| out.len() - list < LIST_LEN) {
                        let blame = |cause| format!("at {}, {cause}", print::key(set, element));
                        codec.put(out, element, flags.is_some()).map_err(blame)?;
                        next = all.next();
                    }
                    out.end(list);
                    Ok(())
                })?;
            }
            Ok(())
        };
        if !set.has_end_elements() {
            return write(&mut { all });
        }
        // The kernel takes a range without an end element only as the last one.
        let mut sorted: Vec<_> = all.collect();
        sorted.sort_unstable_by_key(|element| element.key());
        write(&mut sorted.into_iter())
    }

    fn rule(
        &mut self,
        table: &TableId,
        owner: Owner<'_>,
        position: Position,
        new: &Rule,
        sets: &dyn Sets,
    ) -> Encoded {
        // Lowering writes the rule's anonymous sets and chains to the batch, and those must precede
        // the rule. So its expressions go to a second buffer first.
        let mut expressions = std::mem::take(&mut self.scratch);
        expressions.clear();
        lower::rule(self, &mut expressions, table, sets, new)?;
        let (flags, place) = match position {
            Position::First => (CREATE, None),
            Position::Last => (CREATE | APPEND, None),
            Position::Before(handle) => (CREATE, Some((rule::POSITION, handle))),
            Position::After(handle) => (CREATE | APPEND, Some((rule::POSITION, handle))),
            Position::Replace(handle) => (REPLACE, Some((rule::HANDLE, handle))),
        };
        let echo = if self.echo && matches!(owner, Owner::Named(_)) {
            ECHO
        } else {
            0
        };
        self.message(message::NEW_RULE, flags | echo, table, |out| {
            match owner {
                Owner::Named(name) => put_name(out, rule::CHAIN, name)?,
                Owner::Anonymous(id) => _ = out.u32(rule::CHAIN_ID, id),
            }
            if let Some((kind, handle)) = place {
                out.u64(kind, handle.get());
            }
            out.nest(rule::EXPRESSIONS, |out| out.raw(expressions.bytes()));
            userdata::put_comment(out, rule::USERDATA, new.get_comment())
        })?;
        self.scratch = expressions;
        Ok(())
    }
}

impl lower::Anonymous for Batch {
    fn anonymous_set(&mut self, table: &TableId, set: &AnySet) -> Encoded<lower::Target<'static>> {
        let target = |id| lower::Target(ANONYMOUS_SET.into(), Some(id));
        if set.is_dynamic() {
            return self.set(table, CREATE, set.name(), set).map(target);
        }
        // The size lets the kernel choose its quickest kind of set.
        let size = set.len() as u32 * if set.has_end_elements() { 2 } else { 1 };
        let definition = Definition {
            size: Some(size),
            auto_merge: false,
            ..Definition::clone(set)
        };
        let id = self.set(table, CREATE, ANONYMOUS_SET, &definition)?;
        self.elements(table, Some(CREATE), set, Some(id), set.elements())?;
        Ok(target(id))
    }

    fn anonymous_chain(
        &mut self,
        table: &TableId,
        rules: &[Rule],
        sets: &dyn Sets,
    ) -> Encoded<u32> {
        let id = self.new_id();
        self.message(message::NEW_CHAIN, CREATE, table, |out| {
            out.u32(chain::ID, id).u32(chain::FLAGS, BOUND_CHAIN);
            Ok(())
        })?;
        rules.iter().try_for_each(|rule| {
            self.rule(table, Owner::Anonymous(id), Position::Last, rule, sets)
        })?;
        Ok(id)
    }
}

/// Estimates an operation's encoded size. It errs high, because reserved memory that is never
/// written costs nothing.
fn size_guess(operation: &Operation) -> usize {
    match &operation.action {
        Action::AddElements(list) | Action::DeleteElements(list) => {
            128 + list.iter().len() * (48 + list.set.key.len() + list.set.value_len())
        }
        _ => 256,
    }
}

fn put_chain(out: &mut Writer, table: &TableId, new: &Chain) -> Encoded {
    put_name(out, chain::NAME, new.name())?;
    if let Some(base) = new.base() {
        let Some(number) = hooks(table.family)
            .iter()
            .position(|&hook| hook == base.hook)
        else {
            return Err(format!(
                "the {} family has no {} hook",
                table.family, base.hook
            ));
        };
        if !base.devices.is_empty() && !matches!(base.hook, Hook::Ingress | Hook::Egress) {
            return Err("only the ingress and egress hooks take devices".into());
        }
        out.str(chain::TYPE, base.kind.name())
            .u32(chain::POLICY, (base.policy == Policy::Accept).into());
        let nest = out.begin(chain::HOOK);
        out.u32(hook::NUMBER, number as u32)
            .u32(hook::PRIORITY, i32::from(base.priority) as u32);
        match &base.devices[..] {
            [] => {}
            [device] if !device.ends_with('*') => put_name(out, hook::DEVICE, device)?,
            devices => put_devices(out, hook::DEVICES, devices)?,
        }
        out.end(nest);
    }
    userdata::put_comment(out, chain::USERDATA, new.get_comment())
}

fn put_devices(out: &mut Writer, kind: u16, devices: &[String]) -> Encoded {
    let list = out.begin(kind);
    devices
        .iter()
        .try_for_each(|device| match device.strip_suffix('*') {
            Some(prefix) => put_name(out, attr::device::PREFIX, prefix),
            None => put_name(out, attr::device::NAME, device),
        })?;
    out.end(list);
    Ok(())
}

fn put_object(out: &mut Writer, new: &Object) -> Encoded {
    let state = match &new.body {
        Body::Flowtable(_) if new.comment.is_some() => {
            return Err("a flowtable cannot have a comment".into());
        }
        Body::Flowtable(settings) => return put_flowtable(out, new.name(), settings),
        Body::Invalid(cause) => return Err(cause.clone()),
        Body::Counter(counter) => Statement::Counter(*counter),
        Body::Quota(quota) => Statement::Quota(*quota),
        Body::Limit(limit) => Statement::Limit(*limit),
        Body::Attributes(settings) => simple::raw(b"", &settings.0),
    };
    put_name(out.u32(object::TYPE, new.kind.0), object::NAME, new.name())?;
    let data = out.begin(object::DATA);
    simple::put_data(out, &state)?;
    out.end(data);
    userdata::put_comment(out, object::USERDATA, new.get_comment())
}

fn put_flowtable(out: &mut Writer, name: &str, settings: &Flowtable) -> Encoded {
    put_name(
        out.u32(flowtable::FLAGS, settings.flags),
        flowtable::NAME,
        name,
    )?;
    let nest = out.begin(flowtable::HOOK);
    // Its only hook is ingress.
    out.u32(flowtable_hook::NUMBER, 0).u32(
        flowtable_hook::PRIORITY,
        i32::from(settings.priority) as u32,
    );
    if !settings.devices.is_empty() {
        put_devices(out, flowtable_hook::DEVICES, &settings.devices)?;
    }
    out.end(nest);
    Ok(())
}
