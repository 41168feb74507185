//! A network policy: pods that a policy selects take only the connections that it allows.
//!
//! `cargo run --example network_policy`. With `-- --here` it adds the table `inet pods`, which
//! filters what the machine forwards to 10.244.1.2 and fd00:244::2.

mod stage;

use std::net::IpAddr;
use std::ops::RangeInclusive;

use nftwire::prelude::*;
use nftwire::{CounterId, CtLabels, Flowtable, Object, Position, Update, UpdateKind};
use stage::Result;
use testkit::net::Transport::{Tcp, Udp};

/// Connections that a pod takes.
struct Allowed {
    pod: IpAddr,
    from: IpNet,
    protocol: Proto,
    ports: RangeInclusive<u16>,
}

/// The most connections that one client may have to the selected pods.
const CONNECTIONS: u32 = 3;

fn policy(allowed: &[Allowed]) -> Result<Table> {
    let mut table = Table::new(Family::Inet, "pods");
    let when = |condition| Rule::new().when(condition);
    // A label takes no bit of the marks, which other programs compete for.
    let judged = CtLabels::bit(100).ok_or("there are 128 labels")?;
    let denied = table.add_counter("denied");

    // It runs after destination NAT, so it sees the pod behind a Service.
    let forward = table.add_chain(Chain::filter("forward", Hook::Forward, Priority::FILTER));
    table[&forward].push(when(ct::LABEL.any_of(judged)).accept());
    table[&forward].push(when(ct::STATE.any_of(CtState::RELATED)).accept());
    for version in [IpVersion::V4, IpVersion::V6] {
        let name = |what: &str| format!("{what}-{}", version.family());
        let key = (version.daddr(), version.saddr(), ct::PROTOCOL, th::DPORT);
        let selected = table.add_set(Set::new(name("selected"), version.daddr()));
        let open = table.add_set(Set::new(name("open"), &key).intervals());
        let clients = table.add_set(
            Set::new(name("clients"), version.saddr())
                .dynamic()
                .size(65_535),
        );
        for Allowed {
            pod,
            from,
            protocol,
            ports,
        } in allowed.iter().filter(|it| IpVersion::of(it.pod) == version)
        {
            table[&selected].insert(*pod);
            let (first, last) = (
                (*pod, from.network(), *protocol, *ports.start()),
                (*pod, from.broadcast(), *protocol, *ports.end()),
            );
            table[&open].insert_range(first..=last);
        }
        let to_selected = when(version.daddr().in_set(&selected));
        let greedy = Update::new(UpdateKind::Add, &clients, version.saddr())
            .each(Rule::new().ct_count_over(CONNECTIONS));
        let judge = table.add_chain(Chain::new(name("judge")));
        table[&judge].extend([
            when(key.in_set(&open)).change(greedy).reject(),
            when(key.in_set(&open)).ret(),
            Rule::new().count_in(&denied).drop(),
        ]);
        table[&forward].push(to_selected.jump(&judge));
    }
    table[&forward].push(Rule::new().set(ct::LABEL, judged));
    Ok(table)
}

/// The policy, with connections that it has allowed on a fast path past all rules.
fn with_fast_path(mut table: Table) -> Table {
    let fast = table.add_named(Object::flowtable(
        "allowed",
        Flowtable::new(["eth0", "pods0"]),
    ));
    let chain = table.add_chain(Chain::filter(
        "accelerate",
        Hook::Forward,
        Priority::FILTER + 1,
    ));
    table[&chain].push(
        Rule::new()
            .when(ct::STATE.any_of(CtState::ESTABLISHED))
            .apply(&fast),
    );
    table
}

fn main() -> std::process::ExitCode {
    stage::run(|stage| {
        let allow = |pod: &str, from: &str, protocol, ports| -> Result<Allowed> {
            Ok(Allowed {
                pod: pod.parse()?,
                from: from.parse()?,
                protocol,
                ports,
            })
        };
        let table = policy(&[
            allow("10.244.1.2", "203.0.113.0/24", Proto::TCP, 8000..=8099)?,
            allow("10.244.1.2", "10.244.0.0/16", Proto::UDP, 53..=53)?,
            allow("fd00:244::2", "2001:db8::/64", Proto::TCP, 443..=443)?,
        ])?;
        let mut connection = Connection::open()?;
        connection.reconcile(&table)?;
        println!("{table:#}");
        let Some(stage) = stage else { return Ok(()) };
        if let Err(error) = connection.reconcile(&with_fast_path(table.clone())) {
            println!("Going on without a fast path: {error}");
        }

        stage.send(Tcp, "203.0.113.7", "10.244.1.2:8080");
        stage.send(Tcp, "203.0.113.7", "10.244.1.2:22");
        stage.send(Tcp, "198.51.100.7", "10.244.1.2:8080");
        stage.send(Tcp, "198.51.100.7", "10.244.1.3:22");
        stage.send(Tcp, "2001:db8::7", "[fd00:244::2]:443");
        stage.send(Udp, "2001:db8::7", "[fd00:244::2]:443");

        println!("\nA client may have {CONNECTIONS} connections.");
        (0..=CONNECTIONS).for_each(|_| stage.send(Udp, "10.244.2.2", "10.244.1.2:53"));

        println!(
            "\nAn operator is let in for a moment, by a rule that is then deleted by its handle."
        );
        let operator = Rule::new()
            .when(ip::SADDR.eq("198.51.100.7".parse::<IpAddr>()?))
            .accept();
        let mut transaction = Transaction::new();
        transaction.insert_rule(&table, "forward", Position::First, operator);
        let handles = connection.commit_with_handles(&transaction)?;
        stage.send(Tcp, "198.51.100.7", "10.244.1.2:22");
        transaction.clear();
        transaction.delete_rule(&table, "forward", handles[0]);
        connection.commit(&transaction)?;
        stage.send(Tcp, "198.51.100.7", "10.244.1.2:22");

        for when in ["so far", "since then"] {
            let denied = connection
                .reset_object(&table, &CounterId::new("denied"))?
                .counter();
            println!(
                "{} packets were denied {when}.",
                denied.unwrap_or_default().packets
            );
        }
        Ok(())
    })
}
