//! How objects are referred to.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, num::NonZeroU64};

use super::SetRef;
use crate::value::IpVersion;

pub(crate) type Name = Arc<str>;
pub(crate) type NameMap<T> = indexmap::IndexMap<Name, T, foldhash::fast::RandomState>;

/// Which packets a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Family {
    /// IPv4 and IPv6.
    Inet = 1,
    /// IPv4.
    Ip = 2,
    /// ARP.
    Arp = 3,
    /// Everything that enters or leaves a device.
    Netdev = 5,
    /// Frames that cross a bridge.
    Bridge = 7,
    /// IPv6.
    Ip6 = 10,
}

impl Family {
    pub(crate) fn from_number(number: u8) -> Option<Self> {
        let all = [
            Self::Ip,
            Self::Ip6,
            Self::Inet,
            Self::Arp,
            Self::Bridge,
            Self::Netdev,
        ];
        all.into_iter().find(|&family| family as u8 == number)
    }

    pub(crate) fn version(self) -> Option<IpVersion> {
        [IpVersion::V4, IpVersion::V6]
            .into_iter()
            .find(|version| version.family() == self)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
            Self::Inet => "inet",
            Self::Arp => "arp",
            Self::Bridge => "bridge",
            Self::Netdev => "netdev",
        })
    }
}

impl IpVersion {
    /// The family of tables for this version alone.
    pub const fn family(self) -> Family {
        match self {
            Self::V4 => Family::Ip,
            Self::V6 => Family::Ip6,
        }
    }
}

/// A table's family and name, which together identify it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableId {
    pub(crate) family: Family,
    pub(crate) name: Name,
}

impl TableId {
    pub(crate) fn new(family: Family, name: &str) -> Self {
        Self {
            family,
            name: name.into(),
        }
    }

    /// The table's family.
    pub fn family(&self) -> Family {
        self.family
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The number by which the kernel knows a rule, for as long as the rule lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleHandle(pub(crate) NonZeroU64);

impl RuleHandle {
    /// The handle with this number, as `nft -a` lists it. There is no handle 0.
    pub fn new(number: u64) -> Option<Self> {
        NonZeroU64::new(number).map(Self)
    }

    /// The number.
    pub fn get(self) -> u64 {
        self.0.get()
    }
}

impl fmt::Display for RuleHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! id {
    ($(#[$doc:meta])* $id:ident<$($type:ident),*>) => {
        $(#[$doc])*
        ///
        /// It is cheap to clone, and valid for any table that has such an object.
        pub struct $id<$($type),*>(pub(crate) Name, PhantomData<($(fn() -> $type,)*)>);

        impl<$($type),*> $id<$($type),*> {
            /// Refers to the object of this name.
            pub fn new(name: impl AsRef<str>) -> Self {
                Self::of(name.as_ref().into())
            }

            pub(crate) fn of(name: Name) -> Self {
                Self(name, PhantomData)
            }

            /// The name.
            pub fn name(&self) -> &str {
                &self.0
            }
        }

        impl<$($type),*> AsRef<str> for $id<$($type),*> {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl<$($type),*> Clone for $id<$($type),*> {
            fn clone(&self) -> Self {
                Self::of(self.0.clone())
            }
        }

        impl<$($type),*> PartialEq for $id<$($type),*> {
            fn eq(&self, other: &Self) -> bool {
                self.0 == other.0
            }
        }

        impl<$($type),*> Eq for $id<$($type),*> {}

        impl<$($type),*> Ord for $id<$($type),*> {
            fn cmp(&self, other: &Self) -> Ordering {
                self.0.cmp(&other.0)
            }
        }

        impl<$($type),*> PartialOrd for $id<$($type),*> {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl<$($type),*> Hash for $id<$($type),*> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.0.hash(state);
            }
        }

        impl<$($type),*> fmt::Debug for $id<$($type),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($id)).field(&self.0).finish()
            }
        }
    };
}

id! {
    /// The name of a chain.
    ChainId<>
}
id! {
    /// The name of a counter.
    CounterId<>
}
id! {
    /// The name of a set with keys of type `K`.
    SetId<K>
}
id! {
    /// The name of a map from `K` to `V`.
    MapId<K, V>
}

impl<K> SetId<K> {
    pub(crate) fn reference(&self) -> SetRef {
        SetRef::Named(self.0.clone())
    }
}

impl<K, V> MapId<K, V> {
    pub(crate) fn reference(&self) -> SetRef {
        SetRef::Named(self.0.clone())
    }

    /// The map seen as the set of its keys, for `in_set`. Needs Linux 6.5.
    pub fn keys(&self) -> SetId<K> {
        SetId::of(self.0.clone())
    }
}

impl<K, V> MapId<K, RangeInclusive<V>> {
    /// The map of ranges seen as a map of values, for `map` in the target of a translation.
    pub fn for_nat(&self) -> MapId<K, V> {
        MapId::of(self.0.clone())
    }
}
