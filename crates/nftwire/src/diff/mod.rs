//! The differ: the least operations that turn one table into another.

mod rules;
mod scope;

use std::collections::HashSet;
use std::sync::Arc;

pub use scope::Scope;

use crate::model::{
    AnySet, BaseChain, Chain, Content, Datum, Definition, Element, Name, NameMap, Object,
    ObjectKind, Rule, SetFlags, SetRef, Statement, Table, TableFlags,
};
use crate::transaction::{Action, ElementList, Listed, Position, Queue, Transaction};
use rules::RuleEdits;

type Names<'a> = HashSet<&'a str, foldhash::fast::FixedState>;

impl Transaction {
    /// Queues what turns `current` into `desired`. Without a `current` the table must not exist.
    ///
    /// - Nothing is written for what is unchanged, so its counters go on.
    /// - A dynamic set keeps its elements and its size, and a table keeps its comment.
    /// - A set, chain or object that the kernel cannot change in place is replaced, together with
    ///   the rules and elements that use it.
    /// - A flowtable that `desired` lacks stays if its rules use it.
    /// - Rules that were read back are edited by handle. Without handles a chain that differs is
    ///   written anew.
    /// - Additions are exclusive, so the commit fails if `current` was wrong about them.
    ///
    /// The two tables may be just the part of a large table that changes. The cost is in
    /// proportion to their size, and sets that share their elements cost nothing.
    pub fn reconcile(&mut self, current: Option<&Table>, desired: &Table) {
        let current = current.filter(|current| current.id == desired.id);
        let mut queue = self.on(desired);
        queue.exclusive = true;
        let Some(current) = current else {
            return queue.whole_table();
        };
        let diff = Diff::new(current, desired);
        if diff.needs_new_table() {
            queue.push(Action::DeleteTable);
            return queue.whole_table();
        }
        diff.queue(&mut queue);
    }
}

/// The entry of the same name. Tables that are built alike have it at the same index.
fn counterpart<'a, T>(map: &'a NameMap<T>, index: usize, name: &Name) -> Option<&'a T> {
    match map.get_index(index) {
        Some((found, entry)) if Arc::ptr_eq(found, name) || found == name => Some(entry),
        _ => map.get(name),
    }
}

/// Each entry of `ours` with its counterpart in `theirs`.
fn pairs<'a, T>(
    ours: &'a NameMap<T>,
    theirs: &'a NameMap<T>,
) -> impl Iterator<Item = (&'a T, Option<&'a T>)> {
    ours.iter()
        .enumerate()
        .map(|(index, (name, entry))| (entry, counterpart(theirs, index, name)))
}

fn same_hook(current: Option<&BaseChain>, desired: Option<&BaseChain>) -> bool {
    fn hook(base: &BaseChain) -> impl PartialEq {
        (base.kind, base.hook, base.priority, &base.devices)
    }
    current.map(hook) == desired.map(hook)
}

fn same_definition(current: &Arc<Definition>, desired: &Arc<Definition>) -> bool {
    if Arc::ptr_eq(current, desired) || current == desired {
        return true;
    }
    let mut tolerated = Definition::clone(desired);
    tolerated.auto_merge = current.auto_merge;
    // The kernel gives a set without a size this one as soon as a rule updates it, and `nft` gives
    // a constant set the number of its elements.
    let sized_for_us = current.size == Some(0xffff) && current.has(SetFlags::TIMEOUT)
        || current.has(SetFlags::CONSTANT);
    if desired.is_dynamic() || desired.size.is_none() && sized_for_us {
        tolerated.size = current.size;
    }
    if desired.is_dynamic() {
        tolerated.comment.clone_from(&current.comment);
    }
    **current == tolerated
}

struct Diff<'a> {
    current: &'a Table,
    desired: &'a Table,
    /// What both tables have, but must be deleted and made again.
    chains: Names<'a>,
    sets: Names<'a>,
    objects: Names<'a>,
}

impl<'a> Diff<'a> {
    fn new(current: &'a Table, desired: &'a Table) -> Self {
        let mut diff = Self {
            current,
            desired,
            chains: Names::default(),
            sets: Names::default(),
            objects: Names::default(),
        };
        for (new, old) in pairs(&desired.chains, &current.chains) {
            if old
                .is_some_and(|old| !same_hook(old.base(), new.base()) || old.comment != new.comment)
            {
                diff.chains.insert(new.name());
            }
        }
        for (key, new) in &desired.objects {
            if current.objects.get(key).is_some_and(|old| old != new) {
                diff.objects.insert(new.name());
            }
        }
        for (new, old) in pairs(&desired.sets, &current.sets) {
            let frozen = |old: &AnySet| old.has(SetFlags::CONSTANT) && old.merged() != new.merged();
            if old.is_some_and(|old| {
                !same_definition(&old.definition, &new.definition) || frozen(old)
            }) {
                diff.sets.insert(new.name());
            }
        }
        diff
    }

