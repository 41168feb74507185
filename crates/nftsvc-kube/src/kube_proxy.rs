//! Which rules are kube-proxy's, and their removal by a proxy that replaces it.

use std::collections::HashSet;

use nftsvc::Config;
use nftsvc::nftwire::{self, Chain, Connection, Policy, Table, Transaction};

/// The name of its tables in nftables mode.
pub const TABLE: &str = "kube-proxy";

/// The chains of iptables mode by table, after `KUBE-`. A name that ends in `-` is a prefix.
/// `KUBE-FIREWALL` is the kubelet's too.
const CHAINS: [(&str, &str); 3] = [
    (
        "nat",
        "SERVICES NODEPORTS POSTROUTING MARK-MASQ PROXY-CANARY SVC- SVL- EXT- FW- SEP- XLB-",
    ),
    (
        "filter",
        "SERVICES EXTERNAL-SERVICES FORWARD NODEPORTS PROXY-FIREWALL PROXY-CANARY",
    ),
    ("mangle", "PROXY-CANARY"),
];

/// Whether this chain of one of iptables' tables is kube-proxy's.
pub fn owns_chain(table: &str, chain: &str) -> bool {
    let names = CHAINS.iter().filter(|(name, _)| *name == table);
    let mut names = names.flat_map(|(_, names)| names.split(' '));
    chain.strip_prefix("KUBE-").is_some_and(|rest| {
        names.any(|name| rest == name || (name.ends_with('-') && rest.starts_with(name)))
    })
}

/// Removes kube-proxy's tables, and its chains in iptables-nft, in one transaction and in the IP
/// versions of `config`. It says in words what went. Our own table stays, whatever its name.
///
/// Call it once, after your first commit, and never on a timer: that would undo a rollback. Netlink
/// does not reach the rules of iptables-legacy and IPVS. Chains that others jump to stay, and so do
/// those that let Services through a policy of drop.
///
/// # Errors
///
/// If the kernel refuses. Nothing is removed then.
pub fn remove_rules(
    connection: &mut Connection,
    config: &Config,
) -> Result<Vec<String>, nftwire::Error> {
    let (mut transaction, mut removed) = (Transaction::new(), Vec::new());
    for table in connection.tables()? {
        let (family, name) = (table.family(), table.name());
        if !config
            .get_ip_versions()
            .iter()
            .any(|version| version.family() == family)
        {
            continue;
        }
        if name == TABLE && name != config.get_table_name() {
            transaction.destroy_table(family, name);
            removed.push(format!("table {family} {name}"));
        } else if CHAINS.iter().any(|it| it.0 == name)
            && let Some(table) = connection.outline(family, name)?
            && let count @ 1.. = remove_chains(&mut transaction, &table)
        {
            removed.push(format!("{count} chains of {family} {name}"));
        }
    }
    connection.commit(&transaction)?;
    Ok(removed)
}

/// Says how many chains go. One that another program's chain jumps to has to stay, but is emptied.
fn remove_chains(transaction: &mut Transaction, table: &Table) -> usize {
    // Past a policy of drop, these let Service traffic and health checks through. Without them the
    // switch-over itself would be an outage.
    let drops = |name| {
        table
            .chain(name)
            .and_then(Chain::base)
            .is_some_and(|it| it.policy == Policy::Drop)
    };
    let openers = [("KUBE-FORWARD", "FORWARD"), ("KUBE-NODEPORTS", "INPUT")];
    let is_needed = |chain: &str| openers.iter().any(|it| it.0 == chain && drops(it.1));
    let is_kube_proxys = |chain: &str| owns_chain(table.name(), chain) && !is_needed(chain);
    let (theirs, others): (Vec<_>, Vec<_>) = table
        .chains()
        .partition(|chain| is_kube_proxys(chain.name()));
    let mut in_use = HashSet::new();
    for chain in others {
        for rule in chain.rules() {
            match (
                rule.target().filter(|target| is_kube_proxys(target)),
                rule.handle(),
            ) {
                // Plugins use this one to ask for masquerading, and we honour its mark.
                (Some(target @ "KUBE-MARK-MASQ"), _) => _ = in_use.insert(target),
                (Some(_), Some(handle)) if chain.base().is_some() => {
                    transaction.delete_rule(table, chain.name(), handle)
                }
                (Some(target), _) => _ = in_use.insert(target),
                (None, _) => {}
            }
        }
    }
    let names = theirs.iter().map(|chain| chain.name());
    let works_on = |name: &str| name == "KUBE-MARK-MASQ" && in_use.contains(name);
    names
        .clone()
        .filter(|name| !works_on(name))
        .for_each(|name| transaction.flush_chain(table, name));
    let unused = names.filter(|name| !in_use.contains(name));
    unused
        .map(|name| transaction.delete_chain(table, name))
        .count()
}
