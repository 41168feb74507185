//! Reading tables by dumps.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Census;
use super::kernel::Kernel;
use crate::model::{
    AnySet, Chain, Elements, NameMap, Object, ObjectId, Origin, Rule, SetFlags, Statement, Table,
    TableId,
};
use crate::netlink::{Attributes, Writer, flag::DUMP};
use crate::wire::attr::{chain, elements, message, object, rule, set, table};
use crate::wire::{Surroundings, decode, element::Collector};

/// The kernel resumes a dump by counting from its start. With more chains than this, a dump for
/// each chain is quicker than one for the table.
const FEW_CHAINS: usize = 64;

/// A table as it is read, with its anonymous sets and chains still apart.
struct Parts {
    table: Table,
    sets: NameMap<AnySet>,
    chains: NameMap<Chain>,
}

/// The kernel gives a plain set the size 65,535 once a rule updates it. Declared with that size it
/// would be of a kind that no rule can update, so it is read as it was declared.
fn forget_lent_sizes(table: &mut Table) {
    let Table { sets, chains, .. } = table;
    let lent =
        |set: &AnySet| set.size == Some(0xffff) && !set.has(SetFlags::DYNAMIC | SetFlags::TIMEOUT);
    if !sets.values().any(lent) {
        return;
    }
    for rule in chains.values().flat_map(Chain::rules) {
        rule.walk(&mut |statement| {
            if let Statement::Update(update) = statement
                && let Some(set) = update.set.name().and_then(|name| sets.get_mut(name))
                && lent(set)
            {
                set.set_size(None);
            }
        });
    }
}

