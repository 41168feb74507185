//! A rule's statements, one by one.

use super::load::undeclared;
use super::state::{Anonymous, Lowering, put_value};
use crate::expr::{Comparison, Expression, Match, Operand};
use crate::model::{Context, Needs, ObjectKind, Rule, Sets, Statement, TableId, Update};
use crate::netlink::Writer;
use crate::value::{DataType, IpVersion, Style, Value};
use crate::wire::attr::{
    ENTRY, cmp, data, dup, dynset, flow_offload, fwd, immediate, lookup, objref, range, reject,
    verdict,
};
use crate::wire::common::{Encoded, put_name};
use crate::wire::register::{VERDICT_REGISTER, register, words};
use crate::wire::simple;
use crate::wire::verdict::{GOTO, JUMP, put_verdict};

/// Writes a rule's expressions to `out`, and its anonymous sets and chains to `batch`.
pub(in crate::wire) fn rule(
    batch: &mut dyn Anonymous,
    out: &mut Writer,
    table: &TableId,
    sets: &dyn Sets,
    rule: &Rule,
) -> Encoded {
    let mut lowering = Lowering {
        batch,
        out,
        table,
        sets,
        context: Context::new(table.family),
    };
    for statement in rule.statements() {
        let needs = Needs::of(statement);
        if needs != Needs::default() {
            let known = lowering.context;
            known.implied_tests(needs, table.family, |test| lowering.condition(&test))?;
        }
        lowering.statement(statement)?;
        lowering.context.pass(statement, needs);
    }
    if lowering.out.overflowed() {
        Err("a raw expression is too large".into())
    } else {
        Ok(())
    }
}

