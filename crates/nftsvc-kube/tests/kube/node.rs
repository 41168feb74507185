use nftsvc::{Config, IpVersion, Pods};
use nftsvc_kube::{Cluster, Kind, ProxyConfig};

use crate::{NODE, assert_has, cluster, configured, lines, objects, service, slice};

#[test]
fn the_primary_addresses_are_the_first_of_each_family_with_internal_ones_first() {
    let node = "{kind: Node, metadata: {name: node-a}, status: {addresses: [
        {type: Hostname, address: 10.0.0.9}, {type: ExternalIP, address: 192.0.2.1},
        {type: ExternalIP, address: '2001:db8::1'}, {type: InternalIP, address: junk},
        {type: InternalIP, address: 10.0.0.1}, {type: InternalIP, address: 10.0.0.2}]}}";
    let addresses = |config| lines(configured(config, &[node]).config().get_node().addresses());
    assert_eq!(addresses(""), ["10.0.0.1", "2001:db8::1"]);
    assert_eq!(addresses("bindAddress: 'fd00::7'"), ["fd00::7", "10.0.0.1"]);
}

#[test]
fn pods_are_told_as_the_mode_says() {
    let networks =
        |texts: &[&str]| Pods::Networks(texts.iter().map(|t| t.parse().unwrap()).collect());
    let names =
        "detectLocal: {bridgeInterface: cbr0, interfaceNamePrefix: veth}, clusterCIDR: 10.0.0.0/8";
    for (mode, expected) in [
        ("ClusterCIDR", networks(&["10.0.0.0/8"])),
        ("NodeCIDR", networks(&["10.244.1.0/24", "fd00:244:1::/64"])),
        ("BridgeInterface", Pods::Interface("cbr0".into())),
        ("InterfaceNamePrefix", Pods::InterfacePrefix("veth".into())),
    ] {
        let cluster = configured(&format!("{names}, detectLocalMode: {mode}"), &[NODE]);
        assert_eq!(*cluster.config().get_pods(), expected);
    }
}

#[test]
fn half_a_dual_stack_is_a_doubt() {
    let cluster = configured(
        "clusterCIDR: 10.244.0.0/16, nodePortAddresses: [192.168.0.0/16]",
        &[NODE],
    );
    let doubts = lines(cluster.doubts());
    assert_has(&doubts[0], "no IPv6 network in clusterCIDR");
    assert_has(
        &doubts[1],
        "every IPv6 address of the node serves node ports",
    );
    let own: std::net::IpAddr = "fd00:2::10".parse().unwrap();
    assert!(
        cluster
            .config()
            .node_port_networks()
            .iter()
            .any(|network| network.contains(&own))
    );

    let single = NODE.replace("'fd00:1::10'", "10.0.0.1");
    assert_eq!(
        configured("clusterCIDR: 10.244.0.0/16", &[&single]).doubts(),
        []
    );
}

#[test]
fn a_family_that_is_not_served_raises_no_doubt() {
    let doubts = |settings: &str, base| {
        let proxy = ProxyConfig::read(settings.as_bytes()).unwrap();
        let mut cluster = Cluster::new("node-a", proxy, base);
        cluster.extend(objects(NODE));
        cluster.doubts().len()
    };
    let (pods, ports) = ("clusterCIDR: 10.0.0.0/8", "nodePortAddresses: [10.0.0.0/8]");
    for settings in [pods, ports] {
        assert_eq!(doubts(settings, Config::new()), 1);
        assert_eq!(
            doubts(settings, Config::new().ip_versions([IpVersion::V4])),
            0
        );
    }
    let all_ipv6: nftsvc::IpNet = "::/0".parse().unwrap();
    assert_eq!(doubts(ports, Config::new().leave_alone([all_ipv6])), 0);
}

#[test]
fn primary_beside_cidrs_adds_the_nodes_addresses_and_opens_no_other_family() {
    let settings = "nodePortAddresses: [10.0.0.0/8, primary]";
    let cluster = configured(settings, &[NODE]);
    let networks = lines(cluster.config().node_port_networks());
    assert_eq!(
        networks,
        ["10.0.0.0/8", "192.168.1.10/32", "fd00:1::10/128"]
    );
    assert_eq!(cluster.doubts(), []);
    let web = service(
        "clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]",
        "",
    );
    let missing = configured(settings, &[&web]).missing_node();
    assert_has(missing.unwrap(), "has a node port");
}

