use std::fmt;
use std::fs::File;
use std::os::fd::BorrowedFd;

use foldhash::{HashMap, HashSet};
use nftsvc::driver::Datapath;
use nftsvc::{Change, Config, Dataplane, Report, Route};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::frontends::Frontends;
use super::hops::Hops;
use super::interfaces::Link;
use super::layout::Key;
use super::options::links;
use super::routing::{Event, Events};
use super::target::{self, Target};
use super::{Options, attach, ranges};
use crate::deadline::Deadline;
use crate::error::{Context, Error};
use crate::needs;
use crate::pins::{Owner, Pins};

/// An XDP program on some interfaces that follows one [`Dataplane`].
///
/// It is a [`Datapath`]: give it to a [`Driver`](nftsvc::driver::Driver), or to
/// [`Dataplane::commit_beside`] and its kin. Its upkeep follows the node's routes, neighbours and interfaces.
///
/// Dropping it leaves the program at work: for good, or with a [lease](Config::lease) until that long
/// after the last commit or renewal. It then leaves every packet to nftables. Every call blocks on the kernel.
pub struct DirectReturn {
    options: Options,
    names: Vec<String>,
    links: Vec<Link>,
    pins: Pins,
    events: Events,
    hops: Hops,
    frontends: Frontends,
    deadline: Deadline,
    /// What the last commit asked for. While one is under way, those that it changes are missing.
    targets: HashMap<Key, Target>,
    withdrawn: HashMap<Key, Target>,
    left_out: HashSet<Key>,
    /// Whether the next commit's changes will not be enough to bring the maps up to date.
    is_behind: bool,
    _lock: File,
}

impl DirectReturn {
    /// Attaches the program to these interfaces of this thread's network namespace, which must be the
    /// dataplane's, and detaches it from any other. Of `config`, only the table name is used.
    ///
    /// Name those where the traffic enters, and those that lead to the other nodes. What an earlier run
    /// left goes on working, and the first commit corrects it.
    ///
    /// # Errors
    ///
    /// If the kernel, the file system or our privileges do not allow it, an interface is missing or has
    /// another XDP program, or another process has ours open. The [kind](Error::kind) says which.
    pub fn open(
        interfaces: impl IntoIterator<Item = impl AsRef<str>>,
        config: &Config,
    ) -> Result<Self, Error> {
        Self::options().open(interfaces, config)
    }

    /// Options for opening: generic XDP, the sizes of the maps or another file system.
    pub fn options() -> Options {
        Options::default()
    }

    pub(super) fn open_with(
        options: &Options,
        names: Vec<String>,
        config: &Config,
    ) -> Result<Self, Error> {
        needs::DIRECT_RETURN.check()?;
        let events = Events::open().doing("watch the node's routes")?;
        let pins = Pins::create(&options.file_system, config, Owner::Xdp)?;
        let lock = pins.lock()?;
        if let Err(error) = links(&names).and_then(|it| attach::attach(&pins, options, &it)) {
            // The first error is the one to tell.
            let _ = pins.remove_if_unused();
            return Err(error);
        }
        let (maps, links) = (options.maps(&pins), attach::attached(&pins)?);
        pins.remove_maps_except(Some(&maps))?;
        let mut hops = Hops::adopt(&maps)?;
        hops.set_interfaces(&links);
        Ok(Self {
            options: options.clone(),
            names,
            links,
            pins,
            events,
            hops,
            frontends: Frontends::adopt(&maps, options.capacity)?,
            deadline: Deadline::adopt(&maps)?,
            targets: HashMap::default(),
            withdrawn: HashMap::default(),
            left_out: HashSet::default(),
            is_behind: true,
            _lock: lock,
        })
    }

    /// How many frontends are left to nftables for want of [room](Options::capacity) or memory.
    pub fn left_out(&self) -> usize {
        self.left_out.len()
    }

