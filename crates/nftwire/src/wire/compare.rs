//! Compares rules by what the kernel would make of them.

use super::batch::Batch;
use super::{lift, lower};
use crate::expr::Expression;
use crate::model::{Rule, Statement, Table};
use crate::netlink::{Attributes, Writer};

/// Whether `built` would come back from the kernel as `read`, though the two differ. That happens
/// only with raw payload, which may come back as a named field, and with raw expressions.
pub(crate) fn reads_back_as(built: &Rule, read: &Rule, table: &Table) -> bool {
    let mut raw = built.is_opaque();
    for statement in built.statements() {
        statement.walk(&mut |expression| raw |= matches!(expression, Expression::Payload { .. }));
    }
    let through_the_wire = |rule: &Rule| -> Option<Vec<Statement>> {
        let mut out = Writer::default();
        lower::rule(&mut Batch::default(), &mut out, &table.id, table, rule).ok()?;
        lift::piecemeal(Attributes(out.bytes()), table)
    };
    raw && built.comment == read.comment
        && through_the_wire(built).is_some_and(|built| Some(built) == through_the_wire(read))
}
