//! From the kernel's error numbers to causes.

use std::{fmt, io};

use crate::error::{Error, ErrorKind};
use crate::model::{ChainType, Content, Definition, ObjectKind};
use crate::netlink::{self, Attributes, Message, Refusal};
use crate::print;
use crate::transaction::{Action, Transaction};
use crate::wire::attr::{chain, elements, expression, message, rule, table};
use crate::wire::{self, Batch, element::Codec};

const NO_PRIVILEGE: &str = "this needs CAP_NET_ADMIN in the network namespace";
const NO_NFTABLES: &str = "the kernel has no nf_tables (CONFIG_NF_TABLES)";

pub(super) fn unsent(error: io::Error, len: usize, limit: usize) -> Error {
    if error.raw_os_error() != Some(libc::EMSGSIZE) {
        return Error::os("send the transaction", error);
    }
    let message = format!(
        "cannot send a transaction of {len} bytes through a socket buffer of {limit}: raise net.core.wmem_max \
         to {}, or run with CAP_NET_ADMIN in the first user namespace",
        (len + 32).div_ceil(2)
    );
    Error::new(ErrorKind::TooLarge, message).caused_by(error)
}

pub(super) fn unread(what: impl fmt::Display, error: io::Error) -> Error {
    let (kind, cause) = match error.raw_os_error() {
        // Netfilter answers EINVAL to a request for a subsystem that the kernel lacks.
        Some(libc::EINVAL) => (ErrorKind::Unsupported, NO_NFTABLES),
        Some(libc::ENOENT) => (ErrorKind::NotFound, "it does not exist"),
        _ => return Error::os(format_args!("read {what}"), error),
    };
    Error::new(kind, format!("cannot read {what}: {cause}")).caused_by(error)
}

pub(super) fn not_reset(what: impl fmt::Display, linux: &str, error: io::Error) -> Error {
    // Netfilter answers EINVAL to a kind of message that it does not know.
    if error.raw_os_error() != Some(libc::EINVAL) {
        return unread(what, error);
    }
    Error::new(
        ErrorKind::Unsupported,
        format!("cannot reset {what}: that needs Linux {linux}"),
    )
    .caused_by(error)
}

/// The attribute that covers `offset`, and the offset within its payload if it lies there.
fn locate(mut attributes: Attributes<'_>, offset: usize) -> Option<(u16, Attributes<'_>, usize)> {
    let total = attributes.0.len();
    loop {
        let start = total - attributes.0.len();
        let (kind, payload) = attributes.next()?;
        if offset < total - attributes.0.len() {
            return Some((kind, Attributes(payload), offset.saturating_sub(start + 4)));
        }
    }
}

/// What the kernel pointed at: an attribute of the message, and the entry if that is a list.
#[derive(Default)]
struct Culprit<'a> {
    attribute: Option<u16>,
    entry: Option<Attributes<'a>>,
}

impl<'a> Culprit<'a> {
    fn find(message: Message<'a>, offset: Option<usize>) -> Option<Self> {
        let offset = offset?.checked_sub(netlink::HEADER_LEN + wire::HEADER_LEN)?;
        let (kind, payload, offset) = locate(message.attributes(wire::HEADER_LEN), offset)?;
        let is_list = match message.kind {
            message::NEW_RULE => kind == rule::EXPRESSIONS,
            message::NEW_ELEMENTS | message::DELETE_ELEMENTS => kind == elements::LIST,
            _ => false,
        };
        Some(Self {
            attribute: Some(kind),
            entry: locate(payload, offset)
                .filter(|_| is_list)
                .map(|found| found.1),
        })
    }

    fn key(&self, set: &Definition) -> String {
        match self.entry.and_then(|entry| Codec::new(set).entry(entry)) {
            Some((element, false)) => print::key(set, &element).to_string(),
            Some((element, true)) => {
                format!("the range that ends before {}", print::key(set, &element))
            }
            None => "an element".into(),
        }
    }
}

