//! The metrics of direct return, which the kernel keeps.

use anyhow::Result;
use nftsvc::Config;
use nftsvc_bpf::direct;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use crate::run::metrics::add;

/// They are absent without the program, or if it cannot be read.
pub fn text(config: &Config) -> String {
    (encode(config).inspect_err(|error| tracing::warn!("cannot read direct return: {error:#}")))
        .unwrap_or_default()
}

fn encode(config: &Config) -> Result<String> {
    let (Some(status), registry) = (direct::status(config)?, &Registry::new()) else {
        return Ok(String::new());
    };
    let named = |name: &str, help: &str| Opts::new(name, help).namespace("nftsvc_direct");
    let counter = |name, help, labels| add(registry, IntCounterVec::new(named(name, help), labels));
    let gauge = |name, help, labels| add(registry, IntGaugeVec::new(named(name, help), labels));
    let none: &[&str] = &[];

    let labels = &["frontend", "action"];
    let packets = counter(
        "packets_total",
        "Packets that entered here, by frontend.",
        labels,
    )?;
    let bytes = counter("bytes_total", "Their bytes, from the IP header on.", labels)?;
    let unreachable = gauge(
        "unreachable_endpoints",
        "Endpoints left to nftables.",
        &["frontend", "reason"],
    )?;
    for it in status.frontends() {
        let frontend = &*format!("{}/{}", it.address(), it.protocol());
        for (action, traffic) in [("forwarded", it.forwarded()), ("passed", it.passed())] {
            packets
                .with_label_values(&[frontend, action])
                .inc_by(traffic.packets);
            bytes
                .with_label_values(&[frontend, action])
                .inc_by(traffic.bytes);
        }
        for (reason, count) in it.unreachable() {
            unreachable
                .with_label_values(&[frontend, &reason.to_string()])
                .set(count.into());
        }
    }
    let left = counter(
        "left_packets_total",
        "Packets left to nftables, by reason.",
        &["reason"],
    )?;
    for (reason, count) in status.left_to_nftables() {
        left.with_label_values(&[reason.to_string()]).inc_by(count);
    }
    let unrecorded = counter(
        "unrecorded_packets_total",
        "Packets that found the table of flows full.",
        none,
    )?;
    unrecorded
        .with_label_values(none)
        .inc_by(status.unrecorded());
    let left_out = gauge(
        "left_out_frontends",
        "Frontends that do not fit in the maps.",
        none,
    )?;
    left_out
        .with_label_values(none)
        .set(status.left_out() as i64);
    let native = gauge(
        "native",
        "Whether an interface runs the program in its driver.",
        &["interface"],
    )?;
    for (name, is_native) in status.interfaces() {
        native.with_label_values(&[name]).set(is_native.into());
    }
    Ok(TextEncoder.encode_to_string(&registry.gather())?)
}
