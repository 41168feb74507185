//! The process that programs the kernel. It reads the numbers of states, and answers each commit.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use flood::cluster::{self, State};
use flood::history::History;
use nftsvc::Dataplane;

use crate::Options;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Defect {
    /// Forget each Service's first endpoint
    MissingEndpoint,
    /// Add an endpoint to each Service
    StrayEndpoint,
    /// Take the external policy for Cluster
    NoLocalPolicy,
    /// Ignore source ranges
    NoRanges,
    /// Ignore weights
    NoWeights,
    /// Ignore the Services' own source translation
    NoTranslation,
    /// Delete the tables at each start
    NoAdoption,
}

/// What a commit did.
#[derive(Default)]
pub struct Commit {
    pub wrote: bool,
    pub resized: bool,
}

/// A running writer. Dropping it is `kill -9`.
pub struct Writer {
    child: Child,
    answers: BufReader<ChildStdout>,
    pub last: Commit,
}

impl Writer {
    /// Returns when the kernel is in the state of this number.
    pub fn start(step: usize) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command.args(std::env::args_os().skip(1)).arg("--writer");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("a writer");
        let answers = BufReader::new(child.stdout.take().expect("a pipe"));
        let mut writer = Self {
            child,
            answers,
            last: Commit::default(),
        };
        writer.order(step);
        writer.await_commit();
        writer
    }

    pub fn order(&mut self, step: usize) {
        let orders = self.child.stdin.as_mut().expect("a pipe");
        orders
            .write_all(format!("{step}\n").as_bytes())
            .expect("the writer has failed");
    }

    pub fn await_commit(&mut self) {
        let mut line = String::new();
        self.answers.read_line(&mut line).expect("an answer");
        let (wrote, resized) = line.trim().split_once(' ').expect("the writer has failed");
        self.last = Commit {
            wrote: wrote == "true",
            resized: resized == "true",
        };
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The writer's own side.
pub fn serve(options: &Options, history: &History) {
    let config = cluster::config(options.masquerade());
    if options.defect == Some(Defect::NoAdoption) {
        Dataplane::options().cleanup(&config).expect("cleanup");
    }
    let mut dataplane = Dataplane::open(config).expect("open");
    let mut before: Option<State> = None;
    for order in std::io::stdin().lines() {
        let step: usize = order.expect("an order").parse().expect("a number");
        let state = distort(history.states[step].clone(), options.defect);
        match &before {
            Some(before) => state.update(before, &mut dataplane),
            None => dataplane.replace_all(state.all()),
        }
        let report = dataplane.commit().expect("commit");
        assert!(!report.repaired(), "change {step} was taken for a repair");
        let transaction = report.transaction();
        // Printing every transaction would take longer than the commits.
        let resized = before.is_some_and(|before| before.ballast != state.ballast)
            && transaction
                .to_string()
                .lines()
                .any(|line| line.starts_with("delete") && line.ends_with(" backends"));
        println!("{} {resized}", !transaction.is_empty());
        report
            .into_flow_cleanup()
            .run()
            .expect("conntrack clean-up");
        before = Some(state);
    }
}

fn distort(mut state: State, defect: Option<Defect>) -> State {
    for spec in state
        .services
        .iter_mut()
        .flatten()
        .filter(|_| defect.is_some())
        .map(Arc::make_mut)
    {
        match defect {
            Some(Defect::MissingEndpoint) => {
                spec.endpoints = spec.endpoints.iter().skip(1).copied().collect()
            }
            Some(Defect::StrayEndpoint) => spec.endpoints.push(u8::MAX),
            Some(Defect::NoLocalPolicy) => spec.external_local = false,
            Some(Defect::NoRanges) => spec.ranges = None,
            Some(Defect::NoWeights) => spec.weighted = false,
            Some(Defect::NoTranslation) => spec.translation = cluster::Translation::Automatic,
            Some(Defect::NoAdoption) | None => {}
        }
    }
    state
}