pub(super) fn refusal(transaction: &Transaction, batch: &Batch, refusal: Refusal) -> Error {
    let mut kind = ErrorKind::of_errno(refusal.errno);
    let found = batch
        .find(refusal.sequence)
        .and_then(|(index, message)| Some((index, transaction.operations().get(index)?, message)));
    let cause = match found {
        None => whole_batch(refusal.errno).map(String::from),
        Some((_, operation, message)) => {
            let culprit = Culprit::find(message, refusal.offset).unwrap_or_default();
            one_operation(
                &operation.action,
                message.kind,
                &culprit,
                refusal.errno,
                &mut kind,
            )
        }
    };
    let source = io::Error::from_raw_os_error(refusal.errno);
    let mut cause = cause.unwrap_or_else(|| format!("the kernel refused it: {source}"));
    if let Some(text) = &refusal.text {
        cause = format!("{cause} ({text})");
    }
    match found {
        Some((index, operation, _)) => {
            Error::new(kind, cause).in_operation(index, print::brief(operation))
        }
        None => Error::new(kind, format!("cannot commit: {cause}")),
    }
    .caused_by(source)
}

const LOOP: &str = "chains would jump in a circle, or nest more than 16 deep";

fn whole_batch(errno: i32) -> Option<&'static str> {
    Some(match errno {
        libc::EPERM => NO_PRIVILEGE,
        libc::ERESTART => "someone else has changed the ruleset since it was read",
        libc::ELOOP | libc::EMLINK => LOOP,
        libc::EOPNOTSUPP => {
            "a rule can be reached from a hook or a type of chain where it is not allowed, such as NAT from a \
             filter chain; or else the kernel has no nf_tables (CONFIG_NF_TABLES)"
        }
        _ => return None,
    })
}

