//! The objects in a file, however they are wrapped in Lists and documents.

use nftsvc::{Config, Service};
use serde::de::value::MapDeserializer;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess};
use serde_json::Value;

use crate::document::{self, ReadError};
use crate::limits;
use crate::notice::{Notice, Quoted, some_of};
use crate::object::decode::{Decode, Fault, Faults, InPlace, each_key};
use crate::object::raw::Raw;
use crate::object::{Kind, Object};
use crate::plain::{Candidate, Plain};

/// What a file holds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Manifest {
    /// The objects of the kinds that a proxy reads, in their order.
    pub objects: Vec<Object>,
    /// What was left out, other than objects of unrelated kinds.
    pub notices: Vec<Notice>,
    /// From [`read_file`]: the Services in nftsvc's own format, in their order.
    pub services: Vec<Service>,
    /// From [`read_file`]: the settings in that format. A [`Cluster`](crate::Cluster) has no use for them.
    pub settings: Option<Config>,
}

/// Reads JSON or YAML: objects, Lists of them, and any number of documents.
///
/// # Errors
///
/// If the syntax is bad, a document is not a Kubernetes object, or the file is over a [limit](limits).
/// A bad value costs only its object, and is reported by the [`Cluster`](crate::Cluster) that gets it.
pub fn read_objects(bytes: &[u8]) -> Result<Manifest, ReadError> {
    let manifest = read_file(bytes)?;
    if manifest.services.is_empty() && manifest.settings.is_none() {
        return Ok(manifest);
    }
    let cause = "kind is missing: it has Services or settings in nftsvc's own format";
    Err(ReadError::new(cause))
}

/// Like [`read_objects`], but also takes [nftsvc's own format](nftsvc::format): documents, and
/// Services alone or in a list. A Service with a bad value is read as an [invalid](Service::invalid) one.
///
/// # Errors
///
/// As for [`read_objects`], and for a newer version of the format, bad settings or a Service without an id.
pub fn read_file(bytes: &[u8]) -> Result<Manifest, ReadError> {
    let mut all = Found::default();
    for (index, Document(found)) in document::parse(bytes)?.into_iter().enumerate() {
        let refuse = |cause| ReadError::new(format_args!("document {}: {cause}", index + 1));
        all.append(found.map_err(refuse)?);
        (all.plain.refusal.take()).map_or(Ok(()), |cause| Err(refuse(cause)))?;
    }
    let (objects, mut notices) = (all.objects, Vec::new());
    if let Some(first) = all.complaint {
        let text = match all.unidentified - 1 {
            0 => first,
            more => format!("{first} (and {more} more that cannot be identified)"),
        };
        notices.push(Notice::error(text));
    }
    if !all.legacy.is_empty() {
        let names = some_of(all.legacy.iter().map(String::as_str));
        let text = format_args!(
            "Endpoints {names}: this legacy kind is ignored; endpoints come from EndpointSlices"
        );
        notices.push(Notice::warning(text));
    }
    Ok(Manifest {
        objects,
        notices,
        services: all.plain.services,
        settings: all.plain.settings.map(|it| *it),
    })
}

#[derive(Default)]
struct Found {
    objects: Vec<Object>,
    plain: Plain,
    /// Names of Endpoints objects.
    legacy: Vec<String>,
    /// How many items lack a usable kind or name, and the message for the first.
    unidentified: usize,
    complaint: Option<String>,
}

impl Found {
    fn append(&mut self, mut other: Self) {
        match self.objects.is_empty() {
            true => self.objects = other.objects,
            false => self.objects.append(&mut other.objects),
        }
        self.plain.append(other.plain, "");
        self.legacy.append(&mut other.legacy);
        self.unidentified += other.unidentified;
        self.complaint = self.complaint.take().or(other.complaint);
    }

    fn reject(&mut self, text: std::fmt::Arguments<'_>) {
        self.unidentified += 1;
        self.complaint.get_or_insert_with(|| text.to_string());
    }

