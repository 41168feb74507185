//! What a rule has established about a packet's protocols, step by step.
//!
//! Reading `tcp dport` implies a test for TCP. Such tests are written on the way to the kernel and
//! dropped on the way back, and a rule is normalised the same way as it is built. So one meaning
//! has one form.

use super::{Family, Reject, SetRef, Statement};
use crate::expr::fields::{ether, icmp, icmpv6, meta};
use crate::expr::{
    Base, Comparison, Expression, Field, Header, List, Match, Messages, Operand, Place, Source,
};
use crate::value::{DataType, IpVersion, Proto, number};

/// The `meta iiftype` of an Ethernet interface.
const ETHERNET: u16 = 1;

/// How much is known, or needed, of the link layer. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Link {
    #[default]
    Any,
    Ether,
    Tagged,
    /// A second tag follows the first. From here on `nft` means that one by `vlan`.
    TaggedTwice,
}

/// The headers that a statement needs a packet to have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Needs {
    pub link: Link,
    pub network: Option<Header>,
    pub transport: Option<u8>,
    pub messages: Messages,
    /// Whether it reads the ports of `th`, which take the name of the rule's protocol.
    pub any_ports: bool,
    /// Whether it needs two different headers at one layer, which no packet has.
    pub contradictory: bool,
}

impl Needs {
    #[inline]
    pub fn of(statement: &Statement) -> Self {
        let mut needs = Self::default();
        match statement {
            Statement::Reject(Reject::TcpReset) => needs.add(Header::Tcp),
            Statement::Reject(Reject::Icmp(_)) => needs.add(Header::Ip),
            Statement::Reject(Reject::Icmpv6(_)) => needs.add(Header::Ip6),
            Statement::Verdict(_) | Statement::Counter(_) => {}
            Statement::Match(Match {
                expression: Expression::Field(field),
                ..
            }) => needs.add_field(*field),
            _ => needs.add_all(statement),
        }
        needs
    }

    fn add_all(&mut self, statement: &Statement) {
        statement.walk(&mut |expression| {
            if let Expression::Field(field) = expression {
                self.add_field(*field);
            }
        });
    }

    fn add_field(&mut self, field: Field) {
        match *field.source() {
            Source::Payload(header, .., Messages::Any) => self.add(header),
            Source::Payload(header, .., messages) => {
                self.add(header);
                self.contradictory |= ![Messages::Any, messages].contains(&self.messages);
                self.messages = messages;
            }
            Source::Option(List::Ip6Headers, ..) => self.add(Header::Ip6),
            Source::Option(List::IpOptions, ..) => self.add(Header::Ip),
            _ => {}
        }
    }

    fn add(&mut self, header: Header) {
        match header {
            Header::Ip | Header::Ip6 | Header::Arp => {
                self.contradictory |= *self.network.get_or_insert(header) != header;
            }
            Header::Ether => self.link = self.link.max(Link::Ether),
            Header::Vlan => self.link = Link::Tagged,
            Header::Th => self.any_ports = true,
            _ => {
                if let Some(protocol) = header.protocol() {
                    self.contradictory |= *self.transport.get_or_insert(protocol) != protocol;
                }
            }
        }
    }

    /// The network header that is needed, or else the one that the transport protocol suggests:
    /// IPv4 for ICMP and IGMP, IPv6 for ICMPv6. Like `nft`, we test for a suggested header only if
    /// the rule has not tested the transport protocol itself.
    pub fn usual_network(self) -> Option<Header> {
        self.network.or(match self.transport {
            Some(1 | 2) => Some(Header::Ip),
            Some(58) => Some(Header::Ip6),
            _ => None,
        })
    }
}

/// What a condition tells of a packet's protocols.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    Link(Link),
    Network(Header),
    Transport(u8),
    Messages(Messages),
}

impl Proof {
    /// What the statement proves, and whether it is the very test that we write to prove that.
    #[inline]
    fn of(statement: &Statement) -> Option<(Self, bool)> {
        let &Statement::Match(Match {
            expression: Expression::Field(field),
            comparison: Comparison::Eq,
            ref operand,
        }) = statement
        else {
            return None;
        };
        // Most conditions are about addresses, ports and marks.
        let may_prove = field.data_type().bits <= 16 && field.data_type() != DataType::PORT;
        may_prove.then(|| Self::of_equality(field, operand))?
    }

