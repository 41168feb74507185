//! The state file: a heading, and then a line of JSON for each transaction.
//!
//! A line is appended before its commit, and is not synced: like the kernel's rules it outlives the
//! process, and need not outlive the machine.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nftsvc::format;
use serde_json::{Value, json};

use super::batch::Changes;
use super::reply::line;

/// More than any heading has.
const HEADING_BYTES: u64 = 4096;

pub struct Journal {
    path: PathBuf,
    heading: Value,
    /// Locked.
    file: File,
    /// The end of the last whole line. Whatever follows has no line's end, and is written over.
    length: u64,
}

impl Journal {
    /// Makes the file if need be, and hands each of its transactions to `replay`.
    pub fn open(path: &Path, table: &str, mut replay: impl FnMut(Changes)) -> Result<Self> {
        let mut journal = Self {
            file: open_alone(path)?,
            // A rewrite must replace the file, and not a link to it.
            path: path.canonicalize()?,
            heading: json!({"nftsvcState": 1, "table": table}),
            length: 0,
        };
        let (mut lines, mut text) = (BufReader::new(&journal.file), Vec::new());
        (lines.by_ref().take(HEADING_BYTES)).read_until(b'\n', &mut text)?;
        if text.is_empty() {
            journal.append(&line(&journal.heading))?;
            return Ok(journal);
        }
        let found: Value = serde_json::from_slice(&text).unwrap_or_default();
        match (found["nftsvcState"].as_u64(), &found["table"]) {
            (Some(2..), _) => bail!("a newer nftsvc wrote it"),
            (Some(1), theirs) if text.ends_with(b"\n") => {
                ensure!(theirs == table, "it is that of the table {theirs}");
            }
            _ => bail!("it is not a state file of nftsvc"),
        }
        for number in 2.. {
            journal.length += text.len() as u64;
            text.clear();
            lines.read_until(b'\n', &mut text)?;
            // The request of a line that was cut short has had no answer.
            if !text.ends_with(b"\n") {
                break;
            }
            let changes = format::read(&mut serde_json::Deserializer::from_slice(&text));
            replay(changes.with_context(|| format!("line {number}"))?);
        }
        Ok(journal)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn was_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|it| it.nlink() == 0)
    }

    /// Takes back the lines since it had this length.
    pub fn truncate(&mut self, length: u64) -> Result<()> {
        self.length = length;
        let cut = self.file.set_len(length);
        cut.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn append(&mut self, line: &[u8]) -> Result<()> {
        let written = self.file.write_all_at(line, self.length);
        written.with_context(|| format!("cannot write {}", self.path.display()))?;
        self.length += line.len() as u64;
        Ok(())
    }

    /// Replaces the file at once, or not at all.
    pub fn rewrite(&mut self, lines: impl Iterator<Item = Vec<u8>>) -> Result<()> {
        let draft = self.path.with_added_extension("new");
        let write = || {
            let file = open_alone(&draft)?;
            file.set_len(0)?;
            let mut out = BufWriter::with_capacity(1 << 20, file);
            (std::iter::once(line(&self.heading)).chain(lines))
                .try_for_each(|it| out.write_all(&it))?;
            let file = out.into_inner()?;
            // Or a power cut could leave the name with an empty file.
            file.sync_data()?;
            let length = file.metadata()?.len();
            fs::rename(&draft, &self.path)?;
            anyhow::Ok((file, length))
        };
        let written = write().inspect_err(|_| _ = fs::remove_file(&draft));
        (self.file, self.length) =
            written.with_context(|| format!("cannot write {}", draft.display()))?;
        Ok(())
    }
}

fn open_alone(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = (options.read(true).write(true).create(true).mode(0o600)).open(path)?;
    let opened = file.metadata()?;
    ensure!(opened.is_file(), "it is not a regular file");
    match file.try_lock() {
        // Its holder may have replaced it between our two steps.
        Ok(()) if fs::metadata(path)?.ino() == opened.ino() => Ok(file),
        Ok(()) | Err(TryLockError::WouldBlock) => bail!("another `nftsvc serve` is using it"),
        Err(TryLockError::Error(error)) => bail!(error),
    }
}
