//! Statements and rules.

use std::fmt::{self, Display, Formatter};

use super::value::range;
use super::{comment, duration, flag_names, from_fn, name, optional, quoted, separated};
use crate::expr::{Base, Checksum, Expr, Expression, Field, Header, Match, Operand};
use crate::model::{
    Content, Context, Family, Link, LocalNames, Log, LogLevel, Nat, NatKind, Needs, ObjectKind,
    Reject, Rule, SetRef, Sets, Span, Statement, Update, UpdateKind, Verdict,
};
use crate::value::{DataType, IpVersion, NatFlags, Proto};

/// What the text of a rule depends on besides the rule.
#[derive(Clone, Copy)]
pub(super) struct Printer<'a> {
    pub family: Option<Family>,
    pub sets: &'a dyn Sets,
    /// Whether elements keep their order wherever `nft` would list it.
    pub keep_order: bool,
    pub names: &'a LocalNames,
}

pub(super) const ALONE: Printer<'static> = Printer {
    family: None,
    sets: &(),
    keep_order: false,
    names: &LocalNames(None),
};

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        ALONE.rule(self).fmt(f)
    }
}

impl Display for Statement {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        ALONE.statement(f, self)
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Accept => "accept",
            Self::Drop => "drop",
            Self::Continue => "continue",
            Self::Return => "return",
            Self::Jump(_) => "jump",
            Self::Goto(_) => "goto",
        })?;
        optional(" ", self.chain().map(name), "").fmt(f)
    }
}

impl<'a> Printer<'a> {
    pub fn rule(mut self, rule: &'a Rule) -> impl Display {
        if let Some(origin) = rule.origin.as_ref().filter(|it| it.names.0.is_some()) {
            self.names = &origin.names;
        }
        from_fn(move |f| {
            // Without `continue`, `nft` would take the comment for the chain's.
            match rule.statements() {
                [] => f.write_str("continue")?,
                _ if rule.is_opaque() => f.write_str("# not understood: ")?,
                _ => {}
            }
            let (mut context, mut inexact) = (Context::default(), false);
            let mut listed_types = None;
            for (index, statement) in rule.statements().iter().enumerate() {
                if index > 0 {
                    f.write_str(" ")?;
                }
                let needs = Needs::of(statement);
                let network_test = self.network_test(statement, context, needs);
                // Once `nft` knows the network header, it refuses to imply a tag.
                if needs.link == Link::Tagged
                    && context.link < Link::Tagged
                    && (context.network.is_some() || network_test.is_some())
                {
                    f.write_str("ether type vlan ")?;
                }
                optional("", network_test, " ").fmt(f)?;
                let unproved = needs.transport.filter(|_| {
                    context.transport.is_none() && wants_protocol_first(statement, self.sets)
                });
                if let Some(protocol) = unproved.map(Proto::from) {
                    write!(f, "meta l4proto {protocol} ")?;
                }
                // After a test for several types of message, `nft` implies no narrower one.
                if let Some(field) = listed_types
                    && !context.messages.are_among(needs.messages)
                {
                    write!(
                        f,
                        "{} ",
                        Expr::<u8>::new(Expression::Field(field)).eq(needs.messages.types())
                    )?;
                }
                listed_types = listed_types.or(lists_message_types(statement));
                match statement {
                    // `nft` wants `tproxy` to repeat an IP version that the rule has tested for.
                    Statement::Nat(nat) if nat.kind == NatKind::Tproxy => {
                        self.nat(f, nat, context.version())?
                    }
                    _ => self.statement(f, statement)?,
                }
                context.pass(statement, needs);
                inexact |= rule
                    .origin
                    .as_ref()
                    .is_some_and(|it| mends_more_than_its_text(statement, context, it.family));
            }
            optional(" ", rule.get_comment().map(comment), "").fmt(f)?;
            if inexact {
                f.write_str(" # not exact: the rule also mends checksums")?;
            }
            Ok(())
        })
    }

