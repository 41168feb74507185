//! The definition of a set, in both directions.

use std::time::Duration;

use super::attr::{self, ENTRY, description, set as a};
use super::common::{self, Encoded};
use super::simple;
use super::userdata::{self, Entries};
use crate::model::{AnySet, Content, Definition, ObjectKind, SetFlags, Shape};
use crate::netlink::{Attributes, Writer};
use crate::value::{DataType, Style};

const MAP: u32 = 0x8;
const OBJECT: u32 = 0x40;
const CONCAT: u32 = 0x80;
const MANY_EXPRESSIONS: u32 = 0x100;
const VERDICT_TYPE: u32 = 0xffff_ff00;
const TYPE_BITS: u32 = 6;
const MOST_BYTES: usize = 64;

// Entries of the user data.
const KEY_ORDER: u8 = 0;
const DATA_ORDER: u8 = 1;
const AUTO_MERGE: u8 = 2;
const KEY_TYPEOF: u8 = 3;
const DATA_TYPEOF: u8 = 4;
const DATA_INTERVAL: u8 = 6;
const COMMENT: u8 = 7;
const HOST_ORDER: u32 = 1;

fn type_number(shape: &Shape) -> u32 {
    shape
        .types
        .iter()
        .fold(0, |number, part| number << TYPE_BITS | u32::from(part.id))
}

/// The byte order that `nft` expects in the user data. With a wrong one it prints marks
/// byte-swapped and interface names empty.
fn byte_order(shape: &Shape) -> u32 {
    match shape.types[..] {
        [single] if single.host || single.style() == Style::Text => HOST_ORDER,
        [_] => 2,
        _ => 0,
    }
}

/// Writes all but the table, the name and the id.
pub(super) fn encode(out: &mut Writer, set: &Definition) -> Encoded {
    for shape in std::iter::once(&set.key).chain(set.value_shape()) {
        if shape.types.iter().any(|part| part.bits == 0) {
            return Err(
                "declare its types with packet fields, and not with the result of a named map"
                    .into(),
            );
        }
    }
    if set.key.len().max(set.value_len()) > MOST_BYTES {
        return Err(format!(
            "a key or a value can have at most {MOST_BYTES} bytes"
        ));
    }
    let concatenated = set.has_intervals() && !set.has_end_elements();
    let content = match set.content {
        Content::Nothing => 0,
        Content::Objects(_) => OBJECT,
        _ => MAP,
    };
    let many = if set.statements.len() > 1 {
        MANY_EXPRESSIONS
    } else {
        0
    };
    out.u32(
        a::FLAGS,
        set.flags | content | many | if concatenated { CONCAT } else { 0 },
    );
    out.u32(a::KEY_TYPE, type_number(&set.key))
        .u32(a::KEY_LEN, set.key.len() as u32);
    match &set.content {
        Content::Nothing => &mut *out,
        Content::Verdicts => out.u32(a::DATA_TYPE, VERDICT_TYPE),
        Content::Objects(kind) => out.u32(a::OBJECT_TYPE, kind.0),
        Content::Values(shape) | Content::Ranges(shape) => out
            .u32(a::DATA_TYPE, type_number(shape))
            .u32(a::DATA_LEN, set.value_len() as u32),
    };
    if set.save_memory {
        out.u32(a::POLICY, 1);
    }
    out.nest(a::DESCRIPTION, |out| {
        if let Some(size) = set.size {
            out.u32(description::SIZE, size);
        }
        if concatenated {
            out.nest(description::CONCAT, |out| {
                for part in set.key_types() {
                    out.nest(ENTRY, |out| {
                        _ = out.u32(attr::field::LEN, part.size() as u32)
                    });
                }
            });
        }
    });
    if let Some(timeout) = set.timeout {
        out.u64(a::TIMEOUT, timeout.as_millis() as u64);
    }
    if let Some(interval) = set.gc_interval {
        out.u32(a::GC_INTERVAL, interval.as_millis() as u32);
    }
    simple::put_stateful(out, a::EXPRESSION, a::EXPRESSIONS, &set.statements)?;
    userdata::put_with_comment(
        out,
        a::USERDATA,
        &descriptions(set),
        COMMENT,
        set.get_comment(),
    )
}

fn descriptions(set: &Definition) -> Vec<u8> {
    let mut bytes = Vec::new();
    userdata::put_u32(&mut bytes, KEY_ORDER, byte_order(&set.key));
    if let Some(shape) = set.value_shape() {
        userdata::put_u32(&mut bytes, DATA_ORDER, byte_order(shape));
    }
    if matches!(set.content, Content::Ranges(_)) {
        userdata::put_u32(&mut bytes, DATA_INTERVAL, 1);
    }
    if set.auto_merge {
        userdata::put_u32(&mut bytes, AUTO_MERGE, 1);
    }
    let describe = |shape: &Shape| {
        shape
            .examples
            .first()
            .and_then(|_| userdata::encode_typeof(&shape.examples))
    };
    let value = match set.value_shape() {
        Some(shape) => describe(shape),
        None => userdata::encode_typeof(&[]),
    };
    let (Some(key), Some(value)) = (describe(&set.key), value) else {
        return bytes;
    };
    let without_typeof = bytes.len();
    userdata::put(&mut bytes, KEY_TYPEOF, &key);
    if set.value_shape().is_some() || set.content == Content::Verdicts {
        userdata::put(&mut bytes, DATA_TYPEOF, &value);
    }
    // User data has 256 bytes. Drop `typeof` if it does not fit, or if it crowds out the comment
    // and plain type names can declare the set.
    let sized = set
        .key_types()
        .iter()
        .chain(set.value_types())
        .all(|part| part.is_sized());
    if bytes.len()
        + set
            .get_comment()
            .filter(|_| sized)
            .map_or(0, |text| text.len() + 3)
        > 256
    {
        bytes.truncate(without_typeof);
    }
    bytes
}

