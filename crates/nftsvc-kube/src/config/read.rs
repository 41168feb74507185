//! The fields of a `KubeProxyConfiguration`: their defaults, and which values are valid.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use nftsvc::IpVersion;

use super::fields::Fields;
use super::locate::locate;
use super::{Conntrack, DetectLocal, LogFormat, Mode, ProxyConfig};
use crate::address::{VERSIONS, everything, mentions, parse_ip, parse_network};
use crate::document::ReadError;
use crate::notice::{Notice, Quoted, Severity, choose, some_of};

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const ANY: std::ops::RangeInclusive<i32> = 0..=i32::MAX;
const SECTIONS: &[&str] = &[
    "clientConnection",
    "conntrack",
    "detectLocal",
    "iptables",
    "ipvs",
    "logging",
    "nftables",
];

/// Ignored in silence: generated files always have them, and they change nothing for packets.
const IGNORED: &[&str] = &[
    "kind",
    "metadata",
    "clientConnection.acceptContentTypes",
    "clientConnection.contentType",
    "featureGates",
    "logging.flushFrequency",
    "logging.options",
    "udpIdleTimeout",
];

/// Ignored with a warning if they are set, as whoever sets one expects an effect.
const WITHOUT_EFFECT: &[&str] = &[
    "enableProfiling",
    "logging.vmodule",
    "portRange",
    "showHiddenMetricsForVersion",
    "windowsRunAsService",
    "winkernel",
];

const IPVS_ONLY: &[&str] = &[
    "ipvs.excludeCIDRs",
    "ipvs.scheduler",
    "ipvs.strictARP",
    "ipvs.tcpFinTimeout",
    "ipvs.tcpTimeout",
    "ipvs.udpTimeout",
];

impl Default for ProxyConfig {
    /// kube-proxy's defaults in nftables mode.
    fn default() -> Self {
        settings(&mut Fields::default(), Mode::Nftables)
    }
}

impl ProxyConfig {
    /// Reads a `KubeProxyConfiguration` in JSON or YAML, or a ConfigMap that holds one.
    ///
    /// # Errors
    ///
    /// If the syntax is bad, the file is over a [limit](crate::limits), it holds no configuration or
    /// several, or values are invalid. The error names every invalid value.
    pub fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        let (mut fields, mut notices) = (Fields::default(), Vec::new());
        fields.insert(String::new(), locate(bytes, &mut notices)?);
        let mut config = all(fields)?;
        config.notices.extend(notices);
        Ok(config)
    }

    /// Reads settings that come from flags: paths such as `conntrack.min`, with lists written with
    /// commas.
    ///
    /// # Errors
    ///
    /// If values are invalid. The error names each by its path.
    pub fn from_fields(
        settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, ReadError> {
        let mut fields = Fields::default();
        for (path, value) in settings {
            fields.insert(path.into(), value.into().into());
        }
        all(fields)
    }
}

fn all(mut fields: Fields) -> Result<ProxyConfig, ReadError> {
    fields.parse("apiVersion", |version| match version {
        API_VERSION => Ok(()),
        other => Err(format!("{} is not {API_VERSION}", Quoted(other))),
    });
    let modes = [
        ("nftables", Mode::Nftables),
        ("iptables", Mode::Iptables),
        ("ipvs", Mode::Ipvs),
    ];
    let named = fields.parse("mode", |mode| choose(mode, &modes));
    // kube-proxy's default is iptables, but a file with only an nftables section must mean that one.
    let implied = fields.has_section("nftables") && !fields.has_section("iptables");
    let named = named.or(implied.then_some(Mode::Nftables));
    let mode = named.unwrap_or(Mode::Iptables);

    let mut config = settings(&mut fields, mode);
    let notices = &mut config.notices;
    differences(mode, config.conntrack.tcp_be_liberal, notices);
    other_sections(&mut fields, mode, notices);
    IGNORED.iter().for_each(|path| _ = fields.discard(path));
    let mut idle = Vec::from_iter(WITHOUT_EFFECT.iter().flat_map(|path| fields.discard(path)));
    let ipvs = IPVS_ONLY.iter().flat_map(|path| fields.discard(path));
    idle.extend(ipvs.filter(|_| mode == Mode::Ipvs));
    if !idle.is_empty() {
        warn(notices, format_args!("no effect here: {}", idle.join(", ")));
    }
    let unknown = fields.finish(SECTIONS)?;
    if !unknown.is_empty() {
        let names = some_of(unknown.iter().map(String::as_str));
        warn(notices, format_args!("unknown fields are ignored: {names}"));
    }
    Ok(config)
}

