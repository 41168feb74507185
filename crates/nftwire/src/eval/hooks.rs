//! A packet's way from hook to hook, and through the base chains of each.

use std::cmp::Reverse;
use std::sync::Arc;

use super::flow::{Branch, DNAT_DONE, SNAT_DONE, Tracking, merge};
use super::rules::{Exit, Site};
use super::{Fate, Host, Outcome, Packet, Unknown};
use crate::model::{BaseChain, Chain, ChainType, Family, Hook, Policy, Priority, Table};
use crate::value::{CtStatus, IpVersion, Proto};

const CONNTRACK: i32 = -200;

/// A base chain, with its position among the base chains of all tables.
struct Attached<'a> {
    table: &'a Table,
    chain: &'a Chain,
    base: &'a BaseChain,
    age: usize,
}

pub struct Path<'a> {
    host: &'a Host,
    packet: &'a Packet,
    /// In the order in which they run.
    chains: Vec<Attached<'a>>,
    /// The position of the first nat chain. The kernel registers its own NAT hooks with that chain,
    /// which decides their order among chains of equal priority.
    nat_age: Option<usize>,
}

impl<'a> Path<'a> {
    pub fn new<'t: 'a>(
        host: &'a Host,
        tables: impl IntoIterator<Item = &'t Table>,
        packet: &'a Packet,
    ) -> Result<Self, Unknown> {
        let version = IpVersion::of(packet.destination.ip());
        if IpVersion::of(packet.source.ip()) != version {
            return Err(Unknown::new("its addresses have different IP versions"));
        }
        if ![Proto::TCP, Proto::UDP, Proto::SCTP].contains(&packet.protocol) {
            return Err(Unknown::new("it is not TCP, UDP or SCTP"));
        }
        let mut chains = Vec::new();
        for table in tables.into_iter().filter(|table| !table.is_dormant()) {
            let family = table.family();
            let sees = family == Family::Inet || family == version.family();
            for (chain, base) in table
                .chains()
                .filter_map(|chain| Some((chain, chain.base()?)))
            {
                let its_device = base
                    .devices
                    .iter()
                    .any(|it| Some(it) == packet.interface.as_ref());
                if base.hook == Hook::Egress || base.hook == Hook::Ingress && its_device {
                    let (chain, table) = (chain.name(), table.name());
                    let cause = format!("chain {chain:?} of table {table:?} is on a device's hook");
                    return Err(Unknown::new(cause));
                }
                chains.extend(sees.then_some(Attached {
                    table,
                    chain,
                    base,
                    age: chains.len(),
                }));
            }
        }
        let nat_age = chains.iter().position(|it| it.base.kind == ChainType::Nat);
        chains.sort_by_key(|it| (it.base.priority, Reverse(it.age)));
        Ok(Self {
            host,
            packet,
            chains,
            nat_age,
        })
    }

    pub fn outcomes(&self) -> Result<Vec<Outcome>, Unknown> {
        use Hook::{Forward, Input, Output, Postrouting, Prerouting};
        let mut ends = Vec::new();
        let mut pass = |hooks: &[Hook], interface, branches| {
            let through = |branches, &hook| self.hook(hook, interface, branches, &mut ends);
            hooks.iter().try_fold(branches, through)
        };
        let start = vec![Branch::new(self.packet)];
        let (delivered, sent) = match self.packet.interface.as_deref() {
            arrival @ Some(_) => {
                let (here, away) = self.route(pass(&[Prerouting], arrival, start)?)?;
                (
                    pass(&[Input], arrival, here)?,
                    pass(&[Forward, Postrouting], arrival, away)?,
                )
            }
            None => {
                let (here, away) = self.route(pass(&[Output], None, start)?)?;
                let mut looped = pass(&[Postrouting], None, here)?;
                for Branch { flow, .. } in &mut looped {
                    flow.status = flow.status | CtStatus::CONFIRMED;
                }
                (
                    pass(&[Prerouting, Input], Some("lo"), looped)?,
                    pass(&[Postrouting], None, away)?,
                )
            }
        };
        ends.extend(
            delivered
                .into_iter()
                .map(|branch| (branch, Fate::Delivered)),
        );
        ends.extend(sent.into_iter().map(|branch| (branch, Fate::Sent)));
        let outcome = |(Branch { flow, odds, trace }, fate)| Outcome {
            fate,
            flow,
            odds,
            trace,
        };
        let mut outcomes: Vec<_> = merge(ends).into_iter().map(outcome).collect();
        outcomes.sort_by(|a, b| {
            b.odds
                .total_cmp(&a.odds)
                .then(a.destination().cmp(&b.destination()))
        });
        Ok(outcomes)
    }

