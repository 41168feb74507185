//! What we cost another user of nftables, what it costs us, and how reads grow. The kernel's memory
//! is the whole machine's, so that should be quiet.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nftsvc::{Config, Dataplane, Frontend, Port, Service, Sources, Statistics};
use nftwire::prelude::*;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};

use crate::cluster::{self, Cluster, Kind, PORT, config};
use crate::record::timed;

/// Runs `work` while another thread repeats `step`.
fn beside<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                step();
            }
        });
        let result = work();
        done.store(true, Ordering::Relaxed);
        result
    })
}

/// A neighbour's transaction, which replaces all elements of its set.
fn reload(elements: u32) -> Transaction {
    let mut table = Table::new(Family::Ip, "other");
    let set = table.add_set(Set::new("list", ip::SADDR).size(500_000));
    let mut transaction = Transaction::new();
    transaction.add_table(&table);
    transaction.flush_set(&table, set.name());
    (0..elements).for_each(|it| _ = table[&set].insert(Ipv4Addr::from(it)));
    transaction.add_elements(&table, &table[&set]);
    transaction
}

/// Prints a figure alone, and beside a neighbour that swaps 2,000 elements ten times a second.
fn quiet_and_busy(what: &str, mut figure: impl FnMut() -> String) {
    let (mut neighbour, swap) = (Connection::open().unwrap(), reload(2_000));
    let quiet = figure();
    let step = || {
        neighbour.commit(&swap).unwrap();
        sleep(Duration::from_millis(100));
    };
    println!("| {what} | {quiet} | {} |", beside(step, figure));
}

/// The most that the kernel's unreclaimable memory grows by.
fn kernel_memory(work: impl FnOnce()) -> String {
    let mib = || {
        let all = std::fs::read_to_string("/proc/meminfo").unwrap();
        let line = all.lines().find(|it| it.starts_with("SUnreclaim")).unwrap();
        let kib: u64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        kib >> 10
    };
    // What was deleted before is freed in the background.
    sleep(Duration::from_secs(1));
    let (before, mut peak) = (mib(), 0);
    beside(|| peak = peak.max(mib()), work);
    format!("{} MiB", peak.saturating_sub(before))
}

fn start(config: Config, services: Vec<Service>) -> Dataplane {
    let mut dataplane = Dataplane::open(config).unwrap();
    dataplane.replace_all(services);
    drop(dataplane.commit().unwrap());
    dataplane
}

fn median_of_three(mut once: impl FnMut() -> Duration) -> String {
    let mut times = [(); 3].map(|()| once());
    times.sort();
    format!("{:.2?}", times[1])
}

fn restart(services: Vec<Service>) -> String {
    median_of_three(|| {
        let services = services.clone();
        timed(|| start(config(), services)).1
    })
}

fn clean_up() {
    Dataplane::options().cleanup(&config()).unwrap();
}

/// One turn of an embedder's loop.
fn tick(dataplane: &mut Dataplane) {
    let alarm = dataplane.descriptor().unwrap();
    poll(&mut [PollFd::new(&alarm, PollFlags::IN)], None).unwrap();
    assert!(dataplane.repair().unwrap().is_none());
}

fn processor_share(dataplane: &mut Dataplane) -> String {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    // The first ticks spend what was saved up.
    (0..4).for_each(|_| tick(dataplane));
    let (before, start) = (used(), Instant::now());
    (0..12).for_each(|_| tick(dataplane));
    let share = (used() - before).div_duration_f64(start.elapsed());
    format!("{:.2}%", 100.0 * share)
}

fn changes(dataplane: &mut Dataplane) -> String {
    let change = |pod| {
        sleep(Duration::from_millis(10));
        let endpoints = [cluster::endpoint(Kind::Plain, pod)];
        let id = cluster::id(0);
        (dataplane.set_endpoints(&id, Kind::Plain.protocol(), PORT, endpoints)).unwrap();
        let (report, took) = timed(|| dataplane.commit().unwrap());
        assert!(!report.was_full());
        took
    };
    let mut times = Vec::from_iter((1..200).map(change));
    times.sort();
    format!("{:.0?} / {:.0?}", times[100], times[198])
}

fn guarded(index: u32) -> Service {
    let range = |nth: u32| IpNet::new(Ipv4Addr::from((index * 1000 + 2 * nth) << 8).into(), 24);
    let sources = Sources::only((1..=500).map(|nth| range(nth).unwrap()));
    let frontend = Frontend::load_balancer(cluster::offset([172, 16, 0, 1], index));
    let port = Port::tcp(PORT).frontend(frontend.sources(sources));
    Service::new(cluster::id(index)).port(port.endpoint(cluster::endpoint(Kind::Plain, index)))
}

pub fn measure() {
    let plain = |services| Cluster::plain(services, 5).all();
    let (mut neighbour, list) = (Connection::open().unwrap(), reload(50_000));
    let mut reload = || kernel_memory(|| neighbour.commit(&list).unwrap());
    let (_, alone) = (reload(), reload());
    let mut dataplane = start(config(), plain(1_000));
    let beside_us = beside(|| tick(&mut dataplane), reload);
    println!(
        "\nA neighbour's reload takes {alone} of the kernel alone, and {beside_us} beside us."
    );

    println!("\n| | Quiet | Busy neighbour |\n| --- | --- | --- |");
    quiet_and_busy("Kernel memory, start with 30,000", || {
        clean_up();
        let services = plain(30_000);
        kernel_memory(|| dataplane = start(config(), services))
    });
    // The last start has heard of the neighbour, and would go on comparing.
    dataplane = start(config(), plain(30_000));
    quiet_and_busy("Processor, idle", || processor_share(&mut dataplane));
    quiet_and_busy("A change, median / worst", || changes(&mut dataplane));
    drop(dataplane);
    for services in [10_000, 100_000] {
        clean_up();
        drop(start(config(), plain(services)));
        quiet_and_busy(&format!("Restart with {services}"), || {
            restart(plain(services))
        });
    }

    println!("\n| Read | Services | Time |\n| --- | --- | --- |");
    for services in [10_000, 30_000, 100_000] {
        clean_up();
        let config = config().count_connections(true);
        drop(start(config.clone(), plain(services)));
        let read = || timed(|| Statistics::read(&mut neighbour, &config).unwrap()).1;
        println!("| Counters | {services} | {} |", median_of_three(read));
    }
    for services in [100, 1_000] {
        clean_up();
        let all = || (0..services).map(guarded).collect();
        drop(start(config(), all()));
        println!(
            "| Restart, 500 source ranges each | {services} | {} |",
            restart(all())
        );
    }
}
