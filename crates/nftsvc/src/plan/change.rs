//! The change feed.

use std::cell::LazyCell;
use std::sync::Arc;

use super::route::Route;

/// The routes of one Service before and after a commit, each sorted by destination.
#[derive(Clone, Debug)]
pub struct Change {
    pub(crate) service: Arc<str>,
    pub(crate) was_adopted: bool,
    /// Whether endpoints have come and gone in plain pools, and all else is the same.
    pub(crate) is_edit: bool,
    pub(crate) before: Option<Arc<[Route]>>,
    pub(crate) after: Option<Arc<[Route]>>,
}

impl Change {
    /// The id of the Service, as in [`Route::service`].
    pub fn service(&self) -> &str {
        &self.service
    }

    /// The routes that it had; none if it is new.
    pub fn before(&self) -> &[Route] {
        self.before.as_deref().unwrap_or_default()
    }

    /// The routes that it has now; none if it is gone.
    pub fn after(&self) -> &[Route] {
        self.after.as_deref().unwrap_or_default()
    }

    /// The planner hands back the very list that a Service had if its routes are the same.
    pub(crate) fn differs(&self) -> bool {
        self.before.as_ref().map(Arc::as_ptr) != self.after.as_ref().map(Arc::as_ptr)
    }

    /// Those that differ. A table does not record which route needs a hairpin, so routes that were
    /// read from it list those of other routes too. Dropping one that another still needs is no change.
    pub(crate) fn worth_telling(all: &[Self], were_read: bool) -> Vec<Self> {
        let needed = LazyCell::new(|| {
            let with_routes = all.iter().filter(|it| it.before.is_some());
            let routes = with_routes.flat_map(Self::after);
            foldhash::HashSet::from_iter(routes.flat_map(|route| &*route.hairpins))
        });
        let is_same = |(old, new): (&Route, &Route)| {
            let counts = |ip: &_| new.hairpins.binary_search(ip).is_ok() || !needed.contains(ip);
            let mut old = old.clone();
            old.hairpins = old.hairpins.iter().copied().filter(counts).collect();
            old == *new
        };
        let differs = |it: &&Self| {
            let is_guess = (were_read || it.was_adopted) && it.before().len() == it.after().len();
            it.differs() && !(is_guess && it.before().iter().zip(it.after()).all(is_same))
        };
        all.iter().filter(differs).cloned().collect()
    }
}
