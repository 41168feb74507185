//! What the embedder has asked for, and which Services are pending.

use std::sync::Arc;

use indexmap::IndexMap;

use super::claims::Held;
use crate::model::identity::short_id;
use crate::model::{Endpoint, Protocol, Service};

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
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Intent {
    /// It was found in the kernel, and the embedder has not named it.
    #[default]
    Unnamed,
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

    /// `None` unless the Service was given to us and has that port.
    pub fn set_endpoints(
        &mut self,
        id: &str,
        port: (Protocol, u16),
        new: Vec<Endpoint>,
    ) -> Option<()> {
        let (index, _, entry) = self.entries.get_full_mut(&short_id(&id.into()))?;
        let Intent::Serve(service) = &mut entry.intent else {
            return None;
        };
        let mut ports = service.ports.iter_mut();
        ports.find(|it| (it.protocol, it.number) == port)?.endpoints = new;
        self.is_edited = true;
        self.touch(index);
        Some(())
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
                    let both = Service::new(&service.id)
                        .ports(earlier.ports.clone())
                        .ports(service.ports);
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

    pub fn touch_all(&mut self) {
        (0..self.entries.len()).for_each(|index| self.touch(index));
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
        if self.entries[index].intent != intent {
            self.entries[index].intent = intent;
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