    fn of_equality(field: Field, operand: &Operand) -> Option<(Self, bool)> {
        let message_type = field == Field::ICMP_TYPE || field == Field::ICMPV6_TYPE;
        let value = match operand {
            Operand::Value(value) if value.len() <= 2 => number(value) as u16,
            Operand::Set(SetRef::Anonymous(set)) if message_type && !set.has_intervals() => {
                let mut types = set.elements().map(|it| it.key().get::<u8>());
                let (a, b) = (types.next()??, types.next()??);
                let pair = Messages::Pair([a.min(b), a.max(b)]);
                return (set.len() == 2).then_some((Self::Messages(pair), true));
            }
            _ => return None,
        };
        let is = |other| field == other;
        let ether_type = is(Field::PROTOCOL) || is(Field::ETHER_TYPE) || is(Field::VLAN_TYPE);
        Some(match value {
            _ if is(Field::L4PROTO) => (Self::Transport(value as u8), true),
            _ if is(Field::IP_PROTOCOL) || is(Field::IP6_NEXTHDR) => {
                (Self::Transport(value as u8), false)
            }
            _ if message_type => (Self::Messages(Messages::One(value as u8)), true),
            ETHERNET if is(Field::IIFTYPE) => (Self::Link(Link::Ether), true),
            2 if is(Field::NFPROTO) => (Self::Network(Header::Ip), true),
            10 if is(Field::NFPROTO) => (Self::Network(Header::Ip6), true),
            0x0800 if ether_type => (Self::Network(Header::Ip), is(Field::PROTOCOL)),
            0x86dd if ether_type => (Self::Network(Header::Ip6), is(Field::PROTOCOL)),
            0x0806 if ether_type => (Self::Network(Header::Arp), is(Field::PROTOCOL)),
            0x8100 | 0x88a8 if is(Field::ETHER_TYPE) => (Self::Link(Link::Tagged), value == 0x8100),
            0x8100 | 0x88a8 if is(Field::VLAN_TYPE) => (Self::Link(Link::TaggedTwice), false),
            _ => return None,
        })
    }

