//! What a rule or a set remembers of the place that it was read from.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Definition, Family, NameMap, Sets, Table};
use crate::value::{DataType, number};

/// The names of interfaces and the paths of cgroups, by type and number. The kernel knows them by
/// number, but a number stands for something else after a reboot, so text must use the name.
#[derive(Clone, Debug, Default)]
pub(crate) struct LocalNames(pub Option<Arc<HashMap<(DataType, u64), String>>>);

impl LocalNames {
    pub fn get(&self, data_type: Option<DataType>, value: &[u8]) -> Option<&str> {
        let name = self.0.as_ref()?.get(&(data_type?, number(value) as u64))?;
        Some(name)
    }
}

/// What the meaning of a table's rules depends on besides their bytes.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub family: Family,
    sets: NameMap<Arc<Definition>>,
    pub names: LocalNames,
}

impl Origin {
    pub fn of(table: &Table) -> Arc<Self> {
        let sets = table
            .sets()
            .map(|set| (set.name.clone(), set.definition.clone()));
        Arc::new(Self {
            family: table.family(),
            sets: sets.collect(),
            names: LocalNames::default(),
        })
    }
}

impl Sets for Arc<Origin> {
    fn definition(&self, name: &str) -> Option<&Definition> {
        self.sets.get(name).map(Arc::as_ref)
    }
}
