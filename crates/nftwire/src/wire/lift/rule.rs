//! A rule's expressions, one by one.

use std::sync::Arc;

use super::condition::condition;
use super::state::{Lifter, Surroundings, bytes};
use crate::expr::{Call, Comparison, Expression, Match, Operand};
use crate::model::{Context, ObjectKind, Rule, Statement};
use crate::netlink::{Attributes, Writer};
use crate::value::{DataType, IpVersion};
use crate::wire::attr::{data, dup, flow_offload, fwd, immediate, lookup, objref, range, reject};
use crate::wire::verdict::verdict;
use crate::wire::{common, simple};

/// The rule, understood whole or else raw.
pub(in crate::wire) fn rule(expressions: Attributes<'_>, surroundings: Surroundings<'_>) -> Rule {
    let all = || expressions.map(|(_, entry)| simple::open(Attributes(entry)));
    let mut lifter = Lifter::new(surroundings);
    if all().all(|(name, data)| lifter.expression(name, data).is_some()) && lifter.is_idle() {
        return Rule::from_parts(lifter.statements, lifter.context);
    }
    Rule::from_parts(
        all()
            .map(|(name, data)| simple::raw(name, data.0))
            .collect(),
        Context::default(),
    )
}

/// As much as can be understood, and the rest raw with its attributes sorted: a form in which two
/// rules can be compared.
pub(in crate::wire) fn piecemeal(
    expressions: Attributes<'_>,
    surroundings: Surroundings<'_>,
) -> Option<Vec<Statement>> {
    let mut lifter = Lifter::new(surroundings);
    for (name, data) in expressions.map(|(_, entry)| simple::open(Attributes(entry))) {
        let nothing_pending = lifter.is_idle();
        if lifter.expression(name, data).is_none() {
            nothing_pending.then_some(())?;
            let (mut attributes, mut sorted) = (data.collect::<Vec<_>>(), Writer::default());
            // The kernel lists as zero what it was not given.
            attributes.retain(|attribute| attribute.1.iter().any(|&byte| byte != 0));
            attributes.sort_by_key(|attribute| attribute.0);
            attributes
                .into_iter()
                .for_each(|(kind, payload)| _ = sorted.put(kind, payload));
            lifter.registers.clear();
            lifter.statements.push(simple::raw(name, sorted.bytes()));
        }
    }
    lifter.is_idle().then_some(lifter.statements)
}

impl Lifter<'_> {
    fn expression(&mut self, name: &[u8], a: Attributes<'_>) -> Option<()> {
        let statement = match name {
            b"payload" => return self.payload(a),
            b"cmp" => return self.compare(a),
            b"bitwise" => return self.bitwise(a),
            b"byteorder" => return self.byteorder(a),
            b"hash" => return self.hash(a),
            b"immediate" => match a.u32(immediate::DREG)? {
                0 => {
                    Statement::Verdict(verdict(a.nested(immediate::DATA)?.nested(data::VERDICT)?)?)
                }
                register => return self.constant(register, bytes(a, immediate::DATA)?),
            },
            b"range" => {
                let slot = self
                    .registers
                    .get(a.u32(range::SREG)?)
                    .filter(|slot| !slot.held.data_type.host)?;
                let bounds = [
                    slot.constant(bytes(a, range::FROM)?)?,
                    slot.constant(bytes(a, range::TO)?)?,
                ];
                let comparison = if a.u32(range::OP)? == 0 {
                    Comparison::Eq
                } else {
                    Comparison::Ne
                };
                condition(
                    slot.expression,
                    comparison,
                    Operand::Range(Box::new(bounds)),
                )?
            }
            b"lookup" => {
                let (key, set) = self.key(a, lookup::SREG, lookup::SET)?;
                match (a.u32(lookup::DREG), a.u32(lookup::FLAGS).unwrap_or(0)) {
                    (None, 0) => {
                        Statement::Match(Match::new(key, Comparison::Eq, Operand::Set(set)))
                    }
                    (None, 1) => {
                        Statement::Match(Match::new(key, Comparison::Ne, Operand::Set(set)))
                    }
                    (Some(0), 0) => Statement::Vmap(key, set),
                    (Some(register), 0) => {
                        return self.put(register, Expression::Map(Arc::new(key), set));
                    }
                    _ => return None,
                }
            }
            b"dynset" => Statement::Update(Box::new(self.update(a)?)),
            b"objref" => match a.u32(objref::TYPE).map(ObjectKind) {
                Some(kind) => Statement::Object(
                    Some(kind).filter(|kind| kind.is_known())?,
                    common::name(a, objref::NAME)?,
                ),
                None => self
                    .key(a, objref::SREG, objref::SET)
                    .map(|(key, map)| Statement::ObjectMap(key, map))?,
            },
            b"flow_offload" => Statement::Object(
                ObjectKind::FLOWTABLE,
                common::name(a, flow_offload::FLOWTABLE)?,
            ),
            b"nat" | b"masq" | b"redir" | b"tproxy" => Statement::Nat(Box::new(self.nat(name, a)?)),
            b"reject" => Statement::Reject(self.reject(a.u32(reject::TYPE)?, a.u8(reject::CODE))?),
            b"dup" => {
                let address = self.context.version().unwrap_or(IpVersion::V4).data_type();
                let gateway = self.optional(a.u32(dup::ADDRESS), address)?.map(Box::new);
                Statement::Dup {
                    gateway,
                    device: self
                        .optional(a.u32(dup::DEVICE), DataType::IFINDEX)?
                        .map(Box::new),
                }
            }
            b"fwd" if a.get(fwd::ADDRESS).is_none() => {
                Statement::Fwd(self.optional(a.u32(fwd::DEVICE), DataType::IFINDEX)??)
            }
            _ => match simple::lift(name, a) {
                Some(statement) => statement,
                None => return self.call(Call::read(name, a)?, a),
            },
        };
        self.push(statement)
    }
}
