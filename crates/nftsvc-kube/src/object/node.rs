use std::net::IpAddr;

use ipnet::IpNet;

use super::check::Notices;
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
    /// Being deleted, or marked for that by the cluster autoscaler.
    pub leaving: bool,
}

impl NodeSpec {
    /// `None` after any error: a partly read Node could close node ports or change who is masqueraded.
    pub(super) fn new(
        raw: &Raw<'_>,
        fault: Option<Box<Fault>>,
        notices: &mut Notices,
    ) -> Option<Box<Self>> {
        fault.inspect(|fault| notices.error(fault));
        let mut addresses = Vec::new();
        for wanted in ["InternalIP", "ExternalIP"] {
            let all = raw.status.addresses.iter().enumerate();
            for (index, entry) in all.filter(|(_, entry)| entry.address_type == wanted) {
                match parse_ip(&entry.address) {
                    Ok(ip) => addresses.push(ip),
                    // The API server accepts any text here, and kube-proxy passes over it.
                    Err(cause) => notices.add(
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
            pod_cidrs: notices.each("spec.podCIDRs", pod_cidrs, parse_network),
            leaving: !raw.metadata.deletion_timestamp.is_empty()
                || spec.taints.iter().any(|taint| doomed(&taint.key)),
        };
        let sound = |notice: &Notice| notice.severity() < Severity::Error;
        notices.0.iter().all(sound).then(|| Box::new(node))
    }
}
