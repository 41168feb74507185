//! The slots of one pool, and the few that change when endpoints come and go one by one.

use std::sync::OnceLock;

use foldhash::HashMap;

use crate::model::AddrPort;
use crate::plan::Pool;

#[derive(Clone, Debug, Default)]
pub(super) struct Slots {
    pub list: Vec<AddrPort>,
    /// Made for the first move.
    positions: OnceLock<Box<HashMap<AddrPort, usize>>>,
}

/// The slots that change, with what they hold before and after.
#[derive(Clone, Debug, Default)]
pub(super) struct Moves {
    pub sides: [Vec<(usize, AddrPort)>; 2],
    len: usize,
}

impl Slots {
    pub fn new(list: Vec<AddrPort>) -> Self {
        let positions = OnceLock::new();
        Self { list, positions }
    }

    /// Newcomers fill the holes, and then the last endpoints do.
    pub fn moves(&self, old: &Pool, new: &Pool) -> Moves {
        let index = || Box::new(self.list.iter().copied().zip(0..).collect());
        let positions = self.positions.get_or_init(index);
        let (was, len) = (self.list.len(), new.endpoints.len());
        let left = old.endpoints.without(&new.endpoints);
        let mut before = Vec::from_iter(left.filter_map(|it| Some((*positions.get(&it)?, it))));
        before.retain(|it| it.0 < len);
        let tail = self.list.get(len..).unwrap_or_default().iter().copied();
        let staying = tail.clone().filter(|it| new.endpoints.contains(it));
        let holes = before.iter().map(|it| it.0).chain(was..len);
        let after = holes
            .zip(new.endpoints.without(&old.endpoints).chain(staying))
            .collect();
        before.extend((len..).zip(tail));
        let sides = [before, after];
        Moves { sides, len }
    }

    pub fn apply(
        &mut self,
        Moves {
            sides: [before, after],
            len,
        }: Moves,
    ) {
        if let Some(positions) = self.positions.get_mut() {
            before.iter().for_each(|it| _ = positions.remove(&it.1));
            positions.extend(after.iter().map(|it| (it.1, it.0)));
        }
        self.list.truncate(len);
        for (slot, endpoint) in after {
            match self.list.get_mut(slot) {
                Some(held) => *held = endpoint,
                None => self.list.push(endpoint),
            }
        }
    }
}
