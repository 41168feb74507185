//! The Services as they were put. The kernel has only their routes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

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
        let mut services = self
            .services
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        services.extend(put);
        delete.iter().for_each(|id| _ = services.remove(id));
        drop(services);
        batch
            .services
            .into_iter()
            .for_each(|it| dataplane.upsert(it));
        delete.iter().for_each(|id| dataplane.remove(id));
        Ok(ids)
    }

    /// For after a commit, when the kernel has every deletion and the file can forget them.
    pub fn tidy(&self) {
        let Books {
            journal, needed, ..
        } = &mut *self.books();
        if journal.length() > *needed * 2 + SLACK_BYTES {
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
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self) -> RwLockReadGuard<'_, Services> {
        self.services.read().unwrap_or_else(PoisonError::into_inner)
    }
}
