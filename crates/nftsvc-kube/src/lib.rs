//! Kubernetes objects and kube-proxy's configuration, turned into [`nftsvc`]'s model.
//!
//! [`read_objects`] reads what `kubectl get` prints, [`ProxyConfig`] is a `KubeProxyConfiguration`,
//! and a [`Cluster`] joins them into Services, one change at a time.
//!
//! ```
//! use nftsvc_kube::{Cluster, ProxyConfig, read_objects};
//!
//! let manifest = read_objects(b"
//! kind: Service
//! metadata: {name: web, namespace: shop}
//! spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
//! ---
//! kind: EndpointSlice
//! metadata: {name: web-1, namespace: shop, labels: {kubernetes.io/service-name: web}}
//! ports: [{port: 8080}]
//! endpoints: [{addresses: [10.244.1.5]}]
//! ")?;
//! let mut cluster = Cluster::new("node-a", ProxyConfig::default(), nftsvc::Config::new());
//! cluster.load(manifest);
//!
//! let compiled = nftsvc::compile(&cluster.config(), cluster.services())?;
//! assert!(compiled.to_string().contains("10.244.1.5 . 8080"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod address;
mod cluster;
mod config;
mod document;
pub mod kube_proxy;
pub mod limits;
mod manifest;
mod notice;
mod object;
mod plain;
#[cfg(feature = "watch")]
pub mod watch;

pub use cluster::Cluster;
pub use config::{Conntrack, DetectLocal, LogFormat, Mode, ProxyConfig};
pub use document::ReadError;
pub use manifest::{Manifest, read_file, read_objects};
pub use notice::{Notice, Severity};
pub use object::{Kind, Object};
