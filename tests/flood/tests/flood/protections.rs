//! Each test replays a change twice: with the table as it is, and with one protection taken out.

use flood::cluster::{self, Spec, State};
use flood::judge::{Probe, Target, Verdict};
use nftsvc::Masquerade;
use testkit::net::NODE;

use crate::listing::{Chain, Listing};
use crate::replay::Recording;
use crate::specs::{BALANCER, LOCAL, REMOTE, guarded, local, only, open, sticky};

fn outsider(version: usize, target: Target) -> Probe {
    Probe {
        client: cluster::outsider(version, 3, 1),
        target,
    }
}

fn record(version: usize, states: &[State]) -> Recording {
    Recording::new(Masquerade::default(), version, states)
}

/// No cut makes a fault, and some cut makes this one once `take_out` has edited each phase.
fn protects(
    mut recording: Recording,
    probe: Probe,
    fault: Verdict,
    take_out: impl Fn(usize, &mut Listing),
) {
    assert_eq!(
        recording.load().objections(probe),
        [].into(),
        "with the protection"
    );
    recording
        .phases
        .iter_mut()
        .enumerate()
        .for_each(|(phase, listing)| take_out(phase, listing));
    let objections = recording.load().objections(probe);
    assert!(
        objections.contains(&fault),
        "without the protection: {objections:?}"
    );
}

#[test]
fn the_retry_chain_serves_a_packet_whose_map_was_replaced() {
    // A single endpoint is also in a map that is never replaced.
    let before = only(open(&[LOCAL, REMOTE]));
    let grown = State {
        ballast: [true, false],
        ..before.clone()
    };
    protects(
        record(0, &[before, grown]),
        outsider(0, Target::ClusterIp(1)),
        Verdict::Lost,
        |_, table| {
            table.remove_rule("retry-prerouting", "jump services");
        },
    );
}

#[test]
fn reading_frontends_first_masquerades_an_arriving_service() {
    for version in 0..2 {
        let recording = record(version, &[State::default(), only(open(&[REMOTE]))]);
        let probe = Probe {
            client: cluster::pod(version, 1),
            target: BALANCER,
        };
        protects(recording, probe, Verdict::WronglyMasqueraded, |_, table| {
            table.chains.get_mut("services").unwrap().rules = vec!["goto serve".into()];
            // A map for each view would make up for it.
            table.set("backends").elements = table.set("external-backends").elements.clone();
        });
    }
}

#[test]
fn a_map_for_each_view_keeps_endpoints_with_their_policy() {
    let [cluster, local] = [open(&[LOCAL, REMOTE]), local(&[4])].map(only);
    let pod = cluster::pod(0, 1);
    for (states, client, [old, new]) in [
        ([&local, &cluster], None, ["outside", "external"]),
        ([&local, &cluster], Some(pod), ["inside", "external"]),
        ([&cluster, &local], None, ["external", "outside"]),
    ] {
        for target in [BALANCER, Target::NodePort(1)] {
            let probe = client.map_or(outsider(0, target), |client| Probe { client, target });
            // One map under both policies.
            let share = |phase, table: &mut Listing| {
                if phase == 2 {
                    let elements = table.set(&format!("{new}-backends")).elements.clone();
                    table.set(&format!("{old}-backends")).elements = elements;
                }
            };
            let recording = record(0, &states.map(State::clone));
            protects(recording, probe, Verdict::WronglyMasqueraded, share);
        }
    }
}

#[test]
fn a_packet_that_found_no_endpoint_loses_its_mark() {
    let states = [open(&[REMOTE]), local(&[LOCAL])].map(only);
    protects(
        record(1, &states),
        outsider(1, BALANCER),
        Verdict::WronglyMasqueraded,
        |_, table| _ = table.remove_rule("external-pick-8", "mark"),
    );
}

#[test]
fn an_endpoint_that_leaves_while_it_is_sent_to_itself_is_masqueraded() {
    for version in 0..2 {
        let probe = Probe {
            client: cluster::endpoint(version, 1, LOCAL).ip(),
            target: Target::ClusterIp(1),
        };
        protects(
            record(version, &[open(&[LOCAL]), open(&[REMOTE])].map(only)),
            probe,
            Verdict::WronglyMasqueraded,
            |_, table| _ = table.remove_rule("late-hairpin", "masquerade"),
        );
    }
}

#[test]
fn without_a_mark_a_packet_to_a_departed_endpoint_is_dropped() {
    let before = only(open(&[LOCAL, REMOTE]));
    for (after, set) in [
        (State::default(), "departed"),
        (only(local(&[LOCAL, REMOTE])), "outside-departed"),
    ] {
        for (version, target) in [BALANCER, Target::NodePort(1)].into_iter().enumerate() {
            protects(
                Recording::new(Masquerade::Sets, version, &[before.clone(), after.clone()]),
                outsider(version, target),
                Verdict::WronglyMasqueraded,
                |_, table| table.set(set).elements.clear(),
            );
        }
    }
}

