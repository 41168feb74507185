//! The `healthCheckNodePort`s: who owns each, what it says, and where it listens.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use nftsvc::nftwire::{self, Connection};
use nftsvc::{Config, Dataplane, IpNet, IpVersion, ProblemKind};
use nftsvc_kube::{Cluster, ProxyConfig};
use tokio::sync::Notify;

use super::health::lock;
use crate::options::kube_proxy_serves_everywhere;

#[derive(Default)]
pub struct Checks {
    /// `nodePortAddresses` as it is written, where loopback counts although it serves no node port.
    named: Vec<IpNet>,
    state: Mutex<State>,
    moved: Notify,
}

#[derive(Default)]
struct State {
    ports: HashMap<Arc<str>, u16>,
    /// The number of ready local endpoints. A port has two owners while it passes from one to another.
    counts: BTreeMap<(u16, IpVersion, Arc<str>), usize>,
    config: Config,
}

impl Checks {
    pub fn new(config: &ProxyConfig) -> Self {
        // Where kube-proxy listens everywhere, clouds probe the load balancer's address.
        let named = match kube_proxy_serves_everywhere(config) {
            true => [IpVersion::V4, IpVersion::V6]
                .map(|it| IpNet::new_assert(it.unspecified(), 0))
                .into(),
            false => config.node_port_addresses.clone().unwrap_or_default(),
        };
        Self {
            named,
            ..Self::default()
        }
    }

    /// Takes in Services that were committed.
    pub fn update(&self, cluster: &Cluster, ids: Vec<Arc<str>>, dataplane: &Dataplane) {
        let invalid = LazyCell::new(|| invalid_services(dataplane));
        let mut state = lock(&self.state);
        let mut moved = false;
        for id in ids {
            let (old, new) = (
                state.ports.get(&id).copied(),
                cluster.health_check_port(&id),
            );
            let is_invalid = old.or(new).is_some() && invalid.contains(&*id);
            // Its routes stay as they were, and so does the answer.
            if is_invalid && old.is_some() {
                continue;
            }
            state.ports.remove(&id);
            for version in [IpVersion::V4, IpVersion::V6] {
                let before = old.and_then(|port| state.counts.remove(&(port, version, id.clone())));
                let after = new.and_then(|_| match is_invalid {
                    true => cluster.kept_health_check_count(&id, version, dataplane.routes()),
                    false => cluster.health_check_count(&id, version),
                });
                moved |= before.and(old) != after.and(new);
                if let Some((port, count)) = new.zip(after) {
                    state.counts.insert((port, version, id.clone()), count);
                }
            }
            state.ports.extend(new.map(|port| (id, port)));
        }
        let config = dataplane.config();
        if (moved || !state.counts.is_empty()) && state.config != *config {
            (state.config, moved) = (config.clone(), true);
        }
        if moved {
            self.moved.notify_one();
        }
    }

    pub async fn moved(&self) {
        self.moved.notified().await;
    }

    /// The Service that is asked about at this address, and its ready endpoints on this node.
    pub fn answer(&self, address: SocketAddr) -> Option<(Arc<str>, usize)> {
        let (port, version) = (address.port(), IpVersion::of(address.ip()));
        let state = lock(&self.state);
        let first_from = |version| {
            let (key, &count) = state.counts.range((port, version, "".into())..).next()?;
            (key.0 == port).then(|| (key.2.clone(), count))
        };
        // A Service of one version may be asked about in the other.
        first_from(version).or_else(|| first_from(IpVersion::V4))
    }

    /// Where to listen: each port on the addresses that serve node ports.
    pub fn addresses(&self) -> Result<BTreeSet<SocketAddr>, nftwire::Error> {
        let (ports, networks): (Vec<_>, _) = {
            let state = lock(&self.state);
            let ports = state
                .counts
                .keys()
                .map(|&(port, version, _)| (port, version));
            let mut networks = [state.config.node_port_networks(), self.named.clone()].concat();
            let versions = state.config.get_ip_versions();
            networks.retain(|network| versions.contains(&IpVersion::of(network.addr())));
            (ports.collect(), networks)
        };
        if ports.is_empty() {
            return Ok(BTreeSet::new());
        }
        let ips = listening_ips(&networks, Connection::open()?.local_addresses()?);
        // There kube-proxy has one socket for both versions.
        let everywhere = ips.iter().filter(|ip| ip.is_unspecified()).count() == 2;
        let pairs = ports
            .iter()
            .flat_map(|port| ips.iter().map(move |&ip| (ip, port)));
        let fitting =
            pairs.filter(|(ip, (_, version))| everywhere || IpVersion::of(*ip) == *version);
        Ok(fitting.map(|(ip, &(port, _))| (ip, port).into()).collect())
    }
}

fn invalid_services(dataplane: &Dataplane) -> HashSet<String> {
    let problems = dataplane.problems();
    let invalid = problems.filter(|problem| problem.kind() == ProblemKind::InvalidService);
    invalid
        .filter_map(|problem| problem.service().map(Into::into))
        .collect()
}

/// One socket does for a version whose every address serves. A single address need not be there yet.
fn listening_ips(networks: &[IpNet], own: Vec<IpAddr>) -> BTreeSet<IpAddr> {
    let loopback = [
        IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8),
        IpAddr::V6(Ipv6Addr::LOCALHOST).into(),
    ];
    let merged = IpNet::aggregate(&[networks, &loopback].concat());
    let whole = merged.iter().filter(|network| network.prefix_len() == 0);
    let mut ips: BTreeSet<_> = whole.map(IpNet::network).collect();
    let single = networks
        .iter()
        .filter(|network| network.prefix_len() == network.max_prefix_len());
    let wildcards = ips.clone();
    let wanted = |ip: &IpAddr| {
        let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let covered = wildcards
            .iter()
            .any(|wildcard| wildcard.is_ipv4() == ip.is_ipv4());
        !link_local && !covered && networks.iter().any(|network| network.contains(ip))
    };
    ips.extend(single.map(IpNet::addr).chain(own).filter(wanted));
    ips
}

