//! The operations of CNI. Each attachment with mappings is one Service.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use nftsvc::{Config, Editor, Endpoint, ErrorKind, Frontend, Masquerade};
use nftsvc::{Port, Protocol, Report, Service};
use serde_json::Value;

use crate::attachment::{Attachment, network_name, service_id};
use crate::failure::{Code, Failure};
use crate::field::Field;
use crate::localnet;
use crate::mappings::{Options, mappings};

type Answer = Result<Option<Value>, Failure>;

/// The same for every network, so that all share the tables, and no port can be given twice.
fn editor() -> Result<Editor, nftsvc::Error> {
    let config = Config::new().table_name("nftsvc-portmap");
    Editor::open(
        config
            .masquerade(Masquerade::Sets)
            .loopback_host_ports(true),
    )
}

/// What ADD makes and CHECK looks for.
struct Wanted<'a> {
    result: &'a Value,
    /// `None` without mappings.
    service: Option<Service>,
    /// The container's address, if connections to loopback must be routed there.
    from_loopback: Option<Ipv4Addr>,
}

impl<'a> Wanted<'a> {
    fn read(network: &Field<'a>) -> Result<Self, Failure> {
        let (attachment, options) = (Attachment::read(network, true)?, Options::read(network)?);
        let result = network.get("prevResult")?;
        if result.value.is_null() {
            let cause = "it is missing: this plugin must follow one that makes the interface";
            return Err(result.fails(Code::Invalid, cause));
        }
        let addresses = attachment.addresses(&result)?;
        let ports = options.ports(network, &addresses)?;
        let is_at_loopback = |port: &Port| {
            let host = port.get_frontends().first().and_then(Frontend::address);
            matches!(host, Some(IpAddr::V4(ip)) if ip.is_unspecified() || ip.is_loopback())
        };
        let needs_localnet = options.snat && ports.iter().any(is_at_loopback);
        Ok(Self {
            result: result.value,
            from_loopback: addresses.iter().find_map(|it| match it.addr() {
                IpAddr::V4(address) if needs_localnet => Some(address),
                _ => None,
            }),
            service: (!ports.is_empty()).then(|| Service::new(attachment.id).ports(ports)),
        })
    }
}

pub fn add(network: &Field<'_>) -> Answer {
    let wanted = Wanted::read(network)?;
    if let Some(service) = wanted.service {
        let report = editor()?.put(service)?;
        // Only now, because the table keeps other hosts from reaching loopback through it.
        wanted.from_loopback.map_or(Ok(()), localnet::enable)?;
        clean_flows(report);
    }
    Ok(Some(wanted.result.clone()))
}

/// It reads no option or mapping that could stop it: it also follows an ADD that was refused.
pub fn delete(network: &Field<'_>) -> Answer {
    let attachment = Attachment::read(network, false)?;
    match editor().and_then(|mut it| it.remove(&attachment.id)) {
        Ok(report) => clean_flows(report),
        Err(error) if mappings(network).is_ok_and(|it| it.is_empty()) => warn(error),
        Err(error) => return Err(error.into()),
    }
    Ok(None)
}

pub fn check(network: &Field<'_>) -> Answer {
    let wanted = Wanted::read(network)?;
    let Some(service) = wanted.service else {
        return Ok(None);
    };
    let id = service.id().to_owned();
    let missing = |what: &str| Err(Code::NotInPlace.because(format!("{id}: {what}")));
    let report = editor()?.check(service)?;
    if let Some(change) = report.changes().first() {
        let (has, wants) = (change.before(), change.after());
        let lacking = wants.iter().find(|it| !has.contains(it));
        if let Some(route) = lacking.or_else(|| has.iter().find(|it| !wants.contains(it))) {
            let port = route.destination();
            return missing(&format!("host port {port} is not mapped as configured"));
        }
    }
    if !report.transaction().is_empty() {
        return missing("the table nftsvc-portmap has been changed");
    }
    if !wanted
        .from_loopback
        .map_or(Ok(true), localnet::is_enabled)?
    {
        return missing("route_localnet is off on the interface that leads to it");
    }
    Ok(None)
}

pub fn collect_garbage(network: &Field<'_>) -> Answer {
    let name = network_name(network)?;
    let mut valid = HashSet::new();
    // The second is from the first edition of CNI 1.1. A runtime with none may send neither.
    for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
        for attachment in network.get(key)?.items()? {
            let part = |key| {
                let field = attachment.get(key)?;
                (field.text()?).ok_or_else(|| field.is_not(Code::Invalid, "a name"))
            };
            let id = service_id(name, part("containerID")?, part("ifname")?);
            valid.insert(Service::short_id(&id));
        }
    }
    let mut editor = editor()?;
    let routes = editor.routes()?;
    let is_stale = |id: &&str| id.split('/').next() == Some(name) && !valid.contains(*id);
    let mut outcome = Ok(None);
    for id in BTreeSet::from_iter(routes.iter().map(|it| it.service()).filter(is_stale)) {
        match editor.remove(id) {
            Ok(report) => clean_flows(report),
            Err(error) => outcome = outcome.and(Err(error.into())),
        }
    }
    outcome
}

/// Has the kernel judge a mapping, between addresses that are reserved for documentation.
pub fn status(network: &Field<'_>) -> Answer {
    Options::read(network)?;
    let port = Port::tcp(9).frontend(Frontend::host_port([192, 0, 2, 1]));
    let probe = Service::new("status").port(port.endpoint(Endpoint::local(([192, 0, 2, 2], 9))));
    match editor().and_then(|mut it| it.check(probe)) {
        Err(error) if error.kind() != ErrorKind::Conflict => {
            Err(Code::Unavailable.because(Failure::from(error).message))
        }
        _ => Ok(None),
    }
}

/// The mappings are right even if this fails, so it does not fail the container.
/// Only UDP is worth a walk of the conntrack table: its flows never end by themselves.
fn clean_flows(report: Report) {
    let mut routes = (report.changes().iter()).flat_map(|it| it.before().iter().chain(it.after()));
    let has_udp = routes.any(|it| it.destination().protocol() == Protocol::Udp);
    if has_udp && let Err(error) = report.into_flow_cleanup().run() {
        warn(error);
    }
}

fn warn(error: nftsvc::Error) {
    eprintln!("nftsvc-portmap: {}", Failure::from(error).message);
}