#[test]
fn the_guard_inside_nat_holds_while_a_service_comes_and_goes() {
    let states = [State::default(), only(guarded(&[LOCAL])), State::default()];
    // The usual place for it: a filter chain just before the translation.
    protects(
        record(0, &states),
        outsider(0, BALANCER),
        Verdict::PastFirewall,
        |_, table| {
            let rules = vec![table.remove_rule("serve-external", "@firewall")];
            let hook = Some("type filter hook prerouting priority -110;".into());
            table
                .chains
                .insert("early-guard".into(), Chain { hook, rules });
        },
    );
}

#[test]
fn the_second_guard_holds_when_a_guarded_service_takes_an_address_over() {
    let before = only(open(&[LOCAL]));
    let states = [before.clone(), before.with(0, guarded(&[LOCAL]))];
    for version in 0..2 {
        protects(
            record(version, &states),
            outsider(version, BALANCER),
            Verdict::PastFirewall,
            |_, table| {
                table.remove_rule("filter-forward", "goto guard");
            },
        );
    }
}

#[test]
fn an_unchanged_guard_element_is_never_missed() {
    let first = only(guarded(&[LOCAL]));
    let second = first.with(
        1,
        Spec {
            ranges: Some(vec![0, 2]),
            ..guarded(&[LOCAL, REMOTE])
        },
    );
    let handed_over = second.with(0, guarded(&[LOCAL]));
    let recording = record(0, &[first, second, handed_over]);
    for mut phase in recording.phases.clone() {
        for set in ["firewall", "allow-tcp-24"] {
            assert_eq!(phase.set(set).elements.len(), 1, "{set} was rewritten");
        }
    }
    // As if each commit deleted the element and added it again.
    protects(
        recording,
        outsider(0, BALANCER),
        Verdict::PastFirewall,
        |phase, table| {
            if phase % 2 == 1 {
                table.set("firewall").elements.clear();
            }
        },
    );
}

#[test]
fn a_packet_that_came_just_before_the_first_endpoint_does_not_pass_untranslated() {
    let states = [only(open(&[])), only(open(&[LOCAL]))];
    for (version, target, chain) in [
        (0, BALANCER, "unserved"),
        (1, Target::NodePort(1), "nodeport-unserved"),
    ] {
        protects(
            record(version, &states),
            outsider(version, target),
            Verdict::Misrouted,
            |_, table| {
                table.remove_rule(chain, "drop");
            },
        );
    }
}

#[test]
fn stable_affinity_chains_keep_a_client_while_an_endpoint_arrives() {
    for version in 0..2 {
        let mut recording = record(
            version,
            &[sticky(&[LOCAL]), sticky(&[LOCAL, REMOTE])].map(only),
        );
        // The first packet sees only the old state, and so makes the client stick to `LOCAL`.
        let moves = |recording: &Recording| {
            let home = Some(cluster::endpoint(version, 1, LOCAL));
            recording
                .load()
                .outcomes(outsider(version, BALANCER))
                .any(|outcome| outcome.endpoint() != home)
        };
        assert!(!moves(&recording), "with the protection");

        // A new chain for the new endpoints.
        let after = &mut recording.phases[2];
        let rename = |text: &String| text.replace("affinity-", "affinity-new-");
        after.chains = after
            .chains
            .iter()
            .map(|(name, chain)| (rename(name), chain.clone()))
            .collect();
        after
            .set("external-dispatch")
            .elements
            .iter_mut()
            .for_each(|element| *element = rename(element));
        assert!(moves(&recording), "without the protection");
    }
}

#[test]
fn a_seat_stays_vacant_in_a_commit_that_changes_the_policy() {
    let after = Spec {
        affinity: true,
        ..local(&[5])
    };
    let recording = record(0, &[sticky(&[REMOTE]), after].map(only));
    let probe = Probe {
        client: cluster::pod(0, 1),
        target: BALANCER,
    };
    protects(
        recording,
        probe,
        Verdict::WronglyMasqueraded,
        |phase, table| {
            let maps = table
                .sets
                .iter_mut()
                .filter(|it| it.0.starts_with("seats-"));
            for (_, map) in maps.filter(|_| phase == 2) {
                let (_, newcomer) = map.elements[0].split_once(" : ").unwrap();
                map.elements.push(format!("1 : {newcomer}"));
            }
        },
    );
}

#[test]
fn an_arriving_cluster_ip_does_not_refuse_its_own_port() {
    for version in 0..2 {
        let recording = record(version, &[State::default(), only(open(&[LOCAL]))]);
        protects(
            recording,
            outsider(version, Target::ClusterIp(1)),
            Verdict::Lost,
            |_, table| {
                table.remove_rule("other-port", "jump untranslated");
            },
        );
    }
}

#[test]
fn the_node_is_not_shut_out_of_its_own_arriving_node_port() {
    for (version, client) in NODE.into_iter().enumerate() {
        let recording = record(version, &[State::default(), only(open(&[LOCAL]))]);
        protects(
            recording,
            Probe {
                client,
                target: Target::NodePort(1),
            },
            Verdict::Lost,
            |_, table| {
                table.remove_rule("filter-input", "iifname");
            },
        );
    }
}
