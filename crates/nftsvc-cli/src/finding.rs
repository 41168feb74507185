//! Something about this node that its operator should know.

use std::fmt;

use nftsvc::OneLine;

pub struct Finding {
    /// What kind of thing it is about. Programs may rely on these names.
    pub check: &'static str,
    /// Whether something breaks. If not, it is a note, and the daemon keeps quiet about it.
    pub is_warning: bool,
    pub text: String,
    pub remedy: String,
}

impl Finding {
    pub fn warning(
        check: &'static str,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            check,
            is_warning: true,
            text: OneLine(&text.into()).to_string(),
            remedy: OneLine(&remedy.into()).to_string(),
        }
    }

    pub fn note(check: &'static str, text: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::warning(check, text, remedy).matters_if(false)
    }

    pub fn matters_if(self, is_warning: bool) -> Self {
        Self { is_warning, ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.text, self.remedy)
    }
}
