//! What every step of lifting works with. A step that returns `None` leaves the whole rule opaque.

use std::sync::Arc;

use super::registers::Registers;
use crate::expr::Expression;
use crate::model::{AnySet, Context, NameMap, Needs, Origin, Statement};
use crate::netlink::Attributes;
use crate::value::DataType;
use crate::wire::attr::data;
use crate::wire::register::Held;

pub(super) fn bytes(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    attributes.nested(kind)?.get(data::VALUE)
}

/// What a rule's meaning depends on besides its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    pub table: &'a Arc<Origin>,
    /// The anonymous sets, by the names that the kernel gave them.
    pub anonymous: &'a NameMap<AnySet>,
}

/// One rule on its way from the kernel.
pub(super) struct Lifter<'a> {
    pub surroundings: Surroundings<'a>,
    pub context: Context,
    pub registers: Registers,
    /// How many loads of options have no name until a mask cuts a field out of them.
    pub nameless: u32,
    pub statements: Vec<Statement>,
}

impl<'a> Lifter<'a> {
    pub(super) fn new(surroundings: Surroundings<'a>) -> Self {
        let context = Context::new(surroundings.table.family);
        Self {
            surroundings,
            context,
            registers: Registers::default(),
            nameless: 0,
            statements: Vec::new(),
        }
    }

    /// Whether all that was loaded has been used.
    pub(super) fn is_idle(&self) -> bool {
        self.nameless == 0 && self.registers.all_read()
    }

    /// Fails if a value that was loaded before is still to be used: the order would change.
    /// After tests that contradict each other, there is no telling which protocol a statement means.
    pub(super) fn push(&mut self, statement: Statement) -> Option<()> {
        if self.context.impossible
            && (matches!(statement, Statement::Reject(_))
                || Needs::of(&statement).network.is_some())
        {
            return None;
        }
        self.registers
            .all_read()
            .then(|| self.context.push(&mut self.statements, statement))
    }

    /// The value in a register that may not be given.
    pub(super) fn optional(
        &mut self,
        register: Option<u32>,
        wanted: DataType,
    ) -> Option<Option<Expression>> {
        register.map_or(Some(None), |register| {
            self.registers.get(register)?.into_typed(wanted).map(Some)
        })
    }

    pub(super) fn put(&mut self, register: u32, expression: Expression) -> Option<()> {
        let held = Held::new(expression.data_type(self.surroundings.table)?);
        let len = expression
            .map(self.surroundings.table)
            .map_or(held.len, |map| map.value_len());
        self.registers.put(register, expression, held, len)
    }
}
