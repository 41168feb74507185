//! `nftsvc serve`.
//!
//! The main thread speaks HTTP. The driver's thread writes the state file and commits, so the two have
//! the changes in one order. What takes long to parse, print or read has a thread of its own.

mod api;
mod batch;
mod feed;
mod journal;
mod listener;
mod reply;
mod store;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nftsvc::driver::{Driver, Hooks};
use nftsvc::{Config, Dataplane, Report};
use nftsvc_kube::limits;

use crate::input::{self, Input};
use crate::options::{ProxyOptions, TableOptions, failure_with_remedy, with_remedy};
use crate::output::Outcome;
use crate::run::process;
use crate::socket_lb::SocketLbOptions;
use api::Api;
use feed::Feed;
use listener::Listener;
use store::Store;

#[derive(Args)]
#[command(mut_arg("skip_service", |arg| arg.hide(true).conflicts_with("socket")))]
#[command(mut_arg("service_proxy_name", |arg| arg.hide(true).conflicts_with("socket")))]
pub struct Serve {
    /// The Unix socket to listen on.
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The socket's permissions. Whoever can write to it can redirect this node's traffic.
    #[arg(long, value_name = "OCTAL", default_value = "600", value_parser = mode)]
    socket_mode: u32,
    /// Where the Services are kept for the next start [default: the socket's path and .state].
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// A JSON or YAML file with `settings` in nftsvc's own format, such as the node's addresses.
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    settings: Option<PathBuf>,
    /// Replace a table of our name that another program or a newer nftsvc made.
    #[arg(long)]
    rebuild: bool,
    /// How much to log: from 2 each commit.
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value = "0")]
    verbosity: u32,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    table: TableOptions,
    #[command(flatten)]
    socket_lb: SocketLbOptions,
}

impl Serve {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        process::start_logging(self.verbosity, false);
        process::raise_file_limit();
        process::abort_on_panic();
        let config = self.config()?;
        let options = Dataplane::options()
            .rebuild(self.rebuild)
            .end_sctp_associations(true);
        let mut dataplane = options.open(config.clone()).map_err(with_remedy)?;

        let runtime = process::runtime()?;
        let entered = runtime.enter();
        let listener = Listener::bind(&self.socket, self.socket_mode)?;
        let _claim = claim(config.get_table_name())?;
        let state = (self.state).unwrap_or_else(|| self.socket.with_added_extension("state"));
        let store = Arc::new(Store::open(&state, &mut dataplane)?);
        let mut driver = self.socket_lb.add_to(Driver::new(dataplane)?)?;
        driver.ask_for_commit();

        let mut followers = Followers {
            store: store.clone(),
            feed: Feed::new(),
        };
        let api = Api::new(driver.handle(), store, followers.feed.door(), config);
        tokio::spawn(process::stop_on_signal(driver.handle())?);
        let driving = tokio::task::spawn_blocking(move || {
            (driver.run(&mut followers)).inspect_err(|_| followers.store.take_back())
        });
        tracing::info!(socket = ?self.socket, ?state, "serving");
        let ended = runtime.block_on(listener.serve_until(api, driving));
        drop(entered);
        runtime.shutdown_background();
        ended?.map(|()| Outcome::Done).map_err(failure_with_remedy)
    }

    fn config(&self) -> Result<Config> {
        let usual = Input::new(&self.proxy, &self.table)?;
        let Some(path) = &self.settings else {
            return Ok(usual.config());
        };
        let bytes = input::read(path, limits::CONFIG_BYTES)?;
        let read = || {
            let file = nftsvc_kube::read_file(&bytes)?;
            let is_alone = file.services.is_empty() && file.objects.is_empty();
            ensure!(
                is_alone,
                "it may have only settings: Services come by the socket"
            );
            let settings = file.settings.context("it has no `settings`")?;
            let node = settings.get_node().clone();
            let name = node
                .get_name()
                .unwrap_or(usual.cluster.node_name())
                .to_owned();
            self.proxy
                .over_file(settings.node(node.name(name)), &self.table)
        };
        read().with_context(|| input::name(path))
    }
}

/// What has to hear of each commit.
struct Followers {
    store: Arc<Store>,
    feed: Feed,
}

impl Hooks for Followers {
    fn stage(&mut self, dataplane: &mut Dataplane) {
        self.store.restore(dataplane);
    }

    fn failed(&mut self, _: &nftsvc::Error) {
        self.store.take_back();
    }

    fn committed(&mut self, report: &Report, dataplane: &Dataplane, _: Duration) {
        self.feed.tell(report, dataplane);
        self.store.tidy();
    }
}

/// Two servers of one table would delete each other's Services. An abstract socket belongs to the
/// network namespace, as the table does, and goes with the process.
fn claim(table: &str) -> Result<UnixDatagram> {
    const LONGEST_NAME: usize = 107;
    let name = format!("nftsvc serve {table}").into_bytes();
    let address = SocketAddr::from_abstract_name(&name[..name.len().min(LONGEST_NAME)])?;
    let taken = || format!("another `nftsvc serve` has the table {table}; --table chooses another");
    UnixDatagram::bind_addr(&address).with_context(taken)
}

fn mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&it| it <= 0o777);
    mode.ok_or("it is not three octal digits, like 660")
}
