//! Which rules are kube-proxy's.

/// That of nftables mode.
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

#[cfg(feature = "daemon")]
pub fn has_chains_in(table: &str) -> bool {
    CHAINS.iter().any(|(name, _)| *name == table)
}

pub fn owns_chain(table: &str, chain: &str) -> bool {
    let names = CHAINS.iter().filter(|(name, _)| *name == table);
    let mut names = names.flat_map(|(_, names)| names.split(' '));
    chain.strip_prefix("KUBE-").is_some_and(|rest| {
        names.any(|name| rest == name || (name.ends_with('-') && rest.starts_with(name)))
    })
}
