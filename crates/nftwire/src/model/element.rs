//! The elements of sets, in their dynamic form.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use indexmap::{Equivalent, IndexSet, set::MutableValues};

use super::{Counter, Definition, Statement, Verdict};
use crate::value::{Value, layout};

/// What a map holds for a key.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Datum {
    /// Nothing, as in a set.
    #[default]
    None,
    /// A value. In a map of ranges it is the lowest and the highest in a row.
    Value(Value),
    /// A verdict.
    Verdict(Verdict),
    /// The name of an object.
    Object(Arc<str>),
}

/// An element of a set or a map. Equality ignores what the kernel changes as time and packets pass.
#[derive(Clone, Debug)]
pub struct Element {
    pub(crate) key: Value,
    pub(crate) datum: Datum,
    pub(crate) extra: Option<Box<Extra>>,
}

/// The rarely used parts of an element, boxed so that a plain element stays small.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extra {
    pub end: Option<Value>,
    pub comment: Option<Box<str>>,
    /// In milliseconds. Zero says that the element outlives the set's timeout.
    pub timeout: Option<u64>,
    pub expires: Option<std::num::NonZeroU64>,
    pub statements: Box<[Statement]>,
}

impl PartialEq for Element {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
            && self.datum == other.datum
            && (self.extra.is_none() && other.extra.is_none()
                || self.end() == other.end()
                    && self.get_comment() == other.get_comment()
                    && self.get_timeout() == other.get_timeout()
                    && self.conditions().eq(other.conditions()))
    }
}

impl Eq for Element {}

impl Element {
    #[inline]
    pub(crate) fn new(key: Value) -> Self {
        Self {
            key,
            datum: Datum::None,
            extra: None,
        }
    }

    pub(crate) fn range(first: Value, last: Value) -> Self {
        let mut element = Self::new(first);
        element.set_end(last);
        element
    }

    pub(crate) fn set_end(&mut self, last: Value) {
        if last != self.key || self.end().is_some() {
            let end = Some(last).filter(|last| *last != self.key);
            self.extra_mut().end = end;
        }
    }

    pub(crate) fn extra_mut(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// The key, or the lowest key of a range. It is empty for the catch-all element.
    pub fn key(&self) -> &Value {
        &self.key
    }

    /// The highest key of a range. In a concatenation each part is a range of its own.
    #[inline]
    pub fn end(&self) -> Option<&Value> {
        self.extra.as_ref()?.end.as_ref()
    }

    pub(crate) fn last(&self) -> &Value {
        self.end().unwrap_or(&self.key)
    }

    /// Whether it is `*`, which matches any key that no other element does.
    pub fn is_catch_all(&self) -> bool {
        self.key.is_empty()
    }

    /// What the map holds for the key.
    pub fn datum(&self) -> &Datum {
        &self.datum
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&str> {
        self.extra.as_ref()?.comment.as_deref()
    }

    /// Its own timeout, if that is not the set's.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.extra.as_ref()?.timeout.map(Duration::from_millis)
    }

    /// How long it had left when it was read.
    pub fn expires(&self) -> Option<Duration> {
        self.extra
            .as_ref()?
            .expires
            .map(|left| Duration::from_millis(left.get()))
    }

    /// Its counters, limits and quotas.
    pub fn statements(&self) -> &[Statement] {
        self.extra.as_ref().map_or(&[], |extra| &extra.statements)
    }

    /// What it had counted when it was read.
    pub fn counter(&self) -> Option<Counter> {
        Counter::first_in(self.statements())
    }

    fn conditions(&self) -> impl Iterator<Item = &Statement> {
        self.statements()
            .iter()
            .filter(|statement| statement.is_limit())
    }

    /// The name of the chain that its verdict leads to.
    pub(crate) fn chain(&self) -> Option<&str> {
        match &self.datum {
            Datum::Verdict(verdict) => verdict.chain(),
            _ => None,
        }
    }
}

/// An element that is identified by its keys alone.
#[derive(Clone, Debug)]
struct Keyed(Element);

#[derive(PartialEq)]
struct Keys<'a>(&'a Value, Option<&'a Value>);

impl Hash for Keys<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Hash for Keyed {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.key.hash(state);
    }
}

impl Equivalent<Keyed> for Keys<'_> {
    #[inline]
    fn equivalent(&self, other: &Keyed) -> bool {
        *self == Keys(&other.0.key, other.0.end())
    }
}

impl PartialEq for Keyed {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Keys(&self.0.key, self.0.end()).equivalent(other)
    }
}

impl Eq for Keyed {}

/// The elements of one set, in the order in which they came.
#[derive(Clone, Debug, Default)]
pub(crate) struct Elements(IndexSet<Keyed, foldhash::fast::RandomState>);

impl Elements {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Element> + Clone {
        self.0.iter().map(|keyed| &keyed.0)
    }

    #[inline]
    pub fn get(&self, key: &Value, end: Option<&Value>) -> Option<&Element> {
        self.0.get(&Keys(key, end)).map(|keyed| &keyed.0)
    }

