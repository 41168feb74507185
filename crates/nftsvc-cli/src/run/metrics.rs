//! kube-proxy's metrics, by its names and meanings.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use nftsvc::{Cleaned, Dataplane, FrontendKind, IpVersion, Report, Route};
use nftsvc_kube::Kind;
use nftsvc_kube::watch::{Request, Update};
use prometheus::core::Collector;
use prometheus::proto::LabelPair;
use prometheus::{
    Counter, Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    Opts, Registry, Result, TextEncoder, exponential_buckets,
};
use rustix::time::{ClockId, clock_gettime};

use super::health::{Probe, lock};
use crate::output::family;

pub struct Metrics {
    registry: Registry,
    families: Vec<Family>,
    changes: [(Kind, IntCounter, IntGauge); 2],
    /// In the order of [`Probe`].
    probes: [IntCounterVec; 3],
    silence: Gauge,
    watch_silence: prometheus::GaugeVec,
    /// When the API server last told of each kind that the rules need, or else when we started.
    last_heard: Mutex<[(Kind, Instant); 3]>,
    requests: IntCounterVec,
    request_time: HistogramVec,
    cpu: Counter,
    memory: Gauge,
    /// What each Service adds to [`Family::unserved`], where that is anything.
    unserved: Mutex<HashMap<Box<str>, Unserved>>,
}

/// Service ports by IP version, and by whether the policy is the external one.
type Unserved = BTreeMap<(IpVersion, bool), i64>;

/// One commit writes both versions, so most of these are the same for each.
struct Family {
    version: IpVersion,
    sync: Histogram,
    full_sync: Histogram,
    partial_sync: Histogram,
    programming: Histogram,
    flow_cleanup: Histogram,
    flows_deleted: IntCounter,
    last_sync: Gauge,
    last_queued: Gauge,
    sync_failures: IntCounter,
    cleanup_failures: IntCounter,
    unserved: [IntGauge; 2],
}

pub fn add<C: Collector + Clone + 'static>(registry: &Registry, metric: Result<C>) -> Result<C> {
    let metric = metric?;
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

fn named(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("kubeproxy")
}

fn of_sync(name: &str, help: &str) -> Opts {
    named(name, help).subsystem("sync_proxy_rules")
}

