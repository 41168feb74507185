//! Tables, chains, rules and objects from the kernel's messages. What cannot be read is `None`.

use super::attr::{
    chain as c, device, flowtable, flowtable_hook, hook, object as o, rule as r, table as t,
};
use super::common::{BOUND_CHAIN, hooks};
use super::lift::{self, Surroundings};
use super::simple;
use super::userdata::Entries;
use crate::model::{
    AnySet, Body, Chain, ChainType, Family, Flowtable, Name, NameMap, Object, ObjectKind, Policy,
    Rule, RuleHandle, Settings, Statement, Table, Verdict,
};
use crate::netlink::Attributes;

pub(crate) use super::common::name;

fn comment(attributes: Attributes<'_>, kind: u16) -> Option<Name> {
    Entries(attributes.get(kind)?).text(0).map(Into::into)
}

/// An empty table, and how many chains, sets and objects the kernel has in it.
pub(crate) fn table(family: Family, table: Attributes<'_>) -> Option<(Table, usize)> {
    let empty = Table::new(family, name(table, t::NAME)?);
    let (flags, comment) = (
        table.u32(t::FLAGS).unwrap_or(0),
        comment(table, t::USERDATA),
    );
    Some((
        Table {
            flags,
            comment,
            ..empty
        },
        table.u32(t::USE).unwrap_or(0) as usize,
    ))
}

fn devices<'a>(list: impl Iterator<Item = (u16, &'a [u8])>) -> impl Iterator<Item = String> {
    list.map(|(kind, bytes)| {
        let star = if kind == device::PREFIX { "*" } else { "" };
        format!(
            "{}{star}",
            String::from_utf8_lossy(bytes).trim_end_matches('\0')
        )
    })
}

/// A chain without its rules, and whether it is anonymous.
pub(crate) fn chain(family: Family, attributes: Attributes<'_>) -> Option<(Chain, bool)> {
    let (name, comment) = (name(attributes, c::NAME)?, comment(attributes, c::USERDATA));
    let mut chain = Chain {
        name,
        comment,
        base: None,
        rules: Vec::new(),
    };
    if let Some(place) = attributes.nested(c::HOOK) {
        let kinds = [ChainType::Filter, ChainType::Nat, ChainType::Route];
        let kind = kinds
            .into_iter()
            .find(|kind| attributes.str(c::TYPE) == Some(kind.name()))?;
        let hook = *hooks(family).get(place.u32(hook::NUMBER)? as usize)?;
        let policy = if attributes.u32(c::POLICY) == Some(0) {
            Policy::Drop
        } else {
            Policy::Accept
        };
        chain = chain
            .attach(kind, hook, (place.u32(hook::PRIORITY)? as i32).into())
            .policy(policy);
        let single = place.get(hook::DEVICE).map(|name| (device::NAME, name));
        chain = devices(
            place
                .nested(hook::DEVICES)
                .unwrap_or_default()
                .chain(single),
        )
        .fold(chain, Chain::device);
    }
    Some((
        chain,
        attributes.u32(c::FLAGS).unwrap_or(0) & BOUND_CHAIN != 0,
    ))
}

pub(crate) fn set(attributes: Attributes<'_>) -> Option<AnySet> {
    super::set::decode(attributes)
}

/// Never fails: a rule that is not understood is kept raw.
pub(crate) fn rule(attributes: Attributes<'_>, surroundings: Surroundings<'_>) -> Rule {
    let mut rule = lift::rule(
        attributes.nested(r::EXPRESSIONS).unwrap_or_default(),
        surroundings,
    );
    rule.origin = Some(surroundings.table.clone());
    rule.comment = comment(attributes, r::USERDATA);
    rule.handle = handle(attributes);
    rule
}

pub(crate) fn handle(rule: Attributes<'_>) -> Option<RuleHandle> {
    rule.u64(r::HANDLE).and_then(RuleHandle::new)
}

/// A rule's handle, and those of its statements that use no registers, such as counters.
pub(crate) fn state_of_rule(attributes: Attributes<'_>) -> Rule {
    let expressions = attributes.list(r::EXPRESSIONS).map(simple::open);
    let mut rule = expressions
        .filter_map(|(name, data)| simple::lift(name, data))
        .fold(Rule::new(), Rule::then);
    rule.handle = handle(attributes);
    rule
}

pub(crate) fn flowtable(attributes: Attributes<'_>) -> Option<Object> {
    let place = attributes.nested(flowtable::HOOK)?;
    let mut settings = Flowtable::new(devices(
        place.nested(flowtable_hook::DEVICES).unwrap_or_default(),
    ))
    .priority(place.u32(flowtable_hook::PRIORITY)? as i32);
    settings.flags = attributes.u32(flowtable::FLAGS).unwrap_or(0);
    Some(Object::flowtable(
        name(attributes, flowtable::NAME)?,
        settings,
    ))
}

pub(crate) fn object(attributes: Attributes<'_>) -> Option<Object> {
    let (kind, data) = (
        ObjectKind(attributes.u32(o::TYPE)?),
        attributes.nested(o::DATA).unwrap_or_default(),
    );
    let body = match simple::lift(kind.to_string().as_bytes(), data) {
        Some(Statement::Counter(counter)) => Body::Counter(counter),
        Some(Statement::Quota(quota)) => Body::Quota(quota),
        Some(Statement::Limit(limit)) => Body::Limit(limit),
        _ => Body::Attributes(Settings(data.0.into())),
    };
    Some(Object {
        name: name(attributes, o::NAME)?,
        kind,
        body,
        comment: comment(attributes, o::USERDATA),
    })
}

/// Moves anonymous chains into the rules that lead to them.
pub(crate) fn inline_chains(rules: &mut [Rule], anonymous: &mut NameMap<Chain>, depth: usize) {
    for rule in rules {
        if let Some(Statement::Verdict(verdict)) = rule.statements.last()
            && depth < 16
            && let Some(Chain { mut rules, .. }) =
                verdict.chain().and_then(|name| anonymous.swap_remove(name))
        {
            inline_chains(&mut rules, anonymous, depth + 1);
            let goto = matches!(verdict, Verdict::Goto(_));
            let statements = std::sync::Arc::make_mut(&mut rule.statements);
            statements.pop();
            statements.push(Statement::Chain { goto, rules });
        }
    }
}
