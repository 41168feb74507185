//! Rules, and how they are built.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::{
    ChainId, Context, Counter, CounterId, Limit, Live, Log, Map, MapId, Name, Nat, NatKind,
    NatTarget, ObjectId, Origin, Quota, RawExpression, Reject, RuleHandle, SetRef, Statement,
    Verdict,
};
use crate::expr::fields::meta;
use crate::expr::{Expr, Instruction, IntoExpr, Kind, List, Match, Selector};
use crate::netlink::Attributes;
use crate::value::{IpVersion, Key, NatFlags, Scalar};

/// Conditions and actions, which run in the order in which they are added.
///
/// A field implies a test for its protocol: [`tcp::DPORT`](crate::tcp::DPORT) matches only TCP.
/// Building cannot fail; what makes no sense is reported at commit. Two rules are equal if their
/// statements and comments are, whatever their handles and counters. A rule that was read back also
/// equals each rule that its table would make the same of, such as one that reads `ip ttl` as
/// [raw payload](crate::payload).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Rule {
    pub(crate) statements: Arc<Vec<Statement>>,
    pub(crate) comment: Option<Name>,
    pub(crate) handle: Option<RuleHandle>,
    pub(crate) origin: Option<Arc<Origin>>,
    pub(super) context: Context,
}

/// Rounds a timeout up to a multiple of 20 ms. The kernel stores it in clock ticks, and every tick
/// length divides 20 ms, so it reads back unchanged.
pub(crate) fn whole_millis(duration: Duration) -> Duration {
    Duration::from_millis(
        (duration.as_nanos().div_ceil(20_000_000).max(1) * 20).min(u64::MAX.into()) as u64,
    )
}

impl Rule {
    /// A rule that matches everything and does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends any statement, such as one of a rule that was read back.
    pub fn then(mut self, statement: Statement) -> Self {
        self.context
            .push(Arc::make_mut(&mut self.statements), statement);
        self
    }

    /// Goes on only if the condition holds.
    pub fn when(self, condition: Match) -> Self {
        self.then(Statement::Match(condition))
    }

    /// Goes on only for packets of one IP version, in an inet table.
    pub fn when_version(self, version: IpVersion) -> Self {
        self.when(meta::NFPROTO.eq(version))
    }

    /// Takes the verdict that the map holds for the key, or else goes on to the next rule.
    pub fn vmap<K: Key>(self, key: impl Selector<Key = K>, map: &MapId<K, Verdict>) -> Self {
        self.then(Statement::Vmap(key.select(), map.reference()))
    }

    /// Like [`vmap`](Self::vmap), with an anonymous map in the rule.
    pub fn vmap_of<K: Key>(
        self,
        key: impl Selector<Key = K>,
        entries: impl IntoIterator<Item = (K, Verdict)>,
    ) -> Self {
        let mut map = Map::verdicts("", &key);
        map.extend(entries);
        self.vmap_inline(key, map)
    }

    /// Like [`vmap_of`](Self::vmap_of), for a map with ranges, a catch-all or counters. Its name is
    /// not used.
    pub fn vmap_inline<K: Key>(self, key: impl Selector<Key = K>, map: Map<K, Verdict>) -> Self {
        self.then(Statement::Vmap(key.select(), SetRef::anonymous(map.into())))
    }

    /// Applies a named object: counts in a counter, goes on only within a quota or a limit, gives the
    /// connection a helper or timeouts, or adds it to a flowtable.
    pub fn apply(self, object: impl Into<ObjectId>) -> Self {
        let ObjectId(name, kind) = object.into();
        self.then(Statement::Object(kind, name))
    }

    /// Applies the object that the map holds for the key. The rule ends if it holds none.
    pub fn apply_map<K: Key>(self, key: impl Selector<Key = K>, map: &MapId<K, ObjectId>) -> Self {
        self.then(Statement::ObjectMap(key.select(), map.reference()))
    }

    /// Like [`apply_map`](Self::apply_map), with an anonymous map in the rule. Its name is not used.
    pub fn apply_inline<K: Key>(self, key: impl Selector<Key = K>, map: Map<K, ObjectId>) -> Self {
        self.then(Statement::ObjectMap(
            key.select(),
            SetRef::anonymous(map.into()),
        ))
    }

