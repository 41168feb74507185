//! What a rule has established about a packet's protocols, step by step.
//!
//! Reading `tcp dport` implies a test for TCP. Such tests are written on the way to the kernel and
//! dropped on the way back, and a rule is normalised the same way as it is built. So one meaning
//! has one form.

use super::{Family, Reject, Statement};
use crate::expr::{Base, Comparison, Expression, Field, Header, Match, Operand, Place, Source};
use crate::value::{IpVersion, number};

/// The network header and the transport protocol that a statement needs, or that a test proves.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Needs {
    pub network: Option<Header>,
    pub transport: Option<u8>,
    /// Whether it needs two different headers at one layer, which no packet has.
    pub contradictory: bool,
}

impl Needs {
    pub fn of(statement: &Statement) -> Self {
        let mut needs = Self::default();
        match statement {
            Statement::Reject(Reject::TcpReset) => needs.add(Header::Tcp),
            Statement::Reject(Reject::Icmp(_)) => needs.add(Header::Ip),
            Statement::Reject(Reject::Icmpv6(_)) => needs.add(Header::Ip6),
            _ => statement.walk(&mut |expression| {
                let Expression::Field(field) = expression else {
                    return;
                };
                match field.source() {
                    Source::Payload(header, ..) => needs.add(header),
                    Source::Option(0, ..) => needs.add(Header::Ip6),
                    Source::Option(2, ..) => needs.add(Header::Ip),
                    _ => {}
                }
            }),
        }
        needs
    }

    fn add(&mut self, header: Header) {
        if header.base() == Base::Network {
            self.contradictory |= *self.network.get_or_insert(header) != header;
        } else if let Some(protocol) = header.protocol() {
            self.contradictory |= *self.transport.get_or_insert(protocol) != protocol;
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

/// The field and the number of a test for equality.
fn equality(statement: &Statement) -> Option<(Field, u128)> {
    match statement {
        Statement::Match(Match {
            expression: Expression::Field(field),
            comparison: Comparison::Eq,
            operand: Operand::Value(value),
        }) if value.len() <= 2 => Some((*field, number(value))),
        _ => None,
    }
}

fn network_proved(field: Field, value: u128) -> Option<Header> {
    use Source::{Meta, Payload};
    match (field.source(), value) {
        (Meta(15), 2) => Some(Header::Ip),
        (Meta(15), 10) => Some(Header::Ip6),
        (Meta(1) | Payload(Header::Ether, 96, _) | Payload(Header::Vlan, 128, _), _) => match value
        {
            0x0800 => Some(Header::Ip),
            0x86dd => Some(Header::Ip6),
            0x0806 => Some(Header::Arp),
            _ => None,
        },
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Context {
    pub network: Option<Header>,
    pub transport: Option<u8>,
    vlan: bool,
}

impl Context {
    pub fn new(family: Family) -> Self {
        let network = match family {
            Family::Ip => Some(Header::Ip),
            Family::Ip6 => Some(Header::Ip6),
            Family::Arp => Some(Header::Arp),
            _ => None,
        };
        Self {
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

    /// Takes note that a packet has passed `statement`, which has these needs.
    pub fn pass(&mut self, statement: &Statement, needs: Needs) {
        let usual = if self.transport.is_none() {
            needs.usual_network()
        } else {
            needs.network
        };
        self.network = self.network.or(usual);
        self.transport = self.transport.or(needs.transport);
        let Some((field, value)) = equality(statement) else {
            return;
        };
        self.network = self.network.or(network_proved(field, value));
        match field.source() {
            Source::Meta(16)
            | Source::Payload(Header::Ip, 72, _)
            | Source::Payload(Header::Ip6, 48, _) => {
                self.transport = Some(value as u8);
            }
            Source::Payload(Header::Ether, 96, _) => self.vlan = value == 0x8100,
            _ => {}
        }
    }

    /// Whether `test` is just the check that a statement with these needs implies.
    pub fn is_implied(test: &Statement, needs: Needs) -> bool {
        match equality(test) {
            Some((field, value)) if field == Field::L4PROTO => needs.transport == Some(value as u8),
            Some((field, value)) if field == Field::NFPROTO || field == Field::PROTOCOL => {
                network_proved(field, value)
                    .is_some_and(|proved| Some(proved) == needs.usual_network())
            }
            _ => false,
        }
    }

    pub fn header(&self, base: Base) -> Option<Header> {
        match base {
            Base::Link => Some(Header::Ether),
            Base::Network => self.network,
            Base::Transport => self
                .transport
                .and_then(Header::of_protocol)
                .or(Some(Header::Th)),
            Base::Inner => None,
        }
    }

    /// The first field of the header at `base` whose place is wanted.
    pub fn field(&self, base: Base, wanted: impl Fn(Place) -> bool) -> Option<Field> {
        let header = self.header(base)?;
        let readable = |place: Place| match place.header {
            Header::Vlan => self.vlan && base == Base::Link,
            // What these bytes mean depends on the message's type.
            Header::Icmp | Header::Icmpv6 if place.offset >= 4 => false,
            found => found == header,
        };
        Field::find(|field| {
            field
                .place()
                .is_some_and(|place| readable(place) && wanted(place))
        })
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
        let mut any = false;
        statement.walk(&mut |expression| any |= refined(expression).is_some());
        if any {
            statement.walk_mut(&mut |expression| {
                if let Some(field) = refined(expression) {
                    *expression = Expression::Field(field);
                }
            });
        }
    }

    /// Appends a statement to a rule, in its normal form.
    pub fn push(&mut self, statements: &mut Vec<Statement>, mut statement: Statement) {
        let needs = Needs::of(&statement);
        let transport = self.transport.or(needs.transport);
        let needs = if transport.is_some() {
            Self { transport, ..*self }.refine(&mut statement);
            Needs::of(&statement)
        } else {
            needs
        };
        // The tests for the two layers can stand in either order, and only one may be implied.
        let is_test = |test: &&Statement| {
            equality(test).is_some_and(|(field, _)| {
                [Field::L4PROTO, Field::NFPROTO, Field::PROTOCOL].contains(&field)
            })
        };
        let tests = statements.iter().rev().take(2).take_while(is_test).count();
        for index in (statements.len() - tests..statements.len()).rev() {
            if Self::is_implied(&statements[index], needs) {
                statements.remove(index);
            }
        }
        self.pass(&statement, needs);
        statements.push(statement);
    }
}