fn settings(fields: &mut Fields, mode: Mode) -> ProxyConfig {
    let mut notices = Vec::new();
    let bind_address = fields.parse("bindAddress", parse_ip);
    let bind_address = bind_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let (any, loopback): (IpAddr, IpAddr) = match bind_address {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
    };
    let cluster_cidrs = cluster_cidrs(fields);
    let detect_local = detect_local(fields);
    let (masquerading, _) = masquerade_sections(mode);
    let masquerade_all = fields.flag(&format!("{masquerading}.masqueradeAll"));
    let bit = fields.number(&format!("{masquerading}.masqueradeBit"), 0..=31);
    if detect_local == DetectLocal::ClusterCidr && cluster_cidrs.is_empty() {
        let effect = match masquerade_all {
            true => "a Local external policy applies to them too",
            false => "nobody is masqueraded at cluster IPs",
        };
        let text = format_args!(
            "detectLocalMode is ClusterCIDR, but clusterCIDR is empty: pods are not told from \
             other clients, and {effect}"
        );
        notices.push(Notice::new(Severity::Doubt, text));
    }
    let sync_period = fields.period(&format!("{mode}.syncPeriod"));
    let sync_period = sync_period.unwrap_or(Duration::from_secs(30));
    let least = format!("{mode}.minSyncPeriod");
    let min_sync_period = fields.period(&least);
    if min_sync_period.is_some_and(|least| least > sync_period) {
        fields.refuse(&least, "it is longer than syncPeriod");
    }
    let qps = fields.parse("clientConnection.qps", |text| {
        let qps = text.parse().ok().filter(|qps: &f32| qps.is_finite());
        qps.ok_or_else(|| format!("{} is not a number", Quoted(text)))
    });
    let burst = fields.number("clientConnection.burst", ANY);
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let log_format = fields.parse("logging.format", |format| choose(format, &formats));
    let (node_port_addresses, node_ports_also_on_primary) =
        node_port_addresses(fields, mode, &mut notices);
    ProxyConfig {
        mode,
        hostname_override: fields.text("hostnameOverride"),
        bind_address,
        healthz_bind_address: listener(fields, "healthzBindAddress", (any, 10256).into()),
        metrics_bind_address: listener(fields, "metricsBindAddress", (loopback, 10249).into()),
        bind_address_hard_fail: fields.flag("bindAddressHardFail"),
        kubeconfig: fields.text("clientConnection.kubeconfig").map(Into::into),
        qps: qps.filter(|&qps| qps != 0.0).unwrap_or(5.0),
        burst: burst.filter(|&burst| burst != 0).unwrap_or(10),
        cluster_cidrs,
        detect_local,
        node_port_addresses,
        node_ports_also_on_primary,
        masquerade_all,
        masquerade_bit: bit.unwrap_or(14),
        sync_period,
        min_sync_period: min_sync_period.unwrap_or(sync_period.min(Duration::from_secs(1))),
        config_sync_period: (fields.period("configSyncPeriod")).unwrap_or(Duration::from_mins(15)),
        conntrack: conntrack(fields),
        oom_score_adj: fields.number("oomScoreAdj", -1000..=1000).unwrap_or(-999),
        verbosity: fields.number("logging.verbosity", ANY).unwrap_or(0),
        log_format: log_format.unwrap_or_default(),
        notices,
    }
}

