use std::time::Duration;

use nftsvc_kube::{DetectLocal, Mode, ProxyConfig, Severity};

use crate::{assert_has, lines};

/// As `kube-proxy --write-config-to` 1.34.3 writes it.
const WRITTEN: &str = include_str!("defaults.yaml");

fn read(text: &str) -> ProxyConfig {
    ProxyConfig::read(text.as_bytes()).unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn notices(text: &str) -> String {
    lines(read(text).notices).join("\n")
}

#[test]
fn our_defaults_are_those_that_kube_proxy_writes() {
    let config = read(&WRITTEN.replace("mode: iptables", "mode: nftables"));
    assert_eq!(config, ProxyConfig::default());
    assert_eq!(read(WRITTEN), read("kind: KubeProxyConfiguration"));
    assert_eq!(
        config.conntrack.tcp_established_timeout,
        Duration::from_hours(24)
    );
    assert_eq!(config.metrics_bind_address, "127.0.0.1:10249".parse().ok());
}

#[test]
fn zero_is_a_value_except_for_periods() {
    let config = read(
        "{mode: nftables, nftables: {masqueradeBit: 0, syncPeriod: 0s, minSyncPeriod: 1.5s}, oomScoreAdj: 0,
          conntrack: {maxPerCore: 0, min: null, tcpCloseWaitTimeout: 0s, udpTimeout: 1m30s},
          healthzBindAddress: '::1', metricsBindAddress: '127.0.0.1:0'}",
    );
    assert_eq!((config.masquerade_bit, config.oom_score_adj), (0, 0));
    assert_eq!(
        (
            config.sync_period.as_secs(),
            config.min_sync_period.as_millis()
        ),
        (30, 1500)
    );
    let conntrack = config.conntrack;
    assert_eq!((conntrack.max_per_core, conntrack.min), (0, 131_072));
    assert_eq!(
        (
            conntrack.tcp_close_wait_timeout.as_secs(),
            conntrack.udp_timeout.as_secs()
        ),
        (0, 90)
    );
    assert_eq!(config.healthz_bind_address, "[::1]:10256".parse().ok());
    assert_eq!(config.metrics_bind_address, None);
}

#[test]
fn the_mode_names_the_section() {
    let sections = "nftables: {masqueradeBit: 1, syncPeriod: 1s}, iptables: {masqueradeBit: 2, syncPeriod: 2s}, ipvs: {syncPeriod: 3s}";
    for (mode, expected) in [
        ("nftables", (1, 1)),
        ("iptables", (2, 2)),
        ("''", (2, 2)),
        ("ipvs", (2, 3)),
    ] {
        let text = format!("{{mode: {mode}, {sections}}}");
        let config = read(&text);
        assert_eq!(
            (config.masquerade_bit, config.sync_period.as_secs()),
            expected,
            "{mode}"
        );
        assert_has(notices(&text), "masqueradeBit has no effect");
    }
    assert_eq!(read("nftables: {masqueradeAll: true}").mode, Mode::Nftables);
}

#[test]
fn warnings_name_what_is_ignored_or_will_differ() {
    let quiet = "mode: nftables, clusterCIDR: 10.244.0.0/16, featureGates: {New: true}, ipvs: {scheduler: lc}";
    assert_eq!(notices(&format!("{{{quiet}}}")), "");
    assert_eq!(
        notices(&format!(
            "{{{quiet}, clusterCidr: x, nftables: {{masqueradeall: true}}, enableProfiling: true}}"
        )),
        "no effect here: enableProfiling\nunknown fields are ignored: \"clusterCidr\", \"nftables.masqueradeall\""
    );
    assert_has(
        notices("mode: iptables"),
        "unlike in iptables mode, node ports are not served on 127.0.0.1",
    );
    assert_has(
        notices("{mode: ipvs, ipvs: {scheduler: lc}}"),
        "no effect here: ipvs.scheduler",
    );
    assert_eq!(
        read("mode: nftables").notices[0].severity(),
        Severity::Doubt
    );
}

#[test]
fn invalid_values_are_refused_by_name() {
    for (text, expected) in [
        ("mode: kernelspace", "mode: \"kernelspace\" is not"),
        ("apiVersion: v2", "apiVersion"),
        (
            "nftables: {masqueradeBit: 32}",
            "nftables.masqueradeBit: \"32\" is not a whole number from 0 to 31",
        ),
        ("nftables: {masqueradeAll: 2}", "nftables.masqueradeAll"),
        (
            "nftables: {syncPeriod: 30}",
            "nftables.syncPeriod: \"30\" is not a duration",
        ),
        ("nftables: {syncPeriod: -1s}", "nftables.syncPeriod"),
        ("nftables: {minSyncPeriod: 1m}", "longer than syncPeriod"),
        ("nftables: true", "nftables: expected an object"),
        (
            "clusterCIDR: 10.0.0.0/8,10.1.0.0/16",
            "more than one CIDR of a family",
        ),
        (
            "clusterCIDR: 10.0.0.0",
            "clusterCIDR: \"10.0.0.0\" is not a CIDR",
        ),
        ("clusterCIDR: {a: b}", "clusterCIDR: expected a value"),
        (
            "detectLocalMode: BridgeInterface",
            "needs detectLocal.bridgeInterface",
        ),
        ("detectLocalMode: nodecidr", "detectLocalMode"),
        ("nodePortAddresses: [primary, eth0]", "nodePortAddresses"),
        (
            "bindAddress: eth0\noomScoreAdj: 1001",
            "is not an IP address; oomScoreAdj",
        ),
        ("healthzBindAddress: 'localhost:1'", "healthzBindAddress"),
        ("conntrack: {min: -1}", "conntrack.min"),
        (
            "kind: Service",
            "there is no KubeProxyConfiguration, only \"Service\"",
        ),
        ("", "there is no KubeProxyConfiguration"),
    ] {
        assert_has(ProxyConfig::read(text.as_bytes()).unwrap_err(), expected);
    }
}

