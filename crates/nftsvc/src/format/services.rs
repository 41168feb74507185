//! The records of a Service. Their comments are the schema's descriptions.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::values::{Number, Text, some, texts, unless, values};
use crate::model::{self, Balancing, Forwarding, FrontendKind, HASH_BUCKETS, Location, Policy};
use crate::model::{Protocol, Readiness, SourceTranslation, Sources};

/// Ports that share an id, affinity and a way of balancing.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a Service")]
pub(super) struct Service {
    /// Any text but the empty one.
    id: String,
    /// Keeps a client's address with one endpoint until it has been idle this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    affinity_seconds: Option<Number<Duration>>,
    /// How new connections choose an endpoint. The default is random.
    #[serde(skip_serializing_if = "Option::is_none")]
    balancing: Option<Text<Balancing>>,
    /// A power of two from 16 to 65536. The default is 1024.
    #[serde(skip_serializing_if = "Option::is_none")]
    hash_buckets: Option<Number<u32>>,
    /// How packets get to endpoints on other nodes. The default is nat.
    #[serde(skip_serializing_if = "Option::is_none")]
    forwarding: Option<Text<Forwarding>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    invalid: Option<Invalid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<Vec<Port>>"))]
    ports: Option<Vec<model::Port>>,
}

/// Says that the Service's source could not be read in full. It then keeps what it has in the kernel.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a field and a cause")]
struct Invalid {
    field: String,
    cause: String,
}

/// A port, a range of ports or a whole address: where it is offered, and who serves it.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an object with a port"
)]
pub(super) struct Port {
    /// Clients of a named port keep their affinity when its number changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// The default is tcp. A whole address has any.
    protocol: Option<Text<Protocol>>,
    /// Required, but for a whole address.
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<Number<u16>>,
    /// The last port of a range.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_port: Option<Number<u16>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<Vec<Frontend>>"))]
    frontends: Option<Vec<model::Frontend>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    endpoints: Option<Vec<Endpoint>>,
}

/// One way in to a port.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an object with a kind"
)]
pub(super) struct Frontend {
    kind: Text<FrontendKind>,
    /// Required, but for a node port. A host port on all of the node's addresses has 0.0.0.0 or ::.
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<Text<IpAddr>>,
    /// The number of a node port.
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<Number<u16>>,
    /// Which endpoints it may use. The default is cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<Text<Policy>>,
    /// Who may connect. The default is everybody, and an empty list is nobody.
    #[serde(skip_serializing_if = "Option::is_none")]
    source_ranges: Option<Vec<Text<IpNet>>>,
    /// Which source address the endpoints see. The default is automatic.
    #[serde(skip_serializing_if = "Option::is_none")]
    source_translation: Option<Text<SourceTranslation>>,
}

/// An address and port that serves connections.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an object with an address"
)]
pub(super) struct Endpoint {
    address: Text<IpAddr>,
    /// The port, or the first of a range. The default is that of the Service's port.
    port: Option<Number<u16>>,
    /// Whether it is on this node. The default is unplaced: not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    location: Option<Text<Location>>,
    /// The default is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    readiness: Option<Text<Readiness>>,
    /// Its share of new clients. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<Number<u16>>,
    /// Whether it serves only when no other does.
    #[serde(skip_serializing_if = "Option::is_none")]
    backup: Option<bool>,
    /// Hints that nodes in these zones should use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    for_zones: Option<Vec<String>>,
    /// Hints that these nodes should use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    for_nodes: Option<Vec<String>>,
}

// The patterns below have no `..`, so that a new field of the model does not compile until it is written.

impl From<&model::Service> for Service {
    fn from(service: &model::Service) -> Self {
        let model::Service {
            id,
            ports,
            affinity,
            balancing,
            hash_buckets,
            forwarding,
            fault,
        } = service;
        let fault = fault.as_deref().cloned();
        Self {
            id: id.to_string(),
            affinity_seconds: affinity.map(Number),
            balancing: unless(Balancing::default(), *balancing).map(Text),
            hash_buckets: unless(HASH_BUCKETS, *hash_buckets).map(Number),
            forwarding: unless(Forwarding::default(), *forwarding).map(Text),
            invalid: fault.map(|(field, cause)| Invalid { field, cause }),
            ports: some(ports.iter().cloned()),
        }
    }
}

impl From<Service> for model::Service {
    fn from(it: Service) -> Self {
        Self {
            id: it.id.into(),
            ports: tight(it.ports),
            affinity: it.affinity_seconds.map(|it| it.0),
            balancing: word(it.balancing),
            hash_buckets: it.hash_buckets.map_or(HASH_BUCKETS, |it| it.0),
            forwarding: word(it.forwarding),
            fault: it.invalid.map(|it| Box::new((it.field, it.cause))),
        }
    }
}

