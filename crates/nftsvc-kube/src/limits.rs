//! How much input is accepted, for those who read files. Every limit is far above what real clusters
//! have, and a later release may raise it.

use nftsvc::{Balancing, Port, Service, SourceTranslation};

/// Bytes in one file.
pub const FILE_BYTES: usize = 1 << 30;

/// Bytes in one YAML file, which is many times slower to read than JSON.
pub(crate) const YAML_BYTES: usize = 256 << 20;

/// Bytes in a configuration file. A ConfigMap holds 1 MiB.
pub const CONFIG_BYTES: usize = 4 << 20;

/// Bytes in one object from the API server, once decompressed. etcd stores 1.5 MiB by default.
#[cfg(feature = "watch")]
pub(crate) const SERVED_OBJECT_BYTES: usize = 64 << 20;

/// The same in protobuf, where two bytes can stand for a whole entry of a list.
#[cfg(feature = "watch")]
pub(crate) const PROTOBUF_OBJECT_BYTES: usize = 8 << 20;

/// Bytes in one list from the API server, once decompressed.
#[cfg(feature = "watch")]
pub(crate) const SERVED_LIST_BYTES: usize = FILE_BYTES;

/// ConfigMap values that mention `KubeProxyConfiguration`. Each is parsed with fresh YAML limits.
pub(crate) const CONFIG_CANDIDATES: usize = 4;

/// Levels of nesting in YAML. In JSON it is 127, which values that we ignore may exceed.
pub(crate) const YAML_DEPTH: usize = 64;

/// Values that the aliases of one YAML file may expand to.
pub(crate) const ALIASED_VALUES: usize = 1_000_000;

/// Bytes of text that the aliases of one YAML file may expand to.
pub(crate) const ALIASED_BYTES: usize = 64 << 20;

/// Objects in one List, and documents in one file.
pub(crate) const OBJECTS: usize = 1_000_000;

/// Entries in all the lists that we read of one object: its endpoints, addresses, ports and so on.
pub(crate) const LIST_ENTRIES: usize = 500_000;

/// Keys of one object in our own format, where none has over 20.
pub(crate) const TREE_KEYS: usize = 64;

/// Hints of one endpoint. They are copied for each port of its Service. Kubernetes allows 16.
pub(crate) const HINTS: usize = 32;

/// Bytes in the names of those hints.
pub(crate) const HINT_BYTES: usize = 4096;

/// What one Service may expand to: the sum, over its frontends, of one, its endpoints and its
/// source ranges.
pub const SERVICE_ENTRIES: usize = 1_000_000;

/// The same sum over all Services, which [`Cluster::oversize`](crate::Cluster::oversize) checks.
pub const CLUSTER_ENTRIES: usize = 10_000_000;

pub(crate) const ENTRIES: &str = "entries (frontends, each with its endpoints and source ranges)";

pub(crate) fn check_entries(entries: usize) -> Result<(), String> {
    let cause = || format!("it has {entries} {ENTRIES}, over the limit of {SERVICE_ENTRIES}");
    (entries <= SERVICE_ENTRIES).then_some(()).ok_or_else(cause)
}

/// About how many set elements a Service needs. Hashes, weights and ranges multiply them.
pub fn entries(service: &Service) -> usize {
    let of_port = |port: &Port| {
        let (endpoints, frontends) = (port.get_endpoints(), port.get_frontends());
        let weights = (endpoints.iter()).map(|it| usize::from(it.get_weight().max(1)));
        let least = weights.clone().min().unwrap_or(1);
        let slots = match service.get_balancing() {
            Balancing::Random if weights.clone().all(|it| it == least) => 0,
            // Weights are rounded so that the least has 64 slots at most.
            Balancing::Random => weights.sum::<usize>() / least * least.min(64),
            _ => service.get_hash_buckets() as usize,
        };
        let width = usize::from(port.last_number().saturating_sub(port.number())) + 1;
        let pieces = match endpoints
            .iter()
            .all(|it| it.address().port() == port.number())
        {
            true => (2 * width.ilog2() as usize).max(1),
            false => width,
        };
        let each = (1 + slots.min(1 << 16).max(endpoints.len())).saturating_mul(pieces);
        let ranges = frontends.iter().map(|it| {
            let masqueraded = match it.get_source_translation() {
                SourceTranslation::MasqueradeFrom(networks) => networks.len(),
                _ => 0,
            };
            (masqueraded + it.get_sources().networks().map_or(0, <[_]>::len)).saturating_mul(pieces)
        });
        ranges.fold(frontends.len().saturating_mul(each), usize::saturating_add)
    };
    (service.get_ports().iter().map(of_port)).fold(0, usize::saturating_add)
}
