//! What each of the HTTP servers answers.

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Response, StatusCode};
use nftsvc_kube::ProxyConfig;
use serde_json::{Value, json};

use super::Shared;
use super::health::Probe;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
/// What `/metrics/slis` has when the only check is that the process answers.
const SLIS: &str = "# TYPE kubernetes_healthcheck gauge\nkubernetes_healthcheck{name=\"ping\",type=\"healthz\"} 1\n";

#[derive(Clone)]
pub enum Site {
    Health,
    /// With the body of `/configz`.
    Metrics(Arc<str>),
    /// A `healthCheckNodePort`.
    Check(SocketAddr),
}

impl Site {
    pub fn metrics(config: &ProxyConfig) -> Self {
        let text =
            |items: &[nftsvc::IpNet]| items.iter().map(ToString::to_string).collect::<Vec<_>>();
        let networks = config.node_port_addresses.as_deref();
        let mut node_port_addresses = text(networks.unwrap_or_default());
        if networks.is_none() || config.node_ports_also_on_primary {
            node_port_addresses.insert(0, "primary".into());
        }
        // kube-proxy serves its settings under their names in Go.
        let settings = json!({
            "Mode": "nftables",
            "HostnameOverride": config.hostname_override,
            "BindAddress": config.bind_address,
            "HealthzBindAddress": config.healthz_bind_address,
            "MetricsBindAddress": config.metrics_bind_address,
            "DetectLocal": {"ClusterCIDRs": text(&config.cluster_cidrs)},
            "NodePortAddresses": node_port_addresses,
            "Linux": {"MasqueradeAll": config.masquerade_all},
            "NFTables": {"MasqueradeBit": config.masquerade_bit},
            "SyncPeriod": format!("{:?}", config.sync_period),
            "MinSyncPeriod": format!("{:?}", config.min_sync_period),
        });
        Self::Metrics(
            json!({"kubeproxy.config.k8s.io": settings})
                .to_string()
                .into(),
        )
    }

    pub async fn answer(&self, path: &str, shared: &Shared) -> Response<String> {
        let ok = |kind, body: &str| reply(StatusCode::OK, kind, body.into());
        let probe = |probe| {
            let (good, body) = shared
                .health
                .report(probe, shared.served().get_ip_versions());
            shared.metrics.probed(probe, good);
            verdict(good, &body)
        };
        match (self, path) {
            (Self::Health, "/livez") => probe(Probe::Livez),
            (Self::Health, "/healthz") => probe(Probe::Healthz),
            (Self::Health, "/readyz") => probe(Probe::Readyz),
            (Self::Metrics(_), "/metrics") => {
                let served = shared.served();
                let own = shared.metrics.text(served.get_ip_versions());
                match shared.kernel_metrics.text(served).await {
                    Some(text) => reply(StatusCode::OK, prometheus::TEXT_FORMAT, own + &text),
                    None => reply(
                        StatusCode::SERVICE_UNAVAILABLE,
                        TEXT,
                        "too many scrapes at once".into(),
                    ),
                }
            }
            (Self::Metrics(_), "/metrics/slis") => ok(prometheus::TEXT_FORMAT, SLIS),
            (Self::Metrics(_), "/healthz") => ok(TEXT, "ok"),
            (Self::Metrics(_), "/proxyMode") => ok(TEXT, "nftables"),
            (Self::Metrics(config), "/configz") => ok(JSON, config),
            (Self::Check(address), _) => {
                // A port that is closing has no Service any more.
                let (id, count) = shared.checks.answer(*address).unwrap_or_default();
                check(&id, count, shared.health.is_live())
            }
            _ => reply(StatusCode::NOT_FOUND, TEXT, "404 page not found\n".into()),
        }
    }
}

pub fn check(id: &str, count: usize, live: bool) -> Response<String> {
    let (namespace, name) = id.split_once('/').unwrap_or_default();
    let body = json!({
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": count,
        "serviceProxyHealthy": live,
    });
    let mut response = verdict(live && count > 0, &body);
    response
        .headers_mut()
        .insert("x-load-balancing-endpoint-weight", count.into());
    response
}

fn verdict(good: bool, body: &Value) -> Response<String> {
    let status = if good {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    reply(status, JSON, body.to_string())
}

fn reply(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
