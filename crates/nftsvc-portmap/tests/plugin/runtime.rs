//! Calls a plugin in this thread's network namespace.

use std::process::Command;

use serde_json::{Value, json};

pub const OURS: &str = env!("CARGO_BIN_EXE_nftsvc-portmap");
/// From Debian's `containernetworking-plugins`.
pub const REFERENCE: &str = "/usr/lib/cni/portmap";

/// What it printed, or its error code and message.
pub type Answer = Result<Value, (u64, String)>;

pub fn command(plugin: &str, operation: &str, container: &str) -> Command {
    let mut command = Command::new(plugin);
    command.envs([
        ("CNI_COMMAND", operation),
        ("CNI_CONTAINERID", container),
        ("CNI_IFNAME", "eth0"),
        ("CNI_NETNS", "/run/netns/unused"),
        ("CNI_PATH", "/usr/lib/cni"),
    ]);
    command
}

pub fn answer(command: &mut Command, input: &str) -> Answer {
    let output = testkit::output(command, input.as_bytes());
    let printed: Value = match &output.stdout[..] {
        [] => Value::Null,
        text => serde_json::from_slice(text).unwrap(),
    };
    if output.status.success() {
        return Ok(printed);
    }
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    Err((
        printed["code"].as_u64().unwrap(),
        printed["msg"].as_str().unwrap().into(),
    ))
}

pub fn call(operation: &str, container: &str, network: &Value) -> Answer {
    answer(
        &mut command(OURS, operation, container),
        &network.to_string(),
    )
}

/// The configuration for a container with these addresses.
pub fn network(addresses: &[&str], mappings: Value) -> Value {
    let ips = Vec::from_iter(
        addresses
            .iter()
            .map(|it| json!({"address": it, "interface": 1})),
    );
    json!({
        "cniVersion": "1.1.0",
        "name": "lab",
        "type": "nftsvc-portmap",
        "runtimeConfig": {"portMappings": mappings},
        "prevResult": {
            "cniVersion": "1.1.0",
            "interfaces": [{"name": "cni0"}, {"name": "eth0", "sandbox": "/run/netns/unused"}],
            "ips": ips,
        },
    })
}

pub fn with(mut network: Value, options: &Value) -> Value {
    network
        .as_object_mut()
        .unwrap()
        .extend(options.as_object().unwrap().clone());
    network
}

pub fn mapping(protocol: &str, host: &str, outer: u16, inner: u16) -> Value {
    json!({"protocol": protocol, "hostIP": host, "hostPort": outer, "containerPort": inner})
}

/// Each port that the kernel has, with its owner and its target.
pub fn mapped() -> Vec<String> {
    let config = nftsvc::Config::new().table_name("nftsvc-portmap");
    let routes = nftsvc::Editor::open(config).unwrap().routes().unwrap();
    let line = |it: &nftsvc::Route| {
        format!(
            "{} {} {}",
            it.service(),
            it.destination(),
            it.endpoints()[0]
        )
    };
    routes.iter().map(line).collect()
}
