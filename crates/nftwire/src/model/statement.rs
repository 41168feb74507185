//! The steps of a rule.

use std::sync::Arc;
use std::time::Duration;

use super::{ChainId, Counter, Limit, Live, Nat, ObjectKind, Quota, Rule, SetRef, Update};
use crate::expr::{Expression, Instruction, Match, Operand};
use crate::netlink::{NESTED, Writer};
use crate::value::LogFlags;

/// One step of a rule. Steps run in order, until a condition fails or a verdict is reached.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Statement {
    /// A condition.
    Match(Match),
    /// A verdict.
    Verdict(Verdict),
    /// The verdict that a map holds for a key. The rule ends if it holds none.
    Vmap(Expression, SetRef),
    /// Gives the field that comes first the value that comes second.
    Set(Expression, Expression),
    /// A change to a set.
    Update(Box<Update>),
    /// Address translation.
    Nat(Box<Nat>),
    /// Drops the packet and tells its sender.
    Reject(Reject),
    /// Counts.
    Counter(Live<Counter>),
    /// A rate limit.
    Limit(Limit),
    /// A budget of bytes.
    Quota(Quota),
    /// Holds while at most `count` connections have passed here and still live.
    ConnLimit {
        /// The bound.
        count: u32,
        /// Whether it holds beyond the bound instead.
        over: bool,
    },
    /// Remembers how long ago a packet last passed.
    Last(Live<Option<Duration>>),
    /// Logs the packet.
    Log(Box<Log>),
    /// Exempts the packet from connection tracking.
    Notrack,
    /// Applies a named object.
    Object(ObjectKind, Arc<str>),
    /// Applies the named object that a map holds for a key.
    ObjectMap(Expression, SetRef),
    /// Sends a copy to a gateway, a device, or a gateway on a device.
    Dup {
        /// The gateway's address.
        gateway: Option<Box<Expression>>,
        /// The device's index.
        device: Option<Box<Expression>>,
    },
    /// Sends the packet out of the device with this index.
    Fwd(Expression),
    /// Runs an anonymous chain.
    Chain {
        /// Entered by `goto`, or else by `jump`.
        goto: bool,
        /// Its rules.
        rules: Vec<Rule>,
    },
    /// Like `Set`, for raw payload, and leaves checksums as they are.
    Overwrite(Expression, Expression),
    /// Any other statement that this crate understands, such as `queue`.
    Instruction(Box<Instruction>),
    /// A kernel expression that this crate does not model.
    Raw(Box<RawExpression>),
}

/// Calls `$each` on the outermost expressions of a statement, borrowed as `$borrow` says.
macro_rules! expressions {
    ($statement:expr, $each:expr, $($borrow:tt)+) => {
        match $statement {
            Self::Match(Match { expression, .. })
            | Self::Vmap(expression, _)
            | Self::ObjectMap(expression, _)
            | Self::Fwd(expression) => $each(expression),
            Self::Set(target, value) | Self::Overwrite(target, value) => [target, value].into_iter().for_each($each),
            Self::Update(update) => {
                let Update { key, value, .. } = $($borrow)+ **update;
                std::iter::once(key).chain(value).for_each($each);
            }
            Self::Nat(nat) => {
                let Nat { address, port, .. } = $($borrow)+ **nat;
                for span in [address, port].into_iter().flatten() {
                    std::iter::once($($borrow)+ span.first).chain($($borrow)+ span.last).for_each(&mut $each);
                }
            }
            Self::Instruction(instruction) => ($($borrow)+ instruction.operands).into_iter().for_each($each),
            Self::Dup { gateway, device } => {
                [gateway, device].into_iter().flatten().for_each(|boxed| $each($($borrow)+ **boxed));
            }
            _ => {}
        }
    };
}

impl Statement {
    /// Whether, as part of an element, it does more than count.
    pub(crate) fn is_limit(&self) -> bool {
        !matches!(self, Self::Counter(_) | Self::Last(_))
    }

    /// Visits every expression, but not those of an anonymous chain.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Expression)) {
        let mut each = |expression: &'a Expression| expression.walk(visit);
        expressions!(self, each, &);
    }

    pub(crate) fn walk_mut(&mut self, visit: &mut impl FnMut(&mut Expression)) {
        let mut each = |expression: &mut Expression| expression.walk_mut(visit);
        expressions!(self, each, &mut);
    }

    /// Visits the sets that the statement uses, but not those of an anonymous chain.
    pub(crate) fn sets<'a>(&'a self, visit: &mut impl FnMut(&'a SetRef)) {
        match self {
            Self::Match(Match {
                operand: Operand::Set(set),
                ..
            })
            | Self::Vmap(_, set)
            | Self::ObjectMap(_, set) => visit(set),
            Self::Update(update) => visit(&update.set),
            _ => {}
        }
        self.walk(&mut |expression| {
            if let Expression::Map(_, set) = expression {
                visit(set);
            }
        });
    }
}

/// What becomes of a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It leaves this base chain, and goes on to the next.
    Accept,
    /// It is dropped.
    Drop,
    /// It goes on to the next rule.
    Continue,
    /// It goes back to the rule after the last `jump`.
    Return,
    /// It runs through another chain, and then comes back.
    Jump(ChainId),
    /// It runs through another chain, and does not come back to this one.
    Goto(ChainId),
}

