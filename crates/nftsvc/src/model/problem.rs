use std::fmt;
use std::sync::Arc;

/// Something that was wrong, and did not stop the rest.
///
/// It prints as one line that names the Service, the field and the cause. Its kind and its Service
/// are for programs; its wording may change between releases.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    kind: ProblemKind,
    service: Option<Arc<str>>,
    field: String,
    cause: String,
}

/// What a [`Problem`] cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProblemKind {
    /// The Service was not updated. It keeps what it had, but for source ranges that got tighter.
    InvalidService,
    /// One frontend is not served.
    InvalidFrontend,
    /// One endpoint is not used.
    InvalidEndpoint,
    /// One frontend belongs to another Service. This one takes over when that one lets go.
    Conflict,
    /// A setting has no effect.
    IgnoredSetting,
    /// Another program keeps changing our tables.
    CompetingWriter,
    /// A table that was found in the kernel has lost rules. The next commit puts them back.
    DamagedTable,
    /// The commit is in the kernel, but our tables may have been changed since, and comparing them
    /// failed. The next commit or repair tries again.
    RepairDue,
    /// An endpoint gets no connections, because a hash has too few buckets.
    IdleEndpoint,
}

impl Problem {
    pub(crate) fn new(
        kind: ProblemKind,
        service: Option<&Arc<str>>,
        field: impl Into<String>,
        cause: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            service: service.cloned(),
            field: field.into(),
            cause: cause.into(),
        }
    }

    /// What the problem cost.
    pub fn kind(&self) -> ProblemKind {
        self.kind
    }

    /// Whether the input was invalid in itself. The other problems are warnings.
    pub fn is_error(&self) -> bool {
        use ProblemKind::{InvalidEndpoint, InvalidFrontend, InvalidService};
        [InvalidService, InvalidFrontend, InvalidEndpoint].contains(&self.kind)
    }

    /// The id of the Service, unless the problem is with the table or the configuration.
    pub fn service(&self) -> Option<&str> {
        self.service.as_deref()
    }

    /// The part that is wrong, in words.
    pub fn field(&self) -> &str {
        &self.field
    }

    /// Why it is wrong, in words.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(service) = &self.service {
            write!(f, "Service {}: ", OneLine(service))?;
        }
        let colon = if self.field.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", OneLine(&self.field), OneLine(&self.cause))
    }
}

impl std::error::Error for Problem {}

/// Prints text with its control characters escaped, so that it can neither forge a line of a log
/// nor steer a terminal. A Service's id may be any text, so print it this way.
#[derive(Clone, Copy, Debug)]
pub struct OneLine<'a>(pub &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::with_capacity(self.0.len());
        self.0.chars().for_each(|c| match c.is_control() {
            true => text.extend(c.escape_default()),
            false => text.push(c),
        });
        f.pad(&text)
    }
}
