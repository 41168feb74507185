//! The `nftsvc/` annotations that say what Kubernetes has no field for.
//!
//! The API server does not validate annotations, so a bad one costs only itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use nftsvc::{Forwarding, Frontend, Service, SourceTranslation};

use super::check::Notices;
use super::decode::Label;
use super::raw::Annotations;
use super::service::ServicePort;
use crate::address::{parse_ip, parse_network};
use crate::notice::{Quoted, Severity};

/// Those of a Service that few have, and that are therefore kept apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extras {
    pub weights: Option<Box<Weights>>,
    /// The ports that became ranges: their indices, and last ports.
    pub ranges: BTreeMap<usize, u16>,
    /// One, or an address of each IP version.
    translations: Vec<SourceTranslation>,
    hash_buckets: Option<u32>,
    forwarding: Forwarding,
}

impl Extras {
    pub(super) fn new(
        given: &Annotations<'_>,
        ports: &[ServicePort],
        cluster_ips: &[IpAddr],
        notices: &mut Notices,
    ) -> Option<Box<Self>> {
        let word = |text: &str| text.parse().map_err(|error| format!("{error}"));
        let (source, buckets) = (&given.source_translation, &given.hash_buckets);
        let ranges = notices.annotation("port-ranges", &given.port_ranges, |it| ranges(it, ports));
        let translations = notices.annotation("source-translation", source, translations);
        let extras = Self {
            weights: Weights::new(given, notices),
            ranges: ranges.unwrap_or_default(),
            translations: translations.unwrap_or_default(),
            hash_buckets: notices.annotation("hash-buckets", buckets, hash_buckets),
            forwarding: (notices.annotation("forwarding", &given.forwarding, word))
                .unwrap_or_default(),
        };
        for node_port in extras
            .ranges
            .keys()
            .filter_map(|&index| ports[index].node_port)
        {
            let text = format_args!(
                "annotation nftsvc/port-ranges: a range has no node port, so {node_port} is not served"
            );
            notices.add(Severity::Warning, text);
        }
        let lacks_source = |ip: &&IpAddr| extras.translation(Some(**ip)).is_none();
        if let Some(ip) = cluster_ips.iter().find(lacks_source)
            && !extras.translations.is_empty()
        {
            let version = nftsvc::IpVersion::of(*ip);
            let text = format_args!(
                "annotation nftsvc/source-translation: no address is {version}, so it has no say in {version}"
            );
            notices.add(Severity::Warning, text);
        }
        (extras != Self::default()).then(|| extras.into())
    }

    fn translation(&self, frontend: Option<IpAddr>) -> Option<&SourceTranslation> {
        self.translations.iter().find(|it| match (it, frontend) {
            (SourceTranslation::Address(source), Some(ip)) => source.is_ipv4() == ip.is_ipv4(),
            _ => true,
        })
    }

    pub fn frontend(&self, frontend: Frontend) -> Frontend {
        let translation = self.translation(frontend.address());
        frontend.source_translation(translation.cloned().unwrap_or_default())
    }

    pub fn service(&self, service: Service) -> Service {
        let service = service.forwarding(self.forwarding);
        self.hash_buckets
            .into_iter()
            .fold(service, Service::hash_buckets)
    }
}

impl Notices {
    /// An empty annotation is the same as none.
    fn annotation<T>(
        &mut self,
        name: &str,
        text: &Label<'_>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = text.as_deref().map(str::trim).filter(|it| !it.is_empty())?;
        let report = |cause| self.error(format_args!("annotation nftsvc/{name}: {cause}"));
        parse(text).map_err(report).ok()
    }
}

/// Commas and line ends part a list.
fn entries(list: &str) -> impl Iterator<Item = &str> {
    let entries = list.split([',', '\n']).map(str::trim);
    entries.filter(|it| !it.is_empty())
}

/// `nftsvc/weights`, of a Service or a slice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Weights {
    by_network: BTreeMap<IpNet, u16>,
    lengths: BTreeSet<u8>,
    otherwise: Option<u16>,
}

