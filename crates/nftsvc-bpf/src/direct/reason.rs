use std::fmt;

use super::layout::*;

/// Why direct return leaves a packet, an endpoint or a frontend to nftables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// There is no route to the endpoint.
    NoRoute,
    /// The next hop is a default gateway, or is where the packet came from.
    Router,
    /// The route leads through a tunnel.
    Tunnel,
    /// The route leaves by an interface that was not named, or that cannot send all that the others receive.
    OtherInterface,
    /// The next hop has not told its MAC address.
    UnknownNeighbour,
    /// There is no room for the frontend, or for another node.
    MapFull,
    /// No endpoint takes new connections.
    NoEndpoint,
    /// The client is outside the source ranges.
    SourceRange,
    /// The [lease](nftsvc::Config::lease) has run out.
    Lapsed,
    /// It is a later fragment, and no first one was forwarded. Those for no Service count too.
    StrayFragment,
    /// The route has a [`Feature`](nftsvc::Feature) that the program lacks, such as affinity.
    Feature,
}

/// Those that the program counts, each with its number there.
pub(super) const COUNTED: [(Reason, u16); 10] = [
    (Reason::NoRoute, NO_ROUTE),
    (Reason::Router, ROUTER),
    (Reason::Tunnel, TUNNEL),
    (Reason::OtherInterface, OTHER_INTERFACE),
    (Reason::UnknownNeighbour, UNKNOWN_NEIGHBOUR),
    (Reason::MapFull, MAP_FULL),
    (Reason::NoEndpoint, NO_ENDPOINT),
    (Reason::SourceRange, SOURCE_RANGE),
    (Reason::Lapsed, LAPSED),
    (Reason::StrayFragment, STRAY_FRAGMENT),
];

/// A word that suits a metric's label, such as `no-route`.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoRoute => "no-route",
            Self::Router => "router",
            Self::Tunnel => "tunnel",
            Self::OtherInterface => "other-interface",
            Self::UnknownNeighbour => "unknown-neighbour",
            Self::MapFull => "map-full",
            Self::NoEndpoint => "no-endpoint",
            Self::SourceRange => "source-range",
            Self::Lapsed => "lapsed",
            Self::StrayFragment => "stray-fragment",
            Self::Feature => "feature",
        })
    }
}