    /// Those for this host, and those for others.
    fn route(&self, branches: Vec<Branch>) -> Result<(Vec<Branch>, Vec<Branch>), Unknown> {
        let from = self.packet.source.ip();
        for to in branches.iter().map(|branch| branch.flow.destination.ip()) {
            let martian = match self.packet.interface {
                Some(_) => to.is_loopback() || self.host.owns(from),
                None => from.is_loopback() && !self.host.owns(to),
            };
            if martian || to.is_multicast() || to.is_unspecified() {
                return Err(Unknown::new(format!(
                    "routing from {from} to {to} is a special case"
                )));
            }
        }
        Ok(branches
            .into_iter()
            .partition(|branch| self.host.owns(branch.flow.destination.ip())))
    }

    fn hook(
        &self,
        hook: Hook,
        arrival: Option<&str>,
        mut branches: Vec<Branch>,
        ends: &mut Vec<(Branch, Fate)>,
    ) -> Result<Vec<Branch>, Unknown> {
        let (nat, filters): (Vec<_>, Vec<_>) = (self.chains.iter())
            .filter(|it| it.base.hook == hook)
            .partition(|it| it.base.kind == ChainType::Nat);
        let (nat_priority, done) = match hook {
            Hook::Prerouting | Hook::Output => (Priority::DSTNAT, DNAT_DONE),
            _ => (Priority::SRCNAT, SNAT_DONE),
        };
        let nat_place = (nat_priority, self.nat_age.map(Reverse));
        let (early, late) = filters.split_at(
            filters.partition_point(|it| (it.base.priority, Some(Reverse(it.age))) < nat_place),
        );
        let (raw, early) =
            early.split_at(early.partition_point(|it| it.base.priority <= CONNTRACK.into()));
        let mut run = |chains: &[&Attached<'_>], branches| {
            chains.iter().try_fold(branches, |branches, it| {
                self.base_chain(it, arrival, branches, ends)
            })
        };

        branches = run(raw, branches)?;
        for Branch { flow, .. } in &mut branches {
            if flow.tracking == Tracking::NotYet {
                flow.tracking = Tracking::New;
            }
        }
        branches = run(early, branches)?;
        if self.nat_age.is_some() && hook != Hook::Forward {
            let settled =
                |it: &Branch| it.flow.tracking != Tracking::New || it.flow.status.contains(done);
            for chain in nat {
                let open;
                (branches, open) = branches.into_iter().partition(settled);
                branches.extend(run(&[chain], open)?);
            }
            for Branch { flow, .. } in &mut branches {
                flow.status = flow.status | done;
            }
        }
        run(late, branches)
    }

    fn base_chain(
        &self,
        &Attached {
            table, chain, base, ..
        }: &Attached<'_>,
        arrival: Option<&str>,
        branches: Vec<Branch>,
        ends: &mut Vec<(Branch, Fate)>,
    ) -> Result<Vec<Branch>, Unknown> {
        let (host, packet, hook) = (self.host, self.packet, base.hook);
        let beside_conntrack = base.priority == CONNTRACK.into();
        let site = Site {
            host,
            packet,
            table,
            hook,
            arrival,
            beside_conntrack,
        };
        let mut accepted = Vec::new();
        for (mut branch, exit) in site.chain(&chain.name, chain.rules(), branches, 0)? {
            match exit {
                Exit::End(fate) => ends.push((branch, fate)),
                Exit::Return if base.policy == Policy::Drop => {
                    branch.trace.push(Arc::new(site.step(&chain.name, None)));
                    ends.push((branch, Fate::Dropped));
                }
                _ => accepted.push(branch),
            }
        }
        Ok(accepted)
    }
}
