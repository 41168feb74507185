//! A fault at each socket call of a start, a change and a repair, each with its flow clean-up.
//!
//! Every fault at every call takes minutes, and needs the variable `EVERY_FAULT`. Without it they
//! all hit the transaction and its answer, and take turns at a sample of the other calls.

use std::time::Duration;

use nftsvc::{Dataplane, Endpoint, Error, Frontend, Port, Service};
use nftwire::conntrack::Filter;
use nftwire::{Chain, Connection, Family, IpVersion, Table, Transaction};
use testkit::inject::{Answer, Call, intercept};
use testkit::net::{Address, Network, Transport};

use crate::fixtures::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// A signal interrupts the call.
    Signal,
    /// The call fails.
    Error(i32),
    /// The call fails, and so do all after it.
    Outage,
    /// The kernel refuses the last message, after it has worked through the others.
    Refusal,
    /// The send buffer may not grow from now on.
    SmallSendBuffer,
    /// Another table changes, which interrupts a dump and ends the generation.
    Neighbour,
    /// The same, with the smallest receive buffers from now on.
    Overflow,
    /// Somebody deletes one of our tables, likewise.
    UnheardEdit,
}

impl Fault {
    fn at(call: &Call) -> Vec<Self> {
        let grows = call.sets(libc::SO_SNDBUFFORCE);
        let special = [
            (Self::Signal, call.sends() || call.receives()),
            (Self::Refusal, call.sends()),
            (Self::SmallSendBuffer, grows),
        ];
        let special = special.into_iter().filter(|fault| fault.1).map(|f| f.0);
        let errors = [libc::ENOMEM, libc::ENOBUFS].map(Self::Error);
        let general = [
            Self::Outage,
            Self::Neighbour,
            Self::Overflow,
            Self::UnheardEdit,
        ];
        special.chain(errors).chain(general).collect()
    }
}

/// Finds a call again in another trial, where a dump may take more datagrams or fewer.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Place {
    sends: usize,
    receives: bool,
    /// Its number among the calls of its sort since the last send.
    number: usize,
}