    /// Ownership cannot be given up, and the kernel refuses to wake a table in a transaction that
    /// deletes one of its base chains before, or adds one after.
    fn needs_new_table(&self) -> bool {
        let changed = self.current.flags ^ self.desired.flags;
        let was_base = |name: &&str| {
            self.current
                .chain(name)
                .is_some_and(|chain| chain.base.is_some())
        };
        // A table that has outlived its owner can be claimed in place.
        let orphan = self.current.flags & !TableFlags::DORMANT == TableFlags::PERSIST;
        let changeable = TableFlags::DORMANT | if orphan { TableFlags::OWNER } else { 0 };
        changed & !changeable != 0 || changed != 0 && self.chains.iter().any(was_base)
    }

    /// Whether it is a flowtable that the desired rules use without declaring it, because somebody
    /// else keeps it.
    fn is_borrowed(&self, object: &Object) -> bool {
        let mut used = false;
        if object.kind == ObjectKind::FLOWTABLE {
            for rule in self.desired.chains().flat_map(Chain::rules) {
                rule.walk(&mut |statement| {
                    used |= match statement {
                        Statement::Object(ObjectKind::FLOWTABLE, name) => *name == object.name,
                        Statement::Raw(raw) => raw.mentions(object.name()),
                        _ => false,
                    }
                });
            }
        }
        used
    }

    fn element_is_stale(&self, element: &Element) -> bool {
        element
            .chain()
            .is_some_and(|chain| self.chains.contains(chain))
            || matches!(&element.datum, Datum::Object(name) if self.objects.contains(&**name))
    }

    /// Whether the rule uses something that is replaced.
    fn rule_is_stale(&self, rule: &Rule) -> bool {
        if self.chains.is_empty() && self.sets.is_empty() && self.objects.is_empty() {
            return false;
        }
        let mut stale = false;
        rule.walk(&mut |statement| {
            stale |= match statement {
                Statement::Verdict(verdict) => verdict
                    .chain()
                    .is_some_and(|chain| self.chains.contains(chain)),
                Statement::Object(_, name) => self.objects.contains(&**name),
                Statement::Raw(raw) => {
                    let mut replaced = self.chains.iter().chain(&self.sets).chain(&self.objects);
                    replaced.any(|name| raw.mentions(name))
                }
                _ => false,
            };
            statement.sets(&mut |set| {
                stale |= match set {
                    SetRef::Named(name) => self.sets.contains(&**name),
                    SetRef::Anonymous(set) => {
                        set.elements().any(|element| self.element_is_stale(element))
                    }
                }
            });
        });
        stale
    }

    fn chain_pairs(
        &self,
        ours: &'a Table,
        theirs: &'a Table,
    ) -> impl Iterator<Item = (&'a Chain, Option<&'a Chain>)> {
        pairs(&ours.chains, &theirs.chains)
            .map(|(chain, kept)| (chain, kept.filter(|_| !self.chains.contains(chain.name()))))
    }

    fn set_pairs(
        &self,
        ours: &'a Table,
        theirs: &'a Table,
    ) -> impl Iterator<Item = (&'a AnySet, Option<&'a AnySet>)> {
        pairs(&ours.sets, &theirs.sets)
            .map(|(set, kept)| (set, kept.filter(|_| !self.sets.contains(set.name()))))
    }

    /// The kernel refuses dangling references. So rules and elements are deleted before the chains,
    /// sets and objects that they use, and added after them.
    fn queue(&self, queue: &mut Queue<'_>) {
        let (current, desired) = (self.current, self.desired);
        let new_rules = self.delete_rules(queue);
        let new_elements = self.delete_elements(queue);
        for (old, _) in self
            .set_pairs(current, desired)
            .filter(|pair| pair.1.is_none())
        {
            self.release_targets(queue, old);
            queue.push(Action::DeleteSet(old.name.clone()));
        }
        for (key, old) in &current.objects {
            let goes = match desired.objects.contains_key(key) {
                true => self.objects.contains(old.name()),
                false => !self.is_borrowed(old),
            };
            if goes {
                queue.push(Action::DeleteObject(old.kind, old.name.clone()));
            }
        }
        self.change_chains(queue);
        for (key, new) in &desired.objects {
            if !current.objects.contains_key(key) || self.objects.contains(new.name()) {
                queue.push(Action::AddObject(Box::new(new.clone())));
            }
        }
        let mut to_fill = Vec::new();
        for (new, _) in self
            .set_pairs(desired, current)
            .filter(|pair| pair.1.is_none())
        {
            queue.push(Action::AddSet(new.definition.clone()));
            match new.has(SetFlags::CONSTANT) {
                true => queue.all_elements(Action::AddElements, new),
                false => to_fill.push(new),
            }
        }
        for (chain, position, rule) in new_rules {
            queue.rule(chain.name.clone(), position, rule.clone());
        }
        to_fill
            .into_iter()
            .for_each(|set| queue.all_elements(Action::AddElements, set));
        new_elements
            .into_iter()
            .for_each(|list| queue.push(Action::AddElements(list)));
    }