#[cfg(test)]
mod tests {
    use nftsvc_kube::read_objects;
    use serde_json::{Value, json};

    use super::*;

    /// What a daemon says on the Service's port as it commits each state of its slice in turn.
    fn answers(name: &str, slices: &[Value]) -> Vec<Option<(Arc<str>, usize)>> {
        answers_with(name, "None", slices)
    }

    fn answers_with(
        name: &str,
        affinity: &str,
        slices: &[Value],
    ) -> Vec<Option<(Arc<str>, usize)>> {
        let mut cluster = Cluster::new("here", ProxyConfig::default(), Config::new());
        let mut dataplane = Dataplane::open(cluster.config()).unwrap();
        let checks = Checks::default();
        let service = json!({"kind": "Service", "metadata": {"name": name}, "spec": {
            "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30100,
            "sessionAffinity": affinity,
            "clusterIP": "10.96.0.10", "ports": [{"port": 80, "nodePort": 30080}]}});
        let answer = |endpoints| {
            let labels = json!({"kubernetes.io/service-name": name});
            let slice = json!({"kind": "EndpointSlice", "metadata": {"name": "a", "labels": labels},
                "addressType": "IPv4", "ports": [{"port": 80}], "endpoints": endpoints});
            let list = json!({"kind": "List", "items": [service, slice]});
            cluster.load(read_objects(list.to_string().as_bytes()).unwrap());
            dataplane.replace_all(cluster.services());
            drop(dataplane.commit().unwrap());
            let changed = cluster.take_changed();
            checks.update(&cluster, changed, &dataplane);
            checks.answer(([10, 0, 0, 1], 30100).into())
        };
        slices.iter().map(answer).collect()
    }

    fn here(count: u8) -> Value {
        let endpoint = |n| json!({"addresses": [format!("10.244.0.{n}")], "nodeName": "here"});
        (1..=count).map(endpoint).collect()
    }

    #[test]
    fn an_invalid_service_is_answered_for_by_the_routes_that_it_keeps() {
        testkit::isolate();
        let counts = |slices: &[Value]| -> Vec<_> {
            let answers = answers(&"long".repeat(100), slices).into_iter();
            answers.map(|answer| Some(answer?.1)).collect()
        };
        let bad = |n: u8| json!(n);
        assert_eq!(counts(&[bad(1)]), [None]);
        assert_eq!(
            counts(&[here(2), bad(1), bad(2), here(3)]),
            [2, 2, 2, 3].map(Some)
        );
        // After a restart.
        assert_eq!(counts(&[bad(1), here(0)]), [3, 0].map(Some));
    }

    #[test]
    fn after_a_restart_the_terminating_pods_of_an_invalid_service_do_not_count() {
        let counts = |slices: &[Value]| -> Vec<_> {
            let answers = answers("web", slices).into_iter();
            answers.map(|answer| answer.unwrap().1).collect()
        };
        let leaving = json!({"addresses": ["10.244.0.1"], "nodeName": "here",
            "conditions": {"ready": false, "serving": true, "terminating": true}});
        let elsewhere = json!({"addresses": ["10.244.9.1"], "nodeName": "there"});

        testkit::isolate();
        assert_eq!(counts(&[json!([leaving, elsewhere])]), [0]);
        assert_eq!(counts(&[json!("unreadable")]), [0]);

        // Now the Service is at fault. A ready pod that the kept routes lack does not count either.
        for (before, after, count) in [
            (json!([leaving]), json!([leaving]), 0),
            (here(1), json!([leaving]), 0),
            (here(2), here(3), 2),
        ] {
            testkit::isolate();
            counts(&[before]);
            let answers = answers_with("web", "Sometimes", &[after]);
            assert_eq!(answers[0].as_ref().unwrap().1, count);
        }
    }

    #[test]
    fn any_name_stays_text_in_the_reply() {
        testkit::isolate();
        let name = format!("a\"\\\r\n\r\n{{}}/{}", "é".repeat(500));
        let (id, count) = answers(&name, &[here(1)]).remove(0).unwrap();
        let reply = crate::run::routes::check(&id, count, true);
        assert_eq!(
            serde_json::from_str::<Value>(reply.body()).unwrap(),
            json!({"service": {"namespace": "default", "name": name},
                "localEndpoints": 1, "serviceProxyHealthy": true})
        );
    }

    #[test]
    fn listeners_follow_the_node_port_networks() {
        let ips = |networks: &str| {
            let networks = networks.split(' ').map(|network| network.parse().unwrap());
            let networks = Config::new()
                .node_port_addresses(networks)
                .node_port_networks();
            let own = ["127.0.0.1", "10.0.0.1", "10.1.0.1", "fd00::1", "fe80::1"];
            format!(
                "{:?}",
                listening_ips(&networks, own.map(|ip| ip.parse().unwrap()).into())
            )
        };
        assert_eq!(ips("0.0.0.0/0 ::/0"), "{0.0.0.0, ::}");
        assert_eq!(ips("10.0.0.0/16 ::/0"), "{10.0.0.1, ::}");
        assert_eq!(
            ips("10.9.9.9/32 127.0.0.0/8 f000::/4"),
            "{10.9.9.9, fd00::1}"
        );
    }
}
