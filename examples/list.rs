//! Prints the kernel's whole ruleset in a form that `nft -f` loads. It changes nothing. If the text
//! does not mean all that the ruleset does, it names the lines and exits with 1.
//!
//! ```text
//! cargo run --example list    # as root
//! ```

use std::error::Error;
use std::io::{BufWriter, Write, stdout};
use std::process::ExitCode;

use nftwire::Connection;

/// Whether a line stands for something that has no text, or no exact one. Nobody's comment can pass
/// for either, because comments are printed in quotes and on one line.
fn is_incomplete(line: &str) -> bool {
    line.trim_start().starts_with("# not understood")
        || line.ends_with("# not exact: the rule also mends checksums")
}

fn list() -> Result<(), Box<dyn Error>> {
    let (mut out, mut incomplete) = (BufWriter::new(stdout().lock()), 0);
    for table in Connection::open()?.ruleset()? {
        let text = format!("{table:#}");
        out.write_all(text.as_bytes())?;
        let mut chain = String::new();
        for line in text.lines() {
            if let Some(name) = line.strip_prefix("\tchain ") {
                chain = format!(", chain {}", name.trim_end_matches(" {"));
            } else if is_incomplete(line) {
                eprintln!("list: table {}{chain}: {}", table.id(), line.trim());
                incomplete += 1;
            }
        }
    }
    out.flush()?;
    match incomplete {
        0 => Ok(()),
        _ => Err(format!(
            "loading this text would not restore the ruleset: see the {incomplete} lines above"
        )
        .into()),
    }
}

fn main() -> ExitCode {
    list()
        .inspect_err(|error| eprintln!("list: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
