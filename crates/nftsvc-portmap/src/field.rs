//! Reads JSON as Go does, which runtimes rely on: a key matches in any case, as containerd sends
//! `HostPort`, and `null` is as good as absent.

use std::str::FromStr;

use serde_json::Value;

use crate::failure::{Code, Failure};

/// A part of the configuration, which may be absent, and its path for messages.
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        let path = String::new();
        Self { value, path }
    }

    pub fn get(&self, key: &str) -> Result<Self, Failure> {
        let value = self
            .read("an object", Value::as_object)?
            .and_then(|object| {
                let in_any_case = || object.iter().find(|it| it.0.eq_ignore_ascii_case(key));
                object.get(key).or_else(|| Some(in_any_case()?.1))
            });
        let dot = if self.path.is_empty() { "" } else { "." };
        Ok(Self {
            value: value.unwrap_or(&Value::Null),
            path: format!("{}{dot}{key}", self.path),
        })
    }

    pub fn items(&self) -> Result<Vec<Self>, Failure> {
        let items = self.read("a list", Value::as_array)?.into_iter().flatten();
        let item = |(index, value)| Self {
            value,
            path: format!("{}[{index}]", self.path),
        };
        Ok(items.enumerate().map(item).collect())
    }

    /// `None` also if it is empty.
    pub fn text(&self) -> Result<Option<&'a str>, Failure> {
        Ok((self.read("a string", Value::as_str)?).filter(|it| !it.is_empty()))
    }

    pub fn parse<T: FromStr>(&self, what: &str) -> Result<Option<T>, Failure> {
        let parsed = self.text()?.map(str::parse).transpose();
        parsed.map_err(|_| self.is_not(Code::Invalid, what))
    }

    pub fn flag(&self) -> Result<Option<bool>, Failure> {
        self.read("true or false", Value::as_bool)
    }

    pub fn integer(&self) -> Result<Option<i64>, Failure> {
        self.read("a whole number", Value::as_i64)
    }

    pub fn is_not(&self, code: Code, what: &str) -> Failure {
        match self.value {
            Value::Null => self.fails(code, &format!("it is missing, and must be {what}")),
            value => self.fails(code, &format!("{value} is not {what}")),
        }
    }

    pub fn fails(&self, code: Code, cause: &str) -> Failure {
        match self.path.as_str() {
            "" => code.because(format!("the network configuration: {cause}")),
            path => code.because(format!("{path}: {cause}")),
        }
    }

    fn read<T>(&self, what: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>, Failure> {
        match read(self.value) {
            None if !self.value.is_null() => Err(self.is_not(Code::Undecodable, what)),
            found => Ok(found),
        }
    }
}
