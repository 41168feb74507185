//! Our folder in the BPF file system, which keeps maps and programs alive between runs.
//!
//! ```text
//! nftsvc/TABLE@NAMESPACE/      locked while a SocketLb is open
//!   v1-CAPACITY/               the maps; another layout or capacity gets another folder
//!     links-FINGERPRINT/       the attached programs; others take over the same maps
//!       confined               there if the cgroup is only a container's
//!       cgroup                 a symbolic link, made last
//!   xdp/                       locked while a DirectReturn is open
//!     v1-CAPACITY-PLACES/      its maps
//!     link-...                 the program of each interface
//! ```
//!
//! The first level is the same in every release, so any release can remove what another left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nftsvc::Config;

use crate::addresses::namespace_cookie;
use crate::error::{Context, Error, ErrorKind};
use crate::{direct, endpoints};

/// The version of what the maps of socket balancing hold.
const LAYOUT: &str = "v1-";
const XDP: &str = "xdp";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Sockets,
    Xdp,
}

pub(crate) struct Pins(PathBuf, Owner);

impl Pins {
    fn locate(file_system: &Path, config: &Config, owner: Owner) -> Result<Self, Error> {
        // The file system refuses dots, and no valid table name has any of the others.
        let table = config.get_table_name().replace(['.', '/'], ":");
        let mut folder = file_system.join(format!("nftsvc/{table}@{}", namespace_cookie()?));
        folder.extend((owner == Owner::Xdp).then_some(XDP));
        Ok(Self(folder, owner))
    }

    /// The folder, if it exists. Those who never enabled balancing need no privilege to learn so.
    pub fn find(file_system: &Path, config: &Config, owner: Owner) -> Result<Option<Self>, Error> {
        if !file_system.join("nftsvc").exists() {
            return Ok(None);
        }
        let pins = Self::locate(file_system, config, owner)?;
        let is_only_a_parent = pins.0.join(XDP).exists() && pins.all_maps()?.is_empty();
        Ok((pins.0.exists() && !is_only_a_parent).then_some(pins))
    }

    pub fn create(file_system: &Path, config: &Config, owner: Owner) -> Result<Self, Error> {
        check_file_system(file_system)?;
        let pins = Self::locate(file_system, config, owner)?;
        create_folder(&pins.0)?;
        Ok(pins)
    }

    /// Each writer works from its own copy of the maps, so there must be only one.
    pub fn lock(&self) -> Result<File, Error> {
        let action = format!("lock {}", self.0.display());
        let folder = File::open(&self.0).doing(&action)?;
        let start = Instant::now();
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::Error(error)) => return Err(error).doing(&action),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(TryLockError::WouldBlock) => {
                    let message = format!("cannot {action}: another process balances this table");
                    return Err(Error::new(ErrorKind::Busy, message));
                }
            }
        }
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    fn all_maps(&self) -> Result<Vec<PathBuf>, Error> {
        let mut all = subfolders(&self.0, "")?;
        all.retain(|folder| !folder.ends_with(XDP));
        Ok(all)
    }

    pub fn maps(&self, capacity: u32) -> PathBuf {
        self.0.join(format!("{LAYOUT}{capacity}"))
    }

    /// The folders of maps that this release can read.
    pub fn known_maps(&self) -> Result<Vec<PathBuf>, Error> {
        subfolders(&self.0, LAYOUT)
    }

    /// Removes every folder of maps but `kept`.
    pub fn remove_maps_except(&self, kept: Option<&Path>) -> Result<(), Error> {
        let is_doomed = |maps: &&PathBuf| Some(maps.as_path()) != kept;
        // The kernel detaches an unpinned link a little later. Until then it must find nothing.
        if self.1 == Owner::Sockets {
            (self.known_maps()?.iter().filter(is_doomed))
                .try_for_each(|maps| endpoints::withdraw_all(maps))?;
        }
        (self.all_maps()?.iter())
            .filter(is_doomed)
            .try_for_each(|maps| remove_folder(maps))
    }

    pub fn remove(self) -> Result<(), Error> {
        direct::detach_all(&self.0)?;
        self.remove_maps_except(None)?;
        // This fails, as it should, where the other owner or other tables have folders.
        let ours = self
            .0
            .ancestors()
            .take(2 + usize::from(self.1 == Owner::Xdp));
        ours.for_each(|folder| _ = fs::remove_dir(folder));
        Ok(())
    }

    /// Removes the folder if no programs were ever attached from it.
    pub fn remove_if_unused(self) -> Result<(), Error> {
        for maps in self.all_maps()? {
            if !subfolders(&maps, "")?.is_empty() {
                return Ok(());
            }
        }
        if !entries(&self.0, direct::LINK, false)?.is_empty() {
            return Ok(());
        }
        self.remove()
    }
}

pub(crate) fn check_file_system(path: &Path) -> Result<(), Error> {
    let is_mounted = match file_system_type(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        found => found.doing("reach the BPF file system")? == BPF_FS_MAGIC,
    };
    if !is_mounted {
        let path = path.display();
        let message = format!("no BPF file system at {path}: run `mount -t bpf bpf {path}`");
        return Err(Error::new(ErrorKind::FileSystem, message));
    }
    Ok(())
}

pub(crate) fn file_system_type(path: &Path) -> io::Result<u32> {
    Ok(rustix::fs::statfs(path)?.f_type as u32)
}

pub(crate) fn subfolders(parent: &Path, prefix: &str) -> Result<Vec<PathBuf>, Error> {
    entries(parent, prefix, true)
}

pub(crate) fn entries(parent: &Path, prefix: &str, folders: bool) -> Result<Vec<PathBuf>, Error> {
    let action = format!("list {}", parent.display());
    let mut found = Vec::new();
    for entry in fs::read_dir(parent).doing(&action)? {
        let entry = entry.doing(&action)?;
        if entry.file_name().to_string_lossy().starts_with(prefix)
            && entry.file_type().doing(&action)?.is_dir() == folders
        {
            found.push(entry.path());
        }
    }
    Ok(found)
}

pub(crate) fn create_folder(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path).doing(&format!("create {}", path.display()))
}

pub(crate) fn remove_folder(path: &Path) -> Result<(), Error> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.doing(&format!("remove {}", path.display())),
    }
}
