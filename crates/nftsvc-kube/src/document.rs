//! From a file's bytes to its JSON or YAML documents.

use std::borrow::Cow;
use std::io::Read;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Budget, DuplicateKeyPolicy, Error as YamlError, NonFiniteFloatPolicy, Options};

use crate::limits;
use crate::notice::{Notice, Quoted};

/// A file that cannot be used at all. It prints the position, where there is one, and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(Notice);

impl ReadError {
    pub(crate) fn new(text: impl std::fmt::Display) -> Self {
        Self(Notice::error(text))
    }

    pub(crate) fn check_size(bytes: usize, limit: usize, what: &str) -> Result<(), Self> {
        let cause = format_args!("{what} is over the limit of {} MiB", limit >> 20);
        let fits = (bytes <= limit).then_some(());
        fits.ok_or_else(|| Self::new(cause))
    }
}

const BOM: char = '\u{feff}';
const GIVEN_TWICE: &str = "is given twice";

/// Decodes each document of a file.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>, ReadError> {
    parse_with(bytes, Options::default())
}

/// For files of settings. `007` stays text, as it may be a name or a token. Of a key that is given
/// twice the last counts, as in Go, and the error that [`parse`] has for that comes with the documents.
/// Manifests stay strict: there, a forgotten `---` would lose an object.
pub(crate) fn parse_leniently(bytes: &[u8]) -> Result<(Vec<Value>, Option<ReadError>), ReadError> {
    let parse = |twice| {
        let mut options = Options::default();
        (
            options.duplicate_keys,
            options.leading_zero_numbers_as_strings,
        ) = (twice, true);
        parse_with(bytes, options)
    };
    match parse(DuplicateKeyPolicy::Error) {
        Ok(documents) => Ok((documents, None)),
        Err(error) if !error.to_string().contains(GIVEN_TWICE) => Err(error),
        Err(error) => Ok((parse(DuplicateKeyPolicy::LastWins)?, Some(error))),
    }
}

fn parse_with<T: DeserializeOwned>(bytes: &[u8], options: Options) -> Result<Vec<T>, ReadError> {
    ReadError::check_size(bytes.len(), limits::FILE_BYTES, "the file")?;
    let text = decode(bytes)?;
    if text.trim_start().starts_with("//") || text.trim_start().starts_with("/*") {
        let cause = "invalid JSON: it begins with a comment, and JSON has none";
        return Err(ReadError::new(cause));
    }
    // Both parsers read JSON, but the YAML one is many times slower, and would take a file that has
    // lost a quote to mean something else. Valid JSON has no YAML marks, so it is not searched.
    match begins_like_json(&text).then(|| json(&text)) {
        Some(result) if result.is_ok() || !has_yaml_marks(&text) => result,
        _ => yaml(&text, options),
    }
}

fn begins_like_json(text: &str) -> bool {
    let is_sign = |c: &char| !c.is_ascii_whitespace() && *c != '[';
    let mut signs = text.chars().filter(is_sign);
    signs.next() == Some('{') && matches!(signs.next(), Some('"' | '}') | None)
}

/// Whether there is a document marker, or a comment with nothing before it that JSON forbids.
fn has_yaml_marks(text: &str) -> bool {
    const OUTSIDE_STRINGS: &[u8] = b" \n\r\t\"{}[]:,+-.0123456789Etruefalsenull";
    let (mut quoted, mut escaped) = (false, false);
    let is_foreign = |byte: &u8| {
        quoted ^= *byte == b'"' && !escaped;
        escaped = *byte == b'\\' && !escaped;
        !quoted && !OUTSIDE_STRINGS.contains(byte)
    };
    let has_comment = || text.contains('#') && text.bytes().find(is_foreign) == Some(b'#');
    text.contains("\n---") || text.contains("\n...") || has_comment()
}

fn json<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, ReadError> {
    let documents = serde_json::Deserializer::from_str(text).into_iter();
    let documents: Result<Vec<T>, _> = documents.take(limits::OBJECTS + 1).collect();
    match documents {
        Ok(all) if all.len() <= limits::OBJECTS => Ok(all),
        Ok(_) => Err(ReadError::new(too_many_documents())),
        // serde_json gives neither a code for this error nor the number.
        Err(error) if error.to_string().starts_with("recursion limit") => Err(ReadError::new(
            format_args!("the JSON is nested deeper than the limit of 127 levels: {error}"),
        )),
        Err(error) => Err(ReadError::new(format_args!("invalid JSON: {error}"))),
    }
}