#[test]
fn values_may_be_written_in_the_ways_that_go_takes() {
    for (path, given, plain) in [
        ("configSyncPeriod", ".5s", "500ms"),
        ("configSyncPeriod", "30s1.5m", "2m"),
        ("healthzBindAddress", "127.000.0.01:81", "127.0.0.1:81"),
        (
            "nodePortAddresses",
            "\"10.0.0.0/8\",primary",
            "primary,10.0.0.0/8",
        ),
    ] {
        let config = |value| ProxyConfig::from_fields([(path, value)]).unwrap();
        assert_eq!(config(given), config(plain));
    }
    for period in ["s", "1s5", "-1s1m", "1ss", "1s-1s"] {
        let error = ProxyConfig::from_fields([("configSyncPeriod", period)]).unwrap_err();
        assert_has(error, "is not a duration");
    }
}

#[test]
fn of_a_key_that_is_given_twice_the_last_counts_with_a_warning() {
    let text = "kind: KubeProxyConfiguration\nmode: ipvs\nconntrack: {min: 1, maxPerCore: 2}\n\
                conntrack: {min: 3, min: 4}\nmode: nftables\nclusterCIDR: 10.0.0.0/8\n";
    let in_config_map = serde_json::json!({"data": {"config.conf": text}}).to_string();
    for file in [text, &in_config_map] {
        let config = read(file);
        assert_eq!(config.mode, Mode::Nftables);
        let conntrack = config.conntrack;
        assert_eq!((conntrack.min, conntrack.max_per_core), (4, 32_768));
        let expected = r#"the key "conntrack" is given twice, at line 4: the last one counts"#;
        assert_eq!(lines(config.notices), [expected]);
    }
    // In a manifest it is a forgotten `---`, which would lose a Service.
    let error = nftsvc_kube::read_objects(b"kind: Service\nkind: Service").unwrap_err();
    assert_has(error, r#"the key "kind" is given twice, at line 2"#);
}

#[test]
fn a_config_map_holds_it_under_any_key() {
    let inner =
        "kind: KubeProxyConfiguration\nmode: nftables\nclusterCIDR: ' 10.244.1.1/16 , fd00::/48'\n";
    let expected = read(inner);
    assert_eq!(
        lines(&expected.cluster_cidrs),
        ["10.244.0.0/16", "fd00::/48"]
    );
    let map = |key| {
        format!("{{kind: ConfigMap, data: {{kubeconfig.conf: 'kind: Config', {key}: {inner:?}}}}}")
    };
    for text in [
        map("config.conf"),
        map("x"),
        format!("{{kind: List, items: [{}]}}", map("config")),
        format!("kind: InitConfiguration\n---\n{inner}"),
    ] {
        assert_eq!(read(&text), expected, "{text}");
    }
    let first = read(&format!(
        "{inner}---\n{}",
        inner.replace("nftables", "ipvs")
    ));
    assert_eq!(first.mode, Mode::Nftables);
    assert_has(&first.notices[0], "the first one counts");
    let twice = format!("{}\n---\n{inner}", map("config"));
    assert_has(ProxyConfig::read(twice.as_bytes()).unwrap_err(), "keep one");
}

#[test]
fn flags_are_read_like_the_file() {
    let flags = ProxyConfig::from_fields([
        ("mode", "nftables"),
        ("nftables.masqueradeAll", "true"),
        ("detectLocalMode", "NodeCIDR"),
        ("nodePortAddresses", "10.0.0.0/8,fd00::/8"),
    ]);
    let file = read(
        "{nftables: {masqueradeAll: true}, detectLocalMode: NodeCIDR, nodePortAddresses: [10.0.0.0/8, 'fd00::/8']}",
    );
    assert_eq!(flags.unwrap(), file);
    assert_eq!(
        (file.masquerade_all, file.detect_local),
        (true, DetectLocal::NodeCidr)
    );
}

#[test]
fn the_flag_names_the_node_before_the_file() {
    let config = read("hostnameOverride: ' Node-A '");
    assert_eq!(config.node_name(None).unwrap(), "node-a");
    assert_eq!(config.node_name(Some("B")).unwrap(), "b");
    assert!(config.node_name(Some(" ")).is_err());
}

#[test]
fn a_warning_is_absent_under_the_settings_that_make_it_untrue() {
    let (primary, loopback) = ("primary addresses only", "not served on 127.0.0.1");
    for (warning, untrue) in [
        ("nobody is masqueraded", "iptables: {masqueradeAll: true}"),
        ("nobody is masqueraded", "nftables: {masqueradeAll: true}"),
        ("invalid are not dropped", "conntrack: {tcpBeLiberal: true}"),
        (primary, "nodePortAddresses: [primary]"),
        (primary, "nodePortAddresses: [10.0.0.0/8]"),
        (loopback, "nodePortAddresses: [primary]"),
        (loopback, "nodePortAddresses: [10.0.0.0/8]"),
        (loopback, "iptables: {localhostNodePorts: false}"),
    ] {
        assert_has(notices("mode: iptables"), warning);
        assert!(!notices(untrue).contains(warning), "{untrue}: {warning}");
    }
    for addresses in ["all", "localhost", "0.0.0.0/0", "'fd00::/8'"] {
        assert_has(
            notices(&format!("nodePortAddresses: [{addresses}]")),
            loopback,
        );
    }
    let doubt = &read("nftables: {masqueradeAll: true}").notices[0];
    assert_eq!(doubt.severity(), Severity::Doubt);
    assert_has(doubt, "a Local external policy applies to them too");
}
