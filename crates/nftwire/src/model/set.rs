//! Sets and maps in their dynamic form.

use std::ops::Deref;
use std::sync::Arc;

use super::{Definition, Element, Elements, SetFlags, Sets};
use crate::value::Value;

/// A set or a map of any types. [`Set`](crate::Set) and [`Map`](crate::Map) are its typed forms.
///
/// Clones share their elements until one of them changes.
#[derive(Clone, Debug)]
pub struct AnySet {
    pub(crate) definition: Arc<Definition>,
    pub(crate) elements: Arc<Elements>,
    pub(crate) kernel_len: Option<u32>,
    /// Whether the elements are as they were read. The kernel takes some ranges that overlap, and
    /// those must not be joined to print or delete them.
    pub(crate) as_read: bool,
}

impl AnySet {
    pub(crate) fn new(definition: Definition) -> Self {
        Self {
            definition: Arc::new(definition),
            elements: Arc::default(),
            kernel_len: None,
            as_read: false,
        }
    }

    /// How many elements it has here.
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether it has no elements here.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many elements the kernel counted when the set was read, even if none of them were read.
    /// Needs Linux 6.16. It is exact only for sets without intervals.
    pub fn kernel_len(&self) -> Option<usize> {
        self.kernel_len.map(|len| len as usize)
    }

    /// The elements, in no particular order.
    pub fn elements(&self) -> impl ExactSizeIterator<Item = &Element> + Clone {
        self.elements.iter()
    }

    /// Makes room for so many more elements.
    pub fn reserve(&mut self, additional: usize) {
        self.elements_mut().reserve(additional);
    }

    /// Removes all elements, and keeps the room that they took.
    pub fn clear(&mut self) {
        if !self.is_empty() {
            match Arc::get_mut(&mut self.elements) {
                Some(elements) => elements.clear(),
                None => self.elements = Arc::default(),
            }
        }
    }

    /// Removes the elements for which `keep` is false.
    pub fn retain(&mut self, keep: impl FnMut(&Element) -> bool) {
        self.elements_mut().retain(keep);
    }

    /// Changes the most elements that it takes. See [`Set::size`](crate::Set::size).
    pub fn set_size(&mut self, size: Option<u32>) {
        let size = size.filter(|&size| size != 0);
        if self.size != size {
            self.definition_mut().size = size;
        }
    }

    pub(crate) fn put(&mut self, element: Element) {
        self.elements_mut().insert(element);
    }

    #[inline]
    pub(crate) fn elements_mut(&mut self) -> &mut Elements {
        self.as_read = false;
        Arc::make_mut(&mut self.elements)
    }

    pub(crate) fn set_read_elements(&mut self, elements: Elements) {
        (self.elements, self.as_read) = (Arc::new(elements), true);
    }

    pub(crate) fn definition_mut(&mut self) -> &mut Definition {
        Arc::make_mut(&mut self.definition)
    }

    /// A copy with each key converted, unless one cannot be.
    pub(crate) fn with_keys(&self, convert: impl Fn(&Value) -> Option<Value>) -> Option<Self> {
        let elements = self.elements().map(|element| {
            let mut element = element.clone();
            if !element.is_catch_all() {
                let last = convert(element.last())?;
                element.key = convert(&element.key)?;
                element.set_end(last);
            }
            Some(element)
        });
        Some(Self {
            elements: Arc::new(elements.collect::<Option<_>>()?),
            ..self.clone()
        })
    }

    /// The elements as the kernel must get them, with overlapping ranges joined.
    pub(crate) fn merged(&self) -> Arc<Elements> {
        match self.as_read {
            true => self.elements.clone(),
            false => self.joined(),
        }
    }

    fn joined(&self) -> Arc<Elements> {
        self.elements
            .merged(self)
            .map_or_else(|| self.elements.clone(), Arc::new)
    }
}

impl Deref for AnySet {
    type Target = Definition;

    #[inline]
    fn deref(&self) -> &Definition {
        &self.definition
    }
}

impl PartialEq for AnySet {
    fn eq(&self, other: &Self) -> bool {
        self.definition == other.definition && self.joined() == other.joined()
    }
}

impl Eq for AnySet {}

/// The set or map that a rule uses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SetRef {
    /// One of the table's, by name.
    Named(Arc<str>),
    /// One that is part of the rule.
    Anonymous(Arc<AnySet>),
}

impl SetRef {
    pub(crate) fn anonymous(mut set: AnySet) -> Self {
        let ranges = set.elements().any(|element| element.end().is_some());
        let definition = set.definition_mut();
        definition.flags =
            SetFlags::ANONYMOUS | SetFlags::CONSTANT | if ranges { SetFlags::INTERVAL } else { 0 };
        // `nft` joins neighbouring ranges here, so our text must list them joined.
        definition.auto_merge = !definition.is_map() && definition.key.types.len() == 1;
        set.elements = set.merged();
        Self::Anonymous(Arc::new(set))
    }

    /// The name, unless the set is anonymous.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            Self::Anonymous(_) => None,
        }
    }

    pub(crate) fn definition<'a>(&'a self, sets: &'a dyn Sets) -> Option<&'a Definition> {
        match self {
            Self::Named(name) => sets.definition(name),
            Self::Anonymous(set) => Some(set),
        }
    }
}

impl PartialEq for SetRef {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(ours), Self::Named(theirs)) => ours == theirs,
            // Compare only the elements: the types follow from the rule, and the kernel chooses the
            // name. For a meter, whose elements packets add, compare only the definition.
            (Self::Anonymous(ours), Self::Anonymous(theirs)) => match ours.is_dynamic() {
                true => ours.definition == theirs.definition,
                false => ours.elements == theirs.elements,
            },
            _ => false,
        }
    }
}
