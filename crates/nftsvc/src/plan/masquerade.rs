//! Who is masqueraded. The mark, the second lookup and socket balancing only carry this out.

use std::net::IpAddr;

use ipnet::IpNet;
use nftwire::IpVersion;

use crate::model::{Config, Frontend, FrontendKind, Pods, SourceTranslation};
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

/// A route's own say in that, which overrules its [`Masquerading`]. Other clients keep their address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct OwnSource {
    pub masquerades_pods: bool,
    /// Sorted, without overlaps. A network of length 0 is everybody.
    pub masqueraded: Box<[IpNet]>,
    /// What these get in place of the node's address.
    pub address: Option<IpAddr>,
}

impl OwnSource {
    pub(super) fn of(frontend: &Frontend, version: IpVersion) -> Option<Self> {
        let everybody = || [IpNet::new_assert(version.unspecified(), 0)].into();
        let mut own = Self::default();
        match &frontend.source_translation {
            SourceTranslation::Automatic if frontend.kind != FrontendKind::HostPort => return None,
            SourceTranslation::Automatic => own.masquerades_pods = true,
            SourceTranslation::Keep => {}
            SourceTranslation::Masquerade => own.masqueraded = everybody(),
            SourceTranslation::MasqueradeFrom(networks) => {
                own.masqueraded = networks::of_version(networks, version).into();
            }
            &SourceTranslation::Address(address) => {
                own.masqueraded = everybody();
                own.address = (IpVersion::of(address) == version).then_some(address);
            }
        }
        Some(own)
    }

    /// In the embedder's words.
    pub(super) fn told(&self) -> SourceTranslation {
        match (self.address, &*self.masqueraded) {
            (Some(address), _) => SourceTranslation::Address(address),
            _ if self.masquerades_pods => SourceTranslation::Automatic,
            (_, []) => SourceTranslation::Keep,
            (_, [all]) if all.prefix_len() == 0 => SourceTranslation::Masquerade,
            (_, networks) => SourceTranslation::MasqueradeFrom(networks.into()),
        }
    }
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
