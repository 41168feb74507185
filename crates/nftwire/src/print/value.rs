//! Values and ranges.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;
use std::time::Duration;

use super::{duration, from_fn, quoted, separated};
use crate::model::LocalNames;
use crate::value::{DataType, Plain, Style, Value, layout, number, packed_len};

fn hex(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    f.write_str(if bytes.is_empty() { "0x0" } else { "0x" })?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// A value. Flags are joined by `or`, which is `,` or ` | `.
pub(super) fn joined<'a>(
    bytes: &'a [u8],
    data_type: Option<DataType>,
    or: &'a str,
) -> impl Display {
    from_fn(move |f| {
        let Some(data_type) =
            data_type.filter(|found| found.size() == bytes.len() && bytes.len() <= 16)
        else {
            return hex(f, bytes);
        };
        let value = number(bytes);
        if let Some(symbol) = data_type.symbol(value) {
            return f.write_str(symbol);
        }
        let bits = (0..u32::from(data_type.bits)).filter(|bit| value >> bit & 1 != 0);
        match data_type.style() {
            Style::Address => IpAddr::read(bytes)
                .iter()
                .try_for_each(|address| write!(f, "{address}")),
            Style::Ether => separated(
                f,
                bytes
                    .iter()
                    .map(|byte| from_fn(move |f| write!(f, "{byte:02x}"))),
                ":",
            ),
            Style::Text => match text(bytes).strip_suffix('*') {
                Some(start) => quoted(&format!("{start}\\*")).fmt(f),
                None => quoted(&text(bytes)).fmt(f),
            },
            Style::Flags
                if value != 0 && bits.clone().all(|bit| data_type.symbol(1 << bit).is_some()) =>
            {
                separated(f, bits.filter_map(|bit| data_type.symbol(1 << bit)), or)
            }
            // Any number, 0 too, is the label of that bit to `nft`. It has no word for none.
            Style::Label if value == 0 => f.write_str("(0 ^ 0)"),
            Style::Label => separated(f, bits, or),
            Style::Milliseconds => duration(Duration::from_millis(value as u64)).fmt(f),
            Style::Date => write!(f, "{}", value / 1_000_000_000),
            Style::Class => write!(f, "{:x}:{:x}", value >> 16, value & 0xffff),
            Style::Decimal | Style::Hour if bytes.len() <= 8 => write!(f, "{}", value as u64),
            _ => hex(f, bytes),
        }
    })
}

pub(super) fn value(bytes: &[u8], data_type: Option<DataType>) -> impl Display {
    joined(bytes, data_type, " | ")
}

impl LocalNames {
    /// The name of the interface or the cgroup that a value stands for, or else `otherwise`.
    pub(super) fn or(
        &self,
        value: &[u8],
        data_type: Option<DataType>,
        otherwise: impl Display,
    ) -> impl Display {
        from_fn(move |f| match self.get(data_type, value) {
            Some(name) => quoted(name).fmt(f),
            None => otherwise.fmt(f),
        })
    }
}

pub(super) fn prefix(bytes: &[u8], len: u8, data_type: Option<DataType>) -> impl Display {
    from_fn(move |f| match bytes.get(..usize::from(len / 8)) {
        Some(start) if data_type.is_some_and(|found| found.style() == Style::Text) => {
            quoted(&format!("{}*", text(start))).fmt(f)
        }
        _ => write!(f, "{}/{len}", value(bytes, data_type)),
    })
}

/// Two values with a dash between. After a word it needs spaces, or it would be part of the word.
pub(super) fn span<'a>(
    first: &'a [u8],
    last: &'a [u8],
    data_type: Option<DataType>,
) -> impl Display {
    from_fn(move |f| {
        let first = value(first, data_type).to_string();
        let plain = first.starts_with(|start: char| start.is_ascii_digit()) || first.contains(':');
        write!(
            f,
            "{first}{}{}",
            if plain { "-" } else { " - " },
            value(last, data_type)
        )
    })
}

/// A range in a set: as one value or as a prefix if it is one.
pub(super) fn range<'a>(
    first: &'a [u8],
    last: &'a [u8],
    data_type: Option<DataType>,
) -> impl Display {
    from_fn(move |f| {
        let start = Value::new(first);
        let len = start
            .zip(last, |a, b| !(a ^ b))
            .prefix_len()
            .filter(|&len| *start.prefix_end(len) == *last);
        match (len, data_type.map(DataType::style)) {
            _ if first == last => value(first, data_type).fmt(f),
            (Some(len), Some(Style::Address)) => prefix(first, len, data_type).fmt(f),
            (_, Some(Style::Text)) => names(f, start, last, data_type),
            _ => span(first, last, data_type).fmt(f),
        }
    })
}

/// `nft` joins neighbours such as `"wg0*", "wg1*"` into a range that it cannot read, so they are
/// taken apart again.
fn names(
    f: &mut Formatter<'_>,
    first: Value,
    last: &[u8],
    data_type: Option<DataType>,
) -> fmt::Result {
    let (mut names, mut next) = (Vec::new(), Some(first.clone()));
    while let Some(start) = next.filter(|start| **start <= *last) {
        let len = start.iter().take_while(|&&byte| byte != 0).count();
        if len > 15 || start[len..].iter().any(|&byte| byte != 0) {
            return span(&first, last, data_type).fmt(f);
        }
        let end = Some(start.prefix_end(len as u8 * 8)).filter(|end| **end <= *last);
        names.push(match end {
            Some(_) => prefix(&start, len as u8 * 8, data_type).to_string(),
            None => value(&start, data_type).to_string(),
        });
        next = end.unwrap_or(start).step(true);
    }
    separated(f, names, ", ")
}

/// A key or a value of any number of parts, each a range.
pub(super) fn ranges<'a>(
    first: &'a [u8],
    last: &'a [u8],
    types: &'a [DataType],
    names: &'a LocalNames,
) -> impl Display {
    from_fn(move |f| {
        if first.len() != packed_len(types) || last.len() != first.len() {
            return range(first, last, None).fmt(f);
        }
        separated(
            f,
            layout(types).map(|(part, at)| {
                let (first, last) = (&first[at.clone()], &last[at]);
                names.or(
                    first,
                    Some(part).filter(|_| first == last),
                    range(first, last, Some(part)),
                )
            }),
            " . ",
        )
    })
}
