//! Decoding that goes on after a value of the wrong type.
//!
//! serde's derived code stops at the first mismatch, which would let one object fail its list. Here
//! a mismatch is noted with its path and skipped, and only bad syntax is an error.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::limits;
use crate::notice::Quoted;

/// A field that could not be read, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub field: String,
    pub cause: String,
}

impl Fault {
    pub fn new(field: impl Into<String>, cause: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            cause: cause.into(),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => f.write_str(&self.cause),
            field => write!(f, "{field}: {}", self.cause),
        }
    }
}

/// The first fault of an object, and how many it has.
#[derive(Default)]
pub(crate) struct Faults {
    pub first: Option<Box<Fault>>,
    pub count: usize,
    /// How many list entries the object has had so far, to hold it to the limit.
    entries: usize,
    /// The same for the objects under the keys of a tree.
    objects: usize,
}

impl Faults {
    #[cold]
    fn add(&mut self, cause: fmt::Arguments<'_>) {
        self.count += 1;
        self.first
            .get_or_insert_with(|| Box::new(Fault::new("", cause.to_string())));
    }

    fn mismatch(&mut self, wanted: &str, found: impl fmt::Display) {
        self.add(format_args!("expected {wanted}, found {found}"));
    }

    /// Call it after decoding a key or index, with `count` from before that. If the object's first
    /// fault was found there, `step` goes in front of its path.
    #[inline]
    pub fn locate(&mut self, before: usize, step: impl fmt::Display) {
        if let (0, Some(fault)) = (before, &mut self.first) {
            let joined = fault.field.is_empty() || fault.field.starts_with('[');
            fault.field = format!("{step}{}{}", if joined { "" } else { "." }, fault.field);
        }
    }
}

/// A value that is filled from whichever forms it understands. Null leaves the default.
pub(crate) trait Decode<'de>: Default {
    /// What a mismatch says was expected.
    const WANTED: &'static str;

    fn null() -> Self {
        Self::default()
    }

    fn text(text: Cow<'de, str>) -> Result<Self, Cow<'de, str>> {
        Err(text)
    }

    fn number(_: i64) -> Option<Self> {
        None
    }

    /// Tools whose only numbers are floats write a port as 80.0.
    fn float(number: f64) -> Option<Self> {
        let whole = (number == f64::from(number as i32)).then_some(number as i64);
        whole.and_then(Self::number)
    }

    fn flag(_: bool) -> Option<Self> {
        None
    }

    fn list<A: SeqAccess<'de>>(&mut self, list: A, faults: &mut Faults) -> Result<(), A::Error> {
        faults.mismatch(Self::WANTED, "a list");
        IgnoredAny.visit_seq(list).map(drop)
    }

    fn map<A: MapAccess<'de>>(&mut self, map: A, faults: &mut Faults) -> Result<(), A::Error> {
        faults.mismatch(Self::WANTED, "an object");
        IgnoredAny.visit_map(map).map(drop)
    }
}

/// Decodes into an existing value, and adds any mismatch to the faults.
pub(crate) struct InPlace<'a, T>(pub &'a mut T, pub &'a mut Faults);

impl<'de, T: Decode<'de>> InPlace<'_, T> {
    #[inline]
    fn fill<E>(self, value: Option<T>, found: impl fmt::Display) -> Result<(), E> {
        match value {
            Some(value) => *self.0 = value,
            None => self.1.mismatch(T::WANTED, found),
        }
        Ok(())
    }

    #[inline]
    fn fill_text<E>(self, text: Cow<'de, str>) -> Result<(), E> {
        match T::text(text) {
            Ok(value) => self.fill(Some(value), ""),
            Err(text) => self.fill(None, Quoted(&text)),
        }
    }
}