/// The section whose masquerade settings count, and the other. IPVS mode masquerades through iptables.
fn masquerade_sections(mode: Mode) -> (Mode, Mode) {
    match mode {
        Mode::Nftables => (Mode::Nftables, Mode::Iptables),
        Mode::Iptables | Mode::Ipvs => (Mode::Iptables, Mode::Nftables),
    }
}

fn warn(notices: &mut Vec<Notice>, text: impl std::fmt::Display) {
    notices.push(Notice::warning(text));
}

fn conntrack(fields: &mut Fields) -> Conntrack {
    let mut timeout = |name: &str, hours| {
        let given = fields.duration(&format!("conntrack.{name}"));
        given.unwrap_or(Duration::from_hours(hours))
    };
    Conntrack {
        tcp_established_timeout: timeout("tcpEstablishedTimeout", 24),
        tcp_close_wait_timeout: timeout("tcpCloseWaitTimeout", 1),
        udp_timeout: timeout("udpTimeout", 0),
        udp_stream_timeout: timeout("udpStreamTimeout", 0),
        max_per_core: fields.number("conntrack.maxPerCore", ANY).unwrap_or(32_768),
        min: fields.number("conntrack.min", ANY).unwrap_or(131_072),
        tcp_be_liberal: fields.flag("conntrack.tcpBeLiberal"),
    }
}

/// An address with or without a port. Port 0 turns the listener off.
fn listener(fields: &mut Fields, path: &str, default: SocketAddr) -> Option<SocketAddr> {
    let given = fields.parse(path, |text| {
        let bare = parse_ip(text.trim_matches(['[', ']'])).map(|ip| (ip, default.port()).into());
        let quoted = Quoted(text);
        let cause = |_| format!("{quoted} is not an IP address with an optional port");
        // Go takes leading zeros, which `SocketAddr` does not.
        let (host, port) = text.rsplit_once(':').unwrap_or_default();
        let sloppy = parse_ip(host)
            .ok()
            .filter(IpAddr::is_ipv4)
            .zip(port.parse::<u16>().ok());
        (text
            .parse()
            .or(bare)
            .or_else(|error| sloppy.map(Into::into).ok_or(error)))
        .map_err(cause)
    });
    Some(given.unwrap_or(default)).filter(|address| address.port() != 0)
}

fn networks(fields: &mut Fields, path: &str, texts: &[String]) -> Vec<IpNet> {
    let parsed = texts.iter().map(|text| parse_network(text));
    let valid = parsed.filter_map(|it| it.map_err(|cause| fields.refuse(path, cause)).ok());
    valid.collect()
}

fn cluster_cidrs(fields: &mut Fields) -> Vec<IpNet> {
    let texts = fields.list("clusterCIDR");
    let cidrs = networks(fields, "clusterCIDR", &texts);
    if cidrs.len() > VERSIONS.iter().filter(|&&v| mentions(&cidrs, v)).count() {
        fields.refuse("clusterCIDR", "there is more than one CIDR of a family");
    }
    cidrs
}

fn detect_local(fields: &mut Fields) -> DetectLocal {
    let bridge = fields.text("detectLocal.bridgeInterface");
    let prefix = fields.text("detectLocal.interfaceNamePrefix");
    let needs = |mode, field| format!("{mode} needs detectLocal.{field}");
    let chosen = fields.parse("detectLocalMode", |mode| match mode {
        "ClusterCIDR" => Ok(DetectLocal::ClusterCidr),
        "NodeCIDR" => Ok(DetectLocal::NodeCidr),
        "BridgeInterface" => bridge
            .map(DetectLocal::BridgeInterface)
            .ok_or_else(|| needs("BridgeInterface", "bridgeInterface")),
        "InterfaceNamePrefix" => prefix
            .map(DetectLocal::InterfaceNamePrefix)
            .ok_or_else(|| needs("InterfaceNamePrefix", "interfaceNamePrefix")),
        other => Err(format!(
            "{} is not ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix",
            Quoted(other)
        )),
    });
    chosen.unwrap_or(DetectLocal::ClusterCidr)
}

