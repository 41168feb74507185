//! The loop: its handles, retries, repairs, second datapaths and end.

use std::io::{PipeReader, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use nftsvc::driver::{Datapath, Driver, Hooks};
use nftsvc::{
    Change, Config, Dataplane, Endpoint, ErrorKind, Frontend, IpVersion, Policy, Port, ProblemKind,
    Report, Service,
};
use nftwire::{Connection, memory::Ruleset};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use testkit::net::{Network, Transport};

use crate::fixtures::*;

const PATIENCE: Duration = Duration::from_secs(30);

fn in_memory(config: Config) -> (Ruleset, Driver) {
    let ruleset = Ruleset::new();
    let options = Dataplane::options().connection(Connection::in_memory(&ruleset));
    (ruleset, Driver::new(options.open(config).unwrap()).unwrap())
}

fn turn(driver: &mut Driver) {
    assert!(driver.turn(&mut ()).unwrap().is_continue());
}

#[track_caller]
fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Tells of each call, and wants a commit for each `c` in its pipe.
struct Recorder {
    name: &'static str,
    log: Sender<String>,
    news: PipeReader,
    upkeep: Option<Instant>,
}

impl Recorder {
    fn new(name: &'static str, log: &Sender<String>) -> (Self, std::io::PipeWriter) {
        let ((news, writer), log) = (std::io::pipe().unwrap(), log.clone());
        let upkeep = None;
        (
            Self {
                name,
                log,
                news,
                upkeep,
            },
            writer,
        )
    }

    fn tell(&self, what: &str) {
        _ = self.log.send(format!("{} {what}", self.name));
    }
}

impl Datapath for Recorder {
    fn withdraw(&mut self, changes: &[Change]) {
        self.tell(&format!("withdraws {}", changes.len()));
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        match report {
            Some(_) => self.tell(&format!("publishes {}", dataplane.routes().count())),
            None => self.tell("hears of a failure"),
        }
    }

    fn lease_renewed(&mut self, _: &Config) {
        self.tell("renews");
    }

    fn upkeep(&mut self, _: &Dataplane) -> bool {
        if self.upkeep.take_if(|due| *due <= Instant::now()).is_some() {
            self.tell("is on time");
        }
        let mut byte = [0];
        if is_readable(self.news.as_fd(), Duration::ZERO) {
            self.news.read_exact(&mut byte).unwrap();
            self.tell("has news");
        }
        byte == *b"c"
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.news.as_fd()]
    }

    fn next_upkeep(&self) -> Option<Instant> {
        self.upkeep
    }
}

fn is_readable(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    let within = Timespec::try_from(within).unwrap();
    poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        Some(&within),
    ) == Ok(1)
}

#[track_caller]
fn expect(log: &Receiver<String>, lines: &[&str]) {
    let heard = lines.iter().map(|_| log.recv_timeout(PATIENCE).unwrap());
    assert_eq!(Vec::from_iter(heard), lines);
}

#[test]
fn calls_before_a_turn_share_a_commit_and_each_hears_of_its_own_problems() {
    let (ruleset, mut driver) = in_memory(config());
    let handle = driver.handle();
    turn(&mut driver);
    assert_eq!(
        (ruleset.tables(), handle.health().waiting()),
        (vec![], None)
    );

    let rival = Service::new("z").port(port(1, [2]));
    let (mut first, second) = (handle.upsert(plain(1, [1])), handle.upsert(&rival));
    let mut context = Context::from_waker(Waker::noop());
    assert!(
        std::pin::Pin::new(&mut first)
            .poll(&mut context)
            .is_pending()
    );
    assert!(handle.health().waiting().is_some());
    assert!(is_readable(driver.descriptor(), Duration::ZERO));
    turn(&mut driver);
    let polled = std::pin::Pin::new(&mut first).poll(&mut context);
    assert!(matches!(polled, Poll::Ready(Ok(problems)) if problems.is_empty()));
    let conflict = second.wait().unwrap();
    assert_eq!(conflict[0].kind(), ProblemKind::Conflict);
    assert_eq!(
        (handle.health().commits(), handle.health().waiting()),
        (1, None)
    );

    // It is not planned again, and its problem still stands.
    let again = handle.upsert(rival);
    turn(&mut driver);
    assert_eq!(again.wait().unwrap(), conflict);

    let winner = handle.upsert(Service::new("a").port(port(1, [3])));
    turn(&mut driver);
    assert_eq!(winner.wait().unwrap()[0].service(), Some("svc-1"));
}

