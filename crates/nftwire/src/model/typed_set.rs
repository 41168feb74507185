//! Sets and maps that know the Rust types of their keys and values.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::time::Duration;

use ipnet::IpNet;

use super::map_value::MapValue;
use super::rule::whole_millis;
use super::{
    AnySet, Content, Definition, Element, Live, ObjectId, ObjectKind, Rule, SetFlags, Shape,
    Statement, Verdict,
};
use crate::expr::Selector;
use crate::value::{Key, Value};

/// A named set of keys, which rules test in constant time.
///
/// ```
/// # use nftwire::{Set, ip, tcp};
/// let mut allowed = Set::new("allowed", (ip::SADDR, tcp::DPORT));
/// allowed.insert(([10, 0, 0, 1].into(), 22)).comment("the bastion");
/// ```
///
/// A port where the address belongs does not compile:
///
/// ```compile_fail,E0308
/// # use nftwire::{Set, ip, tcp};
/// let mut allowed = Set::new("allowed", (ip::SADDR, tcp::DPORT));
/// allowed.insert((22, 22));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Set<K>(AnySet, PhantomData<fn() -> K>);

/// A named map from keys to values or verdicts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Map<K, V>(AnySet, PhantomData<fn() -> (K, V)>);

/// The kernel lists an element with its copy of the set's statements, and equality looks at limits.
#[cold]
fn copy_limits(statements: &[Statement], element: &mut Element) {
    if statements.iter().any(Statement::is_limit) {
        element.extra_mut().statements = statements.into();
    }
}

macro_rules! common {
    ($set:ident<$($type:ident: $bound:ident),*>) => {
        impl<$($type: $bound),*> $set<$($type),*> {
            /// Sets the most elements that it takes. The kernel then sizes its hash table once,
            /// which loads about four times as fast, and refuses elements beyond.
            pub fn size(mut self, size: u32) -> Self {
                self.0.set_size(Some(size));
                self
            }

            /// Lets elements be ranges. Those that overlap are joined on the way to the kernel.
            pub fn intervals(self) -> Self {
                self.with(|set| set.flags |= SetFlags::INTERVAL)
            }

            /// Lets rules change it. Reconciling then leaves its elements and its size alone.
            /// Without a [`size`](Self::size) the kernel gives it 65,535.
            pub fn dynamic(self) -> Self {
                self.with(|set| set.flags |= SetFlags::DYNAMIC)
            }

            /// Lets elements have timeouts.
            pub fn timeouts(self) -> Self {
                self.with(|set| set.flags |= SetFlags::TIMEOUT)
            }

            /// Has elements expire after this long, unless they have a timeout of their own.
            pub fn timeout(self, timeout: Duration) -> Self {
                self.timeouts().with(|set| set.timeout = Some(whole_millis(timeout)))
            }

            /// Has each element count the packets that match it.
            pub fn counters(self) -> Self {
                self.with(|set| set.statements = vec![Statement::Counter(Live::default())])
            }

            /// Gives each element that is inserted from now on its own copy of the counters, limits,
            /// quotas and `ct count` in `state`. An element matches only while those let it.
            pub fn each(self, state: Rule) -> Self {
                self.with(|set| set.statements = state.statements().to_vec())
            }

            /// Forbids changes to its elements once a rule uses it. Reconciling replaces it instead.
            pub fn constant(self) -> Self {
                self.with(|set| set.flags |= SetFlags::CONSTANT)
            }

            /// Joins neighbouring ranges too, and has `nft` do so.
            pub fn auto_merge(self) -> Self {
                self.intervals().with(|set| set.auto_merge = true)
            }

            /// Sets how often the kernel frees expired elements.
            pub fn gc_interval(self, interval: Duration) -> Self {
                let interval = whole_millis(interval.min(Duration::from_secs(4_000_000)));
                self.timeouts().with(|set| set.gc_interval = Some(interval))
            }

            /// Has the kernel choose the smallest kind of set, and not the quickest.
            pub fn save_memory(self) -> Self {
                self.with(|set| set.save_memory = true)
            }

            /// Sets the comment. It shares 256 bytes with the description of the types.
            pub fn comment(self, text: impl AsRef<str>) -> Self {
                self.with(|set| set.comment = Some(text.as_ref().into()))
            }

            fn with(mut self, change: impl FnOnce(&mut Definition)) -> Self {
                change(self.0.definition_mut());
                self
            }

            /// Whether it has an element for exactly this key. Ranges are not searched.
            pub fn contains(&self, key: &K) -> bool {
                self.element(key).is_some()
            }

            /// The element for exactly this key, with its comment and its counter.
            pub fn element(&self, key: &K) -> Option<&Element> {
                self.0.elements.get(&key.pack(self.key_types()), None)
            }

            /// Removes the element for exactly this key, and says whether it was there.
            pub fn remove(&mut self, key: &K) -> bool {
                self.remove_range(*key..=*key)
            }

            /// Removes the element for exactly this range, and says whether it was there.
            pub fn remove_range(&mut self, keys: RangeInclusive<K>) -> bool {
                let element = self.range(keys);
                self.0.elements_mut().remove(element.key(), element.end()).is_some()
            }

            fn range(&self, keys: RangeInclusive<K>) -> Element {
                Element::range(keys.start().pack(self.key_types()), keys.end().pack(self.key_types()))
            }

            #[inline]
            fn add(&mut self, mut element: Element) -> Inserted<'_> {
                if !self.statements.is_empty() {
                    copy_limits(&self.statements, &mut element);
                }
                Inserted { usual_timeout: self.0.timeout, element: self.0.elements_mut().insert(element) }
            }

            #[inline]
            #[allow(unsafe_code)]
            pub(crate) fn view(set: &AnySet) -> Option<&Self> {
                // SAFETY: `Self` is a transparent wrapper of `AnySet`.
                Self::fits(set).then(|| unsafe { &*std::ptr::from_ref(set).cast() })
            }

            #[inline]
            #[allow(unsafe_code)]
            pub(crate) fn view_mut(set: &mut AnySet) -> Option<&mut Self> {
                // SAFETY: `Self` is a transparent wrapper of `AnySet`.
                Self::fits(set).then(|| unsafe { &mut *std::ptr::from_mut(set).cast() })
            }
        }

        impl<$($type),*> Deref for $set<$($type),*> {
            type Target = AnySet;

            fn deref(&self) -> &AnySet {
                &self.0
            }
        }

        impl<$($type),*> DerefMut for $set<$($type),*> {
            fn deref_mut(&mut self) -> &mut AnySet {
                &mut self.0
            }
        }

        impl<$($type),*> fmt::Display for $set<$($type),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl<$($type),*> From<$set<$($type),*>> for AnySet {
            fn from(set: $set<$($type),*>) -> Self {
                set.0
            }
        }
    };
}

