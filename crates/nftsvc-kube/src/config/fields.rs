//! A configuration as dotted paths and values, which are taken out one by one.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::SignedDuration;
use serde_json::Value;

use crate::document::ReadError;
use crate::notice::Quoted;

#[derive(Default)]
pub(super) struct Fields {
    values: BTreeMap<String, Value>,
    errors: Vec<String>,
}

impl Fields {
    /// Adds a value, or all the values in a section. Null is as good as absent.
    pub fn insert(&mut self, path: String, value: Value) {
        match value {
            Value::Null => {}
            // Each value gets a copy of the path, so a long one could multiply memory. No real one is long.
            Value::Object(section) if path.len() <= 128 => {
                for (key, value) in section {
                    let dot = if path.is_empty() { "" } else { "." };
                    self.insert(format!("{path}{dot}{key}"), value);
                }
            }
            value => _ = self.values.insert(path, value),
        }
    }

    pub fn refuse(&mut self, path: &str, cause: impl std::fmt::Display) {
        self.errors.push(format!("{path}: {cause}"));
    }

    pub fn has_section(&self, section: &str) -> bool {
        self.values.keys().any(|path| is_within(path, section))
    }

    /// Takes out a field or a whole section, and tells which of its values were not zero.
    pub fn discard(&mut self, section: &str) -> Vec<String> {
        let taken = self
            .values
            .extract_if(.., |path, _| is_within(path, section));
        let is_zero = |value: &Value| match value {
            Value::Array(list) => list.is_empty(),
            value => matches!(&*scalar(value), "" | "0" | "0s" | "false"),
        };
        let set = taken.filter(|(_, value)| !is_zero(value));
        set.map(|(path, _)| path).collect()
    }

    /// Parses a field, unless it is absent or empty. Flags give every value as text.
    pub fn parse<T>(
        &mut self,
        path: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let value = self.take(path)?;
        let parsed = match &*scalar(&value) {
            _ if value.is_array() => Err("expected one value, found a list".into()),
            "" => return None,
            text => parse(text),
        };
        parsed.map_err(|cause| self.refuse(path, cause)).ok()
    }

    fn take(&mut self, path: &str) -> Option<Value> {
        let value = self.values.remove(path);
        if self.has_section(path) {
            self.discard(path);
            self.refuse(path, "expected a value, found an object");
        }
        value
    }

    pub fn text(&mut self, path: &str) -> Option<String> {
        self.parse(path, |text| Ok(text.to_owned()))
    }

    pub fn flag(&mut self, path: &str) -> bool {
        let cause = |text: &str| format!("{} is not true or false", Quoted(text));
        self.parse(path, |text| text.parse().map_err(|_| cause(text))) == Some(true)
    }

    pub fn number<T: TryFrom<i64>>(&mut self, path: &str, range: RangeInclusive<i32>) -> Option<T> {
        self.parse(path, |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            let number = number.and_then(|n| i64::from(n).try_into().ok());
            let (text, (low, high)) = (Quoted(text), range.into_inner());
            number.ok_or_else(|| format!("{text} is not a whole number from {low} to {high}"))
        })
    }

    /// Go's notation, such as `1h0m0s` or `1.5s`.
    pub fn duration(&mut self, path: &str) -> Option<Duration> {
        self.parse(path, |text| {
            let duration = go_duration(text).and_then(|signed| signed.try_into().ok());
            duration.ok_or_else(|| format!("{} is not a duration such as 30s", Quoted(text)))
        })
    }

    /// A duration for which zero means the default.
    pub fn period(&mut self, path: &str) -> Option<Duration> {
        self.duration(path).filter(|period| !period.is_zero())
    }

    /// A list, or text with commas. As in Go's flags, an entry may be in quotes.
    pub fn list(&mut self, path: &str) -> Vec<String> {
        let entries = match self.take(path) {
            Some(Value::Array(list)) => list,
            value => value.into_iter().collect(),
        };
        let joined: Vec<_> = entries.iter().map(scalar).collect();
        let parts = joined
            .iter()
            .flat_map(|entry| entry.split(',').map(|part| part.trim().trim_matches('"')));
        parts
            .filter(|part| !part.is_empty())
            .map(Into::into)
            .collect()
    }

    /// Fails with every invalid value, or else gives the paths that nobody took.
    pub fn finish(mut self, sections: &[&str]) -> Result<Vec<String>, ReadError> {
        for section in sections {
            if self.values.remove(*section).is_some() {
                self.refuse(section, "expected an object");
            }
        }
        if !self.errors.is_empty() {
            return Err(ReadError::new(self.errors.join("; ")));
        }
        Ok(self.values.into_keys().collect())
    }
}

/// Go adds up numbers with units, in any order. jiff takes only the largest first, and no `.5s`.
fn go_duration(text: &str) -> Option<SignedDuration> {
    let parts =
        (text.as_bytes()).chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    let mut parts = parts.map(|part| match str::from_utf8(part).ok()? {
        part if part.starts_with('.') => format!("0{part}").parse().ok(),
        part => part
            .parse()
            .ok()
            .filter(|it: &SignedDuration| !it.is_negative()),
    });
    match text {
        "0" => Some(SignedDuration::ZERO),
        _ => (text.parse().ok())
            .or_else(|| parts.try_fold(SignedDuration::ZERO, |sum, part| sum.checked_add(part?))),
    }
}

fn is_within(path: &str, section: &str) -> bool {
    let rest = path.strip_prefix(section);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn scalar(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().into(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
