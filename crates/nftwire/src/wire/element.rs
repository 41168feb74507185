//! The elements of a set, in both directions.

use std::num::NonZeroU64;

use super::attr::{ENTRY, data, element as a, elements};
use super::common::{self, Encoded, put_name};
use super::simple;
use super::userdata::{self, Entries};
use super::verdict::{put_verdict, verdict};
use crate::model::{Content, Datum, Definition, Element, Elements, Extra, SetFlags};
use crate::netlink::{Attributes, Writer};
use crate::value::{DataType, Value, layout, swap_host_order};

const INTERVAL_END: u32 = 1;
const CATCH_ALL: u32 = 2;
/// The longest comment of an element. It is two bytes shorter than a rule's, because the kernel
/// keeps the length of an element's user data in one byte.
const COMMENT_LEN: usize = 251;

/// The types whose bytes must be swapped, or none if there is nothing to do.
fn to_swap(types: &[DataType]) -> &[DataType] {
    if types.iter().any(|part| part.host) {
        types
    } else {
        &[]
    }
}

/// Converts the elements of one set. What is the same for all is worked out once.
pub(crate) struct Codec<'a> {
    set: &'a Definition,
    key_len: usize,
    value_len: usize,
    key_swaps: &'a [DataType],
    value_swaps: &'a [DataType],
    /// Whether a key or a value has a part that does not fill its bytes.
    narrow: bool,
}

impl<'a> Codec<'a> {
    pub fn new(set: &'a Definition) -> Self {
        Self {
            set,
            key_len: set.key.len(),
            value_len: set.value_len(),
            // Ranges are compared byte by byte, so their keys are big-endian in the kernel too.
            key_swaps: if set.has_intervals() {
                &[]
            } else {
                to_swap(set.key_types())
            },
            value_swaps: to_swap(set.value_types()),
            narrow: set.key_types().iter().any(|part| part.bits % 8 != 0)
                && !set.has(SetFlags::ANONYMOUS),
        }
    }

    #[inline]
    fn put_key(&self, out: &mut Writer, kind: u16, key: &[u8]) -> Encoded {
        if key.len() != self.key_len {
            return Err(misfit("key", self.set.key_types()));
        }
        let nest = out.begin(kind);
        swap_host_order(out.put_mut(data::VALUE, key), self.key_swaps);
        out.end(nest);
        Ok(())
    }

    /// Where a range without an end element ends.
    fn highest_key(&self) -> Value {
        match self.set.key_types() {
            [only] if self.narrow => only.highest(),
            _ => Value::filled(0xff, self.key_len),
        }
    }

    fn swap_value(&self, bytes: &mut [u8]) {
        if !self.value_swaps.is_empty() {
            bytes
                .chunks_mut(crate::value::packed_len(self.value_swaps))
                .for_each(|end| swap_host_order(end, self.value_swaps));
        }
    }

    /// Writes a list entry that is only a key, as a query needs it.
    pub fn put_query(&self, out: &mut Writer, key: &[u8]) -> Encoded {
        let entry = out.begin(ENTRY);
        self.put_key(out, a::KEY, key)?;
        out.end(entry);
        Ok(())
    }

    /// Writes an element. To delete it, its keys are enough.
    #[inline]
    pub fn put(&self, out: &mut Writer, element: &Element, whole: bool) -> Encoded {
        let (entry, catch_all) = (out.begin(ENTRY), element.is_catch_all());
        if catch_all {
            out.u32(a::FLAGS, CATCH_ALL);
        } else {
            self.put_key(out, a::KEY, &element.key)?;
            if element.end().is_some() || self.narrow {
                self.check_range(element)?;
            }
            if self.set.has_intervals() && !self.set.has_end_elements() {
                self.put_key(out, a::KEY_END, element.last())?;
            }
        }
        if whole {
            self.put_datum(out, &element.datum)?;
            element
                .extra
                .as_ref()
                .map_or(Ok(()), |extra| self.put_extra(out, extra))?;
        }
        out.end(entry);
        // A range that reaches the highest key has no end element.
        if self.set.has_end_elements()
            && let Some(after) = element.last().step(true)
        {
            let entry = out.begin(ENTRY);
            self.put_key(out, a::KEY, &after)?;
            out.u32(a::FLAGS, INTERVAL_END).end(entry);
        }
        Ok(())
    }

    fn check_range(&self, element: &Element) -> Encoded {
        let (first, last) = (element.key(), element.last());
        if element.end().is_some() && !self.set.has_intervals() {
            return Err("a range needs a set with intervals".into());
        }
        if last.len() != self.key_len {
            return Err(misfit("key", self.set.key_types()));
        }
        for (part, at) in layout(self.set.key_types()) {
            if first[at.clone()] > last[at.clone()] {
                return Err("the range ends before it starts".into());
            }
            if self.narrow && !part.holds(&last[at]) {
                return Err(format!("the key does not fit {} bits", part.bits));
            }
        }
        Ok(())
    }

    #[inline]
    fn put_datum(&self, out: &mut Writer, datum: &Datum) -> Encoded {
        match (datum, &self.set.content) {
            (Datum::None, Content::Nothing) => Ok(()),
            (Datum::Verdict(verdict), Content::Verdicts) => put_verdict(out, a::DATA, verdict),
            (Datum::Object(name), Content::Objects(_)) => put_name(out, a::OBJECT, name),
            (Datum::Value(value), _) if value.len() == self.value_len => {
                out.nest(a::DATA, |out| {
                    self.swap_value(out.put_mut(data::VALUE, value))
                });
                Ok(())
            }
            (_, Content::Objects(kind)) => Err(format!("the value is no {kind}")),
            _ => Err(misfit("value", self.set.value_types())),
        }
    }