    /// Overwrites the TCP option with this number with padding. Needs Linux 5.18.
    pub fn reset_tcp_option(self, kind: u8) -> Self {
        self.instruction(
            Kind::ResetTcpOption.with([kind.into(), List::TcpOptions as u32]),
            Vec::new(),
        )
    }

    /// Writes [raw payload](crate::payload) and mends no checksum, as `@nh,OFFSET,LENGTH set` does in `nft`.
    pub fn overwrite<T: Scalar>(self, bytes: Expr<T>, value: impl IntoExpr<T>) -> Self {
        self.then(Statement::Overwrite(bytes.0, value.into_expression()))
    }

    /// Sets a mark or a header field, and mends checksums. For raw payload and for `th` and `udplite`,
    /// `nft` has no text that mends them too.
    pub fn set<T: Scalar>(self, field: Expr<T>, value: impl IntoExpr<T>) -> Self {
        self.then(Statement::Set(field.0, value.into_expression()))
    }

    /// Counts the packets that get this far. [`get_counter`](Self::get_counter) reads the count.
    pub fn counter(self) -> Self {
        self.then(Statement::Counter(Live::default()))
    }

    /// Counts in a named counter.
    pub fn count_in(self, counter: &CounterId) -> Self {
        self.apply(counter)
    }

    /// Goes on only within a rate.
    pub fn limit(self, limit: Limit) -> Self {
        self.then(Statement::Limit(limit))
    }

    /// Goes on only within a budget of bytes.
    pub fn quota(self, quota: Quota) -> Self {
        self.then(Statement::Quota(quota))
    }

    /// Goes on only while at most `count` connections have passed here and still live. For a bound on
    /// each client, see [`change`](Self::change).
    pub fn ct_count(self, count: u32) -> Self {
        self.then(Statement::ConnLimit { count, over: false })
    }

    /// The opposite of [`ct_count`](Self::ct_count).
    pub fn ct_count_over(self, count: u32) -> Self {
        self.then(Statement::ConnLimit { count, over: true })
    }

    /// Remembers when a packet last got this far. Needs Linux 5.14.
    pub fn last(self) -> Self {
        self.then(Statement::Last(Live(None)))
    }

    /// Logs the packet.
    pub fn log(self, log: Log) -> Self {
        self.then(Statement::Log(Box::new(log)))
    }

    /// Exempts the packet from connection tracking, in a chain of [`Priority::RAW`](crate::Priority::RAW).
    pub fn notrack(self) -> Self {
        self.then(Statement::Notrack)
    }

    /// Translates the destination, and accepts.
    pub fn dnat(self, to: impl NatTarget) -> Self {
        self.dnat_with(to, NatFlags::default())
    }

    /// Like [`dnat`](Self::dnat), with options.
    pub fn dnat_with(self, to: impl NatTarget, flags: NatFlags) -> Self {
        self.nat(NatKind::Dnat, to, flags)
    }

    /// Translates the source, and accepts.
    pub fn snat(self, to: impl NatTarget) -> Self {
        self.snat_with(to, NatFlags::default())
    }

    /// Like [`snat`](Self::snat), with options.
    pub fn snat_with(self, to: impl NatTarget, flags: NatFlags) -> Self {
        self.nat(NatKind::Snat, to, flags)
    }

    /// Translates the source to the address of the leaving interface, and accepts.
    pub fn masquerade(self) -> Self {
        self.masquerade_with(NatFlags::default())
    }

    /// Like [`masquerade`](Self::masquerade), with options.
    pub fn masquerade_with(self, flags: NatFlags) -> Self {
        self.nat(NatKind::Masquerade, (), flags)
    }

    /// Like [`masquerade`](Self::masquerade), with source ports from a range.
    pub fn masquerade_to(self, ports: RangeInclusive<u16>) -> Self {
        self.nat(NatKind::Masquerade, ports, NatFlags::default())
    }

    /// Translates the destination to this host, and accepts.
    pub fn redirect(self) -> Self {
        self.nat(NatKind::Redirect, (), NatFlags::default())
    }

    /// Like [`redirect`](Self::redirect), to another port.
    pub fn redirect_to(self, port: impl IntoExpr<u16>) -> Self {
        self.nat(
            NatKind::Redirect,
            Expr::<u16>::new(port.into_expression()),
            NatFlags::default(),
        )
    }

