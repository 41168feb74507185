//! What may become of a connection. Nothing here asks the library.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use testkit::net::{GATEWAY, NODE, Outcome, PODS, Transport};

use crate::cluster::{self, PORT, RANGES, SERVICES, Spec, State, Translation};

/// A frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Of the Service with this number.
    ClusterIp(u8),
    /// Of the Service with this number.
    NodePort(u8),
    /// Of whichever Service has this address.
    Balancer(u8, Transport),
    /// Of the Service with this number, at an address that serves no node ports.
    HostPort(u8),
    /// Of the Service with this number: one port of its range.
    Range(u8, u16),
}

/// A connection to try.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// A pod, the node or an outsider.
    pub client: IpAddr,
    /// Taken in the client's IP version.
    pub target: Target,
}

/// The judgement of one try.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// One of the states that it overlapped does just this.
    Right,
    /// Dropped while its own Service changed. The client's next try is judged.
    Retry,
    /// A right endpoint saw a wrong source, in [a change](Probe::is_in_window) that allows for that.
    InWindow,
    /// Dropped or refused where no state does that.
    Lost,
    /// It arrived where no state sends it.
    Misrouted,
    /// It arrived at another endpoint than the one that its client sticks to.
    Unstuck,
    /// Its endpoint saw the wrong source.
    WronglyMasqueraded,
    /// It arrived although source ranges forbid that.
    PastFirewall,
}

impl Verdict {
    /// Whether this fails the flood.
    pub fn is_fault(self) -> bool {
        self >= Self::Lost
    }
}

impl Probe {
    /// The address and port to connect to.
    pub fn destination(self) -> SocketAddr {
        match self.target {
            Target::ClusterIp(number) => (cluster::cluster_ip(self.version(), number), PORT),
            Target::NodePort(number) => (NODE[self.version()], cluster::node_port(number)),
            Target::Balancer(balancer, _) => (cluster::balancer(self.version(), balancer), PORT),
            Target::HostPort(number) => (GATEWAY[self.version()], cluster::host_port(number)),
            Target::Range(number, port) => (cluster::range_address(self.version(), number), port),
        }
        .into()
    }

    /// The protocol to connect with.
    pub fn transport(self) -> Transport {
        match self.target {
            Target::ClusterIp(number)
            | Target::NodePort(number)
            | Target::HostPort(number)
            | Target::Range(number, _) => cluster::transport(number),
            Target::Balancer(_, transport) => transport,
        }
    }

    /// Whether the frontend's Service is not the same in all of the states.
    pub fn sees_change(self, states: &[State]) -> bool {
        states
            .windows(2)
            .any(|pair| self.owner(&pair[0]) != self.owner(&pair[1]))
    }

    /// Whether the frontend's own source translation is not the same in all of the states. See
    /// the windows in `docs/flood.md`.
    pub fn is_in_window(self, states: &[State]) -> bool {
        states.windows(2).any(|pair| {
            match [&pair[0], &pair[1]].map(|it| Some(self.owner(it)?.1.translation)) {
                [Some(before), Some(after)] => before != after,
                [None, after] => after.is_some_and(|it| it != Translation::Automatic),
                [before, None] => before == Some(Translation::Address),
            }
        })
    }

    fn version(self) -> usize {
        self.client.is_ipv6().into()
    }

    fn is_pod(self) -> bool {
        PODS[self.version()].contains(&self.client)
    }

    fn is_outsider(self) -> bool {
        !self.is_pod() && self.client != NODE[self.version()]
    }

    fn owner(self, state: &State) -> Option<(u8, &Spec)> {
        let service = |number| Some((number, state.get(number)?));
        match self.target {
            Target::ClusterIp(number) | Target::NodePort(number) => service(number),
            Target::HostPort(number) => service(number).filter(|it| it.1.host_port),
            Target::Range(number, _) => service(number).filter(|it| it.1.port_range),
            Target::Balancer(balancer, transport) => {
                (0..SERVICES).filter_map(service).find(|(number, spec)| {
                    spec.balancer == balancer && cluster::transport(*number) == transport
                })
            }
        }
    }

    fn is_blocked(self, spec: &Spec) -> bool {
        let admits =
            |&range: &usize| cluster::network(RANGES[range][self.version()]).contains(&self.client);
        !matches!(self.target, Target::ClusterIp(_) | Target::NodePort(_))
            && spec
                .ranges
                .as_ref()
                .is_some_and(|ranges| !ranges.iter().any(admits))
    }

    /// The endpoints that the traffic policy leaves to this client, with their weights.
    fn pool(self, (number, spec): (u8, &Spec)) -> impl Iterator<Item = (SocketAddr, u16)> {
        let only_local = match self.target {
            Target::ClusterIp(_) => spec.internal_local,
            _ => spec.external_local && self.is_outsider(),
        };
        let hosts = spec
            .endpoints
            .iter()
            .filter(move |&&host| !only_local || cluster::is_local(host));
        hosts.map(move |&host| (self.endpoint(number, host), spec.weight(host)))
    }