    /// Makes targets of these routes, and returns their keys.
    fn take<'a>(&mut self, routes: impl Iterator<Item = &'a Route>) -> Vec<Key> {
        let mut keys = Vec::new();
        for (key, route) in routes.filter_map(|route| Some((target::key(route)?, route))) {
            let previous = keys.last().and_then(|key| self.targets.get(key));
            if let Some(target) = Target::of(route, [self.withdrawn.get(&key), previous]) {
                self.targets.insert(key, target);
                keys.push(key);
            }
        }
        keys
    }

    fn write(&mut self, keys: impl IntoIterator<Item = Key>) {
        for key in keys {
            let written = self.targets.get(&key).map(|target| {
                let placed = target.place(&mut self.hops);
                self.frontends.publish(key, target, &placed)
            });
            match written {
                Some(Err(error)) if self.left_out.insert(key) => {
                    let frontend = key.address();
                    tracing::warn!(%frontend, %error, "direct return leaves a frontend to nftables");
                }
                Some(Err(_)) => {}
                Some(Ok(())) | None => drop(self.left_out.remove(&key)),
            }
        }
    }

    fn write_all(&mut self) {
        self.write(Vec::from_iter(self.targets.keys().copied()));
    }

    /// Reads the kernel's events, and says whether any endpoint's packets must go elsewhere.
    fn follow_network(&mut self) -> bool {
        let (mut has_changed, mut is_unknown) = (false, false);
        for event in self.events.take() {
            let is_ours = |index| self.links.iter().any(|it| it.index == index);
            match event {
                Event::Link(it) => is_unknown |= is_ours(it.index) || self.names.contains(&it.name),
                Event::Address(index) => is_unknown |= is_ours(index),
                Event::Anything => is_unknown = true,
                Event::Route(network) => has_changed |= self.hops.reroute(Some(network)),
                Event::Neighbour(via, it) => {
                    has_changed |= self.hops.look_up(via, it.state == libc::NUD_FAILED);
                }
            }
        }
        if is_unknown {
            if let Err(error) = self.attach_again() {
                tracing::error!("{}", error.of_direct_return());
            }
            self.hops.set_interfaces(&self.links);
            self.hops.reroute(None);
        }
        has_changed || is_unknown
    }

    /// An interface may have been made anew, or have another MAC address.
    fn attach_again(&mut self) -> Result<(), Error> {
        // Somebody has detached the program for good.
        if !self.options.maps(&self.pins).exists() {
            return Ok(());
        }
        let present = self
            .names
            .iter()
            .flat_map(|name| links(std::slice::from_ref(name)));
        let mut present: Vec<_> = present.flatten().collect();
        present.sort_by_key(|link| link.index);
        present.dedup();
        let attached = attach::attach(&self.pins, &self.options, &present);
        self.links = attach::attached(&self.pins)?;
        attached
    }

    /// Gives new nodes a moment to answer, since no upkeep may follow. Says what [`Self::follow_network`] does.
    fn await_neighbours(&mut self, keys: &[Key]) -> bool {
        let targets = keys.iter().filter_map(|key| self.targets.get(key));
        (targets.flat_map(Target::remote_addresses)).for_each(|it| _ = self.hops.reach(it));
        let mut has_moved = false;
        while let Some(patience) = self.hops.patience() {
            let events = PollFd::from_borrowed_fd(self.events.descriptor(), PollFlags::IN);
            let _ = poll(&mut [events], Timespec::try_from(patience).ok().as_ref());
            has_moved |= self.follow_network();
        }
        has_moved
    }

    fn forget_departed(&mut self) {
        let endpoints = self.targets.values().flat_map(Target::remote_addresses);
        if self.hops.keep_only(endpoints.collect()) {
            self.write_all();
        }
    }
}

impl Datapath for DirectReturn {
    fn withdraw(&mut self, changes: &[Change]) {
        let before = changes.iter().flat_map(Change::before);
        let after = changes.iter().flat_map(Change::after);
        let after = after.filter(|route| target::obstacle(route).is_none());
        // A frontend may have changed its owner.
        let mut outcome =
            HashMap::from_iter(before.filter_map(|it| Some((target::key(it)?, None))));
        outcome.extend(after.filter_map(|it| Some((target::key(it)?, Some(it)))));
        for (key, route) in outcome {
            self.withdrawn.extend(self.targets.remove_entry(&key));
            match route {
                Some(route) => self.frontends.narrow(&key, &ranges::of(route)),
                None => self.frontends.remove(&key),
            }
        }
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        let Some(report) = report else {
            self.is_behind = true;
            return;
        };
        let has_moved = self.follow_network();
        let after = || report.changes().iter().flat_map(Change::after);
        let before = report.changes().iter().flat_map(Change::before);
        // A retry can drop a change whose frontend an earlier attempt withdrew.
        let told = HashSet::from_iter(before.chain(after()).filter_map(target::key));
        let is_astray = self.withdrawn.keys().any(|it| !told.contains(it));
        let keys = if self.is_behind || report.was_full() || is_astray {
            self.withdrawn.extend(self.targets.drain());
            let keys = self.take(dataplane.routes());
            let gone = (self.frontends.keys()).filter(|it| !self.targets.contains_key(it));
            (Vec::from_iter(gone).iter()).for_each(|key| self.frontends.remove(key));
            keys
        } else {
            self.take(after())
        };
        if self.await_neighbours(&keys) || has_moved {
            self.write_all();
        } else {
            self.write(keys);
        }
        if !told.is_empty() || self.is_behind {
            self.write(self.left_out.clone());
            let _ = self.frontends.tell_left_out(self.left_out());
            if self.hops.is_cluttered() {
                self.forget_departed();
            }
        }
        self.withdrawn.clear();
        self.is_behind = false;
        self.deadline.renew(dataplane.config().get_lease());
    }

    fn lease_renewed(&mut self, config: &Config) {
        if !(self.is_behind && self.deadline.is_past()) {
            self.deadline.renew(config.get_lease());
        }
    }

    fn upkeep(&mut self, _: &Dataplane) -> bool {
        if self.follow_network() {
            self.write_all();
            if !self.is_behind {
                self.forget_departed();
            }
        }
        false
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.descriptor()]
    }
}

impl fmt::Debug for DirectReturn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectReturn")
            .field("interfaces", &self.names)
            .field("frontends", &self.frontends.keys().count())
            .field("left_out", &self.left_out())
            .finish_non_exhaustive()
    }
}