common!(Set<K: Key>);
common!(Map<K: Key, V: MapValue>);

impl<K: Key> Set<K> {
    /// An empty set for keys of the same types as `key`.
    pub fn new(name: impl AsRef<str>, key: impl Selector<Key = K>) -> Self {
        Self(
            AnySet::new(Definition::new(name.as_ref().into(), &key.select())),
            PhantomData,
        )
    }

    #[inline]
    fn fits(set: &Definition) -> bool {
        K::fits(set.key_types()) && !set.is_map()
    }

    /// Adds a key.
    #[inline]
    pub fn insert(&mut self, key: K) -> Inserted<'_> {
        self.add(Element::new(key.pack(self.key_types())))
    }

    /// Adds a range, to a set with [`intervals`](Self::intervals). In a tuple each part is a range
    /// of its own.
    pub fn insert_range(&mut self, keys: RangeInclusive<K>) -> Inserted<'_> {
        self.add(self.range(keys))
    }

    /// Adds `*`, which matches all keys that no other element does. Needs Linux 5.13.
    pub fn insert_catch_all(&mut self) -> Inserted<'_> {
        self.add(Element::new(Value::new(&[])))
    }

    /// The elements, in no particular order. [`AnySet::elements`] also has the catch-all.
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_, K, ()>> {
        self.elements()
            .filter_map(|element| Entry::new(element, self, ()))
    }
}

impl<K: Key, V: Key> Map<K, V> {
    /// An empty map for keys of the same types as `key`, and values of the same types as `value`.
    pub fn new(
        name: impl AsRef<str>,
        key: impl Selector<Key = K>,
        value: impl Selector<Key = V>,
    ) -> Self {
        let content = Content::Values(Shape::of(&value.select()));
        Self(Set::new(name, key).0, PhantomData).with(|map| map.content = content)
    }
}

impl<K: Key> Map<K, Verdict> {
    /// An empty verdict map for keys of the same types as `key`.
    pub fn verdicts(name: impl AsRef<str>, key: impl Selector<Key = K>) -> Self {
        Self(Set::new(name, key).0, PhantomData).with(|map| map.content = Content::Verdicts)
    }
}

impl<K: Key> Map<K, ObjectId> {
    /// An empty map to named objects of one kind, for [`Rule::apply_map`].
    pub fn objects(name: impl AsRef<str>, key: impl Selector<Key = K>, kind: ObjectKind) -> Self {
        Self(Set::new(name, key).0, PhantomData).with(|map| {
            map.content = Content::Objects(kind);
            // nft 1.0.6 cannot declare such a map with `typeof`.
            if map.key_types().iter().all(|part| part.is_sized()) {
                map.key.examples.clear();
            }
        })
    }
}

impl<K: Key, V: Key> Map<K, RangeInclusive<V>> {
    /// An empty map to ranges of addresses or ports, from which NAT chooses. See
    /// [`MapId::for_nat`](crate::MapId::for_nat).
    pub fn ranges(
        name: impl AsRef<str>,
        key: impl Selector<Key = K>,
        value: impl Selector<Key = V>,
    ) -> Self {
        let content = Content::Ranges(Shape::of(&value.select()));
        Self(Set::new(name, key).0, PhantomData).with(|map| map.content = content)
    }

    /// The same as an anonymous map, for [`map_inline`](Selector::map_inline) in the target of a
    /// translation.
    pub fn for_nat(self) -> Map<K, V> {
        Map(self.0, PhantomData)
    }
}

