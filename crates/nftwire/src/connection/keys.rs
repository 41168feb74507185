//! Reading elements by keys whose types are not known at compile time.

use super::{Connection, Run, find};
use crate::error::{Error, Result};
use crate::model::Table;
use crate::value::{Value, packed_len};

impl Connection {
    /// Adds to one of `table`'s sets those of the kernel's elements that have these keys. A key is
    /// the bytes of an [`Element::key`](crate::Element::key).
    ///
    /// # Errors
    ///
    /// Those of [`load_runs`](Self::load_runs). A key of the wrong length is
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid).
    pub fn load_keys(
        &mut self,
        table: &mut Table,
        set: impl AsRef<str>,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<()> {
        let (id, set) = find(table, set.as_ref())?;
        let keys = Vec::from_iter(keys.into_iter().map(|key| Value::new(key.as_ref())));
        let len = packed_len(set.key_types());
        if set.has_intervals() || keys.iter().any(|key| key.len() != len) {
            let name = set.name();
            return Err(Error::invalid(format!(
                "cannot read {id} {name} by key: it has intervals, or keys of another length"
            )));
        }
        let run = |key| Box::new(std::iter::once(key)) as Run<'_>;
        self.0.runs(id, set, &mut keys.into_iter().map(run))
    }
}
