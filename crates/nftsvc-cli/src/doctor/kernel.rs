//! What the kernel lacks. Dry runs ask the kernel itself, so it makes no difference whether a module is
//! built in, or whether this process can see `/lib/modules`.

use std::fs;
use std::net::SocketAddr;

use anyhow::Result;
use nftsvc::Config;
use nftsvc::nftwire::conntrack::Filter;
use nftsvc::nftwire::prelude::*;
use nftsvc::nftwire::{Error, ErrorKind};
use nftsvc_kube::Mode;

use super::Setup;
use super::interfaces::outsider;
use crate::finding::Finding;

fn missing(module: &str, purpose: &str, error: &Error) -> Finding {
    Finding::warning(
        "modules",
        format!("the kernel lacks {module}, which is needed for {purpose} ({error})"),
        format!(
            "Run `modprobe {module}` on the host, and if it has none, install a kernel that does"
        ),
    )
}

/// The finding is that there is no nftables at all.
pub fn connect() -> Result<Result<Connection, Finding>> {
    match Connection::open().and_then(|mut kernel| kernel.generation().map(|_| kernel)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Ok(Err(missing("nf_tables", "everything", &error)))
        }
        result => Ok(Ok(result?)),
    }
}

pub fn check_modules(kernel: &mut Connection, config: &Config) -> Result<Vec<Finding>> {
    let mut findings = Vec::<Finding>::new();
    let mut named = Vec::new();
    for &version in config.get_ip_versions() {
        let (suffix, mut table) = match version {
            IpVersion::V4 => ("ipv4", Table::new(Family::Ip, "nftsvc-doctor")),
            IpVersion::V6 => ("ipv6", Table::new(Family::Ip6, "nftsvc-doctor")),
        };
        // No hook leads to a plain chain, so even the dry run's moment of life touches no packet.
        let plain = |rule| {
            let mut chain = Chain::new("probe");
            chain.push(rule);
            chain
        };
        let (when, endpoint) = (
            |it| plain(Rule::new().when(it)),
            SocketAddr::new(outsider(version), 80),
        );
        let probes = [
            ("nf_tables".into(), "everything", Chain::new("probe")),
            (
                "nft_chain_nat".into(),
                "translation",
                Chain::nat("probe", Hook::Output, Priority::DSTNAT),
            ),
            (
                "nft_ct".into(),
                "telling new connections",
                when(ct::STATE.any_of(CtState::NEW)),
            ),
            (
                "nft_nat".into(),
                "translation",
                plain(Rule::new().dnat(endpoint)),
            ),
            (
                "nft_masq".into(),
                "masquerading",
                plain(Rule::new().masquerade()),
            ),
            (
                "nft_numgen".into(),
                "choosing an endpoint",
                when(numgen::random(2).eq(0)),
            ),
            (
                format!("nft_fib_{suffix}"),
                "node ports",
                when(fib::DADDR_TYPE.eq(AddrType::LOCAL)),
            ),
            (
                format!("nft_reject_{suffix}"),
                "Services without endpoints",
                plain(Rule::new().reject()),
            ),
            (
                "nft_hash".into(),
                "Services that ask for a hash",
                when(hash::jhash(th::SPORT, 2, 1).eq(0)),
            ),
        ];
        let has_version =
            version == IpVersion::V4 || config.get_node().addresses().iter().any(|ip| ip.is_ipv6());
        for (module, purpose, chain) in probes {
            table.remove_chain("probe");
            table.add_chain(chain);
            let mut transaction = Transaction::new();
            transaction.add_table(&table);
            let error = match kernel.check(&transaction) {
                Err(error) if error.kind() == ErrorKind::Unsupported => error,
                result => {
                    result?;
                    continue;
                }
            };
            let is_all = module == "nf_tables";
            if !named.contains(&module) {
                let purpose = match version {
                    IpVersion::V4 => purpose.into(),
                    IpVersion::V6 => format!("{purpose} in IPv6"),
                };
                findings.push(
                    missing(&module, &purpose, &error)
                        .matters_if(has_version && module != "nft_hash"),
                );
                named.push(module);
            }
            if is_all {
                break;
            }
        }
    }
    let any = Filter::new(IpVersion::V4);
    if let Err(error) = kernel.conntrack().and_then(|it| it.flows(&any)) {
        findings.push(missing(
            "nf_conntrack_netlink",
            "deleting stale flows",
            &error,
        ));
    }
    Ok(findings)
}

/// Before Linux 6.1 conntrack finds some late segments invalid. They go untranslated, and their
/// receiver resets the connection. iptables mode drops them.
pub fn check_invalid_packets(setup: &Setup) -> Option<Finding> {
    let read = |name| fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    let is_liberal =
        setup.tcp_be_liberal || read("net/netfilter/nf_conntrack_tcp_be_liberal").trim() == "1";
    let applies =
        setup.mode == Mode::Iptables && !is_liberal && is_before_6_1(&read("kernel/osrelease"));
    let text = "unlike in iptables mode, packets that conntrack finds invalid are not dropped, and before \
                Linux 6.1 they can reset long connections";
    applies.then(|| Finding::warning("conntrack", text, "Set conntrack.tcpBeLiberal"))
}

fn is_before_6_1(release: &str) -> bool {
    let mut numbers = release
        .split(['.', '-'])
        .map(|it| it.trim().parse::<u32>().ok());
    (numbers.next().flatten().zip(numbers.next().flatten())).is_some_and(|version| version < (6, 1))
}

#[cfg(test)]
mod tests {
    #[test]
    fn releases_compare_by_number() {
        let old = ["5.15.0-91-generic\n", "4.18.0-553.el8", "6.0-rc1"];
        assert!(old.into_iter().all(super::is_before_6_1));
        assert!(
            !["6.1.0-18-amd64", "6.10.2", "10.0", ""]
                .into_iter()
                .any(super::is_before_6_1)
        );
    }
}