    /// Takes an object whose kind is known.
    fn take(&mut self, item: &mut Item<'_>, fault: Option<Box<Fault>>) {
        let raw = &item.raw;
        if let Some(item_kind) = raw.kind.strip_suffix("List") {
            let mut items = std::mem::take(&mut item.items);
            if !is_list_for_us(raw) {
                // A custom resource's kind may end in List too, and its `items` may be anything. So
                // report nothing, but keep items that have a kind, as those of a ResourceList do.
                items.kindless.retain(|_| item_kind == "Endpoints");
                (items.found.unidentified, items.found.complaint) = (0, None);
            } else if let (true, Some(fault)) = (item.items_damaged, fault) {
                self.reject(format_args!("{}: {fault}", raw.kind));
            }
            if !item.is_bare_list {
                // Our own format has no Lists.
                let plain = std::mem::take(&mut items.found.plain);
                if is_list_for_us(raw) && (!plain.services.is_empty() || plain.refusal.is_some()) {
                    self.reject(format_args!("{}: an item has no kind", raw.kind));
                }
            }
            items.finish(&raw.api_version, item_kind, self);
        } else if let Some(kind) = Kind::find(&raw.api_version, &raw.kind) {
            match (raw.metadata.name.is_empty(), fault) {
                (false, fault) => self.objects.push(Object::new(kind, raw, fault)),
                (true, Some(fault)) => self.reject(format_args!("{kind} without a name: {fault}")),
                (true, None) => self.reject(format_args!("{kind}: metadata.name is missing")),
            }
        } else if raw.kind == "Endpoints" {
            self.legacy.push(raw.metadata.name.to_string());
        } else if let Some(kind) = Kind::misspelt(raw) {
            let (name, given) = (Quoted(&raw.metadata.name), Quoted(&raw.kind));
            let text = format_args!("item {name}: kind {given} is not written as {kind}");
            self.reject(text);
        }
    }
}

/// Whether it is a plain List, or one of a kind that we read.
fn is_list_for_us(raw: &Raw<'_>) -> bool {
    let of = raw.kind.strip_suffix("List");
    of.is_some_and(|of| of.is_empty() || Kind::find(&raw.api_version, of).is_some())
}

/// An object or a List. Which one is known only at its end, as `kind` may come last.
#[derive(Default)]
struct Item<'de> {
    raw: Raw<'de>,
    items: Items<'de>,
    items_damaged: bool,
    has_keys: bool,
    is_bare_list: bool,
    /// If it is in our own format.
    plain: Option<Box<Candidate>>,
}

impl<'de> Item<'de> {
    fn value<A: MapAccess<'de>>(
        &mut self,
        key: &str,
        map: &mut A,
        faults: &mut Faults,
    ) -> Result<(), A::Error> {
        if key != "items" {
            return self.raw.value(key, map, faults);
        }
        let before = faults.count;
        map.next_value_seed(InPlace(&mut self.items, faults))?;
        self.items_damaged = faults.count > before;
        Ok(())
    }
}

impl<'de> Decode<'de> for Item<'de> {
    const WANTED: &'static str = "an object";

    fn map<A: MapAccess<'de>>(&mut self, map: A, faults: &mut Faults) -> Result<(), A::Error> {
        let (mut plain, mut first_key) = (None::<Box<Candidate>>, None::<String>);
        let mut is_kubernetes = false;
        each_key(map, faults, |key, map, faults| {
            let is_first = !std::mem::replace(&mut self.has_keys, true);
            is_kubernetes |= matches!(key, "apiVersion" | "kind" | "metadata");
            if plain.is_some() || (!is_kubernetes && Candidate::begins_at(key, is_first)) {
                return plain.get_or_insert_default().value(key, map, faults);
            }
            if is_first && !is_kubernetes {
                first_key = Some(key.into());
            }
            self.value(key, map, faults)
        })?;
        match plain {
            Some(mut plain) if plain.is_ours() => {
                // It is none of ours, and is to be reported.
                plain.fields.extend(first_key.map(|key| (key, Value::Null)));
                self.plain = Some(plain);
            }
            Some(other) => {
                let fields = MapDeserializer::<_, serde_json::Error>::new(other.fields.into_iter());
                let result = each_key(fields, faults, |key, map, faults| {
                    self.value(key, map, faults)
                });
                result.map_err(A::Error::custom)?;
            }
            None => {}
        }
        Ok(())
    }
}