    /// An implied test for the network header that must be spelled out, because `nft` would imply a
    /// test of `ether type` in its place, which tagged frames fail. It does so once a rule has read
    /// the Ethernet header, and in a bridge table for all but the fields of IP itself.
    fn network_test(self, statement: &Statement, context: Context, needs: Needs) -> Option<Match> {
        let family = self
            .family
            .filter(|family| matches!(family, Family::Bridge | Family::Netdev | Family::Inet))?;
        let mut reads_ip = false;
        statement.walk(&mut |expression| {
            reads_ip |= matches!(expression, Expression::Field(field) if matches!(field.header(), Some(Header::Ip | Header::Ip6)))
        });
        let by_ether_type =
            context.link.max(needs.link) != Link::Any || family == Family::Bridge && !reads_ip;
        context
            .network_test(needs, family)
            .filter(|_| by_ether_type)
    }

    fn statement(self, f: &mut Formatter<'_>, statement: &Statement) -> fmt::Result {
        match statement {
            Statement::Match(condition) => self.condition(f, condition),
            Statement::Verdict(verdict) => verdict.fmt(f),
            Statement::Vmap(key, map) => write!(f, "{} vmap {}", self.key(key, map), self.set(map)),
            Statement::Set(target, value) | Statement::Overwrite(target, value) => {
                // `nft` takes the short names of meta fields only in conditions.
                let short =
                    matches!(target, Expression::Field(field) if !field.name().contains(' '));
                let types = target.data_type(self.sets);
                write!(
                    f,
                    "{}{target} set {}",
                    if short { "meta " } else { "" },
                    self.expression(value, types.as_slice())
                )
            }
            Statement::Update(update) => self.update(f, update),
            Statement::Nat(nat) => self.nat(f, nat, None),
            Statement::Reject(answer) => self.reject(f, *answer),
            Statement::Counter(counter) if counter.0.packets == 0 && counter.0.bytes == 0 => {
                f.write_str("counter")
            }
            Statement::Counter(counter) => write!(f, "counter {}", counter.0),
            Statement::Limit(limit) => write!(f, "limit {limit}"),
            Statement::Quota(quota) => write!(f, "quota {quota}"),
            Statement::ConnLimit { count, over } => {
                write!(f, "ct count {}{count}", if *over { "over " } else { "" })
            }
            Statement::Last(ago) => {
                write!(f, "last{}", optional(" used ", ago.0.map(duration), ""))
            }
            Statement::Log(log) => log.fmt(f),
            Statement::Notrack => f.write_str("notrack"),
            Statement::Object(ObjectKind::FLOWTABLE, flowtable) => {
                write!(f, "flow add @{}", name(flowtable))
            }
            Statement::Object(kind, name) => write!(f, "{} {}", kind.verb(), quoted(name)),
            Statement::ObjectMap(key, map) => {
                let kind = match map.definition(self.sets).map(|map| &map.content) {
                    Some(Content::Objects(kind)) => *kind,
                    _ => ObjectKind::COUNTER,
                };
                write!(
                    f,
                    "{} {} map {}",
                    kind.verb(),
                    self.key(key, map),
                    self.set(map)
                )
            }
            Statement::Dup { gateway, device } => {
                let gateway = gateway.as_deref().map(|gateway| self.address(gateway));
                let word = if gateway.is_some() { " device " } else { " " };
                let device = device
                    .as_deref()
                    .map(|device| self.expression(device, &[DataType::IFINDEX]));
                write!(
                    f,
                    "dup to{}{}",
                    optional(" ", gateway, ""),
                    optional(word, device, "")
                )
            }
            Statement::Fwd(device) => write!(
                f,
                "fwd to {}",
                self.expression(device, &[DataType::IFINDEX])
            ),
            Statement::Chain { goto, rules } => {
                f.write_str(if *goto { "goto {" } else { "jump {" })?;
                rules
                    .iter()
                    .try_for_each(|rule| write!(f, "\n\t\t\t{}", self.rule(rule)))?;
                f.write_str("\n\t\t}")
            }
            Statement::Instruction(it) => self.call(f, it.call, &it.operands),
            Statement::Raw(raw) => write!(f, "[{}]", name(&raw.name)),
        }
    }