impl From<&model::Port> for Port {
    fn from(port: &model::Port) -> Self {
        let model::Port {
            protocol,
            number,
            last,
            name,
            frontends,
            endpoints,
        } = port;
        Self {
            name: name.as_deref().map(Into::into),
            protocol: Some(Text(*protocol)),
            port: ((*protocol, *number) != (Protocol::Any, 0)).then_some(Number(*number)),
            last_port: unless(*number, *last).map(Number),
            frontends: some(frontends.iter().cloned()),
            endpoints: some(endpoints.iter().map(Endpoint::from)),
        }
    }
}

impl TryFrom<Port> for model::Port {
    type Error = &'static str;

    fn try_from(it: Port) -> Result<Self, Self::Error> {
        let protocol = it.protocol.map_or(Protocol::Tcp, |it| it.0);
        let number = (it.port.map(|it| it.0)).or((protocol == Protocol::Any).then_some(0));
        let number = number.ok_or("missing field `port`")?;
        let endpoints = it.endpoints.into_iter().flatten();
        Ok(Self {
            protocol,
            number,
            last: it.last_port.map_or(number, |it| it.0),
            name: it.name.map(Into::into),
            frontends: tight(it.frontends),
            endpoints: tight(Some(endpoints.map(|it| it.of_port(number)).collect())),
        })
    }
}

impl From<&model::Frontend> for Frontend {
    fn from(frontend: &model::Frontend) -> Self {
        let model::Frontend {
            kind,
            address,
            node_port,
            policy,
            sources,
            source_translation,
        } = frontend;
        let translation = unless(&SourceTranslation::Automatic, source_translation);
        Self {
            kind: Text(*kind),
            address: address.map(Text),
            port: address.is_none().then_some(Number(*node_port)),
            policy: unless(Policy::default(), *policy).map(Text),
            source_ranges: sources.networks().map(texts),
            source_translation: translation.cloned().map(Text),
        }
    }
}

impl TryFrom<Frontend> for model::Frontend {
    type Error = &'static str;

    fn try_from(it: Frontend) -> Result<Self, Self::Error> {
        let (address, node_port) = match (it.kind.0, it.address, it.port) {
            (FrontendKind::NodePort, None, Some(port)) => (None, port.0),
            (FrontendKind::NodePort, None, None) => return Err("missing field `port`"),
            (FrontendKind::NodePort, Some(_), _) => return Err("a node port has no `address`"),
            (_, Some(address), None) => (Some(address.0), 0),
            (_, None, _) => return Err("missing field `address`"),
            (_, _, Some(_)) => return Err("only a node port has a `port` of its own"),
        };
        Ok(Self {
            kind: it.kind.0,
            address,
            node_port,
            policy: word(it.policy),
            sources: (it.source_ranges.map(values)).map_or(Sources::any(), Sources::only),
            source_translation: word(it.source_translation),
        })
    }
}

impl From<&model::Endpoint> for Endpoint {
    fn from(endpoint: &model::Endpoint) -> Self {
        let model::Endpoint {
            target,
            location,
            readiness,
            weight,
            is_backup,
            hints: _,
        } = endpoint;
        Self {
            address: Text(target.ip),
            port: Some(Number(target.port)),
            location: unless(Location::Unplaced, *location).map(Text),
            readiness: unless(Readiness::default(), *readiness).map(Text),
            weight: unless(1, *weight).map(Number),
            backup: unless(false, *is_backup),
            for_zones: some(endpoint.get_for_zones().map(Into::into)),
            for_nodes: some(endpoint.get_for_nodes().map(Into::into)),
        }
    }
}

impl Endpoint {
    fn of_port(self, number: u16) -> model::Endpoint {
        let address = (self.address.0, self.port.map_or(number, |it| it.0));
        let location = self.location.map_or(Location::Unplaced, |it| it.0);
        model::Endpoint::new(address.into(), location)
            .readiness(word(self.readiness))
            .weight(self.weight.map_or(1, |it| it.0))
            .backup(self.backup.unwrap_or_default())
            .for_zones(self.for_zones.unwrap_or_default())
            .for_nodes(self.for_nodes.unwrap_or_default())
    }
}

/// Alone, it has no port to take its number from.
impl TryFrom<Endpoint> for model::Endpoint {
    type Error = &'static str;

    fn try_from(it: Endpoint) -> Result<Self, Self::Error> {
        let number = it.port.as_ref().ok_or("missing field `port`")?.0;
        Ok(it.of_port(number))
    }
}

fn word<T: Default>(text: Option<Text<T>>) -> T {
    text.map(|it| it.0).unwrap_or_default()
}

/// The list lives as long as the Service, so it gets no spare room.
fn tight<T>(list: Option<Vec<T>>) -> Vec<T> {
    list.unwrap_or_default().into_boxed_slice().into()
}
