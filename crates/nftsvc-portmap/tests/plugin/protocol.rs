//! What runtimes send, and what is refused.

use serde_json::{Value, json};
use testkit::nft;

use crate::runtime::{OURS, answer, call, command, mapped, mapping, network, with};

fn web() -> Value {
    network(&["10.88.0.2/16"], json!([mapping("tcp", "", 8080, 80)]))
}

#[test]
fn version_names_what_was_asked_and_what_is_supported() {
    testkit::isolate();
    let all = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    for (input, version) in [(r#"{"cniVersion": "1.0.0"}"#, "1.0.0"), ("", "1.1.0")] {
        let told = answer(&mut command(OURS, "VERSION", ""), input);
        assert_eq!(
            told,
            Ok(json!({"cniVersion": version, "supportedVersions": all}))
        );
    }
}

#[test]
fn the_earlier_result_passes_through_and_no_mapping_makes_no_table() {
    testkit::isolate();
    let mut network = with(web(), &json!({"cniVersion": "0.3.1", "unknown": 1}));
    network["prevResult"]["cniVersion"] = "0.3.1".into();
    network["prevResult"]["dns"] = json!({"nameservers": ["10.88.0.1"]});
    let without = with(network.clone(), &json!({"runtimeConfig": null}));
    assert_eq!(call("ADD", "a", &without).unwrap(), network["prevResult"]);
    assert_eq!(nft("list tables"), "");
    assert_eq!(call("ADD", "a", &network).unwrap(), network["prevResult"]);
}

#[test]
fn mappings_are_read_as_runtimes_write_them() {
    testkit::isolate();
    testkit::ip("address add 192.0.2.1/32 dev lo");
    let mappings = json!([
        {"HostPort": 1, "ContainerPort": 80, "Protocol": "TCP", "HostIP": ""},
        {"hostPort": 1, "containerPort": 80, "hostIP": null},
        mapping("sctp", "::ffff:192.0.2.1", 2, 80),
        mapping("udp", "::", 3, 80),
    ]);
    let harmless =
        json!({"backend": "nftables", "markMasqBit": 13, "conditionsV4": [], "snat": null});
    let mut network = with(network(&[], mappings), &harmless);
    network["prevResult"]["ips"] = json!([
        {"address": "10.88.0.1/16", "interface": 0},
        {"address": "10.88.0.2/16"},
        {"address": "10.88.0.3/16", "interface": 1},
    ]);
    let text = format!("\u{feff}{network:#}\n").replace('\n', "\r\n");
    answer(&mut command(OURS, "ADD", "a"), &text).unwrap();
    let expected = ["0.0.0.0:1/tcp", "192.0.2.1:2/sctp"];
    assert_eq!(
        mapped(),
        expected.map(|it| format!("lab/a/eth0 {it} 10.88.0.2:80"))
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_and_its_del_succeeds() {
    testkit::isolate();
    let mappings =
        |it: Value| json!({"runtimeConfig": {"portMappings": [mapping("tcp", "", 1, 1), it]}});
    for (change, code, beginning) in [
        (
            json!({"conditionsV4": ["-s", "1.2.3.4"]}),
            2,
            r#"conditionsV4: ["-s","1.2.3.4"] is not supported"#,
        ),
        (
            json!({"conditionsV6": ["ip6"]}),
            2,
            r#"conditionsV6: ["ip6"] is not supported"#,
        ),
        (
            json!({"externalSetMarkChain": "X"}),
            2,
            r#"externalSetMarkChain: "X" is not supported"#,
        ),
        (
            json!({"backend": "iptables"}),
            2,
            r#"backend: "iptables" is not supported"#,
        ),
        (
            json!({"markMasqBit": 32}),
            7,
            "markMasqBit: 32 is not from 0 to 31",
        ),
        (
            json!({"snat": "no"}),
            6,
            r#"snat: "no" is not true or false"#,
        ),
        (
            json!({"name": "n".repeat(91)}),
            7,
            "name: it is over the limit of 90",
        ),
        (json!({"prevResult": null}), 7, "prevResult: it is missing"),
        (
            json!({"prevResult": []}),
            6,
            "prevResult: [] is not an object",
        ),
        (
            json!({"prevResult": {"ips": [{"address": "10.0.0.1"}]}}),
            7,
            "prevResult.ips[0].address: ",
        ),
        (
            mappings(json!({"hostPort": 65536})),
            7,
            "runtimeConfig.portMappings[1].hostPort: 65536 is not",
        ),
        (
            mappings(json!({"hostPort": 2})),
            7,
            "runtimeConfig.portMappings[1].containerPort: it is missing",
        ),
        (
            mappings(mapping("icmp", "", 2, 2)),
            7,
            "runtimeConfig.portMappings[1].protocol: ",
        ),
        (
            mappings(mapping("tcp", "localhost", 2, 2)),
            7,
            "runtimeConfig.portMappings[1].hostIP: ",
        ),
        (
            mappings(mapping("udp", "10.96.0.10", 53, 53)),
            7,
            "runtimeConfig.portMappings[1].hostIP: ",
        ),
        (
            mappings(mapping("tcp", "", 1, 2)),
            7,
            "runtimeConfig.portMappings[1]: 1/tcp is mapped to 1",
        ),
        (
            mappings(mapping("udp", "224.0.0.1", 2, 2)),
            7,
            "Service lab/a/eth0: host port 224.0.0.1 of port 2/udp",
        ),
    ] {
        let network = with(web(), &change);
        let (found, message) = call("ADD", "a", &network).unwrap_err();
        assert!(
            found == code && message.starts_with(beginning),
            "{found}: {message}"
        );
        assert_eq!(call("DEL", "a", &network), Ok(Value::Null));
    }
    assert_eq!(nft("list tables"), "");
}

#[test]
fn a_bad_call_has_its_error_code() {
    testkit::isolate();
    let code = |operation, change| call(operation, "a", &with(web(), &change)).unwrap_err().0;
    for (operation, version) in [
        ("ADD", "0.2.0"),
        ("DEL", "2.0.0"),
        ("CHECK", "0.3.1"),
        ("GC", "1.0.0"),
        ("STATUS", "1.0.0"),
    ] {
        assert_eq!(code(operation, json!({"cniVersion": version})), 1);
    }
    assert_eq!(code("add", json!({})), 4);
    assert_eq!(code("GC", json!({"name": "a/b"})), 7);
    for text in ["", "{", "[]", "7"] {
        assert_eq!(
            answer(&mut command(OURS, "ADD", "a"), text).unwrap_err().0,
            6
        );
    }
    let mut bad = command(OURS, "ADD", "a/b");
    let (code, message) = answer(bad.env_remove("CNI_NETNS"), &web().to_string()).unwrap_err();
    assert!(code == 4 && message.contains("CNI_CONTAINERID") && message.contains("CNI_NETNS"));
}
