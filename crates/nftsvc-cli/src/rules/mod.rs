//! Other programs' rules: those in nftables, whether `nft` or iptables wrote them, and those of
//! iptables-legacy. All become nftwire's tables, which its interpreter can follow.

mod compat;
pub mod legacy;
mod xtables;

use std::fmt;

use anyhow::Result;
use nftsvc::nftwire::{Chain, ChainType, Connection, Family, Hook, Table};
use nftsvc::{Config, IpVersion};
pub use nftsvc_kube::kube_proxy;

pub struct Foreign {
    pub table: Table,
    pub is_legacy: bool,
}

/// Every table that sees IP packets, but for those of nftsvc. Only firewalls' sets have their elements.
pub fn read(kernel: &mut Connection, config: &Config) -> Result<Vec<Foreign>> {
    let empty = nftsvc::compile(&Config::new(), Vec::<nftsvc::Service>::new())?;
    let our_comment = empty.tables().iter().find_map(Table::get_comment);
    let mut found = Vec::new();
    for id in kernel.tables()? {
        let (family, name) = (id.family(), id.name());
        if ![Family::Ip, Family::Ip6, Family::Inet].contains(&family) {
            continue;
        }
        let is_theirs = |table: &Table| !table.is_dormant() && table.get_comment() != our_comment;
        let Some(mut table) = kernel.outline(family, name)?.filter(is_theirs) else {
            continue;
        };
        if name != kube_proxy::TABLE && table.sets().len() > 0 && table.chains().any(is_firewall) {
            table = kernel.table(family, name)?.unwrap_or(table);
        }
        compat::translate(&mut table);
        let is_legacy = false;
        found.push(Foreign { table, is_legacy });
    }
    for &version in config.get_ip_versions() {
        let tables = ["filter", "nat"].map(|name| legacy::read(version, name));
        found.extend(tables.into_iter().flatten().map(|table| Foreign {
            table,
            is_legacy: true,
        }));
    }
    Ok(found)
}

fn is_firewall(chain: &Chain) -> bool {
    chain.base().is_some_and(|base| {
        base.kind == ChainType::Filter && matches!(base.hook, Hook::Input | Hook::Forward)
    })
}

impl Foreign {
    pub fn sees(&self, version: IpVersion) -> bool {
        [Family::Inet, version.family()].contains(&self.table.family())
    }

    /// The command that manages the table, if it is one of iptables'.
    pub fn iptables(&self) -> Option<String> {
        let is_iptables = self.table.chains().any(|chain| {
            ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"].contains(&chain.name())
        }) && ["filter", "nat", "mangle", "security"]
            .contains(&self.table.name());
        let backend = if self.is_legacy { "legacy" } else { "nft" };
        match self.table.family() {
            Family::Ip if is_iptables => Some(format!("iptables-{backend}")),
            Family::Ip6 if is_iptables => Some(format!("ip6tables-{backend}")),
            _ => None,
        }
    }
}

impl fmt::Display for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (family, name) = (self.table.family(), self.table.name());
        match self.iptables() {
            Some(command) => write!(f, "table {name} of {command}"),
            None => write!(f, "table {family} {name}"),
        }
    }
}
