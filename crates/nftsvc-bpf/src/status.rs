use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use nftsvc::Route;

use crate::deadline::Deadline;
use crate::pins::{Pins, subfolders};
use crate::pod_networks::PodNetworks;
use crate::programs::{CGROUP_LINK, CONFINED_LINK, LINKS, POD_PROGRAM};
use crate::{Error, endpoints, target};

/// What the attached programs do, as read from the kernel by [`status`](crate::status).
#[derive(Clone, Debug)]
pub struct Status {
    cgroup: PathBuf,
    pods: bool,
    has_lapsed: bool,
    is_confined: bool,
    frontends: BTreeMap<SocketAddr, Vec<SocketAddr>>,
}

impl Status {
    pub(crate) fn read(pins: &Pins) -> Result<Option<Self>, Error> {
        for maps in pins.known_maps()? {
            for links in subfolders(&maps, LINKS)? {
                let Ok(cgroup) = links.join(CGROUP_LINK).read_link() else {
                    continue;
                };
                let pods = links.join(POD_PROGRAM).exists();
                let has_lapsed = Deadline::has_passed(&maps)?;
                let lists = endpoints::read(&maps)?.into_iter().map(|(frontend, list)| {
                    let mut endpoints: Vec<_> = list.slots.into_iter().map(Into::into).collect();
                    endpoints.sort_unstable();
                    (frontend.into(), endpoints)
                });
                return Ok(Some(Self {
                    cgroup,
                    pods: pods && !PodNetworks::adopt(&maps)?.is_empty(),
                    has_lapsed,
                    is_confined: links.join(CONFINED_LINK).is_symlink(),
                    frontends: lists.filter(|_| !has_lapsed).collect(),
                }));
            }
        }
        Ok(None)
    }

    /// The cgroup, by the path that the process that attached the programs saw.
    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// Whether [pods](crate::Options::pods) are balanced: they were asked for, and the
    /// configuration shows that some need no masquerade.
    pub fn balances_pods(&self) -> bool {
        self.pods
    }

    /// Whether the [lease](nftsvc::Config::lease) has run out, so that nothing is balanced.
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed
    }

    /// Whether the cgroup was [confined](crate::is_confined) to the container that attached the programs.
    pub fn is_confined(&self) -> bool {
        self.is_confined
    }

    /// The TCP addresses that are balanced, in order, each with its sorted endpoints. A node port is on
    /// 127.0.0.1 or ::1.
    pub fn frontends(&self) -> impl ExactSizeIterator<Item = (SocketAddr, &[SocketAddr])> {
        (self.frontends.iter()).map(|(&frontend, endpoints)| (frontend, endpoints.as_slice()))
    }

    /// The sorted endpoints of a TCP address, if it is balanced.
    pub fn endpoints(&self, address: SocketAddr) -> Option<&[SocketAddr]> {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        self.frontends.get(&address).map(Vec::as_slice)
    }

    /// The address at which a route is balanced, unless it is left to nftables.
    pub fn address_of(&self, route: &Route) -> Option<SocketAddr> {
        let address = target::frontend(route)?.into();
        self.frontends.contains_key(&address).then_some(address)
    }
}
