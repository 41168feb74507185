//! `nftsvc status`.

use std::fmt;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use nftsvc::nftwire::Connection;
use nftsvc::{
    Balancing, Connections, Dataplane, Destination, FrontendKind, IpNet, OneLine, Route, Statistics,
};
use serde_json::{Value, json};

use crate::options::{TableOptions, with_remedy};
use crate::output::{self, Outcome, count, family};
use crate::selection::Selection;
use crate::socket_lb::Balanced;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON, for programs.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableOptions,
}

impl Status {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        let (config, mut kernel) = (self.table.config(), Connection::open()?);
        let options = Dataplane::options().self_repair(false);
        let dataplane = ManuallyDrop::new(options.open(config.clone()).map_err(with_remedy)?);
        let statistics = Statistics::read(&mut kernel, &config)?;
        let routes = self.selection.routes(&dataplane)?;
        let services: Vec<_> = routes.chunk_by(|a, b| a.service() == b.service()).collect();
        let balanced = Balanced::read(dataplane.config())?;
        let (name, damaged) = (
            &*self.table.table,
            output::warn_of_damage(dataplane.problems()),
        );
        if !damaged {
            let found = |version| {
                statistics
                    .affinity()
                    .iter()
                    .any(|it| it.version() == version)
            };
            output::warn_of_absence(&config, found);
        }
        if statistics.has_lapsed() {
            output::warning(format_args!(
                "no daemon keeps table {name} up to date: it serves only what no other proxy does, and \
                 `nftsvc cleanup` removes it"
            ));
        }
        let print = if self.json { print_json } else { print_table };
        output::print(|out| print(out, (name, damaged), &services, &balanced, &statistics))?;
        Ok(Outcome::Done)
    }
}

fn print_table(
    out: &mut dyn Write,
    (table, damaged): (&str, bool),
    services: &[&[&Route]],
    balanced: &Balanced,
    statistics: &Statistics,
) -> io::Result<()> {
    let routes = services.iter().copied().flatten();
    let has_affinity = routes.clone().any(|route| route.affinity().is_some())
        || statistics.affinity().iter().any(|usage| usage.used() > 0);
    let rows: Vec<_> = routes
        .map(|route| {
            let mut row = Description::counted(route, connections(statistics, route));
            let address = balanced.address_of(route);
            row.options
                .extend(address.map(|to| format!("balanced at connect() to {to}")));
            (OneLine(route.service()).to_string(), row)
        })
        .collect();
    let (services, frontends) = (
        count(services.len(), "Service"),
        count(rows.len(), "frontend"),
    );
    let state = if damaged { " (damaged)" } else { "" };
    writeln!(out, "table {table}{state}: {services}, {frontends}")?;
    if let Some(summary) = balanced.summary() {
        writeln!(out, "{summary}")?;
    }
    if has_affinity {
        let usage = statistics.affinity().iter().map(|it| {
            let (used, capacity) = (it.used(), it.capacity());
            let percent = 100 * used / capacity.max(1);
            format!("{} {used} of {capacity} ({percent}%)", family(it.version()))
        });
        writeln!(out, "affinity: {}", usage.collect::<Vec<_>>().join(", "))?;
    }
    // One very long name should not widen every line.
    let Some(first) = rows
        .iter()
        .map(|(id, _)| id.chars().count().clamp(7, 48))
        .max()
    else {
        return Ok(());
    };
    let second = rows
        .iter()
        .map(|(_, row)| row.frontend.len())
        .fold(8, usize::max);
    let mut line = |id: &str, frontend: &str, kind: &str, rest: &str| {
        writeln!(out, "{id:first$}  {frontend:second$}  {kind:13}  {rest}")
    };
    line("SERVICE", "FRONTEND", "KIND", "ENDPOINTS")?;
    for (id, row) in &rows {
        let mut details = row.endpoints.iter().chain(&row.options);
        line(
            id,
            &row.frontend,
            &row.kind,
            details.next().map_or("", String::as_str),
        )?;
        details.try_for_each(|detail| line("", "", "", detail))?;
    }
    Ok(())
}

/// One Service to a line, so that a large table needs no large tree.
fn print_json(
    out: &mut dyn Write,
    (table, damaged): (&str, bool),
    services: &[&[&Route]],
    balanced: &Balanced,
    statistics: &Statistics,
) -> io::Result<()> {
    let affinity = statistics.affinity().iter().map(|usage| {
        json!({"family": family(usage.version()), "used": usage.used(), "capacity": usage.capacity()})
    });
    let (table, affinity) = (json!(table), affinity.collect::<Value>());
    let (socket_lb, lapsed) = (balanced.json(), statistics.has_lapsed());
    write!(
        out,
        "{{\"table\":{table},\"damaged\":{damaged},\"lapsed\":{lapsed},\"affinity\":{affinity},\
         \"socketLb\":{socket_lb},\"services\":["
    )?;
    for (index, routes) in services.iter().enumerate() {
        let describe =
            |route: &&Route| frontend_json(route, balanced, connections(statistics, route));
        let frontends: Value = routes.iter().map(describe).collect();
        let (comma, id) = (
            if index == 0 { "" } else { "," },
            json!(routes[0].service()),
        );
        write!(out, "{comma}\n{{\"id\":{id},\"frontends\":{frontends}}}")?;
    }
    writeln!(out, "\n]}}")
}

