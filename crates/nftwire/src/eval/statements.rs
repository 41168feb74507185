//! What one statement does, for each result of the random numbers that it draws.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::flow::{Change, DNAT_DONE, Flow, SNAT_DONE, Tracking};
use super::rules::Site;
use super::values::{Found, Reading, Stop, unknown};
use crate::expr::{Comparison, Expression, Match, Operand};
use crate::model::{
    Datum, Hook, Nat, NatKind, ObjectKind, Reject, Rule, SetRef, Span, Statement, Update,
    UpdateKind, Verdict,
};
use crate::value::{CtStatus, NatFlags, Proto, Value, number};

/// The kernel's size for a dynamic set that names none.
const DEFAULT_SIZE: u32 = 0xffff;

pub enum Effect<'a> {
    Miss,
    Pass,
    /// The rule goes on with this flow.
    Change(Box<Flow>),
    /// The base chain accepts this flow.
    Translate(Box<Flow>),
    Reject(Reject),
    Verdict(&'a Verdict),
    Enter {
        goto: bool,
        rules: &'a [Rule],
    },
}

impl<'a> Site<'a> {
    /// The effects with their odds, or what is not known.
    pub fn chances(
        &self,
        statement: &'a Statement,
        flow: &Flow,
    ) -> Result<Vec<(f64, Effect<'a>, Found<'a>)>, String> {
        let (mut chances, mut missed) = (Vec::new(), 0.0);
        if let Some(share) = share_of_draws(statement) {
            chances.extend((share > 0.0).then_some((share, Effect::Pass, Vec::new())));
            missed = 1.0 - share;
        } else {
            let mut reading = Reading::new(self, flow);
            // Counted in whole numbers, so that rounding does not pile up.
            let (mut misses, mut ways) = (0_u32, 1);
            loop {
                match reading.effect(statement) {
                    Ok(effect) => {
                        chances.push((reading.odds(), effect, std::mem::take(&mut reading.found)))
                    }
                    Err(Stop::Miss) if reading.ways() == ways => misses += 1,
                    Err(Stop::Miss) => {
                        missed += f64::from(misses) / ways as f64;
                        (misses, ways) = (1, reading.ways());
                    }
                    Err(Stop::Unknown(cause)) => return Err(cause),
                }
                if !reading.next_draws() {
                    break;
                }
            }
            missed += f64::from(misses) / ways as f64;
        }
        chances.extend((missed > 0.0).then_some((missed, Effect::Miss, Vec::new())));
        Ok(chances)
    }
}

/// The odds of a plain comparison of a draw, which need not be counted out.
fn share_of_draws(statement: &Statement) -> Option<f64> {
    let Statement::Match(Match {
        expression,
        comparison,
        operand: Operand::Value(value),
    }) = statement
    else {
        return None;
    };
    let &Expression::Numgen {
        modulus: modulus @ 1..,
        offset,
        ..
    } = expression
    else {
        return None;
    };
    let below = |bound: u128| bound.saturating_sub(offset.into()).min(modulus.into()) as u32;
    let (less, up_to) = (below(number(value)), below(number(value).saturating_add(1)));
    let count = match comparison {
        Comparison::Eq => up_to - less,
        Comparison::Ne => modulus - (up_to - less),
        Comparison::Lt => less,
        Comparison::Le => up_to,
        Comparison::Gt => modulus - up_to,
        Comparison::Ge => modulus - less,
    };
    Some(f64::from(count) / f64::from(modulus))
}

fn only_if(holds: bool) -> Result<(), Stop> {
    if holds { Ok(()) } else { Err(Stop::Miss) }
}

