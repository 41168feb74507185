//! What is wrong with an object: notices, which cost a part of it, and a fault, which costs all of it.

use std::fmt;

use nftsvc::Protocol;

use super::decode::{Fault, Text};
use crate::notice::{Notice, Severity, choose};

pub(super) const PROTOCOLS: &[(&str, Protocol)] = &[
    ("TCP", Protocol::Tcp),
    ("UDP", Protocol::Udp),
    ("SCTP", Protocol::Sctp),
];

/// The notices of one object, before they are given its name.
#[derive(Default)]
pub(super) struct Notices(pub Vec<Notice>);

impl Notices {
    /// An object with thousands of faults must not flood the log.
    const LIMIT: usize = 10;

    pub fn add(&mut self, severity: Severity, text: impl fmt::Display) {
        if self.0.len() < Self::LIMIT {
            return self.0.push(Notice::new(severity, text));
        }
        // One notice stands for the rest, and is an error if any of them is.
        let earlier = self.0.drain(Self::LIMIT..).map(|it| it.severity());
        let worst = earlier.fold(severity, Severity::max);
        self.0.push(Notice::new(worst, "and more"));
    }

    pub fn error(&mut self, text: impl fmt::Display) {
        self.add(Severity::Error, text);
    }

    /// The entries of a list that can be parsed. The others are reported.
    pub fn each<T>(
        &mut self,
        field: &str,
        list: &[Text<'_>],
        parse: fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        let parse = |(index, text): (usize, &Text<'_>)| {
            let report = |cause| self.error(format_args!("{field}[{index}]: {cause}"));
            parse(text).map_err(report).ok()
        };
        list.iter().enumerate().filter_map(parse).collect()
    }
}

/// The first reason why an object cannot be used. Reading goes on after it, as even an invalid Service
/// needs its source ranges.
pub(super) struct FirstFault(pub Option<Box<Fault>>);

impl FirstFault {
    pub fn fail(&mut self, field: impl ToString, cause: impl Into<String>) {
        let fault = || Box::new(Fault::new(field.to_string(), cause));
        self.0.get_or_insert_with(fault);
    }

    pub fn check<T>(&mut self, field: impl ToString, result: Result<T, String>) -> Option<T> {
        result.map_err(|cause| self.fail(field, cause)).ok()
    }

    pub fn choose<T: Copy>(&mut self, field: impl ToString, word: &str, all: &[(&str, T)]) -> T {
        self.check(field, choose(word, all)).unwrap_or(all[0].1)
    }
}