#[test]
fn health_tells_of_a_driver_that_has_died() {
    let handle = in_memory(config()).1.spawn().unwrap();
    assert!(!handle.health().has_stopped());
    assert!(
        handle
            .inspect(|_| panic!("in the embedder's code"))
            .wait()
            .is_err()
    );
    eventually(|| handle.health().has_stopped());
}

#[test]
fn a_look_for_edits_does_not_bring_a_paced_commit_forward() {
    struct Slow;
    impl Hooks for Slow {
        fn stage(&mut self, _: &mut Dataplane) {
            std::thread::sleep(Duration::from_millis(150));
        }
    }
    let mut driver = in_memory(config()).1.pace(PATIENCE);
    let (handle, mut starts) = (driver.handle(), Vec::new());
    while starts.len() < 14 {
        driver.ask_for_commit();
        let now = Instant::now();
        assert!(driver.turn(&mut Slow).unwrap().is_continue());
        match handle.health().waiting() {
            None => starts.push(now),
            Some(_) => assert!(is_readable(driver.descriptor(), PATIENCE)),
        }
    }
    // Each costs 600 ms or more, and eight are on credit.
    assert!(starts[13] - starts[0] > Duration::from_millis(3000));
}

#[test]
fn many_threads_lose_no_change_and_a_flush_is_repaired() {
    let handle = Driver::new(running([])).unwrap().spawn().unwrap();
    std::thread::scope(|scope| {
        for number in 1..=8 {
            let handle = handle.clone();
            scope.spawn(move || {
                for pod in 1..=20 {
                    let answer = handle.upsert(plain(number, [number * 100 + pod]));
                    assert_eq!(answer.wait().unwrap(), []);
                }
            });
        }
    });
    handle.remove(plain(8, []).id()).wait().unwrap();
    let network = Network::new();
    let reached = |number| {
        let to = (IpAddr::from(vip(number)), 80);
        network.open(Transport::Tcp, "10.244.9.9", to).endpoint()
    };
    let last = |number: u32| (number < 8).then(|| pods([number * 100 + 20])[0].address());
    (1..=8).for_each(|number| assert_eq!(reached(number), last(number)));
    for repairs in 1..=2 {
        testkit::nft("flush ruleset");
        eventually(|| handle.health().repairs() == repairs);
        assert_eq!(reached(1), last(1));
    }
}

#[test]
fn a_failed_change_is_told_and_tried_again_unasked() {
    let (ruleset, driver) = in_memory(config());
    let handle = driver.spawn().unwrap();
    handle.replace_all([plain(1, [1])]).wait().unwrap();
    (0..3).for_each(|_| ruleset.fail_next_commit(nftwire::ErrorKind::PermissionDenied));
    let failure = handle.upsert(plain(2, [1])).wait().unwrap_err();
    assert!(failure.is_pending());
    assert_eq!(failure.error().unwrap().kind(), ErrorKind::PermissionDenied);
    eventually(|| handle.health().waiting().is_none());
    assert_eq!(handle.health().failures(), 3);
    assert_eq!(handle.inspect(|it| it.routes().count()).wait().unwrap(), 2);
}

#[test]
fn a_first_commit_that_can_never_succeed_ends_the_driver() {
    let (ruleset, driver) = in_memory(config());
    ruleset.fail_next_commit(nftwire::ErrorKind::PermissionDenied);
    let handle = driver.handle();
    let answer = handle.upsert(plain(1, [1]));
    for failure in [driver.run(&mut ()).unwrap_err(), answer.wait().unwrap_err()] {
        assert!(!failure.is_pending());
        assert_eq!(failure.error().unwrap().kind(), ErrorKind::PermissionDenied);
    }
    let later = handle.remove("any").wait().unwrap_err();
    assert_eq!(later.to_string(), "the driver has stopped");
}

#[test]
fn a_stop_commits_what_is_pending_and_waits_for_its_flows() {
    let dns = |pod| {
        let port = Port::udp(53).frontend(Frontend::cluster_ip(vip(1)));
        Service::new("dns").port(port.endpoints(pods([pod])))
    };
    let (sender, deleted) = mpsc::channel();
    let driver = Driver::new(running([dns(1)])).unwrap();
    let driver = driver.on_cleaned(move |cleaned, _| {
        std::thread::sleep(Duration::from_millis(100));
        sender.send(cleaned.total()).unwrap();
    });
    let network = Network::new();
    let flow = network.hold(Transport::Udp, "10.244.9.9", (IpAddr::from(vip(1)), 53));
    assert_eq!(flow.ping().endpoint(), Some(pods([1])[0].address()));

    let handle = driver.handle();
    drop(handle.upsert(dns(2)));
    let (stopped, late) = (handle.stop(), handle.upsert(dns(3)));
    driver.spawn().unwrap();
    stopped.wait().unwrap();
    assert_eq!(deleted.try_recv(), Ok(1));
    assert_eq!(flow.ping().endpoint(), Some(pods([2])[0].address()));
    assert!(!late.wait().unwrap_err().is_pending());
}

