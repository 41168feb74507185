//! `nftsvc status`.

use std::fmt;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use nftsvc::format::Document;
use nftsvc::nftwire::Connection;
use nftsvc::{
    Balancing, Config, Connections, Dataplane, Destination, FrontendKind, OneLine, Protocol, Route,
    SourceTranslation, Statistics,
};
use serde_json::{Value, json};

use crate::export;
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
    /// Print the Services and settings as a file that `apply` takes.
    #[arg(long, conflicts_with = "json")]
    export: bool,
    #[command(flatten)]
    table: TableOptions,
}

impl Status {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        let (config, mut kernel) = (self.table.config(), Connection::open()?);
        let options = Dataplane::options().self_repair(false);
        let mut dataplane = ManuallyDrop::new(options.open(config.clone()).map_err(with_remedy)?);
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
        if self.export {
            let document = Document::from_routes(Config::read(&mut kernel, &config)?, routes);
            export::print(&document)?;
            export::warn_of_differences(&mut dataplane, document);
            return Ok(Outcome::Done);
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
            row.options.extend(balanced.xdp.describe(route));
            (OneLine(route.service()).to_string(), row)
        })
        .collect();
    let (services, frontends) = (
        count(services.len(), "Service"),
        count(rows.len(), "frontend"),
    );
    let state = if damaged { " (damaged)" } else { "" };
    writeln!(out, "table {table}{state}: {services}, {frontends}")?;
    for summary in balanced.summary().into_iter().chain(balanced.xdp.summary()) {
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
    let xdp = balanced.xdp.json();
    write!(
        out,
        "{{\"table\":{table},\"damaged\":{damaged},\"lapsed\":{lapsed},\"affinity\":{affinity},\
         \"socketLb\":{socket_lb},\"xdp\":{xdp},\"services\":["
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
    let mut fields = json!({
        "kind": match kind {
            FrontendKind::ClusterIp => "clusterIP",
            FrontendKind::LoadBalancer => "loadBalancer",
            FrontendKind::ExternalIp => "externalIP",
            FrontendKind::NodePort => "nodePort",
            FrontendKind::HostPort => "hostPort",
            _ => "other",
        },
        "family": family(destination.version()),
        "address": destination.address(),
        "port": destination.port(),
        "protocol": destination.protocol().to_string(),
    });
    if destination.last_port() != destination.port() {
        fields["lastPort"] = destination.last_port().into();
    }
    fields
}

fn frontend_json(route: &Route, balanced: &Balanced, connections: Option<&Connections>) -> Value {
    let mut fields = json!(route);
    (fields.as_object_mut()).and_then(|fields| fields.remove("service"));
    fields["socketLbAddress"] = json!(balanced.address_of(route));
    if let Some(xdp) = balanced.xdp.route_json(route) {
        fields["xdp"] = xdp;
    }
    let Some(connections) = connections else {
        return fields;
    };
    fields["connections"] = json!({"total": connections.total()});
    let outside = route.outside_shares().unwrap_or_default();
    for (list, endpoints) in [("endpoints", route.shares()), ("outsideEndpoints", outside)] {
        for (index, (endpoint, _)) in endpoints.into_iter().enumerate() {
            if let Some(total) = total(Some(connections), endpoint) {
                fields[list][index]["connections"] = json!({"total": total});
            }
        }
    }
    fields
}

/// The connections that one endpoint has had.
fn total(connections: Option<&Connections>, endpoint: SocketAddr) -> Option<u64> {
    let counts = connections?.endpoints();
    let found = counts.binary_search_by_key(&endpoint, |&(to, _)| to).ok()?;
    Some(counts[found].1)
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
        let none = if route.refuses() {
            "none: refused"
        } else {
            "none on this node: dropped"
        };
        let (to, is_weighted) = (route.destination(), route.is_weighted());
        let list = |shares: Vec<(SocketAddr, u32)>, whose: &str| {
            let all: u32 = shares.iter().map(|it| it.1).sum();
            let line = |(endpoint, share): (SocketAddr, u32)| {
                let share = match share {
                    _ if !is_weighted => String::new(),
                    0 => ", only its own clients".into(),
                    _ => format!(", share {share}/{all}"),
                };
                let total = total(connections, endpoint).map(|it| format!(", {}", words(it)));
                format!(
                    "{}{whose}{share}{}",
                    ports(endpoint, to),
                    total.unwrap_or_default()
                )
            };
            let none = (all == 0).then(|| format!("{none}{whose}"));
            Vec::from_iter(none.into_iter().chain(shares.into_iter().map(line)))
        };
        let endpoints = match route.outside_shares().filter(|_| !route.refuses()) {
            Some(outside) => [
                list(outside, " (from outside)"),
                list(route.shares(), " (from inside)"),
            ]
            .concat(),
            None => list(route.shares(), ""),
        };
        let mut options = Vec::from_iter(connections.map(|it| words(it.total()) + " in all"));
        if let Some(timeout) = route.affinity() {
            options.push(format!("affinity {}s", timeout.as_secs()));
        }
        if route.balancing() != Balancing::Random {
            options.push(format!("balancing {}", route.balancing()));
        }
        match route.source_translation() {
            SourceTranslation::Automatic => {}
            translation => options.push(format!("source translation {translation}")),
        }
        if let Some(direct) = route.direct() {
            let serving = direct.endpoints().filter(|it| it.1 > 0).count();
            options.push(format!(
                "direct forwarding to {}",
                count(serving, "endpoint")
            ));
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
            frontend: match to.address().filter(|_| to.protocol() == Protocol::Any) {
                Some(whole) => format!("all of {whole}"),
                None => to.to_string(),
            },
            kind: route.kind().to_string(),
            endpoints,
            options,
        }
    }
}

/// An endpoint with as many ports as its frontend has.
fn ports(endpoint: SocketAddr, frontend: Destination) -> String {
    match frontend.last_port() - frontend.port() {
        _ if frontend.protocol() == Protocol::Any => endpoint.ip().to_string(),
        0 => endpoint.to_string(),
        more => format!("{endpoint}-{}", endpoint.port().saturating_add(more)),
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
