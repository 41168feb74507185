//! The plugin's options and a container's port mappings, as the ports of a Service.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nftsvc::nftwire::Connection;
use nftsvc::{Endpoint, Frontend, IpNet, IpVersion, Port, Protocol, SourceTranslation};

use crate::attachment::{LONGEST_NETWORK_NAME, network_name};
use crate::failure::{Code, Failure};
use crate::field::Field;

pub struct Options {
    pub snat: bool,
    masquerades_all: bool,
}

impl Options {
    pub fn read(network: &Field<'_>) -> Result<Self, Failure> {
        if network_name(network)?.len() > LONGEST_NETWORK_NAME {
            let cause = format!("it is over the limit of {LONGEST_NETWORK_NAME} characters");
            return Err(network.get("name")?.fails(Code::Invalid, &cause));
        }
        let unsupported = |field: Field<'_>, why: &str| {
            Err(field.is_not(Code::UnsupportedField, &format!("supported: {why}")))
        };
        for key in ["conditionsV4", "conditionsV6"] {
            let field = network.get(key)?;
            if !field.items()?.is_empty() {
                return unsupported(field, "a mapping has no rule of its own to add them to");
            }
        }
        let chain = network.get("externalSetMarkChain")?;
        if chain.text()?.is_some() {
            return unsupported(
                chain,
                "remove it, as this plugin masquerades without a mark",
            );
        }
        let backend = network.get("backend")?;
        if backend.text()?.is_some_and(|it| it != "nftables") {
            return unsupported(backend, "the only backend is \"nftables\"");
        }
        // It is there to keep off other programs' bits, and we use none.
        let bit = network.get("markMasqBit")?;
        if bit.integer()?.is_some_and(|it| !(0..32).contains(&it)) {
            return Err(bit.is_not(Code::Invalid, "from 0 to 31"));
        }
        Ok(Self {
            snat: network.get("snat")?.flag()?.unwrap_or(true),
            masquerades_all: network.get("masqAll")?.flag()?.unwrap_or(false),
        })
    }

    /// One for each mapping and each of the container's `addresses` that it is for.
    pub fn ports(&self, network: &Field<'_>, addresses: &[IpNet]) -> Result<Vec<Port>, Failure> {
        let (mut ports, mut targets) = (Vec::new(), BTreeMap::new());
        for mapping in mappings(network)? {
            let (outer, inner) = (
                port(&mapping, "hostPort")?,
                port(&mapping, "containerPort")?,
            );
            let protocol = protocol(&mapping)?;
            let host = host_address(&mapping)?;
            for &address in addresses {
                let version = IpVersion::of(address.addr());
                let host = host.unwrap_or(version.unspecified());
                if IpVersion::of(host) != version {
                    continue;
                }
                match targets.insert((host, protocol, outer), inner) {
                    Some(earlier) if earlier == inner => continue,
                    Some(earlier) => {
                        let cause = format!("{outer}/{protocol} is mapped to {earlier} already");
                        return Err(mapping.fails(Code::Invalid, &cause));
                    }
                    None => {}
                }
                let frontend = Frontend::host_port(host).source_translation(self.source(address));
                let endpoint = Endpoint::local((address.addr(), inner));
                ports.push((Port::new(protocol, outer).frontend(frontend)).endpoint(endpoint));
            }
        }
        Ok(ports)
    }

    /// The container's replies to a neighbour would pass the host by. Loopback is always masqueraded.
    fn source(&self, container: IpNet) -> SourceTranslation {
        match (self.snat, self.masquerades_all) {
            (false, _) => SourceTranslation::Keep,
            (true, true) => SourceTranslation::Masquerade,
            (true, false) => SourceTranslation::MasqueradeFrom([container.trunc()].into()),
        }
    }
}

pub fn mappings<'a>(network: &Field<'a>) -> Result<Vec<Field<'a>>, Failure> {
    network.get("runtimeConfig")?.get("portMappings")?.items()
}

/// Any other than the host's would give the container the traffic of whoever has that address.
fn host_address(mapping: &Field<'_>) -> Result<Option<IpAddr>, Failure> {
    let field = mapping.get("hostIP")?;
    let host = field
        .parse::<IpAddr>("an IP address")?
        .map(|it| it.to_canonical());
    let is_plain = |it: &IpAddr| !(it.is_unspecified() || it.is_loopback() || it.is_multicast());
    if let Some(host) = host.filter(is_plain) {
        let own = Connection::open().and_then(|it| it.local_addresses());
        if !own.map_err(nftsvc::Error::from)?.contains(&host) {
            return Err(field.is_not(Code::Invalid, "an address of this host"));
        }
    }
    Ok(host)
}

fn port(mapping: &Field<'_>, key: &str) -> Result<u16, Failure> {
    let field = mapping.get(key)?;
    let number = field.integer()?.and_then(|it| u16::try_from(it).ok());
    (number.filter(|&it| it != 0)).ok_or_else(|| field.is_not(Code::Invalid, "from 1 to 65535"))
}

fn protocol(mapping: &Field<'_>) -> Result<Protocol, Failure> {
    let field = mapping.get("protocol")?;
    match field.text()?.map(str::to_ascii_lowercase).as_deref() {
        Some("tcp") | None => Ok(Protocol::Tcp),
        Some("udp") => Ok(Protocol::Udp),
        Some("sctp") => Ok(Protocol::Sctp),
        Some(_) => Err(field.is_not(Code::Invalid, "tcp, udp or sctp")),
    }
}
