//! Tables.

use std::ops::{Index, IndexMut};

use super::{
    AnySet, Chain, ChainId, CounterId, Definition, Family, Map, MapId, MapValue, Name, NameMap,
    Object, ObjectId, ObjectKind, Set, SetId, Sets, TableId,
};
use crate::value::Key;

/// The kernel's flags of a table.
pub(crate) struct TableFlags;

impl TableFlags {
    pub const DORMANT: u32 = 1;
    pub const OWNER: u32 = 2;
    pub const PERSIST: u32 = 4;
}

/// Chains, sets and named objects that belong together, as a plain value.
///
/// Index it with the ids that its `add_*` methods return. It prints in `nft` syntax, with objects in
/// the order in which they were added and elements sorted. Equality ignores that order.
/// `{:#}` leaves unsorted the few kinds of set that `nft` does, so that a table which was read back
/// lists exactly as before once it is loaded again.
///
/// # Panics
///
/// As with a `HashMap`, indexing panics if the table lacks the object, or if a set or a map has
/// other types than its id. Use [`get`](Self::get) on a table that was read from the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Table {
    pub(crate) id: TableId,
    pub(crate) flags: u32,
    pub(crate) comment: Option<Name>,
    pub(crate) chains: NameMap<Chain>,
    pub(crate) sets: NameMap<AnySet>,
    pub(crate) objects: indexmap::IndexMap<(ObjectKind, Name), Object, foldhash::fast::RandomState>,
}

impl Table {
    /// An empty table.
    pub fn new(family: Family, name: impl AsRef<str>) -> Self {
        Self {
            id: TableId::new(family, name.as_ref()),
            flags: 0,
            comment: None,
            chains: NameMap::default(),
            sets: NameMap::default(),
            objects: Default::default(),
        }
    }

    /// Sets the comment, which the kernel cannot change once the table exists.
    pub fn comment(mut self, text: impl AsRef<str>) -> Self {
        self.comment = Some(text.as_ref().into());
        self
    }

    /// Takes its base chains off their hooks, so that it sees no packets, or puts them back.
    pub fn dormant(mut self, dormant: bool) -> Self {
        self.flags =
            self.flags & !TableFlags::DORMANT | if dormant { TableFlags::DORMANT } else { 0 };
        self
    }

    /// Ties it to the connection that creates it: no other can change it, `flush ruleset` spares
    /// it, and it goes when that connection closes. Needs Linux 5.12.
    pub fn owned(mut self) -> Self {
        self.flags |= TableFlags::OWNER;
        self
    }

    /// Like [`owned`](Self::owned), but the table outlives the connection. Another that reconciles it
    /// then becomes its owner, and its counters and dynamic elements stay. Needs Linux 6.9.
    pub fn persistent(mut self) -> Self {
        self.flags |= TableFlags::OWNER | TableFlags::PERSIST;
        self
    }

    /// The family and the name.
    pub fn id(&self) -> &TableId {
        &self.id
    }

    /// The family.
    pub fn family(&self) -> Family {
        self.id.family
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.id.name
    }

    /// The comment.
    pub fn get_comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    /// Whether it sees no packets.
    pub fn is_dormant(&self) -> bool {
        self.flags & TableFlags::DORMANT != 0
    }

    /// Adds a chain, in place of any of the same name.
    pub fn add_chain(&mut self, chain: Chain) -> ChainId {
        let name = chain.name.clone();
        self.chains.insert(name.clone(), chain);
        ChainId::of(name)
    }

    /// Adds a set, in place of any set or map of the same name.
    pub fn add_set<K>(&mut self, set: Set<K>) -> SetId<K> {
        SetId::of(self.put_set(set.into()))
    }

    /// Adds a map, in place of any set or map of the same name.
    pub fn add_map<K, V>(&mut self, map: Map<K, V>) -> MapId<K, V> {
        MapId::of(self.put_set(map.into()))
    }

    /// Adds a set or a map in its dynamic form, such as one from another table.
    pub fn add_any_set(&mut self, set: AnySet) {
        self.put_set(set);
    }

    fn put_set(&mut self, set: AnySet) -> Name {
        let name = set.name.clone();
        self.sets.insert(name.clone(), set);
        name
    }

    /// Adds a named counter, in place of any of the same name.
    pub fn add_counter(&mut self, name: impl AsRef<str>) -> CounterId {
        CounterId::of(self.add_named(Object::new_counter(name)).0)
    }

    /// Adds a named object or a flowtable, in place of any of the same kind and name.
    pub fn add_named(&mut self, object: Object) -> ObjectId {
        let id = ObjectId(object.name.clone(), object.kind);
        self.add_object(object);
        id
    }

    /// Adds a named object, such as one from another table.
    pub fn add_object(&mut self, object: Object) {
        self.objects
            .insert((object.kind, object.name.clone()), object);
    }

    /// Removes a chain, in constant time: the last chain takes its place in the order.
    pub fn remove_chain(&mut self, name: impl AsRef<str>) -> Option<Chain> {
        self.chains.swap_remove(name.as_ref())
    }

    /// Removes a set or a map, likewise.
    pub fn remove_set(&mut self, name: impl AsRef<str>) -> Option<AnySet> {
        self.sets.swap_remove(name.as_ref())
    }

