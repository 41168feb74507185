//! The fields that we read, borrowed from the input.
//!
//! `kind` may come last, so one shape holds the fields of all four kinds. A new field also needs its
//! protobuf number in `watch::answer::schema`.

use serde::de::MapAccess;

use super::decode::{Decode, Faults, First, InPlace, Label, Text, each_key, records};

/// The labels that say which proxy an object is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Audience {
    pub headless: bool,
    pub proxy_name: Option<Box<str>>,
}

impl Metadata<'_> {
    /// The id of the object called `name` in this one's namespace.
    pub fn id_of(&self, name: &str) -> std::sync::Arc<str> {
        let namespace = Some(&*self.namespace).filter(|it| !it.is_empty());
        [namespace.unwrap_or("default"), "/", name].concat().into()
    }

    pub fn audience(&self) -> Audience {
        Audience {
            headless: self.labels.headless.is_some(),
            proxy_name: self.labels.proxy_name.as_deref().map(Into::into),
        }
    }
}

records! {
    struct Raw<'de> {
        "apiVersion" => api_version: Text<'de>,
        "kind" => kind: Text<'de>,
        "metadata" => metadata: Metadata<'de>,
        "spec" => spec: Spec<'de>,
        "status" => status: Status<'de>,
        "addressType" => address_type: Text<'de>,
        "endpoints" => endpoints: Vec<Endpoint<'de>>,
        "ports" => ports: Vec<Port<'de>>,
    }

    struct Metadata<'de> {
        "name" => name: Text<'de>,
        "namespace" => namespace: Text<'de>,
        "resourceVersion" => resource_version: Text<'de>,
        "deletionTimestamp" => deletion_timestamp: Text<'de>,
        "labels" => labels: Labels<'de>,
        "annotations" => annotations: Annotations<'de>,
    }

    struct Labels<'de> {
        "kubernetes.io/service-name" => service_name: Text<'de>,
        "service.kubernetes.io/service-proxy-name" => proxy_name: Label<'de>,
        "service.kubernetes.io/headless" => headless: Label<'de>,
        "topology.kubernetes.io/zone" => zone: Text<'de>,
    }

    struct Annotations<'de> {
        "endpoints.kubernetes.io/last-change-trigger-time" => trigger_time: Label<'de>,
        "nftsvc/balancing" => balancing: Label<'de>,
        "nftsvc/forwarding" => forwarding: Label<'de>,
        "nftsvc/hash-buckets" => hash_buckets: Label<'de>,
        "nftsvc/port-ranges" => port_ranges: Label<'de>,
        "nftsvc/skip" => skip: Label<'de>,
        "nftsvc/source-translation" => source_translation: Label<'de>,
        "nftsvc/weights" => weights: Label<'de>,
    }

    struct Spec<'de> {
        "type" => service_type: Text<'de>,
        "clusterIP" => cluster_ip: Text<'de>,
        "clusterIPs" => cluster_ips: Vec<Text<'de>>,
        "ports" => ports: Vec<Port<'de>>,
        "externalIPs" => external_ips: Vec<Text<'de>>,
        "loadBalancerSourceRanges" => source_ranges: Vec<Text<'de>> [source_ranges_damaged],
        "externalTrafficPolicy" => external_policy: Text<'de>,
        "internalTrafficPolicy" => internal_policy: Text<'de>,
        "healthCheckNodePort" => health_check_port: u16,
        "sessionAffinity" => affinity: Text<'de>,
        "sessionAffinityConfig" => affinity_config: AffinityConfig<'de>,
        "podCIDR" => pod_cidr: Text<'de>,
        "podCIDRs" => pod_cidrs: Vec<Text<'de>>,
        "taints" => taints: Vec<Taint<'de>>,
        "cidrs" => cidrs: Vec<Text<'de>>,
    }

    struct Port<'de> {
        "name" => name: Text<'de>,
        "protocol" => protocol: Text<'de>,
        "port" => number: u16,
        "nodePort" => node_port: u16,
    }

    struct AffinityConfig<'de> {
        "clientIP" => client_ip: ClientIp<'de>,
    }

    struct ClientIp<'de> {
        "timeoutSeconds" => timeout_seconds: Option<i64>,
    }

    struct Taint<'de> {
        "key" => key: Text<'de>,
    }

    struct Status<'de> {
        "loadBalancer" => load_balancer: LoadBalancer<'de>,
        "addresses" => addresses: Vec<NodeAddress<'de>>,
    }

    struct LoadBalancer<'de> {
        "ingress" => ingress: Vec<Ingress<'de>>,
    }

    struct Ingress<'de> {
        "ip" => ip: Text<'de>,
        "ipMode" => mode: Text<'de>,
    }

    struct NodeAddress<'de> {
        "type" => address_type: Text<'de>,
        "address" => address: Text<'de>,
    }

    struct Endpoint<'de> {
        "addresses" => addresses: First<Text<'de>>,
        "conditions" => conditions: Conditions<'de>,
        "nodeName" => node_name: Text<'de>,
        "hints" => hints: Hints<'de>,
    }

    struct Conditions<'de> {
        "ready" => ready: Option<bool>,
        "serving" => serving: Option<bool>,
        "terminating" => terminating: Option<bool>,
    }

    struct Hints<'de> {
        "forZones" => zones: Vec<Named<'de>>,
        "forNodes" => nodes: Vec<Named<'de>>,
    }

    struct Named<'de> {
        "name" => name: Text<'de>,
    }
}
