//! The failures that are logged and retried, and never reach the caller.

use std::error::Error;

pub(super) use tower::BoxError;

pub(super) type Result<T, E = BoxError> = std::result::Result<T, E>;

/// An error and its causes, on one line. Some errors repeat their cause, and some hide it.
pub(super) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for error in std::iter::successors(Some(error), |&error| error.source()) {
        let message = error.to_string();
        if !text.contains(&message) {
            text.extend([if text.is_empty() { "" } else { ": " }, &message]);
        }
    }
    text
}

pub(super) trait About<T> {
    /// Puts what failed in front of an error.
    fn about(self, subject: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<BoxError>> About<T> for Result<T, E> {
    fn about(self, subject: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| format!("{subject}: {}", describe(&*error.into())).into())
    }
}