    /// The element with the same keys as `other`.
    #[inline]
    pub fn with_keys_of(&self, other: &Element) -> Option<&Element> {
        self.get(&other.key, other.end())
    }

    /// Pairs each element with the one in `other` that has the same keys. Large sets tend to be
    /// filled in much the same order, so looking just after the previous match first spares a cache
    /// miss.
    pub fn paired_with<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a Element, Option<&'a Element>)> {
        let mut next = 0;
        self.0.iter().map(move |keyed| {
            let neighbour = other.0.get_index(next).filter(|same| *same == keyed);
            let found = neighbour
                .map(|same| (next, same))
                .or_else(|| other.0.get_full(keyed));
            next = found.map_or(next, |(index, _)| index + 1);
            (&keyed.0, found.map(|(_, same)| &same.0))
        })
    }

    /// Adds or replaces an element. The caller must not change the keys of the result.
    #[inline]
    pub fn insert(&mut self, element: Element) -> Option<&mut Element> {
        let (index, _) = self.0.replace_full(Keyed(element));
        self.0.get_index_mut2(index).map(|keyed| &mut keyed.0)
    }

    pub fn remove(&mut self, key: &Value, end: Option<&Value>) -> Option<Element> {
        self.0.swap_take(&Keys(key, end)).map(|keyed| keyed.0)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Element) -> bool) {
        self.0.retain(|keyed| keep(&keyed.0));
    }

    /// Caps the reservation, because the number may come from a netlink message or from an endless
    /// iterator.
    pub fn reserve(&mut self, additional: usize) {
        self.0.reserve(additional.min(1 << 20));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The same keys with overlapping ranges joined, or `None` if none overlap. Ranges of a
    /// concatenation are joined where they differ in one part only. Those of a map must also have
    /// the same value.
    pub fn merged(&self, definition: &Definition) -> Option<Self> {
        if !definition.has_intervals() || self.len() < 2 {
            return None;
        }
        let len = definition.key.len();
        let fits = |element: &&Element| element.key.len() == len && element.last().len() == len;
        let mut merged: Option<Self> = None;
        for (_, part) in layout(definition.key_types()) {
            let all = merged.as_ref().unwrap_or(self);
            let mut sorted: Vec<&Element> = all.iter().filter(fits).collect();
            let is_range =
                |element: &&Element| element.key[part.clone()] != element.last()[part.clone()];
            let joins_single_keys = definition.auto_merge && definition.has_end_elements();
            if !joins_single_keys && !sorted.iter().any(is_range) {
                continue;
            }
            sorted.sort_unstable_by(|a, b| {
                (other_parts(a, &part), &a.key, b.last()).cmp(&(
                    other_parts(b, &part),
                    &b.key,
                    a.last(),
                ))
            });
            if sorted
                .windows(2)
                .any(|pair| overlap(pair[0], pair[1], &part, definition.auto_merge))
            {
                let joined = join(&sorted, &part, definition.auto_merge);
                merged = Some(
                    joined
                        .into_iter()
                        .chain(all.iter().filter(|each| !fits(each)).cloned())
                        .collect(),
                );
            }
        }
        merged
    }
}

fn other_parts<'a>(element: &'a Element, part: &Range<usize>) -> [&'a [u8]; 4] {
    let (first, last) = (&element.key, element.last());
    [
        &first[..part.start],
        &last[..part.start],
        &first[part.end..],
        &last[part.end..],
    ]
}

/// Whether `next`, which does not start earlier, can be joined to `previous`.
fn overlap(previous: &Element, next: &Element, part: &Range<usize>, adjacent_too: bool) -> bool {
    let (end, start) = (&previous.last()[part.clone()], &next.key[part.clone()]);
    other_parts(previous, part) == other_parts(next, part)
        && previous.datum == next.datum
        && (start <= end
            || adjacent_too
                && Value::new(end)
                    .step(true)
                    .is_some_and(|after| *after == *start))
}

fn join(sorted: &[&Element], part: &Range<usize>, adjacent_too: bool) -> Vec<Element> {
    let mut joined: Vec<Element> = Vec::new();
    for &next in sorted {
        match joined.last_mut() {
            Some(previous) if overlap(previous, next, part, adjacent_too) => {
                previous.set_end(previous.last().max(next.last()).clone());
            }
            _ => joined.push(next.clone()),
        }
    }
    joined
}

impl std::ops::Index<usize> for Elements {
    type Output = Element;

    #[inline]
    fn index(&self, index: usize) -> &Element {
        &self.0[index].0
    }
}

impl FromIterator<Element> for Elements {
    fn from_iter<I: IntoIterator<Item = Element>>(elements: I) -> Self {
        Self(elements.into_iter().map(Keyed).collect())
    }
}

impl PartialEq for Elements {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len()
            && self
                .iter()
                .all(|element| other.with_keys_of(element) == Some(element))
    }
}
