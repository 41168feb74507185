//! The Services that a command line names.

use anyhow::{Result, bail};
use clap::Args;
use nftsvc::{Dataplane, Route, Service};

#[derive(Args)]
pub struct Selection {
    /// Only these Services: NAMESPACE/NAME, or a NAME in any namespace.
    #[arg(value_name = "SERVICE")]
    services: Vec<String>,
}

impl Selection {
    /// Their routes, sorted by Service. It is an error if a name has none.
    pub fn routes<'a>(&self, dataplane: &'a Dataplane) -> Result<Vec<&'a Route>> {
        let mut is_found = std::collections::BTreeMap::from_iter(
            (self.services.iter()).map(|name| (Service::short_id(name), false)),
        );
        let mut routes = Vec::from_iter(dataplane.routes().filter(|route| {
            let id = route.service();
            let names = [Some(id), id.split_once('/').map(|(_, name)| name)];
            let mut find = |name| is_found.get_mut(name).map(|found| *found = true);
            let named = names.into_iter().flatten().filter_map(&mut find);
            named.count() > 0 || self.services.is_empty()
        }));
        is_found.retain(|_, found| !*found);
        if !is_found.is_empty() {
            let names = Vec::from_iter(is_found.keys().map(|name| format!("{name:?}")));
            let table = dataplane.config().get_table_name();
            bail!("table {table} has no Service {}", names.join(", "));
        }
        routes.sort_by_key(|route| (route.service(), route.kind(), route.destination()));
        Ok(routes)
    }
}
