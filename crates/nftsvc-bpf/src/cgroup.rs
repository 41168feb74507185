//! The cgroup whose sockets are balanced.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, ErrorKind};
use crate::pins::{file_system_type, subfolders};

const CGROUP2_MAGIC: u32 = 0x6367_7270;

pub(crate) struct Cgroup {
    pub path: PathBuf,
    pub folder: File,
    pub id: u64,
}

impl Cgroup {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let refusal = || {
            let hint = "`findmnt -t cgroup2` shows where they are";
            let message = format!("{} is not a cgroup v2 ({hint})", path.display());
            Error::new(ErrorKind::Cgroup, message)
        };
        let failed = |error| refusal().because(error);
        let path = path.canonicalize().map_err(failed)?;
        if !path.is_dir() || file_system_type(&path).map_err(failed)? != CGROUP2_MAGIC {
            return Err(refusal());
        }
        let action = format!("open {}", path.display());
        let folder = File::open(&path).doing(&action)?;
        let id = folder.metadata().doing(&action)?.ino();
        Ok(Self { path, folder, id })
    }

    /// Whether it is mounted as if it were the whole machine, and holds only our own container. A node
    /// that is itself a container has cgroups below its own.
    pub fn is_confined(&self) -> bool {
        let is_top_of_mount = file_system_type(&self.path.join("..")).ok() != Some(CGROUP2_MAGIC);
        // Every cgroup but the machine's root has this file.
        let has_parent = self.path.join("cgroup.type").exists();
        let processes = fs::read_to_string(self.path.join("cgroup.procs")).unwrap_or_default();
        let own = std::process::id().to_string();
        is_top_of_mount
            && has_parent
            && processes.lines().any(|id| id == own)
            && subfolders(&self.path, "").is_ok_and(|below| below.is_empty())
    }
}