impl<'de, T: Decode<'de>> DeserializeSeed<'de> for InPlace<'_, T> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: Decode<'de>> Visitor<'de> for InPlace<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::WANTED)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.fill(Some(T::null()), "")
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_bool<E>(self, flag: bool) -> Result<(), E> {
        self.fill(T::flag(flag), flag)
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.fill(T::number(number), number)
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.fill(number.try_into().ok().and_then(T::number), number)
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.fill(T::float(number), format_args!("{number:?}"))
    }

    #[inline]
    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<(), E> {
        self.fill_text(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.fill_text(text.to_owned().into())
    }

    fn visit_bytes<E>(self, _: &[u8]) -> Result<(), E> {
        self.fill(None, "binary data")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<(), A::Error> {
        self.0.list(list, self.1)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        self.0.map(map, self.1)
    }
}

/// Text, which is empty when it is absent.
pub(crate) type Text<'de> = Cow<'de, str>;

impl<'de> Decode<'de> for Text<'de> {
    const WANTED: &'static str = "text";

    #[inline]
    fn text(text: Self) -> Result<Self, Self> {
        Ok(text)
    }

    /// People leave the quotes off a name such as 404.
    fn number(number: i64) -> Option<Self> {
        Some(number.to_string().into())
    }
}

/// A label or annotation. `Some` if the key is present, even with a null value.
pub(crate) type Label<'de> = Option<Text<'de>>;

impl<'de> Decode<'de> for Label<'de> {
    const WANTED: &'static str = "text";

    fn null() -> Self {
        Some(Text::default())
    }

    fn text(text: Text<'de>) -> Result<Self, Text<'de>> {
        Ok(Some(text))
    }

    fn number(number: i64) -> Option<Self> {
        Text::number(number).map(Some)
    }

    fn flag(flag: bool) -> Option<Self> {
        Some(Some(flag.to_string().into()))
    }
}

impl Decode<'_> for Option<bool> {
    const WANTED: &'static str = "true or false";

    fn flag(flag: bool) -> Option<Self> {
        Some(Some(flag))
    }
}

impl Decode<'_> for Option<i64> {
    const WANTED: &'static str = "a whole number";

    fn number(number: i64) -> Option<Self> {
        Some(Some(number))
    }
}

/// A port, which is 0 when it is absent.
impl Decode<'_> for u16 {
    const WANTED: &'static str = "a port number up to 65535";

    fn number(number: i64) -> Option<Self> {
        number.try_into().ok()
    }
}

/// Hands over the entries of a list, up to the limit.
#[inline]
fn each_entry<'de, T: Decode<'de>, A: SeqAccess<'de>>(
    mut list: A,
    faults: &mut Faults,
    mut take: impl FnMut(T),
) -> Result<(), A::Error> {
    for index in 0usize.. {
        if faults.entries >= limits::LIST_ENTRIES {
            break;
        }
        let (mut entry, before) = (T::default(), faults.count);
        if list
            .next_element_seed(InPlace(&mut entry, faults))?
            .is_none()
        {
            return Ok(());
        }
        faults.locate(before, format_args!("[{index}]"));
        faults.entries += 1;
        take(entry);
    }
    if list.next_element::<IgnoredAny>()?.is_some() {
        let limit = limits::LIST_ENTRIES;
        let cause = format_args!("the object's lists are over the limit of {limit} entries");
        faults.add(cause);
        IgnoredAny.visit_seq(list)?;
    }
    Ok(())
}

impl<'de, T: Decode<'de>> Decode<'de> for Vec<T> {
    const WANTED: &'static str = "a list";

    fn list<A: SeqAccess<'de>>(&mut self, list: A, faults: &mut Faults) -> Result<(), A::Error> {
        self.clear();
        each_entry(list, faults, |entry| self.push(entry))
    }
}

/// A list of which only the first entry counts.
#[derive(Default)]
pub(crate) struct First<T>(pub Option<T>);

impl<'de, T: Decode<'de>> Decode<'de> for First<T> {
    const WANTED: &'static str = "a list";

    fn list<A: SeqAccess<'de>>(&mut self, list: A, faults: &mut Faults) -> Result<(), A::Error> {
        self.0 = None;
        each_entry(list, faults, |entry| _ = self.0.get_or_insert(entry))
    }
}

/// Anything, as a tree.
impl<'de> Decode<'de> for Value {
    const WANTED: &'static str = "a smaller number, or text";

