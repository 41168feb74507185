//! Reconciling one owner's part of a table that others write to as well.

use std::sync::Arc;

use crate::model::{AnySet, Chain, Element, Name, Rule, Table};
use crate::transaction::{Action, Transaction};

/// The part of a shared table that a reconcile may change.
///
/// Whatever else the desired table has is added if it is missing, and is never changed or deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope<'a> {
    /// The chain of this name with its rules. It is deleted if the desired table lacks it.
    Chain(&'a str),
    /// The rules, elements, chains and sets whose comment is this text, such as a container's id.
    ///
    /// Desired rules and elements without a comment get it. One with another comment is shared:
    /// it is added if it is missing, and outlives its first owner.
    ///
    /// A key belongs to whoever came first. If another owner has it with another value, the commit
    /// fails with [`ErrorKind::Exists`](crate::ErrorKind::Exists). With the same value, or as an
    /// overlapping range, it stays under one tag and goes with that.
    Tag(&'a str),
}

impl Transaction {
    /// Like [`reconcile`](Self::reconcile), but leaves alone what is outside `scope`.
    pub fn reconcile_scope(&mut self, current: Option<&Table>, desired: &Table, scope: Scope<'_>) {
        let current = current.filter(|current| current.id == desired.id);
        let mut whole = current.cloned().unwrap_or_else(|| Table {
            flags: desired.flags,
            comment: desired.comment.clone(),
            ..Table::new(desired.family(), desired.name())
        });
        scope.merge(&mut whole, desired);
        self.reconcile(current, &whole);
        if let Scope::Tag(tag) = scope {
            self.claim_taken_keys(&whole, desired, tag);
        }
    }

    /// Queues the elements that lost to another owner's, so that the commit fails and names one.
    fn claim_taken_keys(&mut self, whole: &Table, desired: &Table, tag: &str) {
        let mut queue = self.on(whole);
        queue.exclusive = true;
        for wanted in desired.sets() {
            let Some(set) = whole.set(wanted.name()) else {
                continue;
            };
            let taken = |element: &&Element| {
                let same = set.elements.with_keys_of(element);
                element.get_comment().is_none_or(|text| text == tag)
                    && same.is_some_and(|same| same.datum != element.datum)
            };
            let lost = AnySet {
                elements: Arc::new(wanted.elements().filter(taken).cloned().collect()),
                ..set.clone()
            };
            queue.all_elements(Action::AddElements, &lost);
        }
    }
}

impl Scope<'_> {
    fn tags(self, comment: Option<&str>) -> bool {
        matches!(self, Self::Tag(tag) if comment == Some(tag))
    }

    fn owns(self, chain: &Chain) -> bool {
        matches!(self, Self::Chain(name) if name == chain.name()) || self.tags(chain.get_comment())
    }

    fn merge(self, whole: &mut Table, desired: &Table) {
        whole.chains.retain(|_, chain| !self.owns(chain));
        whole.sets.retain(|_, set| !self.tags(set.get_comment()));
        if let Self::Tag(tag) = self {
            for chain in whole.chains.values_mut() {
                merge_rules(
                    chain,
                    desired.chain(chain.name()).map_or(&[], Chain::rules),
                    tag,
                );
            }
            for set in whole.sets.values_mut() {
                merge_elements(set, desired.set(set.name()), tag);
            }
        }
        for (name, chain) in &desired.chains {
            whole
                .chains
                .entry(name.clone())
                .or_insert_with(|| match self {
                    Self::Tag(tag) if !self.owns(chain) => {
                        let mut shared = chain.without_rules();
                        merge_rules(&mut shared, &chain.rules, tag);
                        shared
                    }
                    _ => chain.clone(),
                });
        }
        for (name, set) in &desired.sets {
            whole
                .sets
                .entry(name.clone())
                .or_insert_with(|| match self {
                    Self::Tag(tag) if !self.tags(set.get_comment()) => {
                        let mut shared = AnySet {
                            elements: Default::default(),
                            ..set.clone()
                        };
                        merge_elements(&mut shared, Some(set), tag);
                        shared
                    }
                    _ => set.clone(),
                });
        }
        for (key, object) in &desired.objects {
            whole
                .objects
                .entry(key.clone())
                .or_insert_with(|| object.clone());
        }
    }
}

/// The desired rules take the places of the tagged ones. More of them follow the last such place.
fn merge_rules(chain: &mut Chain, desired: &[Rule], tag: &str) {
    let tagged = |rule: &Rule| rule.get_comment() == Some(tag);
    let comment = Name::from(tag);
    let mut ours = Vec::new();
    for mut rule in desired.iter().cloned() {
        rule.comment.get_or_insert_with(|| comment.clone());
        if tagged(&rule) || !chain.rules.contains(&rule) {
            ours.push(rule);
        }
    }
    let last = chain.rules.iter().rposition(tagged);
    let mut ours = ours.into_iter();
    for (index, rule) in std::mem::take(&mut chain.rules).into_iter().enumerate() {
        chain.rules.extend(if tagged(&rule) {
            ours.next()
        } else {
            Some(rule)
        });
        if Some(index) == last {
            chain.rules.extend(&mut ours);
        }
    }
    chain.rules.extend(ours);
}

fn merge_elements(set: &mut AnySet, desired: Option<&AnySet>, tag: &str) {
    let tagged = |element: &Element| element.get_comment() == Some(tag);
    if set.elements().any(tagged) {
        set.retain(|element| !tagged(element));
    }
    for element in desired.into_iter().flat_map(AnySet::elements) {
        // Another owner's element for the same key stays.
        if set.elements.with_keys_of(element).is_none() {
            let mut element = element.clone();
            element
                .extra_mut()
                .comment
                .get_or_insert_with(|| tag.into());
            set.put(element);
        }
    }
}
