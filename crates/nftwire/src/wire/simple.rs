//! Expressions that use no registers, in both directions. Most can also be named objects, or
//! belong to an element.

use std::time::Duration;

use super::attr::{ENTRY, connlimit, counter, expression, last, limit, log, quota};
use super::common::{self, Encoded};
use crate::model::{Counter, Limit, Live, Log, LogLevel, Quota, RawExpression, Statement};
use crate::netlink::{Attributes, Writer};

/// Writes one expression as the attribute `kind`.
#[inline]
pub(super) fn put_expression<T>(
    out: &mut Writer,
    kind: u16,
    name: &str,
    fill: impl FnOnce(&mut Writer) -> T,
) -> T {
    let outer = out.begin(kind);
    let data = out.str(expression::NAME, name).begin(expression::DATA);
    let result = fill(out);
    out.end(data);
    out.end(outer);
    result
}

pub(super) fn put(out: &mut Writer, kind: u16, statement: &Statement) -> Encoded {
    let name = match statement {
        Statement::Counter(_) => "counter",
        Statement::Limit(_) => "limit",
        Statement::Quota(_) => "quota",
        Statement::ConnLimit { .. } => "connlimit",
        Statement::Last(_) => "last",
        Statement::Log(_) => "log",
        Statement::Notrack => "notrack",
        Statement::Raw(raw) => &raw.name,
        _ => return Err(format!("`{statement}` cannot belong to an element")),
    };
    put_expression(out, kind, name, |out| put_data(out, statement))
}

pub(super) fn put_data(out: &mut Writer, statement: &Statement) -> Encoded {
    match statement {
        Statement::Counter(Live(seen)) if *seen != Counter::default() => {
            out.u64(counter::BYTES, seen.bytes)
                .u64(counter::PACKETS, seen.packets);
        }
        Statement::Limit(rate) => {
            if rate.rate == 0 || rate.per.is_zero() || rate.per.subsec_nanos() != 0 {
                return Err("a limit needs a rate above 0, and a period of whole seconds".into());
            }
            out.u64(limit::RATE, rate.rate)
                .u64(limit::UNIT, rate.per.as_secs())
                .u32(limit::BURST, rate.burst);
            out.u32(limit::TYPE, rate.bytes.into())
                .u32(limit::FLAGS, rate.over.into());
        }
        Statement::Quota(budget) => {
            out.u64(quota::BYTES, budget.bytes)
                .u32(quota::FLAGS, budget.over.into())
                .u64(quota::CONSUMED, budget.used.0);
        }
        Statement::ConnLimit { count, over } => {
            _ = out
                .u32(connlimit::COUNT, *count)
                .u32(connlimit::FLAGS, (*over).into())
        }
        Statement::Last(Live(Some(ago))) => {
            _ = out
                .u32(last::SET, 1)
                .u64(last::MILLISECONDS, ago.as_millis() as u64)
        }
        Statement::Log(settings) => put_log(out, settings)?,
        Statement::Raw(raw) => out.raw(&raw.data),
        _ => {}
    }
    Ok(())
}

fn put_log(out: &mut Writer, settings: &Log) -> Encoded {
    if let Some(prefix) = &settings.prefix {
        if prefix.len() > 127 || prefix.contains('\0') {
            return Err("a log prefix can have at most 127 bytes, and no NUL".into());
        }
        out.str(log::PREFIX, prefix);
    }
    let for_group = settings.snap_len != 0 || settings.queue_threshold != 0;
    match settings.group {
        Some(_) if settings.flags != 0 => {
            return Err("a log to an nflog group takes no flags".into());
        }
        None if for_group => {
            return Err("a log's snap length and queue threshold need an nflog group".into());
        }
        Some(group) => {
            out.put(log::GROUP, &group.to_be_bytes())
                .put(log::THRESHOLD, &settings.queue_threshold.to_be_bytes());
            if settings.snap_len != 0 {
                out.u32(log::SNAP_LEN, settings.snap_len);
            }
        }
        None => {
            _ = out
                .u32(log::LEVEL, settings.level as u32)
                .u32(log::FLAGS, settings.flags)
        }
    }
    Ok(())
}

pub(super) fn lift(name: &[u8], data: Attributes<'_>) -> Option<Statement> {
    let flag = |kind| data.u32(kind).unwrap_or(0) & 1 != 0;
    Some(match name {
        b"counter" => Statement::Counter(Live(Counter {
            packets: data.u64(counter::PACKETS).unwrap_or(0),
            bytes: data.u64(counter::BYTES).unwrap_or(0),
        })),
        b"limit" => Statement::Limit(Limit {
            rate: data.u64(limit::RATE)?,
            per: Duration::from_secs(data.u64(limit::UNIT)?),
            burst: data.u32(limit::BURST).unwrap_or(0),
            bytes: flag(limit::TYPE),
            over: flag(limit::FLAGS),
        }),
        b"quota" => Statement::Quota(Quota {
            bytes: data.u64(quota::BYTES)?,
            over: flag(quota::FLAGS),
            used: Live(data.u64(quota::CONSUMED).unwrap_or(0)),
        }),
        b"connlimit" => Statement::ConnLimit {
            count: data.u32(connlimit::COUNT)?,
            over: flag(connlimit::FLAGS),
        },
        b"last" => Statement::Last(Live(
            data.u64(last::MILLISECONDS)
                .filter(|_| flag(last::SET))
                .map(Duration::from_millis),
        )),
        b"notrack" => Statement::Notrack,
        b"log" => Statement::Log(Box::new(Log {
            prefix: common::name(data, log::PREFIX),
            level: *data
                .u32(log::LEVEL)
                .map_or(Some(&LogLevel::Warn), |level| {
                    LogLevel::ALL.get(level as usize)
                })?,
            group: data.u16(log::GROUP),
            snap_len: data.u32(log::SNAP_LEN).unwrap_or(0),
            queue_threshold: data.u16(log::THRESHOLD).unwrap_or(0),
            flags: data.u32(log::FLAGS).unwrap_or(0),
        })),
        _ => return None,
    })
}

/// An expression's name and attributes.
pub(super) fn open(entry: Attributes<'_>) -> (&[u8], Attributes<'_>) {
    (
        entry.c_str(expression::NAME).unwrap_or_default(),
        entry.nested(expression::DATA).unwrap_or_default(),
    )
}

pub(super) fn raw(name: &[u8], data: &[u8]) -> Statement {
    Statement::Raw(Box::new(RawExpression {
        name: String::from_utf8_lossy(name).into(),
        data: data.to_vec(),
    }))
}

/// Writes the statements of a set or an element: as the attribute `one`, or as the list `many`.
pub(super) fn put_stateful(
    out: &mut Writer,
    one: u16,
    many: u16,
    statements: &[Statement],
) -> Encoded {
    match statements {
        [] => Ok(()),
        [single] => put(out, one, single),
        _ => {
            let list = out.begin(many);
            statements
                .iter()
                .try_for_each(|statement| put(out, ENTRY, statement))?;
            out.end(list);
            Ok(())
        }
    }
}

pub(super) fn stateful(owner: Attributes<'_>, one: u16, many: u16) -> Vec<Statement> {
    let all = owner
        .nested(one)
        .into_iter()
        .chain(owner.list(many))
        .map(open);
    all.map(|(name, data)| lift(name, data).unwrap_or_else(|| raw(name, data.0)))
        .collect()
}
