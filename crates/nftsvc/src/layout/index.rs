//! What an [`Editor`](crate::Editor) keeps in a table, so that it need not read all of it: the
//! settings, the elements of each Service, and how many Services share an element.
//!
//! Each is a record of text, in the comments of a run of elements. No rule reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::LazyLock;

use nftwire::prelude::*;
use nftwire::{AnySet, Element, SetId};

use crate::model::Config;
use crate::model::identity::hash;
use crate::networks::outermost;

/// The longest comment that `nft` loads.
const PIECE: usize = 128;

/// 96 bits of the hash of a record's name, and the number of a piece.
type Key = (u32, u32, u32, u32);

static INDEX: LazyLock<SetId<Key>> = LazyLock::new(|| SetId::new("editor-index"));

/// Where an element is: the name of its set, a colon, and its key in hexadecimal.
pub(super) type Place = String;
pub(super) type Places = BTreeSet<Place>;

#[derive(Clone, Copy)]
pub(super) enum Record<'a> {
    /// See [`fingerprint`].
    Settings,
    /// The places of a Service's elements, by its short id.
    Service(&'a str),
    /// How many Services need an element. There is no record for one.
    Users(&'a str),
}

impl Record<'_> {
    fn keys(self) -> impl Iterator<Item = Key> + use<> {
        let name = match self {
            Self::Settings => "settings".into(),
            Self::Service(id) => format!("service {id}"),
            Self::Users(place) => format!("users {place}"),
        };
        let hash = hash(name.as_bytes());
        let [a, b, c] = [0, 32, 64].map(|shift| (hash >> shift) as u32);
        (0..).map(move |piece| (a, b, c, piece))
    }

    /// Empty if there is no such record, or it was not [loaded](load).
    pub fn read(self, table: &Table) -> String {
        let piece = |key| table.get(&*INDEX)?.element(&key)?.get_comment();
        self.keys().map_while(piece).collect()
    }

    /// The text must be ASCII.
    pub fn write(self, table: &mut Table, text: &str) {
        for (key, piece) in self.keys().zip(text.as_bytes().chunks(PIECE)) {
            let piece = String::from_utf8_lossy(piece);
            table[&*INDEX].insert(key).comment(piece);
        }
    }
}

pub(super) fn declare(table: &mut Table) {
    let number = || numgen::constant(0);
    let set = Set::new(INDEX.name(), (number(), number(), number(), number()));
    table.add_set(set.comment("The settings, and where the elements of each Service are"));
}

/// Either set tells, so that somebody may delete the other.
pub(crate) fn is_editors(table: &Table) -> bool {
    is_indexed(table) || table.set(super::revision::NAME).is_some()
}

pub(super) fn is_indexed(table: &Table) -> bool {
    table.get(&*INDEX).is_some()
}

pub(super) fn load<'a>(
    from: &mut Connection,
    table: &mut Table,
    records: impl IntoIterator<Item = Record<'a>>,
) -> nftwire::Result<()> {
    from.load_runs(table, &*INDEX, records.into_iter().map(Record::keys))
}

pub(super) fn read_places(table: &Table, service: &str) -> Places {
    let text = Record::Service(service).read(table);
    text.split_terminator(',').map(Place::from).collect()
}

pub(super) fn write_places(table: &mut Table, service: &str, places: &Places) {
    let text = String::from_iter(places.iter().flat_map(|place| [place, ","]));
    Record::Service(service).write(table, &text);
}

/// For an element that is there.
pub(super) fn read_users(table: &Table, place: &str) -> usize {
    Record::Users(place).read(table).parse().unwrap_or(1)
}

pub(super) fn write_users(table: &mut Table, place: &str, users: usize) {
    if users > 1 {
        Record::Users(place).write(table, &users.to_string());
    }
}

fn place(set: &str, element: &Element) -> Place {
    let mut place = format!("{set}:");
    (element.key().iter()).for_each(|byte| _ = write!(place, "{byte:02x}"));
    place
}

