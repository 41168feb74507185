//! A sorted list from which a slightly different one is made without copying it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

/// Each new list copies the edits, and beyond so many it copies the items instead.
const MOST_EDITS: usize = 128;

/// Each item once. Its own methods take no time that grows with the list, if the lists that they are
/// given come from one another. Using it as a slice copies an edited list, once.
#[derive(Clone)]
pub(crate) enum Sorted<T> {
    Plain(Arc<[T]>),
    Edited(Arc<Edited<T>>),
}

pub(crate) struct Edited<T> {
    base: Arc<[T]>,
    /// The sorted items that `base` has and this list has not, or the other way round.
    toggled: Vec<T>,
    len: usize,
    whole: OnceLock<Box<[T]>>,
}

impl<T: Copy + Ord> Sorted<T> {
    fn parts(&self) -> (&Arc<[T]>, &[T]) {
        match self {
            Self::Plain(items) => (items, &[]),
            Self::Edited(list) => (&list.base, &list.toggled),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Plain(items) => items.len(),
            Self::Edited(list) => list.len,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn contains(&self, item: &T) -> bool {
        let (base, toggled) = self.parts();
        base.binary_search(item).is_ok() != toggled.binary_search(item).is_ok()
    }

    /// With or without each of these items.
    pub fn edited(&self, edits: &BTreeMap<T, bool>) -> Self {
        let changes = edits.iter().filter(|it| self.contains(it.0) != *it.1);
        let (items, arrive): (Vec<_>, Vec<_>) = changes.map(|it| (*it.0, *it.1)).unzip();
        let (base, toggled) = self.parts();
        let toggled = Vec::from_iter(in_one(toggled, &items));
        if toggled.len() > MOST_EDITS {
            return in_one(base, &toggled).collect();
        }
        let arrivals = arrive.iter().filter(|it| **it).count();
        Self::Edited(Arc::new(Edited {
            base: base.clone(),
            toggled,
            len: self.len() + 2 * arrivals - items.len(),
            whole: OnceLock::new(),
        }))
    }

    /// The items that only one of the two lists has, in order.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = T> + 'a {
        match (self.parts(), other.parts()) {
            ((base, ours), (same, theirs)) if Arc::ptr_eq(base, same) => in_one(ours, theirs),
            _ => in_one(self, other),
        }
    }

    /// The items that `other` does not have.
    pub fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = T> + 'a {
        self.differences(other).filter(|it| self.contains(it))
    }
}

/// The items that only one of two sorted lists has.
fn in_one<'a, T: Copy + Ord>(mut a: &'a [T], mut b: &'a [T]) -> impl Iterator<Item = T> + 'a {
    std::iter::from_fn(move || {
        let common = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        (a, b) = (&a[common..], &b[common..]);
        let is_first = b.first().is_none_or(|b| a.first().is_some_and(|a| a < b));
        if is_first { &mut a } else { &mut b }
            .split_off_first()
            .copied()
    })
}

impl<T: Copy + Ord> Deref for Sorted<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Plain(items) => items,
            Self::Edited(it) => it
                .whole
                .get_or_init(|| in_one(&it.base, &it.toggled).collect()),
        }
    }
}

impl<T> Default for Sorted<T> {
    fn default() -> Self {
        Self::Plain(Arc::default())
    }
}

impl<T: Copy> From<&[T]> for Sorted<T> {
    fn from(items: &[T]) -> Self {
        match items {
            [] => Self::default(),
            _ => Self::Plain(items.into()),
        }
    }
}

impl<T: Copy> From<Vec<T>> for Sorted<T> {
    fn from(items: Vec<T>) -> Self {
        items[..].into()
    }
}

impl<T> FromIterator<T> for Sorted<T> {
    fn from_iter<Items: IntoIterator<Item = T>>(items: Items) -> Self {
        Self::Plain(items.into_iter().collect())
    }
}

impl<T: Copy + Ord> PartialEq for Sorted<T> {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.differences(other).next().is_none()
    }
}

impl<T: Copy + Ord> Eq for Sorted<T> {}

impl<T: Copy + Ord + fmt::Debug> fmt::Debug for Sorted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn any_edits_give_what_a_set_would_have() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut list, mut set) = (Sorted::default(), BTreeSet::new());
        for _ in 0..1000 {
            let edits = (0..random.u8(..5)).map(|_| (random.u16(..400), random.bool()));
            let (edits, mut next) = (BTreeMap::from_iter(edits), set.clone());
            next.extend(edits.keys());
            next.retain(|it| edits.get(it) != Some(&false));
            let edited = list.edited(&edits);
            assert!(list.without(&edited).eq(set.difference(&next).copied()));
            assert_eq!((edited.len(), edited == list), (next.len(), next == set));
            assert!(edited.iter().eq(&next));
            (list, set) = (edited, next);
        }
    }
}
