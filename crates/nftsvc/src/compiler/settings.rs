//! The configuration as far as this kernel can follow it.

use std::sync::Arc;

use ipnet::IpNet;
use nftwire::IpVersion;

use crate::layout::Written;
use crate::model::{Config, ConfigError, Problem, ProblemKind};
use crate::networks;
use crate::plan::{Inputs, Routes};

/// Parts of nftables that we can do without.
#[derive(Clone, Debug, Default)]
pub(crate) struct Missing {
    /// The kernel's refusal to make an IPv6 table.
    pub ipv6: Option<String>,
    pub hashing: bool,
}

#[derive(Debug)]
pub(crate) struct Settings {
    /// Without IPv6 if that is missing.
    pub config: Config,
    pub missing: Missing,
    serves_node_ports: bool,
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
            let cause = format!("only IPv4 is served: {refusal}");
            problems.push(ignored("IP versions", cause));
        }
        let node = Vec::from_iter(config.node.addresses.iter().map(|&ip| IpNet::from(ip)));
        let node_ports = config.node_port_addresses.as_deref().unwrap_or_default();
        for (setting, networks) in [
            ("node address", &node[..]),
            ("pods", config.pods.networks()),
            ("node-port addresses", node_ports),
            ("Service networks", &config.service_cidrs),
            ("networks left alone", config.left_alone()),
        ] {
            let mapped = networks.iter().find(|network| networks::is_mapped(network));
            let cause = mapped.map(|it| format!("{it} is IPv4-mapped, and matches no packet"));
            problems.extend(cause.map(|cause| ignored(setting, cause)));
        }
        Ok(Arc::new(Self {
            serves_node_ports: !config.node_port_networks().is_empty(),
            config,
            missing,
            problems,
        }))
    }

    pub fn inputs<'a>(&'a self, current: &'a Routes, lost: &'a Routes) -> Inputs<'a> {
        Inputs {
            config: &self.config,
            can_hash: !self.missing.hashing,
            current,
            lost,
        }
    }

    /// The settings that have no effect on these tables.
    pub fn problems(&self, tables: &[Written]) -> Vec<Problem> {
        let (mut problems, wanted) = (self.problems.clone(), self.config.affinity_capacity);
        let mut capacities = tables.iter().map(Written::affinity_capacity);
        if let Some(fixed) = capacities.find(|&capacity| capacity != 0 && capacity != wanted) {
            let cause = format!("it stays {fixed}, not {wanted}, until the tables are made anew");
            problems.push(ignored("affinity capacity", cause));
        }
        if !self.serves_node_ports && tables.iter().any(Written::has_node_ports) {
            let cause =
                "nothing serves them: the node has no address, and no node-port address is set";
            problems.push(ignored("node ports", cause));
        }
        problems
    }
}
