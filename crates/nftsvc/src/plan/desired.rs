//! What the embedder has asked for, and which Services are pending.

use std::sync::Arc;

use indexmap::IndexMap;

use super::claims::Held;
use crate::model::identity::short_id;
use crate::model::{Port, Protocol, Service};

#[derive(Debug, Default)]
pub(crate) struct Desired {
    /// By short id. Entries leave only after a commit, so indices hold until then.
    pub(super) entries: IndexMap<Arc<str>, Entry, foldhash::fast::RandomState>,
    /// The entries that the next commit must plan.
    pub(super) pending: Vec<usize>,
    /// Whether the embedder has asked for any change since the last commit.
    pub is_edited: bool,
    /// Set by `replace_all`: from then on, a Service that we were not given is removed.
    pub owns_table: bool,
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    pub intent: Intent,
    pub claims: Held,
    pub is_pending: bool,
    /// Whether its routes, if it has any, were adopted, and the embedder has named it since.
    pub was_adopted: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Intent {
    /// It was found in the kernel, and the embedder has not named it.
    #[default]
    Adopted,
    Serve(Service),
    Remove,
}

impl Desired {
    pub fn upsert(&mut self, service: Service) {
        let index = self.index(short_id(&service.id));
        self.set(index, Intent::Serve(service));
    }

    pub fn remove(&mut self, id: &str) {
        let index = self.index(short_id(&id.into()));
        self.set(index, Intent::Remove);
    }

    /// A port to change. `None` unless the Service was given to us and has it.
    pub fn port(&mut self, id: &str, protocol: Protocol, number: u16) -> Option<&mut Port> {
        let (index, _, entry) = self.entries.get_full_mut(&short_id(&id.into()))?;
        let Intent::Serve(service) = &mut entry.intent else {
            return None;
        };
        let is_it = |it: &&mut Port| (it.protocol, it.number) == (protocol, number);
        let port = service.ports.iter_mut().find(is_it)?;
        self.is_edited = true;
        (self.pending).extend((!std::mem::replace(&mut entry.is_pending, true)).then_some(index));
        Some(port)
    }

    pub fn replace_all(&mut self, services: impl Iterator<Item = Service>) {
        let more = services.size_hint().0.saturating_sub(self.entries.len());
        self.entries.reserve(more);
        let mut listed = vec![false; self.entries.len()];
        for service in services {
            let index = self.index(short_id(&service.id));
            listed.resize(self.entries.len(), false);
            let service = match &self.entries[index].intent {
                // Neither may win, or the result would depend on the order.
                Intent::Serve(earlier) if listed[index] && *earlier != service => {
                    let both = Service::new(&service.id).ports(earlier.ports.clone());
                    let both = both.ports(service.ports);
                    both.invalid("id", "two different Services have it")
                }
                _ => service,
            };
            listed[index] = true;
            self.set(index, Intent::Serve(service));
        }
        for (index, _) in listed.iter().enumerate().filter(|(_, listed)| !**listed) {
            self.set(index, Intent::Remove);
        }
        self.owns_table = true;
    }

    /// Makes every Service pending, and also those that were only `found` in the kernel.
    pub fn touch_all<'a>(&mut self, found: impl Iterator<Item = &'a Arc<str>>) {
        (0..self.entries.len()).for_each(|index| self.touch(index));
        found.for_each(|id| self.touch_id(id));
    }

    /// Makes a Service pending, also one that has no entry yet.
    pub(super) fn touch_id(&mut self, id: &Arc<str>) {
        let index = self.index(id.clone());
        self.touch(index);
    }

    fn index(&mut self, id: Arc<str>) -> usize {
        let entry = self.entries.entry(id);
        let index = entry.index();
        entry.or_default();
        index
    }

    fn set(&mut self, index: usize, intent: Intent) {
        let entry = &mut self.entries[index];
        if entry.intent != intent {
            entry.was_adopted |= std::mem::replace(&mut entry.intent, intent) == Intent::Adopted;
            self.is_edited = true;
            self.touch(index);
        }
    }

    fn touch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.entries[index].is_pending, true) {
            self.pending.push(index);
        }
    }
}
