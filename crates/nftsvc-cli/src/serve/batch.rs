//! What one request changes, checked and ready for the driver's thread.

use std::collections::HashSet;
use std::sync::Arc;

use hyper::StatusCode;
use nftsvc::{Dataplane, OneLine, Route, Service};
use nftsvc_kube::limits::{self, SERVICE_ENTRIES};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::reply::Refusal;

/// The body of `POST /v1/batch`, and a line of the state file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with put or delete")]
pub struct Changes {
    // Go writes an empty list as null.
    pub put: Option<Vec<Service>>,
    pub delete: Option<Vec<String>>,
}

/// A Service in the format's shortest form.
pub type Json = Arc<RawValue>;

pub struct Stored {
    pub json: Json,
    /// About how many elements it takes in the kernel, which a short text can make very many.
    pub entries: usize,
}

/// All ids are short ones.
pub struct Batch {
    pub services: Vec<Service>,
    /// For each of the Services.
    pub put: Vec<(Arc<str>, Stored)>,
    pub delete: Vec<Arc<str>>,
    pub rest: Rest,
}

/// What becomes of the Services that are not named.
#[derive(Clone, Copy, PartialEq)]
pub enum Rest {
    Stays,
    Goes { force: bool },
}

pub fn entry(service: &Service) -> (Arc<str>, Stored) {
    let json = serde_json::value::to_raw_value(service).expect("it has no keys but strings");
    let (json, entries) = (json.into(), limits::entries(service));
    (
        Service::short_id(service.id()).into(),
        Stored { json, entries },
    )
}

impl Batch {
    /// `list` is what the request calls the Services.
    pub fn new(
        list: &str,
        services: Vec<Service>,
        delete: &[String],
        rest: Rest,
    ) -> Result<Self, Refusal> {
        let invalid = services.iter().filter_map(|it| it.validate().err());
        Refusal::invalid(invalid.collect()).map_or(Ok(()), Err)?;
        let put = Vec::from_iter(services.iter().map(entry));
        let delete = Vec::from_iter(delete.iter().map(|id| Arc::from(Service::short_id(id))));
        if let Some((id, stored)) = put.iter().find(|it| it.1.entries > SERVICE_ENTRIES) {
            let subject = format!("Service {}", OneLine(id));
            return Err(Refusal::too_many(&subject, stored.entries, SERVICE_ENTRIES));
        }

        let mut named = HashSet::new();
        let twice = |path, id| Refusal::bad(path, format_args!("{} is named twice", OneLine(id)));
        if let Some(index) = put.iter().position(|(id, _)| !named.insert(id)) {
            return Err(twice(format!("{list}[{index}].id"), &put[index].0));
        }
        if let Some(index) = delete.iter().position(|id| named.contains(id)) {
            return Err(twice(format!("delete[{index}]"), &delete[index]));
        }
        Ok(Self {
            services,
            put,
            delete,
            rest,
        })
    }

    /// Adds to the deletions what is in the kernel or `stored`, and not in the batch.
    pub fn list_the_rest<'a>(
        &mut self,
        dataplane: &'a Dataplane,
        stored: impl Iterator<Item = &'a str>,
    ) -> Result<(), Refusal> {
        let Rest::Goes { force } = self.rest else {
            return Ok(());
        };
        let shortfall = || dataplane.shortfall(dataplane.config(), &self.services);
        if !force && shortfall().is_some_and(|it| it.is_loss()) {
            let error = "this would take every Service or every endpoint from a working table; \
                         ?force=true goes on anyway";
            return Err(Refusal::new(StatusCode::CONFLICT, error));
        }
        let mut named = HashSet::<&str>::from_iter(self.put.iter().map(|(id, _)| &**id));
        let all = stored.chain(dataplane.routes().map(Route::service));
        self.delete = all.filter(|id| named.insert(id)).map(Arc::from).collect();
        Ok(())
    }
}
