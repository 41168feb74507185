//! How short-lived writers take turns, without a lock that a dead or stopped one could keep.
//!
//! An attempt counts only if no other writer committed during it, so one that is lost means that
//! another was won. A writer that keeps losing reserves the next commit for a while.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use nftwire::ErrorKind::Conflict;
use nftwire::{Connection, IpVersion, Transaction};

use crate::error::{Cause, Error};
use crate::layout::Revision;
use crate::model::Config;

const LOSSES_TO_RESERVE: u32 = 3;
const SHORTEST_RESERVATION: Duration = Duration::from_secs(1);
/// Pauses are random, up to a limit that doubles this often from a millisecond.
const DOUBLINGS: u32 = 8;
/// How often a transaction is sent for a generation, before it goes without.
const SENDS_AT_GENERATION: usize = 4;

/// One attempt.
pub(super) struct Turn<'a> {
    pub connection: &'a mut Connection,
    pub config: &'a Config,
    revision: Revision,
    token: u32,
    has_committed: bool,
}

/// Makes attempts until one has seen the tables as they were at one moment, and returns its result.
pub(super) fn in_turn<T>(
    connection: &mut Connection,
    config: &Config,
    mut attempt: impl FnMut(&mut Turn<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let random = RandomState::new();
    let token = random.hash_one(()) as u32;
    let (mut losses, mut pauses, mut longest) = (0, 0, Duration::ZERO);
    loop {
        let (revision, holder) = Revision::read(connection, config)?;
        let mut turn = Turn {
            connection,
            config,
            revision,
            token,
            has_committed: false,
        };
        let has_turn = match holder {
            Some(holder) => holder == token,
            None if losses < LOSSES_TO_RESERVE => true,
            None => turn.reserve(SHORTEST_RESERVATION.max(4 * longest))?,
        };
        if has_turn {
            let start = Instant::now();
            let result = attempt(&mut turn);
            if turn.has_committed {
                return result;
            }
            if !turn.is_lost(result.as_ref().err())? {
                if losses >= LOSSES_TO_RESERVE {
                    // Any commit ends the reservation. If this one fails, it expires.
                    _ = turn.send(&mut Transaction::new(), &[], None);
                }
                return result;
            }
            (losses, longest) = (losses + 1, longest.max(start.elapsed()));
        }
        pauses += 1;
        let micros = random.hash_one(pauses) % (1000 << pauses.min(DOUBLINGS));
        std::thread::sleep(Duration::from_micros(micros));
    }
}

impl Turn<'_> {
    /// Commits, unless another writer has since this turn began. The `new` tables are made by it.
    pub fn commit(
        &mut self,
        transaction: &mut Transaction,
        new: &[IpVersion],
    ) -> Result<(), Error> {
        if !transaction.is_empty() {
            self.send(transaction, new, None)?;
            self.has_committed = true;
        }
        Ok(())
    }

    /// Whether what this turn has read, or the error that it met, may be due to somebody's commit.
    pub fn is_lost(&mut self, error: Option<&Error>) -> Result<bool, Error> {
        Ok(error.is_some_and(|it| it.kernel_kind() == Some(Conflict))
            || Revision::read(self.connection, self.config)?.0 != self.revision)
    }

    fn reserve(&mut self, timeout: Duration) -> Result<bool, Error> {
        if let Err(error) = self.send(&mut Transaction::new(), &[], Some(timeout)) {
            return match self.is_lost(Some(&error))? {
                true => Ok(false),
                false => Err(error),
            };
        }
        let holder;
        (self.revision, holder) = Revision::read(self.connection, self.config)?;
        Ok(holder.is_none_or(|it| it == self.token))
    }

    /// The revision alone makes this safe. But the kernel undoes a refused transaction with every
    /// other writer locked out for an RCU grace period, and refuses an old generation for nothing.
    fn send(
        &mut self,
        transaction: &mut Transaction,
        new: &[IpVersion],
        reserve: Option<Duration>,
    ) -> Result<(), Error> {
        (self.revision).advance(self.config, new, (self.token, reserve), transaction);
        let refused = |error| Error::refused(error, transaction);
        for _ in 0..SENDS_AT_GENERATION {
            let generation = self.connection.generation()?;
            if self.is_lost(None)? {
                return Err(Cause::Overtaken.into());
            }
            match self.connection.commit_at(transaction, generation) {
                Err(error) if error.kind() == Conflict => {}
                sent => return sent.map_err(refused),
            }
        }
        self.connection.commit(transaction).map_err(refused)
    }
}
