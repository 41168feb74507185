//! What commands print, and how they end.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result, bail};
use nftsvc::{Config, IpVersion, Problem, ProblemKind};
use nftsvc_kube::{Notice, Severity};

/// The exit statuses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    #[default]
    Done = 0,
    Failed = 1,
    Misused = 2,
    SomeInvalid = 3,
    FlowsLeft = 4,
    Unwell = 5,
}

/// A fault of the command line that clap cannot see.
#[derive(Debug)]
pub struct Misuse(pub String);

impl Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misuse {}

pub fn error(text: impl Display) {
    log("error", text);
}

pub fn warning(text: impl Display) {
    log("warning", text);
}

/// For the commands that only look at the kernel. Tells whether a table is damaged.
pub fn warn_of_damage(problems: impl Iterator<Item = Problem>) -> bool {
    let damage = problems.filter(|problem| problem.kind() == ProblemKind::DamagedTable);
    let warn = |problem: &Problem| {
        warning(format_args!(
            "{problem}, so its Services may not work; `nftsvc apply` repairs it"
        ));
    };
    damage.inspect(warn).count() > 0
}

/// Names those of our tables that were not `found`.
pub fn warn_of_absence(config: &Config, found: impl Fn(IpVersion) -> bool) {
    let (name, versions) = (config.get_table_name(), config.get_ip_versions());
    match Vec::from_iter(versions.iter().filter(|&&version| !found(version)))[..] {
        [] => {}
        [&version] if versions.len() > 1 => warning(format_args!(
            "the kernel has no table {} {name}, so {} is not served; `nftsvc apply` makes it",
            version.family(),
            family(version)
        )),
        _ => warning(format_args!(
            "the kernel has no table {name}; `nftsvc apply` makes it, and --table chooses another"
        )),
    }
}

fn log(level: &str, text: impl Display) {
    // There is nowhere to report that this failed.
    let _ = io::stderr().write_all(format!("nftsvc: {level}: {text}\n").as_bytes());
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// Says what was done to the kernel. Failing to must not give the status that says nothing was.
pub fn announce(text: impl Display) {
    if let Err(error) = print(|out| writeln!(out, "{text}")) {
        warning(format_args!("{error:#}"));
    }
}

impl Outcome {
    fn note(&mut self, is_error: bool, text: impl Display) {
        if is_error {
            *self = (*self).max(Self::SomeInvalid);
            error(text);
        } else {
            warning(text);
        }
    }

    /// Prints notices, each after `prefix`. With `strict`, it then fails if one was a doubt.
    pub fn notices(&mut self, prefix: &str, notices: &[Notice], strict: bool) -> Result<()> {
        let refused = |notice: &Notice| strict && notice.severity() == Severity::Doubt;
        for notice in notices {
            let is_error = notice.severity() == Severity::Error || refused(notice);
            self.note(is_error, format_args!("{prefix}{notice}"));
        }
        if notices.iter().any(refused) {
            bail!("--strict refuses a doubtful configuration");
        }
        Ok(())
    }

    pub fn problems(&mut self, problems: &[Problem]) {
        for problem in problems {
            self.note(problem.is_error(), problem);
        }
    }
}

/// `1 Service`, `2 Services`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// An IP version as Kubernetes spells it.
pub fn family(version: IpVersion) -> &'static str {
    match version {
        IpVersion::V4 => "IPv4",
        IpVersion::V6 => "IPv6",
    }
}