    fn text(text: Text<'de>) -> Result<Self, Text<'de>> {
        Ok(text.into())
    }

    fn number(number: i64) -> Option<Self> {
        Some(number.into())
    }

    fn float(number: f64) -> Option<Self> {
        serde_json::Number::from_f64(number).map(Self::Number)
    }

    fn flag(flag: bool) -> Option<Self> {
        Some(flag.into())
    }

    fn list<A: SeqAccess<'de>>(&mut self, list: A, faults: &mut Faults) -> Result<(), A::Error> {
        let mut entries = Vec::<Self>::new();
        entries.list(list, faults).map(|()| *self = entries.into())
    }

    fn map<A: MapAccess<'de>>(&mut self, map: A, faults: &mut Faults) -> Result<(), A::Error> {
        let mut fields = Map::new();
        each_key(map, faults, |key, map, faults| {
            faults.tree_value(&mut fields, key, map)
        })?;
        *self = fields.into();
        Ok(())
    }
}

impl Faults {
    /// Adds the value of a key to a tree, whose size the limits bound.
    pub fn tree_value<'de, A: MapAccess<'de>>(
        &mut self,
        fields: &mut Map<String, Value>,
        key: &str,
        map: &mut A,
    ) -> Result<(), A::Error> {
        if fields.contains_key(key) {
            self.add(format_args!("the key is given twice"));
        } else if fields.len() >= limits::TREE_KEYS || self.objects > limits::LIST_ENTRIES {
            self.add(format_args!(
                "the object has far more keys than any that we read"
            ));
        } else {
            let value = fields.entry(key).or_insert(Value::Null);
            map.next_value_seed(InPlace(value, self))?;
            self.objects += usize::from(value.is_object());
            return Ok(());
        }
        map.next_value::<IgnoredAny>().map(drop)
    }
}

/// Calls `value` for each key of a map, and puts the key in the path of a fault that it finds.
#[inline]
pub(crate) fn each_key<'de, A: MapAccess<'de>>(
    mut map: A,
    faults: &mut Faults,
    mut value: impl FnMut(&str, &mut A, &mut Faults) -> Result<(), A::Error>,
) -> Result<(), A::Error> {
    while let Some(key) = map.next_key_seed(Key)? {
        let before = faults.count;
        value(&key, &mut map, faults)?;
        faults.locate(before, &key);
    }
    Ok(())
}

/// Declares structs that decode the keys named and skip all others. `[FIELD]` after a type names a
/// `bool` field that is set when the value has a fault.
macro_rules! records {
    ($(struct $name:ident<$de:lifetime> {
        $($key:literal => $field:ident: $type:ty $([$damaged:ident])?,)*
    })*) => {$(
        #[derive(Default)]
        pub(crate) struct $name<$de> {
            $(pub $field: $type, $(pub $damaged: bool,)?)*
            input: std::marker::PhantomData<&$de ()>,
        }

        impl<$de> $name<$de> {
            /// Decodes the value of one key.
            #[inline]
            pub fn value<A>(&mut self, key: &str, map: &mut A, faults: &mut Faults) -> Result<(), A::Error>
            where A: MapAccess<$de> {
                let _before = faults.count;
                match key {
                    $($key => {
                        map.next_value_seed(InPlace(&mut self.$field, faults))?;
                        $(self.$damaged = faults.count > _before;)?
                    })*
                    _ => _ = map.next_value::<serde::de::IgnoredAny>()?,
                }
                Ok(())
            }
        }

        impl<$de> Decode<$de> for $name<$de> {
            const WANTED: &'static str = "an object";

            fn map<A: MapAccess<$de>>(&mut self, map: A, faults: &mut Faults) -> Result<(), A::Error> {
                each_key(map, faults, |key, map, faults| self.value(key, map, faults))
            }
        }
    )*};
}
pub(crate) use records;

/// A map's key, as text even where YAML would read a number or a boolean.
struct Key;

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Text<'de>;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Text<'de>, D::Error> {
        deserializer.deserialize_identifier(self)
    }
}

impl<'de> Visitor<'de> for Key {
    type Value = Text<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline]
    fn visit_borrowed_str<E>(self, key: &'de str) -> Result<Text<'de>, E> {
        Ok(key.into())
    }

    fn visit_str<E>(self, key: &str) -> Result<Text<'de>, E> {
        Ok(key.to_owned().into())
    }
}
