//! Who is masqueraded. The mark, the second lookup and socket balancing only carry this out.

use ipnet::IpNet;
use nftwire::IpVersion;

use crate::model::{Config, FrontendKind, Pods};
use crate::networks;

/// Which clients of a route are masqueraded. An endpoint that is sent to itself always is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Masquerading {
    /// At a cluster IP. A reply to a pod passes its node anyway.
    AllButPods,
    /// At other frontends. The reply of another node's endpoint must come back through this one.
    All,
    /// There, under a Local policy. Outside clients stay on this node, and pods are routed to it.
    OnlyNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    Pod,
    Node,
    Other,
}

impl Masquerading {
    pub fn of(kind: FrontendKind, has_outside_pool: bool) -> Self {
        match kind {
            _ if has_outside_pool => Self::OnlyNode,
            FrontendKind::ClusterIp => Self::AllButPods,
            _ => Self::All,
        }
    }

    /// Kinds of client, each with whether it is masqueraded. The first that fits a packet counts.
    pub fn cases(self, config: &Config, version: IpVersion) -> &'static [(Client, bool)] {
        let knows_pods = matches!(config.pods, Pods::Interface(_) | Pods::InterfacePrefix(_))
            || !networks::of_version(config.pods.networks(), version).is_empty();
        use Client::{Node, Other, Pod};
        match self {
            Self::OnlyNode => &[(Pod, false), (Node, true), (Other, false)],
            Self::All => &[(Other, true)],
            Self::AllButPods if config.masquerade_all => &[(Other, true)],
            Self::AllButPods if knows_pods => &[(Pod, false), (Other, true)],
            Self::AllButPods => &[(Other, false)],
        }
    }
}

impl Config {
    /// The clients that their address alone shows to need no masquerade at a cluster IP. Pods that
    /// are known by their [interface](Pods::Interface) are not among them.
    pub fn unmasqueraded_networks(&self) -> Vec<IpNet> {
        let of_version = |version| match Masquerading::AllButPods.cases(self, version) {
            [(Client::Other, false)] => vec![IpNet::new_assert(version.unspecified(), 0)],
            [(Client::Pod, false), ..] => networks::of_version(self.pods.networks(), version),
            _ => Vec::new(),
        };
        [IpVersion::V4, IpVersion::V6].map(of_version).concat()
    }
}
