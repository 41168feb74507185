//! The metrics that the kernel keeps: affinity entries, and connections if they are counted.

use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;
use nftsvc::nftwire::Connection;
use nftsvc::{Config, Connections, Statistics};
use prometheus::{IntGaugeVec, Opts, Registry, TextEncoder};
use tokio::sync::{Mutex, OnceCell};

use super::metrics::add;
use crate::memory;
use crate::output::family;

/// The most that the copies of one text may take, unless there are few.
const MOST_COPIED: usize = 64 << 20;
const LEAST_COPIES: usize = 3;

pub struct KernelMetrics {
    connection: Arc<Mutex<Connection>>,
    /// The read that has not begun yet.
    next: Mutex<Weak<Read>>,
}

/// One read, for all scrapes that came while the one before it ran.
#[derive(Default)]
struct Read {
    text: OnceCell<String>,
    scrapes: AtomicUsize,
}

impl KernelMetrics {
    pub fn new() -> Result<Self> {
        memory::return_large_buffers();
        Ok(Self {
            connection: Arc::new(Mutex::new(Connection::open()?)),
            next: Mutex::default(),
        })
    }

    /// If the kernel cannot be read, these metrics are absent. A client that has gone looks like one
    /// that has only stopped sending, so a crowd shares one read, and only its latest members get the text.
    pub async fn text(&self, config: Config) -> Option<String> {
        let read = {
            let mut next = self.next.lock().await;
            let read = next.upgrade().unwrap_or_default();
            *next = Arc::downgrade(&read);
            read
        };
        let place = read.scrapes.fetch_add(1, Ordering::Relaxed) + 1;
        let text = read.text.get_or_init(|| self.read(config)).await;
        let later = read.scrapes.load(Ordering::Relaxed) - place;
        (later < LEAST_COPIES || later.saturating_mul(text.len()) <= MOST_COPIED)
            .then(|| text.clone())
    }

    /// One at a time, and off the thread that answers health checks.
    async fn read(&self, config: Config) -> String {
        let mut connection = self.connection.clone().lock_owned().await;
        *self.next.lock().await = Weak::new();
        let read = tokio::task::spawn_blocking(move || {
            let statistics = Statistics::read(&mut connection, &config)?;
            let (text, has_counts) = (encode(&statistics), statistics.connections().is_some());
            drop(statistics);
            if has_counts {
                memory::return_freed();
            }
            anyhow::Ok(text? + &crate::xdp::metrics::text(&config))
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

    let mut text = TextEncoder.encode_to_string(&registry.gather())?;
    if let Some(all) = statistics.connections().filter(|all| !all.is_empty()) {
        write_connections(&mut text, all)?;
    }
    Ok(text)
}

/// A registry would take 2 KiB for each series.
fn write_connections(text: &mut String, all: &[Connections]) -> std::fmt::Result {
    let heading = |text: &mut String, name, help| {
        writeln!(text, "# HELP {name} {help}\n# TYPE {name} counter")
    };
    // The Prometheus operator gives every target a `service` and an `endpoint` of its own.
    let labels = |counts: &Connections| {
        let id = counts.service().replace('\\', r"\\");
        let id = id.replace('"', "\\\"").replace('\n', r"\n");
        format!(r#"frontend="{}",service_id="{id}""#, counts.destination())
    };
    let name = "nftsvc_endpoint_connections_total";
    heading(text, name, "New connections by frontend and endpoint.")?;
    for counts in all {
        let labels = labels(counts);
        for (endpoint, count) in counts.endpoints() {
            writeln!(
                text,
                r#"{name}{{endpoint_address="{endpoint}",{labels}}} {count}"#
            )?;
        }
    }
    let name = "nftsvc_service_connections_total";
    heading(text, name, "New connections by frontend.")?;
    (all.iter()).try_for_each(|it| writeln!(text, "{name}{{{}}} {}", labels(it), it.total()))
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
        let text = runtime
            .block_on(KernelMetrics::new().unwrap().text(config))
            .unwrap();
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

    #[test]
    fn scrapes_that_wait_share_one_read() {
        testkit::isolate();
        drop(Dataplane::open(Config::new()).unwrap().commit().unwrap());
        let requests = |scrapes| {
            let crowd = async {
                let metrics = Arc::new(KernelMetrics::new().unwrap());
                let earlier_read = metrics.connection.lock().await;
                let mut tasks = tokio::task::JoinSet::new();
                for metrics in std::iter::repeat_n(metrics.clone(), scrapes) {
                    tasks.spawn(async move { metrics.text(Config::new()).await.unwrap() });
                }
                tokio::task::yield_now().await;
                drop(earlier_read);
                let texts = tasks.join_all().await;
                assert!(
                    texts
                        .iter()
                        .all(|it| it.contains("nftsvc_affinity_entries"))
                );
            };
            let runtime = tokio::runtime::Builder::new_current_thread().build();
            let mut requests = 0;
            testkit::inject::rewriting(|| runtime.unwrap().block_on(crowd), |_| requests += 1);
            requests
        };
        assert_eq!(requests(20), requests(1));
    }
}