    /// What the statement proves, if it is a test that a later statement may imply.
    fn of_plain_test(statement: &Statement) -> Option<Self> {
        Self::of(statement).and_then(|(proof, plain)| plain.then_some(proof))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Context {
    pub link: Link,
    pub network: Option<Header>,
    pub transport: Option<u8>,
    pub messages: Messages,
    /// Whether it has tested for two network headers. It then matches nothing, and must keep them all.
    pub impossible: bool,
}

impl Context {
    pub fn new(family: Family) -> Self {
        let network = match family {
            Family::Ip => Some(Header::Ip),
            Family::Ip6 => Some(Header::Ip6),
            Family::Arp => Some(Header::Arp),
            _ => None,
        };
        let link = if family == Family::Bridge {
            Link::Ether
        } else {
            Link::Any
        };
        Self {
            link,
            network,
            ..Self::default()
        }
    }

    pub fn version(&self) -> Option<IpVersion> {
        match self.network? {
            Header::Ip => Some(IpVersion::V4),
            Header::Ip6 => Some(IpVersion::V6),
            _ => None,
        }
    }

    /// The network header that must still be tested for, ahead of a statement with these needs.
    fn untested_network(&self, needs: Needs) -> Option<Header> {
        match (self.network, self.transport) {
            (Some(_), _) => None,
            (None, None) => needs.usual_network(),
            (None, Some(_)) => needs.network,
        }
    }

    /// The test for that header, in a table of this family.
    pub fn network_test(&self, needs: Needs, family: Family) -> Option<Match> {
        Some(match (self.untested_network(needs)?, family) {
            (Header::Ip, Family::Inet) => meta::NFPROTO.eq(IpVersion::V4),
            (Header::Ip6, Family::Inet) => meta::NFPROTO.eq(IpVersion::V6),
            (Header::Ip, _) => meta::PROTOCOL.eq(ether::IP),
            (Header::Ip6, _) => meta::PROTOCOL.eq(ether::IP6),
            _ => meta::PROTOCOL.eq(ether::ARP),
        })
    }

    /// Hands over the tests that a statement with these needs implies and the rule has not made,
    /// lowest layer first.
    pub fn implied_tests(
        &self,
        needs: Needs,
        family: Family,
        mut test: impl FnMut(Match) -> Result<(), String>,
    ) -> Result<(), String> {
        fn differ<T: PartialEq>(needed: Option<T>, known: Option<T>) -> bool {
            needed
                .zip(known)
                .is_some_and(|(needed, known)| needed != known)
        }
        if needs.contradictory || differ(needs.transport, self.transport) {
            return Err("it reads the headers of two protocols, and no packet has both".into());
        }
        if differ(needs.network, self.network) {
            return Err(
                "it reads a header of another IP version than its table, or the rest of it, is for"
                    .into(),
            );
        }
        match (needs.link, self.link) {
            (Link::Tagged, Link::TaggedTwice) => {
                return Err("`vlan` is the outer tag, so test its type last, and read an inner tag with `payload::at`".into());
            }
            (Link::Ether | Link::Tagged, Link::Any) => test(meta::IIFTYPE.eq(ETHERNET))?,
            _ => {}
        }
        if needs.link == Link::Tagged && self.link < Link::Tagged {
            test(ether::TYPE.eq(ether::VLAN))?;
        }
        self.network_test(needs, family).map_or(Ok(()), &mut test)?;
        if let (Some(needed), None) = (needs.transport, self.transport) {
            test(meta::L4PROTO.eq(Proto::from(needed)))?;
        }
        if self.messages.are_among(needs.messages) {
            return Ok(());
        }
        let field = if needs.transport == Header::Icmp.protocol() {
            icmp::TYPE
        } else {
            icmpv6::TYPE
        };
        if matches!(self.messages, Messages::One(_)) {
            return Err(format!(
                "it reads a field that messages of its `{}` do not have",
                field.0
            ));
        }
        test(field.eq(needs.messages.types()))
    }

    /// Takes note that a packet has passed `statement`, which has these needs.
    #[inline]
    pub fn pass(&mut self, statement: &Statement, needs: Needs) {
        self.link = self.link.max(needs.link);
        self.network = self.network.or(self.untested_network(needs));
        self.transport = self.transport.or(needs.transport);
        if !matches!(needs.messages, Messages::Any) && !self.messages.are_among(needs.messages) {
            self.messages = needs.messages;
        }
        match Proof::of(statement) {
            Some((Proof::Link(link), _)) => self.link = self.link.max(link),
            Some((Proof::Network(header), _)) => {
                self.impossible |= *self.network.get_or_insert(header) != header
            }
            Some((Proof::Transport(protocol), _)) => self.transport = Some(protocol),
            Some((Proof::Messages(types), _)) if types.are_among(self.messages) => {
                self.messages = types
            }
            _ => {}
        }
    }

    /// Removes the tests at the end of a rule that a statement with these needs implies.
    fn drop_implied(&self, statements: &mut Vec<Statement>, mut needs: Needs) {
        let is_test = |it: &&Statement| Proof::of_plain_test(it).is_some();
        let start = statements.len() - statements.iter().rev().take_while(is_test).count();
        if start < statements.len() && needs.network != needs.usual_network() {
            // An ICMP field implies a test for IPv4 only together with the test for ICMP. Dropping
            // one of the two alone would add or lose the other.
            let mut earlier = Self::default();
            for statement in &statements[..start] {
                earlier.pass(statement, Needs::of(statement));
            }
            if self.network.is_none() {
                needs.transport = None;
            } else if earlier.transport.is_none() {
                needs.network = needs.usual_network();
            }
        }
        for index in (start..statements.len()).rev() {
            let implied =
                Proof::of_plain_test(&statements[index]).is_some_and(|proof| match proof {
                    Proof::Link(link) => link <= needs.link,
                    Proof::Network(header) => needs.network == Some(header) && !self.impossible,
                    Proof::Transport(protocol) => needs.transport == Some(protocol),
                    Proof::Messages(types) => needs.messages == types,
                });
            if implied {
                statements.remove(index);
            }
        }
    }

    pub fn header(&self, base: Base) -> Option<Header> {
        match base {
            Base::Link => (self.link != Link::Any).then_some(Header::Ether),
            Base::Network => self.network,
            Base::Transport => self
                .transport
                .and_then(Header::of_protocol)
                .or(Some(Header::Th)),
            Base::Inner => None,
        }
    }

    /// The first field at `base` whose place is wanted, and that the packet is known to have.
    pub fn field(&self, base: Base, wanted: impl Fn(Place) -> bool) -> Option<Field> {
        let wanted = |place: Place| wanted(place) && self.messages.are_among(place.messages);
        let found = self.header(base)?.field(wanted);
        match (found, base, self.link) {
            (None, Base::Link, Link::Tagged) => Header::Vlan.field(wanted),
            _ => found,
        }
    }

    /// The field that fills exactly these bytes.
    pub fn whole_field(&self, base: Base, offset: u32, len: u32) -> Option<Field> {
        self.field(base, |place| {
            place.offset == offset && place.len == len && place.is_whole()
        })
    }

    /// Names the ports of a known transport protocol after it: `th dport` becomes `tcp dport`.
    pub fn refine(&self, statement: &mut Statement) {
        let refined = |expression: &Expression| match expression {
            Expression::Field(field) => {
                let place = field.place().filter(|place| place.header == Header::Th)?;
                self.whole_field(Base::Transport, place.offset, place.len)
                    .filter(|found| found != field && found.data_type() == field.data_type())
            }
            _ => None,
        };
        statement.walk_mut(&mut |expression| {
            if let Some(field) = refined(expression) {
                *expression = Expression::Field(field);
            }
        });
    }

    /// Appends a statement to a rule, in its normal form.
    pub fn push(&mut self, statements: &mut Vec<Statement>, mut statement: Statement) {
        let needs = Needs::of(&statement);
        let transport = self.transport.or(needs.transport);
        let needs = if needs.any_ports && transport.is_some() {
            Self { transport, ..*self }.refine(&mut statement);
            Needs::of(&statement)
        } else {
            needs
        };
        if needs != Needs::default() {
            self.drop_implied(statements, needs);
        }
        self.pass(&statement, needs);
        statements.push(statement);
    }
}
