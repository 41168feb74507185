//! `nftsvc apply`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::thread;

use anyhow::{Result, bail};
use clap::Args;
use nftsvc::{Config, Dataplane, OneLine, Report, Route, Service, Shortfall};

use crate::input::{Files, Input};
use crate::memory;
use crate::options::{ProxyOptions, TableOptions, with_remedy};
use crate::output::{self, Outcome, count};
use crate::socket_lb::SocketLbOptions;
use crate::status::Description;

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    files: Files,
    /// Have the kernel check the changes, print them, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// Go on even if the input would empty a working table, or displace another instance.
    #[arg(long)]
    force: bool,
    /// Replace a table of our name that another program or a newer nftsvc made.
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    table: TableOptions,
    #[command(flatten)]
    socket_lb: SocketLbOptions,
}

impl Apply {
    pub fn run(self) -> Result<Outcome> {
        memory::keep_freed();
        memory::Rules::Unchanged.note();
        self.table.enter_namespace()?;
        let mut input = Input::new(&self.proxy, &self.table)?;

        // The kernel's tables are read while the files are.
        let (guess, rebuild) = (input.config(), self.rebuild);
        let open = move |config| {
            Dataplane::options()
                .self_repair(false)
                .rebuild(rebuild)
                .end_sctp_associations(true)
                .open(config)
        };
        let tables = |it: &Config| {
            (
                it.get_table_name().to_owned(),
                it.get_ip_versions().to_vec(),
            )
        };
        let guessed = tables(&guess);
        // A thread that finds no room for its signal stack aborts the process.
        let spawn = || thread::Builder::new().spawn(move || open(guess));
        let opening = (!memory::is_capped()).then(spawn).and_then(Result::ok);
        input.read(&self.files)?;
        let services: Vec<_> = input.cluster.services().collect();
        let opened = opening.and_then(|it| it.join().ok());
        let config = input.config();
        let opened = opened.filter(|_| tables(&config) == guessed);
        let opened = opened.unwrap_or_else(|| open(config.clone()));
        // Freeing takes a good part of the time that building does, and the process is about to end.
        let mut dataplane = ManuallyDrop::new(opened.map_err(with_remedy)?);

        if !self.force {
            refuse_to_displace(&dataplane, &input)?;
            refuse_to_empty(&dataplane, &input, &config, &services)?;
        }
        dataplane.set_config(config)?;
        dataplane.replace_all(services);
        let mut outcome = input.outcome;
        // Its memory is cheaper for the compiler to use again than fresh pages are.
        drop(input);

        if self.dry_run {
            let report = ManuallyDrop::new(dataplane.check().map_err(with_remedy)?);
            outcome.problems(report.problems());
            output::print(|out| print_changes(out, &report))?;
            return Ok(outcome);
        }
        let mut writer = ManuallyDrop::new(self.socket_lb.start(dataplane.config())?);
        ignore_signals();
        memory::Rules::BeingCommitted.note();
        let report = writer.commit(&mut dataplane).map_err(with_remedy)?;
        memory::Rules::Committed.note();
        writer.warn_of_gaps(&dataplane);
        (self.socket_lb.confinement().iter()).for_each(output::warning);
        outcome.problems(report.problems());
        let mut summary = summary(&report);
        match report.into_flow_cleanup().run() {
            Ok(cleaned) if cleaned.total() == 0 => {}
            Ok(cleaned) => {
                summary += &format!("; {} deleted", count(cleaned.total(), "stale flow"))
            }
            Err(error) => {
                let error = anyhow::Error::from(error);
                output::error(format_args!(
                    "the rules are in place, but stale flows are left: {error:#}"
                ));
                outcome = Outcome::FlowsLeft;
            }
        }
        output::announce(summary);
        Ok(outcome)
    }
}

/// Stale flows would stay until the next run, so this one must live to delete them. It ends then anyway.
#[allow(unsafe_code)]
fn ignore_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: this installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// A second instance that was not given a table of its own would remove all of the first one's.
fn refuse_to_displace(dataplane: &Dataplane, input: &Input) -> Result<()> {
    let Some(listed) = &input.listed else {
        return Ok(());
    };
    let present: BTreeSet<_> = dataplane.routes().map(Route::service).collect();
    let common = || listed.iter().filter(|id| present.contains(id.as_str()));
    if let Some(id) = common().next()
        && common().all(|id| input.cluster.service(id).is_none())
    {
        bail!(
            "table {} has no Service of this proxy name, but others such as {}, which would be \
             removed. Nothing was changed; --table gives this instance its own, and --force goes \
             on anyway",
            dataplane.config().get_table_name(),
            OneLine(id)
        );
    }
    Ok(())
}

/// Input that would take everything away is more likely a failed `kubectl` than an empty cluster.
fn refuse_to_empty(
    dataplane: &Dataplane,
    input: &Input,
    config: &Config,
    services: &[Service],
) -> Result<()> {
    match dataplane.shortfall(config, services) {
        Some(Shortfall::Services { is_loss: true, .. }) => {
            Outcome::default().problems(nftsvc::compile(config, services)?.problems());
            bail!(
                "the input has no Service that can be programmed, and would empty a working \
                 table. Nothing was changed; --force goes on anyway"
            );
        }
        Some(Shortfall::Services { .. }) => {
            output::warning("the input has no Service that can be programmed")
        }
        Some(Shortfall::Endpoints { is_loss: true, .. }) if input.lacks_slices() => bail!(
            "the input has no EndpointSlice, and would take every endpoint from a working \
             table. Nothing was changed; --force goes on anyway"
        ),
        _ if input.lacks_slices() => {
            output::warning("the input has no EndpointSlice, so every Service refuses connections")
        }
        _ => {}
    }
    Ok(())
}

fn summary(report: &Report) -> String {
    match report.changes().len() {
        _ if report.transaction().is_empty() => "no changes".into(),
        0 => "rules updated".into(),
        services => format!("{} updated", count(services, "Service")),
    }
}

/// The changes to each Service as comments, then the transaction as `nft` commands.
fn print_changes(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let mut changes: Vec<_> = report.changes().iter().collect();
    changes.sort_by_key(|change| change.service());
    for change in changes {
        let lines = |routes: &[Route]| -> BTreeSet<_> {
            routes
                .iter()
                .map(|route| Description::new(route).to_string())
                .collect()
        };
        let (before, after) = (lines(change.before()), lines(change.after()));
        writeln!(out, "# {}", OneLine(change.service()))?;
        before
            .difference(&after)
            .try_for_each(|line| writeln!(out, "#   - {line}"))?;
        after
            .difference(&before)
            .try_for_each(|line| writeln!(out, "#   + {line}"))?;
    }
    write!(out, "{}", report.transaction())?;
    writeln!(out, "# dry run: {}", summary(report))
}