#[test]
fn a_missing_node_matters_only_if_the_result_depends_on_it() {
    let other = NODE.replace("node-a", "node-b");
    let missing = |config, ports: &str, more: &str, endpoint: &str| {
        let spec = format!("clusterIP: 10.96.0.10, ports: [{{port: 80, {ports}}}], {more}");
        let service = service(
            &spec,
            "status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}",
        );
        let fields =
            format!("ports: [{{port: 80}}], endpoints: [{{addresses: [10.244.0.1], {endpoint}}}]");
        lines(configured(config, &[&other, &service, &slice("a", &fields)]).missing_node()).concat()
    };
    let (local, elsewhere) = ("internalTrafficPolicy: Local", "nodeName: node-b");
    assert_eq!(missing("", "", "", elsewhere), "");
    assert_eq!(missing("", "", local, "nodeName: node-a"), "");
    assert_eq!(
        missing("nodePortAddresses: [0.0.0.0/0]", "nodePort: 30080", "", ""),
        ""
    );
    assert_eq!(
        missing("bindAddress: 10.0.0.1", "nodePort: 30080", "", ""),
        ""
    );
    assert_eq!(
        missing("detectLocalMode: NodeCIDR", "", "", ""),
        r#"no usable Node is named "node-a", and detectLocalMode NodeCIDR needs its podCIDRs; the Nodes are "node-b""#
    );
    assert_has(
        missing("", "nodePort: 30080", "", ""),
        "default/web has a node port",
    );
    assert_has(missing("", "", local, elsewhere), "Local traffic policy");
    assert_has(
        missing("", "", "externalTrafficPolicy: Local", elsewhere),
        "Local traffic policy",
    );
    assert_has(
        missing("", "", "", "hints: {forZones: [{name: a}]}"),
        "hints",
    );
    let for_node = "hints: {forNodes: [{name: node-a}]}";
    assert_has(missing("", "", "", for_node), "hints for nodes");
    assert_eq!(
        missing("", "", "", &format!("nodeName: node-a, {for_node}")),
        ""
    );
    let inside = service(
        &format!("clusterIP: 10.96.0.10, ports: [{{port: 80}}], {local}"),
        "",
    );
    let zoned = "ports: [{port: 80}], endpoints: [{addresses: [10.244.0.1], hints: {forZones: [{name: a}]}}]";
    assert_eq!(
        configured("", &[&inside, &slice("a", zoned)]).missing_node(),
        None
    );
    assert_has(
        missing("", "", "loadBalancerSourceRanges: [10.0.0.0/8]", ""),
        "source ranges",
    );
}

#[test]
fn a_node_that_is_leaving_or_unreadable_keeps_its_last_settings() {
    let mut cluster = cluster(&[]);
    let config = cluster.config();
    for (text, eligible) in [
        (
            NODE.replace(
                "spec: {",
                "spec: {taints: [{key: ToBeDeletedByClusterAutoscaler}], ",
            ),
            false,
        ),
        (
            NODE.replace("spec: {", "spec: {taints: [{key: busy}], "),
            true,
        ),
        (NODE.replace("10.244.1.0/24", "junk"), true),
        (
            NODE.replace(
                "name: node-a",
                "name: node-a, deletionTimestamp: '2026-01-01T00:00:00Z'",
            ),
            false,
        ),
        (NODE.into(), true),
    ] {
        cluster.extend(objects(&text));
        assert_eq!(
            (cluster.node_eligible(), cluster.config()),
            (eligible, config.clone()),
            "{text}"
        );
    }
    assert!(cluster.delete(Kind::Node, "node-a"));
    assert_eq!((cluster.node_eligible(), cluster.config()), (false, config));
}

#[test]
fn an_error_is_not_lost_behind_many_warnings() {
    let junk = "{type: InternalIP, address: junk}, ".repeat(20);
    let node = NODE.replace("addresses: [", &format!("addresses: [{junk}"));
    assert!(configured("", &[&node]).has_node());
    let mut cluster = configured("", &[&node.replace("10.244.1.0/24", "junk")]);
    assert!(!cluster.has_node());
    let last = cluster.take_notices().pop().unwrap();
    assert_eq!(last.severity(), nftsvc_kube::Severity::Error);
}
