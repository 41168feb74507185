use std::fmt;

use nftwire::{Operation, TableId, Transaction};

use crate::model::{ConfigError, Problem, ProblemKind, Protocol};

/// Why a call of the dataplane failed. The kernel is never left with part of a commit.
///
/// The message says what was being done: for a refused commit, the operation as an `nft` command.
/// The system's own error, if there was one, is the [source](std::error::Error::source).
#[derive(Debug)]
pub struct Error(Box<(Cause, Option<Operation>)>);

/// The kinds of [`Error`] that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting cannot work.
    Config,
    /// A table of our name was made by another program. See [`Options::rebuild`](crate::Options::rebuild).
    ForeignTable,
    /// Our table was written by a newer release. See [`Options::rebuild`](crate::Options::rebuild).
    NewerLayout,
    /// Another program kept changing the ruleset, and we gave up for now.
    CompetingWriter,
    /// The dataplane was not given that Service, or the Service has no such port.
    UnknownPort,
    /// `CAP_NET_ADMIN` is missing.
    PermissionDenied,
    /// The kernel lacks a feature.
    Unsupported,
    /// The kernel refused for another reason.
    Kernel,
    /// Another Service has a frontend that an [`Editor`](crate::Editor) was asked for.
    Conflict,
    /// An editor was given a Service with something invalid in it.
    InvalidService,
    /// An editor's settings are not the table's. See [`Editor::take_over`](crate::Editor::take_over).
    OtherSettings,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Config(ConfigError),
    #[error(transparent)]
    Kernel(nftwire::Error),
    #[error(transparent)]
    Table(Unreadable),
    #[error(transparent)]
    Service(Problem),
    #[error("another editor has committed first")]
    Overtaken,
    #[error("table {0} was written with other settings: {1}")]
    OtherSettings(TableId, String),
    #[error("table {0} was written by {1}, and {2} cannot share it")]
    OtherKind(TableId, &'static str, &'static str),
    #[error("cannot {0}: another program keeps changing the ruleset: gave up after {1} tries")]
    CompetingWriter(&'static str, usize),
    #[error("Service {0:?} with port {2}/{1} is not among those given to the dataplane")]
    UnknownPort(String, Protocol, u16),
    #[error("cannot make the descriptor for self-repair")]
    Descriptor(#[source] std::io::Error),
}

/// Why a table of our name is not read.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("table {0} was not made by nftsvc: it has no layout version")]
    ForeignTable(TableId),
    #[error("table {0} has layout version {1}, and this release knows only up to {2}")]
    NewerLayout(TableId, u32, u32),
}

impl Error {
    /// The kernel's answer to this transaction.
    pub(crate) fn refused(error: nftwire::Error, transaction: &Transaction) -> Self {
        let operation = (error.operation()).and_then(|index| transaction.operations().get(index));
        Self(Box::new((Cause::Kernel(error), operation.cloned())))
    }

    pub(crate) fn kernel_kind(&self) -> Option<nftwire::ErrorKind> {
        match &self.0.0 {
            Cause::Kernel(error) => Some(error.kind()),
            _ => None,
        }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match &self.0.0 {
            Cause::Config(_) => ErrorKind::Config,
            Cause::Table(Unreadable::ForeignTable(..)) => ErrorKind::ForeignTable,
            Cause::Table(Unreadable::NewerLayout(..)) => ErrorKind::NewerLayout,
            Cause::Service(it) if it.kind() == ProblemKind::Conflict => ErrorKind::Conflict,
            Cause::Service(_) => ErrorKind::InvalidService,
            Cause::Overtaken => ErrorKind::CompetingWriter,
            Cause::OtherSettings(..) => ErrorKind::OtherSettings,
            Cause::OtherKind(..) => ErrorKind::ForeignTable,
            Cause::CompetingWriter(..) => ErrorKind::CompetingWriter,
            Cause::UnknownPort(..) => ErrorKind::UnknownPort,
            Cause::Kernel(_) | Cause::Descriptor(_) => match self.kernel_kind() {
                Some(nftwire::ErrorKind::PermissionDenied) => ErrorKind::PermissionDenied,
                Some(nftwire::ErrorKind::Unsupported) => ErrorKind::Unsupported,
                _ => ErrorKind::Kernel,
            },
        }
    }

    /// The first operation of a commit or a check that the kernel refused, if it named one.
    pub fn operation(&self) -> Option<&Operation> {
        self.0.1.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.0.source()
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self(Box::new((cause, None)))
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Cause::Config(error).into()
    }
}

impl From<nftwire::Error> for Error {
    fn from(error: nftwire::Error) -> Self {
        Cause::Kernel(error).into()
    }
}
