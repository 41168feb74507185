//! `--xdp`, and what other commands show of it.

mod findings;
#[cfg(feature = "daemon")]
pub mod metrics;
mod show;

use anyhow::Result;
use clap::Args;
use nftsvc::Config;
use nftsvc_bpf::direct::{self, DirectReturn, Options};

pub use findings::warn_of_gaps;
pub use show::Forwarding;

#[derive(Args, Clone)]
#[command(next_help_heading = "Direct return")]
pub struct XdpOptions {
    /// Forward the traffic of Services that ask for it in XDP on these interfaces. Without it, an earlier
    /// program is detached.
    #[arg(long, value_name = "INTERFACE", value_delimiter = ',')]
    xdp: Vec<String>,
    /// Use generic XDP even where the driver has its own.
    #[arg(long, requires = "xdp")]
    xdp_generic: bool,
}

impl XdpOptions {
    /// Refuses what cannot work, before anything else is attached or detached.
    pub fn check(&self, config: &Config) -> Result<(), nftsvc_bpf::Error> {
        match self.xdp.is_empty() {
            true => Ok(()),
            false => self.options().check(&self.xdp, config),
        }
    }

    /// Attaches the program, or else detaches that of an earlier run, which would go stale.
    pub fn start(&self, config: &Config) -> Result<Option<DirectReturn>> {
        match self.xdp.is_empty() {
            true => remove(config).map(|_| None),
            false => Ok(Some(self.options().open(&self.xdp, config)?)),
        }
    }

    /// Like [`Self::start`], for a daemon, which may have to wait for the one that it replaces.
    #[cfg(feature = "daemon")]
    pub fn add_to(&self, driver: nftsvc::driver::Driver) -> Result<nftsvc::driver::Driver> {
        let (this, config) = (self.clone(), driver.dataplane().config().clone());
        if self.xdp.is_empty() {
            return remove(&config).map(|_| driver);
        }
        let open = move || this.options().open(&this.xdp, &config);
        Ok(driver.datapath(crate::socket_lb::Successor::open(open)?))
    }

    fn options(&self) -> Options {
        DirectReturn::options().generic(self.xdp_generic)
    }
}

pub fn remove(config: &Config) -> Result<bool> {
    Ok(direct::remove(config)?)
}
