//! Runs chains and rules on all the branches of a packet at once.

use std::sync::Arc;

use super::flow::{Branch, merge};
use super::statements::Effect;
use super::values::Found;
use super::{Fate, Host, Packet, Step, Unknown};
use crate::model::{Hook, Name, Rule, Statement, Table, Verdict};

/// The kernel refuses tables whose chains nest deeper.
const DEEPEST: usize = 16;

/// How a branch leaves a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    NextRule,
    Return,
    Accept,
    End(Fate),
}

/// What stays the same while a base chain runs.
pub struct Site<'a> {
    pub host: &'a Host,
    pub packet: &'a Packet,
    pub table: &'a Table,
    pub hook: Hook,
    pub arrival: Option<&'a str>,
    /// The chain has conntrack's own priority, so either may run first.
    pub beside_conntrack: bool,
}

#[derive(Clone, Copy)]
struct Position<'a> {
    chain: &'a Name,
    index: usize,
    rule: &'a Rule,
    depth: usize,
}

type Exits = Vec<(Branch, Exit)>;

impl<'a> Site<'a> {
    pub fn step(&self, chain: &Name, rule: Option<(usize, Rule)>) -> Step {
        let (hook, table, chain) = (self.hook, self.table.id.clone(), chain.clone());
        Step {
            hook,
            table,
            chain,
            rule,
            found: Vec::new(),
        }
    }

    fn step_at(&self, at: Position<'_>) -> Step {
        self.step(at.chain, Some((at.index, at.rule.clone())))
    }

    fn unknown(&self, at: Position<'_>, cause: String) -> Unknown {
        Unknown {
            cause,
            step: Some(Box::new(self.step_at(at))),
        }
    }

    pub fn chain(
        &self,
        chain: &'a Name,
        rules: &'a [Rule],
        mut branches: Vec<Branch>,
        depth: usize,
    ) -> Result<Exits, Unknown> {
        let (mut left, mut exits, mut forked) = (Vec::new(), Vec::new(), false);
        for (index, rule) in rules.iter().enumerate() {
            let (at, count) = (
                Position {
                    chain,
                    index,
                    rule,
                    depth,
                },
                branches.len(),
            );
            if count == 0 {
                break;
            }
            for branch in branches.drain(..) {
                self.rule(at, rule.statements(), branch, Vec::new(), &mut exits)?;
            }
            if exits.len() > count {
                (exits, forked) = (merge(exits), true);
            }
            for (branch, exit) in exits.drain(..) {
                match exit {
                    Exit::NextRule => branches.push(branch),
                    _ => left.push((branch, exit)),
                }
            }
        }
        left.extend(branches.into_iter().map(|branch| (branch, Exit::Return)));
        Ok(if forked { merge(left) } else { left })
    }

    /// Runs what is left of a rule.
    fn rule(
        &self,
        at: Position<'a>,
        statements: &'a [Statement],
        mut branch: Branch,
        found: Found<'a>,
        exits: &mut Exits,
    ) -> Result<(), Unknown> {
        let Some((statement, rest)) = statements.split_first() else {
            self.record(at, &mut branch, found);
            exits.push((branch, Exit::NextRule));
            return Ok(());
        };
        let mut chances = match self.chances(statement, &branch.flow) {
            Ok(chances) => chances,
            Err(_) if self.cannot_matter(statements, &branch) => {
                vec![(1.0, Effect::Miss, Vec::new())]
            }
            Err(cause) => return Err(self.unknown(at, cause)),
        };
        let mut follow =
            |mut branch: Branch, (odds, effect, more): (f64, Effect<'a>, Found<'a>)| {
                branch.odds *= odds;
                let found = || [&found[..], &more].concat();
                let exit = match effect {
                    Effect::Miss => Exit::NextRule,
                    Effect::Pass => return self.rule(at, rest, branch, found(), exits),
                    Effect::Change(flow) => {
                        branch.flow = *flow;
                        return self.rule(at, rest, branch, found(), exits);
                    }
                    ending => {
                        self.record(at, &mut branch, found());
                        return self.end(at, ending, branch, exits);
                    }
                };
                exits.push((branch, exit));
                Ok(())
            };
        let last = chances.pop();
        chances
            .into_iter()
            .try_for_each(|chance| follow(branch.clone(), chance))?;
        last.map_or(Ok(()), |chance| follow(branch, chance))
    }

    /// Whether statements change nothing, even if the conditions that cannot be evaluated hold.
    fn cannot_matter(&self, statements: &'a [Statement], branch: &Branch) -> bool {
        use Statement::{ConnLimit, Counter, Last, Limit, Log, Match, Object, Quota};
        for statement in statements {
            match statement {
                Match(_)
                | Limit(_)
                | Quota(_)
                | ConnLimit { .. }
                | Counter(_)
                | Last(_)
                | Log(_) => {}
                Object(..) if self.chances(statement, &branch.flow).is_ok() => {}
                _ => return false,
            }
            if let Ok([(_, Effect::Miss, _)]) = self.chances(statement, &branch.flow).as_deref() {
                break;
            }
        }
        true
    }

    fn record(&self, at: Position<'_>, branch: &mut Branch, found: Found<'_>) {
        let found = found
            .into_iter()
            .map(|(set, element)| (set.clone(), element.clone()));
        branch.trace.push(Arc::new(Step {
            found: found.collect(),
            ..self.step_at(at)
        }));
    }

    fn end(
        &self,
        at: Position<'a>,
        effect: Effect<'a>,
        mut branch: Branch,
        exits: &mut Exits,
    ) -> Result<(), Unknown> {
        let exit = match effect {
            Effect::Translate(flow) => {
                branch.flow = *flow;
                Exit::Accept
            }
            Effect::Reject(answer) => Exit::End(Fate::Rejected(answer)),
            Effect::Verdict(Verdict::Accept) => Exit::Accept,
            Effect::Verdict(Verdict::Drop) => Exit::End(Fate::Dropped),
            Effect::Verdict(Verdict::Return) => Exit::Return,
            Effect::Verdict(verdict @ (Verdict::Jump(id) | Verdict::Goto(id))) => {
                let missing = || self.unknown(at, format!("there is no chain {:?}", id.name()));
                let chain = self.table.get(id).ok_or_else(missing)?;
                let goto = matches!(verdict, Verdict::Goto(_));
                return self.enter(at, (&chain.name, chain.rules()), goto, branch, exits);
            }
            Effect::Enter { goto, rules } => {
                return self.enter(at, (at.chain, rules), goto, branch, exits);
            }
            _ => Exit::NextRule,
        };
        exits.push((branch, exit));
        Ok(())
    }

    fn enter(
        &self,
        at: Position<'a>,
        (chain, rules): (&'a Name, &'a [Rule]),
        goto: bool,
        branch: Branch,
        exits: &mut Exits,
    ) -> Result<(), Unknown> {
        if at.depth == DEEPEST {
            return Err(self.unknown(at, format!("chains loop, or nest over {DEEPEST} deep")));
        }
        let back = |(branch, exit)| match exit {
            Exit::Return if !goto => (branch, Exit::NextRule),
            _ => (branch, exit),
        };
        exits.extend(
            self.chain(chain, rules, vec![branch], at.depth + 1)?
                .into_iter()
                .map(back),
        );
        Ok(())
    }
}