    fn update(self, f: &mut Formatter<'_>, update: &Update) -> fmt::Result {
        match (&update.set, update.kind) {
            (SetRef::Anonymous(meter), _) => write!(
                f,
                "meter {}{}",
                name(meter.name()),
                optional(" size ", meter.size, "")
            ),
            (set, UpdateKind::Add) => write!(f, "add {set}"),
            (set, UpdateKind::Update) => write!(f, "update {set}"),
            (set, UpdateKind::Delete) => write!(f, "delete {set}"),
        }?;
        write!(
            f,
            " {{ {}{}",
            self.key(&update.key, &update.set),
            optional(" timeout ", update.timeout.map(duration), "")
        )?;
        update
            .statements
            .iter()
            .try_for_each(|statement| write!(f, " {statement}"))?;
        let types = update
            .set
            .definition(self.sets)
            .map_or(&[][..], |map| map.value_types());
        write!(
            f,
            "{} }}",
            optional(
                " : ",
                update
                    .value
                    .as_ref()
                    .map(|value| self.expression(value, types)),
                ""
            )
        )
    }

    fn address(self, address: &'a Expression) -> impl Display {
        let v6 = matches!(address, Expression::Constant(constant) if constant.len() == 16);
        self.expression(
            address,
            if v6 {
                &[DataType::IPV6]
            } else {
                &[DataType::IPV4]
            },
        )
    }

    fn nat(self, f: &mut Formatter<'_>, nat: &Nat, tested: Option<IpVersion>) -> fmt::Result {
        f.write_str(match nat.kind {
            NatKind::Snat => "snat",
            NatKind::Dnat => "dnat",
            NatKind::Masquerade => "masquerade",
            NatKind::Redirect => "redirect",
            NatKind::Tproxy => "tproxy",
        })?;
        let version = nat.version(self.sets).or(tested);
        let mapped = nat
            .address
            .as_ref()
            .is_some_and(|span| matches!(span.first, Expression::Map(..)));
        let netmap = nat.flags.contains(NatFlags::PREFIX);
        if let Some(version) = version.filter(|_| mapped || self.family == Some(Family::Inet)) {
            write!(f, " {}", version.family())?;
        }
        f.write_str(if netmap { " prefix" } else { "" })?;
        f.write_str(if nat.address.is_some() || nat.port.is_some() {
            " to "
        } else {
            ""
        })?;
        let bracket = nat.port.is_some() && version == Some(IpVersion::V6);
        let address = |address| {
            from_fn(move |f| match address {
                &Expression::Constant(_) if bracket => write!(f, "[{}]", self.address(address)),
                _ => self.address(address).fmt(f),
            })
        };
        match &nat.address {
            Some(Span {
                first: Expression::Constant(first),
                last: Some(Expression::Constant(last)),
            }) if !bracket => {
                range(first, last, version.map(IpVersion::data_type)).fmt(f)?;
            }
            Some(Span { first, last }) => write!(
                f,
                "{}{}",
                address(first),
                optional("-", last.as_ref().map(address), "")
            )?,
            None => {}
        }
        if let Some(Span { first, last }) = &nat.port {
            let port = |port| self.expression(port, &[DataType::PORT]);
            let constant = |span: &Span| matches!(span.first, Expression::Constant(_));
            let colon = if nat.address.iter().chain(&nat.port).all(constant) {
                ":"
            } else {
                " : "
            };
            write!(
                f,
                "{colon}{}{}",
                port(first),
                optional("-", last.as_ref().map(port), "")
            )?;
        }
        let flags = flag_names(
            nat.flags.0,
            &[(4, "random"), (16, "fully-random"), (8, "persistent")],
        );
        f.write_str(if flags.clone().next().is_some() {
            " "
        } else {
            ""
        })?;
        separated(f, flags, ",")
    }

