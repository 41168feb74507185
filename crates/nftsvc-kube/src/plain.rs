//! Services and settings in [our own format](nftsvc::format), where a file has them in place of objects.
//!
//! serde's derived code stops at the first bad value. Each Service is therefore held as a tree for a
//! moment, and a bad value costs only that Service.

use nftsvc::format::{self, Document};
use nftsvc::{Config, Frontend, IpNet, Port, Service, Sources};
use serde::de::{Error, MapAccess, SeqAccess};
use serde_json::{Map, Value, json};

use crate::limits;
use crate::object::decode::{Decode, Fault, Faults, InPlace};

const OF_DOCUMENT: [&str; 4] = ["$schema", "version", "settings", "services"];
const OF_SERVICE: [&str; 6] = [
    "id",
    "affinitySeconds",
    "balancing",
    "hashBuckets",
    "forwarding",
    "invalid",
];

/// What a file has in our format.
#[derive(Default)]
pub(crate) struct Plain {
    pub services: Vec<Service>,
    pub settings: Option<Box<Config>>,
    /// Why the file cannot be used. A Service whose id is unknown could not keep what it has.
    pub refusal: Option<String>,
}

impl Plain {
    pub fn append(&mut self, mut other: Self, place: impl std::fmt::Display) {
        self.services.append(&mut other.services);
        if self.settings.is_some() && other.settings.is_some() && self.settings != other.settings {
            self.refuse(format!("{place}settings: they differ from earlier ones"));
        }
        self.settings = self.settings.take().or(other.settings);
        (other.refusal.into_iter()).for_each(|cause| self.refuse(format!("{place}{cause}")));
    }

    fn refuse(&mut self, cause: String) {
        self.refusal.get_or_insert(cause);
    }
}

/// The list `services`.
impl<'de> Decode<'de> for Plain {
    const WANTED: &'static str = "a list";

    fn list<A: SeqAccess<'de>>(&mut self, mut list: A, _: &mut Faults) -> Result<(), A::Error> {
        let limit = limits::OBJECTS;
        for index in 0..=limit {
            let (mut tree, mut faults) = (Value::Null, Faults::default());
            let Some(()) = list.next_element_seed(InPlace(&mut tree, &mut faults))? else {
                return Ok(());
            };
            match service(tree, faults.first) {
                Ok(service) => self.services.push(service),
                Err(cause) => self.refuse(format!("services[{index}]: {cause}")),
            }
        }
        let cause = format_args!("there are more Services than the limit of {limit}");
        Err(A::Error::custom(cause))
    }
}

/// The rest of an object that seems to be in our format. A `kind` may yet come, and prove otherwise.
#[derive(Default)]
pub(crate) struct Candidate {
    pub fields: Map<String, Value>,
    listed: Option<Plain>,
}

impl Candidate {
    /// Whether this key suggests our format. An EndpointSlice has `ports` too, but hardly first.
    pub fn begins_at(key: &str, is_first: bool) -> bool {
        OF_DOCUMENT.contains(&key) || OF_SERVICE.contains(&key) || (is_first && key == "ports")
    }

    pub fn value<'de, A: MapAccess<'de>>(
        &mut self,
        key: &str,
        map: &mut A,
        faults: &mut Faults,
    ) -> Result<(), A::Error> {
        if key == "services" && self.listed.is_none() {
            self.fields.insert(key.into(), Value::Null);
            return map.next_value_seed(InPlace(self.listed.insert(Plain::default()), faults));
        }
        faults.tree_value(&mut self.fields, key, map)
    }

    pub fn is_ours(&self) -> bool {
        let has = |key: &&str| self.fields.contains_key(*key);
        !["apiVersion", "kind", "metadata"].iter().any(has)
            && OF_DOCUMENT.iter().chain(&OF_SERVICE).any(has)
    }

