//! Errors as CNI has them.

use std::error::Error;

use nftsvc::ErrorKind;
use serde_json::{Value, json};

/// Those from 100 on are our own.
#[derive(Clone, Copy, Debug)]
pub enum Code {
    Version = 1,
    UnsupportedField = 2,
    Environment = 4,
    Io = 5,
    Undecodable = 6,
    Invalid = 7,
    Unavailable = 50,
    PortTaken = 100,
    NotInPlace = 101,
    Kernel = 102,
}

#[derive(Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure {
            code: self,
            message: message.into(),
        }
    }
}

impl Failure {
    pub fn to_json(&self) -> Value {
        json!({"code": self.code as u32, "msg": self.message})
    }
}

impl From<nftsvc::Error> for Failure {
    fn from(error: nftsvc::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Conflict => Code::PortTaken,
            ErrorKind::InvalidService => Code::Invalid,
            _ => Code::Kernel,
        };
        let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
        code.because(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }
}
