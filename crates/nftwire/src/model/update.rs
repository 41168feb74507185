//! Changes that packets make to sets.

use std::time::Duration;

use super::rule::whole_millis;
use super::{Limit, MapId, Rule, SetId, SetRef, Statement};
use crate::expr::{Expression, Selector};
use crate::value::Key;

/// How an [`Update`] changes its set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UpdateKind {
    /// Adds the key if it is missing.
    Add,
    /// Adds the key, or restarts its timeout.
    Update,
    /// Removes the key.
    Delete,
}

/// A change that packets make to a set. If the set is full, the rule ends here.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// What is done.
    pub kind: UpdateKind,
    /// The set. An anonymous one is what `nft` calls a meter.
    pub set: SetRef,
    /// The key.
    pub key: Expression,
    /// The value, for a map.
    pub value: Option<Expression>,
    /// The element's timeout, in place of the set's.
    pub timeout: Option<Duration>,
    /// Counters and limits that each element has for itself.
    pub statements: Vec<Statement>,
}

impl Update {
    /// A change to a dynamic set, for [`Rule::change`].
    pub fn new<K: Key>(kind: UpdateKind, set: &SetId<K>, key: impl Selector<Key = K>) -> Self {
        Self {
            kind,
            set: set.reference(),
            key: key.select(),
            value: None,
            timeout: None,
            statements: Vec::new(),
        }
    }

    /// A change to a dynamic map. A key that is there keeps its value.
    pub fn of_map<K: Key, V: Key>(
        kind: UpdateKind,
        map: &MapId<K, V>,
        key: impl Selector<Key = K>,
        value: impl Selector<Key = V>,
    ) -> Self {
        Self {
            value: Some(value.select()),
            ..Self::new(kind, &map.keys(), key)
        }
    }

    /// Sets the element's timeout, in place of the set's.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(whole_millis(timeout)),
            ..self
        }
    }

    /// Gives each element its own copy of the counters, limits, quotas and `ct count` in `state`. The
    /// rule goes on only if those of the packet's element let it.
    #[must_use]
    pub fn each(self, state: Rule) -> Self {
        Self {
            statements: state.statements().to_vec(),
            ..self
        }
    }
}

impl Rule {
    /// Makes any change to a dynamic set or map. The methods below are short for the common ones.
    ///
    /// ```
    /// # use nftwire::{prelude::*, SetId, Update, UpdateKind};
    /// # let clients = SetId::new("clients");
    /// let too_many = Update::new(UpdateKind::Add, &clients, ip::SADDR).each(Rule::new().ct_count_over(20));
    /// assert_eq!(Rule::new().change(too_many).drop().to_string(), "add @clients { ip saddr ct count over 20 } drop");
    /// ```
    pub fn change(self, update: Update) -> Self {
        self.then(Statement::Update(Box::new(update)))
    }

    /// Adds the key to a dynamic set if it is missing. The rule ends if the set is full.
    pub fn add_to<K: Key>(self, set: &SetId<K>, key: impl Selector<Key = K>) -> Self {
        self.change(Update::new(UpdateKind::Add, set, key))
    }

    /// Adds the key to a dynamic set, or restarts its timeout. The rule ends if the set is full.
    pub fn update<K: Key>(self, set: &SetId<K>, key: impl Selector<Key = K>) -> Self {
        self.change(Update::new(UpdateKind::Update, set, key))
    }

    /// Like [`update`](Self::update), with a timeout in place of the set's.
    pub fn update_for<K: Key>(
        self,
        set: &SetId<K>,
        key: impl Selector<Key = K>,
        timeout: Duration,
    ) -> Self {
        self.change(Update::new(UpdateKind::Update, set, key).timeout(timeout))
    }

    /// Like [`update`](Self::update), for a map. A key that is there keeps its value.
    pub fn update_map<K: Key, V: Key>(
        self,
        map: &MapId<K, V>,
        key: impl Selector<Key = K>,
        value: impl Selector<Key = V>,
    ) -> Self {
        self.change(Update::of_map(UpdateKind::Update, map, key, value))
    }

    /// Removes the key from a dynamic set.
    pub fn delete_from<K: Key>(self, set: &SetId<K>, key: impl Selector<Key = K>) -> Self {
        self.change(Update::new(UpdateKind::Delete, set, key))
    }

    /// Like [`limit`](Self::limit), with a bucket for each key, kept in a dynamic set.
    pub fn limit_each<K: Key>(
        self,
        set: &SetId<K>,
        key: impl Selector<Key = K>,
        limit: Limit,
    ) -> Self {
        self.change(Update::new(UpdateKind::Update, set, key).each(Self::new().limit(limit)))
    }
}
