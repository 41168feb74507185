use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use nftsvc::{IpVersion, Protocol, Readiness};

use super::annotations::Weights;
use super::check::{FirstFault, Notices, PROTOCOLS};
use super::decode::Fault;
use super::raw::{self, Audience, Raw};
use crate::address::parse_ip;
use crate::limits;
use crate::notice::choose;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    pub audience: Audience,
    /// The id of its Service.
    pub owner: Option<Arc<str>>,
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[SliceEndpoint]>,
    pub weights: Option<Box<Weights>>,
    /// When the change behind this version happened, for the metric of programming latency.
    pub trigger: Option<(IpVersion, SystemTime)>,
    pub fault: Option<Box<Fault>>,
    /// The endpoints' node names, end to end, until [`Self::place`] has compared them with ours.
    node_names: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SlicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SliceEndpoint {
    pub ip: IpAddr,
    pub readiness: Readiness,
    pub place: Place,
    pub hints: Option<Box<Hints>>,
    node_name_length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Here,
    Elsewhere,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hints {
    pub zones: Box<[Box<str>]>,
    pub nodes: Box<[Box<str>]>,
}

impl Slice {
    pub(super) fn new(
        raw: &Raw<'_>,
        fault: Option<Box<Fault>>,
        notices: &mut Notices,
    ) -> Box<Self> {
        let mut fault = FirstFault(fault);
        let (v4, v6) = (Some(IpVersion::V4), Some(IpVersion::V6));
        let types = [("IPv4", v4), ("IPv6", v6), ("FQDN", None)];
        let given = Some(&raw.address_type).filter(|word| !word.is_empty());
        let version = given.and_then(|word| fault.check("addressType", choose(word, &types))?);
        let mut ports = Vec::with_capacity(raw.ports.len());
        for (index, port) in raw.ports.iter().enumerate() {
            let field = format_args!("ports[{index}].protocol");
            let protocol = fault.choose(field, &port.protocol, PROTOCOLS);
            ports.extend((port.number != 0).then(|| SlicePort {
                name: port.name.as_ref().into(),
                protocol,
                number: port.number,
            }));
        }
        if let Some(index) = raw.endpoints.iter().position(has_too_many_hints) {
            let (count, bytes) = (limits::HINTS, limits::HINT_BYTES);
            let cause = format!("over the limit of {count} names or {bytes} bytes");
            fault.fail(format!("endpoints[{index}].hints"), cause);
        }

        let service_name = &raw.metadata.labels.service_name;
        let named = raw.address_type == "FQDN";
        let owner = (!service_name.is_empty() && !named).then(|| raw.metadata.id_of(service_name));
        let unused = owner.is_none() || ports.is_empty() || fault.0.is_some();
        let listed = if unused { &[] } else { &raw.endpoints[..] };
        let mut node_names = String::with_capacity(listed.iter().map(|e| e.node_name.len()).sum());
        let mut endpoints = Vec::with_capacity(listed.len());
        let has_sctp = ports.iter().any(|port| port.protocol == Protocol::Sctp);
        for (index, endpoint) in listed.iter().enumerate() {
            match SliceEndpoint::new(endpoint, version) {
                // Only SCTP associations outlast their endpoint's serving.
                Ok(it) if it.readiness == Readiness::Down && !has_sctp => {}
                Ok(usable) => {
                    node_names.push_str(&endpoint.node_name);
                    endpoints.push(usable);
                }
                Err(cause) => notices.error(format_args!("endpoints[{index}].addresses: {cause}")),
            }
        }
        let time = raw.metadata.annotations.trigger_time.as_ref();
        let time = time.and_then(|text| text.parse::<jiff::Timestamp>().ok());
        Box::new(Self {
            audience: raw.metadata.audience(),
            owner,
            ports: ports.into(),
            endpoints: endpoints.into(),
            weights: Weights::new(&raw.metadata.annotations, notices),
            trigger: version.zip(time.map(Into::into)),
            fault: fault.0.filter(|_| !named),
            node_names,
        })
    }

    /// Whether the two give the same Service the same endpoints.
    pub fn serves_like(&self, other: &Self) -> bool {
        (&self.owner, &self.ports, &self.endpoints, &self.fault)
            == (&other.owner, &other.ports, &other.endpoints, &other.fault)
            && self.weights == other.weights
    }

    /// Works out which endpoints are on the node of this name, and forgets the other names.
    pub fn place(&mut self, node_name: &str) {
        let names = std::mem::take(&mut self.node_names);
        let mut rest = names.as_str();
        for endpoint in &mut self.endpoints {
            let length = std::mem::take(&mut endpoint.node_name_length) as usize;
            let name;
            (name, rest) = rest.split_at_checked(length).unwrap_or_default();
            endpoint.place = match name {
                "" => Place::Unknown,
                _ if name == node_name => Place::Here,
                _ => Place::Elsewhere,
            };
        }
    }
}

fn has_too_many_hints(endpoint: &raw::Endpoint<'_>) -> bool {
    let raw::Hints { zones, nodes, .. } = &endpoint.hints;
    let bytes = zones.iter().chain(nodes).map(|hint| hint.name.len());
    zones.len() + nodes.len() > limits::HINTS || bytes.sum::<usize>() > limits::HINT_BYTES
}

impl SliceEndpoint {
    fn new(raw: &raw::Endpoint<'_>, version: Option<IpVersion>) -> Result<Self, String> {
        // The API says that an endpoint's addresses are interchangeable, and that one is used.
        let text = raw.addresses.0.as_ref().ok_or("there is no address")?;
        let ip = parse_ip(text)?;
        if let Some(version) = version.filter(|&version| version != IpVersion::of(ip)) {
            return Err(match ip.is_ipv4() && text.contains(':') {
                true => format!("{text} means {ip}, which is not IPv6, as addressType says"),
                false => format!("{ip} is not {version}, as addressType says"),
            });
        }
        let conditions = &raw.conditions;
        let readiness = match (conditions.ready, conditions.serving, conditions.terminating) {
            (None | Some(true), _, _) => Readiness::Ready,
            (_, Some(false), _) => Readiness::Down,
            (_, _, Some(true)) => Readiness::Draining,
            _ => Readiness::Lingering,
        };
        let raw::Hints { zones, nodes, .. } = &raw.hints;
        let names = |list: &[raw::Named<'_>]| list.iter().map(|n| n.name.as_ref().into()).collect();
        let hints = || Hints {
            zones: names(zones),
            nodes: names(nodes),
        };
        Ok(Self {
            ip,
            readiness,
            place: Place::Unknown,
            hints: (!zones.is_empty() || !nodes.is_empty()).then(|| Box::new(hints())),
            node_name_length: raw.node_name.len() as u32,
        })
    }
}