/// Finds the parts of a key or a value, from the best evidence that adds up to its length.
fn shape(
    number: u32,
    len: usize,
    examples: Option<Entries<'_>>,
    order: Option<u32>,
    sizes: &[usize],
) -> Shape {
    let examples = examples
        .and_then(userdata::decode_typeof)
        .unwrap_or_default();
    let declared = Shape {
        types: examples
            .iter()
            .filter_map(|part| part.data_type(&()))
            .collect(),
        examples,
    };
    if !declared.types.is_empty() && declared.len() == len {
        return declared;
    }
    let ids = (0..6)
        .rev()
        .map(|index| number >> (index * TYPE_BITS) & 0x3f)
        .skip_while(|&id| id == 0);
    let mut types: Vec<_> = ids
        .map(|id| DataType::from_id(id).unwrap_or(DataType::INTEGER))
        .collect();
    let plain = |size: usize| DataType::big(size as u16 * 8);
    if sizes.len() > 1 {
        types.resize(sizes.len(), DataType::INTEGER);
        for (part, &size) in types
            .iter_mut()
            .zip(sizes)
            .filter(|(part, size)| part.size() != **size)
        {
            *part = plain(size);
        }
    }
    let named = Shape {
        types,
        examples: Vec::new(),
    };
    if named.len() == len
        && (named.types.len() > 1
            || named
                .types
                .iter()
                .any(|part| part.id != DataType::INTEGER.id))
    {
        return named;
    }
    Shape {
        types: vec![plain(len).in_order(order == Some(HOST_ORDER))],
        examples: Vec::new(),
    }
}

pub(super) fn decode(set: Attributes<'_>) -> Option<AnySet> {
    let flags = set.u32(a::FLAGS).unwrap_or(0);
    let user = Entries(set.get(a::USERDATA).unwrap_or_default());
    let details = set.nested(a::DESCRIPTION).unwrap_or_default();
    let length = |found: Option<u32>| {
        found
            .map(|len| len as usize)
            .filter(|len| (1..=MOST_BYTES).contains(len))
    };
    let sizes: Vec<_> = details
        .list(description::CONCAT)
        .filter_map(|part| length(part.u32(attr::field::LEN)))
        .collect();
    let key_type = set.u32(a::KEY_TYPE).unwrap_or(0);
    let mut key = shape(
        key_type,
        length(set.u32(a::KEY_LEN))?,
        user.get(KEY_TYPEOF),
        user.u32(KEY_ORDER),
        &sizes,
    );
    let values = |number, len| {
        shape(
            number,
            len,
            user.get(DATA_TYPEOF),
            user.u32(DATA_ORDER),
            &[],
        )
    };
    let mut content = match set.u32(a::DATA_TYPE) {
        _ if flags & OBJECT != 0 => Content::Objects(ObjectKind(set.u32(a::OBJECT_TYPE)?)),
        None => Content::Nothing,
        Some(VERDICT_TYPE) => Content::Verdicts,
        Some(number) => match (length(set.u32(a::DATA_LEN))?, user.u32(DATA_INTERVAL)) {
            (len @ 2.., Some(1)) => Content::Ranges(values(number, len / 2)),
            (len, _) => Content::Values(values(number, len)),
        },
    };
    // Only `typeof` can declare a plain number, and then it must name every part.
    let mut shapes = vec![&mut key];
    if let Content::Values(value) | Content::Ranges(value) = &mut content {
        shapes.push(value);
    }
    if shapes
        .iter()
        .flat_map(|shape| &shape.types)
        .any(|part| !part.is_sized())
    {
        shapes.into_iter().for_each(Shape::find_examples);
    }
    let definition = Definition {
        content,
        flags: flags & SetFlags::ALL,
        size: details.u32(description::SIZE).filter(|&size| size != 0),
        timeout: set.u64(a::TIMEOUT).map(Duration::from_millis),
        gc_interval: set
            .u32(a::GC_INTERVAL)
            .map(|millis| Duration::from_millis(millis.into())),
        save_memory: set.u32(a::POLICY) == Some(1),
        auto_merge: user.u32(AUTO_MERGE).is_some_and(|merge| merge != 0),
        statements: simple::stateful(set, a::EXPRESSION, a::EXPRESSIONS),
        comment: user.text(COMMENT).map(Into::into),
        ..Definition::with_shape(common::name(set, a::NAME)?, key)
    };
    // Linux 6.16 added both the count and the backend's name, and omits a count of zero. So a name
    // without a count means an empty set.
    let kernel_len = set.u32(a::COUNT).or(set.get(a::BACKEND).map(|_| 0));
    Some(AnySet {
        kernel_len,
        ..AnySet::new(definition)
    })
}