impl Verdict {
    /// `jump chain`.
    pub fn jump(chain: &ChainId) -> Self {
        Self::Jump(chain.clone())
    }

    /// `goto chain`.
    pub fn goto(chain: &ChainId) -> Self {
        Self::Goto(chain.clone())
    }

    /// The name of the chain that it leads to.
    pub fn chain(&self) -> Option<&str> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain.name()),
            _ => None,
        }
    }
}

/// What the sender of a rejected packet is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reject {
    /// No route, by ICMP of the packet's own IP version.
    NoRoute,
    /// Port unreachable, likewise. Clients see "connection refused".
    PortUnreachable,
    /// Host unreachable, likewise.
    HostUnreachable,
    /// Administratively prohibited, likewise.
    AdminProhibited,
    /// A TCP reset. The rule then applies only to TCP.
    TcpReset,
    /// This ICMP code. The rule then applies only to IPv4.
    Icmp(u8),
    /// This ICMPv6 code. The rule then applies only to IPv6.
    Icmpv6(u8),
}

impl Reject {
    /// The reasons that both IP versions have, in the kernel's order, with their ICMP and ICMPv6 codes.
    pub(crate) const COMMON: [(Self, u8, u8); 4] = [
        (Self::NoRoute, 0, 0),
        (Self::PortUnreachable, 3, 4),
        (Self::HostUnreachable, 1, 3),
        (Self::AdminProhibited, 13, 1),
    ];
}

/// The severity of a log line, as in syslog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LogLevel {
    /// The system is unusable.
    Emerg,
    /// Act at once.
    Alert,
    /// Critical.
    Crit,
    /// An error.
    Err,
    /// A warning.
    #[default]
    Warn,
    /// Normal but notable.
    Notice,
    /// Information.
    Info,
    /// For debugging.
    Debug,
    /// To the audit log instead.
    Audit,
}

impl LogLevel {
    pub(crate) const ALL: [Self; 9] = {
        use LogLevel::*;
        [Emerg, Alert, Crit, Err, Warn, Notice, Info, Debug, Audit]
    };
}

/// How a packet is logged: to the kernel's log, or to an nflog group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Log {
    /// Text before each line, of at most 127 bytes.
    pub prefix: Option<Arc<str>>,
    /// The severity in the kernel's log.
    pub level: LogLevel,
    /// The nflog group that gets the packet instead.
    pub group: Option<u16>,
    pub(crate) snap_len: u32,
    pub(crate) queue_threshold: u16,
    pub(crate) flags: u32,
}

impl Log {
    /// A warning in the kernel's log.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the text before each line.
    pub fn prefix(self, text: impl AsRef<str>) -> Self {
        Self {
            prefix: Some(text.as_ref().into()).filter(|text: &Arc<str>| !text.is_empty()),
            ..self
        }
    }

    /// Logs to the kernel's log with this severity.
    pub fn level(self, level: LogLevel) -> Self {
        Self {
            level,
            group: None,
            ..self
        }
    }

    /// Logs to an nflog group.
    pub fn group(self, group: u16) -> Self {
        Self {
            group: Some(group),
            level: LogLevel::default(),
            flags: 0,
            ..self
        }
    }

    /// Sets what else a line of the kernel's log shows.
    pub fn flags(self, flags: LogFlags) -> Self {
        Self {
            flags: flags.0,
            ..self
        }
    }

    /// Sets how many bytes of a packet the nflog group gets.
    pub fn snap_len(self, snap_len: u32) -> Self {
        Self { snap_len, ..self }
    }

    /// Sets how many packets the kernel gathers before it wakes the nflog group.
    pub fn queue_threshold(self, queue_threshold: u16) -> Self {
        Self {
            queue_threshold,
            ..self
        }
    }
}

/// One expression as the kernel takes it: the escape hatch for what this crate does not model.
///
/// Registers are the caller's to choose. No value stays in them across other statements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct RawExpression {
    /// The kernel's name for it, such as `tunnel`.
    pub name: Arc<str>,
    /// Its netlink attributes, encoded.
    pub data: Vec<u8>,
}

impl RawExpression {
    /// An expression with no attributes yet.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            name: name.as_ref().into(),
            data: Vec::new(),
        }
    }

    /// Appends an attribute, numbered as in `linux/netfilter/nf_tables.h`. Numbers are big-endian.
    pub fn attribute(mut self, kind: u16, payload: impl AsRef<[u8]>) -> Self {
        let mut writer = Writer::default();
        self.data
            .extend_from_slice(writer.put(kind, payload.as_ref()).bytes());
        self
    }

    /// Appends an attribute that holds those which `fill` appends.
    ///
    /// ```
    /// # use nftwire::RawExpression;
    /// let seven = RawExpression::new("immediate")
    ///     .attribute(1, 1_u32.to_be_bytes())
    ///     .nested(2, |data| data.attribute(1, [7]));
    /// ```
    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NESTED, fill(Self::new("")).data)
    }

    /// Whether it may refer to something of this name.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        self.data
            .windows(name.len() + 1)
            .any(|bytes| bytes.strip_suffix(&[0]) == Some(name.as_bytes()))
    }
}