fn connections<'a>(statistics: &'a Statistics, route: &Route) -> Option<&'a Connections> {
    let (all, key) = (
        statistics.connections()?,
        (route.service(), route.destination()),
    );
    let found = all.binary_search_by_key(&key, |it| (it.service(), it.destination()));
    all.get(found.ok()?)
}

/// The fields that say which frontend is meant.
pub fn identity_json(kind: FrontendKind, destination: Destination) -> Value {
    json!({
        "kind": match kind {
            FrontendKind::ClusterIp => "clusterIP",
            FrontendKind::LoadBalancer => "loadBalancer",
            FrontendKind::ExternalIp => "externalIP",
            FrontendKind::NodePort => "nodePort",
            _ => "other",
        },
        "family": family(destination.version()),
        "address": destination.address(),
        "port": destination.port(),
        "protocol": destination.protocol().to_string(),
    })
}

fn frontend_json(route: &Route, balanced: &Balanced, connections: Option<&Connections>) -> Value {
    let endpoints = |list: Vec<SocketAddr>| -> Value {
        let describe = |endpoint: SocketAddr| {
            let mut fields = json!({"address": endpoint.ip(), "port": endpoint.port()});
            if let Some(total) = share(connections, endpoint) {
                fields["connections"] = json!({"total": total});
            }
            fields
        };
        list.into_iter().map(describe).collect()
    };
    let texts = |ranges: &[IpNet]| ranges.iter().map(IpNet::to_string).collect::<Value>();
    let mut fields = identity_json(route.kind(), route.destination());
    fields["endpoints"] = endpoints(route.endpoints());
    fields["outsideEndpoints"] = route.outside_endpoints().map(endpoints).into();
    fields["refuses"] = route.refuses().into();
    fields["sourceRanges"] = route.sources().map(texts).into();
    fields["affinitySeconds"] = route.affinity().map(|timeout| timeout.as_secs()).into();
    fields["balancing"] = balancing(route).into();
    fields["socketLbAddress"] = json!(balanced.address_of(route));
    if let Some(connections) = connections {
        fields["connections"] = json!({"total": connections.total()});
    }
    fields
}

/// The connections that one endpoint has had.
fn share(connections: Option<&Connections>, endpoint: SocketAddr) -> Option<u64> {
    let counts = connections?.endpoints();
    let found = counts.binary_search_by_key(&endpoint, |&(to, _)| to).ok()?;
    Some(counts[found].1)
}

fn balancing(route: &Route) -> &'static str {
    match route.balancing() {
        Balancing::Random => "random",
        Balancing::FlowHash => "flow-hash",
        Balancing::SourceHash => "source-hash",
        _ => "other",
    }
}

/// A route in words. It prints as one line.
pub struct Description {
    frontend: String,
    kind: String,
    endpoints: Vec<String>,
    options: Vec<String>,
}

impl Description {
    pub fn new(route: &Route) -> Self {
        Self::counted(route, None)
    }

    fn counted(route: &Route, connections: Option<&Connections>) -> Self {
        let words = |number: u64| count(number as usize, "connection");
        let share =
            |&endpoint: &SocketAddr| Some(format!(", {}", words(share(connections, endpoint)?)));
        let none = if route.refuses() {
            "none: refused"
        } else {
            "none on this node: dropped"
        };
        let list = |endpoints: Vec<SocketAddr>, whose: &str| match endpoints.is_empty() {
            true => vec![format!("{none}{whose}")],
            false => endpoints
                .iter()
                .map(|each| format!("{each}{whose}{}", share(each).unwrap_or_default()))
                .collect(),
        };
        let endpoints = match route.outside_endpoints().filter(|_| !route.refuses()) {
            Some(outside) => [
                list(outside, " (from outside)"),
                list(route.endpoints(), " (from inside)"),
            ]
            .concat(),
            None => list(route.endpoints(), ""),
        };
        let mut options = Vec::from_iter(connections.map(|it| words(it.total()) + " in all"));
        if let Some(timeout) = route.affinity() {
            options.push(format!("affinity {}s", timeout.as_secs()));
        }
        if route.balancing() != Balancing::Random {
            options.push(format!("balancing {}", balancing(route)));
        }
        match route.sources() {
            Some([]) => options.push("only from nowhere".into()),
            ranges => options.extend(
                ranges
                    .into_iter()
                    .flatten()
                    .map(|r| format!("only from {r}")),
            ),
        }
        Self {
            frontend: route.destination().to_string(),
            kind: route.kind().to_string(),
            endpoints,
            options,
        }
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} -> {}",
            self.kind,
            self.frontend,
            self.endpoints.join(", ")
        )?;
        self.options
            .iter()
            .try_for_each(|option| write!(f, "; {option}"))
    }
}
