//! A CNI plugin that maps host ports to containers. `docs/portmap.md` is its manual.

mod attachment;
mod commands;
mod failure;
mod field;
mod localnet;
mod mappings;

use std::io::{Read, Write};
use std::process::ExitCode;

use serde_json::{Value, json};

use failure::{Code, Failure};
use field::Field;

/// Those in which plugins can be chained, oldest first.
const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", NEWEST];
const NEWEST: &str = "1.1.0";
/// Room for every TCP and UDP port.
const MOST_INPUT: u64 = 32 << 20;

type Command = fn(&Field<'_>) -> Result<Option<Value>, Failure>;

fn main() -> ExitCode {
    let Some(command) = std::env::var_os("CNI_COMMAND").filter(|it| !it.is_empty()) else {
        let (release, versions) = (env!("CARGO_PKG_VERSION"), VERSIONS.join(", "));
        eprintln!("nftsvc-portmap {release}, a plugin for CNI {versions}");
        return ExitCode::SUCCESS;
    };
    let mut version = NEWEST.to_owned();
    let (answer, status) = match run(&command.to_string_lossy(), &mut version) {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err(failure) => (Some(failure.to_json()), ExitCode::FAILURE),
    };
    let Some(mut answer) = answer else {
        return status;
    };
    answer["cniVersion"] = version.into();
    writeln!(std::io::stdout(), "{answer}").map_or(ExitCode::FAILURE, |()| status)
}

/// An answer is an object. `version` becomes the one that it must name.
fn run(name: &str, version: &mut String) -> Result<Option<Value>, Failure> {
    let (command, since): (Command, _) = match name {
        "ADD" => (commands::add, "0.3.0"),
        "DEL" => (commands::delete, "0.3.0"),
        "CHECK" => (commands::check, "0.4.0"),
        "GC" => (commands::collect_garbage, "1.1.0"),
        "STATUS" => (commands::status, "1.1.0"),
        "VERSION" => {
            // People ask this by hand too, with no input.
            let asked = read_input().unwrap_or_default();
            *version = asked["cniVersion"].as_str().unwrap_or(NEWEST).into();
            return Ok(Some(json!({"supportedVersions": VERSIONS})));
        }
        _ => return Err(Code::Environment.because(format!("CNI_COMMAND: {name:?} is unknown"))),
    };
    let input = read_input()?;
    let network = Field::root(&input);
    // A configuration without a version is of the first.
    *version = network.get("cniVersion")?.text()?.unwrap_or("0.1.0").into();
    let usable = Vec::from_iter(VERSIONS.into_iter().skip_while(|&it| it != since));
    if !usable.contains(&version.as_str()) {
        let usable = usable.join(", ");
        let cause = format!("cniVersion: {name} takes {usable}, and not {version:?}");
        return Err(Code::Version.because(cause));
    }
    command(&network)
}

fn read_input() -> Result<Value, Failure> {
    let about = |cause: &dyn std::fmt::Display| format!("the network configuration: {cause}");
    let mut bytes = Vec::new();
    let read = std::io::stdin()
        .take(MOST_INPUT + 1)
        .read_to_end(&mut bytes);
    if read.map_err(|error| Code::Io.because(about(&error)))? as u64 > MOST_INPUT {
        return Err(Code::Invalid.because(about(&"it is over the limit of 32 MiB")));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|error| Code::Undecodable.because(about(&error)))
}
