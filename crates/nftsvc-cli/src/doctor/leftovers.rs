//! What kube-proxy and earlier runs have left on the node.

use anyhow::Result;
use nftsvc::nftwire::{Connection, Table};
use nftsvc::{Dataplane, IpVersion, ProblemKind, Statistics};
use nftsvc_kube::Mode;

use super::{Subject, some_of};
use crate::finding::Finding;
use crate::rules::{Foreign, kube_proxy, legacy};

const CHECK: &str = "leftovers";

/// The mode whose rules kube-proxy has here.
pub fn mode(tables: &[Foreign]) -> Option<Mode> {
    let has_chains = tables.iter().any(|it| has_kube_proxys_chains(&it.table));
    (has_ipvs().then_some(Mode::Ipvs)).or(has_chains.then_some(Mode::Iptables))
}

/// Those that the daemon cannot remove, as they are not in nftables.
pub fn unreachable() -> Vec<Finding> {
    let mut findings = Vec::from_iter(has_ipvs().then(|| {
        Finding::warning(
            CHECK,
            "kube-proxy's IPVS mode has left kube-ipvs0 and its virtual servers, which we cannot remove",
            "Once kube-proxy has stopped and its connections have ended, run `kube-proxy --cleanup`, or \
             `ipvsadm --clear; ip link delete kube-ipvs0`",
        )
    }));
    for (version, tool) in [
        (IpVersion::V4, "iptables-legacy"),
        (IpVersion::V6, "ip6tables-legacy"),
    ] {
        let nat = legacy::read(version, "nat");
        if nat
            .as_ref()
            .is_some_and(|it| it.chain("KUBE-SERVICES").is_some())
        {
            let text = format!(
                "kube-proxy has left rules in {tool}, which we cannot remove and which may take packets \
                 before ours"
            );
            let remedy = format!(
                "Once kube-proxy has stopped, run `kube-proxy --cleanup`, or `{tool}-save | grep -Ev \
                 'KUBE-(SERVICES|EXTERNAL-|NODEPORTS|POSTROUTING|FORWARD|PROXY-|SV[CL]-|EXT-|FW-|SEP-|XLB-)' \
                 | {tool}-restore`"
            );
            findings.push(Finding::warning(CHECK, text, remedy));
        } else if legacy::exists(version, "nat") && nat.is_none() {
            let text = format!("{tool} is in use, and its rules cannot be read");
            findings.push(Finding::note(
                CHECK,
                text,
                "Run as root, with CAP_NET_ADMIN, to have them examined",
            ));
        }
    }
    findings
}

/// Those in nftables.
pub fn check(
    subject: &Subject,
    kernel: &mut Connection,
    dataplane: &Dataplane,
    tables: &[Foreign],
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let (name, statistics) = (
        subject.config.get_table_name(),
        Statistics::read(kernel, &subject.config)?,
    );
    let has_ours = !statistics.affinity().is_empty();
    if statistics.has_lapsed() {
        let text = format!(
            "no daemon keeps table {name} up to date, and it serves whatever no other proxy does"
        );
        findings.push(Finding::warning(
            CHECK,
            text,
            "Start the daemon, or run `nftsvc cleanup`",
        ));
    }
    let damage = dataplane
        .problems()
        .filter(|it| it.kind() == ProblemKind::DamagedTable);
    let repair = "`nftsvc run` or `nftsvc apply` repairs it";
    findings.extend(damage.map(|problem| Finding::warning(CHECK, problem.to_string(), repair)));

    let theirs = Vec::from_iter(tables.iter().filter(|it| {
        !it.is_legacy && (it.table.name() == kube_proxy::TABLE || has_kube_proxys_chains(&it.table))
    }));
    if !theirs.is_empty() && !subject.setup.keeps_kube_proxy {
        let text = format!("kube-proxy has rules in {}", some_of(theirs));
        findings.push(match has_ours && !statistics.has_lapsed() {
            true => Finding::warning(
                CHECK,
                format!("{text}, beside our table {name}"),
                "Keep one proxy: stop kube-proxy and restart `nftsvc run`, or else run `nftsvc cleanup`",
            ),
            false => Finding::note(
                CHECK,
                text,
                "`nftsvc run` removes them once its own are in place; stop kube-proxy, or it puts them back",
            ),
        });
    }
    Ok(findings)
}

/// Plugins use `KUBE-MARK-MASQ` too, so that one may stay after a switch-over, and so may empty ones.
fn has_kube_proxys_chains(table: &Table) -> bool {
    let is_entered = |name| {
        table
            .chains()
            .filter(|it| it.base().is_some())
            .any(|it| it.rules().iter().any(|rule| rule.target() == Some(name)))
    };
    table.chains().any(|chain| {
        chain.name() != "KUBE-MARK-MASQ"
            && kube_proxy::owns_chain(table.name(), chain.name())
            && (!chain.rules().is_empty() || is_entered(chain.name()))
    })
}

/// Others use IPVS too, so it is kube-proxy's interface that tells.
fn has_ipvs() -> bool {
    let devices = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
    (devices.lines()).any(|line| line.trim_start().starts_with("kube-ipvs0:"))
}
