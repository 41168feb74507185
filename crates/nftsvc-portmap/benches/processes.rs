//! What a runtime waits for: whole processes of this plugin and of the reference, for a container
//! with one mapping among many. It needs root, and works in network namespaces of its own.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/plugin/runtime.rs"]
mod runtime;

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use runtime::{OURS, REFERENCE, answer, command, mapping, network};
use testkit::{Namespace, ip, try_run};

const ROUNDS: usize = 11;
const FIRST_PORT: u16 = 20_000;
const STEPS: [(&str, &str); 4] = [
    ("ADD", "tcp"),
    ("ADD", "udp"),
    ("DEL", "tcp"),
    ("DEL", "udp"),
];

fn address(container: u16) -> Ipv4Addr {
    (0x0a58_0100 + u32::from(container)).into()
}

fn time(plugin: &str, operation: &str, container: u16, protocol: &str, ports: u16) -> Duration {
    let ports = (0..ports).map(|it| FIRST_PORT + container + it);
    let mappings = ports.map(|it| mapping(protocol, "", it, 80)).collect();
    let mut network = network(&[&format!("{}/16", address(container))], mappings);
    network["cniVersion"] = "1.0.0".into();
    network["prevResult"]["cniVersion"] = "1.0.0".into();
    let mut command = command(plugin, operation, &format!("{container:064}"));
    let (input, start) = (network.to_string(), Instant::now());
    answer(&mut command, &input).unwrap();
    start.elapsed()
}

fn host(plugin: &str, mappings: u16) -> Namespace {
    let host = Namespace::create();
    host.run(|| {
        ip("link add cni0 up type bridge\naddress add 10.88.0.1/16 dev cni0");
        if plugin == OURS {
            for first in (0..mappings).step_by(5) {
                time(OURS, "ADD", first, "tcp", 5);
            }
        } else {
            time(REFERENCE, "ADD", 0, "tcp", 1);
            copy_first_container(mappings);
        }
    });
    host
}

/// A thousand ADDs of the reference would take minutes, so the rules of one are copied.
fn copy_first_container(containers: u16) {
    let saved = try_run("iptables-save", &["-t", "nat"], "").unwrap();
    let chain = saved
        .split([' ', '\n', ':'])
        .find(|it| it.starts_with("CNI-DN-"))
        .unwrap();
    let rules = String::from_iter(saved.split_inclusive('\n').filter(|it| it.contains(chain)));
    let copy = |it: u16| {
        (rules.replace(chain, &format!("CNI-DN-{it:021}")))
            .replace(
                &format!(" {FIRST_PORT} "),
                &format!(" {} ", FIRST_PORT + it),
            )
            .replace(&address(0).to_string(), &address(it).to_string())
    };
    let copies = String::from_iter((1..containers).map(copy));
    try_run(
        "iptables-restore",
        &["--noflush"],
        &format!("*nat\n{copies}COMMIT\n"),
    )
    .unwrap();
}

fn main() {
    testkit::isolate();
    let cases = [
        (OURS, 10),
        (OURS, 1000),
        (OURS, 10_000),
        (REFERENCE, 10),
        (REFERENCE, 1000),
    ];
    let hosts = cases.map(|(plugin, mappings)| host(plugin, mappings));
    let mut times = cases.map(|_| STEPS.map(|_| Vec::new()));
    for _ in 0..ROUNDS {
        for (((plugin, mappings), host), times) in cases.into_iter().zip(&hosts).zip(&mut times) {
            for ((operation, protocol), times) in STEPS.into_iter().zip(times) {
                let container = mappings + u16::from(protocol == "udp");
                times.push(host.run(|| time(plugin, operation, container, protocol, 1)));
            }
        }
    }
    let medians = times.map(|steps| {
        steps.map(|mut times| {
            times.sort();
            times[ROUNDS / 2].as_secs_f64() * 1e3
        })
    });

    println!(
        "| Plugin | Mappings | ADD, TCP | ADD, UDP | DEL, TCP | DEL, UDP |\n{}|",
        "| --- ".repeat(6)
    );
    for ((plugin, mappings), medians) in cases.into_iter().zip(medians) {
        let cells = String::from_iter(medians.map(|it| format!(" {it:.1} ms |")));
        println!(
            "| `{}` | {mappings} |{cells}",
            plugin.rsplit('/').next().unwrap()
        );
    }
    let [few, _, many, _, reference] = medians;
    for (step, protocol) in ["TCP", "UDP"].into_iter().enumerate() {
        let (growth, share) = (many[step] / few[step], many[step] / reference[step]);
        println!(
            "A {protocol} ADD among 10,000: {growth:.2} times one among 10, {share:.3} of the reference's among 1,000"
        );
    }
}