/// The networks, and whether `primary` stands beside them.
fn node_port_addresses(
    fields: &mut Fields,
    mode: Mode,
    notices: &mut Vec<Notice>,
) -> (Option<Vec<IpNet>>, bool) {
    const PATH: &str = "nodePortAddresses";
    let mut texts = fields.list(PATH);
    let mut keyword = |word: &str| texts.extract_if(.., |text| text == word).count() > 0;
    let (primary, all, localhost) = (keyword("primary"), keyword("all"), keyword("localhost"));
    let mut cidrs = networks(fields, PATH, &texts);
    if localhost || cidrs.iter().any(|cidr| cidr.addr().is_loopback()) {
        warn(
            notices,
            "nodePortAddresses: loopback never serves node ports",
        );
    }
    if all {
        cidrs = VERSIONS.map(everything).into();
    }
    if mode != Mode::Nftables && cidrs.is_empty() && !primary && !localhost {
        let change = "node ports are served on the node's primary addresses only; set \
                      nodePortAddresses to [0.0.0.0/0, \"::/0\"] for all";
        unlike(mode, change, notices);
    }
    let allowed = fields.text("iptables.localhostNodePorts").as_deref() != Some("false");
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    let unrestricted = !primary && !mentions(&cidrs, IpVersion::V4);
    let included = localhost || unrestricted || cidrs.iter().any(|it| it.contains(&loopback));
    if mode == Mode::Iptables && allowed && included {
        unlike(mode, "node ports are not served on 127.0.0.1", notices);
    }
    let networks = (!cidrs.is_empty() || (localhost && !primary)).then_some(cidrs);
    (networks, primary)
}

fn unlike(mode: Mode, change: &str, notices: &mut Vec<Notice>) {
    let text = format_args!("unlike in {mode} mode, {change}");
    notices.push(Notice::mode_difference(text));
}

/// Warns of what a user of another mode will see change, other than the node ports' addresses.
fn differences(mode: Mode, tcp_be_liberal: bool, notices: &mut Vec<Notice>) {
    let mut warn = |change| unlike(mode, change, notices);
    if mode != Mode::Nftables {
        warn("no rule accepts node ports or forwarded Service traffic past a host firewall");
        warn(
            "other ports of a cluster IP are refused, and unassigned addresses in a ServiceCIDR \
             are dropped",
        );
    }
    // With tcpBeLiberal, iptables mode does not drop them either.
    if mode == Mode::Iptables && !tcp_be_liberal {
        warn(
            "packets that conntrack finds invalid are not dropped; before Linux 6.1, set \
             conntrack.tcpBeLiberal",
        );
    }
    if mode == Mode::Ipvs {
        warn(
            "endpoints are chosen at random, or by a hash where a Service has the annotation \
             nftsvc/balancing",
        );
        warn("Service addresses are not bound to kube-ipvs0, and do not answer pings");
    }
}

/// Discards the other modes' sections, and warns if one changes a masquerade setting.
fn other_sections(fields: &mut Fields, mode: Mode, notices: &mut Vec<Notice>) {
    for section in [Mode::Nftables, Mode::Iptables, Mode::Ipvs] {
        fields.discard(&format!("{section}.syncPeriod"));
        fields.discard(&format!("{section}.minSyncPeriod"));
    }
    let (read, unread) = masquerade_sections(mode);
    for (name, default) in [("masqueradeAll", "false"), ("masqueradeBit", "14")] {
        let path = format!("{unread}.{name}");
        if fields.text(&path).is_some_and(|value| value != default) {
            let text = format_args!("{path} has no effect: {mode} mode reads {read}.{name}");
            warn(notices, text);
        }
    }
}