fn yaml<T: DeserializeOwned>(text: &str, mut options: Options) -> Result<Vec<T>, ReadError> {
    ReadError::check_size(text.len(), limits::YAML_BYTES, "a YAML file")?;
    // A crash can leave NUL bytes in place of data, and the parser may take one for the end.
    if let Some(at) = text.find('\0') {
        let cause = format!("invalid YAML: a NUL byte at line {}", line_of(text, at));
        return Err(ReadError::new(cause));
    }
    // The parser would take seconds to count this far.
    let markers = text.lines().filter_map(|line| line.strip_prefix("---"));
    let mut starts = markers.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t']));
    if starts.nth(limits::OBJECTS).is_some() {
        return Err(ReadError::new(too_many_documents()));
    }
    // The file's size already bounds the values written in it. Only depth and aliases need limits.
    let mut budget = Budget::default();
    budget.max_depth = limits::YAML_DEPTH;
    budget.max_documents = limits::OBJECTS;
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_aliases = limits::ALIASED_VALUES;
    budget.max_anchors = limits::ALIASED_VALUES;
    budget.max_recorded_anchor_events = limits::ALIASED_VALUES;
    budget.max_recorded_anchor_bytes = limits::ALIASED_BYTES;
    budget.max_merge_keys = limits::ALIASED_VALUES;
    budget.max_total_scalar_bytes = text.len() + limits::ALIASED_BYTES;
    budget.enforce_alias_anchor_ratio = false;
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = limits::ALIASED_VALUES;
    options.with_snippet = false;
    // An unquoted commit hash such as 1234e567 looks like a float that overflows.
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        if let Some(limit) = yaml_limit(&error) {
            let line = error.location().map(|at| at.line());
            let line = line.map(|line| format!(", at line {line}"));
            return ReadError::new(limit + &line.unwrap_or_default());
        }
        if let YamlError::DuplicateMappingKey { key, location } = &error {
            let (key, line) = (Quoted(key.as_deref().unwrap_or_default()), location.line());
            return ReadError::new(format_args!("the key {key} {GIVEN_TWICE}, at line {line}"));
        }
        let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        // Text from a web page may have no-break spaces, which editors show as spaces.
        let hint = text.find('\u{a0}').map(|at| {
            let line = line_of(text, at);
            format!("; line {line} has a no-break space, which is no space to YAML")
        });
        let hint = hint.unwrap_or_default();
        ReadError::new(format_args!("invalid YAML: {cause}{hint}"))
    })
}

fn line_of(text: &str, at: usize) -> usize {
    1 + text[..at].matches('\n').count()
}

/// Names the limit that was exceeded in the words of our docs, if that is what the error is.
fn yaml_limit(error: &YamlError) -> Option<String> {
    let aliases = || {
        let (values, size) = (limits::ALIASED_VALUES, limits::ALIASED_BYTES >> 20);
        format!("the YAML anchors and aliases are over the limit of {values} values or {size} MiB")
    };
    match error {
        YamlError::AliasError { error, .. } => yaml_limit(error),
        YamlError::AliasReplayLimitExceeded { .. } => Some(aliases()),
        YamlError::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => Some(format!(
                "the YAML is nested deeper than the limit of {} levels",
                limits::YAML_DEPTH
            )),
            BudgetBreach::Documents { .. } => Some(too_many_documents()),
            BudgetBreach::Aliases { .. }
            | BudgetBreach::Anchors { .. }
            | BudgetBreach::MergeKeys { .. }
            | BudgetBreach::ScalarBytes { .. }
            | BudgetBreach::RecordedAnchorEvents { .. }
            | BudgetBreach::RecordedAnchorBytes { .. } => Some(aliases()),
            _ => None,
        },
        _ => None,
    }
}

fn too_many_documents() -> String {
    let limit = limits::OBJECTS;
    format!("there are more documents than the limit of {limit}")
}

/// The text, without byte-order marks. As in the YAML standard, the first two bytes give the encoding.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, ReadError> {
    let refuse = |cause| Err(ReadError::new(cause));
    let encoding = match bytes {
        [0x1f, 0x8b, ..] => return refuse("the file is compressed: gunzip it first"),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] => {
            return refuse("the file is not UTF-8 or UTF-16 text");
        }
        [0xff, 0xfe, ..] | [_, 0, ..] => UTF_16LE,
        [0xfe, 0xff, ..] | [0, _, ..] => UTF_16BE,
        _ => UTF_8,
    };
    if encoding != UTF_8 && !bytes.len().is_multiple_of(2) {
        return refuse("the UTF-16 text is cut off in a character");
    }
    let text = match str::from_utf8(bytes) {
        Ok(text) if encoding == UTF_8 => Cow::from(text),
        // Invalid bytes become U+FFFD, as Kubernetes allows only ASCII in the fields that we read.
        _ => {
            let (mut text, mut decoder) = (String::new(), DecodeReaderBytesBuilder::new());
            let mut reader = decoder.encoding(Some(encoding)).build(bytes);
            if text.try_reserve(bytes.len()).is_err() || reader.read_to_string(&mut text).is_err() {
                return refuse("the file does not fit in memory");
            }
            text.into()
        }
    };
    // Files that were concatenated have a mark in the middle too.
    Ok(match text.contains(BOM) {
        true => text.replace(BOM, "").into(),
        false => text,
    })
}
