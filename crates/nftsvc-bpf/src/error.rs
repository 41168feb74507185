use std::error::Error as StdError;
use std::io;

use crate::needs::{self, Needs};

/// Why socket balancing or direct return could not be set up, read or removed.
#[derive(Debug, thiserror::Error)]
#[error("{message}{}", needs.map(|it| it.explain(*kind)).unwrap_or_default())]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Of the programs that the kernel has refused.
    needs: Option<&'static Needs>,
    source: Option<Box<dyn StdError + Send + Sync>>,
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The path is not a cgroup of the v2 hierarchy.
    Cgroup,
    /// No BPF file system is mounted where it is expected.
    FileSystem,
    /// A capability is missing.
    PermissionDenied,
    /// The kernel is too old, or was built without a feature.
    Unsupported,
    /// Another [`SocketLb`](crate::SocketLb) or [`DirectReturn`](crate::direct::DirectReturn) is open for the
    /// same table.
    Busy,
    /// The kernel refused for another reason.
    Kernel,
    /// An interface is missing, is not Ethernet, or has another's XDP program.
    Interface,
}

impl Error {
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            needs: None,
            source: None,
        }
    }

    /// Shared code speaks of socket balancing until it is told otherwise.
    pub(crate) fn of_direct_return(mut self) -> Self {
        self.needs = self.needs.and(Some(&needs::DIRECT_RETURN));
        self
    }

    pub(crate) fn because(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        self.source = Some(Box::new(source));
        self
    }
}

/// The error number at the root of a chain of errors.
pub(crate) fn errno(error: &(dyn StdError + 'static)) -> Option<i32> {
    std::iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
}

pub(crate) trait Context<T> {
    /// Names what was being done, after "cannot".
    fn doing(self, action: &str) -> Result<T, Error>;

    /// The same for a step that fails, privileges aside, only if the kernel lacks a feature.
    fn probing(self, action: &str) -> Result<T, Error>;
}

impl<T, E: StdError + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T, Error> {
        self.map_err(|error| explain(error, action, ErrorKind::Kernel))
    }

    fn probing(self, action: &str) -> Result<T, Error> {
        self.map_err(|error| explain(error, action, ErrorKind::Unsupported))
    }
}

fn explain(error: impl StdError + Send + Sync + 'static, action: &str, usual: ErrorKind) -> Error {
    let kind = match errno(&error) {
        Some(libc::EPERM) => ErrorKind::PermissionDenied,
        // From the verifier, this means that it rejects the program.
        Some(libc::EACCES) if usual != ErrorKind::Unsupported => ErrorKind::PermissionDenied,
        Some(libc::ENOSYS) => ErrorKind::Unsupported,
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::EROFS) => ErrorKind::Kernel,
        _ => usual,
    };
    Error {
        needs: Some(&needs::SOCKET_LB),
        ..Error::new(kind, format!("cannot {action}")).because(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_is_not_blamed_on_privileges() {
        for code in [libc::ENOSYS, libc::EINVAL, libc::ENOPROTOOPT, libc::EACCES] {
            let failed = Err::<(), _>(io::Error::from_raw_os_error(code));
            let error = failed.probing("load").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains("Linux 5.14"), "{error}");
        }
    }
}
