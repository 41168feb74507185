//! Tables, chains, sets and elements.

use std::fmt::{self, Display, Formatter};

use super::rule::{ALONE, Printer};
use super::value::{ranges, span};
use super::{comment, duration, flag_names, from_fn, name, optional, quoted, separated};
use crate::model::{
    AnySet, Chain, Content, Datum, Definition, Element, Hook, LocalNames, Policy, SetFlags, Shape,
    Statement, Table, TableFlags, TableId,
};

use crate::value::Style;

/// How the lines of a block are laid out: what stands before each, and what after.
#[derive(Clone, Copy)]
pub(super) struct Lines(&'static str, &'static str);

pub(super) const IN_ONE_LINE: Lines = Lines(" ", ";");

impl Lines {
    fn write(
        self,
        f: &mut Formatter<'_>,
        word: &str,
        setting: Option<impl Display>,
    ) -> fmt::Result {
        setting
            .iter()
            .try_for_each(|setting| write!(f, "{}{word}{setting}{}", self.0, self.1))
    }

    fn flags(
        self,
        f: &mut Formatter<'_>,
        flags: u32,
        names: &'static [(u32, &'static str)],
    ) -> fmt::Result {
        let names = flag_names(flags, names);
        self.write(
            f,
            "flags ",
            names
                .clone()
                .next()
                .map(|_| from_fn(|f| separated(f, names.clone(), ","))),
        )
    }

    pub fn table(self, f: &mut Formatter<'_>, flags: u32, text: Option<&str>) -> fmt::Result {
        self.write(f, "", text.map(comment))?;
        self.flags(
            f,
            flags,
            &[
                (TableFlags::DORMANT, "dormant"),
                (TableFlags::OWNER, "owner"),
                (TableFlags::PERSIST, "persist"),
            ],
        )
    }

    pub fn chain(self, f: &mut Formatter<'_>, chain: &Chain) -> fmt::Result {
        self.write(f, "", chain.get_comment().map(comment))?;
        let Some(base) = chain.base() else {
            return Ok(());
        };
        write!(f, "{}type {} hook {}", self.0, base.kind.name(), base.hook)?;
        match &base.devices[..] {
            [] => {}
            [device] => write!(f, " device {}", quoted(device))?,
            devices => write!(
                f,
                " devices = {{ {} }}",
                from_fn(|f| separated(f, devices.iter().map(|each| quoted(each)), ", "))
            )?,
        }
        write!(
            f,
            " priority {}; policy {};{}",
            i32::from(base.priority),
            base.policy,
            self.1.trim_start_matches(';')
        )
    }

    pub fn set(self, f: &mut Formatter<'_>, set: &Definition) -> fmt::Result {
        const FLAGS: &[(u32, &str)] = &[
            (SetFlags::CONSTANT, "constant"),
            (SetFlags::DYNAMIC, "dynamic"),
            (SetFlags::INTERVAL, "interval"),
            (SetFlags::TIMEOUT, "timeout"),
        ];
        self.write(f, "", Some(types(set)))?;
        self.write(f, "policy ", set.save_memory.then_some("memory"))?;
        self.write(f, "size ", set.size)?;
        self.flags(f, set.flags, FLAGS)?;
        self.write(f, "", set.auto_merge.then_some("auto-merge"))?;
        self.write(
            f,
            "",
            set.statements
                .first()
                .map(|_| from_fn(|f| separated(f, &set.statements, " "))),
        )?;
        self.write(f, "timeout ", set.timeout.map(duration))?;
        self.write(f, "gc-interval ", set.gc_interval.map(duration))?;
        self.write(f, "", set.get_comment().map(comment))
    }
}

fn types(set: &Definition) -> impl Display {
    let named = std::iter::once(&set.key)
        .chain(set.value_shape())
        .all(|shape| !shape.examples.is_empty());
    let shape = move |f: &mut Formatter<'_>, shape: &Shape| match named {
        true => separated(f, &shape.examples, " . "),
        false => separated(f, shape.types.iter().map(|part| part.name()), " . "),
    };
    from_fn(move |f| {
        f.write_str(if named { "typeof " } else { "type " })?;
        shape(f, &set.key)?;
        match &set.content {
            Content::Nothing => Ok(()),
            Content::Verdicts => f.write_str(" : verdict"),
            Content::Objects(kind) => write!(f, " : {kind}"),
            Content::Values(value) => f.write_str(" : ").and_then(|()| shape(f, value)),
            Content::Ranges(value) => f.write_str(" : interval ").and_then(|()| shape(f, value)),
        }
    })
}

pub(crate) fn key<'a>(set: &'a Definition, element: &'a Element) -> impl Display {
    named_key(set, element, &set.names.0)
}

fn named_key<'a>(set: &'a Definition, element: &'a Element, names: &'a LocalNames) -> impl Display {
    from_fn(move |f| match element.is_catch_all() {
        true => f.write_str("*"),
        false => ranges(element.key(), element.last(), set.key_types(), names).fmt(f),
    })
}