    /// Any translation, such as a redirect to a range of ports with options. The methods above are
    /// short for the common ones.
    pub fn nat(self, kind: NatKind, to: impl NatTarget, flags: NatFlags) -> Self {
        let (address, port) = to.spans();
        self.then(Statement::Nat(Box::new(Nat {
            kind,
            address,
            port,
            flags,
            only: None,
        })))
    }

    /// Drops the packet, and answers "port unreachable".
    pub fn reject(self) -> Self {
        self.reject_with(Reject::PortUnreachable)
    }

    /// Drops the packet, and answers as given.
    pub fn reject_with(self, answer: Reject) -> Self {
        self.then(Statement::Reject(answer))
    }

    /// Ends with a verdict.
    pub fn verdict(self, verdict: Verdict) -> Self {
        self.then(Statement::Verdict(verdict))
    }

    /// Ends with [`Verdict::Accept`].
    pub fn accept(self) -> Self {
        self.verdict(Verdict::Accept)
    }

    /// Ends with [`Verdict::Drop`].
    pub fn drop(self) -> Self {
        self.verdict(Verdict::Drop)
    }

    /// Ends with [`Verdict::Return`].
    pub fn ret(self) -> Self {
        self.verdict(Verdict::Return)
    }

    /// Ends with [`Verdict::Jump`].
    pub fn jump(self, chain: &ChainId) -> Self {
        self.verdict(Verdict::jump(chain))
    }

    /// Ends with [`Verdict::Goto`].
    pub fn goto(self, chain: &ChainId) -> Self {
        self.verdict(Verdict::goto(chain))
    }

    /// Like [`jump`](Self::jump), to an anonymous chain of these rules. Needs Linux 5.9.
    pub fn jump_inline(self, rules: impl IntoIterator<Item = Self>) -> Self {
        self.then(Statement::Chain {
            goto: false,
            rules: rules.into_iter().collect(),
        })
    }

    /// Likewise for [`goto`](Self::goto).
    pub fn goto_inline(self, rules: impl IntoIterator<Item = Self>) -> Self {
        self.then(Statement::Chain {
            goto: true,
            rules: rules.into_iter().collect(),
        })
    }

    /// Appends a kernel expression that this crate does not model.
    pub fn raw(self, expression: RawExpression) -> Self {
        self.then(
            match Instruction::from_raw(&expression.name, Attributes(&expression.data)) {
                Some(known) => Statement::Instruction(Box::new(known)),
                None => Statement::Raw(Box::new(expression)),
            },
        )
    }

    /// Sets the comment. The kernel takes 253 bytes, and `nft` loads 128.
    pub fn comment(mut self, text: impl AsRef<str>) -> Self {
        self.comment = Some(text.as_ref().into());
        self
    }

    /// The steps, without the protocol tests that their fields imply.
    pub fn statements(&self) -> &[Statement] {
        &self.statements
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    /// The kernel's handle, if the rule was read back.
    pub fn handle(&self) -> Option<RuleHandle> {
        self.handle
    }

    /// What the rule's first counter had seen when it was read.
    pub fn get_counter(&self) -> Option<Counter> {
        Counter::first_in(&self.statements)
    }

    /// Whether it holds raw expressions. A rule that is read back is understood whole, or else is
    /// all raw: it can then be compared and deleted, copied unless it has an anonymous set, and
    /// prints as a comment.
    pub fn is_opaque(&self) -> bool {
        self.statements
            .iter()
            .any(|statement| matches!(statement, Statement::Raw(_)))
    }

    pub(crate) fn from_parts(statements: Vec<Statement>, context: Context) -> Self {
        Self {
            statements: Arc::new(statements),
            comment: None,
            handle: None,
            origin: None,
            context,
        }
        .compacted()
    }

    pub(crate) fn compacted(mut self) -> Self {
        if let Some(statements) = Arc::get_mut(&mut self.statements) {
            statements.shrink_to_fit();
        }
        self
    }

    /// Visits every statement, also those of anonymous chains.
    pub(crate) fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Statement)) {
        for statement in self.statements() {
            visit(statement);
            if let Statement::Chain { rules, .. } = statement {
                rules.iter().for_each(|rule| rule.walk(visit));
            }
        }
    }
}

impl Counter {
    pub(crate) fn first_in(statements: &[Statement]) -> Option<Self> {
        statements.iter().find_map(|statement| match statement {
            Statement::Counter(counter) => Some(counter.0),
            _ => None,
        })
    }
}