fn one_operation(
    action: &Action,
    message: u16,
    culprit: &Culprit<'_>,
    errno: i32,
    kind: &mut ErrorKind,
) -> Option<String> {
    let mut unsupported = |cause: String| {
        *kind = ErrorKind::Unsupported;
        cause
    };
    let name = culprit
        .entry
        .filter(|_| message == message::NEW_RULE)
        .and_then(|entry| entry.str(expression::NAME));
    Some(match (errno, action, name) {
        (libc::EPERM, ..) => "another process owns the table".into(),
        (libc::ELOOP | libc::EMLINK, ..) => LOOP.into(),
        (libc::ENOENT, ..) if culprit.attribute == Some(table::NAME) => {
            "the table does not exist".into()
        }

        (libc::ENOENT, _, Some("lookup" | "dynset")) => "a set that it uses does not exist".into(),
        (libc::ENOENT, _, Some("immediate")) => "the chain that it leads to does not exist".into(),
        (libc::ENOENT, _, Some("objref")) => "an object that it uses does not exist".into(),
        (libc::ENOENT, _, Some("flow_offload")) => "the flowtable that it uses does not exist, or the kernel lacks CONFIG_NFT_FLOW_OFFLOAD".into(),
        (libc::ENOENT, _, Some(name)) => unsupported(format!(
            "the kernel lacks the `{name}` expression for this family"
        )),
        (libc::EOPNOTSUPP, _, Some("immediate")) => "a rule cannot lead to a base chain".into(),
        (libc::EOPNOTSUPP | libc::EINVAL, _, Some("dynset")) => {
            "the set must be dynamic, without intervals, and with timeouts if the rule gives one but not for `ct count`"
                .into()
        }
        (libc::EOPNOTSUPP, _, Some(name)) => {
            format!("the kernel does not support this use of the `{name}` expression")
        }
        (libc::EINVAL, _, Some("lookup")) => {
            "the set has other types than the rule needs, or the rule tests for a key of a map, \
             which needs Linux 6.5"
                .into()
        }
        (libc::EINVAL | libc::ERANGE | libc::EOVERFLOW, _, Some(name)) => {
            format!("the kernel refused its `{name}` expression")
        }
        (libc::ENOENT, Action::AddRule(_), _) if message != message::NEW_RULE => {
            "a chain or an object in its map does not exist".into()
        }
        (libc::ENOENT, Action::AddRule(_) | Action::DeleteRule(..), _) => match culprit.attribute {
            Some(rule::CHAIN) => "the chain does not exist".into(),
            _ => "no rule has that handle".into(),
        },
        (libc::EOPNOTSUPP, Action::AddRule(_), _) => {
            "it is not allowed in this type of chain, or on this hook".into()
        }

        (libc::ENOENT, Action::AddElements(_) | Action::DeleteElements(_), _)
            if culprit.attribute == Some(elements::SET) =>
        {
            "the set does not exist".into()
        }
        // Old kernels point at nothing: 6.1 for a missing set, and 5.10 for an element too.
        (libc::ENOENT, Action::DeleteElements(_), _) if culprit.attribute.is_none() => {
            "the set does not exist, or lacks one of the elements".into()
        }
        (libc::ENOENT, Action::AddElements(list), _) if culprit.attribute.is_none() => {
            match matches!(list.set.content, Content::Verdicts | Content::Objects(_)) {
                true => "the set does not exist, or a chain or an object of its elements".into(),
                false => "the set does not exist".into(),
            }
        }
        (libc::ENOENT, Action::DeleteElements(list), _) => {
            format!("{} is not in the set", culprit.key(&list.set))
        }
        (libc::ENOENT, Action::AddElements(list), _) if culprit.entry.is_some() => {
            format!(
                "the chain or object for {} does not exist",
                culprit.key(&list.set)
            )
        }
        (libc::EEXIST | libc::ENOTEMPTY, Action::AddElements(list), _)
            if list.set.has_intervals() =>
        {
            format!("{} overlaps an element of the set", culprit.key(&list.set))
        }
        (libc::EBUSY, Action::AddElements(_) | Action::DeleteElements(_), _)
            if culprit.entry.is_none() =>
        {
            "the set is constant and in use".into()
        }
        (libc::EEXIST | libc::EBUSY, Action::AddElements(list), _) => {
            let cause = format!("{} is in the set already", culprit.key(&list.set));
            *kind = ErrorKind::Exists;
            cause
        }
        (libc::ENFILE, Action::AddElements(list), _) => format!(
            "the set is full at {}: give it a larger size",
            culprit.key(&list.set)
        ),
        (libc::EINVAL, Action::AddElements(list) | Action::DeleteElements(list), _) => {
            format!(
                "{} does not fit the types or flags of the kernel's set",
                culprit.key(&list.set)
            )
        }

        (libc::ENOENT, Action::AddChain(new), _) if culprit.attribute == Some(chain::TYPE) => {
            let kind = new
                .base()
                .map_or(ChainType::Filter, |base| base.kind)
                .name();
            unsupported(format!(
                "the kernel lacks chains of type {kind} for this family"
            ))
        }
        (libc::ENOENT | libc::ENODEV, Action::AddChain(_), _) => {
            "a device does not exist, or the kernel lacks this type of chain".into()
        }
        (libc::EINVAL, Action::AddChain(new), _)
            if new
                .base()
                .is_some_and(|base| base.devices.iter().any(|name| name.ends_with('*'))) =>
        {
            unsupported("the kernel cannot choose devices by a prefix".into())
        }
        (libc::EOPNOTSUPP, Action::AddChain(_), _) => {
            "this type of chain cannot have this hook or priority, or the chain exists with another"
                .into()
        }
        (libc::EOPNOTSUPP, Action::AddTable { .. }, _) => {
            "the kernel lacks this family, or these flags of a table".into()
        }
        (libc::EOPNOTSUPP, Action::AddSet(_), _) => {
            "the kernel has no kind of set with these flags together".into()
        }
        (libc::ENOENT | libc::ENODEV, Action::AddObject(_), _) if message == message::NEW_FLOWTABLE => match culprit.attribute {
            Some(_) => "a device does not exist".into(),
            None => "a device does not exist, or the kernel lacks flowtables (CONFIG_NF_FLOW_TABLE_INET)".into(),
        },
        (libc::EEXIST, Action::AddObject(_), _) if message == message::NEW_FLOWTABLE && culprit.attribute.is_none() => {
            "it exists already, or another flowtable of the table has one of its devices".into()
        }
        (libc::ENOENT, Action::AddObject(new), _) if new.kind == ObjectKind::CT_HELPER => {
            unsupported("the kernel has no helper of this name for this protocol and family".into())
        }
        (libc::ENOENT, Action::AddSet(_) | Action::AddObject(_), _) => {
            unsupported("the kernel lacks this kind of state".into())
        }
        (libc::ENOENT, ..) => "it does not exist".into(),
        (libc::EEXIST, ..) => "it exists already".into(),
        (libc::EBUSY, ..) => "a rule or an element still uses it".into(),
        _ => return None,
    })
}
