//! The `nftsvc` command.

mod apply;
mod cleanup;
mod doctor;
mod explain;
mod export;
mod finding;
mod flows;
mod input;
mod memory;
mod options;
mod output;
mod render;
mod rules;
#[cfg(feature = "daemon")]
mod run;
mod selection;
#[cfg(feature = "daemon")]
mod serve;
#[cfg_attr(not(feature = "socket-lb"), path = "socket_lb/absent.rs")]
mod socket_lb;
mod status;
#[cfg_attr(not(feature = "socket-lb"), path = "xdp/absent.rs")]
mod xdp;

use std::process::ExitCode;

use clap::Parser;

use output::{Misuse, Outcome};

const EXIT_STATUS: &str = "\
Exit status:
  0  done; there may be warnings
  1  failed, and nothing was changed
  2  the command line is wrong, and nothing was changed
  3  some object is invalid, and the rest was done
  4  the rules are in place, but stale flows could not be deleted
  5  doctor has a warning";

/// Kubernetes Services on nftables.
#[derive(Parser)]
#[command(name = "nftsvc", version, after_help = EXIT_STATUS)]
enum Command {
    /// Make the kernel match the files, in one transaction.
    #[command(after_help = EXIT_STATUS)]
    Apply(apply::Apply),
    /// Print the ruleset for the files as nft text. It needs no privileges.
    Render(render::Render),
    /// Say what becomes of a packet, by the files or else by the kernel's rules.
    Explain(explain::Explain),
    /// Show the Services that the kernel has.
    Status(status::Status),
    /// Show the tracked connections to Services, and their endpoints.
    Flows(flows::Flows),
    /// Say what would break on this node, and how to mend it. It changes nothing.
    #[command(after_help = EXIT_STATUS)]
    Doctor(doctor::command::Doctor),
    /// Delete our tables.
    Cleanup(cleanup::Cleanup),
    /// Replace kube-proxy: follow the API server until stopped.
    #[cfg(feature = "daemon")]
    Run(Box<run::Run>),
    /// Take Services as JSON over HTTP on a Unix socket, until stopped.
    #[cfg(feature = "daemon")]
    Serve(serve::Serve),
    /// Succeed if a daemon has its rules in place, for a pod's startup probe.
    #[cfg(feature = "daemon")]
    Ready(run::ready::Ready),
}

fn main() -> ExitCode {
    let words = std::env::args_os();
    #[cfg(feature = "daemon")]
    let words = run::arguments::normalize(words);
    let result = match Command::parse_from(words) {
        Command::Apply(command) => command.run(),
        Command::Render(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Flows(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Cleanup(command) => command.run(),
        #[cfg(feature = "daemon")]
        Command::Run(command) => command.run(),
        #[cfg(feature = "daemon")]
        Command::Serve(command) => command.run(),
        #[cfg(feature = "daemon")]
        Command::Ready(command) => command.run(),
    };
    let outcome = result.unwrap_or_else(|error| {
        output::error(format_args!("{error:#}"));
        match error.is::<Misuse>() {
            true => Outcome::Misused,
            false => Outcome::Failed,
        }
    });
    ExitCode::from(outcome as u8)
}
