//! The calls of a short-lived writer.

use std::sync::Arc;

use nftwire::Connection;

use super::edit::{Edit, read_parts, read_whole, routes_of};
use super::report::Report;
use super::turns::in_turn;
use crate::compiler::{Missing, Settings};
use crate::error::Error;
use crate::flows::Flows;
use crate::model::identity::short_id;
use crate::model::{Config, ConfigError, Service};
use crate::plan::Route;

/// Changes one Service at a time, in tables that any number of processes edit at once.
///
/// It is for programs that run once for each container. It remembers nothing, and each call reads
/// only the elements that it touches. Whoever has a frontend keeps it. No call fails because others
/// write too: it waits for its turn. Tables belong either to editors or to a
/// [`Dataplane`](crate::Dataplane), and each refuses the other's.
///
/// ```
/// use nftsvc::nftwire::{Connection, memory::Ruleset};
/// use nftsvc::{Config, Editor, Endpoint, ErrorKind, Frontend, Port, Service};
///
/// let port = Port::tcp(8080)
///     .frontend(Frontend::host_port([0, 0, 0, 0]))
///     .endpoint(Endpoint::local(([10, 88, 0, 2], 80)));
/// let connection = Connection::in_memory(&Ruleset::new()); // or: Editor::open(config)
/// let mut editor = Editor::new(connection, Config::new().table_name("my-runtime"))?;
///
/// editor.put(Service::new("web").port(port.clone()))?.into_flow_cleanup().run()?;
/// let taken = editor.put(Service::new("late").port(port)).unwrap_err();
/// assert_eq!(taken.kind(), ErrorKind::Conflict);
/// editor.remove("web")?.into_flow_cleanup().run()?;
/// # Ok::<(), nftsvc::Error>(())
/// ```
#[derive(Debug)]
pub struct Editor {
    connection: Connection,
    settings: Arc<Settings>,
    takes_over: bool,
}

impl Editor {
    /// For this thread's network namespace. It reads nothing yet. The calls need `CAP_NET_ADMIN`.
    ///
    /// # Errors
    ///
    /// Those of [`new`](Self::new), or if the system refuses a netlink socket.
    pub fn open(config: Config) -> Result<Self, Error> {
        Self::new(Connection::open()?, config)
    }

    /// With a connection to another network namespace, or to an in-memory ruleset.
    ///
    /// # Errors
    ///
    /// If the [settings](Config::validate) cannot work, or have a [lease](Config::lease).
    pub fn new(connection: Connection, config: Config) -> Result<Self, Error> {
        if config.lease.is_some() {
            let (setting, cause) = ("lease", "an editor does not live to renew it".into());
            return Err(ConfigError { setting, cause }.into());
        }
        Ok(Self {
            connection,
            settings: Settings::new(config, Missing::default())?,
            takes_over: false,
        })
    }

    /// Whether the next change may take over tables that have other settings, or that a
    /// [`Dataplane`](crate::Dataplane) wrote. Their Services stay. By default it is refused.
    #[must_use]
    pub fn take_over(mut self, allowed: bool) -> Self {
        self.takes_over = allowed;
        self
    }

    /// Adds a Service, or replaces the one with its id, in one atomic transaction.
    ///
    /// # Errors
    ///
    /// Nothing has changed after any of these.
    ///
    /// | [Kind](crate::ErrorKind) | Cause |
    /// | --- | --- |
    /// | `Conflict` | Another Service has one of its frontends |
    /// | `InvalidService` | It, or one of its frontends or endpoints, is invalid |
    /// | `OtherSettings` | The tables were written with another [`Config`] |
    /// | `ForeignTable`, `NewerLayout` | They are a dataplane's, another program's or a newer release's |
    /// | Others | The kernel refused |
    pub fn put(&mut self, service: impl Into<Service>) -> Result<Report, Error> {
        let service = service.into();
        self.edit(&service.id.clone(), Some(service), false)
    }

    /// Removes a Service. It need not exist.
    ///
    /// # Errors
    ///
    /// Those of [`put`](Self::put) that are about the tables or the kernel.
    pub fn remove(&mut self, id: &str) -> Result<Report, Error> {
        self.edit(&id.into(), None, false)
    }

    /// Has the kernel judge a [`put`](Self::put), and changes nothing. The report's transaction is
    /// empty if the Service's elements and the rules that it needs are all in place.
    ///
    /// # Errors
    ///
    /// Those of [`put`](Self::put).
    pub fn check(&mut self, service: impl Into<Service>) -> Result<Report, Error> {
        let service = service.into();
        self.edit(&service.id.clone(), Some(service), true)
    }

    /// The routes of one Service, sorted by destination. None if it does not exist.
    ///
    /// # Errors
    ///
    /// If the kernel cannot be read, or the tables are another program's or a newer release's.
    pub fn get(&mut self, id: &str) -> Result<Vec<Route>, Error> {
        let id = short_id(&id.into());
        in_turn(&mut self.connection, &self.settings.config, |turn| {
            Ok(match routes_of(&read_parts(turn, &id)?) {
                Some(routes) => routes,
                None => (read_whole(turn)?.routes.get(&id)).map_or(Vec::new(), |it| it.to_vec()),
            })
        })
    }

    /// The routes of all Services, sorted by Service and destination. It reads the whole tables.
    ///
    /// # Errors
    ///
    /// Those of [`get`](Self::get).
    pub fn routes(&mut self) -> Result<Vec<Route>, Error> {
        let snapshot = in_turn(&mut self.connection, &self.settings.config, read_whole)?;
        let mut routes = Vec::from_iter(snapshot.routes.values().flat_map(|it| it.to_vec()));
        routes.sort_by(|a, b| a.service.cmp(&b.service));
        Ok(routes)
    }

    fn edit(
        &mut self,
        id: &Arc<str>,
        service: Option<Service>,
        is_dry_run: bool,
    ) -> Result<Report, Error> {
        let edit = Edit {
            settings: &self.settings,
            id: short_id(id),
            service,
            takes_over: self.takes_over,
            is_dry_run,
        };
        // Before the commit, so that an error means that nothing has changed.
        let flows = Flows::new(self.connection.sibling()?, false);
        let config = &self.settings.config;
        let mut commit = in_turn(&mut self.connection, config, |turn| edit.attempt(turn))?;
        self.takes_over &= is_dry_run;
        // The records of former endpoints that this queues are not sent: no editor would read them.
        let sent = std::mem::take(&mut commit.transaction);
        let has_work = !is_dry_run && flows.enter(&mut commit, None).confirm(&mut commit);
        commit.transaction = sent;
        Ok(Report {
            commit,
            flows: has_work.then_some(flows),
            ..Report::default()
        })
    }
}