    /// Before Linux 6.4 a deleted map holds on to its chains and objects until after the commit,
    /// but a deleted element does not. One that is constant or may have expired cannot be deleted.
    fn release_targets(&self, queue: &mut Queue<'_>, map: &AnySet) {
        let has_targets = matches!(map.content, Content::Verdicts | Content::Objects(_));
        if !has_targets || map.has(SetFlags::CONSTANT) || map.has(SetFlags::TIMEOUT) {
            return;
        }
        let goes = |element: &Element| match (&element.datum, &map.content) {
            (Datum::Object(name), Content::Objects(kind)) => {
                !self.desired.objects.contains_key(&(*kind, name.clone()))
            }
            _ => (element.chain()).is_some_and(|chain| self.desired.chain(chain).is_none()),
        };
        let mut holding = map.clone();
        holding.retain(|element| goes(element) || self.element_is_stale(element));
        queue.all_elements(Action::DeleteElements, &holding);
    }

    /// Returns the rules to add.
    fn delete_rules(&self, queue: &mut Queue<'_>) -> Vec<(&'a Chain, Position, &'a Rule)> {
        let flush = |chain: &Chain| Action::FlushChain(chain.name.clone(), chain.rules.len());
        for (old, kept) in self.chain_pairs(self.current, self.desired) {
            if kept.is_none() && !old.rules.is_empty() {
                queue.push(flush(old));
            }
        }
        let mut added = Vec::new();
        for (new, old) in self.chain_pairs(self.desired, self.current) {
            let old_rules = old.map_or(&[][..], Chain::rules);
            let edits = RuleEdits::between(old_rules, &new.rules, |rule| self.rule_is_stale(rule));
            match edits.deleted {
                Some(handles) => handles
                    .into_iter()
                    .for_each(|handle| queue.push(Action::DeleteRule(new.name.clone(), handle))),
                None => old.into_iter().for_each(|old| queue.push(flush(old))),
            }
            added.extend(
                edits
                    .added
                    .into_iter()
                    .map(|(position, rule)| (new, position, rule)),
            );
        }
        added
    }

    /// Returns the elements to add to the sets that stay.
    fn delete_elements(&self, queue: &mut Queue<'_>) -> Vec<ElementList> {
        let any_stale = !self.chains.is_empty() || !self.objects.is_empty();
        let mut added = Vec::new();
        for (new, old) in self.set_pairs(self.desired, self.current) {
            let Some(old) =
                old.filter(|old| !(new.is_dynamic() || old.is_empty() && new.is_empty()))
            else {
                continue;
            };
            if Arc::ptr_eq(&old.elements, &new.elements) && !any_stale {
                continue;
            }
            let (before, after) = (&*old.merged(), &*new.merged());
            let differing = |(element, same): (&Element, Option<&Element>)| {
                let stays = same == Some(element) && !(any_stale && self.element_is_stale(element));
                (!stays).then(|| element.clone())
            };
            let list = |elements| ElementList {
                set: new.definition.clone(),
                elements: Listed::Some(elements),
            };
            let coming: Vec<_> = after.paired_with(before).filter_map(differing).collect();
            if after.len() - coming.len() < before.len() {
                let going = before.paired_with(after).filter_map(differing);
                queue.push(Action::DeleteElements(list(going.collect())));
            }
            if !coming.is_empty() {
                added.push(list(coming));
            }
        }
        added
    }

    /// Base chains are added before the table wakes, and changed or deleted after: the kernel
    /// takes no other order.
    fn change_chains(&self, queue: &mut Queue<'_>) {
        let (current, desired) = (self.current, self.desired);
        for (new, _) in self
            .chain_pairs(desired, current)
            .filter(|pair| pair.1.is_none())
        {
            if self.chains.contains(new.name()) {
                queue.push(Action::DeleteChain(new.name.clone()));
            }
            queue.push(Action::AddChain(new.without_rules()));
        }
        if current.flags != desired.flags {
            queue.push(Action::SetTableFlags(desired.flags));
        }
        let policy = |chain: &Chain| chain.base().map(|base| base.policy);
        for (old, new) in pairs(&current.chains, &desired.chains) {
            match new.map(policy) {
                None => queue.push(Action::DeleteChain(old.name.clone())),
                Some(Some(wanted))
                    if policy(old) != Some(wanted) && !self.chains.contains(old.name()) =>
                {
                    queue.push(Action::SetPolicy(old.name.clone(), wanted));
                }
                Some(_) => {}
            }
        }
    }
}
