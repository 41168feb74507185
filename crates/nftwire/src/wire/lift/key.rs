//! The keys that a rule looks up in a set, or adds to one.

use std::sync::Arc;
use std::time::Duration;

use super::registers::Slot;
use super::state::Lifter;
use crate::expr::Expression;
use crate::model::{SetRef, Sets, Shape, Statement, Update, UpdateKind};
use crate::netlink::Attributes;
use crate::value::{DataType, swap_host_order};
use crate::wire::attr::dynset;
use crate::wire::{common, simple};

impl Lifter<'_> {
    /// The parts of a key as one expression, if they have the byte order of `types`, to which
    /// lowering would turn them. The keys of ranges are big-endian.
    pub(super) fn concat(
        &self,
        parts: Vec<Slot>,
        types: Option<&[DataType]>,
        ranged: bool,
    ) -> Option<Expression> {
        let types = types.filter(|types| types.len() == parts.len());
        let typed = parts.into_iter().enumerate().map(|(index, slot)| {
            let declared = types.map(|types| types[index]);
            let wanted = declared.or_else(|| slot.expression.data_type(self.surroundings.table))?;
            slot.into_typed(wanted.in_order(wanted.host && !ranged))
        });
        typed.collect::<Option<_>>().map(Expression::concat)
    }

    pub(super) fn key(
        &mut self,
        a: Attributes<'_>,
        register: u16,
        name: u16,
    ) -> Option<(Expression, SetRef)> {
        let (name, table) = (common::name(a, name)?, self.surroundings.table);
        let anonymous = self.surroundings.anonymous.get(&name);
        let definition = anonymous
            .map(|set| &*set.definition)
            .or_else(|| table.definition(&name));
        let parts = self
            .registers
            .run(a.u32(register)?, definition.map(|set| set.key.len()))?;
        let (types, ranged) = (
            definition.map(|set| set.key_types()),
            definition.is_some_and(|set| set.has_intervals()),
        );
        let Some(set) = anonymous else {
            return Some((self.concat(parts, types, ranged)?, SetRef::Named(name)));
        };
        if set.is_dynamic() {
            return Some((
                self.concat(parts, types, ranged)?,
                SetRef::Anonymous(Arc::new(set.clone())),
            ));
        }
        // An anonymous set may not declare its key types, so take them from what the rule looks up
        // in it.
        let packed = parts
            .first()
            .filter(|slot| parts.len() == 1 && slot.held.is_packed())
            .cloned();
        let key = match &packed {
            Some(slot) => slot.expression.clone(),
            None => {
                let own = |(index, slot): (usize, &Slot)| {
                    slot.expression
                        .data_type(table)
                        .or_else(|| types?.get(index).copied())
                };
                let types: Vec<_> = parts.iter().enumerate().map(own).collect::<Option<_>>()?;
                self.concat(parts, Some(&types), ranged)?
            }
        };
        let mut shape = Shape::of(&key);
        for (index, (found, part)) in shape.types.iter_mut().zip(key.parts()).enumerate() {
            *found = part
                .data_type(table)
                .or_else(|| set.key_types().get(index).copied())?;
        }
        let mut set = set.with_keys(|read| {
            let mut value = read.clone();
            if !ranged {
                swap_host_order(value.bytes_mut(), set.key_types());
                swap_host_order(value.bytes_mut(), &shape.types);
            }
            // A range without an end element also covers bits that the field does not have.
            if let [only] = shape.types[..]
                && ranged
                && read.is_all(0xff)
            {
                return Some(only.highest());
            }
            packed
                .as_ref()
                .map_or(Some(value.clone()), |slot| slot.constant(&value))
                .filter(|key| key.len() == shape.len())
        })?;
        set.definition_mut().key = shape;
        Some((key, SetRef::Anonymous(Arc::new(set))))
    }

    pub(super) fn update(&mut self, a: Attributes<'_>) -> Option<Update> {
        let kind = *[UpdateKind::Add, UpdateKind::Update, UpdateKind::Delete]
            .get(a.u32(dynset::OP)? as usize)?;
        let (key, set) = self
            .key(a, dynset::KEY, dynset::SET)
            .filter(|_| a.u32(dynset::FLAGS).unwrap_or(0) & 1 == 0)?;
        let value = match a.u32(dynset::DATA) {
            Some(register) => {
                let map = set.definition(self.surroundings.table)?;
                let parts = self.registers.run(register, Some(map.value_len()))?;
                Some(self.concat(parts, Some(map.value_types()), false)?)
            }
            None => None,
        };
        let timeout = a
            .u64(dynset::TIMEOUT)
            .filter(|&millis| millis != 0)
            .map(Duration::from_millis);
        let statements = simple::stateful(a, dynset::EXPRESSION, dynset::EXPRESSIONS);
        let understood = !statements
            .iter()
            .any(|statement| matches!(statement, Statement::Raw(_)));
        understood.then_some(Update {
            kind,
            set,
            key,
            value,
            timeout,
            statements,
        })
    }
}
