//! Second datapaths, and the order in which they and nftables are written.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use crate::{Change, Config, Dataplane, Error, Report};

/// Something besides nftables that serves some routes, such as eBPF programs.
///
/// It shares no transaction with nftables. So around each commit it is told to
/// [`prepare`](Self::prepare), to [`withdraw`](Self::withdraw) what changes, and to
/// [`publish`](Self::publish) it again. In between, and for good if the process dies there, nftables
/// serves those routes.
///
/// No method can fail, so that none can stop a commit. A datapath leaves to nftables what it cannot
/// write, logs why, and tries again in its [`upkeep`](Self::upkeep).
///
/// Datapaths compose: a `Vec` of boxed ones is one too, and an empty one is none.
pub trait Datapath {
    /// A commit with these settings may follow: lets go of what they make wrong. They are mostly the
    /// same as before, and it must be cheap then.
    fn prepare(&mut self, _config: &Config) {}

    /// Stops serving what these changes make wrong. They are about to be sent, and a retry may bring
    /// others.
    fn withdraw(&mut self, changes: &[Change]);

    /// Serves what the commit has brought: [`Report::changes`], or all [`Dataplane::routes`] if it
    /// [was full](Report::was_full). Without a report it failed, and what was withdrawn stays so.
    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>);

    /// The dataplane still holds its [lease](Config::lease), and has renewed it.
    fn lease_renewed(&mut self, _config: &Config) {}

    /// Does what no commit brings, such as following the node's addresses, and says whether it needs a
    /// commit, so as to publish. It must read its [descriptors](Self::descriptors) empty.
    ///
    /// It is called when one of those is readable, at [`next_upkeep`](Self::next_upkeep), and with
    /// each look for a repair, so it must be cheap when there is nothing to do. That may be before
    /// the first commit.
    fn upkeep(&mut self, _dataplane: &Dataplane) -> bool {
        false
    }

    /// What becomes readable when upkeep is due. They may change only in [`upkeep`](Self::upkeep).
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// When upkeep is due at the latest. It is asked again after each call.
    fn next_upkeep(&self) -> Option<Instant> {
        None
    }
}

/// The calls that write, with second datapaths kept in step.
impl Dataplane {
    /// [`commit`](Self::commit), with a second datapath kept in step.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn commit_beside(&mut self, datapath: &mut dyn Datapath) -> Result<Report, Error> {
        datapath.prepare(self.config());
        let result = self.commit_with(|changes| datapath.withdraw(changes));
        datapath.publish(self, result.as_ref().ok());
        result
    }

    /// [`repair`](Self::repair), with a second datapath kept in step. It also commits if that one's
    /// [upkeep](Datapath::upkeep) asks for it.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn repair_beside(&mut self, datapath: &mut dyn Datapath) -> Result<Option<Report>, Error> {
        if datapath.upkeep(self) && self.has_committed() {
            return self.commit_beside(datapath).map(Some);
        }
        if self.has_committed() {
            datapath.prepare(self.config());
        }
        let result = self.repair_with(|changes| datapath.withdraw(changes));
        if let Some(outcome) = result.as_ref().map(Option::as_ref).transpose() {
            datapath.publish(self, outcome.ok());
        }
        result
    }

    /// [`audit`](Self::audit), with a second datapath kept in step.
    ///
    /// # Errors
    ///
    /// Those of [`commit`](Self::commit).
    pub fn audit_beside(&mut self, datapath: &mut dyn Datapath) -> Result<Report, Error> {
        datapath.prepare(self.config());
        let result = self.audit_with(|changes| datapath.withdraw(changes));
        datapath.publish(self, result.as_ref().ok());
        result
    }

    /// [`renew_lease`](Self::renew_lease), for a second datapath too.
    ///
    /// # Errors
    ///
    /// Those of [`renew_lease`](Self::renew_lease).
    pub fn renew_lease_beside(&mut self, datapath: &mut dyn Datapath) -> Result<bool, Error> {
        let is_held = self.renew_lease()?;
        if is_held {
            datapath.lease_renewed(self.config());
        }
        Ok(is_held)
    }
}

impl<D: std::ops::DerefMut<Target: Datapath>> Datapath for Vec<D> {
    fn prepare(&mut self, config: &Config) {
        self.iter_mut().for_each(|it| it.prepare(config));
    }

    fn withdraw(&mut self, changes: &[Change]) {
        self.iter_mut().for_each(|it| it.withdraw(changes));
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        self.iter_mut().for_each(|it| it.publish(dataplane, report));
    }

    fn lease_renewed(&mut self, config: &Config) {
        self.iter_mut().for_each(|it| it.lease_renewed(config));
    }

    fn upkeep(&mut self, dataplane: &Dataplane) -> bool {
        self.iter_mut()
            .fold(false, |any, it| it.upkeep(dataplane) | any)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.iter().flat_map(|it| it.descriptors()).collect()
    }

    fn next_upkeep(&self) -> Option<Instant> {
        self.iter().filter_map(|it| it.next_upkeep()).min()
    }
}
