//! Things with state: inside a rule or an element, or as named objects of a table.

use std::time::Duration;

use super::{CounterId, Flowtable, Name, Settings};

/// State that the kernel changes as packets pass. It takes no part in comparisons, so a rule read
/// back equals the rule that was built.
#[derive(Clone, Copy, Debug, Default)]
pub struct Live<T>(pub T);

impl<T> PartialEq for Live<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Live<T> {}

/// What a counter has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Counter {
    /// The packets.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// A token bucket. Its rule goes on while traffic stays within the rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Limit {
    /// How much may pass in each period.
    pub rate: u64,
    /// The period, in whole seconds. `nft` knows a second, a minute, an hour, a day and a week.
    pub per: Duration,
    /// How much may pass at once.
    pub burst: u32,
    /// Whether bytes are counted, and not packets.
    pub bytes: bool,
    /// Whether the rule goes on for the traffic beyond the rate instead.
    pub over: bool,
}

impl Limit {
    /// So many packets in each period, in bursts of up to five.
    pub fn packets(rate: u64, per: Duration) -> Self {
        Self {
            rate,
            per,
            burst: 5,
            bytes: false,
            over: false,
        }
    }

    /// So many bytes in each period.
    pub fn bytes(rate: u64, per: Duration) -> Self {
        Self {
            rate,
            per,
            burst: 0,
            bytes: true,
            over: false,
        }
    }

    /// Sets the burst. For packets, 0 stands for the kernel's default of five.
    pub fn burst(self, burst: u32) -> Self {
        Self {
            burst: if burst == 0 && !self.bytes { 5 } else { burst },
            ..self
        }
    }

    /// Matches the traffic beyond the rate instead.
    pub fn over(self) -> Self {
        Self { over: true, ..self }
    }
}

/// A budget of bytes. Its rule goes on until the budget is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Quota {
    /// The budget.
    pub bytes: u64,
    /// Whether the rule goes on only once it is spent instead.
    pub over: bool,
    /// How much is spent.
    pub used: Live<u64>,
}

impl Quota {
    /// Matches the first `bytes` bytes.
    pub fn until(bytes: u64) -> Self {
        Self {
            bytes,
            over: false,
            used: Live(0),
        }
    }

    /// Matches all but the first `bytes` bytes.
    pub fn over(bytes: u64) -> Self {
        Self {
            over: true,
            ..Self::until(bytes)
        }
    }
}

/// The kind of a named object. Objects of different kinds may share a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectKind(pub(crate) u32);

impl ObjectKind {
    /// A counter.
    pub const COUNTER: Self = Self(1);
    /// A quota.
    pub const QUOTA: Self = Self(2);
    /// A connection-tracking helper.
    pub const CT_HELPER: Self = Self(3);
    /// A rate limit.
    pub const LIMIT: Self = Self(4);
    /// A policy of connection timeouts.
    pub const CT_TIMEOUT: Self = Self(7);
    /// A security label.
    pub const SECMARK: Self = Self(8);
    /// An expected connection.
    pub const CT_EXPECTATION: Self = Self(9);
    /// The settings of a SYN proxy.
    pub const SYNPROXY: Self = Self(10);
    /// A [`Flowtable`]. The kernel has no number for this kind, but messages of its own.
    pub const FLOWTABLE: Self = Self(u32::MAX);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Counter(Live<Counter>),
    Quota(Quota),
    Limit(Limit),
    Flowtable(Flowtable),
    /// Any other kind, as the kernel's attributes.
    Attributes(Settings),
    /// Why the settings that it was built with make no sense. A commit reports that.
    Invalid(String),
}

/// A named counter, quota, limit, flowtable or other object, which several rules can share.
///
/// Add it with [`Table::add_named`](crate::Table::add_named), and use it with
/// [`Rule::apply`](crate::Rule::apply).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub(crate) name: Name,
    pub(crate) kind: ObjectKind,
    pub(crate) body: Body,
    pub(crate) comment: Option<Name>,
}

/// The kind and the name of an [`Object`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(pub(crate) Name, pub(crate) ObjectKind);

impl ObjectId {
    /// Refers to the object of this kind and name.
    pub fn new(kind: ObjectKind, name: impl AsRef<str>) -> Self {
        Self(name.as_ref().into(), kind)
    }

    /// The kind.
    pub fn kind(&self) -> ObjectKind {
        self.1
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for ObjectId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl From<&ObjectId> for ObjectId {
    fn from(id: &ObjectId) -> Self {
        id.clone()
    }
}

impl From<&CounterId> for ObjectId {
    fn from(id: &CounterId) -> Self {
        Self(id.0.clone(), ObjectKind::COUNTER)
    }
}

impl Object {
    pub(crate) fn new(name: impl AsRef<str>, kind: ObjectKind, body: Body) -> Self {
        Self {
            name: name.as_ref().into(),
            kind,
            body,
            comment: None,
        }
    }

    /// A counter. [`Table::add_counter`](crate::Table::add_counter) is short for adding one.
    pub fn new_counter(name: impl AsRef<str>) -> Self {
        Self::new(name, ObjectKind::COUNTER, Body::Counter(Live::default()))
    }

    /// A budget of bytes that rules share.
    pub fn quota(name: impl AsRef<str>, quota: Quota) -> Self {
        Self::new(name, ObjectKind::QUOTA, Body::Quota(quota))
    }

    /// A rate limit that rules share.
    pub fn limit(name: impl AsRef<str>, limit: Limit) -> Self {
        Self::new(name, ObjectKind::LIMIT, Body::Limit(limit))
    }

    /// A flowtable. Apply it in a forward chain, to put the packet's connection on its fast path.
    pub fn flowtable(name: impl AsRef<str>, flowtable: Flowtable) -> Self {
        Self::new(name, ObjectKind::FLOWTABLE, Body::Flowtable(flowtable))
    }

    /// Sets the comment. A flowtable cannot have one.
    #[must_use]
    pub fn comment(mut self, text: impl AsRef<str>) -> Self {
        self.comment = Some(text.as_ref().into());
        self
    }

    /// The budget, and how much was spent when it was read, if it is a quota.
    pub fn get_quota(&self) -> Option<Quota> {
        match self.body {
            Body::Quota(quota) => Some(quota),
            _ => None,
        }
    }

    /// The settings, if it is a flowtable.
    pub fn get_flowtable(&self) -> Option<&Flowtable> {
        match &self.body {
            Body::Flowtable(flowtable) => Some(flowtable),
            _ => None,
        }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kind.
    pub fn kind(&self) -> ObjectKind {
        self.kind
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    /// What it had counted when it was read, if it is a counter.
    pub fn counter(&self) -> Option<Counter> {
        match self.body {
            Body::Counter(counter) => Some(counter.0),
            _ => None,
        }
    }
}
