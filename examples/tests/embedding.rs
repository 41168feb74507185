//! The nftsvc examples, as a user runs them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use testkit::example;
use testkit::net::{Network, Transport};

#[test]
fn the_tour_changes_keeps_and_repairs() {
    testkit::isolate();
    let text = testkit::try_run(&example("follow_file"), &[], "").unwrap();
    let of_dns = text
        .lines()
        .filter_map(|line| line.strip_prefix("  10.96.0.53:53/udp reached 10.244.1."));
    assert_eq!(
        Vec::from_iter(of_dns),
        ["4:5353", "5:5353", "5:5353", "5:5353", "5:5353"],
        "{text}"
    );
    for part in [
        "changed [\"dns\"]",
        "problem: Service dns: line 3: \"10.244.1.5:53x3\"",
        "repaired [",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
    assert_eq!(testkit::nft("list ruleset"), "");
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn it_follows_a_file_and_outlasts_its_absence() {
    testkit::isolate();
    let folder = tempfile::tempdir().unwrap();
    let [file, draft] = ["services", "draft"].map(|name| folder.path().join(name));
    let save = |text: &str| {
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::rename(&draft, &file))
            .unwrap()
    };
    save("\u{feff}web 10.96.0.1:80 10.244.1.1:80\r\n");
    let child = Command::new(example("follow_file"))
        .arg(&file)
        .stdout(Stdio::piped())
        .spawn();
    let mut child = Running(child.unwrap());
    let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines();
    let mut expect = |ends: &[&str]| {
        for end in ends {
            let line = lines.next().unwrap().unwrap();
            assert!(line.ends_with(end), "{line:?} does not end with {end:?}");
        }
    };
    expect(&["changed [\"web\"]", "reached 10.244.1.1:80"]);
    std::fs::remove_file(&file).unwrap();
    expect(&["so the Services stay"]);
    save("web 10.96.0.1:80 10.244.1.1:80\nidle [fd00:96::1]:80");
    expect(&["changed [\"idle\"]", "reached 10.244.1.1:80", "was refused"]);
    save("w\0e\0b\0");
    expect(&["it is not UTF-8 text, so the Services stay"]);
    save("# Two ports\rweb 10.96.0.1:80 10.244.1.1:80\rweb 10.96.0.1:81 10.244.1.1:81\r");
    expect(&[
        "]",
        ":80/tcp reached 10.244.1.1:80",
        ":81/tcp reached 10.244.1.1:81",
    ]);
}

#[test]
fn the_balancer_follows_weights_and_health() {
    testkit::isolate();
    let network = Network::new();
    let listen = |port| network.listen(port);
    let (heavy, _light) = (listen(8081), listen(8082));
    let child = Command::new(example("balancer"))
        .args(["192.0.2.1:80", "10.244.1.1:8081=9", "10.244.1.2:8082"])
        .stdout(Stdio::piped())
        .spawn();
    let mut child = Running(child.unwrap());
    let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines();
    let mut expect = |line: &str| assert_eq!(lines.next().unwrap().unwrap(), line);
    // A port that a client uses again would follow its old conntrack entry.
    let mut clients = (0..).map(|it: u16| format!("198.18.{}.{}", it / 200, 1 + it % 200));
    let mut to_heavy = || {
        let reach = |_| network.open(Transport::Tcp, &*clients.next().unwrap(), "192.0.2.1:80");
        let ports = (0..400).map(reach).map(|it| it.endpoint().unwrap().port());
        ports.filter(|&port| port == 8081).count()
    };

    expect("up: [10.244.1.1:8081, 10.244.1.2:8082]");
    // 360 are expected, with a deviation of 6.
    let count = to_heavy();
    assert!((315..400).contains(&count), "{count}");
    drop(heavy);
    expect("up: [10.244.1.2:8082]");
    assert_eq!(to_heavy(), 0);
    let _heavy = listen(8081);
    expect("up: [10.244.1.1:8081, 10.244.1.2:8082]");

    testkit::try_run("kill", &[&child.0.id().to_string()], "").unwrap();
    assert!(child.0.wait().unwrap().success());
    assert!(to_heavy() >= 315);
}
