//! `nftsvc flows`.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use clap::Args;
use nftsvc::nftwire::conntrack::{Filter, Flow};
use nftsvc::nftwire::{Connection, CtStatus, Proto};
use nftsvc::{Dataplane, Destination, IpVersion, OneLine, Protocol, Route};
use serde_json::json;

use crate::options::{TableOptions, with_remedy};
use crate::output::{self, Outcome};
use crate::selection::Selection;

#[derive(Args)]
pub struct Flows {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON, for programs.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableOptions,
}

impl Flows {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        let (config, kernel) = (self.table.config(), Connection::open()?);
        let options = Dataplane::options().self_repair(false);
        let dataplane = ManuallyDrop::new(options.open(config.clone()).map_err(with_remedy)?);
        let selected = self.selection.routes(&dataplane)?;
        if selected.is_empty() {
            output::warning(format_args!("table {} has no Service", self.table.table));
        }
        let frontends = Frontends::new(dataplane.routes(), kernel.local_addresses()?);
        let services = HashSet::<_>::from_iter(selected.iter().map(|route| route.service()));
        let conntrack = kernel.conntrack()?;
        let filters = config.get_ip_versions().iter();
        let filters = filters.filter_map(|&version| filter(version, &selected));
        let dumps = filters.map(|filter| conntrack.flows(&filter));
        let dumps = dumps.collect::<Result<Vec<_>, _>>()?;

        // Each flow is printed as it comes, so a million need no more memory than one.
        let mut failure = None;
        let flows = dumps.into_iter().flatten();
        let flows = flows.map_while(|flow| flow.map_err(|error| failure = Some(error)).ok());
        let rows = flows.filter_map(|flow| frontends.describe(flow));
        let rows = rows.filter(|row| services.contains(row.service));
        output::print(|out| match self.json {
            true => print_json(out, rows),
            false => print_table(out, rows, &selected),
        })?;
        failure.map_or(Ok(Outcome::Done), |error| Err(error.into()))
    }
}

const PROTOCOLS: [(Protocol, Proto); 3] = [
    (Protocol::Tcp, Proto::TCP),
    (Protocol::Udp, Proto::UDP),
    (Protocol::Sctp, Proto::SCTP),
];

/// What the routes of one version have in common, which the kernel can select by. `None` without any.
fn filter(version: IpVersion, routes: &[&Route]) -> Option<Filter> {
    let all = routes.iter().map(|route| route.destination());
    let mut all = all.filter(|it| it.version() == version);
    let (first, mut filter) = (all.next()?, Filter::new(version));
    let is_common =
        |it: &&(Protocol, _)| all.clone().chain([first]).all(|to| to.protocol() == it.0);
    if let Some(&(_, number)) = PROTOCOLS.iter().find(is_common) {
        filter = filter.protocol(number);
    }
    let has_port = |it: Destination| !is_wide(it) && it.port() == first.port();
    if all.chain([first]).all(has_port) {
        filter = filter.destination_port(first.port());
    }
    Some(filter)
}

/// Whether it is a range or a whole address.
fn is_wide(to: Destination) -> bool {
    to.port() != to.last_port() || to.protocol() == Protocol::Any
}