    fn reject(self, f: &mut Formatter<'_>, answer: Reject) -> fmt::Result {
        let (v4, v6, both) = match answer {
            Reject::PortUnreachable => return f.write_str("reject"),
            Reject::TcpReset => return f.write_str("reject with tcp reset"),
            Reject::Icmp(code) => return write!(f, "reject with icmp {code}"),
            Reject::Icmpv6(code) => return write!(f, "reject with icmpv6 {code}"),
            Reject::NoRoute => ("net-unreachable", "no-route", "no-route"),
            Reject::HostUnreachable => ("host-unreachable", "addr-unreachable", "host-unreachable"),
            Reject::AdminProhibited => ("admin-prohibited", "admin-prohibited", "admin-prohibited"),
        };
        match self.family {
            Some(Family::Ip) => write!(f, "reject with icmp {v4}"),
            Some(Family::Ip6) => write!(f, "reject with icmpv6 {v6}"),
            _ => write!(f, "reject with icmpx {both}"),
        }
    }
}

/// The type field of ICMP or ICMPv6, if the statement looks it up in a set.
fn lists_message_types(statement: &Statement) -> Option<Field> {
    match *statement {
        Statement::Match(Match {
            expression: Expression::Field(field),
            operand: Operand::Set(_),
            ..
        }) if field == Field::ICMP_TYPE || field == Field::ICMPV6_TYPE => Some(field),
        _ => None,
    }
}

/// Whether it sets bytes for which `nft` would mend no checksum, though we do.
fn mends_more_than_its_text(statement: &Statement, mut context: Context, family: Family) -> bool {
    context.network = context.network.or(Context::new(family).network);
    match *statement {
        Statement::Set(Expression::Payload { base, offset, len }, _) => {
            base != Base::Inner
                && !Checksum::covering(base, context.header(base), offset, len.into()).is_none()
        }
        Statement::Set(Expression::Field(field), _) => {
            matches!(field.header(), Some(Header::Th | Header::UdpLite))
        }
        _ => false,
    }
}

/// Whether `nft` must be told the transport protocol before it reads the field that implies it.
fn wants_protocol_first(statement: &Statement, sets: &dyn Sets) -> bool {
    let mut tracked_port = false;
    statement.walk(&mut |expression| tracked_port |= expression.is_tracked_port());
    // nft 1.0.6 gives a tracked port a type only after a test of the protocol. A set declared with
    // `typeof` such a port has no type either, and then the test must be left out for the two to
    // agree.
    statement.sets(&mut |set| {
        let declared = set.name().and_then(|name| sets.definition(name));
        tracked_port &=
            !declared.is_some_and(|set| set.key.examples.iter().any(Expression::is_tracked_port));
    });
    tracked_port || matches!(statement, Statement::Nat(nat) if nat.port.is_some())
}

impl Display for Log {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const LEVELS: [&str; 9] = [
            "emerg", "alert", "crit", "err", "warn", "notice", "info", "debug", "audit",
        ];
        const FLAGS: &[(u32, &str)] = &[
            (1, "tcp sequence"),
            (2, "tcp options"),
            (4, "ip options"),
            (8, "skuid"),
            (32, "ether"),
        ];
        write!(
            f,
            "log{}{}{}{}{}",
            optional(" prefix ", self.prefix.as_deref().map(quoted), ""),
            optional(" group ", self.group, ""),
            optional(" snaplen ", Some(self.snap_len).filter(|&len| len != 0), ""),
            optional(
                " queue-threshold ",
                Some(self.queue_threshold).filter(|&count| count != 0),
                ""
            ),
            optional(
                " level ",
                (self.level != LogLevel::Warn).then(|| LEVELS[self.level as usize]),
                ""
            ),
        )?;
        match self.flags {
            0x2f => f.write_str(" flags all"),
            flags => flag_names(flags, FLAGS).try_for_each(|flag| write!(f, " flags {flag}")),
        }
    }
}
