//! The paths that list and watch one kind.

use std::time::Duration;

use crate::cluster::Cluster;
use crate::object::Kind;

/// The resource version that lets the server answer from its cache, however old that is.
pub(super) const ANY_VERSION: &str = "0";
const PAGE: (&str, &str) = ("limit", "500");
const NOT_HEADLESS: &str = "spec.clusterIP!=None";

pub(super) struct Query {
    path: &'static str,
    labels: String,
    fields: String,
}

impl Query {
    pub fn new(kind: Kind, cluster: &Cluster) -> Self {
        let (path, fields) = match kind {
            Kind::Node => (
                "/api/v1/nodes",
                format!("metadata.name={}", cluster.node_name()),
            ),
            Kind::ServiceCidr => ("/apis/networking.k8s.io/v1/servicecidrs", String::new()),
            Kind::Service => ("/api/v1/services", NOT_HEADLESS.into()),
            Kind::EndpointSlice => ("/apis/discovery.k8s.io/v1/endpointslices", String::new()),
        };
        let labels = cluster.label_selector(kind);
        Self {
            path,
            labels,
            fields,
        }
    }

    /// The cheapest list that a node may ask for: our own Node, if it had a label that none has.
    pub fn of_nothing(cluster: &Cluster) -> Self {
        Self {
            labels: "nftsvc/nothing".into(),
            ..Self::new(Kind::Node, cluster)
        }
    }

    /// Drops the selector that servers before 1.31 refuse, and says whether there was one.
    pub fn simplify(&mut self) -> bool {
        let simplifies = self.fields == NOT_HEADLESS;
        if simplifies {
            self.fields.clear();
        }
        simplifies
    }

    /// A list from the server's cache that is no older than `version`.
    pub fn cached(&self, version: &str) -> String {
        match version {
            // The cache ignores the limit. A server without one needs it.
            ANY_VERSION => self.with(&[PAGE, ("resourceVersion", version)]),
            // A limit would ask for exactly that version, and from etcd.
            _ => self.with(&[("resourceVersion", version)]),
        }
    }

    /// A list that is as new as etcd.
    pub fn newest(&self) -> String {
        self.with(&[PAGE])
    }

    pub fn next_page(&self, token: &str) -> String {
        self.with(&[PAGE, ("continue", token)])
    }

    pub fn watch(&self, version: &str, length: Duration) -> String {
        self.with(&[
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &length.as_secs().to_string()),
            ("watch", "true"),
        ])
    }

    fn with(&self, parameters: &[(&str, &str)]) -> String {
        let selectors = [
            ("fieldSelector", &self.fields),
            ("labelSelector", &self.labels),
        ];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(selectors.iter().filter(|(_, text)| !text.is_empty()))
            .extend_pairs(parameters)
            .finish();
        format!("{}?{query}", self.path)
    }
}
