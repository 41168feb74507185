//! Nat chains with the priority of ours. Of those, the one that was made last runs first.

use nftsvc::nftwire::{Chain, ChainType, Hook, Rule, Statement, Table, Verdict};

use super::{Subject, some_of};
use crate::finding::Finding;
use crate::rules::{Foreign, kube_proxy};

pub fn check(subject: &Subject, tables: &[Foreign]) -> Vec<Finding> {
    let (dnat, snat) = subject.setup.priorities;
    let kinds = [
        (
            &[Hook::Prerouting, Hook::Output][..],
            dnat,
            "--dnat-priority",
        ),
        (&[Hook::Postrouting], snat, "--snat-priority"),
    ];
    let keeps = subject.setup.keeps_kube_proxy;
    let stays = |it: &&Foreign| keeps || it.table.name() != kube_proxy::TABLE;
    let check = |(hooks, priority, flag): (&[Hook], i32, _)| {
        let is_tied = |chain: &Chain| {
            chain.base().is_some_and(|base| {
                base.kind == ChainType::Nat
                    && hooks.contains(&base.hook)
                    && base.priority == priority.into()
            })
        };
        let mut tied = Vec::new();
        for foreign in tables.iter().filter(stays) {
            let chains = foreign.table.chains().filter(|chain| is_tied(chain));
            let chains = chains.filter(|it| {
                it.rules()
                    .iter()
                    .any(|rule| keeps || acts(&foreign.table, rule))
            });
            tied.extend(chains.map(|chain| format!("{} in {foreign}", chain.name())));
        }
        let text = format!(
            "our nat chains tie at priority {priority} with {}: which sees a connection first depends on \
             who started last, and can change at a reboot",
            some_of(&tied)
        );
        let (before, after) = (priority.saturating_sub(1), priority.saturating_add(1));
        let remedy = format!(
            "If they handle Service traffic, run with {flag} {before} to go first, or {after} to go last"
        );
        (!tied.is_empty()).then(|| Finding::warning("nat-order", text, remedy))
    };
    kinds.into_iter().filter_map(check).collect()
}

/// Whether it does more than lead to a chain that is empty, or will be gone with kube-proxy.
fn acts(table: &Table, rule: &Rule) -> bool {
    let only_returns =
        |rule: &Rule| rule.statements().last() == Some(&Statement::Verdict(Verdict::Return));
    rule.target().is_none_or(|target| {
        !kube_proxy::owns_chain(table.name(), target)
            && table
                .chain(target)
                .is_some_and(|it| !it.rules().iter().all(only_returns))
    })
}