    fn endpoint(self, number: u8, host: u8) -> SocketAddr {
        let endpoint = cluster::endpoint(self.version(), number, host);
        match self.target {
            Target::Range(_, port) => (endpoint.ip(), port).into(),
            _ => endpoint,
        }
    }

    /// The source that an endpoint sees.
    fn source(self, spec: &Spec, endpoint: SocketAddr) -> IpAddr {
        let version = self.version();
        let masqueraded = match (spec.translation, self.target) {
            (Translation::Automatic, Target::ClusterIp(_)) => !self.is_pod(),
            (Translation::Automatic, Target::HostPort(_)) => self.is_pod(),
            (Translation::Automatic, _) => !spec.external_local || self.client == NODE[version],
            (Translation::Keep, _) => false,
            (Translation::From(it), _) => {
                cluster::network(RANGES[it][version]).contains(&self.client)
            }
            // A node port has one address, which is IPv4.
            (Translation::Address, Target::NodePort(_)) if version == 1 => true,
            (Translation::Address, _) => return cluster::source_address(version),
            (Translation::Masquerade, _) => true,
        };
        if masqueraded || endpoint.ip() == self.client {
            GATEWAY[version]
        } else {
            self.client
        }
    }

    /// An endpoint without weight keeps the clients that stick to it.
    fn sends_to(self, state: &State, endpoint: SocketAddr) -> bool {
        self.owner(state).is_some_and(|owner| {
            (self.pool(owner)).any(|it| it.0 == endpoint && (it.1 > 0 || owner.1.affinity))
        })
    }

    fn agrees(self, state: &State, outcome: Outcome) -> bool {
        let Some(owner @ (_, spec)) = self.owner(state) else {
            let unassigned = matches!(self.target, Target::ClusterIp(_));
            return outcome
                == if unassigned {
                    Outcome::Dropped
                } else {
                    Outcome::Untranslated
                };
        };
        match outcome {
            _ if self.is_blocked(spec) => outcome == Outcome::Dropped,
            Outcome::Reached { endpoint, source } => {
                self.sends_to(state, endpoint) && source == self.source(spec, endpoint)
            }
            _ if spec.endpoints.iter().all(|&it| spec.weight(it) == 0) => {
                outcome == Outcome::Refused
            }
            Outcome::Dropped => self.pool(owner).all(|it| it.1 == 0),
            Outcome::Refused | Outcome::Untranslated => false,
        }
    }

    /// Judges a try during which the kernel went through `states`, without regard to affinity.
    pub fn judge(self, states: &[State], outcome: Outcome) -> Verdict {
        if states.iter().any(|state| self.agrees(state, outcome)) {
            return Verdict::Right;
        }
        let endpoint = match outcome {
            Outcome::Reached { endpoint, .. } => endpoint,
            Outcome::Dropped if self.sees_change(states) => return Verdict::Retry,
            Outcome::Dropped | Outcome::Refused => return Verdict::Lost,
            Outcome::Untranslated => return Verdict::Misrouted,
        };
        let senders = states.iter().filter(|state| self.sends_to(state, endpoint));
        let mut owners = senders.filter_map(|state| self.owner(state)).peekable();
        if owners.peek().is_none() {
            Verdict::Misrouted
        } else if owners.all(|(_, spec)| self.is_blocked(spec)) {
            Verdict::PastFirewall
        } else {
            Verdict::WronglyMasqueraded
        }
    }
}

/// The endpoint that each client of a port with affinity got last, and in which state.
#[derive(Default)]
pub struct Affinities(HashMap<(u8, u8, IpAddr), (IpAddr, usize)>);

impl Affinities {
    /// Notes where a connection arrived. If its client had to stick, tells whether it did.
    pub fn observe(
        &mut self,
        probe: Probe,
        endpoint: SocketAddr,
        states: &[State],
        span: RangeInclusive<usize>,
    ) -> Option<bool> {
        let (first, last) = (*span.start(), *span.end());
        if probe.sees_change(&states[span]) {
            return None;
        }
        let (number, _) = probe.owner(&states[first])?;
        let port = match probe.target {
            Target::HostPort(_) => 1,
            Target::Range(..) => 2,
            _ => 0,
        };
        let endpoint = endpoint.ip();
        let (before, since) = self
            .0
            .insert((number, port, probe.client), (endpoint, first))?;
        // Under a Local policy, a client may stick to another endpoint at each frontend.
        let binds = |spec: &Spec| {
            let has = |&host: &u8| probe.endpoint(number, host).ip() == before;
            spec.affinity
                && [true, spec.host_port, spec.port_range][usize::from(port)]
                && !spec.internal_local
                && !spec.external_local
                && spec.endpoints.iter().any(has)
        };
        let bound = states[since..=last]
            .iter()
            .all(|state| state.get(number).is_some_and(binds));
        bound.then_some(endpoint == before)
    }
}
