//! Values as text. The data format, flags and annotations all use these spellings.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use nftwire::IpVersion;

use super::{Balancing, Destination, Forwarding, FrontendKind, Location, Masquerade, Pods, Policy};
use super::{ProblemKind, Protocol, Readiness, SourceTranslation, Sources};

/// Text that does not spell a value. It prints the text and what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {wanted}")]
pub struct ParseError {
    text: String,
    wanted: String,
}

impl ParseError {
    fn new(text: &str, wanted: impl Into<String>) -> Self {
        let (text, wanted) = (shortened(text, 80), wanted.into());
        Self { text, wanted }
    }
}

/// The beginning of a user's text, for a message.
pub(crate) fn shortened(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// A value that is one of a few words.
pub(crate) trait Word: Copy + 'static {
    const ALL: &[Self];

    fn word(self) -> &'static str;

    /// Case, spaces, `-` and `_` do not count, so Kubernetes' `ClusterIP` and `TCP` will do.
    fn from_word(text: &str) -> Result<Self, ParseError> {
        fn letters(text: &str) -> impl Iterator<Item = u8> {
            let letters = text.trim().bytes().filter(|it| !b" -_".contains(it));
            letters.map(|it| it.to_ascii_lowercase())
        }
        let mut all = Self::ALL.iter().copied();
        let found = all.find(|it| letters(it.word()).eq(letters(text)));
        found.ok_or_else(|| {
            let words = Vec::from_iter(Self::ALL.iter().map(|it| it.word()));
            ParseError::new(text, format!("one of {}", words.join(", ")))
        })
    }
}

macro_rules! words {
    ($($type:ident { $($variant:ident: $word:literal),* })*) => {$(
        impl Word for $type {
            const ALL: &[Self] = &[$(Self::$variant),*];

            fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }
    )*};
}

words! {
    Balancing { Random: "random", FlowHash: "flow-hash", SourceHash: "source-hash" }
    Forwarding { Nat: "nat", Direct: "direct" }
    FrontendKind {
        ClusterIp: "clusterIP", LoadBalancer: "loadBalancer", ExternalIp: "externalIP",
        NodePort: "nodePort", HostPort: "hostPort"
    }
    IpVersion { V4: "IPv4", V6: "IPv6" }
    Location { Unplaced: "unplaced", Local: "local", Remote: "remote" }
    Policy { Cluster: "cluster", Local: "local" }
    ProblemKind {
        InvalidService: "invalid-service", InvalidFrontend: "invalid-frontend",
        InvalidEndpoint: "invalid-endpoint", Conflict: "conflict", IdleEndpoint: "idle-endpoint",
        IgnoredSetting: "ignored-setting", CompetingWriter: "competing-writer",
        DamagedTable: "damaged-table", RepairDue: "repair-due"
    }
    Protocol { Tcp: "tcp", Udp: "udp", Sctp: "sctp", Any: "any" }
    Readiness { Ready: "ready", Draining: "draining", Lingering: "lingering", Down: "down" }
}

macro_rules! print_and_parse {
    ($($type:ident),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.word())
            }
        }

        impl FromStr for $type {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                Self::from_word(text)
            }
        }
    )*};
}

print_and_parse!(
    Balancing,
    Forwarding,
    Policy,
    ProblemKind,
    Protocol,
    Readiness
);

/// Takes what it prints, `cluster IP`, and the data format's `clusterIP`.
impl FromStr for FrontendKind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::from_word(text)
    }
}

pub(crate) fn address(text: &str) -> Result<IpAddr, ParseError> {
    (text.trim().parse()).map_err(|_| ParseError::new(text, "an IP address"))
}

/// An address alone is a network of one.
pub(crate) fn network(text: &str) -> Result<IpNet, ParseError> {
    let parse = || match text.split_once('/') {
        Some((ip, length)) => IpNet::new(address(ip).ok()?, length.trim().parse().ok()?).ok(),
        None => address(text).ok().map(IpNet::from),
    };
    parse().ok_or_else(|| ParseError::new(text, "a network such as 192.0.2.0/24"))
}

