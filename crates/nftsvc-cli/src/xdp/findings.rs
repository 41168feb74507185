//! What keeps direct return from working on this node.

use nftsvc::{Config, Dataplane, IpVersion, Route};
use nftsvc_bpf::direct::{self, Reason, Status};

use super::{XdpOptions, show};
use crate::doctor::{interfaces, some_of};
use crate::finding::Finding;

const CHECK: &str = "direct-return";

impl XdpOptions {
    /// `routes` are those that the node has, or would have.
    pub fn findings<'a>(
        &self,
        config: &Config,
        routes: impl Iterator<Item = &'a Route>,
    ) -> Vec<Finding> {
        let routes = Vec::from_iter(routes.filter(|route| route.direct().is_some()));
        let (mut findings, mut names) = (Vec::new(), self.xdp.clone());
        if let Err(error) = self.check(config) {
            findings.push(Finding::warning(
                CHECK,
                error.to_string(),
                "Mend that, or run without --xdp",
            ));
        }
        match direct::status(config) {
            Err(error) => {
                let remedy = "Run with CAP_BPF to have the program examined";
                findings.push(Finding::note(CHECK, error.to_string(), remedy));
            }
            Ok(Some(status)) if status.has_lapsed() => {
                let text = "the XDP program of a daemon that has gone is still attached, and does nothing";
                findings.push(Finding::note("leftovers", text, "`nftsvc cleanup` detaches it"));
            }
            Ok(Some(status)) => {
                findings.extend(of_program(&status, &routes));
                names.extend(status.interfaces().map(|it| it.0.into()));
            }
            Ok(None) if names.is_empty() && !routes.is_empty() => findings.push(Finding::note(
                CHECK,
                "some Service asks for direct forwarding, and without --xdp this node sends its outside \
                 clients only to its own endpoints",
                "Give --xdp the interface to the other nodes, wherever the address may be announced",
            )),
            Ok(None) => {}
        }
        names.sort_unstable();
        names.dedup();
        findings.extend(names.iter().filter_map(|name| of_path_filter(name)));
        findings.extend(names.iter().filter_map(|name| of_bridge(name)));
        findings
    }
}

/// After a commit, says what the program has left to nftables.
pub fn warn_of_gaps(dataplane: &Dataplane) {
    if let Ok(Some(status)) = direct::status(dataplane.config()) {
        let findings = of_program(&status, &Vec::from_iter(dataplane.routes()));
        (findings.iter().filter(|it| it.is_warning)).for_each(crate::output::warning);
    }
}

fn of_program(status: &Status, routes: &[&Route]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut warn = |items: Vec<String>, text: &str, remedy: &str| {
        let finding = || Finding::warning(CHECK, format!("{text} {}", some_of(&items)), remedy);
        findings.extend((!items.is_empty()).then(finding));
    };
    let unreachable = status.frontends().flat_map(|it| {
        show::unreachable(it).map(|text| format!("{}/{} ({text})", it.address(), it.protocol()))
    });
    warn(
        unreachable.collect(),
        "some endpoints get no outside clients through this node, at",
        "Each endpoint needs a route whose next hop is its own node, on an interface of --xdp that can \
         send all that the others receive",
    );
    let left = |reason| {
        let left = routes
            .iter()
            .filter(|it| status.of(it).and_then(Result::err) == Some(reason));
        let mut left = Vec::from_iter(left.map(|it| it.destination().to_string()));
        left.sort_unstable();
        left
    };
    let text = "only this node's endpoints serve the outside clients of";
    let remedy = "Direct return takes no Service with affinity or a source translation of its own";
    warn(left(Reason::Feature), text, remedy);
    if status.left_out() > 0 {
        let remedy =
            "The BPF maps are full: give fewer Services direct forwarding, or fewer hash buckets";
        warn(left(Reason::MapFull), text, remedy);
    }
    let generic = Vec::from_iter(status.interfaces().filter(|it| !it.1).map(|it| it.0));
    findings.extend((!generic.is_empty()).then(|| {
        let text = format!("XDP is generic on {}, and so saves less", some_of(generic));
        Finding::note(
            CHECK,
            text,
            "Native XDP needs a driver that has it, and no jumbo frames",
        )
    }));
    findings
}

/// `br_netfilter` puts fragments together before the program sees them, and nothing splits them again.
fn of_bridge(name: &str) -> Option<Finding> {
    let is_on = |it| {
        let path = format!("/proc/sys/net/bridge/bridge-nf-call-{it}");
        std::fs::read_to_string(path).is_ok_and(|it| it.trim() == "1")
    };
    let is_bridge = std::path::Path::new("/sys/class/net")
        .join(name)
        .join("bridge")
        .exists();
    let text = format!(
        "with br_netfilter, fragmented datagrams that XDP forwards on the bridge {name} are lost"
    );
    let remedy =
        "Give the node's address to a card and not to a bridge, or keep datagrams within the MTU";
    (is_bridge && (is_on("iptables") || is_on("ip6tables")))
        .then(|| Finding::warning(CHECK, text, remedy))
}

/// A packet that another node hands over has the client's address, but may not come the client's way.
fn of_path_filter(name: &str) -> Option<Finding> {
    let read = |scope: &str| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"));
        text.ok()?.trim().parse::<u8>().ok()
    };
    let (source, bound) = (
        interfaces::source_for(interfaces::outsider(IpVersion::V4)),
        interfaces::list().ok()?,
    );
    let leads_out = (bound.iter()).any(|it| it.interface == name && Some(it.address) == source);
    let text = format!(
        "strict rp_filter on {name} drops what other nodes hand over from clients whose route is by another \
         interface"
    );
    let remedy = format!(
        "Write 2 to /proc/sys/net/ipv4/conf/{name}/rp_filter, and have it outlast a reboot"
    );
    (read(name)?.max(read("all")?) == 1)
        .then(|| Finding::warning(CHECK, text, remedy).matters_if(!leads_out))
}
