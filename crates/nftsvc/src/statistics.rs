//! What packets have left in the tables.

use std::net::SocketAddr;

use nftwire::{Connection, IpVersion};

use crate::error::{Cause, Error};
use crate::layout::{self, Found, counters};
use crate::model::{Config, Destination};

/// How full the affinity sets are, and how many connections the Services have had.
///
/// Reading them needs no [`Dataplane`](crate::Dataplane), so a metrics server can do it on a thread
/// of its own.
///
/// ```no_run
/// use nftsvc::{Config, Statistics, nftwire::Connection};
///
/// let statistics = Statistics::read(&mut Connection::open()?, &Config::new())?;
/// for frontend in statistics.connections().unwrap_or_default() {
///     println!("{} at {}: {}", frontend.service(), frontend.destination(), frontend.total());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    affinity: Vec<AffinityUsage>,
    connections: Option<Vec<Connections>>,
    has_lapsed: bool,
}

impl Statistics {
    /// Reads the tables that `config` names. It blocks, and needs `CAP_NET_ADMIN`.
    ///
    /// Without connection counters the cost does not depend on the Services, nor since Linux 6.16
    /// on the clients. With them it reads an element for each endpoint of each frontend. It is no
    /// snapshot: a commit that falls into the read can leave some counts out.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::open`](crate::Dataplane::open), but for a competing writer.
    pub fn read(connection: &mut Connection, config: &Config) -> Result<Self, Error> {
        config.validate()?;
        let mut statistics = Self::default();
        for &version in &config.versions {
            let table = connection.sets(version.family(), &config.table_name)?;
            let mut table = match Found::recognise(connection, table)? {
                Found::Nothing => continue,
                Found::Other(why) => return Err(Cause::Table(why).into()),
                Found::Ours(table, _) => table,
            };
            statistics.has_lapsed |= layout::has_lapsed(connection, &mut table)?;
            if let Some([used, capacity]) = layout::affinity_use(connection, &mut table)? {
                statistics.affinity.push(AffinityUsage {
                    version,
                    used,
                    capacity,
                });
            }
            if let Some(counts) = counters::read(connection, &mut table)? {
                let all = statistics.connections.get_or_insert_default();
                all.extend(counts.into_iter().map(Connections));
            }
        }
        if let Some(all) = &mut statistics.connections {
            all.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        }
        Ok(statistics)
    }

    /// Whether the tables have a [lease](Config::lease) that nobody has renewed in time.
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed
    }

    /// One entry for each IP version that has a table.
    pub fn affinity(&self) -> &[AffinityUsage] {
        &self.affinity
    }

    /// One entry for each frontend, sorted by Service and destination. `None` unless the tables were
    /// written with [`Config::count_connections`].
    pub fn connections(&self) -> Option<&[Connections]> {
        self.connections.as_deref()
    }
}

/// How full the affinity set of one IP version is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AffinityUsage {
    version: IpVersion,
    used: usize,
    capacity: usize,
}

impl AffinityUsage {
    /// The IP version.
    pub fn version(&self) -> IpVersion {
        self.version
    }

    /// The entries that it holds: about one for each client and port. An expired one may count for a second longer.
    pub fn used(&self) -> usize {
        self.used
    }

    /// The most that it can hold. See [`Config::affinity_capacity`].
    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

/// The connections that one frontend has passed to its endpoints.
///
/// A connection, or a UDP flow, counts once, when its first packet has passed every firewall of the
/// node. The counts are the kernel's, so they survive restarts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connections(counters::Counts);

impl Connections {
    /// The id of the Service, as in [`Route::service`](crate::Route::service).
    pub fn service(&self) -> &str {
        &self.0.service
    }

    /// The frontend.
    pub fn destination(&self) -> Destination {
        self.0.destination
    }

    /// All since the Service got this frontend, also those of endpoints that are gone.
    pub fn total(&self) -> u64 {
        self.0.total
    }

    /// The endpoints that are listed and not down, sorted, each with its connections since it came.
    ///
    /// A table that counts over 20,000 endpoints is read by key, which finds only those that take
    /// new clients. The others keep their counts in the kernel, and have them when they return.
    pub fn endpoints(&self) -> &[(SocketAddr, u64)] {
        &self.0.endpoints
    }
}
