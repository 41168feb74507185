//! Attaching, adopting, replacing, lapsing and removing.

use std::fs;
use std::path::Path;
use std::time::Duration;

use aya::programs::{Xdp, XdpMode};
use nftsvc::Config;
use nftsvc_bpf::direct::{self, DirectReturn, Reason};
use nftsvc_bpf::{ErrorKind, SocketLb};
use testkit::cgroup;

use super::connections::{connect, exchange, nodes};
use super::rig::*;

const PINS: &str = "/sys/fs/bpf/nftsvc";

#[test]
fn a_restart_adopts_the_program_and_an_upgrade_replaces_it_and_both_keep_the_flows() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, true);
        cluster.tell(1, &Web::with(&[0, 1, 0]));
        let table = fs::read_dir(PINS).unwrap().next().unwrap().unwrap().path();
        let web = Web::with(&[0, 1, 9]);
        [2, 3].into_iter().for_each(|node| cluster.tell(node, &web));
        let (held, first) = (connect(&cluster, 10), cluster.program_id(1));
        cluster.stop(1);
        cluster.tell(1, &web);
        assert_eq!(cluster.program_id(1), first);
        exchange(&held);

        // Another release's program has another fingerprint.
        cluster.stop(1);
        let pins = fs::read_dir(table.join("xdp"))
            .unwrap()
            .map(|it| it.unwrap().path());
        let pin = pins.into_iter().find(|it| !it.is_dir()).unwrap();
        fs::rename(&pin, format!("{}0", pin.display())).unwrap();
        cluster.tell(1, &web);
        assert!(cluster.program_id(1) != first && pin.exists());
        exchange(&held);

        cluster.stop(1);
        cluster.options = cluster.options.clone().generic(true);
        cluster.tell(1, &web);
        assert!(cluster.status(1).interfaces().eq([("eth0", false)]));
        exchange(&held);
    });
}

#[test]
fn another_program_is_named_and_never_replaced() {
    cgroup::test(|_| {
        let cluster = Cluster::new(1, false);
        let object = aya::include_bytes_aligned!("../../../programs/traffic.o");
        for mode in [XdpMode::Skb, XdpMode::Driver] {
            let mut ebpf = aya::Ebpf::load(object).unwrap();
            let theirs: &mut Xdp = ebpf.program_mut("sink").unwrap().try_into().unwrap();
            theirs.load().unwrap();
            cluster.on(1, || theirs.attach("eth0", mode)).unwrap();
            let id = theirs.info().unwrap().id();
            let (options, names) = (&cluster.options, ["pods0", "eth0"]);
            for error in cluster.on(1, || {
                [
                    options.check(names, &cluster.config).err(),
                    options.open(names, &cluster.config).err(),
                ]
            }) {
                let error = error.unwrap();
                let text = format!(
                    "cannot use the interface eth0: it has another XDP program, sink with id {id}"
                );
                assert_eq!(
                    (error.kind(), error.to_string()),
                    (ErrorKind::Interface, text)
                );
            }
            assert_eq!(cluster.program_id(1), Some(id));
            assert!(!cluster.ip(1, "link show pods0").contains("xdp") && !Path::new(PINS).exists());
        }
    });
}

#[test]
fn a_wrong_interface_or_a_second_writer_is_refused() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(1, false);
        cluster.tell(1, &Web::with(&[1]));
        let open =
            |cluster: &Cluster, name| cluster.on(1, || DirectReturn::open([name], &Config::new()));
        assert_eq!(open(&cluster, "eth0").unwrap_err().kind(), ErrorKind::Busy);
        cluster.stop(1);
        for (name, cause) in [
            ("eth9", "eth9: there is none"),
            ("", "there is none"),
            ("eth0\0", "there is none"),
            ("a-name-that-is-too-long", "there is none"),
            ("lo", "lo: it is a tunnel, or not Ethernet"),
        ] {
            let error = open(&cluster, name).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Interface);
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert_eq!(cluster.status(1).frontends().len(), 4);
    });
}

#[test]
fn the_program_lapses_with_the_lease_until_the_next_commit() {
    cgroup::test(|_| {
        let web = Web::with(&[1, 1]);
        let mut cluster = Cluster::serving(2, false, &web);
        let mut lease = |seconds| {
            cluster.stop(1);
            cluster.config = Config::new().lease(Duration::from_secs(seconds));
            cluster.tell(1, &web);
            std::thread::sleep(Duration::from_millis(if seconds == 1 { 1100 } else { 0 }));
            let reached = nodes(&connect(&cluster, 15));
            (
                cluster.status(1).has_lapsed(),
                reached,
                cluster.left(1, Reason::Lapsed) > 0,
            )
        };
        assert_eq!(lease(3600), (false, vec![1, 2], false));
        assert_eq!(lease(1), (true, vec![1], true));
        assert_eq!(lease(3600), (false, vec![1, 2], true));
    });
}

#[test]
fn each_kind_of_program_is_removed_without_the_other() {
    cgroup::test(|cgroup| {
        let (mut cluster, config) = (Cluster::new(1, false), Config::new());
        cluster.tell(1, &Web::with(&[1]));
        cluster.stop(1);
        cluster.on(1, || {
            assert!(!nftsvc_bpf::remove(&config).unwrap());
            drop(SocketLb::open(cgroup, &config).unwrap());
            assert!(nftsvc_bpf::remove(&config).unwrap());
            assert_eq!(
                direct::status(&config).unwrap().unwrap().frontends().len(),
                4
            );

            let _sockets = SocketLb::open(cgroup, &config).unwrap();
            drop(cluster.options.open(["pods0"], &config).unwrap());
            assert_eq!(cluster.program_id(1), None);
            assert!(direct::remove(&config).unwrap() && !direct::remove(&config).unwrap());
            assert!(!cluster.ip(1, "link").contains("xdp"));
            assert!(direct::status(&config).unwrap().is_none());
            assert!(nftsvc_bpf::remove(&config).unwrap() && !Path::new(PINS).exists());
        });
    });
}

#[test]
fn an_interface_that_is_made_anew_gets_the_program_again() {
    cgroup::test(|_| {
        let mut cluster = Cluster::serving(1, false, &Web::with(&[1]));
        cluster.ip(1, "link del eth0\nlink add eth0 type veth peer name other");
        assert_eq!(cluster.program_id(1), None);
        cluster.settle(1, |status| status.interfaces().eq([("eth0", false)]));
    });
}
