//! Compares rules by what the kernel would make of them.

use std::sync::Arc;

use super::common::Encoded;
use super::lift::{self, Surroundings};
use super::lower::{self, Anonymous, Target};
use crate::expr::{Base, Expression, Header};
use crate::model::{AnySet, NameMap, Origin, Reject, Rule, Sets, Statement, TableId};
use crate::netlink::{Attributes, Writer};

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.comment == other.comment
            && (Arc::ptr_eq(&self.statements, &other.statements)
                || self.statements == other.statements
                || reads_back_as(self, other)
                || reads_back_as(other, self))
    }
}

impl Eq for Rule {}

/// Whether `built` would come back as `read` from the table that `read` is from.
fn reads_back_as(built: &Rule, read: &Rule) -> bool {
    let Some(origin) = read
        .origin
        .as_ref()
        .filter(|_| built.statements().iter().any(may_change))
    else {
        return false;
    };
    through_the_wire(built, origin)
        .is_some_and(|built| Some(built) == through_the_wire(read, origin))
}

/// Whether it can come back in other words. Raw parts may turn out to have a name, and the table's
/// family decides which tests for ICMP and Ethernet, and which rejections, are the same.
fn may_change(statement: &Statement) -> bool {
    let mut found = matches!(
        statement,
        Statement::Raw(_) | Statement::Reject(Reject::Icmp(_) | Reject::Icmpv6(_))
    );
    statement.walk(&mut |expression| {
        found |= match expression {
            Expression::Payload { .. } | Expression::Instruction(_) | Expression::Shift(..) => true,
            Expression::Field(field) => field.header().is_some_and(|header| {
                matches!(header, Header::Icmp | Header::Icmpv6 | Header::Igmp)
                    || header.base() == Base::Link
            }),
            _ => false,
        }
    });
    found
}

/// The statements after lowering and lifting, and the rules of their anonymous chains.
pub(crate) fn through_the_wire(
    rule: &Rule,
    origin: &Arc<Origin>,
) -> Option<(Vec<Statement>, Vec<Vec<Rule>>)> {
    let (mut kept, mut out) = (Kept::default(), Writer::default());
    lower::rule(
        &mut kept,
        &mut out,
        &TableId::new(origin.family, ""),
        origin,
        rule,
    )
    .ok()?;
    let surroundings = Surroundings {
        table: origin,
        anonymous: &kept.sets,
    };
    Some((
        lift::piecemeal(Attributes(out.bytes()), surroundings)?,
        kept.chains,
    ))
}

/// Keeps a rule's anonymous sets and chains in place of the kernel.
#[derive(Default)]
struct Kept {
    sets: NameMap<AnySet>,
    chains: Vec<Vec<Rule>>,
}

impl Anonymous for Kept {
    fn anonymous_set(&mut self, _: &TableId, set: &AnySet) -> Encoded<Target<'static>> {
        // No named set has a `%` in its name.
        let name = format!("%{}", self.sets.len());
        self.sets.insert(name.as_str().into(), set.clone());
        Ok(Target(name.into(), None))
    }

    fn anonymous_chain(&mut self, _: &TableId, rules: &[Rule], _: &dyn Sets) -> Encoded<u32> {
        self.chains.push(rules.to_vec());
        Ok(self.chains.len() as u32)
    }
}
