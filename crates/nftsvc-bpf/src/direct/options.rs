use std::path::PathBuf;

use nftsvc::Config;

use super::interfaces::Link;
use super::{DirectReturn, Status, attach};
use crate::error::{Context, Error};
use crate::needs;
use crate::pins::{Owner, Pins, check_file_system};
use crate::rtnetlink::Lister;

/// How a [`DirectReturn`] is opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) generic: bool,
    pub(super) capacity: u32,
    pub(super) flows: u32,
    pub(super) file_system: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            generic: false,
            capacity: 1 << 12,
            flows: 1 << 20,
            file_system: crate::Options::default().file_system,
        }
    }
}

impl Options {
    /// Uses generic XDP even where the driver has its own. It is off by default.
    pub fn generic(mut self, generic: bool) -> Self {
        self.generic = generic;
        self
    }

    /// Sets how many frontends fit: 4,096 by default, and 65,536 at most. One with more than 1,024
    /// [buckets](nftsvc::Service::hash_buckets) counts once for each 1,024. Each costs 2.6 KiB of kernel
    /// memory, used or not, and brings room for 64 source ranges. The rest are left to nftables.
    ///
    /// Opening with another capacity than before starts afresh, and forgets the flows.
    pub fn capacity(mut self, frontends: u32) -> Self {
        self.capacity = frontends.clamp(1, 1 << 16);
        self
    }

    /// Sets how many flows the table has room for: 1,048,576 by default, at 8 bytes each, and 2^28 at
    /// most. Give it four times the active ones. A flow that finds no room goes by the hash alone.
    ///
    /// Opening with another number than before starts afresh.
    pub fn flows(mut self, flows: u32) -> Self {
        self.flows = flows.clamp(1, 1 << 28);
        self
    }

    /// Sets where the BPF file system is mounted: `/sys/fs/bpf` by default.
    pub fn file_system(mut self, path: impl Into<PathBuf>) -> Self {
        self.file_system = path.into();
        self
    }

    /// [`DirectReturn::open`] with these options.
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn open(
        &self,
        interfaces: impl IntoIterator<Item = impl AsRef<str>>,
        config: &Config,
    ) -> Result<DirectReturn, Error> {
        DirectReturn::open_with(self, names(interfaces), config).map_err(Error::of_direct_return)
    }

    /// Looks for what [`open`](Self::open) needs, and loads and changes nothing.
    ///
    /// # Errors
    ///
    /// Those of `open` that show without loading a program.
    pub fn check(
        &self,
        interfaces: impl IntoIterator<Item = impl AsRef<str>>,
        config: &Config,
    ) -> Result<(), Error> {
        let check = || {
            needs::DIRECT_RETURN.check()?;
            let links = links(&names(interfaces))?;
            check_file_system(&self.file_system)?;
            let pins = self.pins(config)?;
            (links.iter()).try_for_each(|link| attach::own_pin(pins.as_ref(), link).map(drop))
        };
        check().map_err(Error::of_direct_return)
    }

    /// [`remove`](super::remove) in this [file system](Self::file_system).
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn remove(&self, config: &Config) -> Result<bool, Error> {
        let removed = (self.pins(config)).and_then(|pins| pins.map(Pins::remove).transpose());
        Ok(removed.map_err(Error::of_direct_return)?.is_some())
    }

    /// [`status`](super::status) in this [file system](Self::file_system).
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn status(&self, config: &Config) -> Result<Option<Status>, Error> {
        let read = |pins: Option<Pins>| pins.map_or(Ok(None), |pins| Status::read(&pins));
        (self.pins(config).and_then(read)).map_err(Error::of_direct_return)
    }

    fn pins(&self, config: &Config) -> Result<Option<Pins>, Error> {
        Pins::find(&self.file_system, config, Owner::Xdp)
    }
}

fn names(interfaces: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    interfaces
        .into_iter()
        .map(|it| it.as_ref().into())
        .collect()
}

/// Each once, whatever it is called.
pub(super) fn links(names: &[String]) -> Result<Vec<Link>, Error> {
    let mut lister = Lister::open().doing("look up an interface")?;
    let links = names.iter().map(|name| Link::named(&mut lister, name));
    let mut links: Vec<_> = links.collect::<Result<_, _>>()?;
    links.sort_by_key(|link| link.index);
    links.dedup();
    Ok(links)
}
