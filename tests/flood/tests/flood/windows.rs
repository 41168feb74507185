//! Each kind of change, cut at every lookup, for each kind of client and frontend.

use std::collections::BTreeSet;

use flood::cluster::{self, RANGE_PORTS, Spec, State, Translation};
use flood::judge::{Probe, Target, Verdict};
use nftsvc::Masquerade;
use testkit::net::NODE;

use crate::replay::Recording;
use crate::specs::{BALANCER, LOCAL, REMOTE, guarded, local, only, open, sticky};

fn objections(
    masquerade: Masquerade,
    version: usize,
    states: &[State; 2],
) -> Vec<(Verdict, String)> {
    let clients = [
        NODE[version],
        cluster::endpoint(version, 1, LOCAL).ip(),
        cluster::outsider(version, 0, 1),
        cluster::outsider(version, 3, 1),
    ];
    let recording = Recording::new(masquerade, version, states);
    let replay = recording.load();
    let mut seen = Vec::new();
    let has = |it: fn(&Spec) -> bool| states.iter().any(|state| state.get(1).is_some_and(it));
    let mut targets = vec![Target::ClusterIp(1), Target::NodePort(1), BALANCER];
    targets.extend(has(|it| it.host_port).then_some(Target::HostPort(1)));
    if has(|it| it.port_range) {
        targets.extend(RANGE_PORTS.map(|port| Target::Range(1, port)));
    }
    for target in targets {
        for probe in clients.map(|client| Probe { client, target }) {
            let objections = replay.objections(probe).into_iter();
            seen.extend(objections.map(|verdict| (verdict, format!("{probe:?}"))));
        }
    }
    seen
}

fn check(version: usize, states: [State; 2]) {
    for masquerade in [Masquerade::default(), Masquerade::Sets] {
        assert_eq!(
            objections(masquerade, version, &states),
            [],
            "{masquerade:?}"
        );
    }
}

#[test]
fn a_service_arrives() {
    let spec = Spec {
        external_local: true,
        ..guarded(&[LOCAL, REMOTE])
    };
    check(0, [State::default(), only(spec)]);
}

#[test]
fn a_service_goes() {
    check(1, [only(guarded(&[LOCAL, REMOTE])), State::default()]);
    check(0, [only(local(&[LOCAL])), State::default()]);
}

#[test]
fn an_endpoint_is_replaced() {
    for version in 0..2 {
        check(version, [local(&[LOCAL]), local(&[4])].map(only));
    }
}

#[test]
fn the_last_endpoint_goes() {
    check(1, [open(&[REMOTE]), open(&[])].map(only));
}

#[test]
fn a_service_scales_across_eight() {
    let [few, many] = [open(&[1, 2, 3]), open(&[1, 2, 3, 4, 5, 6, 7, 8, 9])].map(only);
    check(0, [few.clone(), many.clone()]);
    check(1, [many, few]);
}

#[test]
fn the_policy_turns_local() {
    check(
        0,
        [open(&[LOCAL, REMOTE]), local(&[LOCAL, REMOTE])].map(only),
    );
}

#[test]
fn the_policy_turns_cluster() {
    check(
        1,
        [local(&[LOCAL, REMOTE]), open(&[LOCAL, REMOTE])].map(only),
    );
}

#[test]
fn the_policy_changes_with_the_endpoints() {
    let [cluster, local] = [open(&[LOCAL, REMOTE]), local(&[4, 5])].map(only);
    check(0, [cluster.clone(), local.clone()]);
    check(1, [local, cluster]);
}

#[test]
fn the_policy_changes_with_the_endpoints_under_affinity() {
    let after = Spec {
        affinity: true,
        ..local(&[4])
    };
    let [before, after] = [sticky(&[REMOTE]), after].map(only);
    check(0, [before.clone(), after.clone()]);
    check(1, [after, before]);
}

#[test]
fn a_newcomer_takes_a_seat_over() {
    check(0, [sticky(&[LOCAL]), sticky(&[REMOTE])].map(only));
}

#[test]
fn weights_take_a_service_across_eight_slots() {
    let even = open(&[LOCAL, REMOTE, 4, 5]);
    let weighted = Spec {
        weighted: true,
        ..even.clone()
    };
    check(1, [even, weighted].map(only));
}

#[test]
fn the_ranges_change_their_prefix_length() {
    let wider = Spec {
        ranges: Some(vec![1, 3]),
        ..open(&[REMOTE])
    };
    check(0, [guarded(&[REMOTE]), wider].map(only));
}

#[test]
fn affinity_is_turned_off() {
    check(
        1,
        [sticky(&[LOCAL, REMOTE]), open(&[LOCAL, REMOTE])].map(only),
    );
}

#[test]
fn an_address_passes_to_a_service_with_another_policy() {
    let before = only(open(&[REMOTE]));
    let after = before.with(0, local(&[LOCAL, REMOTE]));
    check(0, [before.clone(), after.clone()]);
    check(1, [after, before]);
}

fn with_more_ports(spec: Spec) -> Spec {
    Spec {
        host_port: true,
        port_range: true,
        ..spec
    }
}

/// With another Service that keeps the sets and rules of `spec` in the table.
fn beside(spec: &Spec) -> State {
    let other = Spec {
        balancer: 1,
        ..spec.clone()
    };
    State::default().with(2, other)
}

/// In which modes, by mark and by sets, a right endpoint can see a wrong source. Nothing else may happen.
fn windows(version: usize, states: [State; 2]) -> [bool; 2] {
    [Masquerade::default(), Masquerade::Sets].map(|masquerade| {
        let seen = objections(masquerade, version, &states);
        let verdicts = BTreeSet::from_iter(seen.iter().map(|it| it.0));
        assert!(
            verdicts.is_subset(&[Verdict::WronglyMasqueraded].into()),
            "{seen:?}"
        );
        !seen.is_empty()
    })
}

#[test]
fn the_first_host_port_and_range_arrive() {
    check(
        0,
        [
            State::default(),
            only(with_more_ports(guarded(&[LOCAL, REMOTE]))),
        ],
    );
}

#[test]
fn a_host_port_and_a_range_go() {
    let spec = with_more_ports(guarded(&[LOCAL, REMOTE]));
    check(1, [beside(&spec).with(1, spec.clone()), beside(&spec)]);
}

#[test]
fn a_host_port_and_a_range_change_their_policy_and_endpoints() {
    check(
        0,
        [open(&[LOCAL, REMOTE]), local(&[4, 5])]
            .map(with_more_ports)
            .map(only),
    );
}

// The rest are the windows that `docs/flood.md` lists.

#[test]
fn the_last_host_port_and_range_go() {
    let before = only(with_more_ports(guarded(&[REMOTE])));
    assert_eq!(windows(0, [before, State::default()]), [false, true]);
}

#[test]
fn the_own_source_translation_changes() {
    let [own, automatic] =
        [Translation::Masquerade, Translation::Automatic].map(|translation| Spec {
            translation,
            ..open(&[REMOTE])
        });
    let states = [own.clone(), automatic].map(|it| beside(&own).with(1, it));
    assert_eq!(windows(0, states), [true, true]);
}

#[test]
fn a_service_with_a_source_address_comes_and_goes() {
    let spec = Spec {
        translation: Translation::Address,
        ..open(&[REMOTE])
    };
    let (first, second) = (beside(&spec), beside(&spec).with(1, spec.clone()));
    assert_eq!(windows(1, [State::default(), only(spec)]), [true, false]);
    check(1, [first.clone(), second.clone()]);
    assert_eq!(windows(0, [second, first]), [true, true]);
}
