//! `nftsvc explain`.

use std::mem::ManuallyDrop;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use clap::Args;
use nftsvc::explain::{self, Choice, Explainer, Explanation, Fate, Packet, Reason};
use nftsvc::nftwire::Connection;
use nftsvc::{IpVersion, Protocol};
use serde_json::{Value, json};

use crate::input::{Files, Input};
use crate::options::{ProxyOptions, TableOptions, with_remedy};
use crate::output::{self, Misuse, Outcome};
use crate::socket_lb::Balanced;
use crate::status::identity_json;

#[derive(Args)]
#[command(mut_arg("paths", |files| files.required(false)))]
pub struct Explain {
    /// The client. If it is an address of the node, the node sends the packet.
    #[arg(long, value_name = "IP[:PORT]", required = true, value_delimiter = ',', value_parser = source)]
    from: Vec<(IpAddr, Option<u16>)>,
    /// Where it sends to, by TCP unless /udp or /sctp follows. Each goes with each --from of its IP
    /// version.
    #[arg(long, value_name = "IP:PORT[/udp]", required = true, value_delimiter = ',', value_parser = target)]
    to: Vec<(SocketAddr, Protocol)>,
    /// The interface that the packet arrives on, where pods are recognised by theirs.
    #[arg(short, long, value_name = "NAME", value_parser = interface)]
    interface: Option<String>,
    /// Further addresses of the node. Files name only its primary ones.
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    local_address: Vec<IpAddr>,
    /// Follow the packet through all of the kernel's tables, and not only ours.
    #[arg(long, conflicts_with = "paths")]
    all_tables: bool,
    /// List the rules that match.
    #[arg(long)]
    trace: bool,
    /// Print a line of JSON for each packet, for programs.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    table: TableOptions,
}

impl Explain {
    pub fn run(self) -> Result<Outcome> {
        let packets = self.packets()?;
        let (explainer, outcome) = match self.files.paths.is_empty() {
            true => (self.read_kernel()?, Outcome::Done),
            false => self.read_files()?,
        };
        let (balanced, mut own) = match self.files.paths.is_empty() {
            true => (
                Balanced::read(&self.table.config())?,
                Connection::open()?.local_addresses()?,
            ),
            false => Default::default(),
        };
        own.extend(&self.local_address);
        let explainer = ManuallyDrop::new(explainer.local_addresses(self.local_address));
        let explain = |packet| {
            explainer
                .explain(packet)
                .with_context(|| packet.to_string())
        };
        let explanations: Vec<_> = packets.iter().map(explain).collect::<Result<_>>()?;
        output::print(|out| {
            explanations.iter().try_for_each(|found| {
                let packet = found.packet();
                let from_node = packet.source().is_loopback() || own.contains(&packet.source());
                let (words, socket_lb) = balanced.explain(found, from_node).unzip();
                let (more, xdp) = balanced.xdp.explain(found, from_node).unzip();
                let words = String::from_iter(words.into_iter().chain(more).map(|it| it + "\n"));
                match (self.json, self.trace) {
                    (true, trace) => writeln!(out, "{}", to_json(found, [socket_lb, xdp], trace)),
                    (false, true) => writeln!(out, "{packet}\n{words}{found:#}"),
                    (false, false) => writeln!(out, "{packet}\n{words}{found}"),
                }
            })
        })?;
        Ok(outcome)
    }

    fn packets(&self) -> Result<Vec<Packet>> {
        let alike = |a: IpAddr, b: IpAddr| a.to_canonical().is_ipv4() == b.to_canonical().is_ipv4();
        let mut packets = Vec::new();
        for &(from, port) in &self.from {
            let known = packets.len();
            for &(to, protocol) in self.to.iter().filter(|(to, _)| alike(from, to.ip())) {
                let packet = port
                    .into_iter()
                    .fold(Packet::new(protocol, from, to), Packet::source_port);
                packets.push(self.interface.iter().fold(packet, Packet::arriving_on));
            }
            if packets.len() == known {
                bail!(Misuse(format!("--from {from}: no --to has its IP version")));
            }
        }
        let unpaired =
            |to: &&(SocketAddr, _)| !self.from.iter().any(|from| alike(from.0, to.0.ip()));
        if let Some((to, _)) = self.to.iter().find(unpaired) {
            bail!(Misuse(format!("--to {to}: no --from has its IP version")));
        }
        Ok(packets)
    }

    fn read_files(&self) -> Result<(Explainer, Outcome)> {
        let mut input = ManuallyDrop::new(Input::new(&self.proxy, &self.table)?);
        input.read(&self.files)?;
        let compiled = ManuallyDrop::new(input.compile()?);
        let explainer = Explainer::new(&input.config(), compiled.tables());
        Ok((explainer, input.outcome))
    }