    fn put_extra(&self, out: &mut Writer, extra: &Extra) -> Encoded {
        if let Some(timeout) = extra.timeout {
            if !self.set.has(SetFlags::TIMEOUT) {
                return Err("an element's timeout needs a set with timeouts".into());
            }
            out.u64(a::TIMEOUT, timeout);
        }
        let whole = extra
            .timeout
            .or(self.set.timeout.map(|timeout| timeout.as_millis() as u64));
        if let Some(left) = extra.expires.filter(|left| Some(left.get()) <= whole) {
            out.u64(a::EXPIRATION, left.get());
        }
        simple::put_stateful(out, a::EXPRESSION, a::EXPRESSIONS, &extra.statements)?;
        match extra.comment.as_deref() {
            Some(text) if text.len() > COMMENT_LEN => Err(format!(
                "the comment has {} bytes, and there is room for {COMMENT_LEN}",
                text.len()
            )),
            comment => userdata::put_comment(out, a::USERDATA, comment),
        }
    }

    fn key(&self, nest: &[u8]) -> Option<Value> {
        let mut key = Value::new(
            Attributes(nest)
                .get(data::VALUE)
                .filter(|key| key.len() == self.key_len)?,
        );
        swap_host_order(key.bytes_mut(), self.key_swaps);
        Some(key)
    }

    /// An entry of a list, and whether it only marks the end of a range.
    pub fn entry(&self, entry: Attributes<'_>) -> Option<(Element, bool)> {
        let (mut element, mut flags, mut end) = (Element::new(Value::filled(0, 0)), 0, None);
        let number = |payload: &[u8]| crate::value::number(payload) as u64;
        for (kind, payload) in entry {
            match kind {
                a::KEY => element.key = self.key(payload)?,
                a::KEY_END => end = self.key(payload),
                a::FLAGS => flags = number(payload) as u32,
                a::DATA => element.datum = self.datum(Attributes(payload))?,
                a::OBJECT => element.datum = Datum::Object(common::name(entry, kind)?),
                a::TIMEOUT
                    if u128::from(number(payload))
                        != self.set.timeout.unwrap_or_default().as_millis() =>
                {
                    element.extra_mut().timeout = Some(number(payload));
                }
                a::EXPIRATION => element.extra_mut().expires = NonZeroU64::new(number(payload)),
                a::USERDATA => {
                    element.extra_mut().comment = Entries(payload).text(0).map(Into::into)
                }
                a::EXPRESSION | a::EXPRESSIONS => {
                    element.extra_mut().statements =
                        simple::stateful(entry, a::EXPRESSION, a::EXPRESSIONS).into();
                }
                _ => {}
            }
        }
        if let Some(end) = end.filter(|_| !element.is_catch_all()) {
            element.set_end(end);
        }
        (element.is_catch_all() == (flags & CATCH_ALL != 0))
            .then_some((element, flags & INTERVAL_END != 0))
    }

    fn datum(&self, nest: Attributes<'_>) -> Option<Datum> {
        let Some(bytes) = nest.get(data::VALUE) else {
            return verdict(nest.nested(data::VERDICT)?).map(Datum::Verdict);
        };
        let mut value = Value::new(bytes);
        self.swap_value(value.bytes_mut());
        Some(Datum::Value(value))
    }
}

#[cold]
fn misfit(what: &str, types: &[DataType]) -> String {
    let names: Vec<_> = types.iter().map(|part| part.name()).collect();
    format!(
        "the {what} is no {}: an address has the wrong IP version, or a name is too long",
        names.join(" . ")
    )
}

/// Gathers the elements of a set from the messages of a dump.
pub(crate) struct Collector<'a> {
    codec: Codec<'a>,
    elements: Elements,
    inserted: usize,
    /// Whether an element that a dump repeats stays as it came first.
    keeps_first: bool,
    bounds: Vec<(Element, bool)>,
}

impl<'a> Collector<'a> {
    pub fn new(set: &'a Definition, expected: usize) -> Self {
        let mut elements = Elements::default();
        elements.reserve(expected);
        Self {
            codec: Codec::new(set),
            elements,
            inserted: 0,
            keeps_first: false,
            bounds: Vec::new(),
        }
    }

    /// For a dump that resets, in which a repeated element has lost its count.
    pub fn keeping_first(self) -> Self {
        Self {
            keeps_first: true,
            ..self
        }
    }

    pub fn add(&mut self, message: Attributes<'_>) {
        for (element, is_end) in message
            .list(elements::LIST)
            .filter_map(|entry| self.codec.entry(entry))
        {
            if self.codec.set.has_end_elements() && !element.is_catch_all() {
                self.bounds.push((element, is_end));
            } else if !(self.keeps_first && self.elements.with_keys_of(&element).is_some()) {
                self.elements.insert(element);
                self.inserted += 1;
            }
        }
    }

    pub fn saw_repeats(&self) -> bool {
        self.inserted > self.elements.len()
    }

    /// Pairs each start of a range with the next bound.
    pub fn finish(mut self) -> Elements {
        self.bounds
            .sort_by(|a, b| (&a.0.key, !a.1).cmp(&(&b.0.key, !b.1)));
        self.bounds
            .dedup_by(|a, b| a.0.key == b.0.key && a.1 == b.1);
        let mut bounds = self.bounds.into_iter().peekable();
        while let Some((mut element, is_end)) = bounds.next() {
            if !is_end {
                let last = bounds.peek().and_then(|(next, _)| next.key.step(false));
                element.set_end(last.unwrap_or_else(|| self.codec.highest_key()));
                self.elements.insert(element);
            }
        }
        self.elements
    }
}