impl Weights {
    pub(super) fn new(given: &Annotations<'_>, notices: &mut Notices) -> Option<Box<Self>> {
        (notices.annotation("weights", &given.weights, Self::parse)).map(Box::new)
    }

    fn parse(list: &str) -> Result<Self, String> {
        let mut all = Self::default();
        for entry in entries(list) {
            let (network, weight) = entry.split_once('=').unzip();
            let wanted = "a weight from 0 to 65535, alone or after ADDRESS= or CIDR=";
            let weight = weight.unwrap_or(entry).trim().parse();
            let weight = weight.map_err(|_| format!("{} is not {wanted}", Quoted(entry)))?;
            let earlier = match network {
                None => all.otherwise.replace(weight),
                Some(text) if text.contains('/') => {
                    all.by_network.insert(parse_network(text)?, weight)
                }
                Some(text) => all.by_network.insert(parse_ip(text)?.into(), weight),
            };
            if earlier.is_some_and(|earlier| earlier != weight) {
                return Err(format!("{} contradicts an earlier entry", Quoted(entry)));
            }
        }
        all.lengths = all.by_network.keys().map(IpNet::prefix_len).collect();
        Ok(all)
    }

    /// The narrowest entry counts.
    pub fn of(&self, ip: IpAddr) -> Option<u16> {
        let entry = |&length| self.by_network.get(&IpNet::new(ip, length).ok()?.trunc());
        let narrowest = self.lengths.iter().rev().find_map(entry);
        narrowest.copied().or(self.otherwise)
    }
}

fn ranges(list: &str, ports: &[ServicePort]) -> Result<BTreeMap<usize, u16>, String> {
    let key = |(index, port): (_, &ServicePort)| ((port.protocol, port.number), index);
    let indices = BTreeMap::from_iter(ports.iter().enumerate().map(key));
    let parse = |entry: &str| {
        let (numbers, protocol) = entry.split_once('/').unwrap_or((entry, "tcp"));
        let (first, last) = numbers.split_once('-')?;
        let [first, last] = [first, last].map(|it| it.trim().parse::<u16>().ok());
        Some((protocol.parse().ok()?, first?, last?)).filter(|it| it.1 <= it.2)
    };
    let mut ranges = BTreeMap::new();
    for entry in entries(list) {
        let quoted = Quoted(entry);
        let range =
            parse(entry).ok_or_else(|| format!("{quoted} is not a range such as 10000-20000/udp"));
        let (protocol, first, last) = range?;
        let Some(&index) = indices.get(&(protocol, first)) else {
            return Err(format!(
                "{quoted} must begin at a port of the Service, and it has no {first}/{protocol}"
            ));
        };
        if ranges
            .insert(index, last)
            .is_some_and(|other| other != last)
        {
            return Err(format!("{quoted} contradicts an earlier entry"));
        }
    }
    Ok(ranges)
}

fn translations(text: &str) -> Result<Vec<SourceTranslation>, String> {
    let Ok(addresses) = entries(text).map(parse_ip).collect::<Result<Vec<_>, _>>() else {
        let text = Vec::from_iter(entries(text))
            .join(",")
            .replace("from:,", "from:");
        return Ok(vec![text.parse().map_err(|error| format!("{error}"))?]);
    };
    let is_no_host = |ip: &&IpAddr| ip.is_unspecified() || ip.is_loopback() || ip.is_multicast();
    if let Some(ip) = addresses.iter().find(is_no_host) {
        return Err(format!(
            "{ip} is not an address that an endpoint can answer to"
        ));
    }
    if crate::address::first_of_each_version(addresses.iter().copied()) != addresses {
        return Err("there is more than one address of a family".into());
    }
    Ok(addresses
        .into_iter()
        .map(SourceTranslation::Address)
        .collect())
}

fn hash_buckets(text: &str) -> Result<u32, String> {
    let is_valid = |it: &u32| it.is_power_of_two() && (16..=1 << 16).contains(it);
    let buckets = text.parse().ok().filter(is_valid);
    buckets.ok_or_else(|| format!("{} is not a power of two from 16 to 65536", Quoted(text)))
}
