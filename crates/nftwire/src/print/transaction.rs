//! Transactions, as `nft` commands.

use std::fmt::{self, Display, Formatter};

use super::rule::{ALONE, Printer};
use super::table::{IN_ONE_LINE, elements, key, sorted};
use super::{from_fn, name, object, separated};
use crate::transaction::{Action, NewRule, Operation, Position, Transaction};

impl Display for Transaction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.operations()
            .iter()
            .try_for_each(|operation| writeln!(f, "{operation}"))
    }
}

/// An operation without its elements and settings, for an error message.
pub(crate) fn brief(Operation { table, action, .. }: &Operation) -> impl Display {
    from_fn(move |f| {
        let (words, object) = match action {
            Action::AddTable { .. } | Action::SetTableFlags(_) => {
                return write!(f, "add table {table}");
            }
            Action::DeleteTable => return write!(f, "delete table {table}"),
            Action::AddChain(chain) => ("add chain", chain.name()),
            Action::SetPolicy(chain, _) => ("add chain", &**chain),
            Action::FlushChain(chain, _) => ("flush chain", &**chain),
            Action::DeleteChain(chain) => ("delete chain", &**chain),
            Action::DeleteRule(chain, handle) => {
                return write!(
                    f,
                    "delete rule {table} {} handle {}",
                    name(chain),
                    handle.get()
                );
            }
            Action::AddRule(NewRule {
                chain,
                position,
                rule,
                sets,
            }) => {
                let (verb, place) = match position {
                    Position::First => ("insert", None),
                    Position::Last => ("add", None),
                    Position::Before(handle) => ("insert", Some(handle)),
                    Position::After(handle) => ("add", Some(handle)),
                    Position::Replace(handle) => ("replace", Some(handle)),
                };
                let place = super::optional(" handle ", place.map(|handle| handle.get()), "");
                let rule = Printer {
                    family: Some(table.family),
                    sets,
                    ..ALONE
                }
                .rule(rule);
                return write!(f, "{verb} rule {table} {}{place} {rule}", name(chain));
            }
            Action::AddSet(set) => {
                return write!(f, "add {} {table} {}", set.word(), name(set.name()));
            }
            Action::FlushSet(set) => ("flush set", &**set),
            Action::DeleteSet(set) => ("delete set", &**set),
            Action::AddElements(list) => ("add element", list.set.name()),
            Action::DeleteElements(list) => ("delete element", list.set.name()),
            Action::AddObject(object) => {
                return write!(f, "add {} {table} {}", object.kind, name(&object.name));
            }
            Action::DeleteObject(kind, object) => {
                return write!(f, "delete {kind} {table} {}", name(object));
            }
        };
        write!(f, "{words} {table} {}", name(object))
    })
}

impl Display for Operation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if matches!(&self.action, Action::AddRule(new) if new.rule.is_opaque()) {
            f.write_str("# ")?;
        }
        brief(self).fmt(f)?;
        let mut block = |settings: &dyn Fn(&mut Formatter<'_>) -> fmt::Result| {
            write!(f, " {{{} }}", from_fn(settings))
        };
        match &self.action {
            Action::AddTable { flags, comment } if *flags != 0 || comment.is_some() => {
                block(&|f| IN_ONE_LINE.table(f, *flags, comment.as_deref()))
            }
            Action::SetTableFlags(flags @ 1..) => block(&|f| IN_ONE_LINE.table(f, *flags, None)),
            Action::AddChain(chain) if chain.base.is_some() || chain.comment.is_some() => {
                block(&|f| IN_ONE_LINE.chain(f, chain))
            }
            Action::SetPolicy(_, policy) => block(&|f| write!(f, " policy {policy};")),
            Action::AddSet(set) => block(&|f| IN_ONE_LINE.set(f, set)),
            Action::AddElements(list) => {
                write!(
                    f,
                    " {}",
                    elements(&list.set, list.iter(), ", ", Printer::of(&list.set, false))
                )
            }
            Action::DeleteElements(list) => block(&|f| {
                f.write_str(" ")?;
                separated(
                    f,
                    sorted(list.iter())
                        .into_iter()
                        .map(|each| key(&list.set, each)),
                    ", ",
                )
            }),
            Action::AddObject(added) => write!(f, " {}", object::body(added)),
            _ => Ok(()),
        }
    }
}
