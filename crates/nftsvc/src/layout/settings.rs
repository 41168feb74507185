//! Finds in our tables the settings that they were written with.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use nftwire::{Connection, Hook, IpVersion, Rule, SetId, Statement, Table};

use super::names::NAMES;
use super::read::Found;
use crate::error::{Cause, Error};
use crate::model::text::network;
use crate::model::{Config, Masquerade, Pods};

/// Stands in for the timeout of a lease that has lapsed.
const LAPSED_LEASE: Duration = Duration::from_secs(55);

impl Config {
    /// Settings that give the rules that the kernel has. `config` says which tables are meant, and
    /// is the answer if there is none.
    ///
    /// The tables do not know the [node](Self::node): its addresses come back as
    /// [`node_port_addresses`](Self::node_port_addresses). It blocks, and needs `CAP_NET_ADMIN`.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::open`](crate::Dataplane::open).
    pub fn read(connection: &mut Connection, config: &Self) -> Result<Self, Error> {
        config.validate()?;
        let mut found = Self::new().table_name(&config.table_name).ip_versions([]);
        for &version in &config.versions {
            let outline = connection.outline(version.family(), &config.table_name)?;
            let mut table = match Found::recognise(connection, outline)? {
                Found::Ours(table, _) => table,
                Found::Nothing => continue,
                Found::Other(other) => return Err(Cause::Table(other).into()),
            };
            let sets = [
                NAMES.service_cidrs.name(),
                NAMES.node_port_ips.name(),
                NAMES.lease.name(),
            ];
            for name in sets {
                if table.sets().any(|it| it.name() == name) {
                    connection.load_elements(&mut table, name)?;
                }
            }
            found.learn(&table, version);
        }
        let left_alone = std::mem::take(&mut found.left_alone);
        let is_found = !found.versions.is_empty();
        Ok(if is_found {
            found.leave_alone(left_alone)
        } else {
            config.clone()
        })
    }

    fn learn(&mut self, table: &Table, version: IpVersion) {
        let rules = |chain| table.chain(chain).map_or(&[][..], |it| it.rules());
        let priority = |chain: &str| Some(i32::from(table.chain(chain)?.base()?.priority));
        self.versions.push(version);
        self.dnat_priority =
            priority(&format!("nat-{}", Hook::Prerouting)).unwrap_or(self.dnat_priority);
        self.filter_priority = priority("filter-forward").unwrap_or(self.filter_priority);
        self.snat_priority = priority("nat-postrouting").unwrap_or(self.snat_priority);
        self.loopback_host_ports |= table.chain("loopback-guard").is_some();
        self.count_connections = table.sets().any(|it| it.name() == "frontend-counts");
        let capacity = table.get(&NAMES.affinity).and_then(|it| it.get_size());
        self.affinity_capacity = capacity.unwrap_or(self.affinity_capacity);
        self.lease = table.get(&NAMES.lease).map(|set| {
            let timeout = set.elements().find_map(|it| it.get_timeout());
            timeout.unwrap_or(LAPSED_LEASE)
        });
        self.service_cidrs
            .extend(networks(table, &NAMES.service_cidrs));
        (self.node_port_addresses.get_or_insert_default())
            .extend(networks(table, &NAMES.node_port_ips));

        let is_marked = |&bit: &u8| {
            let test = Statement::Match(nftwire::meta::MARK.and(1 << bit).ne(0));
            (rules("nat-postrouting").iter()).any(|rule| rule.statements().contains(&test))
        };
        self.masquerade = (0..32)
            .find(is_marked)
            .map_or(Masquerade::Sets, Masquerade::Mark);
        for pods in rules("serve-local").iter().filter_map(pods) {
            match (&mut self.pods, pods) {
                (Pods::Networks(known), Pods::Networks(more)) => known.extend(more),
                (known, pods) => *known = pods,
            }
        }
        // At a cluster IP the last rule is for everybody, and those for pods come just before it.
        let chain = [rules("serve"), rules("masquerade-frontend")];
        if let [.., before, last] = chain[usize::from(self.masquerade == Masquerade::Sets)] {
            let masquerades = ["mark set", "masqueraded"]
                .iter()
                .any(|it| last.to_string().contains(it));
            let spares_pods = pods(before).is_some() || before.to_string().contains("oifname");
            self.masquerade_all |= masquerades && !spares_pods;
        }

        // Host ports on all addresses spare the networks that are left alone, and then loopback.
        let spared = |rule: &Rule| {
            let spared =
                conditions(rule).filter_map(|it| network(it.split_once("daddr != ")?.1).ok());
            let spared = Vec::from_iter(spared);
            (rule.to_string().contains("fib daddr") && !spared.is_empty()).then_some(spared)
        };
        let mut spared = rules("services")
            .iter()
            .find_map(spared)
            .unwrap_or_default();
        if version == IpVersion::V6 || !self.loopback_host_ports {
            spared.pop();
        }
        self.left_alone.extend(spared);
    }
}

/// In the syntax of `nft`, which spells addresses, networks and names alike in every layout.
fn conditions(rule: &Rule) -> impl Iterator<Item = String> {
    rule.statements()
        .iter()
        .filter_map(|statement| match statement {
            Statement::Match(condition) => Some(condition.to_string()),
            _ => None,
        })
}

fn pods(rule: &Rule) -> Option<Pods> {
    conditions(rule).find_map(|text| match Vec::from_iter(text.split([' ', '"']))[..] {
        [_, "saddr", source] => Some(Pods::Networks(vec![network(source).ok()?])),
        ["iifname", "", name, ""] => Some(match name.strip_suffix('*') {
            Some(prefix) => Pods::InterfacePrefix(prefix.into()),
            None => Pods::Interface(name.into()),
        }),
        _ => None,
    })
}

fn networks(table: &Table, set: &SetId<IpAddr>) -> impl Iterator<Item = IpNet> {
    let entries = table.get(set).into_iter().flat_map(|set| set.iter());
    let subnets = entries.filter_map(|entry| match entry.range().into_inner() {
        (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4Subnets::new(first, last, 0).into()),
        (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6Subnets::new(first, last, 0).into()),
        _ => None::<IpSubnets>,
    });
    subnets.flatten()
}
