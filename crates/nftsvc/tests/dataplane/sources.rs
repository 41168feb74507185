//! Which source address an endpoint sees, when its frontend says.

use nftsvc::{Endpoint, Frontend, Policy, Port, Service, SourceTranslation};
use testkit::net::{GATEWAY, NODE};

use crate::fixtures::{Case, reached};

#[test]
fn each_translation_holds_for_every_client_kind_of_frontend_and_policy() {
    Case::each(|case| {
        let (node, gateway, given) = (case.either(NODE), case.either(GATEWAY), case.public(99));
        let (pod, listed) = (case.pod(2), case.client(1));
        let translations = [
            SourceTranslation::Keep,
            SourceTranslation::Masquerade,
            SourceTranslation::MasqueradeFrom([listed.into()].into()),
            SourceTranslation::Address(given),
        ];
        let mut ports = Vec::new();
        for translation in &translations {
            for policy in [Policy::Cluster, Policy::Local] {
                let number = 30_000 + ports.len() as u16;
                let all = [
                    Frontend::cluster_ip(case.public(1)),
                    Frontend::load_balancer(case.public(2)),
                    Frontend::node_port(number),
                ];
                let all = all.map(|it| it.policy(policy).source_translation(translation.clone()));
                let place =
                    [Endpoint::remote, Endpoint::local][usize::from(policy == Policy::Local)];
                ports.push(
                    Port::tcp(number)
                        .frontends(all)
                        .endpoint(place((pod, 8080))),
                );
            }
        }
        let _serving = case.serve(&[Service::new("all").ports(ports.clone())]);
        for port in &ports {
            let translation = port.get_frontends()[0].get_source_translation();
            for from in [listed, case.client(2), case.pod(3), node, pod] {
                let source = match translation {
                    SourceTranslation::Address(_) => given,
                    SourceTranslation::Masquerade => gateway,
                    SourceTranslation::MasqueradeFrom(_) if from == listed => gateway,
                    _ if from == pod => gateway,
                    _ => from,
                };
                for to in [case.public(1), case.public(2), node] {
                    let outcome = case.tcp(from, to, port.number());
                    assert_eq!(
                        outcome,
                        reached(pod, 8080, source),
                        "{from} to {to} of {port:?}"
                    );
                }
            }
        }
    });
}
