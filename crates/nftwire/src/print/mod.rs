//! `Display` in the syntax of `nft`, for versions from 1.0.6 on.

mod expression;
mod object;
mod rule;
mod table;
mod transaction;
mod value;

use std::fmt::{self, Display, Formatter, Write};
use std::time::Duration;

pub(crate) use table::key;
pub(crate) use transaction::brief;

/// The longest comment that `nft` loads.
const COMMENT_LEN: usize = 128;

/// `std::fmt::from_fn`, which Rust 1.88 lacks.
fn from_fn(write: impl Fn(&mut Formatter<'_>) -> fmt::Result) -> impl Display {
    struct FromFn<F>(F);
    impl<F: Fn(&mut Formatter<'_>) -> fmt::Result> Display for FromFn<F> {
        fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
            self.0(f)
        }
    }
    FromFn(write)
}

/// Text in quotes. `nft` has no escapes, so what could end the string or the line is replaced.
fn quoted(text: &str) -> impl Display {
    from_fn(move |f| {
        f.write_char('"')?;
        for character in text.chars() {
            f.write_char(match character {
                '"' => '\'',
                _ if character.is_control() && character != '\t' => ' ',
                _ => character,
            })?;
        }
        f.write_char('"')
    })
}

/// A name: bare if `nft` can read it so, and else in quotes, where it can do no harm.
pub(crate) fn name(text: &str) -> impl Display {
    from_fn(move |f| {
        let bare = text
            .starts_with(|first: char| first.is_ascii_alphabetic() || "_.".contains(first))
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_./-".contains(&byte));
        if bare {
            f.write_str(text)
        } else {
            quoted(text).fmt(f)
        }
    })
}

fn comment(text: &str) -> impl Display {
    from_fn(move |f| {
        let kept = (0..=COMMENT_LEN).rev().find_map(|end| text.get(..end));
        write!(f, "comment {}", quoted(kept.unwrap_or_default()))
    })
}

/// Writes `item` between two texts, or nothing if there is no item.
fn optional<'a>(before: &'a str, item: Option<impl Display>, after: &'a str) -> impl Display {
    from_fn(move |f| {
        item.iter()
            .try_for_each(|item| write!(f, "{before}{item}{after}"))
    })
}

fn separated<T: Display>(
    f: &mut Formatter<'_>,
    items: impl IntoIterator<Item = T>,
    separator: &str,
) -> fmt::Result {
    for (index, item) in items.into_iter().enumerate() {
        write!(f, "{}{item}", if index == 0 { "" } else { separator })?;
    }
    Ok(())
}

/// The names of the bits of `flags` that are set.
fn flag_names(
    flags: u32,
    names: &'static [(u32, &'static str)],
) -> impl Iterator<Item = &'static str> + Clone {
    names
        .iter()
        .filter(move |(bit, _)| flags & bit != 0)
        .map(|(_, name)| *name)
}

fn duration(duration: Duration) -> impl Display {
    from_fn(move |f| {
        let mut left = duration.as_millis();
        if left == 0 {
            return f.write_str("0s");
        }
        for (unit, millis) in [
            ("d", 86_400_000),
            ("h", 3_600_000),
            ("m", 60_000),
            ("s", 1000),
            ("ms", 1),
        ] {
            if left >= millis {
                write!(f, "{}{unit}", left / millis)?;
                left %= millis;
            }
        }
        Ok(())
    })
}