fn element<'a>(set: &'a Definition, element: &'a Element, names: &'a LocalNames) -> impl Display {
    from_fn(move |f| {
        named_key(set, element, names).fmt(f)?;
        // `nft` reads an element's statements only ahead of its options. For nft 1.0.6 a quota
        // can only come from the set.
        match element.statements() {
            all @ [Statement::Quota(quota)] if quota.used.0 == 0 && all == set.statements => {}
            all => all.iter().try_for_each(|each| write!(f, " {each}"))?,
        }
        // `nft` refuses an element that has more time left than its timeout.
        let timeout = element.get_timeout();
        let expires = element
            .expires()
            .filter(|&left| timeout.or(set.timeout).is_some_and(|whole| left <= whole));
        match timeout {
            Some(never) if never.is_zero() => f.write_str(" timeout never")?,
            _ => optional(" timeout ", timeout.map(duration), "").fmt(f)?,
        }
        optional(" expires ", expires.map(duration), "").fmt(f)?;
        optional(" ", element.get_comment().map(comment), "").fmt(f)?;
        match (element.datum(), &set.content) {
            (Datum::None, _) => Ok(()),
            (Datum::Verdict(verdict), _) => write!(f, " : {verdict}"),
            (Datum::Object(name), _) => write!(f, " : {}", quoted(name)),
            (Datum::Value(both), Content::Ranges(shape)) => {
                let (first, last) = both.split_at(both.len() / 2);
                // `nft` tells from the values of an anonymous map that they are ranges.
                match shape.types[..] {
                    [single] if set.has(SetFlags::ANONYMOUS) && first == last => {
                        write!(f, " : {}", span(first, last, Some(single)))
                    }
                    _ => write!(f, " : {}", ranges(first, last, &shape.types, names)),
                }
            }
            (Datum::Value(value), _) => {
                write!(f, " : {}", ranges(value, value, set.value_types(), names))
            }
        }
    })
}

pub(super) fn sorted<'a>(elements: impl Iterator<Item = &'a Element>) -> Vec<&'a Element> {
    let mut sorted: Vec<_> = elements.collect();
    sorted.sort_unstable_by_key(|each| (each.is_catch_all(), each.key(), each.last()));
    sorted
}

/// Elements in braces. `nft` sorts them too, except flags and concatenated ranges.
pub(super) fn elements<'a>(
    set: &'a Definition,
    elements: impl Iterator<Item = &'a Element> + Clone,
    separator: &'a str,
    printer: Printer<'a>,
) -> impl Display {
    from_fn(move |f| {
        f.write_str("{ ")?;
        let flags = set
            .key_types()
            .iter()
            .any(|part| part.style() == Style::Flags);
        let unsorted =
            printer.keep_order && (flags || set.has_intervals() && !set.has_end_elements());
        let ordered = if unsorted {
            elements.clone().collect()
        } else {
            sorted(elements.clone())
        };
        separated(
            f,
            ordered
                .into_iter()
                .map(|each| element(set, each, printer.names)),
            separator,
        )?;
        f.write_str(" }")
    })
}

impl<'a> Printer<'a> {
    /// For the elements of a named set.
    pub(super) fn of(set: &'a Definition, keep_order: bool) -> Self {
        Self {
            keep_order,
            names: &set.names.0,
            ..ALONE
        }
    }
}

impl Definition {
    pub(super) fn word(&self) -> &'static str {
        if self.is_map() { "map" } else { "set" }
    }
}

fn set(f: &mut Formatter<'_>, set: &AnySet, lines: Lines) -> fmt::Result {
    let outer = &lines.0[1..];
    writeln!(f, "{outer}{} {} {{", set.word(), name(set.name()))?;
    lines.set(f, set)?;
    let printer = Printer::of(set, f.alternate());
    let (merged, separator) = (set.merged(), format!(",\n{}             ", lines.0));
    lines.write(
        f,
        "elements = ",
        (!set.is_empty()).then(|| elements(set, merged.iter(), &separator, printer)),
    )?;
    write!(f, "{outer}}}")
}

fn chain(f: &mut Formatter<'_>, chain: &Chain, lines: Lines, printer: Printer<'_>) -> fmt::Result {
    let outer = &lines.0[1..];
    writeln!(f, "{outer}chain {} {{", name(chain.name()))?;
    lines.chain(f, chain)?;
    chain
        .rules()
        .iter()
        .try_for_each(|rule| lines.write(f, "", Some(printer.rule(rule))))?;
    write!(f, "{outer}}}")
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (lines, printer) = (
            Lines("\t\t", "\n"),
            Printer {
                family: Some(self.family()),
                sets: self,
                keep_order: f.alternate(),
                ..ALONE
            },
        );
        writeln!(f, "table {} {{", self.id)?;
        Lines("\t", "\n").table(f, self.flags, self.get_comment())?;
        self.objects()
            .try_for_each(|object| writeln!(f, "\t{object}"))?;
        self.sets()
            .try_for_each(|each| set(f, each, lines).and_then(|()| writeln!(f)))?;
        self.chains()
            .try_for_each(|each| chain(f, each, lines, printer).and_then(|()| writeln!(f)))?;
        writeln!(f, "}}")
    }
}

impl Display for Chain {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        chain(f, self, Lines("\t", "\n"), ALONE)
    }
}

impl Display for AnySet {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        set(f, self, Lines("\t", "\n"))
    }
}

impl Display for TableId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.family, name(&self.name))
    }
}

impl Display for Policy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Drop {
            "drop"
        } else {
            "accept"
        })
    }
}

impl Display for Hook {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(
            [
                "ingress",
                "prerouting",
                "input",
                "forward",
                "output",
                "postrouting",
                "egress",
            ][*self as usize],
        )
    }
}
