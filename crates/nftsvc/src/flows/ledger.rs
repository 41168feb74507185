//! What each frontend serves as of the last commit, and what a commit makes due.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use nftwire::Family;

use super::index::Index;
use super::records::{Edit, Records};
use super::work::{Work, any_like, anyone, retranslated};
use crate::compiler::{Commit, Settings};
use crate::layout::Snapshot;
use crate::model::{Config, Destination, Protocol};
use crate::plan::{Route, Served, Standing};

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub served: Index<Served>,
    pub settings: Option<Arc<Settings>>,
    pub due: Work,
    /// Whether a job has taken work from `due`, and not finished it.
    pub is_unfinished: bool,
    pub ends_sctp: bool,
    records: Records,
}

/// What becomes true when the kernel has a commit.
pub(super) struct Draft {
    gone: Vec<Destination>,
    records: Edit,
}

/// What a commit's frontends are compared with, besides the ledger.
struct Basis {
    /// The routes that change, where the ledger may not have what the kernel had.
    found: HashMap<Destination, Served>,
    is_full: bool,
    /// Whether the tables may have lost what only the ledger knows. If a full commit has nothing to
    /// write, whoever changed them has kept the records too.
    may_restore: bool,
    /// The families in which a table of ours was found, if they were read.
    tables: Option<Vec<Family>>,
}

impl Ledger {
    /// Notes what the commit makes due, and ends its transaction with the records for that. If it
    /// is never sent, that costs a needless walk and no more: flows are judged by what is served.
    pub fn draft(&mut self, commit: &mut Commit, snapshot: Option<&Snapshot>) -> Draft {
        self.due.forget_old_attempts();
        let (mut records, mut gone) = (self.records.edit(snapshot), Vec::new());
        let mut basis = Basis {
            found: HashMap::default(),
            is_full: commit.is_full,
            tables: snapshot.map(|it| {
                it.tables
                    .iter()
                    .filter_map(|it| Some(it.ours()?.family()))
                    .collect()
            }),
            may_restore: commit.is_full && !commit.transaction.is_empty(),
        };
        for change in &commit.changes {
            for old in change.before.iter().flat_map(Served::unlisted) {
                let to = old.destination();
                gone.extend(Route::find(change.after(), to).is_none().then_some(to));
                if commit.is_full || self.served.get(to).is_none() {
                    basis.found.insert(to, old);
                }
            }
        }
        let planned = commit.notes.served.iter().map(Served::destination);
        if commit.is_full {
            gone.extend(self.served.keys().chain(records.frontends()));
        }
        if !gone.is_empty() {
            let present = HashSet::from_iter(planned.clone());
            gone.retain(|it| !present.contains(it));
            gone.sort_unstable();
            gone.dedup();
        }

        // Rules that were missing, or other settings, may have left stale flows at any frontend.
        let both = self.settings.as_ref().zip(commit.settings.as_ref());
        if commit.is_full || both.is_some_and(|it| reach(&it.0.config) != reach(&it.1.config)) {
            self.due.is_all = true;
            let all = self.served.keys().chain(planned);
            (all.filter(|it| self.ends_sctp || it.protocol != Protocol::Sctp))
                .for_each(|it| self.due.dump(it));
        }
        for now in &mut commit.notes.served {
            let to = now.destination();
            self.served
                .get(to)
                .into_iter()
                .for_each(|last| now.inherit(last));
            self.compare(to, Some(now), &basis, &mut records);
        }
        (gone.iter()).for_each(|&to| self.compare(to, None, &basis, &mut records));
        if let Some(settings) = commit.settings.as_ref().or(self.settings.as_ref()) {
            records.write(&self.records, &settings.config, &mut commit.transaction);
        }
        Draft { gone, records }
    }

    /// Makes a frontend due if it serves less than it did, or is new.
    fn compare(&mut self, to: Destination, now: Option<&Served>, basis: &Basis, edit: &mut Edit) {
        if to.protocol == Protocol::Sctp && !self.ends_sctp {
            return;
        }
        // An attempt is not worth a record: it lasts two minutes, and most changes are to TCP.
        let is_recorded = to.protocol != Protocol::Tcp;
        let standing = |it| now.map_or(Standing::Nothing, |now| now.standing(it));
        let is_pooled = |it| now.is_some_and(|now| now.pooled(it) != Standing::Nothing);
        let (known, found) = (self.served.get(to), basis.found.get(&to));
        let is_named =
            |old: &Served| old.spare.is_none() && now.is_some_and(|it| it.spare.is_some());
        let mut is_due = !basis.is_full && known.is_none_or(is_named);
        let (mut former, mut left) = (Vec::new(), HashSet::default());
        for (old, is_written) in [(known, !basis.is_full || basis.may_restore), (found, true)] {
            let Some(old) = old else { continue };
            let mut unsettled = old.unsettled(now);
            is_due |= unsettled.iter().any(|&it| standing(it) < old.standing(it));
            let (terms, new) = (&old.route().terms, now.map(|it| &it.route().terms));
            is_due |= new != Some(terms);
            let is_retranslated = new.is_some_and(|new| new.own_source != terms.own_source);
            former.extend(
                unsettled
                    .iter()
                    .filter(|&&it| standing(it) == Standing::Nothing),
            );
            former.extend(is_retranslated.then(|| retranslated(to)));
            if is_recorded && is_written {
                unsettled.retain(|&it| old.pooled(it) != Standing::Nothing && !is_pooled(it));
                left.extend(unsettled);
                left.extend(is_retranslated.then(|| retranslated(to)));
            }
        }
        if is_recorded {
            let lasting = self
                .records
                .of(to)
                .iter()
                .filter(|it| basis.may_restore && !it.expires);
            left.extend(lasting.map(|it| it.endpoint));
            let unlisted = edit.update(&self.records, to, now, left);
            is_due |= !unlisted.is_empty();
            former.extend(unlisted);
        }
        let is_blind = |found: &Vec<_>| known.is_none() && !found.contains(&to.version().family());
        if to.protocol == Protocol::Udp && basis.tables.as_ref().is_some_and(is_blind) {
            // Nothing tells which endpoints a deleted table or our predecessor had, and a stream to
            // one that has gone would be lost for ever.
            let endpoints = now.into_iter().flat_map(|it| it.route().all_endpoints());
            let likely = HashSet::from_iter(endpoints.copied().map(any_like));
            former.extend(likely.is_empty().then(|| anyone(to)));
            former.extend(likely);
            is_due = true;
        }
        if is_due {
            self.due.add(to, former);
        }
    }

    pub fn apply(&mut self, draft: Draft, commit: &mut Commit) {
        if let Some(settings) = &commit.settings {
            self.settings = Some(settings.clone());
        }
        draft.gone.into_iter().for_each(|it| self.served.remove(it));
        self.served.reserve(commit.notes.served.len());
        for served in std::mem::take(&mut commit.notes.served) {
            self.served.entry(served.destination()).insert_entry(served);
        }
        self.records.apply(draft.records);
    }

    pub fn has_work(&self) -> bool {
        self.is_unfinished || !self.due.is_empty()
    }
}

/// The settings that say who reaches a frontend without being part of its route.
fn reach(config: &Config) -> impl PartialEq {
    let local = (config.loopback_host_ports, config.left_alone());
    (config.node_port_networks(), &config.pods, local)
}
