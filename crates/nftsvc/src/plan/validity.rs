//! Asks of one Service, without a commit, whether it would be taken.

use super::requests;
use crate::model::{Problem, Service};

impl Service {
    /// Checks for what would make the whole Service invalid. It costs no more than reading it.
    ///
    /// # Errors
    ///
    /// The [`InvalidService`](crate::ProblemKind::InvalidService) that a commit would report.
    pub fn validate(&self) -> Result<(), Problem> {
        requests::validate(self)
    }
}
