//! The trie of sources that reach cluster IPs without a masquerade.

use std::path::Path;

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Map, MapData};
use nftsvc::{Config, IpNet};

use crate::error::{Context, Error};
use crate::layout::PodAddress;
use crate::target::words;

pub(crate) const MAP: &str = "POD_NETWORKS";

// SAFETY: it is `repr(C)`, made of integers, and has no padding.
#[allow(unsafe_code)]
unsafe impl aya::Pod for PodAddress {}

/// A length in bits, and an address.
type Prefix = (u32, PodAddress);

pub(crate) struct PodNetworks {
    trie: LpmTrie<MapData, PodAddress, u8>,
    present: Vec<Prefix>,
}

impl PodNetworks {
    pub fn adopt(maps: &Path) -> Result<Self, Error> {
        let action = "read the BPF map of pod networks";
        let map = MapData::from_pin(maps.join(MAP));
        let trie = map.and_then(|map| LpmTrie::try_from(Map::LpmTrie(map)));
        let trie = trie.doing(action)?;
        let keys = trie
            .keys()
            .map(|key| key.map(|key| (key.prefix_len(), key.data())));
        let present = keys.collect::<Result<_, _>>().doing(action)?;
        Ok(Self { trie, present })
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty()
    }

    /// Removes the networks that `config` masquerades.
    pub fn withdraw(&mut self, config: &Config) {
        let wanted = unmasqueraded(config);
        self.present.retain(|prefix| {
            wanted.contains(prefix) || self.trie.remove(&Key::new(prefix.0, prefix.1)).is_err()
        });
    }

    pub fn publish(&mut self, config: &Config) {
        for prefix in unmasqueraded(config) {
            if !self.present.contains(&prefix) {
                match self.trie.insert(&Key::new(prefix.0, prefix.1), 0, 0) {
                    Ok(()) => self.present.push(prefix),
                    Err(error) => tracing::warn!(%error, "a pod network is left to nftables"),
                }
            }
        }
    }
}

fn unmasqueraded(config: &Config) -> Vec<Prefix> {
    let prefix = |network: IpNet| {
        let host_bits = u32::from(network.max_prefix_len() - network.prefix_len());
        let address = PodAddress {
            is_v4: network.addr().is_ipv4().into(),
            ip: words(network.network()),
        };
        (8 * size_of::<PodAddress>() as u32 - host_bits, address)
    };
    let networks = config.unmasqueraded_networks();
    networks.into_iter().map(prefix).collect()
}