struct Frontends<'a> {
    /// Each with its sorted endpoints, by address, protocol and first port. One on all of the node's
    /// addresses has the unspecified address. Ranges and whole addresses are in the second.
    by_start: [BTreeMap<Start, (&'a Route, Vec<SocketAddr>)>; 2],
    local: HashSet<IpAddr>,
}

type Start = (IpAddr, Protocol, u16);

impl<'a> Frontends<'a> {
    fn new(routes: impl Iterator<Item = &'a Route>, local: Vec<IpAddr>) -> Self {
        let mut by_start = [BTreeMap::new(), BTreeMap::new()];
        for route in routes {
            let to = route.destination();
            let address = to.address().unwrap_or(to.version().unspecified());
            let mut endpoints = route.endpoints();
            endpoints.extend(route.outside_endpoints().into_iter().flatten());
            endpoints.sort_unstable();
            let start = (address, to.protocol(), to.port());
            by_start[usize::from(is_wide(to))].insert(start, (route, endpoints));
        }
        Self {
            by_start,
            local: local.into_iter().collect(),
        }
    }

    fn describe(&self, flow: Flow) -> Option<Row<'a>> {
        let (to, endpoint) = (flow.original().destination(), flow.reply().source());
        let protocol = PROTOCOLS.iter().find(|it| it.1 == flow.protocol());
        let protocol = protocol.map_or(Protocol::Any, |it| it.0);
        // Not every address of the node serves its ports, and only the translation shows which do.
        let is_on_node = flow.is_dnat() && (to.ip().is_loopback() || self.local.contains(&to.ip()));
        let node = is_on_node.then(|| IpVersion::of(to.ip()).unspecified());
        let places = [to.ip()].into_iter().chain(node);
        let [exact, wide] = &self.by_start;
        let port = |ip| exact.get(&(ip, protocol, to.port()));
        let range = |ip| {
            let (_, found) = wide
                .range((ip, protocol, 0)..=(ip, protocol, to.port()))
                .next_back()?;
            found
                .0
                .destination()
                .covers(protocol, to.port())
                .then_some(found)
        };
        let (route, endpoints) = (places.clone().find_map(port))
            .or_else(|| places.clone().find_map(range))
            .or_else(|| wide.get(&(to.ip(), Protocol::Any, 0)))?;
        // An endpoint names the first port of its range.
        let first = endpoint
            .port()
            .checked_sub(to.port() - route.destination().port());
        let is_serving =
            first.is_some_and(|it| endpoints.binary_search(&(endpoint.ip(), it).into()).is_ok());
        Some(Row {
            service: route.service(),
            endpoint: (flow.is_dnat() || is_serving).then_some(endpoint),
            is_serving,
            flow,
        })
    }
}

struct Row<'a> {
    service: &'a str,
    flow: Flow,
    /// `None` if no rule translated the flow.
    endpoint: Option<SocketAddr>,
    /// Whether that endpoint still takes new connections.
    is_serving: bool,
}

impl Row<'_> {
    fn masqueraded_as(&self) -> Option<SocketAddr> {
        (self.flow.is_snat()).then(|| self.flow.reply().destination())
    }

    fn is_answered(&self) -> bool {
        self.flow.status().contains(CtStatus::SEEN_REPLY)
    }
}

fn print_table<'a>(
    out: &mut dyn Write,
    rows: impl Iterator<Item = Row<'a>>,
    routes: &[&Route],
) -> io::Result<()> {
    let widths = routes.iter().map(|route| route.service().chars().count());
    let first = widths.fold(7, usize::max).min(48);
    let mut line = |[id, protocol, client, frontend, endpoint, notes]: [&str; 6]| {
        let text = format!(
            "{id:first$}  {protocol:5}  {client:21}  {frontend:21}  {endpoint:21}  {notes}"
        );
        writeln!(out, "{}", text.trim_end())
    };
    line([
        "SERVICE", "PROTO", "CLIENT", "FRONTEND", "ENDPOINT", "NOTES",
    ])?;
    for row in rows {
        let notes = [
            row.masqueraded_as()
                .map(|it| format!("masqueraded as {it}")),
            (!row.is_answered()).then(|| "unanswered".into()),
            (row.endpoint.filter(|_| !row.is_serving)).map(|_| "endpoint has left".into()),
        ];
        line([
            &OneLine(row.service).to_string(),
            &row.flow.protocol().to_string(),
            &row.flow.original().source().to_string(),
            &row.flow.original().destination().to_string(),
            &row.endpoint
                .map_or("untranslated".into(), |it| it.to_string()),
            &Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ])?;
    }
    Ok(())
}

fn print_json<'a>(out: &mut dyn Write, rows: impl Iterator<Item = Row<'a>>) -> io::Result<()> {
    let end = |it: SocketAddr| json!({"address": it.ip(), "port": it.port()});
    write!(out, "{{\"flows\":[")?;
    for (index, row) in rows.enumerate() {
        let fields = json!({
            "service": row.service,
            "protocol": row.flow.protocol().to_string(),
            "client": end(row.flow.original().source()),
            "frontend": end(row.flow.original().destination()),
            "endpoint": row.endpoint.map(end),
            "masqueradedAs": row.masqueraded_as().map(end),
            "answered": row.is_answered(),
            "serving": row.is_serving,
        });
        write!(out, "{}\n{fields}", if index == 0 { "" } else { "," })?;
    }
    writeln!(out, "\n]}}")
}
