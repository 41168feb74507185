//! Round trips, defaults and errors.

use nftsvc::format::Document;
use nftsvc::{Config, Endpoint, Frontend, Port, Problem, Service, Sources};

use crate::generate::Generator;
use crate::{read, written};

#[test]
fn whatever_is_built_is_read_back() {
    for seed in 0..200 {
        let mut generator = Generator::new(seed);
        let unreadable = generator.service(1).invalid("spec", "cut off");
        let mut document = Document::new([generator.service(0), unreadable]);
        document.settings = Some(generator.config());
        assert_eq!(read(&written(&document).to_string()), Ok(document));
    }
}

#[test]
fn problems_are_read_back() {
    let compiled = nftsvc::compile(&Config::new(), [Service::new("a").port(Port::tcp(0))]).unwrap();
    let problems: Vec<Problem> = read(&written(&compiled.problems()).to_string()).unwrap();
    assert_eq!((&problems[..], problems.len()), (compiled.problems(), 1));
}

#[test]
fn null_floats_case_and_spaces_change_nothing() {
    let text = r#"{"id": "a", "balancing": null, "ports": [{"protocol": "TCP", "port": 80.0, "name": null,
        "frontends": [{"kind": "LoadBalancer", "address": " 192.0.2.1 ", "sourceRanges": ["10.0.0.1"]}],
        "endpoints": [{"address": "10.0.0.2", "forZones": null}]}]}"#;
    let sources = Sources::only(["10.0.0.1/32".parse().unwrap()]);
    let port = Port::tcp(80)
        .frontend(Frontend::load_balancer([192, 0, 2, 1]).sources(sources))
        .endpoint(Endpoint::unplaced(([10, 0, 0, 2], 80)));
    assert_eq!(read(text), Ok(Service::new("a").port(port)));
    assert_eq!(
        read(r#"{"version": null, "services": null}"#),
        Ok(Document::default())
    );
}

#[test]
fn an_error_has_its_path_and_its_cause() {
    let of_port = |fields: &str| {
        format!(r#"{{"services": [{{"id": "a"}}, {{"id": "b", "ports": [{{{fields}}}]}}]}}"#)
    };
    let of_frontend = |fields| of_port(&format!(r#""port": 1, "frontends": [{{{fields}}}]"#));
    let (port, frontend) = ("services[1].ports[0]", "services[1].ports[0].frontends[0]");
    for (text, start, rest, cause) in [
        (
            of_port(r#""prot": 1"#),
            port,
            ".prot",
            "unknown field `prot`",
        ),
        (
            of_port(r#""port": 65536"#),
            port,
            ".port",
            "a whole number from 0 to 65535",
        ),
        (
            of_port(r#""port": 1.5"#),
            port,
            ".port",
            "a whole number from 0 to 65535",
        ),
        (
            of_port(r#""port": 1, "port": 2"#),
            port,
            "",
            "duplicate field `port`",
        ),
        (
            of_port(r#""protocol": "udp""#),
            port,
            "",
            "missing field `port`",
        ),
        (
            of_port(r#""protocol": "icmp""#),
            port,
            ".protocol",
            r#""icmp" is not one of tcp, udp"#,
        ),
        (
            of_frontend(r#""kind": "clusterIP""#),
            frontend,
            "",
            "missing field `address`",
        ),
        (
            of_frontend(r#""kind": "hostPort", "address": "::", "port": 2"#),
            frontend,
            "",
            "only a node port",
        ),
        (
            of_frontend(r#""address": "010.0.0.1""#),
            frontend,
            ".address",
            "is not an IP address",
        ),
        (
            of_frontend(r#""sourceRanges": ["::/0", "::/129"]"#),
            frontend,
            ".sourceRanges[1]",
            "is not a network",
        ),
        (
            r#"{"version": 2, "new": 1}"#.into(),
            "version",
            "",
            "this release knows only 1",
        ),
        (
            r#"{"settings": {"table": "9"}}"#.into(),
            "settings",
            "",
            "invalid table name",
        ),
        (
            r#"{"settings": {"podNetworks": [], "podInterface": "a"}}"#.into(),
            "settings",
            "",
            "only one of",
        ),
        (
            r#"{"services": [{"id": "a", "affinitySeconds": -1}]}"#.into(),
            "services[0]",
            ".affinitySeconds",
            "seconds",
        ),
    ] {
        let error = read::<Document>(&text).unwrap_err();
        assert_eq!(error.path(), format!("{start}{rest}"), "{error}");
        assert!(error.cause().contains(cause), "{error}");
    }
}

#[test]
fn an_error_is_one_short_line() {
    let error = read::<Service>(&format!(r#"{{"a\n{}": 1}}"#, "é".repeat(100_000))).unwrap_err();
    assert!(error.to_string().chars().count() < 800 && !error.to_string().contains('\n'));
}