impl Place {
    fn of(calls: &[Call], step: usize) -> Self {
        let (receives, calls) = (calls[step].receives(), &calls[..=step]);
        let since = calls.iter().rev().take_while(|call| !call.sends());
        Self {
            sends: calls.iter().filter(|call| call.sends()).count(),
            receives,
            number: since.filter(|call| call.receives() == receives).count(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Start,
    Change,
    /// One of many elements.
    BulkChange,
    Repair,
}

/// The frontend of a UDP Service that moves, one that goes and one that stays.
const FRONTENDS: [&str; 3] = ["10.96.0.1:53", "[fd00:96::2]:53", "10.96.0.3:53"];

fn services(work: Work, new: bool) -> Vec<Service> {
    let dns = |index: usize, endpoint: &str| {
        let frontend = Frontend::cluster_ip(FRONTENDS[index].address().ip());
        let port = Port::udp(53).frontend(frontend);
        Service::new(FRONTENDS[index]).port(port.endpoint(Endpoint::local(endpoint.address())))
    };
    let sticky = plain(4, 1..3).affinity(Duration::from_secs(60));
    let mut services = vec![dns(2, "10.244.1.3:53"), sticky];
    if new {
        services.push(dns(0, "10.244.1.9:53"));
        services.push(guarded(6, &["198.51.100.0/24"]));
        services.extend((work != Work::Change).then(|| plain(5, 1..70)));
    } else {
        services.extend([dns(0, "10.244.1.1:53"), dns(1, "[fd00:244:1::2]:53")]);
    }
    services
}

struct Bench {
    work: Work,
    network: Network,
    kernel: Connection,
    /// The tables that each trial begins with.
    start: Vec<Table>,
}

/// What a trial saw.
struct Trial {
    calls: Vec<Call>,
    /// The positions among them of the calls that send a transaction, if no fault was injected.
    batches: Vec<usize>,
    injected: bool,
    committed: Result<(), Error>,
    cleaned: bool,
    /// The tables after the work, and after one more commit.
    tables: [Vec<Table>; 2],
}

impl Bench {
    fn tables(&mut self) -> Vec<Table> {
        let mut tables = self.kernel.ruleset().unwrap();
        tables.retain(|table| table.name() == "nftsvc");
        // These tell of the past. What they are for shows in the flows.
        let records = tables
            .iter_mut()
            .flat_map(|it| it.set_mut("former-endpoints"));
        records.for_each(|set| set.clear());
        tables.sort_by_key(|table| table.family() == Family::Ip6);
        tables
    }

    fn restore(&mut self) {
        let mut transaction = Transaction::new();
        for table in self.kernel.tables().unwrap() {
            transaction.delete_table(table.family(), table.name());
        }
        // It comes first in dumps, so that a change to it moves what follows.
        transaction.reconcile(None, &neighbour());
        self.start
            .iter()
            .for_each(|table| transaction.reconcile(None, table));
        self.kernel.commit(&transaction).unwrap();
    }

    /// Brings the kernel and a dataplane to where the work begins.
    fn prepare(&mut self) -> (Option<Dataplane>, [u16; 3]) {
        self.restore();
        let dataplane = (self.work != Work::Start).then(|| {
            let mut dataplane = intercept(open, with_small_send_buffers);
            dataplane.replace_all(services(self.work, false));
            commit(&mut dataplane).into_flow_cleanup().run().unwrap();
            dataplane.replace_all(services(self.work, true));
            dataplane
        });
        let ports = FRONTENDS.map(|to| {
            let from = ["10.244.9.9", "fd00:244:9::9"][usize::from(to.address().is_ipv6())];
            let flow = self.network.hold(Transport::Udp, from, to);
            assert!(flow.ping().endpoint().is_some());
            flow.source().port()
        });
        if self.work == Work::Repair {
            let mut damage = Transaction::new();
            damage.add_chain(&self.start[1], &Chain::new("stray"));
            self.kernel.commit(&damage).unwrap();
        }
        (dataplane, ports)
    }

    fn trial(&mut self, fault: Option<(Place, Fault)>) -> Trial {
        let (mut dataplane, ports) = self.prepare();
        let (work, kernel) = (self.work, &mut self.kernel);
        let start = || {
            let mut dataplane = Dataplane::open(config())?;
            dataplane.replace_all(services(work, true));
            Ok::<_, Error>(dataplane)
        };
        let run = || {
            let report = match &mut dataplane {
                None => dataplane.insert(start()?).commit()?,
                Some(dataplane) if work == Work::Repair => dataplane.repair()?.expect("a repair"),
                Some(dataplane) => dataplane.commit()?,
            };
            Ok(report.into_flow_cleanup().run().is_ok())
        };
        let (mut calls, mut batches, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
        let mut injected = false;
        let result = intercept(run, |call| {
            with_small_send_buffers(call);
            let step = calls.len();
            calls.push(call);
            if call.sends() && fault.is_none() {
                call.rewrite(|messages| batches.extend(is_batch(messages).then_some(step)));
            }
            let Some((place, fault)) = fault else {
                return Answer::Proceed;
            };
            let is_later = injected;
            if !is_later && matches!(fault, Fault::Overflow | Fault::UnheardEdit) {
                sockets.extend(call.socket());
            }
            injected |= Place::of(&calls, step) == place;
            if !injected {
                return Answer::Proceed;
            }
            match fault {
                Fault::Outage => return Answer::Fail(libc::ENOMEM),
                Fault::SmallSendBuffer if call.sets(libc::SO_SNDBUFFORCE) => {
                    return Answer::Fail(libc::EPERM);
                }
                Fault::SmallSendBuffer if call.sets(libc::SO_SNDBUF) => return Answer::Ignore,
                _ if is_later => {}
                Fault::Signal => return Answer::Fail(libc::EINTR),
                Fault::Error(errno) => return Answer::Fail(errno),
                Fault::Refusal => call.rewrite(|messages| {
                    let last = messages.len() - 1 - usize::from(is_batch(messages));
                    // A type that its subsystem does not have.
                    let kind = kind(messages[last]) | 0xff;
                    messages[last][4..6].copy_from_slice(&kind.to_ne_bytes());
                }),
                _ => {
                    for socket in sockets.drain(..) {
                        socket.set_recv_buffer_size(0).unwrap();
                    }
                    let mut others = Transaction::new();
                    others.delete_table(Family::Ip, "neighbour");
                    if fault == Fault::UnheardEdit {
                        others.delete_table(Family::Ip, "nftsvc");
                    }
                    kernel.commit(&others).unwrap();
                }
            }
            Answer::Proceed
        });
        let after = self.tables();

        let mut dataplane = dataplane.unwrap_or_else(|| start().unwrap());
        let next = dataplane
            .commit()
            .and_then(|report| report.into_flow_cleanup().run());
        next.unwrap_or_else(|error| panic!("after {fault:?}: {error}"));
        let conntrack = self.kernel.conntrack().unwrap();
        let flows = [IpVersion::V4, IpVersion::V6]
            .into_iter()
            .flat_map(|version| conntrack.flows(&Filter::new(version)).unwrap());
        let flows: Vec<_> = flows.map(Result::unwrap).collect();
        conntrack.delete(&flows).unwrap();
        let tracked = |port| flows.iter().any(|f| f.original().source().port() == port);
        assert_eq!(
            ports.map(tracked),
            [false, false, true],
            "flows after {fault:?}"
        );
        Trial {
            calls,
            batches,
            injected,
            cleaned: matches!(result, Ok(true)),
            committed: result.map(drop),
            tables: [after, self.tables()],
        }
    }
}

fn neighbour() -> Table {
    let mut table = Table::new(Family::Ip, "neighbour");
    (0..100).for_each(|number| _ = table.add_chain(Chain::new(format!("c{number}"))));
    table
}

/// Gives each new socket the least that the kernel allows, so that growing it is among the calls.
fn with_small_send_buffers(call: Call) -> Answer {
    if call.binds() {
        call.socket().unwrap().set_send_buffer_size(0).unwrap();
    }
    Answer::Proceed
}

fn kind(message: &[u8]) -> u16 {
    u16::from_ne_bytes([message[4], message[5]])
}

fn is_batch(messages: &[&mut [u8]]) -> bool {
    i32::from(kind(messages[0])) == libc::NFNL_MSG_BATCH_BEGIN
}

fn sweep(work: Work) {
    drop(running(services(work, false)));
    let mut bench = Bench {
        work,
        network: Network::new(),
        kernel: Connection::open().unwrap(),
        start: Vec::new(),
    };
    bench.start = bench.tables();
    drop(bench.prepare());
    let old = bench.tables();
    let clean = bench.trial(None);
    let ([new, _], &[batch]) = (&clean.tables, &clean.batches[..]) else {
        panic!("not one transaction");
    };
    assert!(clean.cleaned && *new != old);

    let every = std::env::var_os("EVERY_FAULT").is_some();
    let stride = clean.calls.len().div_ceil(12) | 1;
    let (mut trials, mut failures) = (0, 0);
    for (step, call) in clean.calls.iter().enumerate() {
        let (place, mut faults) = (Place::of(&clean.calls, step), Fault::at(call));
        if !every && step != batch && step != batch + 1 {
            let turn = faults[trials % faults.len()];
            faults.retain(|&fault| fault == turn && step % stride == 0);
        }
        for fault in faults {
            let trial = bench.trial(Some((place, fault)));
            let [after, finally] = &trial.tables;
            let case = format!(
                "{fault:?} at call {step}, sent at {batch}: {:?}",
                trial.committed
            );
            let may_lack = place.receives && place.number > 1;
            assert!(trial.injected || may_lack, "never reached: {case}");
            assert!(finally == new, "no convergence: {case}");
            let answer_lost = step == batch + 1 && matches!(fault, Fault::Error(_) | Fault::Outage);
            let expected = if trial.committed.is_ok() || answer_lost {
                new
            } else {
                &old
            };
            assert!(
                after == expected || fault == Fault::UnheardEdit,
                "wrong state: {case}"
            );
            if matches!(fault, Fault::Signal | Fault::Neighbour) {
                assert!(trial.cleaned, "it showed: {case}");
            }
            trials += usize::from(trial.injected);
            failures += usize::from(!trial.cleaned);
        }
    }
    println!(
        "{work:?}: {} calls, {trials} trials, {failures} errors",
        clean.calls.len()
    );
    assert!(failures > 0);
}

#[test]
fn at_each_call_of_a_start() {
    sweep(Work::Start);
}

#[test]
fn at_each_call_of_a_change() {
    sweep(Work::Change);
}

#[test]
fn at_each_call_of_a_bulk_change() {
    sweep(Work::BulkChange);
}

#[test]
fn at_each_call_of_a_repair() {
    sweep(Work::Repair);
}
