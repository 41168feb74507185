//! `nftsvc run`.
//!
//! The main thread watches and commits, so that no change waits for another thread. One more thread
//! answers HTTP and signals, and what else is slow has a thread of its own.

pub mod arguments;
mod checks;
mod examiner;
mod flags;
mod health;
mod http;
mod leftovers;
pub mod metrics;
pub mod process;
pub mod ready;
mod reconfigure;
mod routes;
mod statistics;
mod sync;
mod tuning;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use nftsvc::driver::Driver;
use nftsvc::{Config, Dataplane};
use nftsvc_kube::watch::{ApiServer, Watcher};
use nftsvc_kube::{Cluster, LogFormat, Notice, ProxyConfig, Severity};

use crate::cleanup::Cleanup;
use crate::doctor::Setup;
use crate::options::{ProxyOptions, TableOptions, with_remedy};
use crate::output::{Misuse, Outcome};
use crate::socket_lb::SocketLbOptions;
use flags::Flags;
use health::Health;
use leftovers::SwitchOver;
use metrics::Metrics;
use ready::ReadyFile;

#[derive(Args, Clone)]
#[command(version, args_override_self = true, mut_args(flags::actions))]
// A second instance that forgot its table would fight the first one for it.
#[command(mut_arg("service_proxy_name", |arg| arg.requires("table")))]
// Templates leave a flag empty to mean that it is not given.
#[command(mut_arg("config", |arg| arg.value_parser(OsStringValueParser::new().map(PathBuf::from))))]
pub struct Run {
    /// What a template leaves of a flag that it does not give.
    #[arg(hide = true, value_name = "EMPTY", value_parser = flags::nothing)]
    empty_words: Vec<()>,
    /// The API server's URL, in place of the kubeconfig's.
    #[arg(long, value_name = "URL")]
    master: Option<String>,
    /// Do not remove kube-proxy's rules. --service-proxy-name implies it.
    #[arg(long)]
    keep_kube_proxy_rules: bool,
    /// Replace a table of our name that another program or a newer nftsvc made.
    #[arg(long)]
    rebuild: bool,
    /// This long after the daemon has gone, its rules yield to any other proxy's. 0 is never.
    #[arg(long, value_name = "SECONDS", default_value = "55")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=86_400))]
    lease: u64,
    /// Make this file once the rules are in place, for `nftsvc ready`. Ports that are taken are then
    /// waited for, even with bindAddressHardFail.
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
    /// Make the kernel settings, which needs more privileges than the rest, and exit.
    #[arg(long)]
    init_only: bool,
    /// Remove our rules and kube-proxy's, and exit.
    #[arg(long)]
    cleanup: bool,
    /// How much to log: from 2 each commit, from 6 what other crates say too.
    #[arg(short = 'v', long = "v", value_name = "LEVEL")]
    verbosity: Option<u32>,
    /// How to log.
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"])]
    logging_format: Option<String>,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    table: TableOptions,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    socket_lb: SocketLbOptions,
}

/// What the threads share.
struct Shared {
    /// Which tables the dataplane serves. Its first commit may find that the kernel lacks IPv6, so
    /// nobody keeps a copy of this.
    served: Mutex<Config>,
    health: Health,
    ready_file: ReadyFile,
    checks: checks::Checks,
    metrics: Metrics,
    kernel_metrics: statistics::KernelMetrics,
    switch_over: SwitchOver,
    setup: Setup,
}

impl Shared {
    fn served(&self) -> Config {
        health::lock(&self.served).clone()
    }
}

