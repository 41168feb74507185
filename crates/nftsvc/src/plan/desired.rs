//! What the embedder has asked for, and which Services are pending.

use std::sync::Arc;

use indexmap::IndexMap;

use super::claims::Held;
use super::edits::Edits;
use crate::model::identity::short_id;
use crate::model::{AddrPort, Endpoint, Port, Protocol, Service};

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
    pub edits: Option<Box<Edits>>,
    /// Whether it is pending for nothing but `edits` that its routes can follow.
    pub is_only_edited: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Intent {
    /// It was found in the kernel, and the embedder has not named it.
    #[default]
    Adopted,
    Serve(Service),
    Remove,
}

/// The id of a Service, and the protocol and number of one of its ports.
type PortName<'a> = (&'a str, Protocol, u16);
/// The index of the entry, the port with its place, and the entry's edits.
type FoundPort<'a> = (usize, (usize, &'a mut Port), &'a mut Option<Box<Edits>>);

impl Desired {
    pub fn upsert(&mut self, service: Service) {
        let index = self.index(short_id(&service.id));
        self.set(index, Intent::Serve(service));
    }

    pub fn remove(&mut self, id: &str) {
        let index = self.index(short_id(&id.into()));
        self.set(index, Intent::Remove);
    }

    /// `None` unless the Service was given to us and has that port, once.
    pub fn set_endpoints(&mut self, port: PortName<'_>, endpoints: Vec<Endpoint>) -> Option<()> {
        let (index, (_, port), edits) = self.port(port)?;
        (port.endpoints, *edits) = (endpoints, None);
        self.is_edited = true;
        self.touch(index);
        Some(())
    }

    /// Lists `new`, or nothing, at this address. `None` as for [`Self::set_endpoints`].
    pub fn edit(&mut self, port: PortName<'_>, at: AddrPort, new: Option<Endpoint>) -> Option<()> {
        let (index, port, edits) = self.port(port)?;
        if let Some(is_simple) = edits.get_or_insert_default().make(port, at, new) {
            let was_simple = self.entries[index].is_only_edited || !self.entries[index].is_pending;
            self.is_edited = true;
            self.touch(index);
            self.entries[index].is_only_edited = was_simple && is_simple;
        }
        Some(())
    }

    fn port(&mut self, (id, protocol, number): PortName<'_>) -> Option<FoundPort<'_>> {
        let (index, _, entry) = self.entries.get_full_mut(&short_id(&id.into()))?;
        let Intent::Serve(service) = &mut entry.intent else {
            return None;
        };
        let ports = service.ports.iter_mut().enumerate();
        let mut ports = ports.filter(|(_, it)| (it.protocol, it.number) == (protocol, number));
        let port = ports.next().filter(|_| ports.next().is_none())?;
        Some((index, port, &mut entry.edits))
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
            (entry.edits, self.is_edited) = (None, true);
            self.touch(index);
        }
    }

    fn touch(&mut self, index: usize) {
        self.entries[index].is_only_edited = false;
        if !std::mem::replace(&mut self.entries[index].is_pending, true) {
            self.pending.push(index);
        }
    }
}