impl Kernel {
    fn dump(
        &mut self,
        kind: u16,
        id: &TableId,
        name: Option<(u16, &str)>,
        mut each: impl FnMut(Attributes<'_>),
    ) -> io::Result<()> {
        let filter = |out: &mut Writer| {
            out.str(table::NAME, &id.name);
            name.into_iter()
                .for_each(|(kind, name)| _ = out.str(kind, name));
        };
        // Some dumps ignore the table's name in the request, so check it in each reply. It is
        // attribute 1 in all of them.
        const _: () =
            assert!(chain::TABLE == 1 && rule::TABLE == 1 && set::TABLE == 1 && object::TABLE == 1);
        self.query(kind, DUMP, Some(id.family), filter, |_, reply| {
            if reply.c_str(elements::TABLE) == Some(id.name.as_bytes()) {
                each(reply);
            }
        })
    }

    pub(super) fn read_tables(&mut self) -> io::Result<Vec<TableId>> {
        let mut tables = Vec::new();
        self.query(
            message::GET_TABLE,
            DUMP,
            None,
            |_| {},
            |family, reply| {
                tables.extend(
                    family
                        .zip(decode::name(reply, table::NAME))
                        .map(|(family, name)| TableId { family, name }),
                );
            },
        )?;
        Ok(tables)
    }

    /// Fails with `ERESTART` if the table changed during the read, so that the caller tries again.
    /// Given `only` some chains, it reads no others, and no objects.
    pub(super) fn read_outline(
        &mut self,
        id: &TableId,
        only: Option<&NameMap<Chain>>,
    ) -> io::Result<Option<Table>> {
        let missing = |error: &io::Error| error.raw_os_error() == Some(libc::ENOENT);
        if id.name.len() > 255 || id.name.contains('\0') {
            return Ok(None);
        }
        let Some((table, members)) = self.get(
            message::GET_TABLE,
            id,
            |_| {},
            |reply| decode::table(id.family, reply),
        )?
        else {
            return Ok(None);
        };
        let mut parts = Parts {
            table,
            sets: NameMap::default(),
            chains: NameMap::default(),
        };
        let read = self.read_all_sets(&mut parts).and_then(|()| match only {
            Some(chains) => self.read_chains(&mut parts.table, chains),
            None => self.read_members(&mut parts, members),
        });
        match read.and_then(|()| self.read_rules(&mut parts, only.is_none())) {
            Err(error) if missing(&error) => Err(io::Error::from_raw_os_error(libc::ERESTART)),
            result => result.map(|()| Some(parts.table)),
        }
    }

    pub(super) fn read_sets(&mut self, id: &TableId) -> io::Result<Option<Table>> {
        if !self.read_tables()?.contains(id) {
            return Ok(None);
        }
        self.read_named_sets(id).map(Some)
    }

    pub(super) fn read_census(&mut self, id: &TableId) -> io::Result<Option<Census>> {
        let head = |reply: Attributes<'_>| Some((reply.u32(table::USE)?, reply.u64(table::HANDLE)));
        let Some((members, handle)) = self.get(message::GET_TABLE, id, |_| {}, head)? else {
            return Ok(None);
        };
        let mut census = match self.read_named_sets(id) {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(None),
            sets => Census::of_outline(&sets?),
        };
        (census.members, census.handle) = (members as usize, handle);
        Ok(Some(census))
    }

    fn read_named_sets(&mut self, id: &TableId) -> io::Result<Table> {
        let mut table = Table::new(id.family, &id.name);
        self.dump(message::GET_SET, id, None, |reply| {
            let named = decode::set(reply).filter(|set| !set.has(SetFlags::ANONYMOUS));
            named.into_iter().for_each(|set| table.add_any_set(set));
        })?;
        Ok(table)
    }

    fn read_all_sets(&mut self, Parts { table, sets, .. }: &mut Parts) -> io::Result<()> {
        self.dump(message::GET_SET, &table.id.clone(), None, |reply| {
            if let Some(set) = decode::set(reply) {
                if set.has(SetFlags::ANONYMOUS) {
                    &mut *sets
                } else {
                    &mut table.sets
                }
                .insert(set.name.clone(), set);
            }
        })
    }

    fn read_chains(&mut self, table: &mut Table, wanted: &NameMap<Chain>) -> io::Result<()> {
        let id = table.id.clone();
        for name in wanted.keys() {
            let what = |out: &mut Writer| _ = out.str(chain::NAME, name);
            let read = |reply: Attributes<'_>| Some(decode::chain(id.family, reply));
            if let Some((chain, _)) = self.get(message::GET_CHAIN, &id, what, read)?.flatten() {
                table.add_chain(chain);
            }
        }
        Ok(())
    }

    /// Dumps of chains and objects count through all tables, so a commit to another table can make
    /// them skip entries. The table's own count of its members shows that, and a second dump finds
    /// what the first missed. The count includes what cannot be decoded, so a quiet dump is trusted anyway.
    fn read_members(
        &mut self,
        Parts {
            table,
            sets,
            chains,
        }: &mut Parts,
        members: usize,
    ) -> io::Result<()> {
        let id = table.id.clone();
        for _ in 0..super::ATTEMPTS {
            self.socket.take_disturbed();
            self.dump(message::GET_CHAIN, &id, None, |reply| {
                if let Some((chain, anonymous)) = decode::chain(id.family, reply) {
                    if anonymous {
                        &mut *chains
                    } else {
                        &mut table.chains
                    }
                    .insert(chain.name.clone(), chain);
                }
            })?;
            self.dump(message::GET_OBJECT, &id, None, |reply| {
                decode::object(reply)
                    .into_iter()
                    .for_each(|found| table.add_object(found))
            })?;
            let others = sets.len() + chains.len() + table.sets.len() + table.chains.len();
            if others + table.objects.len() < members {
                self.dump(message::GET_FLOWTABLE, &id, None, |reply| {
                    decode::flowtable(reply)
                        .into_iter()
                        .for_each(|found| table.add_object(found))
                })?;
            }
            if others + table.objects.len() >= members || !self.socket.take_disturbed() {
                return Ok(());
            }
        }
        Err(io::Error::from_raw_os_error(libc::ERESTART))
    }

    fn read_rules(
        &mut self,
        Parts {
            table,
            sets,
            chains: anonymous,
        }: &mut Parts,
        has_all_chains: bool,
    ) -> io::Result<()> {
        let id = table.id.clone();
        for set in sets.values_mut().filter(|set| !set.is_dynamic()) {
            set.elements = Arc::new(self.read_elements(&id, set)?);
        }
        let mut chains = std::mem::take(&mut table.chains);
        let surroundings = Surroundings {
            table: &Origin::of(table),
            anonymous: sets,
        };
        if has_all_chains && chains.len() + anonymous.len() <= FEW_CHAINS {
            self.dump(message::GET_RULE, &id, None, |reply| {
                let name = String::from_utf8_lossy(reply.c_str(rule::CHAIN).unwrap_or_default());
                if let Some(chain) = chains.get_mut(&*name).or_else(|| anonymous.get_mut(&*name)) {
                    chain.rules.push(decode::rule(reply, surroundings));
                }
            })?;
        } else {
            for Chain { name, rules, .. } in chains.values_mut().chain(anonymous.values_mut()) {
                self.dump(message::GET_RULE, &id, Some((rule::CHAIN, name)), |reply| {
                    rules.push(decode::rule(reply, surroundings))
                })?;
            }
        }
        if !anonymous.is_empty() {
            chains
                .values_mut()
                .for_each(|chain| decode::inline_chains(&mut chain.rules, anonymous, 0));
        }
        table.chains = chains;
        forget_lent_sizes(table);
        Ok(())
    }

    /// Asks for one thing of a table by its name. `None` if that or the table is missing.
    fn get<T>(
        &mut self,
        kind: u16,
        id: &TableId,
        what: impl FnOnce(&mut Writer),
        read: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut found = None;
        let request = |out: &mut Writer| what(out.str(table::NAME, &id.name));
        match self.query(kind, 0, Some(id.family), request, |_, reply| {
            found = read(reply)
        }) {
            // The kernel answers ERANGE to a name that is too long.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ERANGE)) => {
                Ok(None)
            }
            asked => asked.and_then(|()| Ok(Some(found.ok_or(io::ErrorKind::InvalidData)?))),
        }
    }

