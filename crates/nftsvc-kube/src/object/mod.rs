//! Kubernetes objects, cut down to what a proxy needs.

mod annotations;
mod check;
pub(crate) mod decode;
mod node;
pub(crate) mod raw;
mod service;
mod slice;

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::parse_network;
use crate::notice::Notice;
pub(crate) use annotations::Weights;
use check::Notices;
use decode::Fault;
pub(crate) use node::NodeSpec;
pub(crate) use raw::Audience;
use raw::Raw;
pub(crate) use service::{ServicePort, ServiceSpec};
pub(crate) use slice::{Place, Slice, SliceEndpoint};

/// The kinds of object that a proxy reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A `v1` Node.
    Node,
    /// A `networking.k8s.io` ServiceCIDR.
    ServiceCidr,
    /// A `v1` Service.
    Service,
    /// A `discovery.k8s.io` EndpointSlice.
    EndpointSlice,
}

impl Kind {
    pub(crate) const ALL: [Self; 4] = [
        Self::Service,
        Self::EndpointSlice,
        Self::Node,
        Self::ServiceCidr,
    ];

    fn name_and_group(self) -> (&'static str, &'static str) {
        match self {
            Self::Node => ("Node", ""),
            Self::ServiceCidr => ("ServiceCIDR", "networking.k8s.io"),
            Self::Service => ("Service", ""),
            Self::EndpointSlice => ("EndpointSlice", "discovery.k8s.io"),
        }
    }

    /// Other API groups have kinds of the same names, such as Knative's Service.
    pub(crate) fn find(api_version: &str, name: &str) -> Option<Self> {
        let given = api_version.split_once('/').map(|(group, _)| group);
        Self::ALL.into_iter().find(|kind| {
            let (own, group) = kind.name_and_group();
            name == own && given.is_none_or(|given| given == group)
        })
    }

    /// For an object of an unknown kind, the kind that its author evidently meant.
    pub(crate) fn misspelt(raw: &Raw<'_>) -> Option<Self> {
        let (name, spec) = (&*raw.kind, &raw.spec);
        let has_cluster_ip = !spec.cluster_ip.is_empty() || !spec.cluster_ips.is_empty();
        // In the core API group, only a Service has a cluster IP.
        if has_cluster_ip && !raw.api_version.contains('/') {
            return Some(Self::Service);
        }
        Self::ALL.into_iter().find(|kind| {
            let (own, _) = kind.name_and_group();
            name != own && name.trim().eq_ignore_ascii_case(own)
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name_and_group().0)
    }
}

/// Decodes one [`Object`] of a kind. Only bad syntax fails that: an object with a bad value is
/// decoded as far as it goes, and reported when it is used.
#[cfg(feature = "watch")]
#[derive(Clone, Copy)]
pub(crate) struct OfKind(pub Kind);

#[cfg(feature = "watch")]
impl<'de> serde::de::DeserializeSeed<'de> for OfKind {
    type Value = Object;

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<Object, D::Error> {
        let (mut raw, mut faults) = (Raw::default(), decode::Faults::default());
        decode::InPlace(&mut raw, &mut faults).deserialize(deserializer)?;
        Ok(Object::new(self.0, &raw, faults.first))
    }
}

/// A Node, ServiceCIDR, Service or EndpointSlice, ready for a [`Cluster`](crate::Cluster).
///
/// [`read_objects`](crate::read_objects) makes them, also from the JSON of one that you watch yourself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub(crate) id: Arc<str>,
    pub(crate) body: Body,
    pub(crate) notices: Vec<Notice>,
    name_start: usize,
    resource_version: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    /// `None` if it is invalid.
    Node(Option<Box<NodeSpec>>),
    ServiceCidr(Vec<IpNet>),
    Service(Box<ServiceSpec>),
    Slice(Box<Slice>),
}

impl Object {
    pub(crate) fn new(kind: Kind, raw: &Raw<'_>, fault: Option<Box<Fault>>) -> Self {
        let metadata = &raw.metadata;
        let id = match kind {
            Kind::Node | Kind::ServiceCidr => metadata.name.as_ref().into(),
            Kind::Service | Kind::EndpointSlice => metadata.id_of(&metadata.name),
        };
        let mut notices = Notices::default();
        let body = match kind {
            Kind::Node => Body::Node(NodeSpec::new(raw, fault, &mut notices)),
            Kind::Service => Body::Service(ServiceSpec::new(raw, fault, &mut notices)),
            Kind::EndpointSlice => Body::Slice(Slice::new(raw, fault, &mut notices)),
            Kind::ServiceCidr => {
                fault.inspect(|fault| notices.error(fault));
                Body::ServiceCidr(notices.each("spec.cidrs", &raw.spec.cidrs, parse_network))
            }
        };
        let about = |notice: &Notice| notice.about(format_args!("{kind} {id}"));
        Self {
            notices: notices.0.iter().map(about).collect(),
            name_start: id.len() - metadata.name.len(),
            id,
            body,
            resource_version: metadata.resource_version.as_ref().into(),
        }
    }

    /// The kind.
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Node(_) => Kind::Node,
            Body::ServiceCidr(_) => Kind::ServiceCidr,
            Body::Service(_) => Kind::Service,
            Body::Slice(_) => Kind::EndpointSlice,
        }
    }

    /// `NAMESPACE/NAME`, or the name alone for a kind without namespaces.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.id[self.name_start..]
    }

    /// The namespace, which is `default` where the object gives none.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.id[..self.name_start.checked_sub(1)?])
    }

    /// The resource version, or the empty text.
    pub fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
