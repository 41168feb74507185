//! What `status` and `explain` say of direct return.

use anyhow::Result;
use nftsvc::explain::{self, Explanation, Fate};
use nftsvc::{Config, OneLine, Route};
use nftsvc_bpf::direct::{self, Forwarded, Status, Traffic};
use serde_json::{Map, Value, json};

use crate::output::count;

/// What the program in the kernel does, if there is one.
#[derive(Default)]
pub struct Forwarding(Option<Status>);

impl Forwarding {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self(direct::status(config)?))
    }

    pub fn summary(&self) -> Option<String> {
        let status = self.0.as_ref()?;
        if status.has_lapsed() {
            return Some("direct return: lapsed, so nftables serves every packet".into());
        }
        let interfaces = status.interfaces();
        let interfaces = interfaces.map(|(name, it)| format!("{} ({})", OneLine(name), mode(it)));
        let frontends = count(status.frontends().len(), "frontend");
        let mut text = format!("direct return: {frontends}, on {}", list(interfaces));
        let left = status.left_to_nftables().filter(|it| it.1 > 0);
        let left = list(left.map(|(reason, packets)| format!("{packets} {reason}")));
        if !left.is_empty() {
            text += &format!("; packets left to nftables: {left}");
        }
        if status.unrecorded() > 0 {
            let packets = count(status.unrecorded() as usize, "packet");
            text += &format!("; {packets} found the table of flows full");
        }
        Some(text)
    }

    pub fn json(&self) -> Value {
        let Some(status) = &self.0 else {
            return Value::Null;
        };
        let interfaces = status.interfaces();
        let interfaces = interfaces.map(|(name, it)| json!({"name": name, "mode": mode(it)}));
        json!({
            "interfaces": Value::from_iter(interfaces),
            "lapsed": status.has_lapsed(),
            "leftToNftables": by_reason(status.left_to_nftables()),
            "unrecorded": status.unrecorded(),
        })
    }

    /// Lines about one frontend.
    pub fn describe(&self, route: &Route) -> Vec<String> {
        match self.0.as_ref().and_then(|status| status.of(route)) {
            None => Vec::new(),
            Some(Err(reason)) => vec![format!("XDP leaves it to nftables: {reason}")],
            Some(Ok(it)) => {
                let words = |it: Traffic| {
                    format!(
                        "{}, {}",
                        count(it.packets as usize, "packet"),
                        count(it.bytes as usize, "byte")
                    )
                };
                let traffic = format!(
                    "XDP forwarded {}; passed {}",
                    words(it.forwarded()),
                    words(it.passed())
                );
                let lines = [format!("XDP sends {}", shares(it)), traffic].into_iter();
                lines
                    .chain(unreachable(it).map(|text| format!("XDP {text}")))
                    .collect()
            }
        }
    }

    pub fn route_json(&self, route: &Route) -> Option<Value> {
        Some(match self.0.as_ref()?.of(route)? {
            Ok(forwarded) => frontend_json(forwarded),
            Err(reason) => json!({"leftToNftables": reason.to_string()}),
        })
    }

    /// In words and as JSON, what the program does with a packet before the rules see it.
    pub fn explain(&self, found: &Explanation, from_node: bool) -> Option<(String, Value)> {
        let (status, packet) = (self.0.as_ref()?, found.packet());
        let forwarded = status.frontend(packet.protocol(), packet.destination())?;
        let names = || status.interfaces().map(|it| it.0);
        let passes_by = (packet.get_interface()).is_some_and(|given| names().all(|it| it != given));
        let is_shut_out = found.fate() == Some(Fate::Dropped(explain::Reason::SourceRanges));
        let rest = match forwarded.shares().any(|it| it.0.is_none()) {
            true => "Those that are left to this node's rules",
            false => "None is left to this node's rules. One that were",
        };
        let text = format!(
            "direct return: of the new flows that arrive on {}, XDP sends {}\n{rest}:",
            list(names().map(OneLine)),
            shares(forwarded)
        );
        let applies = !(from_node || passes_by || is_shut_out || status.has_lapsed());
        applies.then(|| (text, frontend_json(forwarded)))
    }
}

fn frontend_json(it: &Forwarded) -> Value {
    let traffic = |it: Traffic| json!({"packets": it.packets, "bytes": it.bytes});
    let shares = it
        .shares()
        .map(|(hop, share)| json!({"nextHop": hop, "share": share}));
    json!({
        "shares": Value::from_iter(shares),
        "unreachableEndpoints": by_reason(it.unreachable()),
        "forwarded": traffic(it.forwarded()),
        "passed": traffic(it.passed()),
    })
}

fn by_reason(
    counts: impl Iterator<Item = (direct::Reason, impl Into<Value>)>,
) -> Map<String, Value> {
    counts
        .map(|(reason, count)| (reason.to_string(), count.into()))
        .collect()
}

fn shares(it: &Forwarded) -> String {
    list(it.shares().map(|(hop, share)| {
        let hop = hop.map_or("this node's rules".into(), |it| it.to_string());
        format!("{:.1}% to {hop}", 100.0 * share)
    }))
}

pub(super) fn unreachable(it: &Forwarded) -> impl Iterator<Item = String> {
    (it.unreachable())
        .map(|(why, n)| format!("cannot reach {}: {why}", count(n as usize, "endpoint")))
}

fn mode(is_native: bool) -> &'static str {
    if is_native { "native" } else { "generic" }
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.map(|it| it.to_string())).join(", ")
}
