//! What operations do to a table's sets.

use std::ops::Range;
use std::sync::Arc;

use super::references::Target;
use super::refusal::{busy, exists, missing, refuse};
use super::table::Stored;
use crate::error::Result;
use crate::model::{AnySet, Definition, Element, Name, SetFlags};
use crate::print;
use crate::transaction::ElementList;
use crate::value::{Value, layout};

impl Stored {
    pub(super) fn add_set(&mut self, new: &Arc<Definition>, exclusive: bool) -> Result<()> {
        match self.table.set(&new.name) {
            None => {
                self.take_handle();
                self.table.add_any_set(AnySet::new((**new).clone()));
            }
            Some(_) if exclusive => return Err(exists("set")),
            Some(old)
                if same_types(old, new)
                    && old.flags == new.flags
                    && old.statements == new.statements =>
            {
                self.redefined.push(new.clone());
            }
            Some(_) => {
                return Err(refuse(
                    libc::EEXIST,
                    "the set exists with other types or flags",
                ));
            }
        }
        Ok(())
    }

    pub(super) fn finish_sets(&mut self) {
        for new in self.redefined.drain(..) {
            if let Some(set) = self
                .table
                .sets
                .get_mut(&new.name)
                .map(AnySet::definition_mut)
            {
                (set.size, set.timeout, set.gc_interval) =
                    (new.size.or(set.size), new.timeout, new.gc_interval);
            }
        }
    }

    pub(super) fn flush_set(&mut self, name: &Name) -> Result<bool> {
        let old = self.set_to_change(name)?.clone();
        self.set_to_change(name)?.clear();
        self.uses.release(
            old.elements()
                .filter_map(|element| Target::of_element(&old, element)),
        );
        Ok(!old.is_empty())
    }

    pub(super) fn add_elements(&mut self, list: &ElementList, exclusive: bool) -> Result<bool> {
        let set = self.set_for(list)?;
        // The ranges of a plain set come joined, so they can overlap only what was there before.
        let rivals = if set.has_end_elements() && !set.is_map() {
            set.len()
        } else {
            usize::MAX
        };
        let mut changed = false;
        for element in list.iter() {
            let target = Target::of_element(&list.set, element);
            target
                .iter()
                .try_for_each(|target| target.check(&self.table))?;
            let set = self
                .table
                .set_mut(&list.set.name)
                .ok_or_else(|| missing("set", &list.set.name))?;
            if let Some(old) = set.elements.with_keys_of(element) {
                if exclusive || old.datum != element.datum {
                    return Err(refuse(
                        libc::EEXIST,
                        format_args!("{} is in the set already", print::key(set, element)),
                    ));
                }
                if old.get_timeout() != element.get_timeout() {
                    let mut renewed = old.clone();
                    renewed.extra_mut().timeout =
                        element.extra.as_ref().and_then(|extra| extra.timeout);
                    set.put(renewed);
                    changed = true;
                }
                continue;
            }
            insert(set, element, rivals)?;
            self.unchecked |= target.is_some();
            self.uses.acquire(target);
            changed = true;
        }
        Ok(changed)
    }

    pub(super) fn delete_elements(&mut self, list: &ElementList) -> Result<()> {
        let (set, mut targets) = (self.set_for(list)?, Vec::new());
        for element in list.iter() {
            // The kernel deletes a range of a concatenation by any key that it holds.
            let holder = || set.elements().find(|old| holds(set, old, element.key()));
            let by_any_key = set.has_intervals() && !set.has_end_elements();
            let old = set
                .elements
                .with_keys_of(element)
                .or_else(|| by_any_key.then(holder)?);
            let old = old
                .ok_or_else(|| {
                    refuse(
                        libc::ENOENT,
                        format_args!("{} is not in the set", print::key(set, element)),
                    )
                })?
                .clone();
            set.elements_mut().remove(old.key(), old.end());
            targets.extend(Target::of_element(set, &old));
        }
        self.uses.release(targets);
        Ok(())
    }

    fn set_to_change(&mut self, name: &Name) -> Result<&mut AnySet> {
        let set = self
            .table
            .set_mut(name)
            .ok_or_else(|| missing("set", name))?;
        let frozen = set.has(SetFlags::CONSTANT) && self.uses.contains(&Target::Set(name.clone()));
        if frozen {
            Err(busy("constant set"))
        } else {
            Ok(set)
        }
    }

    fn set_for(&mut self, list: &ElementList) -> Result<&mut AnySet> {
        let set = self.set_to_change(&list.set.name)?;
        let fits = same_types(set, &list.set) && set.has_intervals() == list.set.has_intervals();
        if fits {
            Ok(set)
        } else {
            Err(refuse(libc::EINVAL, "the set has other types"))
        }
    }
}

fn same_types(a: &Definition, b: &Definition) -> bool {
    a.key == b.key && a.content == b.content
}

/// Adds a new element, which must not overlap the first `rivals` ones.
fn insert(set: &mut AnySet, new: &Element, rivals: usize) -> Result<()> {
    let mut element = new.clone();
    if !new.is_catch_all() {
        if set.has_intervals()
            && set
                .elements()
                .take(rivals)
                .any(|old| overlap(set, old, new))
        {
            return Err(refuse(
                libc::EEXIST,
                format_args!("{} overlaps an element of the set", print::key(set, new)),
            ));
        }
        let keyed = || set.len() - usize::from(set.elements.get(&Value::new(&[]), None).is_some());
        if let Some(size) = set.size.filter(|&size| keyed() >= size as usize) {
            return Err(refuse(
                libc::ENFILE,
                format_args!("the set is full, at its size of {size}"),
            ));
        }
    }
    if element.statements().is_empty() && !set.statements.is_empty() {
        element.extra_mut().statements = set.statements.as_slice().into();
    }
    set.put(element);
    Ok(())
}

fn overlap(set: &Definition, old: &Element, new: &Element) -> bool {
    // Of a concatenation, the kernel looks up only the lowest and the highest new key.
    holds(set, old, new.key())
        || holds(set, old, new.last())
        || set.has_end_elements() && holds(set, new, old.key())
}

fn holds(set: &Definition, range: &Element, key: &Value) -> bool {
    let within = |part: Range<usize>| {
        (&range.key[part.clone()]..=&range.last()[part.clone()]).contains(&&key[part])
    };
    !range.is_catch_all()
        && !key.is_empty()
        && layout(set.key_types()).all(|(_, part)| within(part))
}
