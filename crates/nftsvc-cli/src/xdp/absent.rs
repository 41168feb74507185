//! Stands in for direct return in a build without eBPF.

use anyhow::Result;
use nftsvc::explain::Explanation;
use nftsvc::{Config, Route};
use serde_json::Value;

/// That of socket balancing warns of whatever is pinned.
pub fn remove(_: &Config) -> Result<bool> {
    Ok(false)
}

#[derive(Default)]
pub struct Forwarding {}

impl Forwarding {
    pub fn summary(&self) -> Option<String> {
        None
    }

    pub fn json(&self) -> Value {
        Value::Null
    }

    pub fn describe(&self, _: &Route) -> Vec<String> {
        Vec::new()
    }

    pub fn route_json(&self, _: &Route) -> Option<Value> {
        None
    }

    pub fn explain(&self, _: &Explanation, _: bool) -> Option<(String, Value)> {
        None
    }
}

#[cfg(feature = "daemon")]
pub mod metrics {
    pub fn text(_: &nftsvc::Config) -> String {
        String::new()
    }
}
