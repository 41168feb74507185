//! What `nft` keeps in the bytes that the kernel stores unread: comments, and a set's `typeof`.

use super::common::Encoded;
use crate::expr::{Base, Expression, Field, Hash, Kind, List, Source};
use crate::netlink::Writer;

const MOST: usize = 256;

/// A run of entries: a byte for the type, one for the length, and the value.
#[derive(Clone, Copy, Default)]
pub(super) struct Entries<'a>(pub &'a [u8]);

impl<'a> Entries<'a> {
    pub fn get(self, kind: u8) -> Option<Self> {
        let mut rest = self.0;
        loop {
            let (&[found, len], tail) = rest.split_first_chunk()?;
            let value;
            (value, rest) = tail.split_at_checked(len.into())?;
            if found == kind {
                return Some(Self(value));
            }
        }
    }

    pub fn u32(self, kind: u8) -> Option<u32> {
        self.get(kind)?.0.try_into().ok().map(u32::from_ne_bytes)
    }

    pub fn text(self, kind: u8) -> Option<std::borrow::Cow<'a, str>> {
        self.get(kind)?
            .0
            .split(|&byte| byte == 0)
            .next()
            .map(String::from_utf8_lossy)
    }
}

pub(super) fn put(out: &mut Vec<u8>, kind: u8, value: &[u8]) {
    out.extend([kind, value.len() as u8]);
    out.extend(value);
}

pub(super) fn put_u32(out: &mut Vec<u8>, kind: u8, value: u32) {
    put(out, kind, &value.to_ne_bytes());
}

/// Writes the user data attribute: the entries `before`, and then a comment as entry `entry`.
pub(super) fn put_with_comment(
    out: &mut Writer,
    kind: u16,
    before: &[u8],
    entry: u8,
    comment: Option<&str>,
) -> Encoded {
    let Some(text) = comment else {
        if !before.is_empty() {
            out.put(kind, before);
        }
        return Ok(());
    };
    let room = MOST.checked_sub(before.len() + 3);
    if Some(text.len()) > room {
        let room = room.unwrap_or(0);
        return Err(format!(
            "the comment has {} bytes, and there is room for {room}",
            text.len()
        ));
    }
    if text.contains('\0') {
        return Err("a comment cannot hold a NUL".into());
    }
    let mut bytes = [0; MOST];
    let (start, end) = (before.len() + 2, before.len() + 2 + text.len());
    bytes[..before.len()].copy_from_slice(before);
    bytes[before.len()..start].copy_from_slice(&[entry, text.len() as u8 + 1]);
    bytes[start..end].copy_from_slice(text.as_bytes());
    out.put(kind, &bytes[..=end]);
    Ok(())
}

pub(super) fn put_comment(out: &mut Writer, kind: u16, comment: Option<&str>) -> Encoded {
    put_with_comment(out, kind, &[], 0, comment)
}

// The kinds of expression, as `nft` numbers them.
const VERDICT: u32 = 1;
const PAYLOAD: u32 = 7;
const EXTHDR: u32 = 8;
const CONCAT: u32 = 13;
const HASH: u32 = 24;

/// The kind and the numbers of a field of a header or of an option.
fn describe_field(field: Field) -> Option<(u32, [u32; 3])> {
    Some(match *field.source() {
        Source::Payload(header, _, number, _) => (PAYLOAD, [header as u32, number.into(), 0]),
        Source::Option(list, kind, Some((offset, number))) => {
            // `nft` has numbers of its own for IPv6's extension headers.
            let kind = match (list, kind) {
                (List::Ip6Headers, 0) => 1,
                (List::Ip6Headers, 43) if offset < 32 => 2,
                (List::Ip6Headers, 43) => 5,
                (List::Ip6Headers, 44) => 6,
                (List::Ip6Headers, 60) => 7,
                (List::Ip6Headers, 135) => 8,
                _ => kind,
            };
            (EXTHDR, [kind.into(), number.into(), list as u32])
        }
        _ => return None,
    })
}