    /// Removes a named object, likewise.
    pub fn remove_object(&mut self, kind: ObjectKind, name: impl AsRef<str>) -> Option<Object> {
        self.objects.swap_remove(&(kind, Name::from(name.as_ref())))
    }

    /// Empties every set and map, and keeps the room that the elements took.
    pub fn clear_elements(&mut self) {
        self.sets.values_mut().for_each(AnySet::clear);
    }

    /// The object with this id, unless it is missing or has other types.
    #[inline]
    pub fn get<I: Id>(&self, id: &I) -> Option<&I::Object> {
        id.find(self)
    }

    /// Like [`get`](Self::get), for changes.
    #[inline]
    pub fn get_mut<I: Id>(&mut self, id: &I) -> Option<&mut I::Object> {
        id.find_mut(self)
    }

    /// The chain of this name.
    pub fn chain(&self, name: impl AsRef<str>) -> Option<&Chain> {
        self.chains.get(name.as_ref())
    }

    /// Like [`chain`](Self::chain), for changes.
    pub fn chain_mut(&mut self, name: impl AsRef<str>) -> Option<&mut Chain> {
        self.chains.get_mut(name.as_ref())
    }

    /// The set or map of this name, whatever its types.
    pub fn set(&self, name: impl AsRef<str>) -> Option<&AnySet> {
        self.sets.get(name.as_ref())
    }

    /// Like [`set`](Self::set), for changes.
    pub fn set_mut(&mut self, name: impl AsRef<str>) -> Option<&mut AnySet> {
        self.sets.get_mut(name.as_ref())
    }

    /// The chains.
    pub fn chains(&self) -> impl ExactSizeIterator<Item = &Chain> + Clone {
        self.chains.values()
    }

    /// The named sets and maps.
    pub fn sets(&self) -> impl ExactSizeIterator<Item = &AnySet> + Clone {
        self.sets.values()
    }

    /// The named counters, quotas, flowtables and other objects.
    pub fn objects(&self) -> impl ExactSizeIterator<Item = &Object> + Clone {
        self.objects.values()
    }
}

impl Sets for Table {
    fn definition(&self, name: &str) -> Option<&Definition> {
        self.set(name).map(|set| &*set.definition)
    }
}

/// The ids by which a [`Table`] is indexed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the id of something in a table",
    note = "use what `add_chain`, `add_set`, `add_map`, `add_counter` or `add_named` returned; to go by name, call `chain` or `set`"
)]
pub trait Id: AsRef<str> {
    type Object;

    fn find<'a>(&self, table: &'a Table) -> Option<&'a Self::Object>;
    fn find_mut<'a>(&self, table: &'a mut Table) -> Option<&'a mut Self::Object>;
}

macro_rules! ids {
    ($(<$($type:ident: $bound:ident),*> $id:ty => $object:ty, $field:ident[$key:expr], $view:expr, $view_mut:expr;)*) => {$(
        impl<$($type: $bound),*> Id for $id {
            type Object = $object;

            #[inline]
            fn find<'a>(&self, table: &'a Table) -> Option<&'a $object> {
                table.$field.get(&$key(self)).and_then($view)
            }

            #[inline]
            fn find_mut<'a>(&self, table: &'a mut Table) -> Option<&'a mut $object> {
                table.$field.get_mut(&$key(self)).and_then($view_mut)
            }
        }
    )*};
}

/// Looks a name up without cloning its `Arc`.
#[derive(Hash)]
struct Named<'a>(&'a str);

impl<'a> Named<'a> {
    #[inline]
    fn of(id: &'a impl AsRef<str>) -> Self {
        Self(id.as_ref())
    }
}

impl indexmap::Equivalent<Name> for Named<'_> {
    #[inline]
    fn equivalent(&self, other: &Name) -> bool {
        std::ptr::eq(self.0, &**other) || *self.0 == **other
    }
}

ids! {
    <> ChainId => Chain, chains[Named::of], Some, Some;
    <> CounterId => Object, objects[|id: &CounterId| (ObjectKind::COUNTER, id.0.clone())], Some, Some;
    <> ObjectId => Object, objects[|id: &ObjectId| (id.1, id.0.clone())], Some, Some;
    <K: Key> SetId<K> => Set<K>, sets[Named::of], Set::view, Set::view_mut;
    <K: Key, V: MapValue> MapId<K, V> => Map<K, V>, sets[Named::of], Map::view, Map::view_mut;
}

#[cold]
#[track_caller]
fn missing(name: &str) -> ! {
    panic!("the table has no object named {name:?} of these types")
}

impl<I: Id> Index<&I> for Table {
    type Output = I::Object;

    /// The chain, set, map or counter with this id.
    ///
    /// # Panics
    ///
    /// If the table has no such object, or a set or a map of other types. [`Table::get`] returns
    /// `None` instead.
    #[inline]
    #[track_caller]
    fn index(&self, id: &I) -> &I::Object {
        let Some(object) = self.get(id) else {
            missing(id.as_ref())
        };
        object
    }
}

impl<I: Id> IndexMut<&I> for Table {
    /// The chain, set, map or counter with this id, for changes.
    ///
    /// # Panics
    ///
    /// If the table has no such object, or a set or a map of other types. [`Table::get_mut`]
    /// returns `None` instead.
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, id: &I) -> &mut I::Object {
        let Some(object) = self.get_mut(id) else {
            missing(id.as_ref())
        };
        object
    }
}
