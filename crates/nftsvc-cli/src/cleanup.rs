//! `nftsvc cleanup`.

use anyhow::Result;
use clap::Args;
use nftsvc::nftwire::Connection;
use nftsvc::{Config, Dataplane};

use crate::options::{TableOptions, with_remedy};
use crate::output::{self, Outcome, count};

#[derive(Args)]
pub struct Cleanup {
    /// Also delete a table of our name that another program or a newer nftsvc made.
    #[arg(long = "force", alias = "rebuild")]
    pub rebuild: bool,
    #[command(flatten)]
    pub table: TableOptions,
}

impl Cleanup {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        if crate::socket_lb::remove(&self.table.config())? {
            output::announce("socket balancing detached");
        }
        if crate::xdp::remove(&self.table.config())? {
            output::announce("direct return detached");
        }
        let settings = Config::read(&mut Connection::open()?, &self.table.config());
        let options = Dataplane::options().rebuild(self.rebuild);
        let deleted = options.cleanup(&self.table.config()).map_err(with_remedy)?;
        output::announce(format_args!("{} deleted", count(deleted, "table")));
        if settings.is_ok_and(|it| it.get_loopback_host_ports()) {
            output::warning(
                "nothing keeps other hosts from 127.0.0.1 any more: write 0 to \
                 /proc/sys/net/ipv4/conf/*/route_localnet where host ports needed it",
            );
        }
        Ok(Outcome::Done)
    }
}
