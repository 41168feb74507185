//! The names of the interfaces and cgroups that a table knows by number.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use super::{Connection, kernel};
use crate::error::{Error, ErrorKind, Result};
use crate::expr::{Expression, Match, Operand};
use crate::interfaces;
use crate::model::{Definition, LocalNames, Origin, Rule, SetRef, Statement, Table};
use crate::netlink::Protocol;
use crate::value::DataType;

/// `nft` looks for a cgroup's path below this.
const CGROUPS: &str = "/sys/fs/cgroup";

/// Which kinds of name something needs.
#[derive(Clone, Copy, Default)]
struct Wanted {
    interfaces: bool,
    cgroups: bool,
}

impl Wanted {
    fn add(&mut self, data_type: DataType) {
        self.interfaces |= data_type == DataType::IFINDEX;
        self.cgroups |= data_type == DataType::CGROUP;
    }

    fn add_set(&mut self, set: &Definition) {
        set.key_types()
            .iter()
            .chain(set.value_types())
            .for_each(|&part| self.add(part));
    }

    fn add_rule(&mut self, rule: &Rule, table: &Table) {
        rule.walk(&mut |statement| {
            match statement {
                Statement::Verdict(_) | Statement::Counter(_) => return,
                // 0 stands for no interface.
                Statement::Match(Match {
                    operand: Operand::Value(value),
                    ..
                }) if value.is_all(0) => {}
                Statement::Match(Match {
                    expression,
                    operand: Operand::Value(_),
                    ..
                }) => match expression {
                    Expression::Field(field) => return self.add(field.data_type()),
                    _ => expression
                        .data_type(table)
                        .into_iter()
                        .for_each(|it| self.add(it)),
                },
                Statement::Fwd(_) | Statement::Dup { .. } => self.interfaces = true,
                Statement::Instruction(it) => it.types().iter().for_each(|&part| self.add(part)),
                _ => {}
            }
            statement.sets(&mut |set| {
                if let SetRef::Anonymous(set) = set {
                    self.add_set(set);
                }
            });
        });
    }
}

impl Connection {
    /// The index of the interface of this name, such as for [`Rule::fwd`] or
    /// [`meta::IIF`](crate::meta::IIF). An interface that is made again gets a new one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if the namespace has no such interface, as an in-memory ruleset never
    /// has, and as for [`open_in`](Self::open_in).
    pub fn interface_index(&self, name: impl AsRef<str>) -> Result<u32> {
        let name = name.as_ref();
        let found = self.interfaces()?.into_iter().find(|it| it.1 == name);
        found.map(|it| it.0).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("there is no interface {name:?}"),
            )
        })
    }

    fn interfaces(&self) -> Result<Vec<(u32, String)>> {
        let Some(namespace) = self.0.namespace() else {
            return Ok(Vec::new());
        };
        interfaces::names(&mut kernel::socket(namespace, Protocol::Route)?)
            .map_err(|error| Error::os("list the interfaces", error))
    }

    /// Has a table print its interfaces and cgroups by the names that they have now, as one that was
    /// read does. Call it on a finished table before you save its text: `nft` does not load a
    /// cgroup's number, and an index stands for another interface after a reboot. A table that needs
    /// no name costs no look-up.
    ///
    /// # Errors
    ///
    /// If the interfaces cannot be listed. What cannot be seen keeps its number.
    pub fn with_names(&self, mut table: Table) -> Result<Table> {
        let mut wanted = Wanted::default();
        table.sets().for_each(|set| wanted.add_set(set));
        table
            .chains()
            .flat_map(|chain| chain.rules())
            .for_each(|rule| wanted.add_rule(rule, &table));
        let mut names = HashMap::new();
        if wanted.interfaces {
            // A process that may no longer enter the namespace can still read its tables.
            let interfaces = match self.interfaces() {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => Vec::new(),
                listed => listed?,
            };
            for (index, name) in interfaces {
                names.insert((DataType::IFINDEX, index.into()), name);
            }
        }
        if wanted.cgroups && self.0.namespace().is_some() {
            add_cgroups(&mut names);
        }
        if names.is_empty() {
            return Ok(table);
        }
        let names = LocalNames(Some(Arc::new(names)));
        for set in table.sets.values_mut() {
            set.definition_mut().names.0 = names.clone();
        }
        let mut origin = Origin::of(&table);
        Arc::make_mut(&mut origin).names = names;
        for rule in table.chains.values_mut().flat_map(|chain| &mut chain.rules) {
            rule.origin = Some(origin.clone());
        }
        Ok(table)
    }
}

/// A cgroup's id is the inode number of its directory. One that cannot be seen keeps its number.
fn add_cgroups(names: &mut HashMap<(DataType, u64), String>) {
    // Beside the hierarchies of cgroup v1, that of v2 is mounted at `unified`.
    let is_v2 = |root: &&str| {
        Path::new(CGROUPS)
            .join(root)
            .join("cgroup.controllers")
            .exists()
    };
    let mut waiting = Vec::from_iter(["", "unified/"].into_iter().find(is_v2).map(String::from));
    if let Some(root) = waiting.first()
        && let Ok(found) = fs::metadata(Path::new(CGROUPS).join(root))
    {
        let path = root.strip_suffix('/').unwrap_or("/");
        names.insert((DataType::CGROUP, found.ino()), path.into());
    }
    while let Some(parent) = waiting.pop() {
        for entry in fs::read_dir(Path::new(CGROUPS).join(&parent))
            .into_iter()
            .flatten()
            .flatten()
        {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let path = format!("{parent}{}", entry.file_name().display());
                waiting.push(format!("{path}/"));
                names.insert((DataType::CGROUP, entry.ino()), path);
            }
        }
    }
}
