//! Whether a flow is stale.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use nftwire::conntrack::Flow;
use nftwire::{CtStatus, IpVersion};

use super::index::Index;
use super::work::{Former, Work, any_like, anyone, retranslated};
use crate::layout::proto;
use crate::model::{AddrPort, Config, Destination, FrontendKind, Pods, Protocol};
use crate::networks;
use crate::plan::{Client, Route, Served, Standing};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// TCP or SCTP that has had no answer.
    Attempt,
    Association,
    /// UDP, and at a whole address any other protocol without connections.
    Stream,
}

impl Kind {
    /// `None` for a flow that is never touched.
    pub fn of(flow: &Flow, ends_sctp: bool) -> Option<Self> {
        match protocol(flow) {
            Protocol::Tcp => flow.is_tcp_attempt().then_some(Self::Attempt),
            Protocol::Sctp if !ends_sctp => None,
            Protocol::Sctp if flow.status().contains(CtStatus::SEEN_REPLY) => {
                Some(Self::Association)
            }
            Protocol::Sctp => Some(Self::Attempt),
            Protocol::Udp | Protocol::Any => Some(Self::Stream),
        }
    }
}

fn protocol(flow: &Flow) -> Protocol {
    let mut all = Protocol::WITH_PORTS.into_iter();
    (all.find(|&it| proto(it) == flow.protocol())).unwrap_or(Protocol::Any)
}

pub(super) struct Judge<'a> {
    pub served: &'a Index<Served>,
    pub work: &'a Work,
    pub config: &'a Config,
    pub node_port_networks: Vec<IpNet>,
    /// Sorted.
    pub own_addresses: &'a [IpAddr],
}

impl Judge<'_> {
    pub fn is_stale(&self, flow: &Flow, kind: Kind) -> bool {
        let (to, protocol) = (flow.original().destination(), protocol(flow));
        let is_local = self.is_own(to.ip());
        // The address of a flow that we translated may have left the node since.
        let was_local = is_local || flow.is_dnat();
        let due = || self.work.frontends.covering(protocol, to, was_local);
        if !self.work.is_all && due().next().is_none() {
            return false;
        }
        let present = |on_node| self.served.covering(protocol, to, on_node);
        if let Some((frontend, owner)) =
            present(is_local).find(|it| self.serves(it.1.route(), to.ip()))
        {
            let endpoint = endpoint(flow, frontend);
            let standing = endpoint.map_or(Standing::Nothing, |it| owner.standing(it));
            if standing != Standing::Nothing {
                let former = self.work.frontends.get(frontend);
                let has_changed = former.is_some_and(|it| it.contains(&retranslated(frontend)));
                return kind != Kind::Association
                    && (!self.is_in_reach(flow, owner, standing)
                        || kind == Kind::Stream
                            && has_changed
                            && self.has_other_source(flow, owner.route()));
            }
            if !flow.is_dnat() {
                // It began before the frontend did. An association has found another peer then.
                return kind != Kind::Association;
            }
            if owner.spare.is_none() && kind != Kind::Attempt {
                // Its endpoint may be one that drains.
                return false;
            }
        }
        // Any other translation is another program's.
        let had = |(at, former): (Destination, &Former)| {
            let may_guess = at.protocol == Protocol::Udp && (is_local || !at.is_on_node());
            let is_like = |it| {
                may_guess
                    && [any_like(it), anyone(at)]
                        .iter()
                        .any(|it| former.contains(it))
            };
            endpoint(flow, at).is_some_and(|it| former.contains(&it) || is_like(it))
        };
        let has = |(at, served): (_, &Served)| {
            endpoint(flow, at).is_some_and(|it| served.standing(it) != Standing::Nothing)
        };
        flow.is_dnat()
            && match present(was_local).any(has) {
                true => kind != Kind::Association,
                false => due().any(had),
            }
    }

    fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.own_addresses.binary_search(&ip).is_ok()
    }

    /// Whether a route that covers this address is served there.
    fn serves(&self, route: &Route, ip: IpAddr) -> bool {
        match route.kind() {
            _ if !route.destination.is_on_node() => true,
            FrontendKind::NodePort => self.node_port_networks.iter().any(|it| it.contains(&ip)),
            _ if ip.is_loopback() => ip.is_ipv4() && self.config.loopback_host_ports,
            _ => !networks::holds(&self.config.left_alone_sorted, &ip.into()),
        }
    }

    fn is_in_reach(&self, flow: &Flow, owner: &Served, standing: Standing) -> bool {
        let (route, client) = (owner.route(), flow.original().source().ip());
        let is_inside = || self.is_own(client) || self.is_from_pod(flow, route);
        (route.sources()).is_none_or(|it| networks::holds(it, &client.into()))
            && match standing {
                Standing::AllFlows => true,
                Standing::InsideFlows => owner.spare.is_none() || is_inside(),
                _ => false,
            }
    }

    /// Conntrack records no interface. But a Local policy masquerades no pod, so where pods are known
    /// by theirs, a masqueraded flow is from before that policy, and is taken for an outside client's.
    fn is_from_pod(&self, flow: &Flow, route: &Route) -> bool {
        let client = flow.original().source().ip();
        match &self.config.pods {
            Pods::Unknown => false,
            Pods::Networks(networks) => networks.iter().any(|it| it.contains(&client)),
            Pods::Interface(_) | Pods::InterfacePrefix(_) => {
                !flow.is_snat() || route.terms.own_source.is_some()
            }
        }
    }

    /// Whether the endpoint would see another source if the flow began now.
    fn has_other_source(&self, flow: &Flow, route: &Route) -> bool {
        let (client, seen) = (
            flow.original().source().ip(),
            flow.reply().destination().ip(),
        );
        let is_masqueraded = match route.terms.own_source.as_deref() {
            Some(own) if own.address.is_some() => return own.address != Some(seen),
            Some(own) => {
                networks::holds(&own.masqueraded, &client.into())
                    || own.masquerades_pods && self.is_from_pod(flow, route)
            }
            None => {
                let cases = route
                    .terms
                    .masquerading
                    .cases(self.config, IpVersion::of(client));
                let fits = |it: &&(Client, bool)| match it.0 {
                    Client::Pod => self.is_from_pod(flow, route),
                    Client::Node => self.is_own(client),
                    Client::Other => true,
                };
                cases.iter().find(fits).is_some_and(|it| it.1)
            }
        };
        match is_masqueraded || client == flow.reply().source().ip() {
            true => !flow.is_snat() || !self.is_own(seen),
            false => seen != client,
        }
    }
}

/// The flow's endpoint as this frontend would list it: by the first port of its range.
fn endpoint(flow: &Flow, frontend: Destination) -> Option<AddrPort> {
    let (to, server) = (flow.original().destination(), flow.reply().source());
    let port = match frontend.protocol {
        Protocol::Any => (server.port() == to.port()).then_some(0),
        _ => server.port().checked_sub(to.port() - frontend.port),
    };
    Some(SocketAddr::new(server.ip(), port?).into())
}