    fn read_kernel(&self) -> Result<Explainer> {
        if self.proxy != ProxyOptions::default() {
            output::warning(
                "without -f the kernel's rules are followed, and --config and the other flags of \
                 apply have no say",
            );
        }
        self.table.enter_namespace()?;
        let (config, name) = (self.table.config(), &self.table.table);
        let mut kernel = Connection::open()?;
        let explainer = match self.all_tables {
            true => Explainer::new(&config, &kernel.ruleset()?)
                .local_addresses(kernel.local_addresses()?),
            false => Explainer::read(&mut kernel, &config).map_err(with_remedy)?,
        };
        output::warn_of_absence(&config, |version: IpVersion| {
            let mut tables = explainer.tables().iter();
            tables.any(|it| it.name() == name && it.family() == version.family())
        });
        output::warn_of_damage(explainer.problems());
        Ok(explainer)
    }
}

pub fn to_json(found: &Explanation, [socket_lb, xdp]: [Option<Value>; 2], trace: bool) -> Value {
    let packet = found.packet();
    let outcomes = found.outcomes().iter();
    let mut value = json!({
        "from": packet.source(),
        "fromPort": packet.get_source_port(),
        "to": packet.destination(),
        "protocol": packet.protocol().to_string(),
        "service": found.service(),
        "frontend": found.frontend().map(|(kind, destination)| identity_json(kind, destination)),
        "choice": found.choice().map(|choice| match choice {
            Choice::Random => "random",
            Choice::RandomThenRemembered => "random-then-remembered",
            Choice::Remembered => "remembered",
            Choice::FlowHash => "flow-hash",
            Choice::SourceHash => "source-hash",
            _ => "other",
        }),
        "outcomes": outcomes.map(|outcome| outcome_json(outcome, trace)).collect::<Value>(),
        "socketLb": socket_lb,
        "text": found.to_string(),
    });
    if let Some(xdp) = xdp {
        value["xdp"] = xdp;
    }
    if found.is_direct() {
        value["direct"] = true.into();
    }
    value
}

fn outcome_json(outcome: &explain::Outcome, trace: bool) -> Value {
    let (fate, reason) = match outcome.fate() {
        Fate::Endpoint(_) => ("endpoint", None),
        Fate::Untouched => ("untouched", None),
        Fate::Redirected(_) => ("redirected", None),
        Fate::Refused(reason) => ("refused", Some(reason)),
        Fate::Dropped(reason) => ("dropped", Some(reason)),
        _ => ("other", None),
    };
    let mut value = json!({
        "fate": fate,
        "reason": reason.map(|reason| match reason {
            Reason::SourceRanges => "source-ranges",
            Reason::NoEndpoints => "no-endpoints",
            Reason::NoLocalEndpoints => "no-local-endpoints",
            Reason::NoSuchPort => "no-such-port",
            Reason::UnassignedAddress => "unassigned-address",
            Reason::Loopback => "loopback",
            _ => "other-rule",
        }),
        "destination": outcome.destination(),
        "masqueraded": outcome.is_masqueraded(),
        // Sums of fractions end in noise.
        "odds": (outcome.odds() * 1e12).round() / 1e12,
    });
    if let Some(given) = outcome.source().filter(|_| outcome.is_masqueraded()) {
        value["source"] = json!(given);
    }
    if trace {
        let steps = outcome.trace().iter().map(|step| {
            let rule = step.rule().map(ToString::to_string);
            json!({"table": step.table().to_string(), "chain": step.chain(), "rule": rule})
        });
        value["trace"] = steps.collect();
    }
    value
}

pub fn source(text: &str) -> Result<(IpAddr, Option<u16>), &'static str> {
    let text = text.trim();
    let bare = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let with_port = |_| {
        text.parse()
            .map(|it: SocketAddr| (it.ip(), Some(it.port())))
    };
    let alone = bare.unwrap_or(text).parse().map(|ip| (ip, None));
    alone
        .or_else(with_port)
        .map_err(|_| "it is not an IP address, with or without a port")
}

pub fn target(text: &str) -> Result<(SocketAddr, Protocol), &'static str> {
    let text = text.trim();
    let (address, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let address = address.parse();
    let address = address
        .map_err(|_| "it is not an address with a port, like 10.96.0.10:80 or [fd00::a]:80")?;
    match &*protocol.to_ascii_lowercase() {
        "tcp" => Ok((address, Protocol::Tcp)),
        "udp" => Ok((address, Protocol::Udp)),
        "sctp" => Ok((address, Protocol::Sctp)),
        _ => Err("the protocol is not tcp, udp or sctp"),
    }
}

pub fn interface(text: &str) -> Result<String, &'static str> {
    match (1..=15).contains(&text.len()) {
        true => Ok(text.into()),
        false => Err("an interface's name has 1 to 15 bytes"),
    }
}
