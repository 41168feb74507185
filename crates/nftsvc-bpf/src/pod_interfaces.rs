//! The map of pods that have only one way out.
//!
//! A pod routes a balanced connection by its endpoint, and any other by the cluster IP. The programs
//! cannot ask for a route, so they take only the pods for which there is no choice.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use aya::maps::{Map, MapData};
use foldhash::{HashMap, HashSet};

use crate::error::{Context, Error};
use crate::layout::{InterfaceName, Ip};
use crate::rtnetlink::{Lister, Peer};
use crate::target::{is_routed, words};

pub(crate) const MAP: &str = "POD_INTERFACES";

pub(crate) struct PodInterfaces {
    map: aya::maps::HashMap<MapData, Ip, InterfaceName>,
    present: HashMap<Ip, InterfaceName>,
}

impl PodInterfaces {
    pub fn adopt(maps: &Path) -> Result<Self, Error> {
        let action = "read the BPF map of pods' interfaces";
        let map = MapData::from_pin(maps.join(MAP));
        let map = map.and_then(|map| aya::maps::HashMap::try_from(Map::HashMap(map)));
        let map = map.doing(action)?;
        let present = map.iter().collect::<Result<_, _>>().doing(action)?;
        Ok(Self { map, present })
    }

    pub fn refresh(&mut self) {
        let wanted = survey().unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot list the pods' interfaces, so nftables serves them");
            HashMap::default()
        });
        (self.present).retain(|ip, _| wanted.contains_key(ip) || self.map.remove(ip).is_err());
        for (ip, name) in wanted {
            // A pod that does not fit is left to nftables.
            if self.present.get(&ip) != Some(&name) && self.map.insert(ip, name, 0).is_ok() {
                self.present.insert(ip, name);
            }
        }
    }
}

fn survey() -> io::Result<HashMap<Ip, InterfaceName>> {
    let mut lister = Lister::open()?;
    let own = lister.interfaces(None)?;
    let pods: HashSet<Peer> = own.iter().filter_map(|link| link.peer).collect();
    let mut found = HashMap::default();
    for pod in pods {
        let (addresses, interface) = match look_at(&mut lister, pod) {
            // It has just gone.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => continue,
            result => result?,
        };
        for address in addresses {
            // The programs know a pod by its address, so two that share one cannot be told apart.
            (found.entry(words(address)).and_modify(|it| *it = None)).or_insert(interface);
        }
    }
    let plain = found.into_iter().filter_map(|(ip, name)| Some((ip, name?)));
    Ok(plain.collect())
}

/// A pod's addresses, and its interface if it has one alone, with one address of each version.
fn look_at(lister: &mut Lister, pod: Peer) -> io::Result<(Vec<IpAddr>, Option<InterfaceName>)> {
    let (mut addresses, mut interfaces) = (lister.addresses(pod)?, lister.interfaces(Some(pod))?);
    addresses.retain(is_routed);
    interfaces.retain(|interface| interface.leads_out);
    let v4 = addresses.iter().filter(|ip| ip.is_ipv4()).count();
    let only = match &interfaces[..] {
        [only] if v4 <= 1 && addresses.len() - v4 <= 1 => Some(only.name),
        _ => None,
    };
    Ok((addresses, only))
}