impl Run {
    pub fn run(mut self) -> Result<Outcome> {
        (self.proxy.config).take_if(|path| path.as_os_str().is_empty());
        self.flags.refuse_unsupported()?;
        if self.init_only && self.cleanup {
            bail!(Misuse(
                "--init-only and --cleanup exclude each other".into()
            ));
        }
        self.table.enter_namespace()?;
        let config = self.config()?;
        let json = self.logging_format.as_ref().map(|format| format == "json");
        let json = json.unwrap_or(config.log_format == LogFormat::Json);
        process::start_logging(self.verbosity.unwrap_or(config.verbosity), json);
        if !self.cleanup {
            self.flags
                .warn_of_unused(&config, self.proxy.config.is_some());
            tell(&config.notices, self.proxy.strict)?;
        }
        let cluster = self.cluster(config.clone())?;
        let alone = !self.keep_kube_proxy_rules && self.proxy.service_proxy_name.is_none();

        if self.cleanup {
            let outcome = Cleanup {
                rebuild: self.rebuild,
                table: self.table,
            }
            .run()?;
            return alone
                .then(|| leftovers::remove(&cluster.config()))
                .transpose()
                .map(|_| outcome);
        }
        if self.init_only {
            return tuning::set_conntrack(&config.conntrack).map(|()| Outcome::Done);
        }
        let options = Dataplane::options()
            .rebuild(self.rebuild)
            .end_sctp_associations(true);
        let dataplane = options.open(cluster.config()).map_err(with_remedy)?;
        let driver = Driver::new(dataplane)?
            .pace(config.min_sync_period)
            .period(config.sync_period);
        let shared = Arc::new(Shared {
            served: Mutex::new(driver.dataplane().config().clone()),
            health: Health::new(driver.handle(), config.sync_period),
            ready_file: ReadyFile::clear(self.ready_file.clone())?,
            checks: checks::Checks::new(&config),
            metrics: Metrics::new()?,
            kernel_metrics: statistics::KernelMetrics::new()?,
            switch_over: SwitchOver::new(alone),
            setup: Setup::new(&config, &self.proxy, &self.socket_lb, !alone),
        });
        process::claim_resources(config.oom_score_adj);
        process::abort_on_panic();
        let runtime = process::runtime()?;
        let server = self.server(&config, shared.clone());
        let watcher = runtime.block_on(Watcher::start(server, &cluster))?;
        http::start(&config, self.ready_file.is_some(), &shared, driver.handle())?;

        // Up to here a refusal has changed nothing on the node.
        let observer = shared.clone();
        let driver = (self.socket_lb.add_to(driver)?)
            .on_cleaned(move |cleaned, took| observer.metrics.cleaned(cleaned, took));
        match tuning::set_conntrack(&config.conntrack) {
            Err(error) if self.proxy.strict => return Err(error),
            Err(error) => tracing::error!("{error:#}"),
            Ok(()) => {}
        }
        self.follow_files(&config)?;
        let (node, version) = (cluster.node_name(), env!("CARGO_PKG_VERSION"));
        tracing::info!(node, version, "starting");

        let sync = sync::Syncer::run(driver, watcher, cluster, shared, self.proxy.strict);
        // A task is woken without a system call, and the future of `block_on` is not.
        runtime.block_on(runtime.spawn(sync))?
    }

    fn cluster(&self, config: ProxyConfig) -> Result<Cluster> {
        let mut defaults = self.table.config();
        if self.lease > 0 {
            defaults = defaults.lease(Duration::from_secs(self.lease));
        }
        let (dnat, snat) = self.proxy.daemon_priorities(config.mode);
        let defaults = defaults.dnat_priority(dnat).snat_priority(snat);
        self.proxy.cluster_over(defaults, config)
    }

    /// As in kube-proxy, a file replaces the flags.
    fn config(&self) -> Result<ProxyConfig> {
        match self.proxy.config {
            Some(_) => self.proxy.proxy_config(),
            None => {
                (self.flags.proxy_config()).map_err(|error| Misuse(format!("{error:#}")).into())
            }
        }
    }

    fn server(&self, config: &ProxyConfig, shared: Arc<Shared>) -> ApiServer {
        let server = config
            .kubeconfig
            .as_ref()
            .map_or_else(ApiServer::in_cluster, ApiServer::kubeconfig);
        let master = self.master.iter().filter(|url| !url.is_empty());
        let listener = shared.clone();
        master
            .fold(server, ApiServer::url)
            .on_heard(move |kind| listener.metrics.heard(kind))
            .on_request(move |request| shared.metrics.requested(request))
    }

    fn follow_files(&self, current: &ProxyConfig) -> Result<()> {
        if let Some(path) = &current.kubeconfig {
            reconfigure::follow_kubeconfig(path)?;
        }
        let Some(path) = &self.proxy.config else {
            return Ok(());
        };
        let (run, current) = (self.clone(), current.clone());
        reconfigure::follow_config(path, move || {
            let config = run.config()?;
            if config == current {
                return Ok(false);
            }
            if run.proxy.strict {
                tell(&config.notices, true)?;
            }
            run.cluster(config).map(|_| true)
        })
    }
}

/// Logs notices. With `strict`, it then fails if one was a doubt.
fn tell(notices: &[Notice], strict: bool) -> Result<()> {
    // Of the differences from other modes, the node's examination tells those that apply.
    let told = notices.iter().filter(|it| !it.is_mode_difference());
    told.for_each(|notice| tracing::warn!("{notice}"));
    if strict
        && notices
            .iter()
            .any(|notice| notice.severity() == Severity::Doubt)
    {
        bail!("--strict refuses a doubtful configuration");
    }
    Ok(())
}