fn networks(text: &str) -> Result<Vec<IpNet>, ParseError> {
    match text.trim() {
        "none" => Ok(Vec::new()),
        list => list.split(',').map(network).collect(),
    }
}

fn list(networks: &[IpNet]) -> String {
    match networks {
        [] => "none".into(),
        _ => Vec::from_iter(networks.iter().map(IpNet::to_string)).join(","),
    }
}

/// Prints as `any`, `none`, or networks such as `192.0.2.0/24,2001:db8::/32`.
impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.networks().map_or("any".into(), list))
    }
}

impl FromStr for Sources {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim() {
            "any" => Ok(Self::any()),
            list => networks(list).map(Self::only),
        }
    }
}

/// Prints as `automatic`, `keep`, `masquerade`, `masquerade-from:10.88.0.0/16,fd00::/64`, or the address.
impl fmt::Display for SourceTranslation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Automatic => f.pad("automatic"),
            Self::Keep => f.pad("keep"),
            Self::Masquerade => f.pad("masquerade"),
            Self::MasqueradeFrom(networks) => f.pad(&format!("masquerade-from:{}", list(networks))),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl FromStr for SourceTranslation {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let wanted = "automatic, keep, masquerade, masquerade-from:NETWORKS or an IP address";
        let lower = text.trim().to_ascii_lowercase();
        match (&*lower, lower.strip_prefix("masquerade-from:")) {
            ("automatic", _) => Ok(Self::Automatic),
            ("keep", _) => Ok(Self::Keep),
            ("masquerade", _) => Ok(Self::Masquerade),
            (_, Some(list)) => Ok(Self::MasqueradeFrom(networks(list)?.into())),
            _ => (address(text).map(Self::Address)).map_err(|_| ParseError::new(text, wanted)),
        }
    }
}

/// Prints as `mark:14` or `sets`. `mark` alone parses as the default.
impl fmt::Display for Masquerade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mark(bit) => f.pad(&format!("mark:{bit}")),
            Self::Sets => f.pad("sets"),
        }
    }
}

impl FromStr for Masquerade {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let bit = |text: &str| text.strip_prefix("mark:")?.trim().parse().ok();
        match &*text.trim().to_ascii_lowercase() {
            "sets" => Ok(Self::Sets),
            "mark" => Ok(Self::default()),
            other => (bit(other).map(Self::Mark))
                .ok_or_else(|| ParseError::new(text, "mark, mark:BIT or sets")),
        }
    }
}

/// Prints as `unknown`, networks as in [`Sources`], `interface:NAME` or `interface-prefix:NAME`.
impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Unknown => "unknown".into(),
            Self::Networks(networks) => list(networks),
            Self::Interface(name) => format!("interface:{name}"),
            Self::InterfacePrefix(name) => format!("interface-prefix:{name}"),
        })
    }
}

impl FromStr for Pods {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().split_once(':') {
            Some(("interface", name)) => Ok(Self::Interface(name.into())),
            Some(("interface-prefix", name)) => Ok(Self::InterfacePrefix(name.into())),
            _ if text.trim() == "unknown" => Ok(Self::Unknown),
            _ => networks(text).map(Self::Networks),
        }
    }
}

impl FromStr for Destination {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || {
            let (place, protocol) = text.trim().split_once('/')?;
            let (first, last) = place.split_once('-').unzip();
            let first: SocketAddr = first.unwrap_or(place).parse().ok()?;
            let mut to = Self::new(first.ip(), protocol.parse().ok()?, first.port());
            to.last = last.map_or(Ok(to.port), str::parse).ok()?;
            (to.port <= to.last && (to.protocol != Protocol::Any || to.last == 0)).then_some(to)
        };
        let wanted = "a destination such as 10.96.0.1:443/tcp or [fd00::1]:5000-5999/udp";
        parse().ok_or_else(|| ParseError::new(text, wanted))
    }
}
