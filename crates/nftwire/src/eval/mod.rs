//! What tables do to a packet, worked out without a kernel or privileges.
//!
//! [`Host::run`] follows the first packet of a connection through the hooks as Linux does, and
//! returns every [`Outcome`] that it can have, with its odds and the rules that led there.
//!
//! ```
//! use nftwire::eval::{Fate, Host, Packet};
//! use nftwire::{Chain, Family, Hook, Priority, Proto, Rule, Table, tcp};
//!
//! let mut table = Table::new(Family::Inet, "firewall");
//! let input = table.add_chain(Chain::filter("input", Hook::Input, Priority::FILTER));
//! table[&input].push(Rule::new().when(tcp::DPORT.eq(23)).drop());
//!
//! let host = Host::new().address([192, 0, 2, 1]);
//! let telnet = Packet::new(Proto::TCP, ([203, 0, 113, 7], 40000), ([192, 0, 2, 1], 23));
//! let outcomes = host.run([&table], &telnet.arriving_on("eth0"))?;
//! assert_eq!(outcomes[0].fate(), Fate::Dropped);
//! # Ok::<(), nftwire::eval::Unknown>(())
//! ```
//!
//! It reads tables of the ip, ip6 and inet families. The host forwards, has a route to everywhere
//! and no bridge, and has never seen the connection. Of chains with the same priority the one that
//! comes later runs first, as in the kernel. A rule whose effect depends on anything else, such as
//! a rate limit or the sender's user, ends the run with [`Unknown`]: nothing is guessed.

mod flow;
mod hooks;
mod jhash;
mod outcome;
mod rules;
mod statements;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

pub use outcome::{Fate, Outcome, Step};

use crate::model::Table;
use crate::value::Proto;

/// The machine that has the tables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Host {
    addresses: Vec<IpAddr>,
    routes: Vec<(IpNet, String)>,
}

impl Host {
    /// A machine with no address but loopback's.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an address of its own.
    pub fn address(mut self, address: impl Into<IpAddr>) -> Self {
        self.addresses.push(address.into());
        self
    }

    /// Says by which interface a network is reached, for rules that ask. The longest prefix wins.
    pub fn route(mut self, network: impl Into<IpNet>, interface: impl Into<String>) -> Self {
        self.routes.push((network.into(), interface.into()));
        self
    }

    /// Every outcome that the packet can have, the likeliest first. Their odds add up to 1.
    ///
    /// # Errors
    ///
    /// [`Unknown`] if the outcome depends on something that is not modelled or that the host was
    /// not told, such as an opaque rule or a route.
    pub fn run<'a>(
        &self,
        tables: impl IntoIterator<Item = &'a Table>,
        packet: &Packet,
    ) -> Result<Vec<Outcome>, Unknown> {
        hooks::Path::new(self, tables, packet)?.outcomes()
    }

    fn owns(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains(&address)
    }

    fn interface_to(&self, address: IpAddr) -> Option<&str> {
        if self.owns(address) {
            return Some("lo");
        }
        let routes = self
            .routes
            .iter()
            .filter(|(network, _)| network.contains(&address));
        routes
            .max_by_key(|(network, _)| network.prefix_len())
            .map(|(_, name)| name.as_str())
    }
}

/// The first packet of a connection: a TCP SYN, a UDP datagram or an SCTP INIT.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Packet {
    protocol: Proto,
    source: SocketAddr,
    destination: SocketAddr,
    interface: Option<String>,
    mark: u32,
    link_header: Vec<u8>,
}

impl Packet {
    /// A packet that the host itself sends.
    pub fn new(
        protocol: Proto,
        source: impl Into<SocketAddr>,
        destination: impl Into<SocketAddr>,
    ) -> Self {
        let (source, destination) = (source.into(), destination.into());
        Self {
            protocol,
            source,
            destination,
            interface: None,
            mark: 0,
            link_header: Vec::new(),
        }
    }

    /// Makes it arrive from the network instead, on the interface of this name.
    pub fn arriving_on(self, interface: impl Into<String>) -> Self {
        Self {
            interface: Some(interface.into()),
            ..self
        }
    }

    /// Sets the mark that it starts with.
    pub fn mark(self, mark: u32) -> Self {
        Self { mark, ..self }
    }

    /// Gives the first bytes of its frame, for rules that read them as [raw payload](crate::payload).
    pub fn link_header(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            link_header: bytes.into(),
            ..self
        }
    }
}

/// Why it cannot be told what becomes of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unknown {
    cause: String,
    step: Option<Box<Step>>,
}

impl Unknown {
    fn new(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            step: None,
        }
    }

    /// The rule that could not be followed, unless the packet itself is the cause.
    pub fn step(&self) -> Option<&Step> {
        self.step.as_deref()
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot follow the packet: {}", self.cause)?;
        self.step
            .iter()
            .try_for_each(|step| write!(f, ", at {step}"))
    }
}

impl std::error::Error for Unknown {}