/// The kind of an expression and its numbers, which are entries 0, 1 and so on.
fn describe(part: &Expression) -> Option<(u32, Vec<u32>)> {
    if let Expression::Field(field) = *part
        && let Some((kind, numbers)) = describe_field(field)
    {
        return Some((kind, numbers[..if kind == PAYLOAD { 2 } else { 3 }].into()));
    }
    Some(match *part {
        Expression::Payload { base, offset, len } => (
            PAYLOAD,
            vec![
                0,
                0,
                base as u32 + 1,
                offset.checked_mul(8)?,
                u32::from(len) * 8,
            ],
        ),
        _ => {
            let call = part.call()?;
            let (kind, order) = call.kind.form().declared?;
            (kind, order.iter().map(|&at| call.numbers[at]).collect())
        }
    })
}

fn typed(kind: u32, details: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    put_u32(&mut bytes, 0, kind);
    put(&mut bytes, 1, details);
    bytes
}

fn encode_part(part: &Expression) -> Option<Vec<u8>> {
    let (kind, numbers) = describe(part)?;
    let mut details = Vec::new();
    numbers
        .into_iter()
        .zip(0..)
        .for_each(|(number, entry)| put_u32(&mut details, entry, number));
    Some(typed(kind, &details))
}

/// The description of a key or a value for `typeof`. No parts stand for a verdict.
pub(super) fn encode_typeof(parts: &[Expression]) -> Option<Vec<u8>> {
    match parts {
        [] => Some(typed(VERDICT, &[])),
        [single] => encode_part(single),
        _ => {
            let mut details = Vec::new();
            for (part, entry) in parts.iter().zip(0..) {
                put(&mut details, entry, &encode_part(part)?);
            }
            Some(typed(CONCAT, &details))
        }
    }
}

fn decode_part(part: Entries<'_>) -> Option<Expression> {
    let (kind, details) = (part.u32(0)?, part.get(1)?);
    let number = |entry| details.u32(entry);
    let numbers = [0, 1, 2].map(|entry| number(entry).unwrap_or(0));
    for candidate in Kind::ALL {
        if let Some((_, order)) = candidate.form().declared.filter(|it| it.0 == kind) {
            let mut call = candidate.blank();
            order
                .iter()
                .zip(numbers)
                .for_each(|(&at, value)| call.numbers[at] = value);
            return Some(Expression::from_call(call)).filter(|it| it.data_type(&()).is_some());
        }
    }
    let wanted = Some((
        kind,
        [
            numbers[0],
            numbers[1],
            if kind == PAYLOAD { 0 } else { numbers[2] },
        ],
    ));
    let field = Field::all().find(|&field| describe_field(field) == wanted);
    Some(match (field, kind) {
        (Some(field), _) => Expression::Field(field),
        (_, PAYLOAD) if number(0)? == 0 => {
            let (offset, bits) = (number(3)?, number(4).filter(|&bits| bits != 0)?);
            let base = Base::from_number(number(2)?.checked_sub(1)?)?;
            Expression::Payload {
                base,
                offset: offset / 8,
                len: bits.div_ceil(8).try_into().ok()?,
            }
        }
        (_, HASH) if number(0)? == 1 => Expression::Hash(
            Hash {
                input: None,
                modulus: number(2)?,
                seed: None,
                offset: number(1)?,
            }
            .into(),
        ),
        _ => return None,
    })
}

pub(super) fn decode_typeof(description: Entries<'_>) -> Option<Vec<Expression>> {
    if description.u32(0)? != CONCAT {
        return Some(vec![decode_part(description)?]);
    }
    let parts = description.get(1)?;
    (0..16)
        .map_while(|entry| parts.get(entry))
        .map(decode_part)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_an_empty_comment_needs_room() {
        let fits = |taken| {
            put_with_comment(&mut Writer::default(), 1, &vec![0; taken], 7, Some("")).is_ok()
        };
        assert_eq!([253, 254, 256].map(fits), [true, false, false]);
    }
}
