//! Reading elements by key.
//!
//! The kernel answers a list of keys with one datagram for each, and stops at the first that is
//! missing. Many lists go into one send, as many as the receive buffer has room for the answers.

use std::io;

use super::kernel::Kernel;
use super::{Run, explain};
use crate::error::{Error, Result};
use crate::model::{AnySet, TableId};
use crate::netlink::Writer;
use crate::value::Value;
use crate::wire::attr::{elements, message, set};
use crate::wire::{self, element::Codec};

/// The most that an answer takes of the receive buffer: a page and its bookkeeping.
const ANSWER_COST: usize = 5 << 10;
const MOST_ANSWERS: usize = 128;
const FIRST_ASK: usize = 8;

struct Open<'a> {
    keys: Run<'a>,
    /// The next key to ask for, taken ahead of time to learn whether the run has ended.
    next: Option<Value>,
    /// How many keys to ask for. It doubles while they are all there.
    ask: usize,
}

impl Kernel {
    pub(super) fn read_runs<'a>(
        &mut self,
        table: &TableId,
        set: &mut AnySet,
        runs: &mut dyn Iterator<Item = Run<'a>>,
    ) -> Result<()> {
        let definition = set.definition.clone();
        let (codec, name) = (Codec::new(&definition), definition.name());
        let failed = |error| explain::unread(format_args!("set {table} {name}"), error);
        // A missing set would look like missing keys.
        let names = |out: &mut Writer| _ = out.str(set::TABLE, &table.name).str(set::NAME, name);
        self.query(message::GET_SET, 0, Some(table.family), names, |_, _| {})
            .map_err(failed)?;
        let granted = self
            .socket
            .grow_receive_buffer(MOST_ANSWERS * ANSWER_COST / 2)
            .map_err(failed)?;
        let window = (granted / ANSWER_COST).clamp(1, MOST_ANSWERS);

        let expected = runs
            .size_hint()
            .0
            .saturating_mul(FIRST_ASK)
            .min(set.kernel_len().unwrap_or(0).saturating_sub(set.len()));
        let (found, mut answers) = (set.elements_mut(), Vec::new());
        found.reserve(expected);
        let mut fresh = runs
            .map(|mut keys| Open {
                next: keys.next(),
                keys,
                ask: FIRST_ASK,
            })
            .filter(|run| run.next.is_some())
            .fuse();
        let (mut request, mut asked, mut unfinished) =
            (Writer::default(), Vec::new(), Vec::<Open<'_>>::new());
        loop {
            let (first, mut room) = (self.socket.sequences(0), window);
            request.clear();
            while room > 0
                && let Some(mut run) = unfinished.pop().or_else(|| fresh.next())
            {
                let start = request.begin_message(
                    message::GET_ELEMENTS,
                    0,
                    self.socket.sequences(1),
                    &wire::header(Some(table.family)),
                );
                let list = request
                    .str(elements::TABLE, &table.name)
                    .str(elements::SET, name)
                    .begin(elements::LIST);
                for _ in 0..run.ask.min(room) {
                    let Some(key) = run.next.take() else { break };
                    codec.put_query(&mut request, &key).map_err(|cause| {
                        Error::invalid(format!("cannot read set {table} {name}: {cause}"))
                    })?;
                    (run.next, room) = (run.keys.next(), room - 1);
                }
                request.end(list);
                request.end_message(start);
                asked.push(run);
            }
            if asked.is_empty() {
                return Ok(());
            }
            let mut refused: io::Result<()> = Ok(());
            let answered = self.socket.send(request.bytes()).and_then(|()| {
                self.socket.receive_many(|reply| {
                    match (
                        asked.get_mut(reply.sequence.wrapping_sub(first) as usize),
                        reply.outcome(),
                    ) {
                        (Some(_), None) => {
                            let entries = reply.attributes(wire::HEADER_LEN).list(elements::LIST);
                            answers.extend(entries.filter_map(|entry| codec.entry(entry)));
                        }
                        (Some(run), Some(Err(refusal))) if refusal.errno == libc::ENOENT => {
                            run.next = None
                        }
                        (Some(_), Some(Err(refusal))) => refused = Err(refusal.into()),
                        _ => {}
                    }
                })
            });
            answered
                .and(refused)
                .inspect_err(|_| self.socket.drain())
                .map_err(failed)?;
            // Insert in a separate loop, where the processor can wait for several cache misses at
            // once.
            answers
                .drain(..)
                .for_each(|(element, _)| _ = found.insert(element));
            let going_on = asked.drain(..).filter(|run| run.next.is_some());
            unfinished.extend(going_on.map(|run| Open {
                ask: (run.ask * 2).min(window),
                ..run
            }));
        }
    }
}