impl Family {
    fn new(registry: &Registry, version: IpVersion) -> Result<Self> {
        let label = |opts: Opts| opts.const_label("ip_family", family(version));
        let histogram = |name, help, buckets: &[f64]| {
            let opts = HistogramOpts::from(label(named(name, help))).buckets(buckets.into());
            add(registry, Histogram::with_opts(opts))
        };
        let counter = |opts| add(registry, IntCounter::with_opts(label(opts)));
        let time = |name, help| add(registry, Gauge::with_opts(label(of_sync(name, help))));
        let unserved = |policy| {
            let opts = of_sync(
                "no_local_endpoints_total",
                "Service ports with a Local policy and no endpoint here.",
            );
            add(
                registry,
                IntGauge::with_opts(label(opts).const_label("traffic_policy", policy)),
            )
        };
        let short = exponential_buckets(0.001, 2.0, 15)?;
        let seconds = (1..60)
            .chain((60..120).step_by(5))
            .chain((120..=300).step_by(30));
        let long: Vec<_> = [0.0, 0.25, 0.5]
            .into_iter()
            .chain(seconds.map(f64::from))
            .collect();
        Ok(Self {
            version,
            sync: histogram(
                "sync_proxy_rules_duration_seconds",
                "Time of a commit.",
                &short,
            )?,
            full_sync: histogram(
                "sync_full_proxy_rules_duration_seconds",
                "Time of a commit of everything.",
                &short,
            )?,
            partial_sync: histogram(
                "sync_partial_proxy_rules_duration_seconds",
                "Time of a commit of changes.",
                &short,
            )?,
            programming: histogram(
                "network_programming_duration_seconds",
                "Time from a pod's change to its commit.",
                &long,
            )?,
            flow_cleanup: histogram(
                "conntrack_reconciler_sync_duration_seconds",
                "Time of a flow clean-up.",
                &short,
            )?,
            flows_deleted: counter(named(
                "conntrack_reconciler_deleted_entries_total",
                "Stale flows deleted.",
            ))?,
            last_sync: time("last_timestamp_seconds", "When the last commit succeeded.")?,
            last_queued: time(
                "last_queued_timestamp_seconds",
                "When the last change arrived.",
            )?,
            sync_failures: counter(of_sync(
                "nftables_sync_failures_total",
                "Commits that failed.",
            ))?,
            cleanup_failures: counter(of_sync(
                "nftables_cleanup_failures_total",
                "Failures to remove old rules.",
            ))?,
            unserved: [unserved("internal")?, unserved("external")?],
        })
    }
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = &Registry::new();
        let changes = |kind, noun| -> Result<_> {
            let total = of_sync(&format!("{noun}_changes_total"), "Changes that arrived.");
            let pending = of_sync(
                &format!("{noun}_changes_pending"),
                "Changes that await a commit.",
            );
            Ok((
                kind,
                add(registry, IntCounter::with_opts(total))?,
                add(registry, IntGauge::with_opts(pending))?,
            ))
        };
        let probes = |name| {
            add(
                registry,
                IntCounterVec::new(named(name, "Answers by status."), &["code"]),
            )
        };
        let requests = Opts::new("rest_client_requests_total", "Requests to the API server.");
        let request_time = HistogramOpts::new(
            "rest_client_request_duration_seconds",
            "Time until the API server answers.",
        )
        .buckets(vec![
            0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
        ]);
        add(
            registry,
            Gauge::new("process_start_time_seconds", "When the process started."),
        )?
        .set(now());
        Ok(Self {
            families: [IpVersion::V4, IpVersion::V6]
                .into_iter()
                .map(|version| Family::new(registry, version))
                .collect::<Result<_>>()?,
            changes: [
                changes(Kind::Service, "service")?,
                changes(Kind::EndpointSlice, "endpoint")?,
            ],
            probes: [
                probes("proxy_livez_total")?,
                probes("proxy_healthz_total")?,
                probes("proxy_readyz_total")?,
            ],
            silence: add(
                registry,
                Gauge::new(
                    "nftsvc_api_server_silence_seconds",
                    "Time since the API server was last heard from.",
                ),
            )?,
            watch_silence: add(
                registry,
                prometheus::GaugeVec::new(
                    prometheus::Opts::new(
                        "nftsvc_watch_silence_seconds",
                        "Time since the API server last told of a kind of object.",
                    ),
                    &["kind"],
                ),
            )?,
            last_heard: Mutex::new(
                [Kind::Node, Kind::Service, Kind::EndpointSlice].map(|kind| (kind, Instant::now())),
            ),
            requests: add(
                registry,
                IntCounterVec::new(requests, &["code", "host", "method"]),
            )?,
            request_time: add(registry, HistogramVec::new(request_time, &["host", "verb"]))?,
            cpu: add(
                registry,
                Counter::new("process_cpu_seconds_total", "User and system time."),
            )?,
            memory: add(
                registry,
                Gauge::new("process_resident_memory_bytes", "Resident memory."),
            )?,
            unserved: Mutex::default(),
            registry: registry.clone(),
        })
    }

    /// Leaves out the series of the IP versions that are not `served`.
    pub fn text(&self, served: &[IpVersion]) -> String {
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        self.cpu
            .inc_by((cpu.as_secs_f64() - self.cpu.get()).max(0.0));
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages: f64 = sizes
            .split(' ')
            .nth(1)
            .and_then(|pages| pages.parse().ok())
            .unwrap_or_default();
        self.memory.set(pages * rustix::param::page_size() as f64);
        let silences =
            lock(&self.last_heard).map(|(kind, time)| (kind, time.elapsed().as_secs_f64()));
        for (kind, silence) in silences {
            self.watch_silence
                .with_label_values(&[kind.to_string()])
                .set(silence);
        }
        self.silence
            .set(silences.iter().fold(f64::MAX, |least, it| least.min(it.1)));
        let is_served = |label: &LabelPair| {
            label.name() != "ip_family" || served.iter().any(|&it| family(it) == label.value())
        };
        let mut metrics = self.registry.gather();
        for metric in &mut metrics {
            (metric.mut_metric()).retain(|series| series.get_label().iter().all(is_served));
        }
        TextEncoder.encode_to_string(&metrics).unwrap_or_default()
    }

    pub fn requested(&self, request: &Request) {
        let code = request
            .status()
            .map_or("<error>".into(), |code| code.to_string());
        self.requests
            .with_label_values(&[&code, request.host(), "GET"])
            .inc();
        self.request_time
            .with_label_values(&[request.host(), "GET"])
            .observe(request.duration().as_secs_f64());
    }

    pub fn heard(&self, kind: Kind) {
        if let Some((_, time)) = lock(&self.last_heard).iter_mut().find(|it| it.0 == kind) {
            *time = Instant::now();
        }
    }

    pub fn probed(&self, probe: Probe, good: bool) {
        self.probes[probe as usize]
            .with_label_values(&[if good { "200" } else { "503" }])
            .inc();
    }

    pub fn queued(&self, update: &Update) {
        for (kind, total, pending) in &self.changes {
            total.inc_by(update.changes(*kind) as u64);
            pending.add(update.changes(*kind) as i64);
        }
        self.families
            .iter()
            .for_each(|family| family.last_queued.set(now()));
    }

    pub fn synced(&self, report: &Report, took: Duration, triggers: Vec<(IpVersion, SystemTime)>) {
        self.changes
            .iter()
            .for_each(|(_, _, pending)| pending.set(0));
        for family in &self.families {
            let kind = if report.was_full() {
                &family.full_sync
            } else {
                &family.partial_sync
            };
            kind.observe(took.as_secs_f64());
            family.sync.observe(took.as_secs_f64());
            family.last_sync.set(now());
            for (_, time) in triggers
                .iter()
                .filter(|(version, _)| *version == family.version)
            {
                family
                    .programming
                    .observe(time.elapsed().unwrap_or_default().as_secs_f64());
            }
        }
    }

    pub fn failed_to_sync(&self) {
        self.families
            .iter()
            .for_each(|family| family.sync_failures.inc());
    }

    pub fn failed_to_clean_up(&self) {
        self.families
            .iter()
            .for_each(|family| family.cleanup_failures.inc());
    }

    pub fn cleaned(&self, cleaned: &Cleaned, took: Duration) {
        for family in &self.families {
            family.flow_cleanup.observe(took.as_secs_f64());
            family
                .flows_deleted
                .inc_by(cleaned.deleted(family.version) as u64);
        }
    }

    pub fn count_unserved(&self, report: &Report, dataplane: &Dataplane) {
        let mut services = lock(&self.unserved);
        let mut routes = BTreeMap::<&str, Vec<&Route>>::new();
        let mut note = |route| {
            if is_unserved(route) {
                routes.entry(route.service()).or_default().push(route);
            }
        };
        if report.was_full() {
            services
                .drain()
                .for_each(|(_, counts)| self.add_unserved(&counts, -1));
            dataplane.routes().for_each(note);
        } else {
            // A Service may be listed twice, and the last word counts.
            let changes = report
                .changes()
                .iter()
                .map(|change| (change.service(), change.after()));
            for (id, after) in changes.collect::<BTreeMap<_, _>>() {
                services
                    .remove(id)
                    .inspect(|counts| self.add_unserved(counts, -1));
                after.iter().for_each(&mut note);
            }
        }
        for (id, routes) in routes {
            let counts = ports_of(&routes);
            self.add_unserved(&counts, 1);
            services.insert(id.into(), counts);
        }
    }

    fn add_unserved(&self, counts: &Unserved, sign: i64) {
        for (&(version, external), count) in counts {
            let families = self
                .families
                .iter()
                .filter(|family| family.version == version);
            families.for_each(|family| family.unserved[usize::from(external)].add(sign * count));
        }
    }
}

/// Whether a Local policy drops its packets.
fn is_unserved(route: &Route) -> bool {
    !route.refuses()
        && route
            .outside_endpoints()
            .unwrap_or_else(|| route.endpoints())
            .is_empty()
}

/// A port has one route at each of the Service's addresses, so the busiest address counts them.
fn ports_of(routes: &[&Route]) -> Unserved {
    let (mut at_address, mut ports) = (HashMap::new(), Unserved::new());
    for route in routes {
        let key = (
            route.destination().version(),
            route.kind() != FrontendKind::ClusterIp,
        );
        let count = at_address
            .entry((key, route.destination().address()))
            .or_insert(0);
        *count += 1;
        let most = ports.entry(key).or_default();
        *most = (*most).max(*count);
    }
    ports
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}