    pub(super) fn take_object(
        &mut self,
        id: &TableId,
        wanted: &ObjectId,
    ) -> io::Result<Option<Object>> {
        let what = |out: &mut Writer| {
            _ = out
                .str(object::NAME, wanted.name())
                .u32(object::TYPE, wanted.kind().0)
        };
        self.get(message::RESET_OBJECT, id, what, decode::object)
    }

    /// The rules come with nothing but their handles and counters.
    pub(super) fn take_rules(&mut self, id: &TableId, name: &str) -> io::Result<Option<Vec<Rule>>> {
        // A dump of a missing chain is empty, and no error.
        let what = |out: &mut Writer| _ = out.str(chain::NAME, name);
        if self
            .get(message::GET_CHAIN, id, what, |_| Some(()))?
            .is_none()
        {
            return Ok(None);
        }
        let mut rules = Vec::new();
        self.dump(
            message::RESET_RULE,
            id,
            Some((rule::CHAIN, name)),
            |reply| rules.push(decode::state_of_rule(reply)),
        )?;
        Ok(Some(rules))
    }

    /// There is only one attempt, because it has zeroed what it read. An element that the dump
    /// misses keeps its count for the next.
    pub(super) fn take_elements(&mut self, table: &TableId, set: &AnySet) -> io::Result<Elements> {
        let mut collector = Collector::new(set, 0).keeping_first();
        self.dump(
            message::RESET_ELEMENTS,
            table,
            Some((elements::SET, set.name())),
            |reply| collector.add(reply),
        )?;
        Ok(collector.finish())
    }

    /// The kernel resizes a hash table in the background, in no generation of its own. A dump that
    /// overlaps this loses its place: it repeats some elements, and misses others.
    pub(super) fn read_elements(&mut self, table: &TableId, set: &AnySet) -> io::Result<Elements> {
        for attempt in 0..super::ATTEMPTS {
            let mut collector = Collector::new(set, set.kernel_len().unwrap_or(0));
            self.dump(
                message::GET_ELEMENTS,
                table,
                Some((elements::SET, set.name())),
                |reply| collector.add(reply),
            )?;
            // Packets that add elements also cause repeats, and may never stop. So a dynamic set
            // gets only one more attempt.
            if !collector.saw_repeats() || (set.is_dynamic() && attempt > 0) {
                return Ok(collector.finish());
            }
            std::thread::sleep(Duration::from_millis(1 << attempt));
        }
        Err(io::Error::from_raw_os_error(libc::ERESTART))
    }
}