impl<'a> Reading<'_, 'a> {
    fn effect(&mut self, statement: &'a Statement) -> Result<Effect<'a>, Stop> {
        let packet = self.site.packet;
        Ok(match statement {
            Statement::Match(condition) => {
                only_if(self.holds(condition)?).map(|()| Effect::Pass)?
            }
            Statement::Verdict(Verdict::Continue) => Effect::Pass,
            Statement::Verdict(verdict) => Effect::Verdict(verdict),
            Statement::Vmap(key, map) => {
                let key = self.value(key)?;
                match self.find(map, &key)?.ok_or(Stop::Miss)? {
                    std::borrow::Cow::Borrowed(Datum::Verdict(verdict)) => Effect::Verdict(verdict),
                    _ => return unknown("a map holds no verdict"),
                }
            }
            Statement::Set(target, value) => self.assign(target, value)?,
            Statement::Update(update) => self.update(update)?,
            Statement::Nat(nat) => self.translate(nat)?,
            Statement::Reject(answer) => {
                only_if(match answer {
                    Reject::TcpReset => packet.protocol == Proto::TCP,
                    Reject::Icmp(_) => packet.source.is_ipv4(),
                    Reject::Icmpv6(_) => packet.source.is_ipv6(),
                    _ => true,
                })?;
                Effect::Reject(*answer)
            }
            Statement::Notrack if self.flow.tracking == Tracking::NotYet => {
                self.tracking()?;
                Effect::Change(Box::new(Flow {
                    tracking: Tracking::Untracked,
                    ..self.flow.clone()
                }))
            }
            Statement::Chain { goto, rules } => Effect::Enter { goto: *goto, rules },
            Statement::Object(kind, _) if *kind == ObjectKind::COUNTER => Effect::Pass,
            Statement::Counter(_) | Statement::Last(_) | Statement::Log(_) | Statement::Notrack => {
                Effect::Pass
            }
            Statement::Limit(_) | Statement::Quota(_) | Statement::ConnLimit { .. } => {
                return unknown("a limit depends on earlier packets");
            }
            _ => return unknown("a statement is not interpreted"),
        })
    }

    fn holds(
        &mut self,
        Match {
            expression,
            comparison,
            operand,
        }: &'a Match,
    ) -> Result<bool, Stop> {
        let wanted = *comparison != Comparison::Ne;
        if let (Operand::Value(index), Comparison::Eq | Comparison::Ne) = (operand, comparison)
            && let Some(equal) = self.has_interface_index(expression, number(index))
        {
            return Ok(equal == wanted);
        }
        let value = self.value(expression)?;
        let inside = match operand {
            Operand::Value(other) | Operand::Prefix(other, _) if other.len() != value.len() => {
                return unknown("a value has the wrong length");
            }
            Operand::Value(other) => match comparison {
                Comparison::Eq | Comparison::Ne => value == *other,
                Comparison::Lt => value < *other,
                Comparison::Le => value <= *other,
                Comparison::Gt => value > *other,
                Comparison::Ge => value >= *other,
            },
            Operand::Prefix(other, len) => value.prefix_end(*len) == other.prefix_end(*len),
            Operand::Range(bounds) => (&bounds[0]..=&bounds[1]).contains(&&value),
            Operand::Set(set) => self.find(set, &value)?.is_some(),
        };
        Ok(inside == wanted)
    }

    fn assign(&mut self, target: &Expression, value: &'a Expression) -> Result<Effect<'a>, Stop> {
        let name = if let Expression::Field(field) = target {
            field.name()
        } else {
            "raw payload"
        };
        let mut flow = Box::new(self.flow.clone());
        match name {
            "meta mark" => flow.mark = number(&self.value(value)?) as u32,
            "ct mark" if self.tracking()? == Tracking::New => {
                flow.connection_mark = number(&self.value(value)?) as u32;
            }
            // Setting these can be ignored: it matters only to a rule that reads them, and such a
            // rule already makes the outcome unknown.
            "ct mark"
            | "meta nftrace"
            | "meta priority"
            | "tcp option maxseg size"
            | "ip dscp"
            | "ip6 dscp" => {}
            _ => return unknown(format!("setting {name} is not interpreted")),
        }
        Ok(Effect::Change(flow))
    }

    fn update(&mut self, update: &'a Update) -> Result<Effect<'a>, Stop> {
        let key = self.value(&update.key)?;
        let mut value = update
            .value
            .as_ref()
            .map(|value| self.value(value))
            .transpose()?;
        let set = self.set(&update.set)?;
        let (SetRef::Named(name), false) = (
            &update.set,
            update
                .statements
                .iter()
                .chain(&set.statements)
                .any(Statement::is_limit),
        ) else {
            return unknown("a limit depends on earlier packets");
        };
        let table = &self.site.table.id;
        let in_set = |change: &Change| change.table == *table && change.set == *name;
        let present = update.kind != UpdateKind::Delete;
        match self.stored(set, &key) {
            Some(_) if update.kind == UpdateKind::Add => return Ok(Effect::Pass),
            Some(Datum::Value(kept)) => value = Some(kept),
            None if present => {
                let was = |change: &Change| set.elements.get(&change.key, None).is_some();
                let changes = self.flow.changes.iter().filter(|change| in_set(change));
                let growth: isize = changes
                    .map(|change| isize::from(change.present) - isize::from(was(change)))
                    .sum();
                only_if(
                    set.len().saturating_add_signed(growth)
                        < set.get_size().unwrap_or(DEFAULT_SIZE) as usize,
                )?;
            }
            _ => {}
        }
        let mut flow = Box::new(self.flow.clone());
        flow.changes
            .retain(|change| !in_set(change) || change.key != key);
        let (table, set, timeout) = (table.clone(), name.clone(), update.timeout);
        flow.changes.push(Change {
            table,
            set,
            key,
            present,
            value,
            timeout,
        });
        Ok(Effect::Change(flow))
    }

    /// The first value of a span, and whether it is the only one.
    fn exactly(&mut self, span: &'a Span) -> Result<(Value, bool), Stop> {
        let first = self.value(&span.first)?;
        let last = span
            .last
            .as_ref()
            .map(|last| self.value(last))
            .transpose()?;
        let ranges = span
            .first
            .map(self.site.table)
            .is_some_and(|map| map.value_len() != map.value_shape().map_or(0, |it| it.len()));
        let single = !ranges && last.is_none_or(|last| last == first);
        Ok((first, single))
    }

    fn translate(&mut self, nat: &'a Nat) -> Result<Effect<'a>, Stop> {
        let mut flow = Box::new(self.flow.clone());
        let ipv4 = flow.destination.is_ipv4();
        // The outer `Option` says whether it is translated, the inner one whether it is known.
        let (mut address, mut port): (Option<Option<IpAddr>>, Option<Option<u16>>) = (None, None);
        only_if(
            nat.version(self.site.table)
                .is_none_or(|version| version.unspecified().is_ipv4() == ipv4),
        )?;
        if let Some(span) = &nat.address {
            let (value, single) = self.exactly(span)?;
            let single = single && !nat.flags.contains(NatFlags::PREFIX);
            let (ip, rest) = value
                .split_at_checked(if ipv4 { 4 } else { 16 })
                .unwrap_or_default();
            address = Some(Value::new(ip).get().filter(|_| single));
            port = rest
                .first_chunk()
                .map(|&port| Some(u16::from_be_bytes(port)).filter(|_| single));
        }
        if let Some(span) = &nat.port {
            let (value, single) = self.exactly(span)?;
            port = Some(value.get().filter(|_| single));
        }
        let random =
            nat.flags.contains(NatFlags::RANDOM) || nat.flags.contains(NatFlags::FULLY_RANDOM);
        let port = port.or(random.then_some(None));

        let (changed, done) = match (nat.kind, self.site.hook) {
            (NatKind::Snat | NatKind::Masquerade, Hook::Input | Hook::Postrouting) => {
                flow.source = address
                    .unwrap_or(flow.source)
                    .filter(|_| nat.kind == NatKind::Snat);
                flow.source_port = port.unwrap_or(flow.source_port);
                (CtStatus::SNAT, SNAT_DONE)
            }
            (NatKind::Dnat | NatKind::Redirect, hook @ (Hook::Prerouting | Hook::Output)) => {
                if nat.kind == NatKind::Redirect {
                    let loopback = if ipv4 {
                        Ipv4Addr::LOCALHOST.into()
                    } else {
                        Ipv6Addr::LOCALHOST.into()
                    };
                    address = Some((hook == Hook::Output).then_some(loopback));
                }
                let to = flow.destination;
                match (
                    address.unwrap_or(Some(to.ip())),
                    port.unwrap_or(Some(to.port())),
                ) {
                    (Some(ip), Some(port)) => flow.destination = (ip, port).into(),
                    _ => return unknown("the kernel chooses the new destination"),
                }
                (CtStatus::DNAT, DNAT_DONE)
            }
            _ => return unknown("this translation is not interpreted on this hook"),
        };
        // A translation to the same address stops later NAT rules, but the kernel does not mark the
        // connection as translated.
        if *flow != *self.flow {
            flow.status = flow.status | changed;
        }
        flow.status = flow.status | done;
        Ok(Effect::Translate(flow))
    }
}
