//! The Services as they were put. The kernel has only their routes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result, bail};
use hyper::StatusCode;
use nftsvc::format::Document;
use nftsvc::{Dataplane, Service};
use nftsvc_kube::limits::CLUSTER_ENTRIES;
use serde::Serialize;

use super::batch::{Batch, Json, Rest, Stored, entry};
use super::journal::Journal;
use super::reply::{Refusal, line};

/// The file is written anew when it has doubled and grown by this much, so that on average a change
/// costs the same among any number of Services.
const SLACK_BYTES: u64 = 4 << 20;

/// By short id.
type Services = BTreeMap<Arc<str>, Stored>;

pub struct Store {
    services: RwLock<Services>,
    /// Only the driver's thread takes it.
    books: Mutex<Books>,
}

struct Books {
    journal: Journal,
    /// The journal's length when it last had nothing to spare.
    needed: u64,
    /// The sum over all Services.
    entries: usize,
    /// What the changes since the last commit have replaced, and the journal's length before them.
    replaced: Vec<(Arc<str>, Option<Stored>)>,
    committed: u64,
    /// The Services whose changes were taken back, and which the dataplane still has pending.
    taken_back: Vec<Arc<str>>,
}

impl Books {
    /// Nothing so far can be taken back.
    fn settle(&mut self) {
        self.replaced.clear();
        self.committed = self.journal.length();
    }
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    put: &'a [&'a Json],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    delete: &'a [Arc<str>],
}

impl Store {
    /// Makes the table ours, with the file's Services and those that the file has never named.
    pub fn open(path: &Path, dataplane: &mut Dataplane) -> Result<Self> {
        let mut latest = BTreeMap::new();
        let journal = Journal::open(path, dataplane.config().get_table_name(), |changes| {
            let put = changes.put.into_iter().flatten();
            latest.extend(put.map(|it| (Service::short_id(it.id()), Some(it))));
            latest.extend(changes.delete.into_iter().flatten().map(|id| (id, None)));
        });
        let journal = journal.with_context(|| format!("the state file {}", path.display()))?;
        let services = Services::from_iter(latest.values().flatten().map(entry));
        let unknown = dataplane
            .routes()
            .filter(|it| !latest.contains_key(it.service()));
        let unknown = Document::from_routes(dataplane.config().clone(), unknown).services;
        let books = Books {
            replaced: Vec::new(),
            committed: 0,
            taken_back: Vec::new(),
            journal,
            needed: services.values().map(|it| it.json.get().len() as u64).sum(),
            entries: services.values().map(|it| it.entries).sum(),
        };
        let (services, books) = (RwLock::new(services), Mutex::new(books));
        let store = Self { services, books };
        if !unknown.is_empty() {
            let services = unknown.len();
            tracing::warn!(
                services,
                "taking over Services that the table has and the state file lacks"
            );
            let batch = Batch::new("", unknown.clone(), &[], Rest::Stays);
            if let Err(refusal) = batch.and_then(|batch| store.take(batch, dataplane)) {
                bail!(
                    "cannot take over the table's Services: {}; --table chooses another",
                    refusal.error
                );
            }
        }
        dataplane.replace_all(latest.into_values().flatten().chain(unknown));
        store.books().settle();
        Ok(store)
    }

    pub fn get(&self, id: &str) -> Option<Json> {
        self.read()
            .get(&*Service::short_id(id))
            .map(|it| it.json.clone())
    }

    pub fn list(&self) -> Vec<Json> {
        self.read().values().map(|it| it.json.clone()).collect()
    }

    /// Keeps the batch and makes it pending, or does neither. Returns the ids that were put.
    pub fn take(
        &self,
        mut batch: Batch,
        dataplane: &mut Dataplane,
    ) -> Result<Vec<Arc<str>>, Refusal> {
        let services = self.read();
        batch.list_the_rest(dataplane, services.keys().map(|id| &**id))?;
        let ids = batch.put.iter().map(|(id, _)| id.clone()).collect();
        let Batch {
            mut put, delete, ..
        } = batch;
        put.retain(|(id, new)| {
            services
                .get(id)
                .is_none_or(|old| old.json.get() != new.json.get())
        });
        let named: HashSet<_> = put.iter().map(|(id, _)| id).chain(&delete).collect();
        let freed: usize = named
            .into_iter()
            .filter_map(|id| Some(services.get(id)?.entries))
            .sum();
        drop(services);

        let mut books = self.books();
        let entries = books.entries - freed + put.iter().map(|it| it.1.entries).sum::<usize>();
        if entries > CLUSTER_ENTRIES.max(books.entries) {
            return Err(Refusal::too_many("all Services", entries, CLUSTER_ENTRIES));
        }
        if put.len() + delete.len() > 0 {
            let (put, delete) = (&Vec::from_iter(put.iter().map(|it| &it.1.json)), &delete);
            let written = books.journal.append(&line(&Line { put, delete }));
            written.map_err(|error| Refusal::new(StatusCode::INSUFFICIENT_STORAGE, error))?;
        }
        books.entries = entries;
        let mut services = self.write();
        for (id, stored) in put {
            books
                .replaced
                .push((id.clone(), services.insert(id, stored)));
        }
        (books.replaced).extend(delete.iter().map(|id| (id.clone(), services.remove(id))));
        drop(services);
        batch
            .services
            .into_iter()
            .for_each(|it| dataplane.upsert(it));
        delete.iter().for_each(|id| dataplane.remove(id));
        Ok(ids)
    }

    /// For after a failed commit. A change that the kernel never takes would fail every later one.
    pub fn take_back(&self) {
        let (books, mut services) = (&mut *self.books(), self.write());
        while let Some((id, old)) = books.replaced.pop() {
            let entries = |it: &Option<Stored>| it.as_ref().map_or(0, |it| it.entries);
            books.entries += entries(&old);
            books.entries -= entries(&services.remove(&id));
            services.extend(old.map(|old| (id.clone(), old)));
            books.taken_back.push(id);
        }
        if let Err(error) = books.journal.truncate(books.committed) {
            tracing::error!("the state file keeps a change that was refused: {error:#}");
        }
    }

    /// For before a commit: tells the dataplane of what was taken back.
    pub fn restore(&self, dataplane: &mut Dataplane) {
        for id in std::mem::take(&mut self.books().taken_back) {
            let parse = |it: &Stored| serde_json::from_str::<Service>(it.json.get());
            match self.read().get(&id).map(parse) {
                Some(service) => dataplane.upsert(service.expect("we wrote it")),
                None => dataplane.remove(&id),
            }
        }
    }

    /// For after a commit, when the kernel has every deletion and the file can forget them.
    pub fn tidy(&self) {
        let books = &mut *self.books();
        let (journal, needed) = (&mut books.journal, &mut books.needed);
        if journal.length() > *needed * 2 + SLACK_BYTES || journal.was_deleted() {
            let alone = |json| {
                line(&Line {
                    put: &[json],
                    delete: &[],
                })
            };
            if let Err(error) = journal.rewrite(self.read().values().map(|it| &it.json).map(alone))
            {
                tracing::error!("the state file stays as long as it is: {error:#}");
            }
            *needed = journal.length();
        }
        books.settle();
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Services> {
        self.services
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self) -> RwLockReadGuard<'_, Services> {
        self.services.read().unwrap_or_else(PoisonError::into_inner)
    }
}