impl<K: Key, V: MapValue> Map<K, V> {
    #[inline]
    fn fits(map: &Definition) -> bool {
        K::fits(map.key_types()) && V::held_by(map)
    }

    /// Adds a key with its value, in place of any that it had.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) -> Inserted<'_> {
        self.add(Element {
            key: key.pack(self.key_types()),
            datum: value.into_datum(self),
            extra: None,
        })
    }

    /// Adds a range with its value, to a map with [`intervals`](Self::intervals).
    pub fn insert_range(&mut self, keys: RangeInclusive<K>, value: V) -> Inserted<'_> {
        self.add(Element {
            datum: value.into_datum(self),
            ..self.range(keys)
        })
    }

    /// Sets the value for all keys that have none. Needs Linux 5.13.
    pub fn insert_catch_all(&mut self, value: V) -> Inserted<'_> {
        self.add(Element {
            key: Value::new(&[]),
            datum: value.into_datum(self),
            extra: None,
        })
    }

    /// The value for exactly this key. Ranges are not searched.
    pub fn get(&self, key: &K) -> Option<V> {
        V::from_datum(self.element(key)?.datum(), self)
    }

    /// The elements, in no particular order. [`AnySet::elements`] also has the catch-all.
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_, K, V>> {
        self.elements()
            .filter_map(|element| Entry::new(element, self, V::from_datum(element.datum(), self)?))
    }
}

fn network(net: IpNet) -> Element {
    Element::range(net.network().into(), net.broadcast().into())
}

macro_rules! networks {
    ($($address:ty),*) => {$(
        impl Set<$address> {
            /// Adds a network, to a set with [`intervals`](Self::intervals).
            pub fn insert_net(&mut self, net: impl Into<IpNet>) -> Inserted<'_> {
                self.add(network(net.into()))
            }
        }

        impl<V: MapValue> Map<$address, V> {
            /// Adds a network with its value, to a map with [`intervals`](Self::intervals).
            pub fn insert_net(&mut self, net: impl Into<IpNet>, value: V) -> Inserted<'_> {
                self.add(Element { datum: value.into_datum(self), ..network(net.into()) })
            }
        }
    )*};
}

networks!(IpAddr, Ipv4Addr, Ipv6Addr);

impl<K: Key> Extend<K> for Set<K> {
    fn extend<I: IntoIterator<Item = K>>(&mut self, keys: I) {
        let keys = keys.into_iter();
        self.reserve(keys.size_hint().0);
        keys.for_each(|key| _ = self.insert(key));
    }
}

impl<K: Key, V: MapValue> Extend<(K, V)> for Map<K, V> {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        let entries = entries.into_iter();
        self.reserve(entries.size_hint().0);
        entries.for_each(|(key, value)| _ = self.insert(key, value));
    }
}

/// An element that was just inserted, for setting its options.
#[derive(Debug)]
pub struct Inserted<'a> {
    element: Option<&'a mut Element>,
    usual_timeout: Option<Duration>,
}

impl Inserted<'_> {
    /// Sets the comment. The kernel takes 251 bytes, and `nft` loads 128.
    pub fn comment(mut self, text: impl AsRef<str>) -> Self {
        if let Some(element) = &mut self.element {
            element.extra_mut().comment = Some(text.as_ref().into());
        }
        self
    }

    /// Gives the element the counters, limits and quotas in `state`. If its set gives each element
    /// some, these must be of the same kinds.
    pub fn state(mut self, state: Rule) -> Self {
        if let Some(element) = &mut self.element {
            element.extra_mut().statements = state.statements().into();
        }
        self
    }

    /// Has the element expire after this long, in a set with [`timeouts`](Set::timeouts).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        let own = Some(whole_millis(timeout)).filter(|&own| Some(own) != self.usual_timeout);
        if let Some(element) = &mut self.element {
            element.extra_mut().timeout = own.map(|own| own.as_millis() as u64);
        }
        self
    }
}

/// A typed view of an [`Element`], to which it dereferences for the comment and the counter.
#[derive(Clone, Debug)]
pub struct Entry<'a, K, V> {
    first: K,
    last: K,
    value: V,
    element: &'a Element,
}

impl<'a, K: Key, V: Clone> Entry<'a, K, V> {
    fn new(element: &'a Element, set: &Definition, value: V) -> Option<Self> {
        let first = K::unpack(element.key(), set.key_types())?;
        let last = element
            .end()
            .map_or(Some(first), |end| K::unpack(end, set.key_types()))?;
        Some(Self {
            first,
            last,
            value,
            element,
        })
    }

    /// The key, or the lowest key of a range.
    pub fn key(&self) -> K {
        self.first
    }

    /// All keys that the element covers.
    pub fn range(&self) -> RangeInclusive<K> {
        self.first..=self.last
    }

    /// The value.
    pub fn value(&self) -> V {
        self.value.clone()
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&'a str> {
        self.element.get_comment()
    }
}

impl<K, V> Deref for Entry<'_, K, V> {
    type Target = Element;

    fn deref(&self) -> &Element {
        self.element
    }
}