impl Lowering<'_> {
    fn statement(&mut self, statement: &Statement) -> Encoded {
        match statement {
            Statement::Match(condition) => self.condition(condition),
            Statement::Verdict(decision) => self.emit("immediate", |out| {
                put_verdict(
                    out.u32(immediate::DREG, VERDICT_REGISTER),
                    immediate::DATA,
                    decision,
                )
            }),
            Statement::Vmap(key, map) => {
                self.lookup(key, map, 0, |out| out.u32(lookup::DREG, VERDICT_REGISTER))
            }
            Statement::Set(target, value) => self.assign(target, value),
            Statement::Overwrite(target, value) => self.overwrite(target, value),
            Statement::Update(update) => self.update(update),
            Statement::Nat(translation) => self.nat(translation),
            Statement::Reject(answer) => {
                let (kind, code) = self.reject_code(*answer);
                self.emit("reject", |out| {
                    _ = out.u32(reject::TYPE, kind).put(reject::CODE, &[code])
                });
                Ok(())
            }
            Statement::Object(ObjectKind::FLOWTABLE, name) => self.emit("flow_offload", |out| {
                put_name(out, flow_offload::FLOWTABLE, name)
            }),
            Statement::Object(kind, name) => self.emit("objref", |out| {
                put_name(out.u32(objref::TYPE, kind.0), objref::NAME, name)
            }),
            Statement::ObjectMap(key, map) => {
                let target = self.key(key, map, 0)?;
                self.emit("objref", |out| {
                    target.put(
                        out.u32(objref::SREG, register(0)),
                        objref::SET,
                        objref::SET_ID,
                    )
                })
            }
            Statement::Dup { gateway, device } => {
                if gateway.is_some() != self.table.family.version().is_some() {
                    return Err("`dup` needs a gateway in an ip or ip6 table, and only a device in a netdev table".into());
                }
                let address = self.context.version().unwrap_or(IpVersion::V4).data_type();
                let operands = [
                    (gateway, dup::ADDRESS, address, 0),
                    (device, dup::DEVICE, DataType::IFINDEX, 4),
                ];
                let operands = operands.iter().filter_map(|(value, kind, wanted, word)| {
                    Some((value.as_ref()?, *kind, *wanted, *word))
                });
                operands
                    .clone()
                    .try_for_each(|(value, _, wanted, word)| self.load_as(value, word, wanted))?;
                self.emit("dup", |out| {
                    operands.for_each(|(_, kind, _, word)| _ = out.u32(kind, register(word)))
                });
                Ok(())
            }
            Statement::Fwd(device) => {
                self.load_as(device, 0, DataType::IFINDEX)?;
                self.emit("fwd", |out| _ = out.u32(fwd::DEVICE, register(0)));
                Ok(())
            }
            Statement::Chain { goto, rules } => {
                let id = self.batch.anonymous_chain(self.table, rules, self.sets)?;
                let code = if *goto { GOTO } else { JUMP } as u32;
                let target =
                    |out: &mut Writer| _ = out.u32(verdict::CODE, code).u32(verdict::CHAIN_ID, id);
                self.emit("immediate", |out| {
                    out.u32(immediate::DREG, VERDICT_REGISTER)
                        .nest(immediate::DATA, |out| _ = out.nest(data::VERDICT, target));
                });
                Ok(())
            }
            Statement::Instruction(instruction) => self.instruction(instruction),
            _ => simple::put(self.out, ENTRY, statement),
        }
    }

    fn condition(
        &mut self,
        Match {
            expression,
            comparison,
            operand,
        }: &Match,
    ) -> Encoded {
        let by_order = !matches!(comparison, Comparison::Eq | Comparison::Ne);
        let operation = *comparison as u32;
        let (held, constant) = match operand {
            Operand::Value(value) => {
                let held = self.load(expression, 0)?;
                let held = if by_order {
                    self.reorder(held, 0, false)
                } else {
                    held
                };
                (held, held.constant(value)?)
            }
            _ if by_order => return Err("only a single value can be compared by order".into()),
            Operand::Set(set) => {
                return self.lookup(expression, set, 0, |out| out.u32(lookup::FLAGS, operation));
            }
            Operand::Prefix(start, len) => {
                let held = self.load(expression, 0)?;
                let constant = held.constant(start)?;
                if held.data_type.style() == Style::Text {
                    let name = (*constant)
                        .get(..usize::from(len / 8))
                        .filter(|name| !name.is_empty());
                    (
                        held,
                        Value::new(
                            name.ok_or("`*` alone matches any name: leave the condition out")?,
                        ),
                    )
                } else {
                    let mask = held.constant(&Value::prefix_mask((*len).into(), start.len()))?;
                    self.apply_mask(0, &mask, &Value::filled(0, mask.len()));
                    (held, constant)
                }
            }
            Operand::Range(bounds) => {
                let held = self.load(expression, 0)?;
                let held = self.reorder(held, 0, false);
                let (first, last) = (held.constant(&bounds[0])?, held.constant(&bounds[1])?);
                if first > last {
                    return Err("a range ends before it starts".into());
                }
                self.emit("range", |out| {
                    put_value(
                        out.u32(range::SREG, register(0)).u32(range::OP, operation),
                        range::FROM,
                        &first,
                    );
                    put_value(out, range::TO, &last);
                });
                return Ok(());
            }
        };
        // `nft` compares a whole word with the answer to whether a route exists.
        let constant = match (expression, &*constant) {
            (Expression::Fib(_), &[exists]) if held.data_type == DataType::BOOLEAN => {
                Value::new(&[exists, 0, 0, 0])
            }
            _ => constant,
        };
        self.emit("cmp", |out| {
            put_value(
                out.u32(cmp::SREG, register(0)).u32(cmp::OP, operation),
                cmp::DATA,
                &constant,
            )
        });
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Encoded {
        let target = self.key(&update.key, &update.set, 0)?;
        let map = update.set.definition(self.sets);
        let value_word = words(map.map_or(0, |map| map.key.len()));
        if let Some(value) = &update.value {
            let map = map.ok_or_else(|| undeclared(&update.set))?;
            self.load_parts(value, value_word, Some(map.value_types()), false)?;
        }
        self.emit("dynset", |out| {
            target.put(out, dynset::SET, dynset::SET_ID)?;
            out.u32(dynset::OP, update.kind as u32)
                .u32(dynset::KEY, register(0));
            if update.value.is_some() {
                out.u32(dynset::DATA, register(value_word));
            }
            if let Some(timeout) = update.timeout {
                out.u64(dynset::TIMEOUT, timeout.as_millis() as u64);
            }
            if update.statements.len() > 1 {
                out.u32(dynset::FLAGS, 2);
            }
            simple::put_stateful(
                out,
                dynset::EXPRESSION,
                dynset::EXPRESSIONS,
                &update.statements,
            )
        })
    }
}
