//! Stands in for socket balancing in a build without it.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use nftsvc::explain::Explanation;
use nftsvc::{Config, Dataplane, Report, Route};
use serde_json::Value;

use crate::finding::Finding;

#[derive(Args, Clone)]
pub struct SocketLbOptions {}

impl SocketLbOptions {
    pub fn serves_localhost(&self) -> bool {
        false
    }

    pub fn confinement(&self) -> Option<Finding> {
        None
    }

    pub fn findings(&self, _: &Config) -> Vec<Finding> {
        Vec::new()
    }

    pub fn direct_findings(&self, _: &Config, _: &[&Route]) -> Vec<Finding> {
        Vec::new()
    }

    pub fn start(&self, config: &Config) -> Result<Writer> {
        remove(config).map(|_| Writer)
    }

    #[cfg(feature = "daemon")]
    pub fn add_to(&self, driver: nftsvc::driver::Driver) -> Result<nftsvc::driver::Driver> {
        remove(driver.dataplane().config()).map(|_| driver)
    }
}

pub fn remove(_: &Config) -> Result<bool> {
    const PINS: &str = "/sys/fs/bpf/nftsvc";
    if Path::new(PINS).exists() {
        crate::output::warning(format_args!(
            "this build cannot update or detach the eBPF programs in {PINS}; `rm -r` detaches them"
        ));
    }
    Ok(false)
}

pub struct Writer;

impl Writer {
    pub fn commit(&mut self, dataplane: &mut Dataplane) -> Result<Report, nftsvc::Error> {
        dataplane.commit()
    }

    pub fn warn_of_gaps(&self, _: &Dataplane) {}
}

#[derive(Default)]
pub struct Balanced {
    pub xdp: crate::xdp::Forwarding,
}

impl Balanced {
    pub fn read(_: &Config) -> Result<Self> {
        Ok(Self::default())
    }

    pub fn summary(&self) -> Option<String> {
        None
    }

    pub fn json(&self) -> Value {
        Value::Null
    }

    pub fn address_of(&self, _: &Route) -> Option<SocketAddr> {
        None
    }

    pub fn explain(&self, _: &Explanation, _: bool) -> Option<(String, Value)> {
        None
    }
}
