//! The metrics that the kernel keeps: affinity entries, and connections if they are counted.

use std::sync::Arc;

use anyhow::Result;
use nftsvc::nftwire::Connection;
use nftsvc::{Config, Statistics};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use tokio::sync::Mutex;

use super::metrics::add;
use crate::output::family;

pub struct KernelMetrics(Arc<Mutex<Connection>>);

impl KernelMetrics {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Connection::open()?))))
    }

    /// Reads for one scrape at a time, and off the thread that answers health checks. If the kernel
    /// cannot be read, these metrics are absent.
    pub async fn text(&self, config: Config) -> String {
        let mut connection = self.0.clone().lock_owned().await;
        let read = tokio::task::spawn_blocking(move || {
            encode(&Statistics::read(&mut connection, &config)?)
        });
        let text = read.await.unwrap_or_else(|error| Err(error.into()));
        text.inspect_err(|error| tracing::warn!("cannot read the kernel's counts: {error:#}"))
            .unwrap_or_default()
    }
}

fn encode(statistics: &Statistics) -> Result<String> {
    let registry = &Registry::new();
    let gauge = |name, help| {
        add(
            registry,
            IntGaugeVec::new(Opts::new(name, help), &["ip_family"]),
        )
    };
    let used = gauge(
        "nftsvc_affinity_entries",
        "Clients' endpoints that are remembered.",
    )?;
    let capacity = gauge(
        "nftsvc_affinity_capacity",
        "The most that can be remembered.",
    )?;
    for usage in statistics.affinity() {
        let labels = [family(usage.version())];
        used.with_label_values(&labels).set(usage.used() as i64);
        capacity
            .with_label_values(&labels)
            .set(usage.capacity() as i64);
    }

    let counter =
        |name, help, labels| add(registry, IntCounterVec::new(Opts::new(name, help), labels));
    // The Prometheus operator gives every target a `service` and an `endpoint` of its own.
    let labels = ["service_id", "frontend", "endpoint_address"];
    let totals = counter(
        "nftsvc_service_connections_total",
        "New connections by frontend.",
        &labels[..2],
    )?;
    let shares = counter(
        "nftsvc_endpoint_connections_total",
        "New connections by frontend and endpoint.",
        &labels,
    )?;
    for counts in statistics.connections().unwrap_or_default() {
        let (service, frontend) = (counts.service(), &*counts.destination().to_string());
        totals
            .with_label_values(&[service, frontend])
            .inc_by(counts.total());
        for (endpoint, count) in counts.endpoints() {
            shares
                .with_label_values(&[service, frontend, &endpoint.to_string()])
                .inc_by(*count);
        }
    }
    Ok(TextEncoder.encode_to_string(&registry.gather())?)
}

#[cfg(test)]
mod tests {
    use nftsvc::{Dataplane, Endpoint, Frontend, Port, Service};
    use testkit::net::{Network, Transport};

    use super::*;

    #[test]
    fn connections_and_affinity_become_metrics() {
        testkit::isolate();
        let (network, config) = (Network::new(), Config::new().count_connections(true));
        let port = Port::tcp(80)
            .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
            .endpoint(Endpoint::local(([10, 244, 0, 2], 8080)));
        let mut dataplane = Dataplane::open(config.clone()).unwrap();
        dataplane.upsert(
            Service::new("a\"\n\\} 1")
                .affinity(std::time::Duration::from_secs(60))
                .port(port),
        );
        drop(dataplane.commit().unwrap());
        (0..3).for_each(|_| _ = network.open(Transport::Tcp, "203.0.113.7", "10.96.0.10:80"));

        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let text = runtime.block_on(KernelMetrics::new().unwrap().text(config));
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(
            samples,
            [
                r#"nftsvc_affinity_capacity{ip_family="IPv4"} 262144"#,
                r#"nftsvc_affinity_capacity{ip_family="IPv6"} 262144"#,
                r#"nftsvc_affinity_entries{ip_family="IPv4"} 1"#,
                r#"nftsvc_affinity_entries{ip_family="IPv6"} 0"#,
                r#"nftsvc_endpoint_connections_total{endpoint_address="10.244.0.2:8080",frontend="10.96.0.10:80/tcp",service_id="a\"\n\\} 1"} 3"#,
                r#"nftsvc_service_connections_total{frontend="10.96.0.10:80/tcp",service_id="a\"\n\\} 1"} 3"#,
            ]
        );
    }
}
