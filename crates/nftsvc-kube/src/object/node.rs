use std::net::IpAddr;

use ipnet::IpNet;

use super::check::Notes;
use super::decode::Fault;
use super::raw::Raw;
use crate::address::{first_of_each_version, parse_ip, parse_network};
use crate::notice::{Notice, Severity};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeSpec {
    pub zone: Option<String>,
    /// The primary address, then the first of the other version.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    /// Being deleted, or about to be.
    pub leaving: bool,
}

impl NodeSpec {
    /// Half a Node would close node ports or change who is masqueraded, so any fault gives `None`.
    pub(super) fn new(
        raw: &Raw<'_>,
        fault: Option<Box<Fault>>,
        notes: &mut Notes,
    ) -> Option<Box<Self>> {
        fault.inspect(|fault| notes.error(fault));
        let mut addresses = Vec::new();
        for wanted in ["InternalIP", "ExternalIP"] {
            let all = raw.status.addresses.iter().enumerate();
            for (index, entry) in all.filter(|(_, entry)| entry.address_type == wanted) {
                match parse_ip(&entry.address) {
                    Ok(ip) => addresses.push(ip),
                    // The API server accepts any text here, and kube-proxy passes over it.
                    Err(cause) => notes.add(
                        Severity::Warning,
                        format_args!("status.addresses[{index}]: {cause}"),
                    ),
                }
            }
        }
        let spec = &raw.spec;
        let pod_cidrs = match (&spec.pod_cidrs[..], &spec.pod_cidr) {
            ([], only) if !only.is_empty() => std::slice::from_ref(only),
            (all, _) => all,
        };
        let zone = &raw.metadata.labels.zone;
        let doomed = |key: &str| key == "ToBeDeletedByClusterAutoscaler";
        let node = Self {
            zone: (!zone.is_empty()).then(|| zone.to_string()),
            addresses: first_of_each_version(addresses),
            pod_cidrs: notes.each("spec.podCIDRs", pod_cidrs, parse_network),
            leaving: !raw.metadata.deletion_timestamp.is_empty()
                || spec.taints.iter().any(|taint| doomed(&taint.key)),
        };
        let sound = |notice: &Notice| notice.severity() < Severity::Error;
        notes.0.iter().all(sound).then(|| Box::new(node))
    }
}
