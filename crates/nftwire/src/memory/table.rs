//! One table, and what operations do to its chains, rules and objects.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::references::{Target, Uses, check_nesting};
use super::refusal::{busy, exists, missing, refuse};
use crate::error::Result;
use crate::model::{Chain, Definition, Name, Policy, Rule, RuleHandle, Table};
use crate::transaction::{Action, NewRule, Position};

/// A failed operation may leave it half changed, so transactions work on a copy.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub table: Table,
    pub uses: Uses,
    /// Whether something was added since the nesting was last checked that may lead to a chain.
    pub unchecked: bool,
    /// Sets that were added again. They get the new size and timeout when the transaction ends.
    pub redefined: Vec<Arc<Definition>>,
    next_handle: NonZeroU64,
}

impl Stored {
    pub fn new(table: Table) -> Self {
        Self {
            table,
            uses: Uses::default(),
            unchecked: false,
            redefined: Vec::new(),
            next_handle: NonZeroU64::MIN,
        }
    }

    /// Applies an action, and says whether the kernel would count it as a change. The caller
    /// handles `DeleteTable`. A new rule's handle goes to `handles`.
    pub fn apply(
        &mut self,
        action: &Action,
        exclusive: bool,
        handles: &mut Vec<RuleHandle>,
    ) -> Result<bool> {
        match action {
            Action::AddTable { .. } if exclusive => return Err(exists("table")),
            Action::AddTable { flags, .. } | Action::SetTableFlags(flags) => {
                return Ok(std::mem::replace(&mut self.table.flags, *flags) != *flags);
            }
            Action::DeleteTable => {}
            Action::AddChain(chain) => self.add_chain(chain, exclusive)?,
            Action::SetPolicy(name, policy) => self.set_policy(name, *policy)?,
            Action::FlushChain(name, _) => return self.flush_chain(name),
            Action::DeleteChain(name) => {
                self.unused(Target::Chain(name.clone()), "chain")?;
                self.flush_chain(name)?;
                self.table.chains.shift_remove(name);
            }
            Action::AddRule(new) => handles.push(self.add_rule(new)?),
            Action::DeleteRule(name, handle) => {
                let rules = &mut self.chain(name)?.rules;
                let old = rules.remove(position(rules, *handle)?);
                self.uses.release(Target::of_rule(&old));
            }
            Action::AddSet(definition) => self.add_set(definition, exclusive)?,
            Action::FlushSet(name) => return self.flush_set(name),
            Action::DeleteSet(name) => {
                self.unused(Target::Set(name.clone()), "set")?;
                self.flush_set(name)?;
                self.table.sets.shift_remove(name);
                self.redefined.retain(|definition| definition.name != *name);
            }
            Action::AddElements(list) => return self.add_elements(list, exclusive),
            Action::DeleteElements(list) => self.delete_elements(list)?,
            Action::AddObject(object)
                if self
                    .table
                    .objects
                    .contains_key(&(object.kind, object.name.clone())) =>
            {
                return if exclusive {
                    Err(exists("object"))
                } else {
                    Ok(false)
                };
            }
            Action::AddObject(object) => {
                self.take_handle();
                self.table.add_object((**object).clone());
            }
            Action::DeleteObject(kind, name) => {
                self.unused(Target::Object(*kind, name.clone()), "object")?;
                self.table
                    .objects
                    .shift_remove(&(*kind, name.clone()))
                    .ok_or_else(|| missing("object", name))?;
            }
        }
        Ok(true)
    }

    pub fn check_nesting(&mut self) -> Result<()> {
        if std::mem::take(&mut self.unchecked) {
            check_nesting(&self.table)
        } else {
            Ok(())
        }
    }

    /// Chains, sets and objects draw from the same numbers as rules.
    pub fn take_handle(&mut self) -> RuleHandle {
        let handle = RuleHandle(self.next_handle);
        self.next_handle = self.next_handle.saturating_add(1);
        handle
    }

    fn unused(&self, target: Target, what: &str) -> Result<()> {
        if self.uses.contains(&target) {
            Err(busy(what))
        } else {
            Ok(())
        }
    }

    fn chain(&mut self, name: &Name) -> Result<&mut Chain> {
        self.table
            .chains
            .get_mut(name)
            .ok_or_else(|| missing("chain", name))
    }

    fn add_chain(&mut self, new: &Chain, exclusive: bool) -> Result<()> {
        let Some(old) = self.table.chains.get_mut(&new.name) else {
            self.take_handle();
            self.table.add_chain(new.without_rules());
            return Ok(());
        };
        match (&mut old.base, &new.base) {
            (None, Some(_)) => Err(refuse(
                libc::EOPNOTSUPP,
                "a regular chain cannot become a base chain",
            )),
            _ if exclusive => Err(exists("chain")),
            (_, None) => Ok(()),
            (Some(old), Some(new)) if (old.hook, old.priority) != (new.hook, new.priority) => {
                Err(refuse(
                    libc::EOPNOTSUPP,
                    "a chain's hook and priority cannot change",
                ))
            }
            (Some(old), Some(new)) if old.kind != new.kind => {
                Err(refuse(libc::EEXIST, "the chain has another type"))
            }
            (Some(old), Some(new)) => {
                let old = Arc::make_mut(old);
                old.policy = new.policy;
                old.devices.extend(new.devices.iter().cloned());
                old.devices.sort_unstable();
                old.devices.dedup();
                Ok(())
            }
        }
    }

    fn set_policy(&mut self, name: &Name, policy: Policy) -> Result<()> {
        let base = self.chain(name)?.base.as_mut();
        Arc::make_mut(
            base.ok_or_else(|| refuse(libc::EOPNOTSUPP, "a regular chain has no policy"))?,
        )
        .policy = policy;
        Ok(())
    }

    fn flush_chain(&mut self, name: &Name) -> Result<bool> {
        let rules = std::mem::take(&mut self.chain(name)?.rules);
        self.uses.release(rules.iter().flat_map(Target::of_rule));
        Ok(!rules.is_empty())
    }

    fn add_rule(&mut self, new: &NewRule) -> Result<RuleHandle> {
        // The kernel gets a rule's anonymous maps first, so a missing target in one of them is the
        // first error.
        Target::of_anonymous_maps(&new.rule)
            .iter()
            .try_for_each(|target| target.check(&self.table))?;
        let rules = &self.chain(&new.chain)?.rules;
        let (at, replaced) = match new.position {
            Position::First => (0, 0),
            Position::Last => (rules.len(), 0),
            Position::Before(handle) => (position(rules, handle)?, 0),
            Position::After(handle) => (position(rules, handle)? + 1, 0),
            Position::Replace(handle) => (position(rules, handle)?, 1),
        };
        let targets = Target::of_rule(&new.rule);
        targets
            .iter()
            .try_for_each(|target| target.check(&self.table))?;
        self.unchecked |= !targets.is_empty();
        self.uses.acquire(targets);

        let mut rule = new.rule.clone();
        let handle = *rule.handle.insert(match new.position {
            Position::Replace(handle) => handle,
            _ => self.take_handle(),
        });
        let old: Vec<Rule> = self
            .chain(&new.chain)?
            .rules
            .splice(at..at + replaced, [rule])
            .collect();
        self.uses.release(old.iter().flat_map(Target::of_rule));
        Ok(handle)
    }
}

fn position(rules: &[Rule], handle: RuleHandle) -> Result<usize> {
    rules
        .iter()
        .position(|rule| rule.handle == Some(handle))
        .ok_or_else(|| missing("rule", handle.get()))
}
