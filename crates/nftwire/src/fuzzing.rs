//! The decoders without a kernel, for this project's fuzzers. It is no part of the API.

use std::sync::Arc;

use crate::Event;
use crate::model::{Family, NameMap, Origin, SetFlags, Table};
use crate::netlink::{Message, Namespace, Protocol, Writer, flag::DUMP, messages};
use crate::wire::attr::{self, message as m};
use crate::wire::{self, Surroundings, decode, element::Collector};

/// The messages in which the kernel lists a table of this thread's namespace, as one datagram.
pub fn record(table: &Table) -> Option<Vec<u8>> {
    let mut socket = Namespace::current().socket(Protocol::Netfilter).ok()?;
    let (header, mut out) = (wire::header(Some(table.family())), Writer::default());
    let mut queries = Vec::from(
        [
            m::GET_RULE,
            m::GET_SET,
            m::GET_OBJECT,
            m::GET_FLOWTABLE,
            m::GET_CHAIN,
            m::GET_TABLE,
        ]
        .map(|kind| (kind, None)),
    );
    while let Some((kind, set)) = queries.pop() {
        let filter = |out: &mut Writer| {
            out.str(attr::table::NAME, table.name());
            set.iter()
                .for_each(|set: &Arc<str>| _ = out.str(attr::elements::SET, set));
        };
        let keep = |reply: Message<'_>| {
            let attributes = reply.attributes(wire::HEADER_LEN);
            if attributes.str(attr::table::NAME) == Some(table.name()) {
                let start = out.begin_message(reply.kind, 0, 0, &header);
                out.raw(attributes.0);
                out.end_message(start);
                if kind == m::GET_SET {
                    queries.push((m::GET_ELEMENTS, decode::name(attributes, attr::set::NAME)));
                }
            }
        };
        socket.query(kind, DUMP, &header, filter, keep).ok()?;
    }
    Some(out.into_bytes())
}

/// The table that the messages of a datagram describe, whether a dump or a batch.
pub fn table(datagram: &[u8]) -> Option<Table> {
    let all = |kind| messages(datagram).filter(move |message| message.kind == kind);
    let each = |kind| all(kind).map(|message| message.attributes(wire::HEADER_LEN));
    let family = Family::from_number(*all(m::NEW_TABLE).next()?.payload.first()?)?;
    let (mut table, _) = decode::table(family, each(m::NEW_TABLE).next()?)?;
    let (mut sets, mut chains, mut bound) =
        (NameMap::default(), NameMap::default(), NameMap::default());
    for mut set in each(m::NEW_SET).filter_map(decode::set) {
        let mut collector = Collector::new(&set, set.kernel_len().unwrap_or(0));
        let ours = each(m::NEW_ELEMENTS)
            .filter(|it| decode::name(*it, attr::elements::SET).as_ref() == Some(&set.name));
        ours.for_each(|message| collector.add(message));
        set.elements = Arc::new(collector.finish());
        let home = if set.has(SetFlags::ANONYMOUS) {
            &mut sets
        } else {
            &mut table.sets
        };
        home.insert(set.name.clone(), set);
    }
    each(m::NEW_OBJECT)
        .filter_map(decode::object)
        .chain(each(m::NEW_FLOWTABLE).filter_map(decode::flowtable))
        .for_each(|object| table.add_object(object));
    for (mut chain, anonymous) in each(m::NEW_CHAIN).filter_map(|it| decode::chain(family, it)) {
        let ours = each(m::NEW_RULE)
            .filter(|it| decode::name(*it, attr::rule::CHAIN).as_ref() == Some(&chain.name));
        chain.rules = ours
            .map(|it| {
                decode::rule(
                    it,
                    Surroundings {
                        table: &Origin::of(&table),
                        anonymous: &sets,
                    },
                )
            })
            .collect();
        let home = if anonymous { &mut bound } else { &mut chains };
        home.insert(chain.name.clone(), chain);
    }
    chains
        .values_mut()
        .for_each(|chain| decode::inline_chains(&mut chain.rules, &mut bound, 0));
    table.chains = chains;
    Some(table)
}

/// The messages of a datagram as a monitor sees them, after reading each as an answer.
pub fn events(datagram: &[u8]) -> Vec<Event> {
    let no_answer = |message: &Message<'_>| message.outcome().is_none();
    messages(datagram)
        .filter(no_answer)
        .filter_map(Event::decode)
        .collect()
}