    pub fn finish(self, fault: Option<Box<Fault>>) -> Plain {
        let has = |key: &&str| self.fields.contains_key(*key);
        let is_document = !has(&"id") && OF_DOCUMENT.iter().any(has);
        let (tree, mut found) = (self.fields.into(), self.listed.unwrap_or_default());
        let result = match is_document {
            true => settings(tree, fault).map(|it| found.settings = it.map(Box::new)),
            false => service(tree, fault).map(|it| found.services = vec![it]),
        };
        found.refusal = result.err().or(found.refusal);
        found
    }
}

fn settings(mut tree: Value, fault: Option<Box<Fault>>) -> Result<Option<Config>, String> {
    let read = |tree: &Value| format::read::<Document, _>(tree).map_err(|error| error.to_string());
    // A newer version explains whatever else is wrong.
    _ = read(&json!({"version": tree["version"]}))?;
    if tree.get("table").is_some() {
        let hint = "If this is from `status --json`, use `status --export`";
        return Err(format!("table: it belongs under settings. {hint}"));
    }
    fault.map_or(Ok(()), |fault| Err(fault.to_string()))?;
    quote_names(&mut tree, false);
    Ok(read(&tree)?.settings)
}

fn service(mut tree: Value, fault: Option<Box<Fault>>) -> Result<Service, String> {
    quote_names(&mut tree, false);
    let fault = match (fault, format::read::<Service, _>(&tree)) {
        (Some(fault), _) => *fault,
        (None, Err(error)) => Fault::new(error.path(), with_hint(error.cause())),
        (None, Ok(service)) => match limits::check_entries(limits::entries(&service)) {
            Ok(()) => return Ok(service),
            Err(cause) => Fault::new("ports", cause),
        },
    };
    let id = tree["id"].as_str().ok_or_else(|| fault.to_string())?;
    let ports = entries(&tree["ports"]).filter_map(guarded);
    Ok(Service::new(id)
        .ports(ports)
        .invalid(fault.field, fault.cause))
}

/// The source ranges of an invalid Service, which count where they are tighter. A range that cannot
/// be read admits nobody.
fn guarded(port: &Value) -> Option<Port> {
    let frontend = |frontend: &Value| {
        let bare = json!({"kind": frontend["kind"], "address": frontend["address"]});
        let bare: Frontend = format::read(bare).ok()?;
        let range = |it: &Value| {
            it.as_str()?
                .parse::<Sources>()
                .ok()?
                .networks()?
                .first()
                .copied()
        };
        let ranges: Vec<IpNet> = entries(&frontend["sourceRanges"])
            .filter_map(range)
            .collect();
        Some(match frontend["sourceRanges"] {
            Value::Null => bare,
            _ => bare.sources(Sources::only(ranges)),
        })
    };
    let bare =
        json!({"protocol": port["protocol"], "port": port["port"], "lastPort": port["lastPort"]});
    let bare = format::read(bare).unwrap_or(Port::tcp(0));
    let frontends = Vec::from_iter(entries(&port["frontends"]).filter_map(frontend));
    (!frontends.is_empty()).then(|| bare.frontends(frontends))
}

/// YAML reads 007 as a number and `no` as false, and what was written is gone by now.
fn with_hint(cause: &str) -> String {
    let is_unquoted = ["floating point", "boolean"]
        .iter()
        .any(|it| cause.contains(it));
    match is_unquoted && cause.ends_with("expected a string") {
        true => format!("{cause}: put it in quotes"),
        false => cause.into(),
    }
}

fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// People leave the quotes off a name such as 404.
fn quote_names(tree: &mut Value, is_name: bool) {
    const NAMES: [&str; 5] = ["id", "name", "zone", "forZones", "forNodes"];
    match tree {
        Value::Number(number) if is_name && number.is_u64() => *tree = number.to_string().into(),
        Value::Array(list) => list.iter_mut().for_each(|it| quote_names(it, is_name)),
        Value::Object(fields) => {
            (fields.iter_mut()).for_each(|(key, it)| quote_names(it, NAMES.contains(&&**key)));
        }
        _ => {}
    }
}
