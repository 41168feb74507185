use std::time::Instant;

use nftwire::{Connection, Transaction};

use super::alarm::Alarm;
use super::api::Dataplane;
use super::kernel::Kernel;
use super::pace::{Pace, TICK};
use crate::compiler::{Compiler, Missing, Settings};
use crate::error::{Cause, Error};
use crate::flows::Flows;
use crate::layout::Found;
use crate::model::Config;

/// How to reach the kernel, from [`Dataplane::options`].
#[derive(Debug, Default)]
#[must_use]
pub struct Options {
    connection: Option<Connection>,
    no_self_repair: bool,
    rebuild: bool,
    end_sctp: bool,
}

impl Dataplane {
    /// Adopts the tables that an earlier run left in this thread's network namespace, if any, and
    /// writes nothing. It needs `CAP_NET_ADMIN`.
    ///
    /// Adopted Services stay as they are until they are named in a call, or left out of a
    /// [`replace_all`](Self::replace_all). So a program that knows only one Service can open, change
    /// it, commit and exit. It must have the same [`Config`] as the others.
    ///
    /// # Errors
    ///
    /// If the settings cannot work, the kernel cannot be read, a table of our name is another
    /// program's or a newer release's, or a competing writer spoils every read.
    pub fn open(config: Config) -> Result<Self, Error> {
        Self::options().open(config)
    }

    /// Options for opening: another namespace, no self-repair, or a rebuild.
    pub fn options() -> Options {
        Options::default()
    }
}

impl Options {
    /// Uses this connection: one to another network namespace, or to an in-memory ruleset.
    pub fn connection(mut self, connection: Connection) -> Self {
        self.connection = Some(connection);
        self
    }

    /// Whether to have a [descriptor](Dataplane::descriptor), as by default. Without one,
    /// [`Dataplane::repair`] has to be called on a timer.
    pub fn self_repair(mut self, on: bool) -> Self {
        self.no_self_repair = !on;
        self
    }

    /// Whether the first commit may replace a table of our name that another program or a newer
    /// release made. The replacement is atomic, but that table's affinity is lost. It may also take
    /// over an [editor](crate::Editor)'s table, whose Services and affinity stay. By default such a table is an error.
    pub fn rebuild(mut self, allowed: bool) -> Self {
        self.rebuild = allowed;
        self
    }

    /// Whether the [clean-up](crate::FlowCleanup) ends SCTP associations whose endpoint is no longer
    /// listed at all, not even as [down](crate::Readiness::Down), and moves attempts that were never
    /// answered. By default it leaves SCTP alone.
    pub fn end_sctp_associations(mut self, on: bool) -> Self {
        self.end_sctp = on;
        self
    }

    /// Opens the dataplane. See [`Dataplane::open`].
    ///
    /// # Errors
    ///
    /// The same as there.
    pub fn open(self, config: Config) -> Result<Dataplane, Error> {
        let (settings, rebuild) = (Settings::new(config, Missing::default())?, self.rebuild);
        let connection = self.connection.map_or_else(Connection::open, Ok)?;
        let mut kernel = Kernel::new(connection)?;
        let flows = Flows::new(kernel.connection.sibling()?, self.end_sctp);
        kernel.refresh(&settings.config, &|_| rebuild)?;
        let compiler = Compiler::new(settings, kernel.snapshot());
        let alarm = (!self.no_self_repair).then(Alarm::new).transpose();
        let (alarm, pace) = (alarm.map_err(Cause::Descriptor)?, Pace::new(Instant::now()));
        alarm.iter().for_each(|alarm| alarm.ring_in(TICK));
        Ok(Dataplane {
            alarm,
            has_rung: false,
            pace,
            clock: Instant::now,
            round: Default::default(),
            guests: Default::default(),
            kernel,
            compiler,
            flows,
            rebuild,
        })
    }

    /// Deletes our tables, which is a complete rollback, and says how many there were.
    ///
    /// # Errors
    ///
    /// Those of [`Dataplane::open`], so a table that is not ours needs [`rebuild`](Self::rebuild).
    /// Nothing is deleted then.
    pub fn cleanup(self, config: &Config) -> Result<usize, Error> {
        config.validate()?;
        let mut connection = self.connection.map_or_else(Connection::open, Ok)?;
        let mut transaction = Transaction::new();
        let name = &config.table_name;
        for family in config.versions.iter().map(|version| version.family()) {
            let table = connection.sets(family, name)?;
            match Found::recognise(&mut connection, table)? {
                Found::Nothing => {}
                Found::Other(why) if !self.rebuild => return Err(Cause::Table(why).into()),
                _ => transaction.delete_table(family, name),
            }
        }
        connection.commit(&transaction)?;
        Ok(transaction.len())
    }
}
