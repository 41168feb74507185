//! `nftsvc doctor`.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use nftsvc::{Dataplane, ErrorKind, IpVersion};
use nftsvc_kube::{Cluster, Mode, Notice, Severity, limits, read_objects};
use serde_json::{Value, json};

use super::{Setup, Subject, interfaces, kernel, leftovers, node_ports};
use crate::finding::Finding;
use crate::options::{ProxyOptions, TableOptions};
use crate::output::{self, Outcome, count};
use crate::socket_lb::SocketLbOptions;
use crate::{input, rules};

#[derive(Args)]
pub struct Doctor {
    /// The cluster's objects, for the Node's addresses and the ports in use. Without them, both are
    /// inferred from this node.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    paths: Vec<PathBuf>,
    /// Print JSON, for programs.
    #[arg(long)]
    json: bool,
    /// Judge a daemon that does not remove kube-proxy's rules.
    #[arg(long)]
    keep_kube_proxy_rules: bool,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    table: TableOptions,
    #[command(flatten)]
    socket_lb: SocketLbOptions,
}

impl Doctor {
    pub fn run(self) -> Result<Outcome> {
        self.table.enter_namespace()?;
        let mut findings = self.findings()?;
        findings.sort_by_key(|finding| !finding.is_warning);
        let print = if self.json { print_json } else { print_text };
        output::print(|out| print(out, &findings))?;
        Ok(match findings.iter().any(|finding| finding.is_warning) {
            true => Outcome::Unwell,
            false => Outcome::Done,
        })
    }

    fn findings(&self) -> Result<Vec<Finding>> {
        let mut proxy = self.proxy.proxy_config()?;
        let mut connection = match kernel::connect()? {
            Ok(connection) => connection,
            Err(finding) => return Ok(vec![finding]),
        };
        let tables = rules::read(&mut connection, &self.table.config())?;
        let notices = std::mem::take(&mut proxy.notices);
        let mut findings = Vec::new();
        match self.proxy.config {
            Some(_) => findings.extend(notices.iter().filter_map(of_configuration)),
            None => proxy.mode = leftovers::mode(&tables).unwrap_or(Mode::Nftables),
        }
        let keeps = self.keep_kube_proxy_rules || self.proxy.service_proxy_name.is_some();
        let setup = Setup::new(&proxy, &self.proxy, &self.socket_lb, keeps);
        let mut cluster = self.proxy.cluster(&self.table, proxy)?;
        self.load(&mut cluster)?;
        let config = cluster.config();
        findings.extend(kernel::check_modules(&mut connection, &config)?);

        let dataplane = match Dataplane::options().self_repair(false).open(config.clone()) {
            Ok(dataplane) => Some(ManuallyDrop::new(dataplane)),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::ForeignTable | ErrorKind::NewerLayout
                ) =>
            {
                let remedy = "Choose another name with --table, or replace it with --rebuild";
                findings.push(Finding::warning("leftovers", error.to_string(), remedy));
                None
            }
            Err(error) => return Err(error.into()),
        };
        let compiled = nftsvc::compile(&config, cluster.services())?;
        let installed = dataplane.iter().flat_map(|it| it.routes());
        let routes = (compiled.routes().iter()).chain(installed.filter(|_| self.paths.is_empty()));
        let routes = Vec::from_iter(routes);
        findings.extend(self.socket_lb.direct_findings(&config, &routes));
        let routes = routes.into_iter();
        let mut subject = Subject::new(setup, config, &cluster, routes);
        if self.paths.is_empty() {
            subject.served.is_complete = false;
            node_ports::learn(&mut subject.served, &tables);
        }
        findings.extend(subject.examine(&connection, &tables)?);
        findings.extend(leftovers::unreachable());
        if let Some(dataplane) = &dataplane {
            findings.extend(leftovers::check(
                &subject,
                &mut connection,
                dataplane,
                &tables,
            )?);
        }
        findings.extend(self.socket_lb.findings(&subject.config));
        Ok(findings)
    }

    fn load(&self, cluster: &mut Cluster) -> Result<()> {
        for path in input::expand(&self.paths)? {
            let manifest = read_objects(&input::read(&path, limits::FILE_BYTES)?);
            cluster.load(manifest.with_context(|| input::name(&path))?);
        }
        if !cluster.has_node() {
            // Unless it is told otherwise, the kubelet takes the address of the default route too.
            let addresses = [IpVersion::V4, IpVersion::V6].into_iter();
            let addresses =
                addresses.filter_map(|it| interfaces::source_for(interfaces::outsider(it)));
            let addresses = addresses.map(|ip| json!({"type": "InternalIP", "address": ip}));
            let node = json!({"kind": "Node", "metadata": {"name": cluster.node_name()},
                "status": {"addresses": addresses.collect::<Value>()}});
            cluster.load(read_objects(node.to_string().as_bytes())?);
        }
        Ok(())
    }
}

fn of_configuration(notice: &Notice) -> Option<Finding> {
    let remedy = "Change the configuration if that is not meant";
    let finding = Finding::warning("configuration", notice.to_string(), remedy);
    (!notice.is_mode_difference()).then(|| finding.matters_if(notice.severity() > Severity::Doubt))
}

fn level(finding: &Finding) -> &'static str {
    if finding.is_warning {
        "warning"
    } else {
        "note"
    }
}

fn print_text(out: &mut dyn Write, findings: &[Finding]) -> io::Result<()> {
    for finding in findings {
        let (level, check) = (level(finding), finding.check);
        writeln!(
            out,
            "{level}: {check}: {}\n  {}",
            finding.text, finding.remedy
        )?;
    }
    match findings.iter().filter(|finding| finding.is_warning).count() {
        0 => writeln!(out, "nothing found that would break"),
        warnings => writeln!(out, "{}", count(warnings, "warning")),
    }
}

fn print_json(out: &mut dyn Write, findings: &[Finding]) -> io::Result<()> {
    let describe = |it: &Finding| json!({"level": level(it), "check": it.check, "text": it.text, "remedy": it.remedy});
    let findings: Value = findings.iter().map(describe).collect();
    writeln!(out, "{}", json!({"findings": findings}))
}
