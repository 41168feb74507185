//! `nftsvc status --export`.

use anyhow::Result;
use nftsvc::format::{Document, VERSION};
use nftsvc::{Dataplane, OneLine, Report};

use crate::output;

/// One Service to a line, so that tools for lines can find and compare them.
pub fn print(document: &Document) -> Result<()> {
    output::print(|out| {
        write!(out, "{{\"version\":{VERSION},\"settings\":")?;
        serde_json::to_writer(&mut *out, &document.settings)?;
        write!(out, ",\"services\":[")?;
        for (index, service) in document.services.iter().enumerate() {
            writeln!(out, "{}", if index == 0 { "" } else { "," })?;
            serde_json::to_writer(&mut *out, service)?;
        }
        writeln!(out, "\n]}}")
    })
}

/// Has the kernel check the document against its tables, which changes nothing.
pub fn warn_of_differences(dataplane: &mut Dataplane, document: Document) {
    let warn = |what: &str| {
        let advice = "`apply --dry-run` shows how";
        output::warning(format_args!("applying this would change {what}; {advice}"));
    };
    // Renewing a lease is a transaction too.
    let is_leased = (document.settings.as_ref()).is_some_and(|it| it.get_lease().is_some());
    match check(dataplane, document) {
        Ok(report) if report.transaction().is_empty() => {}
        Ok(report) if report.changes().is_empty() && !is_leased => warn("the rules"),
        Ok(report) => (report.changes().iter())
            .for_each(|change| warn(&format!("Service {}", OneLine(change.service())))),
        Err(error) => output::warning(format_args!("it was not compared with the kernel: {error}")),
    }
}

fn check(dataplane: &mut Dataplane, document: Document) -> Result<Report, nftsvc::Error> {
    let settings = document.settings.unwrap_or_default();
    if settings.get_ip_versions() == dataplane.config().get_ip_versions() {
        dataplane.set_config(settings)?;
    } else {
        *dataplane = Dataplane::options().self_repair(false).open(settings)?;
    }
    (document.services.into_iter()).for_each(|service| dataplane.upsert(service));
    dataplane.check()
}
