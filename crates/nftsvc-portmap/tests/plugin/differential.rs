//! The same packets through this plugin and through the reference.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testkit::net::Transport;

use crate::host::{BRIDGE, CONTAINERS, Fate, HOST, Host, OUTSIDE, ROUTED_GATEWAY, SECOND};
use crate::runtime::{OURS, REFERENCE, answer, command, mapping, network, with};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Probe {
    is_mapped: bool,
    filters_bridge: bool,
    client: &'static str,
    is_udp: bool,
    address: &'static str,
    port: u16,
}

fn fates(plugin: &str, options: &Value) -> BTreeMap<Probe, Fate> {
    let [(a, of_a), _, (routed, of_routed)] = CONTAINERS;
    let to_a = json!([
        mapping("tcp", "", 8080, 80),
        mapping("udp", "", 8080, 81),
        mapping("tcp", HOST[0], 8081, 80),
        mapping("tcp", SECOND[0], 8081, 81),
        mapping("udp", SECOND[1], 8081, 80),
        mapping("tcp", "::", 8082, 80),
        mapping("udp", "0.0.0.0", 8082, 80),
        mapping("tcp", "127.0.0.1", 8083, 80),
    ]);
    let to_routed = json!([
        mapping("tcp", "", 8084, 80),
        mapping("udp", HOST[0], 8081, 81)
    ]);
    let attachments = [
        (a, network(&of_a, to_a)),
        (routed, network(&of_routed, to_routed)),
    ];

    let (host, mut fates) = (Host::new(), BTreeMap::new());
    for (operation, is_mapped) in [("ADD", true), ("DEL", false)] {
        for (container, network) in &attachments {
            let mut network = with(network.clone(), options);
            network["cniVersion"] = "1.0.0".into();
            network["prevResult"]["cniVersion"] = "1.0.0".into();
            answer(
                &mut command(plugin, operation, container),
                &network.to_string(),
            )
            .unwrap();
        }
        for &filters_bridge in &[true, false][..1 + usize::from(is_mapped)] {
            host.filter_bridge(filters_bridge);
            let addresses = [HOST, SECOND, BRIDGE, OUTSIDE, ["127.0.0.1", "::1"]].concat();
            for client in host.clients() {
                for (&address, port) in addresses
                    .iter()
                    .flat_map(|it| (8080..=8084).map(move |port| (it, port)))
                {
                    for transport in [Transport::Tcp, Transport::Udp] {
                        let is_udp = transport == Transport::Udp;
                        let probe = Probe {
                            is_mapped,
                            filters_bridge,
                            client,
                            is_udp,
                            address,
                            port,
                        };
                        fates.insert(probe, host.ask(client, transport, address, port));
                    }
                }
            }
        }
    }
    fates
}

/// `expect` is given the reference's fate, and what the same probe comes to if it is masqueraded.
fn compare(options: Value, expect: impl Fn(Probe, Fate, Option<Fate>) -> Fate) {
    let [ours, theirs] = [OURS, REFERENCE].map(|plugin| fates(plugin, &options));
    let is_answered = |it: &&Fate| matches!(it, Fate::Answered(..));
    assert!(theirs.values().filter(is_answered).count() > 100);
    let mut wrong = Vec::new();
    for (&probe, &found) in &ours {
        let reference = theirs[&probe];
        let client = if probe.address == "127.0.0.1" {
            probe.client
        } else {
            "outside"
        };
        let masqueraded = match theirs[&Probe { client, ..probe }] {
            Fate::Answered(container, port, seen) => {
                let gateway = if container == "routed" {
                    ROUTED_GATEWAY
                } else {
                    BRIDGE
                };
                let source = gateway[usize::from(seen.is_ipv6())].parse().unwrap();
                Some(Fate::Answered(container, port, source))
            }
            _ => None,
        };
        let expected = match (probe.address, reference) {
            // The kernel routes nothing from ::1 to another host, so we leave its ports alone.
            ("::1", Fate::Lost) => Fate::Refused,
            _ => expect(probe, reference, masqueraded),
        };
        if found != expected {
            wrong.push(format!(
                "{probe:?}: {found:?}, and with the reference {reference:?}"
            ));
        }
    }
    assert!(
        wrong.is_empty(),
        "{} of {}:\n{}",
        wrong.len(),
        ours.len(),
        wrong.join("\n")
    );
}

#[test]
fn by_default_packets_fare_as_with_the_reference() {
    compare(json!({}), |_, reference, _| reference);
}

/// Debian's reference is older than this option, and ignores it.
#[test]
fn masq_all_changes_only_the_source() {
    compare(
        json!({"masqAll": true}),
        |_, reference, masqueraded| match reference {
            Fate::Answered(..) => masqueraded.unwrap(),
            _ => reference,
        },
    );
}

#[test]
fn without_snat_they_differ_only_in_that_a_container_reaches_itself() {
    compare(
        json!({"snat": false}),
        |probe, reference, masqueraded| match masqueraded {
            Some(it @ Fate::Answered(to, ..)) if to == probe.client && reference == Fate::Lost => {
                it
            }
            _ => reference,
        },
    );
}