/// The items of a List. To save memory, each that has a kind becomes an [`Object`] as it is read.
#[derive(Default)]
struct Items<'de> {
    found: Found,
    /// The items of a ServiceList have no kind, and the list's own may come after them.
    kindless: Vec<(Item<'de>, Option<Box<Fault>>)>,
}

impl Items<'_> {
    /// Gives the items without a kind that of their List.
    fn finish(self, api_version: &str, kind: &str, into: &mut Found) {
        let mut found = self.found;
        for (mut item, fault) in self.kindless {
            let raw = &mut item.raw;
            if kind.is_empty() {
                let name = Quoted(&raw.metadata.name);
                found.reject(format_args!("item {name}: kind is missing"));
            } else {
                raw.api_version = api_version.to_owned().into();
                raw.kind = kind.to_owned().into();
                found.take(&mut item, fault);
            }
        }
        into.append(found);
    }
}

impl<'de> Decode<'de> for Items<'de> {
    const WANTED: &'static str = "a list";

    fn list<A: SeqAccess<'de>>(&mut self, mut list: A, _: &mut Faults) -> Result<(), A::Error> {
        let (found, limit) = (&mut self.found, limits::OBJECTS);
        for index in 0..=limit {
            let (mut item, mut faults) = (Item::default(), Faults::default());
            let Some(()) = list.next_element_seed(InPlace(&mut item, &mut faults))? else {
                return Ok(());
            };
            if let Some(plain) = item.plain.take() {
                (found.plain).append(plain.finish(faults.first), format_args!("[{index}]: "));
            } else if !item.raw.kind.is_empty() {
                found.take(&mut item, faults.first);
            } else if !item.raw.metadata.name.is_empty() {
                self.kindless.try_reserve(1).map_err(A::Error::custom)?;
                self.kindless.push((item, faults.first));
            } else if let Some(fault) = faults.first {
                found.reject(format_args!("items[{index}]: {fault}"));
            } else if item.has_keys {
                found.reject(format_args!("items[{index}]: there is no kind or name"));
            }
        }
        let cause = format_args!("a List has more items than the limit of {limit}");
        Err(A::Error::custom(cause))
    }
}

/// A document: an object, or a bare list of them, as `jq .items` prints it.
#[derive(Default)]
struct Top<'de>(Item<'de>);

impl<'de> Decode<'de> for Top<'de> {
    const WANTED: &'static str = "a Kubernetes object";

    fn list<A: SeqAccess<'de>>(&mut self, list: A, faults: &mut Faults) -> Result<(), A::Error> {
        (self.0.raw.kind, self.0.is_bare_list) = ("List".into(), true);
        self.0.items.list(list, faults)
    }

    fn map<A: MapAccess<'de>>(&mut self, map: A, faults: &mut Faults) -> Result<(), A::Error> {
        self.0.map(map, faults)
    }
}

struct Document(Result<Found, String>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut top, mut faults) = (Top::default(), Faults::default());
        InPlace(&mut top, &mut faults).deserialize(deserializer)?;
        let (mut item, mut found) = (top.0, Found::default());
        if let Some(plain) = item.plain {
            found.plain = plain.finish(faults.first);
            return Ok(Self(Ok(found)));
        }
        Ok(Self(match (item.raw.kind.is_empty(), faults.first) {
            (true, Some(fault)) if !item.has_keys => Err(fault.to_string()),
            // kubectl prints a List's kind after its items, so this also catches a cut-off one.
            (true, _) if item.has_keys => {
                Err("kind is missing: it is not a Kubernetes object, or it is cut off; our own format has `services`".into())
            }
            (_, Some(fault)) if item.items_damaged && is_list_for_us(&item.raw) => {
                Err(fault.to_string())
            }
            (_, fault) => {
                found.take(&mut item, fault);
                // It may be a Service whose id is misspelt, which must not be removed for that.
                match found
                    .complaint
                    .take_if(|_| !found.plain.services.is_empty())
                {
                    Some(complaint) => Err(format!("{complaint}, and no id")),
                    None => Ok(found),
                }
            }
        }))
    }
}
