//! Every named field that a rule can read, under the name that `nft` gives it.
//!
//! A field is one row. Its typed constant, its encoding, its decoding and its text all follow from
//! that row. Searches are linear within a header or a kind of call, so common fields come first.

#[macro_use]
mod row;

mod computed;
mod link;
mod metadata;
mod network;
#[cfg(test)]
mod tests;
mod transport;

use std::sync::LazyLock;

pub use computed::{fib, hash, numgen, payload};

use super::field::{Field, Header, Place, Row};
use super::forms::{Call, Kind, Numbers};

macro_rules! modules {
    ($($file:ident: $($module:ident)*;)*) => {
        $(pub use $file::{$($module),*};)*

        static MODULES: &[&[Row]] = &[$($($module::ROWS,)*)*];

        #[cfg(test)]
        fn samples() -> impl Iterator<Item = tests::Sample> {
            [$($($module::samples(),)*)*].into_iter().flatten()
        }
    };
}

// A set that is declared by its types prints with the first field that has each type.
modules! {
    network: ip ip6 icmp icmpv6 igmp;
    transport: tcp udp th sctp udplite dccp ah esp;
    link: ether vlan arp;
    metadata: meta ct rt socket osf ipsec;
    network: exthdr;
}

/// The fields of each header, and those that each kind of call loads.
struct Index {
    headers: [Vec<(Place, Field)>; Header::Ether as usize + 1],
    calls: [Vec<(Numbers, Field)>; Kind::ALL.len()],
}

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let mut index = Index {
        headers: Default::default(),
        calls: std::array::from_fn(|_| Vec::new()),
    };
    for field in Field::all() {
        if let Some(place) = field.place() {
            index.headers[place.header as usize].push((place, field));
        } else if let Some(call) = field.call() {
            index.calls[call.kind as usize].push((call.numbers, field));
        }
    }
    index
});

impl Field {
    pub(crate) const L4PROTO: Self = Self::named(meta::ROWS, "meta l4proto");
    pub(crate) const NFPROTO: Self = Self::named(meta::ROWS, "meta nfproto");
    pub(crate) const PROTOCOL: Self = Self::named(meta::ROWS, "meta protocol");
    pub(crate) const IIFTYPE: Self = Self::named(meta::ROWS, "meta iiftype");
    pub(crate) const ETHER_TYPE: Self = Self::named(ether::ROWS, "ether type");
    pub(crate) const VLAN_TYPE: Self = Self::named(vlan::ROWS, "vlan type");
    pub(crate) const IP_PROTOCOL: Self = Self::named(ip::ROWS, "ip protocol");
    pub(crate) const IP6_NEXTHDR: Self = Self::named(ip6::ROWS, "ip6 nexthdr");
    pub(crate) const ICMP_TYPE: Self = Self::named(icmp::ROWS, "icmp type");
    pub(crate) const ICMPV6_TYPE: Self = Self::named(icmpv6::ROWS, "icmpv6 type");
    pub(crate) const TH_DPORT: Self = Self::named(th::ROWS, "th dport");

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        MODULES.iter().copied().flatten().map(Self)
    }
}

impl Header {
    /// The first of its fields whose place is wanted.
    #[inline]
    pub fn field(self, wanted: impl Fn(Place) -> bool) -> Option<Field> {
        let mut fields = INDEX.headers[self as usize].iter();
        fields.find(|it| wanted(it.0)).map(|it| it.1)
    }
}

impl Call {
    /// The field that it loads, if that has a name. With a mask, it is the field that has just those
    /// bits of what is loaded.
    pub fn field(&self, mask: Option<u128>) -> Option<Field> {
        let part = |field: Field| {
            field
                .extent()
                .filter(|it| !it.is_whole())
                .map(|it| it.mask())
        };
        let mut fields = INDEX.calls[self.kind as usize].iter();
        fields
            .find(|it| it.0 == self.numbers && part(it.1) == mask)
            .map(|it| it.1)
    }
}
