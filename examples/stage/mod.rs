//! What the nftwire examples share: a throw-away network, and real packets through it.
//!
//! ```text
//! outside: every other address ── eth0 [ host: 192.168.1.10, fd00:1::10 ] pods0 ── containers: 10.244.0.0/16
//! ```
//!
//! It needs no root where user namespaces are allowed. With `--here` an example works on the
//! machine's real ruleset instead, and sends nothing.

use std::process::ExitCode;

use testkit::net::{Network, Outcome, Transport};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Stage(Network);

#[allow(dead_code, reason = "each example uses a part")]
impl Stage {
    /// The namespaces, for an example that sends packets of its own.
    pub fn network(&self) -> &Network {
        &self.0
    }

    /// Sends the first packet of a flow, and prints what became of it.
    pub fn send(&self, transport: Transport, from: &str, to: &str) {
        let fate = match self.0.open(transport, from, to) {
            Outcome::Reached { endpoint, source } => format!("reached {endpoint} from {source}"),
            Outcome::Untranslated => "arrived".into(),
            Outcome::Refused => "refused".into(),
            Outcome::Dropped => "dropped".into(),
        };
        println!(
            "  {} {from} to {to}: {fate}",
            format!("{transport:?}").to_lowercase()
        );
    }
}

/// Runs an example, which gets no stage if the user said `--here`.
pub fn run(example: impl FnOnce(Option<Stage>) -> Result) -> ExitCode {
    match set_up().and_then(example) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn set_up() -> Result<Option<Stage>> {
    match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [] => {
            testkit::try_isolate().map_err(|error| {
                format!("cannot make a network namespace: {error}. Allow user namespaces, or run as root")
            })?;
            Ok(Some(Stage(Network::new())))
        }
        [flag] if flag == "--here" => Ok(None),
        _ => Err("the only option is --here, which uses the real ruleset in place of a throw-away namespace".into()),
    }
}
