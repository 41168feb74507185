//! The protobuf numbers of the fields that `object::raw` reads, from `generated.proto` in `k8s.io/api`.
//!
//! A message is written out as JSON and read back, so that one decoder checks objects from any source.

#![allow(non_snake_case, reason = "the fields are named as in JSON")]

use prost::Message;
use serde::de::DeserializeSeed;
use serde::{Serialize, Serializer};

use crate::object::{Kind, Object, OfKind};
use crate::watch::error::Result;
use crate::{ReadError, limits};

pub(super) fn object(kind: Kind, message: &[u8]) -> Result<Object> {
    ReadError::check_size(message.len(), limits::PROTOBUF_OBJECT_BYTES, "it")?;
    let json = match kind {
        Kind::Node => serde_json::to_string(&Node::decode(message)?),
        Kind::ServiceCidr => serde_json::to_string(&ServiceCidr::decode(message)?),
        Kind::Service => serde_json::to_string(&Service::decode(message)?),
        Kind::EndpointSlice => serde_json::to_string(&EndpointSlice::decode(message)?),
    };
    Ok(OfKind(kind).deserialize(&mut serde_json::Deserializer::from_str(&json?))?)
}

/// Declares messages whose fields are named as in JSON, each with its attributes for prost.
macro_rules! messages {
    ($($name:ident { $($(#[$extra:meta])? $field:ident: $type:ty = ($($wire:tt)*),)* })*) => {$(
        #[derive(Message, Serialize)]
        struct $name {
            $(#[prost($($wire)*)] $(#[$extra])? $field: $type,)*
        }
    )*};
}

messages! {
    Metadata {
        name: String = (string, tag = 1),
        namespace: String = (string, tag = 3),
        resourceVersion: String = (string, tag = 6),
        #[serde(serialize_with = "as_seconds")]
        deletionTimestamp: Option<Time> = (message, tag = 9),
        #[serde(serialize_with = "as_map")]
        labels: Vec<Entry> = (message, repeated, tag = 11),
        #[serde(serialize_with = "as_map")]
        annotations: Vec<Entry> = (message, repeated, tag = 12),
    }
    Time {
        seconds: i64 = (int64, tag = 1),
    }
    Entry {
        key: String = (string, tag = 1),
        value: Vec<u8> = (bytes, tag = 2),
    }

    Node {
        metadata: Option<Metadata> = (message, tag = 1),
        spec: Option<NodeSpec> = (message, tag = 2),
        status: Option<NodeStatus> = (message, tag = 3),
    }
    NodeSpec {
        podCIDR: String = (string, tag = 1),
        taints: Vec<Taint> = (message, repeated, tag = 5),
        podCIDRs: Vec<String> = (string, repeated, tag = 7),
    }
    Taint {
        key: String = (string, tag = 1),
    }
    NodeStatus {
        addresses: Vec<NodeAddress> = (message, repeated, tag = 5),
    }
    NodeAddress {
        r#type: String = (string, tag = 1),
        address: String = (string, tag = 2),
    }

    ServiceCidr {
        metadata: Option<Metadata> = (message, tag = 1),
        spec: Option<ServiceCidrSpec> = (message, tag = 2),
    }
    ServiceCidrSpec {
        cidrs: Vec<String> = (string, repeated, tag = 1),
    }

    Service {
        metadata: Option<Metadata> = (message, tag = 1),
        spec: Option<ServiceSpec> = (message, tag = 2),
        status: Option<ServiceStatus> = (message, tag = 3),
    }
    ServiceSpec {
        ports: Vec<ServicePort> = (message, repeated, tag = 1),
        clusterIP: String = (string, tag = 3),
        r#type: String = (string, tag = 4),
        externalIPs: Vec<String> = (string, repeated, tag = 5),
        sessionAffinity: String = (string, tag = 7),
        loadBalancerSourceRanges: Vec<String> = (string, repeated, tag = 9),
        externalTrafficPolicy: String = (string, tag = 11),
        healthCheckNodePort: i32 = (int32, tag = 12),
        sessionAffinityConfig: Option<AffinityConfig> = (message, tag = 14),
        clusterIPs: Vec<String> = (string, repeated, tag = 18),
        internalTrafficPolicy: String = (string, tag = 22),
    }
    ServicePort {
        name: String = (string, tag = 1),
        protocol: String = (string, tag = 2),
        port: i32 = (int32, tag = 3),
        nodePort: i32 = (int32, tag = 5),
    }
    AffinityConfig {
        clientIP: Option<ClientIp> = (message, tag = 1),
    }
    ClientIp {
        timeoutSeconds: Option<i32> = (int32, optional, tag = 1),
    }
    ServiceStatus {
        loadBalancer: Option<LoadBalancer> = (message, tag = 1),
    }
    LoadBalancer {
        ingress: Vec<Ingress> = (message, repeated, tag = 1),
    }
    Ingress {
        ip: String = (string, tag = 1),
        ipMode: String = (string, tag = 3),
    }

    EndpointSlice {
        metadata: Option<Metadata> = (message, tag = 1),
        endpoints: Vec<Endpoint> = (message, repeated, tag = 2),
        ports: Vec<EndpointPort> = (message, repeated, tag = 3),
        addressType: String = (string, tag = 4),
    }
    EndpointPort {
        name: String = (string, tag = 1),
        protocol: String = (string, tag = 2),
        port: i32 = (int32, tag = 3),
    }
    Endpoint {
        addresses: Vec<String> = (string, repeated, tag = 1),
        conditions: Option<Conditions> = (message, tag = 2),
        nodeName: String = (string, tag = 6),
        hints: Option<Hints> = (message, tag = 8),
    }
    Conditions {
        ready: Option<bool> = (bool, optional, tag = 1),
        serving: Option<bool> = (bool, optional, tag = 2),
        terminating: Option<bool> = (bool, optional, tag = 3),
    }
    Hints {
        forZones: Vec<Hint> = (message, repeated, tag = 1),
        forNodes: Vec<Hint> = (message, repeated, tag = 2),
    }
    Hint {
        name: String = (string, tag = 1),
    }
}

/// Only its presence is read.
fn as_seconds<S: Serializer>(time: &Option<Time>, to: S) -> Result<S::Ok, S::Error> {
    time.as_ref().map(|time| time.seconds).serialize(to)
}

/// The server does not check that an annotation is UTF-8.
fn as_map<S: Serializer>(entries: &[Entry], to: S) -> Result<S::Ok, S::Error> {
    let entries = entries.iter();
    to.collect_map(entries.map(|entry| (&entry.key, String::from_utf8_lossy(&entry.value))))
}
