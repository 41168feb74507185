use std::fmt::{self, Write};

/// Something wrong with an object or a setting, which did not stop the rest.
///
/// It prints as one line that names the object, the field and the cause.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notice {
    severity: Severity,
    text: String,
    is_mode_difference: bool,
}

/// How much a [`Notice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// The input is valid, but may not do what its author meant.
    Warning,
    /// Settings that are each valid do not fit together.
    Doubt,
    /// The input is invalid, and a part of it is left out.
    Error,
}

impl Notice {
    pub(crate) fn new(severity: Severity, text: impl fmt::Display) -> Self {
        let text = nftsvc::OneLine(&text.to_string()).to_string();
        Self {
            severity,
            text,
            is_mode_difference: false,
        }
    }

    pub(crate) fn error(text: impl fmt::Display) -> Self {
        Self::new(Severity::Error, text)
    }

    pub(crate) fn warning(text: impl fmt::Display) -> Self {
        Self::new(Severity::Warning, text)
    }

    pub(crate) fn mode_difference(text: impl fmt::Display) -> Self {
        Self {
            is_mode_difference: true,
            ..Self::warning(text)
        }
    }

    /// The same notice, with `subject` in front of its text.
    pub(crate) fn about(&self, subject: impl fmt::Display) -> Self {
        Self::new(self.severity, format_args!("{subject}: {}", self.text))
    }

    /// How much it matters.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// Whether it tells how nftsvc differs from kube-proxy's iptables or IPVS mode. The configuration
    /// does not show whether that matters on a given node.
    pub fn is_mode_difference(&self) -> bool {
        self.is_mode_difference
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A user's value in a message: quoted, escaped, and cut if it is long.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.0[..self.0.floor_char_boundary(80)];
        write!(f, "{shown:?}")?;
        if shown.len() < self.0.len() {
            f.write_char('…')?;
        }
        Ok(())
    }
}

/// The value of a word, or a message that lists the choices. The empty word means the first.
pub(crate) fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices
        .iter()
        .find(|(name, _)| word.is_empty() || word == *name);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{} is not one of {}", Quoted(word), names.join(", "))
    })
}

/// The first few names, and how many more there are.
pub(crate) fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 10;
    let more = names.len().saturating_sub(SHOWN);
    let shown: Vec<_> = names.take(SHOWN).map(|n| Quoted(n).to_string()).collect();
    match more {
        0 => shown.join(", "),
        _ => format!("{} and {more} more", shown.join(", ")),
    }
}