/// Those of all the elements that a table has.
pub(super) fn places(table: &Table) -> Places {
    let of_set = |set: &AnySet| Vec::from_iter(set.elements().map(|it| place(set.name(), it)));
    table.sets().flat_map(of_set).collect()
}

pub(super) fn has_set(table: &Table, place: &str) -> bool {
    (place.split_once(':')).is_some_and(|(name, _)| table.set(name).is_some())
}

pub(super) fn remove(table: &mut Table, places: &Places) {
    let sets = places.iter().filter_map(|place| place.split_once(':'));
    for name in BTreeSet::from_iter(sets.map(|it| it.0)) {
        if let Some(set) = table.set_mut(name) {
            set.retain(|element| !places.contains(&place(name, element)));
        }
    }
}

/// Adds the kernel's elements at these places. `false` if the table can have none at one of them.
pub(super) fn load_places<'a>(
    from: &mut Connection,
    table: &mut Table,
    places: impl IntoIterator<Item = &'a Place>,
) -> nftwire::Result<bool> {
    let parse = |place: &'a Place| {
        let (set, digits) = place.split_once(':')?;
        let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        let key: Option<Vec<u8>> = (0..digits.len()).step_by(2).map(byte).collect();
        Some((table.set(set).and(Some(set))?, key?))
    };
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for place in places {
        let Some((set, key)) = parse(place) else {
            return Ok(false);
        };
        by_set.entry(set).or_default().push(key);
    }
    for (set, keys) in by_set {
        match from.load_keys(table, set, keys) {
            Err(error) if error.kind() == nftwire::ErrorKind::Invalid => return Ok(false),
            loaded => loaded?,
        }
    }
    Ok(true)
}

/// The settings that are not at their default, each with a hash of its value. So a release that adds
/// a setting has the same fingerprint.
pub(super) fn fingerprint(config: &Config) -> String {
    let values = |it: &Config| {
        let sorted = |networks: &[_]| format!("{:?}", outermost(networks.iter().copied()));
        let (node, pods) = (&it.node, it.pods.networks());
        let pods = match pods {
            [] => format!("{:?}", it.pods),
            _ => sorted(pods),
        };
        let node = (node.get_name(), node.get_zone(), node.addresses());
        let node_ports = it.node_port_addresses.as_deref().map(sorted);
        [
            ("ip_versions", format!("{:?}", it.versions)),
            ("node", format!("{node:?}")),
            ("pods", pods),
            ("masquerade", format!("{:?}", it.masquerade)),
            ("masquerade_all", it.masquerade_all.to_string()),
            ("node_port_addresses", format!("{node_ports:?}")),
            ("service_cidrs", sorted(&it.service_cidrs)),
            ("leave_alone", sorted(it.left_alone())),
            ("affinity_capacity", it.affinity_capacity.to_string()),
            ("count_connections", it.count_connections.to_string()),
            ("loopback_host_ports", it.loopback_host_ports.to_string()),
            ("dnat_priority", it.dnat_priority.to_string()),
            ("filter_priority", it.filter_priority.to_string()),
            ("snat_priority", it.snat_priority.to_string()),
        ]
    };
    let mut text = String::from("settings");
    for ((name, value), default) in values(config).into_iter().zip(values(&Config::new())) {
        if value != default.1 {
            _ = write!(text, ",{name}={:016x}", hash(value.as_bytes()) as u64);
        }
    }
    text
}

/// The names of the settings in which two fingerprints differ.
pub(super) fn differences(a: &str, b: &str) -> Vec<String> {
    let [a, b] = [a, b].map(|it| BTreeSet::from_iter(it.split(',')));
    let names = (a.symmetric_difference(&b)).filter_map(|it| Some(it.split_once('=')?.0));
    Vec::from_iter(BTreeSet::from_iter(names).into_iter().map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_is_part_of_the_stored_format() {
        let config = Config::new().masquerade(crate::Masquerade::Sets);
        assert_eq!(fingerprint(&Config::new().table_name("other")), "settings");
        assert_eq!(fingerprint(&config), "settings,masquerade=f3a1d934831021ac");
    }
}
