//! The configuration as far as this kernel can follow it.

use std::sync::Arc;

use ipnet::IpNet;
use nftwire::IpVersion;

use crate::layout::Written;
use crate::model::{Config, ConfigError, Pods, Problem, ProblemKind};
use crate::networks;

/// Parts of nftables that we can do without, each with the kernel's refusal if it is missing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Missing {
    pub ipv6: Option<String>,
    pub hashing: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Settings {
    /// Without IPv6 if that is missing.
    pub config: Config,
    pub missing: Missing,
    pub node_port_networks: Vec<IpNet>,
    /// Those that depend on no table.
    problems: Vec<Problem>,
}

fn ignored(field: &str, cause: impl Into<String>) -> Problem {
    Problem::new(ProblemKind::IgnoredSetting, None, field, cause)
}

impl Settings {
    pub fn new(mut config: Config, missing: Missing) -> Result<Arc<Self>, ConfigError> {
        config.validate()?;
        let mut problems = Vec::new();
        if let Some(refusal) = &missing.ipv6 {
            config.versions.retain(|&version| version != IpVersion::V6);
            problems.push(ignored(
                "IP versions",
                format!("only IPv4 is served: {refusal}"),
            ));
        }
        let node = Vec::from_iter(config.node.addresses.iter().map(|&ip| IpNet::from(ip)));
        for (setting, networks) in [
            ("node address", &node[..]),
            (
                "pods",
                if let Pods::Networks(pods) = &config.pods {
                    pods
                } else {
                    &[]
                },
            ),
            (
                "node-port addresses",
                config.node_port_addresses.as_deref().unwrap_or_default(),
            ),
            ("Service networks", &config.service_cidrs),
            ("networks left alone", config.left_alone()),
        ] {
            let mapped = networks.iter().find(|network| networks::is_mapped(network));
            let cause = mapped.map(|it| format!("{it} is IPv4-mapped, and matches no packet"));
            problems.extend(cause.map(|cause| ignored(setting, cause)));
        }
        let node_port_networks = config.node_port_networks();
        Ok(Arc::new(Self {
            config,
            missing,
            node_port_networks,
            problems,
        }))
    }

    /// The settings that have no effect on these tables.
    pub fn problems(&self, tables: &[Written]) -> Vec<Problem> {
        let (mut problems, wanted) = (self.problems.clone(), self.config.affinity_capacity);
        let mut capacities = tables.iter().map(Written::affinity_capacity);
        if let Some(fixed) = capacities.find(|&capacity| capacity != 0 && capacity != wanted) {
            let cause = format!("it stays {fixed}, not {wanted}, until the tables are made anew");
            problems.push(ignored("affinity capacity", cause));
        }
        if self.node_port_networks.is_empty() && tables.iter().any(Written::has_node_ports) {
            let cause =
                "nothing serves them: the node has no address, and no node-port address is set";
            problems.push(ignored("node ports", cause));
        }
        problems
    }
}
