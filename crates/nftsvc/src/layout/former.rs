//! A set that no rule reads: the endpoints that have left a frontend's pools and may still have flows.
//! By it a later process tells the flows that we translated from those of other programs.

use std::time::Duration;

use nftwire::prelude::*;
use nftwire::{SetId, Transaction};

use super::keys::proto;
use super::read::Snapshot;
use crate::model::{AddrPort, Destination, Protocol};

const NAME: &str = "former-endpoints";
/// How long after a crash the next start still finds the flows of an endpoint that has gone.
const MEMORY: Duration = Duration::from_secs(3600);

/// The third field is the port, plus 65,536 for each further one of a range. It has the type of a
/// mark, since `nft` 1.0.6 loads no plain number in a key of five fields.
type Key = (std::net::IpAddr, Proto, u32, std::net::IpAddr, u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub frontend: Destination,
    pub endpoint: AddrPort,
    /// While the endpoint is still listed, as one that drains is, its record does not.
    pub expires: bool,
}

/// Dynamic, so that comparing tables leaves its elements out.
pub(super) fn set(version: IpVersion) -> Set<Key> {
    let (address, ports) = (|| version.daddr(), meta::MARK);
    let set = Set::new(
        NAME,
        (address(), meta::L4PROTO, ports, address(), th::DPORT),
    );
    let about = "Endpoints that may still have flows to clean up";
    set.dynamic().timeouts().comment(about)
}

pub(crate) fn read(snapshot: &Snapshot) -> impl Iterator<Item = Record> {
    let tables = snapshot.tables.iter().filter_map(|it| it.ours());
    let sets = tables.filter_map(|table| table.get(&SetId::<Key>::new(NAME)));
    sets.flat_map(|set| {
        set.iter().filter_map(move |entry| {
            let key @ (ip, number, ports, to, to_port) = entry.key();
            let protocols = [Protocol::Udp, Protocol::Sctp, Protocol::Any];
            let protocol = protocols.into_iter().find(|&it| proto(it) == number)?;
            let frontend = Destination {
                last: (ports as u16).checked_add((ports >> 16) as u16)?,
                ..Destination::new(ip, protocol, ports as u16)
            };
            let timeout = set.element(&key)?.get_timeout();
            Some(Record {
                frontend,
                endpoint: std::net::SocketAddr::new(to, to_port).into(),
                expires: timeout.is_some_and(|it| !it.is_zero()),
            })
        })
    })
}

/// Queues these records in place of those with the same keys, or with `flush` of all.
pub(crate) fn write(
    records: &[Record],
    flush: bool,
    table: (IpVersion, &str),
    transaction: &mut Transaction,
) {
    let version = table.0;
    let records = records.iter().filter(|it| it.frontend.version() == version);
    if !flush && records.clone().next().is_none() {
        return;
    }
    let table = Table::new(version.family(), table.1);
    let mut timed = set(version);
    let mut bare = timed.clone();
    for record in records {
        let (to, endpoint) = (record.frontend, record.endpoint);
        let ports = u32::from(to.last - to.port) << 16 | u32::from(to.port);
        let key = (to.ip, proto(to.protocol), ports, endpoint.ip, endpoint.port);
        bare.insert(key);
        let element = timed.insert(key);
        if record.expires {
            element.timeout(MEMORY);
        }
    }
    if flush {
        transaction.flush_set(&table, NAME);
    } else {
        // Before Linux 6.12 an element keeps its first timeout, and only one that is there can be deleted.
        transaction.add_elements(&table, &bare);
        transaction.delete_elements(&table, &bare);
    }
    transaction.add_elements(&table, &timed);
}
