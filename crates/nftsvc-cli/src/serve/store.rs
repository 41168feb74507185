//! The Services as they were put. The kernel has only their routes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context, Result};
use hyper::StatusCode;
use nftsvc::{Dataplane, Service};
use serde::Serialize;

use super::batch::{Batch, Json, entry};
use super::journal::Journal;
use super::reply::{Refusal, line};

/// The file is written anew when it has doubled and grown by this much, so that on average a change
/// costs the same among any number of Services.
const SLACK_BYTES: u64 = 4 << 20;

/// By short id.
type Services = BTreeMap<Arc<str>, Json>;

pub struct Store {
    services: RwLock<Services>,
    /// With its length when it last had nothing to spare. Only the driver's thread takes it.
    journal: Mutex<(Journal, u64)>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    put: &'a [&'a Json],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    delete: &'a [Arc<str>],
}

impl Store {
    /// Makes all that the file says pending, deletions too: the last of it may not have been committed.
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
            .find(|it| !latest.contains_key(it.service()));
        if let Some(route) = unknown {
            tracing::warn!(
                "the table has Services that were not put here, such as {:?}; they stay, and are not listed",
                route.service()
            );
        }
        for (id, service) in latest {
            match service {
                Some(service) => dataplane.upsert(service),
                None => dataplane.remove(&id),
            }
        }
        let needed = services.values().map(|it| it.get().len() as u64).sum();
        Ok(Self {
            services: RwLock::new(services),
            journal: Mutex::new((journal, needed)),
        })
    }

    pub fn get(&self, id: &str) -> Option<Json> {
        self.read().get(&*Service::short_id(id)).cloned()
    }

    pub fn list(&self) -> Vec<Json> {
        self.read().values().cloned().collect()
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
        put.retain(|(id, json)| services.get(id).is_none_or(|old| old.get() != json.get()));
        drop(services);

        if put.len() + delete.len() > 0 {
            let (put, delete) = (&Vec::from_iter(put.iter().map(|(_, json)| json)), &delete);
            let mut journal = self.journal.lock().unwrap_or_else(PoisonError::into_inner);
            let written = journal.0.append(&line(&Line { put, delete }));
            written.map_err(|error| Refusal::new(StatusCode::INSUFFICIENT_STORAGE, error))?;
        }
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
        let (journal, needed) = &mut *self.journal.lock().unwrap_or_else(PoisonError::into_inner);
        if journal.length() > *needed * 2 + SLACK_BYTES {
            let alone = |json| {
                line(&Line {
                    put: &[json],
                    delete: &[],
                })
            };
            if let Err(error) = journal.rewrite(self.read().values().map(alone)) {
                tracing::error!("the state file stays as long as it is: {error:#}");
            }
            *needed = journal.length();
        }
    }

    fn read(&self) -> RwLockReadGuard<'_, Services> {
        self.services.read().unwrap_or_else(PoisonError::into_inner)
    }
}
