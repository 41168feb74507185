//! `nftsvc ready`, and the file that it looks for.
//!
//! While a new daemon starts beside the proxy that it replaces, that one still has the health port and
//! would answer a probe of `/readyz`. A file in the pod's own `/dev/shm` speaks for this process alone.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::output::Outcome;

#[derive(Args)]
pub struct Ready {
    /// What the daemon was given as --ready-file.
    file: PathBuf,
}

impl Ready {
    pub fn run(self) -> Result<Outcome> {
        let name = self.file.display();
        ensure!(
            self.file.exists(),
            "the rules are not in place yet: there is no {name}"
        );
        Ok(Outcome::Done)
    }
}

pub struct ReadyFile(Option<PathBuf>);

impl ReadyFile {
    /// Removes the file of an earlier run, and nothing else that a slip of the flag may name.
    pub fn clear(path: Option<PathBuf>) -> Result<Self> {
        if let Some(path) = &path {
            let clear = || match fs::symlink_metadata(path) {
                Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(path),
                Ok(_) => Err(io::Error::other("it exists, and is not an empty file")),
                // Its folder must exist.
                Err(_) => fs::metadata(path.with_file_name(".")).map(drop),
            };
            clear().with_context(|| format!("--ready-file {}", path.display()))?;
        }
        Ok(Self(path))
    }

    pub fn make(&self) {
        if let Some(path) = &self.0
            && let Err(error) = fs::write(path, "")
        {
            tracing::error!("--ready-file {}: {error}", path.display());
        }
    }
}