#[test]
fn datapaths_all_withdraw_before_the_commit_and_publish_after_it() {
    let (ruleset, driver) = in_memory(config());
    let (sender, log) = mpsc::channel();
    let ((mut a, _open), (b, mut news)) =
        (Recorder::new("a", &sender), Recorder::new("b", &sender));
    a.upkeep = Some(Instant::now() + Duration::from_millis(20));
    let handle = driver.datapath(a).datapath(b).spawn().unwrap();
    expect(&log, &["a is on time"]);

    // Upkeep cannot bring about the first commit.
    news.write_all(b"c").unwrap();
    expect(&log, &["b has news"]);
    drop(handle.upsert(plain(1, [1])));
    expect(
        &log,
        &[
            "a withdraws 1",
            "b withdraws 1",
            "a publishes 1",
            "b publishes 1",
        ],
    );
    news.write_all(b"-c").unwrap();
    expect(&log, &["b has news", "b has news"]);
    expect(
        &log,
        &[
            "a withdraws 0",
            "b withdraws 0",
            "a publishes 1",
            "b publishes 1",
        ],
    );

    ruleset.fail_next_commit(nftwire::ErrorKind::PermissionDenied);
    drop(handle.upsert(plain(2, [1])));
    expect(&log, &["a withdraws 1", "b withdraws 1"]);
    expect(&log, &["a hears of a failure", "b hears of a failure"]);
    expect(
        &log,
        &[
            "a withdraws 1",
            "b withdraws 1",
            "a publishes 2",
            "b publishes 2",
        ],
    );
}

#[test]
fn the_lease_is_renewed_for_datapaths_too() {
    testkit::isolate();
    let dataplane = Dataplane::open(config().lease(Duration::from_secs(1))).unwrap();
    let (sender, log) = mpsc::channel();
    let (a, _open) = Recorder::new("a", &sender);
    let handle = Driver::new(dataplane).unwrap().datapath(a).spawn().unwrap();
    drop(handle.upsert(plain(1, [1])));
    expect(
        &log,
        &["a withdraws 1", "a publishes 1", "a renews", "a renews"],
    );
    handle.stop().wait().unwrap();
}

#[test]
fn a_paced_loop_of_ones_own_stages_once_for_many_requests() {
    struct Counting(u32);
    impl Hooks for Counting {
        fn stage(&mut self, dataplane: &mut Dataplane) {
            self.0 += 1;
            dataplane.upsert(plain(1, [self.0]));
        }
    }
    let (mut driver, mut hooks) = (in_memory(config()).1.pace(PATIENCE), Counting(0));
    let (handle, mut asked) = (driver.handle(), 0);
    while asked < hooks.0 + 100 || handle.health().waiting().is_none() {
        assert!(asked < 10_000, "no request waited");
        asked += 1;
        driver.ask_for_commit();
        assert!(driver.turn(&mut hooks).unwrap().is_continue());
    }
    let staged = hooks.0;
    while handle.health().waiting().is_some() {
        assert!(is_readable(driver.descriptor(), PATIENCE));
        assert!(driver.turn(&mut hooks).unwrap().is_continue());
    }
    assert_eq!(hooks.0, staged + 1);
}

#[test]
fn local_endpoints_are_counted_while_a_local_frontend_is_served() {
    let handle = in_memory(config()).1.spawn().unwrap();
    let web = |policy, count: u8| {
        let port = Port::tcp(80).frontend(Frontend::load_balancer([192, 0, 2, 1]).policy(policy));
        let local = (1..=count).map(|pod| Endpoint::local(([10, 244, 1, pod], 80)));
        Service::new("web").port(port.endpoints(local).endpoints(pods([1])))
    };
    let after = |service| {
        handle.upsert(service).wait().unwrap();
        assert_eq!(handle.local_endpoints("web", IpVersion::V6), None);
        handle.local_endpoints("web", IpVersion::V4)
    };
    assert_eq!(after(web(Policy::Local, 2)), Some(2));
    assert_eq!(after(web(Policy::Local, 1).invalid("a", "b")), Some(2));
    assert_eq!(after(web(Policy::Local, 0)), Some(0));
    assert_eq!(after(web(Policy::Cluster, 1)), None);
    assert_eq!(after(web(Policy::Local, 1)), Some(1));
    handle.remove("web").wait().unwrap();
    assert_eq!(handle.local_endpoints("web", IpVersion::V4), None);
}
